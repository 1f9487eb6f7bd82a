"""Writes tests/fixtures/monitor.json: what PyTorch's forward hooks see in three steps, in float64.

The samples and the first weights are those of tests/fixtures/pytorch.npz.
"""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torch_models
from make_torch_fixture import HIDDEN, OUTPUTS, SAMPLES, SHAPE

FIXTURES = Path(__file__).parents[2] / "tests/fixtures"
# The third batch is short, and every batch ends in a short grain.
RECIPE: dict[str, Any] = {"batch": 10, "grain": 4, "steps": 3, "lr": 0.05, "momentum": 0.9}
THRESHOLDS = [0, 0.05]

Outputs = dict[str, list[torch.Tensor]]


def keep_output(outputs: Outputs, layer: str, _module: Any, _inputs: Any, y: torch.Tensor) -> None:
    outputs[layer].append(y.detach().clone())


def mean_and_spread(y: torch.Tensor) -> list[float]:
    return [y.mean().item(), (y - y.mean()).abs().max().item()]


def centre(y: torch.Tensor) -> torch.Tensor:
    return y[:, :, y.shape[2] // 2, y.shape[3] // 2] if y.dim() == 4 else y


def describe(weight: torch.Tensor, before: torch.Tensor) -> dict[str, Any]:
    values = weight.detach().numpy()
    moved = (weight - before).norm() / before.norm()
    assert weight.grad is not None
    return {
        "gnorm": weight.grad.norm().item(),
        "update_ratio": moved.item() if before.any() else None,
        "min": values.min(),
        "median": np.median(values),
        "max": values.max(),
        "above": {str(threshold): int((values > threshold).sum()) for threshold in THRESHOLDS},
    }


def watch(name: str, arrays: Any) -> list[dict[str, Any]]:
    model = torch_models.build(name, SHAPE, HIDDEN[name], OUTPUTS).double()
    start = {key: torch.tensor(arrays[f"start/{name}/{key}"]) for key in model.state_dict()}
    model.load_state_dict(start)
    outputs: Outputs = defaultdict(list)
    for layer, module in model.named_children():
        if list(module.parameters()):
            module.register_forward_hook(partial(keep_output, outputs, layer))
    optimizer = torch.optim.SGD(model.parameters(), RECIPE["lr"], RECIPE["momentum"])
    x = torch.tensor(arrays["x"]).double()
    labels = torch.tensor(arrays["labels"])

    steps = []
    for rows in torch.arange(SAMPLES).split(RECIPE["batch"]):
        outputs.clear()
        before = {key: weight.detach().clone() for key, weight in model.named_parameters()}
        logits = torch.cat([model(x[grain]) for grain in rows.split(RECIPE["grain"])])
        optimizer.zero_grad()
        F.cross_entropy(logits, labels[rows]).backward()
        optimizer.step()
        maps = {layer: torch.cat(grains) for layer, grains in outputs.items()}
        steps.append(
            {
                "centre": {layer: mean_and_spread(centre(y)) for layer, y in maps.items()},
                "whole": {layer: mean_and_spread(y) for layer, y in maps.items()},
                "parameters": {
                    key: describe(weight, before[key]) for key, weight in model.named_parameters()
                },
            }
        )
    return steps


def main() -> None:
    arrays = np.load(FIXTURES / "pytorch.npz")
    models = {name: watch(name, arrays) for name in ("mlp", "cnn")}
    fixture = {"torch": torch.__version__, "recipe": RECIPE, "models": models}
    (FIXTURES / "monitor.json").write_text(json.dumps(fixture) + "\n")


if __name__ == "__main__":
    main()
