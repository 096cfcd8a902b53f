import json
import math
from dataclasses import fields
from html.parser import HTMLParser

import pytest
from rich.console import Console

from inductor_ext.records import Check, Site
from inductor_ext.reporting import Report
from tests.public.helpers import ROOT, python

pytestmark = pytest.mark.core


def layer(number, error=1e-3, status="fused", **more):
    checks = [Check(step, "output", "accuracy", "norm", error, 2e-3, 4e-3, error <= 4e-3) for step in (0, 50)]
    known = dict(latest={"output": checks[-1]}, worst={"output": checks[-1]}, history=checks)
    return Site(status, "", "/x/site-packages/lib/gpt.py:7", "portable", module=f"h.{number}.fc1", **known | more)


def test_showing_a_report_leaves_pythons_random_state():
    code = "import random; from inductor_ext.reporting import Report; state = random.getstate(); print(Report([]))"
    assert python("-c", f"{code}; print(state == random.getstate())").stdout.endswith("True\n")


def test_identical_layers_fold_and_show_the_worst_of_them():
    sites = [layer(0), layer(1, 3e-3), layer(2), layer(3, 0.5, "rejected"), layer(10)]
    lines = [" ".join(line.split()) for line in str(Report(sites)).splitlines()]
    assert lines[0] == "5 attention sites: 1 rejected, 4 fused"
    assert lines[2:4] == [
        "rejected 1 lib/gpt.py:7 h.3.fc1 - portable 5.0e-01 / 4.0e-03 output",
        "fused 4 lib/gpt.py:7 h.{0-2,10}.fc1 - portable 3.0e-03 / 4.0e-03 output",
    ]


def test_layers_that_a_range_excludes_fold_too():
    patterns = ["h.0", "h.1", "h.2", "h.3.fc1", "gpt.py:7"]
    sites = [
        Site("declined", f"excluded by the pattern {pattern!r}", "gpt.py:7", module=f"h.{n}.fc1", excluded=True)
        for n, pattern in enumerate(patterns)
    ]
    for text in (str(Report(sites)), Report(sites).details()):
        reasons = [line.partition("the pattern ")[2].strip() for line in text.splitlines() if "the pattern" in line]
        assert reasons == ["'h.{0-2}'", "'h.3.fc1'", "'gpt.py:7'"] and "h.{0-2}.fc1" in text


def test_a_narrow_terminal_breaks_no_name():
    console = Console(width=60, record=True)
    console.print(Report([layer(0, operands={"query": "bfloat16[16, 12, 1024, 64]"})]))
    text = console.export_text()
    for name in ("lib/gpt.py:7", "h.0.fc1", "bfloat16[16, 12, 1024, 64]", "1.0e-03 / 4.0e-03 output"):
        assert name in text


def test_layers_with_other_shapes_stay_apart():
    text = str(Report([layer(n, operands={"query": f"float32[{n}]"}) for n in (0, 1)]))
    assert "h.0.fc1" in text and "h.1.fc1" in text


def test_users_text_stays_text_and_on_one_line():
    code = "x[bold] = y[/i] :smile: " + "long " * 60 + "end"
    site = Site("declined", "why", "a.py:1", stopped_at="a.py:2", stopped_code=code, advice="fix\x1b[2J")
    for text in (str(Report([site])), Report([site]).details()):
        assert f"a.py:2  {code}" in text
        assert "\x1b" not in text


def test_json_is_strict_with_errors_that_are_not_finite():
    text = Report([layer(0, math.nan), layer(1, math.inf)]).to_json()
    data = json.loads(text, parse_constant=pytest.fail)
    assert data["version"] == 1
    assert [site["worst"]["output"]["error"] for site in data["sites"]] == [None, None]


def test_a_report_is_a_snapshot():
    site = layer(0)
    report = Report([site])
    site.status = "rejected"
    site.history.clear()
    assert (report.sites[0].status, len(report.sites[0].history)) == ("fused", 2)


def test_scalars_keep_sites_of_one_module_apart():
    scalars = Report([layer(0), layer(0, 2e-3)]).scalars()
    assert scalars["inductor_ext/fused"] == 2
    assert scalars["inductor_ext/h.0.fc1/output/error"] == 1e-3
    assert scalars["inductor_ext/h.0.fc1#2/output/worst_share_of_limit"] == 0.5


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_draws_tiles_and_errors_and_escapes_names():
    name = '<script src="x">{{ 7 * 7 }}</script>'
    sites = [layer(0, code=name, tile_picture=["+..", "##+"]), layer(1, math.inf, "rejected")]
    page = Page(Report(sites).to_html(title=name))
    tiles = [(a["class"], a["x"], a["y"], a["width"]) for tag, a in page.tags if tag == "rect"]
    assert tiles == [("partial", "0", "0", "1"), ("full", "0", "1", "2"), ("partial", "2", "1", "1")]
    limit = next(float(a["y1"]) for tag, a in page.tags if tag == "line" and a["stroke"] == "#d13c3c")
    assert [float(a["cy"]) < limit for tag, a in page.tags if tag == "circle"] == [True, True, False, False]
    assert page.text.count(name) == 3
    assert not [tag for tag, a in page.tags if tag == "script" or {"src", "href"} & a.keys()]


def test_an_empty_report_says_so():
    assert str(Report([])) == "No attention sites were found."


def test_the_manual_gives_every_field():
    page = (ROOT / "docs/command-line.md").read_text()
    assert [field.name for field in (*fields(Site), *fields(Check)) if f"`{field.name}`" not in page] == []
