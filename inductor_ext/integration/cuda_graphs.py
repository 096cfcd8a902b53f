"""Guards the replays of `mode="reduce-overhead"`, by running a step without its CUDA graph when a check is due.

Such a step goes the way of a graph's first one, in Inductor's memory pool, and takes its backward with it.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch._inductor import config

from inductor_ext.ir.spec import SiteSpec
from inductor_ext.runtime.guarding.capture import Capture
from inductor_ext.runtime.registry import runner_for


def guarding_replays(compiled: Callable[..., Any], specs: Sequence[SiteSpec]) -> Callable[..., Any]:
    keys = [sys.intern(spec.json) for spec in specs]
    captures = [Capture() for _ in specs]

    @functools.wraps(compiled)
    def guarded(*args: Any) -> Any:
        must_run, forwards = False, []
        for runner, capture in zip(map(runner_for, keys), captures, strict=True):
            runner.capture = capture
            must_run |= runner.must_run()  # each is asked, so that all that are due share one such step
            forwards.append((runner, runner.forwards, capture))
        if must_run:
            with config.patch({"triton.force_cudagraphs_warmup": True}):
                return compiled(*args)
        results = compiled(*args)
        for runner, before, capture in forwards:
            if runner.forwards != before:
                capture.has_forward = capture.tier is not None
            elif capture.has_forward:
                runner.count_replay()
        return results

    return guarded
