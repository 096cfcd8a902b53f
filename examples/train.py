"""Train a small GPT with fused attention, setting flags both ways."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # run the kernels on the CPU

from tiny_gpt import TinyGPT, counting_batch, next_token_loss

import inductor_ext

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = TinyGPT().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

inductor_ext.config.on_reject = "raise"  # for the whole process
model = torch.compile(model, backend="inductor_ext", options={"inductor_ext.check_every": 2})  # for this model

batch = counting_batch(1, 32, device)
for step in range(5):
    loss = next_token_loss(model, batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")

print(inductor_ext.report())
