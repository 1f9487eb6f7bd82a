"""Replays a finished graph on other rows and weights, and compares it with eager PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from .attention import tracing_context
from .comparing import digest, first_mismatch, in_words
from .editing import by_name
from .errors import ExportError
from .examples import Example
from .grains import run_grains
from .graphs import Trace, assertions_in, with_results
from .origins import at, is_deliberate
from .randomness import drawing
from .results import is_counter, running_statistics
from .stepping import Batch, Results, plain_kernels, run_step


@contextmanager
def same_draws(trace: Trace, seed: int = 0, rows: int | None = None) -> Iterator[None]:
    """Goes around an eager step, which then draws as the prepared trace does, in attention too."""
    op = torch.ops.lockstep.attention.default
    calls = trace.module.graph.find_nodes(op="call_function", target=op)
    has_dropout = any(by_name(op, node.args, node.kwargs)["dropout_p"] for node in calls)
    with (
        drawing(trace, seed),
        tracing_context(rows or trace.rows) if has_dropout else nullcontext(),
    ):
        yield


def _replay(trace: Trace, state: Batch, batch: Batch) -> Results:
    """The digests of the results."""
    trace = trace.copy()
    claims = {("claims", f"{i}"): node for i, node in enumerate(assertions_in(trace))}
    conditions = {label: node.args[0] for label, node in claims.items()}
    trace = with_results(trace, trace.named_results() | conditions)
    sections = [kind for kind, _ in trace.outputs if kind != "watched"]
    with plain_kernels():
        (found,) = run_grains([trace], state, batch, sections, digest)
    for label, node in claims.items():
        if not found[label].all():
            raise ExportError(
                f"{node.args[1]} has one answer on the example's first rows, and another on its "
                "last rows or with other weights. So the model branches on a tensor's value there, "
                "but a graph keeps only one side. Choose with torch.where()"
            )
    return found


def _tolerance(trace: Trace) -> float:
    types = {getattr(node.meta.get("val"), "dtype", None) for node in trace.module.graph.nodes}
    return 0.1 if types & {torch.float16, torch.bfloat16} else 2e-3


def _expected(trace: Trace, eager: Results) -> Results:
    """Eager PyTorch's results that the graph must have."""
    expected = {label: eager[label] for label in trace.outputs if label in eager}
    if trace.mode == "train":
        moved = running_statistics(trace)
        for (kind, name), value in eager.items():
            is_kept = kind == "writes" and name not in moved and not is_counter(name)
            if kind == "gradients" or is_kept:
                expected[kind, name] = value
    return expected


def check_trace(trace: Trace, example: Example, unstable_line: Callable[[], str | None]) -> None:
    """The model must be in the trace's mode. `unstable_line` finds where two traces differ."""
    batch, seed = example.other_rows(trace.rows), example.seed(trace.mode == "train")

    def eager_results(state: Batch) -> Results:
        with example.at_size(trace.rows), same_draws(trace):
            return run_step(example.model, state, batch, seed, digest)

    state = example.perturbed_state()
    try:
        eager = eager_results(state)
    except Exception as error:
        if not is_deliberate(error):
            raise
        state = example.state  # the model demands something of its weights, such as a sum of 1
        eager = eager_results(state)
    got = _replay(trace, state, batch)
    expected = _expected(trace, eager)
    for kind, name in expected.keys() - got.keys():
        # The graph has no value for a gradient of zeros, nor for a write that changes nothing.
        if kind == "writes":
            got[kind, name] = digest(state[name])
        else:
            got[kind, name] = torch.zeros_like(expected[kind, name])
    if (label := first_mismatch(got, expected, _tolerance(trace))) is None:
        return
    if (line := unstable_line()) is not None:
        raise ExportError(
            f"{at(line)}this computes with a Python value that differs from step to step, such as "
            "the time or a random number, and a graph would keep one. Compute it with tensors"
        )
    raise ExportError(
        f"on {trace.rows} other rows, {in_words(label)} in the graph to {trace.mode} differs from "
        "eager PyTorch's. The model computes something that a trace does not see, such as an "
        "extension's kernel, or takes another path while it is traced"
    )
