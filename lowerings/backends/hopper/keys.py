"""The kernel for dK and dV at head sizes above 128, which leaves dQ to the portable template."""

from __future__ import annotations

import torch

from inductor_ext.lowerings.backends.hopper.kernel import Stages
from inductor_ext.lowerings.backends.hopper.over_keys import OverKeys
from inductor_ext.lowerings.backends.hopper.tiles import Block, padded_width
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.problem import Call, Run


class KeysKernel(OverKeys):
    direction, keys = "keys", 64

    def __init__(self, call: Call) -> None:
        super().__init__(call, 2, 64, readers=1)
        self.describe(*(padded_width(call.tensors[name].shape[-1]) for name in "KV"))
        self.products, self.slopes = Block(torch.float32, (64, 64), 64), Block(call.tensors["Q"].dtype, (64, 64), 64)
        self.fit(("fetch", "step"))
        for name in self.divide_work(waves=1):
            self.store_directly(name)

    def shared_bytes(self, stages: Stages) -> int:
        return self.operand_bytes(stages) + self.products.bytes + self.slopes.bytes


def build_keys(call: Call) -> Run:
    counter = compiler.zeroed({"NEXT": [1]}, compiler.Target(call.device, call.card, call.wide))
    kernel = KeysKernel(call)
    return compiler.chain([*[counter] * kernel.needs_counter, *kernel.steps()])
