"""From a template and its config to a launch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from inductor_ext.ir.index import BLOCK
from inductor_ext.lowerings.analysis.score import ScoreAnalysis
from inductor_ext.lowerings.backends.portable.configs import Tiling
from inductor_ext.lowerings.backends.portable.context import Context, KernelConfig
from inductor_ext.lowerings.codegen import source
from inductor_ext.lowerings.codegen.launches import Body, kernel_of, launch
from inductor_ext.lowerings.plan import Buffer, LaunchPlan
from inductor_ext.lowerings.problem import Problem
from inductor_ext.lowerings.sizes import Int, ceil_div, hint

TEMPLATES = Path(__file__).parent / "templates"


def config_for(problem: Problem, template: str, stage: str, tiling: Tiling, **fields: Any) -> KernelConfig:
    config = KernelConfig(template, stage, problem.analysis, tiling, **fields)
    inner_length = problem.seqlen_q if config.outer == "j" else problem.seqlen_k
    # With a block mask, tiles past the end of the last block are visited too.
    step = BLOCK if problem.analysis.mask else tiling.inner
    return replace(
        config,
        interpreted=problem.device.interpreted,
        int64_index=problem.int64_index,
        ragged=stage in ("whole", "split") and inner_length % step != 0,
        has_dlse="DLSE" in problem.tensors,
        spreads=problem.direction == "forward" and problem.spreads,
    )


@lru_cache(maxsize=2048)
def _body(config: KernelConfig) -> Body:
    name = f"attention_{config.template}" + ("" if config.stage == "whole" else f"_{config.stage}")
    text = source.render(TEMPLATES / f"{config.template}.py.jinja", k=Context(config))
    return Body(name, text, config.tiling.warps, config.tiling.stages, config.tiling.registers)


def launch_template(
    problem: Problem,
    config: KernelConfig,
    grid: Int,
    integers: Mapping[str, Int] | None = None,
    buffers: Mapping[str, Buffer] | None = None,
) -> LaunchPlan:
    return launch(problem, _body(config), grid, integers, buffers)


@lru_cache(maxsize=1024)
def _fixup_body(direction: str, configs: tuple[KernelConfig, ...]) -> Body:
    bodies = [_body(config) for config in configs]
    widest = max(bodies, key=lambda body: body.num_warps)
    return replace(widest, name=f"attention_{direction}_fixup", text="".join(body.text for body in bodies))


def launch_fixups(
    problem: Problem,
    tiles: Mapping[KernelConfig, Int],
    integers: Mapping[str, Int],
    buffers: Mapping[str, Buffer] | None = None,
) -> LaunchPlan:
    """One launch of few CTAs, each with a run of each pass's tiles. Nearly always it finds nothing to do."""
    grid, counts = min(problem.device.num_sms, max(map(hint, tiles.values()))), dict(integers)
    for config, count in tiles.items():
        counts |= {f"TILES_{config.outer.upper()}": count, f"EACH_{config.outer.upper()}": ceil_div(count, grid)}
    return launch(problem, _fixup_body(problem.direction, tuple(tiles)), grid, counts, buffers)


def typical_source(analysis: ScoreAnalysis) -> str:
    """The site's main kernels, at a typical tile shape. Needs no GPU."""
    attention, tiling = analysis.attention, Tiling(64, 64, 4, 3)
    configs = [KernelConfig("forward", "whole", analysis, tiling)]
    if attention.needs_grad:
        shared = attention.shared_kv_axes
        configs.append(KernelConfig("backward_queries", "whole", analysis, tiling, targets=("DQ",)))
        configs.append(KernelConfig("backward_keys", "whole", analysis, tiling, shared=shared, targets=("DK", "DV")))
    return "\n\n".join(source.finish(kernel_of(body, tuple(body.free_names)).source) for body in map(_body, configs))
