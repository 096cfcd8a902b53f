"""Which biases are worth a dense copy, and the launches before and after a pass over the copies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from inductor_ext.ir import KEY, QUERY, Expr
from inductor_ext.ir.expr import FLOAT, index, load
from inductor_ext.ir.index import BLOCK, symbol_named
from inductor_ext.lowerings.analysis.score import ScoreAnalysis
from inductor_ext.lowerings.backends.portable.aux_grads import Reading, dbias_tables
from inductor_ext.lowerings.backends.portable.launches import ARGUMENT_TYPES
from inductor_ext.lowerings.backends.portable.reduction import summed
from inductor_ext.lowerings.call import ALIGNMENT, aux_grad_name, aux_name
from inductor_ext.lowerings.codegen.launches import launch, zeroing
from inductor_ext.lowerings.codegen.mods import LoopCode, dialect_for, problem_argument
from inductor_ext.lowerings.codegen.module import Config, KernelCall, call, calling, tuple_of
from inductor_ext.lowerings.codegen.printer import names_in
from inductor_ext.lowerings.plan import Buffer, LaunchPlan, joined
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import Integer, TensorMeta, aux_strides
from inductor_ext.lowerings.sizes import Int, ceil_div, hint, product

_QUERIES, _KEYS = 8, 256  # of a tile


def _positions(analysis: ScoreAnalysis, slot: int) -> list[str]:
    """Along which the bias varies. They are the dimensions of its copy."""
    read = {symbol.name for symbol in analysis.loads[slot].symbols}
    return [name for name in (*(f"b{axis}" for axis in range(analysis.attention.batch_rank)), "i", "j") if name in read]


def _shape(problem: Problem, slot: int) -> tuple[Int, ...]:
    return tuple(problem.extents[name] for name in _positions(problem.analysis, slot))


def _has_aligned_rows(problem: Problem, slot: int) -> bool:
    axes, tensor = problem.analysis.direct_axes(slot), problem.tensors[aux_name(slot)]
    if axes is None or not tensor.aligned:
        return False
    strides, size = dict(zip(axes, tensor.strides, strict=True)), tensor.dtype.itemsize
    return strides.pop(KEY.name) == 1 and all(each * size % ALIGNMENT == 0 for each in strides.values())


def _pays(problem: Problem, slot: int) -> bool:
    read, size = problem.analysis.loads[slot], hint(product(_shape(problem, slot)))
    if read.dtype != FLOAT or not {QUERY.name, KEY.name} <= names_in(read):
        return False
    if any(node.op == "load" for arg in read.args for node in arg.walk()):
        return False
    is_shared = 2 * size <= hint(problem.batch_heads * product(problem.lengths))
    # The copy of a small table, or of an expanded view, would be quadratic in the length.
    tensor = problem.tensors[aux_name(slot)]
    is_as_large = size <= 2 * hint(product(n for n, stride in zip(tensor.shape, tensor.strides) if hint(stride)))
    needs_atomics = aux_grad_name(slot) in problem.tensors and problem.analysis.direct_axes(slot) is None
    if not (is_shared and is_as_large) or size >= 2**29 or (needs_atomics and problem.options.deterministic):
        return False
    with problem.conditions.for_speed():
        return not _has_aligned_rows(problem, slot)


def worth_copying(problem: Problem) -> tuple[int, ...]:
    """The slots of those that most tiles read. The kernels for few keys hold a shared bias on chip."""
    analysis = problem.analysis
    if problem.is_general or problem.int64_index or problem.attention.mods or (analysis.band and analysis.band.lows):
        return ()
    with problem.conditions.for_speed():
        if problem.is_tiny or problem.has_few_queries or problem.seqlen_k <= BLOCK:
            return ()
    is_in_all_tiles = analysis.mask is not None and analysis.mask.per_head
    return tuple(slot for slot in analysis.slots("partial" if is_in_all_tiles else "full") if _pays(problem, slot))


@lru_cache(maxsize=256)
def _reading_copies(analysis: ScoreAnalysis, slots: tuple[int, ...]) -> ScoreAnalysis:
    """The copies get further slots. The mask stays, since its blocks are classified from the biases themselves."""
    attention, aux, copies = analysis.attention, [*analysis.attention.aux], dict[Expr, Expr]()
    for slot in slots:
        indices = [index(symbol_named(name)) for name in _positions(analysis, slot)]
        copies[analysis.loads[slot]] = load(len(aux), aux[slot].dtype, *indices)
        aux.append(replace(aux[slot], rank=len(indices)))

    def changed(expr: Expr) -> Expr:
        return expr.rewrite(lambda node: copies.get(node, node))

    mods = {"score_mod": changed(attention.score_mod), "prob_mod": changed(attention.prob_mod)}
    logits = {kind: changed(expr) for kind, expr in analysis.logits.items()}
    return replace(analysis, attention=replace(attention, aux=tuple(aux), **mods), logits=logits)  # type: ignore[arg-type]


class DenseBiases:
    """`rest` is the pass over the copies."""

    def __init__(self, problem: Problem, slots: tuple[int, ...]) -> None:
        self.problem, self.copies = problem, {slot: new for new, slot in enumerate(slots, len(problem.attention.aux))}
        self.rest = problem.with_analysis(_reading_copies(problem.analysis, slots))
        for slot, new in self.copies.items():
            shape, dtype = _shape(problem, slot), problem.tensors[aux_name(slot)].dtype
            padded = (*shape[:-1], ceil_div(shape[-1], 16) * 16)
            problem.conditions.add(f"{product(padded)} < {2**31}")
            layout = replace(TensorMeta.contiguous(padded, dtype), shape=shape)
            self.rest.add_aux_copy(Buffer(aux_name(new), padded, dtype=dtype), layout)
            if self.rest.tensors.pop(aux_grad_name(slot), None) is not None:
                self.rest.add_aux_copy(Buffer(aux_grad_name(new), padded, dtype=dtype), layout)

    def _code(self) -> LoopCode:
        analysis = self.problem.analysis
        return LoopCode(analysis, dialect_for(analysis, "tl", self.problem.device.interpreted), "i", ["i", "j"], ())

    def _launch(
        self,
        function: str,
        slot: int,
        dense: str,
        code: LoopCode,
        own: Config,
        strides: Mapping[str, Integer] | None = None,
        sums: Sequence[Buffer] = (),
    ) -> LaunchPlan:
        problem, positions = self.problem, _positions(self.problem.analysis, slot)
        stride = {name: f"{dense}_s{dim}" for dim, name in enumerate(positions)}
        axes = range(len(problem.batch))
        config = {"queries": _QUERIES, "keys": _KEYS, "axes": tuple(x for x in axes if f"b{x}" in stride)}
        arguments = {
            "problem": problem_argument(len(axes), seqlen_k="NK", aux=code.aux),
            "dense": call("Matrices", dense, tuple_of(stride.get(f"b{x}") for x in axes), stride["i"], stride["j"]),
        }
        kernel = KernelCall(f"{__package__}.kernels", function, {**config, "hoist": code.hoist, **own}, arguments)
        grid = product(_shape(problem, slot)[:-2]) * ceil_div(problem.seqlen_q, _QUERIES)
        integers = {**aux_strides(dense, self.rest.tensors[dense]), **(strides or {})}
        buffers = {each.name: each for each in (self.rest.workspace[dense], *sums)}
        body = calling(f"dense_bias_{function}", [kernel], ARGUMENT_TYPES)
        return launch(problem, body, grid * ceil_div(problem.seqlen_k, _KEYS), integers, buffers)

    def _plan_fill(self, slot: int) -> LaunchPlan:
        code = self._code()
        element = code.invariant(self.problem.analysis.loads[slot])
        return self._launch("fill", slot, aux_name(self.copies[slot]), code, {"element": element})

    def _plan_gradient(self, slot: int) -> LaunchPlan:
        problem, code, name, dense = self.problem, self._code(), aux_grad_name(slot), aux_grad_name(self.copies[slot])
        gradient = problem.tensors[name]
        if Reading(problem, problem.analysis.loads[slot]).covers:
            config = {"adds": False, "destination": code.destination(slot, name)}
            return self._launch("take_back", slot, dense, code, config, aux_strides(name, gradient))
        sums, layout = dbias_tables(problem, slot), TensorMeta.contiguous(gradient.shape)
        config = {"adds": True, "destination": code.destination(slot, sums.name)}
        add = self._launch("take_back", slot, dense, code, config, aux_strides(sums.name, layout), [sums])
        return zeroing(problem, [sums]) + add + summed(problem, sums, layout, name, gradient)

    def plan_before(self) -> LaunchPlan:
        return joined(map(self._plan_fill, self.copies))

    def plan_after(self) -> LaunchPlan:
        return joined(self._plan_gradient(slot) for slot in self.copies if aux_grad_name(slot) in self.problem.tensors)
