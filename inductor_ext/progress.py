"""Says what slow work is doing: in the log, and on a terminal with a bar. Quick work says nothing."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import os
import random
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

PATIENCE = 2.0  # seconds before anything is said
LOG_EVERY = 10.0

log = logging.getLogger(__name__)
_terminal = threading.Lock()  # it has room for one bar
_running = threading.local()
_num_started = 0


def _has_terminal() -> bool:
    """Ranks share one, and the first has it. A script may have put any object in the place of standard error."""
    return os.environ.get("LOCAL_RANK", "0") == "0" and getattr(sys.stderr, "isatty", bool)()


@functools.cache
def import_rich() -> None:
    """It draws from Python's generator as it loads, which must not change a seeded run."""
    state = random.getstate()
    importlib.import_module("rich.progress")
    random.setstate(state)


def _bar() -> Progress:
    """It goes away when it is done, and leaves the program's own output alone."""
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    return progress.Progress(
        # A long text wraps, and leaves the bar its room.
        progress.TextColumn("{task.description}", markup=False, table_column=Column(ratio=1)),
        progress.BarColumn(20),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(file=sys.stderr),
        expand=True,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )


class Task:
    """Work of `total` parts, if their number is known."""

    def __init__(self, doing: str, total: int | None) -> None:
        self.doing, self.total, self.done = doing, total, 0
        self.inner: Task | None = None

    def advance(self) -> None:
        self.done += 1

    def _counted(self) -> Task:
        return self if self.total or self.inner is None else self.inner._counted()  # noqa: SLF001

    def __str__(self) -> str:
        inner, count = self.inner, f" ({self.done}/{self.total})" if self.total else ""
        return f"{self.doing}{count}: {inner}" if inner else self.doing + count

    def _show(self, ended: threading.Event, patience: float) -> None:
        start = time.monotonic()
        if ended.wait(patience):
            return
        if log.isEnabledFor(logging.WARNING) and _has_terminal() and _terminal.acquire(blocking=False):
            log.info("inductor_ext: %s", self)
            try:
                self._draw(ended)
            finally:
                _terminal.release()
        else:
            # A warning, since Python shows nothing less unless it is asked to.
            log.warning("inductor_ext: %s", self)
            while not ended.wait(LOG_EVERY):
                log.warning("inductor_ext: %s, for %.0f s", self, time.monotonic() - start)
        log.info("inductor_ext: %s took %.1f s", self.doing, time.monotonic() - start)

    def _draw(self, ended: threading.Event) -> None:
        with _bar() as shown:
            line = shown.add_task(f"inductor_ext: {self}", total=None)
            while not ended.wait(0.1):
                counted = self._counted()
                shown.update(line, description=f"inductor_ext: {self}", total=counted.total, completed=counted.done)


def num_started() -> int:
    """A number that grows with each task, and so whenever a kernel is built or tuned."""
    return _num_started


@contextlib.contextmanager
def task(doing: str, total: int | None = None, patience: float | None = None) -> Iterator[Task]:
    """One inside another is shown as a part of it."""
    global _num_started
    _num_started += 1
    made, outer = Task(doing, total), getattr(_running, "task", None)
    with contextlib.ExitStack() as undo:
        _running.task = made
        undo.callback(setattr, _running, "task", outer)
        if outer is not None:
            outer.inner = made
            undo.callback(setattr, outer, "inner", None)
        else:
            if _has_terminal():
                import_rich()
            ended = threading.Event()
            arguments = ended, PATIENCE if patience is None else patience
            thread = threading.Thread(target=made._show, args=arguments, daemon=True)  # noqa: SLF001
            thread.start()
            undo.callback(thread.join)
            undo.callback(ended.set)
        yield made
