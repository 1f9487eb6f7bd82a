"""The elementary functions of a complex number z = x + iy, from those of real numbers."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .complex_parts import Complex

aten = torch.ops.aten

Function = Callable[[Complex], Complex]


def exp(z: Complex) -> Complex:
    return Complex.polar(z.re.apply(aten.exp.default), z.im)


def expm1(z: Complex) -> Complex:
    """exp(x) cos(y) - 1 = expm1(x) cos(y) - 2 sin(y / 2)^2"""
    half = (z.im * 0.5).apply(aten.sin.default)
    re = z.re.apply(aten.expm1.default) * z.im.apply(aten.cos.default) - half * half * 2
    return Complex(re, exp(z).im)


def log(z: Complex) -> Complex:
    return Complex(z.abs().apply(aten.log.default), z.angle())


def log1p(z: Complex) -> Complex:
    """Near 0 it uses |1 + z|^2 = 1 + x (2 + x) + y^2."""
    near = (z.re * (z.re + 2) + z.im * z.im).apply(aten.log1p.default) * 0.5
    far = log(z.plus(1))
    return Complex(z.abs().apply(aten.lt.Scalar, 0.5).where(near, far.re), far.im)


def sqrt(z: Complex) -> Complex:
    return Complex.polar(z.abs().apply(aten.sqrt.default), z.angle() * 0.5)


def sigmoid(z: Complex) -> Complex:
    return exp(-z).plus(1).reciprocal()


def sinh(z: Complex) -> Complex:
    return Complex(
        z.re.apply(aten.sinh.default) * z.im.apply(aten.cos.default),
        z.re.apply(aten.cosh.default) * z.im.apply(aten.sin.default),
    )


def cosh(z: Complex) -> Complex:
    return Complex(
        z.re.apply(aten.cosh.default) * z.im.apply(aten.cos.default),
        z.re.apply(aten.sinh.default) * z.im.apply(aten.sin.default),
    )


def tanh(z: Complex) -> Complex:
    """By the addition theorem, in which nothing overflows."""
    a, b = z.re.apply(aten.tanh.default), z.im.apply(aten.tan.default)
    return Complex(a, b) * Complex(a.filled(1), a * b).reciprocal()


# The inverse functions are Kahan's formulas, which do not cancel and keep the branch cuts.


def asin(z: Complex) -> Complex:
    a, b = sqrt((-z).plus(1)), sqrt(z.plus(1))
    im = (a.conj() * b).im.apply(aten.asinh.default)
    return Complex(z.re.apply(aten.atan2.default, (a * b).re), im)


def acos(z: Complex) -> Complex:
    a, b = sqrt((-z).plus(1)), sqrt(z.plus(1))
    im = (b.conj() * a).im.apply(aten.asinh.default)
    return Complex(a.re.apply(aten.atan2.default, b.re) * 2, im)


def acosh(z: Complex) -> Complex:
    a, b = sqrt(z.plus(-1)), sqrt(z.plus(1))
    re = (a.conj() * b).re.apply(aten.asinh.default)
    return Complex(re, a.im.apply(aten.atan2.default, b.re) * 2)


def atanh(z: Complex) -> Complex:
    return (log1p(z) - log1p(-z)) * 0.5


def _rotated(function: Function) -> Function:
    """f(iz) / i turns a hyperbolic function into its circular one, and back."""
    return lambda z: -function(z.times_i()).times_i()


FUNCTIONS: dict[Any, Function] = {
    aten.acos: acos,
    aten.acosh: acosh,
    aten.asin: asin,
    aten.asinh: _rotated(asin),
    aten.atan: _rotated(atanh),
    aten.atanh: atanh,
    aten.cos: lambda z: cosh(z.times_i()),
    aten.cosh: cosh,
    aten.exp: exp,
    aten.exp2: lambda z: exp(z * math.log(2)),
    aten.expm1: expm1,
    aten.log: log,
    aten.log10: lambda z: log(z) * (1 / math.log(10)),
    aten.log1p: log1p,
    aten.log2: lambda z: log(z) * (1 / math.log(2)),
    aten.reciprocal: Complex.reciprocal,
    aten.rsqrt: lambda z: sqrt(z).reciprocal(),
    aten.sigmoid: sigmoid,
    aten.sin: _rotated(sinh),
    aten.sinh: sinh,
    aten.sqrt: sqrt,
    aten.tan: _rotated(tanh),
    aten.tanh: tanh,
}
