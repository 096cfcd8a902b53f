"""What to run and what came of it, and both as text. The process that prints them imports no torch."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

MOST_LINES = 5  # of figures for one site


@dataclass(frozen=True)
class Options:
    sizes: str | None = None
    ranges: Sequence[str] = ()
    shape: int | None = None
    choice: int | None = None
    repeats: int | None = None
    drop: Sequence[str] = ()
    shrink: bool = False


@dataclass
class Failure:
    shape: int = 0
    range: str = "plain"
    operands: str = ""
    choice: int = 0
    kernels: dict[str, str] = field(default_factory=dict)
    repeat: int = 0
    problem: str = ""


@dataclass
class Outcome:
    seed: int
    sizes: str = ""
    dropped: list[str] = field(default_factory=list)
    setup: str = ""
    source: str = ""
    parts: list[str] = field(default_factory=list)
    doing: Failure = field(default_factory=Failure)
    failures: list[Failure] = field(default_factory=list)
    inputs: int = 0
    calls: int = 0
    families: dict[str, int] = field(default_factory=dict)  # calls, by pass and family
    unbuilt: dict[str, str] = field(default_factory=dict)
    compile_seconds: float = 0.0
    check_seconds: float = 0.0
    finished: bool = True

    def count_call(self):
        self.calls += 1
        for name, kernel in self.doing.kernels.items():
            family = " ".join([name if name in ("forward", "backward") else "bias", kernel.split()[0]])
            family += "".join(f" {word}" for word in ("split", "pruned", "compacted") if word in kernel)
            self.families[family] = self.families.get(family, 0) + 1


def reproducer(outcome):
    """One for the whole site: its first failure in full, and the others in brief."""
    first, by_range = outcome.failures[0], {}
    for failure in outcome.failures:
        by_range.setdefault(failure.range, []).append(failure)
    lines = [*outcome.source.splitlines(), first.operands]
    kernels = {each.choice: each.kernels for each in reversed(outcome.failures) if each.kernels}
    lines += [f"choice {n}: {', '.join(map(' '.join, picks.items()))}" for n, picks in sorted(kernels.items())]
    for number, (name, failures) in enumerate(by_range.items()):
        failure, choices = failures[0], sorted({each.choice for each in failures})
        figures = f", shape {failure.shape}, call {failure.repeat + 1}: {failure.problem[:600]}"
        lines.append(f"{name}, choices {choices}{figures if number < MOST_LINES else ''}")
    command = f"python -m tests.fuzz --only {outcome.seed}" + f" --sizes {outcome.sizes}" * bool(outcome.sizes)
    command += f" --drop {','.join(outcome.dropped)}" * bool(outcome.dropped)
    lines.append(f"{command} --shape {first.shape} --ranges {first.range} --choice {first.choice}")
    return f"FAILED site {outcome.seed}: {outcome.setup}\n" + textwrap.indent("\n".join(filter(None, lines)), "  ")


def summary(outcomes, seconds):
    def total(name):
        return round(sum(getattr(each, name) for each in outcomes))

    families = sum((Counter(each.families) for each in outcomes), Counter())
    failed, unbuilt = {}, {}
    for outcome in sorted(outcomes, key=lambda each: each.seed):
        for name in {failure.range for failure in outcome.failures}:
            failed.setdefault(name, []).append(outcome.seed)
        for kernel, error in outcome.unbuilt.items():
            unbuilt.setdefault(" ".join(error.split())[:200], []).append(f"{outcome.seed} {kernel}")
    lines = [f"not built, {len(where)} times (site {where[0]}): {error}" for error, where in unbuilt.items()][:8]
    lines += [
        f"failed in {name}: {len(seeds)} sites, {','.join(map(str, seeds[:25]))}" for name, seeds in failed.items()
    ]
    if unfinished := [each.seed for each in outcomes if not each.finished]:
        lines.append(f"cut short: {','.join(map(str, unfinished))}")
    lines.append("calls by kernel: " + ", ".join(f"{name} {count}" for name, count in sorted(families.items())))
    lines.append(
        f"{seconds:.0f} s; in all workers {total('compile_seconds')} s compiling, {total('check_seconds')} s checking"
    )
    lines.append(
        f"{total('finished')} sites, {total('inputs')} inputs, {total('calls')} calls: "
        f"{sum(bool(each.failures) for each in outcomes)} sites failed"
    )
    return "\n".join(lines)
