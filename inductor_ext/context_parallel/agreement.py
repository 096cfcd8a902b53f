"""Has ranks compare what their sites will do, as they compile. Collectives that differ would hang."""

from __future__ import annotations

import json
from collections import Counter

from torch import fx

from inductor_ext.compat import collectives
from inductor_ext.errors import InductorExtError
from inductor_ext.ir.digest import digest
from inductor_ext.patterns.rewrite.local_positions import example_shape
from inductor_ext.patterns.trace.provenance import call_name, locate

_compiles: Counter[str] = Counter()  # of each graph in this process, so that ranks compare the same one
_compared: set[str] = set()  # the sites whose first compile ranks have compared


def require_same_sites(
    nodes: list[fx.Node], spanning: list[str], why: list[str], context: collectives.ContextShards
) -> None:
    """A rank whose site spans would wait for ever for one whose site does not."""
    outline = [context.length, *((call_name(node), example_shape(node)) for node in nodes)]
    name = digest(repr(outline).encode())
    _compiles[name] += 1
    ours = {"rank": context.rank, "spanning": spanning, "why": why}
    theirs = json.loads(collectives.first_to_say(context.group, f"{name}/{_compiles[name]}", json.dumps(ours)))
    here, there = Counter(spanning), Counter(theirs["spanning"])
    if differing := (here - there) + (there - here):
        causes = " ".join(why + theirs["why"])
        raise InductorExtError(
            f"under context_parallel, the attention at {', '.join(differing)} would span the sequence on only one of "
            f"the ranks {theirs['rank']} and {context.rank}. Give all ranks the same `exclude` flag, and build no mask "
            f"or bias from the rank's number: `arange` counts through the sequence there. {causes}"
        )


def first_compiles(roles: dict[fx.Node, str], context: collectives.ContextShards) -> list[tuple[str, str, str]]:
    """The name, source and role of each site that is new to this process. Later, ranks may be at different layers."""
    found = []
    for call, role in roles.items():
        source = locate(call).portable_source
        name = digest(repr((context.group, context.length, source, example_shape(call))).encode())
        if name not in _compared:
            _compared.add(name)
            found.append((name, source, role))
    return found


def require_same_roles(sites: list[tuple[str, str, str]], context: collectives.ContextShards) -> None:
    """For ranks whose graphs differ, as where one of them logs the weights."""
    for name, source, role in sites:
        rank, theirs = json.loads(collectives.first_to_say(context.group, name, json.dumps([context.rank, role])))
        if theirs != role:
            raise InductorExtError(
                f"under context_parallel, the attention at {source} would {role} on rank {context.rank}, but {theirs} "
                f"on rank {rank}, so one would wait for ever. Read its scores and weights on all ranks or on none."
            )
