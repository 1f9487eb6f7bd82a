"""Images are read as they are shown: orientation, alpha, 16 bits, TIFF, and folders of masks."""

import os
import shutil
import struct

import data_files as files
import numpy as np
import pytest
from image_files import png, tiff
from layouts import check_one_result
from onnx_files import OnnxFiles
from PIL import Image, ImageOps
from runner import ROOT

MLP = {"model": "mlp", "hidden": 3, "batch": 4, "grain": 1, "steps": 4}


@pytest.fixture
def read(lockstep, tmp_path):
    return files.Reader(lockstep, tmp_path)


@pytest.fixture
def folder(tmp_path):
    """The one class of a set."""
    (tmp_path / "set" / "a").mkdir(parents=True)
    return tmp_path / "set" / "a"


def noise(*shape, bits=8, seed=0):
    dtype = np.uint8 if bits <= 8 else np.uint16
    return np.random.default_rng(seed).integers(2**bits, size=shape, dtype=dtype)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def check(read, folder, expected, dtype=np.uint8, **options):
    """`expected` has (height, width, 1 or all bands) for each file's name."""
    x = read(folder.parent, **options)["x"]
    assert x.dtype == dtype
    for name, sample in zip(sorted(expected), x.transpose(0, 2, 3, 1), strict=True):
        np.testing.assert_array_equal(sample, np.broadcast_to(expected[name], sample.shape), name)


def test_every_orientation_is_turned_upright_before_sizes_are_compared(read, folder):
    shown = noise(6, 10, 3)
    stored_by = [np.array, np.fliplr, lambda a: a[::-1, ::-1], np.flipud]
    stored_by += [lambda a: a.swapaxes(0, 1), np.rot90]
    stored_by += [lambda a: a[::-1, ::-1].swapaxes(0, 1), lambda a: np.rot90(a, -1)]
    expected = {}
    for number, store in enumerate(stored_by, 1):
        stored = store(shown)
        for ending in ("png", "jpg"):
            Image.fromarray(stored).save(folder / f"{number}.{ending}", exif=exif(number))
        with Image.open(folder / f"{number}.jpg") as photo:
            expected[f"{number}.jpg"] = np.array(ImageOps.exif_transpose(photo))
        tiff(folder / f"{number}.tif", stored, tags={274: [number]})
        cmyk = np.dstack([255 - stored, 0 * stored[..., 0]])
        tiff(folder / f"{number}c.tif", cmyk, tile=16, tags={262: [5], 274: [number]})
        little_endian = b"II*\0" + struct.pack("<IHHHIII", 8, 1, 0x0112, 3, 1, number, 0)
        png(folder / f"{number}z.png", stored, after=[(b"eXIf", little_endian)])
        expected |= {f"{number}{rest}": shown for rest in (".png", ".tif", "c.tif", "z.png")}
    png(folder / "damaged.png", shown, before=[(b"eXIf", b"MM\0*\xff\xff\xff\xf0")])
    png(folder / "gamma.png", shown, before=[(b"gAMA", struct.pack(">I", 100_000))])
    check(read, folder, expected | {"damaged.png": shown, "gamma.png": shown})


def test_a_turned_photo_is_reduced_and_cropped_upright(read, folder):
    upright = Image.fromarray(noise(3, 6, 3)).resize((256, 64), Image.BICUBIC)
    upright.rotate(90, expand=True).save(folder / "a.jpg", exif=exif(6), quality=98, subsampling=0)
    (x,) = read(folder.parent, image_size="8x32")["x"]
    assert np.abs(x.transpose(1, 2, 0) - np.int32(upright.resize((32, 8), Image.BOX))).max() <= 3


def on_grey(colour, alpha, white=255):
    return np.round(colour * (alpha / white) + white // 255 * 128 * (1 - alpha / white))


def test_transparent_pixels_show_a_grey_background(read, folder):
    rgba = noise(5, 7, 4)
    rgba[0, :, 3], rgba[1, :, 3] = 0, 255
    rgb, grey, alpha = rgba[..., :3], rgba[..., :1], rgba[..., 3:]
    png(folder / "a.png", rgba)
    png(folder / "b.png", np.dstack([grey, alpha]))
    png(folder / "c.png", rgb, before=[(b"tRNS", rgb[2, 2].astype(">u2").tobytes())])
    indexed = Image.fromarray(np.arange(35, dtype=np.uint8).reshape(5, 7))
    indexed.putpalette(rgb.tobytes())
    indexed.save(folder / "d.png", transparency=alpha.tobytes())
    tiff(folder / "e.tif", rgba, planar=True, tags={338: [2]})
    tiff(folder / "f.tif", np.dstack([alpha, alpha]), tags={338: [1]})  # premultiplied white
    keyed = rgb.copy()
    keyed[2, 2] = 128
    expected = dict.fromkeys("ade", on_grey(rgb, alpha))
    check(
        read, folder, expected | {"b": on_grey(grey, alpha), "c": keyed, "f": on_grey(255, alpha)}
    )


def test_a_set_with_one_deep_image_keeps_every_level(read, folder):
    shallow, deep, twelve = noise(5, 7, 3), noise(5, 7, 4, bits=16), noise(5, 7, 1, bits=12)
    png(folder / "a.png", shallow)
    png(folder / "b.png", deep[..., :3])
    png(folder / "c.png", deep)
    png(folder / "d.png", twelve)
    tiff(folder / "e.tif", twelve, bits=12)
    expected = {"a": shallow * np.uint16(257), "b": deep[..., :3], "d": twelve}
    expected |= {"c": on_grey(deep[..., :3], deep[..., 3:], 65535)}
    check(read, folder, expected | {"e": np.round(twelve * (65535 / 4095))}, np.uint16)
    assert "divided by 65535" in read.report["summary"]


def test_a_deep_image_that_was_not_sampled_is_refused(read, folder):
    png(folder / "0000.png", noise(1, 1, 1))
    for number in range(2, 1100):
        os.link(folder / "0000.png", folder / f"{number:04}.png")
    png(folder / "0001.png", noise(1, 1, 1, bits=16))
    assert "0001.png has 16 bits" in read.refusal(folder.parent)


def test_tiff_of_any_depth_and_layout_gives_its_levels(read, folder):
    random = np.random.default_rng(3)
    expected = {}
    for number in range(96):
        bits = 1 + number % 16
        samples = noise(19, 21, random.choice([1, 3]), bits=bits, seed=number)
        flags = {name: bool(random.integers(2)) for name in ("planar", "deflate", "overview")}
        is_inverted = samples.shape[2] == 1 and random.integers(2)
        tiff(
            folder / f"{number:02}.tif",
            2**bits - 1 - samples if is_inverted else samples,
            bits,
            tile=random.choice([0, 16, 32]),
            rows=random.integers(1, 25),
            order=random.choice(["<", ">"]),
            tags={262: [0]} if is_inverted else {},
            **flags,
        )
        white = 255 if bits <= 8 else 65535
        expected[f"{number:02}"] = np.round(samples * (white / (2**bits - 1))) * (65535 // white)
    check(read, folder, expected, np.uint16)


def test_tiff_is_read_as_pillow_reads_it(read, folder):
    picture = Image.fromarray(noise(4, 5, 3)).resize((40, 24), Image.BICUBIC)
    kinds = [("RGB", "tiff_lzw"), ("P", "packbits"), ("1", "group4"), ("CMYK", "raw")]
    kinds += [("L", "tiff_adobe_deflate"), ("RGB", "jpeg"), ("YCbCr", "jpeg")]
    expected = {}
    for number, (mode, compression) in enumerate(kinds):
        picture.convert(mode).save(folder / f"{number}.TIFF", compression=compression)
        with Image.open(folder / f"{number}.TIFF") as image:
            expected[str(number)] = np.array(image.convert("RGB"))
    check(read, folder, expected)


def test_scientific_tiff_keeps_its_numbers_and_bands(lockstep, read, folder):
    numbers = np.random.default_rng(0).normal(0, 900, (5, 7, 6))
    expected = {dtype: numbers.astype(dtype) for dtype in ("f2", "f4", "i2", "i4")}
    for dtype, samples in expected.items():
        tiff(folder / f"{dtype}.tif", samples, planar=dtype == "f4", order=">", deflate=True)
    check(read, folder, expected, np.float32)
    assert "divided" not in read.report["summary"]
    numbers[1, 2, 3] = np.nan
    tiff(folder / "nan.tif", numbers)
    assert "nan.tif: value" in read.refusal(folder.parent)


def test_a_tiff_that_cannot_be_read_whole_is_refused(read, folder):
    page = Image.fromarray(noise(5, 7))
    page.save(folder / "a.tif")
    odd = folder / "b.tif"

    def cause():
        return read.refusal(folder.parent).partition(str(odd))[2]

    page.save(odd, save_all=True, append_images=[page])
    assert "several pages" in cause()
    page.save(odd, "PNG", save_all=True, append_images=[ImageOps.invert(page)])
    assert "2 frames" in cause()
    odd.write_bytes((folder / "a.tif").read_bytes()[:-9])
    assert "damaged" in cause()
    tiff(odd, noise(5, 7, 5))
    assert "5 bands" in cause()
    tiff(odd, np.full((5, 7, 1), -9999, np.int16), tags={42113: b"-9999\0"})
    assert "floats" in cause()
    (folder / "a.tif").unlink()
    assert "without data" in cause()


def two_classes(root, images, write=png, ending="png", **options):
    for number, image in enumerate(images):
        (root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        write(root / "ab"[number % 2] / f"{number}.{ending}", image, **options)
    return root


def test_later_images_of_another_depth_reach_the_model_on_its_scale(lockstep, tmp_path):
    images = noise(4, 5, 7, 1)
    shallow = two_classes(tmp_path / "8", images)
    deep = two_classes(tmp_path / "16", images * np.uint16(257))
    for data, other in ((shallow, deep), (deep, shallow)):
        lockstep.train(f"{data}.run", data=data, **MLP)
        own, later = (lockstep.json("eval", f"{data}.run", data=d)["loss"] for d in (data, other))
        assert later == pytest.approx(own, 1e-6)
    lockstep.train(tmp_path / "run", data=deep, divide_by=4095, **MLP)
    assert "trained on 16 bits" in lockstep.refusal("eval", tmp_path / "run", data=shallow)


def old_set(root):
    """What format-2-images.h5 was trained on for two steps, with the recipe MLP."""
    images = (np.arange(4 * 3 * 5 * 4, dtype=np.uint16) * 271).reshape(4, 3, 5, 4)
    two_classes(root, images, before=[(b"eXIf", exif(6).tobytes()[6:])])
    (root / "b").rename(root / os.fsdecode(b"b\xe4r"))
    (root / "empty").mkdir()
    return root


def test_a_run_of_format_2_keeps_reading_images_as_it_did(lockstep, tmp_path):
    """A resume is refused if a single pixel differs."""
    run, data = tmp_path / "run", old_set(tmp_path / "set")
    (run / "checkpoints").mkdir(parents=True)
    shutil.copy(ROOT / "tests/fixtures/format-2-images.h5", run / "checkpoints/step-00000002.h5")
    for step in (2, 3):
        job = lockstep("train", out=run, data=data, stop_at_step=step + 1, **MLP)
        assert f"from step {step}\n" in job.stdout + job.stderr
    assert lockstep.json("eval", run, data=data)["samples"] == 4
    anew = lockstep("train", out=tmp_path / "new", data=data, **MLP)
    assert "3x5x3 uint16" in anew.stdout + anew.stderr


def test_masks_keep_their_labels_and_their_place(read, tmp_path):
    images, masks = tmp_path / "images", tmp_path / "masks"
    labels = noise(3, 4, 6, 1, bits=2)
    large = labels.repeat(2, 1).repeat(2, 2)
    for root in (images, masks):
        (root / "town").mkdir(parents=True)
    for name in ("a.1.jpg", "b.png", "town/a.tif"):
        Image.fromarray(noise(8, 12, 3)).save(images / name)
    indexed = Image.fromarray(large[0, ..., 0])
    indexed.putpalette(noise(12).tobytes())
    indexed.save(masks / "a.1.png", transparency=0)
    tiff(masks / "b.tif", np.rot90(large[1]), bits=2, tags={274: [6]})
    png(masks / "town/a.png", large[2], bits=4)
    data = f"{images}+{masks}"
    y = read(data, loss="mse", image_size=4)["y"]
    np.testing.assert_array_equal(y[:, 0], labels[:, :, 1:5, 0])
    png(masks / "town/a.png", labels[2])
    assert "town/a.png is 4x6" in read.refusal(data, loss="mse", image_size=4)
    (masks / "b.tif").unlink()
    assert "b.png has no mask" in read.refusal(data, loss="mse")


def test_folders_of_images_and_masks_train_as_their_arrays_do(lockstep, tmp_path):
    onnx = OnnxFiles(tmp_path)
    y = onnx.arrays("unet")["y"].clip(-1).astype(np.uint8)  # void becomes 255
    x = noise(*onnx.arrays("unet")["x"].shape, bits=16)
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    for number, (image, mask) in enumerate(zip(x, y, strict=True)):
        tiff(tmp_path / f"images/{number:02}.tif", image.transpose(1, 2, 0), tile=16, deflate=True)
        png(tmp_path / f"masks/{number:02}.png", np.dstack([mask] * (1 + number % 2 * 2)))
    recipe = {"model": onnx.model("unet-dynamo"), "batch": 4, "grain": 1, "steps": 2}
    recipe["augment"] = "flip"
    data = f"{tmp_path}/images+{tmp_path}/masks"
    state_hash, _ = check_one_result(lockstep, tmp_path, recipe | {"data": data})
    arrays = files.npz(tmp_path / "set.npz", x=x, y=y)
    assert lockstep.train(tmp_path / "run", data=arrays, divide_by=65535, **recipe) == state_hash
    Image.fromarray(y[1]).save(tmp_path / "masks/01.png", "JPEG")
    assert "01.png is a JPEG" in lockstep.refusal("train", data=data, out=tmp_path / "b", **recipe)
