"""Finds out how the grains' losses and metrics combine into those of the whole batch.

A prepared graph that is given a whole batch computes what eager PyTorch does, and export checks
that. So the graph of one size is the reference for those of smaller sizes.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx

from .counts import COPYING
from .editing import ancestors, by_name, name_of, value_of
from .errors import ExportError
from .grains import Results, combined, run_grains
from .graphs import Trace
from .own_ops import placed
from .stepping import Batch, Label

# Above this many weights only losses and metrics are compared, which saves the backward passes.
MOST_WEIGHTS_FOR_GRADIENTS = 200_000_000
_COMPARED_ENTRIES = 4096  # of each gradient
# Limits on the comparison at more than three rows: its rows, and the entries of all its values.
_MOST_ROWS, _MOST_ENTRIES = 128, 200_000_000
_LOSS = ("loss", "loss")


@dataclass
class Combination:
    """The first three are the description's keys of the same names."""

    reduction: str = "mean"
    summed_metrics: list[str] = field(default_factory=list)
    couples_samples: str | None = None
    # Neither means nor sums, as a perplexity is. A run reports the mean of the grains' values.
    inexact_metrics: list[str] = field(default_factory=list)


def _split(sizes: Sequence[int]) -> tuple[int, ...]:
    """The grains of the largest size that has any: few and unequal ones, where possible."""
    for whole in reversed(sizes):
        for count in (2, 3, 4):
            splits = itertools.combinations_with_replacement([x for x in sizes if x < whole], count)
            if found := [parts for parts in splits if sum(parts) == whole]:
                return max(found, key=lambda parts: (parts[0] != parts[-1], parts[0]))
    raise ValueError(f"none of the sizes {sizes} is a sum of smaller ones")


def _rows_of(batch: Batch, rows: int) -> Batch:
    """Repeats a short batch. A repeated row's floats are scaled, so that it is another sample."""
    have = len(next(iter(batch.values())))
    turns = torch.arange(rows) // have

    def taken(x: Tensor) -> Tensor:
        x = x.detach()[torch.arange(rows) % have]
        if rows <= have or not x.is_floating_point():
            return x
        scaled = x * (0.875**turns).reshape(-1, *[1] * (x.dim() - 1)).to(x.dtype)
        return torch.where(x == x.round(), x, scaled)  # whole numbers may be labels or masks

    return {name: taken(x) for name, x in batch.items()}


def _some_entries(x: Tensor) -> Tensor:
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.reshape(-1)[:: x.numel() // _COMPARED_ENTRIES | 1].to(torch.float64, copy=True)


def _error(got: Results, expected: Results, labels: Sequence[Label], floor: float = 0) -> float:
    """Relative, over all these results as one vector. A NaN must be matched by a NaN."""
    if not labels:
        return 0
    a, b = (torch.cat([results[label] for label in labels]) for results in (got, expected))
    if not torch.equal(a.isfinite(), b.isfinite()):
        return math.inf
    a, b = a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)
    return float((a - b).norm() / max(float(b.norm()), floor, 1e-30))


def _place_of(node: fx.Node) -> str:
    module = node.meta.get("custom", {}).get("module")
    return f" in {module}" if module else ""


def _batch_norm(trace: Trace) -> fx.Node | None:
    """The first that normalises by the grain's statistics. An instance norm's input has one row."""
    for node in trace.module.graph.nodes:
        if "batch_norm" in name_of(node) and "backward" not in name_of(node):
            named = by_name(node.target, node.args, node.kwargs)
            if named.get("training") and value_of(named["input"]).shape[0] > 1:
                return node
    return None


def _pairings(trace: Trace) -> list[fx.Node]:
    forward = ancestors([trace.named_results()[_LOSS]])
    nodes = trace.module.graph.nodes
    return [x for x in nodes if x in forward and name_of(x) in ("mm", "bmm", "mul", "sub")]


def _is_total(node: fx.Node) -> bool:
    """Whether the last op that counts is a sum, as for the number of right answers."""
    while name_of(node) in COPYING - {"sum", "mean"}:
        node = node.all_input_nodes[0]
    return name_of(node) == "sum"


def _tolerance(trace: Trace) -> float:
    values = [value_of(node) for node in trace.module.graph.nodes]
    floats = [x for x in values if isinstance(x, Tensor) and x.is_floating_point()]
    # The rounding of a sum grows with the root of its length, as over the voxels of a volume.
    long_sums = min(4e-8 * math.sqrt(max((x.numel() for x in floats), default=0)), 2e-4)
    return max([2e-5, long_sums, *(4 * torch.finfo(x.dtype).eps for x in floats)])


def _flattened_streams(trace: Trace) -> set[int]:
    """In an axis of T x N entries, or of selected ones, a row's draws vary with the grain."""
    return {stream for stream, at in trace.module.meta["sample_axes"].items() if at.per_row > 1}


class _Comparison:
    """Of one mode's graphs."""

    def __init__(self, traces: Mapping[int, Trace], state: Batch, batch: Batch) -> None:
        self.traces, self.state = traces, state
        self.grains = [traces[rows] for rows in _split(sorted(traces))]
        self.whole = traces[sum(trace.rows for trace in self.grains)]
        self.batch = _rows_of(batch, self.whole.rows)
        self.nodes = self.whole.named_results()
        self.tolerance = _tolerance(self.whole)
        self.expected, self.got = self._run()
        flattened = _flattened_streams(self.whole)
        if flattened and not self.exact(_LOSS):
            with placed(fixed_streams=flattened):
                self.expected, self.got = self._run()

    def _run(self) -> tuple[Results, dict[str, Results]]:
        sections = ["loss", "metrics"]
        if sum(x.numel() for x in self.state.values()) <= MOST_WEIGHTS_FOR_GRADIENTS:
            sections.append("gradients")
        (whole,) = run_grains([self.whole], self.state, self.batch, sections, _some_entries)
        parts = run_grains(self.grains, self.state, self.batch, sections, _some_entries)
        return whole, {how: combined(self.grains, parts, how) for how in ("mean", "sum")}

    def error(self, label: Label, how: str) -> float:
        got, expected = self.got[how], self.expected
        gradients = [x for x in expected if x[0] == "gradients" and label == _LOSS]
        # A small value may be the difference of large terms, and have their rounding error.
        return max(_error(got, expected, [label], floor=0.1), _error(got, expected, gradients))

    def exact(self, label: Label) -> str | None:
        """Gives "mean" or "sum", if the grains' results give the batch's in that way."""
        errors = {how: self.error(label, how) for how in ("mean", "sum")}
        best, other = sorted(errors, key=errors.__getitem__)
        if errors[best] > self.tolerance:
            return None
        if errors[other] > 100 * errors[best] or errors[other] > self.tolerance:
            return best
        return "sum" if _is_total(self.nodes[label]) else "mean"  # the example's value is 0

    def growth(self, label: Label) -> str:
        """How a value grows with the copies of one sample: as a "mean", a "sum" or "both"."""
        sizes = sorted(self.traces)[:3]
        for row in range(self.whole.rows):
            values = []
            for rows in sizes:
                copies = {name: x[[row] * rows] for name, x in self.batch.items()}
                with placed(fixed_streams=range(2**62)):
                    (found,) = run_grains([self.traces[rows]], self.state, copies, [label[0]])
                values.append(float(found[label]))
            if not all(map(math.isfinite, values)) or not any(values):
                continue
            slope = (values[-1] - values[0]) / (sizes[-1] - sizes[0])
            base, noise = values[0] - slope * sizes[0], self.tolerance * max(map(abs, values))
            if abs(base) <= 10 * noise:
                return "sum"
            is_line = len(sizes) > 2 and abs(base + slope * sizes[1] - values[1]) <= noise
            # A mean over pairs of samples, as in a ranking loss, may also grow along a line.
            return "both" if is_line and abs(slope) > 50 * noise and not self._meeting() else "mean"
        return "sum" if _is_total(self.nodes[label]) else "mean"

    def _meeting(self) -> fx.Node | None:
        """The first product or difference whose result has two axes of rows."""
        for small, large in zip(_pairings(self.grains[-1]), _pairings(self.whole), strict=False):
            extents = zip(value_of(small).shape, value_of(large).shape, strict=False)
            if sum(a != b for a, b in extents) > 1:
                return large
        return None

    def coupling(self) -> str | None:
        """Why the samples affect each other. The first two reasons hold for any example."""
        if node := _batch_norm(self.whole):
            return f"the batch norm{_place_of(node)} takes its statistics from the grain"
        if node := self.whole.module.meta.get("unshared_divisor"):
            return f"the loss divides by a sum{_place_of(node)} that is taken over the grain"
        if self.exact(_LOSS):
            return None
        if node := self._meeting():
            return (
                f"{name_of(node)}{_place_of(node)} pairs each sample with the others of its grain"
            )
        inexact = [x[1] for x in self.expected if x[0] == "metrics" and not self.exact(x)]
        if inexact:
            return f"the loss, like '{inexact[0]}', is no mean or sum of the samples' own values"
        error = min(self.error(_LOSS, how) for how in self.got)
        return f"the loss is no mean or sum of the samples' own values (off by {error:.1g})"


def coupling_in_many_rows(
    traces: Sequence[Trace], state: Batch, batch: Batch, reduction: str
) -> str | None:
    """What three rows hide, as a loss on a batch's 8 hardest samples. It compares only the loss.

    `traces` are the prepared training graphs, with those of 1, 2 and 3 rows.
    """

    def is_affordable(trace: Trace) -> bool:
        values = map(value_of, trace.module.graph.nodes)
        entries = sum(x.numel() for x in values if isinstance(x, Tensor))
        return 3 < trace.rows <= _MOST_ROWS and entries <= _MOST_ENTRIES

    by_rows = {trace.rows: trace for trace in traces}
    whole = max(filter(is_affordable, traces), key=lambda trace: trace.rows, default=None)
    if whole is None:
        return None
    grains = [by_rows[min(3, whole.rows - start)] for start in range(0, whole.rows, 3)]
    batch = _rows_of(batch, whole.rows)
    with placed(fixed_streams=_flattened_streams(whole)):
        (expected,) = run_grains([whole], state, batch, ["loss"], _some_entries)
        parts = run_grains(grains, state, batch, ["loss"], _some_entries)
    error = _error(combined(grains, parts, reduction), expected, [_LOSS], floor=0.1)
    if error <= 5 * _tolerance(whole):
        return None
    return f"on {whole.rows} rows, the loss is no {reduction} of the samples' own values"


def analyse(traces: Sequence[Trace], state: Batch, batch: Batch) -> Combination:
    """Compares a batch's results with its grains'. Refuses a loss that adds a mean to a sum.

    `traces` are prepared, and of any modes. Each mode needs three sizes, of which one is a sum of
    smaller ones, such as 1, 2 and 3, or 2, 3 and 4. The batch's rows are repeated as needed.
    `state` is only read, and never copied.
    """
    result = Combination()
    kinds: dict[Label, str] = {}
    for mode in ("train", "evaluate"):
        by_rows = {trace.rows: trace for trace in traces if trace.mode == mode}
        if not by_rows:
            continue
        comparison = _Comparison(by_rows, state, batch)
        coupling = comparison.coupling()
        result.couples_samples = result.couples_samples or coupling
        for label in (x for x in comparison.nodes if x[0] in ("loss", "metrics")):
            kind = comparison.exact(label) or comparison.growth(label)
            if label == _LOSS and kind == "both":
                raise ExportError(
                    "the loss adds a sum over the batch to a mean, or to a term that no sample "
                    "owns, so grains cannot give the batch's loss. Divide the sum by the number "
                    "of samples"
                )
            if label == _LOSS and kinds.get(label, kind) != kind:
                raise ExportError(
                    f"the loss is a {kinds[label]} over the batch in training, but a {kind} in "
                    "evaluation. Use the same reduction in both"
                )
            kinds.setdefault(label, kind)
            is_exact = comparison.exact(label) == kinds[label] or coupling
            if not is_exact and label[1] not in result.inexact_metrics:
                result.inexact_metrics.append(label[1])
    result.reduction = kinds.pop(_LOSS, "mean")
    result.summed_metrics = [name for (_, name), kind in kinds.items() if kind == "sum"]
    return result
