"""The ops that depend on a grain's place in the batch. docs/pytorch-format.md defines them."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Place:
    """What the eager kernels read. By default the grain is the whole batch of the first step."""

    seed: int = 0
    step: int = 0
    position: int = 0  # of the grain's first row
    fraction: float = 1.0  # rows / batch
    totals: Mapping[int, Tensor] | None = None  # by a share's index, the sum over all grains
    fixed_streams: Container[int] = ()  # their numbers are all 0.75, whatever the sample


_PLACE: ContextVar[Place] = ContextVar("place")


def _place() -> Place:
    return _PLACE.get(Place())


@contextmanager
def placed(**changes: Any) -> Iterator[None]:
    """Sets some of the Place's fields."""
    token = _PLACE.set(replace(_place(), **changes))
    try:
        yield
    finally:
        _PLACE.reset(token)


def philox(key: int, step: int, positions: range, blocks: int) -> NDArray[np.uint64]:
    """Philox4x32-10. The 32-bit words have the shape [positions, 4 * blocks]."""
    low, half = np.uint64(2**32 - 1), np.uint64(32)
    a = np.arange(blocks, dtype=np.uint64)[None, :]
    b = np.array(positions, dtype=np.uint64)[:, None]
    c, d = (np.full((1, 1), word, dtype=np.uint64) for word in (step % 2**32, step >> 32))
    for turn in range(10):
        low_key = np.uint64((key + turn * 0x9E3779B9) % 2**32)
        high_key = np.uint64(((key >> 32) + turn * 0xBB67AE85) % 2**32)
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, c = (second >> half) ^ b ^ low_key, (first >> half) ^ d ^ high_key
        b, d = second & low, first & low
    return np.stack([a, b, c, d], axis=-1).reshape(len(positions), 4 * blocks)


def _numbers(size: Sequence[int], stream: int, per_sample: bool) -> Tensor:
    place = _place()
    if stream in place.fixed_streams:
        return torch.full(size, 0.75, dtype=torch.float32)
    positions = range(place.position, place.position + size[0]) if per_sample else range(1)
    elements = math.prod(size[1:] if per_sample else size)
    key = (stream + place.seed * 0x9E3779B97F4A7C15) % 2**64
    words = philox(key, place.step, positions, (elements + 3) // 4)[:, :elements]
    numbers = (words >> np.uint64(8)).astype(np.float32) * np.float32(2**-24)
    return torch.from_numpy(numbers.reshape(size))


@torch.library.custom_op("lockstep::uniform", mutates_args=())
def uniform(size: Sequence[int], stream: int, per_sample: bool) -> Tensor:
    return _numbers(size, stream, per_sample)


@torch.library.custom_op("lockstep::dropout_mask", mutates_args=())
def dropout_mask(size: Sequence[int], stream: int, p: float) -> Tensor:
    scale = 1 / (1 - torch.tensor(p, dtype=torch.float32))
    return torch.where(_numbers(size, stream, True) < p, 0.0, scale)


@torch.library.custom_op("lockstep::batch_share", mutates_args=())
def batch_share(x: Tensor, index: int) -> Tensor:
    place = _place()
    return (x if place.totals is None else place.totals[index]) * place.fraction


@torch.library.custom_op("lockstep::grain_fraction", mutates_args=())
def grain_fraction() -> Tensor:
    return torch.tensor(_place().fraction, dtype=torch.float32)


uniform.register_fake(lambda size, stream, per_sample: torch.empty(size, dtype=torch.float32))
dropout_mask.register_fake(lambda size, stream, p: torch.empty(size, dtype=torch.float32))
batch_share.register_fake(lambda x, index: torch.empty_like(x))
grain_fraction.register_fake(lambda: torch.empty((), dtype=torch.float32))
