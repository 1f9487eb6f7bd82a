"""A trace as the JSON of a .lockstep file; docs/pytorch-format.md describes it."""

import hashlib
import math
import operator
from typing import Any

import torch
from torch import Tensor, fx

from .container import bytes_of
from .graphs import Trace
from .origins import line_of

Json = Any


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def type_of(value: Tensor) -> Json:
    return {"dtype": dtype_name(value.dtype), "shape": [int(extent) for extent in value.shape]}


def op_name(op: Any) -> str:
    """As "add.Tensor" for ATen's ops, and "lockstep.random.default" for any other's."""
    return str(op).removeprefix("aten.")


def arguments_of(node: fx.Node) -> list[Any]:
    """All of the schema's arguments, in its order and with its defaults."""
    op: Any = node.target
    rest = op._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(one.name, one.default_value) for one in rest)]


class Constants:
    """The tensors that graphs read, but that are no part of the module's state. Each once."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[tuple[Any, ...], str] = {}

    def name_of(self, value: Tensor) -> str:
        key = value.dtype, tuple(value.shape), hashlib.sha256(bytes_of(value)).digest()
        name = self._names.setdefault(key, f"constant/{len(self._names)}")
        self.tensors.setdefault(name, value.detach())
        return name


def _encoded(value: Any, references: dict[fx.Node, Json]) -> Json:
    if isinstance(value, fx.Node):
        return references[value]
    if isinstance(value, list | tuple):
        return [_encoded(item, references) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, torch.device | torch.layout | torch.memory_format):
        return None
    return value


def encode(trace: Trace, constants: Constants) -> Json:
    references: dict[fx.Node, Json] = {
        node: {section: name}
        for node, (section, name) in zip(trace.placeholders(), trace.inputs, strict=True)
    }
    nodes: list[Json] = []
    for node in trace.module.graph.nodes:
        if node.op == "get_attr":
            references[node] = {"tensor": constants.name_of(getattr(trace.module, node.target))}
        elif node.target is operator.getitem:
            references[node] = {"node": [references[node.args[0]]["node"][0], node.args[1]]}
        elif node.op == "call_function":
            value = node.meta.get("val")
            values = value if isinstance(value, list | tuple) else [] if value is None else [value]
            references[node] = {"node": [len(nodes), 0]}
            nodes.append(
                {
                    "op": op_name(node.target),
                    "args": _encoded(arguments_of(node), references),
                    "out": [type_of(one) if isinstance(one, Tensor) else None for one in values],
                    "module": node.meta.get("custom", {}).get("module", ""),
                }
            )
    graph: Json = {"mode": trace.mode, "rows": [trace.rows, trace.rows], "nodes": nodes}
    for (section, name), node in zip(trace.outputs, trace.results(), strict=True):
        graph.setdefault(section, []).append([name, references[node]])
    return graph


def _signature(node: fx.Node, trace: Trace, numbers: dict[fx.Node, int], known: Constants) -> str:
    if node.op == "get_attr":
        return known.name_of(getattr(trace.module, node.target))
    target = node.target if node.op == "call_function" else node.op
    return repr((target, fx.node.map_arg((node.args, node.kwargs), lambda one: (numbers[one],))))


def first_difference(a: Trace, b: Trace) -> str | None:
    """The line of the first node in which the traces differ, which may be empty. None if equal."""
    numbers = {node: i for one in (a, b) for i, node in enumerate(one.module.graph.nodes)}
    known = Constants()
    for x, y in zip(a.module.graph.nodes, b.module.graph.nodes, strict=False):
        if _signature(x, a, numbers, known) != _signature(y, b, numbers, known):
            return line_of(x) or line_of(y)
    return None if a.outputs == b.outputs else ""
