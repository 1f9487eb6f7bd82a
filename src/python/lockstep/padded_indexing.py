"""Masks, indices and views on padded tensors."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .padded_call import PaddedCall, Unpaddable, along, expression, is_symbolic

aten = torch.ops.aten


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _as_mask(call: PaddedCall, x: Tensor) -> Tensor:
    return call.filled(x, 0).bool()


def _positions(call: PaddedCall, mask: Tensor, count: Any) -> Tensor:
    """nonzero(mask), padded with zeros. `count` is what the trace has as its length."""
    if call.is_new(count):
        call.define(count, mask.sum, mask.numel())
    else:  # the trace has taken two sizes as equal
        is_equal = call.count(mask) == call.extent(count)
        call.require(is_equal, "a mask selects as many entries as needed")
    return torch.nonzero_static(mask, size=call.bound(count), fill_value=0)


def _nonzero(call: PaddedCall) -> Tensor:
    return _positions(call, _as_mask(call, call["self"]), call.traced.shape[0])


def _masked_select(call: PaddedCall) -> Tensor:
    x, mask = torch.broadcast_tensors(call["self"], _as_mask(call, call["mask"]))
    valid = call.valid(call["self"])
    mask = mask if valid is None else mask & valid
    return x.reshape(-1)[_positions(call, mask.reshape(-1), call.traced.shape[0])[:, 0]]


def _masked_scatter(call: PaddedCall) -> Tensor:
    x, mask = torch.broadcast_tensors(call["self"], _as_mask(call, call["mask"]))
    source = _reshaped(call, call["source"], [math.prod(call.shape(call["source"]))])
    ranks = (mask.reshape(-1).cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source[ranks].reshape(x.shape), x)


def _checked(call: PaddedCall, index: Tensor, x: Tensor, axis: int) -> Tensor:
    """An index into x's valid entries. Its own padding must already be 0."""
    if not call.is_padded(x, axis):
        return index
    count = call.extent(call.shape(x)[axis])
    index = torch.where(index < 0, index + count, index)
    in_range = (index >= 0) & (index < count.clamp(min=1))
    call.require(in_range.all(), "an index is in range")
    return index


def _first_indexed(indices: Sequence[Tensor | None]) -> int:
    """Where the indices' axes are in x[indices]: in their place if they adjoin, and else first."""
    places = [k for k, index in enumerate(indices) if index is not None]
    return places[0] if places[-1] - places[0] < len(places) else 0


def _integer_indices(
    call: PaddedCall, positions: Callable[[Tensor], tuple[Tensor, Tensor | None]]
) -> tuple[list[Tensor | None], Tensor | None]:
    """An index or None for each of the first axes, and which entries of the indices are valid."""
    indices: list[Tensor | None] = []
    valids = []
    for index in call["indices"]:
        if index is None:
            indices.append(None)
        elif _is_mask(index):
            rows, valid = positions(_as_mask(call, index))
            indices += rows.unbind(1)
            valids.append(valid)
        else:
            indices.append(_checked(call, call.filled(index, 0), call["self"], len(indices)))
            valids.append(call.valid(index))
    masks = [valid for valid in valids if valid is not None]
    return indices, functools.reduce(torch.bitwise_and, masks) if masks else None


def _mask_axis(call: PaddedCall) -> int:
    """The axis of x[indices] that has a mask's entries."""
    ranks = [
        1 if _is_mask(index) else index.dim() for index in call["indices"] if index is not None
    ]
    return _first_indexed(call["indices"]) + max(ranks) - 1


def _index(call: PaddedCall) -> Any:
    def positions(mask: Tensor) -> tuple[Tensor, None]:
        return _positions(call, mask, call.traced.shape[_mask_axis(call)]), None

    return call.again(indices=_integer_indices(call, positions)[0])


def _diverted(x: Tensor, axis: int, index: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Gives x one more entry along the axis, and aims the index's padding at it."""
    extent = x.shape[axis]
    # An index that was out of range stays so, and a negative one keeps its entry.
    moved = index + (index >= extent).to(index.dtype) - (index < 0).to(index.dtype)
    return torch.cat([x, x.narrow(axis, 0, 1)], axis), torch.where(valid, moved, extent)


def _index_put(call: PaddedCall) -> Tensor:
    x, values = call["self"], call["values"]
    given = [index for index in call["indices"] if index is not None]
    indexed = sum(index.dim() if _is_mask(index) else 1 for index in given)
    # Counted from the end, since the values may lack leading axes.
    axis = len(call["indices"]) - len(given) + indexed
    behind = x.dim() - indexed - _first_indexed(call["indices"])
    count = call.shape(values)[-1 - behind] if values.dim() > behind else 1
    is_broadcast = not is_symbolic(count) and count == 1
    if len(given) == 1 and _is_mask(given[0]) and is_broadcast:
        if values.dim() > behind:
            lead, rest = values.shape[: -1 - behind], values.shape[values.dim() - behind :]
            values = values.reshape(*lead, *[1] * indexed, *rest)
        mask = given[0].bool().reshape(*given[0].shape, *[1] * (x.dim() - axis))
        return torch.where(mask, x + values if call["accumulate"] else values, x).reshape(x.shape)

    def positions(mask: Tensor) -> tuple[Tensor, Tensor]:
        if is_broadcast and any(not _is_mask(index) and index.numel() > 1 for index in given):
            raise Unpaddable("it has both a mask and a list of indices")
        if is_broadcast:
            rows = torch.nonzero_static(mask, size=mask.numel(), fill_value=0)
            return rows, torch.arange(len(rows)) < call.count(mask)
        rows = _positions(call, mask, count)
        return rows, torch.arange(len(rows)) < call.extent(count)

    indices, valid = _integer_indices(call, positions)
    if valid is None:
        return torch.as_tensor(call.again(indices=indices))
    first, index = next((k, index) for k, index in enumerate(indices) if index is not None)
    longer, indices[first] = _diverted(x, first, index, valid)
    result: Tensor = call.again(self=longer, indices=indices)
    return result.narrow(first, 0, x.shape[first])


def _gather(call: PaddedCall) -> Any:
    return call.again(
        index=_checked(call, call.filled(call["index"], 0), call["self"], call["dim"])
    )


def _scatter(call: PaddedCall) -> Any:
    x, dim, valid = call["self"], call["dim"], call.valid(call["index"])
    index = _checked(call, call.filled(call["index"], 0), x, dim)
    if valid is None:
        return call.again(index=index)
    longer, index = _diverted(x, dim, index, valid)
    return call.again(self=longer, index=index).narrow(dim, 0, x.shape[dim])


def _embedding(call: PaddedCall) -> Any:
    return call.again(indices=_checked(call, call.filled(call["indices"], 0), call["weight"], 0))


def _embedding_backward(call: PaddedCall) -> Any:
    if call["scale_grad_by_freq"]:
        raise Unpaddable("padding would change the frequencies")
    return call.again(**{name: call.filled(call[name], 0) for name in ("grad_output", "indices")})


def _runs(shape: Sequence[Any]) -> list[Any]:
    """The products of the extents from each padded axis to the next. Such a run has no gaps."""
    runs = [expression(1)]
    for extent in shape:
        if is_symbolic(extent):
            runs.append(expression(1))
        runs[-1] *= expression(extent)
    return [run.expand() for run in runs]


def _reshaped(call: PaddedCall, x: Tensor, shape: Sequence[Any]) -> Tensor:
    size = call.bound(list(shape))
    if _runs(call.shape(x)) == _runs(shape) and math.prod(size) == x.numel():
        return x.reshape(size)
    # Padding lies between the valid entries, so each is fetched by its place in the logical order.
    place = torch.zeros((), dtype=torch.int64)
    for axis, extent in enumerate(shape):
        place = place * call.extent(extent) + along(torch.arange(size[axis]), axis, len(size))
    coordinates = []
    for extent in reversed(call.shape(x)):
        length = call.extent(extent).clamp(min=1)
        coordinates.append(place % length)
        place = place // length
    return x[tuple(reversed(coordinates))]


def _view(call: PaddedCall) -> Tensor:
    return _reshaped(call, call["self"], call.traced.shape)


def _taken(x: Tensor, dim: int, places: Tensor) -> Tensor:
    """The places of padding may be out of range."""
    return x.index_select(dim, places.clamp(0, x.shape[dim] - 1))


def _cat(call: PaddedCall) -> Any:
    dim = call["dim"]
    parts = [x for x in call["tensors"] if x.numel() > 0]
    if not any(call.is_padded(x, dim) for x in parts):
        return call.again()
    wanted = places = torch.arange(call.bound(call.traced.shape[dim]))
    end = call.extent(0)
    for x in parts[:-1]:
        count = call.extent(call.shape(x)[dim])
        end = end + count
        places = places + torch.where(wanted >= end, x.shape[dim] - count, 0)
    return _taken(torch.cat(parts, dim), dim, places)


def _slice_ends(call: PaddedCall) -> tuple[Tensor, Tensor] | None:
    """None if the slice is the same with padding."""
    x, dim, start, end = call["self"], call["dim"], call["start"], call["end"]
    if not (call.is_padded(x, dim) or is_symbolic(start) or is_symbolic(end)):
        return None
    count = call.extent(call.shape(x)[dim])

    def clamped(number: Any) -> Tensor:
        at = call.extent(number if is_symbolic(number) else min(number, x.shape[dim]))
        return torch.minimum(torch.where(at < 0, at + count, at).clamp(min=0), count)

    return clamped(0 if start is None else start), count if end is None else clamped(end)


def _slice(call: PaddedCall) -> Any:
    ends = _slice_ends(call)
    if ends is None:
        return call.again()
    (start, end), x, dim, step = ends, call["self"], call["dim"], call["step"]
    count = call.traced.shape[dim]
    if call.is_new(count):
        call.define(count, lambda: (end - start + step - 1).clamp(min=0) // step, x.shape[dim])
    return _taken(x, dim, start + step * torch.arange(call.bound(count)))


def _slice_scatter(call: PaddedCall) -> Any:
    ends = _slice_ends(call)
    if ends is None:
        return call.again()
    (start, end), x, dim, step = ends, call["self"], call["dim"], call["step"]
    places = torch.arange(x.shape[dim])
    inside = (places >= start) & (places < end) & ((places - start) % step == 0)
    values = _taken(call["src"], dim, (places - start) // step)
    return torch.where(along(inside, dim, x.dim()), values, x)


def _split(call: PaddedCall) -> Any:
    x, dim = call["self"], call["dim"]
    counts = [part.shape[dim] for part in call.traced]
    if not any(map(is_symbolic, counts)):
        return call.again()
    starts = [call.extent(sum(counts[:k])) for k in range(len(counts))]
    pairs = zip(starts, call.bound(counts), strict=True)
    return [_taken(x, dim, start + torch.arange(count)) for start, count in pairs]


def _select(call: PaddedCall) -> Any:
    x, dim, index = call["self"], call["dim"], call["index"]
    if not (call.is_padded(x, dim) or is_symbolic(index)):
        return call.again()
    at, count = call.extent(index), call.extent(call.shape(x)[dim])
    at = torch.where(at < 0, at + count, at)
    call.require((at >= 0) & (at < count), "an index is in range")
    if call.name == "select":
        return _taken(x, dim, at.reshape(1)).squeeze(dim)
    is_place = along(torch.arange(x.shape[dim]) == at, dim, x.dim())
    return torch.where(is_place, call["src"].unsqueeze(dim), x)


def _backward_of(rule: Callable[[PaddedCall], Any]) -> Callable[[PaddedCall], Any]:
    """The gradient of a slice or a selection is written into zeros."""

    def backward(call: PaddedCall) -> Any:
        call.arguments |= {"self": call.zeros(), "src": call["grad_output"]}
        return rule(call)

    return backward


def _flip(call: PaddedCall) -> Tensor:
    x: Tensor = call["self"]
    for dim in call["dims"]:
        count = call.extent(call.shape(call["self"])[dim])
        x = _taken(x, dim, count - 1 - torch.arange(x.shape[dim]))
    return x


INDEXING_RULES: dict[str, Callable[[PaddedCall], Any]] = {
    "cat": _cat,
    "embedding": _embedding,
    "embedding_dense_backward": _embedding_backward,
    "flip": _flip,
    "index": _index,
    "index_put": _index_put,
    "masked_scatter": _masked_scatter,
    "masked_select": _masked_select,
    "nonzero": _nonzero,
    "select_backward": _backward_of(_select),
    "slice": _slice,
    "slice_backward": _backward_of(_slice_scatter),
    "slice_scatter": _slice_scatter,
    "split_with_sizes": _split,
    **dict.fromkeys(("gather", "index_select"), _gather),
    **dict.fromkeys(("scatter", "scatter_add", "scatter_reduce"), _scatter),
    **dict.fromkeys(("index_add", "index_copy", "index_fill", "index_reduce"), _scatter),
    **dict.fromkeys(("select", "select_scatter"), _select),
    **dict.fromkeys(("view", "_unsafe_view", "squeeze"), _view),
}
