"""Finds, verifies and reads a checkpoint, as docs/checkpoints.md describes it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from urllib.parse import unquote

import h5py
import numpy as np
import xxhash

from .packing.output import CHECKPOINT_START

NEWEST_FORMAT = 3
_HEADER_BYTES = 512


def _step_in_name(path: Path) -> int | None:
    found = re.fullmatch(r"step-([0-9]+)\.h5", path.name)
    return int(found[1]) if found and found[1] == f"{int(found[1]):08}" else None


def _checkpoints_of(run: Path, best: bool) -> list[Path]:
    """The wanted checkpoint comes last."""
    if not run.exists():
        raise FileNotFoundError(f"{run} does not exist; name a run folder or a checkpoint file")
    if not run.is_dir():
        if best:
            raise ValueError(f"best=True needs a run folder, but {run} is a file")
        return [run]
    has_best = (run / "best.h5").exists()
    if best:
        if not has_best:
            raise FileNotFoundError(f"{run} has no best.h5, which only a run with --val-data has")
        return [run / "best.h5"]
    steps = {_step_in_name(path): path for path in (run / "checkpoints").glob("step-*.h5")}
    found = [steps[step] for step in sorted(step for step in steps if step is not None)]
    if not found:
        advice = "give best=True" if has_best else "name a run folder or a checkpoint file"
        raise FileNotFoundError(f"{run} has no checkpoints/step-*.h5; {advice}")
    return found


def _verify_file(raw: IO[bytes]) -> None:
    """Comes before HDF5 reads anything, because damage can crash that library."""
    header = raw.read(_HEADER_BYTES)
    if not header.startswith(CHECKPOINT_START):
        raise ValueError("is not a lockstep checkpoint, or its header is damaged")
    hasher = xxhash.xxh3_128()
    while chunk := raw.read(1 << 22):
        hasher.update(chunk)
    text = f"bytes: {raw.tell()}\nxxh3-128 from byte 512: {hasher.hexdigest()}\n"
    if header != (CHECKPOINT_START + text.encode()).ljust(_HEADER_BYTES, b"\0"):
        raise ValueError("is damaged or truncated: its contents do not match its hash")


def group_of(file: h5py.File, group: str) -> dict[str, h5py.Dataset]:
    """By their own names. HDF5 forbids a slash in a name, so the file has it percent-encoded."""
    return {unquote(name): array for name, array in file.get(group, {}).items()}


def _state_hash(file: h5py.File) -> str:
    hasher = xxhash.xxh3_128(int(file.attrs["step"]).to_bytes(8, "little"))
    for group in ("model", "optimizer"):
        for name, array in sorted(group_of(file, group).items()):
            for text in (f"{group}/{name}", "x".join(map(str, array.shape)) or "scalar"):
                hasher.update(len(text.encode()).to_bytes(8, "little") + text.encode())
            hasher.update(np.ravel(array[()]).data)
    return str(hasher.hexdigest())


def _verify_contents(file: h5py.File, named_step: int | None) -> None:
    version = file.attrs["format_version"]
    if version > NEWEST_FORMAT:
        raise ValueError(
            f"has format version {version}, and this package reads up to {NEWEST_FORMAT}; "
            "install the release that wrote it, or a later one"
        )
    if named_step not in (None, file.attrs["step"]):
        raise ValueError(f"holds step {file.attrs['step']}, against its name")
    if _state_hash(file) != file.attrs["state_hash"].decode():
        raise ValueError("is damaged: its tensors do not give its state hash")


@contextmanager
def _naming(path: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path} {error}{advice}") from None


@contextmanager
def open_checkpoint(run: str | os.PathLike[str], best: bool = False) -> Iterator[h5py.File]:
    """A checkpoint file, or the newest or best one of a run folder."""
    *older, path = _checkpoints_of(Path(run), best)
    advice = f". To load an older checkpoint, name it: {older[-1]}" if older else ""
    named_step = _step_in_name(path) if Path(run).is_dir() else None
    # Opened once, because a live run may prune or replace the file.
    with path.open("rb") as raw:
        with _naming(path, advice):
            _verify_file(raw)
        with h5py.File(raw) as file:
            with _naming(path, advice):
                _verify_contents(file, named_step)
            yield file
