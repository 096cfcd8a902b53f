"""The manual's C++ program, built with the manual's command."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tests.attention import DEVICE, sites, statuses
from tests.public.helpers import ROOT


def first_block(language):
    return re.search(rf"^```{language}\n(.*?)^```", (ROOT / "docs/export.md").read_text(), re.MULTILINE | re.DOTALL)[1]


@pytest.mark.slow
def test_a_package_runs_in_a_program_without_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "fuse_page.py").write_text(first_block("python"))
    torch._inductor.aoti_compile_and_package(__import__("fuse_page").fused, package_path="package.pt2")
    assert statuses() == ["fused"] and (sites()[0].kernel == "sdpa") == (DEVICE == "cpu")

    (tmp_path / "main.cpp").write_text(first_block("cpp"))
    environment = os.environ | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    done = subprocess.run(["sh", "-ec", first_block("sh")], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert float(done.stdout.removeprefix("error ")) < 1e-4
