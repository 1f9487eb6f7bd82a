"""Seeded weights, images and projections, for make_vision_fixture.py and for its test.

NumPy keeps the streams of RandomState fixed, so the fixture need not hold any of them.
"""

import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

SAMPLES = 7
GRAIN = 4  # so the last grain is short
CLASSES = 5
PROJECTIONS = 6


def stream(name: str) -> np.random.RandomState:
    return np.random.RandomState(zlib.crc32(name.encode()))


def weights(name: str, shape: Sequence[int]) -> NDArray[np.float32]:
    """Some gains are large, so that ReLU6 meets its ceiling."""
    random = stream(name)
    if name.endswith("codebook"):
        values = random.uniform(0, 3, shape)
    elif len(shape) > 1:
        values = random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
    elif name.endswith("weight"):
        values = 0.3 + 3 * random.uniform(0, 1, shape) ** 6
    elif name.endswith("running_var"):
        values = random.uniform(0.5, 2, shape)
    else:
        values = random.normal(0.7, 0.4, shape)
    return values.astype(np.float32)


def samples(seed: int, shape: Sequence[int]) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    images = stream(f"images {seed}").normal(0, 1, (SAMPLES, *shape))
    return images.astype(np.float32), np.arange(SAMPLES) % CLASSES


def projections(name: str, values: NDArray[np.floating]) -> NDArray[np.float64]:
    """The root mean square of a tensor's projections estimates its norm."""
    signs = 2.0 * stream("signs " + name).randint(0, 2, (PROJECTIONS, values.size), np.int8) - 1
    return np.asarray(signs @ values.ravel())
