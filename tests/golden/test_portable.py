"""The portable kernels, as generated. After a change that is meant, run with `EXPECTTEST_ACCEPT=1`."""

import pytest

from tests.golden.lowered import launches, plan_of, source

expecttest = pytest.importorskip("expecttest")


def test_forward_plan():
    text = launches(plan_of("forward", "triton"))
    expecttest.assert_expected_inline(text, """\
TAINT = workspace[B0 * B1, NQ]
launch attention_forward[B0 * B1 * ((NQ + 127) // 128)]
    K: *bf16, KEPT: *fp32, MAX: *fp32, OUT: *bf16, Q: *bf16, SUM: *fp32, TAINT: *fp32, V: *bf16, B1: i32,
    HIGH: i32 = max(min(NK, 0), -NQ), K_s0: i32, K_s1: i32, K_s2: i32, K_s3: constexpr = 1, LOW: i32 = -NQ, NK: i32,
    NQ: i32, OUT_s0: i32, OUT_s1: i32, OUT_s2: i32, OUT_s3: constexpr = 1, POSITIONS: i32 = B0 * B1, PROBES: i32 = 0,
    Q_s0: i32, Q_s1: i32, Q_s2: i32, Q_s3: constexpr = 1, SECTION: i32 = 16, V_s0: i32, V_s1: i32, V_s2: i32,
    V_s3: constexpr = 1
launch attention_forward_fixup[132]
    K: *bf16, KEPT: *fp32, MAX: *fp32, OUT: *bf16, Q: *bf16, SUM: *fp32, TAINT: *fp32, V: *bf16, B1: i32,
    EACH_I: i32 = (B0 * B1 * ((NQ + 127) // 128) + 131) // 132, K_s0: i32, K_s1: i32, K_s2: i32, K_s3: constexpr = 1,
    NK: i32, NQ: i32, OUT_s0: i32, OUT_s1: i32, OUT_s2: i32, OUT_s3: constexpr = 1, PROBES: i32 = 0, Q_s0: i32,
    Q_s1: i32, Q_s2: i32, Q_s3: constexpr = 1, TILES_I: i32 = B0 * B1 * ((NQ + 127) // 128), V_s0: i32, V_s1: i32,
    V_s2: i32, V_s3: constexpr = 1""")


def test_backward_plan():
    text = launches(plan_of("backward", "triton"))
    expecttest.assert_expected_inline(text, """\
ROWS = workspace[5, B0 * B1, (NQ + 127) // 128 * 128]
launch attention_backward_queries[B0 * B1 * ((NQ + 127) // 128)]
    DO: *bf16, DQ: *bf16, K: *bf16, KEPT: *fp32, MAX: *fp32, Q: *bf16, ROWS: *fp32, SUM: *fp32, V: *bf16, B1: i32,
    DO_s0: i32, DO_s1: i32, DO_s2: i32, DO_s3: constexpr = 1, DQ_s0: i32, DQ_s1: i32, DQ_s2: i32, DQ_s3: constexpr = 1,
    HIGH: i32 = max(min(NK, 0), -NQ), K_s0: i32, K_s1: i32, K_s2: i32, K_s3: constexpr = 1, LOW: i32 = -NQ, NK: i32,
    NQ: i32, PLANE: i64 = B0 * B1 * ((NQ + 127) // 128 * 128), POSITIONS: i32 = B0 * B1, Q_s0: i32, Q_s1: i32,
    Q_s2: i32, Q_s3: constexpr = 1, SECTION: i32 = 16, V_s0: i32, V_s1: i32, V_s2: i32, V_s3: constexpr = 1
launch attention_backward_keys[B0 * B1 * ((NK + 127) // 128)]
    DK: *bf16, DO: *bf16, DV: *bf16, K: *bf16, MAX: *fp32, Q: *bf16, ROWS: *fp32, SUM: *fp32, V: *bf16, B1: i32,
    DK_s0: i32, DK_s1: i32, DK_s2: i32, DK_s3: constexpr = 1, DO_s0: i32, DO_s1: i32, DO_s2: i32, DO_s3: constexpr = 1,
    DV_s0: i32, DV_s1: i32, DV_s2: i32, DV_s3: constexpr = 1, HIGH: i32 = max(min(NK, 0), -NQ), K_s0: i32, K_s1: i32,
    K_s2: i32, K_s3: constexpr = 1, LOW: i32 = -NQ, NK: i32, NQ: i32, PLANE: i64 = B0 * B1 * ((NQ + 127) // 128 * 128),
    POSITIONS: i32 = B0 * B1, Q_s0: i32, Q_s1: i32, Q_s2: i32, Q_s3: constexpr = 1, SECTION: i32 = 16, SPLITS: i32 = 1,
    V_s0: i32, V_s1: i32, V_s2: i32, V_s3: constexpr = 1""")


def test_forward():
    text = source(plan_of("forward", "triton"), "attention_forward")
    expecttest.assert_expected_inline(text, """\
import triton
import triton.language as tl


@triton.jit
def attention_forward(
    K, KEPT, MAX, OUT, Q, SUM, TAINT, V, B1, HIGH, K_s0, K_s1, K_s2, K_s3, LOW, NK, NQ, OUT_s0, OUT_s1, OUT_s2,
    OUT_s3, POSITIONS, PROBES, Q_s0, Q_s1, Q_s2, Q_s3, SECTION, V_s0, V_s1, V_s2, V_s3,
):
    program = tl.program_id(0)
    tiles = (NQ + 127) // 128
    section = program // (SECTION * tiles) * SECTION
    members = tl.minimum(SECTION, POSITIONS - section)
    turn = (program - section * tiles) // members
    position = section + (program - section * tiles) % members
    tile = tiles - 1 - turn
    i0 = tile * 128
    i = i0 + tl.arange(0, 128)[:, None]
    ok = i < NQ
    i_last = tl.minimum(i0 + 128, NQ) - 1
    b1 = position % B1
    position = position // B1
    b0 = position
    dk = tl.arange(0, 128)[None, :]
    dv = tl.arange(0, 128)[None, :]
    bi = b0 * B1 + b1
    q_at = Q + b0.to(tl.int64) * Q_s0 + b1.to(tl.int64) * Q_s1
    k_at = K + b0.to(tl.int64) * K_s0 + b1.to(tl.int64) * K_s1
    v_at = V + b0.to(tl.int64) * V_s0 + b1.to(tl.int64) * V_s1
    out_at = OUT + b0.to(tl.int64) * OUT_s0 + b1.to(tl.int64) * OUT_s1
    row = bi.to(tl.int64) * NQ + i
    acc = tl.zeros([128, 128], tl.float32)
    m = tl.full([128, 1], -1477.0, tl.float32)
    l = tl.zeros([128, 1], tl.float32)
    exact_l = l
    q = tl.load(q_at + (i * Q_s2 + dk * Q_s3), mask=ok, other=0.0)
    live_from = tl.maximum(i0 + LOW, 0) // 128
    live_to = (tl.minimum(tl.maximum(i_last + HIGH + 1, 0), NK) + 127) // 128
    live_to = tl.maximum(live_to, live_from)
    full_from = tl.minimum((tl.maximum(i_last + LOW, 0) + 127) // 128, live_to)
    full_to = tl.maximum(tl.minimum(tl.maximum(i0 + HIGH + 1, 0), NK) // 128, full_from)
    n_live = live_to - live_from
    n_partial = n_live - (full_to - full_from)
    begin, end = tl.maximum(0, n_partial), n_live
    for n in tl.range(begin, end, num_stages=None):
        j0 = (full_from + n - n_partial) * 128
        j = j0 + tl.arange(0, 128)[None, :]
        key = tl.load(k_at + j0 * K_s2 + (tl.arange(0, 128)[:, None] * K_s2 + dk * K_s3))
        s = tl.dot(q, tl.trans(key))
        x = s
        m_new = tl.maximum(m, tl.max(x, 1, keep_dims=True) * 0.12751743082459868)
        p = tl.exp2(tl.fma(x, tl.full(x.shape, 0.12751743082459868, tl.float32), tl.broadcast_to(m_new * -1.0, x.shape)))
        p_half, counted = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $4, $3; shl.b32 $1, $0, 16; and.b32 $2, $0, 0xffff0000;", "=r,=f,=f,f,f", [p], dtype=(tl.bfloat16, tl.float32), is_pure=True, pack=2)
        alpha = tl.exp2(m - m_new)
        l = l * alpha + tl.sum(counted, 1, keep_dims=True)
        m = m_new
        value = tl.load(v_at + j0 * V_s2 + (tl.arange(0, 128)[:, None] * V_s2 + dv * V_s3))
        acc = tl.dot(p_half, value, acc * alpha)
    begin, end = 0, tl.minimum(n_live, n_partial)
    for n in tl.range(begin, end, num_stages=None):
        j0 = (live_from + n + tl.where(live_from + n < full_from, 0, full_to - full_from)) * 128
        j = j0 + tl.arange(0, 128)[None, :]
        key = tl.load(k_at + j0 * K_s2 + (tl.arange(0, 128)[:, None] * K_s2 + dk * K_s3))
        s = tl.dot(q, tl.trans(key))
        _1 = float("-inf")
        _2 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _1, s], dtype=tl.float32, is_pure=True, pack=1)
        x = _2
        m_new = tl.maximum(m, tl.max(x, 1, keep_dims=True) * 0.12751743082459868)
        p = tl.exp2(tl.fma(x, tl.full(x.shape, 0.12751743082459868, tl.float32), tl.broadcast_to(m_new * -1.0, x.shape)))
        p_half, counted = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $4, $3; shl.b32 $1, $0, 16; and.b32 $2, $0, 0xffff0000;", "=r,=f,=f,f,f", [p], dtype=(tl.bfloat16, tl.float32), is_pure=True, pack=2)
        alpha = tl.exp2(m - m_new)
        l = l * alpha + tl.sum(counted, 1, keep_dims=True)
        m = m_new
        value = tl.load(v_at + j0 * V_s2 + (tl.arange(0, 128)[:, None] * V_s2 + dv * V_s3))
        acc = tl.dot(p_half, value, acc * alpha)
    l += tl.sum(acc * 0.0, 1, keep_dims=True)
    hard = ok & (((m > -1477.0) & (m < 23637.0) & (l > 0)) == 0)
    done = ok
    out = acc * (1.0 / l)
    tl.store(out_at + (i * OUT_s2 + dv * OUT_s3), out.to(tl.bfloat16), mask=done)
    tl.store(KEPT + row * 128 + dv, out, mask=done)
    tl.store(MAX + row, m, mask=done)
    tl.store(SUM + row, l, mask=done)
    tl.store(TAINT + bi.to(tl.int64) * (NQ + PROBES) + i, tl.where(m < 23637.0, l, float("nan")), mask=ok)
""")


def test_backward_over_queries():
    text = source(plan_of("backward", "triton"), "attention_backward_queries")
    expecttest.assert_expected_inline(text, """\
import triton
import triton.language as tl


@triton.jit
def attention_backward_queries(
    DO, DQ, K, KEPT, MAX, Q, ROWS, SUM, V, B1, DO_s0, DO_s1, DO_s2, DO_s3, DQ_s0, DQ_s1, DQ_s2, DQ_s3, HIGH, K_s0,
    K_s1, K_s2, K_s3, LOW, NK, NQ, PLANE, POSITIONS, Q_s0, Q_s1, Q_s2, Q_s3, SECTION, V_s0, V_s1, V_s2, V_s3,
):
    program = tl.program_id(0)
    tiles = ((NQ + 127) // 128)
    section = program // (SECTION * tiles) * SECTION
    members = tl.minimum(SECTION, POSITIONS - section)
    turn = (program - section * tiles) // members
    position = section + (program - section * tiles) % members
    tile = tiles - 1 - turn
    b1 = position % B1
    position = position // B1
    b0 = position
    i0 = tile * 128
    i = i0 + tl.arange(0, 128)[:, None]
    ok = i < NQ
    dk = tl.arange(0, 128)[None, :]
    dv = tl.arange(0, 128)[None, :]
    bi = b0 * B1 + b1
    q_at = Q + b0.to(tl.int64) * Q_s0 + b1.to(tl.int64) * Q_s1
    k_at = K + b0.to(tl.int64) * K_s0 + b1.to(tl.int64) * K_s1
    v_at = V + b0.to(tl.int64) * V_s0 + b1.to(tl.int64) * V_s1
    do_at = DO + b0.to(tl.int64) * DO_s0 + b1.to(tl.int64) * DO_s1
    dq_at = DQ + b0.to(tl.int64) * DQ_s0 + b1.to(tl.int64) * DQ_s1
    row = bi.to(tl.int64) * NQ + i
    planes = ROWS + bi.to(tl.int64) * ((NQ + 127) // 128 * 128)
    flags = ROWS + 4 * PLANE + bi.to(tl.int64) * ((NQ + 127) // 128 * 8)
    dq = tl.zeros([128, 128], tl.float32)
    q = tl.load(q_at + (i * Q_s2 + dk * Q_s3), mask=ok, other=0.0)
    do = tl.load(do_at + (i * DO_s2 + dv * DO_s3), mask=ok, other=0.0)
    out = tl.load(KEPT + row * 128 + dv, mask=ok, other=0.0)
    m = tl.load(MAX + row, mask=ok, other=0.0)
    l = tl.load(SUM + row, mask=ok, other=1.0)
    whole_delta = tl.sum(do.to(tl.float32) * out, 1, keep_dims=True)
    net_delta = whole_delta
    easy = ok & (l > 0) & (m < float("inf"))
    any_hard = tl.max((l > 0).to(tl.int32) ^ 1)
    log_sum = tl.where(easy, tl.log2(l), 0.0)
    shift = tl.where(easy, m + log_sum, float("inf"))
    delta = tl.where(easy, net_delta, 0.0)
    tl.store(planes + i, shift)
    tl.store(planes + PLANE + i, delta)
    tl.store(planes + 2 * PLANE + i, whole_delta)
    tl.store(flags + i0 // 16 + tl.arange(0, 8), any_hard.to(tl.float32))
    live_from = tl.maximum(i0 + LOW, 0) // 64
    live_to = (tl.minimum(tl.maximum((tl.minimum(i0 + 128, NQ) - 1) + HIGH + 1, 0), NK) + 63) // 64
    live_to = tl.maximum(live_to, live_from)
    full_from = tl.minimum((tl.maximum((tl.minimum(i0 + 128, NQ) - 1) + LOW, 0) + 63) // 64, live_to)
    full_to = tl.maximum(tl.minimum(tl.maximum(i0 + HIGH + 1, 0), NK) // 64, full_from)
    n_live = live_to - live_from
    n_partial = n_live - (full_to - full_from)
    begin, end = tl.maximum(0, n_partial), n_live
    for n in tl.range(begin, end, num_stages=None):
        j0 = (full_from + n - n_partial) * 64
        j = j0 + tl.arange(0, 64)[None, :]
        key = tl.load(k_at + j0 * K_s2 + (tl.arange(0, 64)[:, None] * K_s2 + dk * K_s3))
        value = tl.load(v_at + j0 * V_s2 + (tl.arange(0, 64)[:, None] * V_s2 + dv * V_s3))
        s = tl.dot(q, tl.trans(key))
        dp = tl.dot(do, tl.trans(value))
        x = s
        p = tl.exp2(tl.fma(x, tl.full(x.shape, 0.12751743082459868, tl.float32), tl.broadcast_to(shift * -1.0, x.shape)))
        pw = p
        _1 = dp - delta
        _2 = p * _1
        ds = _2
        dq = tl.dot(ds.to(tl.bfloat16), key, dq)
    begin, end = 0, tl.minimum(n_live, n_partial)
    for n in tl.range(begin, end, num_stages=None):
        j0 = (live_from + n + tl.where(live_from + n < full_from, 0, full_to - full_from)) * 64
        j = j0 + tl.arange(0, 64)[None, :]
        key = tl.load(k_at + j0 * K_s2 + (tl.arange(0, 64)[:, None] * K_s2 + dk * K_s3))
        value = tl.load(v_at + j0 * V_s2 + (tl.arange(0, 64)[:, None] * V_s2 + dv * V_s3))
        s = tl.dot(q, tl.trans(key))
        dp = tl.dot(do, tl.trans(value))
        _3 = float("-inf")
        _4 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _3, s], dtype=tl.float32, is_pure=True, pack=1)
        x = _4
        p = tl.exp2(tl.fma(x, tl.full(x.shape, 0.12751743082459868, tl.float32), tl.broadcast_to(shift * -1.0, x.shape)))
        pw = p
        _5 = dp - delta
        _6 = p * _5
        ds = _6
        dq = tl.dot(ds.to(tl.bfloat16), key, dq)
    if any_hard > 0:
        top = tl.load(MAX + bi.to(tl.int64) * NQ + i, mask=ok, other=0.0)
        total = tl.load(SUM + bi.to(tl.int64) * NQ + i, mask=ok, other=1.0)
        is_off = tl.load(planes + i, mask=ok, other=0.0) == float("inf")
        hard = ((total > 0) == 0) | (is_off & (top < float("inf")))
        top = tl.where(total > 0, top * 0.6931471805599453, top)
        total = tl.abs(total)
        delta = tl.load(planes + 2 * PLANE + i, mask=ok, other=0.0)
        dlse = 0.0
        for j1 in tl.range(0, NK, 32, num_stages=2):
            j0 = tl.multiple_of(j1, 32)
            j = j0 + tl.arange(0, 32)[None, :]
            key = tl.load(k_at + j0 * K_s2 + (tl.arange(0, 32)[:, None] * K_s2 + dk * K_s3), mask=(tl.arange(0, 32)[:, None] < NK - j0), other=0.0)
            value = tl.load(v_at + j0 * V_s2 + (tl.arange(0, 32)[:, None] * V_s2 + dv * V_s3), mask=(tl.arange(0, 32)[:, None] < NK - j0), other=0.0)
            s = tl.dot(q, tl.trans(key))
            dp = tl.dot(do, tl.trans(value))
            _7 = float("-inf")
            _8 = 0.0883883461356163
            _9 = s * _8
            _10 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _7, _9], dtype=tl.float32, is_pure=True, pack=1)
            x = _10
            p = tl.where(hard & (j < NK), tl.exp(tl.where(x >= top, 0.0, x - top)) / total, 0.0)
            pw = p
            _11 = 0.0
            _12 = 1.0
            _13 = dp - delta
            _14 = _13 * _11
            _15 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.eq.f32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,f,f,f,f", [p, _12, _14, _13], dtype=tl.float32, is_pure=True, pack=1)
            _16 = _15 + dlse
            _17 = p * _16
            _18 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _11, _17], dtype=tl.float32, is_pure=True, pack=1)
            ds = tl.where(j < NK, _18, 0.0)
            dq = tl.dot(ds.to(tl.bfloat16), key, dq)
    dq *= 0.08838834764831843
    tl.store(dq_at + (i * DQ_s2 + dk * DQ_s3), dq.to(tl.bfloat16), mask=ok)
""")


def test_backward_over_keys():
    text = source(plan_of("backward", "triton"), "attention_backward_keys")
    expecttest.assert_expected_inline(text, """\
import triton
import triton.language as tl


@triton.jit
def attention_backward_keys(
    DK, DO, DV, K, MAX, Q, ROWS, SUM, V, B1, DK_s0, DK_s1, DK_s2, DK_s3, DO_s0, DO_s1, DO_s2, DO_s3, DV_s0, DV_s1,
    DV_s2, DV_s3, HIGH, K_s0, K_s1, K_s2, K_s3, LOW, NK, NQ, PLANE, POSITIONS, Q_s0, Q_s1, Q_s2, Q_s3, SECTION,
    SPLITS, V_s0, V_s1, V_s2, V_s3,
):
    program = tl.program_id(0)
    share = program % SPLITS
    program = program // SPLITS
    tiles = ((NK + 127) // 128)
    section = program // (SECTION * tiles) * SECTION
    members = tl.minimum(SECTION, POSITIONS - section)
    turn = (program - section * tiles) // members
    position = section + (program - section * tiles) % members
    tile = turn
    b1 = position % B1
    position = position // B1
    b0 = position
    j0 = tile * 128
    j = j0 + tl.arange(0, 128)[:, None]
    ok = j < NK
    dk = tl.arange(0, 128)[None, :]
    dv = tl.arange(0, 128)[None, :]
    bi = b0 * B1 + b1
    k_at = K + b0.to(tl.int64) * K_s0 + b1.to(tl.int64) * K_s1
    v_at = V + b0.to(tl.int64) * V_s0 + b1.to(tl.int64) * V_s1
    dk_at = DK + b0.to(tl.int64) * DK_s0 + b1.to(tl.int64) * DK_s1
    dv_at = DV + b0.to(tl.int64) * DV_s0 + b1.to(tl.int64) * DV_s1
    key = tl.load(k_at + (j * K_s2 + dk * K_s3), mask=ok, other=0.0)
    value = tl.load(v_at + (j * V_s2 + dv * V_s3), mask=ok, other=0.0)
    d_key = tl.zeros([128, 128], tl.float32)
    d_value = tl.zeros([128, 128], tl.float32)
    member = share
    rest = member
    dk = tl.arange(0, 128)[None, :]
    dv = tl.arange(0, 128)[None, :]
    bi = b0 * B1 + b1
    q_at = Q + b0.to(tl.int64) * Q_s0 + b1.to(tl.int64) * Q_s1
    do_at = DO + b0.to(tl.int64) * DO_s0 + b1.to(tl.int64) * DO_s1
    planes = ROWS + bi.to(tl.int64) * ((NQ + 127) // 128 * 128)
    flags = ROWS + 4 * PLANE + bi.to(tl.int64) * ((NQ + 127) // 128 * 8)
    hard_from, hard_to = NQ, NQ * 0
    for group0 in range(0, (NQ + 15) // 16, 256):
        group = group0 + tl.arange(0, 256)
        flagged = tl.load(flags + group, mask=group * 16 < NQ, other=0.0) > 0
        found = tl.max(tl.where(flagged, group * 16 + 16, 0))
        if found > 0:
            hard_to = found
            hard_from = tl.minimum(hard_from, tl.min(tl.where(flagged, group * 16, NQ)))
    live_from = tl.maximum(j0 + -HIGH, 0) // 64
    live_to = (tl.minimum(tl.maximum((tl.minimum(j0 + 128, NK) - 1) + -LOW + 1, 0), NQ) + 63) // 64
    live_to = tl.maximum(live_to, live_from)
    full_from = tl.minimum((tl.maximum((tl.minimum(j0 + 128, NK) - 1) + -HIGH, 0) + 63) // 64, live_to)
    full_to = tl.maximum(tl.minimum(tl.maximum(j0 + -LOW + 1, 0), NQ) // 64, full_from)
    n_live = live_to - live_from
    n_partial = n_live - (full_to - full_from)
    begin, end = tl.maximum(0, n_partial), n_live
    for n in tl.range(begin, end, num_stages=None):
        i0 = (full_from + n - n_partial) * 64
        i = i0 + tl.arange(0, 64)[None, :]
        q = tl.load(q_at + i0 * Q_s2 + (tl.arange(0, 64)[:, None] * Q_s2 + dk * Q_s3))
        do = tl.load(do_at + i0 * DO_s2 + (tl.arange(0, 64)[:, None] * DO_s2 + dv * DO_s3))
        shift = tl.load(planes + i)
        delta = tl.load(planes + PLANE + i)
        s = tl.dot(key, tl.trans(q))
        dp = tl.dot(value, tl.trans(do))
        x = s
        p = tl.exp2(tl.fma(x, tl.full(x.shape, 0.12751743082459868, tl.float32), tl.broadcast_to(shift * -1.0, x.shape)))
        pw = p
        _1 = dp - delta
        _2 = p * _1
        ds = _2
        d_value = tl.dot(pw.to(tl.bfloat16), do, d_value)
        d_key = tl.dot(ds.to(tl.bfloat16), q, d_key)
    begin, end = 0, tl.minimum(n_live, n_partial)
    for n in tl.range(begin, end, num_stages=None):
        i0 = (live_from + n + tl.where(live_from + n < full_from, 0, full_to - full_from)) * 64
        i = i0 + tl.arange(0, 64)[None, :]
        q = tl.load(q_at + i0 * Q_s2 + (tl.arange(0, 64)[:, None] * Q_s2 + dk * Q_s3))
        do = tl.load(do_at + i0 * DO_s2 + (tl.arange(0, 64)[:, None] * DO_s2 + dv * DO_s3))
        shift = tl.load(planes + i)
        delta = tl.load(planes + PLANE + i)
        s = tl.dot(key, tl.trans(q))
        dp = tl.dot(value, tl.trans(do))
        _3 = float("-inf")
        _4 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _3, s], dtype=tl.float32, is_pure=True, pack=1)
        x = _4
        p = tl.exp2(tl.fma(x, tl.full(x.shape, 0.12751743082459868, tl.float32), tl.broadcast_to(shift * -1.0, x.shape)))
        pw = p
        _5 = dp - delta
        _6 = p * _5
        ds = _6
        d_value = tl.dot(pw.to(tl.bfloat16), do, d_value)
        d_key = tl.dot(ds.to(tl.bfloat16), q, d_key)
    for n in tl.range(hard_from // 32, (hard_to + 31) // 32, num_stages=2):
        i0 = n * 32
        i = i0 + tl.arange(0, 32)[None, :]
        q = tl.load(q_at + i0 * Q_s2 + (tl.arange(0, 32)[:, None] * Q_s2 + dk * Q_s3), mask=(tl.arange(0, 32)[:, None] < NQ - i0), other=0.0)
        do = tl.load(do_at + i0 * DO_s2 + (tl.arange(0, 32)[:, None] * DO_s2 + dv * DO_s3), mask=(tl.arange(0, 32)[:, None] < NQ - i0), other=0.0)
        top = tl.load(MAX + bi.to(tl.int64) * NQ + i, mask=i < NQ, other=0.0)
        total = tl.load(SUM + bi.to(tl.int64) * NQ + i, mask=i < NQ, other=1.0)
        is_off = tl.load(planes + i, mask=i < NQ, other=0.0) == float("inf")
        hard = ((total > 0) == 0) | (is_off & (top < float("inf")))
        top = tl.where(total > 0, top * 0.6931471805599453, top)
        total = tl.abs(total)
        delta = tl.load(planes + 2 * PLANE + i, mask=i < NQ, other=0.0)
        dlse = 0.0
        s = tl.dot(key, tl.trans(q))
        dp = tl.dot(value, tl.trans(do))
        _7 = float("-inf")
        _8 = 0.0883883461356163
        _9 = s * _8
        _10 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _7, _9], dtype=tl.float32, is_pure=True, pack=1)
        x = _10
        p = tl.where(hard & (i < NQ), tl.exp(tl.where(x >= top, 0.0, x - top)) / total, 0.0)
        pw = p
        _11 = 0.0
        _12 = 1.0
        _13 = dp - delta
        _14 = _13 * _11
        _15 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.eq.f32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,f,f,f,f", [p, _12, _14, _13], dtype=tl.float32, is_pure=True, pack=1)
        _16 = _15 + dlse
        _17 = p * _16
        _18 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _11, _17], dtype=tl.float32, is_pure=True, pack=1)
        ds = tl.where(i < NQ, _18, 0.0)
        d_value = tl.dot(pw.to(tl.bfloat16), do, d_value)
        d_key = tl.dot(ds.to(tl.bfloat16), q, d_key)
    d_key *= 0.08838834764831843
    tl.store(dk_at + (j * DK_s2 + dk * DK_s3), d_key.to(tl.bfloat16), mask=ok)
    d_value *= 1.0
    tl.store(dv_at + (j * DV_s2 + dv * DV_s3), d_value.to(tl.bfloat16), mask=ok)
""")
