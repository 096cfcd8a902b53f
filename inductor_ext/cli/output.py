"""Where a command's own output goes, beside that of the script which it runs."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import RenderableType

from inductor_ext.cli.script import Script
from inductor_ext.errors import InductorExtError
from inductor_ext.reporting import Report, text


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    print(f"inductor-ext: {message}", file=sys.__stderr__, flush=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InductorExtError(f"cannot write to '{path}': {error.strerror}") from None


class Output:
    """Made before the script runs, so that a bad path fails then and not after."""

    def __init__(self, script: Script, as_json: bool, html: Path | None) -> None:
        self._script, self._as_json, self._html = script, as_json, html
        if html:
            if html.suffix.lower() == ".py" or html.resolve() == Path(script.name).resolve():
                raise InductorExtError(f"--html takes the name of the page to write, and '{html.name}' is a script")
            with writing(html):
                html.parent.mkdir(parents=True, exist_ok=True)
                html.open("a").close()
        sys.stdout.flush()
        # Our own handle, which the script can neither close nor replace.
        self._stdout = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
        if as_json:
            # For good, and by descriptor: child processes, C code and exit handlers print too.
            os.dup2(2, 1)

    def show(self, report: Report, as_text: RenderableType) -> None:
        with suppress(BrokenPipeError), self._stdout:
            if self._as_json:
                print(report.to_json(), file=self._stdout)
            else:
                text.show(as_text, self._stdout)
        if self._html:
            page = report.to_html(f"Attention in {self._script.name}")
            with writing(self._html):
                self._html.write_text(page, encoding="utf-8", errors="backslashreplace")
            say(f"wrote {self._html}")
