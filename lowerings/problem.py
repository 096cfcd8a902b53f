"""One pass of a site, as backends plan it: the analysis of its score, its symbolic shapes, and its workspace."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from inductor_ext.ir import KEY, Operand
from inductor_ext.ir.attention import ROLES
from inductor_ext.ir.index import BLOCK, FEW_QUERIES, TINY_WORK
from inductor_ext.lowerings.analysis.score import ScoreAnalysis, analyse
from inductor_ext.lowerings.block_mask import layout
from inductor_ext.lowerings.call import OPERAND_NAMES, Call, aux_grad_name, aux_name, source_names
from inductor_ext.lowerings.device import Device
from inductor_ext.lowerings.plan import Buffer
from inductor_ext.lowerings.shapes import Integer, Shapes, TensorMeta, aux_strides, long_stride, matrix_strides
from inductor_ext.lowerings.sizes import Int, allows, ceil_div, hint, largest

Direction = Literal["forward", "backward"]
MATRICES = ("Q", "K", "V", "OUT", "DO", "DQ", "DK", "DV", "Y", "DY")  # `[*batch, length, head size]`, with any strides
STATS_PLANES = 5  # of the backward's STATS: see the portable `kernels.backward`
TINY_BYTES = 2**25  # of keys and values, which are read in no more time than `TINY_WORK` takes


@dataclass(frozen=True)
class Options:
    """What decides among a site's kernels, apart from the call."""

    library: bool = False  # PyTorch's own fused kernels compete
    max_autotune: bool = False  # every choice is timed
    deterministic: bool = False  # none is, and sums have a fixed order
    fixed_keys: bool = False  # their number is the same in all calls
    backend: str | None = None  # if set, the only one that is asked, whatever the call's size


class Problem(Shapes):
    def __init__(
        self, analysis: ScoreAnalysis, direction: Direction, call: Call, device: Device, options: Options
    ) -> None:
        analysis = analysis.forward if direction == "forward" else analysis
        super().__init__(call, device, analysis.loads)
        self.analysis, self.attention = analysis, analysis.attention
        self.direction, self.options = direction, options
        if options.deterministic:  # hints decide the order of sums, which must not depend on earlier calls
            self.conditions.limits |= dict.fromkeys(f"{name} == {value}" for name, value in call.values.items())
        self.source_names = [name for role in ROLES for name in source_names(self.attention, role)]
        # Whether a pass after the backward reads dQ, so that a kernel may leave it as an `UnscaledSum`.
        self.has_dq_pass = self.attention.query.mod is not None
        self._describe_tensors()
        # Offsets along the matrices' batch axes are always 64-bit.
        reaches = [self.tensors[name].reach(slice(-2, None)) for name in MATRICES if name in self.tensors]
        whole = ("BLOCK_MASK", *self.aux_names, *self.source_names, *(f"D{name}" for name in self.source_names))
        self.choose_index_type(reaches + [self.tensors[name].reach() for name in whole if name in self.tensors])
        self.window = analysis.band_limits(self.params, *self.lengths)
        self.integers.update(LOW=Integer(self.window[0]), HIGH=Integer(self.window[1]))
        if any(KEY in load.symbols for load in analysis.loads.values()):
            self.integers["NK"] = Integer(self.seqlen_k, aligns=True)
        self._describe_workspace()

    def _describe_workspace(self) -> None:
        """And all else that follows from the kind of mask."""
        if mask := self.analysis.mask:
            strides = layout.record_strides(mask, self.batch, self.seqlen_q, self.seqlen_k)
            self.integers.update({f"BLOCK_MASK_s{axis}": Integer(stride) for axis, stride in enumerate(strides)})
        self.workspace = {each.name: each for each in self._buffers() if each.name not in self.tensors}
        self.workspace |= {name: Buffer(name, meta.shape, dtype=meta.dtype) for name, meta in self._between.items()}
        if self.analysis.is_pruned:
            self.workspace["BLOCK_MASK"] = self.pruned_block_mask

    def with_analysis(self, analysis: ScoreAnalysis) -> Problem:
        """A copy, whose tensors and workspace may be changed."""
        rest = copy.copy(self)
        rest.analysis, rest.attention = analysis, analysis.attention
        rest.tensors, rest.integers, rest.workspace = dict(self.tensors), dict(self.integers), dict(self.workspace)
        return rest

    @property
    def aux_names(self) -> tuple[str, ...]:
        return tuple(aux_name(slot) for slot in range(len(self.attention.aux)))

    def apart(self, roles: Collection[str] = ROLES) -> Problem:
        """What is left once the mods of these roles have passes of their own."""
        analysis = analyse(self.attention.without_mods(roles), self.analysis.fp32_matmul)
        return self.with_analysis(analysis.pruned if self.analysis.is_pruned else analysis)

    def pruned(self) -> Problem:
        """The same pass over the blocks that `lowerings.pruning` leaves."""
        rest = self.with_analysis(self.analysis.pruned)
        rest._describe_workspace()  # noqa: SLF001
        return rest

    def add_aux_copy(self, buffer: Buffer, layout: TensorMeta) -> None:
        """Workspace that kernels take for an aux tensor, or for the gradient of one."""
        self.workspace[buffer.name], self.tensors[buffer.name] = buffer, layout
        self.integers |= aux_strides(buffer.name, layout)

    def with_contiguous(self, shapes: Mapping[str, Sequence[Int]]) -> Problem:
        """The same pass, were these tensors contiguous copies."""
        rest = self.with_analysis(self.analysis)
        for name, shape in shapes.items():
            rest.tensors[name] = meta = TensorMeta.contiguous(shape, self.tensors[name].dtype)
            rest.integers |= (matrix_strides if name in MATRICES else aux_strides)(name, meta)
        return rest

    @property
    def pruned_block_mask(self) -> Buffer:
        return Buffer("PRUNED", (self.batch_heads, layout.record_size(*self.lengths)), dtype=torch.int32)

    def _describe_tensors(self) -> None:
        """Gives each tensor whose shape follows from the site's own sizes that shape."""
        attention, tensors, rows = self.attention, self.tensors, (*self.batch, self.seqlen_q)

        def shape_of(operand: Operand, length: Int) -> tuple[Int, ...]:
            batch = (size if spans else 1 for size, spans in zip(self.batch, operand.spans, strict=True))
            return (*batch, length, operand.head_dim)

        shapes = {
            **dict.fromkeys(("Q", "DQ"), shape_of(attention.query, self.seqlen_q)),
            **dict.fromkeys(("K", "DK"), shape_of(attention.key, self.seqlen_k)),
            **dict.fromkeys(("V", "DV"), shape_of(attention.value, self.seqlen_k)),
            **dict.fromkeys(("OUT", "DO", "Y", "DY"), (*rows, attention.value.head_dim)),
            **{aux_grad_name(slot): tensors[aux_name(slot)].shape for slot in range(len(attention.aux))},
        }
        tensors.update({name: replace(tensors[name], shape=shape) for name, shape in shapes.items() if name in tensors})
        if "OUT32" in tensors:
            tensors["OUT32"] = TensorMeta.contiguous(shapes["OUT"])
        self._between = {
            name: TensorMeta.contiguous(shapes[name], dtype) for name, dtype in self._tensors_between().items()
        }
        tensors.update(self._between)
        for name in tensors.keys() & {*self.source_names, *(f"D{name}" for name in self.source_names)}:
            self.integers.update(aux_strides(name, tensors[name]))
            self.integers.update({f"{name}_n{dim}": Integer(size) for dim, size in enumerate(tensors[name].shape)})
        for name in tensors.keys() & MATRICES:
            self.integers.update(matrix_strides(name, tensors[name]))

    def _tensors_between(self) -> dict[str, torch.dtype]:
        """Those between a mod and the attention. They are workspace where a plan needs them."""
        attention, is_forward = self.attention, self.direction == "forward"
        found = {OPERAND_NAMES[role]: mod.dtype for role, mod in attention.mods.items() if role in OPERAND_NAMES}
        if attention.query.mod is not None and attention.query.needs_grad and not is_forward:
            found["DQ"] = attention.query.dtype
        if attention.output_mod is not None:
            found["OUT" if is_forward else "DO"] = attention.value.dtype
        return found

    def _buffers(self) -> list[Buffer]:
        analysis, rows = self.analysis, (*self.batch, self.seqlen_q)
        counter = Buffer("COUNTER", (1,))
        if self.direction == "forward":
            self.integers["PROBES"] = Integer(self.probes)
            taint = Buffer("TAINT", (self.batch_heads, self.seqlen_q + self.probes))
            return [counter, Buffer("MAX", rows), Buffer("SUM", rows), taint]
        padded_queries = ceil_div(self.seqlen_q, BLOCK) * BLOCK
        self.integers["STATS_STRIDE"] = long_stride(self.batch_heads * padded_queries)
        # A gradient for each row or for each key, of the aux tensors that vary with at most one of them.
        lines = [Buffer(f"G{slot}", rows) for slot in (*analysis.row_slots, *analysis.sink_slots)]
        lines += [Buffer(f"G{slot}", (*self.batch, self.seqlen_k)) for slot in analysis.key_slots]
        if self.attention.output_mod is not None:  # its pass has the output and its gradient at hand
            lines.append(Buffer("DELTAS", (*rows, 1)))
        return [counter, Buffer("STATS", (STATS_PLANES, self.batch_heads, padded_queries)), *lines]

    @property
    def work(self) -> Int:
        """Multiply-adds of the scores."""
        return self.batch_heads * self.seqlen_q * self.seqlen_k * self.attention.query.head_dim

    @property
    def has_few_queries(self) -> bool:
        return self.attention.is_decoding if self.is_general else self.seqlen_q <= FEW_QUERIES

    @property
    def is_tiny(self) -> bool:
        size = 2 * self.tensors["K"].nbytes
        with self.conditions.for_speed():
            is_tiny = allows(self.work, lambda work: work < TINY_WORK) and allows(size, lambda size: size < TINY_BYTES)
        with self.conditions.as_limits():  # like a bucket's, at twice the lengths
            return is_tiny and self.work < 4 * TINY_WORK and size < 2 * TINY_BYTES

    @property
    def spreads(self) -> bool:
        """Whether the forward may skip a tile whose NaNs and infinities must still reach the output.

        Decoding is left out: to look for them it would have to read the unused part of its cache.
        """
        if self.is_empty or not self.attention.reads_masked or not (self.analysis.band or self.analysis.mask):
            return False
        # A single block is read even if it is empty, since its rows are then hard. A sink keeps them easy.
        reads_empty = self.analysis.band is None and self.attention.sink is None
        is_one_block = reads_empty and allows(largest(*self.lengths), lambda length: length <= BLOCK)
        return not is_one_block and not self.has_few_queries

    @property
    def probes(self) -> int:
        """CTAs for each batch position that search the keys which no tile reads; 0 if there can be none."""
        low, high = self.window
        is_banded = self.analysis.mask is None and not self.is_general
        if not self.spreads or (is_banded and low <= 0 and self.seqlen_q + high >= self.seqlen_k):
            return 0
        return min(ceil_div(hint(self.seqlen_k), BLOCK), ceil_div(8 * self.device.num_sms, hint(self.batch_heads)))
