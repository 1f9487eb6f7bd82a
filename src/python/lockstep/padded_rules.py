"""Element-wise ops, reductions, products and layers on padded tensors."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .padded_call import PaddedCall, Unpaddable, is_symbolic

# Padding stays padding in these, as in ops with the pointwise tag.
_ENTRYWISE = {
    *("_conj", "_to_copy", "complex", "copy", "draw", "empty", "empty_like", "empty_permuted"),
    *("expand", "imag", "permute", "real", "t", "transpose", "unsqueeze"),
    *("view_as_complex", "view_as_real", "where", "_assert_tensor_metadata"),
    *("cummax", "cummin", "diagonal_backward", "tril", "triu"),
}
_UNTAGGED_POINTWISE = {
    *("elu_backward", "floor_divide", "gelu_backward", "hardswish", "hardswish_backward"),
    *("hardtanh_backward", "leaky_relu_backward", "softplus_backward"),
}
# These treat each entry of the first axis alone, but for the sums of a backward pass.
_ROWWISE = re.compile(
    r"convolution|pool[23]d|upsample|grid_sampler|group_norm|attention|(reflection|replication)_pad"
    r"|batch_norm_legit_no_training"
)


def _extreme(dtype: torch.dtype, largest: bool) -> float:
    if dtype == torch.bool:
        return largest
    if dtype.is_floating_point:
        return math.inf if largest else -math.inf
    return int(torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min)


def _axes(call: PaddedCall) -> Sequence[int]:
    dim = call.arguments.get("dim")
    return [dim] if isinstance(dim, int) else dim or range(call["self"].dim())


def _entries(call: PaddedCall) -> Any:
    """How many go into each result of a reduction."""
    return math.prod(call.shape(call["self"])[axis] for axis in _axes(call))


def _zeroed(call: PaddedCall, free_axes: Callable[[Tensor], int]) -> Any:
    """For an op that allows padding only in an argument's first axes. Zeros add nothing."""
    tensors = {name: x for name, x in call.arguments.items() if isinstance(x, Tensor)}
    if any(axis >= free_axes(x) for x in tensors.values() for axis in call.padded_axes(x)):
        raise Unpaddable("only the size of its samples' axis may do so")
    return call.again(**{name: call.filled(x, 0) for name, x in tensors.items()})


def _pointwise(call: PaddedCall) -> Any:
    other = call.arguments.get("other")
    divides = call.name in ("div", "floor_divide", "fmod", "remainder")
    if divides and isinstance(other, Tensor) and not call.traced.is_floating_point():
        call.arguments["other"] = call.filled(other, 1)
    operands = [one.name for one in call.op._schema.arguments if not one.kwarg_only]
    if not any(is_symbolic(call[name]) for name in operands):
        return call.again()
    # The op's overload for tensors takes the numbers as tensors without axes.
    kinds = ["Tensor"] * len(operands)
    for overload in (getattr(call.op.overloadpacket, x) for x in call.op.overloadpacket):
        types = [str(x.type) for x in overload._schema.arguments if not x.kwarg_only]
        if [x.removeprefix("Optional[").rstrip("]") for x in types][: len(kinds)] == kinds:
            for name in operands:
                if not isinstance(call[name], Tensor | None):
                    call.arguments[name] = call.value(call[name])
            keywords = {k: v for k, v in call.arguments.items() if k not in operands}
            if len(overload._schema.arguments) == len(call.arguments):
                return overload(*map(call.__getitem__, operands), **keywords).to(call.traced.dtype)
    raise Unpaddable("it takes no tensor in that number's place")


def rule_for_others(call: PaddedCall) -> Any:
    if call.name in _ENTRYWISE:
        return call.again()
    if torch.Tag.pointwise in call.op.tags or call.name in _UNTAGGED_POINTWISE:
        return _pointwise(call)
    if _ROWWISE.search(call.name):
        return _zeroed(call, lambda x: 1)
    raise Unpaddable("padding would change its result")


def _item(call: PaddedCall) -> None:
    if call.is_new(call.traced):
        x = call["self"].reshape(())
        x = x if x.is_floating_point() else x.long()
        call.define(call.traced, lambda: x, None)


def _assert_scalar(call: PaddedCall) -> None:
    if is_symbolic(call["self"]):
        call.require(call.extent(call["self"]), "a size meets its condition")


def _constant(call: PaddedCall) -> Tensor:
    names = [name for name in ("fill_value", "s", "value") if name in call.arguments]
    value = call[names[0]] if names else float(call.name.endswith("ones"))
    tensor = (
        value if isinstance(value, Tensor) else call.value(value) if is_symbolic(value) else None
    )
    size, dtype = call.bound(list(call.traced.shape)), call.traced.dtype
    return torch.full(size, value, dtype=dtype) if tensor is None else tensor.to(dtype).expand(size)


def _arange(call: PaddedCall) -> Tensor:
    steps = torch.arange(call.bound(call.traced.shape[0])) * call.arguments.get("step", 1)
    return (steps + call.extent(call.arguments.get("start", 0))).to(call.traced.dtype)


def _with_identity(value: float) -> Callable[[PaddedCall], Any]:
    return lambda call: call.again(self=call.filled(call["self"], value, _axes(call)))


def _mean(call: PaddedCall) -> Tensor:
    x, axes = call["self"], _axes(call)
    if not is_symbolic(_entries(call)):
        return torch.as_tensor(call.again())
    keepdim = call.arguments.get("keepdim", False)
    total = call.filled(x, 0, axes).sum(list(axes), keepdim, dtype=call.traced.dtype)
    return total / call.value(_entries(call))


def _variance(call: PaddedCall) -> Any:
    x, axes = call["self"], list(_axes(call))
    valid = call.valid(x, axes)
    if valid is None:
        return call.again()
    correction = call.arguments.get("correction", call.arguments.get("unbiased"))
    count = call.extent(_entries(call))
    mean = torch.where(valid, x, 0).sum(axes, True) / count
    squares = torch.where(valid, x - mean, 0).abs().square()
    freedom = (count - (1 if correction is None else float(correction))).clamp(min=0)
    variance = squares.sum(axes, call.arguments.get("keepdim", False)) / freedom
    return variance if call.name == "var" else (variance, mean.reshape(variance.shape))


def _norm(call: PaddedCall) -> Any:
    return _with_identity(math.inf if call["ord"] < 0 else 0)(call)


def _extremum(call: PaddedCall) -> Any:
    if "other" in call.arguments:
        return call.again()
    if is_symbolic(_entries(call)):
        call.require(call.extent(_entries(call)) > 0, f"{call.name} has an entry to choose")
    return _with_identity(_extreme(call["self"].dtype, largest="min" in call.name))(call)


def _sort(call: PaddedCall) -> Any:
    x, dim = call["self"], call["dim"]
    if not call.is_padded(x, dim):
        return call.again()
    descending = call["largest" if call.name == "topk" else "descending"]
    # NaN sorts above infinity, and a stable sort keeps the padding behind its equals.
    last = (
        math.nan if x.is_floating_point() and not descending else _extreme(x.dtype, not descending)
    )
    ordered = call.filled(x, last, [dim]).sort(dim=dim, descending=descending, stable=True)
    if call.name == "sort":
        return tuple(ordered)
    call.require(call.extent(call.shape(x)[dim]) >= call.extent(call["k"]), "topk has k entries")
    return tuple(part.narrow(dim, 0, call.bound(call["k"])) for part in ordered)


def _softmax(call: PaddedCall) -> Any:
    return _with_identity(-math.inf)(call)


def _softmax_backward(call: PaddedCall) -> Any:
    names = ("grad_output", "output")
    return call.again(**{name: call.filled(call[name], 0, [call["dim"]]) for name in names})


def _product(call: PaddedCall) -> Any:
    """Both factors are masked along the axis that is summed, since 0 * NaN is NaN."""
    left, right = [name for name, x in call.arguments.items() if isinstance(x, Tensor)][-2:]
    masked = {left: call.filled(call[left], 0, [-1]), right: call.filled(call[right], 0, [-2])}
    return call.again(**masked)


def _layer_norm(call: PaddedCall) -> Any:
    return _zeroed(call, lambda x: x.dim() - len(call["normalized_shape"]))


def _batch_norm_backward(call: PaddedCall) -> Any:
    if call["train"]:
        raise Unpaddable("padding would change its statistics")
    return _zeroed(call, lambda x: 1)


def _nll_loss(call: PaddedCall) -> Any:
    x, target = call["self"], call["target"]
    if call.is_padded(x, min(1, x.dim() - 1)):
        raise Unpaddable("its number of classes must be fixed")
    ignored = call.filled(target, call["ignore_index"])
    return call.again(self=call.filled(x, 0), target=ignored)


def _along_fixed_axes(call: PaddedCall) -> Any:
    """For ops that mix the entries of some axes, which therefore must have no padding."""
    x = call["re" if call.name == "fft" else "self"]
    if call.name == "fft":
        axes = [call["axis"]]
    elif call.name == "constant_pad_nd":
        axes = [
            -1 - k // 2 for k, amount in enumerate(call["pad"]) if is_symbolic(amount) or amount
        ]
    else:
        axes = [-1 - k for k, times in enumerate(call["repeats"][::-1][: x.dim()]) if times != 1]
    numbers = pytree.tree_leaves(call.arguments)
    if any(call.is_padded(x, axis) for axis in axes) or any(map(is_symbolic, numbers)):
        raise Unpaddable("it works along that axis")
    return call.again()


def _for(names: str, rule: Callable[[PaddedCall], Any]) -> dict[str, Callable[[PaddedCall], Any]]:
    return dict.fromkeys(names.split(), rule)


RULES = {
    "_assert_scalar": _assert_scalar,
    "_local_scalar_dense": _item,
    "alias": lambda call: call.filled(call["self"], 0),
    "arange": _arange,
    "linalg_vector_norm": _norm,
    "mean": _mean,
    "native_batch_norm_backward": _batch_norm_backward,
    **_for("full full_like fill scalar_tensor zeros ones new_zeros new_ones new_full", _constant),
    **_for("empty_strided new_empty new_empty_strided", _constant),
    **_for("sum any _is_any_true cumsum count_nonzero", _with_identity(0)),
    **_for("prod all _is_all_true cumprod", _with_identity(1)),
    **_for("var var_mean", _variance),
    **_for("amax amin argmax argmin max min", _extremum),
    **_for("sort topk", _sort),
    **_for("_softmax _log_softmax logsumexp", _softmax),
    **_for("_softmax_backward_data _log_softmax_backward_data", _softmax_backward),
    **_for("mm bmm addmm baddbmm", _product),
    **_for("native_layer_norm native_layer_norm_backward", _layer_norm),
    **_for("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward", _nll_loss),
    **_for("constant_pad_nd repeat fft", _along_fixed_axes),
}
