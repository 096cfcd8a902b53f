import re

import pytest

from inductor_ext import lowerings
from inductor_ext.lowerings.codegen import source


@pytest.fixture(autouse=True)
def always_quick(quick):
    pass


@pytest.fixture
def plant(monkeypatch):
    """Changes the text of every kernel that is rendered from now on."""
    hits = []

    def change(pattern, replacement, only=""):
        def finish(text):
            changed, count = re.subn(pattern, replacement, text) if only in text else (text, 0)
            hits.append(count)
            return changed

        monkeypatch.setattr(source, "finish", finish)
        lowerings.clear_caches()

    yield change
    lowerings.clear_caches()
    assert any(hits), "the fault matched no kernel"
