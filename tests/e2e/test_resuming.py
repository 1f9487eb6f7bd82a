"""What may change between two jobs of a run, and what may not."""

import json
import signal

import numpy as np
import pytest
from faults import signal_after_step, steps_on_disk, tiny, write_samples
from files import write_hdf5
from runner import checkpoints, metrics


def departures(lockstep, run):
    return lockstep.json("inspect", run)["departures"]


def test_an_edited_rate_is_refused_with_both_values(lockstep, tmp_path):
    lockstep.train(tmp_path, **tiny(stop_at_step=10))
    recipe = (tmp_path / "recipe.ini").read_text()
    message = lockstep.refusal("train", out=tmp_path, np=2, **tiny(lr=0.02, dropout=None))
    assert "lr: 0.01 -> 0.02" in message
    assert "dropout: 0.1 -> 0" in message
    assert "--accept-changes" in message
    assert (tmp_path / "recipe.ini").read_text() == recipe


def test_an_accepted_change_takes_effect_and_is_recorded(lockstep, tmp_path):
    lockstep.train(tmp_path, **tiny(lr_decay=1, stop_at_step=10))
    changed = tiny(lr_decay=1, lr=0.02)
    lockstep.train(tmp_path, accept_changes=True, stop_at_step=15, **changed)
    lockstep.train(tmp_path, **changed)
    assert [line["lr"] for line in metrics(tmp_path)] == [0.01] * 10 + [0.02] * 10
    assert departures(lockstep, tmp_path) == [
        {"step": 10, "text": "accepted a change of lr: 0.01 -> 0.02"}
    ]


@pytest.mark.parametrize(
    ("change", "step"),
    [
        ({"mean": 5, "accept_changes": True}, 6),
        ({"freeze": "fc1.*", "accept_changes": True}, 6),
        ({"mean": 5, "accept_changes": True, "val_every": 1}, 7),  # step 7 is not yet validated
        ({"keep": 9}, 6),
    ],
)
def test_a_change_leaves_the_checkpoint_that_it_starts_from(lockstep, tmp_path, change, step):
    lockstep.train(tmp_path, **tiny(val_data="synthetic", stop_at_step=step, keep=0))
    before = {path: path.read_bytes() for path in checkpoints(tmp_path)}
    lockstep.train(tmp_path, steps=30, stop_at_step=8, **change)
    assert {path: path.read_bytes() for path in before} == before
    assert (tmp_path / "best.h5").read_bytes() in [p.read_bytes() for p in checkpoints(tmp_path)]
    assert steps_on_disk(tmp_path)[-1] == 8


def test_a_change_that_no_step_would_use_is_refused(lockstep, tmp_path):
    lockstep.train(tmp_path, **tiny(steps=2))
    assert "raise --epochs" in lockstep.refusal("train", out=tmp_path, mean=5, accept_changes=True)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"loss": "mse"}, {"loss": "binary-cross-entropy"}),
        ({"loss": "binary-cross-entropy"}, {"loss": "mse"}),
        ({}, {"label_smoothing": 0.9}),
    ],
)
def test_another_loss_has_its_own_best_and_keeps_the_old(lockstep, tmp_path, first, then):
    x = np.random.default_rng(0).normal(size=(24, 3)).astype("f4")
    data = write_hdf5(tmp_path / "a.h5", x=x, y=(x[:, 0] > 0).astype("f4" if first else "i4"))
    run = tmp_path / "run"
    lockstep.train(run, **tiny(data=data, val_data=data, val_every=20, lr_decay=1, **first))
    best = (run / "best.h5").read_bytes()
    lockstep.train(run, steps=21, accept_changes=True, **then)
    assert (run / "best-step-00000020.h5").read_bytes() == best
    assert lockstep.json("inspect", run / "best.h5")["step"] == 21


@pytest.mark.parametrize("start", ["proj/runs/a", "scratch/a", "proj"])
def test_a_moved_tree_resumes_through_its_symbolic_links(lockstep, tmp_path, start):
    old, new = tmp_path / "old", tmp_path / "deeper/new"
    for folder in (old / "proj", old / "scratch", new.parent):
        folder.mkdir(parents=True)
    (old / "proj/runs").symlink_to("../scratch")
    write_samples(old / "proj/train.h5")
    lockstep.train("runs/a", cwd=old / "proj", **tiny(data="train.h5", stop_at_step=2))
    old.rename(new)
    lockstep.train("runs/a" if start == "proj" else ".", cwd=new / start, stop_at_step=3)
    assert f"{new}/proj/train.h5" in (new / "scratch/a/recipe.ini").read_text()


@pytest.mark.parametrize("change", [{"hidden": 9}, {"optimizer": "sgd"}])
def test_another_model_or_optimizer_cannot_be_accepted(lockstep, tmp_path, change):
    lockstep.train(tmp_path, **tiny(stop_at_step=10))
    message = lockstep.refusal("train", out=tmp_path, accept_changes=True, **tiny(**change))
    assert "--init-from" in message


@pytest.mark.parametrize("change", [{"heads": 4}, {"layers": 2}])
def test_another_shape_of_a_text_model_cannot_be_accepted(lockstep, tmp_path, change):
    recipe = {"model": "gpt", "data": "synthetic", "vocabulary": 16, "context": 4, "steps": 2}
    recipe |= {"layers": 1, "heads": 2, "width": 8, "batch": 2}
    lockstep.train(tmp_path, stop_at_step=1, **recipe)
    message = lockstep.refusal("train", out=tmp_path, accept_changes=True, **recipe | change)
    assert "cannot go on with another model" in message


def test_leaving_fp16_leaves_its_loss_scale_behind(lockstep, tmp_path):
    lockstep.train(tmp_path, **tiny(precision="fp16", stop_at_step=10))
    done = lockstep("train", out=tmp_path, precision="bf16", accept_changes=True)
    assert "an effect only on" not in done.stdout + done.stderr


def test_the_folder_alone_is_enough_to_resume(lockstep, tmp_path):
    lockstep.train(tmp_path / "run", **tiny(stop_at_step=10))
    (tmp_path / "run").rename(tmp_path / "moved")
    resumed = lockstep.train(tmp_path / "moved", device="cpu")
    assert resumed == lockstep.train(tmp_path / "undisturbed", **tiny())


def test_a_batch_that_the_layout_set_survives_another_layout(lockstep, tmp_path):
    options = tiny(batch=None, micro_batch=2, accumulate=3)
    lockstep.train(tmp_path / "run", np=2, stop_at_step=10, **options)
    resumed = lockstep.train(tmp_path / "run", **options)
    assert resumed == lockstep.train(tmp_path / "undisturbed", **tiny(batch=12))


def test_moved_data_is_no_change(lockstep, tmp_path):
    run = tmp_path / "run"
    data = write_samples(tmp_path / "train.h5")
    lockstep.train(run, **tiny(data=data, stop_at_step=10))
    moved = tiny(data=data.rename(tmp_path / "moved.h5"))
    assert lockstep.train(run, **moved) == lockstep.train(tmp_path / "undisturbed", **moved)
    assert departures(lockstep, run) == []


def test_changed_data_is_refused_until_it_is_accepted(lockstep, tmp_path):
    run = tmp_path / "run"
    options = tiny(data=write_samples(tmp_path / "train.h5"))
    lockstep.train(run, stop_at_step=10, **options)
    before = lockstep.json("inspect", run)["data_fingerprint"]
    write_samples(options["data"], seed=1)
    message = lockstep.refusal("train", out=run, **options)
    lockstep.train(run, accept_changes=True, **options)
    after = lockstep.json("inspect", run)["data_fingerprint"]
    assert f"fingerprint {before[:8]}) -> " in message
    assert f"fingerprint {after[:8]})" in message
    assert [departure["step"] for departure in departures(lockstep, run)] == [10]


def test_another_processor_carries_on_with_the_same_bits(lockstep, tmp_path):
    lockstep.train(tmp_path / "whole", **tiny())
    lockstep.train(tmp_path / "moved", **tiny(stop_at_step=10))
    lockstep("train", out=tmp_path / "moved", env={"LOCKSTEP_MAX_LANES": "4"}, **tiny())
    assert departures(lockstep, tmp_path / "moved") == []
    assert lockstep.json("diff", tmp_path / "whole", tmp_path / "moved")["identical"]


def test_a_finished_run_can_be_made_longer(lockstep, tmp_path):
    lockstep.train(tmp_path / "run", **tiny())
    longer = tiny(steps=None, epochs=5)
    assert lockstep.train(tmp_path / "run", **longer) == lockstep.train(tmp_path / "long", **longer)
    assert metrics(tmp_path / "run") == metrics(tmp_path / "long")
    assert departures(lockstep, tmp_path / "run") == []


def test_a_cosine_run_cannot_be_made_longer_unasked(lockstep, tmp_path):
    cosine = {"lr_schedule": "cosine", "lr_decay": None}
    lockstep.train(tmp_path, **tiny(**cosine))
    message = lockstep.refusal("train", out=tmp_path, **tiny(steps=30, **cosine))
    assert "steps: 20 -> 30 (the cosine schedule depends on the length)" in message


def test_a_run_can_end_at_its_present_step_but_not_before(lockstep, tmp_path):
    lockstep.train(tmp_path, **tiny(stop_at_step=10))
    assert "already at step 10" in lockstep.refusal("train", out=tmp_path, **tiny(steps=9))
    lockstep.train(tmp_path, **tiny(steps=10))
    assert lockstep.json("inspect", tmp_path)["finished"]


def test_rerunning_a_finished_run_says_so_and_changes_nothing(lockstep, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    lockstep.train(tmp_path, **tiny(val_data="synthetic", checkpoint_every=2, keep=0))
    before = contents()
    again = lockstep("train", out=tmp_path, np=2, **tiny(val_data="synthetic"))
    assert "already finished at step 20" in again.stdout
    assert contents() == before


def test_the_log_shows_each_step_once_after_going_back(lockstep, tmp_path):
    run = tmp_path / "run"
    options = tiny(val_data="synthetic", val_every=5, checkpoint_every=10)
    lockstep.train(run, stop_at_step=15, **options)
    checkpoints(run)[-1].unlink()
    assert steps_on_disk(run)[-1] == 10
    lockstep.train(run, **options)
    assert [line["step"] for line in metrics(run, "train")] == list(range(1, 21))
    assert [line["step"] for line in metrics(run, "val")] == [5, 10, 15, 20]

    lockstep.train(tmp_path / "undisturbed", **options)
    assert metrics(run) == metrics(tmp_path / "undisturbed")
    history = lockstep.json("inspect", run)["history"]
    assert history["val"] == metrics(run, "val")
    assert [row["loss"] for row in history["train"]] == [
        line["loss"] for line in metrics(run, "train")
    ]


@pytest.mark.parametrize("tail", ['{"kind":"train","st', "\0" * 50 + '"step":12}\n'])
def test_a_line_that_a_crash_tore_is_dropped(lockstep, tmp_path, tail):
    lockstep("train", out=tmp_path, env=signal_after_step(10, signal.SIGTERM), expect=75, **tiny())
    log = tmp_path / "metrics.jsonl"
    log.write_text(log.read_text() + tail)
    lockstep.train(tmp_path, **tiny())
    assert [json.loads(line)["step"] for line in log.read_text().splitlines()] == list(range(1, 21))
