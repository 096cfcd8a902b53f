"""Makes a site run the kernels that the fuzzer names. All its use of the package's private parts is here."""

import contextlib
from dataclasses import replace
from unittest import mock

import torch
from torch.nn.attention import flex_attention as flex

from inductor_ext import lowerings
from inductor_ext.ir.dropout import keep_mask
from inductor_ext.lowerings import kernels, pipeline
from inductor_ext.lowerings.autotune import tuner
from inductor_ext.runtime import runner, shortcut

HALVES = ("backward queries", "backward keys")  # picked apart under max-autotune, and joined as one "backward"


class Choices:
    """Choice `n` is the `n`th candidate of every pass. Each keeps its own plans and shortcuts; kernels are shared."""

    def __init__(self, flags):
        self.flags = flags
        self.shortcuts = 0
        self.unbuilt = {}  # by pass and candidate, the error
        self._token, self._current = object(), None
        self._picks, self._counts = {}, {}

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

    def _pick(self, original, call, name, candidates, spares=(), before=None):
        _, shape, number = self._current
        counts, order = self._counts.setdefault(shape, {}), list(candidates)
        if name == "backward" and (halves := max(counts.get(half, 0) for half in HALVES)):
            portable = [each for each in order if each.name.startswith("triton")]
            order = portable * halves + [each for each in order if each not in portable]
        counts[name] = len(order)
        wanted = order[number % len(order)]

        def build():
            try:
                return wanted.build()
            except Exception as error:  # the tuner drops such a candidate without a word
                self.unbuilt[f"{name} {wanted.name}"] = f"{type(error).__name__}: {error}"
                raise

        others = [each for each in candidates if each is not wanted]
        found = original(tuner.Tuner(), call, name, [replace(wanted, build=build)], [*others, *spares], before)
        self._picks[self._current][name] = found[0].name
        return found

    @contextlib.contextmanager
    def installed(self):
        pick, plan_key, generation = tuner.Tuner.pick, kernels._plan_key, shortcut.generation
        start, take_shortcut, make_kernels = runner.SiteRunner.reset, shortcut.Shortcut.__call__, lowerings.Kernels

        def start_unguarded(site):
            # A site that was compiled for the guard saves what it does by default, but nothing checks it.
            site.spec = replace(site.spec, settings=replace(site.spec.settings, guard="off"))
            start(site)

        def counted(*args):
            self.shortcuts += 1
            return take_shortcut(*args)

        def with_tier(*args, **options):
            return make_kernels(*args, **options | ({"exact": True, "library": False} if "exact" in self.flags else {}))

        patches = [
            (tuner.Tuner, "pick", lambda _, *args, **options: self._pick(pick, *args, **options)),
            (pipeline, "is_tiny", lambda call: False),
            (kernels, "_plan_key", lambda *args: (self._current, plan_key(*args))),
            (shortcut, "generation", lambda: (self._current, generation())),
            (shortcut.Shortcut, "__call__", counted),
            (runner.SiteRunner, "reset", start_unguarded),
            (lowerings, "Kernels", with_tier),
            (flex, "_validate_device", lambda *tensors: None),  # stock flex has no backward on the CPU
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
