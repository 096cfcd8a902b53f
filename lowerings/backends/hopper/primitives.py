"""What the rendered kernels call: Gluon's version-dependent names, and rings of shared-memory buffers.

A ring is a pair of barrier arrays, `full` and `empty`, with one entry per stage. Its uses are numbered
from 0 over the whole life of a program. The loader does `acquire` and then fills the stage; each consumer
group does `ready`, reads, and does `release`.
"""

# mypy: ignore-errors
# Triton reads annotations on kernel parameters as its own types, so only constants carry one.

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
group_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@builtin
def add_out(descriptor, position, source, _semantic=None):
    """Add a tile of shared memory to global memory. Triton 3.6 has the operation but no name for it."""
    position = _semantic._convert_to_ir_values(position, require_i64=False)
    kind = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(kind, descriptor.handle, position, source.handle)


@builtin
def reinterpret(buffer, dtype, shape, layout, _semantic=None):
    method = getattr(buffer, "reinterpret", None) or buffer._reinterpret
    return method(dtype, shape, layout, _semantic=_semantic)


@gluon.jit
def barriers(stages: gl.constexpr, arrivals: gl.constexpr):
    array = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(stages):
        mbarrier.init(array.index(stage), count=arrivals)
    return array


@gluon.jit
def new_ring(stages: gl.constexpr, consumers: gl.constexpr):
    return barriers(stages, 1), barriers(stages, consumers)


@gluon.jit
def stage_of(array, use):
    """The entry of a per-stage array that belongs to one use."""
    return array.index((use.to(gl.uint32) % array.shape[0]).to(gl.int32))


@gluon.jit
def await_use(array, use):
    """Wait for the barrier of one use. A fresh barrier counts as having completed the use before its first."""
    mbarrier.wait(stage_of(array, use), ((use.to(gl.uint32) // array.shape[0]) & 1).to(gl.int32))


@gluon.jit
def acquire(ring, use):
    """Wait until a stage is free, and return the barrier that will announce its contents."""
    await_use(ring[1], use + ring[1].shape[0])
    return stage_of(ring[0], use)


@gluon.jit
def ready(ring, use):
    await_use(ring[0], use)


@gluon.jit
def release(ring, use):
    mbarrier.arrive(stage_of(ring[1], use))


@gluon.jit
def new_words(count: gl.constexpr):
    """Integers that the loader passes to the consumers."""
    return gl.allocate_shared_memory(gl.int32, [count, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def put(word, value):
    word.store(gl.full([1], value, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])))


@gluon.jit
def get(word):
    return uniform(gl.max(word.load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0))


@gluon.jit
def uniform(value):
    """The same integer. ptxas takes it for a new one on which all lanes agree, and keeps it in a uniform register."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], gl.int32, True, 1)


@gluon.jit
def stage_out(buffer, values, pending: gl.constexpr = 0):
    """Put registers where TMA can read them, once at most `pending` of the group's copies are left."""
    tma.store_wait(pending)
    group_barrier()
    buffer.store(values)
    fence_async_shared()


@gluon.jit
def to_half(values, dtype: gl.constexpr):
    """Round pairs with one instruction. Given a plain cast, LLVM moves selects behind it at a high price."""
    if dtype == gl.bfloat16:
        return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [values], gl.bfloat16, True, 2)
    else:
        return gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [values], gl.float16, True, 2)


@gluon.constexpr_function
def _in_fours(width):
    """An accumulator's layout, but with four neighbouring columns in each thread where that has two."""
    columns = [[0, 1 << bit] for bit in range(width.bit_length() - 1)]
    registers, lanes = [*columns[:2], [8, 0], *columns[4:]], [columns[3], columns[2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def with_whole_vectors(values):
    """The same 16-bit tile, after shuffles that let stores fill whole sectors. Longer runs would take shared memory."""
    return gl.convert_layout(values, _in_fours(values.shape[1]))


@gluon.jit
def pinned(values):
    """The same floats. LLVM cannot move what is computed from them above this point."""
    return gl.inline_asm_elementwise("mov.f32 $0, $1;", "=f,f", [values], gl.float32, False, 1)


@gluon.jit
def moving_zero(step):
    """0, as far as the compiler can tell a new value at each step. Addresses that it hoists out of a loop spill."""
    return step >> 31
