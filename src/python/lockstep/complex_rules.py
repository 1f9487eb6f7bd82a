"""How each op on complex numbers is computed from real and imaginary parts.

A rule gets the op's arguments, with each tensor as a Real or a Complex, and returns the same.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .complex_functions import FUNCTIONS, exp, log
from .complex_parts import Complex, Real, append
from .fft import FFT

aten = torch.ops.aten

Operand = Complex | Real | complex

# Ops that act on each part alone, since they only move, add up or fill in values.
LINEAR = {
    *(aten.alias, aten.clone, aten.copy, aten.lift_fresh_copy, aten.view, aten.permute),
    *(aten.expand, aten.squeeze, aten.unsqueeze, aten.slice, aten.select, aten.diagonal),
    *(aten.unfold, aten.flip, aten.repeat, aten.split_with_sizes, aten.cat),
    *(aten.constant_pad_nd, aten.tril, aten.triu, aten.slice_scatter, aten.select_scatter),
    *(aten.diagonal_scatter, aten.slice_backward, aten.select_backward, aten.diagonal_backward),
    *(aten.full, aten.full_like, aten.scalar_tensor, aten.empty, aten.empty_strided),
    *(aten.empty_permuted, aten.new_empty_strided, aten.neg, aten.where, aten.sum, aten.mean),
    *(aten.cumsum, aten.gather, aten.index, aten.index_select, aten.index_put, aten.index_add),
    *(aten.scatter, aten.scatter_add, aten.masked_scatter, aten.embedding),
    *(aten.embedding_dense_backward, aten.reflection_pad1d, aten.reflection_pad2d),
    *(aten.reflection_pad3d, aten.replication_pad1d, aten.replication_pad2d),
    *(aten.replication_pad3d),
}
# The names of those ops' arguments that hold the values.
LINEAR_ARGUMENTS = {
    *("self", "other", "src", "source", "tensors", "values", "weight", "grad_output"),
    *("value", "fill_value", "s"),
}


def part_of(x: Any, imaginary: bool) -> Any:
    if isinstance(x, list | tuple):
        return [part_of(item, imaginary) for item in x]
    if isinstance(x, Complex):
        return x.im if imaginary else x.re
    if isinstance(x, Real):
        return x.filled(0) if imaginary else x
    return float(x.imag if imaginary else x.real)


def _as_complex(x: Operand, like: Operand = 0) -> Complex:
    """`like` is the op's other operand, which is a tensor if x is a number."""
    if isinstance(x, Complex):
        return x
    if isinstance(x, Real):
        # Times 1.0, so that integers become floats.
        return Complex(x * 1.0, x.filled(0) * 1.0)
    graph = _as_complex(like).re.node.graph
    return Complex(*(append(graph, aten.scalar_tensor.default, part) for part in (x.real, x.imag)))


def _multiply(a: Operand, b: Operand) -> Complex:
    if isinstance(a, Complex):
        return a * b
    if isinstance(b, Complex):
        return b * a
    if isinstance(a, Real) and isinstance(b, complex):
        return Complex(a * b.real, a * b.imag)
    return _as_complex(a, b) * b


def _add(a: Operand, b: Operand, alpha: complex = 1) -> Complex:
    other = _as_complex(b, a)
    return _as_complex(a, b) + (other if alpha == 1 else other * alpha)


def _divide(a: Operand, b: Operand, rounding_mode: None = None) -> Complex:
    if isinstance(b, Complex | complex):
        return _multiply(a, _as_complex(b, a).reciprocal())
    return _as_complex(a, b).each(aten.div.Tensor, b)


def _power(a: Operand, b: Operand) -> Complex:
    base = _as_complex(a, b)
    if isinstance(b, int | float) and b in range(-8, 9):
        result = Complex(base.re.filled(1), base.re.filled(0)) if b == 0 else base
        for _ in range(abs(int(b)) - 1):
            result *= base
        return result.reciprocal() if b < 0 else result
    # 0 to a power would be exp(-inf * b), whose angle is NaN.
    size = base.abs()
    is_zero = size.apply(aten.eq.Scalar, 0)
    exponent = _as_complex(b, a)
    power = exp(log(base) * exponent)
    at_zero = size.apply(aten.pow.Tensor_Tensor, exponent.re)
    return Complex(is_zero.where(at_zero, power.re), is_zero.where(size, power.im))


def _addmm(bias: Complex, a: Complex, b: Complex, beta: complex = 1, alpha: complex = 1) -> Complex:
    product = a.product(aten.mm.default, b) * alpha
    return product if beta == 0 else product + bias * beta


def _comparison(op: Any, join: Any) -> Callable[..., Real]:
    def compare(a: Operand, b: Operand) -> Real:
        x, y = _as_complex(a, b), _as_complex(b, a)
        return x.re.apply(op, y.re).apply(join, x.im.apply(op, y.im))

    return compare


_differ = _comparison(aten.ne.Tensor, aten.logical_or.default)


def _logical(op: Any) -> Callable[..., Real]:
    return lambda x, *others: _differ(x, 0).apply(op, *(_differ(y, 0) for y in others))


def _in_either_part(op: Any) -> Callable[..., Real]:
    return lambda z: z.re.apply(op).apply(aten.logical_or.default, z.im.apply(op))


def _convert(x: Complex | Real, dtype: torch.dtype | None = None, **_: Any) -> Complex | Real:
    if dtype is None:
        return x
    if dtype.is_complex:
        return _as_complex(x).each(aten._to_copy.default, dtype=dtype.to_real())
    if dtype == torch.bool:
        return _differ(x, 0)
    return _as_complex(x).re.apply(aten._to_copy.default, dtype=dtype)


def _from_parts(re: Real, im: Real) -> Complex:
    shape = list(torch.broadcast_shapes(re.value.shape, im.value.shape))
    return Complex(re, im).each(aten.expand.default, shape)


# ---- Fourier transforms. `norm` is 0, 1 or 2, and divides by that power of the length's root.


def _transform(
    x: Complex | Real, axis: int, length: int, count: int, inverse: bool, norm: int
) -> Complex:
    re, im = (x.re, x.im) if isinstance(x, Complex) else (x, None)
    scale = math.pow(length, -norm / 2)
    return Complex(
        *append(
            re.node.graph,
            FFT,
            re,
            im,
            axis,
            length,
            count,
            inverse,
            scale,
        )
    )


def _complex_to_complex(z: Complex, axes: Sequence[int], norm: int, forward: bool) -> Complex:
    for axis in axes:
        length = z.re.value.shape[axis]
        z = _transform(z, axis, length, length, not forward, norm)
    return z


def _real_to_complex(x: Real, axes: Sequence[int], norm: int, onesided: bool) -> Complex:
    length = x.value.shape[axes[-1]]
    z = _transform(x, axes[-1], length, length // 2 + 1 if onesided else length, False, norm)
    return _complex_to_complex(z, axes[:-1], norm, True)


def _complex_to_real(z: Complex, axes: Sequence[int], norm: int, length: int) -> Real:
    """Each term but the first and an even length's middle also stands for its conjugate."""
    axis = axes[-1] % z.re.value.dim()
    z = z.each(aten.slice.Tensor, axis, 0, length // 2 + 1)
    count = z.re.value.shape[axis]
    k = append(z.re.node.graph, aten.arange.start_step, 0, count, 1, dtype=z.re.value.dtype)
    weights = (k * 2).apply(aten.fmod.Scalar, length).apply(aten.sign.default) + 1
    weights = weights.apply(aten.view.default, [count] + [1] * (z.re.value.dim() - 1 - axis))
    weights.node.meta["is_finite"] = True  # so zeros stay zeros; see fft_pruning.py
    z = _complex_to_complex(z * weights, axes[:-1], norm, False)
    return _transform(z, axis, length, length, True, norm).re


RULES: dict[Any, Callable[..., Any]] = {
    **FUNCTIONS,
    aten._conj: Complex.conj,
    aten._conj_physical: Complex.conj,
    aten._fft_c2c: _complex_to_complex,
    aten._fft_c2r: _complex_to_real,
    aten._fft_r2c: _real_to_complex,
    aten._to_copy: _convert,
    aten.abs: Complex.abs,
    aten.add: _add,
    aten.addmm: _addmm,
    aten.angle: Complex.angle,
    aten.bmm: lambda a, b: a.product(aten.bmm.default, b),
    aten.complex: _from_parts,
    aten.conj_physical: Complex.conj,
    aten.div: _divide,
    aten.eq: _comparison(aten.eq.Tensor, aten.logical_and.default),
    aten.isinf: _in_either_part(aten.isinf.default),
    aten.isnan: _in_either_part(aten.isnan.default),
    aten.logical_and: _logical(aten.logical_and.default),
    aten.logical_not: _logical(aten.logical_not.default),
    aten.logical_or: _logical(aten.logical_or.default),
    aten.logical_xor: _logical(aten.logical_xor.default),
    aten.mm: lambda a, b: a.product(aten.mm.default, b),
    aten.mul: _multiply,
    aten.ne: _differ,
    aten.polar: Complex.polar,
    aten.pow: _power,
    aten.sigmoid_backward: lambda dy, y: dy * ((-y).plus(1) * y).conj(),
    aten.sub: lambda a, b, alpha=1: _add(a, b, -alpha),
    aten.tanh_backward: lambda dy, y: dy * (-y * y).plus(1).conj(),
    aten.view_as_complex: Complex.from_pairs,
    aten.view_as_real: Complex.as_pairs,
}
