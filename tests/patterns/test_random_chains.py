"""Random chains, look-alikes included: each is fused and agrees with float64 with the guard off, or is declined."""

import math
import random

import pytest
import torch

from tests.attention import CHAIN_SEEDS, DEVICE, assert_agrees, compiled, evaluate, rand, sites, without_codegen

pytestmark = pytest.mark.slow


class Chain:
    """Draws a function of `args`. `attention` says whether it is one that must be fused."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        groups, self.ratio = chance.choice([1, 2, 3]), chance.choice([1, 1, 2])
        keys = chance.choice([1, 4, 9, 33])
        self.shape = b, h, m, n = chance.choice([1, 2, 4]), groups * self.ratio, chance.choice([1, 4, keys, keys]), keys
        width = chance.choice([4, 8, 20])
        self.args = [rand(b, h, m, width), rand(b, groups, n, width), rand(b, groups, n, chance.choice([width, 6]))]
        self.attention, self.tiled = True, chance.random() < 0.5
        self.before = [self.score_step() for _ in range(chance.randint(0, 4))]
        self.after = [self.weight_step() for _ in range(chance.choice([0, 0, 1, 2]))]
        self.dim = -1 if chance.random() < 0.9 else chance.choice([-2, 1])
        self.attention &= self.dim == -1
        self.product, self.mix, self.softmax = (chance.randrange(count) for count in (4, 3, 3))

    def tensor(self, boolean=False, **options):
        """A new argument that broadcasts to the scores."""
        shape = [size if self.chance.random() < 0.6 else 1 for size in self.shape][
            self.chance.choice([0, 0, 1, 2, 4]) :
        ]
        tensor = rand(*shape, grad=not boolean and self.chance.random() < 0.6, **options)
        self.args.append(tensor > 0.7 if boolean else tensor)
        return len(self.args) - 1

    def score_step(self):
        b, h, m, n = self.shape
        i, j = torch.arange(m, device=DEVICE)[:, None], torch.arange(n, device=DEVICE)
        number, kind = self.chance.choice([0.3, -0.5, 2.0]), self.chance.randrange(15)
        if kind < 2:
            bias = self.tensor()
            return lambda s, args: torch.add(s, args[bias], alpha=number) if kind else args[bias] - s
        if kind < 4:
            gain = self.tensor(mean=1.5, std=0.2)
            return lambda s, args: s * args[gain] if kind == 2 else s / args[gain]
        if kind < 6:
            mask, fill = self.tensor(boolean=True), self.chance.choice([-2.0, -100.0])
            return lambda s, args: s.masked_fill(args[mask], fill) if kind == 4 else s + args[mask] * number
        if kind == 6:
            other = self.tensor()
            return lambda s, args: torch.maximum(s, args[other])
        if kind in (13, 14):
            self.attention = False
            return [lambda s, args: s.mT.reshape(b, h, m, n), lambda s, args: s.flip(-2)][kind - 13]
        return [
            lambda s, args: s * number,
            lambda s, args: torch.tanh(s) * number,
            lambda s, args: s.clamp(-1.0, 1.5),
            lambda s, args: (s.reshape(b * h, m, n) + 0.5).view(b, h, m, n),
            lambda s, args: s + (torch.arange(n, device=DEVICE) - torch.arange(m, device=DEVICE)[:, None]).abs() * -0.1,
            lambda s, args: torch.where(j <= i + 1, s, -30.0),
        ][kind - 7]

    def weight_step(self):
        kind = self.chance.randrange(6)
        if kind == 0:
            gate = self.tensor()
            return lambda p, args: p * args[gate]
        if kind == 1:
            mask = self.tensor(boolean=True)
            return lambda p, args: p.masked_fill(args[mask], 0.0)
        self.attention &= kind < 4
        return [
            lambda p, args: p / 2,
            lambda p, args: p.contiguous().clone(),
            lambda p, args: p.sqrt() if self.shape[3] == 1 else p * p,
            lambda p, args: p.mT.reshape(self.shape),
        ][kind - 2]

    def __call__(self, *args):
        q, k, v = args[:3]
        k, v = (t.repeat(1, self.ratio, 1, 1) if self.tiled else t.repeat_interleave(self.ratio, 1) for t in (k, v))
        s = [
            lambda: q @ k.mT,
            lambda: torch.einsum("bhid,bhjd->bhij", q, k),
            lambda: (k @ q.mT).mT,
            lambda: torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(self.shape),
        ][self.product]() / math.sqrt(q.shape[-1])
        for step in self.before:
            s = step(s, args)
        s = s - s.amax(self.dim, keepdim=True) if self.softmax else s
        p = (e := s.exp()) / e.sum(self.dim, keepdim=True) if self.softmax == 2 else s.softmax(self.dim)
        for step in self.after:
            p = step(p, args)
        return [lambda: p @ v, lambda: torch.einsum("bhij,bhjd->bihd", p, v), lambda: v.mT @ p.mT][self.mix]()


@pytest.mark.parametrize("seed", CHAIN_SEEDS)
def test_random_chain(seed):
    chain = Chain(seed)
    with without_codegen():
        got = evaluate(compiled(lambda *args: chain(*args), guard="off"), chain.args)
    found = [(site.status, site.reason) for site in sites()]
    # Over one key, einsum multiplies and sums without any product.
    if chain.attention and chain.shape[3] > 1:
        assert [status for status, _ in found] == ["fused"], found
    assert all(status in ("fused", "declined") for status, _ in found), found
    assert_agrees(got, evaluate(chain, chain.args), evaluate(chain, chain.args, wide=True))
