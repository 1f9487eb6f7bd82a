"""Writes tests/fixtures/photos.tar.xz: a few small JPEGs, in each usual kind of encoding.

The files are kept, because another version of Pillow may encode other bytes.
"""

import io
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

FIXTURE = Path(__file__).resolve().parents[2] / "tests/fixtures/photos.tar.xz"
# Width, height and chroma subsampling. The larger ones are decoded at a reduced scale.
KINDS = [(37, 29, "4:2:0"), (64, 51, "4:2:2"), (33, 47, "4:4:4"), (131, 110, "4:2:0")]


def main() -> None:
    random = np.random.default_rng(0)
    with tarfile.open(FIXTURE, "w:xz") as archive:
        for number, (width, height, subsampling) in enumerate(2 * KINDS):
            colours = Image.fromarray(random.integers(0, 256, (7, 7, 3), np.uint8))
            photo = colours.resize((width, height), Image.Resampling.BICUBIC)
            file = io.BytesIO()
            photo.save(file, "JPEG", subsampling=subsampling, progressive=number >= len(KINDS))
            entry = tarfile.TarInfo(f"photos/class{number % 3}/{number}.jpg")
            entry.size = file.tell()
            file.seek(0)
            archive.addfile(entry, file)


if __name__ == "__main__":
    main()
