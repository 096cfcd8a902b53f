"""The Hopper kernels, as generated. After a change that is meant, run with `EXPECTTEST_ACCEPT=1`."""

import pytest

from tests.golden.lowered import launches, plan_of, source

expecttest = pytest.importorskip("expecttest")


def test_forward_plan():
    text = launches(plan_of("forward", "hopper"))
    expecttest.assert_expected_inline(text, """\
NEXT = workspace[1]
TAINT = workspace[B0 * B1, NQ]
launch attention_zeros[1]
    BUFFER0: *fp32 = NEXT, BUFFER0_SIZE: i64 = 1
launch hopper_forward[min((NQ + 127) // 128 * (B0 * B1), 132)]
    Q: tma<bf16[64, 128]> = Q[B0, B1, NQ, 128], K: tma<bf16[128, 128]> = K[B0, B1, NK, 128],
    V: tma<bf16[128, 128]> = V[B0, B1, NK, 128], OUT: tma<bf16[64, 128]> = OUT[B0, B1, NQ, 128],
    KEPT: tma<fp32[64, 64]> = KEPT[B0, B1, NQ, 128], TAINT: *fp32, MAX: *fp32, SUM: *fp32, NEXT: *i32, NQ: i32, NK: i32,
    LOW: i32 = -NQ, HIGH: i32 = max(min(NK, 0), -NQ), B0: i32, B1: i32, PROBES: i32 = 0,
    ITEMS: i32 = (NQ + 127) // 128 * (B0 * B1), TILES: i32 = (NQ + 127) // 128, POSITIONS: i32 = B0 * B1,
    SECTION: i32 = min(B0 * B1, (132 + ((NQ + 127) // 128 - 1)) // ((NQ + 127) // 128))
launch attention_forward_fixup[132]
    K: *bf16, KEPT: *fp32, MAX: *fp32, OUT: *bf16, Q: *bf16, SUM: *fp32, TAINT: *fp32, V: *bf16, B1: i32,
    EACH_I: i32 = (B0 * B1 * ((NQ + 127) // 128) + 131) // 132, K_s0: i32, K_s1: i32, K_s2: i32, K_s3: constexpr = 1,
    NK: i32, NQ: i32, OUT_s0: i32, OUT_s1: i32, OUT_s2: i32, OUT_s3: constexpr = 1, PROBES: i32 = 0, Q_s0: i32,
    Q_s1: i32, Q_s2: i32, Q_s3: constexpr = 1, TILES_I: i32 = B0 * B1 * ((NQ + 127) // 128), V_s0: i32, V_s1: i32,
    V_s2: i32, V_s3: constexpr = 1""")


def test_backward_plan():
    text = launches(plan_of("backward", "hopper"))
    expecttest.assert_expected_inline(text, """\
DQ32 = workspace[B0 * B1, NQ, 128], or in KEPT
NEXT = workspace[1]
ROWS = workspace[5, B0 * B1, (NQ + 127) // 128 * 128]
launch attention_backward_queries_preprocess[B0 * B1 * ((NQ + 31) // 32)]
    DO: *bf16, DQ32: *fp32, K: *bf16, KEPT: *fp32, MAX: *fp32, NEXT: *fp32, Q: *bf16, ROWS: *fp32, SUM: *fp32, V: *bf16,
    B1: i32, DO_s0: i32, DO_s1: i32, DO_s2: i32, DO_s3: constexpr = 1, DQ32_s0: i32 = 128, K_s0: i32, K_s1: i32,
    NQ: i32, PLANE: i64 = B0 * B1 * ((NQ + 127) // 128 * 128), POSITIONS: i32 = B0 * B1, Q_s0: i32, Q_s1: i32,
    SECTION: i32 = 16, V_s0: i32, V_s1: i32
launch hopper_backward[min((NK + 127) // 128 * (B0 * B1), 132)]
    Q: tma<bf16[64, 128]> = Q[B0, B1, NQ, 128], DO: tma<bf16[64, 128]> = DO[B0, B1, NQ, 128],
    K: tma<bf16[128, 128]> = K[B0, B1, NK, 128], V: tma<bf16[128, 128]> = V[B0, B1, NK, 128],
    ROWS: tma<fp32[64]> = ROWS[5, B0 * B1, (NQ + 127) // 128 * 128], DQ32: tma<fp32[64, 64]> = DQ32[B0 * B1, NQ, 128],
    DK: tma<bf16[64, 128]> = DK[B0, B1, NK, 128], DV: tma<bf16[64, 128]> = DV[B0, B1, NK, 128], NEXT: *i32, NQ: i32,
    NK: i32, LOW: i32 = -NQ, HIGH: i32 = max(min(NK, 0), -NQ), B0: i32, B1: i32, SHARE: i32 = 1,
    ITEMS: i32 = (NK + 127) // 128 * (B0 * B1), TILES: i32 = (NK + 127) // 128, POSITIONS: i32 = B0 * B1,
    SECTION: i32 = min(B0 * B1, (264 + ((NK + 127) // 128 - 1)) // ((NK + 127) // 128))
launch hopper_postprocess[B0 * B1 * ((NQ + 31) // 32)]
    DQ: *bf16, DQ32: *fp32, DQ_n0: i32 = B0, DQ_n1: i32 = B1, DQ_n2: i32 = NQ, DQ_s0: i32, DQ_s1: i32, DQ_s2: i32,
    LENGTH: i32 = NQ
launch attention_backward_fixup[132]
    DK: *bf16, DO: *bf16, DQ: *bf16, DV: *bf16, K: *bf16, MAX: *fp32, Q: *bf16, ROWS: *fp32, SUM: *fp32, V: *bf16,
    B1: i32, DK_s0: i32, DK_s1: i32, DK_s2: i32, DK_s3: constexpr = 1, DO_s0: i32, DO_s1: i32, DO_s2: i32,
    DO_s3: constexpr = 1, DQ_s0: i32, DQ_s1: i32, DQ_s2: i32, DQ_s3: constexpr = 1, DV_s0: i32, DV_s1: i32, DV_s2: i32,
    DV_s3: constexpr = 1, EACH_I: i32 = (B0 * B1 * ((NQ + 127) // 128) + 131) // 132,
    EACH_J: i32 = (B0 * B1 * ((NK + 127) // 128) + 131) // 132, K_s0: i32, K_s1: i32, K_s2: i32, K_s3: constexpr = 1,
    NK: i32, NQ: i32, PLANE: i64 = B0 * B1 * ((NQ + 127) // 128 * 128), Q_s0: i32, Q_s1: i32, Q_s2: i32,
    Q_s3: constexpr = 1, SHARED: i32 = 1, SPLITS: i32 = 1, TILES_I: i32 = B0 * B1 * ((NQ + 127) // 128),
    TILES_J: i32 = B0 * B1 * ((NK + 127) // 128), V_s0: i32, V_s1: i32, V_s2: i32, V_s3: constexpr = 1""")


def test_forward():
    text = source(plan_of("forward", "hopper"), "hopper_forward")
    expecttest.assert_expected_inline(text, """\
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared, mbarrier, tma, warpgroup_mma, warpgroup_mma_wait,
)
from inductor_ext.lowerings.backends.hopper.primitives import (
    acquire, add_out, await_use, barriers, copy_in, copy_out, get, group_barrier, moving_zero, new_ring, new_words,
    pinned, put, ready, reinterpret, release, stage_of, stage_out, to_half, uniform, with_whole_vectors,
)
SCORES = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 16]))
OUTPUT = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 16]))
WEIGHTS = gl.constexpr(gl.DotOperandLayout(operand_index=0, parent=OUTPUT.value, k_width=2))
LANES = gl.constexpr(gl.DistributedLinearLayout(
    [[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4]
))
@gluon.jit
def lane_sums(p):
    \"\"\"Each lane's share of a row's sum. The four lanes of a row are added up once, at the end.\"\"\"
    sums = gl.sum(gl.sum(p.reshape([64, 16, 4, 2]), 1), 2)
    return gl.convert_layout(sums, LANES, assert_trivial=True)
@gluon.jit
def row_maxima(x):
    \"\"\"In four independent chains for each thread.\"\"\"
    maxima = gl.max(gl.max(x.reshape([64, 16, 8]), 1), 1)
    return gl.convert_layout(maxima, gl.SliceLayout(1, SCORES), assert_trivial=True)
@gluon.jit
def load(Q, K, V, OUT, KEPT, TAINT, MAX, SUM, NEXT, NQ, NK, LOW, HIGH, B0, B1, PROBES, ITEMS, TILES, POSITIONS, SECTION, tickets, ticket_ring, starts, fetch_ring, queries, keys, values, outputs, kept_outputs, query_ring, key_ring, value_ring):
    item = gl.program_id(0)
    ticket = 0
    step = 0
    fetched = 0
    while item < ITEMS:
        left = (ITEMS - 1 - item).to(gl.uint32)
        section = left // (SECTION * TILES).to(gl.uint32)
        left -= section * (SECTION * TILES).to(gl.uint32)
        section *= SECTION.to(gl.uint32)
        size = gl.minimum(SECTION.to(gl.uint32), POSITIONS.to(gl.uint32) - section)
        rank = (left // size).to(gl.int32)
        position = section + left % size
        size = B1.to(gl.uint32)
        b1 = (position % size).to(gl.int32)
        position //= size
        size = B0.to(gl.uint32)
        b0 = (position % size).to(gl.int32)
        position //= size
        tile = rank
        i0 = tile * 128
        first = gl.maximum(i0 + LOW, 0) // 128
        stop = gl.minimum(gl.minimum(i0 + 128, NQ) + HIGH, NK)
        count = gl.maximum((gl.maximum(stop, 0) + 127) // 128 - first, 0)
        posted = acquire(ticket_ring, ticket)
        put(tickets.index((ticket & 1) * 5 + 0), tile)
        put(tickets.index((ticket & 1) * 5 + 1), first)
        put(tickets.index((ticket & 1) * 5 + 2), count)
        put(tickets.index((ticket & 1) * 5 + 3), b0)
        put(tickets.index((ticket & 1) * 5 + 4), b1)
        mbarrier.arrive(posted)
        arrived = acquire(query_ring, ticket)
        mbarrier.expect(arrived, 32768)
        copy_in(Q, [gl.minimum(b0, Q.shape[0] - 1), gl.minimum(b1, Q.shape[1] - 1), i0 + 0, 0], arrived,
                queries.index(ticket % 2 * 2 + 0))
        copy_in(Q, [gl.minimum(b0, Q.shape[0] - 1), gl.minimum(b1, Q.shape[1] - 1), i0 + 64, 0], arrived,
                queries.index(ticket % 2 * 2 + 1))
        for n in range(count):
            j0 = (first + n) * 128
            arrived = acquire(key_ring, step)
            mbarrier.expect(arrived, 32768)
            copy_in(K, [gl.minimum(b0, K.shape[0] - 1), gl.minimum(b1, K.shape[1] - 1), j0, 0], arrived, stage_of(keys, step))
            arrived = acquire(value_ring, step)
            mbarrier.expect(arrived, 32768)
            copy_in(V, [gl.minimum(b0, V.shape[0] - 1), gl.minimum(b1, V.shape[1] - 1), j0, 0], arrived, stage_of(values, step))
            step += 1
        ticket += 1
        if ITEMS > gl.num_programs(0):
            item = gl.atomic_add(NEXT, 1, sem="relaxed")
        item += gl.num_programs(0)
    posted = acquire(ticket_ring, ticket)
    put(tickets.index((ticket & 1) * 5 + 0), -1)
    mbarrier.arrive(posted)
@gluon.jit
def consume(Q, K, V, OUT, KEPT, TAINT, MAX, SUM, NEXT, NQ, NK, LOW, HIGH, B0, B1, PROBES, ITEMS, TILES, POSITIONS, SECTION, tickets, ticket_ring, starts, fetch_ring, queries, keys, values, outputs, kept_outputs, query_ring, key_ring, value_ring, GROUP: gl.constexpr):
    \"\"\"Attend with 64 queries of each tile.\"\"\"
    no_scores = gl.zeros([64, 128], gl.float32, SCORES)
    ticket = 0
    step = 0
    fetched = 0
    ready(ticket_ring, ticket)
    tile = get(tickets.index((ticket & 1) * 5))
    while tile >= 0:
        first = get(tickets.index((ticket & 1) * 5 + 1))
        count = get(tickets.index((ticket & 1) * 5 + 2))
        b0 = get(tickets.index((ticket & 1) * 5 + 3))
        b1 = get(tickets.index((ticket & 1) * 5 + 4))
        release(ticket_ring, ticket)
        bi = (b0) * B1 + b1
        i0 = tile * 128 + 64 * GROUP
        i = (i0 + gl.arange(0, 64, gl.SliceLayout(1, SCORES)))[:, None]
        own_first = gl.maximum(i0 + LOW, 0) // 128
        stop = gl.minimum(gl.minimum(i0 + 64, NQ) + HIGH, NK)
        own_count = gl.maximum((gl.maximum(stop, 0) + 127) // 128 - own_first, 0)
        own_count = gl.where(i0 < NQ, own_count, 0)
        lead = gl.where(own_count > 0, own_first - first, 0)
        for n in range(0, lead):
            ready(key_ring, step)
            release(key_ring, step)
            ready(value_ring, step)
            release(value_ring, step)
            step += 1
        m = gl.full([64], -1477.0, gl.float32, gl.SliceLayout(1, SCORES))
        sums = gl.zeros([64, 4], gl.float32, LANES)
        exact_sums = sums
        acc = gl.zeros([64, 128], gl.float32, OUTPUT)
        q = queries.index(ticket % 2 * 2 + GROUP)
        ready(query_ring, ticket)
        if own_count > 0:
            ready(key_ring, step)
            scores = warpgroup_mma(q, stage_of(keys, step).permute((1, 0)), no_scores, use_acc=False, is_async=True)
            s = warpgroup_mma_wait(0, deps=[scores])
            j0 = (own_first + 0) * 128
            release(key_ring, step)
            j = (j0 + gl.arange(0, 128, gl.SliceLayout(0, SCORES)))[None, :]
            if (j0 - i0 < LOW + 63) | (j0 - i0 > HIGH - 127):
                _1 = float("-inf")
                _2 = gl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _1, s], dtype=gl.float32, is_pure=True, pack=1)
                x = _2
                factor = gl.to_tensor(0.12751743082459868).to(gl.float32)
                top = gl.maximum(m, row_maxima(x) * factor)
            else:
                x = s
                factor = gl.to_tensor(0.12751743082459868).to(gl.float32)
                top = gl.maximum(m, row_maxima(x) * factor)
            p = gl.exp2(gl.fma(x, factor, top[:, None] * -1.0))
            rounded, counted = gl.inline_asm_elementwise(
                "cvt.rn.bf16x2.f32 $0, $4, $3; shl.b32 $1, $0, 16; and.b32 $2, $0, 0xffff0000;", "=r,=f,=f,f,f", [p], (gl.bfloat16, gl.float32), True, 2
            )
            shrink = gl.exp2(m - top)
            m = top
            sums = sums * gl.convert_layout(shrink, gl.SliceLayout(1, LANES))[:, None] + lane_sums(counted)
            weights = gl.convert_layout(rounded, WEIGHTS)
            step += 1
            for n in range(1, own_count):
                ready(key_ring, step)
                scores = warpgroup_mma(q, stage_of(keys, step).permute((1, 0)), no_scores, use_acc=False, is_async=True)
                acc = acc * gl.convert_layout(pinned(shrink), gl.SliceLayout(1, OUTPUT))[:, None]
                ready(value_ring, step - 1)
                mixed = warpgroup_mma(weights, stage_of(values, step - 1), acc, is_async=True)
                s = warpgroup_mma_wait(1, deps=[scores])
                j0 = (own_first + n) * 128
                release(key_ring, step)
                j = (j0 + gl.arange(0, 128, gl.SliceLayout(0, SCORES)))[None, :]
                if (j0 - i0 < LOW + 63) | (j0 - i0 > HIGH - 127):
                    _3 = float("-inf")
                    _4 = gl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _3, s], dtype=gl.float32, is_pure=True, pack=1)
                    x = _4
                    factor = gl.to_tensor(0.12751743082459868).to(gl.float32)
                    top = gl.maximum(m, row_maxima(x) * factor)
                else:
                    x = s
                    factor = gl.to_tensor(0.12751743082459868).to(gl.float32)
                    top = gl.maximum(m, row_maxima(x) * factor)
                p = gl.exp2(gl.fma(x, factor, top[:, None] * -1.0))
                rounded, counted = gl.inline_asm_elementwise(
                    "cvt.rn.bf16x2.f32 $0, $4, $3; shl.b32 $1, $0, 16; and.b32 $2, $0, 0xffff0000;", "=r,=f,=f,f,f", [p], (gl.bfloat16, gl.float32), True, 2
                )
                shrink = gl.exp2(m - top)
                m = top
                sums = sums * gl.convert_layout(shrink, gl.SliceLayout(1, LANES))[:, None] + lane_sums(counted)
                ready(value_ring, step - 1)  # long true, but ptxas cannot lift the next wait over it and the softmax
                acc, weights = warpgroup_mma_wait(0, deps=[mixed, weights])
                release(value_ring, step - 1)
                weights = gl.convert_layout(rounded, WEIGHTS)
                step += 1
            acc = acc * gl.convert_layout(pinned(shrink), gl.SliceLayout(1, OUTPUT))[:, None]
            ready(value_ring, step - 1)
            mixed = warpgroup_mma(weights, stage_of(values, step - 1), acc, is_async=True)
            release(query_ring, ticket)
            acc, weights = warpgroup_mma_wait(0, deps=[mixed, weights])
            release(value_ring, step - 1)
        else:
            release(query_ring, ticket)
        for n in range(lead + own_count, count):
            ready(key_ring, step)
            release(key_ring, step)
            ready(value_ring, step)
            release(value_ring, step)
            step += 1
        total = gl.convert_layout(gl.sum(sums, 1), gl.SliceLayout(1, SCORES))
        total += gl.convert_layout(gl.sum(acc * 0.0, 1), gl.SliceLayout(1, SCORES))  # a NaN makes the row hard
        exact_total = gl.convert_layout(gl.sum(exact_sums, 1), gl.SliceLayout(1, SCORES))
        scale = 1.0 / total
        out = acc * gl.convert_layout(scale, gl.SliceLayout(1, OUTPUT))[:, None]
        first_row = bi.to(gl.int64) * NQ + i0
        own_rows = gl.arange(0, 64, gl.SliceLayout(1, OUTPUT))
        stage_out(outputs.index(GROUP), out.to(gl.bfloat16), 0)
        copy_out(OUT, [gl.minimum(b0, OUT.shape[0] - 1), gl.minimum(b1, OUT.shape[1] - 1), i0, 0], outputs.index(GROUP))
        offsets = gl.arange(0, 64, gl.SliceLayout(1, SCORES))
        gl.store(MAX + first_row + offsets, m, mask=offsets < NQ - i0)
        gl.store(SUM + first_row + offsets, total, mask=offsets < NQ - i0)
        sign = gl.where(m < 23637.0, total, float("nan"))
        gl.store(TAINT + first_row + bi.to(gl.int64) * PROBES + offsets, sign, mask=offsets < NQ - i0)
        staged = reinterpret(outputs.index(GROUP), gl.float32, [64, 64], gl.NVMMASharedLayout(128, 32, 2))
        left, right = gl.split(out.reshape([64, 2, 64]).permute((0, 2, 1)))
        stage_out(staged, left)
        copy_out(KEPT, [gl.minimum(b0, KEPT.shape[0] - 1), gl.minimum(b1, KEPT.shape[1] - 1), i0, 0], staged)
        stage_out(staged, right)
        copy_out(KEPT, [gl.minimum(b0, KEPT.shape[0] - 1), gl.minimum(b1, KEPT.shape[1] - 1), i0, 64], staged)
        ticket += 1
        ready(ticket_ring, ticket)
        tile = get(tickets.index((ticket & 1) * 5))
    tma.store_wait(0)
@gluon.jit
def hopper_forward(Q, K, V, OUT, KEPT, TAINT, MAX, SUM, NEXT, NQ, NK, LOW, HIGH, B0, B1, PROBES, ITEMS, TILES, POSITIONS, SECTION):
    queries = gl.allocate_shared_memory(gl.bfloat16, [4, 64, 128], gl.NVMMASharedLayout(128, 16, 2))
    keys = gl.allocate_shared_memory(gl.bfloat16, [2, 128, 128], gl.NVMMASharedLayout(128, 16, 2))
    values = gl.allocate_shared_memory(gl.bfloat16, [2, 128, 128], gl.NVMMASharedLayout(128, 16, 2))
    outputs = gl.allocate_shared_memory(gl.bfloat16, [2, 64, 128], gl.NVMMASharedLayout(128, 16, 2))
    kept_outputs = 0
    tickets = new_words(10)
    ticket_ring = new_ring(2, 2)
    starts = new_words(2)
    fetch_ring = 0
    query_ring = new_ring(2, 2)
    key_ring = new_ring(2, 2)
    value_ring = new_ring(2, 2)
    gl.warp_specialize(
        [
            (consume, (Q, K, V, OUT, KEPT, TAINT, MAX, SUM, NEXT, NQ, NK, LOW, HIGH, B0, B1, PROBES, ITEMS, TILES, POSITIONS, SECTION, tickets, ticket_ring, starts, fetch_ring, queries, keys, values, outputs, kept_outputs, query_ring, key_ring, value_ring, 0)),
            (consume, (Q, K, V, OUT, KEPT, TAINT, MAX, SUM, NEXT, NQ, NK, LOW, HIGH, B0, B1, PROBES, ITEMS, TILES, POSITIONS, SECTION, tickets, ticket_ring, starts, fetch_ring, queries, keys, values, outputs, kept_outputs, query_ring, key_ring, value_ring, 1)),
            (load, (Q, K, V, OUT, KEPT, TAINT, MAX, SUM, NEXT, NQ, NK, LOW, HIGH, B0, B1, PROBES, ITEMS, TILES, POSITIONS, SECTION, tickets, ticket_ring, starts, fetch_ring, queries, keys, values, outputs, kept_outputs, query_ring, key_ring, value_ring)),
        ],
        [4, 1],
        [232, 40],
    )
""")


def test_backward():
    text = source(plan_of("backward", "hopper"), "hopper_backward")
    expecttest.assert_expected_inline(text, """\
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared, mbarrier, tma, warpgroup_mma, warpgroup_mma_wait,
)
from inductor_ext.lowerings.backends.hopper.primitives import (
    acquire, add_out, await_use, barriers, copy_in, copy_out, get, group_barrier, moving_zero, new_ring, new_words,
    pinned, put, ready, reinterpret, release, stage_of, stage_out, to_half, uniform, with_whole_vectors,
)
SCORES = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 64, 16]))
OUTPUT = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 16]))
OPERAND = gl.constexpr(gl.DotOperandLayout(operand_index=0, parent=OUTPUT.value, k_width=2))
QUERY_PART = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 64, 16]))
@gluon.jit
def load(Q, DO, K, V, ROWS, DQ32, DK, DV, NEXT, NQ, NK, LOW, HIGH, B0, B1, SHARE, ITEMS, TILES, POSITIONS, SECTION, tickets, ticket_ring, starts, fetch_ring, keys, values, queries, upstream, shifts, deltas, exchange, staging, pairs, key_ring, query_ring, exchanged):
    item = gl.program_id(0)
    ticket = 0
    loaded = 0
    step = 0
    fetched = 0
    while item < ITEMS:
        left = (ITEMS - 1 - item).to(gl.uint32)
        section = left // (SECTION * TILES).to(gl.uint32)
        left -= section * (SECTION * TILES).to(gl.uint32)
        section *= SECTION.to(gl.uint32)
        size = gl.minimum(SECTION.to(gl.uint32), POSITIONS.to(gl.uint32) - section)
        rank = (left // size).to(gl.int32)
        position = section + left % size
        size = B1.to(gl.uint32)
        b1 = (position % size).to(gl.int32)
        position //= size
        size = B0.to(gl.uint32)
        b0 = (position % size).to(gl.int32)
        position //= size
        tile = TILES - 1 - rank
        j0 = tile * 128
        first = gl.maximum(j0 + -HIGH, 0) // 64
        stop = gl.minimum(gl.minimum(j0 + 128, NK) + -LOW, NQ)
        count = gl.maximum((gl.maximum(stop, 0) + 63) // 64 - first, 0)
        posted = acquire(ticket_ring, ticket)
        put(tickets.index((ticket & 1) * 5 + 0), tile)
        put(tickets.index((ticket & 1) * 5 + 1), first)
        put(tickets.index((ticket & 1) * 5 + 2), count)
        put(tickets.index((ticket & 1) * 5 + 3), b0)
        put(tickets.index((ticket & 1) * 5 + 4), b1)
        mbarrier.arrive(posted)
        if count > 0:
            arrived = acquire(key_ring, loaded)
            mbarrier.expect(arrived, 65536)
            copy_in(K, [gl.minimum(b0, K.shape[0] - 1), gl.minimum(b1, K.shape[1] - 1), j0, 0], arrived, stage_of(keys, loaded))
            copy_in(V, [gl.minimum(b0, V.shape[0] - 1), gl.minimum(b1, V.shape[1] - 1), j0, 0], arrived, stage_of(values, loaded))
            loaded += 1
        for _ in gl.static_range(1):
            bi = (b0) * B1 + b1
            for n in range(count):
                i0 = (first + n) * 64
                filled = acquire(query_ring, step)
                mbarrier.expect(filled, 33280)
                copy_in(Q, [gl.minimum(b0, Q.shape[0] - 1), gl.minimum(b1, Q.shape[1] - 1), i0, 0], filled, stage_of(queries, step))
                copy_in(ROWS, [0, bi, i0], filled, stage_of(shifts, step))
                copy_in(ROWS, [1, bi, i0], filled, stage_of(deltas, step))
                copy_in(DO, [gl.minimum(b0, DO.shape[0] - 1), gl.minimum(b1, DO.shape[1] - 1), i0, 0], filled, stage_of(upstream, step))
                step += 1
        ticket += 1
        if ITEMS > gl.num_programs(0):
            item = gl.atomic_add(NEXT, 1, sem="relaxed")
        item += gl.num_programs(0)
    posted = acquire(ticket_ring, ticket)
    put(tickets.index((ticket & 1) * 5 + 0), -1)
    mbarrier.arrive(posted)
@gluon.jit
def consume(Q, DO, K, V, ROWS, DQ32, DK, DV, NEXT, NQ, NK, LOW, HIGH, B0, B1, SHARE, ITEMS, TILES, POSITIONS, SECTION, tickets, ticket_ring, starts, fetch_ring, keys, values, queries, upstream, shifts, deltas, exchange, staging, pairs, key_ring, query_ring, exchanged, GROUP: gl.constexpr):
    \"\"\"Own 64 keys of each tile. The groups swap their score gradients, and each works out half of a step's dQ.\"\"\"
    no_scores = gl.zeros([64, 64], gl.float32, SCORES)
    no_dq = gl.zeros([64, 64], gl.float32, QUERY_PART)
    ticket = 0
    loaded = 0
    step = 0
    fetched = 0
    ready(ticket_ring, ticket)
    tile = get(tickets.index((ticket & 1) * 5))
    while tile >= 0:
        first = get(tickets.index((ticket & 1) * 5 + 1))
        count = get(tickets.index((ticket & 1) * 5 + 2))
        b0 = get(tickets.index((ticket & 1) * 5 + 3))
        b1 = get(tickets.index((ticket & 1) * 5 + 4))
        release(ticket_ring, ticket)
        j0 = tile * 128 + 64 * GROUP
        j = (j0 + gl.arange(0, 64, gl.SliceLayout(1, SCORES)))[:, None]
        dk = gl.zeros([64, 128], gl.float32, OUTPUT)
        dv = gl.zeros([64, 128], gl.float32, OUTPUT)
        if count > 0:
            ready(key_ring, loaded)
        for _ in gl.static_range(1):
            bi = (b0) * B1 + b1
            for n in range(count):
                stage = loaded % 1 + moving_zero(step)
                all_keys = keys.index(stage)
                own_keys = all_keys.slice(64 * GROUP, 64)
                own_values = values.index(stage).slice(64 * GROUP, 64)
                q = stage_of(queries, step)
                do = stage_of(upstream, step)
                ready(query_ring, step)
                scores = warpgroup_mma(own_keys, q.permute((1, 0)), no_scores, use_acc=False, is_async=True)
                weighed = warpgroup_mma(own_values, do.permute((1, 0)), no_scores, use_acc=False, is_async=True)
                i0 = (first + n) * 64
                i = (i0 + gl.arange(0, 64, gl.SliceLayout(0, SCORES)))[None, :]
                s = warpgroup_mma_wait(1, deps=[scores])
                if (j0 - i0 < LOW + 63) | (j0 - i0 > HIGH - 63):
                    _1 = float("-inf")
                    _2 = gl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _1, s], dtype=gl.float32, is_pure=True, pack=1)
                    x = _2
                    shift = stage_of(shifts, step).load(gl.SliceLayout(0, SCORES))[None, :]
                    p = pinned(gl.exp2(gl.fma(x, 0.12751743082459868, shift * -1.0)))
                    ready(query_ring, step)  # long true, but ptxas cannot lift the next wait over it
                    dp = warpgroup_mma_wait(0, deps=[weighed])
                    delta = stage_of(deltas, step).load(gl.SliceLayout(0, SCORES))[None, :]
                    pw = p
                    _3 = dp - delta
                    _4 = p * _3
                    ds = _4
                    weights = gl.convert_layout(to_half(pw, gl.bfloat16), OPERAND)
                    slopes = to_half(ds, gl.bfloat16)
                else:
                    x = s
                    shift = stage_of(shifts, step).load(gl.SliceLayout(0, SCORES))[None, :]
                    p = pinned(gl.exp2(gl.fma(x, 0.12751743082459868, shift * -1.0)))
                    ready(query_ring, step)  # long true, but ptxas cannot lift the next wait over it
                    dp = warpgroup_mma_wait(0, deps=[weighed])
                    delta = stage_of(deltas, step).load(gl.SliceLayout(0, SCORES))[None, :]
                    pw = p
                    _5 = dp - delta
                    _6 = p * _5
                    ds = _6
                    weights = gl.convert_layout(to_half(pw, gl.bfloat16), OPERAND)
                    slopes = to_half(ds, gl.bfloat16)
                own_slopes = gl.convert_layout(slopes, OPERAND)
                dv_sum = warpgroup_mma(weights, do, dv, is_async=True)
                # The other group left this buffer before it announced the last step, which we waited for.
                stage_of(exchange, step).slice(64 * GROUP, 64).store(slopes)
                fence_async_shared()
                mbarrier.arrive(stage_of(exchanged, step))
                await_use(exchanged, step)
                right = all_keys.slice(64 * GROUP, 64, 1)
                dq_sum = warpgroup_mma(stage_of(exchange, step).permute((1, 0)), right, no_dq, use_acc=False, is_async=True)
                dk_sum = warpgroup_mma(own_slopes, q, dk, is_async=True)
                dv, dq, weights = warpgroup_mma_wait(1, deps=[dv_sum, dq_sum, weights])
                stage_out(staging.index(GROUP + moving_zero(step)), dq, 0)
                add_out(DQ32, [bi, i0, 64 * GROUP], staging.index(GROUP))
                dk, own_slopes = warpgroup_mma_wait(0, deps=[dk_sum, own_slopes])
                release(query_ring, step)
                step += 1
        if count > 0:
            release(key_ring, loaded)
            loaded += 1
        parts = reinterpret(staging.index(GROUP), gl.bfloat16, [1, 64, 128], gl.NVMMASharedLayout(128, 16, 2))
        stage_out(parts.index(0), (dv * 1.0).to(gl.bfloat16), 0)
        copy_out(DV, [gl.minimum(b0, DV.shape[0] - 1), gl.minimum(b1, DV.shape[1] - 1), j0, 0], parts.index(0))
        parts = reinterpret(staging.index(GROUP), gl.bfloat16, [1, 64, 128], gl.NVMMASharedLayout(128, 16, 2))
        stage_out(parts.index(0), (dk * 0.08838834764831843).to(gl.bfloat16), 0)
        copy_out(DK, [gl.minimum(b0, DK.shape[0] - 1), gl.minimum(b1, DK.shape[1] - 1), j0, 0], parts.index(0))
        ticket += 1
        ready(ticket_ring, ticket)
        tile = get(tickets.index((ticket & 1) * 5))
    tma.store_wait(0)
@gluon.jit
def hopper_backward(Q, DO, K, V, ROWS, DQ32, DK, DV, NEXT, NQ, NK, LOW, HIGH, B0, B1, SHARE, ITEMS, TILES, POSITIONS, SECTION):
    exchange = gl.allocate_shared_memory(gl.bfloat16, [2, 128, 64], gl.NVMMASharedLayout(128, 16, 2))
    staging = gl.allocate_shared_memory(gl.float32, [2, 64, 64], gl.NVMMASharedLayout(128, 32, 2))
    pairs = 0
    keys = gl.allocate_shared_memory(gl.bfloat16, [1, 128, 128], gl.NVMMASharedLayout(128, 16, 2))
    values = gl.allocate_shared_memory(gl.bfloat16, [1, 128, 128], gl.NVMMASharedLayout(128, 16, 2))
    queries = gl.allocate_shared_memory(gl.bfloat16, [3, 64, 128], gl.NVMMASharedLayout(128, 16, 2))
    upstream = gl.allocate_shared_memory(gl.bfloat16, [3, 64, 128], gl.NVMMASharedLayout(128, 16, 2))
    shifts = gl.allocate_shared_memory(gl.float32, [3, 64], gl.NVMMASharedLayout(0, 32, 1))
    deltas = gl.allocate_shared_memory(gl.float32, [3, 64], gl.NVMMASharedLayout(0, 32, 1))
    key_ring = new_ring(1, 2)
    query_ring = new_ring(3, 2)
    tickets = new_words(10)
    ticket_ring = new_ring(2, 2)
    starts = new_words(3)
    fetch_ring = 0
    exchanged = barriers(2, 2)
    gl.warp_specialize(
        [
            (consume, (Q, DO, K, V, ROWS, DQ32, DK, DV, NEXT, NQ, NK, LOW, HIGH, B0, B1, SHARE, ITEMS, TILES, POSITIONS, SECTION, tickets, ticket_ring, starts, fetch_ring, keys, values, queries, upstream, shifts, deltas, exchange, staging, pairs, key_ring, query_ring, exchanged, 0)),
            (consume, (Q, DO, K, V, ROWS, DQ32, DK, DV, NEXT, NQ, NK, LOW, HIGH, B0, B1, SHARE, ITEMS, TILES, POSITIONS, SECTION, tickets, ticket_ring, starts, fetch_ring, keys, values, queries, upstream, shifts, deltas, exchange, staging, pairs, key_ring, query_ring, exchanged, 1)),
            (load, (Q, DO, K, V, ROWS, DQ32, DK, DV, NEXT, NQ, NK, LOW, HIGH, B0, B1, SHARE, ITEMS, TILES, POSITIONS, SECTION, tickets, ticket_ring, starts, fetch_ring, keys, values, queries, upstream, shifts, deltas, exchange, staging, pairs, key_ring, query_ring, exchanged)),
        ],
        [4, 1],
        [240, 24],
    )
""")


def test_backward_of_wide_heads():
    text = source(plan_of("backward", "hopper", width=256), "hopper_keys")
    expecttest.assert_expected_inline(text, """\
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared, mbarrier, tma, warpgroup_mma, warpgroup_mma_wait,
)
from inductor_ext.lowerings.backends.hopper.primitives import (
    acquire, add_out, await_use, barriers, copy_in, copy_out, get, group_barrier, moving_zero, new_ring, new_words,
    pinned, put, ready, reinterpret, release, stage_of, stage_out, to_half, uniform, with_whole_vectors,
)
SCORES = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 64, 16]))
KEY_SUM = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 256, 16]))
VALUE_SUM = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 256, 16]))
OPERAND = gl.constexpr(gl.DotOperandLayout(operand_index=0, parent=VALUE_SUM.value, k_width=2))
@gluon.jit
def load(Q, DO, K, V, ROWS, NEXT, DK, DV, NQ, NK, LOW, HIGH, B0, B1, SHARE, ITEMS, TILES, POSITIONS, SECTION, DK_s0, DK_s1, DK_s2, DV_s0, DV_s1, DV_s2, tickets, ticket_ring, starts, fetch_ring, keys, values, queries, upstream, shifts, deltas, products, slopes, key_ring, query_ring, upstream_ring, has_products, has_slopes):
    item = gl.program_id(0)
    ticket = 0
    loaded = 0
    step = 0
    fetched = 0
    while item < ITEMS:
        left = (ITEMS - 1 - item).to(gl.uint32)
        section = left // (SECTION * TILES).to(gl.uint32)
        left -= section * (SECTION * TILES).to(gl.uint32)
        section *= SECTION.to(gl.uint32)
        size = gl.minimum(SECTION.to(gl.uint32), POSITIONS.to(gl.uint32) - section)
        rank = (left // size).to(gl.int32)
        position = section + left % size
        size = B1.to(gl.uint32)
        b1 = (position % size).to(gl.int32)
        position //= size
        size = B0.to(gl.uint32)
        b0 = (position % size).to(gl.int32)
        position //= size
        tile = TILES - 1 - rank
        j0 = tile * 64
        first = gl.maximum(j0 + -HIGH, 0) // 64
        stop = gl.minimum(gl.minimum(j0 + 64, NK) + -LOW, NQ)
        count = gl.maximum((gl.maximum(stop, 0) + 63) // 64 - first, 0)
        posted = acquire(ticket_ring, ticket)
        put(tickets.index((ticket & 1) * 5 + 0), tile)
        put(tickets.index((ticket & 1) * 5 + 1), first)
        put(tickets.index((ticket & 1) * 5 + 2), count)
        put(tickets.index((ticket & 1) * 5 + 3), b0)
        put(tickets.index((ticket & 1) * 5 + 4), b1)
        mbarrier.arrive(posted)
        if count > 0:
            arrived = acquire(key_ring, loaded)
            mbarrier.expect(arrived, 65536)
            copy_in(K, [gl.minimum(b0, K.shape[0] - 1), gl.minimum(b1, K.shape[1] - 1), j0, 0], arrived, stage_of(keys, loaded))
            copy_in(V, [gl.minimum(b0, V.shape[0] - 1), gl.minimum(b1, V.shape[1] - 1), j0, 0], arrived, stage_of(values, loaded))
            loaded += 1
        for _ in gl.static_range(1):
            bi = (b0) * B1 + b1
            for n in range(count):
                i0 = (first + n) * 64
                filled = acquire(upstream_ring, step)
                mbarrier.expect(filled, 32768)
                copy_in(DO, [gl.minimum(b0, DO.shape[0] - 1), gl.minimum(b1, DO.shape[1] - 1), i0, 0], filled, stage_of(upstream, step))
                filled = acquire(query_ring, step)
                mbarrier.expect(filled, 33280)
                copy_in(Q, [gl.minimum(b0, Q.shape[0] - 1), gl.minimum(b1, Q.shape[1] - 1), i0, 0], filled, stage_of(queries, step))
                copy_in(ROWS, [0, bi, i0], filled, stage_of(shifts, step))
                copy_in(ROWS, [1, bi, i0], filled, stage_of(deltas, step))
                step += 1
        ticket += 1
        if ITEMS > gl.num_programs(0):
            item = gl.atomic_add(NEXT, 1, sem="relaxed")
        item += gl.num_programs(0)
    posted = acquire(ticket_ring, ticket)
    put(tickets.index((ticket & 1) * 5 + 0), -1)
    mbarrier.arrive(posted)
@gluon.jit
def sum_values(Q, DO, K, V, ROWS, NEXT, DK, DV, NQ, NK, LOW, HIGH, B0, B1, SHARE, ITEMS, TILES, POSITIONS, SECTION, DK_s0, DK_s1, DK_s2, DV_s0, DV_s1, DV_s2, tickets, ticket_ring, starts, fetch_ring, keys, values, queries, upstream, shifts, deltas, products, slopes, key_ring, query_ring, upstream_ring, has_products, has_slopes):
    no_scores = gl.zeros([64, 64], gl.float32, SCORES)
    ticket = 0
    loaded = 0
    step = 0
    fetched = 0
    ready(ticket_ring, ticket)
    tile = get(tickets.index((ticket & 1) * 5))
    while tile >= 0:
        first = get(tickets.index((ticket & 1) * 5 + 1))
        count = get(tickets.index((ticket & 1) * 5 + 2))
        b0 = get(tickets.index((ticket & 1) * 5 + 3))
        b1 = get(tickets.index((ticket & 1) * 5 + 4))
        release(ticket_ring, ticket)
        j0 = tile * 64
        j = (j0 + gl.arange(0, 64, gl.SliceLayout(1, SCORES)))[:, None]
        dv = gl.zeros([64, 256], gl.float32, VALUE_SUM)
        if count > 0:
            ready(key_ring, loaded)
        for _ in gl.static_range(1):
            bi = (b0) * B1 + b1
            for n in range(count):
                ready(query_ring, step)
                right = stage_of(queries, step).permute((1, 0))
                scores = warpgroup_mma(keys.index(moving_zero(step)), right, no_scores, use_acc=False, is_async=True)
                i0 = (first + n) * 64
                i = (i0 + gl.arange(0, 64, gl.SliceLayout(0, SCORES)))[None, :]
                s = warpgroup_mma_wait(0, deps=[scores])
                if (j0 - i0 < LOW + 63) | (j0 - i0 > HIGH - 63):
                    _1 = float("-inf")
                    _2 = gl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _1, s], dtype=gl.float32, is_pure=True, pack=1)
                    x = _2
                    shift = stage_of(shifts, step).load(gl.SliceLayout(0, SCORES))[None, :]
                    p = pinned(gl.exp2(gl.fma(x, 0.09016844005556021, shift * -1.0)))
                    pw = p
                    weights = gl.convert_layout(to_half(pw, gl.bfloat16), OPERAND)
                    ready(upstream_ring, step)
                    dv_sum = warpgroup_mma(weights, stage_of(upstream, uniform(step)), dv, is_async=True)
                    await_use(has_products, step)
                    dp = products.index(moving_zero(step)).load(SCORES)
                    delta = stage_of(deltas, step).load(gl.SliceLayout(0, SCORES))[None, :]
                    pw = p
                    _3 = dp - delta
                    _4 = p * _3
                    ds = _4
                    slopes.index(moving_zero(step)).store(to_half(ds, gl.bfloat16))
                    fence_async_shared()
                    group_barrier()
                    mbarrier.arrive(has_slopes.index(0))
                    release(query_ring, step)
                    dv, weights = warpgroup_mma_wait(0, deps=[dv_sum, weights])
                else:
                    x = s
                    shift = stage_of(shifts, step).load(gl.SliceLayout(0, SCORES))[None, :]
                    p = pinned(gl.exp2(gl.fma(x, 0.09016844005556021, shift * -1.0)))
                    pw = p
                    weights = gl.convert_layout(to_half(pw, gl.bfloat16), OPERAND)
                    ready(upstream_ring, step)
                    dv_sum = warpgroup_mma(weights, stage_of(upstream, step), dv, is_async=True)
                    await_use(has_products, step)
                    dp = products.index(moving_zero(step)).load(SCORES)
                    delta = stage_of(deltas, step).load(gl.SliceLayout(0, SCORES))[None, :]
                    pw = p
                    _5 = dp - delta
                    _6 = p * _5
                    ds = _6
                    slopes.index(moving_zero(step)).store(to_half(ds, gl.bfloat16))
                    fence_async_shared()
                    group_barrier()
                    mbarrier.arrive(has_slopes.index(0))
                    release(query_ring, step)
                    dv, weights = warpgroup_mma_wait(0, deps=[dv_sum, weights])
                release(upstream_ring, step)
                step += 1
        if count > 0:
            release(key_ring, loaded)
            loaded += 1
        stored = with_whole_vectors((dv * 1.0).to(gl.bfloat16))
        target = DV
        target += b0.to(gl.int64) * DV_s0 * 8
        target += b1.to(gl.int64) * DV_s1 * 8
        at = j0 + gl.arange(0, 64, gl.SliceLayout(1, stored.type.layout))[:, None]
        across = gl.arange(0, 256, gl.SliceLayout(0, stored.type.layout))[None, :]
        gl.store(target + (at * DV_s2 * 8 + across), stored, mask=(at < NK))
        ticket += 1
        ready(ticket_ring, ticket)
        tile = get(tickets.index((ticket & 1) * 5))
@gluon.jit
def sum_keys(Q, DO, K, V, ROWS, NEXT, DK, DV, NQ, NK, LOW, HIGH, B0, B1, SHARE, ITEMS, TILES, POSITIONS, SECTION, DK_s0, DK_s1, DK_s2, DV_s0, DV_s1, DV_s2, tickets, ticket_ring, starts, fetch_ring, keys, values, queries, upstream, shifts, deltas, products, slopes, key_ring, query_ring, upstream_ring, has_products, has_slopes):
    \"\"\"Works out the products of the values and DO one step ahead.\"\"\"
    no_scores = gl.zeros([64, 64], gl.float32, SCORES)
    ticket = 0
    loaded = 0
    step = 0
    ready(ticket_ring, ticket)
    tile = get(tickets.index((ticket & 1) * 5))
    while tile >= 0:
        first = get(tickets.index((ticket & 1) * 5 + 1))
        count = get(tickets.index((ticket & 1) * 5 + 2))
        b0 = get(tickets.index((ticket & 1) * 5 + 3))
        b1 = get(tickets.index((ticket & 1) * 5 + 4))
        release(ticket_ring, ticket)
        j0 = tile * 64
        dk = gl.zeros([64, 256], gl.float32, KEY_SUM)
        if count > 0:
            ready(key_ring, loaded)
            ready(upstream_ring, step)
            right = stage_of(upstream, step).permute((1, 0))
            weighed = warpgroup_mma(values.index(moving_zero(step)), right, no_scores, use_acc=False, is_async=True)
            dp = warpgroup_mma_wait(0, deps=[weighed])
            products.index(moving_zero(step)).store(dp)
            group_barrier()
            mbarrier.arrive(has_products.index(0))
            release(upstream_ring, step)
            for n in range(1, count * SHARE):
                ready(upstream_ring, step + 1)
                right = stage_of(upstream, step + 1).permute((1, 0))
                weighed = warpgroup_mma(values.index(moving_zero(step)), right, no_scores, use_acc=False, is_async=True)
                await_use(has_slopes, step)
                ready(query_ring, step)
                dk_sum = warpgroup_mma(slopes.index(moving_zero(step)), stage_of(queries, step), dk, is_async=True)
                dp, dk = warpgroup_mma_wait(0, deps=[weighed, dk_sum])
                release(query_ring, step)
                products.index(moving_zero(step)).store(dp)
                group_barrier()
                mbarrier.arrive(has_products.index(0))
                release(upstream_ring, step + 1)
                step += 1
            release(key_ring, loaded)
            loaded += 1
            await_use(has_slopes, step)
            ready(query_ring, step)
            dk_sum = warpgroup_mma(slopes.index(moving_zero(step)), stage_of(queries, step), dk, is_async=True)
            dk = warpgroup_mma_wait(0, deps=[dk_sum])
            release(query_ring, step)
            step += 1
        stored = with_whole_vectors((dk * 0.0625).to(gl.bfloat16))
        target = DK
        target += b0.to(gl.int64) * DK_s0 * 8
        target += b1.to(gl.int64) * DK_s1 * 8
        at = j0 + gl.arange(0, 64, gl.SliceLayout(1, stored.type.layout))[:, None]
        across = gl.arange(0, 256, gl.SliceLayout(0, stored.type.layout))[None, :]
        gl.store(target + (at * DK_s2 * 8 + across), stored, mask=(at < NK))
        ticket += 1
        ready(ticket_ring, ticket)
        tile = get(tickets.index((ticket & 1) * 5))
@gluon.jit
def consume(Q, DO, K, V, ROWS, NEXT, DK, DV, NQ, NK, LOW, HIGH, B0, B1, SHARE, ITEMS, TILES, POSITIONS, SECTION, DK_s0, DK_s1, DK_s2, DV_s0, DV_s1, DV_s2, tickets, ticket_ring, starts, fetch_ring, keys, values, queries, upstream, shifts, deltas, products, slopes, key_ring, query_ring, upstream_ring, has_products, has_slopes, GROUP: gl.constexpr):
    if GROUP == 0:
        sum_values(Q, DO, K, V, ROWS, NEXT, DK, DV, NQ, NK, LOW, HIGH, B0, B1, SHARE, ITEMS, TILES, POSITIONS, SECTION, DK_s0, DK_s1, DK_s2, DV_s0, DV_s1, DV_s2, tickets, ticket_ring, starts, fetch_ring, keys, values, queries, upstream, shifts, deltas, products, slopes, key_ring, query_ring, upstream_ring, has_products, has_slopes)
    else:
        sum_keys(Q, DO, K, V, ROWS, NEXT, DK, DV, NQ, NK, LOW, HIGH, B0, B1, SHARE, ITEMS, TILES, POSITIONS, SECTION, DK_s0, DK_s1, DK_s2, DV_s0, DV_s1, DV_s2, tickets, ticket_ring, starts, fetch_ring, keys, values, queries, upstream, shifts, deltas, products, slopes, key_ring, query_ring, upstream_ring, has_products, has_slopes)
@gluon.jit
def hopper_keys(Q, DO, K, V, ROWS, NEXT, DK, DV, NQ, NK, LOW, HIGH, B0, B1, SHARE, ITEMS, TILES, POSITIONS, SECTION, DK_s0, DK_s1, DK_s2, DV_s0, DV_s1, DV_s2):
    keys = gl.allocate_shared_memory(gl.bfloat16, [1, 64, 256], gl.NVMMASharedLayout(128, 16, 2))
    values = gl.allocate_shared_memory(gl.bfloat16, [1, 64, 256], gl.NVMMASharedLayout(128, 16, 2))
    queries = gl.allocate_shared_memory(gl.bfloat16, [2, 64, 256], gl.NVMMASharedLayout(128, 16, 2))
    upstream = gl.allocate_shared_memory(gl.bfloat16, [2, 64, 256], gl.NVMMASharedLayout(128, 16, 2))
    shifts = gl.allocate_shared_memory(gl.float32, [2, 64], gl.NVMMASharedLayout(0, 32, 1))
    deltas = gl.allocate_shared_memory(gl.float32, [2, 64], gl.NVMMASharedLayout(0, 32, 1))
    key_ring = new_ring(1, 2)
    query_ring = new_ring(2, 2)
    tickets = new_words(10)
    ticket_ring = new_ring(2, 2)
    starts = new_words(2)
    fetch_ring = 0
    products = gl.allocate_shared_memory(gl.float32, [1, 64, 64], gl.NVMMASharedLayout(128, 32, 2))
    slopes = gl.allocate_shared_memory(gl.bfloat16, [1, 64, 64], gl.NVMMASharedLayout(128, 16, 2))
    upstream_ring = new_ring(2, 2)
    has_products = barriers(1, 1)
    has_slopes = barriers(1, 1)
    gl.warp_specialize(
        [
            (consume, (Q, DO, K, V, ROWS, NEXT, DK, DV, NQ, NK, LOW, HIGH, B0, B1, SHARE, ITEMS, TILES, POSITIONS, SECTION, DK_s0, DK_s1, DK_s2, DV_s0, DV_s1, DV_s2, tickets, ticket_ring, starts, fetch_ring, keys, values, queries, upstream, shifts, deltas, products, slopes, key_ring, query_ring, upstream_ring, has_products, has_slopes, 0)),
            (consume, (Q, DO, K, V, ROWS, NEXT, DK, DV, NQ, NK, LOW, HIGH, B0, B1, SHARE, ITEMS, TILES, POSITIONS, SECTION, DK_s0, DK_s1, DK_s2, DV_s0, DV_s1, DV_s2, tickets, ticket_ring, starts, fetch_ring, keys, values, queries, upstream, shifts, deltas, products, slopes, key_ring, query_ring, upstream_ring, has_products, has_slopes, 1)),
            (load, (Q, DO, K, V, ROWS, NEXT, DK, DV, NQ, NK, LOW, HIGH, B0, B1, SHARE, ITEMS, TILES, POSITIONS, SECTION, DK_s0, DK_s1, DK_s2, DV_s0, DV_s1, DV_s2, tickets, ticket_ring, starts, fetch_ring, keys, values, queries, upstream, shifts, deltas, products, slopes, key_ring, query_ring, upstream_ring, has_products, has_slopes)),
        ],
        [4, 1],
        [240, 24],
    )
""")
