"""The padding rows of a left-padded batch get eager's values, without the careful path."""

import math

import pytest
import torch

from inductor_ext.ir import SCORE
from inductor_ext.ir.expr import index
from tests.lowerings.harness import B0, BF16, COL, FP16, FP32, ROW, Driver, Site, absorb, check, op
from tests.lowerings.variants import VARIANTS, keep_only, left_padded_keep

LENGTH = 300
PADDING = LENGTH // 2
MIN = torch.finfo(BF16).min


def is_kept(site):
    return op.and_(op.ge(ROW, COL), op.ge(COL, index(PADDING)))


def inlined(site):
    site.score = absorb(op.add(site.score, op.where(is_kept(site), 0.0, MIN)), BF16)


def scaled_by_a_tensor(site):
    """As a module's scale is under `dynamic=True`."""
    site.score = op.mul(SCORE, site.read(torch.tensor(0.3, device=site.query.device)))
    VARIANTS["left_padding"](site)


def with_its_zero_in_a_tensor(site, factor=1.0):
    """As transformers' masks are on a card."""
    zero = site.read(torch.zeros((), device=site.query.device))
    site.score = absorb(op.add(site.score, op.where(is_kept(site), op.mul(zero, factor), MIN)), BF16)


def filled(site):
    keep_only(site, site.read(left_padded_keep(site), B0, ROW, COL), -1e4)


def padded(device, edit=VARIANTS["left_padding"], dtype=BF16):
    site = Site.random(device, (1, 2), LENGTH, dtype=dtype, kv_batch=(1, 1), value_width=24)
    edit(site)
    return site


def flat_rows(site):
    """The numbers of the rows that the forward has taken for flat, in any head."""
    outputs = site.outputs()
    Driver().run("forward", site, site.inputs() | outputs)
    return outputs["SUM"].isneginf().any(1).flatten().nonzero().flatten().tolist()


@pytest.mark.parametrize(
    ("edit", "dtype"),
    [
        *((edit, BF16) for edit in (VARIANTS["left_padding"], inlined, scaled_by_a_tensor, with_its_zero_in_a_tensor)),
        (filled, FP16),
    ],
)
def test_outputs_and_gradients(device, edit, dtype):
    site = padded(device, edit, dtype)
    site.value.data += 3  # the gradients must not feel an offset
    assert flat_rows(site) == list(range(PADDING))
    check(site)


def test_a_mask_that_reads_a_tensor_only_where_it_keeps_a_key(device):
    check(padded(device, lambda site: with_its_zero_in_a_tensor(site, factor=2.0)).frozen())


def test_inference_in_float32(device):
    check(padded(device, dtype=FP32).frozen())


def test_rows_that_only_look_flat(device):
    site = padded(device)
    mask = site.aux[0].data
    mask[0, 5, 290] = -math.inf  # in an empty block
    mask[0, 130, 140] = MIN / 2  # in a partial one
    site.query.data[0, :, 140] = 2.0**30
    assert flat_rows(site) == [row for row in range(128, PADDING) if row not in (130, 140)]
    site.query.data[0, :, 140] = math.nan
    check(site.frozen())
