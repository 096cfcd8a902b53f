"""A small decoder with plainly written attention."""

import torch
import torch.nn.functional as F
from torch import nn

HEAD = 16


class Block(nn.Module):
    def __init__(self, width=32, dropout=0.0):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.dropout = dropout

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        if hasattr(q, "device_mesh"):
            future = type(q).from_local(future, q.device_mesh)
        weights = (q @ k.mT / HEAD**0.5).masked_fill(future, -torch.inf).softmax(-1)
        return x + self.out((F.dropout(weights, self.dropout, self.training) @ v).transpose(1, 2).flatten(2))


class Decoder(nn.Sequential):
    def forward(self, x):  # of its own, since Dynamo would skip torch's and compile the blocks apart
        for block in self:
            x = block(x)
        return x


def decoder(layers=2, device="cpu", **options):
    torch.manual_seed(0)
    return Decoder(*(Block(**options) for _ in range(layers))).to(device)


def gradients(model, fn, *batches):
    model.zero_grad()
    for x in batches:
        fn(x).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]
