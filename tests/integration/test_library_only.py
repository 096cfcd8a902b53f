"""Where we have no kernel, a site runs on PyTorch's own fused attention, with eager's meaning."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from inductor_ext import InductorExtWarning
from inductor_ext.lowerings.analysis import support
from inductor_ext.lowerings.library_only import careful, passes
from inductor_ext.lowerings.library_only.libraries import LIBRARIES
from inductor_ext.records import NoteKind
from tests.attention import (
    DEVICE,
    assert_agrees,
    assert_fused,
    biased,
    cases,
    check,
    check_declined,
    compiled,
    evaluate,
    grid,
    plain,
    qkv,
    rand,
    saved_bytes,
    scores,
    sites,
)

B, H, T, D = 2, 4, 24, 16
LIBRARY = LIBRARIES[DEVICE]
MIN = torch.finfo(torch.float32).min
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_our_kernels(monkeypatch):
    monkeypatch.setattr(support, "_has_triton", lambda: False)


def causal(q, k, v):
    i, j = grid(q.shape[-2], k.shape[-2])
    return scores(q, k).masked_fill(j > i, -math.inf).softmax(-1) @ v


def filled(q, k, v, bias):
    return scores(q, k).masked_fill(bias < 0, MIN).softmax(-1) @ v


def clamped(q, k, v, bias):
    return torch.max(scores(q, k) + bias, torch.tensor(MIN)).softmax(-1) @ v


def left_padded(fill):
    """A causal mask under which the first rows of one sequence see no key."""
    i, j = grid(T)
    first = torch.tensor([0, 5], device=DEVICE)[:, None, None, None]
    return torch.where((j <= i) & (j >= first), 0.0, fill)


def agrees_with_eager(function, fn, *args):
    """For values at which float64 means something else."""
    eager = evaluate(fn, args)
    assert_agrees(evaluate(function, args), eager, [each.double() for each in eager])
    assert_fused()


@pytest.mark.core
def test_a_causal_site_through_inductor():
    def layer(x, cos):
        q, k, v = x.view(B, -1, 3, H, D).permute(2, 0, 3, 1, 4)
        return causal(q * cos, k * cos, v).transpose(1, 2).flatten(2)

    args = rand(B, 128, 3 * H * D), rand(128, D, grad=False)
    site = check(layer, *args, codegen=True)
    assert site.kernel == LIBRARY.name and {"output", "grad_query", "grad_key", "grad_value"} == set(site.latest)
    assert saved_bytes(compiled(layer), *args) < B * H * 128 * 128 * 4


@pytest.mark.parametrize("fn", [biased, filled, pytest.param(clamped, marks=slow)])
def test_rows_that_see_no_key(fn, quick):
    function = compiled(fn, guard="off")
    for fill in (MIN, -math.inf, -1e4):
        agrees_with_eager(function, fn, *qkv(B, H, T, D), left_padded(fill))


@pytest.mark.parametrize("masked", [False, pytest.param(True, marks=slow)])
def test_numbers_that_are_not_finite(masked, quick):
    fn, rest = (filled, [left_padded(-1.0)]) if masked else (causal, [])
    function = compiled(fn, guard="off")
    for operand in range(3):
        for bad in (math.nan, math.inf):
            args = qkv(B, H, T, D)
            args[operand].data[1, 2, 3, 4] = bad
            agrees_with_eager(function, fn, *args, *rest)


@pytest.fixture
def causal_switches(monkeypatch):
    """Those of the library's calls, forward and backward."""
    seen = []

    def noting(function):
        return lambda *args: seen.append(args[-2]) or function(*args)

    passes = {"forward": noting(LIBRARY.forward), "backward": noting(LIBRARY.backward)}
    monkeypatch.setitem(LIBRARIES, DEVICE, replace(LIBRARY, **passes))
    return seen


def spoil(place, number):
    def edit(*args):
        args[place[0]].data[(..., *place[1:])] = number

    return edit


@pytest.mark.skipif(math.isinf(LIBRARY.skips_from), reason="this device's library is not asked to")
@pytest.mark.parametrize(
    ("fill", "edit", "skips"),
    [
        (MIN, None, True),
        (-math.inf, None, True),
        (-1e4, None, True),
        (MIN, spoil((2, 700, 0), math.nan), True),
        (MIN, spoil((1, 700, 0), math.inf), False),
        *((MIN, spoil((3, *place), 0.0), False) for place in [(0, 1), (127, 128), (130, 799), (798, 799)]),
        (MIN, spoil((3, 200, 600), math.nan), False),
    ],
)
def test_a_causal_mask_within_a_bias_skips_the_later_keys(fill, edit, skips, causal_switches, quick):
    i, j = grid(800)
    args = (*qkv(1, 1, 800, D), torch.where((j <= i) & (j >= 5), 0.0, fill))
    if edit:
        edit(*args)
    agrees_with_eager(compiled(biased, guard="off"), biased, *args)
    assert set(causal_switches) == {skips}


def test_a_later_key_that_outweighs_its_mask_is_not_skipped(causal_switches, quick):
    (i, j), (q, k, v) = grid(800), qkv(1, 1, 800, D)
    k.detach()[..., 700, 0] = 1e5
    agrees_with_eager(compiled(biased, guard="off"), biased, q, k, v, torch.where(j <= i, 0.0, -1e4))
    assert causal_switches == [False]


@pytest.mark.parametrize(("entry", "queries"), [(1e3, 1), (1e5, 1), (1e5, 1e-3)])
@pytest.mark.parametrize("empty", [0, 150])
def test_the_queries_gradient_beside_an_outsized_key(entry, queries, empty, quick):
    q, k, v = qkv(1, 2, 200, D)
    q.detach().mul_(queries)
    k.detach()[0, 1, 20, 0], k.detach()[..., 200 - empty :, :] = entry, 0
    check(plain, q, k, v)


@pytest.mark.parametrize(("factor", "notes"), [(64, []), (math.nan, ["key held a NaN or an infinity."])])
def test_a_spike_between_checks_is_seen(factor, notes, quick):
    function, (q, k, v) = compiled(causal), qkv(B, H, T, D, grad=False)
    spiked = k.clone()
    spiked[1, 2, 3] *= factor
    for step in range(1, 14):
        function(q, spiked if step == 3 else k, v).sum().item()
    assert_fused()
    assert len({each.step for each in sites()[0].history}) == 2
    assert [note.partition(", ")[2] for note in sites()[0].notes] == notes


def test_scores_that_overflow_unless_the_query_is_scaled_first(quick):
    def scaled_first(q, k, v):
        return ((q / 4) @ k.mT).softmax(-1) @ v

    q, k, v = qkv(B, H, T, D)
    q.data[..., 0], k.data[..., 0] = 0, 0
    q.data[..., 5, 0], k.data[..., 3, 0] = 2.0**64, 2.0**65
    assert scaled_first(q, k, v).isfinite().all()
    agrees_with_eager(compiled(scaled_first, guard="off"), scaled_first, q, k, v)


def test_a_scale_that_changes_between_calls(quick):
    """Under `dynamic=True` it is a tensor, as any module's is."""

    def scaled(q, k, v, mask, scale):
        return (q @ k.mT * scale + mask).softmax(-1) @ v

    function = compiled(scaled, dynamic=True)
    for scale in (0.25, 0.4, -0.3):
        agrees_with_eager(function, scaled, *qkv(B, H, T, D), left_padded(MIN), scale)
    assert "t0" in sites()[0].formula["score"].split("+")[0]


def test_a_bias_for_each_head_is_built_in_parts(monkeypatch, quick):
    def grouped(q, k, v, slopes, mask):
        k, v = (each.repeat_interleave(2, 1) for each in (k, v))
        return (scores(q, k) + slopes * grid(T)[1] + mask).softmax(-1) @ v

    def forward(q, k, v, bias, *rest):
        sizes.append(bias.numel())
        return LIBRARY.forward(q, k, v, bias, *rest)

    sizes = []
    monkeypatch.setitem(LIBRARIES, DEVICE, replace(LIBRARY, forward=forward, bias_elements=T * T))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(careful, "SCORES_AT_ONCE", 2 * H * T)
    args = rand(B, H, T, D), rand(B, 2, T, D), rand(B, 2, T, 12), rand(H, 1, 1, std=0.1, grad=False), left_padded(MIN)
    agrees_with_eager(compiled(grouped), grouped, *args)
    assert sizes == [T * T] * B * H


def test_heads_too_wide_for_our_kernels(monkeypatch):
    monkeypatch.undo()
    site = check(lambda q, k, v, cos: plain(q * cos, k * cos, v), *qkv(1, 2, 8, 640), rand(8, 640, std=0.3, grad=False))
    assert site.kernel == LIBRARY.name


@slow
@cases(
    window=lambda q, k, v: scores(q, k).masked_fill((grid(T)[0] - grid(T)[1]).abs() > 3, -1e9).softmax(-1) @ v,
    fewer_queries=lambda q, k, v: causal(q[:, :, :5], k, v),
    no_batch=lambda q, k, v: causal(q[0, 0], k[0, 0], v[0, 0]),
    shared_keys=lambda q, k, v: causal(q, k[:1], v[:, :1]),
    one_tensor=lambda q, k, v: plain(q, q, q),
    frozen_keys=lambda q, k, v: plain(q, k.detach(), v),
    scaled_last=lambda q, k, v: ((q @ k.mT - 3 * grid(T)[1]) / 4).softmax(-1) @ v,
    row_bias=lambda q, k, v: (scores(q, k) + grid(T)[0]).softmax(-1) @ v,
    gathered=lambda q, k, v: (scores(q, k) + k.detach()[0, 0, :, 0][(grid(T)[0] - grid(T)[1]).abs()]).softmax(-1) @ v,
    huge_scores=lambda q, k, v: (scores(q, k) + 1e4 * (grid(T)[1] == 3)).softmax(-1) @ v,
)
def test_forms(fn):
    assert check(fn, *qkv(B, H, T, D)).kernel == LIBRARY.name


@slow
def test_inference_at_changing_lengths(quick):
    function = compiled(causal, dynamic=True)
    for length in (5, 40):
        agrees_with_eager(function, causal, *qkv(B, H, length, D, grad=False))


@slow
def test_sixteen_bits_fall_back_to_float32_where_the_rounded_output_spoils_the_gradient(quick):
    assert check(causal, *qkv(B, H, T, D, dtype=torch.bfloat16)).kernel == LIBRARY.name

    args = rand(B, H, 256, D, dtype=torch.float16, std=0.05), *qkv(B, H, 256, D, dtype=torch.float16, mean=20.0)[1:]
    assert_agrees(evaluate(compiled(plain), args), evaluate(plain, args), evaluate(plain, args, wide=True))
    site = sites()[1]
    assert (site.status, site.kernel) == ("fused", f"{LIBRARY.name}, float32")
    assert [note.kind for note in site.notes] == [NoteKind.FELL_BACK]


@slow
def test_a_cuda_graph_gets_the_careful_path(monkeypatch, quick):
    monkeypatch.setattr(passes, "_is_capturing", lambda tensor: True)
    monkeypatch.setitem(LIBRARIES, DEVICE, replace(LIBRARY, forward=None, backward=None))
    agrees_with_eager(compiled(filled, guard="off"), filled, *qkv(B, H, T, D), left_padded(-1.0))


@slow
def test_a_library_that_fails_gives_way_to_the_original_operations(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("no kernel")

    monkeypatch.setitem(LIBRARIES, DEVICE, replace(LIBRARY, backward=refuse))
    with pytest.warns(InductorExtWarning, match="original operations"):
        check_declined(causal, *qkv(B, H, T, D), reason="no kernel")


def without_libraries(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return plain(q, k, v)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda q, k, v: F.scaled_dot_product_attention(q, k, v), "is what the site calls already"),
        (lambda q, k, v: scores(q, k).tanh().softmax(-1) @ v, "takes only a scale, masks and biases"),
        pytest.param(
            lambda q, k, v: scores(q, k).masked_fill(grid(T)[1] > 3, -2).softmax(-1) @ v, "only a", marks=slow
        ),
        pytest.param(lambda q, k, v: biased(q, k, v, q[..., :1].mT), "gives a bias no gradient", marks=slow),
        pytest.param(lambda q, k, v: scores(q, k).softmax(-1) * grid(T)[1] @ v, "after the softmax", marks=slow),
        pytest.param(lambda q, k, v: F.dropout(scores(q, k).softmax(-1), 1.0) @ v, "no dropout", marks=slow),
        pytest.param(lambda q, k, v: plain(q[:, :, :1], k, v), "a single query", marks=slow),
        pytest.param(without_libraries, "switched off by `sdpa_kernel`", marks=slow),
    ],
)
def test_what_the_library_cannot_do_is_declined(fn, reason):
    check_declined(fn, *qkv(B, H, T, D), reason=reason)
