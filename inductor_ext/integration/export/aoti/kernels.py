"""A site's own kernels for a package: tuned and checked at a ladder of sizes, and then written as one C++ function."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from inductor_ext import lowerings
from inductor_ext.errors import KernelBuildError
from inductor_ext.guard.check import Verdict
from inductor_ext.ir.shapes import Geometry
from inductor_ext.ir.spec import SiteSpec
from inductor_ext.lowerings.cpp.plans import FunctionWriter, Variant
from inductor_ext.lowerings.executor import CompiledPlan
from inductor_ext.runtime.launcher import Arguments, BlockMaskLauncher, Launcher

Judge = Callable[[Arguments, Sequence[Tensor]], Verdict]


@dataclass(frozen=True)
class Run:
    """One call on the kernels."""

    results: list[Tensor]
    lowering: lowerings.Lowering
    forward: CompiledPlan
    classifier: CompiledPlan | None


class CppFunction(NamedTuple):
    """It takes the site's inputs, its seed if it has one, its outputs, and its sizes."""

    name: str
    definitions: dict[str, str]
    plans: int


class PackagedKernels:
    """`fp32_matmul` multiplies in float32."""

    def __init__(self, spec: SiteSpec, fp32_matmul: bool) -> None:
        options = lowerings.Options(
            max_autotune=spec.tuning.max_autotune,
            deterministic=spec.tuning.deterministic,
            fixed_keys=spec.binding.has_fixed_keys,
        )
        self.spec, self.mask = spec, lowerings.mask_of(spec.attention)
        self.kernels = lowerings.Kernels(spec.attention, options, fp32_matmul)

    def run(self, arguments: Arguments, is_general: bool = False) -> Run:
        """Each call has launchers of its own, which therefore borrow no plan."""
        classifier = None
        if self.mask is not None:
            classify = BlockMaskLauncher(self.spec, self.mask, is_general)
            inputs = classify.inputs_among(arguments.inputs)
            prepared = classify.prepare(inputs, arguments.sizes, arguments.inputs[0].device)
            arguments, classifier = arguments._replace(block_mask=prepared(inputs)[0]), prepared.bound.compiled
        results, used, _ = Launcher(self.spec, self.kernels, is_general).forward(arguments)
        return Run(results, used.lowering, used.run.bound.compiled, classifier)

    def function(self, example: Arguments, first: Run, others: Iterable[Arguments], judge: Judge) -> CppFunction:
        """`first` is the example's own run, which has passed. Any other plan that does not pass is left out."""
        general = self.run(example, is_general=True)
        if (verdict := judge(example, general.results)).failed or not verdict.conclusive:
            raise KernelBuildError(f"its kernel for any size did not pass: {verdict.reason or 'out of memory'}")
        forwards, classifiers = {first.forward: first.lowering.bucket}, {first.classifier: first.lowering.bucket}
        for arguments in others:
            try:
                run = self.run(arguments)
            except (KernelBuildError, torch.OutOfMemoryError, IndexError):
                continue
            classifiers.setdefault(run.classifier, run.lowering.bucket)  # its first use held it to the mask itself
            if run.forward not in forwards:
                verdict = judge(arguments, run.results)
                if verdict.conclusive and not verdict.failed:
                    forwards[run.forward] = run.lowering.bucket
        return self._written(example, general, _variants(forwards), _variants(classifiers))

    def _written(
        self, example: Arguments, general: Run, forwards: list[Variant], classifiers: list[Variant]
    ) -> CppFunction:
        spec, function = self.spec, FunctionWriter()
        inputs: list[Any] = [*map(function.tensor, example.inputs)]
        seed: Any = None if example.seed is None else function.tensor(example.seed)
        outputs: list[Any] = [*map(function.tensor, general.results)]
        sizes: list[Any] = [*map(function.integer, example.sizes)]
        geometry = Geometry(spec.binding, sizes)
        function.return_if_zero(math.prod(geometry.batch) * geometry.queries)
        block_mask: Any = None
        if self.mask is not None and general.classifier is not None:
            classify = BlockMaskLauncher(spec, self.mask)
            length = lowerings.block_mask_size(self.mask, geometry.batch, geometry.queries, geometry.keys)
            block_mask = function.vector("block_mask", length, torch.int32, spec.device)
            tensors = [*classify.inputs_among(inputs), block_mask]
            function.run(classify.call(tensors, sizes), tensors, classifiers, general.classifier)
        arguments = Arguments(inputs, sizes, seed, block_mask)
        tensors = [*arguments.tensors(), *outputs]
        function.run(Launcher(spec, self.kernels).forward_call(arguments, tensors), tensors, forwards, general.forward)
        return CppFunction(*function.finish(), plans=len(forwards) + 1)


def _variants(buckets: dict[Any, tuple[int, ...]]) -> list[Variant]:
    """Without those that call torch, as a classifier does that has been given up."""
    return [Variant(plan, at) for plan, at in buckets.items() if plan and len(plan.binaries) == len(plan.plan.nodes)]
