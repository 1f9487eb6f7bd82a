"""nn.EmbeddingBag as an embedding whose rows are then reduced by bag."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_SUM, _MEAN, _MAX = range(3)


def run_of_each(ends: Tensor, length: int) -> Tensor:
    """For each place below `length`, the number of runs that have ended before it."""
    ends = ends.long()
    ended = ends.new_zeros(length + 1).index_add(0, ends, torch.ones_like(ends))
    return ended.cumsum(0)[:length]


def _bag_of_each(indices: Tensor, offsets: Tensor) -> Tensor:
    return run_of_each(offsets[1:], len(indices))


def _rows_of_bags(dy: Tensor, bag: Tensor) -> Tensor:
    """An index after the last bag's end gets zeros."""
    return torch.cat([dy, dy.new_zeros(1, dy.shape[1])]).index_select(0, bag)


def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    """Also returns each index's bag, the bags' sizes, and the row that each maximum came from."""
    bags = len(offsets) - include_last_offset
    bag = _bag_of_each(indices, offsets)
    # Padding goes to one more bag, which is dropped.
    target = torch.where(indices == padding_idx, bags, bag) if padding_idx >= 0 else bag
    sizes = bag.new_zeros(bags + 1)
    if mode != _SUM:  # PyTorch leaves the sizes of sums at 0
        sizes = sizes.index_add(0, target, torch.ones_like(bag))
    sizes = sizes[:bags]
    rows = weight.index_select(0, indices)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    zeros = weight.new_zeros(bags + 1, weight.shape[1])
    if mode == _MAX:
        y = zeros.index_reduce(0, target, rows, "amax", include_self=False)
        none = len(indices)
        places = torch.where(rows == y.index_select(0, target), torch.arange(none)[:, None], none)
        first = bag.new_full(y.shape, none).index_reduce(0, target, places, "amin")[:bags]
        y, sources = y[:bags], torch.cat([indices, indices.new_zeros(1)])[first]
    else:
        y, sources = zeros.index_add(0, target, rows)[:bags], sizes
    if mode == _MEAN:
        y = y / sizes.clamp(min=1)[:, None]
    return y, *(one.to(indices.dtype) for one in (bag, sizes, sources))


def _dense_backward(
    dy: Tensor,
    indices: Tensor,
    bag: Tensor,
    sizes: Tensor,
    sources: Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    per_sample_weights: Tensor | None,
    padding_idx: int = -1,
) -> Any:
    sizes = sizes[: len(dy), None]
    if mode == _MAX:
        zeros = dy.new_zeros(num_weights, dy.shape[1])
        return zeros.scatter_add(0, sources[: len(dy)].long(), torch.where(sizes > 0, dy, 0))
    rows = _rows_of_bags(dy / sizes.clamp(min=1) if mode == _MEAN else dy, bag)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:, None]
    return aten.embedding_dense_backward(
        rows, indices, num_weights, padding_idx, scale_grad_by_freq
    )


def _backward(
    dy: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bag: Tensor,
    sizes: Tensor,
    sources: Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Tensor | None,
    padding_idx: int = -1,
) -> Any:
    # PyTorch's forward op may leave `bag` empty.
    bag = bag if bag.numel() else _bag_of_each(indices, offsets)
    options = (num_weights, scale_grad_by_freq, mode, per_sample_weights, padding_idx)
    return _dense_backward(dy, indices, bag, sizes, sources, *options)


def _per_sample_weights_backward(
    dy: Tensor,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bag: Tensor,
    mode: int,
    padding_idx: int = -1,
) -> Tensor:
    bag = bag if bag.numel() else _bag_of_each(indices, offsets)
    products = (_rows_of_bags(dy, bag) * weight.index_select(0, indices)).sum(1)
    return torch.where(indices == padding_idx, 0, products)


RULES: dict[Any, Callable[..., Any]] = {
    aten._embedding_bag.default: _embedding_bag,
    aten._embedding_bag_forward_only.default: _embedding_bag,
    aten._embedding_bag_backward.default: _backward,
    aten._embedding_bag_dense_backward.default: _dense_backward,
    aten._embedding_bag_per_sample_weights_backward.default: _per_sample_weights_backward,
}
