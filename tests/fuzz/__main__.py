"""Holds random attention sites, through every kernel choice, against float64 and eager."""

import argparse
import contextlib
import json
import math
import os
import signal
import sys
import time
from dataclasses import asdict, fields
from pathlib import Path

from tests.fuzz import pool
from tests.fuzz.outcome import Options, reproducer, summary


def parse(arguments):
    def words(text):
        return text.split(",")

    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="of the first site")
    add("--sites", type=int, default=300, help="how many (default: 300)")
    add("--only", type=lambda text: [*map(int, words(text))], metavar="SEED,...", help="these sites instead")
    add("--seconds", type=float, default=math.inf, help=f"start no site after this, and end {pool.GRACE} s later")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="worker processes (default: the cores)")
    add("--timeout", type=float, default=150, help="seconds after which a call, with its compiles, counts as hung")
    add("--json", type=Path, metavar="FILE", help="write each site's outcome here")
    add("--sizes", choices=["small", "large"], help="default: large on a card, small in the interpreter")
    add("--ranges", type=words, default=[], metavar="NAME,...", help="only these value ranges")
    add("--shape", type=int, help="only this one of a site's shapes")
    add("--choice", type=int, help="only this kernel choice")
    add("--repeats", type=int, help="calls for each input and choice (default: 3 at first, then 2 on a card)")
    add("--drop", type=words, default=[], metavar="PART,...", help="leave these parts out of a site")
    add("--shrink", action="store_true", help="drop parts of a failing site while it still fails")
    return parser.parse_args(arguments)


def main(arguments=None):
    args, start, outcomes = parse(arguments), time.monotonic(), []
    options = Options(**{each.name: getattr(args, each.name) for each in fields(Options)})
    seeds = args.only or range(args.seed, args.seed + args.sites)
    try:
        with contextlib.closing(pool.outcomes(seeds, options, args.jobs, args.seconds, args.timeout)) as results:
            for outcome in results:
                outcomes.append(outcome)
                if outcome.failures:
                    print(reproducer(outcome), end="\n\n", flush=True)
    finally:
        print(summary(outcomes, time.monotonic() - start), flush=True)
        if args.json:
            args.json.write_text(json.dumps([*map(asdict, outcomes)]))
    return int(any(each.failures for each in outcomes) or not any(each.calls for each in outcomes))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the summary is printed
    sys.exit(main())
