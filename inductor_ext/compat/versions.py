"""What this package needs of its environment."""

from __future__ import annotations

from inductor_ext.errors import InductorExtError

OLDEST_TORCH = "2.11"


def require_torch() -> None:
    """Name the cause, before an old torch fails on the import of something private."""
    needed = f"inductor_ext needs torch {OLDEST_TORCH} or later"
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise InductorExtError(f"{needed}, and none is installed. Run: pip install torch") from None
    # "dev0" sorts before every nightly and alpha of a release, such as a container's "2.11.0a0".
    if torch.torch_version.TorchVersion(torch.__version__) < f"{OLDEST_TORCH}.0.dev0":
        raise InductorExtError(f"{needed}, but this is torch {torch.__version__}. Run: pip install --upgrade torch")
