"""A kernel's generated module: classes of constants and of the site's functions, and calls of shared kernels."""

from __future__ import annotations

import ast
import builtins
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal

import torch

from inductor_ext.ir.expr.pretty import type_name

Language = Literal["triton", "gluon"]
Config = Mapping[str, object]  # numbers, tuples, types, `Code`, functions, and other configs

CLOSURE = "closure"
DEVICE_CODE = "inductor_ext.lowerings.device_code"
_IMPORTS = {
    "triton": "import triton\nimport triton.language as tl\n",
    "gluon": "import triton.language as tl\nfrom triton.experimental import gluon\n"
    "from triton.experimental.gluon import language as gl\n",
}
# What any generated code may call, by module.
_SHARED = {
    f"{DEVICE_CODE}.addressing": ("DeviceProblem",),
    f"{DEVICE_CODE}.columns": ("piece_of", "side_by_side", "swap_pairs"),
    f"{DEVICE_CODE}.floats": ("narrow", "widen"),
    f"{DEVICE_CODE}.row_tables": ("entry_bytes", "looked_up", "one_hot", "sums_by_column", "table_columns"),
    f"{DEVICE_CODE}.scheduling": ("Order",),
    f"{DEVICE_CODE}.softmax": ("RowOutputs",),
    f"{DEVICE_CODE}.static": ("static",),
}
_GLOBALS = {"tl", "gl", *dir(builtins), *(name for names in _SHARED.values() for name in names)}
_WIDTH = 120


class Code(str):
    """Source text, which is printed as it is."""

    def __repr__(self) -> str:
        return self


@lru_cache(maxsize=8192)
def _names(statements: str) -> tuple[frozenset[str], frozenset[str]]:
    """Those that are read, and those that are assigned."""
    nodes = [node for node in ast.walk(ast.parse(statements)) if isinstance(node, ast.Name)]
    assigned = frozenset(node.id for node in nodes if isinstance(node.ctx, ast.Store))
    return frozenset(node.id for node in nodes if isinstance(node.ctx, ast.Load)), assigned


def free_names(statements: str) -> frozenset[str]:
    read, assigned = _names(statements)
    return read - assigned - _GLOBALS


def tuple_of(items: Iterable[object]) -> str:
    texts = [str(item) for item in items]
    return f"({', '.join(texts)}{',' if len(texts) == 1 else ''})"


def call(function: str, *arguments: object, **keywords: object) -> str:
    """The text of a call."""
    return f"{function}({', '.join([*map(str, arguments), *(f'{name}={x}' for name, x in keywords.items())])})"


@dataclass(eq=False)
class Function:
    """A generated device function, of statements that each assign new names and have no effect.

    Its last parameter is a tuple of all else that it reads. That is the closure that an earlier function has returned,
    or for the first one the kernel's own arguments.
    """

    parameters: Mapping[str, str]  # each with the names that it is unpacked into
    statements: Sequence[str]
    results: Sequence[str]  # CLOSURE stands for what later functions read
    earlier: Function | None = None
    _later: list[Function] = field(default_factory=list)

    def then(self, parameters: Mapping[str, str], statements: Sequence[str], *results: str) -> Function:
        """A function that may read all that this one can."""
        self._later.append(later := Function(parameters, statements, results, self))
        return later

    @cached_property
    def _closure(self) -> list[str]:
        return _in_order(name for later in self._later for name in later.needs)

    @cached_property
    def _live(self) -> tuple[list[str], frozenset[str]]:
        """The statements that the results depend on, and what those read from elsewhere."""
        lines = [f"return {', '.join(tuple_of(self._closure) if x == CLOSURE else x for x in self.results)}"]
        wanted = free_names(lines[0])
        for statement in reversed(self.statements):
            if wanted & (assigned := _names(statement)[1]):
                lines.append(statement)
                wanted = wanted - assigned | free_names(statement)
        return lines[::-1], wanted

    @property
    def reads(self) -> frozenset[str]:
        """The parameters and other names that its results depend on."""
        return self._live[1]

    @cached_property
    def needs(self) -> list[str]:
        """What it reads besides its own parameters. Ask only once all later functions are there."""
        return _in_order(self._live[1] - free_names(", ".join(self.parameters.values()) or "()"))

    def text(self, name: str, language: Language) -> str:
        last, held = ("aux", self.needs) if self.earlier is None else (CLOSURE, self.earlier._closure)  # noqa: SLF001
        lines, read = self._live
        # A closure may hold an older value under the name of a parameter.
        patterns = {last: tuple_of(x if x in self.needs else "_" for x in held), **self.parameters}
        unpacking = [f"{names} = {x}" for x, names in patterns.items() if names != x and free_names(names) & read]
        head = f"@{language}.jit\ndef {name}({', '.join([*self.parameters, last])}):\n"
        return head + textwrap.indent("\n".join(unpacking + lines), "    ") + "\n"


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=lambda name: (int(name[1:]) if name[1:].isdigit() and name[0] == "_" else 0, name))


def _literal(value: object, language: Language) -> str:
    if isinstance(value, torch.dtype):
        return f"{'tl' if language == 'triton' else 'gl'}.{type_name(torch.uint8 if value == torch.bool else value)}"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return f'"{value}"' if type(value) is str else repr(value)


def _class_text(name: str, config: Config, language: Language) -> str:
    """Constants come first, then the classes of constants alone, the rest, and last the `Code` that names classes."""
    constants, blocks, references = "", [], ""
    for key, value in config.items():
        if isinstance(value, Function):
            blocks.append(value.text(key, language))
        elif isinstance(value, Mapping):
            blocks.append(_class_text(key, value, language))
        elif isinstance(value, Code) and free_names(value):
            references += f"{key} = {value}\n"
        else:
            constants += f"{key} = {_literal(value, language)}\n"
    parts = [constants, *sorted(blocks, key=lambda block: ".jit\n" in block), references]
    return f"@static\nclass {name}:\n" + textwrap.indent("\n".join(filter(None, parts)), "    ")


def _wrapped(statement: str) -> str:
    """Breaks a long call between its arguments."""
    node = ast.parse(statement).body[0].value  # type: ignore[attr-defined]
    if len(statement) <= _WIDTH - 4 or not isinstance(node, ast.Call):
        return statement
    arguments = "".join(f"    {ast.unparse(each)},\n" for each in (*node.args, *node.keywords))
    return f"{statement[: node.func.end_col_offset]}(\n{arguments})"


@dataclass(frozen=True)
class Body:
    """A kernel but for its parameters, which are the names that `text` reads and nothing defines."""

    name: str
    text: str
    imports: tuple[tuple[str, str], ...] = ()  # modules, and a name in each that `text` may use
    configs: tuple[tuple[str, str], ...] = ()  # the name and the text of each class
    language: Language = "triton"
    num_warps: int = 4
    num_stages: int = 1
    max_registers: int | None = None
    asserts: bool = False

    @cached_property
    def free_names(self) -> list[str]:
        return sorted(free_names(self.text) - {name for _, name in self.imports} - {name for name, _ in self.configs})

    def source(self, parameters: Sequence[str]) -> str:
        """Of the module, with the parameters in this order."""
        names = textwrap.fill(", ".join(parameters), _WIDTH - 4, initial_indent="    ", subsequent_indent="    ")
        kernel = f"@{self.language}.jit\ndef {self.name}(\n{names},\n):\n{textwrap.indent(self.text, '    ')}"
        definitions = "\n\n".join([*(text for _, text in self.configs), kernel])
        used, modules = _names(definitions)[0], dict[str, list[str]]()
        for module, name in sorted({*self.imports, *((x, name) for x, names in _SHARED.items() for name in names)}):
            if name in used:
                modules.setdefault(module, []).append(name)
        imports = "".join(f"from {module} import {', '.join(names)}\n" for module, names in modules.items())
        return f"{_IMPORTS[self.language]}\n{imports}\n\n{definitions}"


@dataclass(frozen=True)
class KernelCall:
    """A call of a shared kernel, whose first argument is its config if it has one."""

    module: str
    function: str
    config: Config | None
    arguments: Mapping[str, object]  # source text


def calling(
    name: str,
    calls: Sequence[KernelCall],
    types: Mapping[str, Iterable[str]] | None = None,
    language: Language = "triton",
) -> Body:
    """A kernel that makes these calls. Their arguments may name the `types` from each module."""
    lines: list[str] = []
    configs: list[tuple[str, str]] = []
    for number, each in enumerate(calls):
        config = [] if each.config is None else [f"Config{number if len(calls) > 1 else ''}"]
        configs += [(own, _class_text(own, each.config or {}, language)) for own in config]
        # Assigning turns constants into tensors. Triton 3.6 loses those that lie in a nested tuple.
        assigned = (f"{key} = {text}" for key, text in each.arguments.items() if text is not None)
        lines += assigned
        keywords = {key: None if text is None else key for key, text in each.arguments.items()}
        lines.append(call(each.function, *config, **keywords))
    imports = [(module, each) for module, names in (types or {}).items() for each in names]
    imports += [(each.module, each.function) for each in calls]
    return Body(name, "".join(f"{_wrapped(line)}\n" for line in lines), tuple(imports), tuple(configs), language)
