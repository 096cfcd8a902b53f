"""Attention as real models run it: from the projections' results to the output projection's input.

Unlike the workloads, these hold the work around the softmax (RoPE, norms, joins, cache writes) and the awkward sizes.
They are a yardstick, so their shapes and their spelling do not change.
"""

from __future__ import annotations

from collections.abc import Callable

from benchmarks.layers.causal import latent, llama, normed_gated
from benchmarks.layers.decoding import decode_step, latent_decode, paged
from benchmarks.layers.layer import Layer
from benchmarks.layers.sparse import left_padded, long_alibi, neighbourhood, packed
from benchmarks.layers.vision import cross, swin, vit

# Each layer, with toy sizes at which its masks still hide something.
_TINY_SIZES: dict[Callable[..., Layer], dict[str, int]] = {
    llama: {"n": 6, "batch": 1},
    normed_gated: {"n": 6, "batch": 1},
    latent: {"n": 6},
    vit: {"n": 7, "images": 2},
    swin: {"n": 25, "images": 1},
    cross: {"n": 6, "images": 2},
    left_padded: {"n": 8},
    packed: {"n": 200},
    neighbourhood: {"n": 9 * 9},
    long_alibi: {"n": 12},
    decode_step: {"n": 16},
    paged: {"n": 256, "batch": 2},
    latent_decode: {"n": 16},
}
LAYERS = {make.__name__: make for make in _TINY_SIZES}


def build(name: str, device: str, tiny: bool = False) -> Layer:
    make = LAYERS[name]
    return make(device, **_TINY_SIZES[make]) if tiny else make(device)
