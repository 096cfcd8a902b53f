"""Compiled classifiers of blocks are held to their mask, and kept from the fault of ptxas that once spoiled them."""

import warnings

import pytest
import torch

from inductor_ext import InductorExtWarning, lowerings
from inductor_ext.ir import KEY, QUERY
from inductor_ext.ir.expr import index
from inductor_ext.lowerings.block_mask import direct_mask, layout
from inductor_ext.lowerings.block_mask.direct_mask import DirectMask
from inductor_ext.lowerings.codegen import negation, source
from tests.faults import with_fault
from tests.lowerings.harness import BF16, Site, check, op
from tests.lowerings.variants import VARIANTS, keep_only, neighbourhood

pytestmark = pytest.mark.filterwarnings("error::inductor_ext.InductorExtWarning")


def direct(site):
    mask = lowerings.mask_of(site.describe())
    return DirectMask(mask, [site.aux[slot] for slot in mask.slots], site.params, site.batch, *site.lengths)


@pytest.mark.gpu
@pytest.mark.parametrize("sides", [(32, 32, 4), (16, 16, 8), (24, 20, 5)])
def test_neighbourhoods_in_three_dimensions(device, sides):
    site = Site.random(device, queries=sides[0] * sides[1] * sides[2], width=64, dtype=BF16)
    check(neighbourhood(site, sides, (4, 4, 1)), only=None)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="sm_90's")
def test_the_fault_of_ptxas_itself_is_caught(device, monkeypatch):
    monkeypatch.setattr(negation, "is_at_risk", lambda ptx: False)
    lowerings.clear_caches()
    site = neighbourhood(Site.random(device, queries=4096, dtype=BF16).frozen(), (32, 32, 4), (4, 4, 1))
    with pytest.warns(InductorExtWarning, match="disagrees with the mask"):
        assert direct(site).agrees_with(site.block_mask())


@pytest.mark.parametrize(
    ("ptx", "at_risk"),
    [
        ("neg.s32 \t%r2, %r1;\n\tmax.s32 \t%r4, %r3, %r2;", True),
        ("sub.s32 \t%r2, 0, %r1;\n\tmov.b32 \t%r9, %r2;\n\tmin.s32 \t%r4, %r9, 7;", True),
        ("mul.lo.s32 \t%r2, %r1, -1;\n\tmin.u32 \t%r4, %r2, %r3;", True),
        ("neg.s32 \t%r2, %r1;\n\tmax.s32 \t%r4, %r3, %r22;", False),
        ("sub.s32 \t%r2, %r5, %r1;\n\tmul.lo.s32 \t%r6, %r1, -10;\n\tmax.s32 \t%r4, %r6, %r2;", False),
    ],
)
def test_negations_that_reach_a_maximum_are_respelled(ptx, at_risk):
    assert negation.is_at_risk(ptx) == at_risk
    assert not negation.is_at_risk(negation.respelled(ptx))
    assert not at_risk or "not.b32 flipped, %r1; add.s32 %r2, flipped, 1;" in negation.respelled(ptx)


@pytest.mark.parametrize("dtype", [torch.bool, BF16, torch.float64])
def test_one_element_keeps_a_stored_block_from_counting_as_uniform(device, dtype):
    site, keep = Site.random(device, queries=256, keys=300), torch.ones(256, 300, dtype=torch.bool, device=device)
    keep[:, 128:256], keep[255, 127], keep[127, 255] = False, False, True
    if dtype == torch.bool:
        keep_only(site, site.read(keep, index(QUERY), index(KEY)))
    else:
        added = torch.zeros(keep.shape, dtype=dtype, device=device).masked_fill(~keep, torch.finfo(dtype).min)
        site.score = op.add(site.score, site.read(added, index(QUERY), index(KEY)))
    mask, found = lowerings.mask_of(site.describe()), site.block_mask()
    assert layout.parts_of(found, mask, *site.lengths).states.clamp(min=0).tolist() == [[[2, 1, 2], [1, 0, 2]]]
    assert direct(site).agrees_with(found)


@pytest.mark.parametrize("name", ["documents", "causal_buffer", "left_padding", "flex_blocks"])
def test_torchs_map_is_the_kernels_map(device, name):
    site = VARIANTS[name](Site.random(device, batch=(2, 1), queries=200, keys=300))
    compiled, mask = site.block_mask(), direct(site)
    filled = torch.full_like(compiled, -1)
    mask.fill(filled)
    ours, theirs = (layout.parts_of(each, mask.mask, 200, 300) for each in (filled, compiled))
    assert torch.equal(ours.states, theirs.states) and mask.agrees_with(filled)


# The pattern, its replacement, what the kernels with the fault hold, the variant, and how many classifiers have it.
FAULTS = {
    "a live block is skipped": (r"tl.where\(all_masked,", "tl.where(blocks == 0,", "", "documents", 1),
    "a partial block is full": (r"\(FULL - \(seen >> 1 & 1\)\)", "FULL", "", "additive_causal", 2),
    "a list is short": (r"NUM_LIVE\), count\)", "NUM_LIVE), count // 2)", "", "documents", 2),
    "a bit is lost": (r"1 << \(j & 31\)", "1 << (j & 31) & -9", "", "causal_buffer", 2),
    "it does not build": (r"\Aimport triton\n", "import no_such_compiler\n", "def ranges", "documents", 1),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_classifier_is_replaced(device, monkeypatch, fault):
    pattern, replacement, only, name, retreats = FAULTS[fault]
    monkeypatch.setattr(source, "finish", with_fault(pattern, replacement, only))
    lowerings.clear_caches()
    site = VARIANTS[name](Site.random(device, batch=(1,), queries=256, dtype=BF16)).frozen()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            check(site, only=None)
    assert sum(each.category is InductorExtWarning for each in caught) == retreats


def test_a_classifier_is_checked_once_in_each_shape_bucket(device, monkeypatch):
    checked, agrees = [], DirectMask.agrees_with
    monkeypatch.setattr(
        DirectMask, "agrees_with", lambda self, found: checked.append(self.seqlen_k) or agrees(self, found)
    )
    lowerings.clear_caches()
    for keys in (136, 136, 200, 264):
        VARIANTS["padding"](Site.random(device, batch=(2,), queries=2, keys=keys)).inputs()
    assert checked == [136, 264]


def test_a_large_map_is_checked_on_a_sample(device, monkeypatch):
    monkeypatch.setattr(direct_mask, "CHECKED_BLOCKS", 4)
    site = VARIANTS["additive_causal"](Site.random(device, batch=(1,), queries=384, dtype=BF16))
    found, state = site.block_mask(), torch.get_rng_state()
    assert direct(site).agrees_with(found) and torch.equal(torch.get_rng_state(), state)
    site.aux[0].fill_(-1.0)
    assert not direct(site).agrees_with(found)
