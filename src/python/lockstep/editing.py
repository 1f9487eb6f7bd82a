"""Reads and edits an fx graph. New nodes are written as ordinary PyTorch code."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from .decompositions import DECOMPOSITIONS

aten = torch.ops.aten


def name_of(node: fx.Node) -> str:
    """As "add" for aten.add.Tensor, and empty for what is no op."""
    return str(getattr(getattr(node.target, "overloadpacket", None), "__name__", ""))


def value_of(node: fx.Node) -> Any:
    """A tensor without data, which has the result's type and shape."""
    return node.meta.get("val")


def by_name(op: Any, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    """All of the schema's arguments, with its defaults."""
    schema = op._schema.arguments
    named = {one.name: kwargs.get(one.name, one.default_value) for one in schema}
    return named | dict(zip(named, args, strict=False))


def call_by_name(op: Any, named: dict[str, Any]) -> Any:
    schema = op._schema.arguments
    keywords = [one for one in schema if one.kwarg_only and named[one.name] is not None]
    args = [named[one.name] for one in schema if not one.kwarg_only]
    return op(*args, **{one.name: named[one.name] for one in keywords})


def ancestors(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The nodes themselves, and all that they are computed from."""
    found = set(nodes)
    pending = list(found)
    while pending:
        new = [source for source in pending.pop().all_input_nodes if source not in found]
        found.update(new)
        pending += new
    return found


class Recorder(TorchDispatchMode):
    """Adds each op that runs to the graph, decomposed, with the anchor's module and line."""

    def __init__(self, anchor: fx.Node) -> None:
        super().__init__()
        self.anchor = anchor
        self.known: dict[int, tuple[Tensor, fx.Node]] = {}  # holding a tensor keeps its id unique
        self.paused = False

    def tensor(self, node: fx.Node) -> Tensor:
        self.paused = True
        tensor = torch.empty(value_of(node).shape, dtype=value_of(node).dtype)
        self.paused = False
        self.known[id(tensor)] = tensor, node
        return tensor

    def nodes(self, values: Any) -> Any:
        return pytree.tree_map_only(Tensor, lambda x: self.known[id(x)][1], values)

    def _add(self, target: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
        node = self.anchor.graph.call_function(target, args, kwargs)
        node.meta = {"val": value, "custom": dict(self.anchor.meta.get("custom", {}))}
        node.stack_trace = self.anchor.stack_trace
        if isinstance(value, Tensor):
            self.known[id(value)] = value, node
        return node

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused or func is torch.ops.prim.device.default:
            return func(*args, **kwargs)
        if func in (aten.clone.default, aten.alias.default, aten.detach.default):
            return self.tensor(self.nodes(args[0]))
        # Composite ops arrive whole from within a rule. As in a trace, one with a kernel stays so.
        if func in DECOMPOSITIONS or not func.has_kernel_for_dispatch_key(torch.DispatchKey.CPU):
            with self:
                result = DECOMPOSITIONS.get(func, func.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = func(*args, **kwargs)
        node = self._add(func, self.nodes(args), self.nodes(kwargs), result)
        for k, part in enumerate(result if isinstance(result, list | tuple) else ()):
            self._add(operator.getitem, (node, k), {}, part)
        return result


@contextmanager
def recording(anchor: fx.Node) -> Iterator[Recorder]:
    """The new nodes go before the anchor."""
    fake = next(x for x in map(value_of, anchor.graph.nodes) if isinstance(x, FakeTensor))
    with anchor.graph.inserting_before(anchor), fake.fake_mode, Recorder(anchor) as recorder:
        yield recorder


def insert(anchor: fx.Node, function: Callable[..., Any], *args: Any) -> Any:
    """Adds function(*args) before the anchor. Nodes stand for tensors, in the result too."""
    with recording(anchor) as recorder:
        return recorder.nodes(function(*fx.map_arg(args, recorder.tensor)))


def replace(node: fx.Node, new: fx.Node) -> None:
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)
