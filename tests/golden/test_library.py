"""What stands around a library's kernels, as generated. After a change that is meant, run with `EXPECTTEST_ACCEPT=1`."""

import pytest

from inductor_ext.lowerings.backends.library.backend import plan_backward, plan_forward
from inductor_ext.lowerings.backends.library.sdpa import LIBRARIES
from tests.golden.lowered import launches, problem_of, source

expecttest = pytest.importorskip("expecttest")


def forward():
    return plan_forward(problem_of("forward", "library", frozen=True), LIBRARIES[0])


def backward():
    return plan_backward(problem_of("backward", "library"), LIBRARIES[0])


def test_forward_plan():
    text = launches(forward())
    expecttest.assert_expected_inline(text, """\
MAX = workspace[B0, B1, NQ]
SUM = workspace[B0, B1, NQ]
TAINT = workspace[B0 * B1, NQ]
call library_forward
    q = Q, k = K, v = V, out = OUT, row_max = MAX, library = Library(name='cudnn'), causal = True,
    scale = 0.08838834764831843
launch attention_library_rows[B0 * B1 * ((NQ + 31) // 32)]
    OUT: *bf16, SUM: *fp32, TAINT: *fp32, B1: i32, NQ: i32, OUT_s0: i32, OUT_s1: i32, OUT_s2: i32,
    OUT_s3: constexpr = 1, PROBES: i32 = 0""")


def test_backward_plan():
    text = launches(backward())
    expecttest.assert_expected_inline(text, """\
NEXT = workspace[1]
ROWS = workspace[5, B0 * B1, (NQ + 127) // 128 * 128]
LSE = workspace[B0, B1, NQ]
launch attention_backward_queries_preprocess[B0 * B1 * ((NQ + 31) // 32)]
    DO: *bf16, K: *bf16, KEPT: *fp32, MAX: *fp32, NEXT: *fp32, Q: *bf16, ROWS: *fp32, SUM: *fp32, V: *bf16, B1: i32,
    DO_s0: i32, DO_s1: i32, DO_s2: i32, DO_s3: constexpr = 1, K_s0: i32, K_s1: i32, NQ: i32,
    PLANE: i64 = B0 * B1 * ((NQ + 127) // 128 * 128), POSITIONS: i32 = B0 * B1, Q_s0: i32, Q_s1: i32, SECTION: i32 = 16,
    V_s0: i32, V_s1: i32
launch attention_surrogate_output[B0 * B1 * ((NQ + 31) // 32)]
    DO: *bf16, DQ: *bf16, LSE: *fp32, ROWS: *fp32, B1: i32, DO_s0: i32, DO_s1: i32, DO_s2: i32, DO_s3: constexpr = 1,
    DQ_s0: i32, DQ_s1: i32, DQ_s2: i32, DQ_s3: constexpr = 1, NQ: i32, PLANE: i64 = B0 * B1 * ((NQ + 127) // 128 * 128)
call library_backward
    do = DO, q = Q, k = K, v = V, lse = LSE, dq = DQ, dk = DK, dv = DV, library = Library(name='cudnn'), causal = True,
    scale = 0.08838834764831843
launch attention_backward_fixup[132]
    DK: *bf16, DO: *bf16, DQ: *bf16, DV: *bf16, K: *bf16, MAX: *fp32, Q: *bf16, ROWS: *fp32, SUM: *fp32, V: *bf16,
    B1: i32, DK_s0: i32, DK_s1: i32, DK_s2: i32, DK_s3: constexpr = 1, DO_s0: i32, DO_s1: i32, DO_s2: i32,
    DO_s3: constexpr = 1, DQ_s0: i32, DQ_s1: i32, DQ_s2: i32, DQ_s3: constexpr = 1, DV_s0: i32, DV_s1: i32, DV_s2: i32,
    DV_s3: constexpr = 1, EACH_I: i32 = (B0 * B1 * ((NQ + 127) // 128) + 131) // 132,
    EACH_J: i32 = (B0 * B1 * ((NK + 127) // 128) + 131) // 132, K_s0: i32, K_s1: i32, K_s2: i32, K_s3: constexpr = 1,
    NK: i32, NQ: i32, PLANE: i64 = B0 * B1 * ((NQ + 127) // 128 * 128), Q_s0: i32, Q_s1: i32, Q_s2: i32,
    Q_s3: constexpr = 1, SHARED: i32 = 1, SPLITS: i32 = 1, TILES_I: i32 = B0 * B1 * ((NQ + 127) // 128),
    TILES_J: i32 = B0 * B1 * ((NK + 127) // 128), V_s0: i32, V_s1: i32, V_s2: i32, V_s3: constexpr = 1""")


def test_search_for_hard_rows():
    text = source(forward(), "attention_library_rows")
    expecttest.assert_expected_inline(text, """\
import triton
import triton.language as tl


@triton.jit
def attention_library_rows(
    OUT, SUM, TAINT, B1, NQ, OUT_s0, OUT_s1, OUT_s2, OUT_s3, PROBES,
):
    position, tile = tl.program_id(0) // tl.cdiv(NQ, 32), tl.program_id(0) % tl.cdiv(NQ, 32)
    b1 = position % B1
    position = position // B1
    b0 = position
    i = tile * 32 + tl.arange(0, 32)[:, None]
    ok = i < NQ
    dk = tl.arange(0, 128)[None, :]
    dv = tl.arange(0, 128)[None, :]
    bi = b0 * B1 + b1
    out_at = OUT + b0.to(tl.int64) * OUT_s0 + b1.to(tl.int64) * OUT_s1
    out = tl.load(out_at + (i * OUT_s2 + dv * OUT_s3), mask=ok, other=0.0)
    l = 1.0 + tl.sum(out.to(tl.float32) * 0.0, 1, keep_dims=True)
    tl.store(SUM + bi.to(tl.int64) * NQ + i, l, mask=ok)
    tl.store(TAINT + bi.to(tl.int64) * (NQ + PROBES) + i, l, mask=ok)
""")


def test_surrogate_output():
    text = source(backward(), "attention_surrogate_output")
    expecttest.assert_expected_inline(text, """\
import triton
import triton.language as tl


@triton.jit
def attention_surrogate_output(
    DO, DQ, LSE, ROWS, B1, DO_s0, DO_s1, DO_s2, DO_s3, DQ_s0, DQ_s1, DQ_s2, DQ_s3, NQ, PLANE,
):
    position, tile = tl.program_id(0) // tl.cdiv(NQ, 32), tl.program_id(0) % tl.cdiv(NQ, 32)
    b1 = position % B1
    position = position // B1
    b0 = position
    i = tile * 32 + tl.arange(0, 32)[:, None]
    ok = i < NQ
    dk = tl.arange(0, 128)[None, :]
    dv = tl.arange(0, 128)[None, :]
    bi = b0 * B1 + b1
    do_at = DO + b0.to(tl.int64) * DO_s0 + b1.to(tl.int64) * DO_s1
    dq_at = DQ + b0.to(tl.int64) * DQ_s0 + b1.to(tl.int64) * DQ_s1
    planes = ROWS + bi.to(tl.int64) * ((NQ + 127) // 128 * 128)
    flags = ROWS + 4 * PLANE + bi.to(tl.int64) * ((NQ + 127) // 128 * 8)
    do = tl.load(do_at + (i * DO_s2 + dv * DO_s3), mask=ok, other=0.0)
    do = do.to(tl.float32)
    delta = tl.load(planes + PLANE + i)
    size = tl.abs(do)
    is_last = dv == tl.argmax(tl.where(dv == tl.argmax(size, 1, keep_dims=True), -1.0, size), 1, keep_dims=True)
    total = tl.sum(tl.where(is_last, 0.0, size), 1, keep_dims=True)
    even = delta / tl.where(total > 0, total, 1.0)
    even = tl.minimum(tl.maximum(even, -3.3895313892515355e+38, tl.PropagateNan.ALL), 3.3895313892515355e+38, tl.PropagateNan.ALL)
    even = even.to(tl.bfloat16).to(tl.float32)
    last = tl.sum(tl.where(is_last, do, 0.0), 1, keep_dims=True)
    rest = (delta - even * total) / tl.where(last == 0, 1.0, last)
    rest = tl.minimum(tl.maximum(rest, -3.3895313892515355e+38, tl.PropagateNan.ALL), 3.3895313892515355e+38, tl.PropagateNan.ALL)
    rest = rest.to(tl.bfloat16).to(tl.float32)
    misses = ok & (tl.abs(delta - even * total - rest * last) > tl.abs(delta) * 3.0517578125e-05)
    shift = tl.where(misses, float("inf"), tl.load(planes + i))
    tl.debug_barrier()
    tl.store(planes + i, shift, mask=misses)
    tl.store(flags + i // 16, 1.0, mask=misses)
    tl.store(LSE + bi.to(tl.int64) * NQ + i, shift * 0.6931471805599453, mask=ok)
    out = tl.where(is_last, rest, tl.where(do < 0, -even, even))
    tl.store(dq_at + (i * DQ_s2 + dk * DQ_s3), out.to(tl.bfloat16), mask=ok)
""")
