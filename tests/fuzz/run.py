"""Runs one site: each of its shapes and value ranges, through each kernel choice, several times."""

import math
import time
import traceback
import warnings
from dataclasses import replace
from functools import partial

import torch

import inductor_ext
from inductor_ext.entry import register
from tests.attention import DEVICE, without_codegen
from tests.fuzz import inputs, sites
from tests.fuzz.choices import Choices, dropout_factors
from tests.fuzz.outcome import Failure, Outcome
from tests.fuzz.verdict import OUTPUTS, Case, evaluate

LIBRARIES = ("cudnn", "flash")


def is_usable():
    """False once a kernel has faulted, after which every call on the card fails."""
    try:
        return bool(torch.ones(1, device=DEVICE).item())
    except RuntimeError:
        return False


def _poison(tensors):
    """Leaves NaN in freed blocks of the sizes that a call allocates, so that what it fails to write shows."""
    sizes = [size for x in tensors for size in (x.nbytes, 4 * x.numel(), 4 * x.numel() // x.shape[-1])]
    blocks = [torch.full((size,), 255, dtype=torch.uint8, device=DEVICE) for size in sizes]
    del blocks


def _repeats(first, again):
    return bool(((first == again) | (first.isnan() & again.isnan())).all())


def _describe(error):
    """With the innermost frames of this project."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if "site-packages" not in each.filename]
    places = " < ".join(f"{'/'.join(each.filename.split('/')[-2:])}:{each.lineno}" for each in frames[:-4:-1])
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]} ({places})"


def _exported(function, build):
    """Runs what `build` makes of the graph that torch.export decomposes the function into, for each shape."""
    built = {}

    class Module(torch.nn.Module):
        def forward(self, tensors):
            return function(**tensors)

    def run(**tensors):
        if (key := tuple(each.shape for each in tensors.values())) not in built:
            built[key] = build(torch.export.export(Module(), (tensors,)).run_decompositions().module())
        return built[key](tensors)

    return run


class _Run:
    def __init__(self, seed, options, progress):
        self.options, self.progress = options, progress
        sizes = options.sizes or ("large" if DEVICE == "cuda" else "small")
        self.site = site = sites.draw(seed, sizes == "large", options.drop)
        setup = f"{site.kind}, {site.dtype}, gradients of {site.learned}, flags {sorted(site.flags)}"
        self.outcome = Outcome(seed, sizes, list(options.drop), setup, site.source, site.parts)
        self.choices, self.functions = Choices({*site.flags, *site.parts}), site.load()
        flags = {"inductor_ext.guard": "accuracy" if "default_guard" in site.flags else "off"}
        flags["max_autotune"] = "max_autotune" in site.flags
        build = partial(torch.compile, backend="inductor_ext", dynamic=False, fullgraph=True, options=flags)
        attend = self.functions["attend"]
        self.compiled = _exported(attend, build) if "exported" in site.parts else build(attend)
        self.broken = set()  # the shapes and choices that have raised

    def fail(self, problem):
        self.outcome.failures.append(replace(self.outcome.doing, problem=problem))

    def run(self):
        names = self.options.ranges or list(inputs.RANGES)
        for number, shape in enumerate(self.site.shapes):
            for name in names if self.options.shape in (None, number) else ():
                self.outcome.doing = Failure(number, name)
                if not self.run_input(number, shape, name):
                    return

    def run_input(self, number, shape, name):
        """Returns whether to go on."""
        site, seed = self.site, list(inputs.RANGES).index(name)
        case = Case(
            site, shape, name, DEVICE, dropout_factors(site.dropout, shape, seed, DEVICE) if site.dropout else None
        )
        if case.tensors is None:
            return True
        self.outcome.inputs += 1
        layouts = (f"{each} {list(x.shape)} {x.stride()}" for each, x in case.tensors.items())
        self.outcome.doing.operands = ", ".join(layouts)
        blocks = {"blocks": self.functions["make_blocks"](**case.tensors)} if site.block_size else {}
        call = partial(self.call, partial(self.compiled, **blocks), case, seed)
        choice = self.options.choice or 0
        while True:
            if (number, choice) not in self.broken:
                self.run_choice(number, choice, case, call)
            if unfused := self.unfused():
                self.fail(unfused)
                return False
            choice += 1
            if self.options.choice is not None or choice >= self.choices.count(number):
                return True

    def unfused(self):
        found = inductor_ext.report().sites
        for site in found:
            if site.status != "fused":
                return f"{site.status}: {site.reason}"
        return None if found else "no site was found"

    def call(self, function, case, seed):
        _poison([case.grads[0], *(case.tensors[name] for name in self.site.learned)])
        if self.site.dropout:
            torch.manual_seed(seed)
        tensors = inputs.before_writes(self.site, case.tensors)
        if "deterministic" not in self.site.flags:
            return evaluate(self.site, function, tensors, case.grads)
        torch.use_deterministic_algorithms(True)
        try:
            return evaluate(self.site, function, tensors, case.grads)
        finally:
            torch.use_deterministic_algorithms(False)

    def run_choice(self, number, choice, case, call):
        outcome, first = self.outcome, None
        is_new = self.choices.select(number, choice)
        repeats = self.options.repeats or (3 if is_new else 2 if DEVICE == "cuda" else 1)
        for repeat in range(repeats):
            outcome.doing = replace(outcome.doing, choice=choice, kernels=self.choices.picks, repeat=repeat)
            self.progress(outcome)
            start = time.monotonic()
            try:
                results = call()
            except Exception as error:
                return self.raised(number, choice, error)
            finally:
                outcome.doing.kernels = self.choices.picks
                outcome.compile_seconds += (time.monotonic() - start) * (is_new and not repeat)
            outcome.count_call()
            problems = self.judge(case, results, first)
            first = first or {name: x.clone() for name, x in results.items()}
            for x in results.values():  # the next call may get this memory, with the right answer still in it
                x.fill_(torch.nan)
            if problems:
                return self.fail("; ".join(f"{name}: {text}" for name, text in problems.items()))

    def judge(self, case, results, first):
        changed = [name for name, x in results.items() if not _repeats(first[name], x)] if first else results
        problems = case.judge(results) if changed else {}
        for name in changed if first else ():
            if name in OUTPUTS or "deterministic" in self.site.flags:
                problems[name] = f"differs from the first call; {problems.get(name, 'within tolerance')}"
        reading = self.choices.reading()
        if any(map(math.isnan, reading.peaks)) or (self.outcome.doing.range == "plain" and "output" in reading.spoilt):
            problems["peaks"] = str(reading)
        return problems

    def raised(self, number, choice, error):
        if not (self.choices.picks and is_usable()):  # no other choice would fare better
            raise error
        self.broken.add((number, choice))
        library = next((name for name in self.choices.picks.values() if name in LIBRARIES), None)
        if library and isinstance(error, RuntimeError):  # the tuner drops a library that refuses a call
            self.choices.unbuilt[library] = _describe(error)
        else:
            self.fail(f"raised {_describe(error)}")


def run_site(seed, options, progress=lambda outcome: None):
    """`progress` gets the outcome so far before each call, in case there is no coming back from it."""
    start = time.monotonic()
    register()
    torch._dynamo.reset()
    inductor_ext.reset()
    run = _Run(seed, options, progress)
    with without_codegen(), run.choices.installed(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*classifies a mask's blocks")  # its stand-in would hide the fault
        try:
            run.run()
        except Exception as error:
            run.fail(f"raised {_describe(error)}")
    run.outcome.unbuilt = run.choices.unbuilt
    run.outcome.check_seconds = time.monotonic() - start - run.outcome.compile_seconds
    return run.outcome


def shrunk(outcome, options, progress):
    """The outcome of the smallest site that still fails on the first failure's input. Each try compiles."""
    failure = outcome.failures[0]
    options = replace(options, ranges=[failure.range], shape=failure.shape)
    for part in list(outcome.parts):
        if part in outcome.parts and is_usable():
            smaller = run_site(outcome.seed, replace(options, drop=[*outcome.dropped, part]), progress)
            outcome = smaller if smaller.failures else outcome
    return outcome
