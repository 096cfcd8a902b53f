"""Looks for a fault of ptxas: a uniform register that is read but never written. Run without the interpreter.

It prints such registers for a float32 site with head sizes 48 and 32, as multi-head latent attention has them.
"""

import re
import subprocess
import tempfile

import torch
from triton import knobs

from inductor_ext import lowerings
from inductor_ext.ir import KEY, QUERY, SCORE, Attention, Captured, Operand, batch_axis
from inductor_ext.ir.expr import apply, const, index, load
from inductor_ext.lowerings import launch, problem
from inductor_ext.lowerings.planner import Planner
from inductor_ext.lowerings.recipe import recipe_of


def read_before_any_write(cubin):
    """In program order, among the integer additions from which tensor-core descriptors are made."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        text = subprocess.run([knobs.nvidia.cuobjdump.path, "-sass", file.name], capture_output=True, text=True).stdout
    assert "HGMMA" in text
    written, found = set(), set()
    for op, target, rest in re.findall(r"\*/\s+(?:@\S+ )?(\S+) (?:U?P\w+, )?UR(\d+),([^;]*);", text):
        if op.startswith("UIADD3"):
            found |= {int(number) for number in re.findall(r"UR(\d+)", rest)} - written
        written |= {int(target), int(target) + (".64" in op or "WIDE" in op)}
    return sorted(found)


def compile_forward():
    present = load(0, torch.bool, index(batch_axis(0)), index(KEY))
    visible = apply("and", apply("le", index(KEY), index(QUERY)), present)
    mask = apply("where", visible, const(0.0), const(torch.finfo(torch.float32).min))
    operands = (Operand(torch.float32, width, (True, True)) for width in (48, 48, 32))
    score = apply("add", apply("mul", SCORE, const(0.144)), mask)
    recipe = recipe_of(Attention(*operands, score, captured=(Captured(torch.bool, 2),)))
    query, value = torch.zeros(2, 4, 48, 48), torch.zeros(2, 48, 4, 32).transpose(1, 2)
    inputs = lowerings.Inputs((2, 4), query, query, value, [torch.ones(2, 48, dtype=torch.bool)])
    inputs.block_map = torch.empty(lowerings.block_map_size(recipe.mask, (2, 4), 48, 48), dtype=torch.int32)
    Planner(library=False, thorough=False).forward(problem.forward_call(recipe, inputs, lowerings.Outputs(value), 90))
    return launch.compiled_kernels()[-1].asm["cubin"]


if __name__ == "__main__":
    print(read_before_any_write(compile_forward()))
