"""Merges the traces of several sizes into one graph, whose integers are a x rows + b."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .editing import insert, replace
from .encoding import Constants, Json, encode
from .graphs import Trace

aten = torch.ops.aten

# For each op whose float operand a tensor can replace, the overload that takes the tensor.
_WITH_TENSOR = {
    overload: op.Tensor
    for op in (aten.add, aten.sub, aten.mul, aten.div)
    for overload in (op.Tensor, op.Scalar)
}
# The position of the value in each op that fills a tensor.
_FILLS = {aten.scalar_tensor.default: 0, aten.full.default: 1, aten.full_like.default: 1}


class _Mismatch(Exception):
    pass


def _line_through(rows: Sequence[int], values: Sequence[float]) -> tuple[float, float] | None:
    slope = (values[-1] - values[0]) / (rows[-1] - rows[0])
    offset = values[0] - slope * rows[0]
    offset = 0.0 if abs(offset) < 1e-9 * abs(slope) else offset
    points = zip(rows, values, strict=True)
    fits = all(math.isclose(slope * n + offset, value, rel_tol=1e-9) for n, value in points)
    return (slope, offset) if fits else None


def _compute_from_rows(
    node: fx.Node, rows: int, line: tuple[float, float], is_reciprocal: bool
) -> None:
    result = node.meta["val"]

    def computed(first: Any) -> Any:
        value: Tensor = torch.scalar_tensor(rows, dtype=result.dtype) * line[0]
        value = value + line[1] if line[1] else value
        value = value.reciprocal() if is_reciprocal else value
        if node.target in _FILLS:
            return value.expand(result.shape)
        return _WITH_TENSOR[node.target](first, value, **node.kwargs)

    replace(node, insert(node, computed, node.args[0]))


def _compute_floats(traces: Sequence[Trace]) -> None:
    """Replaces a float such as 1 / len(x) with ops on the integer `rows`. The results stay."""
    rows = [trace.rows for trace in traces]
    for nodes in zip(*(list(trace.module.graph.nodes) for trace in traces), strict=False):
        op = nodes[0].target
        if any(node.target != op for node in nodes):
            break
        if op not in _FILLS and op not in _WITH_TENSOR:
            continue
        position = _FILLS.get(op, 1)
        values: list[Any] = [node.args[position] for node in nodes]
        are_floats = all(isinstance(value, float) and math.isfinite(value) for value in values)
        is_wide = nodes[0].meta["val"].dtype in (torch.float32, torch.float64)
        if not are_floats or not is_wide or len(set(values)) == 1 or _in_rows(rows, values):
            continue
        direct = _line_through(rows, values)
        if line := direct or (all(values) and _line_through(rows, [1 / x for x in values])):
            for node, trace in zip(nodes, traces, strict=True):
                _compute_from_rows(node, trace.rows, line, direct is None)
    for trace in traces:
        trace.module.recompile()


def _in_rows(rows: Sequence[int], values: Sequence[Any]) -> Json:
    """None unless the values are a x rows + b, for integers a and b."""
    if not all(type(x) in (int, float) and abs(x) < 2**40 and x == int(x) for x in values):
        return None
    a = int(values[-1] - values[0]) // (rows[-1] - rows[0])
    b = int(values[0]) - a * rows[0]
    fits = all(a * n + b == value for n, value in zip(rows, values, strict=True))
    return {"rows": [a, b]} if fits else None


def _merged(rows: Sequence[int], items: Sequence[Json]) -> Json:
    first = items[0]
    if all(item == first for item in items):
        return first
    if all(isinstance(item, list) and len(item) == len(first) for item in items):
        return [_merged(rows, parts) for parts in zip(*items, strict=True)]
    if all(isinstance(item, dict) and item.keys() == first.keys() for item in items):
        if "node" not in first:
            return {key: _merged(rows, [item[key] for item in items]) for key in first}
    elif size := _in_rows(rows, items):
        return size
    raise _Mismatch


def template(traces: Sequence[Trace], constants: Constants) -> Json:
    """The graph for the traces' sizes and all between, or None. The traces ascend in size."""
    if len({len(trace.module.graph.nodes) for trace in traces}) > 1:
        return None
    _compute_floats(traces)
    rows = [trace.rows for trace in traces]
    graphs = [encode(trace, constants) | {"rows": [rows[0], rows[-1]]} for trace in traces]
    try:
        return _merged(rows, graphs)
    except _Mismatch:
        return None
