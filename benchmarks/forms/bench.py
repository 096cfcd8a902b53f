"""One form, run as written, and without its statistics."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from benchmarks.forms.cases import FORMS, Outputs, Size
from benchmarks.harness.attention import AttentionBench, relative_error
from benchmarks.harness.bench import Job, Row, Unsupported, compiled
from benchmarks.harness.card import Card


class FormBench(AttentionBench):
    def __init__(self, job: Job, card: Card) -> None:
        torch.manual_seed(0)
        size = Size(card.device, batch=2, heads=2, length=16, width=16) if job.tiny else Size(card.device)
        with card.memory(0):
            self.form = form = FORMS[job.case](size)
        super().__init__(job, card, form.args, form.train, size.batch * size.heads * size.length**2)
        self.grad = torch.empty(0)  # each output has its own, in `_grads`
        self._grads: dict[int, Tensor] = {}

    def _function(self, side: str) -> Callable[..., Any]:
        if side == "bare":
            if self.form.bare is None:
                raise Unsupported("it has no statistics")
            return compiled(self.form.bare, "inductor_ext")
        if side in ("eager", "inductor") and self.form.needs_card and self.card.device == "cpu":
            raise Unsupported("it needs a card")
        return self.form.plain if side == "eager" else compiled(self.form.plain, side)

    def _facts(self, side: str) -> Row:
        return {}

    def _gradients(self, function: Callable[..., Any], args: Sequence[Tensor]) -> Outputs:
        live = {place: out for place, out in enumerate(function(*args)) if out.requires_grad}
        for place in live.keys() - self._grads.keys():
            self._grads[place] = torch.randn_like(live[place])
        return torch.autograd.grad([*live.values()], args, [self._grads[place].to(out) for place, out in live.items()])

    def _train(self, side: str, grad: Tensor) -> Outputs:
        return self._gradients(self.functions[side], self.args)

    @cached_property
    def _exact(self) -> tuple[Outputs, Outputs]:
        function = self.form.exact or self.form.plain
        args = [arg.detach().double().requires_grad_(self.train) for arg in self.args]
        return tuple(out.detach() for out in function(*args)), self._gradients(function, args) if self.train else ()

    def _errors(self, side: str) -> dict[str, float]:
        """That of the output is the worst of all the outputs."""
        if side == "bare":
            return {}
        outputs, grads = self._exact
        worst = torch.tensor([relative_error(*pair) for pair in zip(self._forward(side), outputs, strict=True)]).max()
        pairs = zip(self._train(side, self.grad) if side in self.trained else (), grads)
        return {"output": worst.item()} | {f"grad_{place}": relative_error(*pair) for place, pair in enumerate(pairs)}
