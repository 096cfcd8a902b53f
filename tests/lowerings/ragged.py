"""Runs every portable template on ragged sizes, for compute-sanitizer."""

import torch

from tests.lowerings.harness import BF16, Site, fused
from tests.lowerings.variants import VARIANTS

SITES = [
    ("bias_under_padding", {"queries": 131, "keys": 203, "width": 24}),
    ("relative_table", {"queries": 67, "keys": 45, "kv_batch": (2, 1)}),
    ("sinks", {"queries": 2999, "keys": 17}),
    ("documents", {"queries": 259, "keys": 259}),
    ("padding_dropout", {"queries": 3, "keys": 777, "kv_batch": (2, 1)}),
    ("soft_padding", {"queries": 67, "keys": 145}),
    ("learned_bias", {"batch": (17, 1), "queries": 45, "keys": 67}),
]


def run(name, options):
    fused(VARIANTS[name](Site.random("cuda", **{"batch": (2, 3), "dtype": BF16, **options})))


def run_around_a_library():
    site = VARIANTS["causal"](Site.random("cuda", batch=(2, 3), queries=131, width=40, dtype=BF16))
    fused(site, only="flash")


if __name__ == "__main__":
    for name, options in SITES:
        run(name, options)
    run_around_a_library()
    torch.cuda.synchronize()
