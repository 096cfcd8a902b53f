"""Which hand-written attention spans the sequence under `context_parallel`. rings.py checks its results."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

from inductor_ext import backend
from inductor_ext.compat import collectives
from tests.attention import DEVICE, biased, compiled, plain, qkv, rand, sites
from tests.integration.sharded_scores import assigning

LENGTH = 12  # of a shard
TABLE = rand(40, 16, grad=False)
LEARNED = torch.nn.Parameter(rand(LENGTH))


@contextlib.contextmanager
def second_of_two_ranks():
    """Sites are matched and graphs run as they are, so nothing is communicated."""
    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    try:
        with backend.running("match"):
            yield init_device_mesh(DEVICE, (2,))
    finally:
        dist.destroy_process_group()


@pytest.fixture
def mesh():
    with second_of_two_ranks() as found:
        yield found


def said(fn, mesh, *args, whole=2 * LENGTH):
    """The warnings of one call on shards."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with context_parallel(mesh, buffers=[torch.zeros(whole, device=DEVICE)], buffer_seq_dims=[0]):
            fn(*args)
    return [str(each.message) for each in caught if "context_parallel" in str(each.message)]


def spans():
    return ["keys" in site.formula for site in sites()]


def shards(length=LENGTH):
    return qkv(1, 1, length, 16, grad=False)


def count(q):
    return torch.arange(q.shape[2], device=q.device)


def with_first_keys_raised(q, keep):
    bias = q.new_zeros(q.shape[2])
    bias[:2] = 3
    return bias


@pytest.mark.parametrize(
    ("bias", "cause"),
    [
        (lambda q, keep: (count(q) >= keep.sum()) * -1e9, "`sum`"),
        (lambda q, keep: count(q) / count(q)[-1], "`getitem`"),
        (lambda q, keep: (count(q)[:, None] - count(q))[-1].abs(), "`getitem`"),
        (lambda q, keep: count(q) / torch.tensor(q.shape[2]), "number 12"),
        (lambda q, keep: torch.arange(q.shape[2], 2 * q.shape[2], device=q.device) ** 2, "number 12"),
        (with_first_keys_raised, "assigned to"),
        (lambda q, keep: q.new_tensor([0.3 * j for j in range(q.shape[2])]), "constant"),
        (lambda q, keep: LEARNED, "parameter"),
        (lambda q, keep: torch.cat([keep[:4], ~keep[4:]]).cumsum(0), "`cat`"),
    ],
)
def test_a_bias_that_holds_for_one_shard_keeps_its_site_local(bias, cause, mesh):
    fn = compiled(lambda q, k, v, keep: biased(q, k, v, bias(q, keep)))
    (message,) = said(fn, mesh, *shards(), rand(LENGTH, grad=False) > 0)
    assert "sees only this rank's keys" in message and cause in message
    assert spans() == [False]


def test_scores_that_are_scaled_by_the_length_stay_local(mesh):
    (message,) = said(compiled(lambda q, k, v: (q @ k.mT / q.shape[2]).softmax(-1) @ v), mesh, *shards())
    assert "number 12" in message and spans() == [False]


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda p: p, "room only for this rank's keys"),
        (lambda p: p.mean(1).amax(1), "room only for this rank's keys"),
        (lambda p: p[..., :2].sum(-1), "cut or rearranged"),
        (lambda p: p[:, :, -2:].sum(-2), "cut or rearranged"),
    ],
)
def test_weights_that_are_kept_or_cut_stay_local(read, cause, mesh):
    def fn(q, k, v):
        return (weights := (q @ k.mT / 4).softmax(-1)) @ v, read(weights)

    (message,) = said(compiled(fn), mesh, *shards())
    assert cause in message and spans() == [False, False]


def test_the_second_softmax_of_an_entropy_is_no_cause_to_warn(mesh):
    def fn(q, k, v):
        return (s := q @ k.mT / 4).softmax(-1) @ v, torch.distributions.Categorical(logits=s).entropy()

    assert not said(compiled(fn), mesh, *shards())
    assert spans() == [True, False, False]


def beside_a_class_token(s, bias):
    s[:, :, 1:, 1:] += bias


def up_to_the_length(s, bias):
    s[..., : s.shape[-1] - 1] += 1


def with_steps(s, bias):
    s[..., ::2] += 1


@pytest.mark.parametrize(
    ("assign", "cause"),
    [(beside_a_class_token, "entries for one shard's slice"), (up_to_the_length, "number 11"), (with_steps, "steps")],
)
def test_a_slice_that_holds_for_one_shard_keeps_its_site_local(assign, cause, mesh):
    (message,) = said(compiled(assigning(assign)), mesh, *shards(), rand(LENGTH - 1, LENGTH - 1, grad=False))
    assert cause in message and spans() == [False]


@pytest.mark.parametrize("bound", [LENGTH // 2, -3 * LENGTH // 4, LENGTH // 5])
def test_a_bound_that_may_come_from_the_length_is_named(bound, mesh):
    def assign(s):
        s[..., :bound] += 1

    messages = said(compiled(assigning(assign)), mesh, *shards())
    assert [f"the bound {bound} of" in each for each in messages] == [True] and spans() == [True]


def written_out(s):
    s[..., 6:-5, :8] += 1


def half_of_the_heads(s):
    s[:, : s.shape[1] // 2] += 1


def the_middle_key(s):
    s[..., s.shape[-1] // 2] += 1


def beside_the_same_number(s):
    s[:, :, :6, : s.shape[-1] // 2] += 1  # as in s[..., :6]


@pytest.mark.parametrize(
    ("assign", "count"), [(written_out, 0), (half_of_the_heads, 0), (the_middle_key, 1), (beside_the_same_number, 1)]
)
def test_only_computed_places_in_the_sequence_are_named(assign, count, mesh):
    messages = said(compiled(assigning(assign)), mesh, *qkv(1, 16, LENGTH, 16, grad=False))
    assert ["the bound 6 of" in each for each in messages] == [True] * count and spans() == [True]


def test_the_usual_scale_is_not_taken_for_the_length(mesh):
    assert not said(compiled(plain), mesh, *shards(4), whole=8)
    assert spans() == [True]


def causal(q, k, v, positions):
    return biased(q, k, v, (positions > positions[:, None]) * -1e9)


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda q, k, v, given: plain(q, k * count(q)[:, None].cos(), v), "torch.arange"),
        (lambda q, k, v, given: plain(q, k * TABLE[: q.shape[2]], v), "TABLE["),
        (lambda q, k, v, given: plain(q, k + TABLE[(given > 3).cumsum(0)], v), "cumsum"),
        (lambda q, k, v, given: checkpoint(causal, q, k, v, count(q), use_reentrant=False), "torch.arange"),
        (causal, "the input `positions`"),
    ],
)
def test_positions_that_count_within_the_shard_are_named(fn, cause, mesh):
    messages = said(compiled(fn), mesh, *shards(), torch.arange(LENGTH, device=DEVICE))
    assert len(messages) == 1 and "count tokens within" in messages[0] and cause in messages[0], messages
    assert spans() == [True]


def test_positions_from_the_buffers_and_masks_from_arange_are_no_cause_to_warn(mesh):
    def fn(q, k, v, positions):
        padding = (positions < 20)[count(q) + 0]
        q = causal(q, k + TABLE[positions], v, count(q))
        return biased(q, q, v, ~padding * -1e9)

    assert not said(compiled(fn), mesh, *shards(), torch.arange(6, 18, device=DEVICE))
    assert spans() == [True, True]


@pytest.mark.core
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_spans_only_while_its_length_is_a_shards(dynamic, mesh):
    fn = compiled(plain, dynamic=dynamic)
    assert not said(fn, mesh, *shards())
    with mock.patch("gc.get_referrers", side_effect=AssertionError("too slow for each step")):
        assert not said(fn, mesh, *shards())
        (message,) = said(fn, mesh, *shards(), whole=40)
        assert "a shard has 20 tokens" in message
        assert not said(fn, mesh, *shards(20), whole=40)
    assert spans() == [True, False] + [True] * (not dynamic)


def test_lengths_that_become_dynamic_still_span(mesh):
    fn = compiled(lambda q, k, v, keep: causal(q, k, v, count(q) * keep[count(k)]), dynamic=None)
    for length in (12, 10, 14):
        assert not said(fn, mesh, *shards(length), torch.ones(length, device=DEVICE), whole=2 * length)
    assert spans() == [True, True]


def test_a_graph_from_before_the_process_group_is_not_reused():
    fn = compiled(plain)
    with backend.running("match"):
        fn(*shards())
    with second_of_two_ranks() as mesh:
        assert not said(fn, mesh, *shards())
    assert spans() == [False, True] and collectives.context_length() is None
