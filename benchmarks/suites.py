"""The cases and the sides of each suite."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks.drop_in.bench import ROUNDS, DropInBench
from benchmarks.drop_in.jobs import JOBS
from benchmarks.forms.bench import FormBench
from benchmarks.forms.cases import FORMS
from benchmarks.harness.bench import Bench, Job
from benchmarks.harness.card import Card
from benchmarks.harness.decoder_bench import DECODERS, DecoderBench
from benchmarks.harness.layer_bench import LayerBench
from benchmarks.harness.workload_bench import WorkloadBench
from benchmarks.layers import LAYERS
from benchmarks.models import MODELS, ModelBench
from benchmarks.packages.bench import PACKAGED, PackageBench
from benchmarks.sweep import SWEEP
from benchmarks.unseen import UNSEEN
from benchmarks.workloads import WORKLOADS


@dataclass(frozen=True)
class Suite:
    bench: Callable[[Job, Card], Bench]
    cases: Sequence[str]
    sides: Sequence[str]  # in the order of compiling: tuned flex is the slowest, so a short wave leaves it for the next
    optional_sides: Sequence[str] = ()  # run only when named
    apart: bool = False  # each side has weights of its own, and so a process of its own
    cold: bool = False  # its first step is timed, on empty caches
    rounds: int = 1  # times that each side is measured, in turns with the others of its case


_OURS = ("inductor_ext", "template")
_PEERS = ("cudnn", "flash", "efficient", "fa3", "flex")
_STOCK = ("eager", "inductor")
_LAYER_SIDES = ("inductor_ext", *_PEERS, "varlen", *_STOCK, "flex_tuned")
SUITES = {
    "workloads": Suite(WorkloadBench, list(WORKLOADS), (*_OURS, *_PEERS, *_STOCK, "flex_tuned")),
    "layers": Suite(LayerBench, list(LAYERS), _LAYER_SIDES, ["template"]),
    "unseen": Suite(LayerBench, list(UNSEEN), _LAYER_SIDES, ["template"]),
    "sweep": Suite(WorkloadBench, list(SWEEP), (*_OURS, *_PEERS, "flex_tuned"), _STOCK),
    "forms": Suite(FormBench, list(FORMS), ("inductor_ext", "bare", "inductor"), ("template", "eager")),
    "models": Suite(
        ModelBench,
        list(MODELS),
        ("inductor_ext", "sdpa", "inductor"),
        ("template", "sdpa_ext", "eager"),
        apart=True,
        cold=True,
    ),
    "decoders": Suite(
        DecoderBench, list(DECODERS), ("inductor_ext", "sdpa_ext", "sdpa"), ("template", "eager"), apart=True
    ),
    "packages": Suite(PackageBench, list(PACKAGED), ("package", "inductor_ext"), apart=True, cold=True),
    "drop_in": Suite(DropInBench, list(JOBS), ("sdpa_ext", "sdpa"), apart=True, cold=True, rounds=ROUNDS),
}
