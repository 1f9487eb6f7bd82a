"""Writes tests/fixtures/vision.npz: one step of each vision model, by PyTorch in float64.

For each case it keeps the lockstep options, the tensors' names and shapes, the losses, and a few
projections of each gradient and of each running statistic's change.
"""

import json
from collections import defaultdict
from dataclasses import fields
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torch_models
import vision_arrays
from torch import nn
from vision_arrays import CLASSES, GRAIN

Options = dict[str, Any]
Shape = tuple[int, int, int]
Tensors = dict[str, torch.Tensor]

NARROW = {"model": "resnet18", "width_multiplier": 0.25}
CODES = NARROW | {"vq_codes": 19, "vq_splits": 4, "vq_beta": 0.002, "vq_gamma": 0.003}
ALL_BUT_CODES = "conv1.*,bn1.*,layer*,fc.*"
CASES: dict[str, tuple[Shape, Options]] = {
    "resnet20": ((3, 8, 7), {"model": "resnet20"}),
    "resnet18": ((3, 33, 36), NARROW),
    "resnet50": ((3, 33, 20), {"model": "resnet50", "width_multiplier": 0.125}),
    "mobilenet_v1": (
        (3, 35, 33),
        {"model": "mobilenet_v1", "width_multiplier": 0.25, "bn_decay": 0.7, "bn_epsilon": 1e-3},
    ),
    "partly-frozen": ((1, 33, 20), NARROW | {"freeze": "conv1.*,bn1.*,layer1.*,layer3.*"}),
    "vq-1": ((3, 16, 20), CODES | {"vq_norm": "1", "freeze": ALL_BUT_CODES}),
    "vq-2": ((3, 16, 20), CODES | {"freeze": ALL_BUT_CODES}),
    "vq-inf": ((3, 16, 20), CODES | {"vq_norm": "inf", "freeze": ALL_BUT_CODES}),
    "vq-replace": ((3, 16, 20), CODES | {"vq_replace": 3, "freeze": ALL_BUT_CODES}),
    "vq-straight-through": ((3, 8, 7), CODES | {"model": "resnet20", "vq_splits": 2}),
}


def build(shape: Shape, options: Options) -> nn.Sequential:
    known = {field.name for field in fields(torch_models.VisionOptions)}
    chosen = torch_models.VisionOptions(**{key: options[key] for key in known & set(options)})
    model = torch_models.build(options["model"], shape, [], CLASSES, chosen)
    for name, weight in model.named_parameters():
        patterns = options.get("freeze", "").split(",")
        weight.requires_grad = not any(fnmatch(name, pattern) for pattern in patterns)
    return model


def load_weights(model: nn.Module) -> None:
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.tensor(vision_arrays.weights(name, tensor.shape)))


def step(model: nn.Sequential, x: torch.Tensor, labels: torch.Tensor) -> tuple[Tensors, Tensors]:
    """Returns the figures of the log, and each gradient or change of a running statistic.

    Batch norm normalises each grain alone; its running statistics see the whole batch.
    """
    load_weights(model)
    model.zero_grad()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    quantisers = [layer for layer in model if isinstance(layer, torch_models.Quantiser)]
    for quantiser in quantisers:
        quantiser.seen.clear()
    inputs: dict[nn.Module, list[torch.Tensor]] = defaultdict(list)
    hooks = []
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d) and norm.train(norm.weight.requires_grad).training:
            hooks.append(norm.register_forward_pre_hook(lambda m, x: inputs[m].append(x[0].data)))

    figures = {"loss": F.cross_entropy(torch.cat([model(part) for part in x.split(GRAIN)]), labels)}
    for quantiser in quantisers:
        figures["vq_losses"] = quantiser.losses()
        figures["loss"] = figures["loss"] + figures["vq_losses"].sum()
    figures["loss"].backward()
    tensors = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}

    for hook in hooks:
        hook.remove()
    model.load_state_dict(before)
    for layer, parts in inputs.items():
        layer(torch.cat(parts))
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and not tensor.equal(before[name]):
            tensors[name] = tensor - before[name]
    return figures, tensors


def worst_error(got: Tensors, exact: Tensors) -> float:
    return max(float((got[name] - exact[name]).norm() / exact[name].norm()) for name in exact)


def is_far_from_kinks(model: nn.Sequential, x: torch.Tensor, labels: torch.Tensor) -> bool:
    """Whether the gradient is smooth this near x. Else rounding decides which side a ReLU takes."""
    nudge = 5e-6 * torch.randn_like(x)
    here, ahead, behind = (step(model, x + side * nudge, labels)[1] for side in (0, 1, -1))
    return worst_error({name: (ahead[name] + behind[name]) / 2 for name in here}, here) < 1e-5


def replace_codes(quantiser: torch_models.Quantiser, replaced: int) -> Tensors:
    pieces = torch.cat(quantiser.seen)
    nearest = quantiser.distances(pieces).min(1)
    usage = nearest.indices.bincount(minlength=len(quantiser.codebook))
    farthest = nearest.values.argsort(descending=True, stable=True)
    least_used = usage.argsort(stable=True)[:replaced]
    quantiser.codebook.data[least_used] = pieces[farthest[:replaced]]
    assert quantiser.codebook.grad is not None
    quantiser.codebook.grad[least_used] = 0  # the test reads the velocity, which starts afresh
    return {"vq_usage": usage, "codebook": quantiser.codebook}


def make_case(shape: Shape, options: Options) -> tuple[Options, dict[str, Any]]:
    model = build(shape, options).double()
    for seed in range(30):
        x, labels = map(torch.tensor, vision_arrays.samples(seed, shape))
        if is_far_from_kinks(model, x.double(), labels):
            break
    else:
        raise SystemExit(f"no images keep {options} far from its kinks; choose smaller ones")
    figures, tensors = step(model, x.double(), labels)
    fp32_error = worst_error(step(build(shape, options), x, labels)[1], tensors)
    for layer in model:
        if isinstance(layer, torch_models.Quantiser):
            figures |= replace_codes(layer, options.get("vq_replace", 0))
    figures["val_loss"] = F.cross_entropy(model.eval()(x.double()), labels)

    about = {
        "options": options,
        "shape": shape,
        "seed": seed,
        "tensors": {name: list(tensor.shape) for name, tensor in model.state_dict().items()},
        "moved": list(tensors),
        "fp32_error": fp32_error,
    }
    arrays = {name: figure.detach().numpy() for name, figure in figures.items()}
    arrays["norms"] = np.array([tensor.norm() for tensor in tensors.values()], np.float32)
    arrays["projections"] = np.array(
        [vision_arrays.projections(name, tensor.numpy()) for name, tensor in tensors.items()],
        np.float32,
    )
    return about, arrays


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    cases = {}
    arrays: dict[str, Any] = {}
    for case, (shape, options) in CASES.items():
        cases[case], own = make_case(shape, options)
        arrays |= {f"{case}/{name}": array for name, array in own.items()}
        print(f"{case}: seed {cases[case]['seed']}, fp32 error {cases[case]['fp32_error']:.1e}")
    about = {"torch": torch.__version__, "cases": cases}
    arrays["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
    np.savez_compressed(Path(__file__).parents[2] / "tests/fixtures/vision.npz", **arrays)


if __name__ == "__main__":
    main()
