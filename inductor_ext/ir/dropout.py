"""The dropout mask: a counter hash, defined here in torch. Kernels compute the same.

A pair is kept where `row_word * key_word * batch_word`, modulo 2^31, reaches a threshold. The words are odd and
each depends on one position, so a tile costs one multiplication and one comparison an element, in any layout.
"""

from __future__ import annotations

import torch
from torch import Tensor

WORD = 2**32 - 1
BITS = 2**31 - 1  # of a product that count
# Odd multipliers below 2^31, so that they are int32 literals and products fit int64.
MIXERS = (0x7FEB352D, 0x5BD1E995, 0x2C1B3C6D)
STRIDES = {"i": 0x61C88647, "j": 0x3C6EF373, "bi": 0x297A2D39}


def threshold(p: float) -> int:
    return round(p * 2**31)


def _mixed(x: Tensor) -> Tensor:
    for multiplier in MIXERS:
        x = (x ^ (x >> 16)) * multiplier & WORD
    return x ^ (x >> 16)


def _times(a: Tensor, b: Tensor | int) -> Tensor:
    return (a * (b & 0xFFFF) + ((a * (b >> 16) & 0xFFFF) << 16)) & WORD


def _unmixed(x: Tensor) -> Tensor:
    for multiplier in reversed(MIXERS):
        x = _times(x ^ (x >> 16), pow(multiplier, -1, WORD + 1))
    return x ^ (x >> 16)


def seed_from_row(seed: Tensor, first: int) -> Tensor:
    """The seed whose mask is that of `seed`, from row `first` on. A rank with only those queries draws with it."""
    row_key = _mixed(seed & WORD)
    moved = (row_key + torch.full_like(seed, first) * STRIDES["i"]) & WORD
    high = (seed >> 32 & WORD) ^ row_key ^ moved  # keeps the key of the columns
    return (high - (high >> 31 << 32)) * (WORD + 1) + _unmixed(moved)


def _word(position: Tensor, axis: str, seed: Tensor) -> Tensor:
    seed = seed.reshape(())
    key = _mixed(seed & WORD)
    key = key if axis == "i" else _mixed((seed >> 32 & WORD) ^ key)
    x = ((position & WORD) * STRIDES[axis] + key) & WORD
    return (_mixed(x) if axis == "bi" else x ^ (x * x >> 32 & WORD)) | 1


def row_words(seed: Tensor, batch_index: Tensor, rows: Tensor) -> Tensor:
    """The product of the two words that do not depend on the key."""
    return _times(_word(rows, "i", seed), _word(batch_index, "bi", seed)) & BITS


def key_words(seed: Tensor, cols: Tensor) -> Tensor:
    return _word(cols, "j", seed) & BITS


def keep_mask(seed: Tensor, p: float, batch_index: Tensor, rows: Tensor, cols: Tensor) -> Tensor:
    """The kernels' mask at the given int64 positions. It does not depend on the lengths."""
    return row_words(seed, batch_index, rows) * key_words(seed, cols) & BITS >= threshold(p)
