"""`inductor-ext dump` and `inductor-ext check`."""

from __future__ import annotations

import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from inductor_ext.cli.script import Script
from inductor_ext.compat.versions import require_torch
from inductor_ext.errors import InductorExtError
from inductor_ext.reporting import Report, text
from inductor_ext.reporting.groups import fold

if TYPE_CHECKING:
    from inductor_ext.cli.intercept import Interceptor


def _say(message: str) -> None:
    print(f"inductor-ext: {message}", file=sys.__stderr__, flush=True)


def _take_stdout(exclusive: bool) -> TextIO:
    """Our own handle on standard output, which the script can neither close nor replace."""
    sys.stdout.flush()
    ours = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    if exclusive:
        # For good, and by descriptor: child processes, C code and exit handlers print too.
        os.dup2(2, 1)
    return ours


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InductorExtError(f"cannot write to '{path}': {error.strerror}") from None


def _prepare_outputs(args: Namespace, script: Script) -> None:
    """Fail before the script runs, not after."""
    if args.html:
        if args.html.suffix == ".py" or args.html.resolve() == Path(script.name).resolve():
            raise InductorExtError(f"--html takes the name of the page to write, and '{args.html.name}' is a script")
        with _writing(args.html):
            args.html.parent.mkdir(parents=True, exist_ok=True)
            args.html.open("a").close()
    if args.out:
        with _writing(args.out):
            args.out.mkdir(parents=True, exist_ok=True)


def _write_folder(folder: Path, run: Interceptor, report: Report) -> None:
    from inductor_ext.runtime import registry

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
    with _writing(folder):
        for name, content in files.items():
            (folder / name).write_text(content, encoding="utf-8", errors="backslashreplace")
    _say(f"wrote {len(files)} files to {folder}")


def _launches(site_id: str) -> list[tuple[str, str, str]]:
    from inductor_ext.runtime import registry

    return [(direction, *row) for direction, plan in registry.plans(site_id).items() for row in plan.outline()]


def _collect(run: Interceptor) -> Report:
    if not run.started:
        return Report([])
    from inductor_ext.runtime import registry

    # The graphs still know the sites that the script's own `inductor_ext.reset()` dropped.
    sites = [*(site for graph in run.graphs for site in graph.sites), *registry.sites()]
    return Report({site.id: site for site in sites}.values())


def _remarks(run: Interceptor, report: Report, status: int) -> Iterator[str]:
    if status:
        yield f"the script failed with status {status}; the report covers what ran until then"
    if run.limit and run.limit.reached:
        yield f"stopped the script after {run.limit.steps} step{'s' * (run.limit.steps != 1)}"
    if not run.started:
        yield "the script compiled nothing: it never called torch.compile in this process"
    elif not report.sites:
        yield "the script called torch.compile, but no compiled code that ran holds attention"
    elif run.match_only:
        yield "sites were matched but ran unfused and unchecked; tiles and errors need a GPU, or --interpret"


def _fault(report: Report) -> str:
    counts = report.counts()
    faults = [f"{counts[status]} {status}" for status in ("rejected", "declined") if counts[status]]
    return ", ".join(faults) if report.sites else "no attention site was found"


def dump(args: Namespace) -> int:
    script = Script.find(args.script, args.is_module)
    _prepare_outputs(args, script)
    if args.interpret:
        os.environ["TRITON_INTERPRET"] = "1"
    stdout = _take_stdout(exclusive=args.json)
    first_rank = os.environ.get("RANK", "0") == "0"
    require_torch()
    from inductor_ext.cli.intercept import Interceptor

    run = Interceptor(args.match_only, args.steps)
    folder = os.getcwd()
    with run.active():
        status = script.run()
    with suppress(OSError):
        os.chdir(folder)  # paths are shown from where the command was typed
    with suppress(OSError, ValueError):  # the script may have closed it
        sys.stdout.flush()

    report = _collect(run)
    if first_rank:
        with suppress(BrokenPipeError), stdout:
            if args.json:
                print(report.to_json(), file=stdout)
            else:
                text.show(report if args.command == "check" else text.details(fold(report.sites), _launches), stdout)
        for remark in _remarks(run, report, status):
            _say(remark)
        if args.html:
            page = report.to_html(f"Attention in {script.name}")
            with _writing(args.html):
                args.html.write_text(page, encoding="utf-8", errors="backslashreplace")
            _say(f"wrote {args.html}")
        if args.out:
            _write_folder(args.out, run, report)
    if args.command == "check" and (fault := _fault(report)):
        _say(f"check failed: {fault}")
        return status or 1
    return status
