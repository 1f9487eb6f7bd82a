"""Traces a function into a functional graph of ATen ops, and holds a step's graph as a Trace."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule, _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import make_fx

from .attention import tracing_context
from .decompositions import DECOMPOSITIONS, with_declared_writes
from .origins import Origins, blame, label_new_nodes, line_of
from .randomness import own_draws
from .size_guards import SizeGuards
from .stepping import Label, plain_kernels

aten = torch.ops.aten

Mode = Literal["train", "evaluate", "predict"]

_ALIASES = (aten.alias.default, aten.detach.default)
_COPIES = (aten.clone.default, aten.lift_fresh_copy.default, *_ALIASES)
_TRAINED_BATCH_NORMS = (
    aten._native_batch_norm_legit.default,
    aten._native_batch_norm_legit_functional.default,
)


@dataclass(frozen=True)
class Trace:
    """A graph for one mode and one number of rows. A pass keeps the order of both lists."""

    module: fx.GraphModule
    inputs: list[Label]  # "tensor", "field" or "seed"
    outputs: list[Label]  # "loss", "metrics", "outputs", "gradients", "writes" or "watched"
    mode: Mode
    rows: int

    def placeholders(self) -> list[fx.Node]:
        return list(self.module.graph.find_nodes(op="placeholder"))

    def results(self) -> list[fx.Node]:
        return list(self.module.graph.output_node().args[0])

    def named_inputs(self) -> dict[Label, fx.Node]:
        return dict(zip(self.inputs, self.placeholders(), strict=True))

    def named_results(self) -> dict[Label, fx.Node]:
        return dict(zip(self.outputs, self.results(), strict=True))

    def copy(self) -> "Trace":
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.module.graph, {}))
        return replace(self, module=_LazyGraphModule(self.module, graph))


def with_results(trace: Trace, results: Mapping[Label, fx.Node]) -> Trace:
    """Changes the trace's graph in place."""
    trace.module.graph.output_node().args = (list(results.values()),)
    trace.module.graph.eliminate_dead_code()
    trace.module.recompile()
    return replace(trace, outputs=list(results))


def keep_outputs(trace: Trace, wanted: Callable[[Label, fx.Node], bool]) -> Trace:
    results = trace.named_results().items()
    return with_results(trace, {label: node for label, node in results if wanted(label, node)})


def assertions_in(trace: Trace) -> list[fx.Node]:
    return list(trace.module.graph.find_nodes(op="call_function", target=aten._assert_async.msg))


class _Shapes(FakeTensorMode):
    """Mends PyTorch's shape functions.

    That of a batch norm divides by 0 if a channel has one value. Those written in C++ need
    sizes that are numbers.
    """

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TRAINED_BATCH_NORMS and isinstance(size := args[0].numel(), int):
            x = args[0]
            if size == x.shape[1]:
                with self:
                    results = func(x.new_empty(2, *x.shape[1:]), *args[1:], **(kwargs or {}))
                    return (torch.empty_like(x), *results[1:])
        if self.shape_env.var_to_range:  # a size depends on the data
            with enable_python_dispatcher():
                return super().dispatch(func, types, args, kwargs)
        return super().dispatch(func, types, args, kwargs)


def _is_bookkeeping(op: Any) -> bool:
    return op is aten._assert_tensor_metadata.default or getattr(op, "namespace", "") == "profiler"


def _have_one_type(a: fx.Node, b: Any) -> bool:
    if not isinstance(b, fx.Node) or not isinstance(b.meta.get("val"), Tensor):
        return False
    x, y = a.meta["val"], b.meta["val"]
    # As text, because comparing sizes that depend on the data would raise.
    return x.dtype == y.dtype and str(x.shape) == str(y.shape)


def _writes_selection(node: fx.Node) -> bool:
    """functionalize() calls the shape function of an in-place op itself, bypassing _Shapes."""
    is_in_place = torch.Tag.inplace in getattr(node.target, "tags", ())
    shape = getattr(node.meta.get("val"), "shape", ())
    return is_in_place and any(isinstance(extent, torch.SymInt) for extent in shape)


def _rerun(joint: fx.GraphModule, *inputs: Tensor) -> Any:
    """Runs a graph within another trace, whose nodes inherit the origins."""
    values: dict[fx.Node, Any] = dict(
        zip(joint.graph.find_nodes(op="placeholder"), inputs, strict=True)
    )
    for node in joint.graph.nodes:
        if node.op == "get_attr":
            values[node] = getattr(joint, node.target)
        elif node.target in _ALIASES:
            values[node] = values[node.args[0]]
        elif node.op == "call_function" and not _is_bookkeeping(node.target):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            try:
                with enable_python_dispatcher() if _writes_selection(node) else nullcontext():
                    values[node] = node.target(*args, **kwargs)
            except Exception as error:
                blame(error, line_of(node))
                raise
            label_new_nodes(node.meta.get("custom", {}))
    return list(fx.node.map_arg(joint.graph.output_node().args[0], values.__getitem__))


def functional_graph(
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    module_names: Mapping[int, str] | None = None,
    rows: int | None = None,
) -> fx.GraphModule:
    """The ops of `function`, decomposed and without writes. It is run on shapes alone.

    It returns a list of tensors. `module_names` has the name of each module by its id().
    """

    origins = Origins(module_names or {})

    def observed(*values: Tensor) -> list[Tensor]:
        try:
            with origins, tracing_context(rows), own_draws():
                return list(function(*values))
        except Exception as error:
            blame(error, origins.last.get("line", ""))
            raise

    guards = SizeGuards(origins.note_current)
    mode = _Shapes(shape_env=guards, static_shapes=True, allow_non_fake_inputs=True)

    def fakes() -> list[Tensor]:
        with mode:
            return [torch.empty(value.shape, dtype=value.dtype) for value in inputs]

    with plain_kernels(), _use_lazy_graph_module(True):
        joint = make_fx(observed, with_declared_writes(), tracing_mode="fake")(*fakes())
        pure = torch.func.functionalize(lambda *values: _rerun(joint, *values))
        with torch.no_grad():
            module: fx.GraphModule = make_fx(pure, DECOMPOSITIONS, tracing_mode="fake")(*fakes())
    for node in list(module.graph.nodes):
        if node.target in _COPIES:
            node.replace_all_uses_with(node.args[0])
        elif node.target is aten.copy.default and _have_one_type(node, node.args[1]):
            node.replace_all_uses_with(node.args[1])
        elif node.target is aten.copy_.default and node.args[0].op == "placeholder":
            node.replace_all_uses_with(node.args[1])
            module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module
