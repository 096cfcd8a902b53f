"""What a Dynamo node says about the user's code."""

from __future__ import annotations

import linecache
import operator
import os
import re
import sys
import traceback
import types
from dataclasses import dataclass

import torch
from torch import fx

from inductor_ext.compat.torch import WRAPPED

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH = os.path.dirname(torch.__file__) + os.sep
PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}
_CALLS = {
    "scaled_dot_product_attention": "sdpa",
    "flex_attention": "flex",
    "multi_head_attention_forward": "softmax",
    "_native_multi_head_attention": "sdpa",
    "_transformer_encoder_layer_fwd": "sdpa",
}
# The names of attention operators, whether torch's or another library's, and of those that only go with one.
_KERNEL = re.compile(r"attention|attn|fmha", re.IGNORECASE)
_BESIDE_A_KERNEL = re.compile(r"backward|bwd|mask|merge|combine|metadata|rotary|^inductor_ext\.", re.IGNORECASE)


@dataclass(frozen=True)
class Location:
    source: str  # file:line
    code: str
    module: str

    @property
    def portable_source(self) -> str:
        """Without the folder that the file is imported from, so that caches serve a checkout wherever it lies."""
        roots = (os.path.join(os.path.abspath(root), "") for root in sys.path)
        inside = (self.source.removeprefix(root) for root in roots if self.source.startswith(root))
        return min(inside, key=len, default=os.path.basename(self.source))


def locate(node: fx.Node) -> Location:
    """The user's line behind a node: the innermost frame outside torch, or else the caller of the compiled code."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    file, line = ([frame for frame in frames if not frame[0].startswith(_TORCH)] or [_caller()])[-1]
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    while len(modules) > 1 and _is_softmax_module(modules[-1][1]):
        modules.pop()
    path, kind = modules[-1] if modules else ("", "")
    module = path if isinstance(kind, str) else _module_path(path)  # export gives plain paths, and names for types
    return Location(f"{file}:{line}", linecache.getline(file, int(line)).strip(), module)


def _is_softmax_module(kind: type | str) -> bool:
    return kind.endswith(".Softmax") if isinstance(kind, str) else issubclass(kind, torch.nn.Softmax)


def _caller() -> tuple[str, str]:
    for frame, line in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("torch", "inductor_ext", *sys.stdlib_module_names):
            return frame.f_code.co_filename, str(line)
    return "<unknown>", "0"


def _module_path(source: str) -> str:
    """`L['self']._modules['h'][0].attn` as `h.0.attn`."""
    source = re.sub(r"\b(_modules|__dict__)\b|\.__closure__\[\d+\]\.cell_contents", "", source)
    parts = re.findall(r"\w+", re.sub(r"\bgetattr\(", "", source))[1:]
    return ".".join(part for part in parts[1:] if part not in WRAPPED) or "".join(p for p in parts[:1] if p != "self")


def call_name(node: fx.Node) -> str:
    if node.op not in ("call_function", "call_method"):
        return ""
    return str(getattr(node.target, "__name__", node.target)).split(".")[0]


def call_kind(node: fx.Node) -> str:
    return _CALLS.get(call_name(node), "sdpa" if is_library_call(node) else "softmax")


def is_library_call(node: fx.Node) -> bool:
    """Whether it is a whole attention in one call."""
    if call_name(node) in _CALLS:
        return True
    is_operator = isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    if not (is_operator or isinstance(node.target, types.BuiltinFunctionType)):
        return False
    name = str(node.target) if is_operator else call_name(node)
    return _KERNEL.search(name) is not None and _BESIDE_A_KERNEL.search(name) is None


def is_buffer(node: fx.Node) -> bool:
    """Whether Dynamo marks the input as one of a module's own tensors."""
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def is_inference_tensor(node: fx.Node) -> bool:
    """Whether the input was made in inference mode, which its fake tensor does not tell."""
    real = getattr(node.meta.get("grapharg"), "example", None)
    return isinstance(real, torch.Tensor) and real.is_inference()


def is_softmax(node: fx.Node) -> bool:
    return call_name(node) in ("softmax", "_softmax", "special_softmax")


def names_attention(node: fx.Node) -> bool:
    """Whether a call that cannot be analysed looks like attention: a library call, or a softmax after a matmul."""
    if not is_softmax(node):
        return is_library_call(node)
    near = [node]
    for _ in range(8):
        near = list({source for each in near if call_name(each) != "linear" for source in each.all_input_nodes})
        if any(call_name(each) in PRODUCTS for each in near):
            return True
    return False


def hides_softmax(node: fx.Node) -> bool:
    """Whether it calls a body, such as an `autograd.Function`'s forward, that has a softmax and no product."""
    owner = node.graph.owning_module
    called = (operator.attrgetter(str(each.target))(owner) for each in node.all_input_nodes if each.op == "get_attr")
    inside = [each for body in called if isinstance(body, fx.GraphModule) for each in body.graph.nodes]
    return any(map(is_softmax, inside)) and not any(call_name(each) in PRODUCTS for each in inside)


def bodies(graph: fx.GraphModule) -> list[fx.GraphModule]:
    return [module for module in graph.modules() if isinstance(module, fx.GraphModule)]


def devices(graph: fx.GraphModule) -> set[torch.device]:
    examples = (node.meta.get("example_value") for body in bodies(graph) for node in body.graph.nodes)
    return {example.device for example in examples if isinstance(example, torch.Tensor)}


def checkpointed_bodies(graph: fx.GraphModule) -> set[fx.GraphModule]:
    checkpoint = torch.ops.higher_order.tag_activation_checkpoint
    return {
        operator.attrgetter(call.args[0].target)(body)
        for body in bodies(graph)
        for call in body.graph.find_nodes(op="call_function", target=checkpoint)
    }


def may_hold_attention(graph: fx.GraphModule) -> bool:
    """Whether the graph has any call that could be part of a softmax. Other graphs are not traced."""
    nodes = [node for body in bodies(graph) for node in body.graph.nodes]
    names = set(map(call_name, nodes))
    is_by_hand = any("softmax" in name or name in ("softmin", "exp", "exp_", "exp2", "exp2_") for name in names)
    return is_by_hand or any(map(is_library_call, nodes))
