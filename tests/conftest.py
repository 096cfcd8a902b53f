import gc
import itertools
import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this when it is imported, which torch._dynamo does.
    os.environ["TRITON_INTERPRET"] = "1"

import inductor_ext  # noqa: E402
from inductor_ext.entry import register  # noqa: E402
from inductor_ext.runtime.guarding import watches  # noqa: E402
from tests.attention import without_codegen  # noqa: E402

# Tracing and the interpreter make many short-lived objects, and each full collection walks all of torch.
gc.set_threshold(50_000)
# For a line of its log, Dynamo times each graph's guards after flushing the CPU's caches.
torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA card"))


def pytest_sessionfinish():
    inductor_ext.reset()  # or the last test's run is warned of when Python exits


def pytest_make_parametrize_id(val):
    """Types and shapes go by their values, not by their places in a list."""
    if isinstance(val, torch.dtype):
        return str(val).removeprefix("torch.")
    if isinstance(val, tuple) and all(type(size) is int for size in val):
        return "x".join(map(str, val)) or "scalar"
    return None


@pytest.fixture
def device():
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def quick():
    with without_codegen():
        yield


@pytest.fixture(autouse=True)
def skips_blocks(monkeypatch):
    """Nearly every site here is tiny, and on a card would leave its block mask untested."""
    if HAS_GPU:
        monkeypatch.setattr("inductor_ext.integration.fuse_attention.TINY_WORK", 0)


@pytest.fixture(autouse=True)
def fresh_state():
    torch._dynamo.reset()
    torch.manual_seed(0)
    register()
    inductor_ext.reset()
    watches._turns = itertools.count()  # or the steps in which a site is read would depend on the tests before
