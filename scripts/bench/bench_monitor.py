"""Measures what a monitored step of cnn costs, and from that what one in 50 does.

One run monitors every second step, so each monitored step has a plain neighbour that met the same
load on the machine. The clock runs from one console line to the next, so the logs count too.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path

RECIPE = "--model cnn --data synthetic --batch 128 --grain 16 --lr 0.01 --momentum 0.9"
FIRST_STEPS = 10  # the alerts sample these in any case


def step_seconds(program: Path, steps: int, more: list[str]) -> list[float]:
    """Of the steps after the first few: a plain one, a monitored one, and so on."""
    with tempfile.TemporaryDirectory() as folder:
        command = [str(program), "train", *RECIPE.split(), "--out", folder, "--steps", str(steps)]
        command += ["--log-every", "1", "--monitor-every", "2", *more]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
            assert job.stdout is not None
            times = [time.perf_counter() for line in job.stdout if line.startswith("step ")]
        if job.returncode != 0 or len(times) != steps:
            raise SystemExit(f"the run failed or raised an alert: {' '.join(command)}")
    return [end - start for start, end in pairwise(times[FIRST_STEPS - 1 :])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to lockstep.")
    parser.add_argument("--program", type=Path, default=Path("build/lockstep"))
    parser.add_argument("--pairs", type=int, default=300)
    options, more = parser.parse_known_args()

    seconds = step_seconds(options.program, FIRST_STEPS + 2 * options.pairs, more)
    plain, monitored = seconds[::2], seconds[1::2]
    shares = [100 * (on / off - 1) for off, on in zip(plain, monitored, strict=True)]
    low, share, high = statistics.quantiles(shares)
    print(f"a plain step takes {1e3 * statistics.median(plain):.1f} ms")
    print(f"a monitored one takes {share:.1f}% more (quartiles {low:.1f}% and {high:.1f}%)")
    print(f"so monitoring every 50 steps costs {share / 50:.2f}%")


if __name__ == "__main__":
    main()
