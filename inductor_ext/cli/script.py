"""Run a user's script or module in this process, as `python` would."""

from __future__ import annotations

import atexit
import importlib.util
import os
import runpy
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType, TracebackType

from inductor_ext.errors import InductorExtError


class StopScript(SystemExit):
    """Ends the script early, or one of its threads. It passes through the script's own `except Exception`."""


@dataclass
class Script:
    name: str
    args: Sequence[str]
    is_module: bool
    error: str = ""  # that of its traceback, if it ended with one
    _was_stopped: bool = False  # from outside, so that its threads are not waited for

    @staticmethod
    def name_in(words: Sequence[str]) -> str:
        if not (words := _after_dashes(words)) or not words[0].strip():
            raise InductorExtError("name a script to run, such as train.py")
        return words[0]

    @classmethod
    def find(cls, words: Sequence[str], is_module: bool) -> Script:
        name, words = cls.name_in(words), _after_dashes(words)
        if is_module:
            sys.path.insert(0, os.getcwd())
            # Only the top package is looked up: looking inside it would run its code.
            top = name.partition(".")[0]
            if not top or importlib.util.find_spec(top) is None:
                raise InductorExtError(f"no module named '{name}'")
        elif os.path.isfile(name):
            sys.path.insert(0, os.path.dirname(os.path.realpath(name)))
        elif not os.path.exists(name) and shutil.which(name):
            raise InductorExtError(
                f"'{name}' is a program, and only `run` takes one. Name the script alone, or put the command inside "
                "the launcher, as in: torchrun --nproc-per-node 2 -m inductor_ext dump train.py"
            )
        elif not os.path.isfile(os.path.join(name, "__main__.py")):
            raise InductorExtError(f"'{name}' is not a script" if os.path.exists(name) else f"no such file: '{name}'")
        return cls(name, words[1:], is_module)

    def run(self) -> int:
        """The exit status that the script would have had by itself."""
        sys.argv = [self.name, *self.args]
        usual = signal.signal(signal.SIGTERM, partial(_terminate, os.getpid()))
        earlier, own_main = set(threading.enumerate()), sys.modules["__main__"]
        try:
            status = self._status_of(self._execute)
            if not self._was_stopped:
                status = self._status_of(partial(_wait_for_threads, earlier)) or status
        finally:
            signal.signal(signal.SIGTERM, usual)
            # The script's exit handlers may pickle its classes too. This one runs before them.
            atexit.register(sys.modules.update, __main__=sys.modules["__main__"])
            sys.modules["__main__"] = own_main
        return status

    def _execute(self) -> None:
        """Leaves the script as `__main__`, where pickle looks for its classes while its threads run."""
        main = ModuleType("__main__")
        try:
            if self.is_module:
                vars(main).update(runpy.run_module(self.name, run_name="__main__", alter_sys=True))
            else:
                vars(main).update(runpy.run_path(os.path.abspath(self.name), run_name="__main__"))
        except BaseException as error:
            vars(main).update(trace.tb_frame.f_globals if (trace := _own_frames(error)) else {})
            raise
        finally:
            sys.modules["__main__"] = main

    def _status_of(self, work: Callable[[], None]) -> int:
        try:
            work()
        except SystemExit as stop:
            self._was_stopped = isinstance(stop, StopScript)
            if stop.code is None or isinstance(stop.code, int):
                return stop.code or 0
            print(stop.code, file=sys.stderr)
            return 1
        except BaseException as error:
            trace = _own_frames(error)
            if self.is_module and isinstance(error, ImportError) and trace is None:
                raise InductorExtError(f"no module named '{self.name}' can be run") from None
            sys.excepthook(type(error), error.with_traceback(trace), trace)
            self.error, self._was_stopped = one_line(error), isinstance(error, KeyboardInterrupt)
            return 128 + signal.SIGINT if self._was_stopped else 1
        return 0


def one_line(error: BaseException) -> str:
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


def _after_dashes(words: Sequence[str]) -> Sequence[str]:
    return words[1:] if words and words[0] == "--" else words


def _is_idle_worker(thread: threading.Thread) -> bool:
    """A pool's thread waits for work until Python itself exits."""
    frame = sys._current_frames().get(thread.ident or 0)  # noqa: SLF001
    modules = [each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame)] if frame else []
    if "concurrent.futures.thread" in modules:
        return frame is not None and frame.f_code.co_name == "_worker"
    return "concurrent.futures.process" in modules


def _wait_for_threads(earlier: set[threading.Thread]) -> None:
    """As Python does before it exits. A worker between two jobs looks idle, so this looks twice."""
    quiet = 0
    while quiet < 2 and (threads := [each for each in set(threading.enumerate()) - earlier if not each.daemon]):
        quiet = quiet + 1 if all(map(_is_idle_worker, threads)) else 0
        time.sleep(0.05)


def _terminate(process: int, number: int, frame: object) -> None:
    """Schedulers and `timeout` end a run this way, and it still gets its report. A forked worker just ends."""
    if os.getpid() == process:
        raise StopScript(128 + number)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _own_frames(error: BaseException) -> TracebackType | None:
    """From the script's own first frame on."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy", "pkgutil"):
        trace = trace.tb_next
    return trace
