"""Runs a description through the kernels and through plain torch."""

import math
from dataclasses import dataclass, field, replace

import torch

from inductor_ext import lowerings
from inductor_ext.ir import KEY, PROB, QUERY, SCORE, Attention, AuxTensor, Expr, Operand, batch_axis
from inductor_ext.ir.dropout import keep_mask
from inductor_ext.ir.expr import FLOAT, apply, const, index, load
from inductor_ext.ir.expr.interpret import evaluate, positions
from inductor_ext.ir.peaks import PEAKS
from inductor_ext.lowerings import Call, Kernels, Options, Placement
from inductor_ext.lowerings.analysis.score import analyse
from inductor_ext.lowerings.device import Device, device_of
from inductor_ext.lowerings.executor import BoundPlan, CompiledPlan
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.shapes import Shapes

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ROW, COL, B0, B1, B2 = index(QUERY), index(KEY), *(index(batch_axis(n)) for n in range(3))
# The error allowed even where eager has none, as a share of the largest true value.
FLOORS = {FP32: 2e-6, FP16: 1e-3, BF16: 8e-3}
LIBRARIES = {"cudnn": "CUDNN_ATTENTION", "flash": "FLASH_ATTENTION"}
# Cards that kernels are compiled for without being there.
CARDS = {
    capability: Device(torch.device("cpu"), f"sm_{capability}", capability, num_sms, kib * 1024)
    for capability, num_sms, kib in [(80, 108, 163), (86, 82, 99), (90, 132, 227), (100, 148, 227)]
}


class Ops:
    """`op.add(x, 1.0)`: any operator, with numbers for constants."""

    def __getattr__(self, name):
        return lambda *args: apply(name.rstrip("_"), *(x if isinstance(x, Expr) else const(x) for x in args))


op = Ops()


def to_float(x):
    return Expr("cast", FLOAT, (x,))


def absorb(x, dtype):
    return x if dtype == FP32 else Expr("round_if_masked", FLOAT, (x,), dtype)


def call_on(named, batch=(), lengths=(16, 16), params=()):
    """A call on these tensors, and their list."""
    tensors = list(named.values())
    views = {name: Placement.whole(tensors, base) for base, name in enumerate(named)}
    return Call(batch, *lengths, params, views, tensors[0].device), tensors


def shapes_of(named, loads=None):
    call, _ = call_on(named)
    return Shapes(call, device_of(call.device), loads or {})


def run_alone(plan, named):
    """Runs a plan that belongs to no site."""
    call, tensors = call_on(named)
    BoundPlan(CompiledPlan(plan, device_of(call.device)), call, len(tensors))(tensors)


@dataclass
class Site:
    """Operands, and the expressions over them. `read` captures a tensor."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    score: Expr = SCORE
    aux: list = field(default_factory=list)
    params: tuple = ()
    options: dict = field(default_factory=dict)
    has_peaks: bool = True

    @classmethod
    def random(cls, device, batch=(1, 2), queries=40, keys=None, width=16, dtype=FP32, kv_batch=None, value_width=None):
        keys, kv_batch = queries if keys is None else keys, batch if kv_batch is None else kv_batch
        shapes = [(*batch, queries, width), (*kv_batch, keys, width), (*kv_batch, keys, value_width or width)]
        operands = (torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes)
        return cls(*operands, op.mul(SCORE, 1 / math.sqrt(width)))

    @property
    def batch(self):
        return tuple(torch.broadcast_shapes(*(x.shape[:-2] for x in (self.query, self.key, self.value))))

    @property
    def lengths(self):
        return self.query.shape[-2], self.key.shape[-2]

    @property
    def tensors(self):
        named = {"query": self.query, "key": self.key, "value": self.value}
        return {**named, **{f"t{slot}": tensor for slot, tensor in enumerate(self.aux)}}

    def read(self, tensor, *indices):
        self.aux.append(tensor)
        return load(len(self.aux) - 1, tensor.dtype, *indices)

    def learned(self, shape, *indices, dtype=None):
        tensor = torch.randn(shape, device=self.query.device, dtype=dtype or self.query.dtype, requires_grad=True)
        return self.read(tensor, *indices)

    def frozen(self):
        q, k, v, *captured = (tensor.detach() for tensor in self.tensors.values())
        return replace(self, query=q, key=k, value=v, aux=captured)

    def describe(self):
        def operand(x):
            spans = tuple(size == whole for size, whole in zip(x.shape[:-2], self.batch, strict=True))
            return Operand(x.dtype, x.shape[-1], spans, x.requires_grad)

        captured = tuple(AuxTensor(x.dtype, x.dim(), x.requires_grad) for x in self.aux)
        operands = map(operand, (self.query, self.key, self.value))
        return Attention(*operands, self.score, aux=captured, params=len(self.params), **self.options)

    def call(self, named):
        return call_on(named, self.batch, self.lengths, tuple(self.params))

    def block_mask(self, classified=True):
        mask = lowerings.mask_of(self.describe())
        found = self.query.new_empty(lowerings.block_mask_size(mask, self.batch, *self.lengths), dtype=torch.int32)
        if classified:
            call, tensors = self.call(
                {**{f"T{n}": self.aux[slot] for n, slot in enumerate(mask.slots)}, "BLOCK_MASK": found}
            )
            lowerings.bind_block_mask(mask, call, tensors)[0](tensors)
        return found

    def inputs(self, classified=True):
        attention = self.describe()
        named = {"Q": self.query, "K": self.key, "V": self.value, **{f"T{n}": x for n, x in enumerate(self.aux)}}
        if attention.dropout:
            named["SEED"] = torch.full((1,), 1234567890123, device=self.query.device)
        if lowerings.mask_of(attention):
            named["BLOCK_MASK"] = self.block_mask(classified)
        return named

    def outputs(self):
        """Filled with NaN, so that an element which nothing writes is noticed."""
        attention, rows = self.describe(), (*self.batch, self.lengths[0])
        layouts = {"OUT": ((*rows, self.value.shape[-1]), self.value.dtype)}
        if attention.needs_grad:
            layouts.update(zip(lowerings.SAVED, lowerings.saved_shapes(attention, self.batch, rows[-1]), strict=True))
        if attention.returns_lse:
            layouts.update(LSE=(rows, FP32), TOP=(rows, FP32))
        made = {name: self.value.new_full(shape, math.nan, dtype=dtype) for name, (shape, dtype) in layouts.items()}
        return made | ({"PEAKS": self.value.new_full(PEAKS[0], -math.inf, dtype=FP32)} if self.has_peaks else {})

    def cotangents(self):
        generator = torch.Generator(self.query.device).manual_seed(1)
        shape = (*self.batch, self.lengths[0], self.value.shape[-1])
        out, lse = (torch.randn(size, generator=generator, device=self.query.device) for size in (shape, shape[:-1]))
        return out.to(self.value.dtype), lse if self.options.get("returns_lse") else None

    def gradients(self):
        names = ["DQ", "DK", "DV", *(f"DT{slot}" for slot in range(len(self.aux)))]
        named = {name: x for name, x in zip(("DO", "DLSE"), self.cotangents(), strict=True) if x is not None}
        wanted = ((name, x) for name, x in zip(names, self.tensors.values(), strict=True) if x.requires_grad)
        return named | {name: torch.full_like(x, math.nan) for name, x in wanted}

    def problem(self, direction, device=None, **options):
        """For planning only: nothing has filled its tensors."""
        outputs = self.outputs() if direction == "forward" else saved_of(self.outputs()) | self.gradients()
        call, _ = self.call(self.inputs(classified=False) | outputs)
        return Problem(analyse(self.describe()), direction, call, device or device_of(call.device), Options(**options))

    def tiles(self):
        return Kernels(self.describe(), Options()).tiles(*self.call(self.inputs()))


def saved_of(outputs):
    return {name: outputs[name] for name in lowerings.SAVED}


class Driver:
    """Runs sites on one backend's kernels, on one library's, or with `only=None` on the tuner's pick."""

    def __init__(self, only="triton", exact=False, may_borrow=False, **options):
        self.only, self.exact, self.may_borrow, self.options = only, exact, may_borrow, options
        self.latest = {}  # by direction, the lowering

    def _kernels(self, direction, attention):
        options = Options(backend=self.only, **self.options)
        if self.only in LIBRARIES:
            attention = replace(attention, backends=(LIBRARIES[self.only],))
            has_no_forward = direction == "forward" and attention.needs_grad
            options = replace(options, library=True, backend="triton" if has_no_forward else "library")
        return Kernels(attention, options, self.exact)

    def run(self, direction, site, named):
        call, tensors = site.call(named)
        kernels = self._kernels(direction, site.describe())
        run, self.latest[direction] = kernels.bind(direction, call, tensors, self.may_borrow)
        run(tensors)

    def chosen(self):
        """By part, the kernel's name."""
        return {each.part: each.name for lowering in self.latest.values() for each in lowering.timings if each.chosen}


def fused(site, driver=None, **options):
    """The output and the gradients from the kernels, by name."""
    driver, inputs, outputs, gradients = driver or Driver(**options), site.inputs(), site.outputs(), {}
    driver.run("forward", site, inputs | outputs)
    if site.describe().needs_grad:
        gradients = site.gradients()
        driver.run("backward", site, inputs | saved_of(outputs) | gradients)
    names = {"OUT": "out", "LSE": "lse", "TOP": "row_max", "DQ": "query", "DK": "key", "DV": "value"}
    names.update({f"DT{slot}": f"t{slot}" for slot in range(len(site.aux))})
    return {names[name]: tensor for name, tensor in (outputs | gradients).items() if name in names}


def plain(site, exact):
    """The same from torch and autograd: in float64, or rounding where eager attention in the operands' type does."""
    attention, device, wide = site.describe(), site.query.device, torch.float64 if exact else FP32
    leaves = {
        name: (x.detach().double() if exact and x.is_floating_point() else x.detach()).requires_grad_(x.requires_grad)
        for name, x in site.tensors.items()
    }
    q, k, v, *captured = leaves.values()
    rows, cols = (torch.arange(length, device=device) for length in site.lengths)
    names, shape = positions(site.batch, rows, cols, site.params), (*site.batch, *site.lengths)
    names["score"] = (q @ k.transpose(-1, -2)).to(wide)
    logits = evaluate(attention.score_mod, names, captured, device, wide).expand(shape)
    if attention.sink is not None:
        sink = evaluate(attention.sink, names, captured, device, wide)
        logits = torch.cat([logits, sink.expand(*shape[:-1], 1)], -1)
    dead = (logits == -math.inf).all(-1, keepdim=True) & attention.zero_dead_rows
    safe = logits.masked_fill(dead, 0.0)
    names["prob"] = safe.softmax(-1).masked_fill(dead, 0.0)[..., : len(cols)]
    weights = (
        names["prob"] if attention.prob_mod == PROB else evaluate(attention.prob_mod, names, captured, device, wide)
    )
    if rate := attention.dropout:
        flat = torch.arange(math.prod(site.batch), device=device).view(*site.batch, 1, 1)
        keep = keep_mask(site.inputs(classified=False)["SEED"], rate, flat, rows[:, None], cols)
        weights = weights * keep * (1 / (1 - rate) if rate < 1 else 0.0)
    found = {"out": weights.to(v.dtype) @ v}
    if attention.returns_lse:
        found["lse"] = safe.logsumexp(-1).masked_fill(dead[..., 0], -math.inf)
    if wanted := {name: x for name, x in leaves.items() if x.requires_grad}:
        cotangents = [g.to(x.dtype) for g, x in zip(site.cotangents(), found.values(), strict=False)]
        grads = torch.autograd.grad(list(found.values()), list(wanted.values()), cotangents, materialize_grads=True)
        found.update(zip(wanted, grads, strict=True))
    if attention.returns_lse:
        found["row_max"] = logits.amax(-1)
    return {name: x.detach() for name, x in found.items()}


def use_tiles(monkeypatch, outer, inner):
    """Makes every pass take one tile shape."""
    from inductor_ext.lowerings.backends.portable import aux_grads, backward, configs, forward

    for module in (forward, backward, aux_grads, configs):
        monkeypatch.setattr(module, "tilings", lambda problem, name, length: [configs.Tiling(outer, inner, 4, 2)])
    lowerings.clear_caches()


def error(got, want):
    """The largest error over the finite true values, as a share of the largest of them."""
    finite = want.isfinite()
    if not finite.any():
        return 0.0
    return ((got.double() - want)[finite].abs().max() / (want[finite].abs().max().item() or 1.0)).item()


def check(site, **options):
    """At most twice eager's error against float64 plus a rounding floor, and the same NaNs and infinities."""
    got, want, eager = fused(site, **options), plain(site, exact=True), plain(site, exact=False)
    assert got.keys() == want.keys()
    floor = max(FLOORS[x.dtype] for x in (site.query, site.value))
    for name in want:
        for test in (torch.isnan, torch.isposinf, torch.isneginf):
            assert torch.equal(test(got[name]), test(want[name])), f"{name}: {test.__name__} differs"
        ours, eagers = error(got[name], want[name]), error(eager[name], want[name])
        # A few numbers that each sum over all rows: cancellation shrinks them, but not their rounding errors.
        terms = math.sqrt(site.lengths[0]) if name[0] == "t" and want[name].numel() < 8 else 1
        assert ours <= 2 * eagers + floor * terms, f"{name}: error {ours:.2e}, eager's {eagers:.2e}"
    return got
