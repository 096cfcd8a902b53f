"""Odd layouts, odd sizes and odd numbers."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from inductor_ext import lowerings
from inductor_ext.ir import SCORE
from inductor_ext.lowerings import pipeline
from inductor_ext.lowerings.backends.base import Choice, Kind
from inductor_ext.lowerings.backends.portable import backward, forward
from inductor_ext.lowerings.plan import AtenCall, Buffer, LaunchPlan
from tests.lowerings.harness import (
    B0,
    BF16,
    COL,
    FP16,
    FP32,
    ROW,
    Driver,
    Site,
    check,
    error,
    fused,
    op,
    plain,
    saved_of,
)
from tests.lowerings.variants import VARIANTS, add_mask


def leaf(x):
    return x.detach().requires_grad_()


@pytest.mark.parametrize("batch", [(), (2,), (2, 1, 1, 2, 1)], ids=str)
def test_batch_ranks(device, batch):
    check(VARIANTS["causal"](Site.random(device, batch=batch, queries=9)))


@pytest.mark.parametrize(("width", "value_width"), [(1, 1), (48, 32), (8, 24), (24, 264), (192, 160), (576, 512)])
def test_widths(device, width, value_width):
    check(Site.random(device, batch=(1,), queries=20, width=width, value_width=value_width))


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 17), (17, 1)])
def test_length_one(device, queries, keys):
    check(Site.random(device, batch=(2,), queries=queries, keys=keys))


@pytest.mark.parametrize(("batch", "queries", "keys"), [((0, 2), 5, 5), ((1, 2), 0, 5), ((1, 2), 5, 0)])
def test_empty_tensors(device, batch, queries, keys):
    site = Site.random(device, batch=batch, queries=queries, keys=keys)
    site.score = op.add(site.score, site.learned((queries, keys), ROW, COL))
    site.score = op.where(site.read(torch.ones(keys, dtype=torch.bool, device=device), COL), site.score, -math.inf)
    assert all((tensor == 0).all() for tensor in fused(site).values())


def test_each_operand_shared_along_its_own_axes(device):
    site = Site.random(device, batch=(2, 2), queries=9)
    site.query, site.key, site.value = leaf(site.query[:1]), leaf(site.key[:, :1]), leaf(site.value)
    check(site)


def test_strided_misaligned_and_expanded_operands(device):
    site = Site.random(device, queries=19, dtype=FP16)
    packed = torch.randn(1 + 19 * 2 * 16 * 3, device=device, dtype=FP16)[1:].view(1, 19, 2, 16, 3).transpose(1, 2)
    site.query, site.key = leaf(packed[..., 0]), leaf(packed[..., 2])
    site.value = leaf(site.value[:, :1].expand(1, 2, 19, 16))
    site.score = op.add(site.score, site.read(leaf(torch.randn(19, 19, device=device).t()), ROW, COL))
    check(site)


def test_values_of_another_type_than_queries(device):
    site = Site.random(device, queries=19)
    site.value = leaf(site.value.to(BF16))
    check(site)


@pytest.mark.parametrize("wanted", ["query", "key", "value", "t0"])
def test_one_gradient_at_a_time(device, wanted):
    site = VARIANTS["top_k"](Site.random(device, batch=(1, 1), queries=12)).frozen()
    site.tensors["t1" if wanted == "t0" else wanted].requires_grad_()
    assert len(check(site)) == 2


def test_offsets_beyond_int32(device):
    site = Site.random(device, batch=(1,), queries=18, dtype=BF16)
    far = torch.empty_strided(site.key.shape, (16, 2**27, 1), dtype=BF16, device=device)
    site.key = leaf(far.copy_(site.key.detach()))
    check(site)


def test_a_table_shorter_than_the_keys_is_an_error(device):
    site = Site.random(device, queries=9)
    site.score = op.add(site.score, site.read(torch.zeros(8, device=device), COL))
    with pytest.raises(IndexError, match="out of bounds"):
        fused(site)


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_huge_logits_have_no_query_or_key_gradient(device, dtype):
    site = Site.random(device, queries=70, dtype=dtype)
    site.query, site.key, site.score = leaf(site.query * 1e5), leaf(site.key * 1e5), op.mul(SCORE, 0.3)
    got, want = fused(site), plain(site, exact=True)
    assert not got["query"].any() and not got["key"].any()
    assert error(got["out"], want["out"]) < 1e-6 and error(got["value"], want["value"]) < 8e-3


def test_nan_stays_in_its_row(device):
    site = Site.random(device, queries=9)
    site.query.detach()[0, 0, 3, 5] = math.nan
    assert check(site)["out"].isnan().any(-1).nonzero().tolist() == [[0, 0, 3]]


def test_rows_wholly_at_minus_infinity_are_nan(device):
    site = Site.random(device, batch=(2,), queries=9)
    keep = torch.ones(2, 9, 9, dtype=torch.bool, device=device)
    keep[1, 2] = False
    add_mask(site, keep, B0, ROW, COL, fill=-math.inf)
    assert check(site)["out"].isnan().any(-1).nonzero().tolist() == [[1, 2]]


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_scales_that_are_not_positive(device, scale):
    site = Site.random(device, queries=9)
    site.score = op.mul(SCORE, scale)
    check(VARIANTS["causal"](site))


def test_a_soft_mask_loses_to_a_large_enough_score(device):
    site = VARIANTS["soft_padding"](Site.random(device, batch=(1,), queries=4, keys=400)).frozen()
    assert site.tiles()[1] == ["#+.."]
    site.key[0, -1] = site.query[0, 0] * 1e4
    assert torch.allclose(check(site)["out"][0, 0], site.value[0, -1])


def test_the_longest_chain_that_is_allowed(device):
    site = Site.random(device, batch=(1,), queries=5)
    for n in range(98):
        step = op.sin if n < 8 else op.abs
        site.score = step(site.score) if n % 2 else op.maximum(site.score, site.score)
    assert lowerings.unsupported(site.describe(), None) is None
    check(site)


def test_offset_keys_and_values_leave_the_query_gradient_better_than_eager(device):
    site = Site.random(device, batch=(1,), queries=128, keys=512, width=64, dtype=BF16)
    site.key, site.value = leaf(site.key + 8), leaf(site.value + 8)
    want = plain(site, exact=True)["query"]
    assert error(fused(site)["query"], want) <= error(plain(site, exact=False)["query"], want)


def test_exact_kernels_multiply_in_float32(device):
    site = VARIANTS["softcap"](Site.random(device, queries=30, dtype=BF16))
    want = plain(site, exact=True)["out"].to(BF16)
    wrong = [(fused(site, exact=exact)["out"] != want).float().mean() for exact in (True, False)]
    assert wrong[0] < 0.01 < wrong[1]


def test_masked_keys_get_no_bias_gradient(device):
    site = VARIANTS["top_k"](Site.random(device, queries=30, dtype=BF16))
    gradient, kept = fused(site)["t1"], site.aux[0]
    assert gradient.shape == kept.shape and not gradient[~kept].any() and gradient[kept].any()


def test_one_query_against_each_number_of_visible_keys(device):
    """In bfloat16 with inputs times 5, where eager is up to 3% off."""
    visible = torch.arange(100, 1001, 10, device=device)
    site = Site.random(device, batch=(1,), queries=1, keys=1000, width=64, dtype=BF16).frozen()
    site.query, site.key, site.value = site.query.expand(1, len(visible), 64) * 5, site.key * 5, site.value * 5
    add_mask(site, torch.arange(1000, device=device) < visible[:, None], ROW, COL)
    sites = [site]  # every count at once, as rows; then as single queries, which split the keys
    for row in range(0, len(visible), 1 if device == "cuda" else 45):
        sites.append(Site(site.query[:, row : row + 1], site.key, site.value, site.score, [site.aux[0][row : row + 1]]))
    for each in sites:
        got, want = fused(each)["out"], plain(each, exact=True)["out"]
        assert ((got - want).abs().amax(-1) < 0.01 * want.abs().amax(-1)).all()


@pytest.mark.parametrize("name", ["relative_table", "gathered_lines"])
def test_deterministic_mode_repeats_its_bits(device, name, monkeypatch):
    monkeypatch.setattr("inductor_ext.lowerings.backends.portable.aux_grads.CHUNK_ELEMENTS", 1)
    site = VARIANTS[name](Site.random(device, batch=(4 if device == "cuda" else 1, 1), queries=140, keys=20))
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        first, second = check(site), fused(site)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first[key], second[key]) for key in first)


def test_a_bias_shared_by_many_positions_is_summed_in_shares(device):
    check(VARIANTS["pair_bias"](Site.random(device, batch=(16, 1), queries=5)))


def test_calls_from_several_threads(device):
    sites = [VARIANTS["causal"](Site.random(device, batch=(1,), queries=5 + n % 2)) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for site, got in zip(sites, pool.map(fused, sites), strict=True):
            assert error(got["key"], plain(site, exact=True)["key"]) < 1e-5


def spoil_hard_rows(out, kept, row_max, row_sum, floor):
    hard = ~(row_sum > 0)
    out[hard] = kept[hard] = math.nan
    row_max[hard] = floor


def set_hard_rows_aside(do, row_sum, accumulator, own, aside):
    assert not accumulator.any()
    for tensor, place in zip(own, aside, strict=True):
        place.copy_(tensor)
    do.mul_((row_sum > 0)[..., None])


def put_back(own, aside):
    for tensor, place in zip(own, aside, strict=True):
        tensor.copy_(place)


class OnlyTheFastPath:
    """A backend made of the portable kernels, whose work on hard rows is undone."""

    name, kind = "fast", Kind.NATIVE

    def unsupported(self, problem):
        return None

    def choices(self, problem):
        if problem.direction == "backward":
            return [Choice("fast", lambda: self._backward(problem), self.kind)]
        tensors = {"out": "OUT", "kept": "OUT32", "row_max": "MAX", "row_sum": "SUM"}
        spoil = LaunchPlan((AtenCall(spoil_hard_rows, tensors, constants={"floor": problem.analysis.floor}),))
        return [
            forward.with_fixup(problem, Choice("fast", lambda: forward.choices(problem)[0].plan + spoil, self.kind))
        ]

    def _backward(self, problem):
        whole = backward.both_passes(problem, *(backward.pass_tilings(problem, x)[0] for x in backward.PASSES)).plan
        # The portable passes write the rows' workspace too, which the fix-up needs as the preprocess left it.
        own = {name: each.shape for name, each in problem.workspace.items() if name != "COUNTER"}
        own["DO"] = problem.tensors["DO"].shape
        aside = tuple(Buffer(f"{name}_ASIDE", shape) for name, shape in own.items())
        moved = {"own": tuple(own), "aside": tuple(each.name for each in aside)}
        before = AtenCall(set_hard_rows_aside, {"do": "DO", "row_sum": "SUM", "accumulator": "DQ32", **moved})
        fast = LaunchPlan((before, *whole.nodes, AtenCall(put_back, moved)), (*whole.buffers, *aside))
        return backward.plan_preprocess(problem, backward.dq_accumulator(problem)) + fast + backward.plan_fixup(problem)


@pytest.mark.parametrize("name", ["left_padding", "bias_under_padding", "sinks", "soft_causal"])
def test_the_fixup_completes_a_backend_that_has_only_the_fast_path(device, name, monkeypatch):
    monkeypatch.setattr(pipeline, "backends", lambda: [OnlyTheFastPath()])
    check(VARIANTS[name](Site.random(device, batch=(2, 2), queries=40, kv_batch=(2, 1))), only="fast")


@pytest.mark.gpu
def test_more_batch_positions_than_a_grid_axis_holds(device):
    check(VARIANTS["padding"](Site.random(device, batch=(2200, 32), queries=5, dtype=FP16)))


@pytest.mark.gpu
def test_more_elements_than_int32_counts(device):
    site = VARIANTS["causal"](Site.random(device, batch=(66000,), queries=256, width=128, dtype=BF16))
    site.key, site.value = site.key.detach(), site.value.detach()
    site.cotangents = lambda: (site.value, None)
    got = fused(site)
    last = Site(leaf(site.query[-1:]), site.key[-1:], site.value[-1:], site.score)
    last.cotangents = lambda: (last.value, None)
    assert all(error(got[name][-1:], want) < 0.02 for name, want in plain(last, exact=True).items())


@pytest.mark.gpu
def test_131072_tokens_in_linear_memory(device):
    site = VARIANTS["documents"](Site.random(device, batch=(1, 1), queries=2**17, width=64, dtype=BF16))
    ids = site.aux[0].copy_(torch.arange(2**17, device=device) // 3000)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = fused(site)
    assert torch.cuda.max_memory_allocated() - before < 2**29
    tail = slice(2**17 // 3000 * 3000, None)
    last = Site(*(leaf(x[..., tail, :]) for x in (site.query, site.key, site.value)), site.score, [ids[:, tail]] * 2)
    last.cotangents = lambda: (site.cotangents()[0][..., tail, :], None)
    assert all(error(got[name][..., tail, :], want) < 0.02 for name, want in plain(last, exact=True).items())


@pytest.mark.gpu
def test_graph_replays_follow_the_mask_and_the_seed(device):
    site = VARIANTS["padding_dropout"](Site.random(device, batch=(8, 8), queries=512, width=64, dtype=BF16))
    driver, graph = Driver(only=None), torch.cuda.CUDAGraph()
    outputs, gradients, seed = site.outputs(), site.gradients(), site.inputs()["SEED"] + 1
    with torch.cuda.graph(graph):  # nothing is built or tuned yet
        inputs = site.inputs() | {"SEED": seed}
        driver.run("forward", site, inputs | outputs)
        driver.run("backward", site, inputs | saved_of(outputs) | gradients)
    site.aux[0].copy_(site.aux[0].flip(0))
    seed -= 1
    graph.replay()
    want = plain(site, exact=True)
    assert error(outputs["OUT"], want["out"]) < 0.01 and error(gradients["DK"], want["key"]) < 0.01
