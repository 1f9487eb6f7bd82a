"""A 3-D U-Net for segmentation, with the blocks of nnU-Net: the captured model in benchmarks.

usage: torch_unet.py FILE.lockstep
"""

import sys
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

WIDTHS = (16, 32, 64, 128)
SIDE = 64
CLASSES = 4


def stage(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels, step in ((inputs, stride), (outputs, 1)):
        layers.append(nn.Conv3d(channels, outputs, 3, step, padding=1, bias=False))
        layers += [nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet3d(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        pairs = list(pairwise(WIDTHS))
        self.first = stage(1, WIDTHS[0])
        self.down = nn.ModuleList(stage(fine, coarse, stride=2) for fine, coarse in pairs)
        self.up = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2) for fine, coarse in pairs)
        self.merge = nn.ModuleList(stage(2 * fine, fine) for fine, _ in pairs)
        self.head = nn.Conv3d(WIDTHS[0], CLASSES, 1)

    def forward(self, volume: Tensor) -> Tensor:
        maps = [self.first(volume)]
        for down in self.down:
            maps.append(down(maps[-1]))
        x = maps.pop()
        for up, merge in zip(reversed(self.up), reversed(self.merge), strict=True):
            x = merge(torch.cat([up(x), maps.pop()], dim=1))
        scores: Tensor = self.head(x)
        return scores


def volumes(samples: int) -> tuple[Tensor, Tensor]:
    shape = (SIDE, SIDE, SIDE)
    return torch.randn(samples, 1, *shape), torch.randint(CLASSES, (samples, *shape))


def main() -> None:
    sys.path.append(str(Path(__file__).resolve().parents[2] / "src/python"))
    import lockstep

    torch.manual_seed(0)
    x, y = volumes(1)
    lockstep.export(UNet3d(), x, sys.argv[1], loss=nn.functional.cross_entropy, targets=y)


if __name__ == "__main__":
    main()
