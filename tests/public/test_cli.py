import json
import os
import sys
import textwrap

import pytest
import torch

import inductor_ext
from inductor_ext.cli.main import main
from inductor_ext.diagnosis import notices
from tests.attention import statuses
from tests.public.helpers import python

pytestmark = pytest.mark.core

HEAD = """
import sys, torch

class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.value = torch.nn.Parameter(torch.randn(1, 1, 16, 16))

    def forward(self, x):
        return (x @ x.mT).softmax(-1) @ self.value

def over_queries(x):
    weights = (x @ x.mT).softmax(-2)
    return weights @ x

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.randn(1, 1, 16, 16, device=device)
model = Attention().to(device)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])

    def write(body, name="job.py"):
        (tmp_path / name).write_text(HEAD + textwrap.dedent(body))
        return name

    return write


@pytest.mark.slow
def test_json_alone_is_on_stdout_and_a_crash_keeps_its_report(script, tmp_path):
    name = script("""
        import atexit, os, patterns
        atexit.register(print, "at exit")
        os.system("echo from a child")
        print(sys.argv[1:], patterns.MINE)
        torch.compile(model, backend="eager")(x)
        sys.exit(7)
    """)
    (tmp_path / "patterns.py").write_text("MINE = 'my own patterns'")
    command = ["-m", "inductor_ext", "dump", "--json", tmp_path / name, "--steps", "x", "-h"]
    done = python(*command, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 7, done.stderr
    assert [site["status"] for site in json.loads(done.stdout)["sites"]] == ["matched"]
    for line in ("['--steps', 'x', '-h'] my own patterns", "from a child", "at exit"):
        assert line in done.stderr


def test_dump_shows_a_fused_site_and_writes_its_files(script, tmp_path, capfd):
    name = script("""
        import os
        os.chdir("/")
        model.compile(backend="aot_eager", options={"theirs": 1, "inductor_ext.kernel": "template"})
        model(x)
    """)
    compile_before = torch.compile
    assert main(["dump", "--html", "new/page.html", "--out", "files", name]) == 0
    assert torch.compile is compile_before
    out = capfd.readouterr().out
    for part in ("fused", "job.py:10", ".softmax(-1) @ self.value", "float32[16, 16]", "score", "passed"):
        assert part in out
    assert "<polyline" in (tmp_path / "new/page.html").read_text()
    assert "softmax" in (tmp_path / "files/graph0_before.py").read_text()
    assert "inductor_ext" in (tmp_path / "files/graph0_after.py").read_text()
    assert ["def score_mod" in path.read_text() for path in tmp_path.glob("files/kernel_*.py")] == [True]
    (plan,) = (path.read_text() for path in tmp_path.glob("files/plan_*.txt"))
    assert "attention_forward" in out and "launch attention_forward[" in plan and "Q: *fp32" in plan


def test_check_passes_a_module_whose_sites_fuse(script):
    script("torch.compile(dynamic=False)(model)(x)", "job_module.py")
    assert main(["check", "-m", "job_module"]) == 0
    assert statuses() == ["fused"]


def test_explain_inside_a_script_is_left_alone(script, capfd):
    assert main(["dump", script("import inductor_ext; print(inductor_ext.explain(model, x).sites[0].status)")]) == 0
    out, err = capfd.readouterr()
    assert out.startswith("matched") and "compiled nothing" in err


def test_check_fails_on_a_declined_site_and_points_at_it(script, capfd):
    assert main(["check", script("torch.compile(over_queries)(x)")]) == 1
    out, err = capfd.readouterr()
    assert "job.py:13" in out and "to fix" in out
    assert "check failed: 1 declined" in err


@pytest.mark.filterwarnings("ignore::inductor_ext.FusionRejectedWarning")
def test_check_fails_on_a_rejected_site(script, monkeypatch, capfd):
    for name, value in {"GUARD": "parity", "ATOL": "1e-12", "RTOL": "1e-12"}.items():
        monkeypatch.setenv(f"INDUCTOR_EXT_{name}", value)
    assert main(["check", script("torch.compile(model)(x)")]) == 1
    assert "check failed: 1 rejected" in capfd.readouterr().err


@pytest.mark.parametrize("command, status", [("dump", 0), ("check", 1)])
def test_a_script_that_compiles_nothing_is_told_so(script, capfd, command, status):
    assert main([command, script("model(x)")]) == status
    assert "compiled nothing" in capfd.readouterr().err


@pytest.mark.parametrize(
    "body, cause", [("torch.compile(model)", "made no graph"), ("torch.compile(lambda x: -x)(x)", "holds attention")]
)
@pytest.mark.filterwarnings("ignore::inductor_ext.NothingFusedWarning")
def test_a_script_without_sites_is_told_why(script, capfd, body, cause):
    assert main(["check", "--match-only", script(body)]) == 1
    assert cause in capfd.readouterr().err


@pytest.mark.parametrize(
    "body, status, message",
    [
        ("1 / 0", 1, "ZeroDivisionError"),
        ("def", 1, "SyntaxError"),
        ("sys.exit('no data')", 1, "no data"),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
    ],
)
def test_a_failing_script_keeps_its_status(script, capfd, body, status, message):
    assert main(["dump", script(body)]) == status
    err = capfd.readouterr().err
    assert message in err and "runpy" not in err


@pytest.mark.slow
@pytest.mark.parametrize(
    "setup, each_step, printed",
    [
        ("", "fast(x)", "0 1 2"),
        ("adam = torch.optim.Adam(model.parameters())", "(fast(x) + fast(x)).sum().backward(); adam.step()", "0 1"),
    ],
    ids=["calls", "optimizer"],
)
def test_steps_stops_a_long_run(script, capfd, setup, each_step, printed):
    name = script(f"""
        fast = torch.compile(model)
        {setup}
        for step in range(50):
            try:
                {each_step}
            except Exception:
                pass
            print(step, end=" ")
        sys.exit(9)
    """)
    assert main(["dump", "--match-only", "--steps", "3", name]) == 0
    out, err = capfd.readouterr()
    assert out.startswith(f"{printed} matched")
    assert "after 3 steps" in err


@pytest.mark.parametrize(
    "setup",
    [
        "fast = torch.compile(torch.compile(model.forward))",
        "fast = torch.compile(Attention)().to(device); assert isinstance(fast, torch.compile(Attention))",
    ],
    ids=["compiled_twice", "class"],
)
def test_steps_leaves_what_torch_compile_returns_as_usable(script, capfd, setup):
    name = script(f"{setup}\nfor step in range(9): fast(x), print(step, end=' ')")
    assert main(["dump", "--match-only", "--steps", "2", name]) == 0
    assert capfd.readouterr().out.startswith("0 1 matched")


@pytest.mark.parametrize(
    "args, message",
    [
        (["missing.py"], "no such file: 'missing.py'"),
        (["sh", "job.py"], "'sh' is a program, and only `run` takes one"),
        (["."], "'.' is not a script"),
        (["-m", "missing.module"], "no module named 'missing.module'"),
        ([], "name a script"),
        (["--html", "job.py", "job.py"], "'job.py' is a script"),
        (["--out", "job.py", "job.py"], "cannot write to"),
    ],
)
def test_bad_arguments_get_one_line(script, capfd, args, message):
    script("print('ran')")
    assert main(["dump", *args]) == 2
    out, err = capfd.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err
    assert os.path.getsize("job.py") > len(HEAD)


def test_doctor_fuses_both_kinds_of_site(quick, capfd):
    assert main(["doctor"]) == 0
    assert torch.__version__.partition("+")[0] in capfd.readouterr().out
    assert statuses() == ["fused", "fused"]


@pytest.fixture
def bare_cpu(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    monkeypatch.setenv("TRITON_INTERPRET", "0")


@pytest.mark.parametrize("kernel, status, verdict", [("auto", 0, "in part"), ("template", 1, "would get nothing")])
def test_doctor_gets_what_a_run_on_this_cpu_would(bare_cpu, quick, monkeypatch, capfd, kernel, status, verdict):
    monkeypatch.setenv("INDUCTOR_EXT_KERNEL", kernel)
    assert main(["doctor"]) == status
    out = capfd.readouterr().out
    assert "none of ours" in out and verdict in out and ("fused on flash_cpu" in out) == (status == 0)
    assert os.environ["TRITON_INTERPRET"] == "0"


@pytest.mark.slow
def test_without_a_gpu_check_names_its_card_and_what_this_machine_does(bare_cpu, quick, script, capfd):
    name = script("torch.compile(lambda x: torch.nn.functional.scaled_dot_product_attention(model(x), x, x))(x)")
    assert main(["check", name]) == 0
    out = capfd.readouterr().out
    assert "2 matched" in out and "Assumes an NVIDIA H100" in out
    assert "job.py:10 would run on PyTorch's fused attention" in out and "job.py:19 would be declined" in out
    inductor_ext.reset()
    assert main(["check", "--cpu", name]) == 1
    assert statuses() == ["fused", "declined"] and "H100" not in capfd.readouterr().out


def test_check_passes_a_site_that_is_excluded_on_purpose(script, monkeypatch):
    monkeypatch.setenv("INDUCTOR_EXT_EXCLUDE", "job.py:13")
    assert main(["check", "--match-only", script("torch.compile(lambda x: over_queries(model(x)))(x)")]) == 0
    assert statuses() == ["matched", "declined"]


@torch._dynamo.config.patch(recompile_limit=1)
def test_check_fails_when_torch_stops_compiling(script, capfd):
    name = script("""
        @torch.compile
        def layer(name, x):
            return x if name == "skipped" else model(x)
        layer("a", x), layer("b", x)
    """)
    assert main(["check", "--match-only", name]) == 1
    assert "torch stopped compiling `layer` at its recompile_limit of 1" in capfd.readouterr().out


@pytest.mark.filterwarnings("error::inductor_ext.InductorExtWarning")
@torch._dynamo.config.patch(recompile_limit=1)
def test_check_passes_an_uncompiled_function_that_is_excluded(script, monkeypatch):
    name = script("""
        torch.compile(model)(x)
        scale = torch.compile(lambda name, x: x * len(name))
        scale("a", x), scale("bc", x)
    """)
    monkeypatch.setenv("INDUCTOR_EXT_EXCLUDE", "job.py:21")
    assert main(["check", "--match-only", name]) == 0


def test_dump_waits_for_the_scripts_threads_but_not_for_idle_workers(script):
    name = script("""
        import concurrent.futures, threading, time
        pool = concurrent.futures.ThreadPoolExecutor()
        def work():
            time.sleep(0.15)
            torch.compile(model)(x)
        threading.Timer(0.15, pool.submit, [work]).start()
    """)
    assert main(["check", "--match-only", name]) == 0


def test_matching_alone_still_writes_the_rewritten_graph_and_the_kernel(script, tmp_path):
    name = script("torch.compile(model)(x).sum().backward()")
    assert main(["dump", "--match-only", "--out", "files", name]) == 0
    assert statuses() == ["matched"]
    assert "inductor_ext.attention" in (tmp_path / "files/graph0_after.py").read_text()
    assert ["def score_mod" in path.read_text() for path in tmp_path.glob("files/kernel_*.py")] == [True]


def test_sigterm_keeps_the_report(script, capfd):
    name = script("import signal\ntorch.compile(model)(x)\nsignal.raise_signal(signal.SIGTERM)")
    assert main(["dump", "--match-only", name]) == 143
    assert "job.py:10" in capfd.readouterr().out


def test_two_optimizers_make_one_step(script, capfd):
    name = script("""
        optimizers, fn = [torch.optim.SGD(model.parameters()) for _ in range(2)], torch.compile(model)
        for step in range(9):
            print("step", step + 1)
            fn(x).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    """)
    assert main(["dump", "--match-only", "--steps", "4", name]) == 0
    out = capfd.readouterr().out
    assert "step 4" in out and "step 5" not in out


def test_a_missing_submodule_is_a_one_line_error(script, capfd):
    assert main(["dump", "-m", "json.trian"]) == 2
    assert capfd.readouterr().err.count("\n") == 1


def test_a_site_inside_torch_points_at_the_users_call(script, capfd):
    name = script("""
        layer = torch.nn.TransformerEncoderLayer(16, 1, 16, device=device)
        torch.compile(layer)(x[0])
    """)
    assert main(["dump", "--match-only", name]) == 0
    assert "torch.compile(layer)(x[0])" in capfd.readouterr().out


@pytest.mark.slow
@pytest.mark.filterwarnings("error::inductor_ext.InductorExtWarning")
@pytest.mark.parametrize(("exclude", "status"), [("", "fused"), ("job.py", "declined")])
def test_check_sees_the_sites_of_an_exported_program(script, capfd, exclude, status):
    name = script(f"""
        import inductor_ext
        program = inductor_ext.fuse(torch.export.export(model, (x,)))
        inductor_ext.reset()
        with inductor_ext.config.patch(exclude={exclude!r}):
            program.module()(x)
    """)
    assert main(["check", name]) == 0
    assert statuses() == [status] and "those of an exported program" in capfd.readouterr().err


@pytest.mark.slow
def test_an_exit_handler_can_pickle_the_scripts_classes(script, tmp_path):
    name = script("""
        import atexit, pathlib, pickle
        atexit.register(lambda: pathlib.Path("saved").write_bytes(pickle.dumps(Attention)))
    """)
    python("-m", "inductor_ext", "dump", name, cwd=tmp_path)
    assert b"Attention" in (tmp_path / "saved").read_bytes()


@pytest.mark.parametrize("ending", ["", "sys.exit()"])
def test_a_thread_that_outlives_the_script_can_pickle_its_classes(script, tmp_path, ending):
    name = script(f"""
        import pathlib, pickle, threading
        threading.Timer(0.1, lambda: pathlib.Path("saved").write_bytes(pickle.dumps(Attention))).start()
        {ending}
    """)
    own = sys.modules["__main__"]
    main(["dump", name])
    assert b"Attention" in (tmp_path / "saved").read_bytes() and sys.modules["__main__"] is own


def test_an_uncompiled_function_can_be_excluded_by_its_options(script, monkeypatch, recwarn):
    name = script("""
        def given_up(x):
            for _ in range(2):
                print(end="")
                x = (x @ x.mT).softmax(-1) @ x
            return x

        torch.compile(model)(x)
        torch.compile(given_up, options={"inductor_ext.exclude": "job.py:23"})(x)
    """)
    assert main(["check", "--match-only", name]) == 0
    monkeypatch.setenv("INDUCTOR_EXT_EXCLUDE", "job.py:23")
    notices.at_end()  # as when Python exits
    assert not [each for each in recwarn if "matches no attention site" in str(each.message)]
