"""What is saved and kept, and what a bad disk or a kill can do to it."""

import errno
import os
import signal
import subprocess
import sys

import h5py
import numpy as np
import pytest
from faults import (
    LOG,
    endless_run,
    fault,
    logged_lines,
    steps_on_disk,
    tiny,
    wait_for,
    write_samples,
)
from runner import ROOT, checkpoints, finish, metrics


@pytest.fixture(scope="module")
def undisturbed(lockstep, tmp_path_factory):
    run = tmp_path_factory.mktemp("undisturbed")
    return lockstep.train(run, **tiny()), metrics(run)


def overfitting(folder):
    """The labels are noise, so the validation loss soon rises."""
    data = write_samples(folder / "train.h5")
    held_out = write_samples(folder / "val.h5", seed=1)
    return tiny(data=data, val_data=held_out, val_every=3, steps=60, lr=0.03, lr_decay=1)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 4
    path.write_bytes(content)


def empty(path):
    path.write_bytes(b"")


def test_keeping_2_of_steps_900_1000_and_1100_keeps_the_last_two(lockstep, tmp_path):
    lockstep.train(tmp_path, **tiny(steps=1100, checkpoint_every=100, keep=2))
    assert steps_on_disk(tmp_path) == [1000, 1100]


def test_checkpoints_come_by_time_on_all_ranks_together(lockstep, tmp_path, undisturbed):
    env = fault("write", path=LOG, seconds=0.02)
    options = tiny(checkpoint_every="0.05s", keep=0)
    assert lockstep.train(tmp_path, np=2, env=env, **options) == undisturbed[0]
    assert np.diff([0, *steps_on_disk(tmp_path)]).max() <= 3


def test_training_goes_on_while_a_checkpoint_is_written(lockstep, tmp_path):
    env = fault("write", path="*.h5.partial", seconds=3600)
    with endless_run(lockstep, tmp_path, env=env, checkpoint_every=50):
        wait_for(lambda: logged_lines(tmp_path) == 100)
        assert checkpoints(tmp_path) == []


@pytest.mark.parametrize("call", ["write", "fsync", "close", "rename"])
def test_a_kill_while_saving_falls_back_on_the_last_save(lockstep, tmp_path, undisturbed, call):
    env = fault(call, path="*/step-00000015.h5*", signal=9)
    lockstep("train", out=tmp_path, env=env, expect=-9, **tiny(checkpoint_every=5))
    resumed = lockstep("train", out=tmp_path, **tiny())
    assert "from step 10" in resumed.stdout
    assert (resumed.stdout.split()[-1], metrics(tmp_path)) == undisturbed
    assert steps_on_disk(tmp_path) == [5, 10, 20]


@pytest.mark.parametrize("damage", [truncate, flip_a_bit, empty])
def test_a_damaged_checkpoint_is_set_aside_with_a_warning(lockstep, tmp_path, undisturbed, damage):
    lockstep.train(tmp_path, **tiny(checkpoint_every=5, stop_at_step=15))
    newest = checkpoints(tmp_path)[-1]
    damage(newest)
    resumed = lockstep("train", out=tmp_path, **tiny())
    assert f"warning: {newest} is " in resumed.stderr
    assert "from step 10" in resumed.stdout
    assert (resumed.stdout.split()[-1], metrics(tmp_path)) == undisturbed
    assert newest.with_suffix(".h5.damaged").exists()


def test_a_run_without_a_valid_checkpoint_never_starts_afresh(lockstep, tmp_path):
    lockstep.train(tmp_path, **tiny(checkpoint_every=10))
    for path in checkpoints(tmp_path):
        flip_a_bit(path)
    message = lockstep.refusal("train", out=tmp_path, np=2, **tiny())
    assert "has no valid checkpoint" in message
    assert message.count("is damaged") == 2
    assert steps_on_disk(tmp_path) == [10, 20]
    assert logged_lines(tmp_path) == 20


def test_a_run_of_which_only_the_best_is_left_never_starts_afresh(lockstep, tmp_path):
    lockstep.train(tmp_path, **tiny(val_data="synthetic"))
    for path in checkpoints(tmp_path):
        path.unlink()
    assert "best.h5" in lockstep.refusal("train", out=tmp_path, **tiny())


@pytest.mark.parametrize(
    ("call", "step", "ranks"),
    [("write", 15, 1), ("fsync", 15, 2), ("close", 15, 1), ("rename", 15, 1), ("close", 20, 2)],
)
def test_a_full_disk_fails_the_run_and_spares_older_checkpoints(
    lockstep, tmp_path, undisturbed, call, step, ranks
):
    name = f"step-{step:08}.h5"
    env = fault(call, path=f"*/{name}*", errno=errno.ENOSPC)
    options = tiny(checkpoint_every=5, keep=2)
    stderr = lockstep("train", out=tmp_path, np=ranks, env=env, expect=1, **options).stderr
    assert f"{name}: No space left on device" in stderr
    assert steps_on_disk(tmp_path) == [step - 10, step - 5]
    assert (lockstep.train(tmp_path, **options), metrics(tmp_path)) == undisturbed


def test_a_failed_write_ends_the_run_without_waiting_for_the_next_save(lockstep, tmp_path):
    env = fault("fsync", path="*.h5.partial", errno=errno.EDQUOT)
    lockstep("train", out=tmp_path, env=env, expect=1, **tiny(steps=10**6, checkpoint_every=2000))
    assert logged_lines(tmp_path) < 4000


def test_a_full_disk_under_the_log_fails_the_run(lockstep, tmp_path, undisturbed):
    env = fault("write", path=LOG, nth=13, errno=errno.ENOSPC)
    stderr = lockstep("train", out=tmp_path, env=env, expect=1, **tiny(checkpoint_every=5)).stderr
    assert "metrics.jsonl: No space left on device" in stderr
    assert (lockstep.train(tmp_path, **tiny()), metrics(tmp_path)) == undisturbed


@pytest.mark.parametrize("code", [37, 38, 524])
def test_everything_works_where_flock_fails(lockstep, tmp_path, code):
    env = fault("flock", errno=code)
    probe = [sys.executable, "-c", "import fcntl, sys; fcntl.flock(open(sys.executable), 1)"]
    assert f"[Errno {code}]" in subprocess.run(probe, env=env, capture_output=True).stderr.decode()

    run = tmp_path / "run"
    data = write_samples(tmp_path / "train.h5")
    with endless_run(lockstep, run, env=env, data=data, checkpoint_every=1, keep=1) as job:
        wait_for(lambda: checkpoints(run))
        assert lockstep.json("inspect", run, env=env)["step"] > 0
        assert "in use" in lockstep.refusal("train", out=run, env=env)
        job.send_signal(signal.SIGUSR1)
        finish(job, 75)
    options = tiny(data=data, steps=logged_lines(run) + 5)
    assert lockstep.train(run, env=env, **options) == lockstep.train(tmp_path / "other", **options)
    lockstep("predict", run, data=data, out=tmp_path / "output.h5", device="cpu", env=env)


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_the_best_checkpoint_outlives_the_kept_ones_and_a_resume(
    lockstep, tmp_path, has_hard_links
):
    run = tmp_path / "run"
    env = {} if has_hard_links else fault("link", errno=errno.EPERM)
    options = overfitting(tmp_path)
    lockstep.train(run, env=env, keep=1, stop_at_step=50, **options)
    lockstep.train(run, env=env, keep=1, **options)
    best = min(metrics(run, "val"), key=lambda line: line["loss"])
    assert best["step"] < 50
    assert steps_on_disk(run) == [60]
    assert lockstep.json("inspect", run)["best"] == {"step": best["step"], "loss": best["loss"]}
    state_hash = lockstep.train(tmp_path / "other", stop_at_step=best["step"], **options)
    assert lockstep.json("inspect", run / "best.h5")["state_hash"] == state_hash


def test_a_kill_between_the_save_and_best_h5_is_mended(lockstep, tmp_path):
    options = tiny(val_data="synthetic", val_every=10)
    env = fault("rename", path="*/best.h5", nth=2, signal=9)
    lockstep("train", out=tmp_path, env=env, expect=-9, **options)
    assert lockstep.json("inspect", tmp_path / "best.h5")["step"] == 10
    lockstep.train(tmp_path, **options)
    assert lockstep.json("inspect", tmp_path / "best.h5")["step"] == 20
    assert list(tmp_path.rglob("*.partial")) == []


def test_a_diverged_run_exits_3_and_keeps_its_last_good_state(lockstep, tmp_path):
    options = tiny(optimizer="sgd", loss="mse", lr=100)
    for ranks in (2, 1):
        stderr = lockstep("train", out=tmp_path, np=ranks, expect=3, **options).stderr
        step = logged_lines(tmp_path)
        assert f"training diverged in step {step + 1}" in stderr
        assert steps_on_disk(tmp_path) == [step]
    with h5py.File(checkpoints(tmp_path)[0]) as file:
        assert all(np.isfinite(tensor).all() for tensor in file["model"].values())


def test_weights_that_overflow_never_replace_a_good_checkpoint(lockstep, tmp_path):
    options = tiny(optimizer="sgd", lr=1e30, weight_decay=1e10, checkpoint_every=1, keep=1)
    lockstep.train(tmp_path, stop_at_step=0, **options)
    assert "diverged" in lockstep("train", out=tmp_path, expect=3, **options).stderr
    assert steps_on_disk(tmp_path) == [0]


def test_kills_at_random_moments_change_neither_the_state_nor_the_log(lockstep, tmp_path):
    soak = [sys.executable, ROOT / "scripts/bench/soak.py", "--kills", "10", "--folder", tmp_path]
    result = subprocess.run(
        [*soak, "--program", lockstep.program], env=lockstep.env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "10 kills" in result.stdout
