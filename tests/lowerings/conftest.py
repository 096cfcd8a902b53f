import pytest

from inductor_ext import lowerings
from inductor_ext.lowerings.autotune.tuner import Tuner


@pytest.fixture(autouse=True)
def private_caches(request, tmp_path, monkeypatch):
    monkeypatch.setenv("INDUCTOR_EXT_CACHE_DIR", str(tmp_path / "cache"))
    yield
    if "monkeypatch" in request.node._fixtureinfo.argnames:  # plans made under a patch must not outlive it
        lowerings.clear_caches()


@pytest.fixture
def pick_only(monkeypatch):
    """Leaves the tuner the first choice whose name ends in a word, and no fallback."""
    original = Tuner.pick

    def restrict(word):
        def pick(tuner, problem, trial, part, choices, fallbacks, before):
            return original(tuner, problem, trial, part, [x for x in choices if x.name.endswith(word)][:1], [], before)

        monkeypatch.setattr(Tuner, "pick", pick)
        lowerings.clear_caches()

    yield restrict
    lowerings.clear_caches()
