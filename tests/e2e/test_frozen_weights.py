"""A run folder holds its frozen weights once."""

import shutil

import numpy as np
import pytest
from files import read_hdf5, read_safetensors
from runner import checkpoints

RECIPE = {"hidden": "400,3", "data": "synthetic", "val_data": "synthetic", "synthetic_samples": 16}
RECIPE |= {"batch": 8, "steps": 6, "lr": 0.1, "freeze": "fc1.*", "checkpoint_every": 1}
FROZEN_BYTES = 4 * 784 * 400


@pytest.fixture
def run(lockstep, tmp_path):
    lockstep.train(tmp_path / "run", **RECIPE, stop_at_step=4)
    return tmp_path / "run"


def test_a_moved_run_is_whole_and_has_one_copy(lockstep, tmp_path, run):
    moved = shutil.copytree(run, tmp_path / "else where")
    shutil.rmtree(run)
    assert lockstep.train(moved, **RECIPE) == lockstep.train(tmp_path / "plain", **RECIPE)
    assert sum(x.stat().st_size for x in moved.rglob("*.h5")) < 1.2 * FROZEN_BYTES
    [frozen] = moved.glob("frozen-*.h5")
    for path in (*checkpoints(moved), moved / "best.h5"):
        assert lockstep.json("inspect", path)["tensors"]["fc1.weight"] == [400, 784]
        np.testing.assert_equal(
            read_hdf5(path, "model/fc1.weight"), read_hdf5(frozen, "model/fc1.weight")
        )


def test_a_lone_checkpoint_names_the_file_that_it_needs(lockstep, tmp_path, run):
    [frozen] = run.glob("frozen-*.h5")
    (tmp_path / "a/b").mkdir(parents=True)
    lone = shutil.copy(checkpoints(run)[-1], tmp_path / "a/b")
    assert f"copy {frozen.name}" in lockstep.refusal("inspect", lone)
    shutil.copy(frozen, tmp_path / "a/b")
    assert lockstep.json("diff", lone, run)["identical"]


def test_damaged_frozen_weights_stop_a_resume_and_cost_no_checkpoint(lockstep, run):
    [frozen] = run.glob("frozen-*.h5")
    content, before = frozen.read_bytes(), checkpoints(run)
    frozen.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    assert f"{frozen.name} is damaged" in lockstep.refusal("train", out=run)
    assert checkpoints(run) == before
    frozen.write_bytes(content)
    assert lockstep.json("train", out=run)["finished"]


def test_export_can_leave_out_what_was_not_trained(lockstep, tmp_path, run):
    out = tmp_path / "adapter.safetensors"
    lockstep("export", run, out=out, trained_only=True)
    weights = read_hdf5(checkpoints(run)[-1], "model")
    np.testing.assert_equal(
        read_safetensors(out), {k: x for k, x in weights.items() if "fc1" not in k}
    )

    # Each checkpoint keeps the frozen weights of its own time.
    lockstep.train(run, freeze="fc2.*", accept_changes=True, keep=0)
    assert len(list(run.glob("frozen-*.h5"))) == 2
    assert all(lockstep.json("inspect", path)["damaged"] == [] for path in checkpoints(run))
    assert "may have been trained" in lockstep.refusal("export", run, out=out, trained_only=True)
