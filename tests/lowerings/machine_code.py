"""Compiles a kernel that ptxas 12.8 gets wrong unless its widths are made equal. Run without the interpreter.

It is a float32 site with head sizes 48 and 32, as multi-head latent attention has them.
"""

import sys

import torch

from inductor_ext import KernelBuildError
from inductor_ext.ir import SCORE
from inductor_ext.lowerings.backends.portable import context, forward
from inductor_ext.lowerings.executor import CompiledPlan
from tests.lowerings.harness import B0, CARDS, COL, ROW, Site, op


def compile_forward():
    query, value = torch.zeros(2, 4, 48, 48), torch.zeros(2, 48, 4, 32).transpose(1, 2)
    site = Site(query, query, value)
    visible = op.and_(op.le(COL, ROW), site.read(torch.ones(2, 48, dtype=torch.bool), B0, COL))
    site.score = op.add(op.mul(SCORE, 0.144), op.where(visible, 0.0, torch.finfo(torch.float32).min))
    site.outputs = lambda: {"OUT": value}
    CompiledPlan(forward.choices(site.problem("forward", CARDS[90]))[0].plan, CARDS[90])


if __name__ == "__main__":
    if sys.argv[1] == "unequal":
        context.head_chunks = lambda attention: ((64,), (32,))
    try:
        compile_forward()
        print("built")
    except KernelBuildError as error:
        print(error)
