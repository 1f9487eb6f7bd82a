"""lockstep.pack() and lockstep.example()

A contiguous array needs its shape first, which a stream tells only at its end. So samples go into
a temporary file, and from there into the arrays. Columns that are arrays are copied directly.
"""

import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import h5py

from . import sources
from .cells import Array, as_array, cast
from .fields import Field, Rules, Survey, plan_fields
from .output import check_output, new_file, refuse_named_source
from .sources import Sample

if TYPE_CHECKING:
    from torch import Tensor

BLOCK_BYTES = 8 << 20
# What Python needs for an array, beside its values.
_ARRAY_OVERHEAD_BYTES = 256


def pack(
    dataset: Any,
    path: str | os.PathLike[str],
    *,
    transform: Callable[[Any], Any] | None = None,
    names: Sequence[str] | None = None,
    drop: Sequence[str] = (),
    dtypes: Mapping[str, Any] | None = None,
    length: int | Mapping[str, int] | None = None,
    pad: Mapping[str, float] | None = None,
    masks: Mapping[str, str] | None = None,
    overwrite: bool = False,
) -> int:
    """Writes `dataset` for `lockstep train --data PATH`, and returns the number of samples.

    `dataset` is a dict of arrays, tensors or lists, a DataFrame, a torch or Hugging Face dataset,
    or any iterable of samples. It is read once, in bounded memory. Each field is stored under its
    name, which must be that of the model's argument.

    Args:
        transform: Applied once to each item of the dataset. It returns the sample.
        names: For samples that are tuples. The default is x and y.
        drop: Fields to leave out.
        dtypes: Other types for some fields. By default arrays keep theirs, and Python's numbers
            become bool, int64 and float32.
        length: What sequences of unequal length are padded to, or a dict by field. The default is
            the longest. A longer sequence is refused.
        pad: The padding, by field. The default is -100 for `labels` and else 0, on the right.
        masks: For a field, the name of a new one that is 1 at its values and 0 at its padding. By
            default, padded `input_ids` get an `attention_mask` if they have none.
        overwrite: Replace a file that pack() did not write.

    Raises ValueError for data that it cannot store exactly, and FileExistsError.
    """
    out = Path(path).resolve()
    check_output(out, overwrite)
    refuse_named_source(out, dataset)
    if not isinstance(pad, Mapping | None):
        raise ValueError(f"pad= takes a value for each field, as in pad={{'input_ids': {pad}}}")
    rules = Rules(length, pad or {}, masks, dtypes or {})
    drop = [drop] if isinstance(drop, str) else drop

    columns = sources.columns_of(dataset, names)
    if columns is not None and transform is None:
        columns, drop = _without(columns, drop), ()
        if all(map(sources.is_dense, columns.values())) and length is None and not masks:
            return _pack_arrays(columns, out, rules, overwrite)
    items = sources.items_of(dataset) if columns is None else sources.rows_of(columns)
    samples = sources.samples_of(items, names, transform, sources.declared_types(dataset))
    first = list(islice(samples, 1))
    check_output(out, overwrite)  # a lazy dataset has opened its source by now
    if not first:
        raise ValueError("the dataset has no samples")
    kept = list(_without(first[0], drop))
    rules.check_names(kept)
    with tempfile.TemporaryFile(dir=out.parent) as file:
        spool = _Spool(file)
        surveys = _read_samples(chain(first, samples), kept, drop, spool)
        fields = plan_fields(surveys, rules)
        with new_file(out, overwrite) as packed:
            _write_samples(spool, fields, packed)
    return spool.rows


def example(path: str | os.PathLike[str], rows: int = 8) -> "dict[str, Tensor]":
    """The first samples of a packed file, with its shapes and types, as a batch for export()."""
    import torch

    if rows < 1:
        raise ValueError(f"an example needs at least one row, not {rows}")
    with h5py.File(path) as file:
        return {name: torch.from_numpy(array[:rows]) for name, array in file.items()}


def _without(fields: Sample, drop: Sequence[str]) -> Sample:
    for name in drop:
        if name not in fields:
            raise ValueError(f"drop= names {name!r}, but the fields are {list(fields)}")
    kept = {name: value for name, value in fields.items() if name not in drop}
    if not kept:
        raise ValueError("the dataset has no fields")
    return kept


def _create_array(file: h5py.File, name: str, field: Field, rows: int) -> h5py.Dataset:
    """Without chunks or times: a sample is one read, and equal data gives an equal file."""
    return file.create_dataset(name, (rows, *field.shape), field.dtype, track_times=False)


def _pack_arrays(columns: Mapping[str, Any], out: Path, rules: Rules, overwrite: bool) -> int:
    rules.check_names(list(columns))
    rows = sources.count_rows(columns)
    if rows == 0:
        raise ValueError("the dataset has no samples")
    surveys: dict[str, Survey] = {}
    _survey({name: column[0] for name, column in columns.items()}, 0, surveys)
    fields = plan_fields(surveys, rules)
    with new_file(out, overwrite) as file:
        for name, field in fields.items():
            array = _create_array(file, name, field, rows)
            step = max(1, BLOCK_BYTES // field.sample_bytes())
            for start in range(0, rows, step):
                try:
                    block = cast(as_array(columns[name][start : start + step])[0], field.dtype)
                except ValueError as error:
                    raise ValueError(f"the field {name!r} {error}") from None
                array[start : start + step] = block
    return rows


class _Spool:
    """A stack of blocks of samples. Its file has no name, so the pickles in it are our own."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.rows = 0
        self.starts: list[tuple[int, int]] = []  # each block's first byte and first row

    def push(self, block: list[dict[str, Array]]) -> None:
        self.starts.append((self.file.tell(), self.rows))
        pickle.dump(block, self.file, pickle.HIGHEST_PROTOCOL)
        self.rows += len(block)

    def pop_all(self) -> Iterator[tuple[int, list[dict[str, Array]]]]:
        """From the last block, so that the file shrinks as the packed one grows."""
        for offset, row in reversed(self.starts):
            self.file.seek(offset)
            block = pickle.load(self.file)
            self.file.truncate(offset)
            yield row, block


def _survey(sample: Sample, row: int, surveys: dict[str, Survey]) -> dict[str, Array]:
    """Returns copies, because a dataset may fill the same buffer again."""
    cells = {}
    for name, value in sample.items():
        try:
            array, has_type = as_array(value)
            if name not in surveys:
                surveys[name] = Survey(array.shape, array.shape)
            surveys[name].add(array, has_type)
        except ValueError as error:
            raise ValueError(f"the field {name!r} of sample {row} {error}") from None
        cells[name] = array.copy()
    return cells


def _read_samples(
    samples: Iterator[Sample], names: list[str], drop: Sequence[str], spool: _Spool
) -> dict[str, Survey]:
    surveys: dict[str, Survey] = {}
    block: list[dict[str, Array]] = []
    block_bytes = 0
    for row, sample in enumerate(samples):
        kept = {name: value for name, value in sample.items() if name not in drop}
        if kept.keys() != set(names):
            raise ValueError(f"sample {row} has the fields {list(kept)}, but sample 0 has {names}")
        block.append(_survey(kept, row, surveys))
        block_bytes += sum(cell.nbytes + _ARRAY_OVERHEAD_BYTES for cell in block[-1].values())
        if block_bytes >= BLOCK_BYTES:
            spool.push(block)
            block, block_bytes = [], 0
    spool.push(block)
    return surveys


def _write_samples(spool: _Spool, fields: Mapping[str, Field], file: h5py.File) -> None:
    arrays = {name: _create_array(file, name, x, spool.rows) for name, x in fields.items()}
    for first_row, block in spool.pop_all():
        for name, field in fields.items():
            # Padding can make a block many times larger.
            step = max(1, BLOCK_BYTES // field.sample_bytes())
            for start in range(0, len(block), step):
                try:
                    values = field.stack([x[field.source] for x in block[start : start + step]])
                except ValueError as error:
                    raise ValueError(f"the field {name!r} {error}; see dtypes=") from None
                arrays[name][first_row + start : first_row + start + len(values)] = values
