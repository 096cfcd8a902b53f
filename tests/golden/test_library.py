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
    expecttest.assert_expected_inline(
        text,
        """\
MAX = workspace[B0, B1, NQ]
SUM = workspace[B0, B1, NQ]
TAINT = workspace[B0 * B1, NQ]
call library_forward
    q = Q, k = K, v = V, out = OUT, row_max = MAX, library = Library(name='cudnn'), causal = True,
    scale = 0.08838834764831843
launch attention_library_rows[B0 * B1 * ((NQ + 31) // 32)]
    OUT: *bf16, SUM: *fp32, TAINT: *fp32, B0: i32, B1: i32, NQ: i32, OUT_s0: i32, OUT_s1: i32, OUT_s2: i32,
    OUT_s3: constexpr = 1, PROBES: i32 = 0""",
    )


def test_backward_plan():
    text = launches(backward())
    expecttest.assert_expected_inline(
        text,
        """\
COUNTER = workspace[1]
STATS = workspace[5, B0 * B1, (NQ + 127) // 128 * 128]
LSE = workspace[B0, B1, NQ]
launch attention_backward_preprocess[B0 * B1 * ((NQ + 31) // 32)]
    COUNTER: *fp32, DO: *bf16, MAX: *fp32, OUT32: *fp32, STATS: *fp32, SUM: *fp32, B0: i32, B1: i32, DO_s0: i32,
    DO_s1: i32, DO_s2: i32, DO_s3: constexpr = 1, MATRICES: i32 = B0 * B1, NQ: i32, SECTION: i32 = 16,
    STATS_STRIDE: i64 = B0 * B1 * ((NQ + 127) // 128 * 128)
launch attention_surrogate_output[B0 * B1 * ((NQ + 31) // 32)]
    DO: *bf16, DQ: *bf16, LSE: *fp32, STATS: *fp32, B0: i32, B1: i32, DO_s0: i32, DO_s1: i32, DO_s2: i32,
    DO_s3: constexpr = 1, DQ_s0: i32, DQ_s1: i32, DQ_s2: i32, DQ_s3: constexpr = 1, NQ: i32,
    STATS_STRIDE: i64 = B0 * B1 * ((NQ + 127) // 128 * 128)
call library_backward
    do = DO, q = Q, k = K, v = V, lse = LSE, dq = DQ, dk = DK, dv = DV, library = Library(name='cudnn'), causal = True,
    scale = 0.08838834764831843, early_scale = 0.0625
launch attention_backward_fixup[132]
    DK: *bf16, DO: *bf16, DQ: *bf16, DV: *bf16, K: *bf16, MAX: *fp32, Q: *bf16, STATS: *fp32, SUM: *fp32, V: *bf16,
    B0: i32, B1: i32, DK_s0: i32, DK_s1: i32, DK_s2: i32, DK_s3: constexpr = 1, DO_s0: i32, DO_s1: i32, DO_s2: i32,
    DO_s3: constexpr = 1, DQ_s0: i32, DQ_s1: i32, DQ_s2: i32, DQ_s3: constexpr = 1, DV_s0: i32, DV_s1: i32, DV_s2: i32,
    DV_s3: constexpr = 1, KEY_RUN: i32 = (B0 * B1 * ((NK + 127) // 128) + 131) // 132,
    KEY_TILES: i32 = B0 * B1 * ((NK + 127) // 128), K_s0: i32, K_s1: i32, K_s2: i32, K_s3: constexpr = 1,
    MEMBERS: i32 = 1, NK: i32, NQ: i32, QUERY_RUN: i32 = (B0 * B1 * ((NQ + 127) // 128) + 131) // 132,
    QUERY_TILES: i32 = B0 * B1 * ((NQ + 127) // 128), Q_s0: i32, Q_s1: i32, Q_s2: i32, Q_s3: constexpr = 1,
    STATS_STRIDE: i64 = B0 * B1 * ((NQ + 127) // 128 * 128), V_s0: i32, V_s1: i32, V_s2: i32, V_s3: constexpr = 1""",
    )


def test_search_for_hard_rows():
    text = source(forward(), "attention_library_rows")
    expecttest.assert_expected_inline(
        text,
        """\
import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.matrices import Matrices
from inductor_ext.lowerings.backends.portable.kernels.scans import library_rows
from inductor_ext.lowerings.device_code.addressing import DeviceProblem
from inductor_ext.lowerings.device_code.softmax import RowOutputs
from inductor_ext.lowerings.device_code.static import static


@static
class Config:
    block = 32
    axes = (0, 1)

    @static
    class q:
        size = 128
        chunks = (128,)
        starts = (0,)
        dtype = tl.bfloat16
        parts = 1
        mod = None

    @static
    class k:
        size = 128
        chunks = (128,)
        starts = (0,)
        dtype = tl.bfloat16
        parts = 1
        mod = None

    @static
    class v:
        size = 128
        chunks = (128,)
        starts = (0,)
        dtype = tl.bfloat16
        parts = 1
        mod = None


@triton.jit
def attention_library_rows(
    OUT, SUM, TAINT, B0, B1, NQ, OUT_s0, OUT_s1, OUT_s2, OUT_s3, PROBES,
):
    problem = DeviceProblem((B0, B1), NQ)
    out = Matrices(OUT, (OUT_s0, OUT_s1), OUT_s2, OUT_s3)
    rows = RowOutputs(None, SUM, taint=TAINT, probes=PROBES)
    library_rows(Config, problem=problem, out=out, rows=rows)
""",
    )


def test_surrogate_output():
    text = source(backward(), "attention_surrogate_output")
    expecttest.assert_expected_inline(
        text,
        """\
import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.backward import Statistics
from inductor_ext.lowerings.backends.portable.kernels.backward_dq import surrogate_output
from inductor_ext.lowerings.backends.portable.kernels.matrices import Matrices
from inductor_ext.lowerings.device_code.addressing import DeviceProblem
from inductor_ext.lowerings.device_code.static import static


@static
class Config:
    block = 32
    axes = (0, 1)
    largest = 3.3895313892515355e+38
    early_scale = 0.0625
    early_bits = 4.0

    @static
    class q:
        size = 128
        chunks = (128,)
        starts = (0,)
        dtype = tl.bfloat16
        parts = 1
        mod = None

    @static
    class k:
        size = 128
        chunks = (128,)
        starts = (0,)
        dtype = tl.bfloat16
        parts = 1
        mod = None

    @static
    class v:
        size = 128
        chunks = (128,)
        starts = (0,)
        dtype = tl.bfloat16
        parts = 1
        mod = None


@triton.jit
def attention_surrogate_output(
    DO, DQ, LSE, STATS, B0, B1, DO_s0, DO_s1, DO_s2, DO_s3, DQ_s0, DQ_s1, DQ_s2, DQ_s3, NQ, STATS_STRIDE,
):
    problem = DeviceProblem((B0, B1), NQ)
    do = Matrices(DO, (DO_s0, DO_s1), DO_s2, DO_s3)
    stats = Statistics(STATS, STATS_STRIDE)
    out = Matrices(DQ, (DQ_s0, DQ_s1), DQ_s2, DQ_s3)
    lse = LSE
    surrogate_output(Config, problem=problem, do=do, stats=stats, out=out, lse=lse)
""",
    )
