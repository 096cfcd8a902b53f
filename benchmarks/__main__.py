"""Time plain attention under inductor_ext, beside eager, stock Inductor and the rewrites."""

from __future__ import annotations

import argparse
import json
import os
import sys
import threading
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from benchmarks.harness import pool, tables
from benchmarks.harness.bench import Job, Row
from benchmarks.suites import SUITES


def _parser() -> argparse.ArgumentParser:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suite", nargs="?", choices=SUITES, default="workloads")
    add("--out", type=Path, help="the JSON file, rewritten after each result (default: benchmarks/results/SUITE.json)")
    add("--only", help="cases, as names or globs with commas between them")
    add("--sides", help="sides, likewise")
    add("--update", action="store_true", help="keep the other results that are in the file")
    add("--jobs", type=int, default=cores + cores // 8, help="processes that compile at once (default: %(default)s)")
    add("--wave", type=float, default=600, help="seconds after which to time what is compiled (default: %(default)s)")
    add("--timeout", type=float, default=600, help="seconds for one side to compile (default: %(default)s)")
    add("--window", type=float, default=40, help="milliseconds to time each side for (default: %(default)s)")
    add("--profile", action="store_true", help="also time each kernel of a workload, a layer or a form")
    add("--tiny", action="store_true", help="toy sizes that also run on a CPU, to try the benchmark itself")
    return parser


def _select(parser: argparse.ArgumentParser, globs: str, names: Sequence[str]) -> list[str]:
    chosen = []
    for glob in filter(None, map(str.strip, globs.split(","))):
        if not (found := [name for name in names if fnmatchcase(name, glob)]):
            parser.error(f"nothing is called '{glob}'. Choose from: {', '.join(names)}")
        chosen += found
    return list(dict.fromkeys(chosen))


class Results:
    """The JSON file, and a line of progress for each change to it."""

    def __init__(self, path: Path, suite: str, update: bool) -> None:
        self.path, self.start, self.lock = path, time.monotonic(), threading.Lock()
        self.data: Row = json.loads(path.read_text()) if update and path.exists() else {"suite": suite, "rows": {}}
        self.failed = False
        path.parent.mkdir(parents=True, exist_ok=True)

    def record(self, case: str, side: str, row: Row, versions: Row) -> None:
        with self.lock:
            self.failed |= "error" in row
            self.data.update(versions)
            self.data["rows"][case][side].update(row)
            partial = self.path.with_suffix(".partial")
            partial.write_text(json.dumps(self.data, separators=(",", ":")) + "\n")
            partial.replace(self.path)
            if "skipped" not in row or "absent" in row:
                print(f"{time.monotonic() - self.start:4.0f} s {case} {side}: {tables.brief(row)}", flush=True)


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    suite = SUITES[args.suite]
    cases = _select(parser, args.only or "*", suite.cases)
    sides = _select(parser, args.sides, [*suite.sides, *suite.optional_sides]) if args.sides else suite.sides
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    if args.tiny and not args.out:
        parser.error("--tiny needs --out, so that it does not replace real results")
    if not torch.cuda.is_available():
        if not args.tiny:
            parser.error("there is no CUDA card here. Add --tiny to try the benchmark on the CPU")
        os.environ["TRITON_INTERPRET"] = "1"
    if args.jobs > 1:  # the workers fill the cores by themselves, but a cold start builds beside its compile
        threads = max(1, 2 * len(os.sched_getaffinity(0)) // args.jobs) if suite.cold else 1
        os.environ.update(TORCHINDUCTOR_COMPILE_THREADS=str(threads), OMP_NUM_THREADS="1")

    results = Results(args.out or Path(__file__).parent / "results" / f"{args.suite}.json", args.suite, args.update)
    results.data["tiny"] = args.tiny
    for case in cases:
        results.data["rows"].setdefault(case, {}).update({side: {} for side in sides})
    groups = [(side,) for side in sides] if suite.apart else [tuple(sides)]
    jobs = [Job(args.suite, case, group, args.tiny, args.window, args.profile) for case in cases for group in groups]
    pool.run(jobs, args.jobs, args.wave, args.timeout, results.record)
    print(f"\n{tables.render(results.data)}\nResults are in {results.path}")
    return int(results.failed)


if __name__ == "__main__":
    sys.exit(main())
