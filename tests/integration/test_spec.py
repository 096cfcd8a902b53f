"""The operators' argument describes the site in full, so a graph means the same in any process."""

import json
import math
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import sympy
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import flex_attention

import inductor_ext
from inductor_ext.flags import Settings
from inductor_ext.integration.fuse_attention import Rewrite
from inductor_ext.ir import serialize
from inductor_ext.ir.expr import SCORE, apply
from inductor_ext.ir.index import KEY, QUERY, FloorDiv, Mod, batch_axis, dynamic_size, param
from inductor_ext.ir.spec import parse_spec
from tests.attention import DEVICE, assert_agrees, assert_fused, close, compiled, evaluate, plain, qkv, sites
from tests.patterns import zoo
from tests.patterns.traps import CASES

ROOT = Path(__file__).parents[2]


def specs_of(fn, *args, dynamic=False, **kwargs):
    """The specs of the sites in one call, which runs unfused."""
    found = []

    def backend(graph, inputs):
        rewrite = Rewrite(Settings(), fuse=False, any_device=True)
        rewrite.run(graph)
        found.extend(rewrite.specs)
        return graph

    torch.compile(fn, backend=backend, dynamic=dynamic)(*args, **kwargs)
    return found


def assert_round_trip(specs):
    assert specs
    for spec in specs:
        again = parse_spec(spec.json)
        # Equality takes 1 for 1.0 and for sympy's 1. The text does not.
        assert again is not spec and again == spec and again.json == spec.json and repr(again) == repr(spec)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"softmax_over_queries", "weights_used_twice"}))
def test_round_trip_of_a_trap(name, monkeypatch):
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    fn, args = CASES[name](DEVICE)
    assert_round_trip(specs_of(fn, *args))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "attention", "dynamic"), [("llama", "sdpa", True), ("t5", "eager", False), ("swin", "eager", False)]
)
def test_round_trip_of_a_model(name, attention, dynamic):
    model, inputs, _ = zoo.build(name, attention)
    assert_round_trip(specs_of(model.train(), dynamic=dynamic, **inputs))


@pytest.mark.core
def test_round_trip_of_every_kind_of_value():
    n = dynamic_size(0)
    values = (
        (None, True, 1, 1.0, -0.0, -math.inf, 2**70, 1j, "", ((),)),
        (torch.bfloat16, torch.strided, torch.contiguous_format, torch.device("cuda", 1)),
        (torch.ops.aten.__and__.Tensor, torch.ops.aten._softmax.default, torch.ops.prims.iota.default),
        (sympy.S.One, sympy.Max(n, 2) ** 2, n / 2, FloorDiv(QUERY - KEY, 3) + Mod(batch_axis(1), param(0))),
    )
    again = serialize.loads(serialize.dumps(values), ())
    assert again == values and repr(again) == repr(values)
    assert math.isnan(serialize.loads(serialize.dumps(math.nan), ()))
    with pytest.raises(TypeError, match="cannot hold"):
        serialize.dumps(print)


def test_shared_nodes_are_written_once():
    expr = SCORE
    for _ in range(40):
        expr = apply("add", expr, expr)
    text = serialize.dumps(expr)
    assert len(text) < 4000 and serialize.loads(text, ()) == expr


@pytest.mark.parametrize(
    "text",
    ["unknown-1", "[]", '{"op":"load_library"}', '{"torch":"save"}', '{"sympy":["sympify","1"]}', '{"SiteSpec":{}}'],
)
def test_a_spec_that_cannot_be_read_is_a_clear_error(text):
    with pytest.raises(inductor_ext.InductorExtError, match="spec cannot be read"):
        torch.ops.inductor_ext.attention(text, qkv(2, 12, 16), [], None, None)


@pytest.mark.core
def test_generated_code_names_the_spec_and_keeps_its_text():
    args, awkward = qkv(2, 12, 16), "'''\"\"\" \\ {0} %s é \udc80\n# COUNTER: 1"
    (spec,) = specs_of(plain, *args)
    text = replace(spec, origin=replace(spec.origin, source=awkward, code=awkward)).json

    def fn(*args):
        return torch.ops.inductor_ext.attention(text, args, [], None, None)[0]

    got, modules = run_and_get_code(evaluate, compiled(fn), args)
    assert_agrees(got, evaluate(plain, args), evaluate(plain, args, wide=True))
    assert_fused()
    assert (sites()[0].source, sites()[0].code) == (awkward, awkward)
    name = "site_" + sites()[0].id.partition("-")[0]
    assert len(modules) == 2
    for module in modules:
        assert module.count("SiteSpec") == 1 and re.search(rf"\.direct\({name}, \[", module)


OTHER_PROCESS = """
import json, sys, torch, inductor_ext, inductor_ext.entry
from tests.attention import close, evaluate

folder = sys.argv[1]
names = {"torch": torch, "device": torch.device}
exec(open(f"{folder}/graph.py").read(), names)
args, want = torch.load(f"{folder}/tensors.pt")
graph = lambda *args: names["forward"](None, *args)
for run in (graph, torch.compile(graph, backend="aot_eager", fullgraph=True)):
    close(evaluate(run, args), want)
print(inductor_ext.report().to_json())
"""


@pytest.mark.slow
@pytest.mark.core
def test_a_graph_runs_in_a_process_that_never_matched_it(tmp_path):
    def masked(q, k, v, keep):
        return (q @ k.mT / 4).masked_fill(~keep, -math.inf).softmax(-1) @ v

    def backend(graph, inputs):
        Rewrite(Settings(check_every=1)).run(graph)
        (tmp_path / "graph.py").write_text(graph.code)
        graphs.append((graph, inputs))
        return graph

    graphs = []
    args = (*qkv(1, 2, 12, 16), torch.ones(12, 12, dtype=torch.bool, device=DEVICE).tril())
    close(torch.compile(masked, backend=backend)(*args), masked(*args))
    ((graph, inputs),) = graphs
    torch.save((inputs, evaluate(graph, inputs)), tmp_path / "tensors.pt")

    command, env = [sys.executable, "-c", OTHER_PROCESS, tmp_path], {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    (site,), (here,) = json.loads(done.stdout)["sites"], sites()
    assert (site["id"], site["formula"]) == (here.id, here.formula) and here.source.endswith(site["source"])
    assert (site["status"], site["reason"], site["calls"]) == ("fused", "within tolerance (accuracy)", 2)
    assert len(site["history"]) == 8 and site["tiles"]
