"""A decode step writes its new keys and values in the attention's own launch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import inductor_ext
from inductor_ext.runtime import registry
from tests.attention import DEVICE, assert_fused, cases, close, compiled, rand, sites, without_codegen
from tests.guard.conftest import plant  # noqa: F401
from tests.patterns.test_mods import angles, by_halves, heads, merged, mods_of, rms

LENGTH = 300
WRITTEN = {"query", "new_key", "new_value"}


def by_copy(cache, at, rows):
    cache.index_copy_(2, at, rows)


def by_assignment(cache, at, rows):
    cache[:, :, at] = rows


def by_hand(q, k, v, keep, fill=-math.inf):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return (q @ k.mT / 32**0.5 + torch.where(keep, 0.0, fill)).softmax(-1) @ v


def softly(q, k, v, keep):
    return by_hand(q, k, v, keep, -1e4)


def by_sdpa(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True)


def decoder(write=by_copy, attend=by_hand, between=lambda keys: 0):
    def step(q, k, v, keys, values, filled, weight, cos, sin):
        at = torch.arange(q.shape[1], device=DEVICE) + filled
        filled.add_(q.shape[1])
        q, k = (by_halves(rms(heads(x), weight), cos[at], sin[at]) for x in (q, k))
        write(keys, at, k)
        write(values, at, heads(v))
        seen = between(keys)
        return merged(attend(q, keys, values, torch.arange(LENGTH, device=DEVICE) <= at[:, None])), seen

    return step


def run(step, count=1, filled=130, steps=2):
    """The results of each step, and then the state."""
    torch.manual_seed(0)
    state = *(rand(2, 2, LENGTH, 32, grad=False) for _ in "kv"), torch.tensor(filled, device=DEVICE)
    tables = rand(32, mean=1, std=0.3, grad=False), *angles(2 * LENGTH, 32)
    new = [[rand(2, count, width, grad=False) for width in (128, 64, 64)] for _ in range(steps)]
    return [step(*each, *state, *tables) for each in new], state


@pytest.mark.parametrize(
    ("write", "attend", "count"), [(by_copy, by_sdpa, 3), (by_assignment, by_hand, 1), (by_copy, softly, 2)]
)
def test_new_rows_are_written_and_checked(write, attend, count):
    step = decoder(write, attend)
    with without_codegen():
        close(run(compiled(step), count), run(step, count))
    assert_fused()
    assert mods_of(sites()[0]) == WRITTEN and {"new_key", "new_value"} <= sites()[0].worst.keys()


@pytest.mark.slow
def test_a_step_is_one_call_and_copies_no_cache():
    step = decoder()
    got, (code,) = run_and_get_code(run, compiled(step))
    close(got, run(step))
    assert_fused()
    body = code.partition("def call(")[2].partition("def get_args")[0]
    assert (
        "decode_step" in body and "block_mask" not in body and f"{LENGTH}, 32), (19200, 9600, 32, 1), torch" not in body
    )
    launches = [name for name, _ in registry.fused(sites()[0].id).latest_plans()["forward"].outline()]
    assert launches in (["attention_forward"], ["attention_forward_split", "attention_forward_combine"])


@cases(summed=lambda keys: keys.sum(), written_again=lambda keys: keys[:, :, 0].zero_().sum())
def test_a_write_stays_where_it_is_if_something_else_uses_the_cache_first(fn):
    step = decoder(between=fn)
    with without_codegen():
        close(run(compiled(step)), run(step))
    assert_fused()
    assert mods_of(sites()[0]) == WRITTEN - {"new_key"}


def test_a_copy_of_the_cache_that_is_also_returned():
    def step(q, keys, values, at, new):
        copy = keys.index_copy_(2, at, new).repeat_interleave(2, 1)
        return (q @ copy.mT).softmax(-1) @ values, copy

    shapes = (1, 4, 1, 16), (1, 2, 40, 16), (1, 4, 40, 16), (1, 2, 1, 16)
    q, keys, values, new = (rand(*shape, grad=False) for shape in shapes)
    at = torch.tensor([3], device=DEVICE)
    with without_codegen():
        close(compiled(step)(q, keys.clone(), values, at, new), step(q, keys, values, at, new))
    assert_fused()


def test_a_wrong_row_is_rejected_and_written_again(plant):  # noqa: F811
    plant(r"\[widen\(chunk\) for chunk in write", "[widen(chunk) * 1.001 for chunk in write")
    step = decoder()
    with without_codegen(), pytest.warns(inductor_ext.InductorExtWarning, match="new_"):
        close(run(compiled(step)), run(step))
    assert sites()[0].status == "rejected"


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion ends the process's use of the card")
def test_a_full_cache_is_an_error():
    with without_codegen(), pytest.raises(Exception, match="outside its cache"):
        run(compiled(decoder(), guard="off"), filled=LENGTH - 1)
