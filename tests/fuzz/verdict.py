"""What one call must return: which elements may be NaN or infinite, and how far the others may be from float64."""

import math
from functools import cached_property
from types import SimpleNamespace

import torch

from tests.fuzz import inputs
from tests.fuzz.references import EPS32, Exact, Library, Rounded, Shaken, Unread
from tests.fuzz.tables import Dice

FACTOR = 3  # times eager's error
SHAKES = 6
HEADROOM = 30  # between a true gradient and the largest number of its type
OUTPUTS = ("out", "lse", "read")
FINITE, PLUS, MINUS, NAN = 1, 2, 4, 8
KINDS = {FINITE: "finite", PLUS: "+inf", MINUS: "-inf", NAN: "NaN"}


def evaluate(site, function, tensors, grads, wide=False):
    """The outputs, and the gradients as "dq" and so on."""
    leaves = {name: x.double() if wide and x.is_floating_point() else x for name, x in tensors.items()}
    leaves |= {name: leaves[name].detach().requires_grad_() for name in site.learned}
    outputs = function(**leaves)
    results = {name: out.detach() for name, out in zip(("out", "read" if site.reader_axes else "lse"), outputs)}
    if site.learned:
        live = [(out, grad.to(out.dtype)) for out, grad in zip(outputs, grads, strict=True) if out.requires_grad]
        wanted = [leaves[name] for name in site.learned]
        found = torch.autograd.grad(
            [out for out, _ in live], wanted, [grad for _, grad in live], materialize_grads=True
        )
        results |= {f"d{name}": grad for name, grad in zip(site.learned, found)}
    return results


def _kinds(x):
    return FINITE * x.isfinite() + PLUS * x.isposinf() + MINUS * x.isneginf() + NAN * x.isnan()


def _sizes(x, where):
    """The norm and the largest element."""
    x = torch.where(where & x.isfinite(), x, 0)
    return torch.stack([torch.linalg.vector_norm(x), x.abs().max()])


def _gradients_are_finite(results):
    return all(bool(x.isfinite().all()) for name, x in results.items() if name not in OUTPUTS)


def _first(where):
    return [int(n) for n in torch.unravel_index(where.flatten().byte().argmax().cpu(), where.shape)]


class Case:
    """One input of a site. `tensors` is None if the site has no place for the range's NaNs."""

    def __init__(self, site, shape, name, device, kept):
        self.site, self.kept, self.device = site, kept, device
        self.functions = site.load(F=SimpleNamespace(softmax=torch.softmax, dropout=self._dropout))
        self.tensors, self.grads, dice = inputs.draw_inputs(site, shape, name, device)
        ref = Exact(kept)
        self.truth = self._within_range(ref)
        # What is expected in place of a NaN that comes from a key which need not be read.
        self._finite, self._excused = self.tensors, {}
        spoiler, spoilt = inputs.RANGES[name][1], None
        if spoiler:
            spoilt = inputs.copied(site, self.tensors)
            spoiler(site, spoilt, ref.masked, dice)
            if all(spoilt[each].isfinite().all() for each in "kv"):
                self.tensors = None
                return
        finite_truth, is_read = self.truth, spoiler not in (None, inputs.left_out_nan)
        self._read = spoilt if is_read else self.tensors
        self.tensors = spoilt or self.tensors
        self.eager = self._eager(self._read)
        if is_read:
            self.truth = self._formula(Exact(kept), self._read)
        self._must_be_finite = _gradients_are_finite(self.eager) and _gradients_are_finite(self.truth)
        self._may_be_finite = _gradients_are_finite(self.eager) or _gradients_are_finite(self.truth)
        if spoiler is inputs.minus_infinite_key:
            # Such a key adds nothing to the gradient of a factor on the scores. Eager has 0 times infinity there.
            self._may_be_finite |= _gradients_are_finite({x: self.eager[x] for x in "qkv" if x in self.eager})
        self._allowed = {name: self._allowed_kinds(name) for name in OUTPUTS if name in self.truth}
        if is_read:
            # An infinity times a weight at the very bottom of its type may be NaN or infinite.
            flushed = self._formula(Exact(kept, 3e-7 if site.dtype == torch.float16 else 1e-36), self._read)
            for name in self._allowed:
                self._allowed[name] |= _kinds(flushed[name])
            if site.is_causal or site.kind == "flex" or shape.queries <= 32:
                self._excuse(ref.seen, finite_truth)

    def _dropout(self, p, share):
        return Exact(self.kept).dropout(p)

    def _formula(self, ref, tensors, wide=True):
        return evaluate(self.site, lambda **named: self.functions["formula"](ref, **named), tensors, self.grads, wide)

    def _eager(self, tensors):
        tensors = {name: x.contiguous() for name, x in inputs.before_writes(self.site, tensors).items()}
        if self.site.kind == "softmax":
            return evaluate(self.site, self.functions["attend"], tensors, self.grads)
        return self._formula(Library(self.kept, self.site.dtype), tensors, wide=False)

    def _within_range(self, ref):
        """The truth, after the incoming gradient is scaled down as far as it must be."""
        truth = self._formula(ref, self.tensors)
        peaks = [float(x.nan_to_num(0.0, 0.0, 0.0).abs().max()) for name, x in truth.items() if name not in OUTPUTS]
        excess = max(peaks, default=0.0) * HEADROOM / torch.finfo(self.site.dtype).max
        if excess > 1:
            self.grads = [grad * 2.0 ** -math.ceil(math.log2(excess)) for grad in self.grads]
            truth = self._formula(ref, self.tensors)
        ref.lse = None  # it holds a graph
        return truth

    def _allowed_kinds(self, name):
        eager, truth = self.eager[name], self.truth[name]
        overflows = truth.isfinite() & ~eager.isfinite()
        return _kinds(eager) | _kinds(truth) | overflows * sum(KINDS)

    def _by_output_row(self, rows):
        return (rows.transpose(1, 2) if self.site.merges_heads else rows)[..., None]

    def _excuse(self, seen, finite_truth):
        """A row that gives no weight to a spoilt key may come out as if the key were finite."""
        bad = ~(self._read["k"].isfinite().all(-1) & self._read["v"].isfinite().all(-1))
        blind = ~(seen & bad.repeat_interleave(seen.shape[1] // bad.shape[1], 1)[:, :, None]).any(-1)
        rows = {"out": self._by_output_row(blind), "lse": blind}
        # A reader's elements mix rows, so it is excused if any row is.
        rows["read"] = blind if self.site.reader_axes == "bhi" else blind.any()
        self._excused = {name: ~x.isfinite() & rows.get(name, blind.all()) for name, x in self.truth.items()}
        unread = self._formula(Unread(self.kept), self._read)
        for name, allowed in self._allowed.items():
            allowed |= self._excused[name] * _kinds(finite_truth[name]) | _kinds(unread[name])
        self.truth, self.eager = (
            self._merged(self.truth, finite_truth),
            self._merged(self.eager, self._eager(self._finite)),
        )
        self._may_be_finite = True

    def _merged(self, results, finite_results):
        return {name: torch.where(self._excused[name], finite_results[name], x) for name, x in results.items()}

    @cached_property
    def _shaken(self):
        def run(number, tensors):
            return self._formula(Shaken(self.kept, self.site.dtype, Dice(number, self.device)), tensors)

        if self._excused:
            return [self._merged(run(n, self._read), run(n, self._finite)) for n in range(SHAKES)]
        return [run(n, self._read) for n in range(SHAKES)]

    def judge(self, results):
        """By tensor, what is wrong with it."""
        problems = {}
        for name, ours in results.items():
            if problem := self._malformed(name, ours) or self._strays(name, ours) or self._inaccurate(name, ours):
                problems[name] = problem
        if not self._may_be_finite and _gradients_are_finite(results):
            problems["gradients"] = "all finite, unlike eager's"
        return problems

    def _malformed(self, name, ours):
        eager = self.eager[name]
        if (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
            return f"{ours.dtype}{list(ours.shape)}, in eager {eager.dtype}{list(eager.shape)}"

    def _strays(self, name, ours):
        if name not in OUTPUTS and not self._must_be_finite:
            return None
        wrong = (_kinds(ours) & self._allowed[name]) == 0 if name in OUTPUTS else ~ours.isfinite()
        if count := int(wrong.sum()):
            at = _first(wrong)
            got, eager = (float(x[tuple(at)]) for x in (ours, self.eager[name]))
            return f"non-finite: {count} of {ours.numel()} differ, first at {at}: {got:.4g}, in eager {eager:.4g}"

    def _inaccurate(self, name, ours):
        truth, eager = self.truth[name], self.eager[name]
        compared = ours.isfinite() & truth.isfinite()
        if name not in OUTPUTS:
            compared &= eager.isfinite()
        error, eagers, size = (_sizes(x, compared) for x in (ours - truth, eager - truth, truth))
        # One rounding of the result, or in float32 the error of exponentials and long sums; and underflow.
        info = torch.finfo(ours.dtype)
        floor = size.new_tensor([max(info.eps / 2, 24 * EPS32), max(info.eps, 64 * EPS32)])
        grain = info.tiny * (info.eps if ours.dtype == torch.float16 else 16)
        limit = FACTOR * eagers + floor * size + grain * size.new_tensor([math.sqrt(ours.numel()), 1])
        if (error <= limit).all():
            return None
        limit += FACTOR * torch.stack([_sizes(each[name] - truth, compared) for each in self._shaken]).amax(0)
        if (error <= limit).all():
            return None
        rounded = self._formula(Rounded(self.kept, self.site.dtype), self._read)[name]
        if rounded[compared].isfinite().all() and (_sizes(ours - rounded, compared) <= limit).all():
            return None
        worse = int((error / limit).argmax())
        unit = float(size[worse]) or 1.0
        error, eagers, limit = (float(x[worse]) / unit for x in (error, eagers, limit))
        gaps = torch.where(compared, ours - truth, 0).abs()
        at = _first(gaps == gaps.max())
        return (
            f"{('norm', 'max')[worse]} error {error:.3g} (eager {eagers:.3g}, limit {limit:.3g}), "
            f"worst at {at}: {float(ours[tuple(at)]):.5g} for {float(truth[tuple(at)]):.5g}"
        )
