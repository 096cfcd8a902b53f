"""What `compat/triton.py` and `compat/sdpa.py` take for granted. Compiling is in `lowerings/test_compile.py`."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from triton.backends.nvidia import driver

from inductor_ext.compat import sdpa, triton

pytestmark = pytest.mark.core


@pytest.fixture(autouse=True)
def no_card_needed(monkeypatch):
    """Newer launchers look their driver up at each call."""
    monkeypatch.setattr("triton.runtime.driver", SimpleNamespace(active=None))


def loaded(launch, encodings=()):
    """Triton's own launcher around `launch`, which stands for its compiled code."""
    run = object.__new__(driver.CudaLauncher)
    for name in inspect.getsource(driver.CudaLauncher.__init__).split("self.")[1:]:
        setattr(run, name.split()[0], 0)
    run.launch = launch
    metadata = SimpleNamespace(tensordesc_meta=encodings)
    return triton.load(SimpleNamespace(run=run, function="function", packed_metadata="metadata", metadata=metadata))


def test_a_launch_reaches_the_compiled_code_with_its_arguments():
    passed = []
    launch, fixed = loaded(lambda *arguments: passed.extend(arguments))
    launch(7, 1, 1, "stream", *fixed, "first", "second")
    assert passed[:5] == [7, 1, 1, "stream", "function"]
    assert passed[-2:] == ["first", "second"] or passed[-1] == ("first", "second")


def test_a_launch_skips_the_launchers_own_python(monkeypatch):
    launch, fixed = loaded(lambda *arguments: None)
    monkeypatch.delattr(driver.CudaLauncher, "__call__")
    launch(1, 1, 1, 0, *fixed, "argument")
    assert not isinstance(launch, driver.CudaLauncher)


def test_descriptors_are_not_encoded_again_at_a_launch():
    def bare(*arguments):
        passed.extend(arguments)

    passed = []
    launch, fixed = loaded(driver.wrap_handle_tensordesc(bare, {"Q": "tensordesc<bf16[64, 64]>"}, [{}]), [{}])
    launch(1, 1, 1, 0, *fixed, "encoded")
    assert passed[-1] in ("encoded", ("encoded",))


@pytest.mark.parametrize("name", ["cudnn", "flash"])
def test_the_libraries_operators_take_our_arguments(name):
    q = torch.empty(2, 3, 128, 64, dtype=torch.bfloat16, device="meta")
    out, lse = getattr(sdpa, name)(q, q, q, True, 0.125)
    assert (out.shape, lse.numel()) == (q.shape, 2 * 3 * 128)
    gradients = getattr(sdpa, f"{name}_backward")(q, q, q, q, out, lse.view(2, 3, 128), True, 0.125)
    assert [each.shape for each in gradients] == [q.shape] * 3


@pytest.mark.parametrize(("name", "device"), [("flash_cpu", "cpu"), ("efficient", "meta")])
def test_the_operators_that_take_a_bias_take_our_arguments(name, device):
    q, bias = torch.randn(2, 3, 5, 8, device=device), torch.randn(2, 1, 1, 5, device=device)
    out, lse = getattr(sdpa, name)(q, q, q, bias, False, 0.125)
    assert (out.shape, lse.shape) == (q.shape, (2, 3, 5))
    gradients = getattr(sdpa, f"{name}_backward")(q, q, q, q, bias, out, lse, False, 0.125)
    assert [each.shape for each in gradients] == [q.shape] * 3
