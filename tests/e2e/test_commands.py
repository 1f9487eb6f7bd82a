"""Each command's output, as scripts and people read it."""

import contextlib
import json
import os
import pty
import subprocess

import numpy as np
import pytest
from files import read_hdf5, read_safetensors, write_hdf5
from runner import checkpoints, metrics

RECIPE = """\
# A recipe file, with a path that is relative to it.
model = cnn
hidden = 8
data = data.h5
val-data = data.h5
batch = 16
grain = 4
epochs = 2
lr = 0.01
lr-base-batch = 8
lr-decay = 0.5
"""


@pytest.fixture(scope="module")
def folder(lockstep, tmp_path_factory):
    """Holds data.h5, recipe.ini, and the finished run of the two."""
    path = tmp_path_factory.mktemp('with "quotes" and spaces')
    draw = np.random.default_rng(0)
    write_hdf5(path / "data.h5", x=draw.integers(0, 256, (70, 8, 8), np.uint8), y=np.arange(70) % 3)
    (path / "recipe.ini").write_text(RECIPE)
    (path / "log").write_text(lockstep("train", path / "recipe.ini", out=path / "run", np=2).stdout)
    return path


def test_train_says_what_it_derived(folder):
    log = (folder / "log").read_text()
    assert "16 samples in 4 grains of 4" in log
    assert "2 grains a rank, as micro-batch 8 x accumulate 1" in log
    assert "5 steps per epoch, the last of 6 samples; 10 steps in all" in log
    assert "0.02 = 0.01 x (16 / 8)" in log
    assert "x0.5 every 4 steps" in log


def test_a_log_file_gets_plain_lines_even_under_mpirun(folder):
    log = (folder / "log").read_text()
    assert "step 10/10  epoch 2" in log
    assert "\033" not in log


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_terminal_gets_a_bar_with_rate_and_eta(lockstep, folder, tmp_path, ranks):
    screen, terminal = pty.openpty()
    command = lockstep.command("train", folder / "recipe.ini", out=tmp_path, np=ranks)
    env = lockstep.env | {"TERM": "xterm"}
    with subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=terminal):
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # how a terminal says that the other end has closed
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    [last_bar] = [line for line in shown.decode().split("\r") if "] 10/10" in line]
    assert "[==========]" in last_bar
    assert "samples/s  ETA" in last_bar


def test_metrics_have_each_step_and_each_epochs_validation(folder):
    lines = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    assert set(lines[0]) == {"kind", "step", "epoch", "loss", "lr", "gnorm", "samples_per_s"}
    assert set(lines[5]) == {"kind", "step", "loss", "accuracy", "samples"}
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 5, 6, 7, 8, 9, 10, 10]


def test_log_every_thins_the_log_and_nothing_else(lockstep, folder, tmp_path):
    lockstep.train(tmp_path, folder / "recipe.ini", log_every=4)
    expected = [line for line in metrics(folder / "run", "train") if line["step"] in (4, 8, 10)]
    assert metrics(tmp_path, "train") == expected


def test_the_stored_recipe_gives_the_same_result_from_elsewhere(lockstep, folder, tmp_path):
    again = lockstep.train("run", folder / "run/recipe.ini", cwd=tmp_path)
    assert again == lockstep.json("inspect", folder / "run")["state_hash"]


def test_a_run_resumes_from_its_folder_alone(lockstep, folder, tmp_path):
    lockstep.train(tmp_path, folder / "recipe.ini", stop_at_step=3)
    assert lockstep.train(tmp_path) == lockstep.json("inspect", folder / "run")["state_hash"]
    assert metrics(tmp_path) == metrics(folder / "run")


@pytest.mark.parametrize("data", ["a1.h5,a2.h5", "a?.h5", "a1.h5:x,a2.h5:x"])
def test_lists_and_patterns_are_found_beside_the_recipe(lockstep, tmp_path, data):
    for name in ("a1.h5", "a2.h5"):
        write_hdf5(tmp_path / name, x=np.eye(3, dtype=np.float32), y=np.arange(3))
    (tmp_path / "recipe.ini").write_text(f"data = {data}\n")
    assert lockstep.json("plan", tmp_path / "recipe.ini")["samples"] == 6


def test_a_list_works_in_a_folder_with_a_comma_in_its_name(lockstep, tmp_path):
    (tmp_path / "x,y[1]").mkdir()
    write_hdf5(tmp_path / "x,y[1]/a.h5", x=np.eye(3, dtype=np.float32), y=np.arange(3))
    assert lockstep.json("plan", data="a.h5,a.h5", cwd=tmp_path / "x,y[1]")["samples"] == 6


def test_first_weights_may_move_but_not_change(lockstep, folder, tmp_path):
    recipe = folder / "recipe.ini"
    lockstep.train(tmp_path / "source", recipe, stop_at_step=1)
    lockstep("export", tmp_path / "source", out=tmp_path / "moved")
    lockstep.train(tmp_path / "run", recipe, init_from=tmp_path / "source", stop_at_step=1)
    lockstep.train(tmp_path / "source", recipe, stop_at_step=2)

    stored = tmp_path / "run/recipe.ini"
    assert "no longer holds" in lockstep.refusal("train", stored, out=tmp_path / "again")
    other = {"out": tmp_path / "run", "init_from": folder / "run"}
    assert "init-hash" in lockstep.refusal("train", recipe, **other)
    resumed = lockstep.train(tmp_path / "run", recipe, init_from=tmp_path / "moved")
    assert lockstep.train(tmp_path / "again", stored) == resumed


def test_openmp_binding_does_not_confine_a_rank_to_one_core(lockstep, folder):
    def rank_line(**env):
        lines = lockstep("bench", folder / "recipe.ini", steps=1, env=env).stdout.splitlines()
        return next(line for line in lines if line.startswith("rank 0"))

    assert rank_line(OMP_PROC_BIND="true", OMP_PLACES="cores") == rank_line()


def test_an_option_without_effect_gets_a_warning(lockstep):
    assert "--lr-base-batch" in lockstep("plan", samples=9, lr_scaling="sqrt").stderr
    assert lockstep("plan", samples=9, lr_scaling="sqrt", lr_base_batch=8).stderr == ""


def test_a_result_that_cannot_be_printed_is_a_failure(lockstep, folder):
    command = lockstep.command("inspect", folder / "run", json=True)
    with open("/dev/full", "w") as full:
        assert subprocess.run(command, env=lockstep.env, stdout=full).returncode == 1


def test_a_model_may_have_no_hidden_layer(lockstep):
    plan = lockstep.json("plan", "--val-data=", data="synthetic", hidden=0, no_decay="[f]c1.bia[s]")
    assert plan["parameters"] == 784 * 10 + 10


def test_the_command_line_overrides_the_recipe_in_either_unit(lockstep, folder):
    plan = lockstep.json("plan", folder / "recipe.ini", steps=7, lr=1)
    assert (plan["total_steps"], plan["base_lr"]) == (7, 2)


def test_plan_needs_only_a_sample_count(lockstep):
    options = {"samples": 1271167, "batch": 512, "ranks": 24, "lr_at": "0,6205,6206"}
    plan = lockstep.json(
        "plan", lr=0.045, lr_base_batch=64, lr_decay=0.94, epochs_per_decay=2.5, **options
    )
    assert (plan["steps_per_epoch"], plan["decay_steps"], plan["idle_workers"]) == (2483, 6206, 8)
    assert plan["lr_at"] == pytest.approx({"0": 0.36, "6205": 0.36, "6206": 0.36 * 0.94})


def test_plan_shows_memory_and_the_costs_of_the_grain(lockstep, folder):
    text = lockstep("plan", folder / "recipe.ini", ranks=6).stdout
    assert "2 of 6 workers idle" in text
    assert "memory" in text
    assert "at most 4 ranks busy" in text


def test_eval_repeats_the_last_validation(lockstep, folder):
    result = lockstep.json("eval", checkpoints(folder / "run")[-1], data=folder / "data.h5")
    assert result == metrics(folder / "run", "val")[-1]


def test_predict_keeps_the_order_on_any_layout_and_needs_no_labels(lockstep, folder, tmp_path):
    data = write_hdf5(tmp_path / "unlabelled.h5", x=read_hdf5(folder / "data.h5", "x"))
    lockstep("predict", folder / "run", data=data, out=tmp_path / "1.h5")
    lockstep("predict", folder / "run", data=data, out=tmp_path / "3.h5", np=3, micro_batch=8)
    logits = read_hdf5(tmp_path / "1.h5", "output")
    assert np.array_equal(logits, read_hdf5(tmp_path / "3.h5", "output"))
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(70), np.arange(70) % 3]
    assert losses.mean() == pytest.approx(metrics(folder / "run", "val")[-1]["loss"], rel=1e-5)


def test_inspect_shows_step_recipe_history_and_tensors(lockstep, folder):
    facts = json.loads(lockstep("inspect", "--json", folder / "run").stdout)
    assert (facts["step"], facts["finished"]) == (10, True)
    assert facts["recipe"]["data"] == str(folder / "data.h5")
    assert facts["tensors"]["conv2.weight"] == [64, 32, 3, 3]
    assert [row["loss"] for row in facts["history"]["train"]] == [
        line["loss"] for line in metrics(folder / "run", "train")
    ]
    assert facts["state_hash"] in lockstep("inspect", folder / "run").stdout


def test_diff_names_the_recipe_keys_and_tensors_that_differ(lockstep, folder, tmp_path):
    lockstep.train(tmp_path, folder / "recipe.ini", lr=0.02)
    assert "identical" in lockstep("diff", folder / "run", checkpoints(folder / "run")[-1]).stdout
    text = lockstep("diff", folder / "run", tmp_path, expect=1).stdout
    assert "lr: 0.01 -> 0.02" in text
    assert "model/fc1.weight: relative L2 distance" in text


def test_export_and_init_from_carry_the_weights_exactly(lockstep, folder, tmp_path):
    file = tmp_path / "weights.safetensors"
    lockstep("export", folder / "run", out=file)
    trained = read_hdf5(checkpoints(folder / "run")[-1], "model")
    np.testing.assert_equal(read_safetensors(file), trained)

    sources = [file, folder / "run", checkpoints(folder / "run")[-1]]
    for number, source in enumerate(sources):
        out = tmp_path / str(number)
        lockstep.train(out, folder / "recipe.ini", init_from=source, steps=0)
        counters = {"bn1.num_batches_tracked": 0, "bn2.num_batches_tracked": 0}
        np.testing.assert_equal(read_hdf5(checkpoints(out)[0], "model"), trained | counters)


def test_bench_reports_speed_memory_and_a_profile(lockstep, folder):
    result = lockstep.json("bench", folder / "recipe.ini", steps=4, np=2)
    assert result["steps"] == 4
    assert min(result["samples_per_s"], result["gflop_per_s"], result["peak_memory_bytes"]) > 0
    assert ("conv_weight_grad", "conv2") in [(row["op"], row["layer"]) for row in result["profile"]]


def test_selftest_passes_on_several_ranks(lockstep):
    result = lockstep.json("selftest", np=3, threads=2)
    assert len(result["checks"]["golden"].pop("hashes")) == 18
    assert result["checks"] == {
        name: {"passed": True, "faults": []} for name in ("ops", "golden", "collectives", "promise")
    }


def test_every_command_has_help_with_an_example(lockstep):
    overview = lockstep("--help").stdout
    commands = [line.split()[0] for line in overview.splitlines() if line.startswith("  ")]
    assert len(commands) >= 9
    for command in commands:
        [example] = [
            line for line in lockstep(command, "--help").stdout.splitlines() if "Example" in line
        ]
        assert f"lockstep {command}" in example
