"""Bad options and files: one message with the cause and the fix, exit 2, and nothing written."""

import numpy as np
import pytest
from files import write_hdf5, write_safetensors
from runner import checkpoints

TINY = {"data": "synthetic", "synthetic_samples": 32, "synthetic_shape": "1x4x4", "hidden": 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 8}, "unknown option 'batch-size'; the nearest is --batch,"),
        ({"batch": 0}, "--batch is 0, but must be at least 1"),
        ({"lr": "fast"}, "--lr is 'fast', but must be a number"),
        ({"lr": -1}, "must be at least 0"),
        ({"weight_decay": 1e30}, "at least 0 and at most 1e+18"),
        ({"lr": True}, "--lr needs a value"),
        ({"dropout": 1}, "below 1"),
        ({"optimizer": "lion"}, "one of: sgd, adam, adamw, rmsprop, rmsprop-tf"),
        ({"model": "lstm"}, "one of: mlp, cnn"),
        ({"epochs": 1, "steps": 5}, "give only one"),
        ({"accumulate": 2, "update_freq": 4}, "give only one"),
        ({"val_data": "--resume"}, "--val-data needs a value"),
        ({"nesterov": True}, "--nesterov needs"),
        ({"optimizer": "adam", "momentum": 0.9}, "--beta1"),
        ({"lr_schedule": "inverse-sqrt"}, "--warmup-steps"),
        ({"lr_schedule": "piecewise"}, "--lr-change-epochs"),
        ({"no_decay": "*.gamma"}, "matches no parameter; the model has fc1.weight"),
        ({"batch": 64, "micro_batch": 8}, "Use --micro-batch 32, or --grain 8"),
        ({"batch": 64, "micro_batch": 32, "accumulate": 4}, "is 128, but --batch is 64"),
        ({"batch": 64, "accumulate": 4}, "Use --accumulate 2"),
        ({"batch": 64, "drop_last": True}, "leaves no step"),
        ({"model": "cnn", "synthetic_shape": 16}, "cnn takes images"),
        ({"hidden": "16000000,16000000"}, "make it smaller"),
        ({"data": None}, "give --data"),
        ({"data": "missing.h5"}, "missing.h5"),
        ({"val_data": "missing.h5"}, "missing.h5"),
        ({"init_from": "missing.h5"}, "missing.h5"),
        ({"checkpoint_every": "often"}, "--checkpoint-every is 'often'"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_before_anything_is_written(lockstep, tmp_path, options, message):
    assert message in lockstep.refusal("train", **TINY | options, out="run", cwd=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options", [{"lr": "fast"}, {"data": "missing.h5"}, {"init_from": "."}], ids=str
)
def test_many_ranks_give_one_message(lockstep, tmp_path, options):
    assert "MPI_ABORT" not in lockstep.refusal(
        "train", **TINY | options, out="run", np=3, cwd=tmp_path
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "lr = 0.1\nmomentun = 0.9\n",
            "line 2: unknown option 'momentun'; the nearest is --momentum,",
        ),
        ("\nbatch = many\n", "line 2: --batch is 'many'"),
        ("lr = 0.1\nlr = 0.2\n", "line 2: lr is '0.2' here and '0.1' on line 1"),
    ],
)
def test_a_fault_in_a_recipe_is_named_by_its_line(lockstep, tmp_path, text, message):
    (tmp_path / "recipe.ini").write_text(text)
    assert message in lockstep.refusal("plan", tmp_path / "recipe.ini", samples=10)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "name a command"),
        (["trian"], "did you mean 'train'?"),
        (["train", "--data", "synthetic"], "--out"),
        (["train", "--out"], "--out"),
        (["train", "a.ini", "b.ini"], "'b.ini'"),
        (["train", "-lr", "1"], "the nearest is --lr,"),
        (["diff", "one"], "diff needs RUN RUN"),
        (["inspect", "."], "name a run folder or a checkpoint file"),
        (["eval", "."], "--data"),
        (["plan"], "--samples"),
    ],
    ids=str,
)
def test_a_bad_command_line_is_refused(lockstep, tmp_path, words, message):
    assert message in lockstep.refusal(*words, cwd=tmp_path)


def test_a_file_of_another_kind_is_no_checkpoint_and_hdf5_stays_quiet(lockstep, tmp_path):
    data = write_hdf5(tmp_path / "data.h5", x=np.zeros((2, 2)))
    (tmp_path / "empty").touch()
    for file in (data, tmp_path / "empty"):
        assert len(lockstep.refusal("inspect", file).splitlines()) == 1


def test_weights_that_do_not_fit_are_all_listed(lockstep, tmp_path):
    weights = {"fc1.weight": np.zeros((4, 16)), "fc1.bias": np.zeros(3), "head.bias": np.zeros(1)}
    file = write_safetensors(tmp_path / "weights", weights)
    message = lockstep.refusal("train", **TINY, init_from=file, out=tmp_path / "run")
    assert "fc1.weight is 4x16, but the model's is 3x16" in message
    assert "fc2.weight is missing" in message
    assert "head.bias is not in the model" in message


def test_an_output_never_replaces_an_input(lockstep, tmp_path):
    data = write_hdf5(tmp_path / "data.h5", x=np.eye(4, dtype=np.float32), y=np.arange(4))
    lockstep.train(tmp_path / "run", data=data, hidden=3)
    checkpoint = checkpoints(tmp_path / "run")[0]
    assert "overwrite" in lockstep.refusal("predict", checkpoint, data=data, out=data)
    assert "overwrite" in lockstep.refusal("predict", checkpoint, data=tmp_path / "d*.h5", out=data)
    (tmp_path / "best.h5").write_bytes(checkpoint.read_bytes())
    assert "overwrite" in lockstep.refusal(
        "predict", checkpoint, data=data, out=tmp_path / "best.h5"
    )
    assert "overwrite" in lockstep.refusal("export", checkpoint, out=checkpoint)
    assert "does not exist" in lockstep.refusal("export", checkpoint, out=tmp_path / "no/file")


def test_a_users_own_recipe_in_the_run_folder_is_kept(lockstep, tmp_path):
    (tmp_path / "recipe.ini").write_text("lr = 0.1  # mine\n")
    lockstep.train(tmp_path, tmp_path / "recipe.ini", **TINY)
    assert (tmp_path / "recipe.ini.original").read_text() == "lr = 0.1  # mine\n"


def test_binary_targets_lie_from_zero_to_one(lockstep, tmp_path):
    options = {"loss": "binary-cross-entropy", "steps": 200, "lr": 0.1, "hidden": 8}
    data = write_hdf5(tmp_path / "a.h5", x=np.eye(4, dtype="f4"), y=np.array([0, 1, -1, 0.5]))
    message = lockstep.refusal("train", out=tmp_path / "run", data=data, **options)
    assert "row 2: the target is -1, but binary cross-entropy needs one from 0 to 1" in message
    lockstep.train(tmp_path / "run", data="synthetic", **options)
    assert 0 < lockstep.json("eval", tmp_path / "run", data="synthetic")["loss"] < 0.1


def test_labels_of_one_class_are_refused(lockstep, tmp_path):
    data = write_hdf5(tmp_path / "data.h5", x=np.eye(4, dtype=np.float32), y=np.zeros(4, int))
    assert "--classes" in lockstep.refusal("train", data=data, out=tmp_path / "run")
