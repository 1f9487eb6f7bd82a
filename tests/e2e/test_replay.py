"""What a run says when it meets a NaN or an infinity."""

import re

import h5py
import numpy as np
import pytest
from faults import logged_lines, steps_on_disk, tiny
from files import read_hdf5, write_hdf5, write_safetensors
from runner import checkpoints


def diagnosis(stderr):
    return stderr[stderr.index("lockstep: ") :].split("\n---")[0].strip()


def regression_data(path, **planted):
    draw = np.random.default_rng(0)
    arrays = {"x": draw.normal(size=(64, 16)).astype("f4"), "y": draw.normal(size=(64, 2))}
    for name, value in planted.items():
        arrays[name][37, 1] = value
    return write_hdf5(path, **arrays)


@pytest.mark.parametrize("array", ["x", "y"])
def test_a_nan_that_the_survey_sees_is_refused_with_its_row(lockstep, tmp_path, array):
    data = regression_data(tmp_path / "a.h5", **{array: np.nan})
    stderr = lockstep.refusal("train", out=tmp_path / "run", **tiny(data=data, loss="mse"))
    assert f"a.h5:/{array}, row 37:" in stderr


def test_a_nan_beyond_the_survey_is_found_with_its_row_on_any_layout(lockstep, tmp_path):
    # The survey reads 64 runs of 256 rows of this set, which is nearly all a hole in the file.
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float16, (20_000, 1, 64, 64))
    x[300, 0, 5, 5] = np.nan
    x.flush()
    np.save(tmp_path / "y.npy", np.arange(20_000) % 3)
    data = f"{tmp_path}/x.npy+{tmp_path}/y.npy"
    options = tiny(data=data, shuffle=False, batch=64, grain=8, precision="fp16")
    found = []
    for ranks in (1, 2):
        stderr = lockstep("train", out=tmp_path / "run", np=ranks, expect=3, **options).stderr
        found.append(diagnosis(stderr))
        assert steps_on_disk(tmp_path / "run") == [4]
    assert found[0] == found[1]
    assert "training diverged in step 5" in found[0]
    assert "It is in the data" in found[0] and "layer fc1, in the forward pass" in found[0]
    assert f"The data involved: {tmp_path}/x.npy, row 300.\nMend or remove" in found[0]


# The survey reads all targets, but only a part of this many inputs. So the target is finite.
@pytest.mark.parametrize(("array", "value", "layer"), [("x", np.nan, "fc1"), ("y", 1e30, "loss")])
def test_a_value_that_the_survey_passes_is_found_with_its_row(
    lockstep, tmp_path, array, value, layer
):
    data = tmp_path / "a.h5"
    with h5py.File(data, "w") as file:
        file.create_dataset("x", (20_000, 4096), "f2")[0, 0] = 0.5
        file["y"] = np.zeros((20_000, 2), "f4")
        file[array][300, 1] = value
    run = tmp_path / "run"
    options = tiny(data=data, loss="mse", shuffle=False, batch=64, grain=4)
    text = diagnosis(lockstep("train", out=run, expect=3, **options).stderr)
    assert f"layer {layer}, in the forward pass" in text
    assert re.search(r"The data involved: \S+a.h5:/x, row 300\.\n", text), text
    assert steps_on_disk(run) == [logged_lines(run)] == [4]


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
def test_a_gradient_whose_square_overflows_ends_the_run(lockstep, tmp_path, optimizer):
    x = np.random.default_rng(0).normal(size=(24, 3)).astype("f4") * 1e11
    data = write_hdf5(tmp_path / "a.h5", x=x, y=x[:, :1])
    options = tiny(data=data, loss="mse", optimizer=optimizer, steps=3)
    found = [
        diagnosis(lockstep("train", out=tmp_path / "run", np=ranks, expect=3, **options).stderr)
        for ranks in (1, 2)
    ]
    assert found[0] == found[1]
    assert "diverged in step 1" in found[0] and "--clip-norm" in found[0]
    assert steps_on_disk(tmp_path / "run") == [0]
    lockstep.train(tmp_path / "clipped", clip_norm=1, **options)
    slots = read_hdf5(checkpoints(tmp_path / "clipped")[-1], "optimizer")
    assert all(np.isfinite(slot).all() for slot in slots.values())


def test_an_overflow_is_traced_to_its_op_its_inputs_and_its_row(lockstep, tmp_path):
    data = regression_data(tmp_path / "a.h5", x=1e30)
    options = tiny(data=data, loss="mse", shuffle=False, grain=4)
    text = diagnosis(lockstep("train", out=tmp_path / "run", expect=3, **options).stderr)
    assert "diverged in step 4" in text
    assert "It arose in multiply of layer loss, in the forward pass" in text
    assert re.search(r"input 1, 4x2 values: \S+ to \S+\n  input 2, 4x2", text), text
    assert f"The data involved: {data}:/x, row 37.\n" in text


def test_a_fault_in_the_backward_pass_names_the_grains_rows(lockstep, tmp_path):
    # The outputs stay small, but the first layer's gradient is 1e30 x 1e10.
    x = np.ones((4, 1), "f4")
    x[2] = 1e30
    weights = {"fc1.weight": [[1e-35]], "fc1.bias": [0], "fc2.weight": [[1e10]], "fc2.bias": [0]}
    options = {
        "data": write_hdf5(tmp_path / "a.h5", x=x, y=np.zeros(4, "f4")),
        "init_from": write_safetensors(
            tmp_path / "start", {name: np.array(value, "f4") for name, value in weights.items()}
        ),
    }
    options = tiny(loss="mse", hidden=1, dropout=0, batch=4, grain=4, shuffle=False, **options)
    text = diagnosis(lockstep("train", out=tmp_path / "run", expect=3, **options).stderr)
    assert re.search(r"It arose in .*matmul.* fc1\S*, in the backward pass", text), text
    assert "4x1 values: 1 to 1e+30" in text
    assert "a.h5:/x, row 0, 1, 2, 3.\nOf these," in text
    assert "row 2 holds a value of size 1e+30" in text


def test_an_infinite_sum_of_finite_gradients_is_not_applied(lockstep, tmp_path):
    data = tmp_path / "a.csv"
    data.write_text("a,b,target\n" + "2e19,0,0\n" * 8)
    options = {"data": data, "loss": "mse", "hidden": 0, "batch": 8, "grain": 1, "steps": 3}
    stderr = lockstep("train", out=tmp_path / "run", expect=3, **options).stderr
    assert "diverged in step 1: the averaged gradient" in stderr
    assert steps_on_disk(tmp_path / "run") == [0]


def test_weights_that_an_update_spoiled_are_named(lockstep, tmp_path):
    options = tiny(optimizer="sgd", lr=1e30, weight_decay=1e10)
    text = diagnosis(lockstep("train", out=tmp_path, expect=3, **options).stderr)
    assert "It was in fc1.weight before this step" in text


def test_a_padding_mask_is_not_blamed(lockstep, tmp_path):
    recipe = {"model": "transformer", "layers": 1, "heads": 2, "width": 8, "feed_forward": 8}
    recipe |= {"data": "synthetic", "batch": 64, "grain": 64, "steps": 30, "optimizer": "sgd"}
    # Only the decoder's last layers move, so the masked attention before them stays sound.
    recipe |= {"lr": 1e30, "lr_factor": "*:0,decoder.*.linear[12].*:1"}
    text = diagnosis(lockstep("train", out=tmp_path, expect=3, **recipe).stderr)
    assert re.search(r"It arose in \S+ of layer decoder\S+linear2, in the forward", text), text
