"""A second process hits Inductor's caches, and still guards and reports every site."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

import inductor_ext
from inductor_ext.integration import fuse_attention
from inductor_ext.ir import digest
from tests.attention import check, plain, qkv

ROOT = Path(__file__).parents[2]
SCRIPT = """
import json, torch, inductor_ext
from torch._dynamo.utils import counters
from inductor_ext.entry import register
from tests.attention import evaluate, qkv

def fn(q, k, v):
    return (q @ k.mT).softmax(-1) @ v, (q @ k.mT).softmax(-2) @ v

def run(**options):
    torch._dynamo.reset(), inductor_ext.reset(), counters.clear()
    args = qkv(2, 2, 8, 16)
    torch.testing.assert_close(evaluate(torch.compile(fn, **options), args), evaluate(fn, args), atol=1e-4, rtol=1e-4)
    sites = [[site.status, sorted({check.policy for check in site.history})] for site in inductor_ext.report().sites]
    assert all(site.source.startswith(__file__) for site in inductor_ext.report().sites)
    return {"hits": counters["aot_autograd"]["autograd_cache_hit"], "sites": sites}

register()
results = [run(backend="inductor_ext")]
inductor_ext.enable()
results.append(run())
print(json.dumps(results + [run(options={"inductor_ext.guard": FLAG})]))
"""


@pytest.mark.slow
@pytest.mark.core
def test_a_second_process_in_another_folder(tmp_path):
    name = f"script_{uuid.uuid4().hex}.py"  # it is in the site's source, so the first run is cold

    def run(flag):
        (tmp_path / flag).mkdir()
        script = tmp_path / flag / name
        script.write_text(SCRIPT.replace("FLAG", repr(flag)))
        env = {**os.environ, "PYTHONPATH": str(ROOT)}
        done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True, timeout=500)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1])

    def result(hits, *policies):
        return {"hits": hits, "sites": [["fused", list(policies)], ["declined", []]]}

    assert run("off") == [result(0, "accuracy"), result(1, "accuracy"), result(0)]
    assert run("parity") == [result(1, "accuracy"), result(1, "accuracy"), result(0, "parity")]


@pytest.mark.parametrize("changed", ["backend.py", "patterns/pipeline.py", "lowerings/block_mask/classify.py"])
def test_every_source_is_in_the_packages_digest(changed, tmp_path, monkeypatch):
    for folder in ("inductor_ext", "patterns", "lowerings"):
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(digest, "__file__", str(tmp_path / "inductor_ext/ir/digest.py"))
    before = digest.package_digest.__wrapped__()
    with (tmp_path / "inductor_ext" / changed).open("a") as file:
        file.write("\n")
    assert digest.package_digest.__wrapped__() != before


@pytest.mark.core
@torch._functorch.config.patch(strict_autograd_cache=True)
def test_a_graph_that_calls_a_method_of_a_sites_result_is_cached():
    def layer(q, k, v):
        return plain(q, k, v).transpose(1, 2).contiguous().view(2, 8, -1)

    check(layer, *qkv(2, 2, 8, 16, grad=False), codegen=True)


@pytest.mark.slow
def test_a_transformers_llama_hits_the_cache(device):
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(vocab_size=32, num_hidden_layers=1, use_cache=False, attn_implementation="eager", **sizes)
    model, tokens = LlamaModel(config).to(device), torch.randint(32, (2, 16), device=device)
    for _ in range(2):
        torch._dynamo.reset(), inductor_ext.reset(), counters.clear()
        torch.compile(model, backend="inductor_ext")(tokens).last_hidden_state.sum().backward()
    assert counters["aot_autograd"]["autograd_cache_hit"] == counters["aot_autograd"]["total"] == 1
    assert [site.status for site in inductor_ext.report().sites] == ["fused"]


def test_a_changed_source_gets_no_stale_graph(monkeypatch):
    run = uuid.uuid4()  # cold, whatever the caches hold

    def hits(version):
        monkeypatch.setattr(fuse_attention, "package_digest", lambda: f"{run}-{version}")
        torch._dynamo.reset(), inductor_ext.reset(), counters.clear()
        check(plain, *qkv(2, 2, 8, 16, grad=False), codegen=True)
        return counters["aot_autograd"]["autograd_cache_hit"] + counters["inductor"]["fxgraph_cache_hit"] > 0

    assert [hits(version) for version in (1, 1, 2)] == [False, True, False]
