"""Writes the file atomically, under the rules of docs/checkpoints.md on what --out replaces."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py

CHECKPOINT_START = b"lockstep archive (HDF5)\n"
# The extended attribute that marks an output, and the HDF5 attribute for where there is none.
_MARK = "user.lockstep.output"
_HEADER_MARK = "lockstep_python_pack"
_RUN_RECORDS = (
    "recipe.ini",
    "metrics.jsonl",
    "best.h5",
    "checkpoints/step-*.h5",
    "tensorboard/events.out.tfevents.*.lockstep",
)


def _mark_for(path: Path) -> bytes:
    status = path.stat()
    return f"lockstep.pack {status.st_size} {status.st_mtime_ns}".encode()


def _is_earlier_output(path: Path) -> bool:
    if hasattr(os, "getxattr"):  # only on Linux
        try:
            return os.getxattr(path, _MARK) == _mark_for(path)
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                return False
    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path) as file:
        return _HEADER_MARK in file.attrs


def _is_record_of_a_run(path: Path) -> bool:
    for pattern in _RUN_RECORDS:
        if path.match(pattern):
            run = path.parents[pattern.count("/")]
            return (run / "recipe.ini").exists() and (run / "checkpoints").exists()
    return False


def _is_open(path: Path) -> bool:
    """A dataset does not say which files it reads, but h5py, NumPy and Arrow keep them open."""
    for descriptor in Path("/dev/fd").glob("*"):
        with suppress(OSError):  # closed meanwhile
            if os.path.samestat(os.fstat(int(descriptor.name)), path.stat()):
                return True
    return False


def refuse_named_source(path: Path, dataset: object) -> None:
    """A dataset that opens its file anew for each sample has the path as an attribute."""
    for value in getattr(dataset, "__dict__", {}).values():
        is_file = isinstance(value, str | Path) and os.path.isfile(value)
        if is_file and path.exists() and path.samefile(value):
            raise FileExistsError(f"{path} is the dataset's source; name another file")


def check_output(path: Path, overwrite: bool) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist; create it")
    if _is_record_of_a_run(path):
        raise FileExistsError(f"{path} is one of a run's own records; name another file")
    if not path.exists():
        return
    if not path.is_file():
        raise FileExistsError(f"{path} is a folder or a device; name a file")
    if _is_open(path):
        raise FileExistsError(
            f"{path} is open in this process, so it may be the dataset's source; name another "
            "file, or close it"
        )
    with path.open("rb") as file:
        start = file.read(len(CHECKPOINT_START))
    if start == CHECKPOINT_START:
        raise FileExistsError(f"{path} is a checkpoint; name another file")
    if start and not overwrite and not _is_earlier_output(path):
        raise FileExistsError(
            f"{path} exists, and is not as lockstep.pack() left it; name another file, or give "
            "overwrite=True to replace it"
        )


@contextmanager
def new_file(path: Path, overwrite: bool) -> Iterator[h5py.File]:
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with h5py.File(partial, "w") as file:
            file.attrs[_HEADER_MARK] = 1
            yield file
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        if hasattr(os, "setxattr"):
            with suppress(OSError):  # the header then decides
                os.setxattr(partial, _MARK, _mark_for(partial))
        check_output(path, overwrite)  # hours may have passed
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
