"""One rank goes wrong: the job ends, names it, and can be resumed."""

import errno
import os
import signal
import time

import pytest
from faults import (
    LOG,
    endless_run,
    fault,
    logged_lines,
    rank_pids,
    steps_on_disk,
    tiny,
    wait_for,
    write_samples,
)
from files import read_hdf5
from runner import finish

# Long enough for a healthy rank on a busy machine.
HANG_TIMEOUT = 3


def test_a_rank_that_throws_ends_the_job_and_is_named(lockstep, tmp_path):
    run = tmp_path / "run"
    data = write_samples(tmp_path / "train.h5")
    env = fault("pread", path=data, rank=1, while_=run / "metrics.jsonl", errno=errno.EIO)
    env["LOCKSTEP_STATUS_FILE"] = str(tmp_path / "status")
    stderr = lockstep("train", out=run, np=2, env=env, expect=1, **tiny(data=data)).stderr
    assert "lockstep: rank 1 on" in stderr
    assert f"{data}: Input/output error" in stderr
    assert (tmp_path / "status").read_text() == "1\n"


def test_a_killed_rank_ends_the_job_and_is_named(lockstep, tmp_path):
    with endless_run(lockstep, tmp_path, np=3) as job:
        os.kill(rank_pids(job)[1], signal.SIGKILL)
        assert "rank 1" in finish(job, 128 + signal.SIGKILL).stderr


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_stopped_rank_ends_the_job_and_it_alone_is_named(lockstep, tmp_path, culprit):
    with endless_run(lockstep, tmp_path, np=3, hang_timeout=HANG_TIMEOUT) as job:
        ranks = rank_pids(job)
        os.kill(ranks[culprit], signal.SIGSTOP)
        stderr = finish(job, 1).stderr
    assert f": rank {culprit} on {os.uname().nodename} did not arrive" in stderr
    lockstep("train", out=tmp_path, **tiny())


def test_a_lone_rank_that_hangs_ends_itself(lockstep, tmp_path):
    env = fault("write", path=LOG, nth=5, seconds=3600)
    stderr = lockstep("train", out=tmp_path, env=env, expect=1, **tiny(hang_timeout=0.1)).stderr
    assert "rank 0 on" in stderr
    assert "made no progress" in stderr


@pytest.mark.parametrize("file", ["step-*.h5", "recipe.ini"])
def test_a_slow_disk_is_no_hang(lockstep, tmp_path, file):
    env = fault("fsync", path=f"*/{file}.partial", seconds=HANG_TIMEOUT + 3)
    lockstep("train", out=tmp_path, np=2, env=env, **tiny(hang_timeout=HANG_TIMEOUT))
    assert steps_on_disk(tmp_path) == [20]


def test_a_job_that_is_suspended_as_a_whole_goes_on(lockstep, tmp_path):
    # Rank 1 is suspended while it waits for rank 0, and wakes first.
    env = fault("write", path=LOG, seconds=0.05)
    with endless_run(lockstep, tmp_path, np=2, env=env, hang_timeout=HANG_TIMEOUT) as job:
        ranks = rank_pids(job)
        for pid in ranks.values():
            os.kill(pid, signal.SIGSTOP)
        time.sleep(HANG_TIMEOUT + 0.5)
        lines = logged_lines(tmp_path)
        os.kill(ranks[1], signal.SIGCONT)
        time.sleep(2.2)
        os.kill(ranks[0], signal.SIGCONT)
        wait_for(lambda: logged_lines(tmp_path) > lines + 2 or job.poll() is not None)
        job.send_signal(signal.SIGUSR1)
        finish(job, 75)


def test_a_slow_rank_is_named(lockstep, tmp_path):
    run = tmp_path / "run"
    data = write_samples(tmp_path / "train.h5")
    env = fault("pread", path=data, rank=1, while_=run / "metrics.jsonl", seconds=0.02)
    options = tiny(data=data, steps=100, batch=2, grain=1, loader_threads=1)
    job = lockstep("train", out=run, np=2, env=env, **options)
    assert job.stderr.count(" is slow") == 1
    assert "warning: rank 1 on" in job.stderr


@pytest.mark.parametrize("check", ["verify_every", "checkpoint_every"])
def test_silent_corruption_stops_the_run_before_it_is_saved(lockstep, tmp_path, check):
    # Of three ranks each sends two pieces a step, and the second goes no further. The first three
    # steps send them twice, to probe the gradients. So in step 7, rank 2 alone gets a wrong one.
    run = tmp_path / "run"
    env = fault("MPI_Isend", rank=1, nth=20)
    stderr = lockstep("train", out=run, np=3, env=env, expect=1, **tiny(**{check: 5})).stderr
    assert "at step 10 the ranks' weights differ, though all agreed at step 5" in stderr
    assert f"hardware of rank 2 on {os.uname().nodename}, and" in stderr
    assert steps_on_disk(run) == ([5] if check == "checkpoint_every" else [])
    assert lockstep.train(run, **tiny()) == lockstep.train(tmp_path / "undisturbed", **tiny())


def test_of_two_ranks_that_differ_both_are_suspects(lockstep, tmp_path):
    env = fault("MPI_Isend", rank=1, nth=9)
    stderr = lockstep("train", out=tmp_path, np=2, env=env, expect=1, **tiny()).stderr
    host = os.uname().nodename
    assert f"rank 0 on {host} and rank 1 on {host}" in stderr


def test_the_log_shows_each_rank_and_where_the_time_goes(lockstep, tmp_path):
    threads = len(os.sched_getaffinity(0))
    job = lockstep("train", out=tmp_path, np=2, **tiny(threads=threads))
    places = [line for line in job.stdout.splitlines() if line.startswith("rank ")]
    assert len(places) == 2
    assert all(f"{os.uname().nodename}: cpu" in line and "; cores " in line for line in places)
    assert all(part in job.stdout for part in ("compute ", "communication ", "data wait "))
    assert f"warning: {2 * threads} threads share {threads} core" in job.stderr


def test_large_predictions_are_the_same_on_several_ranks(lockstep, tmp_path):
    """20 MB of them, so the ranks send theirs one after another."""
    data = {"data": "synthetic", "synthetic_samples": 50, "synthetic_shape": "3"}
    lockstep.train(tmp_path / "run", hidden=0, classes=100_000, batch=4, steps=1, **data)
    outputs = []
    for ranks in (1, 3):
        out = tmp_path / f"{ranks}.h5"
        lockstep("predict", tmp_path / "run", data="synthetic", out=out, np=ranks, threads=1)
        outputs.append(read_hdf5(out, "output"))
    assert outputs[0].shape == (50, 100_000)
    assert (outputs[0] == outputs[1]).all()
