"""FX graph -> site descriptions, or reasons why not. Knows nothing of Triton."""

from inductor_ext.patterns import functions  # noqa: F401  (registers its rules)
from inductor_ext.patterns.changing import changing_leaves
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.describe import Described
from inductor_ext.patterns.find import Finding, find_sites
from inductor_ext.patterns.splice import Splicer
from inductor_ext.patterns.tracer import trace

__all__ = ["Decline", "Described", "Finding", "Splicer", "changing_leaves", "find_sites", "trace"]
