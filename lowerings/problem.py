"""One call as kernels see it: tensors and integers under the names that kernel source uses."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from inductor_ext.ir import Expr, param
from inductor_ext.ir.index import BLOCK
from inductor_ext.lowerings.analysis import saved_tensors
from inductor_ext.lowerings.analysis.masks import Mask
from inductor_ext.lowerings.analysis.score import ScoreAnalysis, plain_axis
from inductor_ext.lowerings.call import Gradients, Inputs, Outputs
from inductor_ext.lowerings.codegen.printer import NARROW
from inductor_ext.lowerings.steps import Run, Scratch, Tensors

STRIDED = ("Q", "K", "V", "OUT", "DO", "DQ", "DK", "DV")
# Planes of the backward's ROWS: see templates/backward_queries.py.jinja.
ROW_PLANES = 5
DECODE_QUERIES = 32  # up to which a call's time goes into reading its keys and values


@dataclass(frozen=True)
class Candidate:
    """One way to run a pass. `build` compiles it, and raises if it does not fit the card."""

    name: str
    build: Callable[[], Run]
    accumulates: bool = False  # a backward that adds dQ to DQ32, a zeroed float32 sum
    # The slot of a bias whose gradient a backward adds to TABLES, a zeroed float32 tensor of the bias's shape.
    pair_slot: int | None = None
    keys_only: bool = False  # a backward that leaves dQ to the portable template


@dataclass(frozen=True)
class Card:
    name: str
    capability: int  # 0 for the interpreter
    processors: int
    shared_memory: int  # bytes that one block may use


# Stand-ins for compiling without a GPU.
CARDS = {
    0: Card("interpreter", 0, 2, 2**30),
    80: Card("sm_80", 80, 108, 163 * 1024),
    86: Card("sm_86", 86, 82, 99 * 1024),
    90: Card("sm_90", 90, 132, 227 * 1024),
    100: Card("sm_100", 100, 148, 227 * 1024),
}


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").strip().lower() in ("1", "true", "on", "yes", "y")


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda" or interpreting():
        return CARDS[0]
    found = torch.cuda.get_device_properties(device)
    capability = found.major * 10 + found.minor
    shared_memory = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Card(found.name, capability, found.multi_processor_count, shared_memory)


@dataclass(frozen=True)
class Call:
    analysis: ScoreAnalysis
    batch: tuple[int, ...]
    queries: int
    keys: int
    device: torch.device
    card: Card
    wide: bool  # some offset or position needs more than 32 bits
    thorough: bool
    deterministic: bool
    tensors: Tensors
    scalars: dict[str, int]

    @property
    def capability(self) -> int:
        return self.card.capability

    @property
    def processors(self) -> int:
        return self.card.processors

    @property
    def positions(self) -> int:
        return math.prod(self.batch)

    @property
    def spreads(self) -> bool:
        """Whether the forward may skip a tile whose NaNs and infinities must still reach the output.

        Decoding is left out: to look for them it would have to read the unused part of its cache.
        """
        analysis = self.analysis
        skips = analysis.band is not None or (analysis.mask is not None and max(self.queries, self.keys) > BLOCK)
        return skips and analysis.attention.reads_masked and self.queries > DECODE_QUERIES

    @property
    def probes(self) -> int:
        """Programs for each batch position that search the keys which no tile reads; 0 if there can be none."""
        reads_all = self.scalars["LOW"] <= 0 and self.queries + self.scalars["HIGH"] >= self.keys
        if not self.spreads or (self.analysis.mask is None and reads_all):
            return 0
        return min(ceil_div(self.keys, BLOCK), ceil_div(8 * self.processors, self.positions))


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def bucket(positions: int, queries: int, keys: int) -> tuple[int, ...]:
    """Sizes up to the same power of two share their tuning and their checks."""
    return tuple((size - 1).bit_length() for size in (positions, queries, keys))


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def record_size(queries: int, keys: int) -> int:
    """Entries of a block map for one position of its mask: row lists, column lists and states."""
    rows, cols = ceil_div(queries, BLOCK), ceil_div(keys, BLOCK)
    return 3 * (rows * cols + rows + cols)


def records(mask: Mask, batch: Sequence[int]) -> int:
    return math.prod(batch[axis] for axis in mask.axes)


def strides(name: str, tensor: Tensor) -> dict[str, int]:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return {f"{name}_s{dim}": 0 if size == 1 else stride for dim, (size, stride) in enumerate(pairs)}


def _reach(tensor: Tensor, dims: slice) -> int:
    return sum(size * stride for size, stride in zip(tensor.shape[dims], tensor.stride()[dims], strict=True))


def common_scalars(
    loads: Mapping[int, Expr], tensors: Tensors, params: Sequence[int], batch: Sequence[int], queries: int, keys: int
) -> dict[str, int]:
    """Lengths, parameters and the layout of the captured tensors."""
    scalars = {"NQ": queries, "NK": keys, **{f"B{axis}": size for axis, size in enumerate(batch)}}
    scalars.update({f"p{n}": int(value) for n, value in enumerate(params)})
    extents = {"i": queries, "j": keys, **{f"b{axis}": size for axis, size in enumerate(batch)}}
    for slot, node in loads.items():
        tensor = tensors[f"T{slot}"]
        scalars.update(strides(f"T{slot}", tensor))
        for dim, (size, arg) in enumerate(zip(tensor.shape, node.args, strict=True)):
            scalars[f"T{slot}_n{dim}"] = size
            if (axis := plain_axis(arg)) and size != 1 and size < extents[axis]:
                raise IndexError(f"index {extents[axis] - 1} is out of bounds for dimension {dim} with size {size}")
    return scalars


def is_wide(tensors: Tensors, params: Sequence[int], *lengths: int) -> bool:
    """Offsets along batch axes of the strided operands are always 64-bit; this is about all the others."""
    reaches = [_reach(tensors[name], slice(-2, None)) for name in STRIDED if name in tensors]
    reaches += [_reach(tensor, slice(None)) for name, tensor in tensors.items() if name[0] == "T" or name == "MAP"]
    return max(reaches, default=0) >= 2**31 or max(map(abs, (*params, *lengths))) >= NARROW - BLOCK


def _map_strides(mask: Mask, batch: Sequence[int], queries: int, keys: int) -> dict[str, int]:
    found, stride = {}, record_size(queries, keys)
    for axis in reversed(range(len(batch))):
        found[f"MAP_s{axis}"] = stride if axis in mask.axes else 0
        stride *= batch[axis] if axis in mask.axes else 1
    return found


def band_limits(analysis: ScoreAnalysis, params: Sequence[int], queries: int, keys: int) -> tuple[int, int]:
    if analysis.band is None:
        return -queries, keys
    values = {param(n): int(value) for n, value in enumerate(params)}
    lows, highs = ([int(limit.subs(values)) for limit in side] for side in (analysis.band.lows, analysis.band.highs))
    return min(max([-queries, *lows]), keys), max(min([keys, *highs]), -queries)


def input_tensors(inputs: Inputs) -> Tensors:
    tensors = {"Q": inputs.query, "K": inputs.key, "V": inputs.value}
    for slot, tensor in enumerate(inputs.aux):
        tensors[f"T{slot}"] = tensor
    if inputs.seed is not None:
        tensors["SEED"] = inputs.seed
    if inputs.block_map is not None:
        tensors["MAP"] = inputs.block_map
    return tensors


def forward_tensors(inputs: Inputs, outputs: Outputs) -> Tensors:
    tensors = input_tensors(inputs)
    tensors["OUT"] = outputs.out
    tensors.update(zip(saved_tensors.NAMES, outputs.saved, strict=False))
    if outputs.lse is not None:
        tensors["LSE"] = outputs.lse
    if outputs.row_max is not None:
        tensors["TOP"] = outputs.row_max
    return tensors


def backward_tensors(inputs: Inputs, saved: Sequence[Tensor], gradients: Gradients) -> Tensors:
    tensors = input_tensors(inputs)
    tensors.update(zip(saved_tensors.NAMES, saved, strict=False))
    tensors["DO"] = gradients.out
    for name, tensor in (("DQ", gradients.query), ("DK", gradients.key), ("DV", gradients.value)):
        if tensor is not None:
            tensors[name] = tensor
    if gradients.lse is not None:
        tensors["DLSE"] = gradients.lse.contiguous()
    for slot, tensor in enumerate(gradients.aux):
        if tensor is not None:
            tensors[f"DT{slot}"] = tensor
    return tensors


def add_statistics(tensors: Tensors) -> None:
    """MAX and SUM for a call's example tensors, where nothing is saved for a backward."""
    out = tensors["OUT"]
    for name in ("MAX", "SUM"):
        if name not in tensors:
            tensors[name] = out.new_empty(out.shape[:-1], dtype=torch.float32)


def sum_stride(call: Call) -> int:
    """The row stride of DQ32: that of KEPT, if its rows have room, so that it can take their memory."""
    return max(call.analysis.attention.query.head_dim, call.analysis.attention.value.head_dim)


def backward_scratch(analysis: ScoreAnalysis, tensors: Tensors) -> Run:
    """ROWS, a counter, and a gradient per row or per key for captured tensors that vary with at most one of them."""
    *batch, queries = tensors["MAX"].shape
    shapes = {"ROWS": [ROW_PLANES, math.prod(batch), ceil_div(queries, BLOCK) * BLOCK], "NEXT": [1]}
    shapes.update({f"G{slot}": [*batch, queries] for slot in (*analysis.row_slots, *analysis.sink_slots)})
    shapes.update({f"G{slot}": [*batch, tensors["K"].shape[-2]] for slot in analysis.key_slots})
    return Scratch(tensors["MAX"].device, shapes)


def make_call(
    analysis: ScoreAnalysis,
    inputs: Inputs,
    tensors: Tensors,
    capability: int | None = None,
    thorough: bool = False,
    deterministic: bool = False,
) -> Call:
    batch, queries, keys = tuple(inputs.batch), inputs.query.shape[-2], inputs.key.shape[-2]
    scalars = common_scalars(analysis.loads, tensors, inputs.params, batch, queries, keys)
    scalars["LOW"], scalars["HIGH"] = band_limits(analysis, inputs.params, queries, keys)
    for name in STRIDED:
        if name in tensors:
            scalars.update(strides(name, tensors[name]))
    if analysis.mask:
        scalars.update(_map_strides(analysis.mask, batch, queries, keys))
    device = inputs.query.device
    card = card_of(device) if capability is None else CARDS[capability]
    wide = is_wide(tensors, inputs.params, queries, keys, *batch)
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    return Call(analysis, batch, queries, keys, device, card, wide, thorough, deterministic, tensors, scalars)


def forward_call(
    analysis: ScoreAnalysis, inputs: Inputs, outputs: Outputs, capability: int | None = None, thorough: bool = False
) -> Call:
    tensors = forward_tensors(inputs, outputs)
    add_statistics(tensors)
    return make_call(analysis, inputs, tensors, capability, thorough)


def backward_call(
    analysis: ScoreAnalysis,
    inputs: Inputs,
    saved: Sequence[Tensor],
    gradients: Gradients,
    capability: int | None = None,
    thorough: bool = False,
) -> Call:
    tensors = backward_tensors(inputs, saved, gradients)
    backward_scratch(analysis, tensors)(tensors)
    return make_call(analysis, inputs, tensors, capability, thorough)
