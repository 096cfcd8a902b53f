"""What a kernel is compiled for."""

from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def constant(value: Any) -> Any:
    """A global that device functions may read. The interpreter's own numbers do not mix with `tl.constexpr`."""
    return value if INTERPRETED else tl.constexpr(value)


def static(config: type) -> Any:
    """Makes a class of constants and generated functions an argument that device functions read as they compile."""
    if INTERPRETED:
        return config
    for name, value in list(vars(config).items()):
        if not name.startswith("__") and not isinstance(value, triton.JITFunction):
            setattr(
                config, name, tl.tuple([*map(tl.constexpr, value)]) if type(value) is tuple else tl.constexpr(value)
            )
    return tl.constexpr(config)
