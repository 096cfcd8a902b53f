"""The config of one portable kernel, and the helpers that its template calls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from inductor_ext.ir import Operand
from inductor_ext.ir.expr.pretty import type_name
from inductor_ext.lowerings.analysis.score import LOG2E, ScoreAnalysis
from inductor_ext.lowerings.backends.portable.configs import Tiling, padded_widths, product_type
from inductor_ext.lowerings.codegen.mods import Tile, TileCode

# The operand whose type, width and batch axes each tensor has.
ROLES = {
    **dict.fromkeys(("Q", "DQ", "PQ"), "query"),
    **dict.fromkeys(("K", "DK", "PK"), "key"),
    **dict.fromkeys(("V", "DV", "PV", "OUT", "DO"), "value"),
}
PARTIALS = {"DQ": "PQ", "DK": "PK", "DV": "PV"}  # the float32 buffer of each gradient that is summed afterwards
# PTX that rounds two float32 numbers, and gives them both packed and widened again.
ROUND_PAIR = {
    torch.bfloat16: "cvt.rn.bf16x2.f32 $0, $4, $3; shl.b32 $1, $0, 16; and.b32 $2, $0, 0xffff0000;",
    torch.float16: "{ .reg .b16 a, b; cvt.rn.f16x2.f32 $0, $4, $3; mov.b32 {a, b}, $0; "
    "cvt.f32.f16 $1, a; cvt.f32.f16 $2, b; }",
}


@dataclass(frozen=True)
class KernelConfig:
    """All that a kernel's text depends on."""

    template: str
    stage: str
    analysis: ScoreAnalysis
    tiling: Tiling
    interpreted: bool = False
    int64_index: bool = False
    ragged: bool = True  # the inner length is not a whole number of tiles
    gqa_axis: int | None = None  # the batch axis whose heads share a tile's rows
    shared: tuple[int, ...] = ()  # the batch axes that a CTA sums over
    targets: tuple[str, ...] = ()  # where operand gradients go
    has_dlse: bool = False
    spreads: bool = False  # see `Problem.spreads`
    accumulates: bool = False  # the preprocessing zeroes DQ32
    slot: int | None = None  # of the aux tensor whose gradient is made

    @property
    def outer(self) -> str:
        """The position, "i" or "j", of which a CTA owns a tile."""
        return "j" if self.template == "backward_keys" else "i"


@dataclass(frozen=True)
class Width:
    head_dim: int
    padded: int


class Context:
    """What a template sees as `k`."""

    log2e, ln2, finfo = LOG2E, math.log(2), torch.finfo

    def __init__(self, config: KernelConfig) -> None:
        self.v, self.analysis, attention = config, config.analysis, config.analysis.attention
        self.outer, self.inner, self.inner_length = ("j", "i", "NQ") if config.outer == "j" else ("i", "j", "NK")
        self.axes = range(attention.batch_rank)
        self.query, self.value = map(
            Width, (attention.query.head_dim, attention.value.head_dim), padded_widths(attention)
        )
        ok = "ok" if config.gqa_axis is None else None  # packed rows past the end repeat the first
        self.code = TileCode(self.analysis, "tl", config.int64_index, self.outer, ok, config.interpreted)
        self.dialect = self.code.printer.dialect
        self.narrowed: dict[str, str] = {}
        self.weighted = self.analysis.weight.op != "prob"
        is_apart = config.interpreted or config.stage == "fixup"
        self.careful_size = config.tiling.inner if is_apart else min(config.tiling.inner, 32)
        is_masked = self.analysis.mask or self.analysis.band
        # In the other order, ptxas serialises all matrix products when the partial loop is not pipelined.
        self.kinds = ("full", "partial") if is_masked or config.ragged else ("full",)

    def stages(self, kind: str) -> int | None:
        """The depth of a loop's pipeline, where it differs from the kernel's."""
        tiling = self.v.tiling
        partial = tiling.partial_stages or tiling.stages
        # Triton cannot pipeline a load that waits for the scores, as that of `load_seen` does.
        careful = min(partial, 2) if self.analysis.attention.reads_masked else 1
        depth = {"full": tiling.stages, "partial": partial, "careful": careful}[kind]
        return None if depth == tiling.stages else depth

    def tile(self, kind: str) -> Tile:
        is_ragged = kind == "careful" or (kind == "partial" and self.v.ragged)
        return self.code.tile(kind, f"{self.inner} < {self.inner_length}" if is_ragged else None)

    def pair_tile(self, kind: str) -> Tile:
        """Nothing is summed across its lanes, so only its loads need to know where the keys end."""
        tile = self.code.tile(kind, "j < NK")
        tile.ok = None
        return tile

    def target(self, gradient: str) -> str | None:
        return next((name for name in self.v.targets if name in (gradient, PARTIALS[gradient])), None)

    def _operand(self, name: str) -> Operand:
        return getattr(self.analysis.attention, ROLES[name])

    def _lanes(self, name: str) -> str:
        return "dv" if ROLES[name] == "value" else "dk"

    def columns(self) -> str:
        cast = ".to(tl.int64)" if self.v.int64_index else ""
        widths = (("dk", self.query), ("dv", self.value))
        return "\n".join(f"{name} = tl.arange(0, {width.padded})[None, :]{cast}" for name, width in widths)

    def flat_position(self) -> str:
        flat = "b0" if self.axes else "tl.program_id(0) * 0"
        for axis in self.axes[1:]:
            flat = f"({flat}) * B{axis} + b{axis}" if axis > 1 else f"b0 * B{axis} + b{axis}"
        return f"bi = {flat}"

    def spanned(self, name: str) -> list[int]:
        """The batch axes along which a tensor has a matrix of its own."""
        is_whole = name in ("OUT", "DO", *PARTIALS.values())
        return [axis for axis in self.axes if is_whole or self._operand(name).spans[axis]]

    def locate(self, *names: str | None, without: Sequence[int] = (), flat: bool = True) -> str:
        """Defines the address of each tensor's matrix at this batch position."""
        lines = [self.columns(), self.flat_position()] if flat and not without else [self.columns()]
        for name in filter(None, names):
            axes = [axis for axis in self.spanned(name) if axis not in without]
            terms = [name, *(f"b{axis}.to(tl.int64) * {name}_s{axis}" for axis in axes)]
            if name in ("PK", "PV"):
                terms.append(f"share.to(tl.int64) * {name}_STRIDE")
            lines.append(f"{name.lower()}_at = {' + '.join(terms)}")
        return "\n".join(lines)

    def within(self, name: str, ok: str | None) -> str | None:
        """`ok`, and that the column is not padding."""
        size = self.value if ROLES[name] == "value" else self.query
        conditions = [ok, f"({self._lanes(name)} < {size.head_dim})" if size.head_dim != size.padded else None]
        return " & ".join(filter(None, conditions)) or None

    def _offsets(self, name: str, rows: str) -> str:
        rank, cast = len(self.axes), ".to(tl.int64)" if self.v.int64_index else ""
        return f"({rows}{cast} * {name}_s{rank} + {self._lanes(name)} * {name}_s{rank + 1})"

    def _read(self, variable: str, name: str, pointers: str, ok: str | None) -> str:
        mask, dtype = self.within(name, ok), self._operand(name).dtype
        text = f"tl.load({pointers}, mask={mask}, other=0.0)" if mask else f"tl.load({pointers})"
        is_held = product_type(self.analysis, dtype) == dtype and not self.v.interpreted
        return f"{variable} = {text if is_held else self.dialect.widen(text, dtype)}{self._split(variable, name)}"

    def load(self, variable: str, name: str, rows: str, ok: str) -> str:
        """Rows of a matrix, in the type that products take."""
        return self._read(variable, name, f"{name.lower()}_at + {self._offsets(name, rows)}", ok)

    def load_tile(self, variable: str, name: str, start: str, size: int, length: str | None) -> str:
        """Likewise for `size` rows from `start`, checked against `length` if it is given."""
        rows, cast = f"tl.arange(0, {size})[:, None]", ".to(tl.int64)" if self.v.int64_index else ""
        pointers = f"{name.lower()}_at + {start}{cast} * {name}_s{len(self.axes)} + {self._offsets(name, rows)}"
        return self._read(variable, name, pointers, length and f"({rows} < {length} - {start})")

    def store(self, name: str, variable: str, rows: str, ok: str, add: bool = False) -> str:
        dtype = torch.float32 if name in PARTIALS.values() else self._operand(name).dtype
        pointers, mask = f"{name.lower()}_at + {self._offsets(name, rows)}", self.within(name, ok)
        before = f"{variable} += {self.dialect.widen(f'tl.load({pointers}, mask={mask})', dtype)}\n" if add else ""
        return f"{before}tl.store({pointers}, {self.dialect.narrow(variable, dtype)}, mask={mask})"

    def _parts(self, name: str) -> int:
        """Into how many bfloat16 parts float32 factors are cut. Two are already finer than TF32."""
        if self.v.interpreted or product_type(self.analysis, self._operand(name).dtype) != torch.float32:
            return 0
        return 2 if self.analysis.attention.tf32 and not self.analysis.exact else 3

    def _split(self, variable: str, name: str) -> str:
        if not (count := self._parts(name)):
            return ""
        parts = ", ".join(f"{variable}_{n}" for n in range(count))
        options = f'"{"=r," * count}f,f", [{variable}], dtype=({"tl.bfloat16, " * count}), is_pure=True, pack=2'
        return f'\n{parts} = tl.inline_asm_elementwise("{_split_assembly(count)}", {options})'

    def weights(self, tile: Tile) -> str:
        """Reads `p`. Defines `pw`, which multiplies the values, and `counted`, which goes into the row's sum."""
        attention = self.analysis.attention
        if not self.analysis.rounds_weights:
            return f"counted = p\n{tile.weights()}"
        if self.v.interpreted or self.weighted or attention.dropout or tile.kind == "careful":
            return tile.rounded_weights()
        dtype, self.narrowed = attention.value.dtype, {"pw": "p_half"}
        options = f'"=r,=f,=f,f,f", [p], dtype=(tl.{type_name(dtype)}, tl.float32), is_pure=True, pack=2'
        return f'p_half, counted = tl.inline_asm_elementwise("{ROUND_PAIR[dtype]}", {options})'

    def scores(self, result: str, a: str, b: str, name: str) -> str:
        """`result = a @ b.T`, for two loaded tiles."""
        if self.v.interpreted:  # BLAS sums in an order that depends on the shapes, and huge logits must repeat exactly
            return f"{result} = tl.dot({a}.to(tl.float64), tl.trans({b}).to(tl.float64)).to(tl.float32)"
        return f"{result} = {self._product(a, b, name, 'tl.trans({})', mirrored=self.outer == 'j')}"

    def accumulate(self, total: str, a: str, b: str, name: str, scale: str | None = None) -> str:
        """`total = total * scale + a @ b`, for a float32 tile `a` and a loaded tile `b`."""
        before = f"{total} * {scale}" if scale else total
        if self._parts(name):  # tensor cores truncate as they add, which a long sum would show
            return f"{self._split(a, name)}\n{total} = {before} + {self._product(a, b, name)}"
        dtype = product_type(self.analysis, self._operand(name).dtype)
        a = self.narrowed.pop(a, "") or self.dialect.narrow(a, dtype)
        if self.v.interpreted:
            return f'{total} = tl.dot({self.dialect.widen(a, dtype)}, {b}, {before}, input_precision="ieee")'
        return f"{total} = tl.dot({a}, {b}, {before})"

    def _product(self, a: str, b: str, name: str, form: str = "{}", mirrored: bool = False) -> str:
        """Small terms come first. `mirrored` keeps their order, and so every bit, when the factors swap places."""
        if not (count := self._parts(name)):
            return f"tl.dot({a}, {form.format(b)})"
        text = "None"
        for order in reversed(range(count)):
            for n in range(order + 1):
                left, right = (order - n, n) if mirrored else (n, order - n)
                text = f"tl.dot({a}_{left}, {form.format(f'{b}_{right}')}, {text})"
        return text


def _split_assembly(count: int) -> str:
    """PTX that cuts two float32 numbers into `count` pairs of bfloat16 ones, each the rounded rest.

    All but the last saturate. So a number near float32's largest stays finite, and an infinity lands in the last part
    alone. That part meets only the other factor's first, which has its sign, and it comes first in the sum.
    """
    steps = [f".reg .b32 x, y, u, w; mov.b32 x, ${count}; mov.b32 y, ${count + 1};"]
    for n in range(count):
        steps.append(f"cvt.rn{'.satfinite' if n < count - 1 else ''}.bf16x2.f32 ${n}, y, x;")
        if n < count - 1:
            steps.append(f"shl.b32 u, ${n}, 16; and.b32 w, ${n}, 0xffff0000; sub.f32 x, x, u; sub.f32 y, y, w;")
    return f"{{ {' '.join(steps)} }}"
