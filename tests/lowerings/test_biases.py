"""Biases that kernels do not load as they are: row tables by products, and unaligned ones through a dense copy."""

import math

import pytest
import torch

from inductor_ext.ir import KEY, PROB, QUERY
from inductor_ext.ir.expr import index
from inductor_ext.ir.index import FloorDiv, Mod
from inductor_ext.lowerings.backends.hopper.backend import BACKEND as HOPPER
from inductor_ext.lowerings.dense_bias import plans as dense_bias
from inductor_ext.lowerings.problem import Problem
from inductor_ext.runtime import registry
from tests.attention import assert_agrees, assert_fused, compiled, evaluate, qkv, rand, sites
from tests.lowerings.harness import B0, B1, BF16, CARDS, COL, FP16, ROW, Driver, Site, check, op
from tests.lowerings.variants import VARIANTS


def launched(site):
    """The names of the kernels that give eager's results, and their source."""
    check(site, driver=(driver := Driver()))
    kernels = [node.kernel for each in driver.latest.values() for node in each.plan.nodes if hasattr(node, "kernel")]
    return [kernel.name for kernel in kernels], [kernel.source for kernel in kernels]


def with_a_sink_under_a_mask(site):
    VARIANTS["sinks"](VARIANTS["rows_and_columns"](site))


def past_a_class_token(site):
    """Rows are shifted, keys look up through stored ids, and the table scales the score."""
    queries, keys = site.lengths
    ids = site.read(torch.randint(5, (site.batch[0], keys), device=site.query.device), B0, COL)
    site.score = op.mul(site.score, site.learned((queries - 1, 5), index(Mod(QUERY - 1, queries - 1)), ids))


def with_extreme_entries(site):
    """One column is at -inf throughout, and one row is hard."""
    VARIANTS["rows_and_columns"](site)
    with torch.no_grad():
        site.aux[1][..., 2] = -math.inf
        site.aux[0][0, 0, 3] = torch.finfo(site.query.dtype).min / 2


@pytest.mark.parametrize(
    ("form", "dtype"), [(with_a_sink_under_a_mask, BF16), (past_a_class_token, FP16), (with_extreme_entries, BF16)]
)
def test_row_tables_are_multiplied_and_need_no_kernel_for_their_gradient(device, form, dtype):
    form(site := Site.random(device, (1, 2), 40, 70, width=64, dtype=dtype))
    names, sources = launched(site)
    assert sum("looked_up(" in source for source in sources) >= 3
    assert "attention_backward_dbias" not in names


def test_the_pass_over_keys_loads_a_wide_row_table(device):
    site = VARIANTS["rows_and_columns"](Site.random(device, (1, 2), 40, 70, width=64, dtype=BF16))
    site.score = op.add(site.score, site.learned((40, 20), ROW, index(Mod(KEY, 20))))
    sources = dict(zip(*launched(site)))
    by_queries, by_keys = (sources[f"attention_backward_{name}"].count("looked_up(") for name in ("dq", "dkdv"))
    assert 2 * by_queries == 3 * by_keys > 0


def after_the_softmax_too(site):
    bias = site.learned(site.lengths, ROW, COL)
    site.score, site.options["prob_mod"] = op.add(site.score, bias), op.mul(PROB, bias)


def as_a_mask_for_each_head(site):
    VARIANTS["learned_bias"](site)
    site.aux[0] = site.aux[0].detach().masked_fill(site.aux[0] > 1, -math.inf)


@pytest.mark.parametrize(
    "form", [VARIANTS["shifted_bias"], VARIANTS["bias_under_padding"], after_the_softmax_too, as_a_mask_for_each_head]
)
def test_a_shared_bias_with_unaligned_rows_is_copied(device, monkeypatch, form):
    monkeypatch.setattr(Problem, "is_tiny", False)
    form(site := Site.random(device, (2, 2), 35, 131, dtype=BF16))
    names, _ = launched(site)
    assert names.count("dense_bias_fill") == 2
    assert names.count("dense_bias_take_back") == site.aux[0].requires_grad


def for_each_sequence(site):
    site.score = op.add(site.score, site.learned((*site.batch, *site.lengths), B0, B1, ROW, COL))


def expanded(site):
    site.score = op.add(site.score, site.read(site.query.new_ones(()).expand(site.lengths), ROW, COL))


def by_distance(site):
    site.score = op.add(site.score, site.learned((sum(site.lengths),), index(QUERY - KEY + site.lengths[1])))


@pytest.mark.parametrize(
    ("form", "length", "is_copied"),
    [
        (VARIANTS["learned_bias"], 1025, True),
        (VARIANTS["shifted_bias"], 1025, True),
        (VARIANTS["learned_bias"], 1032, False),
        (for_each_sequence, 1025, False),
        (by_distance, 1025, False),
        (expanded, 1025, False),
    ],
)
def test_a_copy_is_made_only_where_it_brings_the_bias_to_the_hopper_kernels(form, length, is_copied):
    form(site := Site.random("meta", (4, 8), length, width=64, dtype=BF16))
    problem = site.frozen().problem("forward", CARDS[90])
    assert (slots := dense_bias.worth_copying(problem)) == (0,) * is_copied
    assert not slots or HOPPER.unsupported(dense_bias.DenseBiases(problem, slots).rest) is None


def test_biases_that_a_model_adds_up_for_each_pair_are_read_as_row_tables(quick):
    def attention(q, k, v, by_row, by_column):
        bias = (by_row[..., :, None] + by_column[..., None, :]).flatten(-2)
        return (q @ k.mT / 8 + bias).softmax(-1) @ v

    args = *qkv(1, 2, 42, 64, dtype=BF16), rand(1, 2, 42, 6, dtype=BF16), rand(1, 2, 42, 7, dtype=BF16)
    assert_agrees(evaluate(compiled(attention), args), evaluate(attention, args), evaluate(attention, args, wide=True))
    assert_fused()
    assert "sums_by_column(" in registry.plans(sites()[0].id)["backward"].nodes[0].kernel.source


def test_row_tables_that_are_views_of_a_grid_get_no_block_mask(quick):
    def attention(q, k, v, by_row, by_column):
        bias = (by_row[..., :, None] + by_column[..., None, :]).reshape(1, 2, 144, 144)
        return (q @ k.mT / 8 + bias).softmax(-1) @ v

    tables = (rand(12, 12, 1, 2, 12, dtype=BF16).detach().permute(2, 3, 0, 1, 4) for _ in range(2))
    args = *qkv(1, 2, 144, 64, dtype=BF16, grad=False), *tables
    torch.testing.assert_close(compiled(attention)(*args), attention(*args), atol=0.05, rtol=0.05)
    assert_fused()
    assert "BLOCK_MASK" not in str(registry.plans(sites()[0].id)["forward"])


def test_a_grids_row_tables_get_no_block_mask_but_a_selection_of_blocks_does():
    site = VARIANTS["rows_and_columns"](Site.random("cpu", (1, 2), 300, 300, width=64, dtype=BF16)).frozen()
    assert site.problem("forward", CARDS[90]).analysis.mask is None
    site = Site.random("cpu", (1, 2), 300, 300, width=64, dtype=BF16)
    site.score = op.add(site.score, site.read(torch.zeros(2, 300, 5, dtype=BF16), B1, ROW, index(FloorDiv(KEY, 64))))
    assert site.problem("forward", CARDS[90]).analysis.mask is not None
