"""Data-parallel training. Each rank checks its own sites.

torchrun --nproc-per-node 2 examples/ddp.py
"""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # run the kernels on the CPU

import torch.distributed as dist
from tiny_gpt import TinyGPT, counting_batch, next_token_loss
from torch.nn.parallel import DistributedDataParallel

import inductor_ext

cards = torch.cuda.device_count()
device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % cards}" if cards else "cpu")
if cards:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if cards >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
torch.manual_seed(dist.get_rank())

model = torch.compile(DistributedDataParallel(TinyGPT().to(device)), backend="inductor_ext")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for _ in range(2):
    loss = next_token_loss(model, counting_batch(1, 32, device))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

print(f"rank {dist.get_rank()}: loss {loss.item():.3f}\n{inductor_ext.report()}\n", end="", flush=True)
dist.destroy_process_group()
