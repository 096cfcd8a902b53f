"""Compiles sites for a card that is not there: `python -m tests.lowerings.offline CAPABILITY`, with no interpreter."""

import json
import sys
from dataclasses import replace

from inductor_ext.lowerings.autotune.tuner import Tuner
from inductor_ext.lowerings.backends.library import backend as library
from inductor_ext.lowerings.backends.library.sdpa import LIBRARIES
from inductor_ext.lowerings.backends.portable import backward, forward
from inductor_ext.lowerings.block_mask.builder import plan_classifier
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.compaction.plans import Compaction
from inductor_ext.lowerings.executor import CompiledPlan
from inductor_ext.lowerings.peaks.plans import plan_sending
from inductor_ext.lowerings.pipeline import lower
from inductor_ext.lowerings.plan import LaunchPlan
from tests.lowerings.harness import BF16, CARDS, FP16, FP32, Site
from tests.lowerings.variants import VARIANTS

# By card: the variant and the site's options. Between them they reach every template.
SITES = {
    80: [("bias_under_padding", {"width": 64, "dtype": BF16})],
    86: [("softcap", {"width": 256, "dtype": FP16, "frozen": True}), ("dense", {"dtype": FP32, "frozen": True})],
    90: [
        ("padding_dropout", {"width": 64, "dtype": BF16, "fixups": True, "general": True}),
        ("rows_and_columns", {"queries": 200, "width": 64, "dtype": BF16}),
        ("causal_buffer", {"width": 64, "dtype": BF16, "frozen": True, "general": True}),
        ("soft_padding", {"queries": 1, "keys": 1024, "kv_batch": (2, 1), "dtype": FP16, "frozen": True}),
    ],
    100: [("causal", {"width": 128, "dtype": BF16})],
}


def compile_site(site, capability, fixups=False, general=False):
    """Compiles all that the site would launch. Returns what the tuner saw, each part's first choice first."""
    card, timings = CARDS[capability], []
    for direction in ("forward", "backward")[: 1 + site.describe().needs_grad]:
        problem = site.problem(direction, card)
        lowering = lower(problem, Tuner(), trial=None)
        plans, timings = [lowering.plan], timings + lowering.timings
        if direction == "forward" and (mask := problem.analysis.mask):
            read = {f"T{n}": site.aux[slot] for n, slot in enumerate(mask.slots)}
            call = site.call({**read, "BLOCK_MASK": site.block_mask(classified=False)})[0]
            plans.append(plan_classifier(mask, call, card))
            if general:
                plans.append(plan_classifier(mask, replace(call, is_general=True), card))
        if fixups and direction == "forward":
            plans.append(library.plan_forward(site.frozen().problem(direction, card), LIBRARIES[0]))
            plans.append(forward.plan_fixup(problem))
            plans.append(plan_sending(card))
        elif fixups:
            plans.append(library.plan_backward(problem, LIBRARIES[0]))
            plans.append(backward.plan_preprocess(problem, backward.dq_accumulator(problem)))
            plans.append(Compaction(problem).around(LaunchPlan()))
        for plan in plans:
            CompiledPlan(plan, card)
    return timings


def main(capability):
    first_choices = {}
    for name, options in SITES[capability]:
        frozen, fixups = options.pop("frozen", False), options.pop("fixups", False)
        general = options.pop("general", False)  # a package's classifier for any size, with 64-bit positions
        site = VARIANTS[name](Site.random("cpu", **{"batch": (2, 2), "queries": 256, **options}))
        for timing in compile_site(site.frozen() if frozen else site, capability, fixups, general):
            first_choices.setdefault(f"{name} {timing.part}", timing.chosen)
    cache_keys = [binary.kernel.hash for binary in compiler.binaries()]
    assert len(set(cache_keys)) == len(cache_keys), "two kernels share an entry of Triton's cache"
    shared = [[binary.kernel.name, binary.kernel.metadata.shared] for binary in compiler.binaries()]
    print(json.dumps([shared, first_choices]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
