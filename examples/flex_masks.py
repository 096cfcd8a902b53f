"""flex_attention with a sliding window inside packed documents, and an ALiBi bias."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # run the kernels on the CPU

from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import inductor_ext

device = "cuda" if torch.cuda.is_available() else "cpu"
heads, tokens, window = 2, 512, 160
document = (torch.arange(tokens, device=device) >= 384).int()
slopes = torch.tensor([0.05, 0.01], device=device)


def visible(b, h, i, j):
    return (i >= j) & (i - j < window) & (document[i] == document[j])


def alibi(score, b, h, i, j):
    return score + slopes[h] * (j - i)


def attention(q, k, v):
    return flex_attention(q, k, v, score_mod=alibi, block_mask=block_mask)


block_mask = create_block_mask(visible, None, None, tokens, tokens, device)
q, k, v = torch.randn(3, 1, heads, tokens, 32, device=device)
out = torch.compile(attention, backend="inductor_ext")(q, k, v)

i, j = torch.arange(tokens, device=device)[:, None], torch.arange(tokens, device=device)
scores = q @ k.mT / 32**0.5 + slopes[:, None, None] * (j - i)
expected = scores.masked_fill(~visible(0, 0, i, j), -torch.inf).softmax(-1) @ v
torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)

report = inductor_ext.report()
print(report.details())
print("\nTiles (# full, + partial, . skipped):", *report.sites[0].tile_picture, sep="\n")
