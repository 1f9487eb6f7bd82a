"""Replays a finished graph on other rows and weights, and compares it with eager PyTorch."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from .comparing import digest, first_mismatch, in_words
from .container import as_real
from .errors import ExportError
from .examples import Example
from .graphs import Trace
from .origins import at, is_deliberate
from .randomness import drawing
from .results import is_counter, running_statistics
from .stepping import Batch, Results, plain_kernels, run_step

aten = torch.ops.aten

# These read any strides, and a contiguous copy of each transposed weight would cost time.
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)


def _call(op: Any, args: Any, kwargs: Any) -> Any:
    """In the file a value has no strides: each op sees its elements in row-major order."""
    if op in (aten.view.default, aten._unsafe_view.default):
        return args[0].reshape(args[1])
    if op is aten.as_strided.default:
        return op(args[0].clone(memory_format=torch.contiguous_format), *args[1:], **kwargs)
    if op is aten._assert_async.msg and not args[0]:
        raise ExportError(
            f"{args[1]} has one answer on the example's first rows and another on its last rows "
            "or with other weights, so the model branches on a tensor's value there. Compute both "
            "sides and choose with torch.where()"
        )
    if op not in _PRODUCTS and not getattr(op, "is_view", False):
        args = [one.contiguous() if isinstance(one, Tensor) else one for one in args]
    return op(*args, **kwargs)


@torch.no_grad()
def replay(trace: Trace, state: Batch, batch: Batch) -> Results:
    """The digests of the results. A value is freed after its last use."""
    given = {"tensor": state, "field": batch, "seed": {"seed": torch.ones(())}}
    inputs = {node: given[kind][name] for (kind, name), node in trace.named_inputs().items()}
    output = trace.module.graph.output_node()
    nodes = [node for node in trace.module.graph.nodes if node is not output]
    uses = Counter(source for node in nodes for source in node.all_input_nodes)
    values: dict[fx.Node, Any] = {}
    digests = {}
    for node in nodes:
        if node.op == "placeholder":
            value = inputs[node] if node.meta["val"].is_complex() else as_real(inputs[node])
        elif node.op == "get_attr":
            value = getattr(trace.module, node.target)
        else:
            value = _call(node.target, *fx.node.map_arg((node.args, node.kwargs), values.get))
        if output in node.users:
            digests[node] = digest(value)
        values[node] = value
        uses.subtract(node.all_input_nodes)
        for unused in (one for one in (node, *node.all_input_nodes) if uses[one] == 0):
            del values[unused]
    return {label: digests[node] for label, node in trace.named_results().items()}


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
        with example.at_size(trace.rows), drawing(trace):
            return run_step(example.model, state, batch, seed, digest)

    state = example.perturbed_state()
    try:
        eager = eager_results(state)
    except Exception as error:
        if not is_deliberate(error):
            raise
        state = example.state  # the model demands something of its weights, such as a sum of 1
        eager = eager_results(state)
    with plain_kernels(), drawing(trace):
        got = replay(trace, state, batch)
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
