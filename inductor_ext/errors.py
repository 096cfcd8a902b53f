"""Errors and warnings that users can catch or filter by name."""


class InductorExtError(RuntimeError):
    """Base of this package's errors."""


class FusionRejectedError(InductorExtError):
    """The guard found a fused site out of tolerance, and `on_reject` is "raise"."""


class KernelBuildError(InductorExtError):
    """No kernel for a site could be built on this card."""


class InductorExtWarning(UserWarning):
    """Base of this package's warnings."""


class NothingFusedWarning(InductorExtWarning):
    """The backend compiles this run, and fuses no attention in it."""


class FusionRejectedWarning(InductorExtWarning):
    """The guard found a fused site out of tolerance; the site now runs its original operations."""
