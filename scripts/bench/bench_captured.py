"""Times captured models beside eager PyTorch, and beside their built-in twins, on one thread.

By default the models are cnn, resnet20 and gpt at the sizes of jobs/bench. --models names a Python
file whose MODELS has, by name, functions that each give a module and one batch. Files that --folder
already holds are not exported again. It needs the lockstep package and binary.
"""

import argparse
import configparser
import json
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import lockstep
import torch
from lockstep.training import find_program
from torch import Tensor, nn

ROOT = Path(__file__).resolve().parents[2]
TWINS = ("cnn", "resnet20", "gpt")
Example = tuple[nn.Module, dict[str, Tensor]]


class WithLoss(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.net(x).flatten(0, -2), y.flatten())


def recipe_path(name: str) -> Path:
    return ROOT / "jobs/bench" / f"{name}.ini"


def twin(name: str) -> Example:
    """One grain of the built-in model's recipe, in PyTorch."""
    sys.path.append(str(ROOT / "scripts/reference"))
    import torch_peer

    file = configparser.ConfigParser()
    file.read_string("[recipe]\n" + recipe_path(name).read_text())
    recipe = torch_peer.DEFAULTS | dict(file["recipe"])
    torch_peer.VOCABULARY_MULTIPLE = 1
    workload = torch_peer.text_workload if name == "gpt" else torch_peer.image_workload
    net, [(x, y), *_] = workload(recipe, int(recipe.get("grain", 32)))
    return WithLoss(net), {"x": x, "y": y}


def lockstep_rate(seconds: float, *words: object) -> float:
    options = ["--threads", 1, "--loader-threads", 1, "--seconds", seconds, "--json"]
    command = [str(word) for word in (find_program(None), "bench", *words, *options)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return float(json.loads(result.stdout)["samples_per_s"])


def eager_rate(seconds: float, model: nn.Module, batch: dict[str, Tensor]) -> float:
    trained = [weights for weights in model.parameters() if weights.requires_grad]
    is_real = not any(weights.is_complex() for weights in trained)
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=is_real)
    ends: list[float] = []
    while len(ends) < 3 or ends[-1] - ends[0] < seconds:
        optimizer.zero_grad()
        output = model(**{name: values.detach() for name, values in batch.items()})
        (output if isinstance(output, Tensor) else output["loss"]).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return len(next(iter(batch.values()))) * (len(ends) - 1) / (ends[-1] - ends[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/captured")
    parser.add_argument("--rounds", type=int, default=5, help="0 only exports")
    parser.add_argument("--seconds", type=float, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    options.folder.mkdir(parents=True, exist_ok=True)
    models: dict[str, Callable[[], Example]] = {name: partial(twin, name) for name in TWINS}
    models = runpy.run_path(options.models)["MODELS"] if options.models else models

    ratios = []
    for name, make in models.items():
        torch.manual_seed(0)
        model, batch = make()
        file, data = (options.folder / f"{name}.{suffix}" for suffix in ("lockstep", "h5"))
        if not file.exists():
            lockstep.export(model.train(), batch, file)
            lockstep.pack({key: torch.cat([x] * 64) for key, x in batch.items()}, data)
        rows = len(next(iter(batch.values())))
        step = ("--batch", rows, "--optimizer", "adamw", "--lr", 1e-5)
        to_eager, to_twin = [], []
        for _ in range(options.rounds):
            rate = lockstep_rate(options.seconds, "--model", file, "--data", data, *step)
            to_eager.append(rate / eager_rate(options.seconds, model.train(), batch))
            if not options.models:
                built_in = (recipe_path(name), "--momentum", 0, "--weight-decay", 0, *step)
                to_twin.append(rate / lockstep_rate(options.seconds, *built_in))
        if to_eager:
            ratios.append(statistics.median(to_eager))
            of_twin = f", {statistics.median(to_twin):.2f} x built-in" if to_twin else ""
            print(f"{name}: {ratios[-1]:.2f} x eager{of_twin}", flush=True)
    if ratios:
        print(f"median {statistics.median(ratios):.2f}, lowest {min(ratios):.2f} x eager")


if __name__ == "__main__":
    main()
