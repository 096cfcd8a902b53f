"""Each kernel's operations: counts of the notable ones, and a hash of their order. A changed device function shows here."""

import json

import pytest

from tests.public.helpers import python

expecttest = pytest.importorskip("expecttest")


@pytest.mark.slow
def test_operations():
    done = python("-m", "tests.golden.operations")
    assert done.returncode == 0, done.stderr[-3000:]
    operations, cache_keys = json.loads(done.stdout)
    assert len(set(cache_keys)) == len(cache_keys)
    expecttest.assert_expected_inline(
        operations,
        """\
portable attention_unread_keys: 3 tt.load, 2 tt.store; f9125d6ff61fb517
portable attention_forward: 4 tt.dot, 14 tt.load, 5 tt.store; cfe0695bd02faf38
portable attention_bias_scan: 1 tt.load, 1 tt.store; a76d63ebbcd2dfaa
portable attention_forward_fixup: 2 tt.dot, 12 tt.load, 4 tt.store; 4e290c53c78acba7
portable attention_backward_dq: 9 tt.dot, 26 tt.load, 9 tt.store; b7d4b1a5b6f4a2dc
portable attention_backward_dkdv: 12 tt.dot, 28 tt.load, 2 tt.store; 1915718b637d695d
portable attention_backward_dbias: 4 tt.dot, 18 tt.load, 1 tt.store; 65966a49e6ad940e
narrow hopper_forward: 3 tt.load, 6 tt.store, 12 warp_group_dot, 20 async_tma, 60 barrier, 6 fence; b0fd04d69d14b6d7
narrow hopper_backward: 3 tt.load, 20 warp_group_dot, 30 async_tma, 60 barrier, 10 fence; 48094f9dbb2f8cf0
wide hopper_forward: 10 tt.store, 16 warp_group_dot, 6 async_tma, 70 barrier; 9d7f6c4765bf485a
wide hopper_backward_dkdv: 2 tt.store, 13 warp_group_dot, 6 async_tma, 58 barrier, 2 fence; 20642b451d4d1b90""",
    )
