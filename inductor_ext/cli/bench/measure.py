"""From a recorded run to the figures of its report."""

from __future__ import annotations

import gc
import logging
import os
from collections.abc import Hashable, Iterator

import torch

from inductor_ext import backend, progress
from inductor_ext.cli.bench.recording import RecordedCall, Recorder, likeness
from inductor_ext.cli.bench.sides import Contest
from inductor_ext.cli.script import one_line
from inductor_ext.cli.steps import Steps
from inductor_ext.lowerings.device import interpreting
from inductor_ext.reporting import Report
from inductor_ext.reporting.bench import Bench, Side, SiteBench
from inductor_ext.reporting.groups import Group, fold
from inductor_ext.runtime import registry

Sides = tuple[Side, Side | None, list[str]]  # ours, stock's, and notes

log = logging.getLogger(__name__)

_HICCUP_MS = 100  # a busy host pauses a script for up to this long, with no other work of its own


def _device(report: Report) -> str:
    cards = sorted({site.device for site in report.sites if site.device.startswith("cuda")})
    return (
        torch.cuda.get_device_name(cards[0]) if cards else f"CPU, {torch.get_num_threads()} of {os.cpu_count()} threads"
    )


def _sides(call: RecordedCall) -> Sides:
    contest = Contest(call)
    if not contest.has_stock_side:
        gives = dict(call.spec.origin.formula).get("gives")
        why = (
            f"it gives {gives}, which stock has anyway" if gives else "stock's side cannot be run apart from the model"
        )
        return *contest.run(with_stock=False), [why]
    try:
        drops = ["stock's errors are those of eager, since stock draws another dropout mask"]
        return *contest.run(with_stock=True), drops if call.spec.attention.dropout else []
    except Exception as error:  # most often for want of memory. If the fault is on our side, it comes again.
        why = f"stock's side failed: {one_line(error)}"
    gc.collect()
    return *contest.run(with_stock=False), [why]


def _site(group: Group, recorder: Recorder, known: dict[Hashable, Sides]) -> SiteBench:
    shares = recorder.shares
    # A layer has one site for training and another for evaluation. The one in the step stands for both.
    first = max(group.sites, key=lambda site: site.id.partition("@")[0] in shares)
    found = SiteBench([site.id for site in group.sites], first.source, group.module, first.operands.get("query", ""))
    if first.status in ("declined", "matched"):
        found.notes.append(f"{first.status}: {group.reason}")
        return found
    if shares:
        shared = {each.partition("@")[0] for each in found.ids} & shares.keys()
        found.share = sum(shares[each] for each in shared) if shared else None
        if not shared:
            found.notes.append("it ran in other steps than the one whose shares are shown, as before a recompile")
    if first.status == "rejected":
        found.notes.append(f"rejected, so our side is its fallback: {first.reason}")
    if (call := recorder.calls.get(key := likeness(registry.fused(first.id)))) is None:
        found.notes.append("not measured: it first ran after the steps in which calls are recorded")
        return found
    try:
        found.ours, found.stock, notes = known[key] = known.get(key) or _sides(call)
    except Exception as error:  # the other sites still get their figures
        log.debug("measuring failed", exc_info=True)
        notes = [f"not measured: {one_line(error)}"]
    found.notes += notes
    return found


def _notes(recorder: Recorder, steps: Steps, error: str) -> Iterator[str]:
    if interpreting():
        yield "Our kernels ran in Triton's interpreter, so their times and memory mean nothing. Unset TRITON_INTERPRET."
    if recorder.paused_ms > max(_HICCUP_MS, 0.05 * sum(map(sum, recorder.steps_ms.values()))):
        yield (
            f"Between some steps the script did other work, such as saving or evaluating, for "
            f"{recorder.paused_ms / 1e3:.2f} s in all. The step's time leaves that out."
        )
    if error:
        side = "stock Inductor" if recorder.side == "stock" else "inductor_ext"
        yield f"The script failed in step {steps.done + 1}, under {side}: {error}"
    elif all(recorder.steps_ms.values()):
        return
    elif steps.reached:
        yield "Too many steps compiled, built or checked something new for the step to be compared. Raise --steps."
    elif steps.has_optimizer and not steps.done:
        yield "The script's optimizer never stepped, and its steps are what is compared. To time inference, make none."
    else:
        yield (
            f"The script ended after {steps.done} whole step{'' if steps.done == 1 else 's'}, and comparing steps "
            f"takes {steps.limit}, the second half under stock Inductor. Let it run longer, or lower --steps."
        )


def measure(report: Report, recorder: Recorder, steps: Steps, error: str) -> Bench:
    """`error` is that with which the script ended, if any."""
    gc.collect()  # the script's model may fill its card
    backend.disable()  # the script may have made us the default
    groups, sites = fold(report.sites), []
    known: dict[Hashable, Sides] = {}
    with progress.task("comparing sites with stock Inductor", len(groups), patience=0) as task, torch.enable_grad():
        for group in groups:
            with progress.task(group.source):
                sites.append(_site(group, recorder, known))
            task.advance()
    return Bench(
        device=_device(report),
        stock_steps_ms=recorder.steps_ms["stock"],
        our_steps_ms=recorder.steps_ms["ours"],
        attention_share=sum(recorder.shares.values()) if recorder.shares else None,
        sites=sites,
        notes=list(_notes(recorder, steps, error)),
    )
