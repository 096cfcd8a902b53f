"""What `compat/torch.py` takes for granted about torch's private functions."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_in_torch_dispatch_mode

from inductor_ext.compat import torch as compat
from tests.attention import DEVICE

pytestmark = pytest.mark.core


class Counting(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls += 1
        return op(*args, **(kwargs or {}))


def in_backward(ask, **options):
    answers, x = [], torch.ones((), requires_grad=True)
    x.register_hook(lambda grad: answers.append(ask()))
    (2 * x).backward(**options)
    return answers[0]


def test_dispatch_modes_are_counted_and_can_be_left():
    with Counting() as mode:
        assert compat.num_dispatch_modes() == 1
        with compat.without_dispatch_modes():
            assert compat.num_dispatch_modes() == 0
            torch.ones(1)
        torch.ones(1)
    assert mode.calls == 1


def test_a_mode_can_be_entered_without_the_flags_of_the_process():
    with compat.in_this_thread(mode := Counting()):
        torch.ones(1)
        assert not is_in_torch_dispatch_mode()
    torch.ones(1)
    assert mode.calls == 1


def test_what_a_tape_asks_of_operators_and_tensors():
    aten, x = torch.ops.aten, torch.ones(3)
    assert compat.bare_operator(aten.add.Tensor)(x, x, alpha=2).tolist() == [3] * 3
    assert compat.writes_arguments(aten.add_.Tensor) and not compat.writes_arguments(aten.add.Tensor)
    assert compat.is_alias_of(x[1:], x) and not compat.is_alias_of(x.clone(), x)


def test_is_deterministic_follows_the_switch():
    assert compat.is_deterministic() is False
    torch.use_deterministic_algorithms(True)
    try:
        assert compat.is_deterministic() is True
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_a_cuda_build_has_the_device_and_stream_functions():
    assert compat._without_cuda not in (compat.current_device, compat.current_stream)


@pytest.mark.gpu
def test_the_current_device_and_stream():
    assert compat.current_device() == torch.cuda.current_device()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert compat.current_stream(compat.current_device()) == stream.cuda_stream


def test_the_allocator_is_empty_strided():
    tensor = compat.allocator(torch.device(DEVICE))((2, 3), (1, 2), torch.float16)
    assert (tensor.shape, tensor.stride(), tensor.dtype, tensor.device.type) == ((2, 3), (1, 2), torch.float16, DEVICE)
    assert callable(compat.allocator(torch.device("cuda")))


def test_backward_passes_are_told_apart():
    assert compat.backward_pass() == -1
    assert len({-1, in_backward(compat.backward_pass), in_backward(compat.backward_pass)}) == 3


def test_retains_graph():
    assert compat.retains_graph() and in_backward(compat.retains_graph, retain_graph=True)
    assert not in_backward(compat.retains_graph)


def test_allows_saved_tensors_hooks():
    assert compat.allows_saved_tensors_hooks()
    with torch.autograd.graph.disable_saved_tensors_hooks("off"):
        assert not compat.allows_saved_tensors_hooks()


def test_with_autograd_works_below_autograd():
    x = torch.ones((), requires_grad=True)
    with torch._C._AutoDispatchBelowADInplaceOrView():
        with compat.with_autograd():
            assert (2 * x).requires_grad
        assert not (2 * x).requires_grad


def test_calling_modules():
    class Calls(torch.nn.Module):
        def forward(self, then):
            return then()

    outer, inner, ask = Calls(), Calls(), compat.calling_modules
    assert ask() == ((), None)
    (both, token), (one, same) = outer(lambda: (inner(ask), ask()))
    assert (both, one) == ((id(inner), id(outer)), (id(outer),))
    assert token is same and outer(ask)[1] not in (token, None)


def test_an_operator_is_found_by_its_name():
    assert isinstance(torch.ops.aten.add.Tensor, compat.OpOverload)
    assert not isinstance(torch.ops.aten.add, compat.OpOverload)
    assert str(torch.ops.aten.add.Tensor) == "aten.add.Tensor"


def test_softmax_backward():
    x, grad = torch.randn(4, requires_grad=True), torch.randn(4)
    probs = x.softmax(0)
    torch.testing.assert_close(compat.softmax_backward(grad, probs, 0, x.dtype), torch.autograd.grad(probs, x, grad)[0])


def test_tensors_are_found_in_nested_results():
    one, other = torch.zeros(1), torch.ones(1)
    assert list(map(id, compat.tensors_in({"loss": one, "rest": (3, [other])}))) == [id(one), id(other)]


def test_a_view_has_a_base():
    whole = torch.zeros(4)
    assert compat.base_of(whole[1:]) is compat.base_of(whole) is whole
