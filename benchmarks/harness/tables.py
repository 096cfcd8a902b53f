"""Results as Markdown tables."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import geometric_mean
from typing import Any

Row = dict[str, Any]
Case = dict[str, Row]  # by side

REWRITES = ("cudnn", "flash", "efficient", "fa3", "varlen", "flex", "flex_tuned")
FORWARD_ONLY = ("fa3",)
OURS = ("inductor_ext", "template")
PASSES = {"fwd": "Forward", "train": "Forward and backward"}
TITLES = {
    "eager": "Eager",
    "inductor": "Stock Inductor",
    "cudnn": "cuDNN",
    "flash": "Flash",
    "efficient": "Efficient",
    "fa3": "FA3",
    "varlen": "Varlen",
    "flex": "Flex",
    "flex_tuned": "Flex, tuned",
    "sdpa": "SDPA, stock Inductor",
    "inductor_ext": "Ours",
    "template": "Ours, template",
    "sdpa_ext": "SDPA, ours",
    "bare": "Ours, output alone",
}


def best_rewrite(case: Case, key: str) -> str | None:
    timed = [side for side, row in case.items() if key in row and (side in REWRITES or row.get("rewrite"))]
    return min(timed, key=lambda side: case[side][key], default=None)


def speedup(case: Case, side: str, key: str) -> float | None:
    """The side's speed as a multiple of the fastest rewrite's."""
    best = best_rewrite(case, key)
    return case[best][key] / case[side][key] if best and key in case.get(side, {}) else None


def _statuses(row: Row) -> str:
    return ", ".join(f"{n} {status}" for status, n in Counter(s["status"] for s in row.get("sites", [])).items())


def brief(row: Row) -> str:
    figures = [
        f"{key}={row[key]:.3g}" for key in ("first_s", "fwd_ms", "train_ms", "decode_ms", "step_ms") if key in row
    ]
    return row.get("error") or row.get("skipped") or " ".join([*figures, _statuses(row)]).strip()


def _cell(row: Row, key: str, form: str = ".3g") -> str:
    if key in row:
        return format(row[key], form)
    return "failed" if "error" in row else "absent" if "absent" in row else "–"


def _unfused(row: Row) -> str:
    """A remark on a figure of ours that is not wholly of our kernels."""
    statuses = sorted({site["status"] for site in row.get("sites", [])} & {"declined", "rejected"})
    return f" ({', '.join(statuses)})" if statuses else ""


def _time(row: Row, key: str) -> str:
    return _cell(row, key) + (_unfused(row) if key in row else "")


def _ratio(value: float | None) -> str:
    return "–" if value is None else f"{value:.2f}×"


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]]
    return f"**{title}**\n\n" + "\n".join(lines) + "\n"


def _sides(cases: dict[str, Case]) -> list[str]:
    return [side for side in TITLES if any(side in case for case in cases.values())]


def _mean(ratios: Sequence[float | None]) -> str:
    known = [ratio for ratio in ratios if ratio is not None]
    if not known:
        return "–"
    return _ratio(geometric_mean(known)) + ("" if len(known) == len(ratios) else f" ({len(known)} of {len(ratios)})")


def _has_pass(case: Case, name: str) -> bool:
    """A case in which nothing was timed keeps its forward row, to show what failed."""
    return name == "fwd" or any(f"{name}_ms" in row for row in case.values())


def _times(cases: dict[str, Case], name: str, heading: str) -> str:
    key = f"{name}_ms"
    sides = [side for side in _sides(cases) if name == "fwd" or side not in FORWARD_ONLY]
    cases = {title: case for title, case in cases.items() if _has_pass(case, name)}
    if not cases:
        return ""
    ours = [side for side in OURS if side in sides]
    rows = [
        [title, *(_time(case.get(s, {}), key) for s in sides), *(_ratio(speedup(case, s, key)) for s in ours)]
        for title, case in cases.items()
    ]
    means = [_mean([speedup(case, side, key) for case in cases.values()]) for side in ours]
    header = [heading, *(TITLES[side] for side in sides), *(f"{TITLES[side]}: speed" for side in ours)]
    title = f"{PASSES[name]}, in ms, and speed relative to the fastest rewrite"
    return _table(title, header, [*rows, ["Geometric mean", *[""] * len(sides), *means]])


def _errors(row: Row) -> str:
    errors = dict(row.get("errors", {}))
    if not errors:
        return "–"
    out = errors.pop("output")
    worst = max(errors.values(), key=lambda error: error if error == error else float("inf"), default=None)
    return f"{out:.1e}" + ("" if worst is None else f" / {worst:.1e}")


def _cost(title: str, case: Case) -> list[str]:
    name = "train" if any("train_ms" in row for row in case.values()) else "fwd"
    eager, ours = case.get("eager", {}), case.get("inductor_ext", {})
    best = case.get(best_rewrite(case, f"{name}_ms") or "", {})
    kernels = ", ".join(sorted({site["kernel"] for site in ours.get("sites", []) if site["kernel"]}))
    memory = [_cell(row, f"{name}_mib", ".0f") for row in (eager, best, ours)]
    ops = ours.get("train_ops_us", {}) | ours.get("fwd_ops_us", {})
    host = [
        " / ".join(_cell(ops, op, ".0f") for op in ("block_mask", "forward", "backward")),
        _cell(ours, "fwd_host_us", ".0f"),
    ]
    return [title, *memory, *map(_errors, (eager, best, ours)), *host, _statuses(ours) or "–", kernels or "–"]


def _costs(cases: dict[str, Case], heading: str) -> str:
    header = [f"{what}: {side}" for what in ("MiB", "Error") for side in ("eager", "rewrite", "ours")]
    return _table(
        "Peak memory, error against float64 (output / worst gradient), and host time (block mask / forward / backward)",
        [heading, *header, "Host µs: ops", "Host µs: whole forward", "Sites", "Kernel"],
        [_cost(title, case) for title, case in cases.items()],
    )


def _model(title: str, case: Case, sides: Sequence[str]) -> list[str]:
    figures = (("train_ms", ".1f"), ("train_mib", ",.0f"), ("first_s", ".0f"))
    rows = [case.get(side, {}) for side in sides]
    cells = [" / ".join(_cell(r, *figure) for figure in figures) if "train_ms" in r else _cell(r, "") for r in rows]
    ours = case.get("inductor_ext", {})
    peers = [case.get(side, {}).get("train_ms") for side in ("inductor", "sdpa")]
    ratios = [_ratio(peer / ours["train_ms"] if peer and "train_ms" in ours else None) for peer in peers]
    return [title, *cells, *ratios, _statuses(ours) or "–"]


def _decoders(cases: dict[str, Case]) -> str:
    sides, rows = _sides(cases), []
    ours = [side for side in sides if side not in ("sdpa", "eager")]
    for title, case in cases.items():
        for step, key in (("training", "train_ms"), ("decode", "decode_ms")):
            stock, own = case.get("sdpa", {}).get(key), (case.get(side, {}).get(key) for side in ours)
            speeds = (_ratio(stock / ms if stock and ms else None) for ms in own)
            rows.append([title, step, *(_time(case.get(side, {}), key) for side in sides), *speeds])
    header = ["Model", "Step", *(TITLES[side] for side in sides), *(f"{TITLES[side]}: speed" for side in ours)]
    return _table("Step in ms, and speed relative to SDPA under stock Inductor", header, rows)


def _forms(cases: dict[str, Case], name: str) -> str:
    key, sides, rows = f"{name}_ms", _sides(cases), []
    for title, case in cases.items():
        if not _has_pass(case, name):
            continue
        stock, ours, bare = (case.get(side, {}) for side in ("inductor", "inductor_ext", "bare"))
        speed = stock[key] / ours[key] if key in stock and key in ours else None
        cost = f"{ours[key] / bare[key] - 1:+.1%}" if key in bare and key in ours else "–"
        memory = " / ".join(_cell(row, f"{name}_mib", ".0f") for row in (stock, ours))
        times = (_time(case.get(side, {}), key) for side in sides)
        rows.append([title, *times, _ratio(speed), cost, memory, _errors(stock), _errors(ours)])
    header = ["Form", *(TITLES[side] for side in sides), "Speed against stock", "Cost over the output alone"]
    header += ["MiB: stock / ours", "Error: stock", "Error: ours"]
    return _table(f"{PASSES[name]}, in ms, and error against float64 (worst output / gradient)", header, rows)


def _drop_in(cases: dict[str, Case]) -> str:
    figures = {"step_ms": ".3g", "first_s": ".1f", "pool_mib": ".0f"}
    rows = []
    for title, case in cases.items():
        stock, ours = case.get("sdpa", {}), case.get("sdpa_ext", {})
        speed = stock["step_ms"] / ours["step_ms"] if "step_ms" in stock and "step_ms" in ours else None
        pairs = (f"{_cell(stock, *figure)} / {_cell(ours, *figure)}" for figure in figures.items())
        rows.append([title, _ratio(speed), *pairs, _cell(ours, "longest_wait_ms", ".0f"), _statuses(ours) or "–"])
    header = ["Job", "Speed", "Step, ms", "Cold start, s", "CUDA graphs' pool, MiB", "Longest wait for us, ms", "Sites"]
    return _table("Stock Inductor / ours", header, rows)


def _packages(cases: dict[str, Case]) -> str:
    rows = []
    for title, case in cases.items():
        package, compiled = case.get("package", {}), case.get("inductor_ext", {})
        build = " / ".join(_cell(row, "first_s", ".0f") for row in (package, compiled))
        for size, own in package.get("sizes", {"–": package}).items():
            other = compiled.get("sizes", {}).get(size, compiled)
            extra = f"{own['ms'] / other['ms'] - 1:+.1%}" if "ms" in own and "ms" in other else "–"
            errors = " / ".join(_cell(own, key, ".1e") for key in ("own_error", "eagers_error")) if "ms" in own else "–"
            times = (_cell(each, "ms", ".3g") if "ms" in each else _cell(each, "") for each in (own, other))
            rows.append([title, size, *times, extra, errors, build, _statuses(package) or "–"])
    header = ["Model", "Size", "Package, ms", "Compiled, ms", "Difference", "Error: package / eager"]
    return _table("A package beside torch.compile", [*header, "Build, s: package / compiled", "Sites"], rows)


def _machine(results: dict[str, Any]) -> str:
    merged = f" Merged from {results['runs']} runs." if results.get("runs", 1) > 1 else ""
    return f"{results.get('device')}, torch {results.get('torch')}, Triton {results.get('triton')}.{merged}\n"


def _gaps(cases: dict[str, Case]) -> list[str]:
    """The sides that failed or were absent, for a table that has no column for them."""
    lines = []
    for side in _sides(cases):
        if failed := [title for title, case in cases.items() if "error" in case.get(side, {})]:
            lines.append(f"{TITLES[side]} failed on {', '.join(failed)}.\n")
        if any("absent" in case.get(side, {}) for case in cases.values()):
            lines.append(f"{TITLES[side]} was absent.\n")
    return lines


def by_size(results: dict[str, Any]) -> str:
    """A sweep in one table, with a column for each length."""
    cells: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)
    for title, case in results["rows"].items():
        mask, length, head_size = re.split("[-x]", title)
        speeds = (speedup(case, "inductor_ext", f"{name}_ms") for name in PASSES)
        cells[mask, int(head_size)][int(length)] = " / ".join(map(_ratio, speeds)) + _unfused(
            case.get("inductor_ext", {})
        )
    lengths = sorted({length for row in cells.values() for length in row})
    rows = [[mask, str(size), *(row.get(n, "–") for n in lengths)] for (mask, size), row in cells.items()]
    header = ["Mask", "Head size", *(f"{length:,} tokens" for length in lengths)]
    title = "Speed relative to the fastest rewrite: forward / forward and backward"
    return "\n".join([_machine(results), _table(title, header, rows), *_gaps(results["rows"])])


def render(results: dict[str, Any]) -> str:
    cases, machine = results["rows"], _machine(results)
    if results["suite"] == "decoders":
        return "\n".join([machine, _decoders(cases)])
    if results["suite"] == "forms":
        return "\n".join([machine, *(_forms(cases, name) for name in PASSES)])
    if results["suite"] == "drop_in":
        return "\n".join([machine, _drop_in(cases)])
    if results["suite"] == "packages":
        return "\n".join([machine, _packages(cases)])
    if results["suite"] != "models":
        heading = "Layer" if results["suite"] in ("layers", "unseen") else "Workload"
        return "\n".join([machine, *(_times(cases, name, heading) for name in PASSES), _costs(cases, heading)])
    sides = _sides(cases)
    header = ["Model", *(TITLES[side] for side in sides), "Speed against stock", "Speed against SDPA", "Sites"]
    rows = [_model(title, case, sides) for title, case in cases.items()]
    return "\n".join([machine, _table("Step in ms / peak MiB / cold first step in s", header, rows)])
