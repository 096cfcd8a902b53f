"""Random attention whose matrices are written in place and read again. It agrees with eager with the guard off."""

import random

import pytest
import torch

from tests.attention import CHAIN_SEEDS, assert_agrees, assert_fused, compiled, evaluate, rand, sites, without_codegen

pytestmark = pytest.mark.slow

ON_SCORES = [
    *("s = s * 0.5", "s *= 0.5", "s = s + bias", "s += bias", "s = s.tanh()", "s.clamp_(-1, 1)", "s[..., :3] += 1"),
    *("s = s.masked_fill(mask, -9)", "s.masked_fill_(mask, -9)", "s = s.flatten(0, 1).view_as(s)", "s = s.clone()"),
    *("s = s - s.amax(-1, keepdim=True).detach()", "s.mT.mul_(0.5)", "bias = bias * 2", "bias.mul_(2)", "q.mul_(2)"),
]
SOFTMAXES = [
    *["p = s.softmax(-1)"] * 3,
    "e = s.exp(); p = e / e.sum(-1, keepdim=True)",
    "p = s.exp_(); p /= p.sum(-1, keepdim=True)",
    "e = s.log_softmax(-1); p = e.exp()",
    "p = (s - s.logsumexp(-1, keepdim=True)).exp()",
]
ON_WEIGHTS = [
    "p = p * 2",
    "p *= 2",
    "p = p * bias",
    "p = p.masked_fill(mask, 0)",
    "p.masked_fill_(mask, 0)",
    "v.mul_(2)",
]
ON_OUTPUT = ["out *= 2", "out += q", "s += 1", "p *= 2", "k.mul_(2)", "out = out + p @ k", "out = out * q.sigmoid()"]
# Of a matrix: two that are the same memory, matrices, and columns.
READS = [
    *("{0}", "{0}[:]", "{0}.sigmoid()", "({0} > 0.1).float()", "{0}.detach().clone()"),
    *("{0}.logsumexp(-1, keepdim=True)", "{0}.logsumexp(-1, keepdim=True).sigmoid()"),
    *("{0}.detach().amax(-1, keepdim=True)", "{0}.sum(-1, keepdim=True)", "{0}[..., :1]", "{0}.mean(1, keepdim=True)"),
]
USES = {
    "s": ["kept.append({0})", "s = s + {0}", "v = v * {0}.mT[..., :1, :1]"],
    "p": ["kept.append({0})", "p = p * {0}", "p = p * {0}", "v = v * {0}[..., :1, :1]"],
    "out": ["kept.append({0})", "out = out * {0}[..., :1]", "out = out + (q @ k.mT + {0}).softmax(-1) @ v"],
}


def program(chance):
    lines = ["q, k, v, bias, kept = q * 1, k * 1, v * 1, bias * 1, []", "s = q @ k.mT"]
    lines += chance.choices(ON_SCORES, k=chance.randint(0, 3))
    stages = {"s": 2, "p": len(lines) + 1}
    lines += [chance.choice(SOFTMAXES), *chance.choices(ON_WEIGHTS, k=chance.randint(0, 2)), "out = p @ v"]
    stages["out"] = len(lines)
    lines += chance.choices(ON_OUTPUT, k=chance.randint(0, 1))
    added = [[] for _ in range(len(lines) + 1)]  # in front of each line
    for number in range(chance.choice([0, 1, 1, 1, 2])):
        read, use = sorted(chance.choices(range(2, len(lines) + 1), k=2))
        matrices = ["s", "p", *["e"] * lines[stages["p"] - 1].startswith("e")] if read >= stages["p"] else ["s"]
        stage = [name for name, start in stages.items() if use >= start][-1]
        added[read].insert(0, f"x{number} = {chance.choice(READS).format(chance.choice(matrices))}")
        added[use].append(chance.choice(USES[stage]).format(f"x{number}"))
    body = [each for before, line in zip(added, [*lines, "return out, kept"]) for each in (*before, line)]
    return "\n    ".join(["def fn(q, k, v, bias, mask):", *body])


@pytest.mark.parametrize("seed", CHAIN_SEEDS)
def test_random_uses(seed):
    chance, names = random.Random(seed), {"torch": torch}
    exec(source := program(chance), names)
    fn, trains = names["fn"], chance.random() < 0.6
    args = [*(rand(2, 2, 12, 4, std=0.5, grad=trains) for _ in "qkv"), rand(12, 12, grad=trains), rand(12, 12) > 0.7]
    try:
        eager = evaluate(fn, args)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        eager = evaluate(fn, args := [each.detach() for each in args])
    print(source)
    with without_codegen():
        got = evaluate(compiled(fn, guard="off"), args)
    assert not [site.reason for site in sites() if "report" in site.advice]
    if "x0" not in source and source.endswith("out = p @ v\n    return out, kept"):  # nothing else reads or writes
        assert_fused()
    assert_agrees(got, eager, evaluate(fn, args, wide=True))
