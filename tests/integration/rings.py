"""Attention under torch's `context_parallel`, held against one process. Each rank of ranks.py runs these."""

import contextlib
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._context_parallel import _attention as cp

import inductor_ext
from inductor_ext import backend
from inductor_ext.distributed import gather_sequence
from inductor_ext.patterns.trace.dtensor import local
from tests.attention import (
    DEVICE,
    assert_fused,
    biased,
    close,
    compiled,
    grid,
    plain,
    qkv,
    rand,
    sites,
    without_codegen,
)
from tests.integration.dtensors import BATCH, fresh, place
from tests.integration.models import gradients
from tests.integration.sequences import SEQUENCE, assert_merged, case, causal_sdpa, keys_of_sites, on_a_card
from tests.integration.sharded_scores import assigning, through_aliases


@contextlib.contextmanager
def in_a_ring(mesh, buffers, dims, balanced=True):
    """`context_parallel`, with torch's own ring around the CPU's kernel."""

    def ring(op, operands, options):
        return SEQUENCE, cp._templated_ring_attention(mesh.get_group(), 2, op, *map(local, operands), **options)

    with (
        mock.patch.dict(cp.custom_ops, on_a_card(mesh, ring)),
        mock.patch.object(cp._cp_options, "enable_load_balance", balanced),
        context_parallel(mesh, buffers=buffers, buffer_seq_dims=dims),
    ):
        yield


def agrees_in_a_ring(compiled_fn, fn, mesh, balanced=True, heads=1):
    """The functions take the queries, keys, values and positions."""
    args = [*qkv(1, heads, 16, 16), torch.arange(16)]
    out, grad = fn(*args), rand(1, heads, 16, 16, grad=False)
    want = [each.detach().clone() for each in (out, *torch.autograd.grad(out, args[:3], grad))]
    args = [each.detach().clone() for each in args]
    with in_a_ring(mesh, [*args, grad, *want], [2, 2, 2, 0] + [2] * 5, balanced), without_codegen():
        shards = [each.clone().requires_grad_(each.is_floating_point()) for each in args]
        out = compiled_fn(*shards)
        close([out, *torch.autograd.grad(out, shards[:3], grad)], want)


@case(2)
def sdpa_under_context_parallel(mesh):
    """Only the first rank has a guard, which must not run the ring."""
    for balanced in (True, False):
        fresh()
        agrees_in_a_ring(
            compiled(causal_sdpa, guard="off" if mesh.get_rank() else "parity"), causal_sdpa, mesh, balanced
        )
        assert_merged()


TRIANGLE = torch.ones(1, 1, 20, 20).tril()


def with_a_stored_triangle(q, k, v):
    length = q.shape[2]
    return (q @ k.mT / 4).masked_fill(TRIANGLE[:, :, :length, :length] == 0, -torch.inf).softmax(-1) @ v


def with_grouped_keys_padding_and_a_sink(q, k, v, positions):
    k, v = (each[:, :1].repeat_interleave(2, 1) for each in (k, v))
    padding = (positions % 5 == 1)[torch.arange(k.shape[2])[None]]
    future = torch.full((q.shape[2], k.shape[2]), -1e9).triu(1).masked_fill(padding, -1e9)
    scores = torch.cat([torch.einsum("bhid,bhjd->bhij", q, k) + future, q[..., :1].detach()], -1)
    return (scores - scores.amax(-1, keepdim=True)).softmax(-1)[..., :-1] @ v


def with_distances_and_statistics(q, k, v, positions):
    back = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
    scores = (q @ k.mT / 4 - back * 0.3).masked_fill((back < 0) | (back > 9), -torch.inf)
    return scores.softmax(-1) @ v * scores.logsumexp(-1, keepdim=True)


@case(2)
def unedited_attention_spans_the_sequence(mesh):
    for fn, heads in [(with_grouped_keys_padding_and_a_sink, 2), (with_distances_and_statistics, 1)]:
        fresh()
        agrees_in_a_ring(compiled(fn, guard="off"), fn, mesh, heads=heads)
        assert_merged()
        assert sites()[0].code.count("softmax") == 1


def with_two_values_and_entropy(q, k, v, positions):
    i, j = grid(q.shape[2])
    scores = q @ k.mT / 4
    weights = scores.masked_fill(j > i, -1e9).softmax(-1)
    with torch.no_grad():
        largest = scores.abs().amax(-1, keepdim=True)
    return weights @ v * largest + (weights @ k).tanh() * (weights * (weights + 1e-6).log()).sum(-1, keepdim=True)


def with_values_read_without_gradients_first(q, k, v, positions):
    weights = (q @ k.mT / 4).softmax(-1)
    with torch.no_grad():
        first_channel = (weights * v[..., :1].mT).sum(-1, keepdim=True)
    return weights @ v * first_channel


def differential(q, k, v, positions):
    i, j = grid(q.shape[2])
    halves = zip(q.chunk(2, -1), k.chunk(2, -1), strict=True)
    first, second = ((a @ b.mT).masked_fill(j > i, -torch.inf).softmax(-1) for a, b in halves)
    return (first - 0.4 * second) @ v


@case(2)
def several_sites_of_one_attention_span_the_sequence(mesh):
    for fn, count in [
        (with_two_values_and_entropy, 5),
        (with_values_read_without_gradients_first, 2),
        (differential, 2),
    ]:
        fresh()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "inductor_ext: under context_parallel")
            agrees_in_a_ring(compiled(fn, guard="off"), fn, mesh)
        assert_fused(count)


def with_sums_over_the_queries(q, k, v, positions):
    i, j = grid(q.shape[2])
    weights = (q @ k.mT / 4).masked_fill(j > i, -torch.inf).softmax(-1)
    return weights @ v * weights.sum(-2)[..., None] + weights.detach().mean(1, keepdim=True).mean(2)[..., None]


def with_assignments(q, k, v, positions):
    scores = q @ k.mT / 4
    scores[:, :, 1:, :2] += 2
    scores[:, :, -3:, -2] = -torch.inf
    scores[:, 1, 9:] *= 0.5
    scores[:, 0, 12:, :11].zero_()
    return scores.softmax(-1) @ v


def with_aliases(q, k, v, positions):
    return assigning(through_aliases)(q, k, v)


@case(2)
def sums_over_the_queries_and_slices_span_the_sequence(mesh):
    for fn, count in [(with_sums_over_the_queries, 4), (with_assignments, 1), (with_aliases, 1)]:
        fresh()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "inductor_ext: under context_parallel")
            agrees_in_a_ring(compiled(fn, guard="off"), fn, mesh, heads=2)
        assert_fused(count)


@case(2)
def gathered_by_hand_with_weights_and_a_bias_on_a_slice(mesh):
    """The cure for what has no one meaning on a shard. The weights' columns come in the order of the ranks."""
    bias = rand(15, 15, grad=False)

    def unedited(q, k, v, positions):
        scores = q @ k.mT / 4
        scores[:, :, 1:, 1:] += bias
        return (weights := scores.softmax(-1)) @ v + weights

    def gathered(q, k, v, positions):
        k, v = gather_sequence(k, mesh, 2), gather_sequence(v, mesh, 2)
        i, j, scores = positions[:, None], gather_sequence(positions, mesh, 0), q @ k.mT / 4
        weights = torch.where((i >= 1) & (j >= 1), scores + bias[i - 1, j - 1], scores).softmax(-1)
        return weights @ v + weights[..., j.argsort()]

    fresh()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "inductor_ext: under context_parallel")
        agrees_in_a_ring(compiled(gathered, guard="off"), unedited, mesh)
    assert_fused(3)


class Projections(torch.nn.Module):
    """A linear layer's rows are the batch times the tokens. Its gates are a forgetting transformer's."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.gate = (torch.nn.Linear(16, width) for width in (16, 16, 16, 1))

    def forward(self, x, positions):
        decay = self.gate(x).sigmoid().log().cumsum(1)
        documents = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1)
        j = torch.arange(x.shape[1], device=x.device).repeat(x.shape[1], 1)
        hidden = (j > j.T) | (documents[:, :, None] != documents[:, None])
        scores = self.q(x) @ self.k(x).mT / 4 + decay - decay.mT
        return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ self.v(x)


def model_agrees(ours, model, mesh, length, balanced=True):
    x, positions = rand(2, length, 16, grad=False), torch.arange(length) % torch.tensor([[length], [7]])
    parameters, grad = list(model.parameters()), rand(2, length, 16, grad=False)
    want = torch.autograd.grad(out := model(x, positions), parameters, grad)
    out = out.detach().clone()
    with in_a_ring(mesh, [x, positions, grad, out], [1] * 4, balanced), without_codegen(), warnings.catch_warnings():
        warnings.filterwarnings("error", "inductor_ext: under context_parallel")
        got = torch.autograd.grad(result := ours(x, positions), parameters, grad)
        close(result, out)
    for each in got:
        dist.all_reduce(each)
    close(got, want)


@case(2, 4)
def projections_and_scans_span_the_sequence(mesh):
    fresh()
    model_agrees(compiled(model := Projections(), guard="off"), model, mesh, 24, balanced=mesh.size() == 4)
    assert_merged()


@case(2)
def a_transformers_model_spans_the_sequence_at_any_length(mesh):
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "vocab_size": 8}
    llama = LlamaModel(LlamaConfig(**sizes, num_hidden_layers=2, attn_implementation="eager", use_cache=False))

    def fn(x, positions):
        return llama(inputs_embeds=x, position_ids=positions).last_hidden_state

    fresh()
    ours = compiled(fn, dynamic=None, guard="off")
    for length in (24, 20):
        buffers = [rand(1, length, 16, grad=False), torch.arange(length)[None] % 7]
        with torch.no_grad(), without_codegen(), warnings.catch_warnings():
            warnings.filterwarnings("error", "inductor_ext: under context_parallel")
            with in_a_ring(mesh, [*buffers, want := fn(*buffers)], [1] * 3):
                for each in buffers:  # each gets a symbol of its own
                    torch._dynamo.maybe_mark_dynamic(each, 1)
                close(ours(*buffers), want)
    assert_merged(2)


@case(2)
def ranks_that_disagree_raise_and_do_not_wait(mesh):
    def fn(q, k, v, start):
        return biased(q, k, v, (torch.arange(q.shape[2]) + start) / 3)

    args, rank = qkv(1, 1, 16, 16, grad=False), mesh.get_rank()
    fresh()
    with in_a_ring(mesh, list(args), [2] * 3), without_codegen():
        if rank == 1:
            with pytest.warns(inductor_ext.InductorExtWarning, match="number 8"):
                compiled(fn, guard="off")(*args, 8)
        dist.barrier()
        if rank == 0:
            with pytest.raises(Exception, match="would span the sequence on only one of the ranks 1 and 0.*number 8"):
                compiled(fn, guard="off")(*args, 0)


@case(2)
def a_sum_that_one_rank_logs_raises_and_does_not_wait(mesh):
    def fn(q, k, v, logs):
        weights = (q @ k.mT / 4).softmax(-1)
        return weights @ v, weights.sum(-2) if logs else None

    args, rank = qkv(1, 1, 32, 16, grad=False), mesh.get_rank()
    fresh()
    with in_a_ring(mesh, list(args), [2] * 3), without_codegen():
        if rank == 1:
            with backend.running("match"):  # which communicates nothing
                compiled(fn, guard="off")(*args, False)
        dist.barrier()
        if rank == 0:
            with pytest.raises(Exception, match="sum its weights over the queries on rank 0, but span .* on rank 1"):
                compiled(fn, guard="off")(*args, True)


@case(2)
def a_graph_serves_only_the_context_that_it_was_compiled_in(mesh):
    fresh()
    fn = with_a_stored_triangle
    ours, shard = compiled(fn, guard="off"), qkv(1, 1, 8, 16, grad=False)
    for balanced in (False, True):
        with without_codegen():
            close(ours(*shard), fn(*shard))
            whole = [*qkv(1, 1, 16, 16, grad=False)]
            with in_a_ring(mesh, [*whole, want := fn(*whole)], [2] * 4, balanced):
                close(ours(*whole), want)
    assert keys_of_sites() == ["", *["merged from the shards of 2 ranks"] * 2]


@case(2)
def attention_with_no_clear_meaning_stays_local_and_warns(mesh):
    def fn(q, k, v, stored):
        i, j = grid(q.shape[2])
        return [
            biased(q, k, v, stored),
            biased(q, k, v, (i - j) / q.shape[2]),
            biased(q, k, v, stored[0][(i - j).abs()]),
            biased(q, k, v, k[:, :, None, :, 0].flip(-1)),
            plain(*(each.unflatten(2, (-1, 4)) for each in (q, k, v))),
            torch._C._nn.scaled_dot_product_attention(q, k, v),  # as if it were imported before the context began
        ]

    args, layer = [*qkv(1, 1, 16, 16, grad=False), rand(8, 8, grad=False)], torch.nn.MultiheadAttention(16, 2)
    fresh()
    with in_a_ring(mesh, args[:3], [2] * 3), without_codegen():
        with pytest.warns(inductor_ext.InductorExtWarning, match="sees only this rank's keys") as caught:
            close(compiled(fn, guard="off")(*args), fn(*args))
        assert_fused(6)
        causes = ["this rank's pairs", "number 8", "table of 8", "`flip`", "has 8 tokens", "call it as `F."]
        said = [str(each.message) for each in caught if "context_parallel" in str(each.message)]
        assert len(said) == 6 and all(any(cause in each for each in said) for cause in causes), said
        fresh()
        close(compiled(plain, exclude="attention.py")(*args[:3]), plain(*args[:3]))
    fresh()
    with in_a_ring(mesh, args[:3], [2] * 3, balanced=False), torch.no_grad(), without_codegen():
        x = args[0][0].transpose(0, 1)
        close(compiled(layer)(x, x, x, need_weights=False)[0], layer(x, x, x, need_weights=False)[0])
    assert [(site.status, "ring" in site.reason) for site in sites()] == [("declined", True)]


@case(2)
def gathered_by_hand_with_statistics(mesh):
    def fn(q, k, v, positions, mesh=None):
        k, v = gather_sequence(k, mesh, -2), gather_sequence(v, mesh, 2)
        back = positions[:, None] - gather_sequence(positions, mesh, 0)
        scores = (q @ k.mT / 4 - back / 8).masked_fill((back < 0) | (back > 9), -torch.inf)
        return scores.softmax(-1) @ v * scores.logsumexp(-1, keepdim=True)

    fresh()
    with warnings.catch_warnings():
        warnings.simplefilter("error", inductor_ext.InductorExtWarning)
        agrees_in_a_ring(partial(compiled(fn, guard="off"), mesh=mesh), fn, mesh)
    assert_merged()
    agrees_in_a_ring(partial(fn, mesh=mesh), fn, mesh)
    with pytest.raises(TypeError, match="plain tensors"):
        gather_sequence(place(rand(4, 4), mesh, BATCH), mesh, 0)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.qkv = torch.nn.Linear(32, 48)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 1, 16)).permute(2, 0, 3, 1, 4)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return (causal_sdpa(q, k, v, None) @ k.mT).masked_fill(future, -torch.inf).softmax(-1) @ v


@case(4)
def fsdp_under_context_parallel(mesh):
    reference, model, x = Layer(), Layer(), rand(1, 16, 32, grad=False)
    want = gradients(reference, reference, x)
    fresh()
    model.compile(backend="inductor_ext", options={"inductor_ext.guard": "off"})
    fully_shard(model, mesh=mesh)
    with in_a_ring(mesh, [x], [1]), without_codegen():
        close([grad.full_tensor() for grad in gradients(model, model, x)], want)
    assert_merged(2)
    with pytest.raises(ValueError, match="1 dimension"):
        gather_sequence(x, init_device_mesh(DEVICE, (2, 2)), 1)
