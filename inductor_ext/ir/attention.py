"""What one attention site computes, apart from its sizes and from how it was spelled."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from inductor_ext.ir.expr import PROB, Expr

SDPA_BACKENDS = ("CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "FLASH_ATTENTION", "MATH")  # names in `SDPBackend`
WRITES = {"new_key": "key", "new_value": "value"}  # the role of each cache's new rows
ROLES = ("query", "key", "value", "output", *WRITES)
OUTPUT = "out"  # the variable of an output's mod that holds the attention's own result


@dataclass(frozen=True)
class ModSource:
    """A tensor that a `RowMod` reads. Its first dimensions each go by one axis, and have that axis's size."""

    dtype: torch.dtype
    computed: int  # the next dimensions, whose indices may be anything, and are checked against their sizes
    widths: tuple[int, ...]  # the sizes of the last dimensions, which go by the column `d` alone
    needs_grad: bool = False


@dataclass(frozen=True)
class RowMod:
    """Work around the attention, on each row: an element as an expression of its batch position, its row and `d`.

    A source with a gradient has at most one such dimension, which is read at `d + c` or `(d ^ 1) + c`.
    """

    expr: Expr
    sources: tuple[ModSource, ...]
    dtype: torch.dtype  # to which the result is rounded
    looks_up: bool = False  # whether its computed indices are the user's, so that one out of range is an error


@dataclass(frozen=True)
class CacheWrite:
    """A decode step's new keys or values, one for each query. They go into the operand before it is read."""

    mod: RowMod
    position: Expr  # among the keys, of the new row `i`. It reads the mod's sources
    count: int


@dataclass(frozen=True)
class Operand:
    """The query, the key or the value, as `[*batch, length, width]`."""

    dtype: torch.dtype
    head_dim: int
    # One entry per batch axis. False: the operand has size 1 there and is shared, as keys are by grouped heads.
    spans: tuple[bool, ...]
    needs_grad: bool = False
    mod: RowMod | None = None  # if set, it gives the elements, and the operand is no tensor
    write: CacheWrite | None = None


@dataclass(frozen=True)
class AuxTensor:
    """A tensor that exactly one distinct `load` reads. A tensor read in two ways takes two slots."""

    dtype: torch.dtype
    rank: int
    needs_grad: bool = False
    is_ones: bool = False  # a factor on the weights that is there only for its gradient


@dataclass(frozen=True)
class Attention:
    """`dropout(prob_mod(softmax_j(score_mod(q_i . k_j)))) @ v`, at each position of the batch axes.

    The query and the key share a dtype. The output has the value's, unless it has a mod.
    """

    query: Operand
    key: Operand
    value: Operand
    score_mod: Expr
    # Linear in `prob`: head masks, or a fill with zeros after the softmax.
    prob_mod: Expr = PROB
    # One more logit in each row's softmax, with no value. It does not depend on the key or the score.
    sink: Expr | None = None
    aux: tuple[AuxTensor, ...] = ()
    params: int = 0
    dropout: float = 0.0
    # A row wholly at -inf has NaN probabilities by hand, and zeros in SDPA and flex.
    zero_dead_rows: bool = False
    # Also give each row's largest score, and its log-sum-exp in natural units with a gradient.
    returns_lse: bool = False
    # Whether the user allowed TF32 for float32 products.
    tf32: bool = False
    # Whether a NaN or infinity in a masked key or value reaches every row, as it does through a product with all of
    # them. In flex, causal SDPA and packed sequences it reaches only the rows that see it.
    reads_masked: bool = True
    # The SDPA backends that `sdpa_kernel` allowed where the site was traced.
    backends: tuple[str, ...] = SDPA_BACKENDS
    # Whether the user asked for SDPA's math backend, whose products are in float32.
    exact: bool = False
    # Whether the value is the first columns of the key, in the same memory, as in latent attention's cache.
    value_in_key: bool = False
    output_mod: RowMod | None = None  # such as a gate
    is_decoding: bool = False  # whether it always has at most `FEW_QUERIES` queries, and never a backward
    computes_all_blocks: bool = False  # it always has so little work that skipping would not pay for its launches

    @property
    def mods(self) -> dict[str, RowMod]:
        """Those that it has, by role."""
        mods = {"query": self.query.mod, "key": self.key.mod, "value": self.value.mod, "output": self.output_mod}
        found = {role: mod for role, mod in mods.items() if mod is not None}
        return found | {role: write.mod for role, write in self.writes.items()}

    @property
    def writes(self) -> dict[str, CacheWrite]:
        """Likewise."""
        return {role: write for role, cache in WRITES.items() if (write := getattr(self, cache).write) is not None}

    @property
    def has_user_indices(self) -> bool:
        """Whether its mods read or write at indices that may be out of range."""
        return bool(self.writes) or any(mod.looks_up for mod in self.mods.values())

    def without_mods(self, roles: Collection[str] = ROLES) -> Attention:
        """What is left to do once those mods are applied apart."""
        operands = {role: replace(getattr(self, role), mod=None) for role in ROLES[:3] if role in roles}
        return replace(self, **operands, output_mod=None if "output" in roles else self.output_mod)  # type: ignore[arg-type]

    @property
    def output_dtype(self) -> torch.dtype:
        return self.value.dtype if self.output_mod is None else self.output_mod.dtype

    @property
    def batch_rank(self) -> int:
        return len(self.query.spans)

    @property
    def shared_kv_axes(self) -> tuple[int, ...]:
        """The batch axes along which both keys and values are the same, as within a group of GQA."""
        return tuple(axis for axis in range(self.batch_rank) if not (self.key.spans[axis] or self.value.spans[axis]))

    @property
    def needs_grad(self) -> bool:
        return any(part.needs_grad for part in (self.query, self.key, self.value)) or any(
            tensor.needs_grad for tensor in self.aux
        )

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.score_mod, self.prob_mod) if self.sink is None else (self.score_mod, self.prob_mod, self.sink)
