"""The CPU time that matching takes in a small GPT-2 of growing depth, beside a cold compile by stock Inductor.

python -m benchmarks.matching
"""

from __future__ import annotations

import contextlib
import gc
import os
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch


class _Matched(BaseException):
    """Ends a compile once the graph is rewritten."""


def cpu_seconds() -> float:
    """Of this process and of the compilers that it has run."""
    return sum(os.times()[:4])


def _gpt2(layers: int) -> tuple[torch.nn.Module, dict[str, Any]]:
    """A model in training mode, and a left-padded batch."""
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = dict(n_embd=128, n_head=4, n_layer=layers, vocab_size=128, bos_token_id=1, eos_token_id=2)
    model = transformers.AutoModel.from_config(transformers.GPT2Config(**sizes), attn_implementation="eager")
    tokens, mask = torch.randint(128, (2, 48), device=device), torch.ones(2, 48, dtype=torch.long, device=device)
    mask[1, :16] = 0
    return model.to(device).train(), dict(input_ids=tokens, attention_mask=mask, use_cache=False)


def matching_cost(layers: int, clock: Callable[[], float] = cpu_seconds) -> float:
    """Of tracing the graph, finding the sites and replacing them."""
    from inductor_ext.entry import register
    from inductor_ext.integration.fuse_attention import Rewrite

    (model, inputs), run, spent = _gpt2(layers), Rewrite.run, []

    def timed(rewrite: Rewrite, graph: Any) -> None:
        gc.collect()
        start = clock()
        run(rewrite, graph)
        spent.append(clock() - start)
        assert [site.status for site in rewrite.sites] == ["matched"] * layers
        raise _Matched

    register()
    torch._dynamo.reset()
    with mock.patch.object(Rewrite, "run", timed), contextlib.suppress(_Matched):
        torch.compile(model, backend="inductor_ext", dynamic=False, fullgraph=True)(**inputs)
    return spent[0]


def stock_compile_time(layers: int) -> tuple[float, float]:
    """Forward and backward, with every cache off: in all, and in Python alone."""
    model, inputs = _gpt2(layers)
    torch._dynamo.reset()
    with torch._inductor.config.patch(force_disable_caches=True, compile_threads=1):
        start, own = cpu_seconds(), time.process_time()
        torch.compile(model)(**inputs)[0].sum().backward()
        return cpu_seconds() - start, time.process_time() - own


def main() -> None:
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # without it, sites on the CPU are declined
    for layers in (12, 40, 120):
        print(f"{layers} layers: matching takes {matching_cost(layers):.2f} s", flush=True)
    total, in_python = stock_compile_time(12)
    print(f"12 layers: stock Inductor takes {total:.1f} s, {in_python:.1f} s of it in Python")


if __name__ == "__main__":
    main()
