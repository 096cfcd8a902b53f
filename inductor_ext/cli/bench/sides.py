"""One recorded call, compiled alone: as our operator, and from its original operations by stock Inductor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from inductor_ext import lowerings, progress
from inductor_ext.cli.bench import meters
from inductor_ext.cli.bench.recording import RecordedCall, moved
from inductor_ext.compat import frames
from inductor_ext.compat.torch import aten_graph
from inductor_ext.guard import compare
from inductor_ext.guard.reference import eager
from inductor_ext.guard.tolerance import Comparison
from inductor_ext.integration import ops
from inductor_ext.ir import reference
from inductor_ext.ir.shapes import Geometry
from inductor_ext.reporting.bench import Side

Function = Callable[..., Sequence[Tensor]]


def _error(comparisons: Iterable[Comparison], of_eager: bool) -> float | None:
    """The largest, over the elements that are finite in float64."""
    errors = []
    for each in comparisons:
        finite = each.truth.isfinite()
        truth, found = each.truth[finite], (each.eager if of_eager else each.fused)[finite]
        errors.append(float((found - truth).norm() / (truth.norm() or 1.0)))
    return max(errors, default=None)


class Contest:
    def __init__(self, call: RecordedCall) -> None:
        self.spec, self.sizes, self.device = call.spec, call.sizes, call.device
        self.grads = [moved(grad, call.device) for grad in call.grads]
        wanted = self.spec.grad_inputs if self.grads else []
        self.inputs = [moved(each, call.device).requires_grad_(n in wanted) for n, each in enumerate(call.inputs)]
        self.seed = None if call.seed is None else call.seed.to(call.device)
        attention, geometry = self.spec.attention, Geometry(self.spec.binding, call.sizes)
        inputs = [each.detach() for each in self.inputs]
        self.original = eager.Original(
            self.spec.reference, geometry, inputs, attention.dropout, self.seed, attention.reads_masked
        )

    @property
    def has_stock_side(self) -> bool:
        """Stock Inductor would look far too slow on flex's formula, or on a site that we add for the weights' sake."""
        if "gives" in dict(self.spec.origin.formula):
            return False
        return self.spec.origin.kind == "softmax" or self.spec.reference.library_call is not None

    def _ours(self) -> Function:
        spec, text, sizes, seed, device = self.spec, self.spec.json, self.sizes, self.seed, self.device
        mask = None if spec.on_library else lowerings.mask_of(spec.attention)
        read = spec.binding.aux_inputs(mask.slots) if mask else None
        caches = [write.input for write in spec.reference.writes]

        def ours(*inputs: Tensor) -> Sequence[Tensor]:
            blocks = None if read is None else ops.block_mask(text, [inputs[n] for n in read], sizes, device)
            if not caches:
                return ops.attention(text, list(inputs), sizes, seed, blocks)  # type: ignore[no-any-return]
            rest = [each for number, each in enumerate(inputs) if number not in caches]
            return [ops.decode_step(text, rest, [inputs[n] for n in caches], sizes, seed, blocks)]

        return ours

    def _stock(self) -> Function:
        """With torch's own dropout, and none of the guard's care for masked keys."""
        nodes = tuple(
            replace(node, target=torch.nn.functional.dropout) if node.target is reference.dropout else node
            for node in self.spec.reference.nodes
        )
        plain = replace(self.original, graph=replace(self.spec.reference, nodes=nodes), dropout=0.0, reads_masked=True)

        def stock(*inputs: Tensor) -> Sequence[Tensor]:
            for write in plain.graph.writes:
                positions, rows = eager.run(plain, inputs, wanted=(write.positions, write.rows))
                inputs[write.input][write.place(positions)] = rows
            return eager.run(plain, inputs)

        return aten_graph(stock, self.inputs)

    def _backward(self, function: Function, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        with torch.enable_grad():
            live = [(out, grad.to(out.dtype)) for out, grad in zip(function(*self.inputs), grads) if out.requires_grad]
            outputs, cotangents = zip(*live)
            wanted = [self.inputs[number] for number in self.spec.grad_inputs]
            return torch.autograd.grad(outputs, wanted, cotangents, materialize_grads=True)

    def _errors(self, function: Function, of_eager: bool) -> tuple[float | None, float | None]:
        """On the guard's sample of rows, since float64 scores may not fit."""
        attention, original = self.spec.attention, self.original
        outputs = [each.detach() for each in function(*self.inputs)]
        found = compare.outputs(attention, original, outputs, None, compare.Memory())[:1]
        if not self.grads:
            return _error(found, of_eager), None
        backward, rows = partial(self._backward, function), [original.geometry.out(outputs[0]), None]
        names, fused = self.spec.gradient_names(), backward(self.grads)
        gradients = compare.gradients(attention, original, names, self.grads, fused, rows, backward, compare.Memory())  # type: ignore[arg-type]
        return _error(found, of_eager), _error(gradients, of_eager)

    def run(self, with_stock: bool) -> tuple[Side, Side | None]:
        """Our side, and stock's if it is asked for."""
        frames.forget_compiled_code()  # or sites would add up to the recompile limit
        options = {"max_autotune": self.spec.tuning.max_autotune}
        functions = [self._ours(), *([self._stock()] if with_stock else [])]
        functions = [torch.compile(each, fullgraph=True, dynamic=False, options=dict(options)) for each in functions]
        forwards = [partial(each, *self.inputs) for each in functions]
        wholes = [partial(self._backward, each, self.grads) for each in functions] if self.grads else forwards
        with progress.task("compiling"):
            for whole in wholes:
                whole()
        with progress.task("measuring"):
            times = meters.median_ms([*forwards, *wholes] if self.grads else forwards, self.device)
            # The lesser of two, since the guard may check one.
            peaks = [min(meters.peak_bytes(whole, self.device) for _ in range(2)) for whole in wholes]
            errors = [self._errors(functions[0], of_eager=False)]
            if with_stock:
                # Stock's dropout draws a mask that no reference has, so eager stands in for it.
                drops = bool(self.spec.attention.dropout)
                errors.append(self._errors(functions[not drops], of_eager=drops))

        def side(number: int) -> Side:
            backward = max(times[len(functions) + number] - times[number], 0.0) if self.grads else None
            return Side(times[number], backward, peaks[number], *errors[number])

        return side(0), side(1) if with_stock else None
