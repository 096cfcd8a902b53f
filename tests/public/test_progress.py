import io
import logging
import sys
import time

import pytest

from inductor_ext import progress
from tests.attention import check, plain, qkv


class Screen(io.StringIO):
    is_terminal = False

    def isatty(self):
        return self.is_terminal

    def wait_for(self, text):
        deadline = time.monotonic() + 10
        while text not in self.getvalue():
            assert time.monotonic() < deadline, self.getvalue()
            time.sleep(0.01)


@pytest.fixture
def screen(monkeypatch):
    shown = Screen()
    monkeypatch.setattr(progress.log, "handlers", [logging.StreamHandler(shown)])
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    return shown


def test_quick_work_says_nothing(screen):
    with progress.task("resting"):
        pass
    assert screen.getvalue() == ""


def test_a_slow_build_says_what_it_is_doing(screen, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE", 0.0)
    check(plain, *qkv(1, 11, 40, grad=False))
    assert "inductor_ext: making the forward kernels for 11 x 11" in screen.getvalue()


def test_a_terminal_gets_a_bar(screen, monkeypatch):
    screen.is_terminal = True
    monkeypatch.setattr(sys, "stderr", screen)
    with progress.task("tuning [h.0]", patience=0), progress.task("building " + 9 * "many ", 4) as inner:
        inner.advance()
        screen.wait_for("25%")
    assert all(part in screen.getvalue() for part in ("tuning [h.0]: building", "(1/4)", "0:00:0"))
