"""Saved programs are users' files, and open in every later release.

`python -m tests.export.test_stored` writes the files of the present version. Those of earlier ones are never rewritten.
"""

import dataclasses
import json
from pathlib import Path

import pytest
import torch
from torch.export.passes import move_to_device_pass

import inductor_ext
from inductor_ext.integration.export.operators import exported_attention
from inductor_ext.ir import spec, stored
from inductor_ext.ir.expr.operators import OPERATORS
from tests.attention import DEVICE, assert_fused, close, sites
from tests.export import programs
from tests.export.programs import Calls, arguments, exported
from tests.public.helpers import python

pytestmark = pytest.mark.core
SAVED = Path(__file__).parent / "saved"
VERSIONS = range(1, stored.VERSION + 1)
FUNCTIONS = programs.packed_and_grouped, programs.capped, programs.sdpa


def names():
    classes = (stored.StoredSite, *spec.CLASSES)
    local = (spec.SiteSpec, spec.Settings, spec.Tuning, spec.RowMod, spec.ModSource, spec.CacheWrite, spec.Write)
    fields = (
        f"{cls.__name__}.{field.name}" for cls in classes if cls not in local for field in dataclasses.fields(cls)
    )
    return {*fields, *OPERATORS}


def save():
    with inductor_ext.config.patch(check_every=1):
        program = inductor_ext.fuse(exported(*FUNCTIONS, batch=2, length=4))
    for node in program.graph.nodes:
        node.meta = {"val": node.meta.get("val")}  # no paths of the machine
    torch.export.save(program, SAVED / f"version{stored.VERSION}.pt2")
    (SAVED / f"version{stored.VERSION}.txt").write_text("".join(f"{name}\n" for name in sorted(names())))


def test_no_name_of_the_format_is_gone():
    """If one has to go, `stored.py` says what to do."""
    assert set((SAVED / f"version{stored.VERSION}.txt").read_text().split()) <= names()


@pytest.mark.parametrize("version", VERSIONS)
def test_a_saved_program_opens_with_its_flags(version):
    module = move_to_device_pass(torch.export.load(SAVED / f"version{version}.pt2"), DEVICE).module()
    args = arguments(1, 9)
    close(module(*args), Calls(*FUNCTIONS)(*args))
    assert_fused(3)
    inductor_ext.reset()
    with inductor_ext.config.patch(guard="parity"):
        for _ in range(2):
            module(*args)
    assert [(check.step, check.policy) for check in sites()[0].history] == [(1, "parity"), (2, "parity")]


ELSEWHERE = """
import inductor_ext, sys
assert "torch" not in sys.modules
sys.modules["triton"] = None
import torch
from torch._inductor import compile_fx
stock = compile_fx.compile_fx_aot
assert not hasattr(stock, "__wrapped__") and "<inductor_ext." not in repr(sys.meta_path)
assert not [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("inductor_ext")]
module = torch.export.load(sys.argv[1]).module()
assert compile_fx.compile_fx_aot.__wrapped__ is stock
args, want = torch.load(sys.argv[2], map_location="cpu")
torch.testing.assert_close(module(*args), want)
print(inductor_ext.report().to_json())
"""


@pytest.mark.slow
def test_a_plain_import_changes_nothing_until_a_program_loads_and_runs_without_kernels(tmp_path):
    args = arguments(4, 9)
    torch.save((args, Calls(*FUNCTIONS)(*args)), tmp_path / "tensors.pt")
    done = python("-c", ELSEWHERE, SAVED / "version1.pt2", tmp_path / "tensors.pt")
    assert done.returncode == 0, done.stderr[-3000:]
    found = [(site["status"], site["kernel"]) for site in json.loads(done.stdout)["sites"]]
    assert found == [("fused", "flash_cpu"), ("declined", None), ("declined", None)]
    assert done.stderr.count("runs its original operations: Triton is not installed") == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '{"version":99,"site":{"Unheard":1}}',
            f"format version 99, and this release reads up to version {VERSIONS[-1]}",
        ),
        ('{"version":1,"site":{"StoredSite":{"unheard":1}}}', "cannot be read .*unheard"),
        ('{"version":"1","site":[]}', "cannot be read"),
        ('{"version":1,"site":[]}', "cannot be read"),
        ("", "cannot be read"),
    ],
)
def test_a_site_that_this_release_cannot_read_is_a_clear_error(text, message):
    with pytest.raises(inductor_ext.InductorExtError, match=message):
        exported_attention(text, arguments()[:3], [], None)


if __name__ == "__main__":
    save()
