"""Rewrites a graph so that each complex value is two real ones."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils import _pytree as pytree

from .complex_parts import Complex, Real, append, inserting_for
from .complex_rules import LINEAR, LINEAR_ARGUMENTS, RULES, part_of
from .container import as_real
from .errors import ExportError
from .fft_pruning import prune_transforms
from .origins import line_of
from .tracing import Trace

aten = torch.ops.aten


def _is_complex(node: fx.Node) -> bool:
    value = node.meta.get("val")
    values = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(one, Tensor) and one.is_complex() for one in values)


def _touches_complex(node: fx.Node) -> bool:
    return _is_complex(node) or any(map(_is_complex, node.all_input_nodes))


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_linear(node: fx.Node) -> bool:
    options = node.kwargs
    multiplies = isinstance(options.get("alpha"), complex) or "reduce" in options
    return _packet(node) in LINEAR and _is_complex(node) and not multiplies


def _unsupported_nodes(graph: fx.Graph) -> list[fx.Node]:
    """The ops that have no rule for their complex arguments or results."""
    return [
        node
        for node in graph.nodes
        if node.op == "call_function"
        and node.target is not operator.getitem
        and _touches_complex(node)
        and not (_packet(node) in RULES or _is_linear(node))
    ]


def _on_each_part(graph: fx.Graph, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def call(imaginary: bool) -> Any:
        def argument(name: str, x: Any) -> Any:
            if isinstance(x, torch.dtype):
                return x.to_real()
            return part_of(x, imaginary) if name in LINEAR_ARGUMENTS else x

        names = [one.name for one in op._schema.arguments]
        named = {name: argument(name, x) for name, x in kwargs.items()}
        return append(graph, op, *map(argument, names, args), **named)

    re, im = call(False), call(True)
    return list(map(Complex, re, im)) if isinstance(re, list) else Complex(re, im)


class _Rewriter:
    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.graph = module.graph
        self.parts: dict[fx.Node, Any] = {}  # a Complex, or a list of them

    def run(self, nodes: list[fx.Node]) -> None:
        first_op = next(node for node in self.graph.nodes if node.op != "placeholder")
        for node in nodes:
            with inserting_for(node, first_op if node.op == "placeholder" else node):
                self.rewrite(node)
        for node in reversed(nodes):
            if node.op not in ("placeholder", "output"):
                self.graph.erase_node(node)

    def rewrite(self, node: fx.Node) -> None:
        if node.op == "output":
            node.args = fx.map_arg(
                node.args, lambda x: self.parts[x].as_pairs().node if x in self.parts else x
            )
            return
        result = self.computed(node) if node.op == "call_function" else self.loaded(node)
        if isinstance(result, Real):
            self.skip_pairs(node)
            node.replace_all_uses_with(result.node)
        else:
            self.parts[node] = result

    def loaded(self, node: fx.Node) -> Complex:
        """An input or a constant has a last axis of 2."""
        value = node.meta["val"]
        if node.op == "get_attr":
            name = f"{node.target}_as_real"
            with unset_fake_temporarily():
                self.module.register_buffer(name, as_real(getattr(self.module, str(node.target))))
            node = self.graph.get_attr(name)
        node.meta["val"] = torch.empty((*value.shape, 2), dtype=value.dtype.to_real())
        node.meta.pop("tensor_meta", None)
        return Complex.from_pairs(Real(node))

    def computed(self, node: fx.Node) -> Any:
        def operand(x: fx.Node) -> Any:
            is_tensor = isinstance(x.meta.get("val"), Tensor)
            return self.parts.get(x, Real(x) if is_tensor else x)

        args, kwargs = pytree.tree_map_only(fx.Node, operand, (node.args, node.kwargs))
        if node.target is operator.getitem:
            return args[0][args[1]]
        if _packet(node) in RULES:
            return RULES[_packet(node)](*args, **kwargs)
        return _on_each_part(self.graph, node.target, args, kwargs)

    def skip_pairs(self, node: fx.Node) -> None:
        """z.real and z.imag arrive as view_as_real(z)[..., k]. The other part may be dead."""
        if node.target is not aten.view_as_real.default:
            return
        z = self.parts[node.all_input_nodes[0]]
        for user in list(node.users):
            if user.target is aten.select.int and user.args[1] in (-1, z.re.value.dim()):
                user.replace_all_uses_with((z.re if user.args[2] in (0, -2) else z.im).node)


def as_real_graph(trace: Trace) -> Trace:
    """Complex inputs, constants and outputs get a last axis of 2.

    The graph must have static sizes, and is changed in place.
    """
    graph = trace.module.graph
    if not any(map(_is_complex, graph.nodes)):
        return trace
    if unsupported := {node.target: line_of(node) for node in _unsupported_nodes(graph)}:
        listed = "".join(f"\n  {op} at {line}" for op, line in unsupported.items())
        raise ExportError(
            "these ops cannot take complex numbers; compute them from the real and imaginary "
            f"parts:{listed}"
        )
    mode = detect_fake_mode([node.meta.get("val") for node in graph.nodes])
    assert mode is not None
    with mode:
        _Rewriter(trace.module).run([node for node in graph.nodes if _touches_complex(node)])
        graph.eliminate_dead_code()
        prune_transforms(graph)
    graph.eliminate_dead_code()
    trace.module.recompile()
    return trace
