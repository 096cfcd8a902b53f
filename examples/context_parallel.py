"""Hand-written attention with ALiBi over a sequence that is sharded between the ranks, with FSDP2.

The model knows nothing of the ranks.

torchrun --nproc-per-node 2 examples/context_parallel.py
"""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # run the kernels on the CPU

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import context_parallel

import inductor_ext


class Attention(nn.Module):
    def __init__(self, width=32, heads=2):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("slopes", 0.5 ** torch.arange(1, heads + 1).view(heads, 1, 1))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, len(self.slopes), -1)).permute(2, 0, 3, 1, 4)
        positions = torch.arange(x.shape[1], device=x.device)
        back = positions[:, None] - positions
        scores = q @ k.mT / q.shape[-1] ** 0.5 - self.slopes * back
        weights = scores.masked_fill(back < 0, -torch.inf).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


cards = torch.cuda.device_count()
device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % cards}" if cards else "cpu")
if cards:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if cards >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
mesh = init_device_mesh(device.type, (dist.get_world_size(),))

torch.manual_seed(0)  # every rank starts from the whole sequence
model, length = Attention().to(device), 16 * mesh.size()
x = torch.randn(1, length, 32, device=device)
(expected,) = torch.autograd.grad(model(x).square().mean(), model.qkv.weight)

model.compile(backend="inductor_ext")
fully_shard(model, mesh=mesh)
for _ in range(2):  # the guard checks the first step, on gathered keys
    model.zero_grad()
    with context_parallel(mesh, buffers=[x], buffer_seq_dims=[1]):
        model(x).square().mean().backward()

same = torch.allclose(model.qkv.weight.grad.to_local(), expected.chunk(mesh.size())[dist.get_rank()], atol=1e-5)
print(f"rank {dist.get_rank()}: the gradient is one process's: {same}\n{inductor_ext.report()}\n", end="", flush=True)
dist.destroy_process_group()
