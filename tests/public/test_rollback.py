"""What `explain()` undoes, among the objects that real programs hold."""

import sys
from collections import OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from inductor_ext.diagnosis.rollback import rolled_back


def undone(fn, *args):
    with rolled_back(fn, args):
        fn(*args)


@dataclass(slots=True)
class Slotted:
    total: torch.Tensor
    calls: int = 0

    def __getattr__(self, name):
        raise KeyError(name)


def test_what_needs_gradients():
    layer, x = nn.Linear(2, 2), torch.zeros(2)
    undone(lambda: (layer.requires_grad_(False), x.requires_grad_()))
    assert layer.weight.requires_grad and layer.bias.requires_grad and not x.requires_grad


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_lazy_norms_statistics(is_loaded):
    norm, wanted = nn.LazyBatchNorm1d(), nn.BatchNorm1d(3)
    if is_loaded:
        wanted(torch.randn(4, 3))
        norm.load_state_dict(wanted.state_dict())
    undone(lambda: norm(torch.randn(4, 3) + 5))
    torch.testing.assert_close(norm.state_dict(), wanted.state_dict())


def test_the_attributes_of_a_class():
    class Remembering(nn.Module):
        seen = []  # noqa: RUF012

        def forward(self, x):
            self.seen.append(x)

    undone(lambda layer: layer(1), Remembering())
    assert not Remembering.seen


def test_slots():
    def count(item):
        item.calls += 1
        item.total.add_(1)

    undone(count, item := Slotted(torch.zeros(())))
    assert (item.calls, item.total) == (0, 0)


def test_an_object_that_is_reached_by_a_long_way_too():
    near = SimpleNamespace(cache=SimpleNamespace(layer=SimpleNamespace(keys=torch.zeros(()))))
    undone(lambda far, near: near.cache.layer.keys.add_(1), SimpleNamespace(a=SimpleNamespace(b=near)), near)
    assert near.cache.layer.keys == 0


def test_the_order_of_a_dictionary():
    undone(lambda recent: recent.move_to_end("a"), recent := OrderedDict(a=1, b=2))
    assert list(recent) == ["a", "b"]


def test_a_registry_that_loads_its_values_is_not_asked():
    class Lazy(OrderedDict):
        def values(self):
            raise ValueError("loads every model")

        items = keys = values

    undone(lambda registry, seen: seen.append(1), Lazy(), seen := [])
    assert not seen


def test_imports_stay(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    undone(lambda modules: __import__("colorsys"), sys.modules)
    assert "colorsys" in sys.modules


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint4, torch.float4_e2m1fn_x2])
def test_types_of_one_byte(dtype):
    raw = torch.zeros(4, dtype=torch.uint8)
    undone(lambda packed: packed.view(torch.uint8).add_(1), raw.view(dtype))
    assert not raw.any()


def test_storage_that_is_freed_before_or_by_the_call():
    before, during, kept = torch.ones(10), torch.ones(10), torch.ones(10)
    before.untyped_storage().resize_(0)
    undone(lambda *_: (during.untyped_storage().resize_(0), kept.zero_()), before)
    assert kept.all()


def test_a_long_chain_of_modules():
    model = nn.BatchNorm1d(1)
    for _ in range(2000):
        model = nn.Sequential(model)

    def innermost(module):
        while isinstance(module, nn.Sequential):
            module = module[0]
        return module

    undone(lambda model: innermost(model)(torch.randn(2, 1)), model)
    assert innermost(model).num_batches_tracked == 0
