"""scaled_dot_product_attention as one op, which the binary runs with its fused kernel.

q is {N, heads, T, D}, and k and v are {N, heads / group, S, D}. A bias has four axes, broadcasts to
{N, heads, T, S} and leaves each query a key. `causal` needs T = S.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

# The other random ops number their streams from 0.
FIRST_STREAM = 1 << 24


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3)


def _earlier_keys(q: Tensor, k: Tensor) -> Tensor:
    return torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).tril()


def _weights(q: Tensor, k: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = q @ _for_each_head(k, q).mT * scale
    if bias is not None:
        scores = scores + bias
    if causal:
        scores = scores.masked_fill(~_earlier_keys(q, k), -math.inf)
    return scores.softmax(-1)


def _mask(weights: Tensor, dropout_p: float, stream: int) -> Tensor | int:
    if dropout_p == 0:
        return 1
    mask: Tensor = torch.ops.lockstep.dropout_mask(weights.shape, stream, dropout_p)
    return mask.to(weights.dtype)


def _empty_result(q: Tensor, dropout_p: float) -> Tensor:
    """With the strides of PyTorch's own result, which a model's view() may rely on."""
    return torch.empty_like(q) if dropout_p == 0 else q.new_empty(q.shape)


@torch.library.custom_op("lockstep::attention", mutates_args=())
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
    dropout_p: float,
    stream: int,
) -> Tensor:
    weights = _weights(q, k, bias, causal, scale)
    kept = weights * _mask(weights, dropout_p, stream)
    return _empty_result(q, dropout_p).copy_(kept @ _for_each_head(v, q))


def _gradients(
    dy: Tensor,
    y: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
    dropout_p: float,
    stream: int,
) -> tuple[Tensor, Tensor, Tensor]:
    def summed_by_group(x: Tensor) -> Tensor:
        return x.unflatten(1, (k.shape[1], -1)).sum(2)

    weights = _weights(q, k, bias, causal, scale)
    mask = _mask(weights, dropout_p, stream)
    dweights = dy @ _for_each_head(v, q).mT * mask
    dscores = weights * (dweights - (dy * y).sum(-1, keepdim=True)) * scale
    dv = summed_by_group((weights * mask).mT @ dy)
    return dscores @ _for_each_head(k, q), summed_by_group(dscores.mT @ q), dv


attention_backward = torch.library.custom_op(
    "lockstep::attention_backward", _gradients, mutates_args=()
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    # Under create_graph=True the gradients must be differentiable themselves.
    gradients = _gradients if torch.is_grad_enabled() else attention_backward
    return *gradients(dy, *ctx.saved_tensors, *ctx.options), *[None] * 5


attention.register_autograd(_backward, setup_context=_save)
attention.register_fake(lambda q, *others: _empty_result(q, dropout_p=others[5]))
attention_backward.register_fake(lambda *args: tuple(x.new_empty(x.shape) for x in args[2:5]))


def _fits_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool) -> bool:
    return (
        q.dim() == k.dim() == 4
        and k.shape == v.shape
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and q.numel() * k.numel() > 0
        and (q.shape[1] % k.shape[1] == 0 if grouped else q.shape[1] == k.shape[1])
        and (mask is None or not mask.requires_grad)
        and not torch._C._are_functorch_transforms_active()
    )


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(mask, 0.0, -math.inf).to(dtype) if mask.dtype == torch.bool else mask


class _Router:
    """Takes the place of PyTorch's choice among its attention kernels, for one step."""

    def __init__(self, rows: int | None) -> None:
        self.rows = rows
        self.streams: dict[int, int] = {}

    def next_stream(self) -> int:
        # checkpoint() rewinds PyTorch's generator, so a recomputed call draws the same token.
        with _disable_current_modes():
            token = int(torch.randint(1 << 62, ()))
        return self.streams.setdefault(token, FIRST_STREAM + len(self.streams))

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        dropout_p: float = 0.0,
        causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        bias = None if mask is None else _as_bias(mask, q.dtype)
        # The kernel aligns a causal mask with the last key, and PyTorch with the first.
        if causal and (bias is not None or q.shape[-2] != k.shape[-2]):
            future = _as_bias(_earlier_keys(q, k), q.dtype)
            bias, causal = future if bias is None else bias + future, False
        # The kernel keys its draws by the first axis, as the sample's place in the batch.
        can_draw = dropout_p == 0 or (dropout_p < 1 and self.rows in (None, q.shape[0]))
        if not (can_draw and _fits_kernel(q, k, v, bias, enable_gqa)):
            split: Tensor = torch.ops.aten._scaled_dot_product_attention_math(
                q, k, v, bias, dropout_p, causal, scale=scale, enable_gqa=enable_gqa
            )[0]
            return split
        scale = q.shape[3] ** -0.5 if scale is None else scale
        options = (causal, scale, dropout_p, self.next_stream() if dropout_p > 0 else 0)
        if bias is None:
            y: Tensor = attention(q, k, v, None, *options)
            return y
        # A query without a key gives zeros.
        bias = bias.reshape([1] * (4 - bias.dim()) + [*bias.shape])
        is_blind = (bias == -math.inf).all(-1, keepdim=True)
        y = attention(q, k, v, torch.where(is_blind, 0.0, bias), *options)
        # In the kernel's order of the axes, {N, T, heads, D}, which needs no copy.
        zeroed = torch.where(is_blind.transpose(1, 2), 0.0, y.transpose(1, 2)).transpose(1, 2)
        return zeroed if zeroed.stride() == y.stride() else torch.empty_like(y).copy_(zeroed)


@contextmanager
def tracing_context(rows: int | None = None) -> Iterator[None]:
    """Keeps attention whole. Enter it anew for each step, which has so many rows.

    It replaces the op in the dispatcher, because a TorchFunctionMode would miss the calls inside
    multi_head_attention_forward().
    """
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # its ops hold whole layers
    try:
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("scaled_dot_product_attention", _Router(rows).attend, "AutogradCPU")
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
