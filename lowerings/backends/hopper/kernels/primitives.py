"""Gluon's version-dependent names, and pieces of PTX that steer LLVM and ptxas."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma

copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
warpgroup_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@builtin
def add_out(descriptor: Any, position: Any, source: Any, _semantic: Any = None) -> None:
    """Add a tile of shared memory to global memory. Triton 3.6 has the operation but no name for it."""
    position = _semantic._convert_to_ir_values(position, require_i64=False)
    kind = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(kind, descriptor.handle, position, source.handle)


@builtin
def reinterpret(buffer: Any, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    method = getattr(buffer, "reinterpret", None) or buffer._reinterpret
    return method(dtype, shape, layout, _semantic=_semantic)


@builtin
def specialize(
    config: Any, consume: Any, produce: Any, arguments: Any, _semantic: Any = None, _generator: Any = None
) -> None:
    """Runs `consume(*arguments, warpgroup)` in each consumer warpgroup, and `produce(*arguments)` in one more warp."""
    config = config.value
    workers = config.warpgroups.value - 1  # the first warpgroup is the CTA's own
    consumers = [(consume, gl.tuple([*arguments, gl.constexpr(number)])) for number in range(workers + 1)]
    registers = [config.consumer_registers.value] * workers + [config.producer_registers.value]
    partitions = [*consumers, (produce, arguments)]
    gl.warp_specialize(partitions, [4] * workers + [1], registers, _semantic=_semantic, _generator=_generator)


@gluon.jit
def uniform(value: gl.tensor) -> gl.tensor:
    """The same integer. ptxas takes it for a new one on which all lanes agree, and keeps it in a uniform register."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], gl.int32, True, 1)


@gluon.jit
def stage_out(buffer: gl.shared_memory_descriptor, values: gl.tensor, pending: gl.constexpr = 0) -> None:
    """Put registers where TMA can read them, once at most `pending` of the warpgroup's copies are left."""
    tma.store_wait(pending)
    warpgroup_barrier()
    buffer.store(values)
    fence_async_shared()


@gluon.jit
def to_half(values: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round pairs with one instruction. Given a plain cast, LLVM moves selects behind it at a high price."""
    if values.dtype == dtype:
        return values
    elif dtype == gl.bfloat16:
        return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [values], gl.bfloat16, True, 2)
    else:
        return gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [values], gl.float16, True, 2)


@gluon.constexpr_function
def accumulator(columns: int) -> object:
    """The layout of a warpgroup's product of 64 rows."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def left_factor(columns: int) -> object:
    """The layout of the registers that such a product takes."""
    return gl.DotOperandLayout(operand_index=0, parent=accumulator(columns), k_width=2)


@gluon.jit
def start_row_products(left: gl.tuple, right: gl.tuple) -> gl.base_value:
    """Starts `left @ right.T`, of two tiles in shared memory that are cut into the same chunks of columns."""
    count: gl.constexpr = right[0].shape[0]
    total = gl.zeros([64, count], gl.float32, accumulator(count))
    for n in gl.static_range(len(left)):
        total = warpgroup_mma(left[n], right[n].permute((1, 0)), total, use_acc=n > 0, is_async=True)
    return total


@builtin
def rows_of(layout: Any, _semantic: Any = None) -> Any:
    """The numbers of a tile's 64 rows."""
    return gl.arange(0, 64, gl.SliceLayout(1, layout), _semantic=_semantic)


@builtin
def columns_of(layout: Any, count: Any, _semantic: Any = None) -> Any:
    return gl.arange(0, count, gl.SliceLayout(0, layout), _semantic=_semantic)


@gluon.constexpr_function
def _in_fours(width: int) -> object:
    """An accumulator's layout, but with four neighbouring columns in each thread where that has two."""
    columns = [[0, 1 << bit] for bit in range(width.bit_length() - 1)]
    registers, lanes = [*columns[:2], [8, 0], *columns[4:]], [columns[3], columns[2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def with_whole_vectors(values: gl.tensor) -> gl.tensor:
    """The same 16-bit tile, after shuffles that let stores fill whole sectors. Longer runs would take shared memory."""
    return gl.convert_layout(values, _in_fours(values.shape[1]))


@gluon.jit
def prefetch(pointers: gl.tensor) -> None:
    """Asks for their cache lines to be brought into L2."""
    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], gl.int32, False, 1)


@gluon.jit
def pinned(values: gl.tensor) -> gl.tensor:
    """The same floats. LLVM cannot move what is computed from them above this point."""
    return gl.inline_asm_elementwise("mov.f32 $0, $1;", "=f,f", [values], gl.float32, False, 1)


@gluon.jit
def pinned_position(position: gl.tensor, branch: gl.constexpr) -> gl.tensor:
    """The same integer. What is computed from it stays in its branch, though another branch computes the same."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1; // " + branch, "=r,r", [position], gl.int32, False, 1)


@gluon.jit
def moving_zero(step: gl.tensor) -> gl.tensor:
    """0, as far as the compiler can tell a new value at each step. Addresses that it hoists out of a loop spill."""
    return step >> 31
