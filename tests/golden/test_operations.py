"""Each kernel's operations: counts of the notable ones, and a hash of their order. A changed device function shows here."""

import json

import pytest
import triton

from tests.public.helpers import python

expecttest = pytest.importorskip("expecttest")


@pytest.mark.slow
@pytest.mark.core
def test_operations():
    done = python("-m", "tests.golden.operations")
    assert done.returncode == 0, done.stderr[-3000:]
    operations, cache_keys = json.loads(done.stdout)
    assert len(set(cache_keys)) == len(cache_keys)
    if not triton.__version__.startswith("3.6."):
        return  # it has compiled every backend's kernels, to other operations
    expecttest.assert_expected_inline(
        operations,
        """\
portable attention_unread_keys: 3 tt.load, 2 tt.store; 91c84fb0800eace6
portable attention_forward: 4 tt.dot, 14 tt.load, 5 tt.store; c65c6af1344b215a
portable attention_bias_scan: 2 tt.load, 1 tt.store; 2cf48c40b390be82
portable attention_forward_fixup: 2 tt.dot, 12 tt.load, 4 tt.store; 54acd6c2d9417d73
portable attention_backward_dq: 9 tt.dot, 26 tt.load, 9 tt.store; d9579e607da36ef3
portable attention_backward_dkdv: 12 tt.dot, 28 tt.load, 2 tt.store; b6634f2bf326e21c
portable attention_backward_dbias: 4 tt.dot, 18 tt.load, 1 tt.store; 2acfad97066b5130
narrow hopper_forward: 3 tt.load, 6 tt.store, 12 warp_group_dot, 20 async_tma, 60 barrier, 6 fence; 5f3c5d2cf76c88df
narrow hopper_backward: 3 tt.load, 20 warp_group_dot, 30 async_tma, 60 barrier, 10 fence; 8633ac3345119d89
wide hopper_forward: 10 tt.store, 16 warp_group_dot, 6 async_tma, 70 barrier; 8946d743c8401e44
wide hopper_backward_dkdv: 2 tt.store, 13 warp_group_dot, 6 async_tma, 58 barrier, 2 fence; 00af12b8012c098e
windows short_forward: 2 tt.dot, 5 tt.load, 4 tt.store; a544c901525ad3a2
windows short_backward: 5 tt.dot, 8 tt.load, 3 tt.store; 2afae7811f2c17e1
prompt short_forward: 2 tt.dot, 5 tt.load, 5 tt.store; c5a66ec20b4d9a74
prompt short_backward: 5 tt.dot, 8 tt.load, 3 tt.store; 4b195c8680ef579d
video grid_forward: 2 tt.dot, 3 tt.load, 5 tt.store; 9bd8e9bcb9d131a8
video grid_backward_dq: 3 tt.dot, 6 tt.load, 1 tt.store; d0b0b8f4cee7ff13
video grid_backward_dkdv: 4 tt.dot, 6 tt.load, 2 tt.store; 1e4668c93f534386""",
    )
