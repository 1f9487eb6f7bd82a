"""Picks, from all that a step computes, the results of training, evaluation or prediction."""

import operator
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from .editing import ancestors, insert
from .graphs import Mode, Trace, assertions_in, keep_outputs, with_results
from .stepping import Label

aten = torch.ops.aten

# Integer buffers are stored as float32.
EXACT_INTEGERS = 2**24


def drop_unchanged_writes(trace: Trace) -> Trace:
    old = trace.named_inputs()
    return keep_outputs(
        trace, lambda label, node: label[0] != "writes" or node is not old["tensor", label[1]]
    )


def _static_shape(node: fx.Node) -> tuple[int, ...] | None:
    shape = tuple(node.meta["val"].shape)
    return shape if all(isinstance(extent, int) for extent in shape) else None


def _source_op(node: fx.Node) -> Any:
    return node.args[0].target if node.target is operator.getitem else node.target


def _is_running_statistic(node: fx.Node, old: fx.Node, live: Collection[fx.Node]) -> bool:
    """Whether `node` is `old` after some batch norms. The binary moves such a buffer itself."""
    while _source_op(node) is aten._native_batch_norm_legit_functional.default:
        norm, index = node.args
        if index < 3 or norm not in live:
            return False
        node = norm.args[index]  # the two buffers are arguments 3 and 4, and results 3 and 4
    return node is old


def running_statistics(trace: Trace) -> set[str]:
    """The tensors that a training graph's batch norms move."""
    names = {node: name for (kind, name), node in trace.named_inputs().items() if kind == "tensor"}
    op = aten._native_batch_norm_legit_functional.default
    norms = trace.module.graph.find_nodes(op="call_function", target=op)
    return {names[one] for norm in norms for one in norm.args[3:5] if one in names}


def _can_watch(node: fx.Node, live: Collection[fx.Node]) -> bool:
    """A further reader of a norm's output would keep the norm and its ReLU from fusing."""
    source = str(_source_op(node))
    feeds_relu = any(user.target is aten.relu.default for user in node.users)
    is_fused = "batch_norm" in source or ("_norm" in source and feeds_relu)
    return node in live and not is_fused and _static_shape(node) is not None


def _assert_exact(value: Tensor, name: str) -> None:
    fits = (value.float().abs() >= EXACT_INTEGERS).any().logical_not()
    aten._assert_async.msg(fits, f"the check that the integer buffer {name} stays below 2^24")


def is_counter(name: str) -> bool:
    return name.rpartition(".")[2] == "num_batches_tracked"


def _for_training(trace: Trace, wanted: Collection[Label]) -> Trace:
    old, results = trace.named_inputs(), trace.named_results()
    kept = {
        (kind, name): node
        for (kind, name), node in results.items()
        if kind == "gradients" or (kind, name) in wanted
    }
    live = ancestors(kept.values())
    trained = [name for kind, name in kept if kind == "gradients"]
    owners = {name.partition(".parametrizations.")[0] for name in trained}
    owners |= {name.rpartition(".")[0] for name in trained}
    for (kind, name), node in results.items():
        if kind == "watched" and name in owners and _can_watch(node, live):
            kept[kind, name] = node
        elif kind == "writes" and not _is_running_statistic(node, old["tensor", name], live):
            if is_counter(name) and old["tensor", name] not in live:
                continue
            kept[kind, name] = node
            if old["tensor", name].meta["val"].dtype in (torch.int32, torch.int64):
                insert(trace.module.graph.output_node(), _assert_exact, node, name)
    return with_results(trace, kept)


def _fields_of(trace: Trace, node: fx.Node) -> set[Label]:
    sources = ancestors([node])
    inputs = trace.named_inputs().items()
    return {label for label, one in inputs if label[0] == "field" and one in sources}


def _sample_shapes(traces: Sequence[Trace]) -> dict[str, tuple[int, ...]]:
    """By name, one sample's shape in each output that has a row for each sample. Logits first."""
    shapes: dict[str, tuple[int, ...]] | None = None
    # On one row, squeeze() can have removed the samples' axis.
    for trace in [trace for trace in traces if trace.rows > 1] or traces:
        own = {}
        for (kind, name), node in trace.named_results().items():
            shape = _static_shape(node) if kind == "outputs" else None
            if shape and shape[0] == trace.rows:
                own[name] = shape[1:]
        shapes = own if shapes is None else {k: v for k, v in shapes.items() if own.get(k) == v}
    return dict(sorted((shapes or {}).items(), key=lambda item: item[0] != "logits"))


def _for_prediction(trace: Trace, shapes: dict[str, tuple[int, ...]]) -> Trace:
    """Neither a further output nor an assertion may need a field that the first output does not."""
    graph, results = trace.module.graph, trace.named_results()
    kept: dict[Label, fx.Node] = {}
    fields: set[Label] = set()
    for name, shape in shapes.items():
        node = results.get(("outputs", name), results.get(("metrics", name)))
        wanted = torch.Size((trace.rows, *shape))
        if node is None or node.meta["val"].numel() != wanted.numel():
            break
        fields = fields if kept else _fields_of(trace, node)
        if _fields_of(trace, node) <= fields:
            if node.meta["val"].shape != wanted:
                node = insert(graph.output_node(), Tensor.view, node, list(wanted))
            kept["outputs", name] = node
    for node in assertions_in(trace):
        if not kept or not _fields_of(trace, node) <= fields:
            graph.erase_node(node)
    return with_results(trace, kept)


def select_results(traces: Sequence[Trace], mode: Mode, with_outputs: bool = False) -> list[Trace]:
    """Copies of the traces, which are of one step at several sizes, with the mode's results."""
    copies = [replace(trace.copy(), mode=mode) for trace in traces]
    if mode == "predict":
        shapes = _sample_shapes(traces)
        return [_for_prediction(trace, shapes) for trace in copies]
    labels = {label for trace in traces for label in trace.outputs}
    metrics = {name for kind, name in labels if kind == "metrics"}
    metrics -= {name for kind, name in labels if kind == "outputs"}
    wanted = {("loss", "loss"), *(("metrics", name) for name in metrics)}
    wanted |= {label for label in labels if with_outputs and label[0] == "outputs"}
    if mode == "train":
        return [_for_training(trace, wanted) for trace in copies]
    return [keep_outputs(trace, lambda label, _: label in wanted) for trace in copies]
