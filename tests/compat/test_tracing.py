"""Questions to torch that are no graph break under this backend."""

import pytest
import torch
from torch._C._functorch import is_functorch_wrapped_tensor, is_gradtrackingtensor

import inductor_ext
from tests.attention import compiled, qkv, scores, without_codegen

pytestmark = pytest.mark.core


def questions(x):
    backends = torch.backends
    built = backends.cuda.is_built(), backends.mps.is_built(), torch.mps.is_available()
    available = (each.is_available() for each in (backends.cudnn, backends.mkl, backends.mps))
    return is_functorch_wrapped_tensor(x), is_gradtrackingtensor(x), *built, *available


@pytest.mark.slow
def test_the_answers_are_eagers_also_under_a_transform():
    def weighted(x):
        return x * sum(answer * 2**place for place, answer in enumerate(questions(x)))

    def fn(x):
        return weighted(x), torch.vmap(weighted)(x), torch.func.grad(weighted)(x[0])

    with without_codegen():
        torch.testing.assert_close(compiled(fn)(torch.ones(2)), fn(torch.ones(2)))


def test_scores_that_the_caller_drops_do_not_keep_a_layer_unfused():
    def layer(q, k, v):
        assert not any(questions(q)[:2])
        s = scores(q, k)
        return s.softmax(-1) @ v, s

    (site,) = inductor_ext.explain(lambda *args: layer(*args)[0], *qkv(1, 2, 12, 16)).sites
    assert site.status == "matched"


def test_other_backends_still_break_there():
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(lambda x: x + is_functorch_wrapped_tensor(x), backend="eager", fullgraph=True)(torch.ones(2))
