"""Compares two steps' results through small digests, so that no set of gradients is held."""

import torch
from torch import Tensor

from .container import as_real
from .stepping import Label, Results

# A prime, so that it lines up with no axis of a layer.
_WIDTH = 4093


def digest(value: Tensor) -> Tensor:
    """Element i is the sum of the elements i, i + _WIDTH, i + 2 _WIDTH and so on."""
    flat = as_real(value.detach()).reshape(-1)
    if len(flat) <= _WIDTH:
        return flat.to(torch.float64, copy=True)
    whole = len(flat) // _WIDTH * _WIDTH
    sums = flat[:whole].view(-1, _WIDTH).sum(0).double()
    sums[: len(flat) - whole] += flat[whole:]
    return sums


def _norm(value: Tensor) -> float:
    return float(value.nan_to_num(0, 0, 0).norm())


def first_mismatch(got: Results, expected: Results, tolerance: float) -> Label | None:
    """Among the digests in `expected`. Elements that are not finite there are not compared."""
    gradients = (_norm(value) for (kind, _), value in expected.items() if kind == "gradients")
    largest_gradient = max(gradients, default=0)
    for label, wanted in expected.items():
        if label not in got or got[label].shape != wanted.shape:
            return label
        # A gradient that is 0 in theory, as that of a bias before a norm, is all rounding error.
        floor = 1e-2 * largest_gradient if label[0] == "gradients" else 1e-3
        error = float((got[label] - wanted)[wanted.isfinite()].norm())
        if not error <= tolerance * (_norm(wanted) + floor):
            return label
    return None


def in_words(label: Label) -> str:
    kinds = {
        "loss": "the",
        "metrics": "the metric",
        "outputs": "the output",
        "gradients": "the gradient of",
        "writes": "the new value of",
    }
    return f"{kinds[label[0]]} {label[1]}"
