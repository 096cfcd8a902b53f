import json
import os
import signal
import sys
from types import SimpleNamespace

import pytest
import torch

from benchmarks import publish, warm_start
from benchmarks.drop_in.bench import DropInBench
from benchmarks.forms.bench import FormBench
from benchmarks.harness import pool, tables, timing
from benchmarks.harness.bench import Job
from benchmarks.harness.card import Card
from benchmarks.harness.decoder_bench import DecoderBench
from benchmarks.harness.workload_bench import WorkloadBench
from benchmarks.models import ModelBench
from benchmarks.workloads import WORKLOADS
from tests.attention import without_codegen
from tests.public.helpers import ROOT, python


def test_speed_is_relative_to_the_fastest_rewrite_of_each_row():
    def case(**times):
        return {side: {"fwd_ms": ms} if ms else {"error": "broke"} for side, ms in times.items()}

    rows = {
        "a": case(inductor=0.1, cudnn=8, flex=9, inductor_ext=1),
        "b": case(cudnn=None, flex=1, inductor_ext=2),
        "c": case(flex=1, inductor_ext=None),
    }
    text = tables.render({"suite": "workloads", "rows": rows})
    assert "| a | 0.1 | 8 | 9 | 1 | 8.00× |" in text
    assert "| c | – | – | 1 | failed | – |" in text
    assert "| 2.00× (2 of 3) |" in text


def test_a_sweep_has_a_column_for_each_length():
    case = {"flex": {"fwd_ms": 3, "train_ms": 4}, "inductor_ext": {"fwd_ms": 2, "train_ms": 8}}
    text = tables.by_size({"rows": {"dense-2048x64": case, "window-512x256": case}})
    assert "| Mask | Head size | 512 tokens | 2,048 tokens |" in text
    assert "| dense | 64 | – | 1.50× / 0.50× |" in text and "| window | 256 | 1.50× / 0.50× | – |" in text


@pytest.mark.parametrize("name", [name for name in WORKLOADS if "dropout" not in name])
def test_eager_is_near_the_float64_reference(name, tmp_path):
    bench = WorkloadBench(Job("workloads", name, ("eager",), True, 1), Card(tmp_path))
    bench.prepare("eager")
    errors = bench._errors("eager")
    assert len(errors) == (1 + len(bench.args) if bench.train else 1)
    assert all(0 < error < 0.03 for error in errors.values()), errors


@pytest.mark.gpu
def test_a_profile_has_the_steps_own_kernels_and_their_time():
    x = torch.randn(2**26, device="cuda")
    step = lambda: x.sin_().cos_().sin_()
    step()
    sine, cosine = (kernels := timing.kernels_us(step))
    assert "sin" in sine and "cos" in cosine and [*map(len, kernels.values())] == [2, 1]
    assert sum(map(sum, kernels.values())) == pytest.approx(1e3 * timing.replayed_ms(step, 10), rel=0.25)


@pytest.mark.slow
def test_a_run_from_the_command_to_the_page(tmp_path, monkeypatch):
    out, page = tmp_path / "out.json", tmp_path / "performance.md"
    sides = "template,flash,eager"
    done = python("-m", "benchmarks", "sweep", "--tiny", "--only", "causal-512x64", "--sides", sides, "--out", out)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads(out.read_text())
    case = results["rows"]["causal-512x64"]
    assert [site["status"] for site in case["template"]["sites"]] == ["fused"] * 2
    assert "sites" not in case["eager"]
    assert all(row["train_ms"] > 0 and row["errors"]["grad_key"] < 0.02 for row in case.values())

    out.write_text(json.dumps(results | {"suite": "workloads"}))
    page.write_text((ROOT / "docs/performance.md").read_text())
    monkeypatch.setattr(sys, "argv", ["publish", str(out), "--page", str(page)])
    publish.main()
    assert tables.render(results) in page.read_text()
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_sides_outlive_a_dead_worker_and_a_full_wave(monkeypatch):
    rows, workers, start = {}, [], pool.Worker.__init__

    def start_and_kill_the_first(worker, *args):
        start(worker, *args)
        workers.append(worker)
        if len(workers) == 1:
            os.kill(worker.process.pid, signal.SIGKILL)

    monkeypatch.setattr(pool.Worker, "__init__", start_and_kill_the_first)
    job = Job("sweep", "dense-512x64", ("inductor", "flash", "eager"), True, 1)
    pool.run([job], 1, 0, 300, lambda case, side, row, versions: rows.setdefault(side, {}).update(row))
    assert rows["inductor"] == {"error": "the worker died in prepare"}
    assert rows["flash"]["fwd_ms"] > 0 and rows["eager"]["fwd_ms"] > 0
    assert len(workers) == 3


@pytest.mark.slow
def test_a_form_beside_its_bare_site(tmp_path):
    bench = FormBench(Job("forms", "z_loss", (), True, 1), Card(tmp_path))
    with without_codegen():
        case = {side: bench.prepare(side) for side in ("inductor_ext", "bare")}
    assert all([site["status"] for site in row["sites"]] == ["fused"] * 2 for row in case.values())
    errors = bench._errors("inductor_ext")
    assert len(errors) == 4 and all(0 < error < 0.02 for error in errors.values()), errors
    case["inductor_ext"]["fwd_ms"], case["bare"]["fwd_ms"], case["inductor"] = 2.1, 2, {"fwd_ms": 6.3}
    assert "| z_loss | 6.3 | 2.1 | 2 | 3.00× | +5.0% |" in tables.render({"suite": "forms", "rows": {"z_loss": case}})


def test_a_model_step(tmp_path):
    bench = ModelBench(Job("models", "gpt2", ("eager",), True, 1), Card(tmp_path))
    row = bench.prepare("eager") | bench.measure("eager")
    assert row["loss"] == pytest.approx(torch.tensor(8192.0).log().item(), rel=0.05)
    assert f"| gpt2 | {row['train_ms']:.1f} /" in tables.render({"suite": "models", "rows": {"gpt2": {"eager": row}}})


@pytest.mark.slow
def test_a_decoders_steps(tmp_path):
    bench = DecoderBench(Job("decoders", "qwen3", ("eager",), True, 1), Card(tmp_path))
    row = bench.prepare("eager") | bench.measure("eager")
    assert bench.cache.get_seq_length() == 9, "each decode step is at the same position"
    case = {"sdpa": row, "inductor_ext": row | {"decode_ms": row["decode_ms"] / 2}}
    text = tables.render({"suite": "decoders", "rows": {"qwen3": case}})
    assert f"| qwen3 | decode | {row['decode_ms']:.3g} | {row['decode_ms'] / 2:.3g} | 2.00× |" in text


@pytest.mark.slow
def test_a_drop_in_job(tmp_path, quick):
    bench = DropInBench(Job("drop_in", "encoder", ("sdpa_ext",), True, 1), Card(tmp_path))
    row = bench.prepare("sdpa_ext") | bench.measure("sdpa_ext")
    case = {"sdpa": row | {"step_ms": row["step_ms"] * 2}, "sdpa_ext": row}
    text = tables.render({"suite": "drop_in", "rows": {"encoder": case}})
    assert "| encoder | 2.00× |" in text and "| 1 fused |" in text


def test_a_warm_start_is_each_sides_best_round_and_must_hit_the_cache(tmp_path, monkeypatch):
    def row(seconds, miss=0):
        return {
            "start_s": seconds,
            "process_s": seconds + 6,
            "hit": 1,
            "miss": miss,
            "bypass": 0,
            "sites": {"fused": 4},
            "parts_s": {"matching": seconds / 10},
        }

    rows = {"stock": [row(60, 1), row(5), row(4)], "backend": [row(70, 1), row(5), row(6)]}
    rows["enable"], order = [row(9, 1), row(4)], []
    monkeypatch.setattr(warm_start, "_run", lambda side, caches: order.append(side) or rows[side].pop(0))
    figures = warm_start.measure(tmp_path, 2)
    assert figures["start_s"]["times_stock"] == {"backend": 1.25, "enable": 1.0}
    assert figures["start_s"]["median_times_stock"] == {"backend": 1.222, "enable": 1.444}
    assert figures["median_parts_s"] == {"matching": 0.55}
    assert figures["faults"] == ["enable missed the cache"]
    assert order[2:] == ["stock", "backend", "enable", "backend", "enable", "stock"]


def test_a_part_inside_another_is_counted_once(monkeypatch):
    class Work:
        now = 0

        def inner(self):
            self.now += 2

        def outer(self):
            self.now += 1
            self.inner()
            return "result"

    work, watch = Work(), timing.Stopwatch()
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: work.now))
    watch.wrap("outer", Work, "outer")
    watch.wrap("inner", Work, "inner")
    assert [work.outer(), work.outer()] == ["result"] * 2
    assert watch.seconds == {"outer": 2, "inner": 4}


def test_the_table_of_packages():
    size = {"own_error": 2e-3, "eagers_error": 3e-3}
    package, compiled = ({"first_s": s, "sizes": {"4 × 99": size | {"ms": ms}}} for s, ms in ((90, 2.1), (30, 2.0)))
    rows = {"bert": {"package": package, "inductor_ext": compiled}, "vit": {"package": {"error": "it raised"}}}
    text = tables.render({"suite": "packages", "rows": rows})
    assert "| bert | 4 × 99 | 2.1 | 2 | +5.0% | 2.0e-03 / 3.0e-03 | 90 / 30 |" in text
    assert "| vit | – | failed |" in text
