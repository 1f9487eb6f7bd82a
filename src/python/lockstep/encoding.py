"""A trace as the JSON of a .lockstep file; docs/pytorch-format.md describes it."""

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx

from .tracing import Trace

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
    schema: Any = node.target._schema  # type: ignore[union-attr]
    rest = schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(one.name, one.default_value) for one in rest)]


class Constants:
    """The tensors that graphs read, but that are no part of the module's state. Each once."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def name_of(self, value: Tensor) -> str:
        for name, known in self.tensors.items():
            if known.dtype == value.dtype and torch.equal(known, value):
                return name
        name = f"constant/{len(self.tensors)}"
        self.tensors[name] = value.detach()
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
