"""SDPA on jagged nested tensors."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nested import nested_tensor_from_jagged
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint

from inductor_ext import FusionRejectedWarning, backend
from tests.attention import (
    DEVICE,
    assert_agrees,
    assert_fused,
    check,
    close,
    compiled,
    evaluate,
    rand,
    saved_bytes,
    sites,
    statuses,
    without_codegen,
)

H, D = 2, 16


def offsets_of(*lengths):
    return torch.tensor((0, *lengths), device=DEVICE).cumsum(0)


def spans_of(offsets, lengths=None):
    lengths = offsets.diff() if lengths is None else lengths
    return [slice(start, start + length) for start, length in zip(offsets.tolist(), lengths.tolist())]


def attend(q, k, v, **options):
    """On `[batch, length, heads, width]`, or on one sequence."""
    dims = q.dim() - 3, q.dim() - 2
    return F.scaled_dot_product_attention(*(each.transpose(*dims) for each in (q, k, v)), **options).transpose(*dims)


def one_by_one(q, k, v, queries, keys, **options):
    """The same on packed rows. Those of no sequence are zeros."""
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    for rows, columns in zip(queries, keys, strict=True):
        out[rows] = attend(q[rows], k[columns], v[columns], **options)
    return out


def layer(x, weight, attention=attend):
    q, k, v = (each.unflatten(-1, (H, D)) for each in F.linear(x, weight).chunk(3, -1))
    return x + attention(q, k, v, is_causal=True).flatten(-2)


@pytest.mark.core
@pytest.mark.usefixtures("quick")
def test_a_jagged_batch_agrees_with_eager():
    fused = compiled(lambda x: attend(x, x, x))
    x = torch.nested.nested_tensor([rand(length, H, D, grad=False) for length in (5, 40, 17)], layout=torch.jagged)
    got, want = fused(x), attend(x, x, x)
    assert_fused()
    assert got.shape == want.shape and got.transpose(1, 2).stride()[1:] == want.transpose(1, 2).stride()[1:]
    close(got.to_padded_tensor(0.0), want.to_padded_tensor(0.0))


@pytest.mark.slow
@pytest.mark.usefixtures("quick")
def test_two_layers_train_on_batches_of_any_lengths(monkeypatch):
    def model(x, weight, attention=attend):
        return layer(layer(x, weight, attention), weight, attention)

    fused, weight = compiled(model, dynamic=None), rand(3 * H * D, H * D, std=0.2)
    monkeypatch.setattr(backend, "observers", [(graphs := []).append])
    bytes_per_row = []
    for lengths in ((5, 20, 7), (130, 0, 9)):
        offsets, args = offsets_of(*lengths), (rand(sum(lengths), H * D), weight)
        spans = spans_of(offsets)

        def ours(rows, weight, offsets=offsets):
            return fused(nested_tensor_from_jagged(rows, offsets), weight).values()

        def reference(rows, weight, spans=spans):
            return model(rows, weight, lambda *qkv, **options: one_by_one(*qkv, spans, spans, **options))

        assert_agrees(evaluate(ours, args), evaluate(reference, args), evaluate(reference, args, wide=True))
        bytes_per_row.append(saved_bytes(fused, nested_tensor_from_jagged(args[0], offsets), weight) / sum(lengths))
    assert_fused(2)
    (graph,) = graphs
    assert graph.after.count("inductor_ext.block_mask") == 1
    assert bytes_per_row[1] <= bytes_per_row[0]


@pytest.mark.slow
def test_queries_and_keys_of_other_lengths_nested_inside_a_checkpoint():
    queries, keys = offsets_of(3, 9, 4), offsets_of(5, 2, 20)

    def region(q, k, v):
        nested = map(nested_tensor_from_jagged, (q, k, v), (queries, keys, keys))
        return attend(*nested, scale=0.3).values()

    def reference(*args):
        return one_by_one(*args, spans_of(queries), spans_of(keys), scale=0.3)

    args = (rand(*shape, dtype=torch.bfloat16) for shape in ((16, H, D), (27, H, D), (27, H, 2 * D)))
    check(lambda *args: checkpoint(region, *args, use_reentrant=False), *args, reference=reference)


@pytest.mark.slow
def test_holes_are_not_read_through_inductor():
    offsets, lengths = torch.tensor([12, 1, 6, 20], device=DEVICE), torch.tensor([7, 4, 0], device=DEVICE)
    spans, x = spans_of(offsets, lengths), rand(20, H, D)
    x.data[[0, 5, 11, 19]] = math.nan

    def fn(x):
        nested = nested_tensor_from_jagged(x, offsets, lengths)
        return attend(nested, nested, nested, is_causal=True).values()

    check(fn, x, reference=lambda x: one_by_one(x, x, x, spans, spans, is_causal=True), codegen=True)


@pytest.mark.slow
def test_a_ragged_batch_of_dense_attention():
    offsets = offsets_of(1, 2)

    def fn(x):
        return F.scaled_dot_product_attention(*[nested_tensor_from_jagged(x, offsets)] * 3).values()

    check(fn, rand(3, H, 12, D))


@pytest.mark.slow
def test_flex_on_the_packed_rows(monkeypatch):
    # Stock flex has no backward on the CPU, and says so before any backend is asked.
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)
    offsets = offsets_of(5, 0, 9, 6)
    ids, spans = torch.repeat_interleave(offsets.diff()), spans_of(offsets)
    blocks = flex.create_block_mask(lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i), None, None, 20, 20, DEVICE)

    def fn(x):
        rows = (2 * nested_tensor_from_jagged(x, offsets)).values().transpose(0, 1)[None]
        out = flex.flex_attention(rows, rows, rows, block_mask=blocks)
        return nested_tensor_from_jagged(out[0].transpose(0, 1), offsets).values()

    check(fn, rand(20, H, D, std=0.5), reference=lambda x: one_by_one(*[2 * x] * 3, spans, spans, is_causal=True))


@pytest.mark.slow
@pytest.mark.core
def test_a_declined_site_runs_as_under_stock_and_is_reported_once():
    x = nested_tensor_from_jagged(rand(9, H, D, grad=False), offsets_of(4, 5))
    with without_codegen():
        got = compiled(lambda x: attend(x * 2, x, x), fullgraph=False, exclude="test_jagged.py")(x)
    close(got.values(), attend(x * 2, x, x).values())
    (site,) = sites()
    assert site.status == "declined" and site.excluded and "scaled_dot_product" in site.code


@pytest.mark.core
def test_other_backends_trace_as_before():
    x = nested_tensor_from_jagged(rand(9, H, D, grad=False), offsets_of(4, 5))
    with pytest.raises(Exception, match="fake tensors|data-dependent"):
        torch.compile(lambda x: attend(x, x, x), backend="eager", fullgraph=True)(x)
    assert not sites()


@pytest.mark.slow
@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("way", ["checked", "unchecked", "rejected"])
def test_what_is_not_finite_stays_in_its_sequence(way):
    offsets = offsets_of(5, 40, 17, 9)
    spans, (q, k, v) = spans_of(offsets), (rand(71, H, D, grad=False) for _ in range(3))
    v[7, 0, 3], v[50, 0, 2], v[51, 1, 2], k[20, 1, 0] = math.nan, math.inf, -math.inf, math.nan
    flags = {"unchecked": {"guard": "off"}, "rejected": {"guard": "parity", "atol": 1e-12, "rtol": 1e-12}}.get(way, {})
    fn = compiled(lambda *args: attend(*(nested_tensor_from_jagged(x, offsets) for x in args)).values(), **flags)
    if way == "rejected":
        with pytest.warns(FusionRejectedWarning):
            fn(q, q.sin(), q.cos())
    torch.testing.assert_close(fn(q, k, v), one_by_one(q, k, v, spans, spans), equal_nan=True, atol=1e-5, rtol=1e-4)
    assert [site.status for site in sites()] == ["rejected" if way == "rejected" else "fused"]


@pytest.mark.slow
@pytest.mark.core
@pytest.mark.usefixtures("quick")
def test_inputs_that_have_cached_their_lengths_since_they_were_made():
    """Eager SDPA on a card leaves its operands so."""
    offsets, rows = offsets_of(4, 5), rand(9, H, D)
    spans, fused = spans_of(offsets), compiled(lambda x: F.scaled_dot_product_attention(x, x, x))

    def ours(rows, caches):
        x = nested_tensor_from_jagged(rows, offsets).transpose(1, 2)
        if caches:
            x._get_max_seqlen()
        return fused(x).transpose(1, 2).values()

    want = evaluate(lambda rows: one_by_one(rows, rows, rows, spans, spans), [rows])
    for caches in (True, False, True):
        close(evaluate(lambda rows, caches=caches: ours(rows, caches), [rows]), want)
    assert set(statuses()) == {"fused"}
