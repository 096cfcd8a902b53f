"""How long a second process takes to finish its first training step, beside stock Inductor on the same model.

python -m benchmarks.warm_start [--tiny] [--model NAME] [--rounds N] [--caches FOLDER] [--profile FOLDER]

`start_s` runs from the import of the backend to the end of that step. `process_s` adds all that comes before:
starting Python, importing torch and transformers, and building the model. The exit status is 1 if a warm process
missed Inductor's cache, or did not fuse and check every site. On a CPU, take a model without dropout,
such as `llama`. `parts_s` is the share of `start_s` that each of our parts took.
"""

from __future__ import annotations

import argparse
import cProfile
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.timing import Stopwatch

SIDES = ("stock", "backend", "enable")
Row = dict[str, Any]


def _plug_in(side: str, watch: Stopwatch) -> None:
    importlib.import_module("torch._inductor.compile_fx")  # stock imports it too, so it is no part of ours
    with watch.part("import"):
        import inductor_ext
        from inductor_ext.entry import register
        from inductor_ext.integration.fuse_attention import Rewrite
        from inductor_ext.runtime.guarding.checker import Checker
        from inductor_ext.runtime.runner import SiteRunner

        (register if side == "backend" else inductor_ext.enable)()
    watch.wrap("matching", Rewrite, "run")
    watch.wrap("checks", Checker, "forward", "backward")
    watch.wrap("kernels", SiteRunner, "forward", "backward", "block_mask")


def first_step(side: str, args: argparse.Namespace) -> Row:
    """One process's part."""
    from torch._dynamo.utils import counters

    from benchmarks.harness.bench import Job
    from benchmarks.harness.card import Card
    from benchmarks.models import ModelBench

    bench = ModelBench(Job("models", args.model, (side,), args.tiny, 0), Card(args.caches))
    bench._build("eager")
    if not torch.cuda.is_available():
        from torch._inductor.cpu_vec_isa import pick_vec_isa

        pick_vec_isa()  # Inductor's probe of the CPU takes longer than the rest, and would hide any difference
    profile = cProfile.Profile()
    if args.profile:
        torch.autograd.set_multithreading_enabled(False)  # cProfile sees one thread
        profile.enable()
    start, watch = time.perf_counter(), Stopwatch()
    if side != "stock":
        _plug_in(side, watch)
    bench.function = torch.compile(bench.model, backend="inductor_ext" if side == "backend" else "inductor")
    loss = bench._step().item()
    row: Row = {"start_s": time.perf_counter() - start, "finished": time.time(), "loss": loss}
    row["parts_s"] = dict(watch.seconds)
    if args.profile:
        profile.dump_stats(args.profile / f"{side}.prof")
    start = time.perf_counter()
    bench._step().item()
    row["next_step_s"] = time.perf_counter() - start
    row |= {name: counters["aot_autograd"][f"autograd_cache_{name}"] for name in ("hit", "miss", "bypass")}
    if side != "stock":
        import inductor_ext

        sites = inductor_ext.report().sites
        row["sites"] = Counter(site.status if site.latest else f"{site.status}, unchecked" for site in sites)
    return row


def _run(side: str, caches: Path) -> Row:
    folder = caches / ("stock" if side == "stock" else "inductor_ext")
    names = ("TORCHINDUCTOR", "TRITON", "INDUCTOR_EXT")
    env = os.environ | {f"{name}_CACHE_DIR": str(folder / name.lower()) for name in names}
    if env.pop("PYTHONDONTWRITEBYTECODE", None):  # each start would compile every module that it imports
        env.setdefault("PYTHONPYCACHEPREFIX", str(caches / "bytecode"))
    command = [sys.executable, "-m", "benchmarks.warm_start", *sys.argv[1:], "--caches", str(caches), "--side", side]
    started = time.time()
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True)
    row: Row = json.loads(done.stdout.splitlines()[-1])
    row["process_s"] = row.pop("finished") - started
    print(side, json.dumps(row), file=sys.stderr, flush=True)
    return row


def _faults(side: str, row: Row) -> list[str]:
    """What makes a warm process's time meaningless."""
    faults = [f"{side} missed the cache"] if row["miss"] or row["bypass"] or not row["hit"] else []
    return faults + (
        [f"{side} has the sites {row['sites']}"] if side != "stock" and {*row["sites"]} != {"fused"} else []
    )


def measure(caches: Path, rounds: int) -> Row:
    """Each side's best round, and its median. `enable` has no cold run: it must find what `backend` left."""
    cold = {side: _run(side, caches) for side in SIDES[:2]}
    # The sides take turns to go first, so that none always follows the same one.
    orders = [SIDES[n % len(SIDES) :] + SIDES[: n % len(SIDES)] for n in range(rounds)]
    warm = [{side: _run(side, caches) for side in order} for order in orders]
    figures: Row = {"faults": [fault for rows in warm for side, row in rows.items() for fault in _faults(side, row)]}
    for clock in ("start_s", "process_s"):
        best = {side: min(rows[side][clock] for rows in warm) for side in SIDES}
        median = {side: statistics.median(rows[side][clock] for rows in warm) for side in SIDES}
        figures[clock] = {
            "cold": {side: round(row[clock], 2) for side, row in cold.items()},
            "warm": {side: round(seconds, 2) for side, seconds in best.items()},
            "times_stock": {side: round(best[side] / best["stock"], 3) for side in SIDES[1:]},
            "median": {side: round(seconds, 2) for side, seconds in median.items()},
            "median_times_stock": {side: round(median[side] / median["stock"], 3) for side in SIDES[1:]},
        }
    parts = [rows[side]["parts_s"] for rows in warm for side in SIDES[1:]]
    figures["median_parts_s"] = {name: round(statistics.median(each[name] for each in parts), 2) for name in parts[0]}
    return figures


def main() -> None:
    from benchmarks.models import MODELS

    parser = argparse.ArgumentParser(prog="python -m benchmarks.warm_start", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a toy size that also runs on a CPU")
    parser.add_argument("--model", choices=list(MODELS), default="gpt2")
    parser.add_argument("--rounds", type=int, default=3, help="warm processes for each side (default: 3)")
    parser.add_argument("--caches", type=Path, help="keep the caches here (default: a temporary folder)")
    parser.add_argument("--profile", type=Path, help="write each side's cProfile here; the times are then too long")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("there is no CUDA card here. Add --tiny to try the benchmark on the CPU")
    if args.rounds < 1:
        parser.error("--rounds takes 1 or more")
    if args.side:
        print(json.dumps(first_step(args.side, args)))
        return
    with tempfile.TemporaryDirectory(prefix="inductor-ext-warm-", ignore_cleanup_errors=True) as temporary:
        for folder in filter(None, (args.caches, args.profile)):
            folder.mkdir(parents=True, exist_ok=True)
        figures = measure((args.caches or Path(temporary)).resolve(), args.rounds)
    print(json.dumps(figures, indent=1))
    sys.exit(bool(figures["faults"]))


if __name__ == "__main__":
    main()
