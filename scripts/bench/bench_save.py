#!/usr/bin/env python3
"""Compares how long saving a 100 MB state holds training up with one copy of it in memory."""

import argparse
import ctypes
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STATE_BYTES = 100_000_000
INPUTS = 5000
CLASSES = 10
# Each parameter has this many floats in the state.
FLOATS_BY_OPTIMIZER = {"sgd": 1, "adam": 3}


def copy_seconds() -> float:
    """Between two buffers whose pages are already mapped."""
    source = ctypes.create_string_buffer(b"x" * STATE_BYTES)
    target = ctypes.create_string_buffer(b"y" * STATE_BYTES)
    seconds = []
    for _ in range(15):
        start = time.perf_counter()
        ctypes.memmove(target, source, STATE_BYTES)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def pause_seconds(options: argparse.Namespace, optimizer: str, ranks: int) -> float:
    """The mean over the saves, with any wait for the save before."""
    hidden = STATE_BYTES // (4 * FLOATS_BY_OPTIMIZER[optimizer] * (INPUTS + 1 + CLASSES))
    recipe = (
        f"--data synthetic --synthetic-shape {INPUTS} --hidden {hidden} --optimizer {optimizer} "
        f"--batch 32 --grain 16 --steps {options.saves * options.every} "
        f"--checkpoint-every {options.every} --keep 1 --device cpu --threads 1"
    )
    launcher = ["mpirun", "--bind-to", "none", "-np", str(ranks)] if ranks > 1 else []
    with tempfile.TemporaryDirectory(dir=options.folder) as run:
        command = [*launcher, options.program, "train", *recipe.split(), "--out", run]
        job = subprocess.run(command, capture_output=True, text=True)
    report = re.search(r"(\d+) saves held training up for ([\d.]+)s", job.stdout)
    if job.returncode != 0 or report is None:
        sys.exit(job.stdout + job.stderr)
    return float(report[2]) / int(report[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/lockstep")
    parser.add_argument("--folder", type=Path, help="where to write (default: the temporary one)")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    optimizers = list(FLOATS_BY_OPTIMIZER)
    parser.add_argument("--optimizers", choices=optimizers, nargs="+", default=optimizers)
    parser.add_argument("--saves", type=int, default=5, help="at least 2")
    parser.add_argument("--every", type=int, default=15, help="steps; enough for a write to end")
    options = parser.parse_args()

    print("optimizer  ranks  pause ms  copy ms  ratio")
    for optimizer in options.optimizers:
        for ranks in options.ranks:
            pause = 1000 * pause_seconds(options, optimizer, ranks)
            copy = 1000 * copy_seconds()
            print(f"{optimizer:<9}  {ranks:>5}  {pause:>8.1f}  {copy:>7.1f}  {pause / copy:>5.2f}")


if __name__ == "__main__":
    main()
