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
portable attention_forward: 4 tt.dot, 14 tt.load, 5 tt.store; ccf255908123c1cf
portable attention_bias_scan: 2 tt.load, 1 tt.store; 2cf48c40b390be82
portable attention_forward_fixup: 2 tt.dot, 25 tt.load, 4 tt.store; 008c03dfa324f250
portable attention_backward_dq: 9 tt.dot, 26 tt.load, 9 tt.store; a8e91403841b76e3
portable attention_backward_dkdv: 12 tt.dot, 28 tt.load, 2 tt.store; fc6c3848716f33ec
portable attention_backward_dbias: 4 tt.dot, 18 tt.load, 1 tt.store; b7af2a2be180a042
narrow hopper_forward: 3 tt.load, 6 tt.store, 12 warp_group_dot, 20 async_tma, 61 barrier, 6 fence; a051b9a9a9000ded
narrow hopper_backward: 3 tt.load, 20 warp_group_dot, 30 async_tma, 60 barrier, 10 fence; 6fce984696ae03ca
wide hopper_forward: 10 tt.store, 16 warp_group_dot, 6 async_tma, 71 barrier; c3110e04b20fe1b5
wide hopper_backward_dkdv: 2 tt.store, 13 warp_group_dot, 6 async_tma, 58 barrier, 2 fence; 00af12b8012c098e
windows short_forward: 2 tt.dot, 5 tt.load, 4 tt.store; a544c901525ad3a2
windows short_backward: 5 tt.dot, 8 tt.load, 3 tt.store; b2b81f7c6555a51e
prompt short_forward: 2 tt.dot, 5 tt.load, 5 tt.store; c5a66ec20b4d9a74
prompt short_backward: 5 tt.dot, 8 tt.load, 3 tt.store; 2a7f2b9cfc5c92a0
video grid_forward: 2 tt.dot, 3 tt.load, 5 tt.store; 9bd8e9bcb9d131a8
video grid_backward_dq: 3 tt.dot, 6 tt.load, 1 tt.store; ff145a62ce50e6dc
video grid_backward_dkdv: 4 tt.dot, 6 tt.load, 2 tt.store; 5c3695a894a42477""",
    )
