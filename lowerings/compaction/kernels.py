"""The kernels that find each key's place, and that move rows there and back."""

import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.matrices import Matrices, matrix_at, zero_if_finite
from inductor_ext.lowerings.block_mask.classify import EMPTY, FULL, PARTIAL
from inductor_ext.lowerings.block_mask.lookup import BLOCK, record_size, row_states
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, flatten, origin, unflatten
from inductor_ext.lowerings.device_code.floats import widen


@triton.jit
def _kinds(config: tl.constexpr, problem: DeviceProblem, b: tl.tuple, j0: tl.tensor) -> tl.tuple:
    """A run of keys, and for each the state of a block of its like. That of a key past the end is none of them."""
    j = j0 + tl.arange(0, config.run)[:, None]
    closure = config.hoist(b, (flatten(b, problem.batch), j0, j), problem.aux)
    kind = tl.where(config.masked(closure), EMPTY, tl.where(config.clear(closure), FULL, PARTIAL))
    return j, tl.where(j < problem.seqlen_k, kind, -1)


@triton.jit
def _move(
    source: Matrices, target: Matrices, b: tl.tuple, rows: tl.tuple, ok: tl.tensor, head_dim: tl.constexpr
) -> tl.tensor:
    """From the first of the `rows` to the second. Returns the elements."""
    columns = tl.arange(0, triton.next_power_of_2(head_dim))[None, :]
    old, new, is_real = matrix_at(source, b), matrix_at(target, b), ok & (columns < head_dim)
    elements = tl.load(old.base + rows[0] * old.row_stride + columns * old.column_stride, mask=is_real, other=0)
    tl.store(new.base + rows[1] * new.row_stride + columns * new.column_stride, elements, mask=is_real)
    return elements


@triton.jit
def sort_keys(
    config: tl.constexpr, problem: DeviceProblem, places: tl.tensor, pairs: tl.tuple, block_mask: tl.tensor
) -> None:
    """Clear keys come first, and masked ones last. A CTA has one record, whose aux tensors and states it sorts too."""
    record = tl.program_id(0).to(tl.int64)
    b = unflatten(origin(problem.batch), tl.program_id(0), problem.batch, config.mask_axes)
    num_clear, num_live = tl.program_id(0) * 0, tl.program_id(0) * 0
    for j0 in range(0, problem.seqlen_k, config.run):
        _, kind = _kinds(config, problem, b, j0)
        num_clear += tl.sum((kind == FULL).to(tl.int32))
        num_live += tl.sum((kind > EMPTY).to(tl.int32))
    next_clear, next_live, next_masked = num_clear * 0, num_clear, num_live
    for j0 in range(0, problem.seqlen_k, config.run):
        j, kind = _kinds(config, problem, b, j0)
        clear_so_far, live_so_far = tl.cumsum((kind == FULL).to(tl.int32), 0), tl.cumsum((kind > EMPTY).to(tl.int32), 0)
        among_live = tl.where(kind == FULL, next_clear + clear_so_far, next_live + live_so_far - clear_so_far) - 1
        place = tl.where(kind == EMPTY, next_masked + (j - j0) - live_so_far, among_live)
        tl.store(places + record * problem.seqlen_k + j, place, mask=kind >= EMPTY)
        for n in tl.static_range(config.num_pairs):
            _move(pairs[n][0], pairs[n][1], b, (j, place), kind >= EMPTY, 1)
        clear, live = tl.max(clear_so_far), tl.max(live_so_far)
        next_clear, next_live = next_clear + clear, next_live + live - clear
        next_masked += config.run - live
    columns = tl.cdiv(problem.seqlen_k, BLOCK)
    states = row_states(problem, block_mask + record * record_size(problem), 0)
    for first in range(0, tl.cdiv(problem.seqlen_q, BLOCK) * columns, config.run):
        blocks = first + tl.arange(0, config.run)
        start = blocks % columns * BLOCK
        state = tl.where(start >= num_live, EMPTY, tl.where(start + BLOCK <= num_clear, FULL, PARTIAL))
        tl.store(states + blocks, state, mask=blocks < tl.cdiv(problem.seqlen_q, BLOCK) * columns)


@triton.jit
def _keep_blocks(problem: DeviceProblem, record: tl.tensor, place: tl.tensor, keys: tl.tensor) -> None:
    """Those that keys which are not finite go to. As in eager, a masked one then makes dQ NaN."""
    is_spoilt = zero_if_finite((widen(keys),)) != 0
    if tl.max(is_spoilt.to(tl.int32)) > 0:
        for row in range(0, tl.cdiv(problem.seqlen_q, BLOCK)):
            tl.store(row_states(problem, record, row) + place // BLOCK, PARTIAL, mask=is_spoilt)


@triton.jit
def move_keys(
    config: tl.constexpr, problem: DeviceProblem, places: tl.tensor, pairs: tl.tuple, block_mask: tl.tensor = None
) -> None:
    """Each pair is a tensor and its sorted copy. Fills the copies, or with `config.goes_back` the tensors.

    With a `block_mask`, the first pair is the keys.
    """
    tiles = tl.cdiv(problem.seqlen_k, config.block)
    b = unflatten(origin(problem.batch), tl.program_id(0) // tiles, problem.batch, config.axes)
    j = tl.program_id(0) % tiles * config.block + tl.arange(0, config.block)[:, None]
    ok, record = j < problem.seqlen_k, flatten(b, problem.batch, config.mask_axes).to(tl.int64)
    place = tl.load(places + record * problem.seqlen_k + j, mask=ok)
    for n in tl.static_range(len(config.head_dims)):
        if config.goes_back:
            _move(pairs[n][1], pairs[n][0], b, (place, j), ok, config.head_dims[n])
        else:
            moved = _move(pairs[n][0], pairs[n][1], b, (j, place), ok, config.head_dims[n])
            if block_mask is not None and n == 0:
                _keep_blocks(problem, block_mask + record * record_size(problem), place, moved)
