"""The backward for few keys, as generated. After a change that is meant, run with `EXPECTTEST_ACCEPT=1`."""

import pytest

from inductor_ext.lowerings.backends.short.backend import BACKEND
from tests.golden.lowered import source
from tests.lowerings.harness import BF16, CARDS, Site
from tests.lowerings.variants import VARIANTS

expecttest = pytest.importorskip("expecttest")


def test_backward():
    site = VARIANTS["learned_bias"](Site.random("cpu", batch=(64, 4), queries=49, width=32, dtype=BF16))
    text = source(BACKEND.choices(site.problem("backward", CARDS[90]))[0].plan, "short_backward")
    expecttest.assert_expected_inline(
        text,
        """\
import triton
import triton.language as tl

from inductor_ext.lowerings.backends.portable.kernels.backward import Statistics
from inductor_ext.lowerings.backends.portable.kernels.matrices import Matrices, Operands
from inductor_ext.lowerings.backends.short.kernels import Steps, backward
from inductor_ext.lowerings.device_code.addressing import DeviceProblem
from inductor_ext.lowerings.device_code.static import static


@static
class Config:
    block = 64
    axes = (1,)
    over_batch = True
    step_axes = (0,)
    stages = 2
    keys = (64,)
    key_starts = (0,)
    keep_scale = 1.0
    precise = False
    own_delta = True
    is_plain = False
    early_scale = 0.125
    score_scale = 1.414213562373095
    has_dq = True
    has_dk = True
    has_dv = True

    @static
    class q:
        size = 32
        chunks = (32,)
        starts = (0,)
        dtype = tl.bfloat16
        parts = 1
        mod = None

    @static
    class k:
        size = 32
        chunks = (32,)
        starts = (0,)
        dtype = tl.bfloat16
        parts = 1
        mod = None

    @static
    class v:
        size = 32
        chunks = (32,)
        starts = (0,)
        dtype = tl.bfloat16
        parts = 1
        mod = None

    @triton.jit
    def hoist(b, fixed, aux):
        (NK, NQ, T0, T0_s0, T0_s1, T0_s2, TABLES, TABLES_s0, TABLES_s1, TABLES_s2) = aux
        (b0, b1) = b
        i0, i, j0, j = fixed
        _1 = tl.load(T0 + b1 * T0_s0 + j * T0_s2 + i * T0_s1, mask=(i < NQ) & (j < NK), other=0).to(tl.float32)
        return (NK, NQ, TABLES, TABLES_s0, TABLES_s1, TABLES_s2, b1, i, j, _1)

    @static
    class mods:
        kind = "partial"
        factor = 1.4426950408889634

        @triton.jit
        def score_mod(s, positions, closure):
            (_, _, _, _, _, _, _, _, _, _1) = closure
            _2 = tl.clamp(s, -3.4028234663852886e+38, 3.4028234663852886e+38)
            _3 = 0.1767766922712326
            _4 = _2 * _3
            _5 = _4 + _1
            return _5, ()

        @triton.jit
        def prob_mod(p, closure):
            return p, p, (p,)

        @triton.jit
        def score_grad(dp, delta, dlse, closure):
            (p,) = closure
            _6 = 0.125
            _7 = dp * _6
            _8 = _7 - delta
            _9 = p * _8
            _10 = 8.0
            _11 = _9 * _10
            return _9, (_11,)

    @triton.jit
    def destination(closure):
        (NK, NQ, TABLES, TABLES_s0, TABLES_s1, TABLES_s2, b1, i, j, _) = closure
        return TABLES + b1 * TABLES_s0 + j * TABLES_s2 + i * TABLES_s1, (i < NQ) & (j < NK)


@triton.jit
def short_backward(
    DK, DO, DQ, DV, K, MAX, Q, STATS, SUM, T0, TABLES, V, B0, B1, DK_s0, DK_s1, DK_s2, DK_s3, DO_s0, DO_s1, DO_s2,
    DO_s3, DQ_s0, DQ_s1, DQ_s2, DQ_s3, DV_s0, DV_s1, DV_s2, DV_s3, GROUPS, K_s0, K_s1, K_s2, K_s3, NK, NQ, Q_s0,
    Q_s1, Q_s2, Q_s3, SPLITS, STATS_STRIDE, STEPS, T0_s0, T0_s1, T0_s2, TABLES_s0, TABLES_s1, TABLES_s2, V_s0, V_s1,
    V_s2, V_s3,
):
    operands = Operands(
        Matrices(Q, (Q_s0, Q_s1), Q_s2, Q_s3),
        Matrices(K, (K_s0, K_s1), K_s2, K_s3),
        Matrices(V, (V_s0, V_s1), V_s2, V_s3),
        Matrices(DO, (DO_s0, DO_s1), DO_s2, DO_s3),
    )
    stats = Statistics(STATS, STATS_STRIDE, MAX, SUM, None)
    dq = Matrices(DQ, (DQ_s0, DQ_s1), DQ_s2, DQ_s3)
    dk = Matrices(DK, (None, DK_s0, DK_s1), DK_s2, DK_s3)
    dv = Matrices(DV, (None, DV_s0, DV_s1), DV_s2, DV_s3)
    problem = DeviceProblem(
        (B0, B1),
        NQ,
        seqlen_k=NK,
        aux=(NK, NQ, T0, T0_s0, T0_s1, T0_s2, TABLES, TABLES_s0, TABLES_s1, TABLES_s2),
    )
    steps = Steps(GROUPS, STEPS, SPLITS)
    backward(Config, operands=operands, stats=stats, dq=dq, dk=dk, dv=dv, problem=problem, steps=steps)
""",
    )
