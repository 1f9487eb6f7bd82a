"""Turns export()'s arguments into a module that returns its loss, and a batch of CPU tensors."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch.nn.parameter import is_lazy

from .errors import ExportError
from .stepping import Batch, named_entries, state_of

Loss = Callable[[Any, Any], Tensor]


def _accuracy(scores: Tensor, labels: Tensor, ignored: int) -> Tensor | None:
    """None unless these are class scores and integer labels."""
    is_integer = not (labels.is_floating_point() or labels.is_complex())
    if not is_integer or not scores.is_floating_point() or scores.dim() != labels.dim() + 1:
        return None
    for axis in (1, scores.dim() - 1):
        classes = scores.shape[axis]
        if classes > 1 and scores.shape[:axis] + scores.shape[axis + 1 :] == labels.shape:
            labels = labels.long()
            is_valid = (labels >= 0) & (labels < classes) & (labels != ignored)
            is_right = (scores.argmax(axis) == labels) & is_valid
            return is_right.sum() / is_valid.sum()
    return None


class Wrapper(nn.Module):
    """It shares the model's tables, so the tensors keep their names."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules", "training")
        self.__dict__.update({name: vars(model)[name] for name in shared})
        self.__dict__.update(_wrapped=model)

    def train(self, mode: bool = True) -> "Wrapper":
        self.training = mode
        self._wrapped.train(mode)
        return self


class _TakesDict(Wrapper):
    def forward(self, /, **batch: Tensor) -> Any:
        return self._wrapped(batch)


class Supervised(Wrapper):
    """loss(model(x), y)"""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__(model)
        self.__dict__.update(_loss=loss)

    def forward(self, y: Tensor, **inputs: Tensor) -> dict[str, Any]:
        output = self._wrapped(inputs["x"]) if list(inputs) == ["x"] else self._wrapped(**inputs)
        entries = named_entries(output)
        if entries is None:
            entries = {"prediction": output[0] if isinstance(output, tuple | list) else output}
        results = {**entries, "loss": self._loss(output, y)}
        scores = results.get("logits", results.get("prediction"))
        if isinstance(scores, Tensor) and "accuracy" not in results:
            results["accuracy"] = _accuracy(scores, y, getattr(self._loss, "ignore_index", -100))
        return results


def _unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, OptimizedModule):
        return _unwrapped(model._orig_mod)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ExportError(f"the model is a {type(model).__name__}, but must be a plain nn.Module")
    return model


def _as_field(name: str, value: Any) -> Tensor:
    try:
        tensor = (
            value if isinstance(value, Tensor) else torch.from_numpy(np.array(value, order="C"))
        )
    except (TypeError, ValueError) as error:
        raise ExportError(
            f"the batch's {name} is a {type(value).__name__} that makes no array of numbers. Give "
            "a tensor or a NumPy array, with sequences padded to one length"
        ) from error
    if tensor.dim() == 0 or len(tensor) == 0 or tensor.layout != torch.strided:
        raise ExportError(f"the batch's {name} must be a dense array with a row for each sample")
    return tensor.detach().cpu()


def _as_batch(batch: Any) -> dict[str, Tensor]:
    if not isinstance(batch, Mapping):
        raise ExportError(
            f"the batch is a {type(batch).__name__}. Give a dict for model(**batch), or call "
            "lockstep.export(model, x, path, loss=f, targets=y)"
        )
    fields = {name: _as_field(name, value) for name, value in batch.items() if value is not None}
    rows = {name: len(value) for name, value in fields.items()}
    if len(set(rows.values())) != 1:
        raise ExportError(
            f"the batch needs fields with one row for each sample, but their rows are {rows}"
        )
    return fields


def _taking_fields(model: nn.Module, fields: Batch) -> nn.Module:
    signature = inspect.signature(model.forward)
    try:
        signature.bind(**fields)
    except TypeError as error:
        if list(signature.parameters) in (["batch"], ["data"], ["sample"]):
            return _TakesDict(model)
        raise ExportError(
            f"the batch's fields {list(fields)} do not fit the arguments of "
            f"{type(model).__name__}.forward(), {list(signature.parameters)}: {error}. Name the "
            "fields after the arguments, or call lockstep.export(model, x, path, loss=f, targets=y)"
        ) from None
    return model


def _initialise_lazy_modules(model: nn.Module, batch: Batch) -> None:
    """By a first call, as PyTorch does. In evaluation mode, so that no statistics move."""
    tensors = state_of(model).values()
    if not any(map(is_lazy, tensors)):
        return
    device = next(iter(tensors)).device
    modes = {module: module.training for module in model.modules()}
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            model.eval()(**{name: value.to(device, copy=True) for name, value in batch.items()})
    finally:
        model.train(modes[model])
        for module, training in modes.items():
            module.training = training
    if lazy := [name for name, value in state_of(model).items() if is_lazy(value)]:
        raise ExportError(
            f"{lazy[0]} is not initialised; call its lazy module once before export()"
        )


def wrapped(
    model: nn.Module, batch: Any, loss: Loss | None = None, targets: Any = None
) -> tuple[nn.Module, dict[str, Tensor]]:
    """A module and a batch such that module(**batch) is the loss, or a dict with "loss".

    The module has the model's own tensors, without the wrappers of DDP and torch.compile().
    """
    module = _unwrapped(model)
    if (loss is None) != (targets is None):
        raise ExportError("give both loss= and targets=, or neither")
    if loss is not None:
        inputs = batch if isinstance(batch, Mapping) else {"x": batch}
        if "y" in inputs:
            raise ExportError("the targets become the field y, so no input can have that name")
        module, batch = Supervised(module, loss), {**inputs, "y": targets}
    fields = _as_batch(batch)
    module = _taking_fields(module, fields)
    _initialise_lazy_modules(module, fields)
    return module, fields
