"""lockstep's built-in models in plain PyTorch: the reference, and the peer in benchmarks."""

from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import nn

Layers = list[tuple[str, nn.Module]]

RESNET_BLOCKS = {"resnet20": (3, 3, 3), "resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}


@dataclass(frozen=True)
class VisionOptions:
    """lockstep's options of the same names."""

    width_multiplier: float = 1.0
    bn_decay: float = 0.9
    bn_epsilon: float = 1e-5
    vq_codes: int = 0
    vq_splits: int = 1
    vq_norm: str = "2"
    vq_alpha: float = 0.1
    vq_beta: float = 1e-4
    vq_gamma: float = 1e-6

    def channels(self, published: int) -> int:
        return max(int(published * self.width_multiplier), 8)

    def norm(self, channels: int) -> nn.Module:
        return nn.BatchNorm2d(channels, self.bn_epsilon, 1 - self.bn_decay)


def conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    nn.init.normal_(layer.weight, std=(2 * groups / (outputs * size * size)) ** 0.5)
    return layer


def named(layers: Layers) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class ResidualBlock(nn.Module):
    """`path` has the channels, size and stride of each convolution."""

    def __init__(self, inputs: int, path: list[tuple[int, int, int]], options: VisionOptions):
        super().__init__()
        self.pairs = []
        self.outputs = inputs
        for number, (filters, size, stride) in enumerate(path, start=1):
            pair = (conv(self.outputs, filters, size, stride), options.norm(filters))
            self.add_module(f"conv{number}", pair[0])
            self.add_module(f"bn{number}", pair[1])
            self.pairs.append(pair)
            self.outputs = filters
        stride = max(stride for _, _, stride in path)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1 or inputs != self.outputs:
            self.downsample = nn.Sequential(
                conv(inputs, self.outputs, 1, stride), options.norm(self.outputs)
            )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for layer, norm in self.pairs[:-1]:
            y = norm(layer(y)).relu_()
        layer, norm = self.pairs[-1]
        return norm(layer(y)).add_(self.downsample(x)).relu_()


class Quantiser(nn.Module):
    """Vector quantisation, straight from its definition: it stores all differences."""

    def __init__(self, channels: int, options: VisionOptions):
        super().__init__()
        self.options = options
        self.codebook = nn.Parameter(torch.rand(options.vq_codes, channels // options.vq_splits))
        self.seen: list[torch.Tensor] = []  # the pieces, until the caller clears it

    def distances(self, pieces: torch.Tensor) -> torch.Tensor:
        differences = pieces[:, None] - self.codebook
        return torch.linalg.vector_norm(differences, float(self.options.vq_norm), dim=2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        positions = x.detach().permute(0, 2, 3, 1)
        pieces = positions.reshape(-1, self.codebook.shape[1])
        self.seen.append(pieces)
        codes = self.codebook.detach()[self.distances(pieces).argmin(1)]
        return codes.view(positions.shape).permute(0, 3, 1, 2) + (x - x.detach())

    def losses(self) -> torch.Tensor:
        """The three weighted losses of all that it has seen."""
        distances = self.distances(torch.cat(self.seen))
        own = torch.eye(len(self.codebook), dtype=torch.bool)
        apart = self.distances(self.codebook).masked_fill(own, torch.inf)
        return torch.stack(
            [
                self.options.vq_alpha * distances.min(1).values.mean(),
                self.options.vq_beta * distances.sum(1).mean(),
                -self.options.vq_gamma * apart.min(1).values.sum(),
            ]
        )


def pooled_head(name: str, channels: int, outputs: int) -> Layers:
    return [
        ("avgpool", nn.AdaptiveAvgPool2d(1)),
        ("flatten", nn.Flatten()),
        (name, nn.Linear(channels, outputs)),
    ]


def resnet(name: str, colours: int, outputs: int, options: VisionOptions) -> Layers:
    first, size, stride = (16, 3, 1) if name == "resnet20" else (64, 7, 2)
    channels = options.channels(first)
    layers: Layers = [
        ("conv1", conv(colours, channels, size, stride)),
        ("bn1", options.norm(channels)),
        ("relu", nn.ReLU(inplace=True)),
    ]
    if name != "resnet20":
        layers.append(("maxpool", nn.MaxPool2d(3, 2, 1)))
    if options.vq_codes > 0:
        layers.append(("vq", Quantiser(channels, options)))
    for stage, count in enumerate(RESNET_BLOCKS[name]):
        width = options.channels(first * 2**stage)
        blocks: list[ResidualBlock] = []
        for stride in [2 if stage > 0 else 1] + [1] * (count - 1):
            path = [(width, 3, stride), (width, 3, 1)]
            if name == "resnet50":
                path = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            blocks.append(ResidualBlock(channels, path, options))
            channels = blocks[-1].outputs
        layers.append((f"layer{stage + 1}", nn.Sequential(*blocks)))
    return layers + pooled_head("fc", channels, outputs)


def separable_block(inputs: int, outputs: int, stride: int, options: VisionOptions) -> nn.Module:
    return named(
        [
            ("conv_dw", conv(inputs, inputs, 3, stride, groups=inputs)),
            ("bn1", options.norm(inputs)),
            ("act1", nn.ReLU6(inplace=True)),
            ("conv_pw", conv(inputs, outputs, 1)),
            ("bn2", options.norm(outputs)),
            ("act2", nn.ReLU6(inplace=True)),
        ]
    )


def mobilenet(colours: int, outputs: int, options: VisionOptions) -> Layers:
    channels = options.channels(32)
    layers: Layers = [
        ("conv_stem", conv(colours, channels, 3, 2)),
        ("bn1", options.norm(channels)),
        ("act1", nn.ReLU6(inplace=True)),
    ]
    stages = []
    for width, count, stride in ((64, 1, 1), (128, 2, 2), (256, 2, 2), (512, 6, 2), (1024, 2, 2)):
        blocks = []
        for step in [stride] + [1] * (count - 1):
            blocks.append(separable_block(channels, options.channels(width), step, options))
            channels = options.channels(width)
        stages.append(nn.Sequential(*blocks))
    layers.append(("blocks", nn.Sequential(*stages)))
    return layers + pooled_head("classifier", channels, outputs)


def linear_layers(inputs: int, hidden: list[int], outputs: int) -> Layers:
    layers: Layers = [("flatten", nn.Flatten())]
    for number, width in enumerate(hidden, start=1):
        layers.append((f"fc{number}", nn.Linear(inputs, width)))
        layers.append((f"fc_relu{number}", nn.ReLU(inplace=True)))
        inputs = width
    return [*layers, (f"fc{len(hidden) + 1}", nn.Linear(inputs, outputs))]


def build(
    name: str,
    shape: tuple[int, int, int],
    hidden: list[int],
    outputs: int,
    options: VisionOptions | None = None,
) -> nn.Sequential:
    """Its state_dict has the names that `lockstep export` writes."""
    channels, height, width = shape
    if name in RESNET_BLOCKS:
        return named(resnet(name, channels, outputs, options or VisionOptions()))
    if name == "mobilenet_v1":
        return named(mobilenet(channels, outputs, options or VisionOptions()))
    layers: Layers = []
    for block in (1, 2) if name == "cnn" else ():
        layers.append((f"conv{block}", nn.Conv2d(channels, 32 * block, 3, padding=1, bias=False)))
        layers.append((f"bn{block}", nn.BatchNorm2d(32 * block)))
        layers.append((f"relu{block}", nn.ReLU(inplace=True)))
        layers.append((f"pool{block}", nn.MaxPool2d(2)))
        channels, height, width = 32 * block, height // 2, width // 2
    layers += linear_layers(channels * height * width, hidden, outputs)
    return named(layers)
