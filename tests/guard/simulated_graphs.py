"""Stands in for CUDA graphs where there is no card: a replay runs the captured kernels, and none of a site's Python."""

import functools

import torch
from torch._dynamo.backends.debugging import aot_eager
from torch._inductor import config

from inductor_ext.runtime import unfused
from inductor_ext.runtime.launcher import Arguments
from inductor_ext.runtime.runner import SiteRunner


class SimulatedGraphs:
    """`mode` is that of the latest forward, and so of its backward: "run", "capture" or "replay"."""

    def __init__(self, monkeypatch):
        self.mode, self.modes, self._launchers, self._watches = "run", [], {}, {}
        forward, backward = SiteRunner.forward, SiteRunner.backward

        def site_forward(runner, *arguments):
            if self.mode == "capture":
                key = runner.spec.json
                self._launchers[key], self._watches[key] = runner._launcher, runner._checker.watch()
            return (
                self._forward(runner, Arguments(*arguments)) if self.mode == "replay" else forward(runner, *arguments)
            )

        def site_backward(runner, *arguments):
            if self.mode != "replay":
                return backward(runner, *arguments)
            return self._launchers[runner.spec.json].backward(Arguments(*arguments[:4]), *arguments[4:6])[0]

        monkeypatch.setattr(SiteRunner, "forward", site_forward)
        monkeypatch.setattr(SiteRunner, "backward", site_backward)
        monkeypatch.setattr(SiteRunner, "_is_capturing", lambda runner: self.mode == "capture")
        monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", self._compile)

    def _forward(self, runner, arguments):
        launcher, watch = self._launchers[runner.spec.json], self._watches[runner.spec.json]
        if launcher is None:
            return unfused.eager.forward(unfused.original_of(runner.spec, arguments), False)
        return launcher.forward(arguments, peaks=watch and watch.peaks)[0]

    def _compile(self, graph, inputs, config_patches):
        """As Inductor's trees do, it warms up, captures, and then replays unless it is told to warm up."""
        compiled, first_modes = aot_eager(graph, inputs), iter(["run", "capture"])

        @functools.wraps(compiled)
        def run(*args):
            self.mode = "run" if config.triton.force_cudagraphs_warmup else next(first_modes, "replay")
            self.modes.append(self.mode)
            with torch.device("meta"):  # a warm-up changes the default device
                return compiled(*args)

        return run if config_patches.get("triton.cudagraphs") else compiled
