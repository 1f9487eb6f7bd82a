"""Element-wise ops, views and constants: those that stay whole, and rules for the others."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from . import strides

aten = torch.ops.aten

WHOLE = {
    # Activations and their gradients are single kernels, which fuse with norms and products.
    aten.elu_backward,
    aten.gelu_backward,
    aten.hardswish,
    aten.hardswish_backward,
    aten.hardtanh_backward,
    aten.leaky_relu_backward,
    aten.sigmoid_backward,
    aten.silu,
    aten.silu_backward,
    aten.softplus,
    aten.softplus_backward,
    aten.tanh_backward,
    aten.threshold_backward,
    # These are copies, where PyTorch's rules would compute masks.
    aten.diagonal_backward,
    aten.select_backward,
    aten.select_scatter,
    aten.slice_backward,
    aten.tril,
    aten.triu,
}


def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """The file has no narrow types, so a copy that must round or wrap says so with a cast."""
    return NotImplemented if source.dtype == x.dtype else aten.copy(x, source.to(x.dtype))


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims or x.dim() == 0:
        return _roll(x.reshape(-1), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        moved = shift % max(x.shape[dim], 1)
        head, tail = x.split([x.shape[dim] - moved, moved], dim)
        x = torch.cat([tail, head], dim)
    return x


def _view_as_type(x: Tensor, dtype: torch.dtype) -> Any:
    """No kernel reads a float's bits as an integer's, or joins bytes."""
    if x.is_complex() and dtype == x.dtype.to_real():
        return torch.view_as_real(x).flatten(-2)
    if dtype.is_complex and x.dtype == dtype.to_real():
        return torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2).contiguous())
    if dtype == x.dtype or {x.dtype, dtype} <= {torch.bool, torch.int8, torch.uint8}:
        return x.to(dtype, copy=True)
    return NotImplemented


def _signbit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


def _copysign(x: Tensor, other: Tensor | float) -> Tensor:
    dtype = torch.result_type(x, other)
    size = x.to(dtype if dtype.is_floating_point else torch.get_default_dtype()).abs()
    if not isinstance(other, Tensor):
        return size * math.copysign(1, other)
    return size * (1 - 2 * _signbit(other).to(size.dtype))


def _angle(x: Tensor) -> Any:
    if x.is_complex():
        return NotImplemented
    return torch.where(x.isnan(), x, (x < 0) * math.pi)


def _round_to_decimals(x: Tensor, *, decimals: int) -> Tensor:
    unit = 10.0 ** abs(decimals)
    return (x * unit).round() / unit if decimals >= 0 else (x / unit).round() * unit


def _frequencies(n: int, d: float = 1.0, dtype: Any = None, **_: Any) -> Tensor:
    steps = torch.cat([torch.arange((n + 1) // 2), torch.arange(-(n // 2), 0)])
    return steps.to(dtype or torch.get_default_dtype()) / (n * d)


def _real_frequencies(n: int, d: float = 1.0, dtype: Any = None, **_: Any) -> Tensor:
    return torch.arange(n // 2 + 1, dtype=dtype or torch.get_default_dtype()) / (n * d)


def _cosine_window(n: int, periodic: bool, weights: Sequence[float], dtype: Any) -> Tensor:
    steps = torch.arange(n, dtype=dtype or torch.get_default_dtype())
    if n <= 1:
        return steps + 1
    angle = steps * (2 * math.pi / (n if periodic else n - 1))
    return torch.stack([weight * torch.cos(k * angle) for k, weight in enumerate(weights)]).sum(0)


def _hamming_window(
    n: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    dtype: Any = None,
    **_: Any,
) -> Tensor:
    return _cosine_window(n, periodic, [alpha, -beta], dtype)


def _blackman_window(n: int, periodic: bool = True, dtype: Any = None, **_: Any) -> Tensor:
    return _cosine_window(n, periodic, [0.42, -0.5, 0.08], dtype)


RULES: dict[Any, Callable[..., Any]] = {
    **get_decompositions(
        [
            aten.dot,
            aten.mish_backward,
            aten.mv,
            aten.narrow_copy,
            aten.permute_copy,
            aten.unbind_copy,
            aten.vdot,
        ]
    ),
    aten.angle.default: _angle,
    aten.as_strided.default: strides.as_strided,
    aten.as_strided_copy.default: strides.as_strided,
    aten.as_strided_scatter.default: strides.as_strided_scatter,
    aten.blackman_window.default: _blackman_window,
    aten.blackman_window.periodic: _blackman_window,
    aten.copy.default: _copy,
    aten.copysign.Scalar: _copysign,
    aten.copysign.Tensor: _copysign,
    aten.fft_fftfreq.default: _frequencies,
    aten.fft_rfftfreq.default: _real_frequencies,
    aten.fmax.default: lambda a, b: torch.where(b.isnan() | (a > b), a, b),
    aten.fmin.default: lambda a, b: torch.where(b.isnan() | (a < b), a, b),
    aten.hamming_window.default: _hamming_window,
    aten.hamming_window.periodic: _hamming_window,
    aten.hamming_window.periodic_alpha: _hamming_window,
    aten.hamming_window.periodic_alpha_beta: _hamming_window,
    aten.ldexp.Tensor: lambda x, exponent: x * torch.exp2(exponent),
    aten._neg_view.default: torch.neg,
    aten.resize.default: strides.resize,
    aten.roll.default: _roll,
    aten.round.decimals: _round_to_decimals,
    aten.select_copy.int: aten.select,
    aten.signbit.default: _signbit,
    aten.slice_copy.Tensor: aten.slice,
    aten.view.dtype: _view_as_type,
    aten.view_copy.default: torch.reshape,
}
