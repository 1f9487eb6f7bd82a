"""One step of a model on stand-ins for its tensors, as both a trace and an eager run take it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from .errors import ExportError
from .index_rules import checked_one_hot
from .origins import here
from .snapshots import PythonState, WriteLog, preserved

Batch = Mapping[str, Tensor]
# What a graph's input or output is: its section in the file, and its name there.
Label = tuple[str, str]
Results = dict[Label, Tensor]
# Makes a tensor small. It must be linear, as a gradient can arrive in parts.
Digest = Callable[[Tensor], Tensor]


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """A tied tensor appears once, under its first name."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def named_entries(output: Any) -> Mapping[Any, Any] | None:
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "_asdict"):
        return dict(output._asdict())
    return vars(output) if dataclasses.is_dataclass(output) else None


def _tuple_entries(output: Sequence[Any]) -> Mapping[Any, Any] | None:
    """As (logits, loss) or (loss, metrics). Of several scalars, any could be the loss."""
    scalars = [x for x in output if isinstance(x, Tensor) and x.dim() == 0]
    if len(scalars) != 1:
        return None
    entries: dict[Any, Any] = {}
    for i, value in enumerate(output):
        if value is not scalars[0]:
            entries |= value if isinstance(value, Mapping) else {f"output_{i}": value}
    return entries | {"loss": scalars[0]}


def labelled_outputs(output: Any, training: bool) -> Results:
    entries = {"loss": output} if isinstance(output, Tensor) else named_entries(output)
    if entries is None and isinstance(output, tuple | list):
        entries = _tuple_entries(output)
    loss = (entries or {}).get("loss")
    if entries is None or not isinstance(loss, Tensor) or loss.numel() != 1:
        what = f"a {type(output).__name__}" if entries is None else 'no tensor under "loss"'
        what = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else what
        raise ExportError(
            f"in {'training' if training else 'evaluation'} mode the model returns {what}, where "
            'a scalar loss, a dict with "loss" or a tuple with one scalar is needed. Put the '
            "labels in the batch, and compute the loss in both modes, or call "
            "lockstep.export(model, x, path, loss=f, targets=y)"
        )
    found = {("loss", "loss"): loss.reshape(()) if loss.dim() else loss}
    for name, value in entries.items():
        if isinstance(value, Tensor) and name != "loss":
            found["outputs" if value.dim() else "metrics", str(name)] = value
    return found


@contextmanager
def plain_kernels() -> Iterator[None]:
    """Without oneDNN, LSTMs unroll. The fast path of attention would make nested tensors."""
    before = torch.backends.mkldnn.enabled, torch.backends.mha.get_fastpath_enabled()
    torch._C._set_mkldnn_enabled(False)
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch._C._set_mkldnn_enabled(before[0])
        torch.backends.mha.set_fastpath_enabled(before[1])


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """F.batch_norm() rejects one value a channel, but a short last grain can have one row."""
    statistics = running_mean, running_var
    return torch.batch_norm(input, weight, bias, *statistics, training, momentum, eps, False)


class _Habits(TorchFunctionMode):
    """Keeps the step on the CPU and on the stand-ins, and rewrites what a trace would miss."""

    def __init__(self, stand_ins: dict[int, Tensor], held: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._stand_ins = stand_ins  # by the original's id(), which a list or a closure may hold
        self._held = {id(value) for value in held.values()}
        self._last_uniform: Any = None

    def _replaced(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._replaced, value))
        if isinstance(value, torch.device):
            return torch.device("cpu") if value.type != "meta" else value
        if not isinstance(value, Tensor) or isinstance(value, FakeTensor):
            return value
        if id(value) in self._stand_ins:
            return self._stand_ins[id(value)]
        if isinstance(value, nn.Parameter) and value.requires_grad:
            raise ExportError(
                f"{here()}this uses a parameter that is not among model.parameters(), so it "
                "cannot be trained. Make its module an attribute of the model, or freeze it"
            )
        is_elsewhere = not value.is_cpu and not value.is_meta
        if is_elsewhere or (value.requires_grad and id(value) in self._held):
            with _disable_current_modes():
                moved = value.detach().cpu()
            own = moved.clone().requires_grad_() if value.requires_grad else moved
            if id(value) in self._held:
                self._stand_ins[id(value)] = own
            return own
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = self._replaced(args)
        kwargs = {name: self._replaced(value) for name, value in (kwargs or {}).items()}
        if isinstance(kwargs.get("device"), str | int) and kwargs["device"] != "meta":
            kwargs["device"] = "cpu"
        if func is Tensor.cuda:
            return args[0]
        if func is Tensor.to and len(args) > 1 and isinstance(args[1], str | int):
            args = (args[0], "cpu", *args[2:])
        elif func is F.batch_norm:
            func = _batch_norm
        elif func is F.one_hot:
            func = checked_one_hot
        elif func is F.embedding or func is F.embedding_bag:
            kwargs["sparse"] = False
        elif func is torch.rand:
            self._last_uniform = func(*args, **kwargs)
            return self._last_uniform
        elif func is Tensor.lt and args[0] is self._last_uniform and _is_zero(args[1:]):
            # LayerDrop at a rate of 0 branches on `torch.rand([]) < 0`.
            return torch.zeros(args[0].shape, dtype=torch.bool)
        elif func is torch._pack_padded_sequence:
            raise ExportError(
                f"{here()}a packed sequence has a shape that depends on the data. Run the layer on "
                "the padded batch, and mask or gather its outputs by the lengths"
            )
        elif getattr(func, "__self__", None) is Tensor.data and func.__name__ == "__set__":
            return _set_data(*args)
        return func(*args, **kwargs)


def _is_zero(arguments: Any) -> bool:
    return len(arguments) == 1 and isinstance(arguments[0], int | float) and arguments[0] == 0


def _set_data(target: Tensor, value: Tensor) -> None:
    """The dispatcher never sees `target.data = value`, but it sees a copy."""
    if target.shape != value.shape or target.dtype != value.dtype:
        raise ExportError(f"{here()}this assignment to .data changes a tensor's shape or type")
    target.data.copy_(value.detach())


class KeptFirstAxis(TorchFunctionMode):
    """Makes squeeze() spare the first axis, for a model that otherwise fails on one row."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.squeeze, torch.squeeze) and len(args) == 1 and not kwargs:
            return func(args[0], tuple(range(1, args[0].dim())))
        return func(*args, **(kwargs or {}))


class _WithBackward(nn.Module):
    """Runs backward() while the weights are swapped, because checkpoint() reads them again."""

    def __init__(self, model: nn.Module, habits: _Habits) -> None:
        super().__init__()
        self.model = model
        self.habits = habits

    def forward(self, batch: Batch, seed: Tensor | None) -> Results:
        with self.habits:
            found = labelled_outputs(self.model(**batch), self.model.training)
            if seed is not None:
                loss = found["loss", "loss"]
                if not loss.requires_grad:
                    raise ExportError("the loss depends on no parameter that requires a gradient")
                # Unlike loss.backward(), this keeps the function modes on for checkpoint().
                edge = torch.autograd.graph.get_gradient_edge(loss)
                torch.autograd.backward(edge, seed.to(loss.dtype))
        return found


def take_step(
    model: nn.Module,
    held: PythonState,
    state: Batch,
    batch: Batch,
    seed: Tensor | None,
    digest: Digest | None = None,
) -> Results:
    """Undoes nothing: `state` and the model's attributes are left as the step leaves them."""
    own = {name: value.data for name, value in state.items()}
    gradients: Results = {}

    def take_gradient(name: str, parameter: Any) -> None:
        part = parameter.grad.to_dense()
        part, parameter.grad = digest(part) if digest else part, None
        label = "gradients", name
        gradients[label] = gradients[label] + part if label in gradients else part

    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            own[name].requires_grad_()
            own[name].register_post_accumulate_grad_hook(partial(take_gradient, name))
            for hook in (parameter._backward_hooks or {}).values():
                own[name].register_hook(hook)
    stand_ins = {id(value): own[name] for name, value in state_of(model).items()}
    runner = _WithBackward(model, _Habits(stand_ins, held.tensors()))
    # A buffer that the model assigns anew comes back in this dictionary.
    swapped = {f"model.{name}": value for name, value in own.items()}
    fields = {name: value.detach().clone() for name, value in batch.items()}
    differentiated = vars(model).get("differentiated_fields", []) if seed is not None else []
    for name in differentiated:
        fields[name].requires_grad_()
    with torch.enable_grad():
        found: Results = torch.func.functional_call(runner, swapped, (fields, seed))
    for name in differentiated:
        gradient = fields[name].grad
        found["outputs", name] = torch.zeros_like(fields[name]) if gradient is None else gradient
    for name, old in own.items():
        new = swapped[f"model.{name}"]
        if new is None or new.shape != old.shape:
            raise ExportError(
                f"the step changes the shape of {name}. If it is a cache, call the model once on "
                "the example before exporting it"
            )
        found["writes", name] = new
    return found | gradients


def eager_step(
    model: nn.Module,
    held: PythonState,
    state: Batch,
    batch: Batch,
    seed: Tensor | None,
    digest: Digest | None = None,
    on_write: Callable[[Tensor], None] | None = None,
) -> Results:
    """Undoes the step's writes to tensors, but not its changes to the model's attributes."""
    log = WriteLog(on_write)
    try:
        with plain_kernels(), log:
            found = take_step(model, held, state, batch, seed, digest)
        results = {}
        for label, value in found.items():
            value, is_written = value.detach(), log.has_written(value)
            if digest is None or label[0] == "gradients":
                results[label] = value.clone() if is_written else value
            elif label[0] != "writes" or is_written or not value.is_set_to(state[label[1]]):
                results[label] = digest(value)
        return results
    finally:
        log.undo()


def run_step(
    model: nn.Module, state: Batch, batch: Batch, seed: Tensor | None, digest: Digest | None = None
) -> Results:
    """One eager step, which changes none of its arguments. `seed` is the gradient of the loss.

    Only tensors that the step writes are copied. With `digest`, each result is its digest, no two
    gradients are held at once, and "writes" leaves out the tensors that were not written.
    """
    with preserved(model) as held:
        return eager_step(model, held, state, batch, seed, digest)
