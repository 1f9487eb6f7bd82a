"""Masks, scaling and labels, from the file through the stored schema to the result."""

import csv

import numpy as np
import pytest
from data_files import png_folder
from files import read_hdf5, write_hdf5
from layouts import check_one_result
from onnx_files import OnnxFiles
from PIL import Image

RANDOM = np.random.default_rng(3)
IMAGES = RANDOM.integers(256, size=(9, 3, 8, 8), dtype=np.uint8)
MASKS = RANDOM.integers(-1, 3, size=(9, 8, 8))
SMALL = {"batch": 6, "grain": 2, "steps": 4, "lr": 0.1}


@pytest.fixture(scope="module")
def unet(tmp_path_factory):
    return {"model": OnnxFiles(tmp_path_factory.mktemp("onnx")).model("unet-dynamo"), **SMALL}


def test_augmented_masks_with_void_pixels_give_one_result(lockstep, tmp_path, unet):
    recipe = unet | {"augment": "flip,pad-crop:2"}
    as_bytes = write_hdf5(tmp_path / "bytes.h5", x=IMAGES, y=MASKS.astype(np.uint8))
    state_hash, _ = check_one_result(lockstep, tmp_path, recipe | {"data": as_bytes})

    signed = write_hdf5(tmp_path / "signed.h5", x=IMAGES, y=MASKS)
    assert lockstep.train(tmp_path / "signed", data=signed, **recipe) == state_hash
    lockstep("pack", data=as_bytes, loss="mse", out=tmp_path / "packed.h5")
    assert read_hdf5(tmp_path / "packed.h5", "y").dtype == np.uint8
    assert lockstep.train(tmp_path / "packed", data=tmp_path / "packed.h5", **recipe) == state_hash


def test_a_mask_with_a_label_beyond_the_models_classes_is_refused(lockstep, tmp_path, unet):
    data = write_hdf5(tmp_path / "set.h5", x=IMAGES, y=np.where(MASKS < 0, 19, MASKS))
    message = lockstep.refusal("train", data=data, out=tmp_path / "run", **unet)
    assert "the label 19" in message
    assert "--void-label" in message

    signed = write_hdf5(tmp_path / "signed.h5", x=IMAGES, y=MASKS)
    expected = lockstep.train(tmp_path / "signed", data=signed, **unet)
    assert lockstep.train(tmp_path / "run", data=data, void_label=19, **unet) == expected


def test_a_run_keeps_its_scaling_for_other_files_and_on_a_resume(lockstep, tmp_path):
    run, labels = tmp_path / "run", np.arange(9) % 3
    data = write_hdf5(tmp_path / "bytes.h5", x=IMAGES, y=labels)
    recipe = SMALL | {"data": data, "hidden": 4}
    lockstep.train(run, stop_at_step=2, **recipe)
    expected = lockstep.json("eval", run, data=data)

    wide = write_hdf5(tmp_path / "wide.h5", x=IMAGES.astype(np.int64), y=labels)
    assert lockstep.json("eval", run, data=wide) == expected
    floats = write_hdf5(tmp_path / "floats.h5", x=IMAGES.astype(np.float32), y=labels)
    assert "--divide-by 255" in lockstep.refusal("eval", run, data=floats)
    assert lockstep.json("eval", run, data=floats, divide_by=255) == expected
    assert "divisor of x: 255 -> 1" in lockstep.refusal("train", out=run, divide_by=1, **recipe)


def test_a_packed_label_offset_holds_for_later_files_and_predictions(lockstep, tmp_path):
    run, packed, out = tmp_path / "run", tmp_path / "packed.h5", tmp_path / "out.csv"
    data = write_hdf5(tmp_path / "set.h5", x=IMAGES, y=np.arange(9) % 3 + 5)
    lockstep("pack", data=data, label_offset=5, out=packed)
    lockstep.train(run, data=packed, hidden=4, **SMALL)
    assert lockstep.json("eval", run, data=data) == lockstep.json("eval", run, data=packed)

    lockstep("predict", run, data=data, out=out)
    for row in csv.DictReader(out.read_text().splitlines()):
        assert row["class"] == max("567", key=lambda label: float(row[f"logit_{label}"]))


def loss_of(lockstep, run, data):
    return lockstep.json("eval", run, data=data)["loss"]


def packed_run(lockstep, folder, data, reading, **recipe):
    """Trains on a packed copy, with none of the options that read the original."""
    lockstep("pack", data=data, out=folder / "packed.h5", **reading)
    lockstep.train(folder / "run", data=folder / "packed.h5", hidden=4, **SMALL, **recipe)
    return folder / "run", folder / "packed.h5"


def test_a_run_on_a_packed_copy_reads_the_original_as_pack_did(lockstep, tmp_path):
    cubes = RANDOM.random((9, 6, 6, 6), dtype=np.float32)
    grades = np.where(np.arange(9) == 4, 99, np.arange(9) % 2)
    data = write_hdf5(tmp_path / "set.h5", x=cubes, y=np.arange(9) // 5, grade=grades)
    reading = {"data_layout": "nhwc", "y_name": "grade", "void_label": 99}
    run, packed = packed_run(lockstep, tmp_path, data, reading)
    assert loss_of(lockstep, run, data) == loss_of(lockstep, run, packed)
    message = lockstep.refusal("train", data=data, init_from=run, out=tmp_path / "next", **SMALL)
    assert "--data-layout" in message


def test_photos_are_cropped_at_the_scale_of_training(lockstep, tmp_path):
    photos = png_folder(tmp_path / "photos", IMAGES, np.arange(9) % 3)
    run, packed = packed_run(lockstep, tmp_path, photos, {"image_size": 4}, crop_size=3)
    assert loss_of(lockstep, run, photos) == loss_of(lockstep, run, packed)


def write_table(path, header, rows):
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [header, *rows]))
    return path


def test_the_marks_of_gaps_are_remembered(lockstep, tmp_path):
    rows = [(-999 if row % 4 == 0 else row / 7, row % 2) for row in range(12)]
    table = write_table(tmp_path / "set.csv", ["depth", "label"], rows)
    run, packed = packed_run(lockstep, tmp_path, table, {"missing_values": -999})
    lockstep("pack", data=table, out=tmp_path / "plain.h5")
    expected = loss_of(lockstep, run, packed)
    assert (
        loss_of(lockstep, run, table) == loss_of(lockstep, run, tmp_path / "plain.h5") == expected
    )


def test_packed_targets_in_another_order_are_refused(lockstep, tmp_path):
    table = write_table(tmp_path / "set.csv", "auv", RANDOM.random((9, 3)))
    run, packed = packed_run(
        lockstep, tmp_path, table, {"loss": "mse", "label_column": "u,v"}, loss="mse"
    )
    swapped = tmp_path / "swapped.h5"
    lockstep("pack", data=table, loss="mse", label_column="v,u", out=swapped)
    assert "'v', 'u' in place of 'u', 'v'" in lockstep.refusal("eval", run, data=swapped)
    both = {"data": f"{packed},{swapped}", "loss": "mse", "out": tmp_path / "both"}
    assert "--label-column" in lockstep.refusal("train", **both, **SMALL)


def test_a_column_keeps_its_unit_and_its_name(lockstep, tmp_path):
    rows = [(f"p{row}", f"{5 * row}%", row % 2) for row in range(12)]
    table = write_table(tmp_path / "set.csv", ["plot", "cover", "label"], rows)
    run = tmp_path / "run"
    lockstep.train(run, data=table, ignore_columns=1, **SMALL)
    short = write_table(tmp_path / "short.csv", ["cover", "label"], [row[1:] for row in rows])
    assert loss_of(lockstep, run, short) == loss_of(lockstep, run, table)
    bare = write_table(tmp_path / "bare.csv", ["cover", "label"], [(45, 0), (20, 1)])
    assert "training data has '%'" in lockstep.refusal("eval", run, data=bare)


def test_numeric_labels_find_the_classes_that_are_named_after_them(lockstep, tmp_path):
    run, labels = tmp_path / "run", np.array([1, 2, 5] * 3)
    for index, (image, label) in enumerate(zip(IMAGES, labels, strict=True)):
        (tmp_path / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(tmp_path / f"photos/{label}/{index}.png")
    lockstep.train(run, data=tmp_path / "photos", hidden=4, **SMALL)
    by_name = write_hdf5(tmp_path / "names.h5", x=IMAGES[:2], y=labels[:2])
    by_order = write_hdf5(tmp_path / "order.h5", x=IMAGES[:2], y=[0, 1])
    assert loss_of(lockstep, run, by_name) == loss_of(lockstep, run, by_order)


def test_a_packed_offset_that_the_run_lacks_is_refused(lockstep, tmp_path):
    data = write_hdf5(tmp_path / "set.h5", x=IMAGES, y=np.arange(9) % 3 + 1)
    lockstep.train(tmp_path / "run", data=data, hidden=4, **SMALL)
    lockstep("pack", data=data, label_offset=1, out=tmp_path / "packed.h5")
    message = lockstep.refusal("eval", tmp_path / "run", data=tmp_path / "packed.h5")
    assert "packed with --label-offset 1" in message


def test_masks_may_have_an_axis_for_their_one_channel(lockstep, tmp_path, unet):
    flat = write_hdf5(tmp_path / "flat.h5", x=IMAGES, y=MASKS)
    deep = write_hdf5(tmp_path / "deep.h5", x=IMAGES, y=MASKS[:, None])
    lockstep.train(tmp_path / "run", data=deep, val_data=flat, **unet)
    assert loss_of(lockstep, tmp_path / "run", flat) == loss_of(lockstep, tmp_path / "run", deep)
