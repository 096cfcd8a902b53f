"""Join partial runs of one suite. Where several have a side of a case, the last file that finished it counts."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import tables
from benchmarks.harness.tables import Case, Row
from benchmarks.suites import SUITES

MUST_AGREE = ("suite", "device", "torch", "triton", "cuda", "tiny")


def _finished(row: Row) -> bool:
    """A run that was cut short leaves sides that were never timed."""
    return "absent" not in row and bool(row.keys() & {"fwd_ms", "train_ms", "step_ms", "error", "skipped"})


def merge(runs: Sequence[Row]) -> Row:
    for key in MUST_AGREE:
        if len(values := {run[key] for run in runs if key in run}) > 1:
            raise ValueError(f"the runs differ in {key}: {', '.join(sorted(map(str, values)))}")
    merged = {key: run[key] for run in runs for key in MUST_AGREE if key in run}
    cases: dict[str, Case] = {name: {} for name in SUITES[merged["suite"]].cases}
    for run in runs:
        for name, sides in run["rows"].items():
            case = cases.setdefault(name, {})
            case |= {side: row for side, row in sides.items() if _finished(row) or not _finished(case.get(side, {}))}
    rows = {name: case for name, case in cases.items() if case}
    return merged | {"runs": sum(run.get("runs", 1) for run in runs), "rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.merge", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="JSON files, the oldest first")
    parser.add_argument("--out", type=Path, help="the JSON file to write (default: only print the tables)")
    args = parser.parse_args()
    try:
        merged = merge([json.loads(path.read_text()) for path in args.results])
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if args.out:
        args.out.write_text(json.dumps(merged, separators=(",", ":")) + "\n")
    print(tables.render(merged))


if __name__ == "__main__":
    main()
