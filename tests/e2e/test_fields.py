"""Masks, scaling and labels, from the file through the stored schema to the result."""

import csv

import numpy as np
import pytest
from files import read_hdf5, write_hdf5
from layouts import check_one_result
from onnx_files import OnnxFiles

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
