"""`inductor-ext run` changes where a script's compiles go, and nothing else."""

import signal
import socket

import pytest
import torch

import inductor_ext
from inductor_ext.cli.redirect import redirecting
from tests.export.programs import exported, unmasked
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

import lightning, torch, transformers
from tests.attention import plain, statuses, without_codegen

class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.value = torch.nn.Linear(16, 16)

    def training_step(self, x):
        return plain(x, x, self.value(x)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

def train():
    sizes = dict(vocab_size=8, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(attn_implementation="eager", **sizes))
    options = transformers.TrainingArguments("out", max_steps=1, torch_compile=True, save_strategy="no", report_to=[])
    data = [dict.fromkeys(["input_ids", "labels"], torch.arange(8))]
    with without_codegen():
        transformers.Trainer(model, options, train_dataset=data).train()
        trainer = lightning.Trainer(max_steps=1, barebones=True, devices=1)
        trainer.fit(torch.compile(Lit()), torch.utils.data.DataLoader(torch.randn(1, 8, 16)))
    print(statuses())

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=train).start()
"""


@pytest.mark.slow
def test_transformers_and_lightning_in_a_child_of_accelerates_launcher_are_reached(tmp_path):
    pytest.importorskip("lightning")
    (tmp_path / "job.py").write_text(TRAINS)
    done = run(tmp_path, "-m", "accelerate.commands.launch", "--num_processes=1", "job.py")
    assert done.returncode == 0 and done.stdout.endswith("['fused', 'fused']\n"), done.stderr[-3000:]
    assert "compiled nothing" not in done.stderr


LOADS = """
import torch, inductor_ext
from tests.export.programs import arguments

torch.export.load("fused.pt2").module()(*arguments())
"""


@pytest.mark.slow
def test_a_loaded_program_is_not_told_that_nothing_was_fused(tmp_path):
    torch.export.save(inductor_ext.fuse(exported(unmasked)), tmp_path / "fused.pt2")
    (tmp_path / "job.py").write_text(LOADS)
    done = run(tmp_path, "job.py", INDUCTOR_EXT_EXCLUDE="nope")
    assert done.returncode == 0 and "nothing was fused" not in done.stderr, done.stderr
    assert "'nope' matches no attention site" in done.stderr


def test_a_script_still_gets_inductors_config():
    flags = {"backend": "inductor", "mode": "max-autotune"}
    for model in (torch.sin, torch.nn.ReLU()):
        config = redirecting(lambda: None)(model, **flags).get_compiler_config()
        assert config["max_autotune"] and config == torch.compile(model, **flags).get_compiler_config()
