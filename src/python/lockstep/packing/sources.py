"""Reads the kinds of datasets that pack() takes, as columns or one sample at a time."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .cells import Declared, is_array, is_instance, is_numeric

Sample = dict[str, Any]


def _named(values: Sequence[Any], names: Sequence[str] | None) -> Sample:
    if names is None:
        names = getattr(values, "_fields", ("x", "y")[: len(values)])
    if isinstance(names, str) or not len(values) == len(names) == len(set(names)):
        raise ValueError(
            f"a sample has {len(values)} parts; give names= a list with a name for each"
        )
    return dict(zip(names, values, strict=True))


def _column_of_series(series: Any) -> Any:
    if isinstance(series.dtype, np.dtype):
        return series.to_numpy()
    # pandas would turn its own types with gaps into floats, which rounds large integers.
    if series.hasnans:
        return series.astype(object).where(series.notna(), None).to_numpy()
    dtype = getattr(series.dtype, "numpy_dtype", None)
    return series.to_numpy(dtype if dtype is not None and is_numeric(dtype) else None)


def columns_of(dataset: Any, names: Sequence[str] | None) -> dict[str, Any] | None:
    """The columns by name, or None for a dataset that gives samples."""
    if isinstance(dataset, tuple) and dataset and all(map(is_array, dataset)):
        dataset = _named(dataset, names)
    if is_instance(dataset, "pandas", "DataFrame"):
        if not dataset.columns.is_unique:
            raise ValueError("two columns of the DataFrame have one name; rename one")
    elif not isinstance(dataset, Mapping):
        return None
    columns = {}
    for name, column in dataset.items():
        if hasattr(column, "column_names"):
            raise ValueError(f"the dataset has several splits; pack one, as dataset[{name!r}]")
        is_series = is_instance(column, "pandas", "Series")
        columns[name] = _column_of_series(column) if is_series else column
    return columns


def count_rows(columns: Mapping[str, Any]) -> int:
    lengths = {}
    for name, column in columns.items():
        is_scalar = not hasattr(column, "__len__") or getattr(column, "shape", None) == ()
        if is_scalar or isinstance(column, str | Mapping):
            raise ValueError(f"{name!r} has no value for each sample; leave it out with drop=")
        lengths[name] = len(column)
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the fields have unequal numbers of samples: {lengths}")
    return max(lengths.values(), default=0)


def is_dense(column: Any) -> bool:
    """Whether a slice of the column is a numeric array."""
    if is_instance(column, "torch", "Tensor"):
        return not (column.is_nested or column.is_sparse)
    dtype = getattr(column, "dtype", None)
    return isinstance(dtype, np.dtype) and is_numeric(dtype)


def rows_of(columns: Mapping[str, Any]) -> Iterator[Sample]:
    for row in range(count_rows(columns)):
        yield {name: column[row] for name, column in columns.items()}


def items_of(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, str | bytes | os.PathLike):
        raise ValueError(f"pack() takes a dataset, not the path {dataset!r}; open it first")
    if is_instance(dataset, "torch.utils.data", "DataLoader") and dataset.batch_sampler is not None:
        raise ValueError(
            "this DataLoader gives batches, not samples; pack its .dataset, or give it "
            "batch_size=None"
        )
    if hasattr(dataset, "__iter__"):
        return (item for item in dataset)
    # Python's own iteration waits for an IndexError, which many a torch Dataset never raises.
    if hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"):
        return (dataset[row] for row in range(len(dataset)))
    raise ValueError(f"cannot pack a {type(dataset).__name__}: it needs __iter__, or __len__")


def _type_of_feature(feature: Any) -> np.dtype[Any] | None:
    while hasattr(feature, "feature"):  # a list
        feature = feature.feature
    name = getattr(feature, "dtype", None)
    is_number = isinstance(name, str) and name.startswith(("bool", "int", "uint", "float"))
    return np.dtype(name) if is_number else None


def declared_types(dataset: Any) -> dict[str, np.dtype[Any]]:
    """A Hugging Face dataset gives Python's numbers, and keeps their types in its features."""
    features = getattr(dataset, "features", None)
    # The features say nothing about the results of with_transform().
    if not isinstance(features, Mapping) or getattr(dataset, "format", {}).get("type") == "custom":
        return {}
    types = {name: _type_of_feature(feature) for name, feature in features.items()}
    return {name: dtype for name, dtype in types.items() if dtype is not None}


def _as_sample(item: Any, names: Sequence[str] | None) -> Sample:
    if isinstance(item, Mapping):
        return dict(item)
    # A DataLoader turns a tuple into a list.
    is_parts = isinstance(item, list) and (names is not None or any(map(is_array, item)))
    if isinstance(item, tuple) or is_parts:
        return _named(item, names)
    if is_array(item) and hasattr(item, "shape") or is_instance(item, "PIL.Image", "Image"):
        return _named([item], names)
    raise ValueError(
        f"a sample is a {type(item).__name__}; make it a dict, a tuple or an array with transform="
    )


def samples_of(
    items: Iterator[Any],
    names: Sequence[str] | None,
    transform: Callable[[Any], Any] | None,
    types: Mapping[str, np.dtype[Any]],
) -> Iterator[Sample]:
    for item in items:
        given = dict(item) if types else {}
        sample = _as_sample(item if transform is None else transform(item), names)
        for name in types.keys() & given.keys() & sample.keys():
            if sample[name] is given[name]:
                sample[name] = Declared(sample[name], types[name])
        yield sample
