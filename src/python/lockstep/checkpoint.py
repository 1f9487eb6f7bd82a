"""Finds, verifies and reads a checkpoint, as docs/checkpoints.md describes it."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from urllib.parse import unquote

import h5py
import numpy as np
import xxhash

from .packing.output import CHECKPOINT_START

NEWEST_FORMAT = 4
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


@dataclass
class Checkpoint:
    file: h5py.File
    frozen: h5py.File | None = None  # the file that its links lead to

    def group(self, group: str) -> dict[str, h5py.Dataset]:
        """By their own names. HDF5 forbids a slash in one, so the file has it percent-encoded."""
        arrays = {}
        for name in self.file.get(group, {}):
            is_link = isinstance(self.file[group].get(name, getlink=True), h5py.ExternalLink)
            source = self.frozen if is_link and self.frozen is not None else self.file
            if name not in source.get(group, {}):
                raise ValueError(f"lacks {unquote(name)}, as does its file of frozen weights")
            arrays[unquote(name)] = source[group][name]
        return arrays


def _frozen_path(file: h5py.File, path: Path) -> Path | None:
    """The file of frozen weights lies beside the checkpoint, or one folder up."""
    links = (file["model"].get(name, getlink=True) for name in file.get("model", {}))
    names = [Path(link.filename).name for link in links if isinstance(link, h5py.ExternalLink)]
    if not names:
        return None
    for place in (path.absolute(), path.resolve()):
        for folder in (place.parent, place.parent.parent):
            if (folder / names[0]).exists():
                return folder / names[0]
    raise ValueError(
        f"needs its run's frozen weights; copy {names[0]} from the run folder, and put it beside it"
    )


def _state_hash(checkpoint: Checkpoint) -> str:
    hasher = xxhash.xxh3_128(int(checkpoint.file.attrs["step"]).to_bytes(8, "little"))
    for group in ("average", "model", "optimizer"):
        for name, array in sorted(checkpoint.group(group).items()):
            for text in (f"{group}/{name}", "x".join(map(str, array.shape)) or "scalar"):
                hasher.update(len(text.encode()).to_bytes(8, "little") + text.encode())
            hasher.update(np.ravel(array[()]).data)
    return str(hasher.hexdigest())


def _verify_contents(checkpoint: Checkpoint, named_step: int | None) -> None:
    file = checkpoint.file
    version = file.attrs["format_version"]
    if version > NEWEST_FORMAT:
        raise ValueError(
            f"has format version {version}, and this package reads up to {NEWEST_FORMAT}; "
            "install the release that wrote it, or a later one"
        )
    if named_step not in (None, file.attrs["step"]):
        raise ValueError(f"holds step {file.attrs['step']}, against its name")
    if _state_hash(checkpoint) != file.attrs["state_hash"].decode():
        raise ValueError("is damaged: its tensors do not give its state hash")


@contextmanager
def _naming(path: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path} {error}{advice}") from None


@contextmanager
def open_checkpoint(run: str | os.PathLike[str], best: bool = False) -> Iterator[Checkpoint]:
    """A checkpoint file, or the newest or best one of a run folder."""
    *older, path = _checkpoints_of(Path(run), best)
    advice = f". To load an older checkpoint, name it: {older[-1]}" if older else ""
    named_step = _step_in_name(path) if Path(run).is_dir() else None
    with ExitStack() as stack:

        def verified(named: Path, advice: str) -> h5py.File:
            # Opened once, because a live run may prune or replace the file.
            raw = stack.enter_context(named.open("rb"))
            with _naming(named, advice):
                _verify_file(raw)
            return stack.enter_context(h5py.File(raw))

        checkpoint = Checkpoint(verified(path, advice))
        with _naming(path, ""):
            frozen = _frozen_path(checkpoint.file, path)
        checkpoint.frozen = verified(frozen, "") if frozen else None
        with _naming(path, advice):
            _verify_contents(checkpoint, named_step)
        yield checkpoint
