"""Pins what is matched and how the graph is rewritten. EXPECTTEST_ACCEPT=1 updates the texts."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
from inductor_ext import backend
from tests.attention import DEVICE, compiled, grid, qkv, rand, without_codegen

expecttest = pytest.importorskip("expecttest")
assert_expected_inline = expecttest.assert_expected_inline


def described(fn, *args):
    (site,) = inductor_ext.explain(fn, *args).sites
    lines = [f"{name}: {text}" for name, text in {**site.operands, **site.formula}.items()]
    return "\n".join([f"{site.status}: {' > '.join(site.chain)}", *lines])


def rewritten(fn, *args, monkeypatch):
    graphs = []
    monkeypatch.setattr(backend, "observers", [graphs.append])
    with without_codegen():
        compiled(fn)(*args)
    body = re.sub(r';  .*|: "[^"]*"', "", graphs[0].after)
    lines = [line.strip() for line in body.splitlines()[2:]]
    text = "\n".join(line for line in lines if line and not line.startswith(("#", "l_")))
    text = text.replace("torch.ops.inductor_ext.", "").replace(".default", "")
    return re.sub(r"device\(.*?\)", "DEVICE", re.sub(r"'[0-9a-f]{16}-\d+'", "SITE", text))


def grouped(q, k, v, keep):
    k, v = (t[:, :, None].expand(2, 2, 3, 8, 16).reshape(2, 6, 8, 16) for t in (k, v))
    scores = (q @ k.transpose(2, 3) / math.sqrt(16)).masked_fill(~keep[:, None, None], -math.inf)
    return (F.dropout(scores.softmax(-1), 0.1) @ v).transpose(1, 2).reshape(2, 8, 96)


def grouped_arguments():
    return rand(2, 6, 8, 16), rand(2, 2, 8, 16), rand(2, 2, 8, 16), torch.ones(2, 8, dtype=torch.bool, device=DEVICE)


def test_grouped_heads_with_padding_and_dropout():
    assert_expected_inline(
        described(grouped, *grouped_arguments()),
        """\
matched: matmul > truediv > masked_fill > softmax > dropout > matmul
query: float32[2, 2, 3, 8, 16]
key: float32[2, 2, 1, 8, 16]
value: float32[2, 2, 1, 8, 16]
t0: bool[2, 8]
score: where(not(t0[b0, j]), -inf, q.k * 0.25)
dropout: 0.1""",
    )


def test_alibi_window_and_soft_cap():
    def fn(q, k, v, slopes):
        i, j = grid(8)
        scores = torch.tanh(q @ k.mT * 0.25 / 30) * 30 + slopes[:, None, None] * (j - i)
        return torch.where((j <= i) & (i - j < 4), scores, -math.inf).softmax(-1).to(v.dtype) @ v

    assert_expected_inline(
        described(fn, *qkv(2, 6, 8, 16, dtype=torch.bfloat16), rand(6)),
        """\
matched: matmul > mul > truediv > tanh > mul > add > where > softmax > to > matmul
query: bfloat16[2, 6, 8, 16]
key: bfloat16[2, 6, 8, 16]
value: bfloat16[2, 6, 8, 16]
t0: float32[6]
score: where((j <= i) & (i - j < 4), tanh(q.k * 0.00833333) * 30 + t0[b1] * (-i + j), -inf)""",
    )


def test_rewritten_graph(monkeypatch):
    assert_expected_inline(
        rewritten(grouped, *grouped_arguments(), monkeypatch=monkeypatch),
        """\
snapshot_default = snapshot(l_keep_)
randint = torch.randint(4611686018427387904, (1,), device = DEVICE)
block_mask_default = block_mask(SITE, [snapshot_default], [], DEVICE)
attention_default = attention(SITE, [l_q_, l_k_, l_v_, snapshot_default], [], randint, block_mask_default)
getitem_3 = attention_default[0]
return (getitem_3,)""",
    )


def test_layers_share_a_block_mask_and_a_declined_site_stays(monkeypatch):
    def fn(x, mask):
        for dim in (-1, -1, -2):
            x = (x @ x.mT + mask).softmax(dim) @ x
        return x

    assert_expected_inline(
        rewritten(fn, rand(2, 8, 16), rand(8, 8, grad=False), monkeypatch=monkeypatch),
        """\
block_mask_default = block_mask(SITE, [l_mask_], [], DEVICE)
attention_default = attention(SITE, [l_x_, l_mask_], [], None, block_mask_default)
getitem = attention_default[0]
attention_default_1 = attention(SITE, [getitem, l_mask_], [], None, block_mask_default)
getitem_1 = attention_default_1[0]
getattr_3 = getitem_1.mT
matmul_4 = getitem_1 @ getattr_3
add_2 = matmul_4 + l_mask_
softmax_2 = add_2.softmax(-2)
x_2 = softmax_2 @ getitem_1
return (x_2,)""",
    )
