"""Contents for the tensors that masks and scores read. Each call of a site gets new ones, at no cost in compiles."""

import math
import random

import torch


class Dice(random.Random):
    """Also draws tensors, on the device."""

    def __init__(self, seed, device):
        super().__init__(seed)
        self.device = device
        self._generator = torch.Generator(device).manual_seed(self.getrandbits(62))

    def __new__(cls, seed, device):  # Python 3.10's Random refuses a second argument
        return super().__new__(cls)

    def normal(self, *sizes):
        return torch.randn(sizes, generator=self._generator, device=self.device)

    def chances(self, *sizes):
        return torch.rand(sizes, generator=self._generator, device=self.device)

    def tensor(self, values):
        return torch.tensor(values, device=self.device)

    def range(self, size):
        return torch.arange(size, device=self.device)

    def cut(self, length):
        """A position from 0 to `length`, often at the edge of a block."""
        position = self.randint(0, length)
        edge = position // 64 * 64 + self.choice([-1, 0, 0, 1])
        return self.choice([position, position, length, edge if 0 < edge <= length else position])


def documents(dice, shape):
    length, count = max(shape.queries, shape.keys), dice.choice([1, 2, 4, 12])
    cuts = dice.tensor([[dice.cut(length) for _ in range(count)] for _ in range(shape.batch)])
    ids = (dice.range(length)[:, None] >= cuts[:, None]).sum(-1)
    return ids * 7 % 5 if dice.random() < 0.3 else ids  # ids need not be sorted


def lengths(dice, shape):
    return dice.tensor([dice.cut(shape.keys) for _ in range(shape.batch)])


def windows(dice, shape):
    return dice.tensor([1 + dice.cut(shape.keys) // dice.choice([1, 4]) for _ in range(shape.heads)])


def padding(dice, shape):
    keys, ends = dice.range(shape.keys), lengths(dice, shape)[:, None]
    holes = dice.chances(shape.batch, shape.keys) < 0.8
    return dice.choice([keys < ends, keys < ends, keys >= shape.keys - ends, (keys < ends) & holes])


def pairs(dice, sizes):
    """A boolean mask whose last two axes are queries and keys."""
    *batch, queries, keys = sizes
    i, j = dice.range(queries)[:, None], dice.range(keys)
    side = dice.choice([32, 64, 128, 128, 200])
    blocks = (dice.chances(*batch, queries // side + 1, keys // side + 1) < 0.5)[..., i // side, j // side]
    noise, diagonal = dice.chances(*sizes), j == i % keys
    forms = [
        lambda: noise < 0.7,
        lambda: blocks,
        lambda: blocks | diagonal,
        lambda: (blocks ^ (noise < 3e-5)) | diagonal,  # a block may differ from full or empty in one element
        lambda: (blocks & (noise < 0.5)) | diagonal,
        lambda: (j <= i + max(keys - queries, 0)).expand(sizes),
    ]
    return dice.choice(forms)().clone(memory_format=torch.contiguous_format)


def fills(dtype):
    """What masks put in place of a score, by their spelling."""
    found = {"-math.inf": -math.inf, f"torch.finfo({dtype}).min": torch.finfo(dtype).min, "-1e4": -1e4}
    return found if dtype == torch.float16 else {**found, "-1e9": -1e9}


def additive(dice, keep, dtype):
    return torch.where(keep, 0.0, dice.choice([*fills(dtype).values(), -100.0])).to(dtype)
