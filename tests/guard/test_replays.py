"""The guard under CUDA graphs: real ones on a card, and simulated ones elsewhere."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import inductor_ext
from inductor_ext import FusionRejectedError
from inductor_ext.records import NoteKind
from inductor_ext.runtime import registry, unfused
from tests.attention import DEVICE, assert_fused, compiled, plain, qkv, scores, sites, statuses
from tests.guard.simulated_graphs import SimulatedGraphs

BF16 = torch.bfloat16
PARITY = {"guard": "parity", "atol": 2e-2, "rtol": 2e-2, "on_reject": "ignore"}


@pytest.fixture(autouse=True)
def always_quick():
    """Real graphs need Inductor."""


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    return None if DEVICE == "cuda" else SimulatedGraphs(monkeypatch)


def replayed(**flags):
    options = {"triton.cudagraphs": True, **{f"inductor_ext.{name}": value for name, value in flags.items()}}
    return torch.compile(plain, backend="inductor_ext", options=options)


def steps_with(tensor):
    return sorted({check.step for check in sites()[0].history if check.tensor == tensor})


def calls_in_python():
    return registry.fused(sites()[0].id).forwards


def test_replays_are_counted_and_checked_on_schedule_and_on_request():
    function, args = replayed(check_every=4), qkv(1, 1, 16, 16)
    for step in range(1, 13):
        if step == 11:
            inductor_ext.recheck()
        torch.autograd.grad(function(*args).sum(), args)
    assert_fused()
    assert steps_with("output") == steps_with("grad_key") == [1, 5, 9, 11]
    assert (sites()[0].calls, calls_in_python(), sites()[0].notes) == (12, 5, [])


def test_the_sites_of_a_graph_are_read_in_one_step():
    def stack(q, k, v):
        return plain(plain(q, k, v), k, v) + plain(k, q, v)

    options = {"triton.cudagraphs": True, "inductor_ext.kernel": "template"}
    function, args = torch.compile(stack, backend="inductor_ext", options=options), qkv(1, 1, 16, 16, grad=False)
    for _ in range(14):
        function(*args).sum().item()
    assert_fused(3)
    assert [[each.step for each in site.logits] for site in sites()] == [[1, 3, 11]] * 3


def test_a_graph_that_a_reentrant_checkpoint_replays_in_the_backward_is_checked():
    function, args = replayed(check_every=4), qkv(1, 1, 16, 16)
    for _ in range(10):
        torch.compiler.cudagraph_mark_step_begin()
        checkpoint(function, *args, use_reentrant=True, preserve_rng_state=False).sum().backward()
        for each in args:
            each.grad = None
    assert_fused(2)
    assert [check.step for check in sites()[1].history if check.tensor == "grad_key"] == [1, 5, 9]


def test_growing_logits_reject_a_site_and_later_calls_get_eagers_results():
    function, (q, k, v) = replayed(kernel="template", **PARITY), qkv(1, 1, 48, 16, dtype=BF16, grad=False)
    for _ in range(12):
        function(q * 1, k, v).sum().item()
    assert statuses() == ["fused"] and calls_in_python() == 2
    assert sites()[0].logits[-1].step > 2
    assert sites()[0].logits[-1].value == pytest.approx(float(scores(q.float(), k.float()).max()), rel=1e-4)
    for _ in range(10):
        function(q * 64, k, v).sum().item()
    assert statuses() == ["rejected"]
    for _ in range(3):
        assert torch.equal(function(q * 64, k, v), plain(q * 64, k, v))
    assert [note.kind for note in sites()[0].notes] == [NoteKind.CUDA_GRAPH]


def test_gradients_that_could_not_be_checked_are_checked_later_and_no_backward_is_waited_for():
    function, args = replayed(), qkv(1, 1, 16, 16)
    for scale in (0, 0, 0, 0, 1, 1, 1):
        torch.autograd.grad(function(*args).sum() * scale, args)
    assert steps_with("grad_key") == [5]
    inductor_ext.recheck()
    before = calls_in_python()
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        function(*args)
    assert calls_in_python() == before + 1


@pytest.mark.slow
@pytest.mark.parametrize(("block", "in_python"), [(None, 2), (256, 4)])
def test_a_site_that_is_rejected_at_once_is_captured_unless_it_runs_in_blocks(monkeypatch, block, in_python):
    monkeypatch.setattr(unfused, "block_size", lambda spec, arguments: block)
    function, args = replayed(**PARITY), qkv(1, 1, 48, 16, dtype=BF16, std=8, grad=False)
    for _ in range(4):
        torch.testing.assert_close(function(*args), plain(*args))
    assert statuses() == ["rejected"] and calls_in_python() == in_python


def captured(graphs, step):
    """Returns what replays it."""
    if graphs is None:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        return graph.replay

    def run_in(mode):
        graphs.mode = mode
        step()
        graphs.mode = "run"

    run_in("capture")
    return lambda: run_in("replay")


def serving(graphs, **flags):
    """The queries of a graph that a user has captured, and what runs one step as the manual says."""
    function, (q, k, v) = compiled(plain, kernel="template", **flags), qkv(1, 1, 48, 16, dtype=BF16, grad=False)
    function(q, k, v)
    with inductor_ext.guard_replays() as guard:
        replay = captured(graphs, lambda: function(q, k, v))

    def step():
        function(q, k, v) if guard.check_is_due() else replay()
        q.sum().item()

    return q, step


def test_a_users_replays_are_counted_and_checked_on_schedule_and_on_request(graphs):
    _, step = serving(graphs, check_every=5)
    for number in range(3, 16):
        if number == 13:
            inductor_ext.recheck()
        step()
    assert_fused()
    assert steps_with("output") == [1, 6, 11, 13]
    assert (sites()[0].calls, calls_in_python(), sites()[0].notes) == (15, 5, [])


def test_logits_that_grow_in_a_users_replays_raise_within_ten(graphs):
    q, step = serving(graphs, **PARITY)
    for _ in range(12):
        step()
    assert calls_in_python() == 2
    q *= 64
    with pytest.raises(FusionRejectedError, match="capture it again"):
        for _ in range(11):
            step()


def test_a_guard_is_asked_only_after_its_capture():
    with inductor_ext.guard_replays() as guard, pytest.raises(inductor_ext.InductorExtError, match="after the `with`"):
        guard.check_is_due()


def test_a_rejection_raises_if_a_users_graph_holds_the_kernel(graphs):
    options = {f"inductor_ext.{name}": value for name, value in PARITY.items()}
    function = torch.compile(plain, backend="inductor_ext", options=options)
    q, k, v = qkv(1, 1, 48, 16, dtype=BF16, grad=False)
    function(q, k, v)
    captured(graphs, lambda: function(q, k, v))
    assert "replays are not" in sites()[0].notes[0]
    inductor_ext.recheck()
    with pytest.raises(FusionRejectedError, match="capture it again"):
        function(q * 64, k, v)
    assert torch.equal(function(q * 64, k, v), plain(q * 64, k, v))


def test_a_guard_that_was_never_entered_says_so():
    with pytest.raises(inductor_ext.InductorExtError, match="after the `with`"):
        inductor_ext.guard_replays().check_is_due()


@pytest.mark.parametrize("resets", [False, True])
def test_a_users_graph_is_refused_for_as_long_as_it_holds_a_rejected_kernel(graphs, resets):
    q, step = serving(graphs, **PARITY)
    q *= 64
    inductor_ext.reset() if resets else inductor_ext.recheck()
    for _ in range(2):
        with pytest.raises(FusionRejectedError, match="capture it again"):
            step()


def test_a_users_replays_go_on_when_their_site_is_compiled_again(graphs):
    _, step = serving(graphs)
    inductor_ext.reset()
    torch.compiler.reset()
    for _ in range(4):
        step()
    assert (sites()[0].calls, calls_in_python()) == (4, 1)


def test_a_users_graph_is_guarded_if_inductors_graphs_have_the_same_site(graphs):
    replayed(kernel="template")(*qkv(1, 1, 48, 16, dtype=BF16, grad=False))
    _, step = serving(graphs)
    before = len(sites()[0].history)
    inductor_ext.recheck()
    step()
    assert len(sites()) == 1 and len(sites()[0].history) == before + 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_users_graph_counts_each_site_of_a_checkpoint_once(graphs, reentrant):
    function, args = compiled(plain), qkv(1, 1, 16, 16)

    def step():
        checkpoint(function, *args, use_reentrant=reentrant, preserve_rng_state=False).sum().backward()

    step()
    with inductor_ext.guard_replays() as guard:
        captured(graphs, step)
    assert not any(guard.check_is_due() for _ in range(3))
    assert [site.calls for site in sites()] == ([5, 5] if reentrant else [7])


def test_a_users_graph_that_is_captured_after_a_rejection_is_replayed(graphs):
    function, args = compiled(plain, **PARITY), qkv(1, 1, 48, 16, dtype=BF16, std=8, grad=False)
    function(*args)
    assert statuses() == ["rejected"]
    with inductor_ext.guard_replays() as guard:
        captured(graphs, lambda: function(*args))
    assert not guard.check_is_due()


@pytest.mark.gpu
def test_a_capture_after_a_reset_does_not_clear_the_peaks_in_each_replay():
    function, (q, k, v) = compiled(plain, kernel="template"), qkv(1, 1, 48, 16, dtype=BF16, grad=False)
    function(q, k, v)
    inductor_ext.reset()
    replay = captured(None, lambda: function(q, k, v))
    peaks = registry.fused(sites()[0].id)._checker.watch().peaks.fill_(1000.0)
    replay()
    assert peaks.min() == 1000.0
