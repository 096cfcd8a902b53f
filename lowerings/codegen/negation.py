"""Keeps integer negations away from a fault of ptxas, in every kernel that is compiled.

From sm_90 on, ptxas merges two integer minima or maxima into one instruction of three operands (VIMNMX3), and drops
the sign of a negated one: `max(max(a, -b), c)` comes out as `max(a, b, c)`. CUDA 12.8 and 12.9 both do. LLVM makes
such chains of its own, from `abs(x) <= r & abs(y) <= r` for one, so only the PTX shows whether a kernel is at risk.
"""

from __future__ import annotations

import re
from typing import Any

from inductor_ext.compat import triton

# The result and the operand, in each of the spellings that ptxas takes for a negation.
_NEGATION = re.compile(
    r"(?:neg\.s32|sub\.s32(?=\s+%\w+, 0,)|mul\.lo\.s32(?=\s+%\w+, %\w+, -1;))\s+(%\w+), (?:0, )?(%\w+)(?:, -1)?;"
)
_COPY = re.compile(r"mov\.[bsu]32\s+(%\w+), (%\w+);")
_EXTREME = re.compile(r"\s(?:min|max)\.[su]32\s+%\w+, ([^,]+), ([^;]+);")


def is_at_risk(ptx: str) -> bool:
    """Whether a negated integer goes into a minimum or a maximum."""
    negated, copies = {result for result, _ in _NEGATION.findall(ptx)}, _COPY.findall(ptx)
    while fresh := {copy for copy, source in copies if source in negated} - negated:
        negated |= fresh
    return any(not negated.isdisjoint(operands) for operands in _EXTREME.findall(ptx))


def respelled(ptx: str) -> str:
    """With `~x + 1` for each `-x`, which ptxas leaves as it is."""
    return _NEGATION.sub(r"{ .reg .b32 flipped; not.b32 flipped, \2; add.s32 \1, flipped, 1; }", ptx)


def respelled_file(compiled: Any) -> str | None:
    """The path of PTX to compile in the kernel's place, if it is at risk."""
    if compiled.metadata.target.arch < 90 or not is_at_risk(compiled.asm["ptx"]):
        return None
    return str(triton.files_beside(compiled).put(respelled(compiled.asm["ptx"]), "respelled.ptx", binary=False))
