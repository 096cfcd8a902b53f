import pytest

from inductor_ext import lowerings
from inductor_ext.lowerings.codegen import source
from tests.faults import with_fault


@pytest.fixture(autouse=True)
def always_quick(quick):
    pass


@pytest.fixture
def plant(monkeypatch):
    """Changes the text of every kernel that is built from now on."""
    hits = []

    def change(pattern, replacement, only=""):
        monkeypatch.setattr(source, "finish", with_fault(pattern, replacement, only, hits))
        lowerings.clear_caches()

    yield change
    lowerings.clear_caches()
    assert any(hits), "the fault matched no kernel"
