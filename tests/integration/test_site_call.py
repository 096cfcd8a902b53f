"""A site is a node of Inductor's IR, whose results lie in buffers that Inductor plans."""

import pytest
from torch._inductor.utils import run_and_get_code

from inductor_ext.runtime.launcher import Prepared
from tests.attention import assert_fused, close, compiled, plain, qkv

pytestmark = pytest.mark.core


def test_inductor_plans_and_reuses_a_sites_buffers(monkeypatch):
    def three_layers(q, k, v):
        return plain(plain(plain(q, k, v), k, v), k, v)

    def run(prepared, tensors, into=(), donate=False):
        results = original(prepared, tensors, into, donate)
        used.append((into[0].data_ptr(), results[0] is into[0]))
        return results

    used, original, args = [], Prepared.__call__, qkv(1, 2, 24, 16, grad=False)
    _, (code,) = run_and_get_code(fn := compiled(three_layers), *args)
    monkeypatch.setattr(Prepared, "__call__", run)
    close(fn(*args), three_layers(*args))
    assert_fused(3)
    assert all(is_given for _, is_given in used) and used[0][0] == used[2][0] != used[1][0]
    assert "# reuse" in code
