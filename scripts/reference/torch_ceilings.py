"""Prints how fast PyTorch copies memory and multiplies bf16 matrices on a device.

No kernel that is bound by memory or by the tensor cores can be much faster.
"""

import argparse
import time
from collections.abc import Callable

import torch

REPEATS = 20


def seconds_of(work: Callable[[], object], device: str) -> float:
    def run() -> float:
        start = time.perf_counter()
        for _ in range(REPEATS):
            work()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / REPEATS

    run()  # loads the kernel and raises the clocks
    return run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--size", type=int, default=16384, help="rows and columns of each matrix")
    options = parser.parse_args()
    shape = (options.size, options.size)
    a, b, c = (torch.randn(shape, dtype=torch.bfloat16, device=options.device) for _ in range(3))
    bytes_per_s = 2 * a.nbytes / seconds_of(lambda: c.copy_(a), options.device)
    flop_per_s = 2 * options.size**3 / seconds_of(lambda: torch.mm(a, b, out=c), options.device)
    print(f"copies {bytes_per_s / 1e9:,.0f} GB/s (read plus written), ", end="")
    print(f"bf16 products {flop_per_s / 1e9:,.0f} GFLOP/s, in PyTorch {torch.__version__}")


if __name__ == "__main__":
    main()
