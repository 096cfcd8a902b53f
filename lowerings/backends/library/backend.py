"""PyTorch's own fused kernels as a backend, where a site means exactly what they compute.

Their forward serves only sites that need no gradient: it returns a rounded output, and a backward needs the lost bits.
"""

from __future__ import annotations

from functools import partial

import torch

from inductor_ext.ir import PROB, SCORE
from inductor_ext.ir.expr import simplify
from inductor_ext.lowerings.backends.base import Choice, Kind
from inductor_ext.lowerings.backends.library import sdpa
from inductor_ext.lowerings.backends.portable import backward, calls, forward
from inductor_ext.lowerings.backends.portable.configs import Tiling
from inductor_ext.lowerings.backends.portable.launches import Caller, context_for, launch_kernel
from inductor_ext.lowerings.plan import AtenCall, Buffer, LaunchPlan
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import TensorMeta
from inductor_ext.lowerings.sizes import ceil_div, hint, product

MIN_QUERIES = 128


def _is_causal(problem: Problem) -> bool:
    return problem.analysis.band is not None and problem.window[1] == 0 and problem.seqlen_q == problem.seqlen_k


def _why_not_plain(problem: Problem) -> str | None:
    analysis, attention, (low, high) = problem.analysis, problem.attention, problem.window
    if analysis.precise:
        return "it needs float32 products"
    extras = attention.dropout or attention.returns_lse or analysis.sink or analysis.mask or analysis.weight != PROB
    if extras or simplify.peel_factor(analysis.logits["full"])[0] != SCORE:
        return "it is more than plain or causal attention"
    if low > 1 - problem.seqlen_q or not (_is_causal(problem) or high >= problem.seqlen_k - 1):
        return "its mask is a band other than the causal one of a square"
    return None


def _has_heads(tensor: TensorMeta) -> bool:
    """Whether it is aligned, and can be viewed as `[batch, heads, length, head size]`."""
    dims = [(size, stride) for size, stride in zip(tensor.shape[:-1], tensor.strides, strict=False) if size != 1]
    heads = [(size, stride) for size, stride in zip(tensor.shape[1:-2], tensor.strides[1:], strict=False) if size != 1]
    merge = all(outer == size * inner for (_, outer), (size, inner) in zip(heads, heads[1:], strict=False))
    return (
        tensor.aligned and tensor.strides[-1] == 1 and merge and all(stride and stride % 8 == 0 for _, stride in dims)
    )


def _usable(problem: Problem) -> list[sdpa.Library]:
    """Those that PyTorch would run. It asks for tensors, of which only the type and the head size matter."""
    attention, device = problem.attention, problem.device.torch_device

    def example(name: str) -> torch.Tensor:
        tensor = problem.tensors[name]
        heads = hint(product(tensor.shape[1:-2] if len(problem.batch) > 1 else tensor.shape[:-2]))
        shape = (1, heads, min(hint(tensor.shape[-2]), MIN_QUERIES), tensor.shape[-1])
        return torch.empty(shape, dtype=tensor.dtype, device=device, requires_grad=attention.needs_grad)

    q, k, v = map(example, "QKV")
    with torch.enable_grad():  # some head sizes have a forward but no backward
        params = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, _is_causal(problem), k.shape[1] != q.shape[1])
        return [each for each in sdpa.LIBRARIES if each.sdpa_backend in attention.backends and each.can_use(params)]


def _constants(problem: Problem, library: sdpa.Library) -> dict[str, object]:
    scale = simplify.peel_factor(problem.analysis.logits["full"])[1]
    return {"library": library, "causal": _is_causal(problem), "scale": scale}


def _by_rows(problem: Problem, caller: Caller, buffers: dict[str, Buffer] | None = None) -> LaunchPlan:
    context, grid = context_for(problem, Tiling(32, 16, 4, 1)), problem.batch_heads * ceil_div(problem.seqlen_q, 32)
    return launch_kernel(problem, caller, context, grid, buffers=buffers)


def plan_forward(problem: Problem, library: sdpa.Library) -> LaunchPlan:
    tensors = {"q": "Q", "k": "K", "v": "V", "out": "OUT", "row_max": "MAX"}
    node = AtenCall(sdpa.library_forward, tensors, constants=_constants(problem, library))
    return LaunchPlan((node,), (problem.workspace["MAX"],)) + _by_rows(problem, calls.library_rows)


def plan_backward(problem: Problem, library: sdpa.Library) -> LaunchPlan:
    """DQ holds the surrogate output until the library has read it."""
    lse = Buffer("LSE", (*problem.batch, problem.seqlen_q))
    tensors = {"do": "DO", "q": "Q", "k": "K", "v": "V", "lse": "LSE"}
    tensors |= {name.lower(): name for name in ("DQ", "DK", "DV") if name in problem.tensors}
    constants = _constants(problem, library) | {"early_scale": problem.analysis.early_scale}
    fast = LaunchPlan((AtenCall(sdpa.library_backward, tensors, constants=constants),))
    surrogate = _by_rows(problem, calls.surrogate_output, {"LSE": lse})
    return backward.plan_preprocess(problem) + surrogate + fast + backward.plan_fixup(problem, clamps=False)


class Libraries:
    name, kind = "library", Kind.LIBRARY

    def unsupported(self, problem: Problem) -> str | None:
        attention, is_forward = problem.attention, problem.direction == "forward"
        if not problem.device.is_card:
            return "the kernels do not run on a card"
        if attention.mods:
            return "it applies no mods"
        if is_forward and attention.needs_grad:
            return "its forward keeps no float32 output for the backward"
        if not is_forward and ("DQ" not in problem.tensors or attention.query.head_dim != attention.value.head_dim):
            return "its backward needs the query's gradient, and equal head sizes"
        if reason := _why_not_plain(problem) or backward.why_no_fixup(problem):
            return reason
        if problem.int64_index or problem.seqlen_q < MIN_QUERIES or problem.batch_heads >= 2**16:
            return f"there are fewer than {MIN_QUERIES} queries, or a size is too large"
        operands = (problem.tensors[name] for name in ("Q", "K", "V", "DO", "DQ") if name in problem.tensors)
        if not all(attention.key.spans[: max(len(problem.batch) - 1, 1)]) or not all(map(_has_heads, operands)):
            return "the operands are not aligned tensors of batches and heads"
        return None

    def choices(self, problem: Problem) -> list[Choice]:
        if problem.direction == "backward":
            return [Choice(each.name, partial(plan_backward, problem, each), self.kind) for each in _usable(problem)]
        fast = (Choice(each.name, partial(plan_forward, problem, each), self.kind) for each in _usable(problem))
        return [forward.with_fixup(problem, choice) for choice in fast]


BACKEND = Libraries()
