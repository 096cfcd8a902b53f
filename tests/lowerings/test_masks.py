"""Mask analysis and block masks."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from inductor_ext import lowerings
from inductor_ext.ir import KEY, QUERY, param
from inductor_ext.ir.expr import index
from inductor_ext.ir.expr.interpret import evaluate, positions
from inductor_ext.ir.index import FloorDiv, Mod
from inductor_ext.lowerings.analysis.score import analyse
from inductor_ext.lowerings.block_mask import layout, summary
from tests.lowerings.harness import B0, B1, BF16, COL, FP16, ROW, Site, op
from tests.lowerings.variants import VARIANTS, add_mask, grid, keep_only


def picture(site):
    return site.tiles()[1]


def states_of(site, block_mask):
    return layout.parts_of(block_mask, lowerings.mask_of(site.describe()), *site.lengths).states.clamp(min=layout.EMPTY)


def true_states(site):
    mask, device = lowerings.mask_of(site.describe()), site.query.device
    names = positions(site.batch, *(torch.arange(n, device=device) for n in site.lengths), site.params)
    read = [site.aux[slot] for slot in mask.slots]

    def everywhere(expr):
        values = evaluate(expr, names, read, device).expand(*site.batch, *site.lengths).reshape(-1, *site.lengths)
        return torch.max_pool2d((~values).float(), 128, ceil_mode=True) == 0

    return torch.where(everywhere(mask.masked), 0, 1 + everywhere(mask.clear).int())


@pytest.mark.parametrize("name", ["causal", "offset_window", "alibi", "dense", "learned_bias"])
def test_bands_and_biases_need_no_map(name):
    assert lowerings.mask_of(VARIANTS[name](Site.random("cpu")).describe()) is None


@pytest.mark.parametrize(
    "name", ["causal", "causal_buffer", "additive_causal", "softcap", "clamped_mask", "soft_causal", "top_k"]
)
def test_causal_masks_in_any_spelling(device, name):
    assert picture(VARIANTS[name](Site.random(device, queries=384, dtype=BF16))) == ["+..", "#+.", "##+"]


def test_append_has_one_partial_block_a_row(device):
    site = Site.random(device, queries=512, keys=1664)
    site.params = (1152,)
    keep_only(site, op.ge(ROW, index(KEY - param(0))))
    counts, _ = site.tiles()
    assert (counts["partial"], counts["full"], counts["empty"]) == (4, 9 + 10 + 11 + 12, 6)


@pytest.mark.parametrize(
    ("dtype", "fill", "skipped"),
    [(BF16, -math.inf, True), (BF16, -1e31, True), (FP16, -65504, True), (BF16, -1e4, False), (FP16, -100, False)],
)
def test_only_overwhelming_additions_are_skipped(device, dtype, fill, skipped):
    site = Site.random(device, queries=256, dtype=dtype)
    i, j = grid(site)
    add_mask(site, i >= j, ROW, COL, fill=fill)
    assert picture(site) == ["+." if skipped else "++", "#+"]


@pytest.mark.parametrize(
    "after", [op.tanh, op.neg, lambda x: op.mul(x, -1.0), lambda x: op.maximum(x, -50.0), lambda x: op.mul(x, 1e-9)]
)
def test_a_fill_that_is_undone_later_is_no_mask(after):
    site = Site.random("cpu", queries=256)
    site.score = after(op.where(op.ge(ROW, COL), site.score, -1e9))
    analysis = analyse(site.describe())
    assert analysis.mask is None and analysis.band is None


def test_layers_share_a_mask_whatever_else_they_read():
    first, second = (Site.random("cpu", width=width) for width in (16, 32))
    second.score = op.add(second.score, second.read(torch.zeros(2, 40, 40), B1, ROW, COL))
    masks = [lowerings.mask_of(VARIANTS["padding"](site).describe()) for site in (first, second)]
    assert masks[0] == masks[1] and repr(masks[0]) == repr(masks[1])
    assert (masks[0].slots, masks[1].slots) == ((0,), (1,))


ATOMS = st.sampled_from(
    [
        lambda site, n: op.ge(index(QUERY + n), COL),
        lambda site, n: op.lt(op.abs(index(QUERY - KEY)), n),
        lambda site, n: op.lt(COL, n),
        lambda site, n: op.eq(index(FloorDiv(QUERY, n)), index(FloorDiv(KEY, n))),
        lambda site, n: op.eq(index(Mod(QUERY - KEY, 3 * n)), 0),
        lambda site, n: op.ne(*(site.read(site.ids // n, B0, axis) for axis in (ROW, COL))),
        lambda site, n: site.read(site.ids[:, :, None] > site.ids[:, None] + n, B0, ROW, COL),
    ]
)


@pytest.mark.slow
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(ATOMS, st.integers(1, 300), st.sampled_from([op.and_, op.or_])), min_size=1, max_size=3))
def test_maps_are_exact_and_their_lists_agree(terms):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    site = Site.random(device, batch=(1,), queries=256, keys=300)
    site.ids = torch.arange(300, device=device)[None]
    keep = site.read(torch.ones(1, dtype=torch.bool, device=device), B0)
    for atom, n, join in terms:
        keep = (op.and_ if keep.op == "load" else join)(keep, atom(site, n))
    keep_only(site, keep)
    found = site.block_mask()
    states = states_of(site, found)
    assert torch.equal(states.long(), true_states(site).long())
    rows = states[0].clone()
    rows[:, -1].clamp_(max=1)  # a ragged block is never listed as full
    lists = [*found[:12].view(2, 6), *found[12:27].view(3, 5)]
    for line, listed in zip([*rows, *states[0].t()], lists, strict=True):
        partial, full = ((line == state).nonzero()[:, 0].tolist() for state in (1, 2))
        assert listed[: 2 + len(partial + full)].tolist() == [len(partial), len(partial + full), *partial, *full]


def test_differences_of_int64_positions_wrap_around_as_in_eager(device):
    site = Site.random(device, batch=(1,), queries=256)
    ids = torch.arange(256, device=device)[None]
    ids[0, 5] = torch.iinfo(torch.int64).min
    keep_only(site, op.lt(op.sub(*(site.read(ids, B0, axis) for axis in (ROW, COL))), 50))
    states = states_of(site, site.block_mask())
    assert torch.equal(states.long(), true_states(site).long())


def test_a_stored_condition_is_packed_into_bits(device):
    site = Site.random(device, batch=(2, 1), queries=130, keys=200)
    keep = torch.rand(2, 130, 200, device=device) > 0.5
    keep[0, :128, :128] = True
    keep_only(site, op.ne(site.read(keep.float(), B0, ROW, COL), 0.0))
    found = site.block_mask()
    words = found[-2 * 4 * 512 :].view(2, 2, 2, 128, 4, 1)
    bits = (words >> torch.arange(32, device=device) & 1).transpose(2, 3).reshape(2, 256, 256)
    assert torch.equal(bits[:, :130, :200].bool(), keep)
    assert states_of(site, found).flatten().tolist() == [2] + [1] * 7


def test_pictures_of_long_sequences_are_scaled_down():
    counts, rows = summary.describe(summary.band_states(-(2**17), 0, 2**17, 2**17))
    assert counts["partial"] == 1024 and len(rows) == 64 and rows[1] == "#+" + "." * 62
