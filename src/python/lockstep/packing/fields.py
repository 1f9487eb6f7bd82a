"""Finds each field's type and shape from its samples, and how the shorter samples are padded."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from .cells import Array, cast, is_numeric

Shape = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]

# PyTorch's losses ignore this target.
IGNORED_LABEL = -100
MAX_VALUES_PER_SAMPLE = 2**30
_PYTHON_TYPES = {"b": "bool", "i": "int64", "f": "float32", "c": "complex64"}


@dataclass
class Survey:
    """What the samples of one field have in common."""

    smallest: Shape
    largest: Shape
    own_types: set[DType] = field(default_factory=set)
    python_kinds: set[str] = field(default_factory=set)
    # Equal in fields whose samples have equal lengths, as a sequence and its mask.
    lengths_hash: int = 0

    def add(self, array: Array, has_type: bool) -> None:
        shape = array.shape
        # An empty list does not show its further axes.
        if shape == (0,) and len(self.largest) > 1:
            shape = (0, *self.largest[1:])
        elif self.largest == (0,) and len(shape) > 1:
            self.smallest = self.largest = (0, *shape[1:])
        if shape != self.smallest or shape != self.largest:
            if len(shape) != len(self.largest):
                raise ValueError(f"has the shape {shape}, but an earlier one has {self.largest}")
            self.smallest = tuple(map(min, shape, self.smallest))
            self.largest = tuple(map(max, shape, self.largest))
        self.lengths_hash = hash((self.lengths_hash, shape[:1]))
        if array.size and has_type:
            self.own_types.add(array.dtype)
        elif array.size:
            self.python_kinds.add(array.dtype.kind)

    def is_ragged(self) -> bool:
        return self.smallest[:1] != self.largest[:1]

    def dtype(self) -> DType:
        if len(self.own_types) > 1:
            found = " and ".join(sorted(map(str, self.own_types)))
            raise ValueError(f"has samples of {found}; choose one type with dtypes=")
        if self.own_types:
            return next(iter(self.own_types))
        dtype: DType = np.dtype(_PYTHON_TYPES[max(self.python_kinds, key="bifc".index)])
        return dtype


@dataclass(frozen=True)
class Field:
    """An array of the file. `shape` is one sample's."""

    source: str  # the samples' field that fills it
    shape: Shape
    dtype: DType
    padding: Any = 0
    is_mask: bool = False  # 1 along the source's first axis, in place of its values

    def sample_bytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)

    def stack(self, cells: Sequence[Array]) -> Array:
        block: Array = np.full((len(cells), *self.shape), self.padding, self.dtype)
        for row, cell in enumerate(cells):
            if self.is_mask:
                block[row, : len(cell)] = 1
            elif cell.size:
                block[(row, *map(slice, cell.shape))] = cast(cell, self.dtype)
        return block


@dataclass(frozen=True)
class Rules:
    """pack()'s options for the fields."""

    length: int | Mapping[str, int] | None
    pad: Mapping[str, float]
    masks: Mapping[str, str] | None
    dtypes: Mapping[str, Any]

    def check_names(self, names: Sequence[str]) -> None:
        for option, value in vars(self).items():
            for name in value if isinstance(value, Mapping) else ():
                if name not in names:
                    raise ValueError(f"{option}= names {name!r}, but the fields are {list(names)}")
        for name in [*names, *(self.masks or {}).values()]:
            if not isinstance(name, str) or name in ("", ".") or "/" in name:
                raise ValueError(f"{name!r} cannot name a field; use the model's argument's name")


def _shape_of(name: str, survey: Survey, length: int | Mapping[str, int] | None) -> Shape:
    if isinstance(length, Mapping):
        length = length.get(name)
    elif not survey.is_ragged():
        length = None
    shape = survey.largest
    if length is not None:
        if not shape:
            raise ValueError("holds single numbers, so length= does not apply")
        if shape[0] > length:
            raise ValueError(
                f"has a sample of length {shape[0]}; raise length={length}, or truncate the "
                "samples with transform="
            )
        shape = (length, *shape[1:])
    if not (survey.own_types or survey.python_kinds):
        raise ValueError("is empty in every sample; leave it out with drop=")
    if math.prod(shape) > MAX_VALUES_PER_SAMPLE:
        raise ValueError(f"has the shape {shape}, but a sample may have at most 2^30 values")
    return shape


def _default_padding(name: str, survey: Survey, dtype: DType, has_mask: bool) -> int:
    """Refuses where the model could take the padding for data."""
    advice = f"pad={{{name!r}: VALUE}}"
    sizes = f"has shapes from {survey.smallest} to {survey.largest}"
    if survey.smallest[1:] != survey.largest[1:]:
        raise ValueError(f"{sizes}; make them equal with transform=, or pad all axes with {advice}")
    if name == "labels" and dtype.kind == "i":
        return IGNORED_LABEL
    if name in ("labels", "label", "y"):
        raise ValueError(f"needs padding that the loss ignores, such as -100; give {advice}")
    if "pad" in name and "mask" in name:
        raise ValueError(f"needs padding, which such a mask may mark with 0 or 1; give {advice}")
    is_ids = dtype.kind in "biu" and len(survey.largest) == 1
    if not (is_ids or has_mask):
        raise ValueError(
            f"{sizes}, and the model could not tell padding from values; add a mask with "
            f"masks={{{name!r}: 'mask'}}, give {advice}, or make them equal with transform="
        )
    return 0


def _field_of(name: str, survey: Survey, rules: Rules, has_mask: bool) -> Field:
    shape = _shape_of(name, survey, rules.length)
    dtype = survey.dtype() if name not in rules.dtypes else _numpy_type(rules.dtypes[name])
    if shape == survey.smallest:
        return Field(name, shape, dtype)
    if name not in rules.pad:
        return Field(name, shape, dtype, _default_padding(name, survey, dtype, has_mask))
    return Field(name, shape, dtype, cast(np.array([rules.pad[name]]), dtype)[0])


def _numpy_type(given: Any) -> DType:
    is_torch = str(given).startswith("torch.")
    dtype: DType = np.dtype(str(given).removeprefix("torch.") if is_torch else given)
    if not is_numeric(dtype):
        raise ValueError(f"cannot be stored as {dtype}; give dtypes= a type of numbers")
    return dtype


def plan_fields(surveys: Mapping[str, Survey], rules: Rules) -> dict[str, Field]:
    masks = dict(rules.masks or {})
    masked = {x.lengths_hash for name, x in surveys.items() if "mask" in name or name in masks}
    fields = {}
    for name, survey in surveys.items():
        try:
            fields[name] = _field_of(name, survey, rules, survey.lengths_hash in masked)
        except ValueError as error:
            raise ValueError(f"the field {name!r} {error}") from None
    is_one_length = not isinstance(rules.length, Mapping | None)
    if is_one_length and all(x.shape[:1] != (rules.length,) for x in fields.values()):
        raise ValueError(
            "no field has samples of unequal length, so name those to pad, as in "
            f"length={{{next(iter(fields))!r}: {rules.length}}}"
        )
    # Without this mask, a Hugging Face model attends to the padding.
    is_padded = "input_ids" in fields and fields["input_ids"].shape != surveys["input_ids"].smallest
    if rules.masks is None and is_padded and "attention_mask" not in fields:
        masks["input_ids"] = "attention_mask"
    for name, mask in masks.items():
        if mask in fields or not fields[name].shape:
            raise ValueError(f"masks= needs a new name, and a field of sequences, for {mask!r}")
        fields[mask] = Field(name, fields[name].shape[:1], np.dtype("int64"), is_mask=True)
    return fields
