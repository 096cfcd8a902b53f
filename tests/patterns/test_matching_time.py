"""The matcher's work is linear in the model's depth."""

import sys

import pytest

from benchmarks.matching import matching_cost

pytestmark = pytest.mark.slow


class Calls:
    """A clock that counts Python calls, so that it reads the same on a busy machine."""

    def __init__(self):
        self.count = 0

    def note(self, frame, event, arg):
        self.count += 1

    def __call__(self):
        sys.setprofile(None if sys.getprofile() else self.note)
        return self.count


def test_each_layer_costs_the_same():
    matching_cost(1)  # fills the caches that all layers share
    two, four, ten = (matching_cost(layers, Calls()) for layers in (2, 4, 10))
    assert (ten - four) / 6 <= 1.02 * (four - two) / 2
