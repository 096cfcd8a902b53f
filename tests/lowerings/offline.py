"""Compiles sites for a card that is not there. Run as a module, without the interpreter."""

from inductor_ext import lowerings
from inductor_ext.lowerings import backward, block_map, forward, problem
from inductor_ext.lowerings.planner import Planner
from inductor_ext.lowerings.recipe import recipe_of


def compile_site(site, capability, exact=False, repairs=False):
    """The names of the kernels that the site would run."""
    import torch

    attention = site.describe()
    recipe, planner = recipe_of(attention, exact), Planner(library=False, thorough=False)
    inputs = lowerings.Inputs(site.batch, site.query, site.key, site.value, site.captured, site.params)
    inputs.seed = torch.zeros(1, dtype=torch.int64) if attention.dropout else None
    if mask := recipe.mask:
        inputs.block_map = torch.empty(lowerings.block_map_size(mask, site.batch, *site.lengths), dtype=torch.int32)
        read = {"MAP": inputs.block_map, **{f"T{n}": site.captured[slot] for n, slot in enumerate(mask.slots)}}
        block_map.plan(mask, read, site.params, site.batch, *site.lengths, problem.CARDS[capability])
    outputs = site.outputs()
    call = problem.forward_call(recipe, inputs, outputs, capability)
    names = [planner.forward(call).name]
    if repairs:
        forward.build_repair(call)
    if attention.needs_grad:
        call = problem.backward_call(recipe, inputs, outputs.saved, site.gradients(), capability)
        names.append(planner.backward(call).name)
        if repairs and backward.can_repair(call):
            backward.around_fast_path(call, problem.Candidate("none", lambda: print, accumulator=True)).build()
    return names
