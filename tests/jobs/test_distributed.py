"""Two real ranks, on gloo over loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("case", ["ddp", "fsdp", "tensor_parallel"])
def test_two_ranks(case, tmp_path, device):
    if device == "cuda":
        pytest.skip("the ranks run in Triton's interpreter")
    env = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    commands = [[sys.executable, "-m", "tests.jobs.ranks", case, str(rank), str(tmp_path)] for rank in range(2)]
    logs = [tmp_path / f"rank{rank}.log" for rank in range(2)]
    ranks = [
        subprocess.Popen(c, env=env, stdout=log.open("w"), stderr=subprocess.STDOUT) for c, log in zip(commands, logs)
    ]
    try:
        codes = [rank.wait(timeout=400) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert codes == [0, 0], "\n".join(log.read_text()[-3000:] for log in logs)
