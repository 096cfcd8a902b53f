"""What else reads or writes scores whose sequence is sharded. Each rank of ranks.py runs these."""

import torch
import torch.nn.functional as F
from torch.distributed.tensor import Shard

from tests.attention import assert_fused, compiled, qkv, rand, sites, without_codegen
from tests.integration.dtensors import HEADS, R, agree, fresh, fuses, place, replicated
from tests.integration.sequences import SEQUENCE, case, merges


@case(2)
def readers_of_sharded_scores(mesh):
    def fn(q, k, v):
        weights = (scores := q @ k.mT / 4).softmax(-1)
        return weights @ v * scores.logsumexp(-1, keepdim=True) + (weights @ k).tanh() * scores.detach().amax()

    for placed in (SEQUENCE, HEADS):
        fuses(fn, mesh, qkv(1, 2, 12, 16), [placed] * 3, count=2, guard="off")


def reading(read):
    def fn(q, k, v):
        weights = (q @ k.mT / 4).softmax(-1)
        return weights @ v, read(weights)

    return fn


def purposes():
    return {site.formula["gives"] for site in sites() if "gradient" not in site.formula.get("gives", "gradient")}


@case(2)
def weights_are_kept_and_placed_as_in_eager(mesh):
    """With few queries DTensor gives each rank all the weights."""
    fn, seen = reading(lambda p: (p, p.square().mean(1))), set()
    for queries, keys in [(12, 12), (8, 60)]:
        args = [rand(1, 1, length, 8) for length in (queries, keys, keys)]
        shards = [place(each, mesh, SEQUENCE) for each in args]
        fresh()
        with without_codegen():
            agree(ours := compiled(fn, guard="off"), fn, mesh, args, [SEQUENCE] * 3)
            seen.add(placed := ours(*shards)[1][0].placements)
        assert_fused(3)
        assert placed == fn(*shards)[1][0].placements and purposes() == {"the weights"}
    assert len(seen) > 1


@case(2)
def sums_of_the_weights_add_up_over_the_ranks(mesh):
    for read, placed, heads in [
        (lambda p: p.mean(1), SEQUENCE, 2),
        (lambda p: p.sum(-2), SEQUENCE, 1),
        (lambda p: p.mean(-2), SEQUENCE, 1),
        (lambda p: p.mean(1), HEADS, 4),
    ]:
        fuses(reading(read), mesh, qkv(1, heads, 12, 16), [placed] * 3, count=3, guard="off")
        assert purposes() == {"sums of the weights"}


@case(2)
def a_result_is_returned_beside_its_detached_self(mesh):
    for read in (lambda p: p, lambda p: p.mean(-2)):
        fn = reading(lambda p, read=read: (found := read(p), found.detach()))
        fuses(fn, mesh, qkv(1, 1, 12, 16), [SEQUENCE] * 3, count=3, guard="off")


@case(2)
def the_entropy_beside_a_sink(mesh):
    def fn(q, k, v, sink):
        weights = torch.cat([q @ k.mT / 4, sink.expand(1, 1, 12, 1)], -1).softmax(-1)[..., :-1]
        return weights @ v, -(weights * (weights + 1e-9).log()).sum(-1)

    fuses(fn, mesh, [*qkv(1, 1, 12, 16), rand(1)], [SEQUENCE] * 3 + [R], count=3, guard="off")


def assigning(assign):
    def fn(q, k, v, *others):
        assign(scores := q @ k.mT / 4, *others)
        return scores.softmax(-1) @ v

    return fn


@case(2)
def a_bias_on_a_slice_counts_through_the_sequence(mesh):
    """Left to itself, DTensor writes to a gathered copy of such a slice."""

    def beside_two_class_tokens(s, down, across):
        patches = s[:, :, 2:, 2:].view(1, 1, 2, 5, 2, 5) + down[..., None] + across[..., None, :]
        s[:, :, 2:, 2:] = patches.view(1, 1, 10, 10)

    def on_one_rank(s, bias, factor):
        s += replicated(torch.full((12, 12), -torch.inf).triu(1), s)
        s[:, :, 0] -= bias[0]
        s[:, :, -3:, :-2] = bias[-3:, :-2]
        s[:, :, 2:4, :2].mul_(factor)

    def of_the_keys(s, bias):
        s[..., 1:] += bias

    merges(
        assigning(beside_two_class_tokens),
        mesh,
        [*qkv(1, 1, 12, 16), rand(2, 5, 2), rand(2, 5, 5)],
        [SEQUENCE] * 3 + [R] * 2,
    )
    fuses(assigning(on_one_rank), mesh, [*qkv(1, 1, 12, 16), rand(12, 12), rand(2)], [SEQUENCE] * 3 + [R, Shard(0)])
    # With few queries DTensor would shard the scores over the keys.
    args = [rand(1, 1, length, 8) for length in (8, 60, 60)]
    merges(assigning(of_the_keys), mesh, [*args, rand(8, 59)], [SEQUENCE] * 3 + [Shard(0)])


def through_aliases(s):
    part = s[:, :, 3:].float()
    part *= 2
    s[:, :, 3:] = part.float() * 0.75
    s.swapaxes(2, 3)[..., :4] *= 0.5
    F.relu(s.expand(s.shape)[:, :, -2:], inplace=True)


@case(2)
def a_write_through_any_alias_reaches_the_scores(mesh):
    fuses(assigning(through_aliases), mesh, qkv(1, 1, 12, 16), [SEQUENCE] * 3, guard="off")
