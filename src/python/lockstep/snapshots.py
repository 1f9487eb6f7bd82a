"""Records what a step can change outside its graph, to compare it and to undo it."""

import dataclasses
import operator
import random
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .origins import Author, author_of

# Larger containers and arrays are taken for data, and their items are not looked at.
_MAX_ITEMS = 10_000
_PLAIN = (bool, int, float, complex, str, bytes, np.generic, Tensor)


def is_same(a: Any, b: Any) -> bool:
    """For the values of a PythonState. NaN equals NaN."""
    if a is b:
        return True
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        is_alike = isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape
        return is_alike and bool(((a == b) | ((a != a) & (b != b))).all())
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        x, y = np.asarray(a), np.asarray(b)
        return bool(x.shape == y.shape and x.tobytes() == y.tobytes())
    return bool(a == b or (a != a and b != b))


@cache
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(one) for one in code.co_consts if isinstance(one, CodeType))
    return frozenset(code.co_names).union(*inner)


def _is_users(kind: type) -> bool:
    """By its methods, since a notebook's class has no file."""
    methods = (one for one in vars(kind).values() if isinstance(one, FunctionType))
    files = (method.__code__.co_filename for method in methods)
    return any(file != "<string>" and author_of(file) == Author.USER for file in files)


def _generator_access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, partial(setattr, bits, "state")
    return None


def _comparable(state: Any) -> tuple[Any, ...]:
    return tuple(x.tobytes() if isinstance(x, np.ndarray) else x for x in tree_leaves(state))


def _restore_dict(target: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key in target.keys() - saved.keys():
        del target[key]
    for key, value in saved.items():
        if key not in target or target[key] is not value:
            target[key] = value


def _restore_items(target: Any, saved: list[Any]) -> None:
    if len(target) != len(saved) or any(map(operator.is_not, target, saved)):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(saved)


@dataclasses.dataclass
class Place:
    value: Any
    read: Callable[[], Any]
    write: Callable[[Any], Any] | None = None


class PythonState:
    """A model's attributes, the variables that its own code names, and the random generators.

    A place has a path such as "model.encoder.history[3]". Tensors are held, not copied.
    """

    def __init__(self, model: nn.Module) -> None:
        self.places: dict[str, Place] = {}
        self.generators: set[str] = set()
        self.codes: set[CodeType] = set()  # of the user's own functions
        self._undo: list[Callable[[], Any]] = []
        self._seen: set[int] = set()
        self._add_generator("Python's random", random.getstate, random.setstate)
        self._add_generator("numpy.random", np.random.get_state, np.random.set_state)
        self._visit("model", lambda: model)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def value(self, path: str) -> Any:
        return self.places[path].value if path in self.places else None

    def tensors(self) -> dict[str, Tensor]:
        values = ((path, place.value) for path, place in self.places.items())
        return {path: value for path, value in values if isinstance(value, Tensor)}

    def differences(self, other: "PythonState") -> list[str]:
        paths = self.places | other.places
        return [path for path in paths if not is_same(self.value(path), other.value(path))]

    def _add_generator(self, path: str, get: Callable[[], Any], put: Callable[[Any], Any]) -> None:
        self.generators.add(path)
        self.places[path] = Place(_comparable(get()), lambda: _comparable(get()))
        self._undo.append(partial(put, get()))

    def _visit(self, path: str, read: Callable[[], Any], write: Any = None) -> None:
        value = read()
        if isinstance(value, _PLAIN):
            self.places[path] = Place(value, read, write)
        elif value is not None and id(value) not in self._seen:
            self._seen.add(id(value))
            if isinstance(value, np.ndarray):
                if value.size <= _MAX_ITEMS and value.flags.writeable:
                    self.places[path] = Place(value.copy(), read, write)
                    self._undo.append(partial(np.copyto, value, value.copy()))
            elif isinstance(value, dict):
                self._visit_dict(path, value)
            elif isinstance(value, list | tuple | deque | set):
                self._visit_items(path, value)
            else:
                self._visit_object(path, value)

    def _visit_dict(self, path: str, target: dict[Any, Any]) -> None:
        self._undo.append(partial(_restore_dict, target, dict(target)))
        for key in target if len(target) <= _MAX_ITEMS else ():
            inner = path if key in ("_modules", "_parameters", "_buffers") else f"{path}.{key}"
            self._visit(inner, partial(target.get, key), partial(operator.setitem, target, key))

    def _visit_items(self, path: str, target: Any) -> None:
        self.places[path] = Place(len(target), target.__len__)
        if not isinstance(target, tuple):
            self._undo.append(partial(_restore_items, target, list(target)))
        if not isinstance(target, set) and len(target) <= _MAX_ITEMS:
            for i in range(len(target)):
                write = None if isinstance(target, tuple) else partial(operator.setitem, target, i)
                self._visit(f"{path}[{i}]", partial(operator.getitem, target, i), write)

    def _visit_variable(self, path: str, read: Any, write: Any) -> None:
        self._undo.append(partial(write, read()))
        self._visit(path, read, write)

    def _visit_object(self, path: str, value: Any) -> None:
        if access := _generator_access(value):
            self._add_generator(path, *access)
        elif isinstance(value, MethodType | staticmethod | classmethod):
            self._visit(path, lambda: value.__func__)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif hasattr(value, "__dict__") and (
            isinstance(value, nn.Module | SimpleNamespace | Namespace)
            or dataclasses.is_dataclass(value)
            or _is_users(type(value))
        ):
            self._visit_dict(path, vars(value))
            self._visit(path, partial(type, value))

    def _visit_class(self, kind: type) -> None:
        for base in filter(_is_users, kind.__mro__):
            for name in vars(base):
                if name == "__call__" or not name.startswith(("__", "_abc")):
                    path, read = f"{base.__name__}.{name}", partial(vars(base).get, name)
                    if isinstance(read(), _PLAIN):
                        self._visit_variable(path, read, partial(setattr, base, name))
                    else:
                        self._visit(path, read)

    def _visit_function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            read = partial(getattr, cell, "cell_contents")
            with suppress(ValueError):  # the variable has no value yet
                if author_of(code.co_filename) == Author.USER:
                    self._visit_variable(name, read, partial(setattr, cell, "cell_contents"))
                elif isinstance(read(), FunctionType):  # a decorator's
                    self._visit(name, read)
        if author_of(code.co_filename) == Author.USER:
            self.codes.add(code)
            for name in sorted(_names_in(code) & scope.keys()):
                write = partial(operator.setitem, scope, name)
                self._visit_variable(name, partial(scope.get, name), write)


@contextmanager
def preserved(model: nn.Module) -> Iterator[PythonState]:
    before = PythonState(model)
    try:
        yield before
    finally:
        before.restore()


def storage_id(value: Tensor) -> int:
    return int(value.untyped_storage()._cdata) if value.layout == torch.strided else 0


@cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    """Some batch norms' schemas hide that they write the running statistics."""
    return [
        (i, one.name)
        for i, one in enumerate(op._schema.arguments)
        if (one.alias_info and one.alias_info.is_write) or one.name.startswith("running_")
    ]


class WriteLog(TorchDispatchMode):
    """Saves each tensor that existed before, just ahead of the first op that writes it.

    So a step can run on the model's own weights, and only those that it changes are copied.
    """

    def __init__(self, on_write: Callable[[Tensor], None] | None = None) -> None:
        super().__init__()
        self._on_write = on_write
        self._saved: dict[int, tuple[Any, Any]] = {}
        self._created: set[int] = {0}

    def has_written(self, value: Tensor) -> bool:
        return storage_id(value) in self._saved

    def undo(self) -> None:
        for storage, old in self._saved.values():
            if storage.nbytes() != old.nbytes():
                storage.resize_(old.nbytes())
            storage.copy_(old)
        self._saved.clear()

    def _save(self, value: Tensor) -> None:
        key = storage_id(value)
        if key not in self._created and key not in self._saved:
            if self._on_write is not None:
                self._on_write(value)
            self._saved[key] = value.untyped_storage(), value.untyped_storage().clone()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for i, name in _written_arguments(func):
            for value in tree_leaves(args[i] if i < len(args) else kwargs.get(name)):
                if isinstance(value, Tensor):
                    self._save(value)
        result = func(*args, **kwargs)
        results = result if isinstance(result, tuple) else (result,)
        given = {storage_id(one) for one in args if isinstance(one, Tensor)}
        self._created |= {storage_id(one) for one in results if isinstance(one, Tensor)} - given
        return result
