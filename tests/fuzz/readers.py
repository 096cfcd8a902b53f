"""Draws what else reads a hand-written site's scores `s` or weights `p`, as an expression for one more output."""

from tests.fuzz.shapes import pick

# The user's text, the formula's, and the result's axes. The formula's logsumexp keeps its gradient beside a huge mask.
READERS = {
    "logsumexp": ("s.logsumexp(-1)", "ref.logsumexp(s)", "bhi"),
    "largest": ("s.detach().amax((0, 2, 3))", None, "h"),
    "weights": ("p", "ref.weights(p)", "bhij"),
    "head_mean": ("p.mean(1)", "ref.weights(p).mean(1)", "bij"),
    "key_sums": ("p.sum(-2)", "ref.weights(p).sum(-2)", "bhj"),
    "entropy": ("-(p * (p + 1e-4).log()).sum(-1)", None, "bhi"),
    "second_value": ("(p @ v[..., :3].flip(-1)).sum(-1)", "ref.mix(p, v[..., :3].flip(-1)).sum(-1)", "bhi"),
}


def draw(rng, site):
    """The entry for one that the site is fused with, or None."""
    names = {"logsumexp": 3, "largest": 1.5}
    if "sinks" in site.parts:
        names = {}  # `s` lacks their column
    # Further sites are declined where they would be slower.
    width = max(site.widths)
    if width <= 96 and all(2 * shape.queries >= width for shape in site.shapes):
        names |= dict.fromkeys(("weights", "head_mean", "key_sums", "second_value"), 1.5)
        if not {"sinks", "dropout", "gate", "nan_to_num"} & set(site.parts):
            names["entropy"] = 2
    return READERS[pick(rng, names)] if names and all(shape.keys > 1 for shape in site.shapes) else None
