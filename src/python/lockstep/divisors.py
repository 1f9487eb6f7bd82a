"""Makes a mean over valid targets the whole batch's, by dividing by a share of the batch's count.

The binary weights a grain's loss by its fraction of the batch's rows. So the grain divides by the
batch's count times that fraction. A count that reaches a result other than linearly stays the
grain's own, because the grains' results would then not add up anyway.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .counts import COMPARING, COPYING, MOST_SHARES, Counts, Key, sums_over_samples
from .editing import ancestors, by_name, call_by_name, insert, name_of, value_of
from .errors import ExportError
from .graphs import Trace
from .own_ops import batch_share, grain_fraction
from .stepping import Label

_ADDING = COPYING | {"add", "cat", "copy", "rsub", "sub", "where"}
_LOSS = ("loss", "loss")
_PRODUCTS = {"bmm", "mm", "mul"}


def _is_additive(counts: Counts, node: fx.Node) -> bool:
    """False for a scalar such as sqrt(x.sum()), which is no sum of the samples' own terms."""
    name = name_of(node)
    if node in counts.roots or not counts.reads_data(node) or value_of(node).dim() > 0:
        return True
    if not name or name in ("sum", "mean"):  # the item of an nll_loss has no name
        return True
    varying = [x for x in node.args if isinstance(x, fx.Node) and counts.reads_data(x)]
    terms = [x for x in varying if x not in counts.roots]
    if name == "mul" or name == "div":
        if len(terms) > 1 or (name == "div" and node.args[1] in terms):
            return False
    elif name not in _ADDING:
        return False
    return all(_is_additive(counts, x) for x in terms if value_of(x).dtype != torch.bool)


def _is_linear(counts: Counts, user: fx.Node, x: fx.Node) -> bool:
    name = name_of(user)
    if name in _PRODUCTS:
        return user.args[0] is not user.args[1] and _is_additive(counts, user)
    if name == "div":
        is_allowed = x in counts.roots or x is not user.args[1]
        return is_allowed and not user.kwargs.get("rounding_mode") and _is_additive(counts, user)
    return name in _ADDING or name == "nan_to_num"


def _is_guard(node: fx.Node) -> bool:
    """As in where(isnan(x), 0, x), whose test no scale of x changes."""
    if name_of(node) in ("eq", "ne"):
        return node.args[1] in (node.args[0], 0, float("inf"), float("-inf"))
    return name_of(node) in ("isnan", "isinf")


def _divides(counts: Counts, node: fx.Node) -> bool:
    name = name_of(node)
    return name in ("div", "reciprocal") and node.args[-1] in counts.roots


def _shareable(counts: Counts, result: fx.Node) -> set[Key]:
    """The sums that this loss or metric divides by, and that it needs only as linear factors."""
    forward = ancestors([result])
    linear: dict[fx.Node, bool] = {}
    groups: list[set[Key]] = []  # of sums that meet in a count, and so are shared together
    divisors: set[Key] = set()
    spoilt: set[Key] = set()
    for node in (x for x in reversed(counts.graph.nodes) if x in forward):
        users = [x for x in node.users if x in forward and x not in counts.roots]
        linear[node] = all(_is_guard(x) or linear[x] and _is_linear(counts, x, node) for x in users)
        if _divides(counts, node):
            divisors |= counts.roots[node.all_input_nodes[-1]]
        if roots := counts.roots.get(node):
            if not linear[node] or not all(map(_takes_fractions, users)):
                spoilt |= roots
            met = [group for group in groups if group & roots]
            groups = [group for group in groups if group not in met] + [set(roots).union(*met)]
    return set().union(*(group for group in groups if group & divisors and not group & spoilt))


def _takes_fractions(node: fx.Node) -> bool:
    return _is_guard(node) or bool(value_of(node).is_floating_point())


def _operands(node: fx.Node) -> dict[str, Any]:
    named = by_name(node.target, node.args, node.kwargs)
    return {k: named[k] for k in ("self", "other", "min", "max") if named.get(k) is not None}


def _constants(counts: Counts) -> set[Key]:
    """Each count's operands that are no counts. One that differs by trace grows with the rows."""
    return {
        (counts.paths[node], name, counts.formula(x))
        for node in counts.roots
        for name, x in _operands(node).items()
        if x not in counts.roots
    }


def _shared_sum(x: Tensor, op: Any, named: dict[str, Any], index: int) -> Tensor:
    axes, keepdim = named.get("dim") or list(range(x.dim())), named.get("keepdim", False)
    total = x.sum(axes, keepdim, dtype=torch.float32)
    if total.dim() == 0:
        share: Tensor = batch_share(total, index)
    else:
        parts = [batch_share(one, index + k) for k, one in enumerate(total.reshape(-1).unbind())]
        share = torch.stack(parts).reshape(total.shape)
    return share if op == "sum" else share / (x.numel() // total.numel())


def _aligned(op: Any, named: dict[str, Any], powers: Mapping[str, int]) -> Any:
    """The op, with some operands multiplied by a power of the fraction."""
    name = op.overloadpacket.__name__
    if name == "_to_copy":
        return named["self"].float()
    if not any(powers.values()):
        return call_by_name(op, named | ({"dtype": None} if "dtype" in named else {}))
    scaled = {k: named[k] * grain_fraction() ** power for k, power in powers.items()}
    if name == "where":
        return torch.where(named["condition"], scaled["self"], scaled["other"])
    if name.startswith("clamp"):
        return scaled["self"].clamp(scaled.get("min"), scaled.get("max"))
    alpha = {"alpha": named["alpha"]} if "alpha" in named else {}
    return getattr(torch, name)(scaled["self"], scaled["other"], **alpha)


def _add_shares(
    counts: Counts, indices: Mapping[Key, int], fixed: Collection[Key]
) -> dict[fx.Node, fx.Node]:
    """For each count, a new node with the batch's count times fraction ** degree.

    A sum has degree 1, its reciprocal -1, and a mean 0. `fixed` are the constants of degree 0.
    """
    shares: dict[fx.Node, fx.Node] = {}
    degrees: dict[fx.Node, int] = {}
    for node in (x for x, roots in counts.roots.items() if roots <= indices.keys()):
        name, path = name_of(node), counts.paths[node]
        named = by_name(node.target, node.args, node.kwargs)
        if path in indices:
            terms = named.pop("self")
            shares[node] = insert(node, _shared_sum, terms, name, named, indices[path])
            degrees[node] = int(name == "sum")
            continue
        operands = _operands(node)
        of = {
            k: degrees[x] if x in degrees else int((path, k, counts.formula(x)) not in fixed)
            for k, x in operands.items()
        }
        powers: dict[str, int] = {}
        if name in ("mul", "div"):
            degree = of["self"] + (of["other"] if name == "mul" else -of["other"])
        elif name in COPYING or name == "reciprocal":
            degree = -of["self"] if name == "reciprocal" else of["self"]
        else:  # max(count, 1) * fraction is max(count * fraction, fraction)
            degree = max((of[k] for k, x in operands.items() if x in degrees), key=abs, default=0)
            powers = {k: degree - of[k] for k in operands}
        shared = fx.map_arg(named, lambda x: shares.get(x, x))
        shares[node] = insert(node, _aligned, node.target, shared, powers)
        degrees[node] = 0 if name in COMPARING else degree
    for node, share in shares.items():
        if value_of(node).is_floating_point():
            shares[node] = insert(node, Tensor.to, share, value_of(node).dtype)
    return shares


def _own_copy(counts: Counts, result: fx.Node, new: dict[fx.Node, fx.Node]) -> fx.Node:
    """Computes the result again, with new[x] in the place of each count x."""
    forward = ancestors([result])
    for node in [x for x in counts.graph.nodes if x in forward and x not in new]:
        if any(x in new for x in node.all_input_nodes):
            with counts.graph.inserting_before(node):
                new[node] = counts.graph.node_copy(node, lambda x: new.get(x, x))
    return new.get(result, result)


def _use_shares(
    counts: Counts, shares: Mapping[fx.Node, fx.Node], wanted: Mapping[Label, set[Key]]
) -> None:
    def chosen(keys: Iterable[Key]) -> dict[fx.Node, fx.Node]:
        return {x: share for x, share in shares.items() if counts.roots[x] <= set(keys)}

    of_loss = chosen(wanted[_LOSS])
    results = counts.trace.named_results()
    ends = [node for label, node in results.items() if label[0] != "writes"]
    ends += [node for node in counts.graph.nodes if name_of(node) == "_assert_async"]
    originals = ancestors(ends) - counts.roots.keys()
    for label in (label for label in wanted if label[0] == "metrics"):
        own, forward = chosen(wanted[label]), ancestors([results[label]])
        if results[label] in shares or own.keys() & forward != of_loss.keys() & forward:
            results[label] = _own_copy(counts, results[label], {x: x for x in of_loss} | own)
    # The backward pass follows the loss.
    for node in originals:
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), lambda x: of_loss.get(x, x))
    counts.graph.output_node().args = (list(results.values()),)


def _match_short_floats(shares: Iterable[fx.Node]) -> None:
    """An integer count leaves a bfloat16 loss its type, but its share in float32 would not."""
    for share in (x for x in shares if value_of(x).dtype == torch.float32):
        for user in list(share.users):
            dtype = getattr(value_of(user), "dtype", None)
            if dtype in (torch.bfloat16, torch.float16) and name_of(user) != "_to_copy":
                user.replace_input_with(share, insert(user, Tensor.to, share, dtype))


def _divisors(counts: Counts) -> list[fx.Node]:
    forward = ancestors([counts.trace.named_results()[_LOSS]])
    divisions = (x for x in counts.graph.nodes if name_of(x) in ("div", "reciprocal"))
    return [x.args[-1] for x in divisions if x in forward and isinstance(x.args[-1], fx.Node)]


def _looped_divisor(every: Sequence[Counts]) -> fx.Node | None:
    """One that a Python loop adds up over the samples, and that is no count."""

    def cost(counts: Counts, node: fx.Node) -> int:
        return sum(
            name_of(x) in ("add", "cat") and len(x.all_input_nodes) for x in ancestors([node])
        )

    found = []
    for counts in sorted(every, key=lambda counts: counts.trace.rows):
        scalars = [x for x in _divisors(counts) if value_of(x).numel() == 1]
        own = [x for x in scalars if counts.reads_data(x) and x not in counts.roots]
        found.append(max(((cost(counts, x), x) for x in own), default=(0, None)))
    return found[-1][1] if found[-1][0] > found[0][0] else None


def _unshared_divisor(counts: Counts, keys: Iterable[Key]) -> fx.Node | None:
    """The first of these sums that is part of a divisor of the loss."""
    parts = ancestors(_divisors(counts))
    return next((counts.sums[key] for key in keys if counts.sums[key] in parts), None)


def share_divisors(traces: Sequence[Trace], parameters: Collection[str]) -> None:
    """The traces are of one mode, and get the same shares under the same indices."""
    if traces[0].mode == "predict":
        return
    every = [Counts(trace, parameters) for trace in traces]
    keys = sums_over_samples(every)
    wanted: dict[Label, set[Key]] = {}
    for counts in every:
        counts.grow(keys)
        labels = [x for x in counts.trace.outputs if x[0] in ("loss", "metrics")]
        for label, result in zip(labels, counts.scalars(), strict=True):
            found = _shareable(counts, result) if counts.roots else set()
            wanted[label] = wanted.get(label, found) & found
    indices: dict[Key, int] = {}
    used = 0
    for key in (key for key in keys if any(key in some for some in wanted.values())):
        indices[key], used = used, used + value_of(every[0].sums[key]).numel()
    if used > MOST_SHARES:
        raise ExportError(
            f"the loss and metrics divide by {used} different counts over the batch, and at most "
            f"{MOST_SHARES} are supported. Return fewer such metrics, or divide within each sample"
        )
    unshared = [key for key in keys if key not in wanted[_LOSS]]
    looped = _looped_divisor(every)
    for counts in every:
        counts.trace.module.meta["unshared_divisor"] = _unshared_divisor(counts, unshared) or looped
    fixed = set.intersection(*map(_constants, every))
    for counts in every if indices else ():
        shares = _add_shares(counts, indices, fixed)
        _use_shares(counts, shares, wanted)
        _match_short_floats(shares.values())
