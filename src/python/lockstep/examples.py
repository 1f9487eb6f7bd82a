"""The rows and weights on which a model is traced and checked."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from .errors import ExportError
from .snapshots import WriteLog, preserved
from .stepping import Batch, KeptFirstAxis

# How many weights are perturbed at most, since each is a copy.
_MAX_PERTURBED = 2**22


@dataclass
class Example:
    model: nn.Module
    state: Batch  # on the CPU
    batch: Batch
    keeps_first_axis: bool = False  # see KeptFirstAxis
    part: Literal["whole", "tower", "head"] = "whole"  # see batch_loss.py

    @property
    def size(self) -> int:
        return len(next(iter(self.batch.values())))

    def first_rows(self, rows: int) -> Batch:
        """The example's rows are repeated as needed."""
        return {name: value[torch.arange(rows) % self.size] for name, value in self.batch.items()}

    def other_rows(self, rows: int) -> Batch:
        places = (-1 - torch.arange(rows)) % self.size
        return {name: value[places] for name, value in self.batch.items()}

    def perturbed_state(self) -> Batch:
        """The smallest trained tensors move by about 2%. Signs stay, and zeros become positive."""
        generator = torch.Generator().manual_seed(0)
        trained = [name for name, one in self.model.named_parameters() if one.requires_grad]
        state, left = dict(self.state), _MAX_PERTURBED
        for name in sorted(trained, key=lambda name: state[name].numel()):
            value = state[name]
            left -= value.numel()
            if left < 0:
                break
            noise = 0.04 * torch.rand(value.shape, generator=generator)
            state[name] = (value * (0.98 + noise) if value.any() else noise).to(value.dtype)
        return state

    def seed(self, training: bool) -> Tensor | None:
        return torch.ones(()) if training else None

    def at_size(self, rows: int) -> AbstractContextManager[object]:
        """Goes around each trace and each eager step of that many rows."""
        return KeptFirstAxis() if rows == 1 and self.keeps_first_axis else nullcontext()


def _held_in_evaluation(module: nn.Module) -> Iterator[nn.Module]:
    """The single layers and frozen parts of a training model that were switched with eval().

    A part that is trained does not count, since from_pretrained() returns it in evaluation mode.
    """
    for child in module.children() if module.training else ():
        is_layer = next(child.children(), None) is None
        if not child.training and (
            is_layer or not any(x.requires_grad for x in child.parameters())
        ):
            yield child
        yield from _held_in_evaluation(child)


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """model.train(training), and afterwards all that an override of train() may have changed."""

    def refuse_write(value: Tensor) -> None:
        raise ExportError(
            f"the model's {'train' if training else 'eval'}() changes its weights, which a graph "
            "cannot follow. Turn that off, as merge_weights=False does for a LoRA layer"
        )

    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    held = list(_held_in_evaluation(model))
    with preserved(model):
        try:
            with WriteLog(refuse_write):
                model.train(training)
                for module in held:
                    module.eval()
            yield
        finally:
            for parameter, flag in flags:
                parameter.requires_grad_(flag)
