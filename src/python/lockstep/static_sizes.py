"""Pads every size that depends on the data to its bound.

The valid entries of a padded axis come first. The others may hold anything, NaN too, so each op
that reads along such an axis masks them; padded_rules.py says how.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from .editing import name_of, recording, value_of
from .errors import ExportError
from .graphs import Trace
from .origins import at, line_of
from .padded_call import SYMBOLIC, PaddedCall, Symbols, Unpaddable, is_symbolic
from .padded_indexing import INDEXING_RULES
from .padded_rules import RULES, rule_for_others

_MASK_TYPES = (torch.bool, torch.uint8)


def _is_dynamic(node: fx.Node) -> bool:
    values = [x for x in pytree.tree_leaves(value_of(node)) if x is not None]
    return any(is_symbolic(y) for x in values for y in (x.shape if torch.is_tensor(x) else [x]))


def _needs_rule(node: fx.Node) -> bool:
    name = name_of(node)
    if name in ("index", "index_put"):
        indices: Any = node.args[1]
        if any(index is not None and value_of(index).dtype in _MASK_TYPES for index in indices):
            return True
    if name in ("nonzero", "masked_select", "_local_scalar_dense"):
        return True
    inputs = node.all_input_nodes
    has_number = any(isinstance(value_of(x), (*SYMBOLIC, int, float)) for x in inputs)
    return has_number or any(map(_is_dynamic, [node, *inputs]))


def _padded(node: fx.Node, new: dict[fx.Node, Any], symbols: Symbols) -> Any:
    name = name_of(node)
    with recording(node) as recorder:
        call = PaddedCall(node, recorder, new, symbols)
        result = (RULES.get(name) or INDEXING_RULES.get(name) or rule_for_others)(call)
        pairs = zip(pytree.tree_leaves(result), pytree.tree_leaves(value_of(node)), strict=False)
        for got, traced in pairs:
            if isinstance(traced, Tensor) and list(got.shape) != call.bound(list(traced.shape)):
                raise Unpaddable("its operands are padded to different bounds")
        return recorder.nodes(result)


def _mark_results(graph: fx.Graph) -> None:
    """The rule for alias sets the padding to 0, so that no NaN in it is reported."""
    output = graph.output_node()
    for result in filter(_is_dynamic, output.all_input_nodes):
        with graph.inserting_before(output):
            alias = graph.call_function(torch.ops.aten.alias.default, (result,))
        alias.meta = dict(result.meta)
        output.replace_input_with(result, alias)


def make_sizes_static(trace: Trace) -> None:
    graph = trace.module.graph
    _mark_results(graph)
    symbols: Symbols = {}
    new: dict[fx.Node, Any] = {}
    for node in list(graph.nodes):
        name = name_of(node)
        if node.target is operator.getitem and node.args[0] in new:
            new[node] = new[node.args[0]][node.args[1]]
        elif isinstance(value_of(node), (*SYMBOLIC, int, float)) and name != "_local_scalar_dense":
            new[node] = None  # its users compute it from the symbols
        elif name.startswith("sym_constrain_range"):
            new[node] = None
        elif name and _needs_rule(node):
            try:
                new[node] = _padded(node, new, symbols)
            except Unpaddable as error:
                raise ExportError(
                    f"{at(line_of(node))}{name} has a size or number that depends on the data, and "
                    f"{error}. Keep the size fixed, and select with torch.where() or a mask"
                ) from None
        else:
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda x: new.get(x, x))
    for node in reversed(new):
        graph.erase_node(node)
