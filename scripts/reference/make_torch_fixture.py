"""Writes tests/fixtures/pytorch.npz: five steps of each optimizer, by PyTorch in float64.

For each case it keeps the lockstep options, the losses and gradient norms, a sample of every
tensor's change, and the outputs afterwards.
"""

import json
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torch_models

SHAPE = (2, 8, 8)
HIDDEN = {"mlp": [12, 9], "cnn": [8]}
OUTPUTS = 5
SAMPLES = 26  # so the third batch is short, and every batch ends in a short grain
STEPS = 5
KEPT_VALUES = 300

Options = dict[str, Any]
OPTIMIZERS: dict[str, Options] = {
    "sgd": {"optimizer": "sgd", "lr": 0.05},
    "momentum": {
        "optimizer": "sgd",
        "lr": 0.05,
        "momentum": 0.9,
        "weight_decay": 0.01,
        "grain": 10,
    },
    "nesterov": {
        "optimizer": "sgd",
        "lr": 0.2,
        "momentum": 0.8,
        "nesterov": True,
        "clip_norm": 0.3,
    },
    "adam": {"optimizer": "adam", "lr": 0.003, "weight_decay": 0.01, "label_smoothing": 0.1},
    "adamw": {"optimizer": "adamw", "lr": 0.003, "weight_decay": 0.5, "no_decay": "*.bias"},
    "rmsprop": {"optimizer": "rmsprop", "lr": 0.0005, "momentum": 0.5, "weight_decay": 0.01},
    "rmsprop-tf": {"optimizer": "rmsprop-tf", "lr": 0.05, "momentum": 0.9},
    "mse": {"optimizer": "sgd", "lr": 0.05, "loss": "mse"},
}


class TensorFlowRmsProp(torch.optim.Optimizer):
    """PyTorch has none, so this follows TensorFlow's formula."""

    def step(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                square = 0.9 * state.get("square", 1.0) + 0.1 * weight.grad**2
                move = group["lr"] * weight.grad / torch.sqrt(square + 1e-10)
                state.update(square=square, move=group["momentum"] * state.get("move", 0.0) + move)
                weight.data -= state["move"]


def make_optimizer(model: torch.nn.Module, options: Options) -> torch.optim.Optimizer:
    decay = options.get("weight_decay", 0)
    groups = [
        {
            "params": [weight],
            "weight_decay": 0 if fnmatch(name, options.get("no_decay", "")) else decay,
        }
        for name, weight in model.named_parameters()
    ]
    given = {key: options[key] for key in ("lr", "momentum", "nesterov") if key in options}
    if options["optimizer"] == "rmsprop-tf":
        return TensorFlowRmsProp(groups, given)
    names = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop"}
    return getattr(torch.optim, names[options["optimizer"]])(groups, **given)


def forward_in_grains(model: torch.nn.Module, x: torch.Tensor, grain: int) -> torch.Tensor:
    """Batch norm normalises each grain alone; its running statistics see the whole batch."""
    for layer in model:
        if isinstance(layer, torch.nn.BatchNorm2d) and grain < len(x):
            layer(x.detach())
            x = torch.cat(
                [
                    F.batch_norm(part, None, None, layer.weight, layer.bias, True)
                    for part in x.split(grain)
                ]
            )
        else:
            x = layer(x)
    return x


def train(options: Options, arrays: dict[str, Any]) -> dict[str, Any]:
    name = options["model"]
    model = torch_models.build(name, SHAPE, HIDDEN[name], OUTPUTS).double()
    start = {key: torch.tensor(arrays[f"start/{name}/{key}"]) for key in model.state_dict()}
    model.load_state_dict(start)
    optimizer = make_optimizer(model, options)
    x = torch.tensor(arrays["x"]).double()
    batches = torch.arange(SAMPLES).split(options["batch"])

    log = []
    for step in range(STEPS):
        rows = batches[step % len(batches)]
        output = forward_in_grains(model, x[rows], options["grain"])
        if options.get("loss") == "mse":
            loss = F.mse_loss(output, torch.tensor(arrays["values"])[rows].double())
        else:
            smoothing = options.get("label_smoothing", 0.0)
            loss = F.cross_entropy(
                output, torch.tensor(arrays["labels"])[rows], label_smoothing=smoothing
            )
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), options.get("clip_norm", np.inf))
        optimizer.step()
        log.append([loss.item(), norm.item()])

    result = {"log": np.array(log), "output": model.eval()(x).detach().numpy()}
    for key, tensor in model.state_dict().items():
        change = (tensor.double() - start[key].double()).numpy().ravel()
        result[f"change/{key}"] = change[:: change.size // KEPT_VALUES | 1]
    return result


def main() -> None:
    torch.manual_seed(0)
    arrays: dict[str, Any] = {
        "x": torch.randn(SAMPLES, *SHAPE).half().numpy(),
        "labels": (torch.randperm(SAMPLES) % OUTPUTS).numpy(),
        "values": torch.randn(SAMPLES, OUTPUTS).half().numpy(),
    }
    cases = {}
    for name, hidden in HIDDEN.items():
        # Half precision only to keep the file small: both sides start from these very values.
        for key, tensor in (
            torch_models.build(name, SHAPE, hidden, OUTPUTS).half().state_dict().items()
        ):
            arrays[f"start/{name}/{key}"] = tensor.numpy()
        for label, chosen in OPTIMIZERS.items():
            case = f"{name}-{label}"
            options = {"model": name, "hidden": ",".join(map(str, hidden)), "batch": 10, "grain": 4}
            options.update(chosen, steps=STEPS, shuffle=False)
            cases[case] = options
            for key, value in train(options, arrays).items():
                arrays[f"{case}/{key}"] = value.astype(np.float32)

    about = {"torch": torch.__version__, "kept_values": KEPT_VALUES, "cases": cases}
    arrays["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
    np.savez_compressed(Path(__file__).parents[2] / "tests/fixtures/pytorch.npz", **arrays)


if __name__ == "__main__":
    main()
