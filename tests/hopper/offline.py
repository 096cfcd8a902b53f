"""Compiles Hopper kernels without a card and prints what ptxas made of them. Run without the interpreter."""

import contextlib
import io
import json
import os
import re
from unittest import mock

from triton import knobs

from inductor_ext.errors import KernelBuildError
from inductor_ext.lowerings.backends.hopper.backward import BackwardKernel, backward_configs, backward_width
from inductor_ext.lowerings.backends.hopper.backward_dkdv import DkDvKernel
from inductor_ext.lowerings.backends.hopper.forward import ForwardKernel, forward_configs
from inductor_ext.lowerings.codegen import compiler, source
from inductor_ext.lowerings.plan import Launch
from tests.faults import with_fault
from tests.hopper.sites import make_site, problems
from tests.lowerings.harness import CARDS, FP16


def with_frozen_query(site):
    site.query = site.query.detach()
    return site


SITES = {
    "causal": lambda: make_site("causal_buffer", queries=256, keys=256, width=128),
    "dense": lambda: make_site("dense", width=64, dtype=FP16),
    "padding_dropout": lambda: make_site("padding_dropout"),
    "sinks": lambda: make_site("sinks", queries=256, keys=256, width=128, kv_batch=(2, 1)),
    "pair_bias": lambda: make_site("pair_bias", batch=(4, 2), keys=384, width=32),
    "frozen query": lambda: with_frozen_query(make_site("causal", queries=256, keys=256, width=32)),
    "alibi": lambda: make_site("alibi", queries=2048, keys=2048, batch=(1, 2), width=128),
    "documents": lambda: make_site("documents", width=192, value_width=128),
}
FORWARD_ONLY = {"alibi"}


def inspect(kernel):
    (launch,) = (x for x in kernel.plan().nodes if isinstance(x, Launch) and x.kernel.language == "gluon")
    with contextlib.redirect_stdout(io.StringIO()) as log:
        compiled = compiler.binary_of(launch, CARDS[90]).kernel
    steps = re.findall(r"bar\.sync|bar\.warp\.sync|wgmma\.wait_group|mbarrier\.arrive\.shared", compiled.asm["ptx"])
    return {
        "shared": compiled.metadata.shared,
        "spilled": int(re.search(r"(\d+) bytes spill stores", log.getvalue())[1]),
        "warnings": re.findall(r"Potential Performance Loss.*", log.getvalue()),
        "products": compiled.asm["ptx"].count("wgmma.mma_async"),
        "early releases": list(zip(steps, steps[1:])).count(("wgmma.wait_group", "mbarrier.arrive.shared")),
    }


def build_with_an_idle_barrier():
    kernel = DkDvKernel(problems(make_site("dense", width=256))[1])
    with mock.patch.object(source, "finish", with_fault(r"new_pipeline\(config.aux_stages.*", "new_pipeline(2, 1))")):
        try:
            return inspect(kernel)
        except KernelBuildError as error:
            return str(error)


if __name__ == "__main__":
    knobs.nvidia.dump_ptxas_log = knobs.compilation.always_compile = True
    found = {}
    for name, make in SITES.items():
        forward, backward = problems(make())
        found[f"{name} forward"] = inspect(ForwardKernel(forward, forward_configs(forward)[0]))
        if name in FORWARD_ONLY:
            continue
        is_wide = backward_width(backward) > 128
        kernel = DkDvKernel(backward) if is_wide else BackwardKernel(backward, backward_configs(backward)[0])
        found[f"{name} backward"] = inspect(kernel)
    print(json.dumps([found, build_with_an_idle_barrier()]), flush=True)
    os._exit(0)  # newer Tritons list their bindings' leaks at exit
