"""The Hopper kernels as a backend."""

from __future__ import annotations

import importlib
import warnings
from functools import cache

from inductor_ext.errors import InductorExtWarning
from inductor_ext.lowerings.backends.base import Choice, Kind
from inductor_ext.lowerings.backends.hopper import backward, backward_dkdv, forward
from inductor_ext.lowerings.backends.hopper.eligibility import why_not_backward, why_not_forward
from inductor_ext.lowerings.backends.hopper.kernel import KERNELS
from inductor_ext.lowerings.problem import Problem


@cache
def _why_no_gluon() -> str | None:
    try:
        for kernel in (forward.ForwardKernel, backward.BackwardKernel, backward_dkdv.DkDvKernel):
            importlib.import_module(f"{KERNELS}.{kernel.function}")
    except Exception as error:  # Gluon is experimental, and its names change between releases
        reason = f"the Hopper kernels do not load with this Triton ({error!r})"
        warnings.warn(f"inductor_ext: {reason}. Slower ones will run.", InductorExtWarning, stacklevel=1)
        return reason
    return None


class Hopper:
    name, kind = "hopper", Kind.NATIVE

    def unsupported(self, problem: Problem) -> str | None:
        if problem.device.capability != 90:
            return "the card is not a Hopper"
        if problem.analysis.fp32_matmul:
            return "the products are to be in float32"
        return (why_not_forward if problem.direction == "forward" else why_not_backward)(problem) or _why_no_gluon()

    def choices(self, problem: Problem) -> list[Choice]:
        if problem.direction == "forward":
            return forward.choices(problem)
        return backward_dkdv.choices(problem) if backward.backward_width(problem) > 128 else backward.choices(problem)


BACKEND = Hopper()
