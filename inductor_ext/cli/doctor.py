"""`inductor-ext doctor`: what is installed, and whether a site fuses here."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import traceback
import warnings
from collections.abc import Callable

import inductor_ext
from inductor_ext.compat.versions import require_torch
from inductor_ext.records import Site
from inductor_ext.reporting import text


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _card() -> list[tuple[str, str]]:
    import torch

    if not torch.backends.cuda.is_built():
        return [("card", "none: this build of torch has no CUDA")]
    if not torch.cuda.is_available():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return [("card", "none" if visible is None else f"none, with CUDA_VISIBLE_DEVICES={visible!r}")]
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    memory = f"{card.total_memory / 2**30:.0f} GiB"
    if torch.version.hip:
        return [("card", f"{card.name}, {memory}"), ("ROCm", torch.version.hip)]
    return [
        ("card", f"{card.name}, sm_{card.major}{card.minor}, {memory}"),
        ("CUDA", f"{torch.version.cuda}, {_cudnn()}"),
    ]


def _cudnn() -> str:
    import torch

    try:
        return f"cuDNN {torch.backends.cudnn.version()}"
    except RuntimeError as error:  # it does not suit this torch or this card
        return str(error)


def _kernels() -> str:
    import torch

    from inductor_ext.lowerings import without_kernels
    from inductor_ext.lowerings.device import interpreting

    if reason := without_kernels(torch.device(_device())):
        return f"none of ours: {reason}. Hand-written attention can run on PyTorch's own fused kernel."
    if interpreting():
        return "the portable template, in Triton's interpreter (TRITON_INTERPRET=1), which is slow and meant for tests"
    hopper = "the Hopper template, " if torch.cuda.get_device_capability()[0] == 9 else ""
    return f"the portable template, {hopper}PyTorch's fused SDPA kernels"


def _device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def _backend() -> str:
    if importlib.metadata.entry_points(group="torch_dynamo_backends", name="inductor_ext"):
        return 'backend="inductor_ext" is registered'
    return 'backend="inductor_ext" is not registered, since the package is not installed. Run: pip install .'


def _run_sites() -> None:
    """As a user's run would: with their flags, their environment and no help."""
    import torch
    from torch import Tensor

    from inductor_ext.entry import compile_graph

    def attention(query: Tensor, key: Tensor, value: Tensor, hidden: Tensor) -> Tensor:
        by_hand = (query @ key.transpose(-2, -1) / 8).masked_fill(hidden, -torch.inf).softmax(-1) @ value
        return torch.nn.functional.scaled_dot_product_attention(by_hand, key, value, is_causal=True)

    device = _device()
    # Not bfloat16, for which Inductor compiles nothing before sm_80.
    dtype, length = (torch.float16, 256) if device == "cuda" else (torch.float32, 32)
    operands = [torch.randn(1, 2, length, 64, device=device, dtype=dtype, requires_grad=True) for _ in range(3)]
    future = torch.ones(length, length, device=device, dtype=torch.bool).triu(1)
    compiled: Callable[..., Tensor] = torch.compile(attention, backend=compile_graph)
    out = compiled(*operands, future)
    out.backward(torch.randn_like(out))
    torch.get_device_module(device).synchronize()  # with the guard off, a card's fault would go unseen


def _outcome(site: Site) -> str:
    return f"fused on {site.kernel}, {site.reason}" if site.status == "fused" else f"{site.status}: {site.reason}"


def doctor() -> int:
    rows = [("inductor-ext", inductor_ext.__version__), ("Python", platform.python_version())]
    rows += [(package, _version(package)) for package in ("torch", "triton", "numpy")]
    require_torch()
    flags = repr(inductor_ext.config).partition("(")[2][:-1]
    text.show(text.table([*rows, *_card(), ("backend", _backend()), ("kernels", _kernels()), ("flags", flags)]))
    print("\nCompiling two small sites, forward and backward...", flush=True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", inductor_ext.NothingFusedWarning)
            _run_sites()
    except Exception:
        traceback.print_exc()
        print("The test sites failed to run.")
        return 1
    sites = inductor_ext.report().sites
    text.show(text.table(("SDPA" if site.kind == "sdpa" else "written by hand", _outcome(site)) for site in sites))
    if not sites:
        print("torch.compile compiled nothing. Is TORCHDYNAMO_DISABLE or TORCH_COMPILE_DISABLE set?")
    statuses = {site.status for site in sites}
    if "rejected" in statuses or "fused" not in statuses:
        print(f"\nA run on this machine would {'have sites rejected' if 'fused' in statuses else 'get nothing'}.")
        return 1
    where = "GPU" if _device() == "cuda" else "CPU"
    print(f"\nA run on this machine gets fused attention{'' if statuses == {'fused'} else ' in part'}, on the {where}.")
    return 0
