"""All that a portable kernel's text depends on, and from that the constants and arguments that several kernels take."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import accumulate

import torch

from inductor_ext.ir import Operand
from inductor_ext.ir.attention import WRITES
from inductor_ext.ir.expr import columns
from inductor_ext.ir.expr.row_tables import RowTable
from inductor_ext.lowerings.analysis.score import ScoreAnalysis
from inductor_ext.lowerings.backends.portable.configs import TABLE_STEP, Tiling, head_chunks, product_type
from inductor_ext.lowerings.call import source_names
from inductor_ext.lowerings.codegen.mods import LoopCode, Position, dialect_for, mask_arguments, problem_argument
from inductor_ext.lowerings.codegen.module import Config, call, tuple_of
from inductor_ext.lowerings.codegen.rows import RowCode, power_of_two, row_dialect

# The operand whose batch axes each tensor has. The others have them all.
_OPERANDS = {"Q": "query", "DQ": "query", "K": "key", "DK": "key", "V": "value", "DV": "value"}
KERNELS = f"{__package__}.kernels"
PARTIALS = {"DQ": "PQ", "DK": "PK", "DV": "PV"}  # the float32 buffer of each gradient that is summed afterwards


class BiasTarget(Enum):
    """Where the kernel for a bias's gradient puts its tiles."""

    GRADIENT = auto()
    DENSE = auto()  # DBIAS, a float32 buffer with an element for each score
    ATOMIC = auto()  # TABLES, zeroed float32 copies of the gradient


@dataclass(frozen=True)
class Context:
    analysis: ScoreAnalysis
    tiling: Tiling
    interpreted: bool = False
    int64_index: bool = False
    uneven: bool = True  # the length that a CTA loops over is not a whole number of tiles
    gqa_axis: int | None = None  # the batch axis whose heads share a tile's rows
    shared: tuple[int, ...] = ()  # the batch axes that a CTA sums over
    targets: tuple[str, ...] = ()  # where gradients go
    tables: tuple[tuple[RowTable, int], ...] = ()  # see `LoopCode`
    has_dlse: bool = False
    has_peaks: bool = False  # the call has PEAKS to raise
    samples: int = 0  # about so many of its CTAs sample the operands and biases
    spreads: bool = False  # see `Problem.spreads`
    slot: int | None = None  # of the aux tensor whose gradient is made
    bias_target: BiasTarget = BiasTarget.GRADIENT
    zeroes_dq: bool = False  # the preprocessing zeroes DQ32
    own_delta: bool = False  # the main kernel works out the easy rows' delta, for which the preprocessing stores 0
    has_deltas: bool = False  # an earlier pass has left them in DELTAS
    adds_to_dq32: bool = False  # the fix-up adds to that sum, and leaves out its factor
    mends_overflow: bool = False  # the fix-up redoes the keys whose gradients an overflowed score has spoiled
    is_fixup: bool = False

    @property
    def axes(self) -> range:
        return range(self.analysis.attention.batch_rank)

    def spanned(self, name: str) -> tuple[int, ...]:
        """The batch axes along which a tensor has a matrix of its own."""
        operand = getattr(self.analysis.attention, _OPERANDS[name]) if name in _OPERANDS else None
        return tuple(axis for axis in self.axes if operand is None or operand.spans[axis])

    @property
    def learned_tables(self) -> dict[int, int]:
        """By slot, the widths of those of `tables` that need a gradient."""
        return {table.slot: width for table, width in self.tables if table.slot in self.analysis.tile_slots}

    def target(self, gradient: str) -> str | None:
        if gradient == "DQ" and self.adds_to_dq32:
            return "DQ32"
        return next((name for name in self.targets if name in (gradient, PARTIALS[gradient])), None)

    def loop_code(self, outer: Position = "i", batch_axes: Sequence[int] | None = None) -> LoopCode:
        dialect = dialect_for(self.analysis, "tl", self.interpreted, self.int64_index)
        # With GQA packing, the rows past the end repeat the first.
        checked: list[Position] = ["i", "j"] if batch_axes is not None else [outer] if self.gqa_axis is None else []
        multiplies = self.tiling.inner >= TABLE_STEP
        return LoopCode(self.analysis, dialect, outer, checked, batch_axes, tables=self.tables, multiplies=multiplies)

    @cached_property
    def row_mods(self) -> dict[str, tuple[RowCode, dict[str, object]]]:
        """By role, the code and the config of each. Only the forward's kernels apply mods."""
        attention, (key, value), found = self.analysis.attention, head_chunks(self.analysis.attention), {}
        for role, mod in attention.mods.items():
            dialect, row = (
                row_dialect(mod, "tl", self.interpreted, self.int64_index),
                "j" if role in ("key", "value") else "i",
            )
            code = RowCode(mod, source_names(attention, role), row, attention.batch_rank, dialect)
            head = (
                (attention.key.head_dim, key)
                if role in ("query", "key", "new_key")
                else (attention.value.head_dim, value)
            )
            config: dict[str, object] = {
                "hoist": code.hoist,
                "mod": (code.output if role == "output" else code.operand)(*head),
            }
            if write := attention.writes.get(role):
                config |= {"position": code.position(write.position), "rows": power_of_two(write.count)}
            found[role] = code, {**config, "in_range": code.in_range(*([write.position] if write else []))}
        return found

    def mod_config(self, role: str) -> dict[str, object]:
        return self.row_mods[role][1] if role in self.row_mods else {"mod": None}

    def writes(self) -> tuple[dict[str, object], str]:
        """The configs of the caches' new rows, and the arguments of their mods."""
        mods = {role: self.row_mods.get(role) for role in WRITES}
        return {role: x and x[1] for role, x in mods.items()}, tuple_of(x and x[0].aux for x in mods.values())

    def head(self, operand: Operand, chunks: tuple[int, ...]) -> dict[str, object]:
        """`dtype` is that of the products. Float32 factors are cut into bfloat16 parts: two are finer than TF32."""
        dtype, parts = product_type(self.analysis, operand.dtype), 1
        if dtype == torch.float32 and not self.interpreted:
            parts = 2 if self.analysis.attention.tf32 and not self.analysis.fp32_matmul else 3
        cut = {"size": operand.head_dim, "chunks": chunks, "starts": (0, *accumulate(chunks[:-1]))}
        return {**cut, "dtype": dtype, "parts": parts, "mod": None}

    def config(self, **own: object) -> Config:
        """A CTA owns `block` positions of one matrix. The matrices are numbered along `axes`."""
        attention = self.analysis.attention
        axes = tuple(axis for axis in self.axes if axis != self.gqa_axis and axis not in self.shared)
        key, value = head_chunks(attention)
        heads = {"q": ("query", key), "k": ("key", key), "v": ("value", value)}
        described = {
            name: self.head(getattr(attention, role), chunks) | self.mod_config(role)
            for name, (role, chunks) in heads.items()
        }
        return {"block": self.tiling.outer, "axes": axes, **described, **own}

    @property
    def fast_kinds(self) -> tuple[str, ...]:
        """The kinds of tile that the fast path meets."""
        if self.is_fixup:
            return ()
        if self.analysis.key_range:  # decoding is bound by memory, so the mask costs nothing
            return ("partial",)
        return ("full", "partial") if self.analysis.mask or self.analysis.band or self.uneven else ("full",)

    @property
    def gathers_keys(self) -> bool:
        """Whether keys or values are read through an index, such as a page table."""
        mods = (mod.expr for role, mod in self.analysis.attention.mods.items() if role in ("key", "value"))
        return any(columns.loads_in(read.args) for read in columns.loads_in(mods))

    def steps(self, kind: str) -> dict[str, object]:
        """How a loop takes the tiles of one kind. Its depth is None where that is the kernel's own."""
        tiling, size = self.tiling, self.tiling.inner
        stages = tiling.stages if kind == "full" else tiling.partial_stages or tiling.stages
        if kind == "careful":
            size = size if self.interpreted or self.is_fixup else min(size, 32)
            # Triton cannot pipeline a load that waits for the scores, as that of `load_seen` does.
            stages = min(stages, 2) if self.analysis.attention.reads_masked else 1
        elif self.gathers_keys:
            stages = 2 * stages - 1  # Triton divides the depth between a load and those that give its address
        depth = None if stages == tiling.stages else stages
        return {"kind": kind, "size": size, "stages": depth, "checks_bounds": self.checks_bounds(kind)}

    def checks_bounds(self, kind: str) -> bool:
        return kind == "careful" or (kind == "partial" and self.uneven)

    def problem(self, code: LoopCode | None = None, skips: bool = True) -> str:
        fields = {**(mask_arguments(self.analysis) if skips else {}), **({"aux": code.aux} if code else {})}
        if skips and code and self.uneven and self.analysis.mask is None:
            # Maybe a band of all keys. If ptxas can tell that only one tile is partial, it serialises all products.
            fields["band"] = "(LOW, HIGH)"
        return problem_argument(len(self.axes), seqlen_k="NK", **fields)

    def matrices(self, name: str | None, split: bool = False) -> str | None:
        """With `split`, its first batch stride is between splits. An operand with a mod is that one's arguments."""
        if name is None:
            return None
        if (role := _OPERANDS.get(name)) in self.row_mods:
            return self.row_mods[role][0].aux
        spanned, rank = self.spanned(name), len(self.axes)
        batch = [f"{name}_s{axis}" if axis in spanned else None for axis in self.axes]
        if split:
            batch.insert(0, f"{name}_STRIDE" if name in PARTIALS.values() else None)
        strides = (
            f"tl.cast({name}_s{dim}, tl.int64)" if self.int64_index else f"{name}_s{dim}" for dim in (rank, rank + 1)
        )
        return call("Matrices", name, tuple_of(batch), *strides)

    def operands(self, *names: str) -> str:
        return call("Operands", *map(self.matrices, names))

    @property
    def statistics(self) -> str:
        return call("Statistics", "STATS", "STATS_STRIDE", "MAX", "SUM", "DLSE" if self.has_dlse else None)
