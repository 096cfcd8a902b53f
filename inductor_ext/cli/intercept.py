"""Runs a script in this process with its compiles sent to our backend, and collects what becomes of its sites."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from typing import TYPE_CHECKING, Any, Literal
from unittest import mock

import torch

from inductor_ext.cli.redirect import redirecting
from inductor_ext.cli.script import Script
from inductor_ext.cli.steps import Steps
from inductor_ext.records import Site
from inductor_ext.reporting import Report
from inductor_ext.runtime import registry

if TYPE_CHECKING:
    from inductor_ext.backend import CompiledGraph
    from inductor_ext.compat.frames import Skipped

# "auto" fuses where our own kernels run, and else only matches.
Mode = Literal["auto", "fuse", "match"]


class Interceptor:
    """`meanwhile` makes a context that lasts from the script's first compile to its end."""

    def __init__(self, mode: Mode, steps: Steps | None, meanwhile: Callable[[], Any] = nullcontext) -> None:
        self.mode, self.steps, self._meanwhile = mode, steps, meanwhile
        self.started = False
        self.status = 0
        self._has_compiled = False
        self.graphs: list[CompiledGraph] = []
        self._uncompiled: list[Site] = []
        self._undo = ExitStack()

    def _start(self) -> None:
        """At the first compile, since a script may set CUDA_VISIBLE_DEVICES or TRITON_INTERPRET at its top."""
        if self.started:
            return
        from inductor_ext import backend
        from inductor_ext.compat import frames
        from inductor_ext.diagnosis import notices
        from inductor_ext.lowerings.device import interpreting

        self.started = True
        self._undo.callback(self._note_compiles, frames.num_compiled())
        backend.observers.append(self.graphs.append)
        self._undo.callback(backend.observers.remove, self.graphs.append)
        self._undo.callback(notices.at_end, self._uncompiled)
        self._undo.enter_context(frames.watching_skips(self._note_skip))
        if self.mode == "auto":
            self.mode = "fuse" if torch.cuda.is_available() or interpreting() else "match"
        if self.mode == "match":
            self._undo.enter_context(backend.running("match"))
        if self.steps:
            self._undo.enter_context(self.steps.counting_optimizer_steps())
        self._undo.enter_context(self._meanwhile())

    def _note_compiles(self, earlier: int) -> None:
        from inductor_ext.compat import frames

        self._has_compiled = frames.num_compiled() != earlier

    def _note_skip(self, skipped: Skipped) -> None:
        from inductor_ext.compat import dynamo
        from inductor_ext.diagnosis import breaks

        if site := breaks.uncompiled(skipped, dynamo.options_of(skipped.backend)[0]):
            self._uncompiled.append(site)

    def _watch(self, compiled: Any) -> Any:
        return self.steps.watch(compiled) if self.steps else compiled

    def run(self, script: Script) -> Report:
        folder = os.getcwd()
        with self._undo, mock.patch.object(torch, "compile", redirecting(self._start, self._watch)):
            if self.steps:
                self._undo.enter_context(self.steps.noticing_optimizers())
            self.status = script.run()
        with suppress(OSError):
            os.chdir(folder)  # paths are shown from where the command was typed
        with suppress(OSError, ValueError):  # the script may have closed it
            sys.stdout.flush()
        return self._report()

    def _report(self) -> Report:
        registry.catch_up()
        # The graphs still know the sites that the script's own `inductor_ext.reset()` dropped.
        dropped = (each for graph in self.graphs for site in graph.sites for each in registry.by_layer(site))
        return Report({site.id: site for site in [*dropped, *registry.sites(), *self._uncompiled]}.values())

    def remarks(self, report: Report) -> Iterator[str]:
        if self.status:
            yield f"the script failed with status {self.status}; the report covers what ran until then"
        if self.steps and self.steps.reached:
            yield f"stopped the script after {self.steps.limit} step{'' if self.steps.limit == 1 else 's'}"
        if not self.started and report.sites:
            yield "the script never called torch.compile in this process: its sites are those of an exported program"
        elif not self.started:
            yield "the script compiled nothing: it never called torch.compile in this process"
        elif not (report.sites or self._has_compiled):
            yield "torch.compile made no graph. Is its result never called, or TORCH_COMPILE_DISABLE set?"
        elif not report.sites:
            yield "the script called torch.compile, but no compiled code that ran holds attention"
        elif self.mode == "match":
            how = "leave out --match-only" if torch.cuda.is_available() else "add --cpu or --interpret"
            yield f"sites were only matched, and ran unfused and unchecked; to run them here, {how}"
