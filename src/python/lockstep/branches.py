"""Decides what becomes of each value that the model reads into Python.

The step is traced again with another answer. If the model then raises, the read is a validity
check, and becomes an assertion. If the graph stays the same, the value is only logged or stored.
Otherwise the computation depends on it, which a fixed graph cannot follow.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, fx

from .editing import ancestors, insert
from .encoding import first_difference
from .errors import ExportError
from .graphs import Trace, assertions_in
from .origins import Author, at, author_of, file_line, is_deliberate, line_in, line_of
from .questions import MARKER, Alteration, Question

aten = torch.ops.aten


@dataclass
class Draft:
    """A trace that still has a marker for each question."""

    trace: Trace
    questions: list[Question]
    attributes: dict[str, Any]  # the model's Python numbers after the step, by path

    def markers(self) -> list[tuple[fx.Node, Question]]:
        nodes = (node for node in assertions_in(self.trace) if node.args[1].startswith(MARKER))
        return [(node, self.questions[int(node.args[1].removeprefix(MARKER))]) for node in nodes]

    def computation(self) -> Trace:
        trace = self.trace.copy()
        for node in assertions_in(trace):
            trace.module.graph.erase_node(node)
        trace.module.graph.eliminate_dead_code()
        return trace


class _Outcome(Enum):
    SAME = auto()
    RAISES = auto()
    DIFFERS = auto()


def _other_numbers(value: Tensor, variant: int) -> Tensor:
    """A nearby value, and then those on the far side of any likely threshold."""
    if value.dtype == torch.bool:
        return ~value if variant == 0 else torch.full_like(value, variant % 2)
    if variant == 0:
        return 2 * value + 1
    if value.is_floating_point() or value.is_complex():
        far = min(1e30, torch.finfo(value.dtype).max)
        return torch.full_like(value, (0, -far, far, math.nan)[variant - 1])
    limits = torch.iinfo(value.dtype)
    others = (0, max(limits.min, -(2**20)), min(limits.max, 2**20), 1)
    return torch.full_like(value, others[variant - 1])


def _claim(question: Question) -> str:
    asker, users = file_line(line_in(question.stack[:1])), file_line(line_in(question.stack))
    return f"the check at {asker}" + (f", called from {users}" if users != asker else "")


class Branches:
    """For one model in one mode. It remembers its verdicts from one size to the next."""

    def __init__(self) -> None:
        self.stored: set[str] = set()  # the paths of the attributes that answers can change
        self._is_asserted: dict[Question, bool] = {}

    def settle(
        self, draft: Draft, retrace: Callable[[Alteration], Draft], varying: Collection[str]
    ) -> Trace:
        """Replaces the markers. `varying` has the tensors that can change in a run."""
        trace, markers = draft.trace, draft.markers()
        inputs = trace.named_inputs()
        fields = {node for (kind, _), node in inputs.items() if kind == "field"}
        fixed = {
            node
            for (kind, name), node in inputs.items()
            if kind == "tensor" and name not in varying
        }
        open_markers, drawn = {}, set()
        for node, question in markers:
            sources = ancestors([node])
            is_random = any(one.target is torch.ops.lockstep.draw.default for one in sources)
            if is_random or any(one.op == "placeholder" for one in sources - fixed):
                open_markers[node] = question
            if is_random and not sources & fields:
                drawn.add(question)
        new = [one for one in dict.fromkeys(open_markers.values()) if one not in self._is_asserted]
        if new:
            self._is_asserted |= _Trial(draft, retrace, self.stored).judge(new, drawn)
        for node in set(assertions_in(trace)) - {node for node, _ in markers}:
            node.update_arg(1, f"the check at {file_line(line_of(node))} ({node.args[1]})")
        graph = trace.module.graph
        for node in graph.find_nodes(op="call_function", target=aten._assert_async.default):
            with graph.inserting_before(node):
                message = f"the check at {file_line(line_of(node))}"
                graph.call_function(
                    aten._assert_async.msg, (node.args[0], message)
                ).meta = node.meta
            graph.erase_node(node)
        for node, question in markers:
            if node in open_markers and self._is_asserted[question]:
                _assert_answer(node, question)
            else:
                graph.erase_node(node)
        graph.eliminate_dead_code()
        trace.module.recompile()
        return trace


def _assert_answer(marker: fx.Node, question: Question) -> None:
    condition = marker.args[0]
    if not question.answer:
        condition = insert(marker, torch.logical_not, condition)
    marker.args = (condition, _claim(question))


class _Trial:
    def __init__(
        self, draft: Draft, retrace: Callable[[Alteration], Draft], stored: set[str]
    ) -> None:
        self._draft = draft
        self._computation = draft.computation()
        self._retrace = retrace
        self._stored = stored
        self._counts = Counter(question.site for question in draft.questions)
        self._asked_more = False

    def judge(self, questions: list[Question], drawn: Collection[Question]) -> dict[Question, bool]:
        """Which become assertions. `drawn` are those that a random number alone decides."""
        verdicts = {one: self._is_check(one, one in drawn) for one in questions if _is_truth(one)}
        # `a, b = bool(x), bool(y)` and then `if a and b:` shows only when both change.
        harmless = [question for question, is_check in verdicts.items() if not is_check]
        if len(harmless) > 1 and self._flip(harmless) == _Outcome.DIFFERS:
            raise _branch_error(harmless[0])
        numbers = [question for question in questions if not _is_truth(question)]
        if numbers and self._vary(numbers) != {_Outcome.SAME}:
            for question in numbers:
                outcomes = self._vary([question])
                if _Outcome.DIFFERS in outcomes or _Outcome.SAME not in outcomes:
                    raise ExportError(
                        f"{at(line_in(question.stack))}this reads a tensor's value into Python, as "
                        "item() and numpy() do, and the computation depends on it. A graph would "
                        "keep the example's value. Compute with the tensor itself"
                    )
        return verdicts | dict.fromkeys(numbers, False)

    def _is_check(self, question: Question, is_drawn: bool) -> bool:
        outcome = self._flip([question])
        if outcome == _Outcome.SAME and self._asked_more:  # as in `if a and b:`
            outcome = self._flip([question], and_new_ones=True)
        # A library's shortcut cannot be edited, and the graph is right while the answer holds.
        is_users = not question.stack or author_of(question.stack[0][0]) == Author.USER
        if outcome == _Outcome.DIFFERS and (is_users or is_drawn):
            raise _branch_error(question)
        return outcome != _Outcome.SAME

    def _outcome(self, alter: Alteration, is_excused: Callable[[Exception], bool]) -> _Outcome:
        try:
            other = self._retrace(alter)
        except Exception as error:
            return _Outcome.RAISES if is_excused(error) else _Outcome.DIFFERS
        self._asked_more = any(one.site not in self._counts for one in other.questions)
        before = self._draft.attributes
        self._stored |= {path for path, now in other.attributes.items() if before.get(path) != now}
        is_same = first_difference(self._computation, other.computation()) is None
        return _Outcome.SAME if is_same else _Outcome.DIFFERS

    def _flip(self, questions: Collection[Question], and_new_ones: bool = False) -> _Outcome:
        flips: Counter[Any] = Counter()

        def alter(question: Question, value: Tensor) -> Tensor:
            is_new = and_new_ones and question.site not in self._counts and _is_truth(question)
            flips[question.site] += 1
            # The limit lets a `while` loop end.
            is_due = flips[question.site] <= max(1, self._counts[question.site])
            return ~value if is_due and (is_new or question in questions) else value

        return self._outcome(alter, is_deliberate)

    def _vary(self, questions: Collection[Question]) -> set[_Outcome]:
        def is_excused(error: Exception) -> bool:  # logging can fail too, as math.exp(1e30) does
            return isinstance(error, ArithmeticError | ValueError) or is_deliberate(error)

        outcomes = set()
        for variant in range(5):

            def alter(question: Question, value: Tensor, variant: int = variant) -> Tensor:
                return _other_numbers(value, variant) if question in questions else value

            outcomes.add(self._outcome(alter, is_excused))
            if _Outcome.DIFFERS in outcomes:
                break
        return outcomes


def _is_truth(question: Question) -> bool:
    return question.answer is not None


def _branch_error(question: Question) -> ExportError:
    return ExportError(
        f"{at(line_in(question.stack))}the model branches on a tensor's value, but a graph keeps "
        "only one side. Compute both sides and choose with torch.where(). If this initialises the "
        "model, call the model once before exporting it"
    )
