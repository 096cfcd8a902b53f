"""Prints expressions as elementwise statements that are valid in both Triton and Gluon."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache

import sympy
import torch

from inductor_ext.ir import KEY, QUERY, Expr
from inductor_ext.ir.expr import BOOL, COMPARISONS, FLOAT, INT, MASKED_BELOW, apply, index, simplify
from inductor_ext.ir.expr.operators import DIVISIONS, OPERATORS
from inductor_ext.ir.expr.pretty import type_name
from inductor_ext.ir.index import BLOCK, INT32_POSITIONS, FloorDiv, Mod
from inductor_ext.lowerings.analysis.score import plain_axis
from inductor_ext.lowerings.call import aux_name
from inductor_ext.lowerings.codegen.decompose import spelled_out

DEEP = 40
# Triton's `//` and `%` round towards zero, as in C. The operators that Python spells so are decomposed.
INFIX = {name: entry.infix.sign for name, entry in OPERATORS.items() if entry.infix and name not in DIVISIONS}
INFIX |= {"trunc_divide": "//", "fmod": "%", "shift_left": "<<", "shift_right": ">>"}
# Triton, Gluon and the interpreter all have these, under the same names.
FUNCTIONS = {"abs", "floor", "ceil", "sqrt", "rsqrt", "exp", "exp2", "log", "log2", "sin", "cos", "erf", "where"}
EXTREMES = {"maximum": "maximum", "clamp_min": "maximum", "minimum": "minimum", "clamp_max": "minimum"}
# Half the instructions of `exp` and a division, which take care of subnormal numbers. 0fBFB8AA3B is -log2(e).
_SIGMOID = "mul.f32 $0, $1, 0fBFB8AA3B; ex2.approx.ftz.f32 $0, $0; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
# Two instructions in place of about twenty. Its error, 2**-22, is absolute near 1. 0f3F317218 is ln(2).
_LOG = "lg2.approx.f32 $0, $1; mul.f32 $0, $0, 0f3F317218;"
STARTS = {
    QUERY: sympy.Symbol("i0", integer=True, nonnegative=True),
    KEY: sympy.Symbol("j0", integer=True, nonnegative=True),
}


@dataclass(frozen=True)
class Dialect:
    ns: str = "tl"
    # The interpreter has no inline assembly, and neither rounds to bfloat16 nor computes in it.
    interpreted: bool = False
    int64_index: bool = False
    approximates: bool = False  # with the hardware's tanh, reciprocal and logarithm
    streaming: bool = False  # tiles that are loaded should not push the operands out of the L2 cache

    def assembly(self, text: str, constraints: str, args: Sequence[str]) -> str:
        """PTX with a float32 result."""
        options = f"dtype={self.ns}.float32, is_pure=True, pack=1"
        return f'{self.ns}.inline_asm_elementwise("{text}", "{constraints}", [{", ".join(args)}], {options})'

    def finite(self, text: str) -> str:
        """The nearest finite float32 numbers, and one of the extremes for a NaN."""
        largest = torch.finfo(torch.float32).max
        if self.interpreted:  # whose clamp keeps a NaN
            text = f"tl.where({text} == {text}, {text}, {largest})"
        if self.ns == "tl":  # one instruction from sm_90 on
            return f"tl.clamp({text}, {-largest}, {largest})"
        return self.assembly("min.xorsign.abs.f32 $0, $1, 0f7F7FFFFF;", "=f,f", [text])

    def widen(self, text: str, dtype: torch.dtype) -> str:
        """Floats of `dtype` as float32."""
        if dtype == torch.bfloat16 and self.interpreted:
            return f"widen({text})"
        return text if dtype == torch.float32 else f"{text}.to({self.ns}.float32)"

    def narrow(self, text: str, dtype: torch.dtype) -> str:
        """Float32 numbers as the nearest floats of `dtype`."""
        if dtype == torch.bfloat16 and self.interpreted:
            return f"narrow({text}, tl.bfloat16)"
        return text if dtype == torch.float32 else f"{text}.to({self.ns}.{type_name(dtype)})"

    def nearest(self, name: str, dtype: torch.dtype) -> str:
        """The same floats, held as float32."""
        if dtype == torch.bfloat16 and not self.interpreted:  # paired with a zero, it needs no widening
            return self.assembly("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", [name])
        return self.widen(self.narrow(name, dtype), dtype)


def uniform(value: sympy.Expr) -> sympy.Expr:
    """Rewrites quotients that cannot change within a block in terms of the tile's start, a scalar."""

    def is_block_number(node: sympy.Expr) -> bool:
        return isinstance(node, FloorDiv) and node.args[0] in STARTS and node.args[1].is_Integer

    def of_start(node: sympy.Expr) -> sympy.Expr:
        return node if node.args[1] % BLOCK else FloorDiv(STARTS[node.args[0]], node.args[1])

    return value.replace(is_block_number, of_start)


@lru_cache(maxsize=4096)
def names_in(node: Expr) -> frozenset[str]:
    """The positions and parameters that the printed form of `node` reads."""
    parts = (uniform(part.value) for part in node.walk() if part.op == "index")
    return frozenset(symbol.name for part in parts for symbol in part.free_symbols)


def _is_tile(node: Expr) -> bool:
    return node.varies or {"i", "j"} <= names_in(node)


@dataclass
class Printer:
    """One scope. Each node is printed once; `fork` opens an inner scope that reuses what is already there."""

    dialect: Dialect
    dtypes: Sequence[torch.dtype]  # of the aux tensors
    # By position: the condition under which its lanes are real. Loads that depend on it are masked by that.
    bounds: dict[str, str] = field(default_factory=dict)
    names: dict[Expr, str] = field(default_factory=dict)
    # For integers held as int32, a bound on their size.
    sizes: dict[str, float] = field(default_factory=dict)
    # A product that is read only by its name. Spelling out an operator could else merge a constant into it.
    sealed: Expr | None = None
    lines: list[str] = field(default_factory=list)
    depth: int = 0
    counter: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    def fork(self, **bounds: str) -> Printer:
        return replace(self, bounds=self.bounds | bounds, names=dict(self.names), lines=[])

    def take(self) -> list[str]:
        """The statements printed since the last call."""
        lines, self.lines = self.lines, []
        return lines

    def let(self, text: str, size: float = math.inf) -> str:
        name = f"_{next(self.counter)}"
        self.lines.append(f"{name} = {text}")
        self.sizes[name] = size
        return name

    def emit(self, node: Expr) -> str:
        """The name of a variable that holds `node`."""
        if node not in self.names:
            self.depth += 1
            if self.depth == DEEP:  # operands first, so that a long chain cannot exhaust the stack
                for part in node.walk():
                    self.emit(part)
            else:
                self.names[node] = self._print(node)
            self.depth -= 1
        return self.names[node]

    def _print(self, node: Expr) -> str:
        if node.op == "tanh" and self.dialect.approximates:
            return self.let(self.dialect.assembly("tanh.approx.f32 $0, $1;", "=f,f", [self.emit(node.args[0])]))
        if node.op == "sigmoid" and self.dialect.approximates:
            return self.let(self.dialect.assembly(_SIGMOID, "=f,f", [self.emit(node.args[0])]))
        if node.op == "log" and node.varies and self.dialect.approximates:
            return self.let(self.dialect.assembly(_LOG, "=f,f", [self.emit(node.args[0])]))
        named = tuple(simplify.variable(self.emit(arg)) if arg == self.sealed else arg for arg in node.args)
        if (simpler := spelled_out(Expr(node.op, node.dtype, named, node.value))) is not None:
            return self.emit(simpler)
        if node.op in ("score", "prob"):
            return "s" if node.op == "score" else "p"
        if node.op == "variable":
            return str(node.value)
        if node.op == "const":
            return self._constant(node.value)
        if node.op == "index":
            return self._index(uniform(node.value))
        if node.op == "load":
            return self._load(node)
        if node.op in ("cast", "round_to", "round_if_masked", "wrap"):
            return self._convert(node)
        if node.op == "where" and node.dtype == FLOAT and not self.dialect.interpreted and _is_tile(node.args[0]):
            return self._select(*node.args)
        args = [self.emit(arg) for arg in node.args]
        return (
            self._integer(node.op, args) if node.dtype == INT else self.let(self._operator(node.op, node.dtype, args))
        )

    def _select(self, condition: Expr, a: Expr, b: Expr) -> str:
        """A choice and its condition as one piece of PTX. LLVM would pack a tile's conditions into bits and back."""
        operands: list[tuple[str, str]] = []
        steps: list[str] = []

        def operand(name: str, constraint: str) -> str:
            operands.append((name, constraint))
            return f"${len(operands)}"

        @cache
        def predicate(node: Expr) -> str:
            if _is_tile(node) and node.op in ("and", "or", "xor", "not"):
                op, args = f"{node.op}.pred", [predicate(arg) for arg in node.args]
            elif _is_tile(node) and node.op in COMPARISONS and node.args[0].dtype != BOOL:
                names = [self.emit(arg) for arg in node.args]
                if node.args[0].dtype == FLOAT:
                    op, args = f"setp.{'neu' if node.op == 'ne' else node.op}.f32", [operand(x, "f") for x in names]
                elif max(self.sizes[name] for name in names) < math.inf:
                    op, args = f"setp.{node.op}.s32", [operand(name, "r") for name in names]
                else:
                    op, args = f"setp.{node.op}.s64", [operand(self._long(name), "l") for name in names]
            else:
                return operand(self.emit(node), "b")
            steps.append(f"{op} c{len(steps)}, {', '.join(args)};")
            return f"c{len(steps) - 1}"

        chosen = predicate(condition)
        last = f"selp.f32 $0, {operand(self.emit(a), 'f')}, {operand(self.emit(b), 'f')}, {chosen};"
        text = f"{{ .reg .pred c<{len(steps)}>; {' '.join(steps)} {last} }}" if steps else last
        names, constraints = zip(*operands, strict=True)
        return self.let(self.dialect.assembly(text, ",".join(("=f", *constraints)), names))

    def _operator(self, op: str, dtype: torch.dtype, args: list[str]) -> str:
        ns = self.dialect.ns
        if op == "div":
            return f"{ns}.div_rn({args[0]}, {args[1]})" if not self.dialect.approximates else f"{args[0]} / {args[1]}"
        if op in INFIX:
            return f"{args[0]} {INFIX[op]} {args[1]}"
        if op in ("neg", "not"):
            return f"-{args[0]}" if op == "neg" else f"{args[0]} == 0" if dtype == BOOL else f"~{args[0]}"
        if op in EXTREMES:
            nan = ", propagate_nan=tl.PropagateNan.ALL" if dtype == FLOAT else ""
            return f"{ns}.{EXTREMES[op]}({args[0]}, {args[1]}{nan})"
        if op not in FUNCTIONS:
            raise NotImplementedError(f"the operator `{op}` has no spelling in a kernel")
        return f"{ns}.{op}({', '.join(args)})"

    def _constant(self, value: float) -> str:
        if isinstance(value, bool):
            return self.let(repr(value))
        value = simplify.rounded(value)
        if not math.isfinite(value):
            return self.let(f'float("{value}")')
        name = self.let(repr(value))
        # Triton takes a subnormal literal for a float64.
        return self.let(f"{name}.to({self.dialect.ns}.float32)") if 0 < abs(value) < 2**-126 else name

    def _long(self, name: str) -> str:
        return self.let(f"{name}.to({self.dialect.ns}.int64)") if self.sizes.get(name, 0) < math.inf else name

    def _integer(self, op: str, args: list[str]) -> str:
        """Integer arithmetic: in int32 where the result provably fits, else in int64."""
        condition, numbers = (args[:1], args[1:]) if op == "where" else ([], args)
        sizes = [self.sizes[arg] for arg in numbers]
        if op in ("add", "sub", "mul", "shift_left", "shift_right"):
            size = sum(sizes) if op in ("add", "sub") else math.prod(sizes) if op == "mul" else math.inf
        else:
            size = max(sizes) * (2 if op in ("and", "or", "xor", "not") else 1)
        if not size < 2**31:
            size, args = math.inf, [*condition, *map(self._long, numbers)]
        return self.let(self._operator(op, INT, args), size)

    def _index(self, value: sympy.Expr) -> str:
        if value.is_Integer:
            name = self.let(str(value), max(abs(int(value)), 1))
            return name if abs(value) < 2**31 else self._long(name)
        if value.is_Symbol:
            self.sizes[value.name] = INT32_POSITIONS
            return self._long(value.name) if self.dialect.int64_index else value.name
        if isinstance(value, (FloorDiv, Mod)):
            plain = value.args[0].is_nonnegative and value.args[1].is_nonnegative
            cheap, general = ("trunc_divide", "floor_divide") if isinstance(value, FloorDiv) else ("fmod", "remainder")
            return self.emit(apply(cheap if plain else general, *map(index, value.args)))
        if value.is_Pow:
            return self.emit(apply("pow", *map(index, value.args)))
        # Scalars first, then each axis, so that as few operations as possible touch a whole tile.
        parts = sorted(value.args, key=lambda part: (part.has(QUERY) + 2 * part.has(KEY), str(part)))
        op = {sympy.Add: "add", sympy.Mul: "mul"}[value.func]
        return self.emit(apply(op, index(value.func(*parts[:-1])), index(parts[-1])))

    def _convert(self, node: Expr) -> str:
        ns, source = self.dialect.ns, node.args[0]
        if node.op == "cast" and node.dtype == FLOAT and (halves := self._as_difference(source)):
            return self.emit(apply("add", *(Expr("cast", FLOAT, (half,)) for half in halves)))
        x = self.emit(source)
        if node.op == "cast":
            if node.dtype == source.dtype:
                return x
            if node.dtype == INT and source.dtype == BOOL:
                return self.let(f"{x}.to({ns}.int32)", 1)
            return self.let(f"{x} != 0" if node.dtype == BOOL else f"{x}.to({ns}.{type_name(node.dtype)})")
        if node.op == "wrap":
            return self.held(f"{x}.to({ns}.{type_name(node.value)})", node.value)
        nearest = self.dialect.widen(self.dialect.narrow(x, node.value), node.value)
        return self.let(nearest if node.op == "round_to" else f"{ns}.where({x} <= {MASKED_BELOW}, {nearest}, {x})")

    def _as_difference(self, node: Expr) -> tuple[Expr, Expr] | None:
        """The two terms of `±(i - j)`, which convert to float exactly and as vectors."""
        if self.dialect.int64_index or node.op != "index" or node.value not in (QUERY - KEY, KEY - QUERY):
            return None
        a, b = node.value.args
        return index(a), index(b)

    def held(self, text: str, dtype: torch.dtype) -> str:
        """Elements of a tensor's own type, in the type in which expressions hold them."""
        ns = self.dialect.ns
        if dtype.is_floating_point:
            return self.let(self.dialect.widen(text, dtype))
        if dtype == torch.bool:
            return self.let(f"{text} != 0")
        if dtype in (torch.int64, torch.uint32, torch.uint64):
            return self.let(f"{text}.to({ns}.int64)")
        return self.let(f"{text}.to({ns}.int32)", min(2 ** (8 * dtype.itemsize), 2**31 - 1))

    def address(self, node: Expr, base: str) -> tuple[str, str]:
        """The pointers of a load into the tensor `base`, and the condition under which they are real, or ""."""
        pointer, read = base, names_in(node)
        conditions = [text for name, text in self.bounds.items() if name in read]
        by_shape = sorted(enumerate(node.args), key=lambda pair: (QUERY in pair[1].symbols, KEY in pair[1].symbols))
        for dim, arg in by_shape:
            if arg == index(0):
                continue
            position = self.emit(arg)
            pointer += f" + {self._long(position) if self.dialect.int64_index else position} * {base}_s{dim}"
            if not plain_axis(arg):  # sizes along plain positions are checked on the host
                if not (arg.op == "index" and arg.value.is_nonnegative):
                    conditions.append(f"{position} >= 0")
                conditions.append(f"{position} < T{node.value}_n{dim}")
        return pointer, " & ".join(f"({condition})" for condition in conditions)

    def _load(self, node: Expr) -> str:
        pointer, real = self.address(node, aux_name(node.value))
        mask = f", mask={real}, other=0" if real else ""
        mask += ', eviction_policy="evict_first"' if self.dialect.streaming and _is_tile(node) else ""
        return self.held(f"{self.dialect.ns}.load({pointer}{mask})", self.dtypes[node.value])
