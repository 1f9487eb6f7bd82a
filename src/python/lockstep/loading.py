"""lockstep.load()"""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .checkpoint import open_checkpoint
from .loss_state import LOSS_PREFIX, BatchLoss, state_of_loss

# An h5py dataset, which is read only when needed, or a NumPy array.
Stored = Any

_MOST_SHOWN_MISMATCHES = 20
# How a checkpoint stores the constants of each type, if not as float32.
_CONSTANT_TYPES = {"bool": "?", "uint8": "u1", "int64": "<i8", "uint32": "<i8", "uint64": "<i8"}
_CONSTANT_TYPES |= dict.fromkeys(("int8", "int16", "uint16", "int32"), "<i4")


def load(
    model: nn.Module,
    run: str | os.PathLike[str],
    best: bool = False,
    *,
    raw_weights: bool = False,
    batch_loss: BatchLoss | None = None,
) -> int:
    """Copies a run's weights and buffers into `model`, and returns their step.

    `run` is a run folder or a checkpoint file. A folder gives its newest checkpoint, or with `best`
    that of the best validation. A run with --ema-decay gives its average, unless `raw_weights`.
    `batch_loss` is export()'s, and gets its own tensors. All keep their types and devices.

    Raises ValueError, before anything is changed, if the checkpoint is damaged or does not fit.
    """
    tensors, optional = _tensors_of(unwrapped(model))
    own = state_of_loss(unwrapped(model), batch_loss) if batch_loss else None
    if own is not None:
        own_tensors, own_optional = _tensors_of(own)
        tensors |= {f"{LOSS_PREFIX}.{name}": x for name, x in own_tensors.items()}
        optional |= {f"{LOSS_PREFIX}.{name}" for name in own_optional}
    with open_checkpoint(run, best) as checkpoint, torch.no_grad():
        state = checkpoint.group("model") | ({} if raw_weights else checkpoint.group("average"))
        if not any(name.startswith(f"{LOSS_PREFIX}.") for name in tensors):
            state = {k: x for k, x in state.items() if not k.startswith(f"{LOSS_PREFIX}.")}
        constants, aliases = _constants_of(checkpoint.group("assets"), state, tensors)
        pairs, mismatches = _match(tensors, optional, state, constants, aliases)
        if mismatches:
            shown = mismatches[:_MOST_SHOWN_MISMATCHES]
            shown += [f"and {len(mismatches) - len(shown)} more"] * (shown != mismatches)
            raise ValueError("\n  ".join([f"{os.fspath(run)} does not fit the model:", *shown]))
        for tensor, stored in pairs:
            values = _read(stored, tensor)
            # A wider tensor that training left alone keeps the digits that float32 lacks.
            is_wider = tensor.element_size() > values.element_size()
            is_kept = is_wider or not tensor.requires_grad
            if not (is_kept and torch.equal(tensor.cpu().to(values.dtype), values)):
                tensor.copy_(values)
        return int(checkpoint.file.attrs["step"])


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside DistributedDataParallel, DataParallel and torch.compile()."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


def _plain_name(name: str) -> str:
    """torch.compile() adds this part, also to single layers."""
    return name.replace("_orig_mod.", "")


def _tensors_of(model: nn.Module) -> tuple[dict[str, Tensor], set[str]]:
    """The model's tensors under all their names, and the names that a checkpoint may lack."""
    saved = {k: x for k, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    tensors = {
        f"{prefix}.{name}".removeprefix("."): x
        for prefix, layer in model.named_modules(remove_duplicate=False)
        for name, x in (vars(layer) | layer._buffers | layer._parameters).items()
        if isinstance(x, Tensor)
    }
    # A hook may rename a tensor in the state_dict, or put a copy there, which is no use here.
    own = {id(x) for x in tensors.values()}
    tensors |= {name: x for name, x in saved.items() if id(x) in own}
    needed = {id(x) for x in (*saved.values(), *model.parameters())}
    optional = {_plain_name(name) for name, x in tensors.items() if id(x) not in needed}
    return {_plain_name(name): x for name, x in tensors.items()}, optional


def _captured_constants(assets: Mapping[str, Stored]) -> tuple[dict[str, Stored], dict[str, str]]:
    entries = json.loads(assets["captured-description"][()].tobytes())["tensors"]
    data = assets["captured-constants"][()]
    constants, offset = {}, 0
    for entry in entries:
        if entry["role"] in ("constant", "counter"):
            dtype = np.dtype(_CONSTANT_TYPES.get(entry["dtype"], "<f4"))
            values = np.frombuffer(data, dtype, math.prod(entry["shape"]), offset)
            # That prefix marks what is outside the state_dict, as a non-persistent buffer.
            constants[entry["name"].removeprefix("constant/")] = values.reshape(entry["shape"])
            offset += values.nbytes
    return constants, {alias: x["name"] for x in entries for alias in x.get("aliases", ())}


def _onnx_constants(
    graph: Stored, state: Mapping[str, Stored]
) -> tuple[dict[str, Stored], dict[str, str]]:
    import onnx

    model = onnx.load_from_string(graph[()].tobytes())
    kept = [x for x in model.graph.initializer if x.name not in state]
    prefix = "lockstep.alias:"
    labels = [x for x in model.metadata_props if x.key.startswith(prefix)]
    aliases = {x.key.removeprefix(prefix): x.value for x in labels}
    return {x.name: onnx.numpy_helper.to_array(x) for x in kept}, aliases


def _constants_of(
    assets: Mapping[str, Stored], state: Mapping[str, Stored], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Stored], dict[str, str]]:
    """The buffers that the graph holds in place of /model, and the further names of tied tensors.

    A model that is built anew needs them too: they may be random, or pretrained statistics.
    """
    if "captured-description" in assets:
        return _captured_constants(assets)
    if "onnx-graph" in assets and tensors.keys() - state.keys():
        return _onnx_constants(assets["onnx-graph"], state)
    return {}, {}


def _read(stored: Stored, like: Tensor) -> Tensor:
    values = torch.from_numpy(np.require(stored[()], requirements="WA"))
    return torch.view_as_complex(values) if like.is_complex() else values


def _objection(tensor: Tensor, stored: Stored) -> str | None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "has no memory yet; run the model once, or call to_empty()"
    if tensor.layout != torch.strided or hasattr(tensor, "device_mesh"):
        return "is sparse or sharded; load into a plain model first"
    shape = (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)
    if stored.shape != shape:
        return f"has the shape {shape}, but the checkpoint's has {stored.shape}"
    if tensor.is_complex() or tensor.dtype in (torch.float32, torch.float64, torch.bfloat16):
        return None
    values = _read(stored, tensor)
    converted = values.to(tensor.dtype).to(values.dtype)
    if tensor.is_floating_point():
        is_held = torch.equal(converted.isfinite(), values.isfinite())
    else:
        is_held = torch.equal(converted, values)
    return None if is_held else f"is {tensor.dtype}, which cannot hold the checkpoint's values"


def _match(
    tensors: Mapping[str, Tensor],
    optional: set[str],
    state: Mapping[str, Stored],
    constants: Mapping[str, Stored],
    aliases: Mapping[str, str],
) -> tuple[list[tuple[Tensor, Stored]], list[str]]:
    """Pairs each of the model's tensors with its values, and lists what does not fit."""
    # The model that was exported may have been inside DistributedDataParallel.
    was_wrapped = all(x.startswith("module.") and _plain_name(x) not in tensors for x in state)

    def own_name(name: str) -> str:
        return _plain_name(name).removeprefix("module." if was_wrapped else "")

    values = {**constants, **state}
    values |= {alias: values[name] for alias, name in aliases.items() if name in values}
    values = {own_name(name): stored for name, stored in values.items()}
    trained = {own_name(name) for name in state}
    known = tensors.keys() | {
        own_name(x) for alias, x in aliases.items() if own_name(alias) in tensors
    }
    mismatches = [f"{name} is not in the model" for name in sorted(trained - known)]

    names_by_tensor: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        names_by_tensor.setdefault(id(tensor), []).append(name)
    pairs = []
    for names in names_by_tensor.values():
        tensor, found = tensors[names[0]], [name for name in names if name in values]
        is_needed = not optional.issuperset(names) or not trained.isdisjoint(names)
        if not found:
            mismatches += [f"{names[0]} is not in the checkpoint"] * is_needed
            continue
        stored = values[found[0]]
        others = [values[name] for name in found if values[name] is not stored]
        if any(not np.array_equal(other[()], stored[()]) for other in others):
            mismatches.append(f"{' and '.join(found)} are tied, but differ in the checkpoint")
        elif objection := _objection(tensor, stored):
            # A constant outside the state_dict may be a cache that has grown since.
            mismatches += [f"{found[0]} {objection}"] * is_needed
        else:
            pairs.append((tensor, stored))
    return pairs, mismatches
