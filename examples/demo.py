"""What `make demo` runs: one training step of a small GPT under inductor_ext, beside eager and float64."""

import copy
import os
import timeit

import torch
from tiny_gpt import TinyGPT, counting_batch, next_token_loss

import inductor_ext

GPU = torch.cuda.is_available()
TIMED = GPU or os.environ.get("TRITON_INTERPRET") != "1"
device = "cuda" if GPU else "cpu"
torch.manual_seed(0)
if GPU:
    print(f"{torch.cuda.get_device_name()}: 4 layers, 8 heads, 2 x 2048 tokens, bfloat16 autocast.")
    model, batch = TinyGPT(width=512, heads=8, layers=4).to(device), counting_batch(2, 2048, device)
elif TIMED:
    print("No GPU here, so sites run on PyTorch's own fused attention. TRITON_INTERPRET=1 runs our kernels instead.")
    print("2 layers, 2 heads, 2 x 2048 tokens, float32.")
    model, batch = TinyGPT(), counting_batch(2, 2048, device)
else:
    print("The kernels run in Triton's interpreter: the numbers are real, but there is no timing.")
    print("2 layers, 2 heads, 2 x 192 tokens, float32.")
    model, batch = TinyGPT(), counting_batch(2, 192, device)


def step(function, module, autocast=GPU):
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        loss = next_token_loss(function, batch)
    return torch.autograd.grad(loss, list(module.parameters()))


def error(gradients, exact):
    got, want = (torch.cat([tensor.flatten().double() for tensor in group]) for group in (gradients, exact))
    return ((got - want).norm() / want.norm()).item()


def cost(function):
    if not GPU:
        return f"{min(timeit.repeat(lambda: step(function, model), number=1, repeat=3)) * 1e3:12.0f}"

    from triton.testing import do_bench

    milliseconds = do_bench(lambda: step(function, model), return_mode="median")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(function, model)
    return f"{milliseconds:12.2f}{(torch.cuda.max_memory_allocated() - before) / 2**20:12.0f}"


print("Compiling...\n", flush=True)
wide = copy.deepcopy(model).double()
exact = step(wide, wide, autocast=False)
sides = {"eager": model, "stock Inductor": torch.compile(model)} if TIMED else {"eager": model}
sides["inductor_ext"] = torch.compile(model, backend="inductor_ext")
errors = {name: error(step(function, model), exact) for name, function in sides.items()}

report = inductor_ext.report()
print(report.details())
print(f"\n{'':16}{'gradient error against float64':>31}" + f"{'ms a step':>12}" * TIMED + f"{'peak MiB':>12}" * GPU)
for name, function in sides.items():
    print(f"{name:16}{errors[name]:31.2e}" + (cost(function) if TIMED else ""))
if {site.status for site in report.sites} != {"fused"}:
    raise SystemExit("Not every site was fused.")
