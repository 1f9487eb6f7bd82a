"""Exports a PyTorch module to ONNX so that lockstep trains exactly that module.

A plain torch.onnx.export() is for inference: it folds batch norm away, renames and merges
parameters, and does not say which tensors are buffers. docs/onnx.md has the round trip.

ONNX holds one forward pass. So export() first runs the module, and refuses what one pass cannot
hold. It then exports, and compares the exported program's outputs and gradients with the module's.
"""

import copy
import os
import warnings
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from . import checks
from .checks import FEWER_ROWS, MORE_ROWS
from .wrapper import WRAPPED, Batch, Loss, Wrapper

# Protobuf ends at 2 GiB. Larger weights go into PATH.data.
MAX_BYTES_INSIDE = 1800 << 20
# The exporter takes an extent of 1 for a constant.
EXPORTED_ROWS = 3


def export(
    module: nn.Module,
    samples: Tensor | dict[str, Tensor],
    path: str | os.PathLike[str],
    *,
    loss: Loss | None = None,
    targets: Tensor | None = None,
    opset: int = 18,
) -> None:
    """Writes `module`, with its present weights, for `lockstep train --model PATH`.

    `samples` is an example batch, of any size. For a module with several inputs it is a dict of
    forward()'s arguments, in their order, under the names that their arrays have in the data.
    `loss(module(samples), targets)` gives a loss for each sample or position; train such a file
    with `--loss output`.

    A module in eval mode is exported in training mode. In a module that is in training mode,
    layers that you put in eval mode stay so. The module itself does not change.

    Raises ValueError if lockstep would train or predict otherwise than PyTorch.
    """
    if (loss is None) != (targets is None):
        raise ValueError("give loss and example targets together")
    examples = dict(samples) if isinstance(samples, dict) else {"samples": samples}
    if targets is not None:
        examples["targets"] = targets
    batches = {
        rows: tuple(x.detach()[torch.arange(rows) % len(x)].cpu() for x in examples.values())
        for rows in (FEWER_ROWS, EXPORTED_ROWS, MORE_ROWS)
    }
    checks.refuse_backward_hooks(module)
    if isinstance(loss, nn.Module):
        checks.refuse_backward_hooks(loss)
        loss = copy.deepcopy(loss).cpu()
    traced = copy.deepcopy(module).cpu()
    if not traced.training:
        traced.train()
    roles, aliases = _roles(traced)
    state = traced.state_dict()
    wrapper = Wrapper(traced, loss)

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        _prepare(traced)
        # A copy, because a module's own eval() may change it, as by merging LoRA weights.
        in_eval_mode = Wrapper(copy.deepcopy(traced), loss)
        in_eval_mode.module.eval()
        trial = checks.try_forward_pass(wrapper, batches[FEWER_ROWS])
        checks.check_repeatable(wrapper, batches[FEWER_ROWS])
        checks.check_eval_mode(wrapper, in_eval_mode, batches[FEWER_ROWS])
        del in_eval_mode
        mixes_samples = checks.mixes_samples(wrapper, batches[FEWER_ROWS], batches[MORE_ROWS])
        with wrapper.rewritten(trial.stops_gradients, trial.calls_len):
            program = _convert(wrapper, batches[EXPORTED_ROWS], list(examples), opset)
        checks.check_any_batch_size(program.exported_program)
        checks.check_program(
            wrapper, program.exported_program, batches[FEWER_ROWS], batches[MORE_ROWS]
        )

    model = program.model_proto
    _restore_names(model.graph, aliases)
    _store_state(model.graph, {name: state[name] for name in roles})
    _drop_notes(model.graph)
    labels = {f"lockstep.role:{name}": role for name, role in roles.items()}
    labels |= {f"lockstep.alias:{second}": first for second, first in aliases.items()}
    if mixes_samples:
        labels["lockstep.mixes_samples"] = "true"
    onnx.helper.set_model_props(model, labels)
    _save(model, os.fspath(path), sum(state[name].nbytes for name in roles))


def accept(path: str | os.PathLike[str]) -> None:
    """Marks a file from another exporter as the model to train, whatever it was exported from."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    labels = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, labels | {"lockstep.accepted": "true"})
    partial = f"{os.fspath(path)}.partial"
    onnx.save(model, partial, format="protobuf")
    os.replace(partial, path)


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


def _prepare(module: nn.Module) -> None:
    for layer in module.modules():
        # The graph then holds the running statistics, and their role tells lockstep to move them.
        # eval() would also stop a dropout inside the layer.
        if isinstance(layer, _BatchNorm) and layer.track_running_stats:
            layer.training = False
    # A layer that starts at zero would hide the layers around it from the checks. The file gets
    # its weights from the state_dict, which keeps the old values.
    for parameter in module.parameters():
        if parameter.requires_grad and not parameter.any():
            parameter.data = 0.02 * torch.rand_like(parameter)


# ---- The file


def _bernoulli(like: Any, p: float = 0.5, generator: Any = None) -> Any:
    """Dropout2d and stochastic depth draw such masks. Outside training this one is its mean."""
    from onnxscript import opset18 as op

    mean = op.Expand(op.CastLike(p, like), op.Shape(like))
    return op.Dropout(mean, op.Constant(value_float=1 - p))[0]


def _convert(wrapper: Wrapper, inputs: Batch, names: list[str], opset: int) -> Any:
    batch = torch.export.Dim("batch")
    with warnings.catch_warnings():
        # The exporter warns of training mode, which is the aim here, and of deprecations in itself.
        warnings.filterwarnings("ignore", "(?s).*training mode")
        warnings.filterwarnings("ignore", ".*The axis name: batch")
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", FutureWarning)
        return torch.onnx.export(
            wrapper,
            inputs,
            input_names=names,
            output_names=["output"] if wrapper.loss is None else ["loss", "output"],
            opset_version=opset,
            dynamo=True,
            optimize=False,
            verbose=False,
            dynamic_shapes=(tuple({0: batch} for _ in inputs),),
            custom_translation_table={torch.ops.aten.bernoulli.p: _bernoulli},
        )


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
