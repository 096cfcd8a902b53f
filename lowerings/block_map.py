"""Block maps: which 128 x 128 blocks of a mask are empty, partial or full, worked out on the device.

A map has one record for each batch position along which the mask varies:
row lists, then column lists, then states. A list is `[partial count, live count, partial blocks, full blocks, spare]`.
After the records of a packed mask come its bits, as `[records, row blocks, key blocks, 128 rows, 4 words]`. Those of
empty blocks may be unwritten.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from inductor_ext.errors import KernelBuildError
from inductor_ext.ir import Attention
from inductor_ext.lowerings import launch, source
from inductor_ext.lowerings.masks import Mask
from inductor_ext.lowerings.plans import Plans, layout, on_device
from inductor_ext.lowerings.printer import BLOCK, Dialect
from inductor_ext.lowerings.problem import (
    Card,
    Run,
    Tensors,
    card_of,
    ceil_div,
    common_scalars,
    is_wide,
    record_size,
    records,
)
from inductor_ext.lowerings.ranges import MapCode, is_dense, loads_of
from inductor_ext.lowerings.recipe import recipe_of
from inductor_ext.lowerings.steps import Job, job_of

_plans: Plans[Run] = Plans()
# Why a mask's kernels did not build. Its maps are blank, so no site that has it may launch.
_failures: dict[Mask, str] = {}


def mask_of(attention: Attention) -> Mask | None:
    """What the site's block map depends on; None if it has no mask, or one whose tiles follow from two diagonals."""
    return recipe_of(attention).mask


def block_map_size(mask: Mask, batch: Sequence[int], queries: int, keys: int) -> int:
    return records(mask, batch) * (record_size(queries, keys) + int(mask.packed) * _bit_words(queries, keys))


def _bit_words(queries: int, keys: int) -> int:
    return ceil_div(queries, BLOCK) * ceil_div(keys, BLOCK) * (BLOCK * BLOCK // 32)


def _group(mask: Mask) -> int:
    """Blocks per program. Reading a dense mask takes all the programs there can be."""
    return 1 if is_dense(mask) else 8


@lru_cache(maxsize=256)
def _states_kernel(mask: Mask, dialect: Dialect, warps: int) -> launch.Kernel:
    # A sample settles a block only if it is partial, which few blocks of a true mask are and all of a bias.
    sample = mask.per_head or not is_dense(mask)
    body = source.render(
        "map_states", mask=mask, code=MapCode(mask, dialect), group=_group(mask), sample=sample, warps=warps
    )
    return launch.Kernel("block_map_states", body, warps)


@lru_cache(maxsize=1)
def _lists_kernel() -> launch.Kernel:
    return launch.Kernel("block_map_lists", source.render("map_lists"), warps=1)


def plan(
    mask: Mask, tensors: Tensors, params: Sequence[int], batch: Sequence[int], queries: int, keys: int, card: Card
) -> Run:
    device = tensors["MAP"].device
    scalars = common_scalars(loads_of(mask), tensors, params, batch, queries, keys)
    target = launch.Target(device, card, is_wide(tensors, params, queries, keys, *batch), vector_keys=True)
    count, rows, cols = records(mask, batch), ceil_div(queries, BLOCK), ceil_div(keys, BLOCK)
    groups = rows * ceil_div(cols, _group(mask))
    # One warp reduces fastest, but is slow to evaluate a whole block. That shows only if programs are few.
    warps = 1 if not is_dense(mask) and count * groups >= 32 * card.processors else 4
    with launch.building():
        states = _states_kernel(mask, Dialect("tl", card.capability == 0, target.wide, streaming=True), warps)
        kernels = ((states, groups), (_lists_kernel(), rows + cols))
        builders = [partial(launch.bind, kernel, count * each, tensors, scalars, target) for kernel, each in kernels]
        return launch.chain(launch.build_all(builders, device))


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
    run = _plans.get(key)
    if run is None:
        try:
            run = _plans.add(key, plan(mask, named, params, batch, queries, keys, card_of(result.device)))
        except KernelBuildError as error:
            _failures[mask] = str(error)
            return result.zero_()
    on_device(run, named, result.device)
    return result


def require_built(mask: Mask | None) -> None:
    """Layers share a map, so its failure is raised by each of them and not where it is built."""
    if _failures and mask in _failures:
        raise KernelBuildError(f"its block map did not build: {_failures[mask]}")


def block_map_job(mask: Mask, tensors: Sequence[Tensor], result: Tensor, sizes: tuple[int, ...]) -> Job | None:
    """What building `result` has launched. `sizes` are the batch, both lengths and the parameters."""
    key, named = _key_and_names(mask, tensors, result, sizes)
    run = _plans.get(key)
    return job_of([run], named) if run else None


def states_of(block_map: Tensor, queries: int, keys: int, packed: bool = False) -> Tensor:
    """`[records, row blocks, key blocks]`: 0 for empty, 1 for partial, 2 for full."""
    rows, cols = ceil_div(queries, BLOCK), ceil_div(keys, BLOCK)
    size = record_size(queries, keys)
    count = len(block_map) // (size + packed * _bit_words(queries, keys))
    return block_map[: count * size].view(count, size)[:, -rows * cols :].view(-1, rows, cols)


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
    _failures.clear()
