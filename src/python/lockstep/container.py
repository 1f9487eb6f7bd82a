"""Writes a .lockstep file: safetensors, with the description of the graphs in its metadata."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FORMAT = 1

_TYPE_NAMES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}


def as_real(value: Tensor) -> Tensor:
    """A complex tensor is stored with one more axis, for its two parts."""
    return torch.view_as_real(value.resolve_conj()) if value.is_complex() else value


def bytes_of(value: Tensor) -> memoryview:
    flat = as_real(value.detach()).cpu().resolve_neg().contiguous().reshape(-1)
    return memoryview(flat.view(torch.uint8).numpy())


def checksum(value: Tensor) -> int:
    return zlib.crc32(bytes_of(value))


def write_file(path: Path, description: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """One tensor at a time, so that the weights are never copied whole. Atomic."""
    text = json.dumps({"format": FORMAT} | description, separators=(",", ":"), allow_nan=False)
    metadata = {"lockstep": text, "lockstep_crc32": str(zlib.crc32(text.encode()))}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, value in tensors.items():
        real = as_real(value)
        begin, end = end, end + real.numel() * real.element_size()
        header[name] = {
            "dtype": _TYPE_NAMES[real.dtype],
            "shape": list(real.shape),
            "data_offsets": [begin, end],
        }
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(len(encoded).to_bytes(8, "little") + encoded)
            for value in tensors.values():
                file.write(bytes_of(value))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
