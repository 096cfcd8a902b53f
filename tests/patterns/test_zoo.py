"""Unedited transformers architectures: every site is fused, with outputs and parameter gradients in tolerance."""

import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import inductor_ext
from tests.attention import DEVICE, FULL_ZOO, assert_fused, compiled, sites, without_codegen
from tests.patterns import zoo

pytestmark = pytest.mark.slow

MODES = [
    f"{attention}-{step}-{dtype}"
    for attention in ("eager", "sdpa")
    for step in ("train", "infer")
    for dtype in ("fp32", "bf16")
]
# The one mode that an architecture runs in, unless ZOO=all. Those not named here run in "eager-train-fp32".
OTHER_MODES = {
    "eager-infer-bf16": ["deberta_v2", "mpt", "deepseek_v3"],
    "eager-infer-fp32": ["convbert", "gpt_oss", "clip"],
    "eager-train-bf16": ["distilbert", "xlnet", "t5", "gpt_neox", "mistral", "gemma2", "vit", "wav2vec2"],
    "sdpa-infer-bf16": ["swin"],
    "sdpa-train-bf16": ["gpt2"],
    "sdpa-train-fp32": ["whisper", "llama"],
}
NO_SDPA = {"deberta_v2", "convbert", "xlnet", "gpt_neo", "bloom", "mpt", "gpt_oss"}
# With float32 weights, torch.compile cannot trace the backward of transformers' default experts, with any backend.
OVERRIDES = {"gpt_oss": {"experts_implementation": "batched_mm"}}


def cases():
    mode_of = {name: mode for mode, names in OTHER_MODES.items() for name in names}
    assert mode_of.keys() <= set(zoo.NAMES)
    for name in zoo.NAMES:
        possible = [mode for mode in MODES if not (name in NO_SDPA and mode.startswith("sdpa"))]
        for mode in possible if FULL_ZOO else [mode_of.get(name, "eager-train-fp32")]:
            attention, step, dtype = mode.split("-")
            yield pytest.param(name, attention, step == "train", dtype == "bf16", id=f"{name}-{mode}")


def without_dropout(model):
    """Random masks cannot be compared. Tests of dropout are elsewhere."""
    for owner in (*model.modules(), *(module.config for module in model.modules() if hasattr(module, "config"))):
        for name, rate in list(vars(owner).items()):
            if isinstance(rate, float) and ("drop" in name or (name == "p" and isinstance(owner, torch.nn.Dropout))):
                setattr(owner, name, 0.0)
    return model


def trained(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def run(model, fn, inputs, train, narrow):
    with torch.set_grad_enabled(train), torch.autocast(DEVICE, torch.bfloat16, enabled=narrow):
        out = next(each for each in tree_leaves(fn(**inputs)) if each.dim() == 3)
    if not train:
        return out, None
    cotangent = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    grads = torch.autograd.grad(out, list(trained(model).values()), cotangent, materialize_grads=True)
    return out.detach(), grads


def error(got, want):
    return float((got.double() - want).norm())


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("name", "has_norm", "joins_keys"),
    [("llama", False, False), ("qwen3", True, False), ("gemma3", True, False), ("deepseek_v3", False, True)],
)
def test_the_work_around_attention_is_taken_in(name, has_norm, joins_keys, attention):
    model, inputs, count = zoo.build(name, attention)
    with torch.no_grad():
        formulas = [site.formula for site in inductor_ext.explain(model.bfloat16(), **inputs).sites]
    found = [("row_sum" in each["query mod"], "key mod" in each) for each in formulas]
    assert found == [(has_norm, joins_keys)] * count


@pytest.mark.parametrize("name, attention, train, narrow", list(cases()))
def test_zoo(name, attention, train, narrow, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, inputs, count = zoo.build(name, attention, **OVERRIDES.get(name, {}))
    model = without_dropout(model).to(DEVICE).train(train)
    inputs = {key: each.to(DEVICE) if isinstance(each, torch.Tensor) else each for key, each in inputs.items()}
    with without_codegen():
        out, grads = run(model, compiled(model, fullgraph=False), inputs, train, narrow)
    # Layers that are compiled apart, after a graph break, share their sites.
    assert sum(site.calls for site in sites()) == count, sites()
    assert_fused(len(sites()))
    # Under autocast float32 is the truth, and the limit is eager's own distance from it.
    twin = copy.deepcopy(model)
    with sdpa_kernel(SDPBackend.MATH):  # the fused SDPA kernels get the gradients of wholly masked rows wrong
        true_out, true_grads = run(twin, twin, inputs, train, False)
    eager_out, eager_grads = run(model, model, inputs, train, narrow) if narrow else (true_out, true_grads)
    assert error(out, true_out) <= 2 * error(eager_out, true_out) + 1e-5 * true_out.norm()
    if train:
        typical = torch.stack([each.norm() for each in true_grads if each.any()]).median()
        for label, ours, eager, truth in zip(trained(model), grads, eager_grads, true_grads, strict=True):
            # Some gradients, such as a key bias's, are zero but for rounding.
            floor = (4e-3 if narrow else 1e-4) * max(truth.norm(), 0.1 * typical)
            assert error(ours, truth) <= 3 * error(eager, truth) + floor, label
