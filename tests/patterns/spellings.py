"""What the tests of products, scores and weights share."""

import math

from tests.attention import scores

B, H, T, D = 2, 4, 12, 16
INF = math.inf


def divided_after_the_product(q, k, v):
    s = scores(q, k)
    e = (s - s.amax(-1, keepdim=True)).exp()
    return (e @ v) / e.sum(-1, keepdim=True)
