"""The arithmetics that a site's formula is run in: the `ref` that it is given."""

import torch
import torch.nn.functional as F

EPS32 = torch.finfo(torch.float32).eps


class _Standing(torch.autograd.Function):
    """`value` stands in for `x`, whose gradient is `change` of the incoming one."""

    @staticmethod
    def forward(ctx, x, value, change):
        ctx.change = change
        return value.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.change(grad), None, None


def _instead(x, value, change=lambda grad: grad):
    return _Standing.apply(x, value.detach(), change)


def _size(x):
    return x.detach().abs().nan_to_num(0.0, 0.0, 0.0)


class Exact:
    """For float64 arguments. `kept` is dropout's mask, already scaled. Weights below `flush` count as 0."""

    def __init__(self, kept=None, flush=0.0):
        self.kept, self.flush = kept, flush
        self.masked = self.seen = self.lse = None

    def operand(self, x):
        """What a mod has made, which the tensor cores take in the site's type."""
        return x

    def scores(self, q, k):
        return q @ k.mT

    def tanh(self, x):
        return x.tanh()

    def absorbed(self, s, dtype):
        """A large mask swallows the score in eager's type. That is what the site means, not an error."""
        is_large = s <= (-1e8 if dtype == torch.float32 else -4096)
        return _instead(s, torch.where(is_large, s.detach().to(dtype).to(s.dtype), s.detach()))

    def logits(self, s):
        return s

    def softmax(self, s, sink=None, safe=False):
        """With `safe`, a row that has no key gives zeros."""
        keys, self.masked = s.shape[-1], s <= -4096
        s = self.logits(s if sink is None else torch.cat([s, sink], -1))
        if safe:
            empty = s.isneginf().all(-1, keepdim=True)
            s = _instead(s, s.masked_fill(empty, 0))
            self.lse = s.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)
        p = (s.softmax(-1) * ~empty if safe else s.softmax(-1))[..., :keys]
        self.seen = p > 0
        return p

    def logsumexp(self, s):
        s = self.logits(s)
        top = s.detach().amax(-1).nan_to_num(0.0, 0.0, 0.0)
        return top + (s - top[..., None]).logsumexp(-1)

    def weights(self, p):
        """As the model gets them."""
        return p

    def dropout(self, p):
        return p if self.kept is None else (p * self.kept).to(p.dtype)

    def mix(self, p, v):
        return (p.masked_fill(p.abs() < self.flush, 0) if self.flush else p) @ v


class Unread(Exact):
    """A masked value does not count, so an infinity that a row sees is not made NaN by one that it does not."""

    def mix(self, p, v):
        out, counts = p @ v.nan_to_num(0.0, 0.0, 0.0), (~self.masked).to(p.dtype)
        for where, number in ((v.isposinf(), torch.inf), (v.isneginf(), -torch.inf), (v.isnan(), torch.nan)):
            out = out + torch.where(counts @ where.to(p.dtype) > 0, number, 0.0)
        return out


class Rounded(Exact):
    """What a mod has made is rounded once, as in a kernel. Among huge logits that can make a tie by chance."""

    def __init__(self, kept, dtype):
        super().__init__(kept)
        self.dtype = dtype

    def operand(self, x):
        return _instead(x, x.to(self.dtype).to(x.dtype))


class Library(Exact):
    """Eager's stand-in for SDPA and flex: float32 scores, and products whose operands have the site's type."""

    def __init__(self, kept, dtype):
        super().__init__(kept)
        self.dtype = dtype

    def scores(self, q, k):
        s, dtype = q.float() @ k.float().mT, self.dtype
        return _instead(s, s, lambda grad: grad.to(dtype).float())

    def mix(self, p, v):
        return (_instead(p, p.to(self.dtype).float()) @ v.float()).to(self.dtype)


class Shaken(Exact):
    """Float64, with random errors as large as those that every fused kernel makes.

    It shows what becomes of them in sums that cancel, where eager may be exact by luck or by its order of operations.
    """

    def __init__(self, kept, dtype, dice):
        super().__init__(kept)
        self.dice, self.is_half = dice, dtype != torch.float32
        self.rounding = max(0.3 * torch.finfo(dtype).eps, 4 * EPS32)
        self.terms = []  # for each pair, the sizes of what is summed into dP, times its weight

    def operand(self, x):
        return _instead(x, x * (1 + self.rounding * self.dice.normal(*x.shape).double()))

    def scores(self, q, k):
        return q @ k.mT + self.dice.normal(*q.shape[:-1], k.shape[-2]) * (EPS32 * _size(q) @ _size(k).mT)

    def tanh(self, x):
        t = x.detach().tanh() * (1 + (2.0**-16 if self.is_half else EPS32) * self.dice.normal(*x.shape).double())
        return _instead(x, t, lambda grad: grad * (1 - t * t))

    def logits(self, s):
        dice, rounding, terms, is_half, size = self.dice, self.rounding, self.terms, self.is_half, _size(s)
        p = s.detach().softmax(-1).nan_to_num(0.0)

        def shake(grad):
            # dP and delta are float32 sums, and their difference is rounded for the next product.
            pairs = sum(terms) if terms else torch.zeros_like(grad)
            terms.clear()
            pairs = F.pad(pairs, (0, grad.shape[-1] - pairs.shape[-1]))
            delta = pairs.sum(-1, keepdim=True) * dice.normal(*grad.shape[:-1], 1)
            # Tensor cores truncate as they add: the output behind delta loses about half a bit with each 16 keys.
            drift = grad.shape[-1] / 64 if is_half else 0
            error = EPS32 * (2 * pairs * dice.normal(*grad.shape) + (2 + drift) * p * delta)
            return grad + error + rounding * grad * dice.normal(*grad.shape)

        last_bit = EPS32 * size.masked_fill(size > 1e8, 0)  # an absorbed score is exact
        return _instead(s, s + (rounding + last_bit) * dice.normal(*s.shape), shake)

    def weights(self, p):
        terms, weights = self.terms, _size(p)

        def note(grad):
            terms.append(weights * _size(grad))
            return grad

        return _instead(p, p, note)

    def mix(self, p, v):
        out, terms, weights, values = p @ v, self.terms, _size(p), _size(v)

        def note(grad):
            terms.append(weights * (_size(grad) @ values.mT))
            return grad

        return _instead(out, out, note)
