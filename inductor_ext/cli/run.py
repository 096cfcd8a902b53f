"""`inductor-ext run`: this process becomes the script's, so that its output, signals and exit status are its own."""

from __future__ import annotations

import os
import re
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from inductor_ext.cli.script import Script
from inductor_ext.errors import InductorExtError

STARTUP = str(Path(__file__).absolute().parent / "startup")


def _python() -> list[str]:
    """With the options that it has now, such as torchrun's -u, but for those that would skip our start-up code."""
    options = sys.orig_argv[1 : -len(sys.argv)]
    if options and re.fullmatch(r"-[a-zA-Z]*m", options[-1]):
        options[-1] = options[-1][:-1]
    options = [re.sub("[EIS]", "", each) if re.fullmatch(r"-[bBdEiIOPqsSuv]+", each) else each for each in options]
    return [sys.executable, *(each for each in options if each != "-")]


def _command(words: Sequence[str], is_module: bool) -> list[str]:
    name = Script.name_in(words)
    # A file or folder here comes before a program of the same name, as it does for `python NAME`.
    is_program = not is_module and not name.endswith(".py") and (os.sep in name or not os.path.exists(name))
    if is_program and shutil.which(name):
        return list(words[words.index(name) :])
    if name.endswith(".sh") and os.path.isfile(name):
        raise InductorExtError(f"'{name}' is a shell script. Run: inductor-ext run bash {name}")
    script = Script.find(words, is_module)
    return [*_python(), "-m" if is_module else "--", script.name, *script.args]


def run(words: Sequence[str], is_module: bool) -> int:
    """It returns only by raising."""
    command = _command(words, is_module)
    descriptor, marker = tempfile.mkstemp(prefix="inductor-ext-run-")
    os.close(descriptor)
    path = [STARTUP, *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "INDUCTOR_EXT_RUN": f"{os.getpid()}:{marker}"}
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        os.remove(marker)
        raise InductorExtError(f"cannot run '{command[0]}': {error.strerror}") from None
