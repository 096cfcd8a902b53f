"""One layer, run as written and with each rewrite of its attention. Stock Inductor compiles the rewrites."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from benchmarks import layers, unseen
from benchmarks.harness.attention import AttentionBench, relative_error
from benchmarks.harness.bench import Job, Row, Unsupported, compiled
from benchmarks.harness.card import Card
from benchmarks.harness.peers import SDPA_KERNELS, flash_attention_3
from benchmarks.layers.layer import Attend

BUILDERS = {"layers": layers.build, "unseen": unseen.build}
# The rewrite that a side runs. The other sides run the plain layer.
REWRITE_OF = dict.fromkeys(SDPA_KERNELS, "sdpa") | {"flex": "flex", "flex_tuned": "flex", "varlen": "varlen"}


def _with_kernel(attend: Attend, kernel: SDPBackend) -> Attend:
    """Choose the kernel inside the graph, so that no cache hands one kernel's graph to another."""

    def pinned(*args: Tensor) -> Tensor:
        with sdpa_kernel(kernel):
            return attend(*args)

    return pinned


def _head_by_head(attend: Attend) -> Attend:
    """Hold the scores of one key head at a time: all of them in float64 may not fit the card."""

    def in_parts(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        parts = zip(*(t.chunk(k.shape[1], 1) for t in (q, k, v)))
        return torch.cat([checkpoint(attend, *part, use_reentrant=False) for part in parts], 1)

    return in_parts


class LayerBench(AttentionBench):
    def __init__(self, job: Job, card: Card) -> None:
        torch.manual_seed(0)
        with card.memory(0):
            self.layer = layer = BUILDERS[job.suite](job.case, card.device, job.tiny)
        super().__init__(job, card, layer.args, layer.train, layer.scores)
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            out = layer.plain(*map(mode.from_tensor, layer.args))
        self.grad = torch.randn(out.shape, device=card.device, dtype=out.dtype)
        self._references: dict[bool, Sequence[Tensor]] = {}  # by whether they are of the real rows alone

    def _attention(self, side: str) -> Attend:
        if side == "fa3":
            return flash_attention_3(self.layer.flash, self.card.device)
        if side not in REWRITE_OF:
            return self.layer.by_hand
        if (rewrite := self.layer.rewrites.get(REWRITE_OF[side])) is None:
            raise Unsupported(f"it has no {REWRITE_OF[side]} rewrite")
        if side in SDPA_KERNELS:
            return _with_kernel(rewrite, SDPA_KERNELS[side])
        if self.card.device == "cpu":
            raise Unsupported("it needs a card")
        return rewrite

    def _function(self, side: str) -> Callable[..., Tensor]:
        function = self.layer.using(self._attention(side))
        return function if side == "eager" else compiled(function, side)

    def _facts(self, side: str) -> Row:
        """A "stock" rewrite is the plain layer under stock Inductor."""
        return {"rewrite": True} if side == "inductor" and "stock" in self.layer.rewrites else {}

    def _exact(self, grad: Tensor) -> Sequence[Tensor]:
        layer = self.layer
        args = [arg.detach().double().requires_grad_(self.train) for arg in self.args]
        with sdpa_kernel(SDPBackend.MATH):  # the side that is being measured may have chosen one without float64
            out = layer.around(_head_by_head(layer.by_hand) if layer.uniform else layer.by_hand, *args)
            return [out.detach(), *(torch.autograd.grad(out, args, grad.double()) if self.train else ())]

    def _errors(self, side: str) -> dict[str, float]:
        """Rewrites answer for the real rows alone, and the other sides for padding rows too."""
        rows = self.layer.real_rows if side in REWRITE_OF else None

        def counted(tensor: Tensor) -> Tensor:
            return tensor if rows is None else tensor.where(rows, 0)

        grad, partial = counted(self.grad), rows is not None
        if partial not in self._references:
            self._references[partial] = self._exact(grad)
        exact_out, *exact_grads = self._references[partial]
        out, *grads = self._results(side, grad)
        errors = {f"grad_{place}": relative_error(*pair) for place, pair in enumerate(zip(grads, exact_grads))}
        return {"output": relative_error(counted(out), counted(exact_out))} | errors
