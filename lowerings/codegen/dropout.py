"""The dropout mask of `ir.dropout`, as kernel code."""

from __future__ import annotations

from inductor_ext.ir.dropout import MIXERS, STRIDES, WORD, threshold
from inductor_ext.lowerings.codegen.printer import Printer

INFINITY_BITS = 0x7F800000


def _print_mixed(printer: Printer, x: str) -> str:
    for multiplier in MIXERS:
        x = printer.let(f"({x} ^ ({x} >> 16)) * {multiplier}")
    return printer.let(f"{x} ^ ({x} >> 16)")


def _print_word(printer: Printer, axis: str, key: str) -> str:
    x = printer.let(f"{axis}.to({printer.dialect.ns}.uint32) * {STRIDES[axis]} + {key}")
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
