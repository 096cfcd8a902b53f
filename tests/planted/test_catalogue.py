"""The campaign takes minutes. These keep it from going stale."""

from pathlib import Path

import pytest

from inductor_ext import lowerings
from tests.planted import campaign
from tests.planted.catalogue import FAULTS


def test_each_fault_edits_code_that_exists():
    files = Path(lowerings.__file__).parent.rglob("*.py")
    text = "".join(each.read_text().replace("{ns}", "tl") for each in files)
    assert [each.name for each in FAULTS if each.code not in text] == []


@pytest.mark.slow
def test_a_fault_at_large_logits_is_caught_within_ten_replays():
    (fault,) = (each for each in FAULTS if each.name == "large rows' delta lost")
    found = campaign.run(fault, graphs=True)
    lowerings.clear_caches()
    assert found.is_harmful and 0 < found.missed < 10
