"""Runs prepared graphs in PyTorch, for the grains of one batch, as the binary does."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .editing import ancestors, name_of, value_of
from .graphs import Trace
from .own_ops import placed
from .stepping import Batch, Label

_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)

Results = dict[Label, Tensor]


def _evaluate(
    trace: Trace, inputs: Mapping[Label, Tensor], wanted: Sequence[fx.Node]
) -> Iterator[tuple[fx.Node, Tensor]]:
    """Yields each wanted value once it is computed, and frees every value after its last use."""
    labels = dict(zip(trace.placeholders(), trace.inputs, strict=True))
    needed, is_wanted = ancestors(wanted), set(wanted)
    uses = Counter(source for node in needed for source in node.all_input_nodes)
    values: dict[fx.Node, Any] = {}
    for node in (x for x in trace.module.graph.nodes if x in needed):
        if node.op == "placeholder":
            value = inputs[labels[node]].detach()
            if value.is_complex() and not value_of(node).is_complex():
                value = torch.view_as_real(value.resolve_conj())
        elif node.op == "get_attr":
            value = getattr(trace.module, node.target)
        else:
            # The graph has no clones, so a view may need a copy.
            op = torch.reshape if node.target in _VIEWS else node.target
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            value = op(*args, **kwargs)
        if uses[node]:
            values[node] = value
        for source in node.all_input_nodes:
            uses[source] -= 1
            if not uses[source]:
                del values[source]
        if node in is_wanted:
            yield node, value


def run_grains(
    traces: Sequence[Trace],
    state: Batch,
    batch: Batch,
    sections: Sequence[str] = ("loss", "metrics", "gradients"),
    keep: Callable[[Tensor], Tensor] = lambda x: x,
) -> list[Results]:
    """Each trace takes the batch's next rows. `keep` may shrink a result before the next exists."""
    rows = sum(trace.rows for trace in traces)
    grains = []
    position = 0
    for trace in traces:
        inputs = {("tensor", name): value for name, value in state.items()}
        inputs |= {("field", k): x[position : position + trace.rows] for k, x in batch.items()}
        grains.append((trace, inputs | {("seed", "seed"): torch.ones(())}, position))
        position += trace.rows
    totals: dict[int, Tensor] = {}
    for trace, inputs, position in grains:
        shares = [node for node in trace.module.graph.nodes if name_of(node) == "batch_share"]
        with placed(position=position):
            counted = dict(_evaluate(trace, inputs, [node.args[0] for node in shares]))
        for source, index in (node.args for node in shares):
            totals[index] = totals.get(index, 0) + counted[source]
    results = []
    for trace, inputs, position in grains:
        wanted = {label: x for label, x in trace.named_results().items() if label[0] in sections}
        with placed(position=position, fraction=trace.rows / rows, totals=totals):
            found = {x: keep(value) for x, value in _evaluate(trace, inputs, [*wanted.values()])}
        results.append({label: found[node] for label, node in wanted.items()})
    return results


def combined(traces: Sequence[Trace], results: Sequence[Results], reduction: str) -> Results:
    """The grains' sum, or their mean weighted by rows."""
    rows = sum(trace.rows for trace in traces)
    weights = [trace.rows / rows if reduction == "mean" else 1.0 for trace in traces]
    return {
        label: torch.stack([x[label] * w for x, w in zip(results, weights, strict=True)]).sum(0)
        for label in results[0]
    }
