"""Shrinks Fourier transforms to the terms that matter. A spectral layer keeps a few low modes, so
most results of its forward transform are never read, and most inputs of its inverse are zeros.

A box holds, for each axis, a number of leading entries. Two analyses give each value the box
outside which it is zero, and the box outside which nothing reads it.
"""

import math
import operator
from typing import Any

import torch
from torch import Tensor, fx

from .complex_parts import Real, append, inserting_for
from .editing import by_name
from .fft import FFT

aten = torch.ops.aten

Box = tuple[int, ...]

_SLICES = (aten.slice.Tensor, aten.slice_scatter.default, aten.slice_backward.default)
_READ_ONLY_SHAPES = (aten.copy.default, aten.full_like.default, aten.new_empty_strided.default)


def _whole(node: fx.Node) -> Box:
    value = node.meta.get("val")
    value = value[0] if node.target is FFT else value
    return tuple(value.shape) if isinstance(value, Tensor) else ()


def _with(box: Box, axis: int, count: int) -> Box:
    counts = list(box)
    counts[axis] = max(count, 0)
    return tuple(counts)


def _union(a: Box, b: Box) -> Box:
    if math.prod(a) == 0 or math.prod(b) == 0:
        return b if math.prod(a) == 0 else a
    return tuple(map(max, a, b))


def _moved(box: Box, node: fx.Node, sign: int) -> Box:
    """The box, moved from the slice that the node names into the whole (1), or back (-1)."""
    named = by_name(node.target, node.args, node.kwargs)
    axis = named["dim"]
    whole = _whole(named["self"] if node.target is aten.slice.Tensor else node)
    start = slice(named["start"], None).indices(whole[axis])[0]
    return _with(box, axis, box[axis] and box[axis] + sign * start)


def _is_range(node: fx.Node) -> bool:
    return node.target in _SLICES and by_name(node.target, node.args, node.kwargs)["step"] == 1


def _appends_zeros(node: fx.Node) -> bool:
    args: Any = node.args
    return node.target is aten.constant_pad_nd.default and not any([*args[1][::2], *args[2:]])


def _nonzero_box(node: fx.Node, boxes: dict[fx.Node, Box]) -> Box:
    op, whole = node.target, _whole(node)
    args: Any = node.args

    def of(x: Any) -> Box:
        return boxes[x] if isinstance(x, fx.Node) and _whole(x) == whole else whole

    if op in (aten.full.default, aten.full_like.default) and args[1] == 0:
        return (0,) * len(whole)
    if _is_range(node):
        if op is aten.slice_scatter.default:
            return _union(boxes[args[0]], _moved(boxes[args[1]], node, 1))
        return _moved(boxes[args[0]], node, -1 if op is aten.slice.Tensor else 1)
    if op is FFT:
        parts = _union(boxes[args[0]], boxes[args[1] or args[0]])
        return _with(parts, args[2], args[4])
    if op in (aten.add.Tensor, aten.sub.Tensor):
        return _union(of(args[0]), of(args[1]))
    if op is aten.mul.Tensor:
        is_finite = args[1].meta.get("is_finite") if isinstance(args[1], fx.Node) else False
        return of(args[0]) if is_finite else whole  # 0 times inf is not 0
    if _appends_zeros(node) or (op is operator.getitem and args[0].target is FFT):
        return boxes[args[0]]
    if op is aten.copy.default:
        return of(args[1])
    return of(args[0]) if op is aten.neg.default else whole


def _read_box(x: fx.Node, user: fx.Node, read: Box) -> Box:
    """What `user` reads of x, given the box that is read of its result."""
    op, whole = user.target, _whole(x)
    args: Any = user.args
    places = [i for i, arg in enumerate(args) if arg is x]
    if op in _READ_ONLY_SHAPES and places == [0]:
        return (0,) * len(whole)
    if _is_range(user) and len(places) == 1:
        if op is aten.slice_scatter.default and places == [0]:
            return read
        return _moved(read, user, 1 if op is aten.slice.Tensor else -1)
    if op is FFT:
        return _with(read, args[2], whole[args[2]])
    is_pointwise = op is aten.copy.default or torch.Tag.pointwise in getattr(op, "tags", ())
    if x.target is FFT or _appends_zeros(user) or (is_pointwise and _whole(user) == whole):
        return read
    return whole


def _cropped(x: fx.Node | None, box: Box) -> Real | None:
    if x is None:
        return None
    source: Any = x.args[0] if _appends_zeros(x) else x
    part = Real(source if all(map(operator.le, box, _whole(source))) else x)
    for axis, count in enumerate(box):
        if count < part.value.shape[axis]:
            part = part.apply(aten.slice.Tensor, axis, 0, count)
    return part


def _shrink(node: fx.Node, nonzero: Box, read: Box) -> None:
    args: Any = node.args
    re, im, axis, length, _, inverse, scale = args
    box = _with(tuple(map(min, nonzero, read)), axis, nonzero[axis])
    if math.prod(box) * math.prod(read) == 0 or (box, read) == (_whole(re), _whole(node)):
        return
    parts = _cropped(re, box), _cropped(im, box)
    results = append(node.graph, FFT, *parts, axis, length, read[axis], inverse, scale)
    missing = map(operator.sub, _whole(node), results[0].value.shape)
    padding = [count for after in reversed(list(missing)) for count in (0, after)]
    for user in list(node.users):
        index: Any = user.args[1]
        user.replace_all_uses_with(results[index].apply(aten.constant_pad_nd.default, padding).node)


def prune_transforms(graph: fx.Graph) -> None:
    """Call it in the graph's fake mode. It leaves dead nodes."""
    nonzero: dict[fx.Node, Box] = {}
    for node in graph.nodes:
        nonzero[node] = tuple(map(min, _nonzero_box(node, nonzero), _whole(node)))
    read: dict[fx.Node, Box] = {}
    for node in reversed(graph.nodes):
        box = (0,) * len(_whole(node))
        for user in node.users:
            box = _union(box, _read_box(node, user, read[user]))
        read[node] = tuple(map(min, box, _whole(node)))
    transforms = graph.find_nodes(op="call_function", target=FFT, sort=True)
    inputs = {x: _union(nonzero[x.args[0]], nonzero[x.args[1] or x.args[0]]) for x in transforms}
    for node, box in inputs.items():
        with inserting_for(node, node):
            _shrink(node, box, read[node])
