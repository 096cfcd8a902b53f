"""Looks for a fault of ptxas in a Hopper kernel's machine code, before the kernel can run.

A tensor-core product finds its operands through 64-bit descriptors in uniform registers. Where two branches or loops
work out the same descriptor, ptxas 12.8 may drop one's instructions, and the product reads shared memory at random.
In sound code both words are written on every path, and the high one, a constant, comes from one instruction.
"""

from __future__ import annotations

import contextlib
import heapq
import re
import subprocess
import warnings
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from inductor_ext.compat import triton
from inductor_ext.errors import InductorExtWarning, KernelBuildError

_LINE = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(@\S+ )?(\S+) *([^;]*);", re.MULTILINE)
_WRITE = re.compile(r"(?:U?P\w+, )?UR(\d+),(.*)")
# A swizzle and a stride, or their complement.
_HIGH_WORD = re.compile(r"0x(?:[48c]0000|[37b]ffff)[0-9a-f]{3}\b")
# Origins that are no address: an ordinary register, and anything that is not a high word.
_PARKED, _OTHER = -1, -2
_SWIZZLE = re.compile(r"swizzlingByteWidth = (\d+)")
_JUMPS = ("BRA", "BRX", "EXIT", "RET")
_UNCHECKED = "inductor_ext: Triton's cuobjdump does not run, so kernels are not searched for a known fault of ptxas."
_PASSED = "inductor_ext.audited"

# By uniform register that is written on all paths: the addresses of the instructions that it may come from.
Origins = dict[int, frozenset[int]]


@dataclass(frozen=True)
class _Instruction:
    address: int
    guarded: bool
    op: str
    operands: str

    @property
    def target(self) -> int | None:
        return int(self.operands.split()[-1], 16) if self.op.startswith("BRA") else None

    @property
    def falls_through(self) -> bool:
        return not self.op.startswith(_JUMPS) or self.guarded or (self.op.startswith("BRA") and "," in self.operands)

    def is_sound(self, origins: Origins) -> bool:
        """Whether any descriptors that it builds or reads are whole. A first factor in registers has none."""
        if self.op.startswith("UIADD3") and _HIGH_WORD.search(self.operands):
            return origins.keys() >= {*map(int, re.findall(r", -?UR(\d+)", self.operands))}
        if not (found := re.search(r"(, R\d+)?, gdesc\[UR(\d+)\]", self.operands)):
            return True
        lows = [int(found[2]) + n for n in ((2,) if found[1] else (0, 2))]
        highs = (origins.get(low + 1, {_OTHER}) for low in lows)
        return origins.keys() >= {*lows} and all(_OTHER not in x and (len(x) == 1 or _PARKED in x) for x in highs)

    def apply(self, origins: Origins) -> Origins:
        if not (write := _WRITE.match(self.operands)):
            return origins
        after, reads = dict(origins), [int(number) for number in re.findall(r"UR(\d+)", write[2])]
        for word in range(2 if ".64" in self.op or "WIDE" in self.op else 1):
            sources = [origins.get(number + word * (".64" in self.op)) for number in reads]
            if None in sources:
                after.pop(int(write[1]) + word, None)
            elif self.op.startswith("R2UR") or _HIGH_WORD.search(write[2]):
                after[int(write[1]) + word] = frozenset([_PARKED if self.op.startswith("R2UR") else self.address])
            else:
                after[int(write[1]) + word] = next((x for x in sources if x and _OTHER not in x), frozenset([_OTHER]))
        return after


def _reached(code: list[_Instruction]) -> Iterator[tuple[_Instruction, Origins]]:
    """Each instruction, with what holds on all paths to it. `code` may lack those that touch no uniform register."""
    addresses = [each.address for each in code]
    numbers = {each.target: bisect_left(addresses, each.target) for each in code if each.target is not None}
    targets = set(numbers.values())
    # What no branch names is entered through a table, as the partitions of a warp-specialised kernel are.
    pending = [n for n in range(len(code)) if n == 0 or not (n in targets or code[n - 1].falls_through)]
    before: dict[int, Origins] = {n: {} for n in pending}

    def arrive(number: int, origins: Origins) -> None:
        earlier = before.get(number)
        if number in targets and earlier is not None:
            origins = {n: origins[n] | theirs for n, theirs in earlier.items() if n in origins}
        if origins != earlier and number < len(code):
            before[number] = origins
            heapq.heappush(pending, number)

    while pending:
        each = code[number := heapq.heappop(pending)]
        if each.target is not None:
            arrive(numbers[each.target], before[number])
        if each.falls_through:
            arrive(number + 1, each.apply(before[number]))
    return ((code[number], origins) for number, origins in before.items())


def suspects(listing: str) -> list[int]:
    """The addresses of instructions whose descriptors are in doubt, given the output of `cuobjdump -sass`."""
    lines = (_Instruction(int(at, 16), bool(guard), op, rest) for at, guard, op, rest in _LINE.findall(listing))
    code = [each for each in lines if "UR" in each.operands or each.op.startswith(_JUMPS)]
    return sorted(each.address for each, origins in _reached(code) if not each.is_sound(origins))


def idle_barriers(ir: str) -> list[str]:
    """The barriers in a warp-specialised kernel's TTGIR that no partition is given.

    Triton hands their memory to other buffers without invalidating them. The card may still write a barrier's state
    back there, as it does when it switches between processes.
    """
    partitions = re.findall(r"ttg\.warp_specialize\((.*?)\)", ir)
    passed = re.findall(r"%[\w.]+", " ".join(partitions))
    barriers = re.findall(r"(%[\w.]+) = ttg\.local_alloc .*x1xi64", ir) if partitions else []
    return [name for name in barriers if name not in passed]


def require_one_swizzle(compiled: Any) -> None:
    """For a kernel whose tiles Triton lays out as it sees fit. `audit` misses some faults with two swizzles."""
    if compiled.metadata.target.arch == 90 and len(set(_SWIZZLE.findall(compiled.asm["ttgir"]))) > 1:
        raise KernelBuildError(f"{compiled.name} has tiles with several swizzles")


def audit(compiled: Any) -> None:
    """Raises if the kernel must not run. A pass is noted beside the kernel in Triton's cache."""
    from triton import knobs

    cache = triton.files_beside(compiled)
    if compiled.metadata.target.arch != 90 or cache.get_file(_PASSED):
        return
    if "wgmma" in compiled.asm["ptx"]:
        if idle_barriers(compiled.asm["ttgir"]):
            raise KernelBuildError(f"{compiled.name} sets up a barrier that it does not use")
        cubin = triton.cubin_path(compiled)
        try:
            listing = subprocess.check_output(
                [knobs.nvidia.cuobjdump.path, "-sass", cubin], text=True, stderr=subprocess.PIPE
            )
        except (RuntimeError, OSError, subprocess.CalledProcessError):
            warnings.warn(_UNCHECKED, InductorExtWarning, stacklevel=1)
            return
        if found := suspects(listing):
            raise KernelBuildError(f"ptxas lost a tensor-core descriptor of {compiled.name}, at {found[0]:#x}")
    with contextlib.suppress(OSError):
        cache.put("", _PASSED, binary=False)
