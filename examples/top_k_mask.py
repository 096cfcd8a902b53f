"""A learned bias per key, of which only the top k stay visible. The tokens x tokens mask is never built."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # run the kernels on the CPU

import inductor_ext


def top_k_attention(q, k, v, bias, keep):
    chosen = torch.zeros_like(bias, dtype=torch.bool).scatter(-1, bias.topk(keep).indices, True)
    mask = torch.where(chosen, bias, torch.finfo(bias.dtype).min)[:, :, None, :]
    return (q @ k.transpose(-2, -1) / q.shape[-1] ** 0.5 + mask).softmax(-1) @ v


device = "cuda" if torch.cuda.is_available() else "cpu"
q, k, v = (torch.randn(1, 2, 64, 32, device=device, requires_grad=True) for _ in range(3))
bias = torch.randn(1, 2, 64, device=device, requires_grad=True)

torch.compile(top_k_attention, backend="inductor_ext")(q, k, v, bias, keep=16).square().sum().backward()

print(inductor_ext.report().details())
print("Keys with a bias gradient, per head:", bias.grad.count_nonzero(-1).flatten().tolist())
