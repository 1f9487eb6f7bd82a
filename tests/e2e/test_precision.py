"""Half precision, and fp16's loss scale."""

import json

import numpy as np
import pytest
from files import read_hdf5, write_hdf5
from layouts import check_one_result, result
from runner import checkpoints, metrics

# The scale starts far too high, and a short window keeps it running into overflows.
OVERFLOWING = {
    "model": "cnn",
    "data": "synthetic",
    "synthetic_samples": 100,
    "synthetic_shape": "1x8x8",
    "grain": 4,
    "steps": 40,
    "optimizer": "adam",
    "precision": "fp16",
    "loss_scale": 2**20,
    "loss_scale_window": 3,
}


def table(tmp_path, bad_value=None):
    draw = np.random.default_rng(0)
    x = draw.normal(size=(64, 5)).astype(np.float32)
    y = (x[:, 0] > 0).astype(np.int64)
    if bad_value:
        x[27, 2] = bad_value
    data = write_hdf5(tmp_path / "table.h5", x=x, y=y)
    return {"data": data, "hidden": 8, "shuffle": False, "batch": 8, "grain": 2, "lr": 0.1}


def test_ranks_accumulation_and_one_large_batch_skip_the_same_steps(lockstep, tmp_path):
    ranks = {"np": 4, "threads": 1, "micro_batch": 4}
    accumulated = {"micro_batch": 4, "accumulate": 4}
    large = {"micro_batch": 16}
    runs = [[ranks], [accumulated], [large], [ranks | {"stop_at_step": 22}, large]]
    first, *others = (
        result(lockstep, tmp_path / str(number), OVERFLOWING, *jobs)
        for number, jobs in enumerate(runs)
    )
    assert others == [first] * 3
    steps = [line for line in first[1] if line["kind"] == "train"]
    skipped = [line["step"] for line in steps if line.get("skipped")]
    assert skipped[:2] == [1, 2]
    assert skipped[-1] > 22
    assert steps[-1]["loss"] < steps[0]["loss"]
    clean = 0
    for line, following in zip(steps, steps[1:], strict=False):
        clean = 0 if line.get("skipped") else clean + 1
        factor = 0.5 if line.get("skipped") else 2 if clean % 3 == 0 else 1
        assert following["loss_scale"] == line["loss_scale"] * factor


def test_one_infinity_on_one_rank_halves_the_scale_once_and_moves_nothing(lockstep, tmp_path):
    recipe = table(tmp_path, 1e6) | {"precision": "fp16", "steps": 6, "momentum": 0.9}
    run = tmp_path / "run"
    done = lockstep("train", out=run, np=4, threads=1, checkpoint_every=1, keep=0, **recipe)
    assert [line["loss_scale"] for line in metrics(run, "train")] == [128] * 4 + [64] * 2
    assert "step 4 is skipped" in done.stdout + done.stderr
    before, after = checkpoints(run)[2:4]
    for group in ("model", "optimizer"):
        np.testing.assert_equal(read_hdf5(after, group), read_hdf5(before, group))
    assert json.loads(read_hdf5(after, "run"))["loss_scale"]["skipped_steps"] == 1


def test_a_skipped_step_is_no_update_to_adam(lockstep, tmp_path):
    recipe = table(tmp_path) | {"optimizer": "adam", "precision": "fp16", "batch": 64, "lr": 0.01}
    lockstep.train(
        tmp_path / "run", steps=12, checkpoint_every=1, keep=0, loss_scale=2**20, **recipe
    )
    skipped = sum(bool(line.get("skipped")) for line in metrics(tmp_path / "run", "train"))
    before, after = (
        read_hdf5(path, "model/fc2.bias")
        for path in checkpoints(tmp_path / "run")[skipped - 1 : skipped + 1]
    )
    # Adam's first update moves every weight by the rate.
    np.testing.assert_allclose(abs(after - before), 0.01, rtol=1e-3)


def test_nan_at_every_step_stops_soon_and_names_the_layer(lockstep, tmp_path):
    recipe = table(tmp_path) | {"precision": "fp16", "steps": 1000, "std": 1e-6}
    stderr = lockstep("train", out=tmp_path / "run", np=2, threads=1, expect=3, **recipe).stderr
    assert "diverged in step 21" in stderr
    assert "layer fc1" in stderr
    assert "bf16" in stderr
    lockstep.train(tmp_path / "start", **recipe | {"steps": 0})
    kept, start = (
        read_hdf5(checkpoints(tmp_path / name)[-1], "model") for name in ("run", "start")
    )
    np.testing.assert_equal(kept, start)


@pytest.mark.parametrize("steps", [25, 100], ids=["ends first", "scale falls first"])
def test_weights_that_overflow_keep_the_good_checkpoints_and_never_finish(
    lockstep, tmp_path, steps
):
    run = tmp_path / "run"
    recipe = table(tmp_path) | {"precision": "fp16", "steps": steps, "checkpoint_every": 3}
    recipe |= {"lr_schedule": "piecewise", "lr_change_steps": 9, "lr_values": 1e6}
    for _ in ("first job", "the same command again"):
        assert "times in a row" in lockstep("train", out=run, expect=3, **recipe).stderr
        assert np.isfinite(lockstep.json("eval", checkpoints(run)[0], data=recipe["data"])["loss"])


def test_a_scale_that_one_sample_drained_restarts_once_it_is_mended(lockstep, tmp_path):
    run = tmp_path / "run"
    options = {"precision": "fp16", "steps": 200}
    stderr = lockstep("train", out=run, expect=3, **table(tmp_path, 1e6), **options).stderr
    assert "Rescale or remove such samples" in stderr
    lockstep.train(run, accept_changes=True, **table(tmp_path), **options)
    assert metrics(run, "train")[-1]["loss_scale"] == 128


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2e-2), ("fp16", 3e-3)])
def test_half_precision_rounds_but_follows_fp32(lockstep, tmp_path, precision, tolerance):
    recipe = table(tmp_path) | {"steps": 8, "clip_norm": 0.5}
    _, exact = result(lockstep, tmp_path / "fp32", recipe, {})
    _, half = result(lockstep, tmp_path / "half", recipe, {"precision": precision})
    for key in ("loss", "gnorm"):
        wanted, got = ([line[key] for line in log if key in line] for log in (exact, half))
        assert got != wanted
        np.testing.assert_allclose(got, wanted, rtol=tolerance)


def test_the_scale_is_removed_whatever_it_is(lockstep, tmp_path):
    recipe = table(tmp_path) | {"steps": 1, "precision": "fp16", "std": 1e4}
    norms = {}
    for scale in (1e-4, 128):
        run = tmp_path / str(scale)
        lockstep.train(run, loss_scale=scale, **recipe)
        norms[scale] = metrics(run, "train")[0]["gnorm"]
    assert norms[1e-4] != norms[128]
    assert norms[1e-4] == pytest.approx(norms[128], rel=0.05)


def regression(tmp_path, size):
    draw = np.random.default_rng(1)
    x = draw.normal(size=(48, 3)).astype(np.float32)
    y = (x @ np.float32([[2], [-1], [0.5]]) + 1) * np.float32(size)
    data = write_hdf5(tmp_path / "regression.h5", x=x, y=y)
    return {"data": data, "loss": "mse", "hidden": 0, "batch": 48, "grain": 8, "lr": 0.2}


@pytest.mark.parametrize("size", [1e-15, 1e9])
def test_targets_of_any_size_are_fitted_from_the_usual_start_without_a_warning(
    lockstep, tmp_path, size
):
    run = tmp_path / "run"
    done = lockstep("train", out=run, steps=250, threads=1, **regression(tmp_path, size))
    assert "warning" not in done.stdout + done.stderr
    weight = read_hdf5(checkpoints(run)[-1], "model")["fc1.weight"]
    np.testing.assert_allclose(weight / size, [[2, -1, 0.5]], rtol=1e-5)


def test_quanta_that_jump_are_the_same_on_every_layout(lockstep, tmp_path):
    draw = np.random.default_rng(2)
    sizes = np.repeat([1e-9, 1e-9, 1e5, 1e-3, 1e-3, 0, 1e-20, 1], 6)[:, None]
    x = (draw.normal(size=(48, 3)) * sizes).astype(np.float32)
    data = write_hdf5(tmp_path / "jumps.h5", x=x, y=np.arange(48) % 2)
    recipe = {"data": data, "hidden": 4, "shuffle": False, "batch": 6, "grain": 2, "steps": 8}
    # So few bits that any other quantum would change the result.
    check_one_result(lockstep, tmp_path, recipe | {"optimizer": "adam", "quantum_bits": 12})
