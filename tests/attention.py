"""Compiles a function with the plugin and holds it against float64."""

import contextlib
import os
from unittest import mock

import numpy as np
import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch.utils._pytree import tree_leaves

import inductor_ext
from inductor_ext.records import NoteKind

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FULL_ZOO = os.environ.get("ZOO") == "all"
_FIRST_CHAIN, _CHAINS = map(int, os.environ.get("CHAINS", "0,24").split(","))
CHAIN_SEEDS = range(_FIRST_CHAIN, _FIRST_CHAIN + _CHAINS)
# The largest error, as a share of the largest element. Past it, a result must be within 3 times eager's error.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}

# A card's `maximum` and `minimum` drop a NaN. Those of Triton 3.6's interpreter keep it, which would hide its loss.
with contextlib.suppress(ImportError):  # one test runs without Triton
    from triton.runtime.interpreter import InterpreterBuilder

    InterpreterBuilder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    InterpreterBuilder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)


def rand(*shape, dtype=torch.float32, std=1.0, mean=0.0, grad=True):
    return (torch.randn(shape) * std + mean).to(DEVICE, dtype).requires_grad_(grad)


def qkv(*shape, **options):
    return tuple(rand(*shape, **options) for _ in range(3))


def scores(q, k):
    return q @ k.mT / 4


def plain(q, k, v):
    return (q @ k.transpose(-2, -1) / 4.0).softmax(-1) @ v


def biased(q, k, v, bias):
    return (q @ k.transpose(-2, -1) / 4.0 + bias).softmax(-1) @ v


class Triple(torch.autograd.Function):
    """The identity, with three times its gradient."""

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


def grid(queries, keys=None):
    return torch.arange(queries, device=DEVICE)[:, None], torch.arange(keys or queries, device=DEVICE)


def cases(*functions, **lambdas):
    """Runs a test on each function as `fn`. A lambda's keyword is its id. Only the first three are quick."""
    ids = [*(fn.__name__ for fn in functions), *lambdas]
    assert "<lambda>" not in ids, "pass a lambda by keyword, which names it"
    every = [*functions, *lambdas.values()]
    later = [pytest.param(fn, marks=pytest.mark.slow) for fn in every[3:]]
    return pytest.mark.parametrize("fn", [*every[:3], *later], ids=ids)


@contextlib.contextmanager
def without_codegen():
    """Everything but Inductor's code for the operations around a site, which takes most of a test's time."""
    patch = mock.patch("torch._inductor.compile_fx.compile_fx", lambda graph, inputs, **_: aot_eager(graph, inputs))
    with contextlib.nullcontext() if os.environ.get("CODEGEN") else patch:
        yield


def compiled(fn, dynamic=False, fullgraph=True, **flags):
    options = {f"inductor_ext.{name}": value for name, value in flags.items()}
    return torch.compile(fn, backend="inductor_ext", dynamic=dynamic, fullgraph=fullgraph, options=options)


def sites():
    return inductor_ext.report().sites


def statuses():
    return [site.status for site in sites()]


def assert_fused(count=1):
    """Fused, with the kernel that was chosen first."""
    found = [
        (site.status, site.reason, [note for note in site.notes if note.kind is NoteKind.FELL_BACK]) for site in sites()
    ]
    assert len(found) == count and all(status == "fused" and not notes for status, _, notes in found), found


def evaluate(fn, args, wide=False):
    """The outputs, then the gradient of each argument that needs one."""

    def fresh(arg):
        if not isinstance(arg, torch.Tensor):
            return arg
        return (arg.detach().double() if wide and arg.is_floating_point() else arg.detach()).requires_grad_(
            arg.requires_grad
        )

    args = [fresh(arg) for arg in args]
    outputs = tree_leaves(fn(*args))
    live = [out for out in outputs if out.requires_grad]
    if not live:
        return outputs
    generator = torch.Generator().manual_seed(1)
    # Exact in bfloat16, so that every precision gets the same ones.
    cotangents = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in live]
    wanted = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    return [out.detach() for out in outputs] + list(torch.autograd.grad(live, wanted, cotangents, allow_unused=True))


def distance(got, want):
    finite = want.isfinite()
    if not finite.any():
        return 0.0
    got, want = got[finite].double(), want[finite].double()
    size = want.abs().max()
    # Some gradients, such as that of a bias shared by a whole row, are zero but for rounding.
    return float((got - want).abs().max() / (size if size > 1e-12 else 1.0))


def close(got, want):
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4)


def assert_agrees(got, eager, truth, precision=None):
    assert len(got) == len(eager)
    precision = precision or max((each.dtype for each in eager if each is not None), key=TOLERANCE.get)
    for number, (ours, theirs, exact) in enumerate(zip(got, eager, truth)):
        assert (ours is None) == (theirs is None), f"result {number}"
        if ours is not None:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"result {number}"
            assert torch.equal(ours.isfinite(), theirs.isfinite()), f"result {number}: NaNs or infinities differ"
            exact = torch.where(theirs.isfinite(), exact, theirs.double())
            error, limit = distance(ours, exact), max(TOLERANCE[precision], 3 * distance(theirs, exact))
            assert error <= limit, f"result {number}: error {error:.3g}, limit {limit:.3g}"


def check(fn, *args, count=1, codegen=False, reference=None, **options):
    """Asserts that `count` sites are fused, and that outputs and gradients are right. Returns the first site."""
    with contextlib.nullcontext() if codegen else without_codegen():
        got = evaluate(compiled(fn, **options), args)
    assert_fused(count)
    assert_agrees(got, evaluate(reference or fn, args), evaluate(reference or fn, args, wide=True))
    return sites()[0] if count else None


def check_declined(fn, *args, reason, codegen=False):
    with contextlib.nullcontext() if codegen else without_codegen():
        got = evaluate(compiled(fn), args)
    assert sites() and all(site.status == "declined" and reason in site.reason for site in sites()), sites()
    for ours, theirs in zip(got, evaluate(fn, args), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    return sites()[0]


def saved_bytes(fn, *args):
    """The size of the storages that the forward keeps for the backward."""
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    fn(*args)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        fn(*args)
    return sum(sizes.values())
