"""Draws the calls that stand in for plain SDPA. Each gives the user's lines, and which pairs the formula keeps."""

from tests.fuzz.shapes import pick

SEQUENCES = 5


def _offsets(terms, name, axis):
    """Of packed sequences, some of which may be empty."""

    def make(dice, shape):
        (length,) = shape.along(axis)
        return dice.tensor([0, *sorted(dice.cut(length) for _ in range(SEQUENCES - 1)), length]).int()

    return terms.add(name, make)


def _sequence(offsets, index):
    return f"({index}[..., None] >= {offsets}[1:]).sum(-1)"


def lower_right(rng, site, terms, scale):
    """The operator that `causal_lower_right` calls on a card."""
    call = f"torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True, scale={scale!r})"
    return [f"out = {call}[0]"], "j <= i + (m - n)"


def varlen(rng, site, terms, scale):
    queries, keys = _offsets(terms, "query_offsets", "i"), _offsets(terms, "key_offsets", "j")
    left, right = rng.choice([-1, -1, 0, 20, 128]), rng.choice([-1, 0, 0, 7])
    lines = ["rows = [x[0].transpose(0, 1) for x in (q, k, v)]"]
    lines.append(f"out = varlen_attn(*rows, {queries}, {keys}, n, m, scale={scale!r}, window_size=({left}, {right}))")
    own = _sequence(queries, "i")
    gap = f"(j - i - ({keys} - {queries})[{own} + 1])"
    keep = [f"({own} == {_sequence(keys, 'j')})"]
    keep += [f"({gap} >= -{left})"] * (left >= 0) + [f"({gap} <= {right})"] * (right >= 0)
    return [*lines, "out = out.transpose(0, 1)[None]"], " & ".join(keep)


def jagged(rng, site, terms, scale):
    queries = _offsets(terms, "query_offsets", "i")
    is_causal = all(shape.queries == shape.keys for shape in site.shapes) and rng.random() < 0.7
    keys = queries if is_causal else _offsets(terms, "key_offsets", "j")
    nested = "torch.nested.nested_tensor_from_jagged({}[0].transpose(0, 1), {}).transpose(1, 2)"
    lines = [f"nested_{name} = {nested.format(name, ends)}" for name, ends in zip("qkv", (queries, keys, keys))]
    call = f"F.scaled_dot_product_attention(nested_q, nested_k, nested_v, is_causal={is_causal}, scale={scale!r})"
    keep = f"({_sequence(queries, 'i')} == {_sequence(keys, 'j')})"
    return [*lines, f"out = {call}.values()[None]"], keep + " & (j <= i)" * is_causal


def draw(rng, site, terms, scale):
    """One that takes the site's operands, or None."""
    shape, has_one_width = site.shapes[0], site.widths[0] == site.widths[1]
    # A NaN may reach the neighbours of a packed sequence, so the formula has no batch to keep them apart.
    can_pack = shape.batch == 1 and shape.heads == shape.key_heads
    calls = {lower_right: has_one_width, varlen: 2 * (can_pack and has_one_width), jagged: 3 * can_pack}
    return pick(rng, calls)(rng, site, terms, scale) if any(calls.values()) else None
