"""A second process finds its templates compiled, and no state of the cache changes the text that they give."""

import sys
from unittest import mock

import jinja2
import pytest
from triton.runtime.cache import FileCacheManager

from inductor_ext.lowerings.codegen import source, template_cache

pytestmark = pytest.mark.core
TEXT = "x = 12345 + 2\n"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Renders as a new process would. Gives the text, and whether the template had to be compiled."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(source, "_environment", source._environment.__wrapped__)
    (tmp_path / "kernel.jinja").write_text("x = 12345 + {{ n }}\n")

    def render():
        real = jinja2.Environment.compile
        with mock.patch.object(jinja2.Environment, "compile", autospec=True, side_effect=real) as spy:
            return source.render_file(tmp_path / "kernel.jinja", {"n": 2}), spy.called

    return render


def test_a_second_process_compiles_nothing(start):
    assert [start(), start()] == [(TEXT, True), (TEXT, False)]


def test_a_changed_template_is_compiled_again(start, tmp_path):
    start()
    (tmp_path / "kernel.jinja").write_text("x = 54321 + {{ n }}\n")
    assert start() == ("x = 54321 + 2\n", True)


@pytest.mark.parametrize(
    "change", [(template_cache, "sources_digest", lambda: "other"), (jinja2, "__version__", "0"), (sys, "version", "0")]
)
def test_other_versions_keep_their_own_entries(start, change):
    start()
    with mock.patch.object(*change):
        assert start() == (TEXT, True)
    assert start() == (TEXT, False)


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data.replace(b"12345", b"12346")],
    ids=["empty", "cut short", "still loads"],
)
def test_a_damaged_entry_is_replaced(start, tmp_path, damage):
    start()
    (entry,) = (tmp_path / "cache").rglob("*.template")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [start(), start()] == [(TEXT, True), (TEXT, False)]


@pytest.mark.parametrize("fault", ["no folder", "full", "no Triton"])
def test_an_unusable_cache_only_costs_the_compile(start, tmp_path, monkeypatch, fault):
    if fault == "no folder":
        (tmp_path / "cache").touch()
    elif fault == "full":
        monkeypatch.setattr(FileCacheManager, "put", mock.Mock(side_effect=OSError(28, "No space left on device")))
    else:
        monkeypatch.setitem(sys.modules, "triton.runtime.cache", None)
    assert [start(), start()] == [(TEXT, True), (TEXT, True)]
