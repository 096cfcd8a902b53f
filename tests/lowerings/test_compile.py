"""Real compiles for cards that need not be present, the printed code, and the stated limits."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import triton

from inductor_ext import lowerings
from inductor_ext.errors import KernelBuildError
from inductor_ext.ir import SCORE, AuxTensor
from inductor_ext.lowerings.analysis.score import analyse
from inductor_ext.lowerings.backends.portable import aux_grads
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.codegen.compiler import Binary
from inductor_ext.lowerings.codegen.mods import LoopCode, dialect_for
from inductor_ext.lowerings.device import device_of
from tests.lowerings.harness import BF16, CARDS, Site, op
from tests.lowerings.offline import compile_site
from tests.lowerings.variants import VARIANTS
from tests.public import helpers

SHARED_MEMORY_KIB = {80: 163, 86: 99, 90: 227, 100: 227}


def python(*arguments, prefix=()):
    env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # so that memcheck sees where each tensor ends
    done = helpers.python(*arguments, env=env, timeout=None, prefix=prefix)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 86, pytest.param(90, marks=pytest.mark.core), 100])
def test_kernels_compile_and_fit(capability):
    kernels, first_choices = json.loads(python("-m", "tests.lowerings.offline", str(capability)))
    assert first_choices and all(first_choices.values()), "a first choice did not build, and a smaller one stood in"
    assert "attention_forward" in dict(kernels)
    assert 0 < max(shared for _, shared in kernels) <= SHARED_MEMORY_KIB[capability] * 1024


@pytest.mark.slow
@pytest.mark.core
def test_kernels_travel_with_torchs_cache_artifacts_whatever_triton_is_told_to_store(tmp_path):
    done = helpers.python("-m", "tests.lowerings.travelling", tmp_path, env={"TRITON_STORE_BINARY_ONLY": "1"})
    assert done.stdout.strip() == "[False, True, False]", done.stderr[-2000:]


def test_a_full_disk_is_not_remembered(monkeypatch):
    def refuse(*arguments):
        raise OSError("no space left")

    site = Site.random("cpu", dtype=BF16).frozen()
    monkeypatch.setattr(compiler, "_compile", refuse)
    with pytest.raises(KernelBuildError, match="no space left"):
        compile_site(site, 80)
    monkeypatch.setattr(compiler, "_compile", lambda *arguments: Binary(None))
    assert compile_site(site, 80)[0].chosen


@pytest.mark.parametrize(("training", "most"), [(False, 10), pytest.param(True, 24, marks=pytest.mark.slow)])
def test_many_shapes_need_few_builds(monkeypatch, training, most):
    builds = set()
    monkeypatch.setattr(
        compiler, "_compile", lambda kernel, parameters, _: builds.add((kernel, parameters)) or Binary(None)
    )
    for n in range(200):
        sizes = {"batch": (2 + n % 5, 2), "kv_batch": (2 + n % 5, 1 if training else 2), "queries": 70 + n}
        site = Site.random("cpu", width=32, dtype=BF16, **sizes)
        compile_site(VARIANTS["sinks"](site) if training else VARIANTS["padding"](site).frozen(), 90)
    assert 5 <= len(builds) <= most


@pytest.mark.parametrize(("operations", "tiling"), [(20, "hopper"), (60, "128x32"), (120, "128x16")])
def test_a_longer_score_gets_smaller_tiles(monkeypatch, operations, tiling):
    """So that the code which ptxas must schedule stays about the same size."""
    monkeypatch.setattr(compiler, "_compile", lambda *_: Binary(None))
    site = Site.random("cpu", batch=(8, 8), queries=1024, width=128, dtype=BF16).frozen()
    for number in range(operations // 2):
        site.score = op.add(op.abs(site.score), 1.0 + number)
    assert tiling in compile_site(site, 90)[0].name


@pytest.mark.slow
def test_unequal_narrow_heads_get_whole_descriptors():
    assert python("-m", "tests.lowerings.machine_code", "equal").strip() == "built"


@pytest.mark.slow
@pytest.mark.skipif(not triton.__version__.startswith("3.6."), reason="the fault is that of this Triton's ptxas")
def test_a_kernel_with_a_lost_descriptor_is_refused():
    assert "ptxas lost a tensor-core descriptor" in python("-m", "tests.lowerings.machine_code", "unequal")


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_is_clean_on_ragged_sizes():
    prefix = ("compute-sanitizer", "--error-exitcode=1", "--kernel-name", "regex=attention_|block_mask")
    assert "ERROR SUMMARY: 0 errors" in python("-m", "tests.lowerings.ragged", prefix=prefix)


def test_printed_code():
    expecttest = pytest.importorskip("expecttest")
    analysis = analyse(VARIANTS["top_k"](Site.random("cpu")).describe())
    code = LoopCode(analysis, dialect_for(analysis, "tl", interpreted=True), outer="j", checked=["j"])
    tile = code.tile("partial", checks_bounds=True)
    functions = {"hoist": code.hoist, "score_mod": tile.score_mod(), "prob_mod": tile.prob_mod()}
    functions["score_grad"] = tile.score_grad([1])
    expecttest.assert_expected_inline(
        "\n".join(each.text(name, "triton") for name, each in functions.items()),
        """\
@triton.jit
def hoist(b, fixed, aux):
    (NK, NQ, T0, T0_s0, T0_s1, T0_s2, T1, T1_s0, T1_s1, T1_s2) = aux
    (b0, b1) = b
    bi, j0, j = fixed
    _1 = tl.load(T0 + b0 * T0_s0 + b1 * T0_s1 + j * T0_s2, mask=(j < NK), other=0) != 0
    _2 = tl.load(T1 + b0 * T1_s0 + b1 * T1_s1 + j * T1_s2, mask=(j < NK), other=0)
    return (NQ, j, _1, _2)

@triton.jit
def score_mod(s, positions, closure):
    (NQ, j, _1, _2) = closure
    i0, i = positions
    _3 = 0.25
    _4 = s * _3
    _5 = i >= j
    _6 = _1 & _5
    _7 = -3.4028234663852886e+38
    _8 = tl.where(_6, _2, _7)
    _9 = _4 + _8
    return _9, (NQ, i, _3, _6)

@triton.jit
def prob_mod(p, closure):
    (NQ, i, _3, _6) = closure
    return p, p, (NQ, i, p, _3, _6)

@triton.jit
def score_grad(dp, delta, dlse, closure):
    (NQ, i, p, _3, _6) = closure
    _10 = dp * _3
    _11 = _10 - delta
    _12 = p * _11
    _13 = 0.0
    _14 = tl.where(_6, _12, _13)
    _15 = 4.0
    _16 = _14 * _15
    _17 = tl.where(i < NQ, _16, 0.0)
    return _12, (_17,)
""",
    )


def test_a_bias_gradient_reads_no_key_past_the_end():
    site = VARIANTS["bias_under_padding"](Site.random("cpu", batch=(2, 2), queries=200, dtype=BF16))
    problem = site.problem("backward", CARDS[90])
    (slot,) = problem.analysis.tile_slots
    text = aux_grads.dbias_choices(problem, slot)[0].plan.nodes[0].kernel.source
    loads = [line for line in text.splitlines() if "tl.load(" in line and " j * " in line]
    assert len(loads) >= 3 and all("(j < NK)" in line for line in loads)


def test_source_is_python_with_the_score_inlined():
    attention = VARIANTS["softcap"](Site.random("cpu", dtype=BF16)).describe()
    text = lowerings.Kernels(attention, lowerings.Options()).source()
    compile(text, "source", "exec")
    assert text.count("def attention_") == 3 and "tanh" in text


def test_a_card_before_sm_80_is_declined(monkeypatch):
    attention = Site.random("cpu").describe()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "the card is sm_75" in lowerings.unsupported(attention, torch.device("cuda", 0))


def test_a_site_whose_backward_does_not_fit_the_card_is_declined_ahead(monkeypatch):
    monkeypatch.setattr("inductor_ext.lowerings.kernels.device_of", lambda device: CARDS[86])
    site = Site.random("cpu", width=256, value_width=512)
    assert "the card has 99" in lowerings.unsupported(site.describe(), torch.device("cpu"))
    assert lowerings.unsupported(site.frozen().describe(), torch.device("cpu")) is None


def test_limits_are_named():
    attention, chain = Site.random("cpu").describe(), SCORE
    for n in range(500):
        chain = op.sin(chain)
        if n < 16:
            sines = chain
    for changes, reason in [
        ({"query": replace(attention.query, head_dim=577)}, "head size is 577, outside the limit of 1 to 576"),
        ({"value": replace(attention.value, dtype=torch.float64)}, "the value is torch.float64"),
        ({"aux": (AuxTensor(torch.float32, 0),) * 17}, "17 captured tensors, past the limit of 16"),
        ({"score_mod": op.add(op.cos(SCORE), sines)}, "17 sines and cosines, past the limit of 16"),
        ({"score_mod": chain}, "expression size is 502"),
    ]:
        assert reason in lowerings.unsupported(replace(attention, **changes), None)
    assert lowerings.unsupported(attention, None) is None


def test_the_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert "TRITON_INTERPRET=1" in lowerings.unsupported(Site.random("cpu").describe(), torch.device("cpu"))


def test_the_interpreter_takes_a_cards_tensors_too(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    device = device_of.__wrapped__(torch.device("cuda", 0))
    assert device.interpreted and not device.is_card
