"""Which sites a library takes, and their plans."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from inductor_ext.ir import PROB, Attention
from inductor_ext.ir.expr.simplify import ZERO
from inductor_ext.lowerings.analysis.saved_tensors import SAVED
from inductor_ext.lowerings.analysis.score import analyse
from inductor_ext.lowerings.analysis.support import OPERAND_TYPES, past_expression_limit
from inductor_ext.lowerings.call import Call, aux_name
from inductor_ext.lowerings.device import Device
from inductor_ext.lowerings.executor import BoundPlan, CompiledPlan
from inductor_ext.lowerings.library_only import libraries
from inductor_ext.lowerings.library_only.bias import additive, is_only_banded
from inductor_ext.lowerings.library_only.libraries import LIBRARIES, DeviceLibrary
from inductor_ext.lowerings.library_only.passes import Recipe, library_backward, library_forward
from inductor_ext.lowerings.pipeline import Lowering
from inductor_ext.lowerings.plan import AtenCall, Buffer, LaunchPlan
from inductor_ext.lowerings.problem import Direction
from inductor_ext.lowerings.shapes import bucket

MAX_PADDING = 1.5  # the wider head over the narrower one, past which the padded products cost more than fusion gains


def _width(attention: Attention, library: DeviceLibrary) -> int:
    return math.ceil(max(attention.query.head_dim, attention.value.head_dim) / library.alignment) * library.alignment


def _dtype(attention: Attention) -> torch.dtype:
    return torch.promote_types(attention.query.dtype, attention.value.dtype)


def _what_it_lacks(attention: Attention) -> str | None:
    """The part of the site that no library has."""
    narrow, wide = sorted((attention.query.head_dim, attention.value.head_dim))
    if not {attention.query.dtype, attention.value.dtype} <= set(OPERAND_TYPES):
        return "cannot be checked in this type"
    if not narrow or wide > MAX_PADDING * narrow:
        return "needs keys and values of about one head size"
    if attention.dropout:
        return "has no dropout that can be checked"
    if attention.sink is not None or attention.returns_lse or attention.mods:
        return "has no sinks, statistics or mods"
    if any(tensor.needs_grad for tensor in attention.aux):
        return "gives a bias no gradient"
    if past_expression_limit(attention) or additive(analysis := analyse(attention)) is None:
        return "takes only a scale, masks and biases in the score"
    return None if analysis.weight == PROB else "cannot change the weights after the softmax"


def library_unsupported(attention: Attention, device: torch.device) -> str | None:
    """Why PyTorch's fused attention cannot run the site, if so. The reason goes on from that subject."""
    if (library := LIBRARIES.get(device.type)) is None:
        return "is not known there"
    if library.sdpa_backend not in attention.backends:
        return "is switched off by `sdpa_kernel`"
    if reason := _what_it_lacks(attention):
        return reason
    runs = libraries.runs(device, _dtype(attention), _width(attention, library), attention.needs_grad)
    return None if runs else "has no kernel for this type and head size"


class LibraryKernels:
    """What `Kernels` is to the other sites. `fp32_matmul` gives the library float32 operands."""

    def __init__(self, attention: Attention, fp32_matmul: bool = False) -> None:
        self.analysis, self.fp32_matmul = analyse(attention), fp32_matmul
        self.identity: Hashable = self.analysis, fp32_matmul

    def _recipe(self, call: Call) -> Recipe:
        analysis, library, score = self.analysis, LIBRARIES[call.device.type], additive(self.analysis)
        assert score is not None
        low, high = analysis.band_limits(call.params, call.seqlen_q, call.seqlen_k)
        causal = is_only_banded(analysis) and call.seqlen_q == call.seqlen_k and low <= 1 - call.seqlen_q and high == 0
        dtype = torch.float32 if self.fp32_matmul else _dtype(analysis.attention)
        score = replace(score, bias=ZERO) if causal else score
        return Recipe(analysis, library, score, causal, dtype, _width(analysis.attention, library))

    def bind(
        self, direction: Direction, call: Call, tensors: Sequence[Tensor], may_borrow: bool = False
    ) -> tuple[BoundPlan, Lowering]:
        """A plan costs nothing here, so none is borrowed."""
        names: dict[str, str | tuple[str, ...]] = {
            "operands": ("Q", "K", "V"),
            "aux": tuple(aux_name(slot) for slot in range(len(self.analysis.attention.aux))),
            "saved": SAVED if self.analysis.attention.needs_grad else (),
        }
        if direction == "forward":
            names |= {"out": "OUT", "lse": "MAX"} | ({"peaks": "PEAKS"} if "PEAKS" in call.views else {})
        else:
            names |= {"incoming": "DO"} | {name.lower(): name for name in ("DQ", "DK", "DV") if name in call.views}
        recipe, function = self._recipe(call), library_forward if direction == "forward" else library_backward
        node = AtenCall(function, names, constants={"params": call.params, "recipe": recipe})
        plan = LaunchPlan((node,), () if "MAX" in call.views else (Buffer("MAX", (*call.batch, call.seqlen_q)),))
        compiled = CompiledPlan(plan, Device.without_kernels(call.device))
        sizes = bucket(math.prod(call.batch), call.seqlen_q, call.seqlen_k)
        name = f"{recipe.library.name}, float32" if self.fp32_matmul else recipe.library.name
        return BoundPlan(compiled, call, len(tensors)), Lowering(sizes, plan, name, uses_library=True)

    def tiles(self, call: Call, tensors: Sequence[Tensor]) -> tuple[dict[str, int], list[str]]:
        """A library has no block mask."""
        return {}, []

    def source(self) -> None:
        """Nor is any code generated."""
