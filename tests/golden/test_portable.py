"""The portable kernels, as generated. After a change that is meant, run with `EXPECTTEST_ACCEPT=1`."""

import pytest

from tests.golden.lowered import launches, plan_of, source

expecttest = pytest.importorskip("expecttest")


def test_forward_plan():
    text = launches(plan_of("forward", "triton"))
    expecttest.assert_expected_inline(
        text,
        """\
TAINT = workspace[B0 * B1, NQ]
launch attention_forward[B0 * B1 * ((NQ + 127) // 128)]
    K: *bf16, MAX: *fp32, OUT: *bf16, OUT32: *fp32, PEAKS: *fp32, Q: *bf16, SUM: *fp32, TAINT: *fp32, V: *bf16, B0: i32,
    B1: i32, HIGH: i32 = max(min(NK, 0), -NQ), K_s0: i32, K_s1: i32, K_s2: i32, K_s3: constexpr = 1, LOW: i32 = -NQ,
    MATRICES: i32 = B0 * B1, NK: i32, NQ: i32, OUT_s0: i32, OUT_s1: i32, OUT_s2: i32, OUT_s3: constexpr = 1,
    PROBES: i32 = 0, Q_s0: i32, Q_s1: i32, Q_s2: i32, Q_s3: constexpr = 1, SECTION: i32 = 16, V_s0: i32, V_s1: i32,
    V_s2: i32, V_s3: constexpr = 1
launch attention_forward_fixup[132]
    K: *bf16, MAX: *fp32, OUT: *bf16, OUT32: *fp32, PEAKS: *fp32, Q: *bf16, SUM: *fp32, TAINT: *fp32, V: *bf16, B0: i32,
    B1: i32, HIGH: i32 = max(min(NK, 0), -NQ), K_s0: i32, K_s1: i32, K_s2: i32, K_s3: constexpr = 1, LOW: i32 = -NQ,
    NK: i32, NQ: i32, OUT_s0: i32, OUT_s1: i32, OUT_s2: i32, OUT_s3: constexpr = 1, PROBES: i32 = 0,
    QUERY_RUN: i32 = (B0 * B1 * ((NQ + 127) // 128) + 127) // 128, QUERY_TILES: i32 = B0 * B1 * ((NQ + 127) // 128),
    Q_s0: i32, Q_s1: i32, Q_s2: i32, Q_s3: constexpr = 1, V_s0: i32, V_s1: i32, V_s2: i32, V_s3: constexpr = 1""",
    )


def test_backward_plan():
    text = launches(plan_of("backward", "triton"))
    expecttest.assert_expected_inline(
        text,
        """\
STATS = workspace[5, B0 * B1, (NQ + 127) // 128 * 128]
launch attention_backward_dq[B0 * B1 * ((NQ + 127) // 128)]
    DO: *bf16, DQ: *bf16, K: *bf16, MAX: *fp32, OUT32: *fp32, Q: *bf16, STATS: *fp32, SUM: *fp32, V: *bf16, B0: i32,
    B1: i32, DO_s0: i32, DO_s1: i32, DO_s2: i32, DO_s3: constexpr = 1, DQ_s0: i32, DQ_s1: i32, DQ_s2: i32,
    DQ_s3: constexpr = 1, HIGH: i32 = max(min(NK, 0), -NQ), K_s0: i32, K_s1: i32, K_s2: i32, K_s3: constexpr = 1,
    LOW: i32 = -NQ, MATRICES: i32 = B0 * B1, NK: i32, NQ: i32, Q_s0: i32, Q_s1: i32, Q_s2: i32, Q_s3: constexpr = 1,
    SECTION: i32 = 16, STATS_STRIDE: i64 = B0 * B1 * ((NQ + 127) // 128 * 128), V_s0: i32, V_s1: i32, V_s2: i32,
    V_s3: constexpr = 1
launch attention_backward_dkdv[B0 * B1 * ((NK + 127) // 128)]
    DK: *bf16, DO: *bf16, DV: *bf16, K: *bf16, MAX: *fp32, Q: *bf16, STATS: *fp32, SUM: *fp32, V: *bf16, B0: i32,
    B1: i32, DK_s0: i32, DK_s1: i32, DK_s2: i32, DK_s3: constexpr = 1, DO_s0: i32, DO_s1: i32, DO_s2: i32,
    DO_s3: constexpr = 1, DV_s0: i32, DV_s1: i32, DV_s2: i32, DV_s3: constexpr = 1, HIGH: i32 = max(min(NK, 0), -NQ),
    K_s0: i32, K_s1: i32, K_s2: i32, K_s3: constexpr = 1, LOW: i32 = -NQ, MATRICES: i32 = B0 * B1, MEMBERS: i32 = 1,
    NK: i32, NQ: i32, Q_s0: i32, Q_s1: i32, Q_s2: i32, Q_s3: constexpr = 1, SECTION: i32 = 16, SPLITS: i32 = 1,
    STATS_STRIDE: i64 = B0 * B1 * ((NQ + 127) // 128 * 128), V_s0: i32, V_s1: i32, V_s2: i32, V_s3: constexpr = 1""",
    )


def test_forward():
    text = source(plan_of("forward", "triton"), "attention_forward")
    expecttest.assert_expected_inline(
        text,
        """\
import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.careful import Outputs
from inductor_ext.lowerings.backends.portable.kernels.forward import forward
from inductor_ext.lowerings.backends.portable.kernels.matrices import Matrices, Operands
from inductor_ext.lowerings.device_code.addressing import DeviceProblem
from inductor_ext.lowerings.device_code.scheduling import Order
from inductor_ext.lowerings.device_code.softmax import RowOutputs
from inductor_ext.lowerings.device_code.static import static


@static
class Config:
    block = 128
    axes = (0, 1)
    gqa_axis = None
    floor = -1477.0
    has_exact_sum = False
    value_in_key = False
    key_range = None
    writes_caches = False
    ceiling = 23637.0
    score_limit = None
    keep_scale = 1.0
    sink = None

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

    @static
    class output:
        mod = None

    @triton.jit
    def hoist(b, fixed, aux):
        bi, i0, i = fixed
        return (i,)

    @static
    class partial:
        kind = "partial"
        size = 128
        stages = None
        checks_bounds = False
        factor = 0.12751743082459868

        @triton.jit
        def score_mod(s, positions, closure):
            (i,) = closure
            j0, j = positions
            _1 = float("-inf")
            _2 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _1, s], dtype=tl.float32, is_pure=True, pack=1)
            return _2, ()

        @triton.jit
        def prob_mod(p, closure):
            weights, counted = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $4, $3; shl.b32 $1, $0, 16; and.b32 $2, $0, 0xffff0000;", "=r,=f,=f,f,f", [p], (tl.bfloat16, tl.float32), True, 2)
            return weights, counted, ()

    @static
    class full:
        kind = "full"
        size = 128
        stages = None
        checks_bounds = False
        factor = 0.12751743082459868

        @triton.jit
        def score_mod(s, positions, closure):
            return s, ()

        @triton.jit
        def prob_mod(p, closure):
            weights, counted = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $4, $3; shl.b32 $1, $0, 16; and.b32 $2, $0, 0xffff0000;", "=r,=f,=f,f,f", [p], (tl.bfloat16, tl.float32), True, 2)
            return weights, counted, ()


@triton.jit
def attention_forward(
    K, MAX, OUT, OUT32, PEAKS, Q, SUM, TAINT, V, B0, B1, HIGH, K_s0, K_s1, K_s2, K_s3, LOW, MATRICES, NK, NQ,
    OUT_s0, OUT_s1, OUT_s2, OUT_s3, PROBES, Q_s0, Q_s1, Q_s2, Q_s3, SECTION, V_s0, V_s1, V_s2, V_s3,
):
    problem = DeviceProblem((B0, B1), NQ, seqlen_k=NK, band=(LOW, HIGH), aux=())
    operands = Operands(
        Matrices(Q, (Q_s0, Q_s1), Q_s2, Q_s3),
        Matrices(K, (K_s0, K_s1), K_s2, K_s3),
        Matrices(V, (V_s0, V_s1), V_s2, V_s3),
    )
    order = Order(MATRICES, SECTION)
    outputs = Outputs(
        Matrices(OUT, (OUT_s0, OUT_s1), OUT_s2, OUT_s3),
        OUT32,
        RowOutputs(MAX, sum=SUM, taint=TAINT, probes=PROBES),
        peaks=PEAKS,
    )
    forward(Config, problem=problem, operands=operands, order=order, outputs=outputs)
""",
    )


def test_backward_over_queries():
    text = source(plan_of("backward", "triton"), "attention_backward_dq")
    expecttest.assert_expected_inline(
        text,
        """\
import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.backward import Statistics
from inductor_ext.lowerings.backends.portable.kernels.backward_dq import backward_dq
from inductor_ext.lowerings.backends.portable.kernels.matrices import Matrices, Operands
from inductor_ext.lowerings.device_code.addressing import DeviceProblem
from inductor_ext.lowerings.device_code.scheduling import Order
from inductor_ext.lowerings.device_code.static import static


@static
class Config:
    block = 128
    axes = (0, 1)
    precise = False
    aux_widths = ()
    early_scale = 0.0625
    sink = None
    sink_grad = None
    score_scale = 1.414213562373095
    has_dq = True
    reads_masked = True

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
    def hoist(b, fixed, aux):
        (NK,) = aux
        bi, i0, i = fixed
        return (NK, i)

    @static
    class full:
        kind = "full"
        size = 64
        stages = None
        checks_bounds = False
        factor = 0.12751743082459868

        @triton.jit
        def score_mod(s, positions, closure):
            _1 = tl.clamp(s, -3.4028234663852886e+38, 3.4028234663852886e+38)
            return _1, ()

        @triton.jit
        def prob_mod(p, closure):
            return p, p, (p,)

        @triton.jit
        def score_grad(dp, delta, dlse, closure):
            (p,) = closure
            _2 = 0.0625
            _3 = dp * _2
            _4 = _3 - delta
            _5 = p * _4
            return _5, ()

    @static
    class partial:
        kind = "partial"
        size = 64
        stages = None
        checks_bounds = False
        factor = 0.12751743082459868

        @triton.jit
        def score_mod(s, positions, closure):
            (_, i) = closure
            j0, j = positions
            _6 = tl.clamp(s, -3.4028234663852886e+38, 3.4028234663852886e+38)
            _7 = float("-inf")
            _8 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _7, _6], dtype=tl.float32, is_pure=True, pack=1)
            return _8, ()

        @triton.jit
        def prob_mod(p, closure):
            return p, p, (p,)

        @triton.jit
        def score_grad(dp, delta, dlse, closure):
            (p,) = closure
            _9 = 0.0625
            _10 = dp * _9
            _11 = _10 - delta
            _12 = p * _11
            return _12, ()

    @static
    class careful:
        kind = "careful"
        size = 32
        stages = 2
        checks_bounds = True
        shrink = 0.0625

        @triton.jit
        def score_mod(s, positions, closure):
            (NK, i) = closure
            j0, j = positions
            _13 = 1.4142135381698608
            _14 = s * _13
            _15 = float("-inf")
            _16 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _15, _14], dtype=tl.float32, is_pure=True, pack=1)
            return _16, (NK, i, j)

        @triton.jit
        def prob_mod(p, closure):
            (NK, i, j) = closure
            return p, p, (NK, i, j, p)

        @triton.jit
        def score_grad(dp, delta, dlse, closure):
            (NK, i, j, p) = closure
            _17 = 0.0
            _18 = 1.0
            _19 = 0.0625
            _20 = dp * _19
            _21 = -0.0625
            _22 = delta * _21
            _23 = _20 + _22
            _24 = _23 * _17
            _25 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.eq.f32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,f,f,f,f", [p, _18, _24, _23], dtype=tl.float32, is_pure=True, pack=1)
            _26 = dlse * _19
            _27 = _25 + _26
            _28 = p * _27
            _29 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _17, _28], dtype=tl.float32, is_pure=True, pack=1)
            _30 = tl.where(j < NK, _29, 0.0)
            return _30, ()


@triton.jit
def attention_backward_dq(
    DO, DQ, K, MAX, OUT32, Q, STATS, SUM, V, B0, B1, DO_s0, DO_s1, DO_s2, DO_s3, DQ_s0, DQ_s1, DQ_s2, DQ_s3, HIGH,
    K_s0, K_s1, K_s2, K_s3, LOW, MATRICES, NK, NQ, Q_s0, Q_s1, Q_s2, Q_s3, SECTION, STATS_STRIDE, V_s0, V_s1, V_s2,
    V_s3,
):
    problem = DeviceProblem((B0, B1), NQ, seqlen_k=NK, band=(LOW, HIGH), aux=(NK,))
    order = Order(MATRICES, SECTION)
    out32 = OUT32
    stats = Statistics(STATS, STATS_STRIDE, MAX, SUM, None)
    aux_grads = ()
    operands = Operands(
        Matrices(Q, (Q_s0, Q_s1), Q_s2, Q_s3),
        Matrices(K, (K_s0, K_s1), K_s2, K_s3),
        Matrices(V, (V_s0, V_s1), V_s2, V_s3),
        Matrices(DO, (DO_s0, DO_s1), DO_s2, DO_s3),
    )
    dq = Matrices(DQ, (DQ_s0, DQ_s1), DQ_s2, DQ_s3)
    backward_dq(
        Config,
        problem=problem,
        order=order,
        out32=out32,
        stats=stats,
        aux_grads=aux_grads,
        operands=operands,
        dq=dq,
    )
""",
    )


def test_backward_over_keys():
    text = source(plan_of("backward", "triton"), "attention_backward_dkdv")
    expecttest.assert_expected_inline(
        text,
        """\
import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.backward import Statistics
from inductor_ext.lowerings.backends.portable.kernels.backward_dkdv import Gradients, backward_dkdv
from inductor_ext.lowerings.backends.portable.kernels.matrices import Matrices, Operands
from inductor_ext.lowerings.device_code.addressing import DeviceProblem
from inductor_ext.lowerings.device_code.scheduling import Order
from inductor_ext.lowerings.device_code.static import static


@static
class Config:
    block = 128
    axes = (0, 1)
    shared_axes = ()
    has_dk = True
    has_dv = True
    precise = False
    keep_scale = 1.0
    score_scale = 1.414213562373095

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
    def hoist(b, fixed, aux):
        (NQ,) = aux
        bi, j0, j = fixed
        return (NQ, j)

    @static
    class full:
        kind = "full"
        size = 64
        stages = None
        checks_bounds = False
        factor = 0.12751743082459868

        @triton.jit
        def score_mod(s, positions, closure):
            _1 = tl.clamp(s, -3.4028234663852886e+38, 3.4028234663852886e+38)
            return _1, ()

        @triton.jit
        def prob_mod(p, closure):
            return p, p, (p,)

        @triton.jit
        def score_grad(dp, delta, dlse, closure):
            (p,) = closure
            _2 = 0.0625
            _3 = dp * _2
            _4 = _3 - delta
            _5 = p * _4
            return _5, ()

    @static
    class partial:
        kind = "partial"
        size = 64
        stages = None
        checks_bounds = False
        factor = 0.12751743082459868

        @triton.jit
        def score_mod(s, positions, closure):
            (_, j) = closure
            i0, i = positions
            _6 = tl.clamp(s, -3.4028234663852886e+38, 3.4028234663852886e+38)
            _7 = float("-inf")
            _8 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _7, _6], dtype=tl.float32, is_pure=True, pack=1)
            return _8, ()

        @triton.jit
        def prob_mod(p, closure):
            return p, p, (p,)

        @triton.jit
        def score_grad(dp, delta, dlse, closure):
            (p,) = closure
            _9 = 0.0625
            _10 = dp * _9
            _11 = _10 - delta
            _12 = p * _11
            return _12, ()

    @static
    class careful:
        kind = "careful"
        size = 32
        stages = 2
        checks_bounds = True
        shrink = 0.0625

        @triton.jit
        def score_mod(s, positions, closure):
            (NQ, j) = closure
            i0, i = positions
            _13 = 1.4142135381698608
            _14 = s * _13
            _15 = float("-inf")
            _16 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _15, _14], dtype=tl.float32, is_pure=True, pack=1)
            return _16, (NQ, i, j)

        @triton.jit
        def prob_mod(p, closure):
            (NQ, i, j) = closure
            return p, p, (NQ, i, j, p)

        @triton.jit
        def score_grad(dp, delta, dlse, closure):
            (NQ, i, j, p) = closure
            _17 = 0.0
            _18 = 1.0
            _19 = 0.0625
            _20 = dp * _19
            _21 = -0.0625
            _22 = delta * _21
            _23 = _20 + _22
            _24 = _23 * _17
            _25 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.eq.f32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,f,f,f,f", [p, _18, _24, _23], dtype=tl.float32, is_pure=True, pack=1)
            _26 = dlse * _19
            _27 = _25 + _26
            _28 = p * _27
            _29 = tl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _17, _28], dtype=tl.float32, is_pure=True, pack=1)
            _30 = tl.where(i < NQ, _29, 0.0)
            return _30, ()


@triton.jit
def attention_backward_dkdv(
    DK, DO, DV, K, MAX, Q, STATS, SUM, V, B0, B1, DK_s0, DK_s1, DK_s2, DK_s3, DO_s0, DO_s1, DO_s2, DO_s3, DV_s0,
    DV_s1, DV_s2, DV_s3, HIGH, K_s0, K_s1, K_s2, K_s3, LOW, MATRICES, MEMBERS, NK, NQ, Q_s0, Q_s1, Q_s2, Q_s3,
    SECTION, SPLITS, STATS_STRIDE, V_s0, V_s1, V_s2, V_s3,
):
    problem = DeviceProblem((B0, B1), NQ, seqlen_k=NK, band=(LOW, HIGH), aux=(NQ,))
    order = Order(MATRICES, SECTION)
    num_splits = SPLITS
    operands = Operands(
        Matrices(Q, (Q_s0, Q_s1), Q_s2, Q_s3),
        Matrices(K, (K_s0, K_s1), K_s2, K_s3),
        Matrices(V, (V_s0, V_s1), V_s2, V_s3),
        Matrices(DO, (DO_s0, DO_s1), DO_s2, DO_s3),
    )
    stats = Statistics(STATS, STATS_STRIDE, MAX, SUM, None)
    gradients = Gradients(
        Matrices(DK, (None, DK_s0, DK_s1), DK_s2, DK_s3),
        Matrices(DV, (None, DV_s0, DV_s1), DV_s2, DV_s3),
        (),
    )
    members = MEMBERS
    backward_dkdv(
        Config,
        problem=problem,
        order=order,
        num_splits=num_splits,
        operands=operands,
        stats=stats,
        gradients=gradients,
        members=members,
    )
""",
    )
