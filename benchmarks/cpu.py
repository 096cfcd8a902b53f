"""The six models on a CPU, where sites run on PyTorch's own fused attention, beside stock Inductor.

python -m benchmarks.cpu [--only gpt2,llama] [--tokens 1024] [--rounds 5]

The models are narrowed to a laptop's size, and run in float32 with eager attention on a padded batch of two.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import inductor_ext
from benchmarks.models import MODELS
from inductor_ext.entry import register

VOCABULARY = 1024
NARROW = dict(num_hidden_layers=2, hidden_size=256, num_attention_heads=4, num_key_value_heads=2)
NARROW_IF_SET = dict(head_dim=64, intermediate_size=1024, d_ff=1024)
HEADINGS = ("Model", "Step", "Stock, ms", "Ours, ms", "Speed", "Saved MiB, stock / ours", "Sites")


def build(name: str, tokens: int) -> tuple[Any, dict[str, torch.Tensor]]:
    import transformers

    config = transformers.AutoConfig.for_model(name, vocab_size=VOCABULARY, use_cache=False, **MODELS[name].config)
    config.update(NARROW | {key: size for key, size in NARROW_IF_SET.items() if hasattr(config, key)})
    if getattr(config, "max_position_embeddings", tokens) < tokens:
        config.max_position_embeddings = tokens
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModelFor{MODELS[name].head}")
    ids, lengths = torch.randint(8, VOCABULARY, (2, tokens)), torch.tensor([[tokens], [tokens * 3 // 4]])
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(tokens) < lengths).long(), "labels": ids}
    return auto.from_config(config, attn_implementation="eager"), inputs


def step(model: Any, function: Callable[..., Any], inputs: dict[str, torch.Tensor]) -> None:
    with torch.set_grad_enabled(model.training):
        loss = function(**inputs).loss
    if model.training:
        loss.backward()
        model.zero_grad()


def saved_mib(run: Callable[[], None]) -> float:
    """The storages that the forward keeps for the backward, parameters included."""
    sizes = {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run()
    return sum(sizes.values()) / 2**20


def median_ms(runs: list[Callable[[], None]], rounds: int) -> list[float]:
    """The sides take turns, so that they share any drift of the machine."""

    def timed(run: Callable[[], None]) -> float:
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) * 1e3

    return [statistics.median(each) for each in zip(*([timed(run) for run in runs] for _ in range(rounds)))]


def measure(name: str, training: bool, tokens: int, rounds: int) -> list[str]:
    torch.compiler.reset()
    inductor_ext.reset()
    model, inputs = build(name, tokens)
    model.train(training)
    sides = [torch.compile(model, backend=backend, dynamic=False) for backend in ("inductor", "inductor_ext")]
    runs: list[Callable[[], None]] = [partial(step, model, side, inputs) for side in sides]
    median_ms(runs, rounds=2)  # compiles, and gets the guard's first checks done
    stock, ours = median_ms(runs, rounds)
    saved = " / ".join(f"{saved_mib(run):.0f}" for run in runs) if training else "–"
    counts = Counter(site.status for site in inductor_ext.report().sites)
    sites = ", ".join(f"{count} {status}" for status, count in counts.items())
    kind = "training" if training else "inference"
    return [name, kind, f"{stock:.0f}", f"{ours:.0f}", f"{stock / ours:.2f}×", saved, sites]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--only", default=",".join(MODELS), help="models, with commas between them")
    parser.add_argument("--tokens", type=int, default=1024, help="in each sequence (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each side (default: %(default)s)")
    args = parser.parse_args()
    if unknown := set(args.only.split(",")) - set(MODELS):
        parser.error(f"no model is called '{min(unknown)}'. Choose from: {', '.join(MODELS)}")
    if min(args.tokens, args.rounds) < 1:
        parser.error("--tokens and --rounds take 1 or more")
    if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        parser.error("unset TRITON_INTERPRET, or the sites would run in Triton's interpreter")
    register()
    print(f"torch {torch.__version__}, threads: {torch.get_num_threads()}\n")
    print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
    for name in args.only.split(","):
        for training in (True, False):
            print(f"| {' | '.join(measure(name, training, args.tokens, args.rounds))} |", flush=True)


if __name__ == "__main__":
    main()
