"""The Hopper kernels, as generated. After a change that is meant, run with `EXPECTTEST_ACCEPT=1`."""

import pytest

from tests.golden.lowered import launches, plan_of, source

expecttest = pytest.importorskip("expecttest")


def test_forward_plan():
    text = launches(plan_of("forward", "hopper"))
    expecttest.assert_expected_inline(
        text,
        """\
COUNTER = workspace[1]
TAINT = workspace[B0 * B1, NQ]
launch attention_zeros[1]
    BUFFER0: *fp32 = COUNTER, BUFFER0_SIZE: i64 = 1
launch hopper_forward[min((NQ + 127) // 128 * (B0 * B1), 132)]
    K0: tma<bf16[128, 128]> = K[B0, B1, NK, 128], OUT: tma<bf16[64, 128]> = OUT[B0, B1, NQ, 128],
    OUT32: tma<fp32[64, 64]> = OUT32[B0, B1, NQ, 128], Q0: tma<bf16[64, 128]> = Q[B0, B1, NQ, 128],
    V: tma<bf16[128, 128]> = V[B0, B1, NK, 128], COUNTER: *fp32, MAX: *fp32, SUM: *fp32, TAINT: *fp32, B0: i32, B1: i32,
    HIGH: i32 = max(min(NK, 0), -NQ), LOW: i32 = -NQ, MATRICES: i32 = B0 * B1, NK: i32, NQ: i32, PROBES: i32 = 0,
    SECTION: i32 = min(B0 * B1, (132 + ((NQ + 127) // 128 - 1)) // ((NQ + 127) // 128)), TILES: i32 = (NQ + 127) // 128,
    WORK_TILES: i32 = (NQ + 127) // 128 * (B0 * B1)
launch attention_forward_fixup[132]
    K: *bf16, MAX: *fp32, OUT: *bf16, OUT32: *fp32, PEAKS: *fp32, Q: *bf16, SUM: *fp32, TAINT: *fp32, V: *bf16, B0: i32,
    B1: i32, HIGH: i32 = max(min(NK, 0), -NQ), K_s0: i32, K_s1: i32, K_s2: i32, K_s3: constexpr = 1, LOW: i32 = -NQ,
    NK: i32, NQ: i32, OUT_s0: i32, OUT_s1: i32, OUT_s2: i32, OUT_s3: constexpr = 1, PROBES: i32 = 0,
    QUERY_RUN: i32 = (B0 * B1 * ((NQ + 127) // 128) + 127) // 128, QUERY_TILES: i32 = B0 * B1 * ((NQ + 127) // 128),
    Q_s0: i32, Q_s1: i32, Q_s2: i32, Q_s3: constexpr = 1, V_s0: i32, V_s1: i32, V_s2: i32, V_s3: constexpr = 1""",
    )


def test_backward_plan():
    text = launches(plan_of("backward", "hopper"))
    expecttest.assert_expected_inline(
        text,
        """\
COUNTER = workspace[1]
DQ32 = workspace[B0 * B1, NQ, 128], or in OUT32
STATS = workspace[5, B0 * B1, (NQ + 127) // 128 * 128]
launch attention_backward_preprocess[B0 * B1 * ((NQ + 31) // 32)]
    COUNTER: *fp32, DO: *bf16, DQ32: *fp32, MAX: *fp32, OUT32: *fp32, STATS: *fp32, SUM: *fp32, B0: i32, B1: i32,
    DO_s0: i32, DO_s1: i32, DO_s2: i32, DO_s3: constexpr = 1, DQ32_s0: i32 = 128, MATRICES: i32 = B0 * B1, NQ: i32,
    SECTION: i32 = 16, STATS_STRIDE: i64 = B0 * B1 * ((NQ + 127) // 128 * 128)
launch hopper_backward[min((NK + 127) // 128 * (B0 * B1), 132)]
    DK: tma<bf16[64, 128]> = DK[B0, B1, NK, 128], DO: tma<bf16[64, 128]> = DO[B0, B1, NQ, 128],
    DQ32: tma<fp32[64, 64]> = DQ32[B0 * B1, NQ, 128], DV: tma<bf16[64, 128]> = DV[B0, B1, NK, 128],
    K: tma<bf16[128, 128]> = K[B0, B1, NK, 128], Q: tma<bf16[64, 128]> = Q[B0, B1, NQ, 128],
    STATS: tma<fp32[64]> = STATS[5, B0 * B1, (NQ + 127) // 128 * 128], V: tma<bf16[128, 128]> = V[B0, B1, NK, 128],
    COUNTER: *fp32, B0: i32, B1: i32, HIGH: i32 = max(min(NK, 0), -NQ), LOW: i32 = -NQ, MATRICES: i32 = B0 * B1,
    NK: i32, NQ: i32, SECTION: i32 = min(B0 * B1, (264 + ((NK + 127) // 128 - 1)) // ((NK + 127) // 128)),
    TILES: i32 = (NK + 127) // 128, WORK_TILES: i32 = (NK + 127) // 128 * (B0 * B1)
launch hopper_postprocess[B0 * B1 * ((NQ + 31) // 32)]
    DQ: *bf16, DQ32: *fp32, DQ_n0: i32 = B0, DQ_n1: i32 = B1, DQ_n2: i32 = NQ, DQ_s0: i32, DQ_s1: i32, DQ_s2: i32,
    LENGTH: i32 = NQ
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


def test_forward():
    text = source(plan_of("forward", "hopper"), "hopper_forward")
    expecttest.assert_expected_inline(
        text,
        """\
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from inductor_ext.lowerings.backends.hopper.kernels.forward import Tensors, forward
from inductor_ext.lowerings.backends.hopper.kernels.scheduler import Schedule
from inductor_ext.lowerings.device_code.addressing import DeviceProblem
from inductor_ext.lowerings.device_code.scheduling import Order
from inductor_ext.lowerings.device_code.softmax import RowOutputs
from inductor_ext.lowerings.device_code.static import static


@static
class Config:
    owns_keys = False
    warpgroups = 2
    step_size = 128
    axes = (0, 1)
    consumer_registers = 232
    producer_registers = 40
    work_stages = 2
    step_stages = 2
    computes_bias = False
    is_narrow = False
    stages_out32 = False
    head_dim = 128
    floor = -1477.0
    ceiling = 23637.0
    keep_scale = 1.0
    has_exact_sum = False
    query_mod = None
    output_mod = None
    sink = None
    q_bytes = 16384
    k_bytes = 32768

    @static
    class out:
        dtype = gl.bfloat16
        shape = (64, 128)
        bytes = 16384
        layout = gl.NVMMASharedLayout(128, 16, 2)
        axes = (0, 1)

    @static
    class out32:
        dtype = gl.float32
        shape = (64, 64)
        bytes = 16384
        layout = gl.NVMMASharedLayout(128, 32, 2)
        axes = (0, 1)

    @static
    class q0:
        dtype = gl.bfloat16
        shape = (64, 128)
        bytes = 16384
        layout = gl.NVMMASharedLayout(128, 16, 2)
        axes = (0, 1)
        column = 0

    @static
    class k0:
        dtype = gl.bfloat16
        shape = (128, 128)
        bytes = 32768
        layout = gl.NVMMASharedLayout(128, 16, 2)
        axes = (0, 1)
        column = 0

    @static
    class v:
        dtype = gl.bfloat16
        shape = (128, 128)
        bytes = 32768
        layout = gl.NVMMASharedLayout(128, 16, 2)
        axes = (0, 1)

    @gluon.jit
    def hoist(b, fixed, aux):
        bi, i0, i = fixed
        return (i,)

    @static
    class partial:
        kind = "partial"
        checks_bounds = False
        fetches = 0
        factor = 0.12751743082459868

        @gluon.jit
        def score_mod(s, positions, tiles, bit, closure):
            (i,) = closure
            j0, j = positions
            _1 = float("-inf")
            _2 = gl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _1, s], dtype=gl.float32, is_pure=True, pack=1)
            return _2, ()

    @static
    class full:
        kind = "full"
        checks_bounds = False
        fetches = 0
        factor = 0.12751743082459868

        @gluon.jit
        def score_mod(s, positions, tiles, bit, closure):
            return s, ()

    @gluon.jit
    def prob_mod(p, positions, closure):
        weights, counted = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $4, $3; shl.b32 $1, $0, 16; and.b32 $2, $0, 0xffff0000;", "=r,=f,=f,f,f", [p], (gl.bfloat16, gl.float32), True, 2)
        return weights, counted, ()

    q = (q0,)
    k = (k0,)


@gluon.jit
def hopper_forward(
    K0, OUT, OUT32, Q0, V, COUNTER, MAX, SUM, TAINT, B0, B1, HIGH, LOW, MATRICES, NK, NQ, PROBES, SECTION, TILES,
    WORK_TILES,
):
    problem = DeviceProblem((B0, B1), NQ, seqlen_k=NK, band=(LOW, HIGH), aux=())
    schedule = Schedule(WORK_TILES, TILES, Order(MATRICES, SECTION), COUNTER, None)
    tensors = Tensors(
        q=(Q0,),
        k=(K0,),
        v=V,
        out=OUT,
        out32=OUT32,
        rows=RowOutputs(MAX, SUM, taint=TAINT, probes=PROBES),
    )
    aux_maps = ()
    forward(Config, problem=problem, schedule=schedule, tensors=tensors, aux_maps=aux_maps)
""",
    )


def test_backward():
    text = source(plan_of("backward", "hopper"), "hopper_backward")
    expecttest.assert_expected_inline(
        text,
        """\
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from inductor_ext.lowerings.backends.hopper.kernels.backward import backward
from inductor_ext.lowerings.backends.hopper.kernels.over_keys import Tensors
from inductor_ext.lowerings.backends.hopper.kernels.scheduler import Schedule
from inductor_ext.lowerings.device_code.addressing import DeviceProblem
from inductor_ext.lowerings.device_code.scheduling import Order
from inductor_ext.lowerings.device_code.static import static


@static
class Config:
    owns_keys = True
    warpgroups = 2
    step_size = 64
    axes = (0, 1)
    consumer_registers = 240
    producer_registers = 24
    work_stages = 1
    step_stages = 3
    computes_bias = False
    uneven_keys = False
    accumulates = False
    key_axes = (0, 1)
    keep_scale = 1.0
    score_scale = 1.414213562373095
    releases_do_apart = False
    gradient_layout = gl.NVMMASharedLayout(128, 16, 2)

    @static
    class q:
        dtype = gl.bfloat16
        shape = (64, 128)
        bytes = 16384
        layout = gl.NVMMASharedLayout(128, 16, 2)
        axes = (0, 1)

    @static
    class k:
        dtype = gl.bfloat16
        shape = (128, 128)
        bytes = 32768
        layout = gl.NVMMASharedLayout(128, 16, 2)
        axes = (0, 1)

    @static
    class v:
        dtype = gl.bfloat16
        shape = (128, 128)
        bytes = 32768
        layout = gl.NVMMASharedLayout(128, 16, 2)
        axes = (0, 1)

    @static
    class do:
        dtype = gl.bfloat16
        shape = (64, 128)
        bytes = 16384
        layout = gl.NVMMASharedLayout(128, 16, 2)
        axes = (0, 1)

    @static
    class stats:
        dtype = gl.float32
        shape = (64,)
        bytes = 256
        layout = gl.NVMMASharedLayout(0, 32, 1)
        axes = ()

    @static
    class ds:
        dtype = gl.bfloat16
        shape = (128, 64)
        bytes = 16384
        layout = gl.NVMMASharedLayout(128, 16, 2)

    @static
    class staging:
        dtype = gl.float32
        shape = (64, 64)
        bytes = 16384
        layout = gl.NVMMASharedLayout(128, 32, 2)

    @gluon.jit
    def hoist(b, fixed, aux):
        bi, j0, j = fixed
        return (j,)

    @static
    class partial:
        kind = "partial"
        checks_bounds = False
        fetches = 0
        factor = 0.12751743082459868

        @gluon.jit
        def score_mod(s, positions, tiles, bit, closure):
            (j,) = closure
            i0, i = positions
            _5 = float("-inf")
            _6 = gl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _5, s], dtype=gl.float32, is_pure=True, pack=1)
            return _6, ()

        @gluon.jit
        def prob_mod(p, closure):
            return p, p, (p,)

        @gluon.jit
        def score_grad(dp, delta, dlse, closure):
            (p,) = closure
            _7 = 0.0625
            _8 = dp * _7
            _9 = _8 - delta
            _10 = p * _9
            return _10, ()

    @static
    class full:
        kind = "full"
        checks_bounds = False
        fetches = 0
        factor = 0.12751743082459868

        @gluon.jit
        def score_mod(s, positions, tiles, bit, closure):
            return s, ()

        @gluon.jit
        def prob_mod(p, closure):
            return p, p, (p,)

        @gluon.jit
        def score_grad(dp, delta, dlse, closure):
            (p,) = closure
            _1 = 0.0625
            _2 = dp * _1
            _3 = _2 - delta
            _4 = p * _3
            return _4, ()


@gluon.jit
def hopper_backward(
    DK, DO, DQ32, DV, K, Q, STATS, V, COUNTER, B0, B1, HIGH, LOW, MATRICES, NK, NQ, SECTION, TILES, WORK_TILES,
):
    problem = DeviceProblem((B0, B1), NQ, seqlen_k=NK, band=(LOW, HIGH), aux=())
    schedule = Schedule(WORK_TILES, TILES, Order(MATRICES, SECTION), COUNTER, None)
    tensors = Tensors(q=Q, k=K, v=V, do=DO, stats=STATS, dk=DK, dv=DV, aux_grads=(), dq32=DQ32)
    aux_maps = ()
    backward(Config, problem=problem, schedule=schedule, tensors=tensors, aux_maps=aux_maps)
""",
    )


def test_backward_of_wide_heads():
    text = source(plan_of("backward", "hopper", width=256), "hopper_backward_dkdv")
    expecttest.assert_expected_inline(
        text,
        """\
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from inductor_ext.lowerings.backends.hopper.kernels.backward_dkdv import backward_dkdv
from inductor_ext.lowerings.backends.hopper.kernels.copies import Rows
from inductor_ext.lowerings.backends.hopper.kernels.over_keys import Tensors
from inductor_ext.lowerings.backends.hopper.kernels.scheduler import Schedule
from inductor_ext.lowerings.device_code.addressing import DeviceProblem
from inductor_ext.lowerings.device_code.scheduling import Order
from inductor_ext.lowerings.device_code.static import static


@static
class Config:
    owns_keys = True
    warpgroups = 2
    step_size = 64
    axes = (0, 1)
    consumer_registers = 240
    producer_registers = 24
    work_stages = 1
    step_stages = 2
    computes_bias = False
    uneven_keys = False
    accumulates = False
    key_axes = (0, 1)
    keep_scale = 1.0
    score_scale = 1.0
    key_dim = 256
    value_dim = 256
    chunks = (256,)
    releases_do_apart = True

    @static
    class q:
        dtype = gl.bfloat16
        shape = (64, 256)
        bytes = 32768
        layout = gl.NVMMASharedLayout(128, 16, 2)
        axes = (0, 1)

    @static
    class k:
        dtype = gl.bfloat16
        shape = (64, 256)
        bytes = 32768
        layout = gl.NVMMASharedLayout(128, 16, 2)
        axes = (0, 1)

    @static
    class v:
        dtype = gl.bfloat16
        shape = (64, 256)
        bytes = 32768
        layout = gl.NVMMASharedLayout(128, 16, 2)
        axes = (0, 1)

    @static
    class do:
        dtype = gl.bfloat16
        shape = (64, 256)
        bytes = 32768
        layout = gl.NVMMASharedLayout(128, 16, 2)
        axes = (0, 1)

    @static
    class stats:
        dtype = gl.float32
        shape = (64,)
        bytes = 256
        layout = gl.NVMMASharedLayout(0, 32, 1)
        axes = ()

    @static
    class dp:
        dtype = gl.float32
        shape = (64, 64)
        bytes = 16384
        layout = gl.NVMMASharedLayout(128, 32, 2)

    @static
    class ds:
        dtype = gl.bfloat16
        shape = (64, 64)
        bytes = 8192
        layout = gl.NVMMASharedLayout(128, 16, 2)

    @gluon.jit
    def hoist(b, fixed, aux):
        bi, j0, j = fixed
        return (j,)

    @static
    class partial:
        kind = "partial"
        checks_bounds = False
        fetches = 0
        factor = 0.09016844005556021

        @gluon.jit
        def score_mod(s, positions, tiles, bit, closure):
            (j,) = closure
            i0, i = positions
            _5 = float("-inf")
            _6 = gl.inline_asm_elementwise("{ .reg .pred c<1>; setp.gt.s32 c0, $1, $2; selp.f32 $0, $3, $4, c0; }", "=f,r,r,f,f", [j, i, _5, s], dtype=gl.float32, is_pure=True, pack=1)
            return _6, ()

        @gluon.jit
        def prob_mod(p, closure):
            return p, p, (p,)

        @gluon.jit
        def score_grad(dp, delta, dlse, closure):
            (p,) = closure
            _7 = 0.0625
            _8 = dp * _7
            _9 = _8 - delta
            _10 = p * _9
            return _10, ()

    @static
    class full:
        kind = "full"
        checks_bounds = False
        fetches = 0
        factor = 0.09016844005556021

        @gluon.jit
        def score_mod(s, positions, tiles, bit, closure):
            return s, ()

        @gluon.jit
        def prob_mod(p, closure):
            return p, p, (p,)

        @gluon.jit
        def score_grad(dp, delta, dlse, closure):
            (p,) = closure
            _1 = 0.0625
            _2 = dp * _1
            _3 = _2 - delta
            _4 = p * _3
            return _4, ()


@gluon.jit
def hopper_backward_dkdv(
    DO, K, Q, STATS, V, COUNTER, DK, DV, B0, B1, DK_s0, DK_s1, DK_s2, DV_s0, DV_s1, DV_s2, HIGH, LOW, MATRICES, NK,
    NQ, SECTION, TILES, WORK_TILES,
):
    problem = DeviceProblem((B0, B1), NQ, seqlen_k=NK, band=(LOW, HIGH), aux=())
    schedule = Schedule(WORK_TILES, TILES, Order(MATRICES, SECTION), COUNTER, None)
    tensors = Tensors(
        q=Q,
        k=K,
        v=V,
        do=DO,
        stats=STATS,
        dk=Rows(DK, (DK_s0, DK_s1), DK_s2),
        dv=Rows(DV, (DV_s0, DV_s1), DV_s2),
        aux_grads=(),
    )
    aux_maps = ()
    backward_dkdv(Config, problem=problem, schedule=schedule, tensors=tensors, aux_maps=aux_maps)
""",
    )
