"""The plan that moves PEAKS into MAILBOX, which is pinned memory, and starts them afresh."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from inductor_ext.ir.peaks import PEAKS
from inductor_ext.lowerings.call import Call, Placement
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.codegen.launches import launch
from inductor_ext.lowerings.codegen.module import KernelCall, calling
from inductor_ext.lowerings.device import Device, device_of
from inductor_ext.lowerings.executor import BoundPlan, CompiledPlan
from inductor_ext.lowerings.plan import AtenCall, LaunchPlan
from inductor_ext.lowerings.shapes import Shapes

_NAMES = {"peaks": "PEAKS", "mailbox": "MAILBOX"}


def _send_by_torch(peaks: Tensor, mailbox: Tensor) -> None:
    mailbox.copy_(peaks, non_blocking=True)
    peaks.fill_(-math.inf)


def _call(device: torch.device) -> Call:
    views = {name: Placement(base, 0, *PEAKS, aligned=True) for base, name in enumerate(_NAMES.values())}
    return Call((), 1, 1, (), views, device)


def plan_sending(device: Device) -> LaunchPlan:
    body = calling("attention_peaks", [KernelCall(f"{__package__}.kernels", "send_peaks", None, _NAMES)])
    return launch(Shapes(_call(device.torch_device), device, {}), body, 1)


def build_sending_ahead(device: torch.device) -> None:
    compiler.build_ahead([plan_sending(device_of(device))], device_of(device))


def bind_sending(device: torch.device, has_kernels: bool) -> BoundPlan:
    """For the peaks and the mailbox. On a card, a launch takes less time than a copy and a fill, and stalls it less."""
    if has_kernels and device.type == "cuda":
        with compiler.building():
            compiled = CompiledPlan(plan_sending(device_of(device)), device_of(device))
    else:
        compiled = CompiledPlan(LaunchPlan((AtenCall(_send_by_torch, _NAMES),)), Device.without_kernels(device))
    return BoundPlan(compiled, _call(device), len(_NAMES))
