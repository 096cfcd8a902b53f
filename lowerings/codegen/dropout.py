"""The dropout mask: a counter hash, once as kernel code and once in torch.

A pair is kept where `row_word * key_word * batch_word`, modulo 2^31, reaches a threshold. The words are odd and
each depends on one position, so a tile costs one multiplication and one comparison an element, in any layout.
"""

from __future__ import annotations

from torch import Tensor

from inductor_ext.lowerings.codegen.printer import Printer

WORD = 2**32 - 1
INFINITY_BITS = 0x7F800000
# Odd multipliers below 2^31, so that they are int32 literals and products fit int64.
MIXERS = (0x7FEB352D, 0x5BD1E995, 0x2C1B3C6D)
STEPS = {"i": 0x61C88647, "j": 0x3C6EF373, "bi": 0x297A2D39}


def threshold(p: float) -> int:
    return round(p * 2**31)


def _mixed(x: Tensor) -> Tensor:
    for multiplier in MIXERS:
        x = (x ^ (x >> 16)) * multiplier & WORD
    return x ^ (x >> 16)


def dropout_keep(
    seed: Tensor, p: float, batch_index: Tensor, rows: Tensor, cols: Tensor, queries: int, keys: int
) -> Tensor:
    """The kernels' mask at the given int64 positions. It does not depend on the lengths."""
    seed = seed.reshape(())
    row_key = _mixed(seed & WORD)
    col_key = _mixed((seed >> 32 & WORD) ^ row_key)

    def word(position: Tensor, axis: str, key: Tensor) -> Tensor:
        x = ((position & WORD) * STEPS[axis] + key) & WORD
        return (_mixed(x) if axis == "bi" else x ^ (x * x >> 32 & WORD)) | 1

    def times(a: Tensor, b: Tensor) -> Tensor:
        return (a * (b & 0xFFFF) + ((a * (b >> 16) & 0xFFFF) << 16)) & WORD

    product = times(times(word(rows, "i", row_key), word(batch_index, "bi", col_key)), word(cols, "j", col_key))
    return product & (WORD >> 1) >= threshold(p)


def _print_mixed(printer: Printer, x: str) -> str:
    for multiplier in MIXERS:
        x = printer.let(f"({x} ^ ({x} >> 16)) * {multiplier}")
    return printer.let(f"{x} ^ ({x} >> 16)")


def _print_word(printer: Printer, axis: str, key: str) -> str:
    x = printer.let(f"{axis}.to({printer.dialect.ns}.uint32) * {STEPS[axis]} + {key}")
    # Rows and keys are hashed inside loops, so they get a short mix: the upper half of the square.
    mixed = _print_mixed(printer, x) if axis == "bi" else f"({x} ^ {printer.dialect.ns}.umulhi({x}, {x}))"
    return printer.let(f"{mixed} | 1")


def print_outer(printer: Printer, outer: str) -> tuple[str, str]:
    """The words that a loop over the other axis shares, multiplied, and the key of that other axis."""
    ns = printer.dialect.ns
    seed = printer.let(f"{ns}.load(SEED)")
    row_key = _print_mixed(printer, printer.let(f"{seed}.to({ns}.uint32)"))
    col_key = _print_mixed(printer, printer.let(f"({seed} >> 32).to({ns}.uint32) ^ {row_key}"))
    own, other = (row_key, col_key) if outer == "i" else (col_key, row_key)
    return printer.let(f"{_print_word(printer, outer, own)} * {_print_word(printer, 'bi', col_key)}"), other


def print_keep(printer: Printer, p: float, inner: str, shared: tuple[str, str]) -> str:
    """1.0 for the pairs that are kept and 0.0 for the others."""
    (words, key), ns, least = shared, printer.dialect.ns, threshold(p)
    product = printer.let(f"{words} * {_print_word(printer, inner, key)}")
    if printer.dialect.interpreted or least >= INFINITY_BITS:
        return printer.let(f"(({product} & {WORD >> 1}) > {max(least - 1, 0)}).to({ns}.float32)")
    # Positive floats are ordered as their bits are, NaNs last, and comparing floats gives 1.0 or 0.0 in one step.
    text = f"{{ .reg .f32 size; abs.f32 size, $1; set.geu.f32.f32 $0, size, 0f{least:08x}; }}"
    return printer.let(printer.dialect.assembly(text, "=f,f", [f"{product}.to({ns}.float32, bitcast=True)"]))
