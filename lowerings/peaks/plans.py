"""Plans that read a forward's row maxima, MAX, and its output, OUT, and fill PEAKS."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from inductor_ext.ir.shapes import contiguous
from inductor_ext.lowerings.analysis.score import FLOOR
from inductor_ext.lowerings.caches import BoundedCache
from inductor_ext.lowerings.call import Call, Placement
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.codegen.launches import launch
from inductor_ext.lowerings.codegen.module import KernelCall, calling, tuple_of
from inductor_ext.lowerings.device import Device, device_of
from inductor_ext.lowerings.executor import BoundPlan, CompiledPlan
from inductor_ext.lowerings.plan import AtenCall, LaunchPlan
from inductor_ext.lowerings.shapes import Integer, Shapes, long_stride
from inductor_ext.lowerings.sizes import ceil_div, product

_PARTS = 128  # about one for each SM
# For every part of the call: the largest finite logit, how far below 0 a row's largest one lies at most, and the size
# of the largest output, in which a NaN counts as inf. Rows below FLOOR are masked, and would hide all others.
PEAKS = contiguous((3, _PARTS), torch.float32)
_ROW_STEP = 7  # between the output's rows that are read; odd, so that they lie at every place in a tile
_TILE = 4096  # elements

_latest: BoundedCache[CompiledPlan] = BoundedCache()


def _peaks_by_torch(row_max: Tensor, out: Tensor, peaks: Tensor) -> None:
    """`peaks` may be pinned memory, to which only a dense copy goes without a wait."""
    logit = row_max.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
    depth = -row_max.where(row_max > FLOOR, 0).amin().clamp_(max=0)
    output = torch.linalg.vector_norm(out, math.inf, dtype=peaks.dtype).nan_to_num(math.inf, math.inf)
    peaks.copy_(torch.stack([each.expand(_PARTS) for each in (logit, depth, output)]), non_blocking=True)


def plan_peaks(call: Call, device: Device) -> LaunchPlan:
    shapes, head_dim = Shapes(call, device, {}), call.views["OUT"].shape[-1]
    out, ctas = shapes.tensors["OUT"], 1 if device.interpreted else _PARTS
    sizes = {f"OUT_n{dim}": Integer(size, long=True) for dim, size in enumerate(out.shape[:-1])}
    strides = {f"OUT_s{dim}": long_stride(stride) for dim, stride in enumerate(out.strides[:-1])}
    integers = {
        "MAX_ROWS": Integer(shapes.tensors["MAX"].numel, long=True),
        "OUT_ROWS": Integer(product(out.shape[:-1]), long=True),
        "COLUMN_STRIDE": Integer(out.strides[-1], unit=True),
    }
    width = 1 << (head_dim - 1).bit_length()
    config = {"parts": _PARTS, "ctas": ctas, "tile": _TILE, "head_dim": head_dim, "width": width, "floor": FLOOR}
    arguments = {
        "logits": tuple_of(["MAX", "MAX_ROWS"]),
        "outputs": tuple_of(["OUT", "OUT_ROWS", tuple_of(sizes), tuple_of(strides), "COLUMN_STRIDE"]),
        "peaks": "PEAKS",
    }
    body = calling("attention_peaks", [KernelCall(f"{__package__}.kernels", "find_peaks", config, arguments)])
    return shapes.finish(launch(shapes, body, ctas, sizes | strides | integers))


def _compiled(call: Call) -> CompiledPlan:
    """The latest such plan serves again if it can: under a growing cache, each call has new sizes."""
    key = call.signature, call.views["OUT"].dtype, call.views["OUT"].shape[-1], len(call.views["MAX"].shape)
    if (found := _latest.get(key)) is None or not found.is_right_for(call):
        with compiler.building():
            found = CompiledPlan(plan_peaks(call, device_of(call.device)), device_of(call.device))
        _latest.add(key, found)
    return found


def _call(row_max: Placement, out: Placement, device: torch.device) -> Call:
    (*batch, rows, head_dim), (*batch_strides, row_stride, column_stride) = out.shape, out.strides
    shape, strides = (ceil_div(rows, _ROW_STEP), head_dim), (row_stride * _ROW_STEP, column_stride)
    views = {
        "MAX": replace(row_max, base=0),
        "OUT": replace(out, base=1, shape=(*batch, *shape), strides=(*batch_strides, *strides)),
        "PEAKS": Placement(2, 0, *PEAKS, aligned=True),
    }
    return Call(tuple(batch), rows, rows, (), views, device)


def build_peaks_ahead(out: Placement, device: torch.device) -> None:
    row_max = Placement(0, 0, *contiguous(out.shape[:-1], torch.float32), aligned=True)
    compiler.build_ahead([plan_peaks(_call(row_max, out, device), device_of(device))], device_of(device))


def bind_peaks(row_max: Placement, out: Placement, device: torch.device, has_kernels: bool) -> BoundPlan:
    """For three tensors: those in which `row_max` and `out` lie, and one in the layout of `PEAKS`.

    Where the site has kernels it is one launch, since torch's operations would take the host as long as the forward.
    """
    call = _call(row_max, out, device)
    if has_kernels:
        compiled = _compiled(call)
    else:
        node = AtenCall(_peaks_by_torch, {"row_max": "MAX", "out": "OUT", "peaks": "PEAKS"})
        compiled = CompiledPlan(LaunchPlan((node,)), Device.without_kernels(device))
    return BoundPlan(compiled, call, len(call.views))
