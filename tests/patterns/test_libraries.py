"""Models from libraries that the project does not install. Each test is skipped without its own."""

import dataclasses

import pytest
import torch

import inductor_ext
from tests.attention import DEVICE, assert_fused, compiled, rand, without_codegen

pytestmark = pytest.mark.slow


def assert_trains_fused(model, x, count, result=lambda out: out):
    def step(fn):
        out = result(fn(x))
        return out, torch.autograd.grad(out.square().mean(), [*model.parameters()], materialize_grads=True)

    model.to(DEVICE)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        torch.testing.assert_close(step(compiled(model, fullgraph=False)), step(model), atol=1e-4, rtol=1e-3)
    assert_fused(count)


@pytest.mark.parametrize("name", ["mvitv2_tiny", "mvitv2_small_cls"])
def test_timms_mvitv2(name):
    mvit = pytest.importorskip("timm.models.mvitv2")
    config = dataclasses.replace(mvit.model_cfgs[name], depths=(1, 1, 1, 1))
    with without_codegen():
        assert_trains_fused(mvit.MultiScaleVit(config, img_size=(64, 64), num_classes=5), rand(1, 3, 64, 64), 4)


@pytest.mark.parametrize("is_written_out", [False, True])
def test_a_diffusers_vae(is_written_out):
    """Through Inductor, since torch's `aot_eager` fails on its group norms."""
    model = pytest.importorskip("diffusers").AutoencoderKL(block_out_channels=(512,))
    if is_written_out:
        model.set_default_attn_processor()
    assert_trains_fused(model, rand(1, 3, 8, 8), 2, lambda out: out.sample)


def test_a_flux_block_has_its_norms_and_rope_taken_in():
    block = pytest.importorskip("diffusers.models.transformers.transformer_flux").FluxTransformerBlock(128, 4, 32)
    image, text, rope = torch.randn(2, 48, 128), torch.randn(2, 16, 128), tuple(torch.randn(2, 64, 32))
    (site,) = inductor_ext.explain(block, image, text, torch.randn(2, 128), rope).sites
    assert "row_sum" in site.formula["query mod"]


def test_the_default_decoder_of_x_transformers():
    library = pytest.importorskip("x_transformers")
    model = library.TransformerWrapper(num_tokens=99, max_seq_len=64, attn_layers=library.Decoder(dim=64, depth=2))
    with without_codegen():
        assert_trains_fused(model, torch.randint(99, (2, 48), device=DEVICE), 2)
