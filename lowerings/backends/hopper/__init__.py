"""Warp-specialised Gluon kernels for Hopper cards, offered to the tuner beside the portable ones."""

from __future__ import annotations

from functools import partial

from inductor_ext.lowerings.backends.hopper import launch
from inductor_ext.lowerings.backends.hopper.backward import backward_configs, backward_width, build_backward
from inductor_ext.lowerings.backends.hopper.eligibility import why_not_backward, why_not_forward
from inductor_ext.lowerings.backends.hopper.forward import build_forward, forward_configs
from inductor_ext.lowerings.backends.hopper.keys import build_keys
from inductor_ext.lowerings.problem import Call, Candidate

__all__ = ["backward_candidates", "clear_caches", "forward_candidates", "why_not_backward", "why_not_forward"]


def forward_candidates(call: Call) -> list[Candidate]:
    if why_not_forward(call):
        return []
    return [Candidate(config.name, partial(build_forward, call, config)) for config in forward_configs(call)]


def backward_candidates(call: Call) -> list[Candidate]:
    if why_not_backward(call):
        return []
    if backward_width(call) > 128:
        return [Candidate("hopper 64x64 keys", partial(build_keys, call), keys_only=True)]
    return [
        Candidate(config.name, partial(build_backward, call, config), "DQ" in call.tensors, config.pair_slot)
        for config in backward_configs(call)
    ]


def clear_caches() -> None:
    launch.compiled.cache_clear()
