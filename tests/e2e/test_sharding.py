"""Sharding and recomputation are layout: they change the memory, and no bit."""

import errno
import os
import signal

import h5py
import pytest
from faults import endless_run, fault, logged_lines, rank_pids, steps_on_disk, tiny, wait_for
from layouts import result
from runner import ROOT, checkpoints, finish, metrics

# Each has tensors of several chunks, a short last grain, and a last batch that leaves ranks idle.
COMMON = {
    "data": "synthetic",
    "val_data": "synthetic",
    "val_every": 3,
    "monitor_every": 2,
    "synthetic_samples": 16,
    "batch": 13,
    "grain": 2,
    "steps": 6,
    "lr": 0.003,
    "weight_decay": 0.01,
    "clip_norm": 0.5,
}
CNN = COMMON | {"model": "cnn", "hidden": 200, "synthetic_shape": "1x8x8", "dropout": 0.2}
GPT = COMMON | {"model": "gpt", "layers": 3, "heads": 2, "width": 32, "context": 8}
GPT |= {"vocabulary": 1100, "dropout": 0.1}
MLP = COMMON | {"hidden": "150,130,9", "synthetic_shape": 300}
RECIPES = {
    "cnn-lamb-ema": CNN | {"optimizer": "lamb", "ema_decay": 0.8, "lr_factor": "*.bias:0.5"},
    "gpt-muon-bf16": GPT | {"optimizer": "muon", "precision": "bf16"},
    "mlp-rmsprop-fp16": MLP | {"optimizer": "rmsprop-tf", "momentum": 0.9, "precision": "fp16"},
}


@pytest.mark.parametrize("name", RECIPES)
def test_one_result_whatever_is_sharded_or_recomputed_and_across_resumes(back_end, tmp_path, name):
    recipe = RECIPES[name] | {"threads": 1, "env": {"CUDA_DOUBLE_GPUS": "0,1,2,3,4"}}
    expected = result(back_end, tmp_path / "plain", recipe, {})
    ways = [
        {"np": 2, "shard": "on", "stop_at_step": 1},
        {"np": 5, "shard": "full", "recompute": "on", "stop_at_step": 3},
        {"recompute": "on", "stop_at_step": 4},
        {"np": 3, "shard": "on", "recompute": "on", "stop_at_step": 5},
        {"np": 2, "shard": "off"},
    ]
    assert result(back_end, tmp_path / "there", recipe, *ways) == expected


@pytest.mark.parametrize(
    "way",
    [
        {"np": 3, "shard": "full", "threads": 2},
        {"np": 5, "shard": "on", "micro_batch": 2, "threads": 1},
        {"np": 3, "shard": "full", "collectives": "mpi", "threads": 1},
        {"np": 3, "shard": "off", "collectives": "mpi", "threads": 1},
    ],
    ids=str,
)
def test_a_whole_run_on_one_layout_writes_the_same_tensors(lockstep, tmp_path, way):
    recipe = GPT | {"optimizer": "adamw", "ema_decay": 0.9, "freeze": "h.1.*"}
    expected = result(lockstep, tmp_path / "plain", recipe, {"threads": 1})
    assert result(lockstep, tmp_path / "other", recipe, way) == expected
    lockstep("diff", tmp_path / "plain/best.h5", tmp_path / "other/best.h5")
    with h5py.File(checkpoints(tmp_path / "other")[-1]) as file:
        assert file["optimizer/wte.weight.exp_avg"].shape == (1100, 32)


def test_gpus_shard_over_mpi_too(back_end, tmp_path):
    recipe = MLP | {"optimizer": "lars", "momentum": 0.9, "threads": 1}
    expected = result(back_end, tmp_path / "plain", recipe, {})
    way = {"np": 2, "shard": "full", "transport": "mpi"}
    assert result(back_end, tmp_path / "mpi", recipe, way) == expected


def test_codes_are_replaced_in_a_sharded_state(lockstep, tmp_path):
    recipe = COMMON | {"model": "resnet20", "synthetic_shape": "3x8x8", "width_multiplier": 0.25}
    recipe |= {"vq_codes": 12, "vq_replace": 2, "momentum": 0.9, "ema_decay": 0.5, "threads": 1}
    expected = result(lockstep, tmp_path / "plain", recipe, {})
    way = {"np": 3, "shard": "on", "recompute": "on"}
    assert result(lockstep, tmp_path / "sharded", recipe, way) == expected


# 5.3 million parameters, whose state dwarfs the program.
WIDE = tiny(hidden="2048,2048", synthetic_shape=512, batch=8, grain=2, steps=3)


def planned(lockstep, **options):
    return lockstep.json("plan", **WIDE | options)


def test_auto_takes_no_more_than_the_memory_asks_for(lockstep):
    """Each limit leaves less than the usual room beside the plan before it."""
    plans = [planned(lockstep, ranks=2)]
    for _ in range(4):
        limit = plans[-1]["memory_bytes"] * 1.07
        plans.append(planned(lockstep, ranks=2, memory=f"{limit / 1000}kB"))
        assert plans[-1]["memory_bytes"] < plans[-2]["memory_bytes"]
    assert [(p["sharding"], p["recomputes"], p["saves_in_background"]) for p in plans] == [
        ("none", False, True),
        ("state", False, True),
        ("state", False, False),
        ("state", True, True),
        ("state", True, False),
    ]


@pytest.mark.parametrize("ranks", [1, 3])
def test_without_room_for_a_snapshot_training_waits_for_the_save(lockstep, tmp_path, ranks):
    shard = "on" if ranks > 1 else None
    plan = planned(lockstep, ranks=ranks, shard=shard)
    options = WIDE | {"memory": f"{plan['memory_bytes'] * 1.08e-3}kB", "checkpoint_every": 2}
    job = lockstep("train", out=tmp_path / "tight", np=ranks, shard=shard, **options)
    assert "training waits for each save" in job.stdout
    assert job.stdout.split()[-1] == lockstep.train(tmp_path / "roomy", **WIDE)
    lockstep("replay", tmp_path / "tight", steps="2:3")


def test_a_model_that_cannot_fit_is_refused_with_the_ranks_that_would_do(lockstep, tmp_path):
    large = WIDE | {"hidden": "8192,8192,8192", "memory": "1500MB"}
    message = lockstep.refusal("train", out=tmp_path / "run", **large)
    assert "needs at least 3.1 GiB on its one rank" in message
    assert "--memory is 1.4 GiB" in message
    assert not (tmp_path / "run").exists()
    ranks = int(message.split("It would fit on ")[1].split()[0])
    assert lockstep.json("plan", ranks=ranks, **large)["fits"]
    assert "without --shard off" in lockstep.refusal("plan", ranks=ranks, shard="off", **large)
    assert "No number of such ranks" in lockstep.refusal("plan", **large | {"memory": "500MB"})


@pytest.mark.parametrize("size", ["80", "GB", "-1GB", "8XB", "1e30TB"])
def test_a_memory_size_needs_its_unit(lockstep, size):
    assert "--memory" in lockstep.refusal("plan", **WIDE, memory=size)


def test_seven_billion_parameters_fit_on_8_cards_of_80_gb_and_not_on_2(lockstep):
    options = {"data": "synthetic", "device": "cuda", "memory": "80GB"}
    plan = lockstep.json("plan", ROOT / "jobs/recipes/gpt-7b.ini", ranks=8, **options)
    assert plan["parameters"] > 7e9
    assert plan["memory_bytes"] < 75e9
    assert "It would fit on" in lockstep.refusal(
        "plan", ROOT / "jobs/recipes/gpt-7b.ini", ranks=2, **options
    )


@pytest.fixture(scope="module")
def undisturbed(lockstep, tmp_path_factory):
    run = tmp_path_factory.mktemp("undisturbed")
    return lockstep.train(run, **tiny()), metrics(run)


@pytest.mark.parametrize(
    ("call", "mishap"),
    [
        ("write", {"signal": 9, "nth": 4}),
        ("rename", {"signal": 9}),
        ("write", {"errno": errno.ENOSPC, "nth": 4}),
        ("pwrite", {"errno": errno.ENOSPC}),
        ("fsync", {"errno": errno.ENOSPC}),
    ],
    ids=str,
)
def test_a_kill_or_a_full_disk_in_a_sharded_save_loses_nothing(
    lockstep, tmp_path, undisturbed, call, mishap
):
    env = fault(call, path="*/step-00000015.h5*", **mishap)
    options = tiny(checkpoint_every=5, keep=2, shard="full")
    job = lockstep("train", out=tmp_path, np=3, env=env, expect=None, **options)
    assert job.returncode == (1 if "errno" in mishap else 137)
    assert ("step-00000015.h5: No space left on device" in job.stderr) == ("errno" in mishap)
    assert [path.stem for path in checkpoints(tmp_path)] == ["step-00000005", "step-00000010"]
    assert (lockstep.train(tmp_path, np=2, **options), metrics(tmp_path)) == undisturbed
    assert steps_on_disk(tmp_path) == [15, 20]


@pytest.mark.parametrize("mishap", [signal.SIGKILL, signal.SIGSTOP])
def test_sharded_training_goes_on_during_a_save_and_names_a_rank_lost_in_it(
    lockstep, tmp_path, undisturbed, mishap
):
    env = fault("write", path="*/step-00000010.h5*", seconds=1)
    options = {"np": 3, "shard": "on", "checkpoint_every": 5, "hang_timeout": 3}
    with endless_run(lockstep, tmp_path, env=env, **options) as job:
        wait_for(lambda: logged_lines(tmp_path) == 15)
        assert [path.stem for path in checkpoints(tmp_path)] == ["step-00000005"]
        os.kill(rank_pids(job)[2], mishap)
        assert "rank 2" in finish(job, None).stderr
    assert (lockstep.train(tmp_path, **tiny()), metrics(tmp_path)) == undisturbed
