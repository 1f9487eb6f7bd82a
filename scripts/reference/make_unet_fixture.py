"""Writes tests/fixtures/unet3d.lockstep: the benchmarks' U-Net, narrow and for small volumes."""

import sys
from pathlib import Path

import torch_unet

if __name__ == "__main__":
    torch_unet.WIDTHS = (4, 6, 8, 18)
    torch_unet.SIDE = 16
    sys.argv[1:] = [str(Path(__file__).resolve().parents[2] / "tests/fixtures/unet3d.lockstep")]
    torch_unet.main()
