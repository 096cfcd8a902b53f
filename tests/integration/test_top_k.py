"""Dynamic masks: a learned bias per key, of which the top k stay visible."""

import pytest
import torch

from tests.attention import DEVICE, assert_fused, check, compiled, qkv, rand, sites, without_codegen

BF16 = torch.bfloat16
LOWEST = torch.finfo(BF16).min


def visible(bias):
    chosen = bias.detach().topk(bias.shape[-1] // 2, sorted=False).indices
    return torch.zeros_like(bias, dtype=torch.bool).scatter(-1, chosen, True)


def attention(q, k, v, bias, mask=None):
    bias = bias.masked_fill(~visible(bias), LOWEST)[:, :, None]
    if mask is not None:
        bias = torch.where(mask[:, :, None] if mask.dim() == 3 else mask, bias, LOWEST)
    return (q @ k.mT / q.shape[-1] ** 0.5 + bias).softmax(-1) @ v


def mask_of(dims, batch, heads, length):
    """Every row keeps some key. A row with none attends to all keys, and gives them gradients, as in eager."""
    keys = torch.arange(length, device=DEVICE)
    padding = (keys < length * 3 // 4).expand(batch, heads, length).contiguous()
    return {0: None, 3: padding, 4: (keys <= keys[:, None] + 64).expand(batch, 1, -1, -1).contiguous()}[dims]


@pytest.mark.parametrize("dims", [0, 3, 4])
def test_agrees_with_float64(dims):
    bias = torch.randperm(2 * 2 * 40).view(2, 2, 40).sub(80).div(64).to(DEVICE, BF16).requires_grad_()  # no ties
    site = check(attention, *qkv(2, 2, 40, 16, dtype=BF16), bias, mask_of(dims, 2, 2, 40))
    assert "bfloat16[2, 2, 40]" in site.operands.values()


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [0, 3, 4])
def test_at_full_size(dims):
    args = (*qkv(2, 32, 4096, 128, dtype=BF16), rand(2, 32, 4096, dtype=BF16))
    fn, mask, grad = compiled(attention), mask_of(dims, 2, 32, 4096), torch.randn_like(args[0])
    for _ in range(2):  # the first step also tunes and checks
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with without_codegen():
            *others, bias_grad = torch.autograd.grad(fn(*args, mask), args, grad)
    assert_fused()
    assert all(each.isfinite().all() for each in (*others, bias_grad))
    assert bias_grad.shape == (2, 32, 4096) and bias_grad.any() and not bias_grad[~visible(args[3])].any()
    # The output and the gradients are 4 such tensors; a mask of bools for every head would be 16.
    assert torch.cuda.max_memory_allocated() - before < 9 * args[0].nbytes
    assert sum("4096, 4096" in operand for operand in sites()[0].operands.values()) == (dims == 4)
