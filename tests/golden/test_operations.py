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
portable attention_unread_keys: 3 tt.load, 2 tt.store; d176d0490ad901e1
portable attention_forward: 4 tt.dot, 14 tt.load, 5 tt.store; b010ceba4f7db5d0
portable attention_bias_scan: 2 tt.load, 1 tt.store; 817090c2f77ada5e
portable attention_forward_fixup: 2 tt.dot, 12 tt.load, 4 tt.store; 939d50b0b372c604
portable attention_backward_dq: 9 tt.dot, 26 tt.load, 9 tt.store; 3de0abd3b7efb217
portable attention_backward_dkdv: 12 tt.dot, 28 tt.load, 2 tt.store; f06b897f9802448c
portable attention_backward_dbias: 4 tt.dot, 18 tt.load, 1 tt.store; d89bacd8aad9eafa
narrow hopper_forward: 3 tt.load, 6 tt.store, 12 warp_group_dot, 20 async_tma, 60 barrier, 6 fence; b87ec2f27f40dba4
narrow hopper_backward: 3 tt.load, 20 warp_group_dot, 30 async_tma, 60 barrier, 10 fence; c5aeb247b09f4a50
wide hopper_forward: 10 tt.store, 16 warp_group_dot, 6 async_tma, 70 barrier; e0f0b1927f4946d7
wide hopper_backward_dkdv: 2 tt.store, 13 warp_group_dot, 6 async_tma, 58 barrier, 2 fence; 265be988bae19c67
windows short_forward: 2 tt.dot, 5 tt.load, 4 tt.store; c804aba4b185e54e
windows short_backward: 5 tt.dot, 8 tt.load, 3 tt.store; b5f4414842b8eadf
prompt short_forward: 2 tt.dot, 5 tt.load, 5 tt.store; 71fe14a5ff8596a0
prompt short_backward: 5 tt.dot, 8 tt.load, 3 tt.store; a11581cc7da48da5""",
    )
