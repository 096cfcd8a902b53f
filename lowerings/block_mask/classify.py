"""The kernels that fill a block mask. `builder` makes their config."""

import triton
import triton.language as tl

from inductor_ext.lowerings.block_mask import layout
from inductor_ext.lowerings.block_mask.lookup import (
    BLOCK,
    BLOCKS,
    NUM_LIVE,
    NUM_PARTIAL,
    ROW_WORDS,
    block_bits,
    column_list,
    record_size,
    row_list,
    row_states,
)
from inductor_ext.lowerings.device_code.addressing import DeviceProblem, origin, unflatten
from inductor_ext.lowerings.device_code.static import constant

FILLED, EMPTY, PARTIAL, FULL = map(constant, (layout.FILLED, layout.EMPTY, layout.PARTIAL, layout.FULL))
_UNSETTLED = constant(-1)


@triton.jit
def _settle(
    config: tl.constexpr, problem: DeviceProblem, states: tl.tensor, closure: tl.tuple, i0: tl.tensor, first: tl.tensor
) -> tl.tensor:
    """Stores the states that value ranges or a sampled line of each block prove. Returns a bit for each other block."""
    columns = tl.cdiv(problem.seqlen_k, BLOCK)
    blocks, lanes = first + tl.arange(0, config.group)[:, None], tl.arange(0, BLOCK)[None, :]
    j0 = tl.minimum(blocks, columns - 1) * BLOCK
    i = tl.minimum(i0 + (BLOCK - 1) - lanes, problem.seqlen_q - 1)
    j = tl.minimum(j0 + lanes, problem.seqlen_k - 1)
    all_masked, all_clear = config.ranges((i0, i, j0, j), closure)
    # The bits of a full block are written with those of the partial ones.
    state = tl.where(all_masked, EMPTY, _UNSETTLED if config.has_bits else tl.where(all_clear, FULL, _UNSETTLED))
    state += blocks * 0
    if config.sample is not None:
        if tl.min(state) < 0:
            line = i0 + lanes * 0 if config.group == 1 else i  # the first row of a dense mask, else the anti-diagonal
            masked, clear, _ = config.sample((i0, line, j0, j), closure)
            some_live = tl.max((masked == 0).to(tl.int32) + j * 0, 1, keep_dims=True)
            some_changed = tl.max((clear == 0).to(tl.int32) + j * 0, 1, keep_dims=True)
            state = tl.where((state < 0) & (some_live + some_changed == 2), PARTIAL, state)
    tl.store(states + blocks, state, mask=(blocks < columns) & (state >= 0))
    return tl.sum(((blocks < columns) & (state < 0)).to(tl.int32) << (blocks - first))


@triton.jit
def _findings(config: tl.constexpr, masked: tl.tensor, clear: tl.tensor, filled: tl.tensor) -> tl.tensor:
    """Bit 0: a key counts. Bit 1: the mask has an effect. Bit 2: it is not at the fill."""
    found = tl.where(masked, 0, 1) | tl.where(clear, 0, 2)
    return found | tl.where(filled, 0, 4) if config.has_fill else found


@triton.jit
def _state_of(config: tl.constexpr, found: tl.tensor) -> tl.tensor:
    seen = tl.reduce_or(tl.reduce_or(found, 0), 0)
    state = (seen & 1) * (FULL - (seen >> 1 & 1))
    return tl.where(seen & 5 == 0, FILLED, state) if config.has_fill else state


@triton.jit
def _state_if_uniform(
    config: tl.constexpr, bits: tl.tensor, closure: tl.tuple, i0: tl.tensor, j0: tl.tensor
) -> tl.tensor:
    """For a block that lies within the lengths. Comparing its elements costs a fifth of evaluating them."""
    lanes, corner = tl.arange(0, BLOCK), tl.zeros([1, 1], tl.int32)
    masked, clear, filled = config.whole_block((i0, i0 + corner, j0, j0 + corner), closure)
    tiles = config.stored((i0, i0 + lanes[:, None], j0, j0 + lanes[None, :]), closure)
    state = _state_of(config, _findings(config, masked, clear, filled) + corner)
    for n in tl.static_range(len(tiles)):
        state = tl.where(tl.min(tiles[n]) == tl.max(tiles[n]), state, _UNSETTLED)
    if config.has_bits:
        word = tl.min(tl.where(clear, -1, corner))
        tl.store(bits + tl.arange(0, BLOCK * ROW_WORDS), word, mask=state > EMPTY)
    return state


@triton.jit
def _evaluate(
    config: tl.constexpr, problem: DeviceProblem, bits: tl.tensor, closure: tl.tuple, i0: tl.tensor, j0: tl.tensor
) -> tl.tensor:
    """A block's state, from all of its elements. Also stores their bits, if the block mask has them."""
    j, found = j0 + tl.arange(0, BLOCK)[None, :], tl.zeros([config.rows, BLOCK], tl.int32)
    for top in range(0, BLOCK, config.rows):
        i = i0 + top + tl.arange(0, config.rows)[:, None]
        masked, clear, filled = config.whole_block((i0, i, j0, j), closure)
        found |= tl.where((i < problem.seqlen_q) & (j < problem.seqlen_k), _findings(config, masked, clear, filled), 0)
        if config.has_bits:
            words = tl.sum(tl.reshape(tl.where(clear, 1 << (j & 31), 0), [config.rows, ROW_WORDS, 32]), 2)
            tl.store(bits + (i - i0) * ROW_WORDS + tl.arange(0, ROW_WORDS)[None, :], words)
    return _state_of(config, found)


@triton.jit
def classify_blocks(config: tl.constexpr, problem: DeviceProblem, block_mask: tl.tensor) -> None:
    """Gives `config.group` blocks of one row their states. Without `config.ranges` it evaluates each one whole."""
    rows, columns = tl.cdiv(problem.seqlen_q, BLOCK), tl.cdiv(problem.seqlen_k, BLOCK)
    groups = tl.cdiv(columns, config.group)
    first, row = tl.program_id(0) % groups * config.group, tl.program_id(0) // groups
    record, row = row // rows, row % rows
    closure = config.start(unflatten(origin(problem.batch), record, problem.batch, config.axes), problem.aux)
    states = row_states(problem, block_mask + record.to(tl.int64) * record_size(problem), row)
    bits = None
    if config.has_bits:  # then each CTA has one block
        records = (tl.num_programs(0) // (rows * columns)).to(tl.int64)
        bits = block_bits(block_mask + records * record_size(problem), tl.program_id(0).to(tl.int64))
    if config.ranges is None:
        unsettled = (1 << tl.minimum(columns - first, config.group)) - 1
    else:
        unsettled = _settle(config, problem, states, closure, row * BLOCK, first)
    for offset in range(0, tl.where(unsettled == 0, 0, config.group)):
        if (unsettled >> offset) & 1 != 0:
            i0, j0 = row * BLOCK, (first + offset) * BLOCK
            state = tl.program_id(0) * 0 + _UNSETTLED  # a 32-bit scalar, whatever the type of positions
            if config.stored is not None:
                if (i0 + BLOCK <= problem.seqlen_q) & (j0 + BLOCK <= problem.seqlen_k):
                    state = _state_if_uniform(config, bits, closure, i0, j0)
            if state == _UNSETTLED:
                state = _evaluate(config, problem, bits, closure, i0, j0)
            tl.store(states + first + offset, state)


@triton.jit
def list_blocks(problem: DeviceProblem, block_mask: tl.tensor) -> None:
    """Makes the list of one row or one column from its states."""
    rows, columns = tl.cdiv(problem.seqlen_q, BLOCK), tl.cdiv(problem.seqlen_k, BLOCK)
    record = block_mask + (tl.program_id(0) // (rows + columns)).to(tl.int64) * record_size(problem)
    line = tl.program_id(0) % (rows + columns)
    if line < rows:
        listed, states = row_list(problem, record, line), row_states(problem, record, line)
        stride, length = line * 0 + 1, problem.seqlen_k
    else:
        listed, states = column_list(problem, record, line - rows), row_states(problem, record, 0) + (line - rows)
        stride, length = columns, problem.seqlen_q
    count = line * 0
    for wanted in tl.static_range(PARTIAL, FULL + 1):
        for first in range(0, tl.cdiv(length, BLOCK), 128):
            blocks = first + tl.arange(0, 128)
            state = tl.load(states + blocks * stride, mask=blocks * BLOCK < length, other=EMPTY)
            # The loop over full tiles checks no bounds.
            state = tl.where(blocks * BLOCK + BLOCK > length, tl.minimum(state, PARTIAL), state)
            chosen = (state == wanted).to(tl.int32)
            tl.store(listed + (BLOCKS - 1) + count + tl.cumsum(chosen, 0), blocks, mask=chosen != 0)
            count += tl.sum(chosen)
        tl.store(listed + (NUM_PARTIAL if wanted == PARTIAL else NUM_LIVE), count)
    tl.store(listed + BLOCKS + count, 0)
