"""Worker processes that take seeds in turn. One that crashes, hangs or spoils its CUDA context is replaced."""

import gc
import multiprocessing
import os
import time
from collections import deque
from dataclasses import replace
from multiprocessing.connection import wait

from tests.fuzz.outcome import Outcome

GRACE = 25  # seconds that running sites get once no new ones start


def _work(pipe, options):
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
    from tests.fuzz import inputs, run

    if unknown := set(options.ranges) - set(inputs.RANGES):
        raise SystemExit(f"no such range: {', '.join(unknown)}. There are: {', '.join(inputs.RANGES)}")
    gc.freeze()
    gc.set_threshold(50_000)

    def progress(outcome):
        pipe.send(("running", outcome))

    while run.is_usable():
        pipe.send(("ready", None))
        outcome = run.run_site(pipe.recv(), options, progress)
        pipe.send(("done", run.shrunk(outcome, options, progress) if options.shrink and outcome.failures else outcome))
        gc.collect()
        if run.is_usable():
            torch.cuda.empty_cache()
    os._exit(0)  # a spoilt context may not survive an orderly exit


class _Worker:
    def __init__(self, options):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(theirs, options), daemon=True)
        self.process.start()
        theirs.close()
        self.outcome = None  # so far, of the site that it is running
        self.has_started, self.heard = False, time.monotonic()

    def receive(self):
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(5)
            return "lost", f"the worker died with exit code {self.process.exitcode}"
        self.has_started, self.heard = True, time.monotonic()
        return message

    def stop(self):
        self.process.kill()
        self.pipe.close()


def outcomes(seeds, options, jobs, seconds, timeout):
    """Yields each site's outcome as it ends. `timeout` is for one call, with its compiles."""
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_VEC_ISA_OK="0")
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # it reports the locks of killed workers
    waiting, deadline = deque(seeds), time.monotonic() + seconds
    workers = [_Worker(options) for _ in range(min(jobs, len(waiting)))]
    try:
        while workers and time.monotonic() < deadline + GRACE:
            heard = wait([worker.pipe for worker in workers], 1)
            if time.monotonic() > deadline:
                waiting.clear()
            for worker in list(workers):
                if worker.pipe in heard:
                    event, news = worker.receive()
                elif worker.outcome and time.monotonic() > worker.heard + timeout:
                    event, news = "lost", f"no answer for {timeout:.0f} s"
                else:
                    continue
                if event == "running":
                    worker.outcome = news
                elif event == "done":
                    worker.outcome = None
                    yield news
                elif event == "ready" and waiting:
                    worker.outcome = Outcome(waiting.popleft())
                    worker.pipe.send(worker.outcome.seed)
                else:
                    worker.stop()
                    workers.remove(worker)
                    if worker.outcome:
                        worker.outcome.failures.insert(0, replace(worker.outcome.doing, problem=news))
                        yield worker.outcome
                    if waiting and worker.has_started:
                        workers.append(_Worker(options))
                    elif waiting and not workers:
                        raise SystemExit(f"no worker could start: {news}")
        yield from (replace(worker.outcome, finished=False) for worker in workers if worker.outcome)
    finally:
        for worker in workers:
            worker.stop()
