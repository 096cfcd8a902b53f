"""Takes part in Dynamo's trace of a frame, before any backend has seen its graph."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import fx
from torch._dynamo import eval_frame, exc, utils
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._guards import CompileContext, TracingContext, active_fake_mode

from inductor_ext.compat import dynamo

_run_node, _call_function = utils.run_node, InstructionTranslatorBase.call_function
# Each asks what this build of torch has, or what Dynamo guards a tensor on.
_QUERIES = (
    torch._C._functorch.is_functorch_wrapped_tensor,
    torch._C._functorch.is_gradtrackingtensor,
    torch.backends.cuda.is_built,
    torch.backends.cudnn.is_available,
    torch.backends.mkl.is_available,
    torch.backends.mps.is_built,
    inspect.unwrap(torch.backends.mps.is_available),
    torch.mps.is_available,
)
_kept: weakref.WeakKeyDictionary[CompileContext, dict[Any, Any]] = weakref.WeakKeyDictionary()


def intercept_example_values(find: Callable[[fx.Node, Callable[[], Any]], Any]) -> None:
    """Has Dynamo ask `find` for each node's fake result. Its second argument gives the usual one."""

    def run_node(tracer: Any, node: fx.Node, *rest: Any) -> Any:
        usual = functools.partial(_run_node, tracer, node, *rest)
        # Dynamo also runs nodes on real tensors, for their values.
        return find(node, usual) if active_fake_mode() else usual()

    utils.run_node = run_node  # type: ignore[assignment]


def fold_queries(is_active: Callable[[], bool]) -> None:
    """Has Dynamo take the answers to `_QUERIES` as constants, in graphs for this package while `is_active`.

    Layers ask them to choose a kernel, and Dynamo breaks the graph there. A layer that is then compiled alone must
    compute the scores and weights that it returns, though its caller drops them.
    """

    def call_function(self: Any, fn: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        target: Any = getattr(fn, "value", None)
        is_query = any(target is each for each in _QUERIES) and not kwargs
        if is_query and all(isinstance(each, TensorVariable) for each in args) and is_active() and is_for_us():
            examples = (each.as_proxy().node.meta["example_value"] for each in args)
            self.push(ConstantVariable.create(target(*examples)))
        else:
            _call_function(self, fn, args, kwargs)

    InstructionTranslatorBase.call_function = call_function  # type: ignore[method-assign]


def _backend() -> Any:
    return eval_frame.innermost_backend(InstructionTranslator.current_tx().output.compiler_fn)  # type: ignore[arg-type]


def is_split_by_ddp() -> bool:
    """Whether DDP will cut up the graph that is being traced. It runs the parts on fake tensors, as they were."""
    return hasattr(getattr(_backend(), "__self__", None), "backend_compile_fn")


class _CompilingForDdp(TracingContext):
    fakify_first_call = property(lambda _: True, lambda *_: None)  # type: ignore[assignment]


@contextlib.contextmanager
def keeping_ddps_request() -> Iterator[None]:
    """DDP asks that a part's first call give fake results, by a flag that torch 2.11 clears in a finalizer.

    An earlier part's finalizer may wait for the garbage collector. The fake tensors would then reach real kernels.
    """
    context: Any = TracingContext.try_get()
    if type(context) is not TracingContext or not context.fakify_first_call:
        yield
        return
    context.__class__ = _CompilingForDdp
    try:
        yield
    finally:
        context.__class__ = TracingContext


def is_for_us() -> bool:
    """Whether the graph that is being traced will go to this package."""
    backend = _backend().__self__.backend_compile_fn if is_split_by_ddp() else _backend()
    return dynamo.is_ours(eval_frame.innermost_backend(backend))


def across_attempts() -> dict[Any, Any]:
    """What is put here lasts for as long as Dynamo works on this frame."""
    return _kept.setdefault(CompileContext.get(), {})


def start_again(reason: str) -> NoReturn:
    """Has Dynamo drop the graph and trace its frame anew. It lets only this kind of restart out of a backend."""
    raise exc.TensorifyScalarRestartAnalysis(restart_reason=reason)
