"""The rewrites between a trace and the file, in their order."""

from collections.abc import Collection, Sequence

from .complex_numbers import as_real_graph
from .divisors import share_divisors
from .graphs import Trace
from .randomness import place_draws
from .static_sizes import make_sizes_static


def prepare_all(
    traces: Sequence[Trace], parameters: Collection[str], shares: bool = True
) -> list[Trace]:
    """Afterwards all values are real and of static size, and only our own ops draw or count.

    `traces` are all of one mode, each traced under `randomness.own_draws()`, and are changed in
    place. Their shapes are compared to find the samples' axes, so give at least two sizes, even
    for a grain of 1. `parameters` has the names of the model's parameters, frozen ones too. Without
    `shares`, a divisor stays that of the trace's own rows.
    """
    for trace in traces:
        make_sizes_static(trace)
        as_real_graph(trace)
    sample_axes = place_draws(traces)
    if shares:
        share_divisors(traces, parameters)
    for trace in traces:
        trace.module.graph.eliminate_dead_code()
        trace.module.recompile()
        trace.module.meta["sample_axes"] = sample_axes
    return list(traces)


def prepare(trace: Trace) -> Trace:
    """For a trace without others to compare with. An axis as long as its rows is the samples'."""
    return prepare_all([trace], [name for kind, name in trace.outputs if kind == "gradients"])[0]
