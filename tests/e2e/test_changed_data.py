"""Data that changes, is touched or moves, between the jobs of a run or within one."""

import os
import shutil
import signal

import h5py
import numpy as np
from faults import LOG, endless_run, fault, logged_lines, tiny, wait_for, write_samples
from runner import MPIRUN, Lockstep, checkpoints, finish, metrics


def write_large_set(path):
    """More values than the fingerprint covers, which leaves out row 8. The file is sparse."""
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (600, 1 << 17), np.uint8)[-1] = 255
        file["y"] = np.arange(600) % 2
    return path


def set_pixel(path, value):
    with h5py.File(path, "r+") as file:
        file["x"][8, 5] = value


def large(data, **changes):
    return tiny(data=data, hidden=0, dropout=None, optimizer="sgd", batch=2, steps=3, **changes)


def test_a_large_set_may_be_packed_but_not_changed(lockstep, tmp_path):
    run, data = tmp_path / "run", write_large_set(tmp_path / "large.h5")
    lockstep.train(run, np=2, stop_at_step=1, **large(data))
    set_pixel(data, 1)
    message = lockstep.refusal("train", out=run, **large(data))
    assert f"other bytes in {data}" in message

    set_pixel(data, 0)
    packed = tmp_path / "packed.h5"
    lockstep("pack", data=data, out=packed)
    shutil.copy(packed, tmp_path / "edited.h5")
    set_pixel(tmp_path / "edited.h5", 1)
    assert "edited.h5" in lockstep.refusal("train", out=run, **large(tmp_path / "edited.h5"))
    lockstep.train(run, **large(packed))
    assert lockstep.json("inspect", run)["departures"] == []


def test_each_nodes_own_copy_is_hashed_in_full(lockstep, tmp_path):
    class TwoNodes(Lockstep):
        def command(self, *words, data, **options):
            first, second = (lockstep.command(*words, data=copy, **options) for copy in data)
            return [*MPIRUN, "1", *first, ":", "-np", "1", *second]

    copies = [write_large_set(tmp_path / name) for name in ("node1.h5", "node2.h5")]
    TwoNodes().train(tmp_path / "run", stop_at_step=1, **large(copies))
    set_pixel(copies[1], 1)
    message = TwoNodes().refusal("train", out=tmp_path / "run", **large(copies))
    assert f"differs from rank 0's, with other bytes in {copies[1]}" in message


def test_slow_hashing_is_no_hang(lockstep, tmp_path):
    data = write_samples(tmp_path / "train.h5")
    env = fault("sync_file_range", path=data, seconds=5)
    lockstep("train", out=tmp_path / "run", np=2, env=env, **tiny(data=data, hang_timeout=2))


def test_a_change_during_the_run_stops_all_ranks_before_the_save(lockstep, tmp_path):
    run, data = tmp_path / "run", write_samples(tmp_path / "train.h5")
    with endless_run(lockstep, run, np=2, data=data) as job:
        set_pixel(data, 1)
        job.send_signal(signal.SIGUSR1)
        assert f"other bytes in {data}" in finish(job, 1).stderr
    assert checkpoints(run) == []


def test_a_touched_file_only_repeats_the_unsaved_steps(lockstep, tmp_path):
    run = tmp_path / "run"
    options = tiny(data=write_samples(tmp_path / "train.h5"), checkpoint_every=5)
    job = lockstep.start("train", out=run, json=True, env=stop_at_line(8), **options)
    wait_for(lambda: logged_lines(run) == 7)
    os.utime(options["data"])
    wait_for(lambda: job.send_signal(signal.SIGCONT) or job.poll() is not None)
    done = finish(job)
    assert "train.h5 was touched" in done.stderr
    assert "from step 5" in done.stderr
    assert lockstep.train(tmp_path / "undisturbed", **options) in done.stdout
    assert metrics(run) == metrics(tmp_path / "undisturbed")


def stop_at_line(line):
    return fault("write", path=LOG, nth=line, signal=int(signal.SIGSTOP))


def test_a_run_follows_its_data_when_both_are_copied_or_moved(lockstep, tmp_path):
    first, copy, moved = (tmp_path / name for name in ("first", "copy", "moved"))
    first.mkdir()
    write_samples(first / "train.h5")
    write_samples(first / "val.h5", seed=1)
    options = tiny(data="train.h5", val_data="val.h5", val_every=4)
    expected = lockstep.train("whole", cwd=first, **options)
    lockstep.train("runs/a", cwd=first, stop_at_step=5, **options)

    shutil.copytree(first, copy)
    write_samples(first / "train.h5", seed=2)
    write_samples(first / "val.h5", seed=2)
    lockstep.train(copy / "runs/a", val_every=4, stop_at_step=10)
    copy.rename(moved)
    assert lockstep.train(moved / "runs/a", val_every=4) == expected
    assert metrics(moved / "runs/a") == metrics(moved / "whole")
    assert list(moved.rglob("*.original")) + list(moved.rglob("best-*")) == []
