"""The files in jobs/, submitted to a real Slurm."""

import os
import tempfile

import pytest
from faults import LOG, fault, logged_lines, signal_after_step, steps_on_disk, tiny, wait_for
from runner import BUILD, ROOT, metrics
from slurm import PATH, Slurm, why_slurm_cannot_start

RECIPE = tiny(steps=300)


@pytest.fixture(scope="module")
def slurm(lockstep):
    if reason := why_slurm_cannot_start():
        give_up = pytest.fail if os.environ.get("LOCKSTEP_REQUIRE_SLURM") == "1" else pytest.skip
        give_up(f"a private Slurm cannot start: {reason}")
    with tempfile.TemporaryDirectory(dir="/tmp") as home, Slurm(home, lockstep.env) as cluster:
        yield cluster


@pytest.fixture
def brake(tmp_path):
    """While this file exists, submitted jobs make at most five steps a second."""
    path = tmp_path / "brake"
    path.touch()
    return path


@pytest.fixture
def submit(lockstep, slurm, tmp_path, brake):
    def submit(script, run, *sbatch_options, env=None, **recipe):
        arguments = lockstep.command(out=run, **recipe)[1:]
        slowed = fault("write", path=LOG, while_=brake, seconds=0.2)
        env = {"LOCKSTEP": str(lockstep.program), **(env or slowed)}
        script = ROOT / "jobs" / script
        return slurm(
            "sbatch", "--parsable", *sbatch_options, script, *arguments, env=env, cwd=tmp_path
        )

    return submit


def job_output(folder):
    return "".join(path.read_text() for path in sorted(folder.glob("slurm-*.out")))


def test_a_signalled_job_is_requeued_on_fewer_nodes_and_ends_the_same(
    lockstep, slurm, submit, brake, tmp_path
):
    run = tmp_path / """it's a "run" $HOME *"""
    job = submit("gpu.sbatch", run, "--ntasks-per-node=2", **RECIPE)
    wait_for(lambda: logged_lines(run) > 0)
    slurm("scontrol", "update", "NodeName=second", "State=DRAIN", "Reason=test")
    try:
        slurm("scancel", "--signal=USR1", job)
        wait_for(lambda: slurm.field(job, "JobState") == "PENDING")
        brake.unlink()
        slurm("scontrol", "update", f"JobId={job}", "NumNodes=1-1", "NumTasks=2", "NumCPUs=16")
        assert slurm.ending(job) == ("COMPLETED", 1), job_output(tmp_path)
    finally:
        slurm("scontrol", "update", "NodeName=second", "State=RESUME")

    first, second = job_output(tmp_path).split("stopped by signal USR1")
    assert (first.count("\nrank "), second.count("\nrank ")) == (4, 2)
    assert "resuming" in second
    state_hash = lockstep.train(tmp_path / "undisturbed", **RECIPE)
    assert lockstep.json("inspect", run)["state_hash"] == state_hash
    assert metrics(run) == metrics(tmp_path / "undisturbed")


def test_a_job_with_a_faulty_node_is_requeued_without_it_and_ends_the_same(
    lockstep, slurm, submit, tmp_path
):
    run = tmp_path / "run"
    env = {"LOCKSTEP": str(BUILD / "lockstep-faulty"), "WRONG_NODE": "first", "WRONG_RANK": "1"}
    recipe = RECIPE | {"checkpoint_every": 5}
    job = submit("cpu.sbatch", run, "--ntasks-per-node=3", env=env | {"WRONG_FROM": "20"}, **recipe)
    assert slurm.ending(job) == ("COMPLETED", 1), job_output(tmp_path)
    assert (slurm.field(job, "ExcNodeList"), slurm.field(job, "NodeList")) == ("first", "second")
    first, second = job_output(tmp_path).split("computed a wrong gradient")
    assert "failed: rank 1 on" in first
    assert "resuming" in second
    state_hash = lockstep.train(tmp_path / "undisturbed", **RECIPE)
    assert lockstep.json("inspect", run)["state_hash"] == state_hash
    assert metrics(run) == metrics(tmp_path / "undisturbed")


def test_an_array_requeues_only_the_task_that_stopped(lockstep, slurm, submit, brake, tmp_path):
    # The last task is the one whose plain id is the array's.
    array = submit("sweep.sbatch", "a sweep", "--array=1,2", **RECIPE)
    runs = {rate: tmp_path / "a sweep" / f"lr-{rate}" for rate in (0.001, 0.003)}
    wait_for(lambda: all(logged_lines(run) > 0 for run in runs.values()))
    slurm("scancel", "--signal=USR1", f"{array}_2")
    wait_for(lambda: slurm.field(f"{array}_2", "Restarts") == "1")
    brake.unlink()
    assert slurm.ending(f"{array}_1") == ("COMPLETED", 0)
    assert slurm.ending(f"{array}_2") == ("COMPLETED", 1)
    for rate, run in runs.items():
        state_hash = lockstep.train(tmp_path / str(rate), **{**RECIPE, "lr": rate})
        assert lockstep.json("inspect", run)["state_hash"] == state_hash


def test_a_cancelled_job_saves_and_is_not_requeued(slurm, submit, tmp_path):
    run = tmp_path / "run"
    job = submit("cpu.sbatch", run, "--nodes=2", **RECIPE)
    wait_for(lambda: logged_lines(run) > 0)
    slurm("scancel", job)
    assert slurm.ending(job) == ("CANCELLED", 0)
    assert steps_on_disk(run) == [logged_lines(run)], job_output(tmp_path)


def test_a_diverged_job_is_not_requeued(lockstep, slurm, submit, tmp_path):
    on_the_path = {"LOCKSTEP": "", "PATH": f"{lockstep.program.parent}:{PATH}"}
    recipe = tiny(optimizer="sgd", loss="mse", lr=100)
    job = submit("cpu.sbatch", "run", "--nodes=2", env=on_the_path, **recipe)
    assert slurm.ending(job) == ("FAILED", 0)
    assert slurm.field(job, "ExitCode") == "3:0", job_output(tmp_path)


def test_a_job_whose_rank_is_killed_fails_and_is_not_requeued(slurm, submit, tmp_path):
    job = submit("cpu.sbatch", "run", "--nodes=2", env=signal_after_step(5, 9), **RECIPE)
    assert slurm.ending(job) == ("FAILED", 0)
    assert "task 0: Killed" in job_output(tmp_path)


def test_the_selftest_job_passes_or_fails_with_its_check(lockstep, slurm, tmp_path):
    command = ["sbatch", "--parsable", "--ntasks-per-node=1", ROOT / "jobs/selftest.sbatch"]
    env = {"LOCKSTEP": str(lockstep.program)}
    job = slurm(*command, "--device", "cpu", env=env, cwd=tmp_path)
    assert slurm.ending(job) == ("COMPLETED", 0), job_output(tmp_path)
    assert "integer sums are exact on 2 ranks" in job_output(tmp_path)
    # This Slurm's GPUs are empty files.
    assert slurm.ending(slurm(*command, env=env, cwd=tmp_path)) == ("FAILED", 0)
    assert "this job was given GPUs" in job_output(tmp_path)


def test_srun_without_pmix_is_refused_with_the_fix(lockstep, slurm, tmp_path):
    command = lockstep.command("train", out=tmp_path / "run", **RECIPE)
    result = slurm.run("srun", "--mpi=none", "--ntasks=3", "--kill-on-bad-exit=1", *command)
    assert result.returncode != 0
    assert result.stderr.count("use srun --mpi=pmix") == 1
    assert not (tmp_path / "run").exists()
