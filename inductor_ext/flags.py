"""The flags, each declared once in `Settings`, and their three sources: options, `config`, the environment."""

from __future__ import annotations

import difflib
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from typing import Any, Literal

OPTION_PREFIX = "inductor_ext."
ENV_PREFIX = "INDUCTOR_EXT_"
# Variables that are read elsewhere, because they do not change what is compiled.
OTHER_VARIABLES = ("INDUCTOR_EXT_CACHE_DIR", "INDUCTOR_EXT_RUN")

_YES = ("1", "true", "yes", "on")
_NO = ("0", "false", "no", "off", "none")


class FlagError(ValueError):
    """A flag was given a value that it cannot take."""


class UnknownFlagError(FlagError, AttributeError):
    """There is no flag of that name."""


def _nearest(word: str, valid: Iterable[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(word, list(valid), n=1)
    return f" Did you mean '{prefix}{close[0]}'?" if close else ""


def _one_of(*choices: str, **aliases: tuple[str, ...]) -> Callable[[object], str]:
    spellings = {word: choice for choice in choices for word in (choice, *aliases.get(choice, ()))}

    def parse(value: object) -> str:
        word = str(value).strip().lower()
        if value is None or word not in spellings:
            raise ValueError(f"Valid values: {', '.join(choices)}.{_nearest(word, choices)}")
        return spellings[word]

    return parse


def _as_float(value: Any) -> float:
    """NaN for whatever is not a number, so that every range check fails on it."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _number(value: object) -> float:
    number = _as_float(value)
    if not 0 <= number < math.inf:
        raise ValueError("It takes a finite number that is not negative, such as 2, 0.5 or 1e-3.")
    return number


def _tolerance(value: object) -> float | None:
    return None if str(value).strip().lower() == "none" else _number(value)


def _steps(value: object) -> int:
    number = 0.0 if str(value).strip().lower() in (*_NO, "never") else _as_float(value)
    if not (number >= 0 and number.is_integer()):
        raise ValueError("It takes a whole number of steps, such as 500, or 0 for no re-checks.")
    return int(number)


def _globs(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = re.sub(r"""(?s)^\s*[\[(](\s*['"].*|)[])]\s*$""", r"\1", value)  # a list or a tuple, as Python prints it
        value = re.split(r"[,;\t\r\n](?![^{]*})", value)
    items = [] if value is None else list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(item, (str, os.PathLike)) for item in items):
        raise ValueError("It takes glob patterns: a list of strings, or one string with commas between them.")
    stripped = (os.fspath(item).strip().strip("'\"") for item in items)
    return tuple(sorted({pattern for item in stripped if item for pattern in _for_each_layer(item)}))


def _for_each_layer(pattern: str) -> list[str]:
    """Spells out the layers that a report folds, as in "h.{0-2,10}.attn"."""
    if (folded := re.search(r"{(\d{1,4}(?:[-,]\s*\d{1,4})*)}", pattern)) is None:
        return [pattern]
    runs = re.findall(r"(\d+)(?:-(\d+))?", folded[1])
    numbers = (number for first, last in runs for number in range(int(first), int(last or first) + 1))
    return [each for n in numbers for each in _for_each_layer(pattern.replace(folded[0], str(n), 1))] or [pattern]


def _flag(default: object, parse: Callable[[Any], object], doc: str) -> Any:
    return field(default=default, metadata={"parse": parse, "doc": doc})


def _runs(parts: list[str]) -> Iterator[list[str]]:
    return (parts[start:end] for start in range(len(parts)) for end in range(start + 1, len(parts) + 1))


@dataclass(frozen=True)
class Settings:
    """The value of every flag for one compile."""

    guard: Literal["accuracy", "parity", "off"] = _flag(
        "accuracy",
        _one_of("accuracy", "parity", "off", accuracy=_YES, off=_NO),
        "What a fused site is held to: accuracy (against float64), parity (against eager) or off.",
    )
    error_factor: float = _flag(2.0, _number, "Under accuracy, how many times eager's own error a site may have.")
    atol: float | None = _flag(None, _tolerance, "Under parity, the absolute tolerance. None picks it by dtype.")
    rtol: float | None = _flag(None, _tolerance, "Under parity, the relative tolerance. None picks it by dtype.")
    check_every: int = _flag(
        199,
        _steps,
        "Steps between re-checks, or 0 for none. The default skips those that would take over 1% of the time.",
    )
    on_reject: Literal["warn", "raise", "ignore"] = _flag(
        "warn",
        _one_of("warn", "raise", "ignore"),
        "When the guard rejects a site: warn and fall back, raise, or ignore (fall back without a warning).",
    )
    kernel: Literal["auto", "template"] = _flag(
        "auto",
        _one_of("auto", "template"),
        "auto lets PyTorch's own fused kernels compete with ours. template leaves them out.",
    )
    exclude: tuple[str, ...] = _flag((), _globs, "Glob patterns of files or modules whose sites stay with Inductor.")

    def excludes(self, source: str, module: str) -> str | None:
        """The first `exclude` pattern that matches a site's "file:line" or its module path, if any does.

        A pattern may match the end of the file's path, with or without the line, or any run of whole
        names in the module path.
        """
        if not self.exclude:
            return None
        path = source.split("/")
        tails = ["/".join(path[start:]) for start in range(len(path))]
        names = {*tails, *(tail.rpartition(":")[0] for tail in tails), *map(".".join, _runs(module.split(".")))} - {""}
        for pattern in self.exclude:
            glob = pattern.removeprefix("./")
            if any(name == glob or fnmatchcase(name, glob) for name in names):
                return pattern
        return None


FLAGS = {flag.name: flag for flag in fields(Settings)}


def _unknown(spelled: str, name: str, valid: Iterable[str], prefix: str = "") -> UnknownFlagError:
    listed = ", ".join(prefix + flag for flag in valid)
    return UnknownFlagError(f"inductor_ext has no flag '{spelled}'.{_nearest(name, valid, prefix)} Valid: {listed}.")


def _parse(name: str, value: object, spelled: str) -> Any:
    try:
        return FLAGS[name].metadata["parse"](value)
    except ValueError as error:
        raise FlagError(f"{value!r} is not a valid value for {spelled}. {error}") from None


def _from_config(name: str, value: object) -> object:
    if name not in FLAGS:
        raise _unknown(name, name, FLAGS)
    return _parse(name, value, f"inductor_ext.config.{name}")


def _from_environment() -> dict[str, Any]:
    values = {}
    names = {flag.upper(): flag for flag in FLAGS}
    for variable in os.environ:
        if not variable.startswith(ENV_PREFIX) or variable in OTHER_VARIABLES:
            continue
        suffix = variable.removeprefix(ENV_PREFIX)
        if suffix not in names:
            raise _unknown(variable, suffix.upper(), names, ENV_PREFIX)
        # Files of variables, as Docker reads them, leave their quotes in the value.
        if text := os.environ[variable].strip().strip("'\"").strip():
            values[names[suffix]] = _parse(names[suffix], text, variable)
    return values


_assigned: dict[str, Any] = {}


class Config:
    """The flags of this process, as attributes. A change takes effect at the next compile.

    A flag that was never assigned, or was deleted, comes from the environment or has its default.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in FLAGS:
            raise _unknown(name, name, FLAGS)
        return getattr(resolve(None)[0], name)

    def __setattr__(self, name: str, value: object) -> None:
        _assigned[name] = _from_config(name, value)

    def __delattr__(self, name: str) -> None:
        if name not in FLAGS:
            raise _unknown(name, name, FLAGS)
        _assigned.pop(name, None)

    def __dir__(self) -> list[str]:
        return [*FLAGS, "patch"]

    def __repr__(self) -> str:
        return repr(resolve(None)[0]).replace("Settings", "inductor_ext.config", 1)

    def patch(self, flags: Mapping[str, object] | str | None = None, value: object = None, /, **named: object) -> Any:
        """Set flags inside a `with` block or a decorated function.

        As in torch's own configs: `patch(guard="off")`, `patch("guard", "off")` or `patch({"guard": "off"})`.
        """
        given = {flags: value} if isinstance(flags, str) else dict(flags or {})
        return _patched({name: _from_config(name, new) for name, new in (given | named).items()})


@contextmanager
def _patched(values: dict[str, object]) -> Iterator[None]:
    before = {name: _assigned[name] for name in values if name in _assigned}
    _assigned.update(values)
    try:
        yield
    finally:
        for name in values:
            _assigned.pop(name, None)
        _assigned.update(before)


config = Config()


def resolve(
    options: Mapping[str, Any] | None, defaults: Mapping[str, Any] | None = None
) -> tuple[Settings, dict[str, Any]]:
    """The settings for a compile with these `options`, and the options that are left for Inductor."""
    saved = {name: _parse(name, value, f"the saved flag '{name}'") for name, value in (defaults or {}).items()}
    ours, others = {}, {}
    for key, value in (options or {}).items():
        spelled = key.replace("-", "_")  # as Inductor reads its own keys
        name = spelled.removeprefix(OPTION_PREFIX)
        if name in FLAGS and name != spelled:
            ours[name] = _parse(name, value, f"the option '{key}'")
        elif name in FLAGS or spelled.lower().startswith(OPTION_PREFIX[:-1]):
            raise _unknown(key, name.rpartition(".")[2].lower(), FLAGS, OPTION_PREFIX)
        else:
            others[key] = value
    return Settings(**(saved | _from_environment() | _assigned | ours)), others
