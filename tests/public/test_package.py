import shutil
import zipfile

import pytest
import torch

import inductor_ext
from tests.public.helpers import ROOT, python

pytestmark = pytest.mark.core


def test_import_and_help_need_no_torch():
    code = "import sys; sys.modules['torch'] = None; from inductor_ext.cli.main import main; main(['--help'])"
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
    assert "doctor" in done.stdout and "INDUCTOR_EXT_GUARD" in done.stdout


def test_an_old_torch_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    with pytest.raises(inductor_ext.InductorExtError, match=r"needs torch 2.11 or later, but this is torch 2.9.1"):
        inductor_ext.enable()


@pytest.mark.slow
def test_without_triton_a_site_runs_on_the_library_or_is_declined_with_that_reason():
    code = """
import sys; sys.modules["triton"] = None
import torch, inductor_ext
from inductor_ext.entry import register
from tests.attention import check, check_declined, plain, qkv, scores
register()
assert check(plain, *qkv(2, 8, 16)).kernel in ("flash_cpu", "efficient")
inductor_ext.reset()
check_declined(lambda q, k, v: scores(q, k).tanh().softmax(-1) @ v, *qkv(2, 8, 16), reason="Triton is not installed")
"""
    done = python("-c", code)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.slow
def test_the_wheel_holds_every_source_file_under_one_name(tmp_path):
    source = tmp_path / "source"
    folders = {"inductor_ext": "", "patterns": "inductor_ext/", "lowerings": "inductor_ext/"}
    for folder in folders:
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    files = (path.relative_to(source) for folder in folders for path in (source / folder).rglob("*") if path.is_file())
    expected = {folders[path.parts[0]] + path.as_posix() for path in files}

    # By way of the source archive, which is how `python -m build` makes a release.
    done = python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)
    assert done.returncode == 0, done.stdout + done.stderr
    (wheel,) = tmp_path.glob("*.whl")
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert names == expected
    assert "inductor_ext/py.typed" in names
    assert {
        "inductor_ext/reporting/page.html.jinja",
        "inductor_ext/lowerings/backends/hopper/kernels/forward.py",
    } <= names
