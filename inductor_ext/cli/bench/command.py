"""The command itself. It loads the compiler only once the script does."""

from __future__ import annotations

import signal
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from inductor_ext.cli.output import Output, is_first_rank, say
from inductor_ext.cli.script import Script
from inductor_ext.compat.versions import require_torch
from inductor_ext.reporting import Report, text

if TYPE_CHECKING:
    from inductor_ext.cli.bench.recording import Recorder

# On each side, before the steps that are timed: one that compiles, and one that warms up and clocks our sites.
EXTRA_STEPS = 2


def bench(args: Namespace) -> int:
    script = Script.find(args.script, args.is_module)
    output = Output(script, args.json, args.html)
    require_torch()
    from inductor_ext.cli.intercept import Interceptor
    from inductor_ext.cli.steps import Steps

    per_side = args.steps + EXTRA_STEPS
    steps = Steps(2 * per_side)
    recorders: list[Recorder] = []

    @contextmanager
    def recording() -> Iterator[None]:
        from inductor_ext.cli.bench.recording import Recorder

        recorders.append(Recorder(per_side))
        steps.before_forward, steps.after_step = recorders[0].before_forward, recorders[0].after_step
        with recorders[0].active():
            yield

    run = Interceptor("fuse", steps, recording)
    report = run.run(script)
    if not is_first_rank():
        return run.status
    for remark in run.remarks(report):
        say(remark)
    if report.sites and run.started and run.status not in (128 + signal.SIGINT, 128 + signal.SIGTERM):
        from inductor_ext.cli.bench.measure import measure

        report = Report(report.sites, measure(report, recorders[0], steps, script.error))
    output.show(report, report if report.bench is None else text.comparison(report.bench))
    return run.status or int(report.bench is None)
