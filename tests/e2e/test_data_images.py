"""Folders of images, as Pillow writes them and as computers litter them."""

import csv
import os
import struct
import zlib

import data_files as files
import h5py
import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def read(lockstep, tmp_path):
    return files.Reader(lockstep, tmp_path)


@pytest.fixture
def folder(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / "pets" / name).mkdir(parents=True)
    return tmp_path / "pets"


def picture(width=24, height=16):
    coarse = np.random.default_rng(1).integers(0, 256, (4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.BICUBIC)


def planes(image):
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1).astype(int)


def test_hidden_entries_are_ignored_and_every_colour_mode_is_decoded(read, folder):
    (folder / ".ipynb_checkpoints").mkdir()
    picture().save(folder / ".ipynb_checkpoints" / "a.png")
    (folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    (folder / "cat" / "._a.jpg").write_bytes(b"\0\5\26\7")
    (folder / "cat" / "notes.txt").write_text("a cat")
    kinds = [
        ("cat/a.jpg", "L", "JPEG", {}),
        ("cat/b.jpg", "RGB", "JPEG", {"progressive": True}),
        ("cat/c.jpg", "CMYK", "JPEG", {}),
        ("cat/d.JPEG", "RGB", "PNG", {}),
        ("dog/a.png", "RGBA", "PNG", {}),
        ("dog/b.png", "P", "PNG", {}),
        ("dog/c.png", "LA", "PNG", {}),
        ("dog/d", "1", "PNG", {}),
    ]
    for name, mode, kind, options in kinds:
        picture().convert(mode).save(folder / name, kind, **options)
    arrays = read(folder)
    assert list(arrays["y"]) == [0] * 4 + [1] * 4
    assert list(arrays["class_names"]) == [b"cat", b"dog"]
    assert "1 other file skipped" in read.report["summary"]
    for (name, _, kind, _), decoded in zip(kinds, arrays["x"], strict=True):
        difference = np.abs(decoded - planes(Image.open(folder / name))).max()
        assert difference <= (1 if kind == "JPEG" else 0), name


@pytest.mark.parametrize(
    ("name", "progressive"), [("broken.jpg", False), ("broken.jpg", True), ("broken.png", False)]
)
def test_a_truncated_image_is_named(lockstep, folder, name, progressive):
    picture(64, 64).save(folder / "cat" / "good.png")
    path = folder / "dog" / name
    picture(64, 64).save(path, progressive=progressive)
    path.write_bytes(path.read_bytes()[:-150])
    message = lockstep.refusal(
        "train", data=folder, model="mlp", batch=2, out=folder.parent / "run"
    )
    assert str(path) in message and "truncated" in message


def test_images_are_scaled_to_cover_the_size_as_pillow_scales_them(read, folder):
    picture(60, 30).save(folder / "cat" / "wide.png")
    picture(6, 9).save(folder / "dog" / "small.png")
    assert "--image-size" in read.refusal(folder)
    wide, small = read(folder, image_size=12)["x"]
    expected_wide = picture(60, 30).resize((12, 12), Image.BILINEAR, (15, 0, 45, 30))
    expected_small = picture(6, 9).resize((12, 12), Image.BILINEAR, (0, 1.5, 6, 7.5))
    assert np.abs(wide - planes(expected_wide)).max() <= 1
    assert np.abs(small - planes(expected_small)).max() <= 1

    grey = read(folder, image_size=12, channels=1)["x"][0]
    assert np.abs(grey - planes(expected_wide.convert("L"))[:1]).max() <= 2


@pytest.mark.parametrize("size", [150, 80, 40, 20])
def test_jpegs_train_alike_packed_and_without_the_simd_of_libjpeg(lockstep, folder, size):
    """The sizes make libjpeg decode at 1, 1/2, 1/4 and 1/8. Packing decodes every block."""
    random = np.random.default_rng(2)
    for number in range(6):
        pixels = np.asarray(picture(181, 170)) + random.normal(0, 20, (170, 181, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            folder / ("cat", "dog")[number % 2] / f"{number}.jpg",
            quality=100 - 10 * number,
            subsampling=number % 3,
        )
    packed = folder.parent / "packed.h5"
    lockstep("pack", data=folder, image_size=size, out=packed)
    recipe = {
        "model": "mlp",
        "batch": 6,
        "steps": 4,
        "augment": "crop,flip",
        "crop_size": 16,
    }
    plain_c = {"JSIMD_FORCENONE": "1"}
    hashes = [
        lockstep.train(folder.parent / "a", data=packed, **recipe),
        lockstep.train(folder.parent / "b", data=folder, image_size=size, **recipe),
        lockstep.train(folder.parent / "c", data=folder, image_size=size, env=plain_c, **recipe),
    ]
    assert len(set(hashes)) == 1

    # A resized crop cuts from the whole photo, which the packed copy does not have.
    recipe |= {"augment": "resized-crop,flip", "data": folder, "image_size": size}
    whole = lockstep.train(folder.parent / "d", **recipe)
    assert whole == lockstep.train(folder.parent / "e", env=plain_c, **recipe)
    moved = recipe | {"data": packed, "steps": 5}
    assert "--accept-changes" in lockstep.refusal("train", out=folder.parent / "d", **moved)


def test_a_large_jpeg_is_decoded_at_a_reduced_size_to_the_same_picture(read, folder):
    picture(400, 400).save(folder / "cat" / "large.jpg", quality=95)
    expected = planes(Image.open(folder / "cat" / "large.jpg").resize((40, 40), Image.BILINEAR))
    assert np.abs(read(folder, image_size=40)["x"][0] - expected).mean() < 1.5


@pytest.mark.parametrize(("side", "cause"), [(10_000, "truncated"), (100_000, "2^28 pixels")])
def test_a_header_cannot_promise_a_huge_image(read, folder, side, cause):
    path = folder / "cat" / "a.png"
    picture().save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    assert cause in read.refusal(folder, image_size=8)


def test_a_folder_that_is_not_one_of_classes_is_explained(read, folder, tmp_path):
    assert "no JPEG, PNG or TIFF" in read.refusal(folder)
    picture().save(folder / "cat" / "a.bmp")
    assert "a.bmp is not JPEG, PNG or TIFF" in read.refusal(folder)
    files.png_folder(tmp_path / "set" / "train", *files.samples())
    assert "splits" in read.refusal(tmp_path / "set")


def test_numbered_folders_are_in_the_order_of_their_numbers(read, tmp_path):
    for number in (10, 9):
        (tmp_path / "digits" / str(number)).mkdir(parents=True)
        picture().save(tmp_path / "digits" / str(number) / "a.png")
    assert list(read(tmp_path / "digits")["class_names"]) == [b"9", b"10"]


def put(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture(4, 4).save(root / name)
    return root


def test_each_folder_with_images_is_a_class_whatever_its_name(read, tmp_path):
    latin = [os.fsdecode(name) for name in (b"b\xe4r", b"b\xf6r")]
    folders = ["A", "a", *latin, "caf\u00e9", "cafe\u0301", "mask"]
    root = put(tmp_path / "set", *(f"{name}/0.png" for name in folders))
    (root / "New Folder").mkdir()
    arrays = read(root)
    names = [name.decode() for name in arrays["class_names"]]
    assert names == ["A", "a", r"b\xE4r", r"b\xF6r", "caf\u00e9", "mask"]
    assert list(arrays["y"]) == [0, 1, 2, 3, 4, 4, 5]
    assert "New Folder" in read.report["summary"]


def test_classes_that_differ_in_case_are_kept_apart_only_on_request(lockstep, tmp_path):
    root = put(tmp_path / "set", "\u00c4hre/0.png", "\u00e4hre/0.png", "oak/0.png")
    recipe = {"data": root, "hidden": 2, "batch": 2, "steps": 1}
    assert "--classes 3" in lockstep.refusal("train", out=tmp_path / "run", **recipe)
    lockstep.train(tmp_path / "run", classes=3, **recipe)
    from_a_mac = put(tmp_path / "later", "a\u0308hre/0.png")
    (from_a_mac / "unsorted").mkdir()
    assert lockstep.json("eval", tmp_path / "run", data=from_a_mac)["samples"] == 1


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["images/1.jpg", "masks/1.png"], "images+"),
        (["flu/images/1.png", "flu/Masks/1.png", "well/images/1.png"], "seems to hold the masks"),
        (["a/scan (1).jpg", "a/scan (1)_mask_2.png", "b/1.png"], "seems to be the mask"),
        (["train/1.jpg", "test/1.jpg"], "splits"),
    ],
)
def test_masks_and_splits_are_not_taken_for_samples_or_classes(read, tmp_path, names, cause):
    assert cause in read.refusal(put(tmp_path / "set", *names))


def test_predictions_name_each_file(lockstep, tmp_path):
    run = tmp_path / "run"
    lockstep.train(run, data=put(tmp_path / "set", "a/0.png", "b/0.png"), hidden=2, batch=2)
    names = ['=1,"2".png', "line\nbreak.png", os.fsdecode(b"\xe9.png"), "sub/\u732b.tif"]
    new = put(tmp_path / "new", *names)
    expected = [f"{new}/{name}" for name in (names[0], names[1], r"\xE9.png", names[3])]
    lockstep("predict", run, data=new, out=tmp_path / "out.csv")
    with open(tmp_path / "out.csv", newline="", encoding="utf-8") as file:
        assert [row["file"] for row in csv.DictReader(file)] == expected
    lockstep("predict", run, data=new, out=tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        assert [name.decode() for name in file["file"]] == expected
