"""Trains on a faulty kernel until the guard notices."""

import contextlib
import re
import warnings
from dataclasses import dataclass

import pytest
import torch
from torch.utils._pytree import tree_leaves

import inductor_ext
from inductor_ext import lowerings
from inductor_ext.guard import sampling
from inductor_ext.integration import fuse_attention
from inductor_ext.lowerings.block_mask import builder
from inductor_ext.lowerings.codegen import source
from inductor_ext.records import NoteKind
from tests.attention import DEVICE, TOLERANCE, assert_fused, distance, sites, without_codegen
from tests.faults import with_fault
from tests.guard.simulated_graphs import SimulatedGraphs
from tests.planted.layers import DRIFTS

CHECK_EVERY, ONSET, PATIENCE = 20, 5, 400  # in steps
SAMPLED_SCORES = 2**13  # so that a check sees only a part of these small layers, as it does of real ones


@dataclass(frozen=True)
class Finding:
    error: float  # the most that a result moves, as a share of its largest element
    missed: int | None  # faulty steps before the one that was caught; None if none was

    @property
    def is_harmful(self):
        return not self.error <= TOLERANCE[torch.bfloat16]


def compiled(attend, graphs=False, **flags):
    lowerings.clear_caches()
    torch._dynamo.reset()
    inductor_ext.reset()
    options = {f"inductor_ext.{name}": value for name, value in {"kernel": "template", **flags}.items()}
    return torch.compile(attend, backend="inductor_ext", options=options | {"triton.cudagraphs": graphs})


def step(function, operands, drift=None):
    operands, scale = DRIFTS[drift](*operands) if drift else (operands, 1)
    operands = [each.detach().requires_grad_(each.is_floating_point()) for each in operands]
    torch.manual_seed(1)
    outputs = tree_leaves(function(*operands))
    wanted = [each for each in operands if each.requires_grad]
    gradients = torch.autograd.grad(outputs, wanted, [torch.randn_like(each) * scale for each in outputs])
    return [each.detach().cpu().clone() for each in (*outputs, *gradients)]


def is_caught():
    (site,) = sites()
    return site.status == "rejected" or any(note.kind is NoteKind.FELL_BACK for note in site.notes)


def steps_missed(fault, attend, operands, graphs):
    function = compiled(attend, graphs, check_every=CHECK_EVERY)
    for _ in range(ONSET if fault.drift else 0):
        step(function, operands)
        assert_fused()
    for missed in range(PATIENCE):
        step(function, operands, fault.drift)
        if is_caught():
            return missed
    return None


def run(fault, graphs):
    torch.manual_seed(0)
    (attend, operands), hits = fault.layer(), []
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(builder, "_given_up", set())
        patch.setattr(fuse_attention, "TINY_WORK", 0)  # or these small layers would have no block mask
        patch.setattr(sampling, "SCORES", SAMPLED_SCORES)
        with without_codegen():
            healthy = step(compiled(attend), operands, fault.drift)
            assert_fused()
            edit = with_fault(re.escape(fault.code), fault.becomes.replace("@", fault.code), fault.only, hits)
            patch.setattr(source, "finish", edit)
            faulty = step(compiled(attend, guard="off"), operands, fault.drift)
            assert any(hits) and sites()[0].status == "fused", (sites()[0].reason, hits)
        error = max(distance(ours.nan_to_num(torch.inf), theirs) for ours, theirs in zip(faulty, healthy, strict=True))
        if any("disagrees with the mask" in str(each.message) for each in caught):  # that check needs no guard
            return Finding(error, 0)
        if graphs and DEVICE == "cpu":
            SimulatedGraphs(patch)
        with contextlib.nullcontext() if graphs else without_codegen():
            return Finding(error, steps_missed(fault, attend, operands, graphs))
