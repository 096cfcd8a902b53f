"""Between scheduled checks: logits that grow, and batches that are not finite."""

import functools
import itertools
import math
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import inductor_ext
from inductor_ext.guard.watch import GAP, Reading, Watch
from inductor_ext.ir.peaks import HALF, PEAKS, Peaks
from inductor_ext.lowerings.analysis import support
from inductor_ext.records import NoteKind, Site
from inductor_ext.runtime.guarding import watches
from inductor_ext.runtime.log import SiteLog
from tests.attention import assert_fused, close, compiled, evaluate, grid, plain, qkv, rand, scores, sites, statuses
from tests.faults import WRONG_SCALE

BF16 = torch.bfloat16


def checked_steps():
    return sorted({check.step for check in sites()[0].history})


@pytest.mark.parametrize("change", [lambda q, k: (q * 8, k * 8), lambda q, k: (q + 8, k - 8)], ids=["up", "down"])
def test_growing_logits_bring_a_check_forward(change):
    function = compiled(plain, guard="parity", atol=2e-2, rtol=2e-2, on_reject="ignore")
    q, k, v = qkv(1, 1, 32, 16, dtype=BF16, grad=False)
    for _ in range(5):
        function(q, k, v)
    assert statuses() == ["fused"]
    for _ in range(10):
        function(*change(q, k), v).sum().item()  # or the host may be ten calls ahead of the card
    assert statuses() == ["rejected"]


def biased(q, k, v, bias):
    return (scores(q, k) + bias).softmax(-1) @ v


SPIKES = {
    "one logit": lambda q, k, v, bias: (q, k, v, bias + 50 * (grid(16)[0] + grid(16)[1] == 0)),
    "a bias that lowers no row's largest logit": lambda q, k, v, bias: (q, k, v, bias - 50 * (grid(16)[1] % 2)),
    "queries, with the same logits": lambda q, k, v, bias: (q * 64, k / 64, v, bias),
    "keys, with the same logits": lambda q, k, v, bias: (q / 64, k * 64, v, bias),
    "values": lambda q, k, v, bias: (q, k, v * 64, bias),
}


@pytest.mark.parametrize(("spike", "at"), [*zip(SPIKES, (2, 5, 8, 9, 12))])
def test_a_spike_in_a_single_call_brings_a_check_within_ten(spike, at):
    function, args = compiled(biased, kernel="template"), (*qkv(1, 1, 16, 16, grad=False), rand(16, 16, grad=False))
    for step in range(1, 24):
        function(*(SPIKES[spike](*args) if step == at else args)).sum().item()
    assert_fused()
    first, second = checked_steps()
    assert first == 1 and at <= second <= at + 10


def test_grown_logits_cost_one_check_however_many_lengths_were_checked():
    function = compiled(plain, dynamic=True)
    for step in range(24):
        q, k, v = qkv(1, 2, (5, 12, 20)[step % 3], 16, grad=False)
        function(q * (1 if step < 6 else 40), k, v).sum().item()
    assert_fused()
    assert checked_steps()[:3] == [1, 2, 3] and len(checked_steps()) == 4


def test_sites_are_read_in_turns():
    def stack(q, k, v):
        return plain(plain(q, k, v), k, v) + plain(k, q, v)

    function, args = compiled(stack, kernel="template"), qkv(1, 1, 8, 16, grad=False)
    for _ in range(2 * GAP + 1):
        function(*args).sum().item()
    assert len({site.logits[-1].step for site in sites()}) == len(sites()) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("check_every", "checks"), [(2000, 3), (0, 1)])
def test_logits_that_rise_and_fall_are_checked_once_for_each_level(check_every, checks):
    function, (q, k, v) = compiled(plain, check_every=check_every), qkv(1, 1, 16, 16, grad=False)
    for factor in (1, 1.3, 4, 1, 5, 30, 4, 25):
        for _ in range(10):
            function(q * factor, k, v).sum().item()
    assert_fused()
    assert len(checked_steps()) == checks


@pytest.mark.parametrize("factor", ["64.0", "float('nan')"])
def test_outputs_that_grow_or_stop_being_finite_bring_a_check_forward(plant, factor):
    function, args = compiled(plain, kernel="template", on_reject="ignore"), qkv(1, 1, 8, 16, grad=False)
    function(*args)
    plant(r"scaled\(acc, scale ", f"scaled(acc, {factor} * scale ")
    for _ in range(10):
        function(*args).sum().item()
    assert statuses() == ["rejected"]


def test_nans_that_keep_coming_set_off_ever_fewer_checks():
    watch = Watch(0, torch.empty(PEAKS[0]), send=None)
    alarms = [watch.alarms(Reading(step, step, Peaks(*[1.0] * 7), ["output"])) for step in range(1000)]
    assert alarms[0] and sum(alarms) == 10


def test_the_watch_outlives_threads_that_share_it():
    watch, interval = Watch(0, torch.empty(PEAKS[0]), lambda peaks, box: box.copy_(peaks)), sys.getswitchinterval()

    def readings(logit):
        watch.peaks.fill_(logit)
        return [watch.attend(step).peaks.logit for step in range(2000) if watch.count_call()]

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(readings, [1.0] * 4))
    finally:
        sys.setswitchinterval(interval)
    assert readings(2.0).count(2.0) >= 2000 // GAP - 1


def test_a_reading_that_is_late_is_waited_for_and_none_is_sent_meanwhile():
    sent = []
    watch = Watch(0, torch.empty(PEAKS[0]), lambda peaks, mailbox: sent.append(mailbox))
    assert [watch.attend(step) for step in range(1, 100) if watch.count_call()] == [None]
    sent[0].fill_(3.0)
    assert watch.count_call() and watch.attend(100) == Reading(1, GAP + 1, Peaks(*[3.0] * 7), [])
    assert len(sent) == 1


def test_the_largest_logit_of_each_layer_is_reported():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return function(q, k, v)

    function, layers = compiled(plain, kernel="template"), [Layer(), Layer()]
    q, k, v = qkv(1, 2, 16, 16, grad=False)
    for factors in [(1, 2)] + [(-1, 1.5)] * 14:
        for layer, factor in zip(layers, factors):
            layer(q * factor, k, v).sum().item()
    found = [value for name, value in inductor_ext.report().scalars().items() if "largest_logit" in name]
    assert found == pytest.approx([float(scores(q * factor, k).max()) for factor in factors], rel=1e-5)
    assert "Largest logit" in inductor_ext.report().to_html()


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize(
    ("operand", "bad"),
    [("value", math.nan), pytest.param("key", math.inf, marks=pytest.mark.slow), ("query", math.nan)],
)
def test_a_bad_batch_costs_the_site_nothing(operand, bad):
    function, good = compiled(causal), qkv(1, 1, 160, 16, dtype=BF16)
    spoilt = [each.detach().clone().requires_grad_() for each in good]
    spoilt[("query", "key", "value").index(operand)].data[:, :, -1] = bad
    assert not evaluate(function, spoilt)[0][:, :, -1].isfinite().any()
    evaluate(function, good)
    assert_fused()
    (note,) = sites()[0].notes
    assert note.kind is NoteKind.BAD_BATCH and f"step 1, {operand} held" in note
    assert all(check.step == 2 and check.passed for check in sites()[0].latest.values())


@pytest.mark.parametrize("operand", ["query", "key", "value"])
def test_a_bad_batch_between_checks_gives_eagers_result_and_a_note(operand):
    function, good = compiled(plain, kernel="template"), qkv(1, 2, 16, 16, grad=False)
    spoilt = [each.clone() for each in good]
    spoilt[("query", "key", "value").index(operand)][0, 1, 5, 2] = math.nan
    for step in range(1, 14):
        args = spoilt if step == 3 else good
        torch.testing.assert_close(function(*args), plain(*args), equal_nan=True)
    assert_fused()
    (note,) = sites()[0].notes
    steps = [*map(int, re.findall(r"\d+", note))]
    assert note.kind is NoteKind.BAD_BATCH and f", {operand} held" in note
    assert 1 < steps[0] <= 3 <= steps[-1] < steps[0] + GAP
    assert len(checked_steps()) == 2


@pytest.mark.parametrize("has_kernels", [True, False])
def test_a_job_that_stops_at_its_first_nan_is_told_the_operand(has_kernels, monkeypatch):
    monkeypatch.setattr(support, "_has_triton", lambda: has_kernels)
    function, (q, k, v) = compiled(plain), qkv(1, 2, 16, 16, grad=False)
    for _ in range(3):
        function(q, k, v)
    assert not sites()[0].notes
    function(q, k * math.nan, v)
    assert sites()[0].notes == ["Within steps 2 to 4, key held a NaN or an infinity."]
    for _ in range(10):  # a report takes nothing from the watch
        function(q, k, v).sum().item()
    assert_fused()
    assert len(checked_steps()) == 2


def test_a_look_at_the_peaks_has_those_that_are_on_their_way():
    def send(peaks, mailbox):
        on_their_way.append(functools.partial(mailbox.copy_, peaks.clone()))
        peaks.fill_(-math.inf)

    on_their_way, watch = [], Watch(0, torch.full((2 * HALF,), 3.0), send)
    assert watch.attend(step=5) is None
    on_their_way.pop()()
    assert watch.peek(step=6)[:2] == (1, 6) and watch.peek(step=6).peaks.logit == 3
    assert watch.attend(step=6).peaks.logit == 3


def test_a_fault_that_only_a_bad_batch_shows_gives_that_call_eagers_result(plant):
    plant(r"out = scaled\(acc, config.keep_scale \* unit / total\)", "out = zeros(config.block, config.v)")
    args = qkv(1, 1, 16, 16)
    args[0].data[0, 0, 3, 0] = math.nan
    got = evaluate(compiled(plain, kernel="template"), args)
    torch.testing.assert_close(got[:2], evaluate(plain, args)[:2], equal_nan=True)
    assert_fused()
    assert all(check.passed for check in sites()[0].history)


def test_a_bad_batch_does_not_shield_a_faulty_kernel(plant):
    plant(*WRONG_SCALE)
    q, k, v = qkv(2, 1, 16, 16, grad=False)
    v[0, 0, 3, 0] = math.nan
    close(compiled(plain, kernel="template", on_reject="ignore")(q, k, v)[1], plain(q, k, v)[1])
    assert statuses() == ["rejected"]


@pytest.mark.parametrize("at", [3, 6])
def test_a_spike_that_no_check_has_met_does_not_hide_later_growth(at):
    function = compiled(plain, guard="parity", atol=2e-2, rtol=2e-2, on_reject="ignore", kernel="template")
    q, k, v = qkv(1, 1, 32, 16, dtype=BF16, grad=False)
    for step in range(1, 20):
        if step == 7:
            inductor_ext.recheck()
        function(q * (4096 if step == at else 1), k, v).sum().item()
    assert statuses() == ["fused"]
    for _ in range(10):
        function(q * 64, k, v).sum().item()
    assert statuses() == ["rejected"]


def test_spikes_that_keep_coming_set_off_ever_fewer_checks_unless_they_grow():
    watch = Watch(0, torch.empty(PEAKS[0]), send=None)
    alarms = [watch.alarms(Reading(step, step, Peaks(*[100.0] * 7), [])) for step in range(1000)]
    assert alarms[0] and sum(alarms) == 10
    assert watch.alarms(Reading(1000, 1000, Peaks(*[201.0] * 7), []))


@pytest.mark.parametrize("turn", [0, GAP - 2, GAP - 1])
@pytest.mark.parametrize("is_late", [False, True])
def test_steady_large_logits_cost_no_further_check_whenever_they_are_read(monkeypatch, turn, is_late):
    """On a card, a reading arrives only after the call that sent for it."""
    on_their_way = []

    def send_late(peaks, mailbox):
        on_their_way.append((mailbox, peaks.clone()))
        peaks.fill_(-math.inf)

    monkeypatch.setattr(watches, "_turns", itertools.repeat(turn))
    if is_late:
        monkeypatch.setattr(watches.Watches, "_sending", lambda self, tensors: send_late(*tensors))
    function, (q, k, v) = compiled(plain, kernel="template"), qkv(1, 1, 16, 16, grad=False)
    for step in range(1, 30):
        if step == 9:
            inductor_ext.recheck()
        function(q * (8 if step < 9 else 64), k, v).sum().item()
        while on_their_way:
            torch.Tensor.copy_(*on_their_way.pop())
    assert checked_steps() == [1, 9]


def test_a_long_run_keeps_the_early_logits_of_every_layer_in_order():
    log = SiteLog(Site("fused", "", ""), settings=None)
    for step, layer in itertools.product([*range(1000), 1001, 1000], range(4)):
        log.saw_logit(step, layer, 1.0)
    by_layer = [[each.step for each in log.record.logits if each.layer == layer] for layer in range(4)]
    assert len(log.record.logits) <= 512
    assert all(steps[0] == 0 and steps[-2:] == [1000, 1001] for steps in by_layer)


def test_a_check_of_a_somewhat_smaller_batch_settles_an_alarm():
    watch, reading = Watch(0, torch.empty(PEAKS[0]), send=None), Reading(1, GAP, Peaks(*[100.0] * 7), [])
    assert watch.alarms(reading)
    watch.cover(reading._replace(peaks=Peaks(*[30.0] * 7)))
    assert not any(watch.alarms(reading) for _ in range(10))
