"""The kernels whose tiles are boxes of a grid."""

import functools
import math
import operator

import pytest
import torch

from inductor_ext import lowerings
from inductor_ext.ir import KEY, QUERY
from inductor_ext.ir.expr import index
from inductor_ext.ir.index import FloorDiv, Mod
from inductor_ext.lowerings.analysis.grids import grid_of
from inductor_ext.lowerings.backends.grid import kernels
from inductor_ext.lowerings.backends.grid.backend import BACKEND
from inductor_ext.runtime import registry
from tests import attention
from tests.lowerings.harness import BF16, CARDS, COL, FP16, ROW, Driver, Site, check, fused, op
from tests.lowerings.variants import keep_only, neighbourhood


def within(coordinate, reach):
    return op.le(op.abs(index(coordinate(QUERY) - coordinate(KEY))), reach)


def row(position):
    return FloorDiv(position, 20)


def column(position):
    return Mod(position, 20)


def square(site):
    keep_only(site, op.and_(within(row, 2), within(column, 3)))


def causal_video(site):
    keep_only(neighbourhood(site, (7, 9, 5), (1, 2, 1)), op.le(COL, ROW), -1e9)


def sliding_tiles(site):
    tiles = (lambda p: FloorDiv(row(p), 3), lambda p: FloorDiv(column(p), 4))
    keep_only(site, op.and_(*(within(each, 1) for each in tiles)))


def kept_inside_the_grid(site):
    """As NATTEN's windows are, so that a query may see a key that does not see it."""
    centres = (op.minimum(op.maximum(index(each(QUERY)), 4), 10) for each in (row, column))
    near = (op.le(op.abs(op.sub(centre, index(each(KEY)))), 2) for centre, each in zip(centres, (row, column)))
    keep_only(site, op.and_(*near))


def with_dropout_and_a_bias(site):
    site.options |= {"dropout": 0.25, "returns_lse": True}
    site.score = op.add(site.score, site.learned((20, 20), index(column(QUERY)), index(column(KEY))))
    square(site)


def site_of(form, device, **sizes):
    form(site := Site.random(device, **{"batch": (1, 1), "queries": 310, "dtype": BF16, **sizes}))
    return site


@pytest.mark.parametrize(
    ("form", "name"),
    [
        (square, "grid 8x8"),
        *(pytest.param(each, "grid 8x8", marks=pytest.mark.slow) for each in (sliding_tiles, kept_inside_the_grid)),
        pytest.param(causal_video, "grid 4x4x4", marks=pytest.mark.slow),
        pytest.param(with_dropout_and_a_bias, "grid 8x8", marks=pytest.mark.slow),
    ],
)
def test_outputs_and_gradients(device, form, name):
    driver = Driver(only="grid")
    check(site_of(form, device), driver=driver)
    assert driver.chosen()["forward"] == driver.chosen()["backward"] == name


@pytest.mark.slow
def test_grouped_heads_and_a_side_of_128(device):
    site = Site.random(device, batch=(1, 2), kv_batch=(1, 1), queries=384, width=40, value_width=24, dtype=FP16)
    check(neighbourhood(site, (128, 3), (5, 1)), only="grid")


def test_a_nan_in_a_far_value_reaches_every_row(device):
    site = site_of(square, device).frozen()
    site.value[0, 0, 305, 3] = math.nan
    assert fused(site, only="grid")["out"][..., 3].isnan().all()


def test_nans_in_blocks_that_must_not_be_read_stay_out_of_the_gradients(device):
    site = Site.random(device, batch=(1, 1), queries=384, dtype=FP16)
    site.options |= {"reads_masked": False, "zero_dead_rows": True}
    keep_only(site, op.and_(op.and_(within(row, 2), within(column, 3)), op.lt(COL, 256)))
    site.key.data[..., 256:, :] = site.value.data[..., 256:, :] = math.nan
    assert BACKEND.unsupported(site.problem("forward", CARDS[90])) is None
    assert "must not be read" in BACKEND.unsupported(site.problem("backward", CARDS[90]))
    assert fused(site.frozen(), only="grid")["out"].isfinite().all()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it counts the interpreter's steps")
def test_only_the_boxes_around_a_query_are_visited(monkeypatch):
    steps, positions = [], kernels._step_positions
    monkeypatch.setattr(kernels, "_step_positions", lambda *arguments: steps.append(1) or positions(*arguments))
    site = Site.random("cpu", batch=(1,), queries=1024, dtype=BF16).frozen()
    fused(neighbourhood(site, (32, 32), (3, 3)), only="grid")
    assert len(steps) == 16 * 4


@pytest.mark.parametrize(
    ("keep", "strides"),
    [
        (op.and_(within(row, 2), within(column, 3)), (1, 20)),
        (op.or_(op.and_(within(row, 2), within(column, 3)), op.eq(COL, 0)), None),
        (op.and_(within(row, 2), op.le(COL, ROW)), None),
        (op.and_(within(lambda p: FloorDiv(p, 30), 2), within(column, 3)), None),
        (op.and_(within(row, 2), within(lambda p: Mod(p + 1, 20), 3)), None),
    ],
    ids=["square", "a global key", "one axis", "axes that do not fit", "a shifted axis"],
)
def test_a_grid_needs_two_axes_that_each_limit_the_keys(keep, strides):
    keep_only(site := Site.random("meta", queries=400, dtype=BF16), keep)
    grid = grid_of(lowerings.mask_of(site.describe()))
    assert (grid and grid.strides) == strides
    assert (BACKEND.unsupported(site.problem("forward", CARDS[90])) is None) == bool(strides)


def by_division(length, sides=(20,)):
    positions, cells = torch.arange(length, device=attention.DEVICE), []
    for side in sides:
        cells, positions = [*cells, positions % side], positions // side
    return *cells, positions


def by_meshgrid(length):
    axes = (torch.arange(side, device=attention.DEVICE) for side in (length // 20, 20))
    return torch.stack(torch.meshgrid(*axes, indexing="ij")).flatten(1)


def gaps(cells):
    return [(each[:, None] - each).abs() for each in cells]


def near(cells):
    return functools.reduce(operator.and_, (gap <= 2 for gap in gaps(cells)))


def same_window(length):
    column, row = by_division(length)
    return (gaps([column // 5])[0] == 0) & (gaps([row // 4])[0] == 0)


def by_frame(length):
    frame = by_division(length, (80,))[-1]
    return frame <= frame[:, None]


def near_in_earlier_frames(length):
    return near(by_division(length, (10, 8))[:2]) & by_frame(length)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keep", "length", "strides"),
    [
        pytest.param(same_window, 320, (1, 20), id="windows"),
        pytest.param(lambda n: near(by_division(n, (10, 8))), 320, (1, 10, 80), id="video"),
        pytest.param(lambda n: torch.maximum(*gaps(by_division(n))) <= 2, 320, (1, 20), id="maximum"),
        pytest.param(lambda n: near(by_meshgrid(n)), 320, (1, 20), id="meshgrid"),
        pytest.param(near_in_earlier_frames, 320, (1, 10, 80), id="earlier_frames"),
        pytest.param(by_frame, 320, None, id="by_frame"),
        pytest.param(lambda n: near(by_division(n, (4,))), 16, (1, 4), id="16_tokens"),
    ],
)
def test_masks_as_models_write_them(keep, length, strides):
    def fn(q, k, v):
        return attention.scores(q, k).masked_fill(~keep(length), -math.inf).softmax(-1) @ v

    attention.check(fn, *attention.qkv(1, 1, length, 16, dtype=BF16))
    grid = grid_of(lowerings.mask_of(registry.fused(attention.sites()[0].id).spec.attention))
    assert (grid and grid.strides) == strides
