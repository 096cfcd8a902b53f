"""Language models' layers: plain causal attention, with much work around it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.layers.layer import Attend, Layer
from benchmarks.layers.parts import angles, heads, merged, rand, rms_norm, rope
from benchmarks.layers.spellings import flex, masked, sdpa
from benchmarks.workloads import grid, is_causal


def _causal(device: str, args: tuple[Tensor, ...], around: Callable[..., Tensor], head_count: int) -> Layer:
    batch, n, _ = args[0].shape
    by_hand = masked(lambda: is_causal(0, 0, *grid(device, n)))
    rewrites = {"sdpa": sdpa(is_causal=True), "flex": flex(device, is_causal, None, n, n)}
    return Layer(args, around, by_hand, rewrites, scores=batch * head_count * n * n, flash={"causal": True})


def llama(device: str, n: int = 2048, batch: int = 4) -> Layer:
    cos, sin = angles(device, n, 128)

    def around(attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return merged(attend(rope(heads(q, 128), cos, sin), rope(heads(k, 128), cos, sin), heads(v, 128)))

    args = tuple(rand(device, batch, n, width) for width in (4096, 1024, 1024))
    return _causal(device, args, around, head_count=32)


def normed_gated(device: str, n: int = 1024, batch: int = 16) -> Layer:
    """Queries and keys are normalised before RoPE, and a sigmoid gates the output."""
    cos, sin = angles(device, n, 128)

    def around(
        attend: Attend, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, q_weight: Tensor, k_weight: Tensor
    ) -> Tensor:
        q = rope(rms_norm(heads(q, 128), q_weight), cos, sin)
        k = rope(rms_norm(heads(k, 128), k_weight), cos, sin)
        return merged(attend(q, k, heads(v, 128))) * gate.sigmoid()

    projections = [rand(device, batch, n, width) for width in (2048, 512, 512, 2048)]
    return _causal(device, (*projections, rand(device, 128), rand(device, 128)), around, head_count=16)


def latent(device: str, n: int = 4096) -> Layer:
    """Each key is joined from a part for its head and a rotated part that all heads share."""
    cos, sin = angles(device, n, 64)

    def around(attend: Attend, q: Tensor, kv: Tensor, shared: Tensor) -> Tensor:
        q, (k, v) = heads(q, 192), heads(kv, 256).chunk(2, -1)
        q = torch.cat([q[..., :128], rope(q[..., 128:], cos, sin)], -1)
        k = torch.cat([k, rope(shared[:, None], cos, sin).expand(-1, 16, -1, -1)], -1)
        return merged(attend(q, k, v))

    args = tuple(rand(device, 2, n, width) for width in (16 * 192, 16 * 256, 64))
    return _causal(device, args, around, head_count=16)
