"""Draws the work around a site, as lines that rebind `q`, `k`, `v` or `out`."""

import torch

from tests.fuzz.shapes import pick

WIDE = "q.to(torch.promote_types(q.dtype, torch.float32))"


def _turns(terms, width):
    """Tables for each query and column, with the size of a rotation."""

    def table(function):
        return lambda dice, shape: function(dice.normal(shape.queries, width)).to(terms.dtype)

    return terms.add("cos", table(torch.cos)), terms.add("sin", table(torch.sin))


def _rope(terms, rng, width):
    turned = rng.choice([width, width, width // 2, width // 4]) // 2 * 2
    (cos, sin), half = _turns(terms, turned), turned // 2
    x = "q" if turned == width else f"q[..., :{turned}]"
    partner = rng.choice(
        [
            f"torch.cat([-q[..., {half}:{turned}], q[..., :{half}]], -1)",
            f"torch.stack([-q[..., 1:{turned}:2], q[..., :{turned}:2]], -1).flatten(-2)",
        ]
    )
    text = f"{x} * {cos} + {partner} * {sin}"
    return f"q = {text}" if turned == width else f"q = torch.cat([{text}, q[..., {turned}:]], -1)"


def _norm(terms, rng, width):
    weight = terms.weights(rng, "gain", lambda dice, shape: 1 + dice.normal(width) / 4)
    rms = f"{weight} * ({WIDE} * torch.rsqrt({WIDE}.square().mean(-1, keepdim=True) + 1e-6)).to(q.dtype)"
    layer = f"torch.layer_norm(q, ({width},), {weight})"
    return "q = " + rng.choice([rms, rms, layer])


def of_query(terms, rng, width):
    forms = pick(rng, {(_rope,): 3, (_norm, _rope): 2, (_norm,): 1})
    return [form(terms, rng, width) for form in forms]


def cache_write(terms, name, width):
    """The user's line, and the formula's."""

    def draw(dice, shape):
        return dice.normal(shape.batch, shape.key_heads, shape.queries, width).to(terms.dtype)

    rows = terms.add(f"new_{name}", draw)
    at = terms.add(f"{name}_at", lambda dice, shape: dice.chances(shape.keys).argsort()[: shape.queries])
    return f"{name}.index_copy_(2, {at}, {rows})", f"{name} = {name}.index_copy(2, {at}, {rows})"


def of_keys(terms, rng, width):
    """The keys and the values stay what they are, so that the same ones are masked."""
    if width > 128:
        return "k = torch.cat([k[..., :128], k[..., 128:]], -1)"
    if rng.random() < 0.5:
        return "k, v = (torch.cat([x[:, :, : m // 3], x[:, :, m // 3 :]], 2) for x in (k, v))"
    order = terms.add("order", lambda dice, shape: dice.range(shape.keys))
    return f"k, v = (x[:, :, {order}] for x in (k, v))"


def of_output(terms, rng, width):
    columns, by_head = rng.choice([width, width, 1]), rng.random() < 0.8

    def draw(dice, shape):
        return dice.normal(shape.batch, shape.heads if by_head else 1, shape.queries, columns)

    gate = terms.weights(rng, "out_gate", draw)
    return f"out = out * torch.{rng.choice(['sigmoid', 'tanh'])}({gate})"
