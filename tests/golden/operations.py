"""Prints what Triton's front end makes of whole kernels, shared functions included. Run without the interpreter."""

import json
import re
import sys
from collections import Counter
from functools import partial
from unittest import mock

import triton
from triton._C.libtriton import ir
from triton.compiler.compiler import make_backend

from inductor_ext.ir.digest import digest
from inductor_ext.lowerings.codegen import compiler
from inductor_ext.lowerings.pipeline import lower
from inductor_ext.lowerings.plan import Launch
from tests.golden.lowered import FirstChoice
from tests.lowerings.harness import BF16, CARDS, Site
from tests.lowerings.variants import VARIANTS, neighbourhood

# By name: the backend, the variant and the site's options.
SITES = {
    "portable": ("triton", VARIANTS["bias_under_padding"], {"width": 64}),
    "narrow": ("hopper", VARIANTS["bias_under_padding"], {"width": 64}),
    "wide": ("hopper", VARIANTS["causal"], {"width": 256}),
    "windows": ("short", VARIANTS["pair_bias"], {"queries": 49, "keys": 49}),
    "prompt": ("short", VARIANTS["padding_dropout"], {"keys": 77}),
    "video": ("grid", partial(neighbourhood, sides=(12, 12, 8), reaches=(1, 1, 1)), {"queries": 1152, "keys": 1152}),
}
NOTABLE = ("tt.dot", "tt.load", "tt.store", "warp_group_dot", "async_tma", "barrier", "fence")


class Stop(Exception):
    pass


def front_end(source, target, options):
    """Stands in for `triton.compile`."""
    backend, context = make_backend(target), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    options = backend.parse_options(options)
    functions = backend.get_codegen_implementation(options)
    module = source.make_ir(target, options, functions, backend.get_module_map(), context)
    passes = ir.pass_manager(context)
    inliner = triton._C.libtriton.passes.gluon if source.fn.is_gluon() else triton._C.libtriton.passes.common
    inliner.add_inliner(passes)
    passes.run(module, "inline")
    raise Stop(source.hash(), re.findall(r"\b((?:tt|ttg|ttng|gpu|arith|math|scf)\.\w+) ", module.str_nodebug()))


def keys_and_operations():
    for name, (backend, variant, options) in SITES.items():
        site = variant(Site.random("cpu", (4, 2), dtype=BF16, **{"queries": 200, "keys": 208, **options}))
        own = [f"{backend}_{each}" for each in ("forward", "backward", "backward_dq", "backward_dkdv")]
        for direction in ("forward", "backward"):
            for node in lower(site.problem(direction, CARDS[90], backend=backend), FirstChoice(), None).plan.nodes:
                if isinstance(node, Launch) and (backend == "triton" or node.kernel.name in own):
                    try:
                        compiler._compile(node.kernel, [*map(compiler._parameter, node.arguments)], CARDS[90])
                    except Stop as stop:
                        yield f"{name} {node.kernel.name}", *stop.args


if __name__ == "__main__":
    lines, keys = [], []
    with mock.patch.object(triton, "compile", front_end):
        for label, key, operations in keys_and_operations():
            counts = Counter(kind for each in operations for kind in NOTABLE if kind in each)
            listed = ", ".join(f"{counts[kind]} {kind}" for kind in NOTABLE if kind in counts)
            lines.append(f"{label}: {listed}; {digest(' '.join(operations).encode())}")
            keys.append(key)
    json.dump(["\n".join(lines), keys], sys.stdout)
