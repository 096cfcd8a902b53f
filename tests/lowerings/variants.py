"""Forms of attention, each as a function that edits a random site of batch rank 2 or more."""

import math

import torch

from inductor_ext.ir import KEY, PROB, QUERY, SCORE, Expr, param
from inductor_ext.ir.expr import FLOAT, index
from inductor_ext.ir.index import FloorDiv, Mod
from tests.lowerings.harness import B0, B1, COL, FP32, ROW, absorb, op, to_float

VARIANTS = {}


def variant(edit):
    def build(site):
        edit(site)
        return site

    VARIANTS[edit.__name__] = build
    return build


def keep_only(site, keep, fill=-math.inf):
    site.score = op.where(keep, site.score, fill)


def neighbourhood(site, sides, reaches):
    """Positions are a grid with these sides, innermost first."""
    keep, inner = None, 1
    for side, reach in zip(sides, reaches, strict=True):
        near = op.le(op.abs(index(Mod(FloorDiv(QUERY, inner), side) - Mod(FloorDiv(KEY, inner), side))), reach)
        keep, inner = near if keep is None else op.and_(keep, near), inner * side
    keep_only(site, keep)
    return site


def add_mask(site, keep, *indices, fill=None):
    dtype = site.query.dtype
    mask = torch.zeros(keep.shape, dtype=dtype, device=keep.device).masked_fill(~keep, fill or torch.finfo(dtype).min)
    site.score = absorb(op.add(site.score, site.read(mask, *indices)), dtype)


def grid(site):
    rows, cols = (torch.arange(length, device=site.query.device) for length in site.lengths)
    return rows[:, None] + max(len(cols) - len(rows), 0), cols


def left_padded_keep(site):
    i, j = grid(site)
    pads = torch.arange(1, site.batch[0] + 1, device=j.device) * (len(j) // 2) // site.batch[0]
    return (i >= j) & (j >= pads[:, None, None])


@variant
def dense(site):
    pass


@variant
def causal(site):
    site.score = op.where(op.gt(COL, ROW), -math.inf, site.score)


@variant
def offset_window(site):
    queries, keys = site.lengths
    site.params = (keys - queries, keys // 2 + 1)
    distance = index(QUERY + param(0) - KEY)
    keep_only(site, op.and_(op.ge(distance, 0), op.lt(distance, index(param(1)))), -1e9)


@variant
def causal_buffer(site):
    i, j = grid(site)
    site.score = op.where(op.eq(site.read((i >= j).float(), ROW, COL), 0.0), -math.inf, site.score)


@variant
def additive_causal(site):
    i, j = grid(site)
    add_mask(site, i >= j, ROW, COL)


@variant
def left_padding(site):
    """Some rows are wholly at finfo.min."""
    add_mask(site, left_padded_keep(site), B0, ROW, COL)


@variant
def dead_rows_as_zeros(site):
    keep_only(site, site.read(left_padded_keep(site), B0, ROW, COL))
    site.options.update(zero_dead_rows=True, returns_lse=True)


@variant
def padding(site):
    _, j = grid(site)
    add_mask(site, j < torch.randint(len(j) // 4 + 1, len(j) + 1, (site.batch[0], 1), device=j.device), B0, COL)


@variant
def padding_dropout(site):
    padding(site)
    site.options["dropout"] = 0.1


@variant
def soft_padding(site):
    _, j = grid(site)
    keep = site.read((j < len(j) // 3 + 1).float().repeat(site.batch[0], 1), B0, COL)
    site.score = absorb(op.add(site.score, op.mul(op.sub(1.0, keep), -10000.0)), site.query.dtype)


@variant
def soft_causal(site):
    site.score = absorb(op.sub(site.score, op.where(op.gt(COL, ROW), 1e9, 0.0)), site.query.dtype)


@variant
def scaled_after_the_mask(site):
    padding(site)
    site.score = op.mul(site.score, 0.5)


@variant
def softcap(site):
    site.score = op.mul(op.tanh(op.div(site.score, 50.0)), 50.0)
    additive_causal(site)


@variant
def alibi(site):
    slopes = torch.exp2(-torch.arange(1, site.batch[1] + 1, device=site.query.device) / 2)
    bias = op.mul(site.read(slopes, B1), to_float(index(KEY - QUERY)))
    site.score = op.add(site.score, op.where(op.gt(COL, ROW), -math.inf, bias))


@variant
def documents(site):
    length = max(site.lengths)
    ids = (torch.rand(site.batch[0], length, device=site.query.device) < min(8 / length, 0.01)).cumsum(-1)
    keep_only(site, op.and_(op.eq(site.read(ids, B0, ROW), site.read(ids, B0, COL)), op.ge(ROW, COL)))


@variant
def dilated_prefix(site):
    keep_only(site, op.or_(op.lt(COL, 5), op.and_(op.ge(ROW, COL), op.eq(index(Mod(KEY - QUERY, 3)), 0))))


@variant
def flex_blocks(site, size=128):
    rows, cols = (-(-length // size) for length in site.lengths)
    table = torch.randint(0, 3, (rows, cols), dtype=torch.uint8, device=site.query.device)
    state = site.read(table, index(FloorDiv(QUERY, size)), index(FloorDiv(KEY, size)))
    keep_only(site, op.or_(op.eq(state, 2), op.and_(op.eq(state, 1), op.ge(ROW, COL))))
    site.options["zero_dead_rows"] = True


@variant
def top_k(site):
    shape = (*site.batch[:2], site.lengths[1])
    kept = torch.rand(shape, device=site.query.device) < 0.5
    kept[..., 0] = True
    keep = op.and_(site.read(kept, B0, B1, COL), op.ge(ROW, COL))
    bias = op.where(keep, site.learned(shape, B0, B1, COL), torch.finfo(site.query.dtype).min)
    site.score = absorb(op.add(site.score, bias), site.query.dtype)


@variant
def learned_bias(site):
    site.score = absorb(
        op.add(site.score, site.learned((site.batch[1], *site.lengths), B1, ROW, COL)), site.query.dtype
    )


@variant
def pair_bias(site):
    keep = torch.rand(site.batch[0], site.lengths[1], device=site.query.device) > 0.1
    add_mask(site, keep, B0, COL, fill=-1e9)
    learned_bias(site)


@variant
def bias_under_padding(site):
    learned_bias(site)
    left_padding(site)


@variant
def relative_table(site):
    queries, keys = site.lengths
    gain = site.learned((site.batch[1],), B1, dtype=FP32)
    table = site.learned((site.batch[1], queries + keys), B1, index(QUERY - KEY + keys), dtype=FP32)
    site.score = op.add(op.mul(site.score, gain), table)


@variant
def gathered_lines(site):
    """Learned terms per query and per key, looked up through stored ids."""
    ids = [torch.randint(0, 5, (site.batch[0], n), device=site.query.device) for n in site.lengths]
    site.score = op.mul(site.score, site.learned((5,), site.read(ids[0], B0, ROW), dtype=FP32))
    site.score = op.add(site.score, site.learned((5,), site.read(ids[1], B0, COL), dtype=FP32))


@variant
def learned_divisor(site):
    divisor = torch.tensor(-5.0, device=site.query.device, requires_grad=True)
    site.score = op.div(SCORE, site.read(divisor))


@variant
def sinks(site):
    additive_causal(site)
    site.options["sink"] = site.learned((site.batch[1],), B1)


@variant
def head_mask(site):
    site.options["prob_mod"] = op.mul(PROB, site.learned((site.batch[1],), B1))
    site.options["dropout"] = 0.25


@variant
def zeroed_after_softmax(site):
    """Rows wholly at -inf are NaN, but a fill after the softmax hides that."""
    keep = site.read(left_padded_keep(site), B0, ROW, COL)
    keep_only(site, keep)
    site.options["prob_mod"] = op.where(keep, PROB, 0.0)


@variant
def clamped_mask(site):
    dtype = site.query.dtype
    i, j = grid(site)
    add_mask(site, i >= j, ROW, COL, fill=-math.inf)
    site.score = op.maximum(site.score, torch.finfo(dtype).min)


@variant
def rounded_bias(site):
    bias = op.mul(site.learned((site.lengths[1],), COL, dtype=FP32), 1.0 / 3)
    site.score = op.add(site.score, Expr("round_to", FLOAT, (bias,), torch.bfloat16))


@variant
def rows_and_columns(site, side=7):
    """Each query has a learned bias for each row and each column of a grid of keys."""
    rows = (*site.batch[:2], site.lengths[0])
    by_row = site.learned((*rows, 13), B0, B1, ROW, index(Mod(FloorDiv(KEY, side), 13)))
    site.score = op.add(op.add(site.score, by_row), site.learned((*rows[1:], side), B1, ROW, index(Mod(KEY, side))))


@variant
def shifted_bias(site):
    """The first query and the first key have none."""
    queries, keys = (max(length - 1, 1) for length in site.lengths)
    bias = site.learned((site.batch[1], queries, keys), B1, index(Mod(QUERY - 1, queries)), index(Mod(KEY - 1, keys)))
    site.score = op.where(op.and_(op.ge(ROW, 1), op.ge(COL, 1)), op.add(site.score, bias), site.score)
