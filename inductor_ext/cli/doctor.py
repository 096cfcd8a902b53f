"""`inductor-ext doctor`: what is installed, and whether a site fuses here."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import platform
import traceback
from collections.abc import Callable

import inductor_ext
from inductor_ext.compat.versions import require_torch
from inductor_ext.reporting import text


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _card() -> list[tuple[str, str]]:
    import torch

    if not torch.cuda.is_available():
        return [("card", "none")]
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return [
        ("card", f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"),
        ("CUDA", f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"),
    ]


def _kernels() -> str:
    import torch

    if importlib.util.find_spec("triton") is None:
        return "none, without Triton. Run: pip install triton"
    if not torch.cuda.is_available():
        return "the portable template, in Triton's interpreter (TRITON_INTERPRET=1)"
    major = torch.cuda.get_device_capability()[0]
    if major < 8 or torch.version.hip:
        return "none: they need an NVIDIA card of sm_80 or later"
    hopper = "the Hopper template, " if major == 9 else ""
    return f"the portable template, {hopper}PyTorch's fused SDPA kernels"


def _run_one_site() -> None:
    import torch

    from inductor_ext.entry import compile_graph

    def attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        return (query @ key.transpose(-2, -1) / 8).masked_fill(hidden, -torch.inf).softmax(-1) @ value

    device, dtype, n = ("cuda", torch.bfloat16, 256) if torch.cuda.is_available() else ("cpu", torch.float32, 32)
    operands = [torch.randn(1, 2, n, 64, device=device, dtype=dtype, requires_grad=True) for _ in range(3)]
    future = torch.ones(n, n, device=device, dtype=torch.bool).triu(1)
    compiled: Callable[..., torch.Tensor] = torch.compile(attention, backend=compile_graph)
    with inductor_ext.config.patch(guard="accuracy", exclude=()):
        out = compiled(*operands, future)
        out.backward(torch.randn_like(out))


def doctor() -> int:
    rows = [("inductor-ext", inductor_ext.__version__), ("Python", platform.python_version())]
    rows += [(package, _version(package)) for package in ("torch", "triton", "numpy")]
    require_torch()
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    text.show(
        text.table(
            [*rows, *_card(), ("kernels", _kernels()), ("flags", repr(inductor_ext.config).partition("(")[2][:-1])]
        )
    )
    print("\nCompiling one small site, forward and backward...", flush=True)
    try:
        _run_one_site()
    except Exception:
        traceback.print_exc()
        print("The test site failed to run.")
        return 1
    report = inductor_ext.report()
    text.show(report)
    works = [site.status for site in report.sites] == ["fused"]
    print("\nThe test site is fused and passed the guard." if works else "\nThe test site was not fused.")
    return 0 if works else 1
