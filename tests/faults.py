"""Plants faults in kernels."""

import importlib.util
import re
from pathlib import Path

from inductor_ext.lowerings.codegen import source

DEVICE_IMPORT = re.compile(r"from (inductor_ext\S+\.(?:device_code\.\w+|kernels\.\w+|classify|lookup)) import")
WRONG_SCALE = (r"mods.score_mod\((s|dot_rows\(q, as_factor\(k, config.qk\)\)),", r"mods.score_mod(\1 * 1.05,")


def with_fault(pattern, replacement, only="", hits=None):
    """A stand-in for `source.finish`, for the kernels whose generated text holds `only`.

    The pattern is replaced in that text, and in copies of the shared device functions that it imports.
    """
    copies = {}

    def redirected(match):
        if (name := match[1]) not in copies:
            original = Path(importlib.util.find_spec(name).origin).read_text()
            text = changed(original)
            copies[name] = name if text == original else source.load(text).__name__
        return f"from {copies[name]} import"

    def changed(text):
        text, count = re.subn(pattern, replacement, text)
        if hits is not None:
            hits.append(count)
        return DEVICE_IMPORT.sub(redirected, text)

    return lambda text: changed(text) if only in text else text
