"""One-line uses of torch's private functions.

Those on the path of every call are bound directly, so they cost no extra Python call.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial, update_wrapper
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import guards
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves


def _without_cuda(*arguments: object) -> int:
    raise RuntimeError("this build of torch has no CUDA")


OpOverload = torch._ops.OpOverload
DispatchMode = TorchDispatchMode

# An overload's entry into the dispatcher, without the Python around it.
bare_operator: Callable[[OpOverload], Callable[..., Any]] = attrgetter("_op")
writes_arguments: Callable[[OpOverload], bool] = attrgetter("_schema.is_mutable")
is_alias_of: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
without_dispatch_modes: Callable[[], contextlib.AbstractContextManager[Any]] = _disable_current_modes
num_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
is_profiling: Callable[[], bool] = partial(getattr, torch.autograd.profiler, "_is_profiler_enabled")
is_deterministic: Callable[[], bool] = torch._C._get_deterministic_algorithms
# The index of the current CUDA device, and the raw handle of the current stream on the device with an index.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", _without_cuda)
current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _without_cuda)
is_capturing: Callable[[], bool] = getattr(torch._C, "_cuda_isCurrentStreamCapturing", bool)
# Keeps the current stream busy for a number of clock cycles.
idle_card: Callable[[int], None] = torch.cuda._sleep
# A number for the backward pass that is running, or -1 outside one.
backward_pass: Callable[[], int] = torch._C._current_graph_task_id
# Whether the running backward pass retains its graph. True outside one.
retains_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph
# Whether a backward runs with `is_grads_batched`.
is_batching: Callable[[], bool] = partial(
    torch._C._dispatch_tls_is_dispatch_key_included, torch._C._dispatch_key_parse("VmapMode")
)
# False under `disable_saved_tensors_hooks`, as in `torch.func.grad`.
allows_saved_tensors_hooks: Callable[[], bool] = torch._C._autograd._saved_tensors_hooks_is_enabled  # type: ignore[attr-defined]
softmax_backward: Callable[[Tensor, Tensor, int, torch.dtype], Tensor] = torch._softmax_backward_data

# The attributes in which compile, checkpointing and FSDP keep the module that they wrap. Its name leaves them out.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")

_MODULE_CALL = torch.nn.Module._call_impl.__code__


def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """`torch.empty_strided` on the current device, without the dispatcher, as Inductor's own code allocates."""
    return getattr(guards, f"_empty_strided_{device.type}")


def unseen_by_modes() -> contextlib.AbstractContextManager[object]:
    """For work that is not the model's. A graph's first call runs under a dispatch mode."""
    return without_dispatch_modes() if num_dispatch_modes() else contextlib.nullcontext()  # which is much quicker


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Turns on autograd's dispatch keys, which are off inside a higher-order operator or a dispatch mode."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False):
        yield


@contextlib.contextmanager
def in_this_thread(mode: DispatchMode) -> Iterator[None]:
    """`with mode` also saves and restores flags of the whole process, which two threads would leave set."""
    _push_mode(mode)
    try:
        yield
    finally:
        _pop_mode()


def like_compiled(wrapper: Any, compiled: Callable[..., Any]) -> Any:
    """`functools.wraps` for what torch.compile returns. A second compile must find its way through both."""
    update_wrapper(wrapper, compiled)
    wrapper._torchdynamo_wrapper_id = id(wrapper)
    return wrapper


def tensors_in(results: object) -> list[Tensor]:
    """Through containers, and the classes that libraries have registered as such."""
    return [each for each in tree_leaves(results) if isinstance(each, Tensor)]


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def aten_graph(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """The ATen operations that the function runs on such inputs, as a module. Nothing is computed."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="fake")(*inputs)


def calling_modules() -> tuple[tuple[int, ...], object | None]:
    """The ids of the modules on Python's stack, innermost first, and a token for this call of the outermost one."""
    ids, outermost = [], None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            ids.append(id(frame.f_locals["self"]))
            outermost = frame
        frame = frame.f_back
    # The token lives in the frame, since a reference to the frame would keep its tensors alive.
    return tuple(ids), outermost.f_locals.setdefault("inductor_ext_call", object()) if outermost else None
