"""What a plan knows of the device that it is for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import torch


@dataclass(frozen=True)
class Device:
    torch_device: torch.device  # the CPU, for a card that kernels are only compiled for
    name: str
    capability: int | None  # as in sm_90; None in Triton's interpreter
    num_sms: int
    shared_memory: int  # bytes that one CTA may use

    @classmethod
    def without_kernels(cls, device: torch.device) -> Device:
        """For plans of torch's own operations alone."""
        return cls(device, str(device), None, num_sms=0, shared_memory=0)

    @property
    def interpreted(self) -> bool:
        return self.capability is None

    @property
    def is_card(self) -> bool:
        """Whether kernels run on a real one."""
        return not self.interpreted and self.torch_device.type == "cuda"

    def is_capturing(self) -> bool:
        """While a CUDA graph is being recorded, nothing can be read back from the card."""
        return self.torch_device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def interpreting() -> bool:
    try:
        import triton
    except ImportError:
        return False
    return bool(triton.knobs.runtime.interpret)


@cache
def device_of(device: torch.device) -> Device:
    if device.type != "cuda" or interpreting():
        return Device(device, "interpreter", None, num_sms=2, shared_memory=2**30)
    found = torch.cuda.get_device_properties(device)
    shared_memory = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Device(device, found.name, found.major * 10 + found.minor, found.multi_processor_count, shared_memory)
