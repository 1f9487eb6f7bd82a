#!/usr/bin/python3
"""Measures the data path: packed sets of 400 MB and 4 GB, the wait of a cnn step, and JPEG.

Build first with `make all build/loader-bench`. It needs NumPy, Pillow and 10 GB in FOLDER.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

BUILD = Path(os.environ.get("LOCKSTEP_BUILD", Path(__file__).resolve().parents[2] / "build"))
CROP = ["crop-size=224", "mean=0.485,0.456,0.406", "std=0.229,0.224,0.225"]
Figures = dict[str, float]


def figures_of(*command: object) -> Figures:
    output = subprocess.run([str(word) for word in command], check=True, stdout=subprocess.PIPE)
    figures: Figures = json.loads(output.stdout)
    return figures


def packed_sets(folder: Path, shape: tuple[int, ...]) -> list[Path]:
    """400 MB of random bytes, packed once and ten times over."""
    name = "x".join(map(str, shape))
    paths = [folder / f"{name}-{copies}.h5" for copies in (1, 10)]
    if not all(path.exists() for path in paths):
        random = np.random.default_rng(0)
        samples = 400_000_000 // int(np.prod(shape))
        images = random.integers(0, 256, (samples, *shape), dtype=np.uint8)
        source = folder / "source.npz"
        np.savez(source, x=images, y=random.integers(0, 10, samples))
        for path, copies in zip(paths, (1, 10), strict=True):
            data = ",".join([str(source)] * copies)
            figures_of(BUILD / "lockstep", "pack", "--data", data, "--out", path, "--json")
        source.unlink()
    return paths


def jpeg_folder(folder: Path) -> Path:
    """Images of 500x375 and about 110 kB, which is typical of ImageNet."""
    root = folder / "jpeg"
    random = np.random.default_rng(0)
    for number in range(0 if root.exists() else 200):
        coarse = Image.fromarray(random.integers(0, 256, (40, 50, 3), dtype=np.uint8))
        pixels = np.asarray(coarse.resize((500, 375))) + random.normal(0, 17, (375, 500, 3))
        path = root / f"class{number % 10}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=92)
    return root


@contextlib.contextmanager
def uncached(path: Path) -> Iterator[None]:
    """Drops the file from the page cache four times a second, which needs no privilege."""
    done = threading.Event()

    def evict() -> None:
        with path.open("rb") as file:
            while True:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                if done.wait(0.25):
                    return

    thread = threading.Thread(target=evict)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def load(path: Path, samples: int, options: list[str]) -> Figures:
    return figures_of(BUILD / "loader-bench", samples, f"data={path}", *options)


def report(name: str, runs: list[Figures]) -> None:
    rates = sorted(run["per_second"] for run in runs)
    per_core = statistics.median(run["per_core_second"] for run in runs)
    print(
        f"{name:<44}{statistics.median(rates):>9,.0f}/s ({rates[0]:,.0f} to {rates[-1]:,.0f}), "
        f"{per_core:,.0f} per core second, peak {max(run['peak_mib'] for run in runs):.0f} MiB",
        flush=True,
    )


def measure_growth(paths: list[Path], samples: int, options: list[str], repeats: int) -> None:
    runs: dict[Path, list[Figures]] = {path: [] for path in paths}
    for path in paths * repeats:  # in turn, so that a drifting disk affects both alike
        with uncached(path):
            runs[path].append(load(path, samples, options))
    for path in paths:
        report(f"{path.name}, uncached", runs[path])
    pairs = zip(*runs.values(), strict=True)
    growth = [small["per_second"] / large["per_second"] - 1 for small, large in pairs]
    low, median, high = statistics.quantiles(growth, n=4)
    print(
        f"time per sample, 4 GB against 400 MB: {median:+.1%} (quartiles {low:+.1%}, {high:+.1%})"
    )


def measure_wait(path: Path) -> None:
    with uncached(path):
        options = ["--model", "cnn", "--batch", 128, "--data", path, "--json"]
        figures = figures_of(BUILD / "lockstep", "bench", *options)
    print(
        f"cnn on {path.name}, uncached: {figures['samples_per_s']:,.0f} samples/s, "
        f"data wait {figures['data_wait_share']:.2%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keeps the generated sets for another run")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--pairs", type=int, default=25, help="of runs on the two sizes; at least 2"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        large_images = packed_sets(folder, (3, 256, 256))
        small_images = packed_sets(folder, (1, 28, 28))
        jpegs = jpeg_folder(folder)

        measure_growth(large_images, 2000, ["augment=crop,flip", *CROP], arguments.pairs)
        measure_growth(small_images, 40_000, [], arguments.pairs)
        measure_wait(small_images[1])
        large_images[0].read_bytes()
        for name, path, samples, options in [
            ("packed, cached, crop and flip", large_images[0], 4000, ["augment=crop,flip"]),
            ("packed, cached, resized crop", large_images[0], 1000, ["augment=resized-crop,flip"]),
            ("JPEG, crop and flip", jpegs, 200, ["augment=crop,flip", "image-size=256"]),
        ]:
            report(name, [load(path, samples, options + CROP) for _ in range(arguments.repeats)])


if __name__ == "__main__":
    main()
