"""Builds one kernel on a machine, and then on another: `python -m tests.lowerings.travelling FOLDER`, no interpreter.

Prints whether each build came from Triton's cache.
"""

import os
import sys

import torch
import triton

from inductor_ext import lowerings
from inductor_ext.lowerings.backends.portable import backward
from inductor_ext.lowerings.executor import CompiledPlan
from tests.lowerings.harness import BF16, CARDS, Site


def build(folder):
    os.environ.update({f"{name}_CACHE_DIR": f"{folder}/{name}" for name in ("TRITON", "TORCHINDUCTOR")})
    lowerings.clear_caches()
    problem = Site.random("cpu", width=64, dtype=BF16).problem("backward", CARDS[90])
    CompiledPlan(backward.plan_preprocess(problem), CARDS[90])


def main(folder):
    hits = []
    triton.knobs.compilation.listener = lambda cache_hit, **rest: hits.append(cache_hit)
    build(f"{folder}/first")
    artifacts, _ = torch.compiler.save_cache_artifacts()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/second/TORCHINDUCTOR"
    torch.compiler.load_cache_artifacts(artifacts)
    build(f"{folder}/second")
    with torch.compiler.config.patch(force_disable_caches=True):
        build(f"{folder}/second")
    assert triton.knobs.compilation.store_binary_only and not triton.knobs.compilation.always_compile
    print(hits)


if __name__ == "__main__":
    main(sys.argv[1])
