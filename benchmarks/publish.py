"""Put the tables and the chart of benchmarks/results/*.json into docs/performance.md."""

from __future__ import annotations

import argparse
import json
import math
import re
from pathlib import Path
from typing import Any

from benchmarks.harness import tables

ROOT = Path(__file__).parent.parent
COLOURS = {"inductor": "#b4b9c2", "template": "#8fbce6", "inductor_ext": "#1b64b0"}


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    cases = results["rows"]
    figure = Figure(figsize=(10, 1.5 + 0.42 * len(cases)), layout="constrained")
    plots = figure.subplots(1, 2, sharey=True)
    for plot, (name, title) in zip(plots, tables.PASSES.items()):
        for offset, (side, colour) in zip((-0.27, 0, 0.27), COLOURS.items()):
            if not any(side in case for case in cases.values()):
                continue
            speeds = [tables.speedup(case, side, f"{name}_ms") or math.nan for case in cases.values()]
            places = [place + offset for place in range(len(cases))]
            bars = plot.barh(places, speeds, height=0.26, color=colour, label=tables.TITLES[side])
            if side == "inductor_ext":
                plot.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        plot.axvline(1, color="black", linewidth=0.8)
        plot.set(title=title, xlabel="Speed relative to the fastest rewrite")
        plot.set_yticks(range(len(cases)), list(cases))
        plot.set_ylim(len(cases) - 0.5, -0.5)
        plot.margins(x=0.1)
        plot.spines[["top", "right"]].set_visible(False)
    figure.legend(*plots[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(f"{results['device']}, torch {results['torch']}")
    figure.savefig(path, dpi=110)


def _fill(page: str, suite: str, text: str) -> str:
    filled, count = re.subn(
        rf"(<!-- {suite} -->\n).*?(<!-- /{suite} -->)", lambda m: m[1] + text + m[2], page, flags=re.DOTALL
    )
    if not count:
        raise SystemExit(f"The page has no <!-- {suite} --> ... <!-- /{suite} --> section.")
    return filled


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, default=sorted(ROOT.glob("benchmarks/results/*.json")))
    parser.add_argument("--page", type=Path, default=ROOT / "docs/performance.md")
    args = parser.parse_args()
    if not args.results:
        parser.error("there are no results yet. Run: python -m benchmarks")
    page = args.page.read_text(encoding="utf-8")
    for path in args.results:
        results = json.loads(path.read_text())
        text = (tables.by_size if results["suite"] == "sweep" else tables.render)(results)
        if results["suite"] == "workloads":
            draw(results, args.page.with_suffix(".png"))
            text = f"![Speed of each workload]({args.page.stem}.png)\n\n{text}"
        page = _fill(page, results["suite"], text)
    args.page.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
