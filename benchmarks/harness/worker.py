"""The process that holds one job's compiled functions, from compiling them to timing them."""

from __future__ import annotations

import gc
import os
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.harness import timing
from benchmarks.harness.bench import Absent, Bench, Job, Row, Unsupported
from benchmarks.harness.card import Card
from benchmarks.suites import SUITES
from inductor_ext.errors import InductorExtWarning

RETRIES = 3


def _versions(card: Card) -> Row:
    import triton

    device = torch.cuda.get_device_name() if card.device == "cuda" else "CPU (Triton's interpreter)"
    return {"device": device, "torch": torch.__version__, "triton": triton.__version__, "cuda": torch.version.cuda}


def _attempt(bench: Bench, phase: str, side: str) -> Row:
    try:
        return getattr(bench, phase)(side)
    except Absent as reason:
        return {"skipped": str(reason), "absent": True}
    except Unsupported as reason:
        return {"skipped": str(reason)}
    except Exception as error:
        traceback.print_exc(limit=-8)
        return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}


def _answer(bench: Bench, phase: str, side: str) -> Row:
    row = _attempt(bench, phase, side)
    for _ in range(RETRIES):
        if phase == "prepare" and "out of memory" in row.get("error", ""):  # the neighbours' peaks are only estimates
            gc.collect()
            torch.cuda.empty_cache()
            time.sleep(2)
            row = _attempt(bench, phase, side)
            row.pop("first_s", None)  # no longer a first call
    if phase == "prepare":  # or each collection before a measurement would walk all of torch while the others wait
        gc.collect()
        gc.freeze()
    return row


def _still_usable(phase: str, row: Row) -> bool:
    """A failed graph capture or a faulting kernel spoils the CUDA context."""
    try:
        timing.finish()
    except RuntimeError:
        return False
    return phase == "prepare" or "error" not in row


def serve(pipe: Connection, job: Job, folder: Path) -> None:
    """Answer each (phase, side) with a row, until the pipe closes."""
    if SUITES[job.suite].cold:
        cache = tempfile.mkdtemp(dir=folder)
        for name in ("TORCHINDUCTOR", "TRITON", "INDUCTOR_EXT"):
            os.environ[f"{name}_CACHE_DIR"] = f"{cache}/{name.lower()}"
    from inductor_ext.entry import register

    register()
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", InductorExtWarning)
    torch._dynamo.config.recompile_limit = 64  # past it, a side would silently run eagerly
    card = Card(folder)
    card.tune_in_turn()
    if card.device == "cuda":
        # Autograd ties each leaf to the stream it was first used on, and the default one cannot be captured.
        torch.cuda.set_stream(torch.cuda.Stream())
    bench = SUITES[job.suite].bench(job, card)
    versions = _versions(card)
    while True:
        try:
            phase, side = pipe.recv()
        except EOFError:
            return
        row = _answer(bench, phase, side)
        pipe.send((row, versions, _still_usable(phase, row)))
