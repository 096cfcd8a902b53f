"""Exports a Llama's prefill, packages it with AOTInductor, and runs the package at other sizes.

The package needs torch alone. Building it needs a C++ compiler, and takes about a minute.
"""

import tempfile

import torch
import transformers
from torch.export import Dim

import inductor_ext

device = "cuda" if torch.cuda.is_available() else "cpu"


class Prefill(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes)
        self.llama = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.llama(input_ids=tokens, attention_mask=mask, use_cache=False).logits


def prompts(batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each is one token shorter than the one before, and padded on the left."""
    mask = torch.arange(length) >= torch.arange(batch)[:, None]
    return torch.randint(256, (batch, length), device=device), mask.to(device, torch.long)


model = Prefill().to(device).eval()
shape = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
program = inductor_ext.fuse(torch.export.export(model, prompts(2, 24), dynamic_shapes=[shape, shape]))

with tempfile.TemporaryDirectory() as folder:
    path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/llama.pt2")  # noqa: SLF001, TID251
    print(inductor_ext.report())
    package = torch._inductor.aoti_load_package(path)  # noqa: SLF001, TID251

for batch, length in ((3, 7), (1, 65), (4, 130)):
    inputs = prompts(batch, length)
    with torch.no_grad():
        torch.testing.assert_close(package(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)
    print(f"{batch} x {length} tokens: the package matches eager")
