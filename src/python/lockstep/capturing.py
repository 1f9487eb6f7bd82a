"""Makes the checked graphs of one mode of a model, for every size up to the grain."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from .comparing import digest
from .encoding import Constants, Json, encode, first_difference, op_name
from .errors import ExportError
from .examples import Example, in_mode
from .graphs import Mode, Trace
from .origins import at, line_of, line_of_error
from .passes import prepare_all
from .python_state import StateCheck
from .results import select_results
from .self_check import check_trace
from .special_sizes import special_sizes
from .stepping import Batch, run_step
from .supported_ops import SUPPORTED_OPS
from .templates import template
from .tracing import StepTracer

# Always traced, whatever the grain: the passes compare them to find the samples' axes.
_SMALL_SIZES = (1, 2, 3)
# A graph of fewer nodes is also traced at an odd size between 3 and the grain.
_CHEAP_NODES = 150
_MAX_TRACED_BATCHES = 1024


@dataclass
class Graphs:
    encoded: list[Json] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)  # prepared


class Capture:
    """The model in training mode, or in evaluation mode, which gives the prediction too."""

    def __init__(
        self, example: Example, grain: int, training: bool, written: Collection[str] = ()
    ) -> None:
        self._example = example
        self._grain = grain
        self._training = training
        self._modes: Sequence[Mode] = ("train",) if training else ("evaluate",)
        if not training and example.part != "head":
            self._modes = ("evaluate", "predict")
        self._traces: dict[int, Trace] = {}
        with in_mode(example.model, training):
            self._tracer = StepTracer(example.model, example.state, training, written)
            self._trace_small_sizes()
        self.small_traces = {mode: self._prepared(mode) for mode in self._modes}

    def written(self) -> set[str]:
        labels = (label for trace in self._traces.values() for label in trace.outputs)
        return {name for kind, name in labels if kind == "writes"}

    def _eager_error(self, batch: Batch) -> Exception | None:
        example = self._example
        try:
            run_step(example.model, example.state, batch, example.seed(self._training), digest)
        except Exception as error:
            return error
        return None

    def _size_error(self, rows: int, error: Exception) -> Exception:
        """An error that the example raises too is the model's own, and stays as it is."""
        if isinstance(error, ExportError) or rows == self._example.size:
            return error
        return self._eager_error(self._example.batch) or ExportError(
            f"{at(line_of_error(error))}the model fails on a batch of {rows}, but the last grain "
            f"of a batch can have any size up to {self._grain}. Take sizes from the input's shape. "
            f"The error was {type(error).__name__}: {error}"
        )

    def _trace(self, rows: int) -> Trace:
        with self._example.at_size(rows):
            return self._tracer.trace(self._example.first_rows(rows))

    def _add(self, rows: int) -> None:
        try:
            self._traces[rows] = self._trace(rows)
        except ExportError:
            if rows > self._grain:  # a model for one sample at a time
                return
            with self._example.at_size(rows):
                error = self._eager_error(self._example.first_rows(rows))
            if error is None:
                raise
            if rows > 1 or self._example.keeps_first_axis:
                raise self._size_error(rows, error) from None
            self._example.keeps_first_axis = True
            self._add(rows)

    def _trace_small_sizes(self) -> None:
        rows = min(self._grain, 2)
        state_check = StateCheck(self._example, self._training, rows)
        try:
            state_check.refuse_draws_and_counters()
        except ExportError:
            raise
        except Exception as error:
            raise self._size_error(rows, error) from None
        self._add(rows)
        state_check.refuse_carried_values(self._tracer.branches.stored)
        for size in _SMALL_SIZES:
            if size != rows:
                self._add(size)

    def _prepared(self, mode: Mode) -> list[Trace]:
        is_part = self._example.part != "whole"
        traces = [self._traces[rows] for rows in sorted(self._traces)]
        traces = select_results(traces, mode, with_outputs=is_part)
        if not all(trace.outputs for trace in traces):
            return []
        return prepare_all(traces, dict(self._example.model.named_parameters()), not is_part)

    def _check(self, traces: Sequence[Trace], rows: int) -> None:
        def unstable_line() -> str | None:
            return first_difference(self._traces[rows], self._trace(rows))

        for trace in traces:
            if trace.rows == rows:
                check_trace(trace, self._example, unstable_line)

    def _add_all(self, sizes: Collection[int]) -> None:
        for rows in sizes:
            if rows not in self._traces:
                self._add(rows)

    def _graphs_of(self, mode: Mode, constants: Constants) -> Graphs:
        traces = self._prepared(mode) if self._grain > 3 else self.small_traces[mode]
        served = [trace for trace in traces if trace.rows <= self._grain]
        # One row often takes other ops, as an axis of size 1 broadcasts and needs no copy.
        for first in range(min(2, len(served) - 1)):
            if merged := template(served[first:], constants):
                return Graphs([*(encode(one, constants) for one in served[:first]), merged], traces)
        if served and len(served) < self._grain:
            if self._example.part == "head" and self._grain > _MAX_TRACED_BATCHES:
                raise ExportError(
                    "batch_loss takes other ops or shapes for each size of batch, so every size "
                    "must be traced. Give max_batch= your --batch, which may be up to "
                    f"{_MAX_TRACED_BATCHES}"
                )
            # A model that changes from trace to trace is refused before all sizes are traced.
            self._check(traces, 2)
            self._add_all(range(1, self._grain + 1))
            traces = served = self._prepared(mode)
        return Graphs([encode(trace, constants) for trace in served], traces)

    def finish(self, constants: Constants) -> Graphs:
        grain, graphs = self._grain, Graphs()
        is_cheap = len(self._traces[1].module.graph.nodes) < _CHEAP_NODES
        middle = (grain + 3) // 2 | 1
        between = special_sizes(self._example.model) | ({middle} if is_cheap else set())
        with in_mode(self._example.model, self._training):
            self._add_all([*sorted(rows for rows in between if 3 < rows < grain), grain])
            for mode in self._modes:
                own = self._graphs_of(mode, constants)
                refuse_unsupported_ops(own.traces)
                for rows in sorted({1, min(grain, 3)}, reverse=True):
                    self._check(own.traces, rows)
                graphs.encoded += own.encoded
                graphs.traces += own.traces
        return graphs


def refuse_unsupported_ops(traces: Sequence[Trace]) -> None:
    lines: dict[str, str] = {}
    for trace in traces:
        for node in trace.module.graph.nodes:
            name = op_name(node.target)
            is_known = name in SUPPORTED_OPS or name.rpartition(".")[0] in SUPPORTED_OPS
            if hasattr(node.target, "_schema") and not is_known:
                lines[name] = lines.get(name) or line_of(node)
    if lines:
        listed = "".join(f"\n  {at(line)}{name}" for name, line in lines.items())
        raise ExportError(f"lockstep cannot run these ops; write them with others:{listed}")
