"""What one site of a program becomes in a package. The guard decides that, on the example inputs."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from inductor_ext import lowerings, progress
from inductor_ext.compat import inductor
from inductor_ext.errors import InductorExtError, InductorExtWarning, KernelBuildError
from inductor_ext.guard import compare
from inductor_ext.guard.check import Outcome, Verdict, check
from inductor_ext.guard.reference.eager import Original
from inductor_ext.guard.tolerance import NO_TOLERANCE, allows_no_difference
from inductor_ext.integration.export.aoti import ladder, plain
from inductor_ext.integration.export.aoti.kernels import CppFunction, PackagedKernels
from inductor_ext.integration.export.aoti.node import packaged_attention
from inductor_ext.integration.export.running import local_spec, why_excluded, why_unfused
from inductor_ext.ir.attention import Attention
from inductor_ext.ir.spec import Tuning
from inductor_ext.ir.stored import parse_stored
from inductor_ext.lowerings.codegen.compiler import building
from inductor_ext.patterns.trace.provenance import locate
from inductor_ext.records import Note
from inductor_ext.runtime import registry, unfused
from inductor_ext.runtime.guarding.fallback import Tier, fallback_order
from inductor_ext.runtime.launcher import Arguments
from inductor_ext.runtime.log import SiteLog

_LIBRARIES = {Tier.LIBRARY: "sdpa", Tier.FP32_LIBRARY: "sdpa, float32"}
_UNCHECKED = "The package's calls are not checked."


def has_binaries(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_available() and lowerings.device_of(device).is_card


def why_no_kernels(attention: Attention, device: torch.device, is_term: bool = False) -> str | None:
    """Why a package cannot hold our kernels for the site, if so."""
    if not has_binaries(device):
        return "a package holds our kernels only for a CUDA card"
    if is_term:
        return "a package holds no kernel of ours for a sum of softmaxes"
    return lowerings.unsupported(attention, device)


def _whole_source(call: fx.Node, source: str) -> str:
    """A site's "file:line" with the folder that its description leaves out, if the call is in the same file."""
    (file, _, line), path = source.rpartition(":"), locate(call).source.rpartition(":")[0]
    return f"{path}:{line}" if path.endswith(file) else source


def _range_of(size: Any) -> ladder.Range:
    size = size.meta["val"] if isinstance(size, fx.Node) else size
    if isinstance(size, int):
        return size, size
    bounds = size.node.shape_env.bound_sympy(size.node.expr)
    return int(max(bounds.lower, 0)), float(bounds.upper)


class PackagedSite:
    """One call of `exported_attention`. Its node calls `check` on the example inputs, and `trace` for Inductor.

    `functions` is shared by a package's sites, so that layers which are alike build theirs once.
    """

    def __init__(self, node: fx.Node, options: dict[str, Any], functions: dict[Hashable, CppFunction]) -> None:
        text, _, sizes, seed = node.args
        stored, device = parse_stored(text), node.meta["val"][0].device  # type: ignore[arg-type]
        self._stored, self._functions = stored, functions
        self._function: CppFunction | None = None
        self._ranges = tuple(map(_range_of, sizes))  # type: ignore[arg-type]
        self._shares_seed = isinstance(seed, fx.Node) and len(seed.users) > 1
        self._has_barriers = inductor.setting("use_joint_graph_passes", options)  # or none would be taken out again
        tuning = Tuning(*(bool(inductor.setting(name, options)) for name in ("max_autotune", "deterministic")))
        self.spec = replace(stored.spec(device, stored.settings(options)), tuning=tuning)
        self.tiers: list[Tier] = [tier for tier in fallback_order(self.spec) if tier is not Tier.TUNED]
        self.log = SiteLog(self.spec.origin.new_record(f"package of {self.spec.json}"), self.spec.settings)
        self.log.record.source = _whole_source(node, stored.origin.source)
        self.log.started()
        self._is_checked = self.spec.settings.guard == "off"
        registry.discard_unused(local_spec(stored, device)[0].new_record().id)
        registry.add(self.log.record)
        if reason := why_excluded(self.spec):
            self.log.record.excluded = True
            self._decline(reason)
        elif reason := why_no_kernels(self.spec.attention, device, self.spec.binding.fp32_output):
            self._without_kernels(reason)
        if self.tiers[0] is not Tier.EAGER and allows_no_difference(self.spec.settings):
            self._reject(NO_TOLERANCE, is_tolerable=True)

    @property
    def _on_kernels(self) -> bool:
        return self.tiers[0] not in (*_LIBRARIES, Tier.EAGER)

    @property
    def needs_a_run(self) -> bool:
        return self._function is None if self._on_kernels else self.tiers[0] is not Tier.EAGER and not self._is_checked

    def _without_kernels(self, limit: str) -> None:
        self.spec = replace(self.spec, on_library=True)
        self.tiers, self._is_checked = fallback_order(self.spec), self.spec.settings.guard == "off"
        self.log.chose(_LIBRARIES[Tier.LIBRARY], ())
        if reason := why_unfused(self.spec, limit):
            self._decline(reason)

    def _decline(self, reason: str) -> None:
        record, self.tiers = self.log.record, [Tier.EAGER]
        if self.spec.origin.kind != "softmax" and self.spec.reference.library_call is None:
            reason = f"{reason}. So its {record.kind} call is spelled out, with all of its scores in memory"
            record.advice = "to keep PyTorch's kernel, package the program as it was before `fuse`"
            warnings.warn(f"inductor_ext: at {record.source}, {reason}; {record.advice}", InductorExtWarning, 2)
        record.status, record.reason, record.kernel = "declined", reason, None

    def _reject(self, reason: str, is_tolerable: bool) -> None:
        self.tiers = [Tier.EAGER]
        self.log.rejected(reason, is_tolerable)

    def trace(self, text: str, tensors: Sequence[Tensor], sizes: Sequence[Any], seed: Tensor | None) -> list[Tensor]:
        if self._on_kernels:
            assert self._function is not None
            results: list[Tensor] = packaged_attention(self._function.name, text, tensors, sizes, seed)
            return results
        if self.tiers[0] is Tier.EAGER:
            apart = self._has_barriers and self.log.record.status == "rejected"
            return plain.original_operations(self.spec, tensors, sizes, apart)
        return plain.on_sdpa(self.spec, tensors, sizes, fp32_matmul=self.tiers[0] is Tier.FP32_LIBRARY)

    def check(self, text: str, tensors: Sequence[Tensor], sizes: Sequence[int], seed: Tensor | None) -> list[Tensor]:
        """Runs the very operations that the package is to hold, and goes down the tiers until they pass."""
        self.log.called()
        arguments = Arguments(tensors, sizes, seed, None)
        while self.tiers[0] is not Tier.EAGER:
            if not self._on_kernels:
                results, verdict = self._try_library(arguments)
            else:
                try:
                    with building():
                        results, verdict = self._try_kernels(arguments)
                except (KernelBuildError, torch.OutOfMemoryError) as error:
                    self._without_kernels(f"the package cannot hold our kernels ({error})")
                    continue
            if not verdict.failed:
                self._is_checked |= verdict.conclusive
                return results
            self.tiers.pop(0)
            if self.tiers[0] is Tier.EAGER or verdict.outcome is Outcome.ERROR:
                self._reject(verdict.reason, verdict.is_tolerable)
            else:
                self.log.fell_back(str(self.log.record.kernel), verdict.reason)
        return self.trace(text, tensors, sizes, seed)

    def _try_library(self, arguments: Arguments) -> tuple[list[Tensor], Verdict]:
        self.log.chose(_LIBRARIES[self.tiers[0]], ())
        results = self.trace(self._stored.json, *arguments[:3])
        verdict = self._verdict(plain.original_call(self.spec, arguments.inputs, arguments.sizes), results)
        self.log.checked(verdict)
        return results, verdict

    def _try_kernels(self, arguments: Arguments) -> tuple[list[Tensor], Verdict]:
        def judge(arguments: Arguments, results: Sequence[Tensor]) -> Verdict:
            return self._verdict(unfused.original_of(self.spec, arguments), results)

        spec, own = self.spec, PackagedKernels(self.spec, fp32_matmul=self.tiers[0] is Tier.FP32_MATMUL)
        run = own.run(arguments)
        self.log.chose(run.lowering.kernel, [run.lowering])
        self.log.checked(verdict := judge(arguments, run.results))
        if verdict.conclusive and not verdict.failed:
            layouts = ((each.shape, each.stride()) for each in arguments.inputs)
            key = spec.attention, spec.binding, spec.settings, self.tiers[0], self._ranges, *layouts
            if key not in self._functions:
                with progress.task("making a package's kernels for other sizes"):
                    others = ladder.other_calls(self._stored, spec, arguments, self._ranges)
                    self._functions[key] = own.function(arguments, run, others, judge)
            self._function = self._functions[key]
        return run.results, verdict

    def _verdict(self, original: Original, results: Sequence[Tensor]) -> Verdict:
        spec = self.spec
        if spec.settings.guard == "off":
            return Verdict(Outcome.SKIPPED)
        line_up = partial(compare.outputs, spec.attention, original, results, None, compare.Memory())
        return check(line_up, spec.settings, self.log.record.calls) if results[0].numel() else Verdict(Outcome.SKIPPED)

    def settle(self, obstacle: str) -> None:
        """What the guard has not seen is not shipped."""
        if self._on_kernels and self.needs_a_run and self.spec.settings.guard == "off":
            self._without_kernels(f"our kernels could not be tuned: {obstacle}")
        if self.needs_a_run:
            self._decline(f"the guard could not check it: {obstacle}")
            self.log.record.advice = 'package with example inputs that reach it, or with guard="off"'
        if self._function is not None and self._on_kernels:
            self.log.record.notes.append(Note(f"Packaged with {self._function.plans} plans. {_UNCHECKED}"))
        elif self._shares_seed:
            raise InductorExtError(
                f"the sites at {self.spec.origin.source} share one dropout mask, which only our kernels can hold in a "
                "package. Export the model in eval mode, or package the program as it was before `fuse`."
            )
        elif self.tiers[0] is not Tier.EAGER:
            self.log.record.notes.append(Note(f"Packaged as PyTorch's scaled_dot_product_attention. {_UNCHECKED}"))
