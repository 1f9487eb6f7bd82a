"""ATen's random ops, computed from uniform numbers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Size = Sequence[int]
Draw = Callable[[Size], Tensor]  # new uniform numbers at each call
Arguments = dict[str, Any]


def _above_zero(draw: Draw, size: Size) -> Tensor:
    """In (0, 1), so that the logarithm is finite and not 0."""
    return draw(size).clamp(min=2**-25)


def _gaussian(draw: Draw, size: Size) -> Tensor:
    """Box and Muller's transform."""
    return (-2 * _above_zero(draw, size).log()).sqrt() * (2 * math.pi * draw(size)).cos()


def _integers(draw: Draw, size: Size) -> Tensor:
    """62 random bits, since one number has only 24."""
    high, middle, low = ((draw(size) * 2**bits).long() for bits in (14, 24, 24))
    return (high * 2**24 + middle) * 2**24 + low


def _normal(draw: Draw, size: Size, a: Arguments) -> Tensor:
    return _gaussian(draw, size) * a.get("std", 1.0) + a.get("mean", 0.0)


def _uniform(draw: Draw, size: Size, a: Arguments) -> Tensor:
    return draw(size) * (a["to"] - a["from"]) + a["from"]


def _randint(draw: Draw, size: Size, a: Arguments) -> Tensor:
    low, high = a.get("low") or a.get("from", 0), a.get("high", a.get("to"))
    if high is None:
        raise NotImplementedError
    return _integers(draw, size) % (high - low) + low


def _bernoulli(draw: Draw, size: Size, a: Arguments) -> Tensor:
    p: Any = a.get("p", a["self"])
    if isinstance(p, Tensor):
        return draw(size) < p
    # The rounding recovers a dropout's rate, which PyTorch has subtracted from 1.
    return draw(size) >= round(1 - p, 14)


def _log_normal(draw: Draw, size: Size, a: Arguments) -> Tensor:
    return _normal(draw, size, a).exp()


def _exponential(draw: Draw, size: Size, a: Arguments) -> Tensor:
    return _above_zero(draw, size).log() / -a["lambd"]


def _geometric(draw: Draw, size: Size, a: Arguments) -> Tensor:
    return (_above_zero(draw, size).log() / math.log1p(-a["p"])).ceil()


def _cauchy(draw: Draw, size: Size, a: Arguments) -> Tensor:
    return (math.pi * (_above_zero(draw, size) - 0.5)).tan() * a["sigma"] + a["median"]


# These fill a tensor with independent numbers. An op's name is without "_like" or a last "_".
_DISTRIBUTIONS: dict[str, Callable[[Draw, Size, Arguments], Tensor]] = {
    "bernoulli": _bernoulli,
    "cauchy": _cauchy,
    "exponential": _exponential,
    "geometric": _geometric,
    "log_normal": _log_normal,
    "normal": _normal,
    "rand": lambda draw, size, a: draw(size),
    "randint": _randint,
    "randn": lambda draw, size, a: _gaussian(draw, size),
    "random": _randint,
    "uniform": _uniform,
}


def _dtype(a: Arguments, usual: torch.dtype) -> torch.dtype:
    given = a.get("dtype")  # a schema's default is a plain number
    return given if isinstance(given, torch.dtype) else usual


def _filled(name: str, draw: Draw, a: Arguments) -> Tensor:
    tensors = [a[key] for key in ("self", "mean", "std") if isinstance(a.get(key), Tensor)]
    usual = torch.int64 if name == "randint" else torch.get_default_dtype()
    dtype = _dtype(a, tensors[0].dtype if tensors else usual)
    size = a["size"] if "size" in a else torch.broadcast_shapes(*(x.shape for x in tensors))
    if not dtype.is_complex:
        return _DISTRIBUTIONS[name](draw, size, a).to(dtype)
    if name not in ("rand", "randn"):
        raise NotImplementedError
    parts = _DISTRIBUTIONS[name](draw, [*size, 2], a) * (0.5**0.5 if name == "randn" else 1.0)
    return torch.view_as_complex(parts).to(dtype)


def _native_dropout(draw: Draw, a: Arguments) -> tuple[Tensor, Tensor]:
    x, p = a["input"], a["p"]
    if a["train"] is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    keep = draw(x.shape) >= p
    return x * (keep.to(x.dtype) * (1 / (1 - p) if p < 1 else 0.0)), keep


def _randperm(draw: Draw, a: Arguments) -> Tensor:
    return _integers(draw, [a["n"]]).argsort(stable=True).to(_dtype(a, torch.int64))


def _multinomial(draw: Draw, a: Arguments) -> Tensor:
    weights, count = a["self"], a["num_samples"]
    if not a["replacement"]:
        # Exponential clocks at these rates ring in the order of a draw without replacement.
        speed: Tensor = weights / -_above_zero(draw, weights.shape).log()
        return speed.topk(count).indices
    sums = weights.cumsum(-1).unsqueeze(-2)
    passed: Tensor = sums / sums[..., -1:] <= draw([*weights.shape[:-1], count]).unsqueeze(-1)
    return passed.sum(-1)


def _rrelu(draw: Draw, a: Arguments) -> Tensor:
    x, lower, upper = a["self"], a["lower"], a["upper"]
    if not a["training"]:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
    slope = torch.where(x <= 0, draw(x.shape) * (upper - lower) + lower, 1.0).to(x.dtype)
    a["noise"].copy_(slope)
    return torch.mul(x, slope)


_OTHERS: dict[str, Callable[[Draw, Arguments], Any]] = {
    "multinomial": _multinomial,
    "native_dropout": _native_dropout,
    "randperm": _randperm,
    "rrelu_with_noise": _rrelu,
}


def from_uniform(op: str, draw: Draw, a: Arguments) -> Any:
    """The result of the op of this name. Raises NotImplementedError if there is no rule."""
    name = op.removesuffix("_").removesuffix("_like")
    if name in _DISTRIBUTIONS:
        result = _filled(name, draw, a)
    elif name in _OTHERS:
        result = _OTHERS[name](draw, a)
    else:
        raise NotImplementedError
    written = a["self"] if op.endswith("_") else a.get("out")
    return result if written is None else written.copy_(result)
