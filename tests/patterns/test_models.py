"""Attention modules in the styles of well-known code bases, and pretrained models on real text."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.attention import DEVICE, FULL_ZOO, assert_fused, compiled, rand, sites, without_codegen

pytestmark = pytest.mark.slow


class SingleHeadBlock(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.first, self.second, self.dropout = nn.LayerNorm(width), nn.LayerNorm(width), nn.Dropout(0)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, x):
        q, k, v = (layer(x).unsqueeze(2).permute(0, 2, 1, 3) for layer in (self.query, self.key, self.value))
        weights = self.dropout((torch.matmul(q, k.transpose(-2, -1)) / math.sqrt(256)).softmax(dim=-1))
        x = self.first(x + self.out(torch.matmul(weights, v).permute(0, 2, 1, 3).flatten(2)))
        return self.second(x + self.mlp(x))


class CausalWithBuffer(nn.Module):
    """As nanoGPT's manual path: one projection, and a triangle kept as a buffer and cut to length."""

    def __init__(self):
        super().__init__()
        self.packed, self.out = nn.Linear(64, 192), nn.Linear(64, 64)
        self.register_buffer("triangle", torch.ones(1, 1, 64, 64).tril())

    def forward(self, x):
        batch, length, width = x.size()
        q, k, v = (t.view(batch, length, 4, 16).transpose(1, 2) for t in self.packed(x).split(width, dim=2))
        scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        scores = scores.masked_fill(self.triangle[:, :, :length, :length] == 0, float("-inf"))
        return self.out((F.softmax(scores, dim=-1) @ v).transpose(1, 2).contiguous().view(batch, length, width))


class PackedVision(nn.Module):
    """As timm's unfused path: heads unbound from one permuted tensor, and a scale on the query."""

    def __init__(self):
        super().__init__()
        self.packed, self.out, self.norm = nn.Linear(64, 192), nn.Linear(64, 64), nn.LayerNorm(16)

    def forward(self, x):
        q, k, v = self.packed(x).reshape(*x.shape[:2], 3, 4, 16).permute(2, 0, 3, 1, 4).unbind(0)
        weights = ((self.norm(q) * 0.25) @ self.norm(k).transpose(-2, -1)).softmax(dim=-1)
        return self.out((weights @ v).transpose(1, 2).reshape(x.shape))


class HeadsInTheBatch(nn.Module):
    """As diffusers' classic processor: `baddbmm` over uninitialised memory, or over a mask repeated per head."""

    def __init__(self, masked):
        super().__init__()
        self.query, self.key, self.value, self.masked = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64), masked

    def forward(self, x):
        def split(t):
            return t.reshape(2, -1, 4, 16).permute(0, 2, 1, 3).reshape(8, -1, 16)

        q, k, v = split(self.query(x)), split(self.key(x[:, :9])), split(self.value(x[:, :9]))
        if self.masked:
            start = ((x[:, None, :9, 0] > 1).to(x.dtype) * -10000.0).repeat_interleave(4, dim=0)
        else:
            start = torch.empty(8, q.shape[1], 9, dtype=q.dtype, device=q.device)
        scores = torch.baddbmm(start, q, k.transpose(-1, -2), beta=int(self.masked), alpha=0.25)
        out = torch.bmm(scores.float().softmax(dim=-1).to(q.dtype), v)
        return out.reshape(2, 4, -1, 16).permute(0, 2, 1, 3).reshape(x.shape)


class GatedRows(nn.Module):
    """As Evoformer's row attention: five dimensions, two biases added in place, and a gate."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.gate = (nn.Linear(64, 64) for _ in range(4))
        self.pair = nn.Linear(64, 4, bias=False)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (4, 16)).transpose(-2, -3) for layer in (self.query, self.key, self.value))
        pair = self.pair(x[:, 0, :, None] * x[:, 0, None]).permute(0, 3, 1, 2).unsqueeze(1)
        scores = torch.matmul(q / 4, k.transpose(-1, -2))
        for bias in (1e9 * ((x[..., 0] > -1).to(x.dtype) - 1)[:, :, None, None], pair):
            scores += bias
        return torch.matmul(scores.softmax(-1), v).transpose(-2, -3).flatten(-2) * self.gate(x).sigmoid()


MODULES = {
    "single_head": (SingleHeadBlock, (4, 16, 256)),
    "causal_with_buffer": (CausalWithBuffer, (2, 20, 64)),
    "packed_vision": (PackedVision, (2, 17, 64)),
    "heads_in_the_batch": (lambda: HeadsInTheBatch(False), (2, 20, 64)),
    "heads_in_the_batch_masked": (lambda: HeadsInTheBatch(True), (2, 20, 64)),
    "gated_rows": (GatedRows, (2, 3, 10, 64)),
}


def step(module, fn, x):
    out = fn(x)
    return out, torch.autograd.grad((out * out.detach().cos()).sum() / out[0].numel() ** 0.5, [x, *module.parameters()])


@pytest.mark.core
@pytest.mark.parametrize("name", MODULES)
def test_module(name):
    make, shape = MODULES[name]
    module, x = make().to(DEVICE), rand(*shape)
    with without_codegen():
        got = step(module, compiled(module), x)
    assert_fused()
    torch.testing.assert_close(got, step(module, module, x), atol=1e-5, rtol=1e-4)


def test_single_head_block_through_inductor():
    module, x = SingleHeadBlock().to(DEVICE), rand(4, 16, 256)
    got = step(module, torch.compile(module, backend="inductor_ext"), x)
    assert_fused()
    torch.testing.assert_close(got, step(module, module, x), atol=1e-5, rtol=1e-4)


TEXTS = ["The tide went out at noon and left the boats lying on the mud.", "Nobody came."]
downloads = pytest.mark.skipif(DEVICE == "cuda", reason="downloads a model; the GPU has the zoo")


def pretrained(name, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = getattr(transformers, kind).from_pretrained(name, attn_implementation="eager").eval()
    return model, tokenizer(TEXTS, padding=True, return_tensors="pt")


@downloads
def test_pretrained_gpt2_gives_eagers_logits_on_a_left_padded_batch():
    model, batch = pretrained("openai-community/gpt2", "AutoModelForCausalLM")
    with without_codegen(), torch.no_grad():
        torch.testing.assert_close(
            compiled(model, fullgraph=False)(**batch).logits, model(**batch).logits, atol=1e-3, rtol=1e-4
        )
    assert_fused(12)


@downloads
@pytest.mark.skipif(not FULL_ZOO, reason="minutes in the interpreter; ZOO=all runs it")
@pytest.mark.parametrize(
    "name, kind",
    [("openai-community/gpt2", "AutoModelForCausalLM"), ("google-bert/bert-base-uncased", "AutoModelForMaskedLM")],
)
def test_pretrained_gradients_pass_the_guard(name, kind):
    model, batch = pretrained(name, kind)
    with without_codegen():
        logits = compiled(model, fullgraph=False)(**batch).logits
        F.cross_entropy(logits.flatten(0, 1), batch.input_ids.roll(-1, 1).flatten()).backward()
    assert_fused(12)
    assert all(len(site.latest) == 4 for site in sites())
    torch.testing.assert_close(logits, model(**batch).logits, atol=1e-3, rtol=1e-4)


def test_longformers_chunks_are_reported_with_a_reason():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.LongformerConfig(vocab_size=64, attention_window=8, **sizes)
    model, ids = transformers.LongformerModel(config).to(DEVICE).eval(), torch.randint(3, 64, (1, 32), device=DEVICE)
    with without_codegen():
        torch.testing.assert_close(torch.compile(model, backend="inductor_ext")(ids)[0], model(ids)[0])
    assert sites() and all(
        site.status == "declined" and "longformer" in site.source and site.reason for site in sites()
    )
