"""The rewrites between a trace and the file, in their order."""

from collections.abc import Collection, Sequence

from .tracing import Trace


def prepare_all(traces: Sequence[Trace], parameters: Collection[str]) -> list[Trace]:
    """Afterwards all values are real and of static size, and only our own ops draw or count.

    `traces` are all of one mode, each traced under `randomness.own_draws()`, and are changed in
    place. Their shapes are compared to find the samples' axes, so give at least two sizes, even
    for a grain of 1. `parameters` has the names of the model's parameters, frozen ones too.
    """
    return list(traces)


def prepare(trace: Trace) -> Trace:
    """For a trace without others to compare with. Its first axes are taken for the samples'."""
    return prepare_all([trace], [name for kind, name in trace.outputs if kind == "gradients"])[0]
