"""Small jobs that are bound by the host, each with its library's default attention. Each returns its step."""

from __future__ import annotations

import importlib
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness.bench import Absent
from benchmarks.harness.timing import Step

VOCABULARY = 1024
TOKENS_A_STEP = {"generate": 32}


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise Absent(f"{name} is not installed") from None


def _training(model: nn.Module, loss: Callable[[], Tensor]) -> Step:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
    device = torch.get_default_device()

    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16):
            value = loss()
        value.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()

    return step


def _transformer(kind: str, head: str, tiny: bool, **sizes: int) -> Any:
    transformers = _library("transformers")
    sizes = {"num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8} | sizes
    sizes |= {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2} if tiny else {}
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


def nano_gpt(backend: str, tiny: bool, mode: str | None = None) -> Step:
    """The size of nanoGPT's character model."""
    model = _transformer("gpt2", "CausalLM", tiny, num_hidden_layers=6, hidden_size=384, num_attention_heads=6).train()
    function = torch.compile(model, backend=backend, mode=mode)
    ids = torch.randint(VOCABULARY, (2, 16) if tiny else (16, 256))
    return _training(model, lambda: function(ids, labels=ids, use_cache=False).loss)


def encoder(backend: str, tiny: bool) -> Step:
    batch, tokens, width, layers = (2, 16, 32, 1) if tiny else (16, 128, 256, 4)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True), layers)
    function, x = torch.compile(model, backend=backend), torch.randn(batch, tokens, width)
    is_padding = torch.arange(tokens) >= torch.randint(tokens // 2, tokens + 1, (batch, 1))
    return _training(model, lambda: function(x, src_key_padding_mask=is_padding).square().mean())


def vit(backend: str, tiny: bool) -> Step:
    batch, size, depth = (1, 32, 1) if tiny else (16, 224, 12)
    model = _library("timm").create_model("vit_tiny_patch16_224", img_size=size, depth=depth)
    function, images = torch.compile(model, backend=backend), torch.randn(batch, 3, size, size)
    labels = torch.randint(1000, (batch,))
    return _training(model, lambda: F.cross_entropy(function(images), labels))


def bert(backend: str, tiny: bool, head_size: int = 64) -> Step:
    """Each step has a length of its own."""
    model = _transformer("bert", "MaskedLM", tiny, hidden_size=8 * head_size).train()
    function, chance = torch.compile(model, backend=backend, dynamic=True), random.Random(0)
    batch, longest, device = (2 if tiny else 8), (24 if tiny else 512), torch.get_default_device()

    def loss() -> Any:
        tokens = chance.randint(longest // 8, longest)
        ids = torch.randint(VOCABULARY, (batch, tokens), device=device)
        mask = torch.arange(tokens, device=device) < torch.randint(tokens // 2, tokens + 1, (batch, 1), device=device)
        return function(ids, attention_mask=mask.long(), labels=ids).loss

    return _training(model, loss)


def lora(backend: str, tiny: bool) -> Step:
    peft, model = _library("peft"), _transformer("llama", "CausalLM", tiny, intermediate_size=1408)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"])).train()
    function, ids = torch.compile(model, backend=backend), torch.randint(VOCABULARY, (2, 16) if tiny else (4, 512))
    return _training(model, lambda: function(ids, labels=ids, use_cache=False).loss)


def generate(backend: str, tiny: bool) -> Step:
    """With a static cache, for which transformers compiles the decode step with CUDA graphs."""
    model = _transformer("llama", "CausalLM", tiny, intermediate_size=1408).bfloat16().eval()
    prompts, count = (
        torch.randint(1, VOCABULARY, (2, 8) if tiny else (8, 128)),
        3 if tiny else TOKENS_A_STEP["generate"],
    )
    compiling = _library("transformers").CompileConfig(backend=backend)
    compiling._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": compiling, "do_sample": False, "pad_token_id": 0}
    options |= {"attention_mask": torch.ones_like(prompts), "min_new_tokens": count, "max_new_tokens": count}
    return partial(model.generate, prompts, **options)


def masked_forward(backend: str, tiny: bool) -> Step:
    """So small that its time is the host's."""

    def attend(q: Tensor, k: Tensor, v: Tensor, is_real: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_real[:, None, None])

    tokens = 16 if tiny else 256
    q, k, v = (torch.randn(2, 4, tokens, 64, dtype=torch.bfloat16) for _ in range(3))
    is_real = torch.arange(tokens) < torch.tensor([[tokens], [tokens // 2]])
    return partial(torch.compile(attend, backend=backend), q, k, v, is_real)


JOBS: dict[str, Callable[[str, bool], Step]] = {
    "nano_gpt": nano_gpt,
    "nano_gpt_graphs": partial(nano_gpt, mode="reduce-overhead"),
    "encoder": encoder,
    "vit": vit,
    "bert": bert,
    **{f"bert_{size}": partial(bert, head_size=size) for size in (72, 128, 256)},
    "lora": lora,
    "generate": generate,
    "masked_forward": masked_forward,
}
NEW_LENGTHS = [name for name in JOBS if name.startswith("bert")]
