"""Convolutions, pools, norms and losses: the ops that stay whole, and rules for the others."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from .attention import tracing_context

__all__ = ["DECLARED_WRITES", "RULES", "WHOLE", "tracing_context"]

aten = torch.ops.aten

WHOLE = {
    aten._adaptive_avg_pool2d,
    aten._adaptive_avg_pool2d_backward,
    aten._adaptive_avg_pool3d,
    aten._adaptive_avg_pool3d_backward,
    aten._log_softmax_backward_data,
    aten._native_batch_norm_legit,
    aten._native_batch_norm_legit_functional,
    aten._native_batch_norm_legit_no_training,
    aten._softmax_backward_data,
    aten.adaptive_max_pool2d,
    aten.adaptive_max_pool3d,
    aten.max_pool2d_with_indices_backward,
    aten.native_batch_norm_backward,
    aten.native_group_norm_backward,
    aten.native_layer_norm_backward,
    aten.nll_loss2d_backward,
    aten.nll_loss2d_forward,
    aten.nll_loss_backward,
    aten.nll_loss_forward,
}


def _addbmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def _weight_norm_backward(dw: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> Any:
    others = [axis for axis in range(v.dim()) if axis != dim % v.dim()]
    dg = ((dw * v).sum(others, keepdim=True) if others else dw * v) / norms
    return (g / norms * (dw - v * dg / norms)).to(v.dtype), dg.to(g.dtype)


RULES: dict[Any, Callable[..., Any]] = {
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
    **get_decompositions([aten._weight_norm_interface]),
    aten.addbmm.default: _addbmm,
}


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    *numbers: float,
) -> Any:
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, training, *numbers)
    if training:
        return aten._native_batch_norm_legit(x, weight, bias, mean, variance, True, *numbers)
    return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, *numbers)


DECLARED_WRITES: dict[Any, Callable[..., Any]] = {aten.native_batch_norm.default: _batch_norm}
