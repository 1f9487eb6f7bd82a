"""The module as the ONNX exporter sees it: with its loss, and rewritten to keep its gradients."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

Loss = Callable[[Tensor, Tensor], Tensor]
Batch = tuple[Tensor, ...]

# What the wrapper puts before the module's names.
WRAPPED = "module."


class Wrapper(nn.Module):
    def __init__(self, module: nn.Module, loss: Loss | None) -> None:
        super().__init__()
        self.module = module
        self.loss = loss
        self.rewrites: list[Callable[[], Any]] = []

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with contextlib.ExitStack() as stack:
            for rewrite in self.rewrites:
                stack.enter_context(rewrite())
            output = self.predict(*inputs)
            if self.loss is None:
                return (output,)
            losses = self.loss(output, inputs[-1])
        if losses.dim() == 0:
            raise ValueError('the loss must give a value for each sample: use reduction="none"')
        return losses, output

    def predict(self, *inputs: Tensor) -> Tensor:
        output = self.module(*(inputs if self.loss is None else inputs[:-1]))
        if not isinstance(output, Tensor):
            raise ValueError(f"the module must return one tensor, not a {type(output).__name__}")
        return output

    @contextlib.contextmanager
    def rewritten(self, stops_gradients: bool, calls_len: bool) -> Iterator[None]:
        """Both rewrites slow the export, so only a module that needs one gets it."""
        if stops_gradients:
            self.rewrites.append(_ExplicitDetach)
        if calls_len:
            self.rewrites.append(_symbolic_len)
        yield
        self.rewrites.clear()


def has_padding(func: Any, kwargs: dict[str, Any]) -> bool:
    return func is F.embedding and kwargs.get("padding_idx") is not None


def is_under_no_grad(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether no_grad() or inference_mode() cuts these operands off from their gradient."""
    # An autograd.Function also runs without gradients, and with forward-mode ones off too.
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if torch.is_grad_enabled() or is_in_function:
        return False
    return any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves((args, kwargs)))


class _ExplicitDetach(TorchFunctionMode):
    """Spells no_grad(), padding_idx and .data with detach(), which alone survives the export."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__self__", None) is Tensor.data and len(args) == 1:
            return args[0].detach()
        result = func(*args, **kwargs)
        if is_under_no_grad(args, kwargs):
            has_tensors = any(isinstance(x, Tensor) for x in tree_leaves(result))
            return tree_map_only(Tensor, Tensor.detach, result) if has_tensors else result
        if not has_padding(func, kwargs):
            return result
        ids, table = args
        is_padding = (ids == kwargs["padding_idx"] % table.shape[0]).unsqueeze(-1)
        return torch.where(is_padding, result.detach(), result)


def _symbolic_len() -> Any:
    """len() must return an int, which would fix the batch size. shape[0] stays a symbol."""
    plain = len
    return mock.patch("builtins.len", lambda x: x.shape[0] if isinstance(x, Tensor) else plain(x))
