"""The values of one call. A range reshapes unit normal ones, and a spoiler then puts in NaN or an infinity."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F

from tests.fuzz.shapes import laid_out
from tests.fuzz.tables import Dice


def plain(x, dice):
    pass


def x5(x, dice):
    x.q, x.k, x.v = 5 * x.q, 5 * x.k, 5 * x.v


def offsets(x, dice):
    x.q, x.k, x.v = x.q / 2, x.k + 8, x.v + dice.choice([8, 100])


def outlier(x, dice):
    """As in trained models: one value channel is large, and has no gradient."""
    channel = dice.randrange(x.v.shape[-1])
    x.v[..., channel], x.grad[..., channel] = 3000, 0


def outlier_with_gradient(x, dice):
    x.v[..., dice.randrange(x.v.shape[-1])] += 3000


def outlier_key(x, dice):
    x.k[..., dice.randrange(x.k.shape[-1])] += 200


def one_hot_gradient(x, dice):
    x.grad.zero_().view(-1)[dice.randrange(x.grad.numel())] = 1


def rising_logits(x, dice):
    """Each tile brings a new maximum, or none does."""
    x.q[..., 0] = dice.choice([8, -8])
    x.k[..., 0] = dice.range(x.k.shape[2]) * (dice.choice([20, 200]) / x.k.shape[2])


def low_logits(x, dice):
    x.q[..., 0], x.k[..., 0] = 100, -dice.choice([10, 60, 200])


def huge_logits(x, dice):
    factor = dice.choice([30, 100, 1000])
    x.q, x.k = factor * x.q, factor * x.k


def tiny_values(x, dice):
    x.v *= 1e-4 if x.dtype == torch.float16 else 1e-30


def huge_values(x, dice):
    x.q, x.v, x.grad = x.q / 8, (x.v.abs() + 1) * (2e3 if x.dtype == torch.float16 else 1e37), x.grad / 1024


def positive_queries(x, dice):
    x.q = x.q.abs() + 0.1


# A spoiler gets the operands, and which pairs are masked. It changes nothing if the site has no such place.


def _anywhere(tensor, dice):
    return tuple(map(dice.randrange, tensor.shape))


def _masked_keys(masked, operand, dice):
    """`[batch, key heads, keys]`: those that no row sees, or else one that many rows do not."""
    share = masked.unflatten(1, (operand.shape[1], -1)).flatten(2, 3).sum(2)
    most = (share == share.max()) & (share > 0)
    if dice.random() < 0.5:
        return most
    one = (dice.chances(*most.shape) * most).argmax()
    return most & (dice.range(most.numel()).view(most.shape) == one)


def infinite_value(site, tensors, masked, dice):
    tensors["v"][_anywhere(tensors["v"], dice)] = dice.choice([torch.inf, -torch.inf])


def minus_infinite_key(site, tensors, masked, dice):
    tensors["k"][_anywhere(tensors["k"], dice)] = -torch.inf


def masked_nan_key(site, tensors, masked, dice):
    tensors["k"].masked_fill_(_masked_keys(masked, tensors["k"], dice)[..., None], torch.nan)


def masked_nan_value(site, tensors, masked, dice):
    values = tensors["v"]
    channels = values if dice.random() < 0.5 else values[..., -1:]
    channels.masked_fill_(_masked_keys(masked, values, dice)[..., None], dice.choice([torch.nan, torch.nan, torch.inf]))


def left_out_nan(site, tensors, masked, dice):
    """A cache from `torch.empty`, in the blocks that a BlockMask lists for no row."""
    if size := site.block_size:
        keys = masked.shape[-1]
        seen = F.pad(~masked.flatten(1, 2).all(1), (0, -keys % size)).unflatten(1, (-1, size)).any(2)
        for name in "kv":
            tensors[name].masked_fill_(~seen.repeat_interleave(size, 1)[:, None, :keys, None], torch.nan)


_FINITE = (plain, x5, offsets, outlier, outlier_with_gradient, outlier_key, one_hot_gradient)
_EXTREME = (rising_logits, low_logits, huge_logits, tiny_values, huge_values)
_SPOILERS = (infinite_value, minus_infinite_key, masked_nan_key, masked_nan_value, left_out_nan)
# By name: the range and any spoiler. The repeats of `plain` differ in their masks.
RANGES = {
    **{each.__name__: (each, None) for each in (*_FINITE, *_EXTREME)},
    **{f"plain{n}": (plain, None) for n in (2, 3)},
    **{each.__name__: (positive_queries if each is minus_infinite_key else plain, each) for each in _SPOILERS},
}


def copied(site, tensors):
    return {
        name: laid_out(each, site.layouts[name]) if name in site.layouts else each for name, each in tensors.items()
    }


def before_writes(site, tensors):
    """Arguments that the site may write to."""
    return copied(site, tensors) if "cache_write" in site.parts else tensors


def draw_inputs(site, shape, name, device):
    """The finite arguments by name, the incoming gradients, and dice for a spoiler."""
    label = f"{site.seed} {shape} {name}"
    dice, (width, value_width) = Dice(label, device), site.widths
    x = SimpleNamespace(
        q=dice.normal(*shape.along("bhi"), width),
        k=dice.normal(shape.batch, shape.key_heads, shape.keys, width),
        v=dice.normal(shape.batch, shape.key_heads, shape.keys, value_width),
        grad=dice.normal(*shape.along("bhi"), value_width),
        dtype=site.dtype,
    )
    RANGES[name][0](x, dice)
    tensors = copied(site, {each: getattr(x, each).to(site.dtype) for each in "qkv"})
    tensors |= {each: extra.make(Dice(f"{label} {each}", device), shape) for each, extra in site.extras.items()}
    grads = [(x.grad.transpose(1, 2) if site.merges_heads else x.grad).to(site.dtype).contiguous()]
    grads += [dice.normal(*shape.along("bhi"))] * ("lse" in site.parts)
    if site.reader_axes:
        grads.append(Dice(f"{label} reader", device).normal(*shape.along(site.reader_axes)).to(site.dtype))
    return tensors, grads, dice
