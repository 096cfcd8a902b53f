import pytest

from inductor_ext import lowerings


@pytest.fixture(autouse=True)
def private_caches(request, tmp_path, monkeypatch):
    monkeypatch.setenv("INDUCTOR_EXT_CACHE_DIR", str(tmp_path / "cache"))
    yield
    if "monkeypatch" in request.node._fixtureinfo.argnames:  # plans made under a patch must not outlive it
        lowerings.clear_caches()
