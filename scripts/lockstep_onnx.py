"""Exports a PyTorch module to ONNX so that lockstep trains exactly that module.

A plain torch.onnx.export() is for inference: it folds batch norm away, renames and merges
parameters, and does not say which tensors are buffers. docs/onnx.md has the round trip.
"""

import contextlib
import copy
import os
import warnings
from collections.abc import Callable
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

__all__ = ["export"]

Loss = Callable[[Tensor, Tensor], Tensor]

# Protobuf ends at 2 GiB. Larger weights go into PATH.data.
MAX_BYTES_INSIDE = 1800 << 20
WRAPPED = "module."


def export(
    module: nn.Module,
    samples: Tensor,
    path: str | os.PathLike[str],
    *,
    loss: Loss | None = None,
    targets: Tensor | None = None,
    opset: int = 18,
) -> None:
    """Writes `module`, with its present weights, for `lockstep train --model PATH`.

    `samples` is an example batch, of any size. `loss(module(samples), targets)` gives a loss for
    each sample; train such a file with `--loss output`.

    A module in eval mode is exported in training mode. In a module that is in training mode,
    layers that you put in eval mode stay so. The module itself does not change.
    """
    if (loss is None) != (targets is None):
        raise ValueError("give loss and example targets together")
    # The exporter takes an extent of 1 for a constant.
    given = [samples] if targets is None else [samples, targets]
    inputs = tuple(torch.cat([x[:1].detach().cpu()] * 3) for x in given)
    traced = copy.deepcopy(module).cpu()
    if not traced.training:
        traced.train()
    roles, aliases = _roles(traced)
    state = traced.state_dict()

    wrapper = _Wrapper(traced, copy.deepcopy(loss) if isinstance(loss, nn.Module) else loss)
    _prepare(traced)
    check = _try_forward_pass(wrapper, inputs)
    wrapper.needs_detach = check.saw_padding or bool(check.data_views)
    model = _convert(wrapper, inputs, opset)
    _restore_names(model.graph, aliases)
    _store_state(model.graph, {name: state[name] for name in roles})
    _drop_notes(model.graph)
    labels = {f"lockstep.role:{name}": role for name, role in roles.items()}
    labels |= {f"lockstep.alias:{second}": first for second, first in aliases.items()}
    onnx.helper.set_model_props(model, labels)
    _save(model, os.fspath(path), sum(state[name].nbytes for name in roles))


class _Wrapper(nn.Module):
    def __init__(self, module: nn.Module, loss: Loss | None) -> None:
        super().__init__()
        self.module = module
        self.loss = loss
        self.needs_detach = False

    def forward(self, samples: Tensor, targets: Tensor | None = None) -> Any:
        with _ExplicitDetach() if self.needs_detach else contextlib.nullcontext():
            output = self.module(samples)
        if not isinstance(output, Tensor):
            raise ValueError(f"the module must return one tensor, not a {type(output).__name__}")
        if self.loss is None or targets is None:
            return output
        losses = self.loss(output, targets)
        if losses.dim() == 0:
            raise ValueError('the loss must give a value for each sample: use reduction="none"')
        return losses, output


def _roles(module: nn.Module) -> tuple[dict[str, str], dict[str, str]]:
    """What each tensor of the state_dict is, by its first name; and the other names."""
    moving = set()
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm) and layer.training and layer.track_running_stats:
            if layer.momentum is None:
                raise ValueError(f"batch norm {name} needs a momentum")
            moving |= {id(layer.running_mean), id(layer.running_var)}
    roles: dict[str, str] = {}
    aliases: dict[str, str] = {}
    first_names: dict[int, str] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and tensor.dtype not in (torch.float32, torch.float64):
            raise ValueError(f"{name} is {tensor.dtype}; export in float32, and use --precision")
        first = first_names.setdefault(id(tensor), name)
        if first != name:
            aliases[name] = first
        elif isinstance(tensor, nn.Parameter):
            roles[name] = "parameter" if tensor.requires_grad else "frozen"
        else:
            roles[name] = "statistic" if id(tensor) in moving else "buffer"
    return roles, aliases


def _has_padding(func: Any, kwargs: dict[str, Any]) -> bool:
    return func is F.embedding and kwargs.get("padding_idx") is not None


class _ExplicitDetach(TorchFunctionMode):
    """Uses detach() for padding_idx, which ONNX lacks, and for .data, which breaks the exporter."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__self__", None) is Tensor.data and len(args) == 1:
            return args[0].detach()
        result = func(*args, **kwargs)
        if not _has_padding(func, kwargs):
            return result
        ids, table = args
        is_padding = (ids == kwargs["padding_idx"] % table.shape[0]).unsqueeze(-1)
        return torch.where(is_padding, result.detach(), result)


def _prepare(module: nn.Module) -> None:
    for layer in module.modules():
        # The graph then holds the running statistics, and their role tells lockstep to move them.
        # eval() would also stop a dropout inside the layer.
        if isinstance(layer, _BatchNorm) and layer.track_running_stats:
            layer.training = False


class _DroppedFeatureCheck(TorchFunctionMode):
    """Refuses, or warns of, what the exporter would silently drop."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.own = {id(parameter) for parameter in module.parameters()}
        self.saw_padding = False
        # Each tensor.data counts its writes apart from the tensor.
        self.data_views: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for x in (*args, *kwargs.values()):
            if isinstance(x, nn.Parameter) and x.requires_grad and id(x) not in self.own:
                raise ValueError(
                    "a parameter is used outside the module, as by the loss, and would be a "
                    "constant; compute with it in the module's forward()"
                )
        if func is F.cross_entropy and kwargs.get("label_smoothing"):
            raise ValueError(
                "ONNX has no label_smoothing; use --label-smoothing, or write it with log_softmax"
            )
        if func is F.avg_pool2d and (kwargs.get("divisor_override") or any(args[6:])):
            raise ValueError("ONNX has no divisor_override; scale the pool's result instead")
        if func is F.embedding and kwargs.get("scale_grad_by_freq"):
            raise ValueError("ONNX has no scale_grad_by_freq; leave it out")
        self.saw_padding = self.saw_padding or _has_padding(func, kwargs)
        result = func(*args, **kwargs)
        if getattr(func, "__self__", None) is Tensor.data and result is not None:
            self.data_views.append((args[0], result))
        is_cut = not torch.is_grad_enabled() and func not in (torch.detach, Tensor.detach)
        is_value = isinstance(result, Tensor) and result.is_floating_point()
        if is_cut and is_value and any(getattr(x, "requires_grad", False) for x in args):
            warnings.warn(
                "the module computes under no_grad() or in a custom autograd.Function, but "
                "lockstep will differentiate that part as it stands; detach() stops a gradient",
                stacklevel=2,
            )
        return result


def _registered(module: nn.Module) -> dict[str, Tensor]:
    """Unlike the state_dict, with the buffers that are not persistent."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def _plain_attributes(module: nn.Module) -> dict[str, Tensor]:
    return {
        f"{prefix}.{name}": x
        for prefix, layer in module.named_modules()
        for name, x in vars(layer).items()
        if isinstance(x, Tensor) and x.layout == torch.strided
    }


class _Snapshot:
    """Detects writes to a tensor, even those that change no value yet, such as a clamp."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.version = tensor._version
        self.memory = tensor.detach()
        self.values = tensor.detach().clone()

    def is_intact(self, data_views: list[tuple[Tensor, Tensor]]) -> bool:
        now = self.tensor.detach()
        return (
            self.tensor._version == self.version
            and now.data_ptr() == self.memory.data_ptr()
            and not any(view._version for owner, view in data_views if owner is self.tensor)
            and torch.allclose(now, self.values, rtol=0, atol=0, equal_nan=True)
        )


def _try_forward_pass(wrapper: _Wrapper, inputs: tuple[Tensor, ...]) -> _DroppedFeatureCheck:
    before = _registered(wrapper)
    # A plain attribute may be replaced, as weight_norm does, but not written to.
    snapshots = {name: _Snapshot(x) for name, x in (before | _plain_attributes(wrapper)).items()}
    check = _DroppedFeatureCheck(wrapper.module)
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), check:
        wrapper(*inputs)
    changed = [name for name, x in _registered(wrapper).items() if x is not before.get(name)]
    changed += [name for name, x in snapshots.items() if not x.is_intact(check.data_views)]
    if changed:
        raise ValueError(
            f"the forward pass changes {changed[0].removeprefix(WRAPPED)}, but of such state "
            "lockstep moves only the running statistics of nn.BatchNorm layers; use one of those, "
            "or compute a new tensor and leave this one as it is"
        )
    return check


def _bernoulli(like: Any, p: float = 0.5, generator: Any = None) -> Any:
    """Dropout2d and stochastic depth draw such masks. Outside training this one is its mean."""
    from onnxscript import opset18 as op

    mean = op.Expand(op.CastLike(p, like), op.Shape(like))
    return op.Dropout(mean, op.Constant(value_float=1 - p))[0]


def _convert(wrapper: _Wrapper, inputs: tuple[Tensor, ...], opset: int) -> onnx.ModelProto:
    batch = torch.export.Dim("batch")
    with warnings.catch_warnings():
        # The exporter warns of training mode, which is the aim here, and of deprecations in itself.
        warnings.filterwarnings("ignore", "(?s).*training mode")
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", FutureWarning)
        program = torch.onnx.export(
            wrapper,
            inputs,
            input_names=["samples", "targets"][: len(inputs)],
            output_names=["loss", "output"][-len(inputs) :],
            opset_version=opset,
            dynamo=True,
            optimize=False,
            verbose=False,
            dynamic_shapes=tuple({0: batch} for _ in inputs),
            custom_translation_table={torch.ops.aten.bernoulli.p: _bernoulli},
        )
    return program.model_proto


def _restore_names(graph: onnx.GraphProto, aliases: dict[str, str]) -> None:
    """Gives each tensor its first name in the module's own state_dict."""
    own = {x.name: x.name.removeprefix(WRAPPED) for x in graph.initializer}
    new_names = {old: aliases.get(name, name) for old, name in own.items()}
    # A parameter may have the name of another value, as "output" or "add" is.
    values = [x.name for x in graph.input] + [name for node in graph.node for name in node.output]
    new_names |= {name: f"{name}:value" for name in set(values) & set(new_names.values())}
    for node in graph.node:
        node.input[:] = [new_names.get(name, name) for name in node.input]
        node.output[:] = [new_names.get(name, name) for name in node.output]
    for value in (*graph.initializer, *graph.input, *graph.output):
        value.name = new_names.get(value.name, value.name)


def _store_state(graph: onnx.GraphProto, state: dict[str, Tensor]) -> None:
    """With the tensors that the graph does not use, so that the way back loses none."""
    for at in reversed(range(len(graph.initializer))):
        if graph.initializer[at].name in state:
            del graph.initializer[at]
    for name, tensor in state.items():
        graph.initializer.add().CopyFrom(onnx.numpy_helper.from_array(tensor.numpy(), name))


def _drop_notes(graph: onnx.GraphProto) -> None:
    """They hold paths of this machine. Only the mark of detach() matters."""
    for node in graph.node:
        is_detach = any(
            x.key == "namespace" and "aten.detach" in x.value for x in node.metadata_props
        )
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
        if is_detach:
            node.metadata_props.add(key="namespace", value="aten.detach")
    for value in (*graph.initializer, *graph.input, *graph.output, graph):
        value.ClearField("metadata_props")
    graph.ClearField("value_info")


def _save(model: onnx.ModelProto, path: str, weight_bytes: int) -> None:
    if weight_bytes <= MAX_BYTES_INSIDE:
        onnx.save(model, path, format="protobuf")
        return
    # ONNX would append to an old file.
    if os.path.exists(path + ".data"):
        os.remove(path + ".data")
    location = os.path.basename(path) + ".data"
    onnx.save(model, path, format="protobuf", save_as_external_data=True, location=location)
