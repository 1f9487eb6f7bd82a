"""Finds the tensors that a loss of the whole batch has of its own."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

BatchLoss = Callable[..., Any]

# Those tensors are named batch_loss.NAME in a run.
LOSS_PREFIX = "batch_loss"


def _named_values(function: Any) -> Iterator[tuple[str, Any]]:
    """What a function's own code names, or a partial() has bound."""
    if isinstance(function, functools.partial):
        yield from function.keywords.items()
        yield from ((f"argument_{i}", x) for i, x in enumerate(function.args))
        yield from _named_values(function.func)
    elif inspect.isfunction(function):
        found = inspect.getclosurevars(function)
        yield from sorted({**found.globals, **found.nonlocals}.items())


def state_of_loss(model: nn.Module, batch_loss: BatchLoss) -> nn.Module | None:
    """A module with the loss's tensors. None if it has only the model's, or none at all."""
    known = {id(x) for x in (*model.modules(), *model.parameters())}

    def is_own(value: Any) -> bool:
        if isinstance(value, nn.Module):
            return any(id(x) not in known for x in value.parameters())
        return isinstance(value, nn.Parameter) and id(value) not in known

    owner = getattr(batch_loss, "__self__", batch_loss)
    if isinstance(owner, nn.Module):
        return owner if is_own(owner) else None
    holder = nn.Module()
    for name, value in _named_values(batch_loss):
        if is_own(value):
            setattr(holder, name, value)
    return holder if is_own(holder) else None
