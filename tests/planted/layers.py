"""The attention that faults are planted in, and the ways in which its inputs change later in a run."""

import math

import torch
import torch.nn.functional as F

from tests.attention import DEVICE, grid, rand

WIDTH = 20  # only the portable kernels take it, also on a card


def tensors(*shapes):
    return [rand(*shape, dtype=torch.bfloat16) for shape in shapes]


def scores(q, k):
    return q @ k.mT / math.sqrt(WIDTH)


def causal():
    def attend(q, k, v):
        i, j = grid(q.shape[-2])
        return scores(q, k).masked_fill(j > i, -math.inf).softmax(-1) @ v

    return attend, tensors(*[(1, 2, 150, WIDTH)] * 3)


def grouped():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    return attend, tensors((1, 24, 24, WIDTH), *[(1, 6, 24, WIDTH)] * 2)


def documents():
    def attend(q, k, v, bias, ids):
        i, j = grid(q.shape[-2])
        is_hidden = (ids[..., None] != ids[..., None, :]) | (j > i)
        return (scores(q, k) + bias).masked_fill(is_hidden, -math.inf).softmax(-1) @ v

    ids = (torch.arange(400, device=DEVICE) >= torch.tensor([270, 100], device=DEVICE)[:, None, None]).int()
    return attend, [*tensors(*[(2, 1, 400, WIDTH)] * 3, (2, 1, 1, 400)), ids]


def dropout():
    def attend(q, k, v):
        return F.dropout(scores(q, k).softmax(-1), 0.2) @ v

    return attend, tensors(*[(1, 2, 150, WIDTH)] * 3)


def sinks():
    def attend(q, k, v, sink):
        logits = torch.cat([scores(q, k), sink.expand(*q.shape[:-1], 1)], -1)
        return logits.softmax(-1)[..., :-1] @ v

    return attend, tensors(*[(1, 2, 24, WIDTH)] * 3, (1, 2, 1, 1))


def with_lse():
    def attend(q, k, v):
        logits = scores(q, k)
        return logits.softmax(-1) @ v, logits.logsumexp(-1)

    return attend, tensors(*[(1, 2, 150, WIDTH)] * 3)


# By name: the operands after the change, and a factor for the incoming gradient.
DRIFTS = {
    "logits": lambda q, k, v, *rest: ([q * 8, k, v, *rest], 1),
    "values": lambda q, k, v, *rest: ([q, k, v / 4 + 5, *rest], 1),
    "gradients": lambda *operands: (operands, 1024),
}
