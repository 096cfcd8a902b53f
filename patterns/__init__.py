"""The matcher: from a Dynamo graph to its attention sites, or the reasons why not. `pipeline` lists the passes."""

from inductor_ext.patterns import activations  # noqa: F401  (registers its rules)
from inductor_ext.patterns.decline import Decline
from inductor_ext.patterns.pipeline import find_sites, overlooked
from inductor_ext.patterns.rewrite.describe import MatchedSite
from inductor_ext.patterns.rewrite.mutation import mutated_inputs
from inductor_ext.patterns.rewrite.replace import Replacer
from inductor_ext.patterns.rewrite.sites import MatchResult

__all__ = ["Decline", "MatchResult", "MatchedSite", "Replacer", "find_sites", "mutated_inputs", "overlooked"]
