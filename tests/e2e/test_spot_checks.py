"""A rank that computes wrongly is caught and named, and nothing that it touched is kept."""

import os

import h5py
import pytest
from faults import endless_run, logged_lines, steps_on_disk, tiny, write_samples
from runner import BUILD, Lockstep, finish, metrics

HOST = os.uname().nodename
# On three ranks, each has two grains a step.
RECIPE = tiny(synthetic_samples=60, spot_check_every=4)


def faulty(**settings):
    """tests/faults/wrong_gradient.cpp lists the settings."""
    env = {"WRONG_" + name.rstrip("_").upper(): str(value) for name, value in settings.items()}
    return Lockstep(BUILD / "lockstep-faulty", env)


def with_each_rank(folder, script, env=None):
    """The program behind a shell script, which can tell the ranks apart by $PMIX_RANK."""
    wrapper = folder / "wrapper"
    wrapper.write_text(f"#!/bin/sh\n{script}\n")
    wrapper.chmod(0o700)
    return Lockstep(wrapper, env)


@pytest.fixture(scope="module")
def undisturbed(lockstep, tmp_path_factory):
    run = tmp_path_factory.mktemp("undisturbed")
    return lockstep.train(run, **RECIPE | {"spot_check_every": 0}), metrics(run)


def test_without_the_checks_the_fault_goes_unnoticed(tmp_path, undisturbed):
    state_hash = faulty(rank=1).train(tmp_path, np=3, **RECIPE | {"spot_check_every": 0})
    assert state_hash != undisturbed[0]


@pytest.mark.parametrize("shard", ["off", "on", "full"])
@pytest.mark.parametrize("culprit", [0, 2])
def test_one_flipped_bit_is_caught_at_the_next_check(
    lockstep, tmp_path, undisturbed, culprit, shard
):
    run, status = tmp_path / "run", tmp_path / "status"
    options = RECIPE | {"checkpoint_every": 6, "keep": 1, "shard": shard}
    # That grain is in step 9 or 10.
    program = faulty(rank=culprit, from_=24)
    env = {"LOCKSTEP_STATUS_FILE": str(status)}
    stderr = program("train", out=run, np=3, env=env, expect=76, **options).stderr
    assert f"after step 12 failed: rank {culprit} on {HOST} (cpu, 1 thread" in stderr
    assert stderr.count(f" on {HOST} (") == 1
    assert "nothing was saved since the clean check after step 8" in stderr
    assert status.read_text() == f"76\n{HOST}\n"
    assert (logged_lines(run), steps_on_disk(run)) == (12, [6])
    assert (lockstep.train(run, np=2, **options), metrics(run)) == undisturbed


def test_by_default_the_first_step_is_checked_before_its_update(tmp_path):
    stderr = faulty(rank=1)("train", out=tmp_path, np=3, expect=76, **tiny()).stderr
    assert "after step 0 failed: rank 1 on" in stderr
    assert (logged_lines(tmp_path), steps_on_disk(tmp_path)) == (0, [])


def test_a_loss_scale_that_overflows_hides_no_fault(tmp_path):
    options = tiny(precision="fp16", loss_scale=2**24)
    assert (
        "after step 0" in faulty(rank=1)("train", out=tmp_path, np=3, expect=76, **options).stderr
    )


def test_a_node_whose_data_changes_is_not_taken_for_faulty(lockstep, tmp_path):
    for rank in range(3):
        write_samples(tmp_path / f"{rank}.h5")
    program = with_each_rank(
        tmp_path, f'exec "{lockstep.program}" "$@" --data "{tmp_path}/$PMIX_RANK.h5"'
    )
    with endless_run(program, tmp_path / "run", np=3, data=None, spot_check_every=5) as job:
        with h5py.File(tmp_path / "2.h5", "r+", locking=False) as file:
            file["x"][:] = 1
        assert "the data changed during the run" in finish(job, 1).stderr


def test_by_default_neither_the_last_state_nor_a_best_one_is_saved_unchecked(tmp_path):
    options = tiny(val_data="synthetic", val_every=5)
    program = faulty(rank=1, from_=15)
    assert (
        "after step 10" in program("train", out=tmp_path / "a", np=3, expect=76, **options).stderr
    )
    assert program.json("inspect", tmp_path / "a/best.h5")["step"] == 5
    assert "after step 20" in program("train", out=tmp_path / "b", np=3, expect=76, **tiny()).stderr
    assert steps_on_disk(tmp_path / "b") == []


@pytest.mark.parametrize("culprit", [0, 1])
def test_between_two_ranks_known_results_decide(tmp_path, culprit):
    stderr = faulty(rank=culprit)("train", out=tmp_path, np=2, expect=76, **RECIPE).stderr
    assert f"failed: rank {culprit} on {HOST} (" in stderr
    assert stderr.count(f" on {HOST} (") == 1


@pytest.mark.parametrize("threads", [1, 2])
def test_a_lone_rank_that_contradicts_itself_is_caught(tmp_path, threads):
    options = RECIPE | {"threads": threads}
    stderr = faulty(every=2)("train", out=tmp_path, expect=76, **options).stderr
    assert f"rank 0 on {HOST}" in stderr


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_gpu_that_computes_wrongly_is_named(tmp_path, ranks):
    if not (BUILD / "lockstep-double").exists():
        pytest.skip("built without the CUDA headers")
    script = '[ "$PMIX_RANK" != 1 ] || export CUDA_DOUBLE_BREAK=wrong:cuBLAS\n'
    script += f'exec "{BUILD}/lockstep-double" "$@"'
    program = with_each_rank(tmp_path, script, {"CUDA_DOUBLE_GPUS": "0,1,2"})
    options = RECIPE | {"device": "cuda", "shard": "full"}
    stderr = program("train", out=tmp_path / "run", np=ranks, expect=76, **options).stderr
    assert f"rank 1 on {HOST} (cuda:1, " in stderr
    assert ("no third rank can tell" in stderr) == ("rank 0 on" in stderr) == (ranks == 2)


def test_no_false_alarm_in_10000_checks(lockstep, tmp_path):
    """With overflows in fp16, short grains, and ranks of 2 threads on fewer cores."""
    options = tiny(steps=10_000, spot_check_every=1, lr_decay=1, threads=2, log_every=100)
    options |= {"precision": "fp16", "loss_scale": 2**24, "loss_scale_window": 20}
    assert lockstep.json("train", out=tmp_path, np=2, **options)["step"] == 10_000


def test_ranks_with_other_threads_and_vectors_raise_no_alarm(lockstep, tmp_path, undisturbed):
    script = '[ "$PMIX_RANK" != 1 ] || export LOCKSTEP_MAX_LANES=4\n'
    script += f'exec "{lockstep.program}" "$@" --threads $((PMIX_RANK + 1))'
    program = with_each_rank(tmp_path, script)
    options = RECIPE | {"threads": None, "spot_check_every": 1}
    assert program.train(tmp_path / "run", np=3, **options) == undisturbed[0]
