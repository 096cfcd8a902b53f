"""Attention as exported programs, with dynamic batch sizes and lengths."""

import io
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from inductor_ext.integration.export.aoti.package import compile_package
from tests.attention import DEVICE, grid, qkv, scores


class Calls(nn.Module):
    """Returns the result of each function."""

    def __init__(self, *functions):
        super().__init__()
        self.functions = functions

    def forward(self, q, k, v, keep):
        return [fn(q, k, v, keep[:, None, None]) for fn in self.functions]


def arguments(batch=3, length=12, **options):
    """The last keys are padding."""
    keep = (torch.arange(length) < torch.arange(batch)[:, None] + length // 2).to(DEVICE)
    return *qkv(batch, 2, length, 16, **{"grad": False, **options}), keep


def exported(*functions, **options):
    shapes = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}] * 3 + [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    return torch.export.export(Calls(*functions), arguments(**options), dynamic_shapes=shapes)


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file)


def packaged(program, **options):
    """The module that AOTInductor would be given."""
    module, (args, _) = program.module(check_guards=False), program.example_inputs
    return compile_package(lambda module, inputs, config_patches: module, module, args, config_patches=options)


def calls(graph, *words):
    return [name for node in graph.nodes if any(word in (name := str(node.target)) for word in words)]


def unmasked(q, k, v, keep):
    return scores(q, k).softmax(-1) @ v


def causal(q, k, v, keep):
    i, j = grid(q.shape[-2])
    return scores(q, k).masked_fill(j > i, -math.inf).softmax(-1) @ v


def filled(q, k, v, keep):
    return torch.where(keep, scores(q, k), torch.tensor(-1e9)).softmax(-1) @ v


def filled_in_place(q, k, v, keep):
    weights = scores(q, k).masked_fill_(~keep, -math.inf).softmax(-1, dtype=torch.float32).to(q.dtype)
    return F.dropout(weights, 0.1, training=False) @ v


def packed_and_grouped(q, k, v, keep):
    """One tensor holds all operands. Two heads share each key, and have slopes of their own."""
    q, k, v = torch.cat([q, v, k, v], 1).transpose(1, 2).sin().transpose(1, 2).split([4, 2, 2], 1)
    i, j = grid(q.shape[-2])
    slopes = torch.arange(4, device=q.device)[:, None, None] / 8
    bias = (j - i) * slopes + (~keep).to(q.dtype) * torch.finfo(q.dtype).min
    weights = (scores(q, k.repeat_interleave(2, 1)) + bias).softmax(-1).to(q.dtype)
    return (weights @ v.repeat_interleave(2, 1)).transpose(1, 2).flatten(2)


def capped(q, k, v, keep):
    return scores(q, k).tanh().masked_fill(~keep, -1e9).softmax(-1) @ v


def differential(q, k, v, keep):
    return (scores(q, k).softmax(-1) - 0.5 * scores(k, q).softmax(-1)) @ v


def with_lse(q, k, v, keep):
    logits = scores(q, k)
    return logits.softmax(-1) @ v + logits.logsumexp(-1, keepdim=True)


def sdpa(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], keep, enable_gqa=True)


def autocast(q, k, v, keep):
    with torch.autocast(q.device.type, torch.bfloat16):
        return unmasked(q, k, v, keep)
