"""Compiles a kernel that ptxas 12.8 gets wrong unless its widths are made equal. Run without the interpreter.

It is a float32 site with head sizes 48 and 32, as multi-head latent attention has them.
"""

import sys

import torch

from inductor_ext import KernelBuildError, lowerings
from inductor_ext.ir import KEY, QUERY, SCORE, Attention, AuxTensor, Operand, batch_axis
from inductor_ext.ir.expr import apply, const, index, load
from inductor_ext.lowerings import problem
from inductor_ext.lowerings.analysis.score import analyse
from inductor_ext.lowerings.backends.portable import context, forward


def compile_forward():
    present = load(0, torch.bool, index(batch_axis(0)), index(KEY))
    visible = apply("and", apply("le", index(KEY), index(QUERY)), present)
    mask = apply("where", visible, const(0.0), const(torch.finfo(torch.float32).min))
    operands = (Operand(torch.float32, width, (True, True)) for width in (48, 48, 32))
    score = apply("add", apply("mul", SCORE, const(0.144)), mask)
    analysis = analyse(Attention(*operands, score, aux=(AuxTensor(torch.bool, 2),)))
    query, value = torch.zeros(2, 4, 48, 48), torch.zeros(2, 48, 4, 32).transpose(1, 2)
    inputs = lowerings.Inputs((2, 4), query, query, value, [torch.ones(2, 48, dtype=torch.bool)])
    inputs.block_map = torch.empty(lowerings.block_map_size(analysis.mask, (2, 4), 48, 48), dtype=torch.int32)
    call = problem.forward_call(analysis, inputs, lowerings.Outputs(value), 90)
    forward.candidates(call)[0][0].build()


if __name__ == "__main__":
    if sys.argv[1] == "unequal":
        context.padded_widths = lambda attention: (64, 32)
    try:
        compile_forward()
        print("built")
    except KernelBuildError as error:
        print(error)
