import re

import pytest

from inductor_ext import FlagError, config
from inductor_ext.flags import FLAGS, Settings, resolve
from tests.public.helpers import ROOT

pytestmark = pytest.mark.core


def test_options_beat_config_which_beats_the_environment(monkeypatch):
    assert config.check_every == 199
    monkeypatch.setenv("INDUCTOR_EXT_CHECK_EVERY", "1")
    assert config.check_every == 1
    config.check_every = 2
    assert resolve(None)[0].check_every == 2
    assert resolve({"inductor_ext.check_every": 3})[0].check_every == 3
    del config.check_every
    assert config.check_every == 1


def test_other_options_go_on_to_inductor():
    settings, rest = resolve({"inductor-ext.on-reject": "raise", "triton.cudagraphs": True})
    assert (settings, rest) == (Settings(on_reject="raise"), {"triton.cudagraphs": True})


@pytest.mark.parametrize(
    "name, typed, value",
    [
        *[("guard", word, "accuracy") for word in ("1", "true", "ON", "", "  ")],
        *[("guard", word, "off") for word in ("0", "False", " OFF\r", "no")],
        ("guard", '"Parity"', "parity"),
        ("atol", " 1e-3 ", 0.001),
        ("atol", "0", 0.0),
        ("rtol", "None", None),
        ("error_factor", "4", 4.0),
        ("check_every", "1e3", 1000),
        ("check_every", "10_000", 10000),
        ("check_every", "never", 0),
        ("kernel", "TEMPLATE", "template"),
        ("exclude", "vision.py, h.0,", ("h.0", "vision.py")),
        *[("exclude", empty, ()) for empty in ("()", "[]")],
    ],
)
def test_the_environment_is_read_as_people_type_it(monkeypatch, name, typed, value):
    monkeypatch.setenv(f"INDUCTOR_EXT_{name.upper()}", typed)
    assert getattr(config, name) == value


@pytest.mark.parametrize(
    "name, value, message",
    [
        ("guard", "parrity", "accuracy, parity, off. Did you mean 'parity'"),
        ("guard", None, "accuracy, parity, off"),
        ("on_reject", True, "warn, raise, ignore"),
        *[("atol", value, "finite number") for value in (-1, "nan", float("inf"), "0,001", True, [1])],
        ("error_factor", None, "finite number"),
        *[("check_every", value, "whole number") for value in (-1, 2.5, "1,000", True, "inf")],
        *[("exclude", value, "glob patterns") for value in (3, [re.compile("a")], b"a")],
    ],
)
def test_a_bad_value_is_refused_by_every_route(name, value, message):
    with pytest.raises(FlagError, match=f"config.{name}.*{message}"):
        setattr(config, name, value)
    with pytest.raises(FlagError, match=message):
        config.patch({name: value})
    with pytest.raises(FlagError, match=f"option 'inductor_ext.{name}'.*{message}"):
        resolve({f"inductor_ext.{name}": value})
    assert resolve(None)[0] == Settings()


def test_an_unknown_name_gets_the_nearest_and_the_valid_ones(monkeypatch):
    with pytest.raises(AttributeError, match="Did you mean 'guard'.*check_every"):
        config.gaurd = "off"
    for key in ("inductor_ext.gaurd", "guard", "inductor_ext.config.guard"):
        with pytest.raises(FlagError, match="Did you mean 'inductor_ext.guard'"):
            resolve({key: "off"})
    monkeypatch.setenv("INDUCTOR_EXT_GAURD", "off")
    with pytest.raises(FlagError, match="Did you mean 'INDUCTOR_EXT_GUARD'"):
        resolve(None)


def test_patch_nests_decorates_and_restores():
    config.guard = "parity"
    with pytest.raises(KeyError), config.patch("guard", "off"), config.patch({"atol": 1}, rtol=2):
        assert (config.guard, config.atol, config.rtol) == ("off", 1, 2)
        raise KeyError
    read = config.patch(kernel="template")(lambda: config.kernel)
    assert [read(), read()] == ["template", "template"]
    assert resolve(None)[0] == Settings(guard="parity")


@pytest.mark.parametrize(
    "pattern, excluded",
    [
        *[(p, True) for p in ("gpt.py", "gpt.py:12", "models/*.py", "./models/gpt.py", "/home/a[1]/models/gpt.py")],
        *[(p, True) for p in ("transformer", "h.10", "h.*.attn", "attn", "*")],
        *[(p, False) for p in ("gpt.py:1", "pt.py", "h.1", "att", "home")],
    ],
)
def test_exclude(pattern, excluded):
    found = Settings(exclude=(pattern,)).excludes("/home/a[1]/models/gpt.py:12", "transformer.h.10.attn")
    assert found == (pattern if excluded else None)


def test_the_manual_gives_every_flag_with_its_default():
    page = (ROOT / "docs/usage.md").read_text()
    assert [name for name, flag in FLAGS.items() if f"| `{name}` | `{flag.default}` |" not in page] == []


@pytest.mark.parametrize(
    "typed",
    [
        "a.py; h.[01].attn;h.2,h.3;h.10",
        "a.py\r\nh.[01].attn\th.{2-3, 10}\n",
        """["a.py", 'h.[01].attn', "h.{2,3,10}"]""",
        "('a.py', 'h.10', 'h.2', 'h.3', 'h.[01].attn')",  # as `doctor` shows it
        '"a.py","h.[01].attn","h.2","h.3","h.10"',
    ],
)
def test_exclude_as_people_type_it(typed, monkeypatch):
    monkeypatch.setenv("INDUCTOR_EXT_EXCLUDE", typed)
    assert config.exclude == ("a.py", "h.10", "h.2", "h.3", "h.[01].attn")
