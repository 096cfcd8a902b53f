"""Makes a site run the kernels that the fuzzer names. All its use of the package's private parts is here."""

import contextlib
import functools
import math
from dataclasses import replace
from unittest import mock

import torch
from torch.nn.attention import flex_attention as flex

from inductor_ext import lowerings
from inductor_ext.guard.watch import Watch
from inductor_ext.integration import fuse_attention
from inductor_ext.ir.dropout import keep_mask
from inductor_ext.ir.peaks import PEAKS
from inductor_ext.lowerings import caches, kernels, problem
from inductor_ext.lowerings.autotune import tuner
from inductor_ext.lowerings.backends.base import Kind
from inductor_ext.lowerings.compaction import plans as compaction
from inductor_ext.lowerings.executor import CompiledPlan
from inductor_ext.lowerings.pruning import plans as pruning
from inductor_ext.runtime import launcher, runner
from tests.attention import DEVICE

HALVES = ("backward queries", "backward keys")  # picked apart under max-autotune, and joined as one "backward"
_stock_flex_options = flex._apply_kernel_options


def _flex_options(query, key, value, return_lse, kernel_options, return_aux=None):
    """Stock flex refuses the largest scores on the CPU."""
    allowed = return_aux and flex.AuxRequest(lse=return_aux.lse)
    options = _stock_flex_options(query, key, value, return_lse, kernel_options, allowed)
    return options | {"OUTPUT_MAX": bool(return_aux and return_aux.max_scores)}


class Choices:
    """Choice `n` is the `n`th choice of every pass. Each keeps its own plans; kernels are shared."""

    def __init__(self, flags):
        self.flags = flags
        self.unbuilt = {}  # by pass and choice, the error
        self._token, self._current = object(), None
        self._picks, self._counts = {}, {}
        self._peaks = torch.full(PEAKS[0], -math.inf, device=DEVICE)

    def select(self, shape, number):
        """Returns whether this is the first call with that choice."""
        self._current = (self._token, shape, number)
        is_new = self._current not in self._picks
        self._picks.setdefault(self._current, {})
        return is_new

    def count(self, shape):
        """How many choices there are, which is known after a first call."""
        return max(self._counts.get(shape, {}).values(), default=1)

    @property
    def picks(self):
        """The selected kernels' names, by pass."""
        return {name: kernel for name, kernel in self._picks[self._current].items() if name not in HALVES}

    def reading(self):
        """Of the peaks since the last one."""
        return Watch(0, self._peaks, send=None).read_now(step=0)

    def _pick(self, original, problem, trial, part, choices, fallbacks, before):
        _, shape, number = self._current
        counts, order = self._counts.setdefault(shape, {}), list(choices)
        if part == "backward" and (halves := max(counts.get(half, 0) for half in HALVES)):
            portable = [each for each in order if each.kind is Kind.PORTABLE]
            order = portable * halves + [each for each in order if each not in portable]
        counts[part] = len(order)
        wanted = order[number % len(order)]
        try:
            CompiledPlan(wanted.plan, problem.device)
        except Exception as error:  # the tuner drops such a choice without a word
            self.unbuilt[f"{part} {wanted.name}"] = f"{type(error).__name__}: {error}"
        others = [each for each in choices if each is not wanted]
        found = original(tuner.Tuner(), problem, trial, part, [wanted], [*others, *fallbacks], before)
        self._picks[self._current][part] = found[0].name
        return found

    @contextlib.contextmanager
    def installed(self):
        pick, start, make_kernels = tuner.Tuner.pick, runner.SiteRunner.reset, lowerings.Kernels
        choices = self

        class ForEachChoice(caches.BoundedCache):
            def __init__(self, *limit):
                super().__init__(*limit)
                self.get = lambda key: self._entries.get((choices._current, key))

            def add(self, key, value):
                return super().add((choices._current, key), value)

        class Watched(launcher.Launcher):
            def __init__(self, spec, kernels, has_peaks):
                super().__init__(spec, kernels, has_peaks="default_guard" in choices.flags)

            def forward(self, arguments, into=()):
                return super().forward(arguments, into, choices._peaks)

        def start_unguarded(site):
            # A site that was compiled for the guard runs what it does by default, but nothing checks it.
            site.spec = replace(site.spec, settings=replace(site.spec.settings, guard="off"))
            start(site)

        def with_tier(attention, options, fp32_matmul):
            if "exact" in self.flags:
                options, fp32_matmul = replace(options, library=False), True
            return make_kernels(attention, options, fp32_matmul)

        patches = [
            (tuner.Tuner, "pick", lambda _, *args: self._pick(pick, *args)),
            (problem.Problem, "is_tiny", False),
            (fuse_attention, "TINY_WORK", 2**62 * ("all_blocks" in self.flags)),
            (pruning, "SHORTEST", 257),
            (compaction, "SHORTEST", 129),
            (kernels, "_shared", functools.cache(lambda *args: kernels._Shared(plans=ForEachChoice()))),
            (launcher, "BoundedCache", ForEachChoice),
            (runner, "Launcher", Watched),
            (runner.SiteRunner, "reset", start_unguarded),
            (lowerings, "Kernels", with_tier),
            (flex, "_validate_device", lambda *tensors: None),  # stock flex has no backward on the CPU
            (flex, "_apply_kernel_options", _flex_options),
        ]
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(mock.patch.object(*patch))
            yield self


def dropout_factors(share, shape, seed, device):
    """What dropout multiplies the weights by in the first call after `torch.manual_seed(seed)`."""
    torch.manual_seed(seed)
    word = torch.randint(2**62, (1,), device=device)
    positions = torch.arange(shape.batch * shape.heads, device=device).view(shape.batch, shape.heads, 1, 1)
    rows, keys = (torch.arange(length, device=device) for length in shape.along("ij"))
    return keep_mask(word, share, positions, rows[:, None], keys) / (1 - share)
