"""Traces one step of a model, with its backward pass."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.modules.batchnorm import _NormBase

from .branches import Branches, Draft
from .errors import ExportError
from .graphs import Mode, Trace, functional_graph, keep_outputs
from .origins import at, line_of, line_of_error
from .questions import Alteration, Questions
from .results import drop_unchanged_writes, select_results
from .snapshots import PythonState, preserved, storage_id
from .stepping import Batch, Label, Results, run_step, state_of, take_step

__all__ = [
    "Batch",
    "Label",
    "Mode",
    "StepTracer",
    "Trace",
    "functional_graph",
    "keep_outputs",
    "run_step",
    "state_of",
    "trace_step",
]


def _is_watched(module: nn.Module) -> bool:
    is_leaf = all(name == "parametrizations" for name, _ in module.named_children())
    is_trained = any(parameter.requires_grad for parameter in module.parameters())
    return is_leaf and is_trained and not isinstance(module, _NormBase)


@contextmanager
def _watching(names: Mapping[int, str]) -> Iterator[Results]:
    """Collects the first output of each of these modules, which are given by id()."""
    watched: Results = {}

    def note(module: nn.Module, args: Any, output: Any) -> None:
        value = output[0] if isinstance(output, tuple) and output else output
        label = "watched", names.get(id(module), "")
        is_new = label[1] and label not in watched and isinstance(value, Tensor)
        if is_new and value.is_floating_point() and not torch._C._are_functorch_transforms_active():
            watched[label] = value.detach().clone()  # an in-place activation may follow

    with nn.modules.module.register_module_forward_hook(note):
        yield watched


class StepTracer:
    """Traces a model at any size. The model must already be in training or evaluation mode."""

    def __init__(
        self, model: nn.Module, state: Batch, training: bool, written: Collection[str] = ()
    ) -> None:
        """`written` has the buffers that training writes, which an evaluation cannot see."""
        self._model = model
        self._state = state
        self._training = training
        self._varying = {*written, *dict(model.named_parameters())}
        self._names = {id(module): name for name, module in model.named_modules()}
        watched = filter(_is_watched, model.modules() if training else ())
        self._watched = {id(module): self._names[id(module)] for module in watched}
        self.branches = Branches()

    def trace(self, batch: Batch) -> Trace:
        """It has all the step's results; select_results() picks those of a mode."""
        with torch.random.fork_rng(devices=[]):
            try:
                draft = self._draft(batch, None)
            except ExportError:
                raise
            except Exception as error:
                raise _untraceable(error) from error
            written = {name for kind, name in draft.trace.outputs if kind == "writes"}
            trace = self.branches.settle(
                draft, partial(self._draft, batch), self._varying | written
            )
        self._check_values(trace)
        return trace

    def _draft(self, batch: Batch, alter: Alteration | None) -> Draft:
        inputs = {("tensor", name): value for name, value in self._state.items()}
        inputs |= {("field", name): value for name, value in batch.items()}
        if self._training:
            inputs["seed", "seed"] = torch.ones(())
        questions = Questions(list(inputs.values()), alter)
        labels: list[Label] = []
        rows = len(next(iter(batch.values())))

        def step(*values: Tensor) -> list[Tensor]:
            given = dict(zip(inputs, values, strict=True))
            state = {name: given["tensor", name] for name in self._state}
            fields = {name: given["field", name] for name in batch}
            with questions.answered(), _watching(self._watched) as watched:
                found = take_step(self._model, held, state, fields, given.get(("seed", "seed")))
            found |= watched
            labels[:] = found
            return list(found.values())

        with preserved(self._model) as held:
            module = functional_graph(step, list(inputs.values()), self._names, rows)
            after = PythonState(self._model).places if questions.asked else {}
        numbers = {path: one.value for path, one in after.items() if _is_number(one.value)}
        trace = Trace(module, list(inputs), labels, "train" if self._training else "evaluate", rows)
        return Draft(drop_unchanged_writes(trace), questions.asked, numbers)

    def _check_values(self, trace: Trace) -> None:
        owners = {storage_id(value): name for name, value in state_of(self._model).items()}
        for node in trace.module.graph.find_nodes(op="get_attr"):
            value = getattr(trace.module, node.target)
            if value.layout != torch.strided:
                raise ExportError(
                    f"{at(line_of(node))}sparse tensors are not supported. Use to_dense(), or "
                    "index_add() over the entries"
                )
            if value.numel() and storage_id(value) in owners:
                raise ExportError(
                    f"{at(line_of(node))}this reads a view of {owners[storage_id(value)]} that was "
                    "made before the step, and that would not follow its training. Make the view "
                    "in forward()"
                )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _untraceable(error: Exception) -> ExportError:
    place = at(line_of_error(error))
    if isinstance(error, GuardOnDataDependentSymNode):
        return ExportError(
            f"{place}this needs, as a Python number, a size that depends on the data. Count with "
            "the tensor mask.sum() instead of len(), and do not branch on whether a selection is "
            "empty"
        )
    first_line = str(error).partition("\n")[0]
    return ExportError(f"{place}this cannot be traced: {type(error).__name__}: {first_line}")


def trace_step(model: nn.Module, batch: Batch, mode: Mode) -> Trace:
    """The model must already be in training or evaluation mode."""
    trace = StepTracer(model, state_of(model), mode == "train").trace(batch)
    return select_results([trace], mode)[0]
