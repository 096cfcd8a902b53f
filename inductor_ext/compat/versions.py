"""What this package needs of its environment."""

from __future__ import annotations

import re

from inductor_ext.errors import InductorExtError

OLDEST_TORCH = (2, 11)


def release(version: str) -> tuple[int, ...]:
    """(2, 11) for "2.11.0a0+git1234"."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def require_torch() -> None:
    """Name the cause, before an old torch fails on the import of something private."""
    needed = "inductor_ext needs torch {}.{} or later".format(*OLDEST_TORCH)
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise InductorExtError(f"{needed}, and none is installed. Run: pip install torch") from None
    if release(torch.__version__) < OLDEST_TORCH:
        raise InductorExtError(f"{needed}, but this is torch {torch.__version__}. Run: pip install --upgrade torch")
