"""FX graph -> site descriptions, or reasons why not. Knows nothing of Triton."""

from inductor_ext.patterns import activations  # noqa: F401  (registers its rules)
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.pipeline import Finding, find_sites
from inductor_ext.patterns.rewrite.describe import Described
from inductor_ext.patterns.rewrite.mutation import changing_leaves
from inductor_ext.patterns.rewrite.replace import Splicer
from inductor_ext.patterns.trace.tracer import trace

__all__ = ["Decline", "Described", "Finding", "Splicer", "changing_leaves", "find_sites", "trace"]
