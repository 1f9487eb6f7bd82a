"""Refuses a model whose steps depend on anything but their tensors and PyTorch's generator."""

import math
import sys
from collections.abc import Collection
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .comparing import digest, first_mismatch
from .editing import by_name
from .errors import ExportError
from .examples import Example
from .origins import Author, at, author_of, call_stack, here, is_deliberate, line_in
from .snapshots import PythonState, is_same, preserved, storage_id
from .stepping import Batch, Results, eager_step, state_of

_SEED = 0x10C557E9
# Steps on the same inputs run the same kernels, so hardly any rounding separates them.
_TOLERANCE = 1e-6


class _OwnGenerators(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags:
            generator = by_name(func, args, kwargs).get("generator")
            is_given = generator is not None and generator.initial_seed() != _SEED
            if is_given or torch.initial_seed() != _SEED:
                raise ExportError(
                    f"{here()}this draws from a torch.Generator of its own, or after "
                    "manual_seed(), but a run's random numbers all follow from its --seed. Draw "
                    "from the default generator, or keep fixed numbers in a buffer"
                )
        return func(*args, **kwargs)


def _attribute(path: str) -> str:
    """A list counts as one value."""
    return path.partition("[")[0]


def _named(path: str) -> str:
    return _attribute(path).replace("._wrapped.", ".")


def _poisoned(value: Any, number: float) -> Any:
    if isinstance(value, bool):
        return not value
    whole = 1 if math.isnan(number) else int(math.copysign(100, number))
    if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
        return torch.tensor(number).to(value.dtype).expand(value.shape)
    if isinstance(value, Tensor):
        return ~value if value.dtype == torch.bool else value + whole
    if isinstance(value, int | np.integer):
        return value + whole
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return np.full_like(value, number)
    return number if isinstance(value, float | np.floating) else value


class StateCheck:
    """Eager steps of a model that is already in training or evaluation mode."""

    def __init__(self, example: Example, training: bool, rows: int) -> None:
        self._example = example
        self._training = training
        self._rows = rows
        self._first = example.state, example.first_rows(rows)
        self._stored: set[str] = set()  # attributes that take their values from the data
        self._first_changes: list[str] = []

    def _second(self) -> tuple[Batch, Batch]:
        """An evaluation may cache what it computes from the weights."""
        state = self._example.perturbed_state() if self._training else self._example.state
        return state, self._example.other_rows(self._rows)

    def _step(self, inputs: tuple[Batch, Batch]) -> Results:
        model = self._example.model
        held = PythonState(model)
        paths = {storage_id(value): path for path, value in held.tensors().items()}
        registered = {
            storage_id(value) for value in (*state_of(model).values(), *inputs[0].values())
        }

        def check_write(value: Tensor) -> None:
            if storage_id(value) in paths.keys() - registered:
                raise ExportError(
                    f"{here()}this changes {_named(paths[storage_id(value)])}, which is neither a "
                    "parameter nor a buffer, so no run would keep it. Use register_buffer()"
                )

        torch.default_generator.manual_seed(_SEED)
        seed = self._example.seed(self._training)
        with self._example.at_size(self._rows), _OwnGenerators():
            return eager_step(model, held, *inputs, seed, digest, check_write)

    def _line_that_changes(self, path: str) -> str:
        """Runs one more step, line by line."""
        with preserved(self._example.model) as before:
            place = before.places.get(path)
            last, found = "", None

            def follow(frame: FrameType, event: str, argument: Any) -> Any:
                nonlocal last, found
                if found is not None or author_of(frame.f_code.co_filename) > Author.LIBRARY:
                    return None
                if place is not None and _has_changed(place.value, place.read()):
                    found = last
                last = line_in(call_stack())
                return follow

            previous = sys.gettrace()
            sys.settrace(follow)
            try:
                self._step(self._first)
            finally:
                sys.settrace(previous)
        return found or ""

    def refuse_draws_and_counters(self) -> None:
        """An error of the model's own passes through."""
        model = self._example.model
        with preserved(model) as fresh:
            self._step(self._first)
            once = PythonState(model)
            self._first_changes = fresh.differences(once)
            for path in filter(fresh.generators.__contains__, self._first_changes):
                raise ExportError(
                    f"{at(self._line_that_changes(path))}this draws from {_named(path)}, and a "
                    "graph would repeat one draw for ever. Use torch.rand() and its kin, and "
                    "torch.where() instead of a branch"
                )
            if not self._first_changes:
                return
            self._step(self._first)
            twice = PythonState(model)
            once.restore()
            self._step(self._second())
            self._stored = set(map(_attribute, twice.differences(PythonState(model))))
            for path in once.differences(twice):
                if _attribute(path) not in self._stored:
                    raise ExportError(
                        f"{at(self._line_that_changes(path))}each step changes {_named(path)}, "
                        "but no Python runs during training. Keep it in a buffer and compute with "
                        "tensors, or remove it"
                    )

    def refuse_carried_values(self, also_stored: Collection[str]) -> None:
        """A step may store values in attributes, as long as no later step computes with them."""
        stored = self._stored | set(map(_attribute, also_stored))
        if not stored and not self._first_changes:
            return
        model, second = self._example.model, self._second()
        with preserved(model) as fresh:
            expected = self._step(second)
            fresh.restore()
            self._step(self._first)
            once = PythonState(model)

            def differs(attributes: Collection[str], number: float) -> bool:
                once.restore()
                for path, place in once.places.items():
                    if _attribute(path) in attributes and place.write is not None:
                        place.write(_poisoned(place.value, number))
                try:
                    return first_mismatch(self._step(second), expected, _TOLERANCE) is not None
                except Exception as error:
                    # Logging can fail on such numbers too, as int(math.nan) does.
                    return is_deliberate(error) or not isinstance(
                        error, ArithmeticError | ValueError
                    )

            numbers = (math.nan, -1e30, 1e30) if stored else (math.nan,)
            number = next((number for number in numbers if differs(stored, number)), None)
            if number is None:
                return
            suspects = [] if differs((), number) else sorted(stored)
            carried = [name for name in suspects if differs({name}, number)]
            path = [*carried, *sorted(stored), *self._first_changes][0]
            fresh.restore()
            raise ExportError(
                f"{at(self._line_that_changes(path))}one step leaves a value in {_named(path)} "
                "that changes the next, but no Python runs during training. Keep it in a buffer. "
                "If this initialises the model, call the model once before exporting it"
            )


def _has_changed(old: Any, new: Any) -> bool:
    """Runs no op, as it is called in the middle of a step."""
    if isinstance(old, Tensor) or isinstance(new, Tensor):
        return old is not new
    return not is_same(old, new)
