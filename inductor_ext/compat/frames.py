"""What Dynamo does with Python frames: where it breaks them, when it gives them up, and whose code it reuses."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo import config, convert_frame, eval_frame, exc, pgo, utils
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX, ContinueExecutionCache
from torch._dynamo.source import AttrSource, GlobalSource, GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator, tls

Backend = Callable[..., Any]

_NO_LINE = 0  # of the breaks that DDP makes between its buckets
# Torch compiles these only as a part of their caller's graph.
_ATTENTION_LAYERS = [each.forward.__code__ for each in (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)]


@dataclass(frozen=True)
class Break:
    """A graph break. `stack` has the file and line of each frame that torch was tracing, outermost first."""

    reason: str
    stack: tuple[tuple[str, int], ...]

    @property
    def is_ddps(self) -> bool:
        return [line for _, line in self.stack] == [_NO_LINE]


def _places(stack: Any) -> tuple[tuple[str, int], ...]:
    return tuple((frame.filename, frame.lineno) for frame in stack)


def _break(found: Any) -> Break:
    return Break(found.reason, _places(found.user_stack))


def ending(graph: fx.GraphModule) -> Break | None:
    """The break at which a Dynamo graph ends. None if it ends where its function returns."""
    found: Any = getattr(graph, "compile_subgraph_reason", None)
    return _break(found) if found is not None and found.graph_break else None


def _is_resumed(code: CodeType) -> bool:
    return code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX)


def _is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "inductor_ext", "contextlib")


def compiling() -> CodeType | None:
    translator = getattr(tls, "current_tx", None)
    return translator and translator.f_code


def before_breaks(code: CodeType) -> CodeType:
    """The code of the whole function, of which this may be what resumes after a break."""
    known = ContinueExecutionCache.generated_code_metadata
    return known[code].code if code in known else code


def _running() -> list[tuple[CodeType, int]]:
    """The code and line of the user's frames around this compile, from the innermost out to its `torch.compile`."""
    stack = traceback.walk_stack(sys._getframe())
    outside = itertools.dropwhile(lambda each: each[0].f_globals is not vars(convert_frame), stack)
    within = itertools.takewhile(lambda each: each[0].f_code.co_name != "compile_wrapper", outside)
    return [(frame.f_code, line) for frame, line in within if _is_users(frame)]


def break_before(in_caller: bool) -> Break | None:
    """The break after which the frame that is being compiled begins.

    With `in_caller`, the one that keeps its function out of its caller's graph.
    """
    if (callee := compiling()) is None:
        return None
    for code, line in _running():
        if not (in_caller and _is_resumed(callee)):
            if found := _break_at(code, line):
                return found
        callee = code
    return None


def callers() -> list[CodeType]:
    """The user's functions that are running around the one that is being compiled, within its `torch.compile`."""
    return [utils.orig_code_map.get(code, code) for code, _ in _running()]  # a compiled one runs as other code


def _break_at(code: CodeType, line: int) -> Break | None:
    """The break that keeps a running function's line out of any graph."""
    known = map(_break, reversed(utils.graph_break_reasons))
    return next((each for each in known if (code.co_filename, line) in each.stack), _given_up(code))


def _given_up(code: CodeType) -> Break | None:
    """A break inside a loop or a `try` makes torch run the whole function as it is."""
    for each in reversed(utils.get_compilation_metrics()):
        if (each.co_filename, each.co_firstlineno) == (code.co_filename, code.co_firstlineno) and each.fail_reason:
            place = each.fail_user_frame_filename or code.co_filename, each.fail_user_frame_lineno or 0
            return Break(each.fail_reason, (place,)) if place[1] else None
    return None


def given_up_lines() -> set[str]:
    """As `file:line`, those of the functions that torch has lately left uncompiled, past a limit or for a break."""
    starts, latest = set(), {}
    for each in utils.get_compilation_metrics():
        frame = str(each.compile_id).partition("/")[0]
        if each.co_filename:  # which the record of hitting a limit lacks
            latest[frame] = each.co_filename, each.co_firstlineno
        if each.fail_reason:
            starts.add(latest.get(frame))
    codes = (code for code in _seen_codes() if (code.co_filename, code.co_firstlineno) in starts)
    return {f"{code.co_filename}:{line or code.co_firstlineno}" for code in codes for *_, line in code.co_lines()}


def reuse_only_if(condition: object, attribute: str) -> None:
    """Has Dynamo reuse the graph that is being compiled only while the attribute is True."""
    name = InstructionTranslator.current_tx().output.install_global_by_id("inductor_ext_condition", condition)
    install_guard(AttrSource(GlobalSource(name), attribute).make_guard(GuardBuilder.CONSTANT_MATCH))


def reuse_only_while(holds: Callable[..., bool], symbols: Sequence[Any], what: str) -> None:
    """Likewise, only while `holds` is true of the values of some of the graph's symbolic sizes."""
    sources = InstructionTranslator.current_tx().output.shape_env.var_to_sources
    code = f"holds({', '.join(sources[symbol][0].name for symbol in symbols)})"

    def size_condition(builder: GuardBuilder, guard: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root([code], [f"{code}  # {what}"], {"holds": holds})

    install_guard(GlobalStateSource().make_guard(size_condition))


def reuse_only_with_same_sdpa() -> None:
    """Likewise, only while `F.scaled_dot_product_attention` is torch's own, or only while it is not."""
    if (tracer := getattr(tls, "current_tx", None)) is not None:
        sdpa = AttrSource(tracer.import_source("torch.nn.functional"), "scaled_dot_product_attention")
        install_guard(sdpa.make_guard(GuardBuilder.TYPE_MATCH))


def num_compiled() -> int:
    """A number that grows whenever Dynamo compiles a graph."""
    return int(utils.counters["stats"]["unique_graphs"])


def after_each_compile(notify: Callable[[], object]) -> None:
    def hook(code: CodeType, new_code: CodeType) -> None:
        notify()

    convert_frame.register_bytecode_hook(hook)


def forget_compiled_code() -> None:
    """Unlike `torch.compiler.reset`, this leaves CUDA graphs and their results alone."""
    torch._dynamo.reset_code_caches()


@dataclass(frozen=True)
class Limit:
    setting: str  # "recompile_limit" or "accumulated_recompile_limit"
    value: int


@dataclass(frozen=True)
class Skipped:
    """A function that torch runs as it is: past a limit, or for a break inside a loop, a `try` or a `with`."""

    code: CodeType
    cause: Limit | Break
    call: tuple[str, int] | None = None  # for one of torch's own attention layers, the user's file and line
    callees: tuple[tuple[str, str], ...] = ()  # for each function that it can reach by a name, that name and its own
    helpers: tuple[CodeType, ...] = ()  # those of them that are in Python
    backend: Any = None  # of the `torch.compile` around it

    @property
    def function(self) -> str:
        name = self.code.co_name
        return name.removeprefix(f"{TORCH_DYNAMO_RESUME_IN_PREFIX}_").rpartition("_at_")[0] or name


def _skipped_function(code: CodeType, cause: Break, outer: Mapping[str, Any], own: Mapping[str, Any]) -> Skipped:
    """With its callees among globals, arguments, enclosing variables, and the attributes and methods of `self`."""
    attributes = getattr(own.get("self"), "__dict__", {})
    methods = {name: inspect.getattr_static(type(own.get("self")), name, None) for name in code.co_names}
    scopes = outer, {**methods, **attributes, **attributes.get("_modules", {})}
    named = [*((name, scope[name]) for scope in scopes for name in code.co_names if name in scope), *own.items()]
    callees = [(name, value.__name__) for name, value in named if type(value) in (FunctionType, BuiltinFunctionType)]
    callees += [(name, "softmax") for name, value in named if isinstance(value, torch.nn.Softmax)]
    helpers = dict.fromkeys(value.__code__ for _, value in named if type(value) is FunctionType)
    return Skipped(code, cause, callees=tuple(callees), helpers=tuple(helpers))


def _skipped_layer(code: CodeType) -> Skipped | None:
    stack = list(traceback.walk_stack(sys._getframe()))
    compiled = itertools.takewhile(lambda each: each[0].f_code.co_name != "compile_wrapper", stack)
    cause = next(filter(None, (_break_at(frame.f_code, line) for frame, line in compiled)), None)
    calls = ((frame.f_code.co_filename, line) for frame, line in stack if _is_users(frame))
    return Skipped(code, cause, next(calls, (code.co_filename, code.co_firstlineno))) if cause else None


@contextlib.contextmanager
def watching_skips(notify: Callable[[Skipped], None]) -> Iterator[None]:
    exceeds, compile_frame = convert_frame.exceeds_recompile_limit, convert_frame._compile
    meet_frame = convert_frame.CatchErrorsWrapper.__call__
    met: Any = threading.local()

    def on_skip(skipped: Skipped) -> None:
        notify(replace(skipped, backend=eval_frame.innermost_backend(vars(met).get("wrapper"))))

    def watched_layer(wrapper: Any, frame: Any, *arguments: Any) -> Any:
        met.wrapper = wrapper
        result = meet_frame(wrapper, frame, *arguments)
        if frame.f_code in _ATTENTION_LAYERS and result.guarded_code is None:
            if skipped := _skipped_layer(frame.f_code):
                on_skip(skipped)
        return result

    def watched_limit(*arguments: Any) -> tuple[bool, str]:
        exceeded, setting = exceeds(*arguments)
        if exceeded:
            frame: Any = next(each for each, _ in traceback.walk_stack(sys._getframe()) if "code" in each.f_locals)
            on_skip(Skipped(frame.f_locals["code"], Limit(setting, getattr(config, setting))))
        return exceeded, setting

    def watched_frame(code: CodeType, outer: Any, own: Any, *arguments: Any, **named: Any) -> Any:
        try:
            return compile_frame(code, outer, own, *arguments, **named)
        except exc.Unsupported as error:
            if error.skip_frame and (stack := getattr(error, "real_stack", None)):
                on_skip(_skipped_function(code, Break(error.msg, _places(stack)), outer, own))
            raise

    for code in _ATTENTION_LAYERS:
        if not eval_frame._debug_get_cache_entry_list(code):
            eval_frame.reset_code(code)  # torch meets a frame that it skips only once
    with mock.patch.multiple(convert_frame, exceeds_recompile_limit=watched_limit, _compile=watched_frame):
        with mock.patch.object(convert_frame.CatchErrorsWrapper, "__call__", watched_layer):
            yield


@contextlib.contextmanager
def redirected(substitute: Callable[[Any], Backend]) -> Iterator[None]:
    """Compiled code that this thread calls goes to another backend, which `substitute` makes from the one it has."""
    usual, thread = eval_frame._callback_from_stance, threading.get_ident()

    def callback_for(callback: Any) -> Any:
        if not isinstance(callback, convert_frame.CatchErrorsWrapper) or threading.get_ident() != thread:
            return usual(callback)
        # An eager `flex_attention` or `cond` compiles for its own ends.
        if sys._getframe(2).f_globals.get("__name__", "").startswith(("torch.nn.attention", "torch._higher_order_ops")):
            return usual(callback)
        backend = eval_frame.get_compiler_fn(substitute(eval_frame.innermost_backend(callback)))
        converter: Any = callback._torchdynamo_orig_backend
        return usual(convert_frame.catch_errors_wrapper(converter._clone_with_backend(backend), callback.hooks))

    with mock.patch.object(eval_frame, "_callback_from_stance", callback_for):
        yield


class Scratch:
    """A trial compile that neither counts towards a later one's recompile limit, nor makes its sizes dynamic."""

    def __init__(self, is_ours: Callable[[Any], bool]) -> None:
        self._is_ours = is_ours  # whether a backend is that of the trial
        self.skipped: list[Skipped] = []
        self.was_crowded = False  # whether earlier compiles counted towards a limit that it hit

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with convert_frame.compile_lock:
            for code in _seen_codes():
                # Torch no longer shows a backend the frames that it has given up.
                if not 0 < len(self._others(code)) < config.recompile_limit:
                    eval_frame.reset_code(code)
        try:
            with watching_skips(self.skipped.append), mock.patch.object(pgo, "_CODE_STATE", None):
                yield
        finally:
            with convert_frame.compile_lock:
                self._clean_up()

    def _others(self, code: CodeType) -> list[Any]:
        return [each for each in eval_frame._debug_get_cache_entry_list(code) if not self._is_ours(each.backend)]

    def _clean_up(self) -> None:
        stopped = [each.code for each in self.skipped if isinstance(each.cause, Limit)]
        self.was_crowded = any(map(self._others, stopped))
        for code in _seen_codes():
            if code in stopped or not self._others(code):
                eval_frame.reset_code(code)
            # One entry cannot be dropped alone. But one that is tied to another object is not counted.
            for entry in eval_frame._debug_get_cache_entry_list(code):
                if self._is_ours(entry.backend):
                    entry.guard_manager.id_matched_objs["inductor_ext"] = weakref.ref(Scratch)


def _seen_codes() -> list[CodeType]:
    return [code for each in convert_frame.input_codes.seen if (code := each()) is not None]
