"""Draws a site from one integer: the source that a user would write, and the same thing spelled out as a formula."""

import linecache
import math
import random
import re
from dataclasses import dataclass, field

import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.varlen import varlen_attn

from tests.fuzz import calls, mods, readers, tables
from tests.fuzz.shapes import LAYOUTS, draw_shapes, pick, with_length
from tests.fuzz.terms import Terms

DTYPES = {torch.bfloat16: 6, torch.float16: 2.5, torch.float32: 1.5}
WIDTHS = {64: 8, 128: 5, 32: 3, 16: 2, 8: 0.5, 40: 0.7, 80: 1, 96: 1, 192: 0.5, 256: 1, 20: 0.5, 33: 0.4, 100: 0.3}
# Free draws seldom reach the kernels that suit one kind of site, so a share of the seeds is held to such a kind. Each
# has the method of `Terms` that draws its mask, and the range of its length on a card and in the interpreter.
FOCUS_SHARE = 0.16
FOCI = {
    "grid": (Terms.grid, (300, 1500), (260, 380)),
    "keys": (Terms.padding, (300, 1500), (140, 380)),
    "frames": (Terms.frames, (300, 1500), (140, 380)),
    "few_tokens": (Terms.condition, (16, 32), (16, 32)),
}
FOCUSED_PARTS = ("mask", "softcap", "temperature")
DEFINITIONS = {
    "b": "b = torch.arange(q.shape[0], device=q.device)[:, None, None, None]",
    "h": "h = torch.arange(q.shape[1], device=q.device)[:, None, None]",
    "i": "i = torch.arange(q.shape[2], device=q.device)[:, None]",
    "j": "j = torch.arange(k.shape[2], device=q.device)",
    "n": "n = q.shape[2]",
    "m": "m = k.shape[2]",
}
ASSIGNMENTS = (
    "s[:, :, -1] *= 0.5",
    "s[-1, :, :, 2:] = -3.0",
    "s.mT[..., 1:, :-1].sub_(1.5)",
    "s[..., [0, -1]] = -2.0",
    "s[..., : min(n, m), : min(n, m)].diagonal(0, -2, -1).fill_(-4.0)",
)


@dataclass
class Site:
    seed: int
    kind: str  # "softmax", "sdpa" or "flex"
    dtype: torch.dtype
    widths: tuple[int, int]  # of keys and of values
    shapes: list
    layouts: dict[str, str]
    learned: list[str]  # the arguments that need a gradient
    flags: set[str]  # of "max_autotune", "exact", "deterministic" and "default_guard"
    extras: dict = field(default_factory=dict)
    parts: list[str] = field(default_factory=list)  # what may be dropped to shrink it
    source: str = ""  # defines `attend`, and for a BlockMask `make_blocks`
    formula: str = ""  # defines `formula`, which leaves each step that rounds to its argument `ref`
    dropout: float = 0.0
    block_size: int = 0
    is_causal: bool = False
    merges_heads: bool = False
    focus: str = ""  # a key of `FOCI`
    reader_axes: str = ""  # those of the output that a reader of the scores or weights gives

    def load(self, **names):
        """The functions by name. Each load has code objects of its own."""
        text, path = f"{self.source}\n\n{self.formula}", f"<site {self.seed}>"
        linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
        scope = {"__name__": __name__, "math": math, "torch": torch, "F": torch.nn.functional, "flex": flex}
        scope |= {"varlen_attn": varlen_attn, **names}
        exec(compile(text, path, "exec"), scope)
        return scope


def _uses(name, text):
    return bool(re.search(rf"(?<![\w.]){name}\b", text))


def _function(name, arguments, lines, defines="bhijnm"):
    start = [DEFINITIONS[each] for each in defines if _uses(each, "\n".join(lines))]
    return f"def {name}({', '.join(arguments)}):\n" + "".join(f"    {line}\n" for line in start + lines)


class _Writer:
    """Each optional part has dice of its own, so dropping one leaves the others as they were."""

    def __init__(self, site, dropped, is_plain):
        self.site, self.dropped, self.is_plain = site, dropped, is_plain
        self.terms = Terms(site.shapes[0], site.dtype, site.kind == "flex", bool(site.learned))
        self.user, self.formula, self.make_blocks = [], [], []
        self.rng = random.Random(f"{site.seed} spelling")
        self.scale = pick(self.rng, {site.widths[0] ** -0.5: 6, 0.125: 1, 0.3: 1})
        self.group = site.shapes[0].heads // site.shapes[0].key_heads

    def part(self, name, chance):
        """Its dice, if the site has this part."""
        rng = random.Random(f"{self.site.seed} {name}")
        if rng.random() >= chance or name in self.dropped or (self.is_plain and name != "causal"):
            return None
        if self.site.focus and name not in FOCUSED_PARTS:
            return None
        self.site.parts.append(name)
        return rng

    def both(self, line, formula=None):
        self.user.append(line)
        self.formula.append(formula or line)

    def start_formula(self):
        if self.group > 1:
            self.formula.append(f"k, v = (x.repeat_interleave({self.group}, 1) for x in (k, v))")
        self.formula.append(f"s = ref.scores(q, k) * {self.scale!r}")

    def changes(self):
        """Pairs of the user's expression for the new score and the formula's."""
        if rng := self.part("temperature", 0.07):
            yield (f"s * {self.terms.temperature(rng)}",) * 2
        if rng := self.part("softcap", 0.15):
            cap = rng.choice([5.0, 30.0, 50.0])
            yield f"{cap} * torch.tanh(s / {cap})", f"{cap} * ref.tanh(s / {cap})"
        for name, chance in (("bias", 0.3), ("second_bias", 0.04)):
            if rng := self.part(name, chance):
                yield (f"s + {self.terms.bias(rng)}",) * 2
        if rng := self.part("row_tables", 0.05):
            yield (f"s + {self.terms.row_tables(rng)}",) * 2

    def conditions(self):
        if self.site.focus:
            if rng := self.part("mask", 1):
                yield rng, FOCI[self.site.focus][0](self.terms, rng)
            return
        if rng := self.part("causal", 0.5 if self.is_plain else 0.2):
            yield rng, "j <= i" if self.is_plain else self.terms.band(rng)
        if rng := self.part("mask", 0.7):
            text = self.terms.condition(rng)
            # A row with no key makes most gradients NaN, and then little is compared.
            yield rng, f"({text}) | {rng.choice(['(j == 0)', '(i == j)'])}" if rng.random() < 0.35 else text
        if rng := self.part("padding", 0.4 if self.site.kind == "flex" else 0.15):
            yield rng, self.terms.padding(rng)

    def dropout(self):
        if rng := self.part("dropout", 0.1):
            self.site.dropout = rng.choice([0.1, 0.5])
        return self.site.dropout

    def _mask_by_hand(self, rng, dtype):
        fill = pick(rng, {name: 2 if "inf" in name else 1 for name in tables.fills(dtype)})
        forms = [f"s.masked_fill(~keep, {fill})"] * 2 + [f"torch.where(keep, s, {fill})"]
        forms.append(f"s + torch.where(keep, 0.0, {fill}).to({dtype})")
        if fill != "-math.inf":
            forms.append(f"s + (1.0 - keep.to({dtype})) * {fill}")
        text = rng.choice(forms)
        exact = f"ref.absorbed({text}, {dtype})"
        # A fill replaces the score, and so swallows none.
        self.both(f"s = {text}", f"s = {exact}" if text.startswith("s + ") else f"s = torch.where(keep, s, {exact})")

    def softmax(self):
        site, rng, terms, scale = self.site, self.rng, self.terms, self.scale
        if self.group > 1:
            repeat = f"x.repeat_interleave({self.group}, 1)"
            expand = f"x[:, :, None].expand(-1, -1, {self.group}, -1, -1).flatten(1, 2)"
            self.user.append(f"k, v = ({rng.choice([repeat, expand])} for x in (k, v))")
        products = [f"q @ k.mT * {scale!r}", f"q @ k.transpose(-2, -1) / {1 / scale!r}", f"(q * {scale!r}) @ k.mT"]
        self.user.append("s = " + rng.choice([*products, f"torch.einsum('bhid,bhjd->bhij', q, k) * {scale!r}"]))
        self.start_formula()
        dtype = torch.float32 if rng.random() < 0.25 else site.dtype
        if dtype != site.dtype:
            self.user.append("s = s.float()")
        for user, formula in self.changes():
            self.both(f"s = {user}", f"s = {formula}")
        if dice := self.part("assignment", 0.06):
            self._assign(dice)
        for dice, text in self.conditions():
            self.both(f"keep = {text}")
            self._mask_by_hand(dice, dtype)
        for name, chance, draw in (("additive", 0.12, terms.stored_additive), ("late_bias", 0.04, terms.bias)):
            if dice := self.part(name, chance):
                text = f"s + {draw(dice)}"
                self.both(f"s = {text}", f"s = ref.absorbed({text}, {dtype})")
        if dice := self.part("sinks", 0.1):
            name = terms.weights(dice, "sinks", lambda dice, shape: 2 * dice.normal(shape.heads))
            self.both(f"sink = {name}[:, None, None].expand(*s.shape[:-1], 1).to(s.dtype)")
            self.both("p = torch.cat([s, sink], -1).softmax(-1)[..., :-1].to(v.dtype)", "p = ref.softmax(s, sink)")
        else:
            spelling = rng.choice(["s.softmax(-1)", "F.softmax(s, dim=-1, dtype=torch.float32)"])
            self.both(f"p = {spelling}.to(v.dtype)", "p = ref.softmax(s)")
        # With few queries a masked NaN key need not be read, and here eager's NaN would not show.
        if all(shape.queries > 32 for shape in site.shapes) and self.part("nan_to_num", 0.1):
            self.both("p = p.nan_to_num()")
        if self.dropout():
            self.both(f"p = F.dropout(p, {site.dropout})", "p = ref.dropout(p)")
        if dice := self.part("gate", 0.08):
            self.both(f"p = p * {terms.gate(dice)}")
        self.both("out = p @ v", "out = ref.mix(p, v)")
        if (dice := self.part("reader", 0.2)) and (reader := readers.draw(dice, site)):
            user, formula, site.reader_axes = reader
            self.both(f"read = {user}", f"read = {formula or user}")

    def _assign(self, rng):
        bias, (rows, keys) = self.terms.bias(rng), (rng.choice(["1:", ":", "2:-1", ":-3"]) for _ in range(2))
        self.both(f"added = ({bias}).expand(s.shape)[..., {rows}, {keys}]")
        self.formula.append("s = s.clone()")
        part = f"s[..., {rows}, {keys}]"
        self.both(rng.choice([f"{part} += added", f"{part} = {part} + added"]))
        if dice := self.part("second_assignment", 0.6):
            self.both(dice.choice(ASSIGNMENTS))

    def sdpa(self):
        site, options = self.site, [f"scale={self.scale!r}", *["enable_gqa=True"] * (self.group > 1)]
        self.start_formula()
        if (dice := self.part("other_call", 0.45)) and (call := calls.draw(dice, site, self.terms, self.scale)):
            site.is_causal = True  # none of them need read the keys that it hides
            self.user += call[0]
            self.formula.append(f"out = ref.mix(ref.softmax(s + torch.where({call[1]}, 0.0, -math.inf), safe=True), v)")
            return
        if self.rng.random() < 0.3 or self.is_plain:
            if self.part("causal", 0.7):
                site.is_causal = True
                options.append("is_causal=True")
                self.formula.append("s = s + torch.where(j <= i, 0.0, -math.inf)")
        elif self._sdpa_mask():
            options.append("attn_mask=mask")
        if self.dropout():
            options.append(f"dropout_p={site.dropout}")
        self.user.append(f"out = F.scaled_dot_product_attention(q, k, v, {', '.join(options)})")
        self.formula.append("out = ref.mix(ref.dropout(ref.softmax(s, safe=True)), v)")

    def _sdpa_mask(self):
        dtype, added = self.site.dtype, []
        keep = " & ".join(f"({text})" for _, text in self.conditions())
        for name, chance, draw in (("bias", 0.3, self.terms.bias), ("additive", 0.2, self.terms.stored_additive)):
            if rng := self.part(name, chance):
                added.append(draw(rng))
        if not (keep or added):
            return False
        fill = self.rng.choice(list(tables.fills(dtype)))
        if not added and self.rng.random() < 0.7:
            self.both(f"mask = {keep}")
            self.formula.append("s = s + torch.where(mask, 0.0, -math.inf)")  # eager adds a boolean mask too
        else:
            # One term only: the sum of a bias and a large mask would be rounded to the operands' type.
            text = f"torch.where({keep}, {added[0] if added else 0.0}, {fill})" if keep else added[-1]
            self.user.append(f"mask = ({text}).to(q.dtype)")
            self.formula.append(f"s = ref.absorbed(s + ref.absorbed({text}, {dtype}), torch.float32)")
        self.user.append("mask = mask.expand(*q.shape[:-1], m)")
        return True

    def flex(self):
        site, options = self.site, [f"scale={self.scale!r}", *["enable_gqa=True"] * (self.group > 1)]
        self.start_formula()
        if changes := list(self.changes()):
            self.user += ["def score_mod(s, b, h, i, j):", *(f"    s = {text}" for text, _ in changes), "    return s"]
            self.formula += [f"s = {text}" for _, text in changes]
            options.append("score_mod=score_mod")
        if keep := " & ".join(f"({text})" for _, text in self.conditions()):
            site.block_size = self.rng.choice([128, 64])
            spans = ", ".join(f"q.shape[{n}]" if _uses(axis, keep) else "None" for n, axis in enumerate("bh"))
            lines = ["def mask_mod(b, h, i, j):", f"    return {keep}"]
            lines.append(f"return flex.create_block_mask(mask_mod, {spans}, n, m, q.device, {site.block_size})")
            self.make_blocks = lines
            self.formula.append(f"s = torch.where({keep}, s, -math.inf)")
            options.append("block_mask=blocks")
        self.formula.append("out = ref.mix(ref.softmax(s, safe=True), v)")
        results = "out"
        if self.part("lse", 0.3):
            results = "out, aux"
            options.append("return_aux=flex.AuxRequest(lse=True)")
        elif self.part("max_scores", 0.15):
            results, site.reader_axes = "out, aux", "bhi"
            options.append("return_aux=flex.AuxRequest(max_scores=True)")
        self.user.append(f"{results} = flex.flex_attention(q, k, v, {', '.join(options)})")
        if site.reader_axes:
            self.both("read = aux.max_scores.detach()", "read = s.detach().amax(-1)")
        if "lse" in site.parts and site.learned != ["v"] and self.part("lse_alone", 0.3):
            spread = "[..., None].expand(out.shape).to(v.dtype)"
            self.both(f"out = aux.lse.sigmoid(){spread}", f"out = ref.lse.sigmoid(){spread}")

    def write(self):
        site = self.site
        if rng := self.part("query_mod", 0.25):
            for line in mods.of_query(self.terms, rng, site.widths[0]):
                self.both(line)
            self.formula.append("q = ref.operand(q)")
        is_decoding = not site.learned and all(each.queries <= min(32, each.keys) for each in site.shapes)
        if is_decoding and self.part("cache_write", 0.4):
            for name, width in zip("kv", site.widths):
                self.both(*mods.cache_write(self.terms, name, width))
        elif not site.learned and (rng := self.part("key_mod", 0.5 if site.widths[0] > 128 else 0.2)):
            self.both(mods.of_keys(self.terms, rng, site.widths[0]))
        getattr(self, site.kind)()
        if rng := self.part("output_mod", 0.15):
            self.both(mods.of_output(self.terms, rng, site.widths[1]))
        if self.part("merged_heads", 0.25):
            site.merges_heads = True
            self.both("out = out.transpose(1, 2).contiguous()")
        if "lse" in site.parts:
            self.both("return out, aux.lse", "return out, ref.lse")
        else:
            self.both("return out, read" if site.reader_axes else "return (out,)")
        # Torch cannot export these or differentiate what it makes of them, and it has no graph for flex.
        if site.kind != "flex" and not {"other_call", "cache_write", "assignment"} & set(site.parts):
            self.part("exported", 0.06)
        self.part("all_blocks", 0.08)  # as a tiny site computes them
        text = "\n".join(self.formula)
        site.extras = {name: extra for name, extra in self.terms.extras.items() if _uses(name, text)}
        site.learned += [name for name, extra in site.extras.items() if extra.learned]
        names = ["q", "k", "v", *site.extras]
        arguments = names + ["blocks"] * bool(site.block_size)
        site.source = _function("attend", arguments, self.user, "nm" if site.kind == "flex" else "bhijnm")
        if site.block_size:
            site.source = _function("make_blocks", names, self.make_blocks, "nm") + "\n" + site.source
        site.formula = _function("formula", ["ref", *names], self.formula)


def _draw_focused(rng, seed, large):
    focus, width = (
        pick(rng, {"grid": 2, "keys": 2, "frames": 1, "few_tokens": 1}),
        rng.choice([32, 64, 72, 80, 96, 128]),
    )
    length = rng.randint(*FOCI[focus][1 if large else 2])
    shapes = [with_length(draw_shapes(rng, width, large)[0], length, width, large)]
    dtype, layouts = pick(rng, {torch.bfloat16: 2, torch.float16: 1}), dict.fromkeys("qkv", pick(rng, LAYOUTS))
    learned = list(pick(rng, {"": 1, "qkv": 3}))
    return Site(seed, "softmax", dtype, (width, width), shapes, layouts, learned, set(), focus=focus)


def draw(seed, large, dropped=()):
    """`large` sizes are for a card, and the others for the interpreter."""
    if (rng := random.Random(f"{seed} focus")).random() < FOCUS_SHARE:
        _Writer(site := _draw_focused(rng, seed, large), dropped, is_plain=False).write()
        return site
    rng = random.Random(seed)
    kind, dtype, width = pick(rng, {"softmax": 7, "sdpa": 1.3, "flex": 1.7}), pick(rng, DTYPES), pick(rng, WIDTHS)
    widths = width, pick(rng, WIDTHS) if rng.random() < 0.15 else width
    layouts = dict.fromkeys("qkv", pick(rng, LAYOUTS))
    if rng.random() < 0.25:
        layouts[rng.choice("qkv")] = pick(rng, LAYOUTS)
    learned = list(pick(rng, {"": 60, "qkv": 34, "q": 1.5, "kv": 2, "v": 1, "qk": 1.5}))
    flags = {pick(rng, {"": 84, "max_autotune": 9, "exact": 7 * (dtype != torch.float32)})} - {""}
    if learned:
        flags |= {name for name, chance in (("default_guard", 0.7), ("deterministic", 0.1)) if rng.random() < chance}
    # Only plain and causal attention reach the libraries, whose backward is offered under max-autotune.
    is_plain = rng.random() < (0.4 + 0.2 * bool(learned) if "max_autotune" in flags else 0.07)
    site = Site(seed, kind, dtype, widths, draw_shapes(rng, max(widths), large), layouts, learned, flags)
    _Writer(site, dropped, is_plain).write()
    return site
