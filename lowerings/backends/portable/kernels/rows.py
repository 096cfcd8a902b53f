"""A pass of its own over rows: a mod that is applied apart from the attention, or a mod's gradients."""

import triton
import triton.language as tl

from inductor_ext.lowerings.device_code.addressing import DeviceProblem, origin, unflatten


@triton.jit
def row_pass(config: tl.constexpr, problem: DeviceProblem, length: tl.tensor) -> None:
    """`config.stores` gives the pointers, the values and the mask of each store for one tile of rows."""
    tiles = tl.cdiv(length, config.block)
    matrix, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    b = unflatten(origin(problem.batch), matrix, problem.batch, config.axes)
    rows = tile * config.block + tl.arange(0, config.block)[:, None]
    stores = config.stores(b, tile, rows, rows < length, problem.aux)
    for n in tl.static_range(len(stores)):
        tl.store(stores[n][0], stores[n][1], mask=stores[n][2])
