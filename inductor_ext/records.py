"""What is known about each attention site of this process."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal

Status = Literal["matched", "fused", "rejected", "declined"]


def module_path(*parts: str) -> str:
    return ".".join(filter(None, parts))


class NoteKind(Enum):
    FELL_BACK = auto()  # to a more exact kernel, or from one that failed
    CUDA_GRAPH = auto()
    NO_GRADIENT = auto()
    BAD_BATCH = auto()
    OUT_OF_MEMORY = auto()
    ASSUMED_CARD = auto()


class Note(str):
    """A remark on a site. Users read it as a string, and code goes by its `kind`."""

    kind: NoteKind | None

    def __new__(cls, text: str, kind: NoteKind | None = None) -> Note:
        note = super().__new__(cls, text)
        note.kind = kind
        return note


@dataclass
class Check:
    """The guard's finding on one tensor at one step. Errors are relative to the reference's size."""

    step: int
    tensor: str  # "output", "lse", "grad_query", "grad_key", "grad_value", "grad_t0", ...
    policy: str
    measure: str  # the one nearest its limit: "norm", "max" or "non-finite"
    error: float
    eager_error: float
    limit: float
    passed: bool

    def severity(self) -> float:
        """The error as a fraction of its limit."""
        return self.error / self.limit if self.limit else math.inf if self.error else 0.0


@dataclass
class Logit:
    """The largest logit of one call."""

    step: int
    layer: int  # among those that share the site, in the order of their calls
    value: float


@dataclass
class Site:
    """One site's record, as reports show it."""

    status: Status
    reason: str
    source: str  # file:line of the softmax, or of the SDPA or flex call
    kernel: str | None = None
    id: str = ""
    code: str = ""  # the text of the source line
    module: str = ""  # path of the enclosing module, such as "transformer.h.0.attn"
    kind: str = "softmax"  # "softmax", "sdpa", "flex", or "uncompiled" for code that torch runs as it is
    device: str = ""
    # For a declined site: file:line and text of the operation that stopped the match, and what to change.
    stopped_at: str = ""
    stopped_code: str = ""
    advice: str = ""
    excluded: bool = False  # declined because the `exclude` flag says so
    # As the kernel reads them, along the axes of `formula`. "query": "bfloat16[2, 4, 128, 64]"
    operands: dict[str, str] = field(default_factory=dict)
    chain: list[str] = field(default_factory=list)  # the operations that matched, in order
    formula: dict[str, str] = field(default_factory=dict)  # "score", and "weight", "sink", "dropout" if any
    calls: int = 0
    # Of the block mask when it was last counted: "empty", "partial" and "full" counts, "tile_rows" and "tile_cols".
    tiles: dict[str, int] = field(default_factory=dict)
    tile_picture: list[str] = field(default_factory=list)  # rows of "." (empty), "+" (partial), "#" (full)
    # Each has "pass", "name", "ms" (None if it was not timed or did not fit) and "chosen".
    candidates: list[dict[str, Any]] = field(default_factory=list)
    latest: dict[str, Check] = field(default_factory=dict)  # by tensor
    worst: dict[str, Check] = field(default_factory=dict)
    history: list[Check] = field(default_factory=list)  # bounded: older entries are thinned
    logits: list[Logit] = field(default_factory=list)  # likewise
    notes: list[Note] = field(default_factory=list)
