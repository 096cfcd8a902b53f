"""All that a site's operators need to know, as one frozen value. They take its JSON as their first argument."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from inductor_ext.errors import InductorExtError
from inductor_ext.flags import Settings
from inductor_ext.ir import serialize
from inductor_ext.ir.attention import ROLES, Attention, AuxTensor, CacheWrite, ModSource, Operand, RowMod
from inductor_ext.ir.binding import Binding, Input, InputView, View
from inductor_ext.ir.digest import digest
from inductor_ext.ir.reference import Node, Ref, ReferenceGraph, Write
from inductor_ext.ir.shapes import Layout, contiguous, dense_strides, resolve
from inductor_ext.records import Site


@dataclass(frozen=True)
class Tuning:
    """What Inductor's own switches say about the choice of kernels."""

    max_autotune: bool = False
    deterministic: bool = False


T = TypeVar("T")


@dataclass(frozen=True)
class Origin:
    """Where a site was found and what it looks like. The fields are those of its record, `Site`."""

    source: str
    code: str
    module: str
    kind: str
    device: str
    chain: tuple[str, ...]
    operands: tuple[tuple[str, str], ...]
    formula: tuple[tuple[str, str], ...]
    occurrence: int = 1  # tells apart the sites of one graph that are otherwise alike, as in a loop

    def new_record(self, identity: str) -> Site:
        """The record of a site that has not run. Its id is a hash of `identity`."""
        return Site(
            "matched",
            "not run yet",
            self.source,
            id=f"{digest(identity.encode())}-{self.occurrence}",
            code=self.code,
            module=self.module,
            kind=self.kind,
            device=self.device,
            chain=list(self.chain),
            operands=dict(self.operands),
            formula=dict(self.formula),
        )


@dataclass(frozen=True)
class Ring:
    """The ranks between which a site's keys and values are sharded. The binding has the length of all their shards."""

    inputs: tuple[tuple[int, int], ...]  # those that are this rank's shard, each with the dimension that is cut
    rank: int
    size: int
    group: str


@dataclass(frozen=True)
class SiteSpec:
    """One fused site. It has no state, and means the same in every process."""

    origin: Origin
    attention: Attention
    binding: Binding
    reference: ReferenceGraph
    settings: Settings
    tuning: Tuning
    package: str  # a hash of our sources: Inductor's caches see an operator's arguments, not its implementation
    on_library: bool = False  # we have no kernel for it, and it runs on PyTorch's own
    ring: Ring | None = None

    @functools.cached_property
    def json(self) -> str:
        return serialize.dumps(self)

    @property
    def equals(self) -> Hashable:
        """Shared by the sites that run the same plans on tensors of the same layouts, as a model's layers do."""
        return self.attention, self.binding, self.settings, self.tuning, self.on_library, self.ring, self.origin.device

    def new_record(self) -> Site:
        return self.origin.new_record(self.json)

    @property
    def device(self) -> torch.device:
        return torch.device(self.origin.device)

    @property
    def num_outputs(self) -> int:
        """The output, and the log-sum-exp and the largest score if the site returns them."""
        return 3 if self.attention.returns_lse else 1

    @property
    def grad_inputs(self) -> list[int]:
        """The numbers of the inputs that get a gradient."""
        return [number for number, each in enumerate(self.binding.inputs) if each.needs_grad]

    @functools.cached_property
    def uses(self) -> dict[str, InputView]:
        return named_uses(self.attention, self.binding)

    def without_caches(self, inputs: Sequence[T]) -> list[T]:
        """Of an item for each input, those of the inputs that the site does not write."""
        caches = {write.input for write in self.reference.writes}
        return [each for number, each in enumerate(inputs) if number not in caches]

    def gradient_names(self) -> dict[int, str]:
        """For each of `grad_inputs`, after its first role."""
        return {
            number: "grad_" + next((name for name, use in self.uses.items() if use.input == number), f"input{number}")
            for number in self.grad_inputs
        }

    def output_layouts(self, sizes: Sequence[Any]) -> list[Layout]:
        """The layouts of the `num_outputs` results that the model sees. `sizes` are ints or SymInts."""
        binding, shape = self.binding, resolve(self.binding.out_shape, sizes)
        dtype = torch.float32 if binding.fp32_output else self.attention.output_dtype
        layouts = [(shape, dense_strides(shape, binding.out_order), dtype)]
        if self.attention.returns_lse:
            statistic = contiguous(resolve(binding.lse_shape, sizes), torch.float32)
            layouts += [statistic, statistic]
        return layouts

    def gradient_layouts(self, inputs: Sequence[torch.Tensor]) -> list[Layout]:
        """A layout for each of `grad_inputs`. Only the shapes and types of `inputs` are read."""
        return [
            (tuple(tensor.shape), dense_strides(tensor.shape, each.order), tensor.dtype)
            for tensor, each in zip(inputs, self.binding.inputs, strict=True)
            if each.needs_grad
        ]


def named_uses(attention: Attention, binding: Binding) -> dict[str, InputView]:
    """By the names that reports give them: "query", or "query0" and so on for the sources of its mod, and "t0"."""
    found: dict[str, InputView] = {}
    for role, uses in zip(ROLES, binding.reads, strict=True):
        found |= {f"{role}{number if role in attention.mods else ''}": use for number, use in enumerate(uses)}
    return found | {f"t{slot}": use for slot, use in enumerate(binding.aux)}


CLASSES = (
    SiteSpec,
    Origin,
    Settings,
    Tuning,
    Ring,
    Attention,
    Operand,
    AuxTensor,
    RowMod,
    ModSource,
    CacheWrite,
    Binding,
    Input,
    InputView,
    View,
    ReferenceGraph,
    Node,
    Ref,
    Write,
)


@functools.cache
def parse_spec(text: str) -> SiteSpec:
    """The spec whose `json` is `text`."""
    try:
        spec = serialize.loads(text, CLASSES)
        if not isinstance(spec, SiteSpec):
            raise TypeError(f"it holds a {type(spec).__name__}")
    except serialize.UNREADABLE as error:
        raise InductorExtError(
            f"this graph calls a fused attention site whose spec cannot be read ({type(error).__name__}: {error}). "
            "If another version of inductor_ext made the graph, compile it again."
        ) from error
    return spec
