"""From an operator's tensors to its results: names each kernel tensor among them, and runs the plan for that call."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from inductor_ext import lowerings
from inductor_ext.compat.inductor import outside_graph_pool
from inductor_ext.compat.torch import allocator, current_device, is_deterministic
from inductor_ext.guard.schedule import BucketKernel
from inductor_ext.ir.peaks import PEAKS
from inductor_ext.ir.shapes import Geometry, Layout, StridedView, allocate, contiguous
from inductor_ext.ir.spec import SiteSpec
from inductor_ext.lowerings import BoundedCache, BoundPlan, Call, Direction, Lowering, Placement
from inductor_ext.runtime.layouts import block_mask_layout, forward_layouts

# A site waits for the best kernels at this many sizes. At further ones it makes do with those, for a while.
PLANNED_SIZES = 2
KEPT_PASSES = 4096  # at further sizes. Binding one anew takes the host ten times as long as running it

T = TypeVar("T")
# Tensors in which a pass may leave its first results, in their layouts.
Buffers = Sequence[Tensor | None]


class Arguments(NamedTuple):
    """What the forward and the backward operator have in common."""

    inputs: Sequence[Tensor]
    sizes: Sequence[int]
    seed: Tensor | None
    block_mask: Tensor | None
    into: Buffers = ()  # only for the run that gives the operator's results, and not for the guard's own

    def tensors(self) -> list[Tensor]:
        tensors = [*self.inputs]
        if self.seed is not None:
            tensors.append(self.seed)
        if self.block_mask is not None:
            tensors.append(self.block_mask)
        return tensors


class Prepared:
    """A plan for all calls with one call's sizes and strides, and the tensors that it needs made."""

    def __init__(self, run: BoundPlan, layouts: Sequence[Layout], device: torch.device) -> None:
        self.views, self.bound, self._layouts = run.views, run, layouts
        self._allocate, self._device = allocator(device), device.index

    def __call__(self, tensors: list[Tensor], into: Buffers = (), donate: bool = False) -> list[Tensor]:
        """Returns the new tensors. They and the workspace are also appended to `tensors`, for `views` to find."""
        if self._device is not None and self._device != current_device():
            with torch.cuda.device(self._device):
                return self(tensors, into, donate)
        results = [
            self._allocate(*layout) if given is None or given.data_ptr() & 15 else given
            for layout, given in zip_longest(self._layouts, into)
        ]
        tensors += results
        self.bound(tensors, donate)
        return results


@dataclass(slots=True)
class Pass:
    """A forward or a backward, ready for one kind of call."""

    run: Prepared
    lowering: Lowering
    bucket_kernel: BucketKernel
    finish: Callable[[list[Tensor]], list[Tensor]] | None  # from the new tensors to the results, if those differ


# Equal sites share their passes at further sizes. At the first ones each has its own, which keep their addresses.
_further_passes: weakref.WeakValueDictionary[Hashable, BoundedCache[Pass]] = weakref.WeakValueDictionary()


class _Unplanned(NamedTuple):
    """A call, before it has a plan."""

    call: Call
    tensors: list[Tensor]  # those that were given, and then the new ones
    layouts: list[Layout]  # of the new ones
    finish: Callable[[list[Tensor]], list[Tensor]] | None


def _layout_key(tensors: Sequence[Tensor]) -> tuple[Hashable, ...]:
    return *map(Tensor.stride, tensors), *[address & 15 for address in map(Tensor.data_ptr, tensors)]


def _view(tensors: Sequence[Tensor], base: int, window: StridedView | None) -> Placement:
    if window is None:
        return Placement.whole(tensors, base)
    return Placement.part(tensors, base, window.shape, *window.placed(tensors[base].stride()))


def _by_row(tensors: Sequence[Tensor], base: int, geometry: Geometry) -> Placement:
    shape, strides, _ = contiguous((*geometry.batch, geometry.queries), torch.float32)
    return Placement.part(tensors, base, shape, strides, 0)


def _call(geometry: Geometry, views: dict[str, Placement], device: torch.device, is_general: bool = False) -> Call:
    return Call(geometry.batch, geometry.queries, geometry.keys, geometry.params, views, device, is_general)


@contextmanager
def _planning_on(device: torch.device) -> Iterator[None]:
    with torch.cuda.device(device if device.type == "cuda" else -1), outside_graph_pool(device):
        yield


class Launcher:
    """One site on one set of kernels. The forward's results are its outputs, then what it saves for the backward."""

    def __init__(
        self,
        spec: SiteSpec,
        kernels: lowerings.Kernels | lowerings.LibraryKernels,
        is_general: bool = False,
        has_peaks: bool = False,
    ) -> None:
        self.spec, self.kernels, self._is_general, self._has_peaks = spec, kernels, is_general, has_peaks
        self.latest: dict[Direction, Lowering] = {}
        self._uses = dict(zip(lowerings.input_names(spec.attention), spec.uses.values(), strict=True))
        self._out = lowerings.output_name(spec.attention)
        # The shapes of the other inputs follow from the site's sizes.
        self._aux_inputs = [*(use.input for use in spec.binding.aux), *spec.binding.inputs_of(*spec.attention.mods)]
        self._passes: BoundedCache[Pass] = BoundedCache()
        self._first_sizes: set[Hashable] = set()
        equals = spec.equals, kernels.identity, is_general, has_peaks
        self._further = _further_passes.setdefault(equals, BoundedCache(KEPT_PASSES))

    @property
    def kernel(self) -> str:
        """The name of the forward's."""
        return self.latest.get("forward", Lowering()).kernel

    def prepare(self, direction: Direction, arguments: Arguments, tensors: Sequence[Tensor]) -> Pass:
        """`tensors` are those of `arguments`, and for a backward then the saved ones and the incoming gradients."""
        device, aux_shapes = tensors[0].device, [tensors[number].shape for number in self._aux_inputs]
        key = (direction, device, is_deterministic(), *arguments.sizes, *aux_shapes, *_layout_key(tensors))
        found = self._passes.get(key)
        if found is None and len(self._first_sizes) == PLANNED_SIZES:
            found = self._further.get(key)
        if found is None or ((until := found.lowering.borrowed_until) is not None and time.monotonic() >= until):
            with _planning_on(device):
                unplanned = self._unplanned(direction, arguments, tensors)
                is_further = self._is_further(unplanned.call)
                found = self._bound(direction, unplanned, is_further)
            if found.lowering.is_final:
                (self._further if is_further else self._passes).add(key, found)
        self.latest[direction] = found.lowering
        return found

    def build_ahead(self, direction: Direction, arguments: Arguments, tensors: Sequence[Tensor]) -> None:
        """Starts the builds that `prepare` will need for tensors like these, which may be meta tensors."""
        assert isinstance(self.kernels, lowerings.Kernels)
        call = replace(self._unplanned(direction, arguments, tensors).call, device=self.spec.device)
        self.kernels.build_ahead(direction, call)
        if direction == "forward" and self._has_peaks:
            lowerings.build_sending_ahead(call.device)

    def _unplanned(self, direction: Direction, arguments: Arguments, tensors: Sequence[Tensor]) -> _Unplanned:
        return (self._unplanned_forward if direction == "forward" else self._unplanned_backward)(arguments, tensors)

    def _input_views(self, arguments: Arguments, geometry: Geometry) -> dict[str, Placement]:
        tensors = arguments.tensors()
        views = {name: _view(tensors, use.input, geometry.view(use)) for name, use in self._uses.items()}
        given = [
            name
            for name, tensor in (("SEED", arguments.seed), ("BLOCK_MASK", arguments.block_mask))
            if tensor is not None
        ]
        return views | {name: Placement.whole(tensors, base) for base, name in enumerate(given, len(arguments.inputs))}

    def _is_further(self, call: Call) -> bool:
        """Whether it has none of the site's first sizes, after it has had its chance to be among them."""
        sizes = call.batch, call.seqlen_q, call.seqlen_k
        if len(self._first_sizes) < PLANNED_SIZES:
            self._first_sizes.add(sizes)
        return sizes not in self._first_sizes

    def _bound(self, direction: Direction, unplanned: _Unplanned, may_borrow: bool) -> Pass:
        call, tensors, layouts, finish = unplanned
        run, lowering = self.kernels.bind(direction, call, tensors, may_borrow)
        return Pass(
            Prepared(run, layouts, call.device), lowering, BucketKernel(lowering.bucket, lowering.kernel), finish
        )

    def forward_call(self, arguments: Arguments, tensors: Sequence[Tensor]) -> Call:
        """`tensors` are those of `arguments`, the peaks if it has any, and then the new ones."""
        spec, geometry = self.spec, Geometry(self.spec.binding, arguments.sizes)
        first, views = len(arguments.tensors()), self._input_views(arguments, geometry)
        if self._has_peaks:
            views["PEAKS"], first = Placement.whole(tensors, first), first + 1
        if spec.binding.fp32_output:
            views[self._out] = Placement.whole(tensors, len(tensors) - 1)
        else:
            views[self._out] = _view(tensors, first, geometry.out)
        if spec.attention.needs_grad:
            saved = enumerate(lowerings.SAVED, first + spec.num_outputs)
            views |= {name: Placement.whole(tensors, base) for base, name in saved}
        if spec.attention.returns_lse:
            views |= {name: _by_row(tensors, base, geometry) for base, name in enumerate(("LSE", "TOP"), first + 1)}
        return _call(geometry, views, tensors[0].device, self._is_general)

    def _unplanned_forward(self, arguments: Arguments, given: Sequence[Tensor]) -> _Unplanned:
        spec = self.spec
        geometry, layouts = Geometry(spec.binding, arguments.sizes), forward_layouts(spec, arguments.sizes)
        is_widened, kept = spec.binding.fp32_output, spec.num_outputs
        if is_widened:  # the result is a copy of what is kept, and the kernel's own output goes nowhere
            layouts.append(contiguous(layouts[kept][0], spec.attention.value.dtype))
        tensors = [*given, *allocate([PEAKS] * self._has_peaks + layouts, given[0].device)]

        def widen(made: list[Tensor]) -> list[Tensor]:
            geometry.out(made[0]).copy_(made[kept])
            return made[:-1]

        return _Unplanned(self.forward_call(arguments, tensors), tensors, layouts, widen if is_widened else None)

    def _unplanned_backward(self, arguments: Arguments, given: Sequence[Tensor]) -> _Unplanned:
        spec, device, geometry = self.spec, given[0].device, Geometry(self.spec.binding, arguments.sizes)
        layouts, wanted = spec.gradient_layouts(arguments.inputs), spec.grad_inputs
        # An input's first role writes its gradient. Each further one writes a tensor of its own, which is added.
        places, unwritten, additions = {}, set(range(len(wanted))), []
        for name, use in self._uses.items():
            if use.input in wanted:
                own = total = wanted.index(use.input)
                if total not in unwritten and not spec.binding.inputs[use.input].is_packed:
                    additions.append((total, own := len(layouts)))
                    layouts.append(layouts[total])
                places[f"D{name}"] = len(given) + own, geometry.view(use)
                unwritten.discard(total)
        tensors, views = [*given, *allocate(layouts, device)], self._input_views(arguments, geometry)
        saved = len(arguments.tensors())
        incoming = saved + len(lowerings.SAVED)
        views |= {name: Placement.whole(tensors, base) for base, name in enumerate(lowerings.SAVED, saved)}
        views[lowerings.incoming_name(spec.attention)] = _view(tensors, incoming, geometry.out)
        if len(given) > incoming + 1:
            views["DLSE"] = _by_row(tensors, incoming + 1, geometry)
        views |= {name: _view(tensors, *place) for name, place in places.items()}

        def add_up(made: list[Tensor]) -> list[Tensor]:
            for total, part in additions:
                made[total] += made[part]
            for total in unwritten:
                made[total].zero_()
            return made[: len(wanted)]

        finish = add_up if additions or unwritten else None
        return _Unplanned(_call(geometry, views, device), tensors, layouts, finish)

    def forward(
        self, arguments: Arguments, into: Buffers = (), peaks: Tensor | None = None
    ) -> tuple[list[Tensor], Pass, list[Tensor]]:
        """The results, the pass that made them, and the tensors in which its views lie. It raises `peaks`, if given."""
        tensors = arguments.tensors()
        found = self.prepare("forward", arguments, tensors)
        if self._has_peaks:
            tensors.append(allocate([PEAKS], tensors[0].device)[0] if peaks is None else peaks)
        made = found.run(tensors, into)
        return found.finish(made) if found.finish else made, found, tensors

    def backward(
        self,
        arguments: Arguments,
        saved: Sequence[Tensor],
        grads: Sequence[Tensor],
        may_donate: Callable[[BucketKernel], bool] | None = None,
        into: Buffers = (),
    ) -> tuple[list[Tensor], Pass]:
        """The gradient of each input that needs one. If `may_donate(bucket_kernel)`, it may overwrite `saved`."""
        tensors = [*arguments.tensors(), *saved, grads[0], *map(Tensor.contiguous, grads[1:])]
        found = self.prepare("backward", arguments, tensors)
        made = found.run(tensors, into, may_donate is not None and may_donate(found.bucket_kernel))
        return found.finish(made) if found.finish else made, found

    def tiles(self, arguments: Arguments) -> tuple[dict[str, int], list[str]]:
        """Counts of empty, partial and full blocks, and a picture. Waits for the device."""
        geometry, tensors = Geometry(self.spec.binding, arguments.sizes), arguments.tensors()
        return self.kernels.tiles(_call(geometry, self._input_views(arguments, geometry), tensors[0].device), tensors)


class BlockMaskLauncher:
    """Classifies the blocks of one site's mask."""

    def __init__(self, spec: SiteSpec, mask: lowerings.Mask, is_general: bool = False) -> None:
        self.spec, self.mask, self._is_general = spec, mask, is_general
        self._prepared: BoundedCache[Prepared] = BoundedCache(KEPT_PASSES)
        self._may_borrow = False  # from its second kind of call on

    def __call__(
        self, inputs: Sequence[Tensor], sizes: Sequence[int], device: torch.device, into: Buffers = ()
    ) -> Tensor:
        """`inputs` has one tensor for each of the mask's slots."""
        return self.prepare(inputs, sizes, device)([*inputs], into)[0]

    def prepare(self, inputs: Sequence[Tensor], sizes: Sequence[int], device: torch.device) -> Prepared:
        key = (device, *sizes, *map(Tensor.size, inputs), *_layout_key(inputs))
        prepared = self._prepared.get(key)
        if prepared is None:
            with _planning_on(device):
                prepared, is_final = self._bind(inputs, sizes, device)
            if is_final:
                self._prepared.add(key, prepared)
        return prepared

    def build_ahead(self, inputs: Sequence[Tensor], sizes: Sequence[int]) -> None:
        """For inputs like these, which may be meta tensors."""
        tensors = [*inputs, *allocate([block_mask_layout(self.spec, sizes)], torch.device("meta"))]
        lowerings.build_classifier_ahead(self.mask, replace(self.call(tensors, sizes), device=self.spec.device))

    def inputs_among(self, inputs: Sequence[T]) -> list[T]:
        """Of an item for each of the site's inputs, one for each of the mask's slots."""
        return [inputs[number] for number in self.spec.binding.aux_inputs(self.mask.slots)]

    def of_site(self, inputs: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
        """The same from all of the site's inputs."""
        return self(self.inputs_among(inputs), sizes, inputs[0].device)

    def call(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Call:
        """`tensors` are the mask's inputs, and then the block mask."""
        geometry, aux = Geometry(self.spec.binding, sizes), self.spec.binding.aux
        views = {
            lowerings.aux_name(base): _view(tensors, base, geometry.view(aux[slot]))
            for base, slot in enumerate(self.mask.slots)
        }
        views["BLOCK_MASK"] = Placement.whole(tensors, len(tensors) - 1)
        return _call(geometry, views, tensors[-1].device, self._is_general)

    def _bind(self, inputs: Sequence[Tensor], sizes: Sequence[int], device: torch.device) -> tuple[Prepared, bool]:
        layouts = [block_mask_layout(self.spec, sizes)]
        tensors = [*inputs, *allocate(layouts, device)]
        run, is_final = lowerings.bind_block_mask(self.mask, self.call(tensors, sizes), tensors, self._may_borrow)
        self._may_borrow = True
        return Prepared(run, layouts, tensors[-1].device), is_final
