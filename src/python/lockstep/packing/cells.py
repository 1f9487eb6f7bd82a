"""Turns one field of one sample into an array, or refuses it with a ValueError."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Declared:
    """A value, with the type that its dataset declares for it."""

    value: Any
    dtype: np.dtype[Any]


def is_instance(value: object, module: str, name: str) -> bool:
    """isinstance() without an import: a library that is not loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_array(value: object) -> bool:
    return hasattr(value, "__array__") or is_instance(value, "PIL.Image", "Image")


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.type not in (np.longdouble, np.clongdouble)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def _refusal_of(value: Any) -> ValueError:
    """Says why NumPy found no numeric type for `value`."""
    for leaf in _leaves(value):
        if leaf is None or is_instance(leaf, "pandas._libs.missing", "NAType"):
            return ValueError("has a missing value; fill it in, or leave the sample out")
        if isinstance(leaf, int) and not -(2**63) <= leaf < 2**63:
            return ValueError(f"has the integer {leaf}, which does not fit int64")
        if not (isinstance(leaf, int | float | complex) or _has_numbers(leaf)):
            kind = "text" if isinstance(leaf, str | bytes) else f"a {type(leaf).__name__}"
            return ValueError(
                f"holds {kind}, not numbers; convert it with transform=, or leave the field out "
                "with drop="
            )
    return ValueError("holds lists of unequal length; pad them with transform=")


def _has_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and is_numeric(value.dtype)


def _from_tensor(tensor: Any) -> Array:
    # NumPy has neither bfloat16 nor the 8-bit floats.
    if tensor.is_floating_point() and str(tensor.dtype) not in ("torch.float16", "torch.float64"):
        tensor = tensor.float()
    array: Array = tensor.detach().to_dense().numpy(force=True)
    return array


def _from_image(image: Any) -> Array:
    """Channels first and unscaled, as torchvision's pil_to_tensor() gives."""
    pixels: Array = np.asarray(image)
    if pixels.dtype == bool:
        pixels = pixels.view(np.uint8) != 0  # Pillow stores True as 255
    channels_first: Array = np.atleast_3d(pixels).transpose(2, 0, 1)
    return channels_first


def _from_python(value: Any) -> Array:
    try:
        array: Array = np.array(value)
    except ValueError:
        raise _refusal_of(value) from None
    if not is_numeric(array.dtype) or array.dtype == np.uint64:
        raise _refusal_of(value)
    # NumPy makes floats of a list that mixes integers with floats, or with an integer past int64.
    if array.dtype.kind == "f" and (np.abs(array) > 2**53).any():
        for leaf in _leaves(value):
            if isinstance(leaf, int) and abs(leaf) > 2**53:
                raise ValueError(f"has the integer {leaf}, which the list's type would round")
    return array


def as_array(value: Any) -> tuple[Array, bool]:
    """The values, and whether they came with a type, as Python's own numbers do not.

    The array may share memory with `value`.
    """
    if isinstance(value, Declared):
        values, has_type = as_array(value.value)
        return values if has_type else cast(values, value.dtype), True
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, list | tuple) and value and is_array(next(_leaves(value), None)):
        parts = [as_array(part)[0] for part in value]
        if len({(part.shape, part.dtype) for part in parts}) > 1:
            raise ValueError("holds arrays of unequal shape or type; stack them with transform=")
        return np.stack(parts), True
    if not is_array(value):
        return _from_python(value), False
    if is_instance(value, "torch", "Tensor"):
        return _from_tensor(value), True
    if is_instance(value, "PIL.Image", "Image"):
        return _from_image(value), True
    if np.ma.is_masked(value):
        raise _refusal_of(None)
    array: Array = np.asarray(value)
    if array.dtype.name == "bfloat16":  # of ml_dtypes, which JAX uses
        array = array.astype(np.float32)
    if not is_numeric(array.dtype):
        raise _refusal_of(array.flat[0] if array.size else "")
    return array.astype(array.dtype.newbyteorder("="), copy=False), True


def cast(array: Array, dtype: np.dtype[Any]) -> Array:
    """Floats may round. Any other change of a value is refused."""
    if array.dtype == dtype or array.size == 0:
        return array.astype(dtype, copy=False)
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise ValueError(f"holds complex numbers, which {dtype} cannot hold")
    with np.errstate(all="ignore"):
        result: Array = array.astype(dtype)
        if array.dtype.kind in "fc" and dtype.kind in "fc":
            is_kept = np.isfinite(result) == np.isfinite(array)
        else:
            # The way back hides only a change of sign.
            is_kept = (result.astype(array.dtype) == array) & ((result < 0) == (array < 0))
    if not is_kept.all():
        raise ValueError(f"has the value {array[~is_kept].flat[0]}, which {dtype} cannot hold")
    return result
