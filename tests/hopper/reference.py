"""A site in plain torch, in any type."""

import math

import torch

from inductor_ext.lowerings.dropout import dropout_keep
from tests.hopper.cases import grid


def reference(site, z, attention, inputs, gradients, dtype):
    """The output and the gradients by name. Like eager, 16-bit types round the scores and the probabilities."""
    q, k, v = (each.to(dtype).requires_grad_() for each in (inputs.query, inputs.key, inputs.value))
    captured = [each.detach() for each in site.captured]
    captured = [each.to(dtype).requires_grad_() if own.requires_grad else each for each, own in zip(captured, site.captured)]
    i, j = grid(z)
    s = site.plain(q @ k.mT * z.width**-0.5, i, j, *captured)
    s = s.to(torch.promote_types(dtype, torch.float32))
    dead = (s == -math.inf).all(-1, keepdim=True) & attention.zero_dead_rows
    p = site.weigh(s.masked_fill(dead, 0).softmax(-1).masked_fill(dead, 0).to(dtype), *captured)
    if attention.dropout:
        positions = torch.arange(math.prod(inputs.batch), device=z.device).view(*inputs.batch, 1, 1)
        p = p * dropout_keep(inputs.seed, attention.dropout, positions, i, j, z.queries, z.keys) / (1 - attention.dropout)
    results = {"out": p @ v}
    loss = (results["out"].double() * gradients.out).sum()
    if attention.returns_lse:
        results["lse"] = s.logsumexp(-1)
        loss = loss + (results["lse"] * gradients.lse).sum()

    leaves = {"query": q, "key": k, "value": v, **{f"captured {n}": each for n, each in enumerate(captured)}}
    leaves = {name: each for name, each in leaves.items() if each.requires_grad}
    results.update(zip(leaves, torch.autograd.grad(loss, list(leaves.values()))))
    return {name: each.detach().double() for name, each in results.items()}
