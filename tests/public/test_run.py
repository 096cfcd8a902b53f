"""`inductor-ext run` changes where a script's compiles go, and nothing else."""

import signal
import socket

import pytest

from tests.public.helpers import ROOT, python

pytestmark = pytest.mark.core

COMPILES = """
import os, sys
import torch
from tests.attention import plain, qkv, statuses, without_codegen

def work():
    with without_codegen():
        torch.compile(plain, backend="eager")(*qkv(1, 8, 16, grad=False))
    print("rank", os.environ.get("RANK"), statuses(), flush=True)
"""


def run(folder, *words, options=(), **env):
    return python(*options, "-m", "inductor_ext", "run", *words, cwd=folder, env={"TMPDIR": str(folder), **env})


@pytest.mark.parametrize("words", [["job.py"], ["-m", "job"], ["--", "job.py"]], ids=" ".join)
def test_a_script_sees_what_it_sees_under_python(tmp_path, words):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MINE = True")
    (tmp_path / "job.py").write_text(
        "import sys, sitecustomize\n"
        "print(__name__, sys.argv, sys.path, sys.flags, sitecustomize.MINE, 'torch' in sys.modules)\n"
        "sys.exit(3)"
    )
    words, env = [*words, "--json", "-m", "a b", "--"], {"PYTHONPATH": f"{tmp_path / 'site'}:{ROOT}"}
    done, usual = run(tmp_path, *words, options=["-O"], **env), python("-O", *words, cwd=tmp_path, env=env)
    assert (done.returncode, done.stdout) == (3, usual.stdout) and "True False" in done.stdout
    assert done.stderr.count("\n") == 1 and "compiled nothing" in done.stderr
    assert not list(tmp_path.glob("inductor-ext-run-*"))


@pytest.mark.parametrize(
    "body, status", [("import signal; signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM), ("1 / 0", 1)]
)
def test_a_script_ends_in_its_own_way(tmp_path, body, status):
    (tmp_path / "job.py").write_text(body)
    done = run(tmp_path, "job.py")
    assert (done.returncode, done.stderr) == (status, python("job.py", cwd=tmp_path).stderr)


@pytest.mark.parametrize("name, message", [("trian.py", "no such file"), ("go.sh", "inductor-ext run bash go.sh")])
def test_what_cannot_be_run_is_named(tmp_path, name, message):
    (tmp_path / "go.sh").write_text("true")
    done = run(tmp_path, name)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.slow
def test_the_ranks_of_a_launcher_are_reached(tmp_path):
    """The launcher itself compiles nothing, and must not say so."""
    (tmp_path / "job.py").write_text(COMPILES + "work()")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = run(tmp_path, *launch, "job.py")
    assert (done.returncode, done.stdout) == (0, "rank 0 ['fused']\n"), done.stderr
    assert "compiled nothing" not in done.stderr


TRAINS = """
import multiprocessing

import torch, transformers
from tests.attention import statuses, without_codegen

def train():
    sizes = dict(vocab_size=8, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(attn_implementation="eager", **sizes))
    options = transformers.TrainingArguments("out", max_steps=1, torch_compile=True, save_strategy="no", report_to=[])
    data = [dict.fromkeys(["input_ids", "labels"], torch.arange(8))]
    with without_codegen():
        transformers.Trainer(model, options, train_dataset=data).train()
    print(statuses())

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=train).start()
"""


@pytest.mark.slow
def test_a_trainer_in_a_child_of_accelerates_launcher_is_reached(tmp_path):
    (tmp_path / "job.py").write_text(TRAINS)
    done = run(tmp_path, "-m", "accelerate.commands.launch", "--num_processes=1", "job.py")
    assert done.returncode == 0 and done.stdout.endswith("['fused']\n"), done.stderr[-3000:]
    assert "compiled nothing" not in done.stderr
