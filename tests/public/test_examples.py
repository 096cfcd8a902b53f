import importlib.metadata
import runpy
import socket

import pytest
import torch

import inductor_ext
from tests.attention import statuses, without_codegen
from tests.export.programs import packaged
from tests.public.helpers import ROOT, python

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return lambda name: runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.slow
def test_demo(example):
    errors = example("demo.py")["errors"]
    assert set(statuses()) == {"fused"}
    assert errors["inductor_ext"] < 2 * errors["eager"]


@pytest.mark.slow
def test_train(example, capsys):
    with without_codegen():
        example("train.py")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0]
    assert statuses() == ["fused"] * 2
    assert all(len({check.step for check in site.history}) >= 3 for site in inductor_ext.report().sites)


@pytest.mark.slow
def test_transformers_model(example):
    example("transformers_model.py")
    assert statuses() == ["fused"] * 2


@pytest.mark.slow
def test_flex_masks(example):
    (site,) = example("flex_masks.py")["report"].sites
    assert site.status == "fused"
    assert site.tiles["empty"] > 0


@pytest.mark.slow
def test_top_k_mask(example, capsys):
    example("top_k_mask.py")
    assert statuses() == ["fused"]
    assert "per head: [16, 16]" in capsys.readouterr().out


@pytest.mark.slow
def test_package(example, monkeypatch, capsys):
    """Without the C++ build, which `tests/export` has."""
    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", lambda program, **_: packaged(program))
    monkeypatch.setattr(torch._inductor, "aoti_load_package", lambda module: module)
    example("package.py")
    assert [(site.status, site.kernel) for site in inductor_ext.report().sites] == [("fused", "sdpa")]
    assert capsys.readouterr().out.count("matches eager") == 3


def test_guard_rejection(example, capsys):
    with pytest.warns(inductor_ext.FusionRejectedWarning):
        example("guard_rejection.py")
    assert statuses() == ["fused", "rejected"]
    assert "the result is eager's: True" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.skipif(
    not importlib.metadata.entry_points(group="torch_dynamo_backends", name="inductor_ext"),
    reason="the ranks find the backend by its entry point, which needs an installed package",
)
@pytest.mark.parametrize(
    ("name", "lines"),
    [("ddp.py", ["2 attention sites: 2 fused"]), ("context_parallel.py", ["1 fused", "one process's: True"])],
    ids=["ddp", "context_parallel"],
)
def test_under_torchrun(name, lines):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = python(*launch, EXAMPLES / name, env={"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr
    assert all(done.stdout.count(line) == 2 for line in lines), done.stdout
