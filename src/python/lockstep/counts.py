"""Finds a trace's counts: its sums of data over the samples, and what is computed from them alone.

divisors.py decides which of them become shares of the batch's.
"""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from .editing import ancestors, by_name, call_by_name, insert, name_of, replace, value_of
from .graphs import Trace

MOST_SHARES = 16

# Beside the fields' names, what a value may depend on.
_TRAINED, _RANDOM = "(parameters)", "(random numbers)"
# The values of ATen's `reduction`.
_MEAN, _SUM = 1, 2

_SHAPED_LIKE = {"empty_like", "full_like", "new_empty", "new_empty_strided"}

COPYING = {
    *("_to_copy", "expand", "neg", "permute", "select", "slice", "squeeze", "unsqueeze", "view"),
    *("_unsafe_view", "sum", "mean"),
}
MULTIPLYING = {"div", "mul", "reciprocal"}
COMPARING = {"eq", "ge", "gt", "le", "lt", "ne"}
ALIGNING = {"add", "clamp", "clamp_min", "maximum", "minimum", "rsub", "sub", "where"} | COMPARING

Key = Hashable  # names the same node in the traces of all sizes


def _total_weight(target: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    valid = target != ignored
    if weight is None:
        return valid.sum()
    return torch.where(valid, weight[torch.where(valid, target, 0).long()], 0).sum()


def _as_sum(node: fx.Node, named: dict[str, Any]) -> None:
    """Gives an nll_loss its sum form, and divides by a total weight that needs no parameter."""

    def backward(a: dict[str, Any]) -> Any:
        total = _total_weight(a["target"], a["weight"], a["ignore_index"])
        scaled = {"grad_output": a["grad_output"] / total, "reduction": _SUM}
        return call_by_name(node.target, a | scaled)

    def forward(a: dict[str, Any]) -> Any:
        loss, own_total = call_by_name(node.target, a | {"reduction": _SUM})
        return loss / _total_weight(a["target"], a["weight"], a["ignore_index"]), own_total

    if "grad_output" in named:
        replace(node, insert(node, backward, named))
        return
    results = insert(node, forward, named)
    for item in list(node.users):
        replace(item, results[item.args[1]])
    node.graph.erase_node(node)


def _sum_of_all(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.cat([part.reshape(-1).to(dtype) for part in parts]).sum()


def _summed_entries(node: fx.Node) -> int:
    return int(value_of(node.all_input_nodes[0]).numel() // max(value_of(node).numel(), 1))


def _is_sum(node: fx.Node) -> bool:
    return name_of(node) in ("sum", "mean") and not node.meta.get("is_extent")


def _is_small(node: fx.Node) -> bool:
    return bool(value_of(node).numel() <= MOST_SHARES)


def _is_arithmetic(node: fx.Node) -> bool:
    name = name_of(node)
    if name == "_to_copy":  # unless it rounds
        return bool(torch.can_cast(value_of(node.all_input_nodes[0]).dtype, value_of(node).dtype))
    return name in COPYING | MULTIPLYING | ALIGNING and not node.kwargs.get("rounding_mode")


class Counts:
    """`sums` has all that read the data. grow() fills `roots` and `paths` from some of them."""

    def __init__(self, trace: Trace, parameters: Collection[str]) -> None:
        self.trace = trace
        self.graph = trace.module.graph
        self.sums: dict[Key, fx.Node] = {}
        self.roots: dict[fx.Node, frozenset[Key]] = {}  # for each count, the sums behind it
        self.paths: dict[fx.Node, Key] = {}  # how it is computed from them, without the constants
        self._parameters = parameters
        self._sources: dict[fx.Node, frozenset[str]] = {}
        self._formulas: dict[fx.Node, int] = {}
        self._drop_shape_arguments()
        self._find_sources()
        self._expose_divisors()
        self._find_sources()
        self._join_loops()
        self._find_sums()

    def scalars(self) -> list[fx.Node]:
        results = self.trace.named_results().items()
        return [node for (section, _), node in results if section in ("loss", "metrics")]

    def reads_data(self, node: fx.Node) -> bool:
        return bool(self._sources[node] - {_TRAINED})

    def _is_data(self, node: fx.Node) -> bool:
        return bool(self._sources[node]) and _TRAINED not in self._sources[node]

    def _drop_shape_arguments(self) -> None:
        """ones_like(x) does not depend on what x does."""
        forward = ancestors(self.scalars())
        for node in [x for x in self.graph.nodes if x in forward and name_of(x) in _SHAPED_LIKE]:
            fill = node.args[1] if name_of(node) == "full_like" else 0
            filled = partial(torch.full, dtype=value_of(node).dtype)
            replace(node, insert(node, filled, list(value_of(node).shape), fill))

    def _find_sources(self) -> None:
        labels = dict(zip(self.trace.placeholders(), self.trace.inputs, strict=True))
        for node in self.graph.nodes:
            found = frozenset().union(*(self._sources[x] for x in node.all_input_nodes))
            section, name = labels.get(node, ("", name_of(node)))
            if section == "field":
                found = frozenset([name])
            elif section == "seed" or (section == "tensor" and name in self._parameters):
                found = frozenset([_TRAINED])
            elif not section and (name == "dropout_mask" or (name == "uniform" and node.args[2])):
                found = frozenset([_RANDOM])
            self._sources[node] = found

    def _expose_divisors(self) -> None:
        for node in list(self.graph.nodes):
            if name_of(node).startswith("nll_loss"):
                named = by_name(node.target, node.args, node.kwargs)
                is_fixed = named["weight"] is None or _TRAINED not in self._sources[named["weight"]]
                if named["reduction"] == _MEAN and is_fixed and self._is_data(named["target"]):
                    _as_sum(node, named)
            elif name_of(node) == "sum" and value_of(node).dim() == 0 and self._is_data(node):
                # Of mask.sum(0).sum(), the outer sum alone would not be over the samples.
                inner = node.all_input_nodes[0]
                if name_of(inner) == "sum":
                    terms, dtype = inner.args[0], value_of(node).dtype
                    whole = insert(node, lambda x, to: x.sum(dtype=to), terms, dtype)
                    self._sources[whole] = self._sources[node]
                    whole.meta["is_extent"] = node.meta.get("is_extent")
                    replace(node, whole)

    def _join_loops(self) -> None:
        """Makes one sum of `count = 0` and then `count += mask[i].sum()` for each sample."""

        def adds_data(node: fx.Node) -> bool:
            is_add = name_of(node) == "add" and not node.kwargs
            return is_add and value_of(node).dim() == 0 and self._is_data(node)

        def adds_term(node: fx.Node) -> bool:
            return adds_data(node) and sum(map(self._is_data, node.all_input_nodes)) == 2

        for last in [x for x in self.graph.nodes if adds_data(x) and x.args[1] == 0]:
            terms = last.all_input_nodes[:1]
            while len(last.users) == 1 and adds_term(user := next(iter(last.users))):
                terms += [x for x in user.all_input_nodes if x is not last]
                last = user
            parts = [x.all_input_nodes[0] if name_of(x) == "sum" else x for x in terms]
            if last.users and not any(_is_sum(x) for x in ancestors(parts)):
                replace(last, insert(last, _sum_of_all, parts, value_of(last).dtype))
                self._find_sources()

    def formula(self, argument: Any) -> int:
        """A hash that is equal for arguments that are computed alike, in any trace."""
        return hash(repr(fx.map_arg(argument, self._formulas.__getitem__)))

    def _find_sums(self) -> None:
        """A sum that the backward pass or checkpoint() repeats is replaced with the first."""
        first: dict[int, fx.Node] = {}
        for node in list(self.graph.nodes):
            if _TRAINED in self._sources[node] or node.op == "output":
                continue
            what: Any = str(node.target)
            if node.op == "get_attr" and getattr(self.trace.module, what).numel() <= MOST_SHARES:
                what = repr(getattr(self.trace.module, what).tolist())
            self._formulas[node] = hash((what, self.formula((node.args, node.kwargs))))
            if _is_sum(node) and first.setdefault(self._formulas[node], node) is not node:
                replace(node, first[self._formulas[node]])
        forward, seen = ancestors(self.scalars()), Counter[Key]()
        for node in self.graph.nodes:
            if node in forward and _is_sum(node) and self.reads_data(node):
                place = node.meta.get("custom", {}).get("module"), self._sources[node]
                self.sums[place, seen[place]] = node
                seen[place] += 1

    def grow(self, keys: Collection[Key]) -> None:
        """Finds the counts that come from these sums, leaving out any that needs a parameter."""
        sums = {x: key for key, x in self.sums.items() if key in keys and self._is_data(x)}
        later: set[fx.Node] = set()  # a share may depend on no other
        for node in self.graph.nodes:
            inputs = node.all_input_nodes
            counts = [x for x in inputs if x in self.roots]
            are_others_fixed = not any(self._sources[x] for x in inputs if x not in self.roots)
            if node in sums and later.isdisjoint(inputs) and _is_small(node):
                self.roots[node], self.paths[node] = frozenset([sums[node]]), sums[node]
            elif counts and are_others_fixed and _is_arithmetic(node) and _is_small(node):
                self.roots[node] = frozenset().union(*(self.roots[x] for x in counts))
                self.paths[node] = name_of(node), *(self.paths[x] for x in counts)
            if node in sums or not later.isdisjoint(inputs):
                later.add(node)


def sums_over_samples(every: Sequence[Counts]) -> list[Key]:
    """Those that add a fixed number of entries for each row, into a result of fixed shape."""

    def is_over_samples(key: Key) -> bool:
        if any(key not in counts.sums for counts in every):
            return False
        nodes = {counts.trace.rows: counts.sums[key] for counts in every}
        per_row = {_summed_entries(node) / rows for rows, node in nodes.items()}
        results = {math.prod(value_of(node).shape) for node in nodes.values()}
        if len(per_row) > 1 or len(results) > 1 or 0 in results:
            return False
        if len(nodes) > 1:
            return True
        (node,) = nodes.values()
        axes: Any = by_name(node.target, node.args, node.kwargs).get("dim")
        return not axes or 0 in axes

    return [key for key in every[0].sums if is_over_samples(key)]
