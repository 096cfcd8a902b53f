import math
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from benchmarks import unseen
from benchmarks.harness import peers, tables, worker
from benchmarks.harness.bench import Job
from benchmarks.harness.card import Card
from benchmarks.harness.layer_bench import LayerBench
from benchmarks.harness.workload_bench import WorkloadBench
from benchmarks.layers import LAYERS, sparse, spellings
from benchmarks.merge import merge
from benchmarks.workloads import grid, mix, scores


def dense_flex(q, k, v, score_mod, rule, scale, enable_gqa):
    """FlexAttention's meaning. The real one traces at each call, and has no backward on a CPU."""
    batch, head = torch.arange(len(q)).view(-1, 1, 1, 1), torch.arange(q.shape[1]).view(-1, 1, 1)
    place = (batch, head, *grid("cpu", q.shape[2], k.shape[2]))
    s = scores(q, k) if scale is None else q @ k.mT * scale
    s = score_mod(s, *place) if score_mod else s
    return mix(s.masked_fill(~rule(*place), -1e30) if rule else s, v)


def dense_varlen(q, k, v, edges, key_edges, longest, longest_key, scale=None, window_size=(-1, -1)):
    def one(q, k, v):
        assert q.shape[1] <= longest and k.shape[1] <= longest_key
        ahead = -torch.sub(*grid("cpu", q.shape[1], k.shape[1]))
        before, after = (math.inf if reach < 0 else reach for reach in window_size)
        return F.scaled_dot_product_attention(q, k, v, (ahead >= -before) & (ahead <= after), scale=scale)

    parts = (t.transpose(0, 1).split(at.diff().tolist(), 1) for t, at in ((q, edges), (k, key_edges), (v, key_edges)))
    return torch.cat(list(map(one, *parts)), 1).transpose(0, 1)


def dense_fa3(q, k, v, causal=False, softmax_scale=None):
    attend = spellings.sdpa(is_causal=causal, scale=softmax_scale)
    return attend(*(t.transpose(1, 2) for t in (q, k, v))).transpose(1, 2)


@pytest.fixture
def stand_ins(monkeypatch):
    """For the kernels that need a card."""
    monkeypatch.setattr(spellings, "create_block_mask", lambda rule, *sizes: rule)
    monkeypatch.setattr(spellings, "flex_attention", dense_flex)
    monkeypatch.setattr(sparse, "varlen_attn", dense_varlen)
    monkeypatch.setattr(spellings, "varlen_attn", dense_varlen)
    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", SimpleNamespace(flash_attn_func=dense_fa3))


def on_the_cpu(folder):
    card = Card(folder)
    card.device = "cpu"
    return card


@pytest.mark.parametrize("name", [*LAYERS, *unseen.UNSEEN])
def test_a_layer_and_its_rewrites_are_near_the_float64_reference(name, stand_ins, tmp_path):
    bench = LayerBench(Job("layers" if name in LAYERS else "unseen", name, (), True, 1), on_the_cpu(tmp_path))
    layer = bench.layer
    sides = {"flash" if kind == "sdpa" else kind: rewrite for kind, rewrite in layer.rewrites.items()}
    if layer.flash is not None:
        sides["fa3"] = peers.flash_attention_3(layer.flash, "cuda")
    for side, attend in {"eager": layer.by_hand, **sides}.items():
        bench.functions[side] = layer.using(attend)
        if layer.train and side != "fa3":
            bench.trained.add(side)
        errors = bench._errors(side)
        assert len(errors) == (1 + len(layer.args) if side in bench.trained else 1)
        assert all(0 < error < 0.02 for error in errors.values()), (side, errors)


@pytest.mark.parametrize("name", unseen.UNSEEN)
def test_an_unseen_layers_rewrites_are_the_same_function(name, stand_ins, monkeypatch):
    def widened(q, k, v, attn_mask=None, **keywords):
        additive = attn_mask is not None and attn_mask.is_floating_point()
        return sdpa(q, k, v, attn_mask.double() if additive else attn_mask, **keywords)

    sdpa = F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", widened)
    layer = unseen.build(name, "cpu", tiny=True)
    args = [arg.detach().double() for arg in layer.args]
    for rewrite in layer.rewrites.values():
        torch.testing.assert_close(layer.around(rewrite, *args), layer.plain(*args), rtol=0, atol=1e-10)


def test_a_side_without_a_backward_still_counts_forward(monkeypatch, tmp_path):
    def forward_only(q, k, v):
        if torch.is_grad_enabled():
            raise RuntimeError("No available kernel. Aborting execution.")
        return q

    bench = WorkloadBench(Job("sweep", "dense-512x64", (), True, 1), on_the_cpu(tmp_path))
    monkeypatch.setattr(bench, "_function", lambda side: forward_only)
    for side in ("fa3", "cudnn"):
        bench.prepare(side)
        assert list(bench._errors(side)) == ["output"]
    assert "error" in worker._attempt(bench, "prepare", "flex")


def test_a_peer_that_is_not_installed_is_absent(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", None)
    rows = {}
    for name in ("dense-512x64", "window-512x64"):
        bench = WorkloadBench(Job("sweep", name, (), True, 1), on_the_cpu(tmp_path))
        rows[name] = {"fa3": worker._attempt(bench, "prepare", "fa3")}
    text = tables.render({"suite": "sweep", "rows": rows})
    assert "| dense-512x64 | absent |" in text and "| window-512x64 | – |" in text
    assert "FA3 was absent." in tables.by_size({"rows": rows})


def test_the_table_counts_each_peer_and_shows_what_was_declined_or_failed():
    def timed(ms, **more):
        return {"fwd_ms": ms, "train_ms": 4 * ms, **more}

    declined = [{"status": "declined", "kernel": None}]
    rows = {
        "a": {"inductor": timed(1), "fa3": {"fwd_ms": 2}, "flex_tuned": timed(3), "inductor_ext": timed(1)},
        "b": {"inductor": timed(1, rewrite=True), "inductor_ext": timed(2, sites=declined)},
        "c": {"inductor_ext": {"error": "broke"}},
    }
    text = tables.render({"suite": "layers", "rows": rows})
    assert "| a | 1 | 2 | 3 | 1 | 2.00× |" in text and "| a | 4 | 12 | 4 | 3.00× |" in text
    assert "| b | 1 | – | – | 2 (declined) | 0.50× |" in text
    assert "| c | – | – | – | failed | – |" in text


def test_a_job_that_was_cut_short_replaces_no_timed_one():
    timed, cut_short = (
        {"suite": "drop_in", "rows": {"lora": {"sdpa": row}}} for row in ({"step_ms": 2}, {"first_s": 3})
    )
    assert merge([timed, cut_short])["rows"] == timed["rows"]


def test_a_merge_keeps_the_last_finished_result_of_each_side():
    def run(device="H100", **rows):
        return {"suite": "layers", "device": device, "rows": rows}

    old, new, broke = {"fwd_ms": 2}, {"fwd_ms": 1}, {"error": "broke"}
    first = run(vit={"inductor_ext": old, "cudnn": old, "flash": old, "fa3": old})
    cut_short, absent = {"first_s": 3}, {"skipped": "no wheel", "absent": True}
    second = run(vit={"inductor_ext": new, "cudnn": broke, "flash": cut_short, "fa3": absent}, llama={"flex": new})
    merged = merge([first, second])
    assert list(merged["rows"]) == ["llama", "vit"]
    assert merged["rows"]["vit"] == {"inductor_ext": new, "cudnn": broke, "flash": old, "fa3": old}
    assert "Merged from 2 runs." in tables.render(merged)
    with pytest.raises(ValueError, match="differ in device: H100, H200"):
        merge([first, run("H200")])
