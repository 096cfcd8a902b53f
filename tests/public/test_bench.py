"""`inductor-ext bench`: its figures, and how they are shown."""

import json
import os
import shutil
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

import inductor_ext
from inductor_ext import progress
from inductor_ext.cli.bench import meters, recording
from inductor_ext.cli.bench.recording import Recorder
from inductor_ext.cli.bench.sides import Contest
from inductor_ext.cli.main import main
from inductor_ext.cli.script import StopScript
from inductor_ext.cli.steps import Steps
from inductor_ext.records import Check, Site
from inductor_ext.reporting import Report, text
from inductor_ext.reporting.bench import Bench, Side, SiteBench
from tests.attention import assert_fused, compiled, plain, qkv

TRAINS = """
import sys, torch
device = "cuda" if torch.cuda.is_available() else "cpu"

class Layer(torch.nn.Module):
    def forward(self, x):
        return (x @ x.mT / 4).softmax(-1) @ x

model = torch.nn.Sequential(Layer(), Layer())
for layer in model:
    layer.compile()
x = torch.randn(2, 512, 16, device=device, requires_grad=True)
optimizer = torch.optim.SGD([x], lr=0.01)
for step in range(99):
    print("step", step + 1, file=sys.stderr)
    model(x).sum().backward()
    optimizer.step()
"""

SERVES = """
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention
device = "cuda" if torch.cuda.is_available() else "cpu"

@torch.compile
def sites(x, mask):
    masked = F.dropout((x @ x.mT).masked_fill(mask, -1e30).softmax(-1), 0.5) @ x
    dropped = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
    flex = flex_attention(x, x, x)
    declined = (x @ x.mT).softmax(-2) @ x
    return masked + dropped + flex + declined

x = torch.randn(1, 1, 16, 16, device=device)
with torch.inference_mode():
    sites(x, x[0, 0] > 1)
"""


@pytest.fixture
def bench(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(meters, "ROUNDS", 1)

    def run(source, *options, status=0):
        (tmp_path / "job.py").write_text(source)
        stdout = os.dup(1)
        try:
            assert main(["bench", "--json", *options, "job.py"]) == status
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        out, err = capfd.readouterr()
        return json.loads(out), err

    return run


@pytest.mark.core
def test_peak_memory_counts_what_is_held_at_once(device):
    def work():
        for _ in range(3):
            torch.empty(2**20, dtype=torch.uint8, device=device).clone()

    assert meters.peak_bytes(work, torch.device(device)) == 2 * 2**20


@pytest.mark.slow
@pytest.mark.core
def test_a_training_script_beside_stock_inductor(bench, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    report, err = bench(TRAINS, "--steps", "2", "--html", "page.html")
    found = report["bench"]
    (site,) = found["sites"]
    assert [(each["id"], each["status"], each["calls"]) for each in report["sites"]] == [
        (name, "fused", 4) for name in site["ids"]
    ]
    assert (len(found["our_steps_ms"]), len(found["stock_steps_ms"]), found["notes"]) == (2, 2, [])
    assert 0.1 < site["share"] == found["attention_share"] < 1
    scores = 2 * 512 * 512 * 4
    assert site["ours"]["peak_bytes"] < scores
    for side in (site["ours"], site["stock"]):
        assert side["forward_ms"] > 0 and 0 < side["output_error"] < 1e-5 and 0 < side["gradient_error"] < 1e-5
    assert "step 7" in err and "step 9" not in err and "comparing sites" in err
    assert (
        "than under stock Inductor" in (page := (tmp_path / "page.html").read_text())
        or "about as long" in page
        or "no clear" in page
    )


@pytest.mark.slow
def test_each_kind_of_site_in_a_script_of_one_call(bench, quick):
    found = bench(SERVES)[0]["bench"]
    masked, dropped, flex, declined = sorted(found["sites"], key=lambda site: int(site["source"].rpartition(":")[2]))
    assert declined["ours"] is None and "another axis" in declined["notes"][0]
    for site in (masked, dropped):
        assert site["stock"] is not None, site["notes"]
        assert site["ours"]["output_error"] < 1e-5 and site["stock"]["output_error"] < 1e-5, site
        assert site["ours"]["backward_ms"] is None and "another dropout mask" in site["notes"][0]
    assert flex["ours"]["output_error"] < 1e-5 and flex["stock"] is None
    assert found["attention_share"] is None and "ended after 0 whole steps" in found["notes"][-1]


@pytest.mark.slow
def test_an_optimizer_that_never_steps_is_named(bench, quick, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(Contest, "has_stock_side", False)
    found = bench(TRAINS.replace("for step in range(99):", "for _ in range(3): model(x)\nif False:"))[0]["bench"]
    assert "optimizer never stepped" in found["notes"][-1]


@pytest.mark.slow
def test_a_step_that_fails_under_stock_inductor_is_named(bench, quick, monkeypatch):
    def out_of_memory(contest):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(Contest, "_stock", out_of_memory)
    failing = TRAINS + "    if step == 3: raise torch.OutOfMemoryError('full')"
    found = bench(failing, "--steps", "1", status=1)[0]["bench"]
    assert found["notes"] == ["The script failed in step 5, under stock Inductor: OutOfMemoryError: full"]
    assert (len(found["our_steps_ms"]), found["stock_steps_ms"]) == (1, [])
    (site,) = found["sites"]
    assert site["ours"]["forward_ms"] > 0 and site["notes"] == ["stock's side failed: OutOfMemoryError: no room"]


@pytest.mark.slow
def test_a_site_is_measured_as_it_trains_though_it_is_evaluated_first(bench, quick, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(Contest, "has_stock_side", False)
    evaluates = TRAINS.replace("for step in range(99):", "with torch.no_grad(): model(x)\nfor step in range(2):")
    (site,) = bench(evaluates)[0]["bench"]["sites"]
    assert site["ours"]["backward_ms"] > 0


def test_steps_that_build_a_kernel_or_warm_up_are_not_timed():
    recorder = Recorder(steps_per_side=9)
    for number in range(1, 7):
        if number in (2, 5):
            with progress.task("building"):
                pass
        recorder.after_step(number)
    assert len(recorder.steps_ms["ours"]) == 2  # the fourth and the sixth


@pytest.mark.parametrize(("flags", "timed"), [({}, 2), ({"check_every": 1}, 3)])
def test_steps_with_a_check_are_timed_only_if_the_user_asks_for_many(quick, flags, timed):
    step, recorder = compiled(plain, **flags), Recorder(steps_per_side=9)
    with recorder.active():
        for number in range(1, 6):
            if number == 4:
                inductor_ext.recheck()
            step(*qkv(1, 1, 16, 16, grad=False))
            recorder.after_step(number)
    assert_fused()
    assert len(recorder.steps_ms["ours"]) == timed


def test_layers_that_share_a_compiled_function_are_one_step():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return shared(x)

    steps, calls = Steps(2), []
    shared, model = steps.watch(lambda x: calls.append(x) or x), torch.nn.Sequential(*(Layer() for _ in range(3)))
    with pytest.raises(StopScript):
        for step in range(9):
            model(step)
    assert calls == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("evaluates_with_gradients", [False, True])
def test_saving_and_evaluating_between_steps_is_not_timed(monkeypatch, evaluates_with_gradients):
    now, weight = 0, torch.zeros((), requires_grad=True)

    def spend(ms):
        nonlocal now
        now += ms

    def site(runner, ms):
        spend(ms)
        return {"loss": (weight * 2).view(1)}

    monkeypatch.setattr(recording, "now_ms", lambda devices: now)
    monkeypatch.setattr(recording, "SiteRunner", SimpleNamespace)
    origin, log = SimpleNamespace(device="cpu"), SimpleNamespace(record=Site("fused", "", "", id="a"))
    runner = SimpleNamespace(spec=SimpleNamespace(origin=origin), log=log)
    steps, recorder = Steps(99), Recorder(steps_per_side=99)
    steps.before_forward, steps.after_step = recorder.before_forward, recorder.after_step
    model = steps.watch(recorder._clocked(site, keeps=False))
    with steps.noticing_optimizers(), steps.counting_optimizer_steps():
        optimizer = torch.optim.SGD([weight])
        for step in range(6):
            spend(10)  # loading a batch is part of every step
            model(runner, 30)["loss"].mul_(2).backward()
            optimizer.step()
            if step % 2 == 0:
                with torch.set_grad_enabled(evaluates_with_gradients):
                    model(runner, 500)
                spend(1000)
    assert (recorder.steps_ms["ours"], recorder.shares, recorder.paused_ms) == ([40] * 4, {"a": 0.75}, 3000)


@pytest.mark.parametrize(("first_ms", "share"), [(100, 0.2), (5000, 0.5)])
def test_a_wait_for_another_rank_does_not_shrink_the_share(first_ms, share):
    recorder = Recorder(steps_per_side=99)
    for ms in (first_ms, 40, 40):
        recorder._step = recording._Step(in_sites=Counter(a=20))
        recorder._count(ms)
    assert recorder.shares == {"a": share}


def measured(module="h.0"):
    sides = dict(stock=Side(1.0, 3.0, 2**26, 2e-3, 4e-3), ours=Side(2.0, 2.1, 2**22, 1e-3, None))
    site = SiteBench(["a"], "gpt.py:7", module, "bfloat16[8, 64]", 0.25, **sides)
    return Bench("CPU", [10.0, 10.1, 30.0, 10.2, 9.9], [12.0, 12.1, 11.9, 12.2], 0.25, [site])


def test_losses_are_as_plain_as_gains():
    found = measured()
    lines = [" ".join(line.split()) for line in text.plain(text.comparison(found)).splitlines()]
    assert lines[6:10] == [
        "forward 1 ms 2 ms 2.00x slower",
        "forward and backward 4 ms 4.1 ms about the same",
        "peak memory 64.0 MiB 4.0 MiB 16.00x less",
        "output error 2.0e-03 1.0e-03 2.00x less",
    ]
    assert lines[-1] == "The step is 1.19x slower than under stock Inductor. Fused attention takes 25% of it."
    found.stock_steps_ms = [8.0, 10.0, 14.0]
    assert found.step().verdict == "no clear difference" and "no clear difference" in found.headline()
    assert found.steps_timed().endswith("raise --steps") and "3 under stock Inductor, 8 ms to 14" in found.steps_timed()
    found.our_steps_ms, found.stock_steps_ms = [200.0, 300.0], []
    assert found.steps_timed() == "2 with inductor_ext, 200 ms to 300 ms"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    name = '<img src="x" onerror="document.title = 1">' + "long" * 40
    checks = [Check(step, "output", "accuracy", "norm", 1e-3, 2e-3, 4e-3, True) for step in (1, 50)]
    site = Site("fused", "", "gpt.py:7", id="a", module=name, tile_picture=["+.", "#+"], history=checks)
    path = tmp_path / "page.html"
    path.write_text(Report([site], measured(name)).to_html("Sites"), encoding="utf-8")
    with sync_playwright() as driver:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        page = driver.chromium.launch(executable_path=shutil.which("chromium"), args=offline).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert (page.title(), requests) == ("Sites", [path.as_uri()])
        assert page.get_by_text(name).is_visible() and page.get_by_text("The step is 1.19x slower").is_visible()
        loss, gain = (page.get_by_role("cell", name=words) for words in ("2.00x slower", "16.00x less"))
        colours = [cell.evaluate("cell => getComputedStyle(cell).color") for cell in (loss, gain)]
        assert colours == ["rgb(209, 60, 60)", "rgb(35, 130, 79)"]
        bars = page.get_by_role("row").filter(has=loss).locator(".bars div").all()
        stock, ours = (bar.bounding_box()["width"] for bar in bars)
        assert ours == pytest.approx(2 * stock, abs=1) and stock > 20
        mask, full = (page.locator(each).bounding_box() for each in ("svg.map", "rect.full"))
        assert (full["x"], full["y"]) == pytest.approx((mask["x"], mask["y"] + mask["height"] / 2), abs=1)
        assert page.get_by_role("img", name="Error").locator("circle").count() == 2
        page.set_viewport_size({"width": 375, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 375
