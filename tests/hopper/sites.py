"""Sites for the Hopper kernels, and their calls for a card that need not be there."""

import torch

from inductor_ext import lowerings
from inductor_ext.lowerings import problem
from inductor_ext.lowerings.analysis.score import analyse
from tests.lowerings.harness import BF16, Site, check
from tests.lowerings.variants import VARIANTS


def make_site(name, device="cpu", batch=(2, 3), queries=333, keys=400, width=64, dtype=BF16, **sizes):
    return VARIANTS[name](Site.random(device, batch, queries, keys, width, dtype, **sizes))


def calls(site, thorough=False):
    """The forward and the backward call on sm_90."""
    attention = site.describe()
    analysis = analyse(attention)
    inputs = lowerings.Inputs(site.batch, site.query, site.key, site.value, site.aux, site.params)
    if attention.dropout:
        inputs.seed = torch.zeros(1, dtype=torch.int64)
    if analysis.mask:
        size = lowerings.block_map_size(analysis.mask, site.batch, *site.lengths)
        inputs.block_map = torch.empty(size, dtype=torch.int32)
    outputs = site.outputs()
    return (
        problem.forward_call(analysis, inputs, outputs, 90, thorough),
        problem.backward_call(analysis, inputs, outputs.saved, site.gradients(), 90, thorough),
    )


def check_on_hopper(site):
    """Against float64, with every pass on a Hopper kernel. Returns the kernels."""
    attention = site.describe()
    kernels = lowerings.Kernels(attention, library=False, thorough=False, only="hopper")
    check(site, kernels=kernels)
    ran = {row["pass"] for row in kernels.candidates if row["chosen"] and row["name"].startswith("hopper")}
    assert ran == ({"forward", "backward"} if attention.needs_grad else {"forward"})
    return kernels
