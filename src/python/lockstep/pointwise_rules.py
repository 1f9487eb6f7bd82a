"""Element-wise ops, views and constants: those that stay whole, and rules for the others."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.utils._python_dispatch import _disable_current_modes

from . import strides
from .errors import ExportError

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


def _polygamma(order: int, x: Tensor) -> Any:
    if order > 1:
        raise ExportError(f"polygamma() of order {order} is not supported, only 0 and 1")
    return NotImplemented


def _as_constant(op: Any) -> Callable[..., Tensor]:
    """PyTorch's own bits matter here, since code often truncates such a table to indices."""

    def rule(*args: Any, **kwargs: Any) -> Tensor:
        with _disable_current_modes():
            table: Tensor = op(*args, **kwargs | {"device": "cpu"})
        copy: Tensor = aten.lift_fresh_copy(table)
        return copy

    return rule


def _for_floats(op: Any) -> Callable[..., Any]:
    """PyTorch truncates an integer linspace from float64, so float32 could be off by one."""
    decompose = get_decompositions([op])[op]

    def rule(*args: Any, dtype: Any = None, **kwargs: Any) -> Any:
        if dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
            return NotImplemented
        return decompose(*args, dtype=dtype, **kwargs)

    return rule


# Ops that make a tensor from numbers alone.
_TABLES = (
    aten.bartlett_window.default,
    aten.bartlett_window.periodic,
    aten.blackman_window.default,
    aten.blackman_window.periodic,
    aten.fft_fftfreq.default,
    aten.fft_rfftfreq.default,
    aten.hamming_window.default,
    aten.hamming_window.periodic,
    aten.hamming_window.periodic_alpha,
    aten.hamming_window.periodic_alpha_beta,
    aten.kaiser_window.beta,
    aten.kaiser_window.default,
    aten.kaiser_window.periodic,
    aten.linspace.default,
    aten.logspace.default,
)
_LINSPACES_OF_TENSORS = (
    aten.linspace.Scalar_Tensor,
    aten.linspace.Tensor_Scalar,
    aten.linspace.Tensor_Tensor,
)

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
    **{op: _as_constant(op) for op in _TABLES},
    **{op: _for_floats(op) for op in _LINSPACES_OF_TENSORS},
    aten.angle.default: _angle,
    aten.as_strided.default: strides.as_strided,
    aten.as_strided_copy.default: strides.as_strided,
    aten.as_strided_scatter.default: strides.as_strided_scatter,
    aten.copy.default: _copy,
    aten.copysign.Scalar: _copysign,
    aten.copysign.Tensor: _copysign,
    aten.fmax.default: lambda a, b: torch.where(b.isnan() | (a > b), a, b),
    aten.fmin.default: lambda a, b: torch.where(b.isnan() | (a < b), a, b),
    aten.ldexp.Tensor: lambda x, exponent: x * torch.exp2(exponent),
    aten._neg_view.default: torch.neg,
    aten.polygamma.default: _polygamma,
    aten.resize.default: strides.resize,
    aten.roll.default: _roll,
    aten.round.decimals: _round_to_decimals,
    aten.select_copy.int: aten.select,
    aten.signbit.default: _signbit,
    aten.slice_copy.Tensor: aten.slice,
    aten.view.dtype: _view_as_type,
    aten.view_copy.default: torch.reshape,
}
