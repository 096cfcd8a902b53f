"""What training scripts do around attention."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

import inductor_ext
from tests.attention import (
    DEVICE,
    Triple,
    assert_agrees,
    assert_fused,
    biased,
    check,
    close,
    compiled,
    evaluate,
    plain,
    qkv,
    rand,
    sites,
)
from tests.integration.models import decoder, gradients


def dropped(q, k, v):
    return F.dropout((q @ k.mT / 4).softmax(-1), 0.3) @ v


def identity(*batch):
    return torch.eye(16, device=DEVICE).repeat(*batch, 1, 1).requires_grad_()


@pytest.mark.core
@pytest.mark.parametrize("place", ["inside", "around", "around_reentrant"])
def test_checkpointing_recomputes_the_same_dropout(place):
    if place == "inside":
        fn = compiled(lambda *args: checkpoint(dropped, *args, use_reentrant=False))
    else:
        inner = compiled(dropped)
        fn = lambda *args: checkpoint(inner, *args, use_reentrant=place == "around_reentrant")
    (q, k, _), v, grad = qkv(2, 2, 16, 16), identity(2, 2), rand(2, 2, 16, 16, grad=False)
    # With the identity for values, the output shows the mask.
    out = fn(q, k, v)
    out.backward(grad)
    assert_fused(2 if place == "around_reentrant" else 1)
    same_mask = ((q @ k.mT / 4).softmax(-1) * (out != 0) / 0.7) @ v
    close((q.grad, k.grad, v.grad), torch.autograd.grad(same_mask, (q, k, v), grad))


def test_dropout_follows_the_seed_and_is_fresh_each_call():
    fn, args = compiled(dropped), (*qkv(2, 2, 16, 16)[:2], identity(2, 2))
    torch.manual_seed(1)
    first, second = fn(*args), fn(*args)
    torch.manual_seed(1)
    assert torch.equal(fn(*args), first) and not torch.equal(first == 0, second == 0)
    assert_fused()


@pytest.mark.slow
def test_gradient_accumulation_with_layers_compiled_apart(quick):
    model, reference, batches = decoder(3, DEVICE), decoder(3, DEVICE), [rand(2, 12, 32) for _ in range(3)]
    for block in model:
        block.compile(backend="inductor_ext")
    close(gradients(model, model, *batches), gradients(reference, reference, *batches))
    assert_fused(3)
    assert [site.calls for site in sites()] == [3, 3, 3]


def test_autocast_with_a_grad_scaler(quick):
    x = rand(2, 12, 32, grad=False)

    def train(wrap):
        model, losses = decoder(1, DEVICE), []
        fn, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**28, backoff_factor=0.125)
        for _ in range(8):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.float16):
                losses.append(fn(x).float().square().mean())
            scaler.scale(losses[-1]).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), [loss.item() for loss in losses]

    (scale, losses), (eager_scale, eager_losses) = train(compiled), train(lambda model: model)
    assert_fused()
    assert scale == eager_scale < 2.0**28 and losses == pytest.approx(eager_losses, rel=1e-3)
    assert losses[-1] < losses[0] and sites()[0].latest["grad_key"].passed


def test_graph_breaks_between_sites(quick):
    def fn(q, k, v):
        out = plain(q, k, v)
        torch._dynamo.graph_break()
        return biased(out, k, v, out[..., :1])

    check(fn, *qkv(2, 2, 12, 16), count=2, fullgraph=False)


def test_a_graph_break_in_mid_attention_is_reported(quick):
    def fn(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        torch._dynamo.graph_break()
        return weights @ v

    args = qkv(2, 2, 12, 16)
    close(compiled(fn, fullgraph=False)(*args), fn(*args))
    assert [(site.status, "graph break" in site.advice) for site in sites()] == [("declined", True)]


@pytest.mark.core
def test_hooks_and_autograd_functions_nearby(quick):
    def fn(q, k, v, bias):
        k = k.transpose(1, 2)
        k.register_hook(lambda grad: grad * 2)
        return Triple.apply(biased(Triple.apply(q), k.transpose(1, 2), v, Triple.apply(bias * 2)))

    check(fn, *qkv(2, 2, 12, 16), rand(12, 12), fullgraph=False)


@pytest.mark.slow
@pytest.mark.parametrize("trained", range(4))
def test_frozen_operands(trained, quick):
    args = [each.requires_grad_(n == trained) for n, each in enumerate((*qkv(2, 2, 12, 16), rand(12, 12)))]
    check(biased, *args)


def test_retain_graph():
    args = qkv(2, 2, 12, 16)
    # Inductor otherwise reuses saved tensors' memory, with or without this plugin.
    with torch._functorch.config.patch(donated_buffer=False):
        loss = compiled(plain)(*args).square().sum()
        first, second = (torch.autograd.grad(loss, args, retain_graph=True) for _ in range(2))
    assert_fused()
    close((first, second), (torch.autograd.grad(plain(*args).square().sum(), args),) * 2)


def test_double_backward_is_an_error():
    args = qkv(2, 2, 12, 16)
    with pytest.raises(RuntimeError, match="double backward"), torch._functorch.config.patch(donated_buffer=False):
        torch.autograd.grad(compiled(plain)(*args).square().sum(), args, create_graph=True)[0].sum().backward()
    assert_fused()


@pytest.mark.slow
def test_deterministic_algorithms_give_the_same_bits(quick, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    length = 1024 if DEVICE == "cuda" else 40
    biases = rand(1, 4, length, length, dtype=torch.bfloat16), rand(4, 1, 1, length, dtype=torch.bfloat16)
    args = *qkv(4, 4, length, 64, dtype=torch.bfloat16), *biases

    def attention(q, k, v, pair, per_key):
        return biased(q, k, v, pair + per_key)

    fn = compiled(attention)
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (evaluate(fn, args) for _ in range(3))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_fused()
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other))
    assert_agrees(first, evaluate(attention, args), evaluate(attention, args, wide=True))


@pytest.mark.slow
def test_transformers_trainer(tmp_path, quick):
    def train(**options):
        torch.manual_seed(0)
        sizes = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2, num_key_value_heads=1)
        config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (8, 16))]
        options.update(per_device_train_batch_size=2, max_steps=3, report_to=[], save_strategy="no", disable_tqdm=True)
        arguments = transformers.TrainingArguments(
            tmp_path, gradient_checkpointing=True, tf32=False if DEVICE == "cuda" else None, **options
        )
        return transformers.Trainer(model, arguments, train_dataset=data).train().training_loss

    want = train()
    inductor_ext.enable()
    try:
        assert train(torch_compile=True) == pytest.approx(want, rel=1e-4)
    finally:
        inductor_ext.disable()
        torch.backends.cuda.matmul.allow_tf32 = False  # on a card, accelerate turns it on for the whole process
    assert_fused(2)
