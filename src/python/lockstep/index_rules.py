"""Reductions, sorting, indexing and sampling: the ops that stay whole, and rules for the others."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.nn import functional

from . import embedding_bag_rules

aten = torch.ops.aten

_SAMPLING = [
    *(
        f"{kind}{axes}d"
        for kind in ("upsample_nearest", "_upsample_nearest_exact")
        for axes in (1, 2, 3)
    ),
    *(f"{kind}_pad{axes}d" for kind in ("reflection", "replication") for axes in (1, 2, 3)),
    "upsample_linear1d",
]

WHOLE = {
    aten.all,
    aten.embedding_dense_backward,
    aten.index_add,
    aten.index_copy,
    *(getattr(aten, name + ending) for name in _SAMPLING for ending in ("", "_backward")),
}

RULES: dict[Any, Callable[..., Any]] = get_decompositions([aten.dist]) | embedding_bag_rules.RULES


def _rule(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


# ---- Reductions, scans and order statistics


@_rule(aten.var.correction)
def _complex_var(x: Tensor, dim: list[int] | None = None, **options: Any) -> Any:
    if not x.is_complex():
        return NotImplemented
    return sum(aten.var.correction(part, dim, **options) for part in (x.real, x.imag))


@_rule(aten.var_mean.correction)
def _complex_var_mean(x: Tensor, dim: list[int] | None = None, **options: Any) -> Any:
    if not x.is_complex():
        return NotImplemented
    return _complex_var(x, dim, **options), x.mean(dim, options.get("keepdim", False))


@_rule(aten.logcumsumexp.default, aten._logcumsumexp.default)
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Doubles the reach in each round. Shifting by one maximum would underflow early elements."""
    length = x.shape[dim] if x.dim() else 1
    reach = 1
    while reach < length:
        rest = length - reach
        later = torch.logaddexp(x.narrow(dim, 0, rest), x.narrow(dim, reach, rest))
        x = torch.cat([x.narrow(dim, 0, reach), later], dim)
        reach *= 2
    return x.clone()


def _of_rank(
    x: Tensor, dim: int, keepdim: bool, rank_in: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """One element of each line and its place. `rank_in` chooses it from the sorted lines."""
    values, places = torch.atleast_1d(x).sort(dim=dim, stable=True)
    rank = rank_in(values)
    values, places = values.gather(dim, rank), places.gather(dim, rank)
    return (values, places) if keepdim and x.dim() else (values.squeeze(dim), places.squeeze(dim))


@_rule(aten.kthvalue.default)
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    def rank_in(ordered: Tensor) -> Tensor:
        return torch.full_like(ordered.narrow(dim, 0, 1), k - 1, dtype=torch.int64)

    return _of_rank(x, dim, keepdim, rank_in)


@_rule(aten.median.dim)
def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The lower of two middle elements, or a line's first NaN."""

    def rank_in(ordered: Tensor) -> Tensor:
        numbers = (ordered == ordered).sum(dim, keepdim=True)
        return torch.where(numbers < ordered.shape[dim], numbers, (ordered.shape[dim] - 1) // 2)

    return _of_rank(x, dim, keepdim, rank_in)


@_rule(aten.nanmedian.dim)
def _nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    def rank_in(ordered: Tensor) -> Tensor:
        numbers = (ordered == ordered).sum(dim, keepdim=True)
        return torch.div(numbers - 1, 2, rounding_mode="trunc")

    return _of_rank(x, dim, keepdim, rank_in)


def _over_all(median: Callable[..., tuple[Tensor, Tensor]]) -> Callable[[Tensor], Tensor]:
    return lambda x: median(x.flatten(), 0)[0] if x.numel() else x.new_full((), math.nan)


RULES[aten.median.default] = _over_all(_median)
RULES[aten.nanmedian.default] = _over_all(_nanmedian)


@_rule(aten.mode.default)
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The smallest of the most frequent values, at its last place."""

    def rank_in(ordered: Tensor) -> Tensor:
        lines = ordered.movedim(dim, -1)
        earlier_copies = torch.arange(lines.shape[-1]) - _searchsorted(lines, lines)
        return earlier_copies.argmax(-1, keepdim=True).movedim(-1, dim)

    return _of_rank(x, dim, keepdim, rank_in)


@_rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _searchsorted(
    ordered: Tensor,
    x: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A binary search, which decides one bit of all the results in each round."""
    if not isinstance(x, Tensor):
        x = torch.full((), x)
    if sorter is not None:
        ordered = ordered.gather(-1, sorter)
    sought = x.flatten() if ordered.dim() == 1 else x
    length = ordered.shape[-1]
    count = torch.zeros_like(sought, dtype=torch.int64)
    for bit in reversed(range(length.bit_length())):
        tried = (count + 2**bit).clamp(max=length)
        last = ordered.gather(-1, tried - 1)
        is_too_far = last > sought if right or side == "right" else last >= sought
        count = torch.where(is_too_far, count, tried)
    return count.reshape(x.shape).to(torch.int32 if out_int32 else torch.int64)


@_rule(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(x: Tensor | float, boundaries: Tensor, **options: Any) -> Tensor:
    return _searchsorted(boundaries, x, **options)


# ---- Distances


def _norm_gradient(dy: Tensor, x: Tensor, p: float, norm: Tensor) -> Tensor:
    """Of the norm over x's last axis. It is 0 where the norm or the element is."""
    dy, norm = dy.unsqueeze(-1), norm.unsqueeze(-1)
    if p == 0:
        return torch.zeros_like(x)
    if p == 1:
        return dy * x.sign()
    if p == 2:
        return x * torch.where(norm == 0, 0, dy / norm)
    if p == math.inf:
        return dy * x.sign() * (x.abs() == norm)
    return torch.where(x == 0, 0, dy * x.sign() * (x.abs() / norm) ** (p - 1))


def _last_axis_norm(x: Tensor, p: float) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, p, dim=-1) if x.numel() else x.sum(-1)
    return norm


@_rule(aten._cdist_forward.default)
def _cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return _last_axis_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p)


@_rule(aten._cdist_backward.default)
def _cdist_backward(dy: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    if dy.numel() == 0:
        return torch.zeros_like(a)
    return _norm_gradient(dy, a.unsqueeze(-2) - b.unsqueeze(-3), p, distances).sum(-2)


def _pairs_of(x: Tensor) -> tuple[Tensor, Tensor]:
    """The first and the second row of each pair, in pdist's order."""
    rows = torch.arange(len(x))
    pairs = torch.nonzero_static(rows[:, None] < rows, size=math.comb(len(x), 2))
    return pairs[:, 0], pairs[:, 1]


@_rule(aten._pdist_forward.default)
def _pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = _pairs_of(x)
    return _last_axis_norm(x.index_select(0, first) - x.index_select(0, second), p)


@_rule(aten._pdist_backward.default)
def _pdist_backward(dy: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    first, second = _pairs_of(x)
    terms = _norm_gradient(dy, x.index_select(0, first) - x.index_select(0, second), p, distances)
    return torch.zeros_like(x).index_add(0, first, terms).index_add(0, second, -terms)


# ---- Indexing and counting


def checked_one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A trace of one_hot() only compares, so a class out of range would silently give zeros."""
    if num_classes < 0:
        return functional.one_hot(tensor)
    classes = torch.arange(num_classes)
    return (functional.embedding(tensor, classes[:, None]) == classes).long()


@_rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor | float) -> Tensor:
    fill = value.to(x.dtype) if isinstance(value, Tensor) else x.new_full((), value)
    lines = torch.atleast_1d(x)
    filled: Tensor = aten.index_put(lines, [None] * (dim % lines.dim()) + [index], fill)
    return filled.reshape(x.shape)


@_rule(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).reshape(x.shape)


@_rule(aten.repeat_interleave.Tensor)
def _repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Any:
    if output_size is None:
        return NotImplemented
    fits = (repeats.sum() == output_size) & (repeats >= 0).all()
    aten._assert_async.msg(fits, "repeat_interleave's repeats add up to its output_size")
    return embedding_bag_rules.run_of_each(repeats.cumsum(0), output_size).to(repeats.dtype)


@_rule(aten.bincount.default)
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    """`minlength` is taken as the size, so a larger value is an index out of range."""
    if minlength == 0:
        return NotImplemented
    terms = torch.ones_like(x, dtype=torch.int64) if weights is None else weights.float()
    return terms.new_zeros(minlength).index_add(0, x.long(), terms)


@_rule(aten.histc.default)
def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Equal limits stand for the data's own, which are moved apart if they are equal too."""
    x = x.flatten()
    low, high = x.aminmax() if min == max and len(x) else (x.new_full((), min), x.new_full((), max))
    margin = (low == high).to(x.dtype)
    low, high = low - margin, high + margin
    is_inside = (x >= low) & (x <= high)
    bin_of = torch.where(is_inside, (x - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    return x.new_zeros(bins).index_add(0, bin_of, is_inside.to(x.dtype))
