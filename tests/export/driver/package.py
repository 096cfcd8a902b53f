"""Builds a package with our kernels in it, and runs it on the stand-in driver. The argument is a folder to work in."""

import math
import os
import sys
import threading
from pathlib import Path

import torch
from torch.export import Dim

import inductor_ext
from inductor_ext.integration.export.aoti import plain
from tests.attention import assert_fused, grid, scores
from tests.export import driver, programs
from tests.export.driver import interpreted
from tests.export.programs import Calls, arguments


def causal_with_a_bias(q, k, v, keep):
    i, j = grid(q.shape[-2])
    return (scores(q, k) + k[:, :, None, :, 0] + torch.where(j > i, -math.inf, 0.0)).softmax(-1) @ v


def shifted(tensor):
    """Its address is no multiple of 16."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def close(got, want):
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4, equal_nan=True)


def calls():
    """Each with the number of sites for which only the general plan is right."""
    yield from ((arguments(batch, length), 0) for batch, length in ((3, 12), (1, 2), (4, 33), (5, 40)))
    yield tuple(map(shifted, arguments(2, 37))), 3
    q, k, v, keep = arguments(2, 140)
    keep[0], v[1, 0, -1, 3], k[1, 1, -1, 0] = False, math.nan, math.inf
    yield (q, k, v, keep), 2  # the plans of the sites with a block mask are for one block


def main(folder):
    driver.build(folder)
    os.environ["CPATH"] = str(folder)
    model = Calls(programs.capped, programs.packed_and_grouped, programs.with_lse, causal_with_a_bias)
    shapes = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}] * 3 + [{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]
    program = inductor_ext.fuse(torch.export.export(model, arguments(), dynamic_shapes=shapes))
    plain.on_sdpa = plain.original_operations = None
    with interpreted.packaging():
        path = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    assert_fused(4)

    launched = []

    def on_launch(image, *rest):
        launched.append(interpreted.IMAGES[image])
        interpreted.run(image, *rest)

    card = driver.Driver(folder, interpreted.IMAGES, on_launch)
    package = torch._inductor.aoti_load_package(path)
    for args, general in calls():
        launched.clear()
        close(package(*args), model(*args))
        forwards = [each for each in launched if each.image.name == "attention_forward"]
        lengths = [each.type for kernel in forwards for each in kernel.parameters if each.name == "NQ"]
        assert sorted(lengths) == ["i32"] * (4 - general) + ["i64"] * general, (args[0].shape, lengths)
    args, results = arguments(), []
    (thread := threading.Thread(target=lambda: results.extend(package(*args)))).start()
    thread.join()
    close(results, model(*args))
    del card


if __name__ == "__main__":
    main(Path(sys.argv[1]))
