"""Block maps: which 128 x 128 blocks of a mask are empty, partial or full, worked out on the device.

A map has one record for each batch position along which the mask varies:
row lists, then column lists, then states. A list is `[partial count, live count, partial blocks, full blocks, spare]`.
After the records of a packed mask come its bits, as `[records, row blocks, key blocks, 128 rows, 4 words]`. Those of
empty blocks may be unwritten.

A classifier that a compiler got wrong would skip live blocks without a trace. So each is held to the mask itself on its
first use in a shape bucket, whatever the guard's setting.
"""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from inductor_ext.errors import InductorExtWarning, KernelBuildError
from inductor_ext.ir import Attention
from inductor_ext.ir.index import BLOCK
from inductor_ext.lowerings.analysis.masks import Mask
from inductor_ext.lowerings.analysis.score import analyse
from inductor_ext.lowerings.block_mask.direct_mask import DirectMap, parts_of
from inductor_ext.lowerings.block_mask.intervals import MapCode, is_dense, loads_of
from inductor_ext.lowerings.codegen import compiler, source
from inductor_ext.lowerings.codegen.printer import Dialect
from inductor_ext.lowerings.plans import Plans, layout, next_generation, on_device
from inductor_ext.lowerings.problem import (
    Card,
    Tensors,
    bucket,
    card_of,
    ceil_div,
    common_scalars,
    is_capturing,
    is_wide,
    record_size,
    records,
)
from inductor_ext.lowerings.steps import Chain, Job, Launch, job_of

_plans: Plans[Chain] = Plans()
# Compiled classifiers that have agreed with their mask, each with a shape bucket in which it did.
_trusted: set[tuple[Any, ...]] = set()
# Masks and their kind of classifier, exhaustive or not, that did not build or did not agree.
_given_up: set[tuple[Mask, bool]] = set()


def mask_of(attention: Attention) -> Mask | None:
    """What the site's block map depends on; None if it has no mask, or one whose tiles follow from two diagonals."""
    return analyse(attention).mask


def block_map_size(mask: Mask, batch: Sequence[int], queries: int, keys: int) -> int:
    return records(mask, batch) * (record_size(queries, keys) + int(mask.packed) * _bit_words(queries, keys))


def _bit_words(queries: int, keys: int) -> int:
    return ceil_div(queries, BLOCK) * ceil_div(keys, BLOCK) * (BLOCK * BLOCK // 32)


def _group(mask: Mask) -> int:
    """Blocks per program. Reading a dense mask takes all the programs there can be."""
    return 1 if is_dense(mask) else 8


@lru_cache(maxsize=256)
def _states_kernel(mask: Mask, dialect: Dialect, warps: int, exhaustive: bool) -> compiler.Kernel:
    # A sample settles a block only if it is partial, which few blocks of a true mask are and all of a bias.
    options = {"sample": mask.per_head or not is_dense(mask), "exhaustive": exhaustive, "warps": warps}
    body = source.render("map_states", mask=mask, code=MapCode(mask, dialect), group=_group(mask), **options)
    return compiler.Kernel("block_map_states", body, warps)


@lru_cache(maxsize=1)
def _lists_kernel() -> compiler.Kernel:
    return compiler.Kernel("block_map_lists", source.render("map_lists"), warps=1)


def plan(direct: DirectMap, tensors: Tensors, card: Card, exhaustive: bool = False) -> Chain:
    """The launches that fill MAP. An exhaustive classifier evaluates every block whole, with no value ranges."""
    mask, device, (count, rows, cols) = direct.mask, tensors["MAP"].device, direct.shape
    lengths = direct.queries, direct.keys
    scalars = common_scalars(loads_of(mask), tensors, direct.params, direct.batch, *lengths)
    target = compiler.Target(device, card, is_wide(tensors, direct.params, *lengths, *direct.batch), vector_keys=True)
    groups = rows * ceil_div(cols, _group(mask))
    # One warp reduces fastest, but is slow to evaluate a whole block. That shows only if programs are few.
    warps = 1 if not (is_dense(mask) or exhaustive) and count * groups >= 32 * card.processors else 4
    with compiler.building():
        dialect = Dialect("tl", card.capability == 0, target.wide, streaming=True)
        kernels = ((_states_kernel(mask, dialect, warps, exhaustive), groups), (_lists_kernel(), rows + cols))
        builders = [partial(compiler.bind, kernel, count * each, tensors, scalars, target) for kernel, each in kernels]
        return Chain(compiler.build_all(builders, device))


def _give_up(mask: Mask, exhaustive: bool, reason: str) -> None:
    _given_up.add((mask, exhaustive))
    _plans.clear()
    next_generation()
    successor = "torch's own operations" if exhaustive else "one that evaluates every block"
    message = f"inductor_ext: the kernel that classifies a mask's blocks {reason}. It gives way to {successor}."
    warnings.warn(message, InductorExtWarning, stacklevel=1)


def _classify(direct: DirectMap, tensors: Tensors) -> Chain | None:
    """Fills MAP with the quickest classifier that agrees with the mask, and returns it. None if there is none."""
    mask, device = direct.mask, tensors["MAP"].device
    for exhaustive in (False, True):
        if (mask, exhaustive) in _given_up:
            continue
        try:
            run = plan(direct, tensors, card_of(device), exhaustive)
        except KernelBuildError as error:
            _give_up(mask, exhaustive, f"did not build ({error})")
            continue
        kernels = [step.kernel for step in run.steps if isinstance(step, Launch)]
        use = (*kernels, bucket(direct.shape[0], direct.queries, direct.keys))
        if use not in _trusted and is_capturing(device):  # a check would wait for the card
            return None
        on_device(run, tensors, device)
        if use in _trusted or direct.agrees_with(tensors["MAP"]):
            _trusted.add(use)
            return run
        _give_up(mask, exhaustive, "disagrees with the mask")
    return None


def _key_and_names(
    mask: Mask, tensors: Sequence[Tensor], result: Tensor, sizes: tuple[int, ...]
) -> tuple[Hashable, Tensors]:
    named = {f"T{slot}": tensor for slot, tensor in enumerate(tensors)}
    return (mask, *sizes, result.device, layout(named, tensors)), {**named, "MAP": result}


def build_block_map(
    mask: Mask,
    tensors: Sequence[Tensor],
    params: Sequence[int],
    batch: Sequence[int],
    queries: int,
    keys: int,
    device: torch.device,
) -> Tensor:
    """`tensors` are the captured tensors in the order of `mask.slots`."""
    result = torch.empty(block_map_size(mask, batch, queries, keys), dtype=torch.int32, device=device)
    if not (queries and keys and all(batch)):
        return result.zero_()
    key, named = _key_and_names(mask, tensors, result, (*batch, queries, keys, *params))
    if (run := _plans.get(key)) is not None:
        on_device(run, named, result.device)
        return result
    with _disable_current_modes(), torch.no_grad():
        direct = DirectMap(mask, tensors, params, batch, queries, keys)
        if (run := _classify(direct, named)) is None:
            direct.fill(result)
        else:
            _plans.add(key, run)
    return result


def block_map_job(mask: Mask, tensors: Sequence[Tensor], result: Tensor, sizes: tuple[int, ...]) -> Job | None:
    """What building `result` has launched. `sizes` are the batch, both lengths and the parameters."""
    key, named = _key_and_names(mask, tensors, result, sizes)
    run = _plans.get(key)
    return job_of([run], named) if run else None


def states_of(block_map: Tensor, queries: int, keys: int, packed: bool = False) -> Tensor:
    """`[records, row blocks, key blocks]`: 0 for empty, 1 for partial, 2 for full."""
    return parts_of(block_map, queries, keys, packed).states


def band_states(low: int, high: int, queries: int, keys: int) -> Tensor:
    """The same for the band `low <= j - i <= high`."""
    i0, j0 = (torch.arange(0, length, BLOCK, device="cpu") for length in (queries, keys))
    least = j0 - (i0[:, None] + BLOCK).clamp(max=queries) + 1
    most = (j0 + BLOCK).clamp(max=keys) - 1 - i0[:, None]
    live = (most >= low) & (least <= high) & (low <= high)
    return (live.int() + ((least >= low) & (most <= high)).int())[None]


def describe(states: Tensor, side: int = 64) -> tuple[dict[str, int], list[str]]:
    """Counts over all records, and a picture of the first."""
    states = states.cpu()
    counts = {name: int((states == n).sum()) for n, name in enumerate(("empty", "partial", "full"))}
    first, step = states[:1].float(), [ceil_div(size, side) for size in states.shape[1:]]
    most, least = (sign * torch.max_pool2d(sign * first, step, ceil_mode=True)[0] for sign in (1, -1))
    cells = torch.where(most == least, most, 1).int().tolist()
    return {**counts, "tile_rows": BLOCK, "tile_cols": BLOCK}, ["".join(".+#"[n] for n in row) for row in cells]


def clear() -> None:
    _plans.clear()
    _trusted.clear()
    _given_up.clear()
