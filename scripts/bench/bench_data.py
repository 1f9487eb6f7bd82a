#!/usr/bin/python3
"""Measures the data path: packed sets of 400 MB and 4 GB, the wait of a cnn step, and JPEG.

Build first with `make all build/loader-bench`. It needs NumPy, Pillow and 10 GB in FOLDER.
`--only-jpeg` just compares JPEG loading with Pillow's, which needs only loader-bench.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image

BUILD = Path(os.environ.get("LOCKSTEP_BUILD", Path(__file__).resolve().parents[2] / "build"))
IMAGE_SIZE, CROP_SIZE, GRAIN = 256, 224, 16
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CROP = [f"crop-size={CROP_SIZE}", "mean={},{},{}".format(*MEAN), "std={},{},{}".format(*STD)]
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


def photo(random: np.random.Generator, width: int, height: int, detail: float) -> Image.Image:
    """As in a photograph, every octave has contrast, mostly in brightness and in some regions."""

    def noise(cell: int) -> NDArray[np.float32]:
        shape = (height // cell + 1, width // cell + 1)
        coarse = Image.fromarray(random.standard_normal(shape, dtype=np.float32))
        return np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))

    texture = detail * np.abs(1 + noise(width // 6)) * sum(noise(cell) for cell in (1, 2, 4, 8))
    brightness = 128 + texture + 20 * sum(noise(cell) for cell in (16, 32, 64, 128))
    colours = [brightness + 20 * noise(64) + detail * noise(3) for _ in range(3)]
    return Image.fromarray(np.stack(colours, axis=2).clip(0, 255).astype(np.uint8))


def jpeg_folder(folder: Path, width: int, height: int, detail: float, count: int) -> Path:
    root = folder / f"jpeg-{width}x{height}"
    random = np.random.default_rng(0)
    for number in range(0 if root.exists() else count):
        path = root / f"class{number % 4}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        photo(random, width, height, detail).save(path, quality=92)
    return root


def random_box(random: Random, columns: int, rows: int) -> tuple[int, int, int, int]:
    """The left, top, width and height that resized-crop draws."""
    for _ in range(10):
        area = columns * rows * random.uniform(0.08, 1)
        aspect = (4 / 3) ** random.uniform(-1, 1)
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if width <= columns and height <= rows:
            left, top = random.randint(0, columns - width), random.randint(0, rows - height)
            return left, top, width, height
    return 0, 0, columns, rows


def pillow_crop(path: Path, random: Random) -> Image.Image:
    """As the loader, it decodes at the smallest size that leaves the crop enough pixels."""
    with Image.open(path) as file:
        columns, rows = file.size
        left, top, width, height = random_box(random, columns, rows)
        reduction = max(1, min(width, height) // CROP_SIZE)
        file.draft("RGB", (columns // reduction, rows // reduction))
        x, y = file.width / columns, file.height / rows
        box = (
            left * x,
            top * y,
            min((left + width) * x, file.width),
            min((top + height) * y, file.height),
        )
        image = file.resize((CROP_SIZE, CROP_SIZE), Image.Resampling.BILINEAR, box)
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image


def load_with_pillow(paths: list[Path], samples: int) -> float:
    """Samples per second of processor time, into grains of normalised float32, channels first."""
    random = Random(0)
    grain = np.empty((GRAIN, 3, CROP_SIZE, CROP_SIZE), np.float32)
    start = time.process_time()
    for sample in range(samples):
        image = pillow_crop(paths[sample % len(paths)], random)
        for plane, band, mean, std in zip(grain[sample % GRAIN], "RGB", MEAN, STD, strict=True):
            plane.reshape(-1)[:] = np.frombuffer(image.tobytes("raw", band), np.uint8)
            plane *= np.float32(1 / (255 * std))
            plane -= np.float32(mean / std)
    return samples / (time.process_time() - start)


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


def compare_with_pillow(jpegs: Path, samples: int, repeats: int) -> None:
    """In processor time and in alternating rounds, so that other load affects both alike."""
    paths = sorted(jpegs.glob("*/*.jpg"))
    options = ["augment=resized-crop,flip", f"image-size={IMAGE_SIZE}", *CROP]
    ours: list[float] = []
    pillow: list[float] = []
    load_with_pillow(paths, GRAIN)  # imports the JPEG plugin
    for _ in range(repeats):
        ours.append(load(jpegs, samples, options)["per_core_second"])
        pillow.append(load_with_pillow(paths, samples))
    size = statistics.mean(path.stat().st_size for path in paths) / 1000
    ratios = sorted(our / rate for our, rate in zip(ours, pillow, strict=True))
    print(f"{jpegs.name}, {size:.0f} kB: {statistics.median(ours):,.0f} per core second")
    print(
        f"  Pillow {PIL.__version__}: {statistics.median(pillow):,.0f}, "
        f"ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keeps the generated sets for another run")
    parser.add_argument("--only-jpeg", action="store_true")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--pairs", type=int, default=25, help="of runs on the two sizes; at least 2"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        jpegs = jpeg_folder(folder, 500, 375, 19, 64)  # about 110 kB, as is typical of ImageNet
        compare_with_pillow(jpegs, 320, arguments.repeats)
        compare_with_pillow(jpeg_folder(folder, 1600, 1200, 4, 16), 64, arguments.repeats)
        if arguments.only_jpeg:
            return

        large_images = packed_sets(folder, (3, 256, 256))
        small_images = packed_sets(folder, (1, 28, 28))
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
