"""What the kernels cannot take, said before anything is built."""

from __future__ import annotations

import importlib.util
from functools import cache

import torch

from inductor_ext.ir import Attention, Expr
from inductor_ext.lowerings.device import interpreting
from inductor_ext.lowerings.plan import ELEMENTS

MAX_KEY_WIDTH, MAX_VALUE_WIDTH = 576, 512
MAX_CAPTURED = 16
MAX_NODES, MAX_DEPTH = 400, 100
MAX_SINES = 16  # each has branches, and compile time grows faster than their number
OPERAND_TYPES = (torch.float16, torch.bfloat16, torch.float32)


@cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def without_kernels(device: torch.device) -> str | None:
    """Why no kernel of ours runs on the device, if so."""
    if not _has_triton():
        return "Triton is not installed"
    if device.type == "cpu":
        return None if interpreting() else "the tensors are on the CPU, where kernels need TRITON_INTERPRET=1"
    if device.type != "cuda":
        return f"there are no kernels for {device.type} devices"
    if torch.version.hip:
        return "there are no kernels for ROCm"
    if torch.cuda.is_available() and (found := torch.cuda.get_device_capability(device)) < (8, 0):
        return f"the card is sm_{found[0]}{found[1]}, and kernels need sm_80 or later"
    return None


def past_limit(attention: Attention, device: torch.device | None) -> str | None:
    """The limit that the site is past, if any. Without a device, only the description's own limits count."""
    for name, operand, limit in (
        ("query", attention.query, MAX_KEY_WIDTH),
        ("value", attention.value, MAX_VALUE_WIDTH),
    ):
        if operand.dtype not in OPERAND_TYPES:
            return f"the {name} is {operand.dtype}; kernels take float16, bfloat16 and float32"
        if not 1 <= operand.head_dim <= limit:
            return f"the {name}'s head size is {operand.head_dim}, outside the limit of 1 to {limit}"
    if len(attention.aux) > MAX_CAPTURED:
        return f"the score reads {len(attention.aux)} captured tensors, past the limit of {MAX_CAPTURED}"
    for tensor in attention.aux:
        if tensor.dtype not in ELEMENTS:
            return f"the score reads a tensor of {tensor.dtype}, which kernels cannot load"
    return past_expression_limit(attention) or (None if device is None else without_kernels(device))


def advice_at_limit(attention: Attention) -> str:
    """What brings a site back within the limits of its own description."""
    if attention.query.head_dim > MAX_KEY_WIDTH or attention.value.head_dim > MAX_VALUE_WIDTH:
        return "use more heads of a smaller size"
    if len(attention.aux) > MAX_CAPTURED:
        return "add the biases up before they meet the scores"
    return ""


def past_expression_limit(attention: Attention) -> str | None:
    depths: dict[Expr, int] = {}
    for node in (node for expr in attention.expressions for node in expr.walk()):
        depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
    if len(depths) > MAX_NODES:
        return f"the score's expression size is {len(depths)} operations, past the limit of {MAX_NODES}"
    if (depth := max(depths.values())) > MAX_DEPTH:
        return f"the score's expression size is {depth} operations in a row, past the limit of {MAX_DEPTH}"
    if (sines := sum(node.op in ("sin", "cos") for node in depths)) > MAX_SINES:
        return f"the score has {sines} sines and cosines, past the limit of {MAX_SINES}"
    return None
