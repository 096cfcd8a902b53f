"""Draws the text of masks and score changes, over the indices b, h, i and j and the lengths n and m."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.fuzz import tables
from tests.fuzz.shapes import pick


@dataclass(frozen=True)
class Extra:
    """A tensor argument beside the operands."""

    make: Callable  # of the dice and the shape
    learned: bool = False


class Terms:
    """Collects the tensors that the drawn text reads. With `indexed`, as in flex, nothing is sliced."""

    def __init__(self, shape, dtype, indexed, training):
        self.shape, self.dtype, self.indexed, self.training = shape, dtype, indexed, training
        self.extras = {}

    def add(self, name, make, learned=False):
        name = next(each for each in (name, *(f"{name}{n}" for n in range(2, 99))) if each not in self.extras)
        self.extras[name] = Extra(make, learned)
        return name

    def read(self, rng, name, axes):
        if self.indexed or (len(axes) < 3 and axes != "ij" and rng.random() < 0.25):
            return f"{name}[{', '.join(axes)}]"
        slices = [":" if axis in axes else "None" for axis in "bhij"["bhij".index(axes[0]) :]]
        return f"{name}[{', '.join(slices)}]" if "None" in slices else name

    def weights(self, rng, name, make):
        dtype = self.dtype
        return self.add(name, lambda dice, shape: make(dice, shape).to(dtype), self.training and rng.random() < 0.7)

    # Conditions, true where a key is kept.

    def condition(self, rng, depth=1):
        if depth and rng.random() < 0.35:
            left, right = (self.condition(rng, depth - 1) for _ in range(2))
            return rng.choice(["({}) & ({})", "({}) | ({})", "({}) | ({})", "({}) & ~({})"]).format(left, right)
        forms = {self.band: 3, self.arithmetic: 5, self.neighbourhood: 3, self.lookup: 3, self.padding: 1}
        return pick(rng, {**forms, self.stored: 1.5})(rng)

    def _span(self, rng):
        reach = max(self.shape.keys // rng.choice([2, 4, 8]), 2)
        return rng.choice([rng.randint(1, reach), rng.randint(1, reach), min(rng.choice([64, 127, 128, 256]), reach)])

    def _query(self, rng):
        """Fewer queries than keys are mostly the last ones. With `m - n`, each shape would have its own kernels."""
        offset = self.shape.keys - self.shape.queries
        return f"(i + {offset})" if offset > 0 and rng.random() < 0.7 else "i"

    def band(self, rng):
        i, span = self._query(rng), self._span(rng)
        forms = [f"j <= {i}", f"{i} >= j", f"j < {i}", f"j >= {i} - {span}", f"({i} - j).abs() <= {span}"]
        return rng.choice([*forms, f"(j <= {i}) & ({i} - j < {span})"])

    def neighbourhood(self, rng, ranks=(1, 2, 2, 3, 3)):
        """Positions are the cells of a grid with one to three axes."""
        i, stride, parts, axes = self._query(rng), 1, [], rng.choice(ranks)
        typical = max(2, round(self.shape.keys ** (1 / axes)))
        for axis in range(axes):
            side = rng.choice([typical, rng.randint(2, 2 * typical), 1 << typical.bit_length()])
            cell = "{}" + (f" // {stride}" if stride > 1 else "") + (f" % {side}" if axis < axes - 1 else "")
            here, radius = cell.format(i), rng.randint(0, max(1, typical // 5))
            if rng.random() < 0.2:  # the window stays inside the grid
                here = f"({here}).clamp({radius}, {max(radius, side - 1 - radius)})"
            parts.append(f"(({here} - {cell.format('j')}).abs() <= {radius})")
            stride *= side
        return " & ".join(reversed(parts))

    def grid(self, rng):
        if rng.random() < 0.7:
            return self.neighbourhood(rng, ranks=(2, 3))
        side = rng.randint(9, 50)
        return f"torch.maximum((i // {side} - j // {side}).abs(), (i % {side} - j % {side}).abs()) <= {side // 6}"

    def frames(self, rng):
        """Causal by frame, as in video models."""
        size = self._span(rng)
        return f"(j // {size} <= i // {size})" + f" & (i // {size} - j // {size} < 3)" * (rng.random() < 0.4)

    def _step(self, rng):
        """One operation on an integer."""
        size = rng.choice([self._span(rng), rng.choice([2, 3, 7, 16, 32, 64, 100, 128])])
        steps = {f"({{}} // {size})": 4, f"({{}} % {size})": 3, f"({{}} - {size})": 2, f"({{}} + {size})": 1}
        steps |= {"(-{})": 1.5, "{}.abs()": 2, f"({{}} * {rng.choice([2, 3, -2])})": 1, f"({size} - {{}})": 1}
        steps |= {f"{{}}.clamp(max={size})": 0.7, f"{{}}.clamp(min={size})": 0.7, f"({{}} // -{size})": 0.3}
        steps |= {f"torch.div({{}}, {size}, rounding_mode='trunc')": 0.4, f"torch.fmod({{}}, {size})": 0.4}
        return pick(rng, {**steps, f"({{}} + {size} * {rng.choice('bh')})": 0.5})

    def _stepped(self, rng, text, most):
        for _ in range(rng.randint(0, most)):
            text = self._step(rng).format(text)
        return text

    def _integer(self, rng, depth):
        if depth and rng.random() < 0.3:
            left, right = self._integer(rng, depth - 1), self._integer(rng, depth - 1)
        else:
            form = self._stepped(rng, "{}", 2)
            left, right = form.format("i"), (form if rng.random() < 0.7 else self._stepped(rng, "{}", 2)).format("j")
        joins = {"({} - {})": 6, "({} + {})": 1.5, "torch.minimum({}, {})": 1, "torch.maximum({}, {})": 1}
        return self._stepped(rng, pick(rng, joins).format(left, right), 2)

    def arithmetic(self, rng):
        """The bound is a value that the expression takes, so the mask is seldom trivial."""
        text = self._integer(rng, 1)
        sample = {axis: torch.tensor([rng.randrange(*self.shape.along(axis)) for _ in range(9)]) for axis in "bhij"}
        bound = eval(text, {"torch": torch, **sample}).sort().values[rng.randint(2, 6)]
        return f"{text} {pick(rng, {'<': 2, '<=': 3, '>': 2, '>=': 3, '==': 1, '!=': 0.5})} {int(bound)}"

    def lookup(self, rng):
        form = pick(rng, {"documents": 4, "lengths": 2, "windows": 1})
        name = self.add(form, getattr(tables, form))
        if form == "lengths":
            return f"j {rng.choice(['<', '<', '>='])} {self.read(rng, name, 'b')}"
        if form == "windows":
            return f"({self._query(rng)} - j).abs() < {self.read(rng, name, 'h')}"
        relation = rng.choice(["==", "==", ">="])
        if self.indexed or rng.random() < 0.4:
            return f"{name}[b, i] {relation} {name}[b, j]"
        return f"{name}[:, None, :n, None] {relation} {name}[:, None, None, :m]"

    def padding(self, rng):
        if rng.random() < 0.5:
            return self.read(rng, self.add("padding", tables.padding), "bj")
        return self.read(rng, self.add("padding", lambda *args: tables.padding(*args).long()), "bj") + " != 0"

    def stored(self, rng):
        axes = rng.choice(["ij", "ij", "bij", "hij", "bhij"])
        return self.read(rng, self.add("stored", lambda dice, shape: tables.pairs(dice, shape.along(axes))), axes)

    # Terms that are added to the score.

    def stored_additive(self, rng):
        axes, dtype = rng.choice(["bj", "ij", "bij"]), self.dtype

        def make(dice, shape):
            keep = tables.padding(dice, shape) if axes == "bj" else tables.pairs(dice, shape.along(axes))
            return tables.additive(dice, keep, dtype)

        return self.read(rng, self.add("additive", make), axes)

    def bias(self, rng):
        return pick(rng, {self._alibi: 2, self._plain_bias: 4, self._gathered: 2})(rng)

    def _alibi(self, rng):
        name = self.weights(rng, "slopes", lambda dice, shape: 2 ** (-1 - 7 * dice.chances(shape.heads)))
        return f"{self.read(rng, name, 'h')} * {rng.choice(['(j - i)', '-(i - j).abs()'])}"

    def _plain_bias(self, rng):
        axes = rng.choice(["hij", "hij", "ij", "bhij", "bij", "bj", "hj", "j", "h", "hi"])
        return self.read(rng, self.weights(rng, "bias", lambda dice, shape: dice.normal(*shape.along(axes))), axes)

    def _gathered(self, rng):
        reach, step = rng.choice([4, 31, 128]), rng.choice([1, 1, 5, 16])
        name = self.weights(rng, "table", lambda dice, shape: dice.normal(shape.heads, 2 * reach + 1))
        gap = "(i - j)" if step == 1 else f"((i - j) // {step})"
        index = rng.choice([f"{gap}.clamp(-{reach}, {reach}) + {reach}", f"{gap} % {2 * reach + 1}"])
        return f"{name}[h, {index}]"

    def row_tables(self, rng):
        """Each query has a bias for each row of a grid of keys, and maybe for each column."""
        side, axes = rng.choice([3, 14, 16, 33, 64]), rng.choice(["bhi", "bhi", "hi"])

        def look_up(column):
            name = self.weights(rng, "by_query", lambda dice, shape: dice.normal(*shape.along(axes), side))
            return f"{name}[{', '.join(axes)}, {column} % {side}]"

        return " + ".join(map(look_up, rng.choice([[f"j // {side}", "j"], [f"j // {side}"]])))

    # Factors, before or after the softmax.

    def temperature(self, rng):
        name = self.weights(rng, "temperature", lambda dice, shape: 0.5 + dice.chances(shape.heads))
        return self.read(rng, name, "h")

    def gate(self, rng):
        axes = rng.choice(["h", "h", "h", "bi", "bj"])

        def make(dice, shape):
            return (1.5 * dice.chances(*shape.along(axes))).where(dice.chances(*shape.along(axes)) < 0.8, 0)

        return self.read(rng, self.weights(rng, "gate", make), axes)
