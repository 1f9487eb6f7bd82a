#!/usr/bin/env python3
"""BRUNO in PyTorch, written apart from the product: with masks, and the process as a recurrence.

`fixture` writes the float64 results that tests/models/bruno_test.cpp compares with.
`train` runs jobs/recipes/bruno.ini and prints the test set's bits per value.
"""

import argparse
import gzip
import math
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

FIXTURES = Path(__file__).resolve().parents[2] / "tests/fixtures"


class WeightNormed(nn.Module):
    def __init__(self, inputs: int, outputs: int, window: int = 0) -> None:
        super().__init__()
        shape = (outputs, inputs, window, window) if window else (outputs, inputs)
        self.weight_v = nn.Parameter(0.05 * torch.randn(shape))
        self.weight_g = nn.Parameter(torch.ones(outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.window = window
        self.calibrated = False

    def apply_weight(self, x: Tensor) -> Tensor:
        factor = self.weight_g / self.weight_v.flatten(1).norm(dim=1)
        if self.window:
            weight = self.weight_v * factor[:, None, None, None]
            return functional.conv2d(x, weight, self.bias, padding=self.window // 2)
        return functional.linear(x, self.weight_v * factor[:, None], self.bias)

    def forward(self, x: Tensor) -> Tensor:
        if not self.calibrated:
            with torch.no_grad():
                outputs = self.apply_weight(x).transpose(0, 1).flatten(1)
                self.weight_g.copy_(torch.rsqrt(outputs.var(1, correction=0) + 1e-10))
                self.bias.copy_(-outputs.mean(1) * self.weight_g)
            self.calibrated = True
        return self.apply_weight(x)


def zeroed(layer: nn.Module) -> nn.Module:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class DenseCoupling(nn.Module):
    def __init__(self, width: int, hidden: int, turn: int) -> None:
        super().__init__()
        self.kept = torch.arange(width) % 2 == turn % 2
        self.fc1 = WeightNormed(int(self.kept.sum()), hidden)
        self.fc2 = WeightNormed(hidden, hidden)
        self.scale = zeroed(nn.Linear(hidden, int((~self.kept).sum())))
        self.shift = zeroed(nn.Linear(hidden, int((~self.kept).sum())))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        features = functional.elu(self.fc2(functional.elu(self.fc1(x[:, self.kept]))))
        s = torch.tanh(self.scale(features))
        y = x.clone()
        y[:, ~self.kept] = x[:, ~self.kept] * s.exp() + self.shift(features)
        return y, s.sum(1)


class Block(nn.Module):
    def __init__(self, filters: int) -> None:
        super().__init__()
        self.conv1 = WeightNormed(filters, filters, 3)
        self.conv2 = WeightNormed(filters, filters, 3)

    def forward(self, x: Tensor) -> Tensor:
        return functional.elu(x + self.conv2(functional.elu(self.conv1(x))))


class ConvCoupling(nn.Module):
    def __init__(
        self, channels: int, filters: int, blocks: int, by_channel: bool, turn: int
    ) -> None:
        super().__init__()
        self.input = WeightNormed(channels, filters, 1)
        self.blocks = nn.Sequential(*(Block(filters) for _ in range(blocks)))
        self.scale = zeroed(nn.Conv2d(filters, channels, 1))
        self.shift = zeroed(nn.Conv2d(filters, channels, 1))
        self.by_channel = by_channel
        self.turn = turn

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        _, channels, height, width = x.shape
        if self.by_channel:
            kept = (torch.arange(channels) < channels // 2)[:, None, None]
        else:
            kept = (torch.arange(height)[:, None] + torch.arange(width)) % 2 == 0
        b = (~kept if self.turn % 2 else kept).to(x.dtype)
        features = self.blocks(functional.elu(self.input(b * x)))
        s = torch.tanh(self.scale(features))
        y = b * x + (1 - b) * (x * s.exp() + self.shift(features))
        return y, ((1 - b) * s).flatten(1).sum(1)


class Process(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.v = nn.Parameter(torch.full((width,), math.log(math.e - 1)))
        self.corr = nn.Parameter(torch.full((width,), math.log(0.1 / 0.9)))
        self.nu = nn.Parameter(torch.full((width,), math.log(998)))

    def forward(self, z: Tensor) -> Tensor:
        """From (sequences, places, width) to each place's log density."""
        v = functional.softplus(self.v) ** 2
        r = torch.sigmoid(self.corr) * v
        nu = 2 + self.nu.exp()
        total = squares = torch.zeros_like(z[:, 0])
        densities = []
        for n, value in enumerate(z.unbind(1)):
            d = r / (v + (n - 1) * r)
            beta = (squares - d * total**2) / (v - r)
            m = nu + n
            variance = (v - n * r * d) * (nu + beta - 2) / (m - 2)
            peak = (torch.lgamma((m.double() + 1) / 2) - torch.lgamma(m.double() / 2)).to(z.dtype)
            tail = (m + 1) / 2 * torch.log1p((value - d * total) ** 2 / ((m - 2) * variance))
            densities.append((peak - torch.log((m - 2) * math.pi * variance) / 2 - tail).sum(1))
            total = total + value
            squares = squares + value**2
        return torch.stack(densities, 1)


class Bruno(nn.Module):
    def __init__(
        self, shape: tuple[int, ...], hidden: int, couplings: int, filters: int = 0, blocks: int = 0
    ) -> None:
        super().__init__()
        stages = [(1, False, 3), (4, True, 3), (2, False, 4)] if filters else []
        self.conv = nn.ModuleList(
            ConvCoupling(shape[0] * factor, filters, blocks, by_channel, turn)
            for factor, by_channel, turns in stages
            for turn in range(turns)
        )
        self.dense = nn.ModuleList(
            DenseCoupling(math.prod(shape), hidden, i) for i in range(couplings)
        )
        self.process = Process(math.prod(shape))

    def forward(self, sequences: Tensor) -> Tensor:
        """From values in [0, 1) to each image's loss."""
        a = 1e-5
        u = (1 - a) * sequences.flatten(0, 1) + a / 2
        x = torch.log(u) - torch.log1p(-u)
        log_det = (math.log((1 - a) / 256) - torch.log(u) - torch.log1p(-u)).flatten(1).sum(1)
        aside = x[:, :0]
        for index, coupling in enumerate(self.conv):
            if index == 3:
                x = functional.pixel_unshuffle(x, 2)
            if index == 6:
                aside, x = x.chunk(2, 1)
            x, more = coupling(x)
            log_det = log_det + more
        x = torch.cat([aside.flatten(1), x.flatten(1)], 1)
        for coupling in self.dense:
            x, more = coupling(x)
            log_det = log_det + more
        places = sequences.shape[:2]
        return -(self.process(x.unflatten(0, places)) + log_det.unflatten(0, places))


def write_fixture() -> None:
    torch.manual_seed(0)
    tensors = {}
    for name, model in {
        "dense": Bruno((1, 3, 5), 6, 3),
        "conv": Bruno((2, 4, 4), 4, 2, 2, 1),
    }.items():
        shape = (3, 4, 1, 3, 5) if name == "dense" else (3, 4, 2, 4, 4)
        x = torch.randint(0, 2**24, shape) / 2**24
        # Heads of zeros would leave most gradients at zero.
        with torch.no_grad():
            for key, parameter in model.named_parameters():
                if "scale" in key or "shift" in key or "process" in key:
                    parameter += 0.2 * torch.randn_like(parameter)
            model.process.nu -= 4 * torch.rand_like(model.process.nu)
        model(x)
        loss = model.double()(x.double()).mean()
        loss.backward()
        parameters = list(model.parameters())
        tensors[f"{name}/input"] = x
        tensors[f"{name}/loss"] = loss.detach().float()
        names = [key for key, _ in model.named_parameters()]
        for key, parameter in zip(names, parameters, strict=True):
            assert parameter.grad is not None
            tensors[f"{name}/{key}"] = torch.stack([parameter.detach(), parameter.grad]).float()
    save_file(tensors, FIXTURES / "bruno.safetensors")


def class_images(folder: Path, prefix: str) -> list[Tensor]:
    def read(kind: str, header: int) -> Tensor:
        content = gzip.decompress((folder / f"{prefix}-{kind}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).copy())

    images = read("images-idx3", 16).view(-1, 1, 28, 28)
    labels = read("labels-idx1", 8)
    return [images[labels == label] for label in range(10)]


def dequantised(images: Tensor) -> Tensor:
    return (images + torch.randint(0, 2**16, images.shape) / 2**16) / 256


def train(folder: Path, steps: int) -> None:
    torch.manual_seed(0)
    classes = class_images(folder, "train")
    model = Bruno((1, 28, 28), 512, 6)
    squares = {key: torch.ones_like(parameter) for key, parameter in model.named_parameters()}
    batches: list[Tensor] = []
    for step in range(steps):
        if not batches:
            dealt = torch.cat([c[torch.randperm(len(c))].unflatten(0, (-1, 20)) for c in classes])
            batches = [b for b in dealt[torch.randperm(len(dealt))].split(32) if len(b) == 32]
        x = dequantised(batches.pop())
        if step == 0:
            model(x[:16])
        model.zero_grad()
        loss = model(x).mean()
        loss.backward()
        with torch.no_grad():
            for key, parameter in model.named_parameters():
                gradient = parameter.grad
                assert gradient is not None
                if key.startswith("process."):
                    gradient *= 0.1 if step >= 100 else 0
                squares[key].mul_(0.9).addcmul_(gradient, gradient, value=0.1)
                parameter.addcdiv_(
                    gradient, (squares[key] + 1e-10).sqrt_(), value=-1e-3 * 0.999995**step
                )
        if (step + 1) % 100 == 0:
            print(
                f"step {step + 1}: {loss.item() / (784 * math.log(2)):.4f} bits a value", flush=True
            )
    with torch.no_grad():
        losses = torch.cat(
            [model(dequantised(c.unflatten(0, (-1, 20)))) for c in class_images(folder, "t10k")]
        )
    bits = losses.mean(0) / (784 * math.log(2))
    print(f"test: {bits.mean():.4f} bits a value; first image {bits[0]:.4f}, 20th {bits[-1]:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["fixture", "train"])
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    if arguments.command == "fixture":
        write_fixture()
    else:
        train(arguments.data, arguments.steps)


if __name__ == "__main__":
    main()
