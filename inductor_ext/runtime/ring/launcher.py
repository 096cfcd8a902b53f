"""Runs a site's part on each shard that its mask leaves in, and merges the results or adds up the gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from inductor_ext import lowerings
from inductor_ext.guard.schedule import BucketKernel
from inductor_ext.ir import dropout
from inductor_ext.ir.shapes import Geometry, Layout, StridedView, allocate
from inductor_ext.ir.spec import Ring, SiteSpec
from inductor_ext.lowerings.block_mask import layout, summary
from inductor_ext.runtime.launcher import Arguments, BlockMaskLauncher, Buffers, Launcher, Pass
from inductor_ext.runtime.ring.laps import Lap, Visit
from inductor_ext.runtime.ring.merge import SINK, Merged
from inductor_ext.runtime.ring.part import key_dims, part_spec


class _Parts:
    """One call of the whole site, as a call of its part for each shard."""

    def __init__(self, launcher: MergingLauncher, arguments: Arguments) -> None:
        self.launcher, self.ring, self.inputs, self.seed = launcher, launcher.ring, arguments.inputs, arguments.seed
        self.geometry, self.device = Geometry(launcher.whole.binding, arguments.sizes), self.inputs[0].device
        self.length = self.geometry.keys // self.ring.size
        self.keys = [self.inputs[number].movedim(dim, 0) for number, dim in self.ring.inputs]
        self.are_gathered = len(self.keys[0]) != self.length
        self.sink = torch.full(
            (*self.geometry.batch, self.geometry.queries), SINK, dtype=torch.float32, device=self.device
        )
        self._block_masks: dict[int, Tensor] = {}

    def views(self, tensors: dict[int, Tensor], owner: int) -> dict[int, Tensor]:
        """Some of the site's inputs or of their gradients, by the part's. Those in the ring are the owner's shards."""
        found = {}
        for number, use in enumerate(self.launcher.whole.uses.values()):
            if (tensor := tensors.get(use.input)) is None:
                continue
            if use.view is not None:
                view = StridedView(use.view, self.geometry.values)
                if use.input in dict(self.ring.inputs):
                    view.shape = (*view.shape[:-2], self.length, view.shape[-1])
                tensor = view(tensor)
            if (dim := self.launcher.key_dims.get(number - 3)) is not None:
                tensor = tensor.narrow(dim, owner * self.length, self.length)
            found[number] = tensor
        return found

    def by_input(self, shard: Sequence[Tensor]) -> dict[int, Tensor]:
        return {number: each.movedim(0, dim) for (number, dim), each in zip(self.ring.inputs, shard, strict=True)}

    def arguments(self, owner: int, shard: Sequence[Tensor]) -> Arguments:
        tensors = [*self.views(dict(enumerate(self.inputs)) | self.by_input(shard), owner).values(), self.sink]
        if self.seed is not None:
            keys = torch.arange(owner * self.length, (owner + 1) * self.length, device=self.device)
            tensors += [self._row_words, dropout.key_words(self.seed, keys).int()]
        return Arguments(tensors, self._sizes(owner), None, self._block_mask(owner))

    def own_arguments(self) -> Arguments:
        return self.arguments(self.ring.rank, self.keys)

    @cached_property
    def _row_words(self) -> Tensor:
        assert self.seed is not None
        batch = torch.arange(math.prod(self.geometry.batch), device=self.device).view(*self.geometry.batch, 1)
        return dropout.row_words(self.seed, batch, torch.arange(self.geometry.queries, device=self.device)).int()

    def _params(self, owner: int) -> tuple[int, ...]:
        return *self.geometry.params, owner * self.length, int(owner == self.ring.rank)

    def _sizes(self, owner: int) -> list[int]:
        return [*self.geometry.batch, self.geometry.queries, self.length, *self._params(owner)]

    def _block_mask(self, owner: int) -> Tensor | None:
        if (classify := self.launcher.classify) is not None and owner not in self._block_masks:
            tensors = self.views({use.input: self.inputs[use.input] for use in self.geometry.binding.aux}, owner)
            read = [tensors[slot + 3] for slot in classify.mask.slots]
            self._block_masks[owner] = classify(read, self._sizes(owner), self.device)
        return self._block_masks.get(owner)

    def states(self, owner: int) -> Tensor:
        """Of the blocks in one shard. Waits for the device."""
        tensors = [] if (mask := self._block_mask(owner)) is None else [mask]
        views = {"BLOCK_MASK": lowerings.Placement.whole(tensors, 0)} if tensors else {}
        lengths = self.geometry.queries, self.length
        call = lowerings.Call(self.geometry.batch, *lengths, self._params(owner), views, self.device)
        return summary.states_of(self.launcher.kernels.analysis, call, tensors)

    def live_shards(self, wants_all: bool = False) -> Lap:
        """The lap over the shards that the mask leaves in. A rank's own has the site's sink, and is never left out."""
        rank, may_skip = self.ring.rank, self.launcher.may_skip
        wanted = [
            wants_all or not may_skip or owner == rank or bool((self.states(owner) != layout.EMPTY).any())
            for owner in range(self.ring.size)
        ]
        return Lap(self.ring, wanted, hides_no_nan=self.launcher.whole.attention.reads_masked)

    def lap(self, lap: Lap, visit: Visit) -> list[Tensor]:
        return (lap.in_place if self.are_gathered else lap.between_ranks)(self.keys, visit)


class MergingLauncher(Launcher):
    """Takes and gives the tensors of the `whole` site, and runs the kernels of its part.

    Given this rank's keys and values, a pass is a collective. Given those of all ranks, it does the same work alone.
    """

    def __init__(self, whole: SiteSpec, ring: Ring, like: lowerings.Kernels, has_peaks: bool) -> None:
        spec = part_spec(whole)
        kernels = lowerings.Kernels(spec.attention, like.options, like.analysis.fp32_matmul)
        super().__init__(spec, kernels, has_peaks=has_peaks)
        self.whole, self.ring, self.key_dims = whole, ring, key_dims(whole.attention, whole.binding)
        analysis = self.kernels.analysis
        self.classify = BlockMaskLauncher(spec, analysis.mask) if analysis.mask else None
        # Where a score or a bias might outweigh the mask, it takes a kernel's look at them to skip a block.
        self.may_skip = analysis.score_limit is None and not analysis.masked_biases

    def bucket_kernel(
        self, arguments: Arguments, saved: Sequence[Tensor] = (), grads: Sequence[Tensor] = ()
    ) -> BucketKernel:
        """That of the forward, or with gradients of the backward. Builds the kernels, and communicates nothing."""
        parts = _Parts(self, arguments)
        own = parts.own_arguments()
        incoming = [parts.geometry.out(grads[0]), *map(Tensor.contiguous, grads[1:])] if grads else []
        return self.prepare("backward" if grads else "forward", own, [*own.tensors(), *saved, *incoming]).bucket_kernel

    def forward(
        self, arguments: Arguments, into: Buffers = (), peaks: Tensor | None = None
    ) -> tuple[list[Tensor], Pass, list[Tensor]]:
        parts, run = _Parts(self, arguments), partial(super().forward, peaks=peaks)
        found: list[tuple[Merged, Pass, list[Tensor]]] = []

        def visit(owner: int, shard: Sequence[Tensor]) -> list[Tensor]:
            (_, *results), used, tensors = run(parts.arguments(owner, shard))
            if owner == self.ring.rank:
                found[:] = [(Merged(results), used, tensors)]
            else:
                found[0][0].add(results)
            return []

        parts.lap(parts.live_shards(), visit)
        # Hard rows take every key into account, and low ones must do without the sinks.
        is_low = found[0][0].is_low
        parts.sink.masked_fill_(is_low, -math.inf)
        parts.lap(Lap(self.ring, [bool((is_low | found[0][0].is_hard).any())] * self.ring.size), visit)
        ((merged, used, tensors),), attention = found, self.whole.attention
        saved = merged.saved(attention.zero_dead_rows)
        (output,) = allocate(self.whole.output_layouts(arguments.sizes)[:1], parts.device)
        parts.geometry.out(output).copy_(merged.out)
        return [output, *merged.statistics, *(saved if attention.needs_grad else ())], used, tensors

    def backward(
        self,
        arguments: Arguments,
        saved: Sequence[Tensor],
        grads: Sequence[Tensor],
        may_donate: Callable[[BucketKernel], bool] | None = None,
        into: Buffers = (),
    ) -> tuple[list[Tensor], Pass]:
        """Every part reads `saved`, so it is never donated."""
        parts, numbers = _Parts(self, arguments), self.whole.grad_inputs
        run = partial(super().backward, saved=saved, grads=[parts.geometry.out(grads[0]), *grads[1:]])
        layouts = dict(zip(numbers, self.whole.gradient_layouts(arguments.inputs), strict=True))
        sent = {at: each for at, each in enumerate(self.ring.inputs) if each[0] in numbers}
        kept = [number for number in numbers if number not in dict(self.ring.inputs)]
        wide = allocate([(*layouts[number][:2], torch.float32) for number in kept], parts.device)
        totals, passes = {number: each.zero_() for number, each in zip(kept, wide, strict=True)}, []

        def visit(owner: int, shard: Sequence[Tensor]) -> list[Tensor]:
            results, used = run(parts.arguments(owner, shard))
            passes.append(used)
            theirs = [each.new_zeros(each.shape) for each in shard]
            views = parts.views(totals | parts.by_input(theirs), owner)
            for number, grad in zip(self.spec.grad_inputs, results, strict=True):
                views[number].add_(grad)
            return [theirs[at] for at in sent]

        lap = replace(parts.live_shards(wants_all=not (saved[2] > 0).all()), with_gradient=list(sent))
        for (number, dim), total in zip(sent.values(), parts.lap(lap, visit), strict=True):
            totals[number] = total.movedim(0, dim)
        return [_laid_out(totals.pop(number), layouts[number]) for number in numbers], passes[0]

    def tiles(self, arguments: Arguments) -> tuple[dict[str, int], list[str]]:
        parts = _Parts(self, arguments)
        return summary.describe(torch.cat(list(map(parts.states, range(self.ring.size))), -1))


def _laid_out(tensor: Tensor, wanted: Layout) -> Tensor:
    is_so = (tensor.stride(), tensor.dtype) == wanted[1:]
    return tensor if is_so else allocate([wanted], tensor.device)[0].copy_(tensor)
