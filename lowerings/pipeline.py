"""The lowering's passes: from a problem to its plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from inductor_ext.ir import Expr
from inductor_ext.ir.attention import ROLES
from inductor_ext.ir.expr.interpret import evaluate, positions
from inductor_ext.ir.index import FEW_QUERIES
from inductor_ext.lowerings.autotune.tuner import Trial, Tuner
from inductor_ext.lowerings.backends.base import Backend, Choice, Kind, backends
from inductor_ext.lowerings.backends.portable import aux_grads, backward, forward, rows
from inductor_ext.lowerings.backends.portable.backend import BACKEND as PORTABLE
from inductor_ext.lowerings.backends.portable.configs import loads_segments
from inductor_ext.lowerings.call import aux_grad_name, input_names
from inductor_ext.lowerings.compaction import plans as compaction
from inductor_ext.lowerings.dense_bias import plans as dense_bias
from inductor_ext.lowerings.plan import AtenCall, LaunchPlan
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.pruning import plans as pruning

QUICK = 2  # choices of each backend that are timed outside max-autotune
SMALL_WORK = 2**32  # multiply-adds below which the number of launches can decide


@dataclass(frozen=True)
class Timing:
    """One choice that the tuner saw."""

    part: str  # "forward", "backward", or a part of the backward
    name: str
    ms: float | None
    chosen: bool


@dataclass
class Lowering:
    """A problem's plan, and how it came about."""

    bucket: tuple[int, ...] = ()  # of the shapes that it is for
    plan: LaunchPlan = field(default_factory=LaunchPlan)
    kernel: str = "triton"  # the name of the choice that runs the pass
    uses_library: bool = False
    timings: list[Timing] = field(default_factory=list)
    is_final: bool = True  # a guess made while a CUDA graph is captured is not kept for calls that could be timed
    borrowed_until: float | None = None  # by `time.monotonic`, if the plan was made for other sizes


def lower(problem: Problem, tuner: Tuner, trial: Trial) -> Lowering:
    """`trial` is a call on which choices can be timed."""
    passes = _Passes(problem, tuner, trial)
    if problem.is_empty:
        passes.add(_plan_without_scores(problem))
    elif problem.direction == "forward":
        redone = {"value"} if loads_segments(problem.attention) else {"key", "value"}  # by each tile of queries
        if redone & problem.attention.mods.keys() and problem.seqlen_q > FEW_QUERIES:
            passes.apply_apart(redone)
        passes.copy_biases()
        passes.add(forward.plan_score_bound(passes.problem))
        passes.choose_kernel(PORTABLE.choices(passes.problem))
    else:
        passes.add(rows.plan_output_gradients(problem))
        passes.apply_apart(ROLES)
        taking_back = passes.copy_biases()
        chosen = passes.choose_kernel(passes.portable_backwards())
        passes.choose_bias_kernels(done=chosen.dbias_slots)
        passes.add(aux_grads.plan_lines(passes.problem) + taking_back)
    passes.lowering.plan = problem.finish(passes.lowering.plan)
    return passes.lowering


def _takes(backend: Backend, problem: Problem) -> bool:
    """What rules a backend out is no precondition of another's plan."""
    with problem.conditions.for_speed():
        is_ruled_out = backend.unsupported(problem)
    return not (is_ruled_out or backend.unsupported(problem))


class _Passes:
    def __init__(self, problem: Problem, tuner: Tuner, trial: Trial) -> None:
        self.problem, self.options, self.tuner, self.trial = problem, problem.options, tuner, trial
        self.whole, self.lowering = problem, Lowering(problem.bucket)  # `problem` is what is left of it

    def add(self, plan: LaunchPlan) -> None:
        self.lowering.plan += plan

    def apply_apart(self, roles: Collection[str]) -> None:
        self.add(rows.plan_operands(self.problem, roles))
        self.problem = self.problem.apart(roles)

    def copy_biases(self) -> LaunchPlan:
        """Makes dense those for which it pays. Returns what takes their gradients back, once they are complete."""
        if not (slots := dense_bias.worth_copying(self.problem)):
            return LaunchPlan()
        copies = dense_bias.DenseBiases(self.problem, slots)
        self.add(copies.plan_before())
        self.problem = copies.rest
        return copies.plan_after()

    def _between_mods(self, choice: Choice) -> Choice:
        """A forward of the problem without its mods, between their passes."""
        problem, name = self.problem, f"{choice.name}, mods apart"
        return replace(
            choice,
            name=name,
            make_plan=lambda: rows.plan_operands(problem, ROLES) + choice.plan + rows.plan_output(problem),
        )

    def _completed(self, choice: Choice) -> Choice:
        """A backward, with the passes that add to its dQ or read it."""

        def plan() -> LaunchPlan:
            flat_rows = backward.plan_flat_rows(self.problem, choice.dq)
            return choice.plan + flat_rows + rows.plan_query_gradients(self.whole, choice.dq)

        return choice if self.problem.direction == "forward" else replace(choice, make_plan=plan)

    def _few(self, choices: Sequence[Choice], count: int = QUICK) -> list[Choice]:
        return list(choices if self.options.max_autotune else choices[:count])

    def _pick(self, part: str, choices: Sequence[Choice], fallbacks: Sequence[Choice], before: LaunchPlan) -> Choice:
        chosen, decision = self.tuner.pick(self.problem, self.trial, part, choices, fallbacks, before)
        self.lowering.is_final &= decision.is_final or not self.problem.device.is_capturing()
        self.lowering.timings += [Timing(part, name, ms, name == chosen.name) for name, ms in decision.timings.items()]
        return chosen

    def _offered(self, kind: Kind) -> list[Choice]:
        """The choices of the backends of one kind. Their extra launches never pay on a tiny call."""
        found = []
        for backend in () if self.problem.is_general else backends():
            if backend.kind is kind and self.options.backend in (None, backend.name):
                found += [] if self.options.backend is None and self.problem.is_tiny else self._of_backend(backend)
        return found

    def _of_backend(self, backend: Backend) -> list[Choice]:
        """A mod inside a kernel spares a pass, but holds up its tensor cores. So both ways are timed."""
        found = self._few(backend.choices(self.problem)) if _takes(backend, self.problem) else []
        if self.problem.attention.mods and _takes(backend, rest := self.problem.apart()):
            found += map(self._between_mods, self._few(backend.choices(rest), 1 if found else QUICK))
        return found

    def _line_up(self, portable: Sequence[Choice]) -> list[Choice]:
        """Best guess first. Beside a native backend, little else is built: it nearly always wins."""
        problem, options, native = self.problem, self.options, self._offered(Kind.NATIVE)
        libraries_compete = problem.direction == "forward" or options.max_autotune or not native
        libraries = self._offered(Kind.LIBRARY) if options.library and libraries_compete else []
        if options.backend not in (None, PORTABLE.name):
            return [*native, *libraries]
        with problem.conditions.for_speed():
            is_contested = portable[0].split_kv or problem.work < SMALL_WORK or any(each.contested for each in native)
        ours = [*native, *self._few(portable, int(is_contested) if native else QUICK)]
        if portable[0].split_kv:  # the better guess where there are too few queries to fill the card
            ours.sort(key=lambda choice: not choice.split_kv)
        return [*ours, *libraries]

    def _twins(self, problem: Problem, name: str, complete: Callable[[LaunchPlan], LaunchPlan]) -> list[Choice]:
        """The line-up once more, for a problem that other launches turn this one into."""

        def twin(choice: Choice) -> Choice:
            return replace(choice, name=f"{choice.name}, {name}", make_plan=lambda: complete(choice.plan))

        passes = _Passes(problem, self.tuner, self.trial)
        return [*map(twin, passes._line_up(PORTABLE.choices(problem)))]

    def _pruned(self) -> list[Choice]:
        if not pruning.may_pay(self.problem):
            return []
        before = pruning.plan_pruning(self.problem)
        return self._twins(self.problem.pruned(), "pruned", lambda plan: before + plan)

    def _compacted(self) -> list[Choice]:
        if not compaction.may_pay(self.problem):
            return []
        copies = compaction.Compaction(self.problem)
        return self._twins(copies.sorted, "compacted", copies.around)

    def choose_kernel(self, portable: Sequence[Choice]) -> Choice:
        problem, choices = self.problem, [*self._line_up(portable), *self._pruned(), *self._compacted()]
        fallbacks = [] if self.options.backend else [portable[0], *PORTABLE.choices(problem, fallbacks=True)]
        choices, fallbacks = ([*map(self._completed, each)] for each in (choices, fallbacks))
        chosen = self._pick(problem.direction, choices, fallbacks, self.lowering.plan)
        self.lowering.kernel, self.lowering.uses_library = chosen.name, chosen.kind is Kind.LIBRARY
        self.add(chosen.plan)
        return chosen

    def portable_backwards(self) -> list[Choice]:
        """Under max-autotune the two passes are tuned apart, which leaves one choice."""
        problem = self.problem
        if not self.options.max_autotune or self.options.backend not in (None, PORTABLE.name):
            return PORTABLE.choices(problem)
        best, before = [], self.lowering.plan
        for name in backward.PASSES:
            choices, fallbacks = (
                {backward.one_pass(problem, name, each): each for each in backward.pass_tilings(problem, name, smaller)}
                for smaller in (False, True)
            )
            chosen = self._pick(f"backward {name}", [*choices], [*fallbacks], before)
            best.append((choices | fallbacks)[chosen])
            before += chosen.plan
        return [backward.both_passes(problem, *best)]

    def choose_bias_kernels(self, done: Collection[int]) -> None:
        """One for each learned tensor that varies with both the query and the key."""
        problem = self.problem
        for slot in problem.analysis.tile_slots:
            if aux_grad_name(slot) in problem.tensors and slot not in done:
                choices, fallbacks = (aux_grads.dbias_choices(problem, slot, smaller) for smaller in (False, True))
                self.add(self._pick(f"backward t{slot}", self._few(choices, 1), fallbacks, self.lowering.plan).plan)


def fill_without_scores(
    zeros: Sequence[Tensor],
    statistics: Sequence[Tensor],
    aux: Sequence[Tensor],
    params: Sequence[int],
    sink: Expr | None,
) -> None:
    """An empty sum is 0, and only a sink gives a row a logit."""
    for tensor in zeros:
        tensor.zero_()
    for tensor in statistics:
        tensor.fill_(-math.inf)
        if sink is not None:
            rows = torch.arange(tensor.shape[-1], device=tensor.device)
            names = positions(tensor.shape[:-1], rows, rows[:0], params)
            tensor.unsqueeze(-1).copy_(evaluate(sink, names, aux, rows.device))


def _plan_without_scores(problem: Problem) -> LaunchPlan:
    def given(*names: str) -> tuple[str, ...]:
        return tuple(name for name in names if name in problem.tensors)

    attention, has_rows = problem.attention, 0 not in (*problem.batch, problem.seqlen_q)
    if problem.direction == "forward":
        results = {"zeros": given("OUT", "OUT32", "MAX", "SUM"), "statistics": given("LSE", "TOP")}
        of_output = rows.plan_output(problem) if has_rows else LaunchPlan()
    else:
        gradients = given(*(f"D{name}" for name in input_names(attention)))
        results = {"zeros": gradients, "statistics": ()}
        of_output = rows.plan_output_gradients(problem) if has_rows else LaunchPlan()
    sizes, constants = {"params": problem.params}, {"sink": problem.analysis.sink}
    fill = AtenCall(fill_without_scores, {**results, "aux": problem.aux_names}, sizes, constants)
    return LaunchPlan((fill,), tuple(problem.workspace[x] for x in given("OUT") if x in problem.workspace)) + of_output
