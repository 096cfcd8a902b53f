"""Why a site is left alone."""

from __future__ import annotations

import logging
from enum import Enum, auto

from torch import fx

log = logging.getLogger(__name__)


class Edge(Enum):
    """Where a site's scores or weights cross the border of its graph. A graph break may have put the border there."""

    INPUT = auto()
    OUTPUT = auto()


class Decline(Exception):
    """The reason why a site is left to Inductor.

    `node` is the ATen operation that stopped the match, and `advice` what the user could change.
    """

    def __init__(self, reason: str, node: fx.Node | None = None, advice: str = "", edge: Edge | None = None) -> None:
        super().__init__(reason)
        self.reason, self.node, self.advice, self.edge = reason, node, advice, edge


def failure(error: Exception) -> Decline:
    """Any error as a decline, so that a fault of ours costs the user one fusion and not their compile."""
    if isinstance(error, Decline):
        return error
    log.debug("matching failed", exc_info=error)
    return Decline(f"the matcher failed ({type(error).__name__}: {error})", advice="please report this")
