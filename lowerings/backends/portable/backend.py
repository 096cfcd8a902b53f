"""The portable kernels as a backend."""

from __future__ import annotations

from inductor_ext.lowerings.backends.base import Choice, Kind
from inductor_ext.lowerings.backends.portable import backward, forward
from inductor_ext.lowerings.problem import Problem


class Portable:
    name, kind = "triton", Kind.PORTABLE

    def unsupported(self, problem: Problem) -> str | None:
        return None

    def choices(self, problem: Problem, fallbacks: bool = False) -> list[Choice]:
        """`fallbacks` are ever smaller tilings, in case no other choice fits the card."""
        if problem.direction == "forward":
            return forward.choices(problem, fallbacks)
        dq, dkdv = (backward.pass_tilings(problem, name, fallbacks) for name in backward.PASSES)
        return [backward.both_passes(problem, *pair) for pair in zip(dq, dkdv, strict=False)]


BACKEND = Portable()
