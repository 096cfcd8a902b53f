"""`inductor-ext dump` and `inductor-ext check`."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from inductor_ext.cli.output import Output, is_first_rank, say, writing
from inductor_ext.cli.script import Script
from inductor_ext.compat.versions import require_torch
from inductor_ext.reporting import Report, text
from inductor_ext.reporting.groups import fold
from inductor_ext.runtime import registry

if TYPE_CHECKING:
    from inductor_ext.cli.intercept import Interceptor


def _write_folder(folder: Path, run: Interceptor, report: Report) -> None:
    files = {"report.json": report.to_json()}
    for number, graph in enumerate(run.graphs):
        files[f"graph{number}_before.py"] = graph.before
        files[f"graph{number}_after.py"] = graph.after
    for group in fold(report.sites):
        name = re.sub(r"[^A-Za-z0-9]+", "_", group.first.id)
        if source := registry.kernel_source(group.first.id):
            files[f"kernel_{name}.py"] = source
        if plans := registry.plans(group.first.id):
            files[f"plan_{name}.txt"] = "\n".join(f"# {direction}\n{plan}\n" for direction, plan in plans.items())
    with writing(folder):
        for name, content in files.items():
            (folder / name).write_text(content, encoding="utf-8", errors="backslashreplace")
    say(f"wrote {len(files)} files to {folder}")


def _launches(site_id: str) -> list[tuple[str, str, str]]:
    return [(direction, *row) for direction, plan in registry.plans(site_id).items() for row in plan.outline()]


def _fault(report: Report) -> str:
    counts = Report(site for site in report.sites if not site.excluded).counts()
    faults = [f"{counts[status]} {status}" for status in ("rejected", "declined") if counts[status]]
    return ", ".join(faults) if report.sites else "no attention site was found"


def dump(args: Namespace) -> int:
    script = Script.find(args.script, args.is_module)
    if args.out:
        with writing(args.out):
            args.out.mkdir(parents=True, exist_ok=True)
    output = Output(script, args.json, args.html)
    if args.interpret:
        os.environ["TRITON_INTERPRET"] = "1"
    require_torch()
    from inductor_ext.cli.intercept import Interceptor
    from inductor_ext.cli.steps import Steps

    run = Interceptor(args.mode, Steps(args.steps) if args.steps else None)
    report = run.run(script)
    if is_first_rank():
        output.show(report, report if args.command == "check" else text.details(fold(report.sites), _launches))
        for remark in run.remarks(report):
            say(remark)
        if args.out:
            _write_folder(args.out, run, report)
    if args.command == "check" and (fault := _fault(report)):
        say(f"check failed: {fault}")
        return run.status or 1
    return run.status
