"""Compiles sites for a card that is not there: `python -m tests.lowerings.offline CAPABILITY`, with no interpreter."""

import json
import sys

import torch

from inductor_ext import lowerings
from inductor_ext.lowerings import problem
from inductor_ext.lowerings.analysis.score import analyse
from inductor_ext.lowerings.backends.portable import backward, forward
from inductor_ext.lowerings.block_mask import builder
from inductor_ext.lowerings.block_mask.direct_mask import DirectMap
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.pipeline import Planner
from tests.lowerings.harness import BF16, FP16, FP32, Site
from tests.lowerings.variants import VARIANTS

# By card: the variant and the site's options. Between them they reach every template.
SITES = {
    80: [("bias_under_padding", {"width": 64, "dtype": BF16})],
    86: [("softcap", {"width": 256, "dtype": FP16, "frozen": True}), ("dense", {"dtype": FP32, "frozen": True})],
    90: [
        ("padding_dropout", {"width": 64, "dtype": BF16, "repairs": True}),
        ("soft_padding", {"queries": 1, "keys": 1024, "kv_batch": (2, 1), "dtype": FP16, "frozen": True}),
    ],
    100: [("causal", {"width": 128, "dtype": BF16})],
}


def compile_site(site, capability, repairs=False):
    """The names of the kernels that the site would run."""
    attention = site.describe()
    analysis, planner = analyse(attention), Planner(library=False, thorough=False)
    inputs = lowerings.Inputs(site.batch, site.query, site.key, site.value, site.aux, site.params)
    inputs.seed = torch.zeros(1, dtype=torch.int64) if attention.dropout else None
    if mask := analysis.mask:
        inputs.block_map = torch.empty(lowerings.block_map_size(mask, site.batch, *site.lengths), dtype=torch.int32)
        read = {f"T{n}": site.aux[slot] for n, slot in enumerate(mask.slots)}
        direct = DirectMap(mask, list(read.values()), site.params, site.batch, *site.lengths)
        builder.plan(direct, {"MAP": inputs.block_map, **read}, problem.CARDS[capability])
    outputs = site.outputs()
    call = problem.forward_call(analysis, inputs, outputs, capability)
    names = [planner.forward(call).name]
    if repairs:
        forward.build_repair(call)
    if attention.needs_grad:
        call = problem.backward_call(analysis, inputs, outputs.saved, site.gradients(), capability)
        names.append(planner.backward(call).name)
        if repairs:
            backward.around_fast_path(call, problem.Candidate("none", lambda: print, accumulates=True)).build()
    return names


def main(capability):
    for name, options in SITES[capability]:
        frozen, repairs = options.pop("frozen", False), options.pop("repairs", False)
        site = VARIANTS[name](Site.random("cpu", **{"batch": (2, 2), "queries": 256, **options}))
        compile_site(site.frozen() if frozen else site, capability, repairs)
    print(json.dumps([[kernel.name, kernel.metadata.shared] for kernel in compiler.compiled_kernels()]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
