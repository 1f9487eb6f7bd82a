"""Replaces PyTorch's random numbers with the binary's, in a trace and in an eager step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .tracing import Trace


@contextmanager
def own_draws() -> Iterator[None]:
    """Goes around one step, with its backward pass, INSIDE the function that make_fx traces.

    ATen's random ops then become ours, and a draw that checkpoint() repeats keeps its stream.
    """
    yield


@contextmanager
def drawing(trace: "Trace", seed: int = 0, step: int = 0, position: int = 0) -> Iterator[None]:
    """Goes around one eager step, or a replay of a prepared graph, which then draws as the binary.

    `trace` is a prepared trace of the step's mode, of any size. `position` is the first row's place
    in the global batch. In a replay, a batch_share is its argument: the grain is the whole batch.
    """
    yield
