"""Checks that lockstep gives PyTorch's logits with a pretrained ResNet from the Hugging Face Hub.

It needs torch, safetensors, h5py and huggingface_hub, and exits with 1 if the logits differ.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import torch
import torch.nn.functional as F
import torch_models
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

TOLERANCE = 1e-3
SHAPE = (3, 224, 224)
CLASSES = 1000


def images(count: int) -> torch.Tensor:
    """Noise with detail at every scale, as in a photograph."""
    torch.manual_seed(0)
    layers = [torch.randn(count, SHAPE[0], edge, edge) for edge in (3, 7, 14, 28, 56, 112)]
    return torch.stack([F.interpolate(x, SHAPE[1:], mode="bilinear") for x in layers]).sum(0) / 2


def lockstep_logits(program: str, model: str, weights: str, x: torch.Tensor) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as folder:
        data, run, logits = (f"{folder}/{name}" for name in ("data.h5", "run", "logits.h5"))
        with h5py.File(data, "w") as file:
            file.update(x=x.numpy(), y=range(len(x)))
        load = ["--model", model, "--classes", str(CLASSES), "--init-from", weights]
        load += ["--divide-by", "1", "--mean", "0", "--std", "1"]  # x is normalised already
        for command in (
            ["train", *load, "--batch", "1", "--steps", "0", "--out", run],
            ["predict", run, "--out", logits],
        ):
            subprocess.run([program, *command, "--data", data], check=True, stdout=sys.stderr)
        with h5py.File(logits) as file:
            return torch.tensor(file["output"][()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["resnet18", "resnet50"], default="resnet18")
    parser.add_argument("--weights", help="a safetensors file (default: timm/MODEL.a1_in1k)")
    parser.add_argument("--program", default=str(Path(__file__).parents[2] / "build/lockstep"))
    options = parser.parse_args()
    repository = f"timm/{options.model}.a1_in1k"
    weights = options.weights or hf_hub_download(repository, "model.safetensors")

    x = images(4)
    model = torch_models.build(options.model, SHAPE, [], CLASSES).eval()
    model.load_state_dict(load_file(weights))
    with torch.no_grad():
        expected = model(x)
    got = lockstep_logits(options.program, options.model, weights, x)

    difference = float((got - expected).abs().max())
    print(
        f"{options.weights or repository}: logits from {expected.min():.1f} to "
        f"{expected.max():.1f} differ from PyTorch's by at most {difference:.1e}"
    )
    sys.exit(0 if difference <= TOLERANCE else 1)


if __name__ == "__main__":
    main()
