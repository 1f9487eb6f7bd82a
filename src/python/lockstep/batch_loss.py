"""Splits a model with a loss of the whole batch into the two steps that the binary runs.

The tower runs on a grain. Its fields include the gradients of its outputs, and its loss is their
product with the outputs, so its backward pass is the grain's part of the whole one. The head runs
on the outputs of the whole batch, and gives those gradients.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .errors import ExportError
from .examples import Example, in_mode
from .loss_state import LOSS_PREFIX, BatchLoss, state_of_loss
from .stepping import Batch, named_entries, run_step
from .wrapping import Wrapper

# It sets an output's field apart from the data's.
OUTPUT_PREFIX = "output/"
DEFAULT_MAX_BATCH = 4096


class WithBatchLoss(Wrapper):
    """batch_loss(**model(**batch)), with the tensors of both."""

    def __init__(self, model: nn.Module, batch_loss: BatchLoss) -> None:
        super().__init__(model)
        own = state_of_loss(model, batch_loss)
        if own is not None and hasattr(model, LOSS_PREFIX):
            raise ExportError(f"the loss's tensors are named {LOSS_PREFIX}.*, as are the model's")
        modules = model._modules | ({} if own is None else {LOSS_PREFIX: own})
        self.__dict__.update(_modules=modules, _loss=batch_loss, _own=own)

    def train(self, mode: bool = True) -> "WithBatchLoss":
        super().train(mode)
        if self._own is not None:
            self._own.train(mode)
        return self

    def outputs(self, batch: Batch) -> dict[str, Tensor]:
        output = self._wrapped(**batch)
        entries = {k: x for k, x in (named_entries(output) or {}).items() if x is not None}
        if not entries or not all(isinstance(x, Tensor) for x in entries.values()):
            raise ExportError(
                f"the model returns a {type(output).__name__}, but batch_loss= needs a dict of "
                "tensors, named as the loss's arguments"
            )
        return entries

    def forward(self, /, **batch: Tensor) -> Any:
        return self._loss(**self.outputs(batch))


class _Part(Wrapper):
    _wrapped: WithBatchLoss

    def __init__(self, whole: WithBatchLoss, shared: Mapping[str, bool]) -> None:
        """`shared` says of each output whether it is one value for all samples."""
        super().__init__(whole)
        self.__dict__.update(_shared=shared)


class _Probe(_Part):
    def forward(self, /, **batch: Tensor) -> dict[str, Tensor]:
        outputs = self._wrapped.outputs(batch)
        return {OUTPUT_PREFIX + k: x for k, x in outputs.items()} | {"loss": torch.zeros(())}


class _Tower(_Part):
    def forward(self, /, **fields: Tensor) -> dict[str, Tensor]:
        batch = {name: x for name, x in fields.items() if not name.startswith(OUTPUT_PREFIX)}
        rows = len(next(iter(batch.values())))
        outputs = self._wrapped.outputs(batch)
        if outputs.keys() != self._shared.keys():
            raise ExportError(
                f"the model returns {list(self._shared)} in evaluation mode, but {list(outputs)} "
                "in training mode. Return the same in both"
            )
        results = {}
        for name, value in outputs.items():
            if not self._shared[name] and (value.dim() == 0 or len(value) != rows):
                raise ValueError(f"{name} has no row for each sample")
            results[OUTPUT_PREFIX + name] = (
                value.expand(rows, *value.shape) if self._shared[name] else value
            )
        terms = [(x * fields[name]).sum() for name, x in results.items() if name in fields]
        return results | {"loss": sum(terms[1:], terms[0])}


class _Head(_Part):
    differentiated_fields: list[str]  # take_step() returns their gradients

    def forward(self, /, **fields: Tensor) -> Any:
        outputs = {name: fields[OUTPUT_PREFIX + name].clone() for name in self._shared}
        result = self._wrapped._loss(
            **{name: x[0] if self._shared[name] else x for name, x in outputs.items()}
        )
        entries = named_entries(result)
        if entries is None:
            return result
        return {k: x for k, x in entries.items() if k == "loss" or getattr(x, "ndim", 1) == 0}


@dataclass
class Parts:
    tower: Example
    head: Example  # its batch has the outputs


def _probe(example: Example, batch: Batch) -> dict[str, Tensor]:
    assert isinstance(example.model, WithBatchLoss)
    probe = _Probe(example.model, {})
    with in_mode(probe, training=False):
        found = run_step(probe, example.state, batch, None)
    labels = [label for label in found if label[0] in ("outputs", "metrics")]
    return {label[1].removeprefix(OUTPUT_PREFIX): found[label] for label in labels}


def _is_shared(name: str, of_two: Tensor, of_three: Tensor) -> bool:
    """Such as CLIP's temperature. The two values are from different samples."""
    if of_two.is_complex():
        raise ExportError(f"the output {name} is complex. Return torch.view_as_real() of it")
    if of_two.dim() > 0 and (2, *of_three.shape[1:]) == of_two.shape and len(of_three) == 3:
        return False
    if not torch.equal(of_two, of_three):
        raise ExportError(
            f"the output {name} has no row for each sample, yet depends on the samples. Return a "
            "value for each, and reduce them in batch_loss"
        )
    return True


def split(example: Example) -> Parts:
    whole = example.model
    assert isinstance(whole, WithBatchLoss)
    two, three = _probe(example, example.first_rows(2)), _probe(example, example.other_rows(3))
    shared = {name: _is_shared(name, two[name], three[name]) for name in two}
    rows = max(2, min(example.size, 8))
    outputs = {
        OUTPUT_PREFIX + name: x.expand(rows, *x.shape).clone() if shared[name] else x
        for name, x in _probe(example, example.first_rows(rows)).items()
    }
    generator = torch.Generator().manual_seed(0)
    gradients = {
        name: torch.randn((example.size, *x.shape[1:]), generator=generator).to(x.dtype)
        for name, x in outputs.items()
        if x.is_floating_point()
    }
    if not gradients:
        raise ExportError("the model returns no floats, so batch_loss cannot train it")
    head = _Head(whole, shared)
    head.differentiated_fields = list(gradients)
    tower = _Tower(whole, shared)
    return Parts(
        Example(tower, example.state, {**example.batch, **gradients}, part="tower"),
        Example(head, example.state, outputs, part="head"),
    )
