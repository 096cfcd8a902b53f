"""Faults, each an edit of the portable kernels' source or of the block mask's."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.planted.layers import causal, documents, dropout, grouped, sinks, with_lse


@dataclass(frozen=True)
class Fault:
    name: str
    layer: Callable
    code: str
    becomes: str  # with @ for the code
    only: str = ""  # a word in the kernels that are to be changed
    drift: str | None = None  # the change of inputs that sets it off, if it is not there from the start


WEIGHTS = "tl.exp2(shifted(x, mods.factor, row_max))"
OUTPUT_SCALE = "scale / stats.sum"
DQ_SCALE = "sums.dq, config.score_scale), queries.ok"
DELTA = "net_delta = delta if"  # its first use, whichever pass worked it out
IS_LARGE = "stats.max > 20"
HAS_LARGE_VALUES = "tl.max(acc[0] / stats.sum) > 4.5"


def dq_times(factor):
    return f"sums.dq, config.score_scale * {factor}), queries.ok"


FORWARD = [
    Fault("scale 3% off", causal, "s = dot_rows(q, k)", "@ * 1.03"),
    Fault("base e for base 2", causal, WEIGHTS, "tl.exp(shifted(x, mods.factor, row_max))"),
    Fault("accumulator not rescaled", with_lse, "scaled(softmax.acc, alpha)", "softmax.acc"),
    Fault("sum not rescaled", with_lse, "stats.sum * alpha + tl.sum(counted", "stats.sum + tl.sum(counted"),
    Fault("a tile of keys dropped", causal, WEIGHTS, "tl.where(j0 == 128, 0.0, @)"),
    Fault("one key dropped", causal, WEIGHTS, "tl.where(j == 77, 0.0, @)"),
    Fault("small weights flushed", with_lse, WEIGHTS, "tl.where(@ < 0.03, 0.0, @)"),
    Fault("weights of 3 bits", causal, WEIGHTS, "(tl.floor(@ * 8 + 0.5) / 8)"),
    Fault("keys past the end count", with_lse, 'j < problem.seqlen_k, x, float("-inf")', "j < 160, x, -1e30"),
    Fault("causal edge off by one", causal, "j = j0 + tl.arange(0, mods.size)[None, :]", "@ + 1", only="OUT"),
    Fault("one row wrong in each head", causal, OUTPUT_SCALE, "tl.where(queries.i == 61, 0.5, 1.0) * @"),
    Fault("one head of 24 wrong", grouped, OUTPUT_SCALE, "tl.where(queries.bi == 13, 0.9, 1.0) * @"),
    Fault("one row of one head wrong", grouped, OUTPUT_SCALE, "tl.where(queries.row == 500, 0.5, 1.0) * @"),
    Fault("one NaN", grouped, OUTPUT_SCALE, "tl.where(queries.row == 100, float('nan'), 1.0) * @"),
    Fault("sink in the wrong base", sinks, "tl.exp2(sink * LOG2E - row_max)", "tl.exp2(sink - row_max)"),
    Fault("lse in the wrong base", with_lse, "(stats.max + tl.log2(total)) * LN2", "stats.max + tl.log2(total)"),
    Fault("kept weights not scaled up", dropout, "scale = config.keep_scale", "scale = 1.0"),
    Fault("another dropout mask", dropout, "tl.load(SEED)", "(@ + 1)"),
]
BACKWARD = [
    Fault("delta left out", causal, DELTA, "delta *= 0.0; @"),
    Fault("delta 10% off", causal, DELTA, "delta *= 1.1; @"),
    Fault("dQ 3% off", causal, DQ_SCALE, dq_times(1.03)),
    Fault("dQ wrong in the last tile", causal, DQ_SCALE, dq_times("tl.where(queries.i >= 128, 0.8, 1.0)")),
    Fault("dK not scaled", causal, "scaled(dk, config.score_scale)", "dk"),
    Fault("dV overwritten by each tile", causal, "accumulate(sums.dv,", "accumulate(scaled(sums.dv, 0.0),"),
    Fault("dV wrong for one key", causal, "dv, config.keep_scale", "@ * tl.where(j == 9, 0.5, 1.0)"),
    Fault("dV without dropout's scale", dropout, "scaled(dv, config.keep_scale)", "dv"),
    Fault("a head left out of its group", grouped, "members * (split + 1) // num_splits", "@ - 1"),
    Fault("the lse's gradient left out", with_lse, "delta if stats.dlse is None", "delta if True"),
    Fault("the sink's gradient negated", sinks, "-net_delta * weight", "net_delta * weight"),
    Fault("a bias's gradient halved", documents, "tl.store(pointers, total", "@ / 2"),
    Fault("another dropout mask backward", dropout, "tl.load(SEED)", "(@ + 1)", only="DO"),
]
BLOCKS = [
    Fault("partial blocks empty", documents, "== 2), PARTIAL", "== 2), EMPTY"),
    Fault("partial blocks full", documents, "== 2), PARTIAL", "== 2), FULL"),
    Fault("a list's last block lost", documents, "else NUM_LIVE), count", "@ - (count > 1).to(tl.int32)"),
    Fault("one block mask for the batch", documents, "batch_offset(b, problem.block_mask_strides)", "0"),
    Fault("a column's list for a row's", documents, "line) if owns_keys else", "line) if True else"),
    Fault(
        "a band ends a tile early",
        causal,
        "start, stop = band_tiles(first, end,",
        "start, stop = band_tiles(first, first,",
    ),
]
LATE = [
    Fault("logits clamped", causal, "s = dot_rows(q, k)", "s = tl.minimum(dot_rows(q, k), 64.0)", drift="logits"),
    Fault("large rows 10% off", causal, OUTPUT_SCALE, f"tl.where({IS_LARGE}, 0.9, 1.0) * @", drift="logits"),
    Fault("large rows' delta lost", causal, DELTA, "delta = tl.where(row_max > 20, 0.0, delta); @", drift="logits"),
    Fault(
        "NaN at large values",
        causal,
        OUTPUT_SCALE,
        f"tl.where({HAS_LARGE_VALUES}, float('nan'), 1.0) * @",
        drift="values",
    ),
    Fault(
        "5% off at large values", causal, OUTPUT_SCALE, f"tl.where({HAS_LARGE_VALUES}, 0.95, 1.0) * @", drift="values"
    ),
    Fault("large deltas saturate", causal, DELTA, "delta = tl.minimum(delta, 64.0); @", drift="gradients"),
    Fault(
        "large dQ overflows",
        causal,
        DQ_SCALE,
        dq_times("tl.where(tl.max(sums.dq[0]) > 500, float('inf'), 1.0)"),
        drift="gradients",
    ),
]
FAULTS = FORWARD + BACKWARD + BLOCKS + LATE
