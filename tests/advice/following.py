"""Each piece of advice is tested by a site that gets it, and by the same site once the advice is followed."""

import inductor_ext
from tests.attention import scores

B, H, T, D = 2, 2, 8, 16


def weights(q, k):
    return scores(q, k).softmax(-1)


def assert_advice(words, fn, *args):
    found = inductor_ext.explain(fn, *args).sites
    assert {(site.status, words in site.advice) for site in found} == {("declined", True)}, found


def assert_matched(fn, *args):
    found = inductor_ext.explain(fn, *args).sites
    assert {site.status for site in found} == {"matched"}, found
