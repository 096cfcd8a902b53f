"""The guard's figures: its cost, training and generation under it, and errors on inputs that are hard in bfloat16.

python -m benchmarks.guard [--tiny] [cost] [cost_graphs] [watch] [bfloat16] [float16] [generation] [errors]
"""

from __future__ import annotations

import argparse
import copy
import itertools
import json
import math
import os
import statistics
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from benchmarks.harness import timing
from benchmarks.harness.timing import Step
from benchmarks.harness.workload_bench import TINY_LENGTH
from benchmarks.workloads import WORKLOADS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Figures = dict[str, Any]


def _gpt(tiny: bool, **config: Any) -> Any:
    import transformers

    sizes = {"n_layer": 1, "n_embd": 32, "n_head": 2} if tiny else {"n_layer": 4}
    torch.manual_seed(0)
    settings = transformers.GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **config | sizes)
    return transformers.AutoModelForCausalLM.from_config(settings, attn_implementation="eager").to(DEVICE).train()


def _loss(model: Callable[..., Any], ids: torch.Tensor, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    with torch.autocast(DEVICE, dtype):
        logits = model(input_ids=ids[:, :-1]).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())


def cost(graphs: bool, tiny: bool) -> Figures:
    """A step of GPT-2 (4 layers, 16 x 1024 tokens) with no check, one site's and all, by the host's clock."""
    import inductor_ext
    from inductor_ext.flags import Settings
    from inductor_ext.runtime import registry

    model, ids = _gpt(tiny, vocab_size=8192), torch.randint(8192, (2, 17) if tiny else (16, 1025), device=DEVICE)

    def step_under(guard: str) -> Step:
        options: Any = {"inductor_ext.guard": guard, "triton.cudagraphs": graphs}
        options["inductor_ext.check_every"] = Settings().check_every  # no other is paced
        fn = torch.compile(model, backend="inductor_ext", options=options)

        def step() -> None:
            _loss(fn, ids).backward()
            model.zero_grad()

        return step

    def checked_step() -> None:
        inductor_ext.recheck()
        step()

    def one_sites_turn() -> None:
        """As the default schedule has it."""
        next(schedules).recheck()
        step()

    step, unguarded = step_under("accuracy"), step_under("off")
    step()
    schedules = itertools.cycle([registry.fused(site.id).schedule for site in inductor_ext.report().sites])
    for each in (checked_step, step, unguarded) * (1 if tiny else 3):
        each()
    plain = timing.wall_ms(step, 1 if tiny else 50)
    turn, checked = (timing.wall_ms(each, 1 if tiny else 20) for each in (one_sites_turn, checked_step))
    figures: Figures = {"step_ms": plain, "one_site_checked_ms": turn, "all_checked_ms": checked}
    figures["whole_guard"] = _share(step, unguarded, tiny)
    return figures if DEVICE == "cpu" else {**figures, "step": _work(step), "checked_step": _work(checked_step)}


def _share(step: Step, unguarded: Step, tiny: bool) -> Figures:
    """Mean times under the default schedule and with the guard off, in turns, over a whole round of checks."""
    from inductor_ext.flags import Settings
    from inductor_ext.guard import pace

    with mock.patch.object(pace, "SHARE", math.inf):  # or the checks so far would be paid for first
        timing.wall_ms(step, 1 if tiny else Settings().check_every + 8)
    (turns, steps), before = (1, 1) if tiny else (30, 40), pace.PACE.turns
    times: list[list[float]] = []
    with mock.patch.object(pace, "SHARE", pace.SHARE / 2):  # half of the time is the other side's
        while len(times) < turns or (pace.PACE.turns == before and not tiny):
            times.append([timing.wall_ms(each, steps) for each in (step, unguarded)])
    on, off = map(statistics.mean, zip(*times, strict=True))
    return {"steps": len(times) * steps, "checks": pace.PACE.turns - before, "ms": on, "ms_without": off}


def _work(step: Step) -> Figures:
    """What a step asks of the card, by the profiler."""
    with torch.profiler.profile() as profile:
        step()
    events = profile.events() or []
    return {
        "launches": sum("LaunchKernel" in event.name for event in events),
        "syncs": sum(event.name == "cudaStreamSynchronize" for event in events),
        "card_ms": sum(event.time_range.elapsed_us() for event in events if event.device_type.name == "CUDA") / 1e3,
    }


def forwards_with_and_without(name: str, tiny: bool) -> list[Step]:
    """Of a workload: under the guard, whose kernels keep the running peaks, and with the guard off. Each has run."""
    work = WORKLOADS[name](DEVICE, TINY_LENGTH) if tiny else WORKLOADS[name](DEVICE)
    options: list[Any] = [{"inductor_ext.guard": guard} for guard in ("accuracy", "off")]
    functions = [torch.compile(work.plain, backend="inductor_ext", dynamic=False, options=each) for each in options]
    steps: list[Step] = [partial(torch.no_grad()(function), *work.args) for function in functions]
    for step in steps:
        step()
    return steps


def in_turns(steps: list[Step], rounds: int) -> list[float]:
    """The median microseconds of each one's CUDA graph, from a cold L2 cache."""
    replays = [*map(timing.captured, steps)]
    times = [[timing.launched_ms(replay, window_ms=10) for replay in replays] for _ in range(rounds)]
    return [1e3 * statistics.median(each) for each in zip(*times, strict=True)]


def watch(tiny: bool) -> Figures:
    """What the running peaks add to the forward of each workload."""
    figures: Figures = {}
    for name in list(WORKLOADS)[: 1 if tiny else None]:
        on, off = in_turns(forwards_with_and_without(name, tiny), rounds=1 if tiny else 15)
        figures[name] = {"us": on, "us_without": off}
    figures["mean_share"] = statistics.geometric_mean(x["us"] / x["us_without"] for x in figures.values()) - 1
    return figures


def training(dtype: torch.dtype, tiny: bool) -> Figures:
    """A byte-level GPT on the text of Python's language reference, beside eager from the same start and batches."""
    text = torch.tensor(list("\n".join(topics.values()).encode()), device=DEVICE)
    steps, batch, length = (3, 2, 17) if tiny else (2000, 16, 257)
    starts = torch.randint(len(text) - length, (steps, batch, 1), generator=torch.Generator().manual_seed(0))
    fused = _gpt(tiny, vocab_size=256, n_embd=256, n_head=4, attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0)
    eager, figures = copy.deepcopy(fused), {}
    checked = torch.compile(fused, backend="inductor_ext", options={"inductor_ext.check_every": 20})
    for name, model, fn in (("fused", fused, checked), ("eager", eager, eager)):
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-4), []
        scaler = torch.amp.GradScaler(DEVICE, growth_interval=100, enabled=dtype is torch.float16)
        for start in starts.to(DEVICE):
            loss = _loss(fn, text[start + torch.arange(length, device=DEVICE)], dtype)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss.detach())
        figures[f"{name}_loss"] = [round(part.mean().item(), 4) for part in torch.stack(losses).split(250)]
    return figures


def generation(tiny: bool) -> Figures:
    """Greedy text from two pretrained models in bfloat16, with a check at every fourth token."""
    import transformers

    figures = {}
    for name in ("EleutherAI/pythia-14m", "EleutherAI/pythia-31m")[: 1 if tiny else 2]:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="eager", dtype=torch.bfloat16
        )
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        options: Any = {"inductor_ext.check_every": 4}
        model.to(DEVICE).forward = torch.compile(model.forward, backend="inductor_ext", options=options)
        prompt = tokenizer(" ".join(topics["assert"].split()[:40]), return_tensors="pt").to(DEVICE)
        count = 2 if tiny else 64
        ids = model.generate(**prompt, do_sample=False, min_new_tokens=count, max_new_tokens=count)
        figures[name] = tokenizer.decode(ids[0, -count:])
    return figures


def errors(tiny: bool) -> Figures:
    """Norms of the differences from float64, as shares of float64's norms. 512 tokens, head size 64."""

    def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return (q @ k.transpose(-2, -1)).div(8.0).softmax(-1) @ v

    def results(fn: Callable[..., torch.Tensor], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        args = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
        out = fn(*args)
        return [out.detach().double(), torch.autograd.grad(out, args, tensors[3])[0].double()]

    sides = {
        "eager": attention,
        **{name: torch.compile(attention, backend=name) for name in ("inductor", "inductor_ext")},
    }
    torch.manual_seed(0)
    q, k, v, grad = torch.randn(4, *((1, 2, 16) if tiny else (2, 8, 512)), 64, device=DEVICE)
    figures: Figures = {}
    for case, inputs in (("times 5", (q * 5, k * 5, v * 5, grad)), ("offset by 8", (q, k + 8, v + 8, grad))):
        narrow = [tensor.bfloat16() for tensor in inputs]
        truth = results(attention, [tensor.double() for tensor in narrow])
        for side, fn in sides.items():
            output, grad_query = (
                ((got - want).norm() / want.norm()).item() for got, want in zip(results(fn, narrow), truth)
            )
            figures[f"{case}, {side}"] = {"output": output, "grad_query": grad_query}
    return figures


PARTS: dict[str, Callable[[bool], Figures]] = {
    "cost": partial(cost, False),
    "cost_graphs": partial(cost, True),
    "watch": watch,
    "bfloat16": partial(training, torch.bfloat16),
    "float16": partial(training, torch.float16),
    "generation": generation,
    "errors": errors,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.guard", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--tiny", action="store_true", help="toy sizes that also run on a CPU")
    args = parser.parse_args()
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"nothing is called '{unknown[0]}'. Choose from: {', '.join(PARTS)}")
    if DEVICE == "cpu":
        if not args.tiny:
            parser.error("there is no CUDA card here. Add --tiny to try the benchmark on the CPU")
        os.environ["TRITON_INTERPRET"] = "1"
    import inductor_ext
    from inductor_ext.entry import register

    register()
    for part in args.parts or PARTS:
        inductor_ext.reset()
        figures = PARTS[part](args.tiny)
        figures["sites"] = [
            {
                "status": site.status,
                "kernel": site.kernel,
                "notes": site.notes,
                "checks": len(site.history),
                "worst_share_of_limit": max((check.severity() for check in site.worst.values()), default=None),
            }
            for site in inductor_ext.report().sites
        ]
        print(json.dumps({part: figures}), flush=True)


if __name__ == "__main__":
    main()
