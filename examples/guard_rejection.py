"""A rejection by the guard, and how to read it.

With large bfloat16 inputs, eager rounds the scores and drifts from the true result. The fused kernel keeps
them in float32. So it passes `accuracy`, which compares both with float64, and fails a tight `parity`.
"""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # run the kernels on the CPU

import inductor_ext


def attention(q, k, v):
    return (q @ k.transpose(-2, -1) / 8).softmax(-1) @ v


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
q, k, v = 5 * torch.randn(3, 1, 2, 64, 64, device=device, dtype=torch.bfloat16)

torch.compile(attention, backend="inductor_ext")(q, k, v)
(site,) = inductor_ext.report().sites
check = site.latest["output"]
print(
    f"accuracy: {site.status}. The kernel is {check.error:.2%} off float64, and eager is {check.eager_error:.2%} off."
)

parity = {"inductor_ext.guard": "parity", "inductor_ext.atol": 1e-3, "inductor_ext.rtol": 1e-3}
out = torch.compile(attention, backend="inductor_ext", options=parity)(q, k, v)  # warns, once
# The call that failed the check already returns the original operations' result.
print("parity: the result is eager's:", torch.equal(out, attention(q, k, v)), end="\n\n")
print(inductor_ext.report())
