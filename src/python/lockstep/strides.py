"""Rules for the ops that address a tensor's storage. The file records no strides or offsets, so
these become ops on the tensor's own elements while the trace still has them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import ExportError


def _by_stride(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _places(size: Sequence[int], stride: Sequence[int], offset: int) -> Any:
    """Where each element lies in the storage, in row-major order."""
    places = np.array([offset], dtype=np.int64)
    for extent, step in zip(size, stride, strict=True):
        places = np.add.outer(places, np.arange(extent) * step).ravel()
    return places


def _elements(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Tensor:
    """The row-major index in x of each element of the view."""
    own = _places(x.shape, x.stride(), int(x.storage_offset()))
    wanted = _places(size, stride, int(x.storage_offset()) if offset is None else offset)
    if not np.isin(wanted, own).all():
        raise ExportError(
            "as_strided() reaches memory outside the tensor that it is given; "
            "call it on the whole tensor that owns the memory"
        )
    order = np.argsort(own, kind="stable")
    return torch.from_numpy(order[np.searchsorted(own, wanted, sorter=order)])


def as_strided(
    x: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    if math.prod(size) == 0:
        return x.new_zeros(size)
    in_memory = x.permute(_by_stride(x.stride()))
    first = 0 if storage_offset is None else storage_offset - int(x.storage_offset())
    span = 1 + sum((extent - 1) * step for extent, step in zip(size, stride, strict=True))
    if not in_memory.is_contiguous() or first < 0 or first + span > x.numel():
        return x.reshape(-1).index_select(0, _elements(x, size, stride, storage_offset)).view(size)
    # Each axis is a row of windows, each of which spans the axes with smaller strides.
    y = in_memory.view(-1).narrow(0, first, span)
    order = _by_stride(stride)
    for axis in order:
        span -= (size[axis] - 1) * stride[axis]
        y = y.unfold(-1, span, max(stride[axis], 1))
    return y.squeeze(-1).permute(_inverse(order)).expand(size)


def as_strided_scatter(
    x: Tensor,
    source: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> Tensor:
    if math.prod(size) == 0:
        return x.clone()
    elements = _elements(x, size, stride, storage_offset)
    written = x.reshape(-1).scatter(0, elements, source.to(x.dtype).reshape(-1))
    # A later as_strided() of the result expects x's layout.
    order = _by_stride(x.stride())
    return written.view(x.shape).permute(order).contiguous().permute(_inverse(order))


def resize(x: Tensor, size: Sequence[int], memory_format: Any = None) -> Any:
    """Keeps the first elements in memory. New ones are zeros."""
    if tuple(size) == x.shape and memory_format is None:
        return x.clone()
    in_memory = x.permute(_by_stride(x.stride()))
    if not in_memory.is_contiguous() or memory_format not in (None, torch.contiguous_format):
        return NotImplemented
    return torch.constant_pad_nd(in_memory.view(-1), [0, math.prod(size) - x.numel()]).view(size)
