"""What `inductor_ext.report()` and `inductor_ext.explain()` return."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Iterable
from dataclasses import asdict
from types import ModuleType
from typing import Any, get_args

from inductor_ext import progress
from inductor_ext.records import Note, Site, Status
from inductor_ext.reporting.bench import Bench
from inductor_ext.reporting.groups import fold, short_path

JSON_VERSION = 1


def _snapshot(site: Site) -> Site:
    # Each container is copied in one step, so another thread may go on recording meanwhile.
    return Site(**{name: copy.copy(value) for name, value in vars(site).items()})


def _plain(value: Any) -> Any:
    """The value in JSON's own types. It has no NaN or infinity, so they become null."""
    if isinstance(value, Note):
        return str(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _text() -> ModuleType:
    """The module for terminals. Rich is loaded only once a report is shown."""
    progress.import_rich()
    from inductor_ext.reporting import text

    return text


class Report:
    """The sites as they were when the report was made. Print it for a table."""

    def __init__(self, sites: Iterable[Site], bench: Bench | None = None) -> None:
        self.sites, self.bench = [_snapshot(site) for site in sites], bench

    def counts(self) -> dict[str, int]:
        """The number of sites of each status."""
        return {status: sum(site.status == status for site in self.sites) for status in get_args(Status)}

    def scalars(self) -> dict[str, float]:
        """Flat figures for TensorBoard and its like: the counts, the largest logits, and each tensor's checks."""
        scalars = {f"inductor_ext/{status}": float(count) for status, count in self.counts().items()}
        names: set[str] = set()
        for site in self.sites:
            name = base = site.module or short_path(site.source).rpartition("/")[2]
            repeat = 1
            while name in names:
                repeat += 1
                name = f"{base}#{repeat}"
            names.add(name)
            for layer, logit in sorted({each.layer: each.value for each in site.logits}.items()):
                scalars[f"inductor_ext/{name}/largest_logit" + (f"#{layer + 1}" if layer else "")] = logit
            for tensor, check in site.latest.items():
                prefix = f"inductor_ext/{name}/{tensor}"
                scalars[f"{prefix}/error"] = check.error
                scalars[f"{prefix}/eager_error"] = check.eager_error
                scalars[f"{prefix}/limit"] = check.limit
                scalars[f"{prefix}/worst_share_of_limit"] = site.worst.get(tensor, check).severity()
        return scalars

    def to_dict(self) -> dict[str, Any]:
        found = {"version": JSON_VERSION, "sites": [_plain(asdict(site)) for site in self.sites]}
        return found if self.bench is None else found | {"bench": _plain(asdict(self.bench))}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def to_html(self, title: str = "Attention sites") -> str:
        """One self-contained page, with each block mask and the guard's errors over time."""
        from inductor_ext.reporting.page import render

        return render(fold(self.sites), title, self.bench)

    def details(self) -> str:
        """All that is known of each site, as `inductor-ext dump` prints it."""
        text = _text()
        return text.plain(text.details(fold(self.sites)))

    def __rich__(self) -> Any:
        return _text().summary(fold(self.sites))

    def __repr__(self) -> str:
        return _text().plain(self.__rich__())
