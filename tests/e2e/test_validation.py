"""--metrics, --best-by and --patience. tests/torch sets the metrics against scikit-learn."""

import numpy as np
import pytest
from files import read_hdf5, write_hdf5
from layouts import check_one_result, result
from runner import metrics

ALL = "top5,f1,auc,iou"


@pytest.fixture
def recipe(tmp_path):
    """The labels are mostly noise, so the validations soon get worse."""
    rng = np.random.default_rng(3)
    paths = {}
    for name, count in (("data", 40), ("val_data", 53)):
        x = rng.normal(size=(count, 7)).astype(np.float32)
        y = (x + 2 * rng.normal(size=x.shape)).argmax(1)
        paths[name] = write_hdf5(tmp_path / f"{name}.h5", x=x, y=y)
    return paths | {"hidden": 24, "batch": 8, "grain": 3, "lr": 0.3, "val_every": 2, "steps": 60}


def test_the_metrics_are_one_on_any_layout_and_change_no_step(back_end, tmp_path, recipe):
    recipe |= {"steps": 6}
    state_hash, log = check_one_result(back_end, tmp_path, recipe | {"metrics": ALL})
    assert state_hash == back_end.train(tmp_path / "plain", **recipe)
    assert all(0 < log[-1][name] < 1 for name in ALL.split(","))
    assert back_end.json("eval", tmp_path / "spread", data=recipe["val_data"], np=2) == log[-1]
    assert back_end.json("inspect", tmp_path / "spread")["history"]["val"][-1] == log[-1]


@pytest.mark.parametrize("name, sign", [("loss", 1), ("f1", -1), ("accuracy:min", 1)])
def test_patience_stops_at_one_step_on_any_layout(lockstep, tmp_path, recipe, name, sign):
    lockstep.train(tmp_path / "whole", **recipe, metrics="f1")
    best = None
    for line in metrics(tmp_path / "whole", "val"):
        value = sign * line[name.partition(":")[0]]
        best = (value, line["step"]) if best is None or value < best[0] else best
        if line["step"] == best[1] + 3 * 2:
            break
    assert line["step"] < 60

    recipe |= {"best_by": name, "patience": 3}
    expected = result(lockstep, tmp_path / "run", recipe, {"threads": 1})
    assert expected[1][-1]["step"] == line["step"]
    assert lockstep.json("inspect", tmp_path / "run/best.h5")["step"] == best[1]
    # A restart that names nothing keeps the rules.
    resumed = tmp_path / "resumed"
    assert not lockstep.json("train", out=resumed, np=3, stop_at_step=best[1] + 3, **recipe)[
        "finished"
    ]
    assert lockstep.json("train", out=resumed, np=2)["finished"]
    assert (lockstep.train(resumed), metrics(resumed)) == expected
    assert "already finished early" in lockstep("train", out=resumed).stdout
    assert lockstep.train(resumed, patience=0, val_every=2) == lockstep.train(tmp_path / "whole")


def test_the_end_of_a_shorter_run_does_not_move_the_early_stop(lockstep, tmp_path, recipe):
    recipe |= {"val_every": 4, "patience": 2}
    expected = lockstep.json("train", out=tmp_path / "whole", **recipe)
    assert expected["step"] < 60
    for steps in range(1, expected["step"], 2):
        lockstep.train(tmp_path / "grown", **recipe | {"steps": steps})
    assert lockstep.train(tmp_path / "grown", steps=60) == expected["state_hash"]

    lockstep.train(tmp_path / "later", **recipe | {"patience": None}, stop_at_step=4)
    assert lockstep.train(tmp_path / "later", patience=2) == expected["state_hash"]


def test_another_best_by_starts_again_and_keeps_the_old_best(lockstep, tmp_path, recipe):
    run = tmp_path / "run"
    lockstep.train(run, **recipe, stop_at_step=30)
    old = lockstep.json("inspect", run)["best"]["step"]
    assert "starts again" in lockstep("train", out=run, **recipe, best_by="auc").stderr
    later = max((x for x in metrics(run, "val") if "auc" in x), key=lambda line: line["auc"])
    best = {name: later[name] for name in ("step", "loss", "auc")}
    assert lockstep.json("inspect", run)["best"] == best
    assert lockstep.json("inspect", run / f"best-step-{old:08}.h5")["step"] == old
    assert "has finished" in lockstep.refusal("train", out=run, best_by="loss")


def test_eval_shows_the_confusion_matrix(lockstep, tmp_path, recipe):
    run, data = tmp_path / "run", recipe["val_data"]
    lockstep.train(run, **recipe | {"steps": 10})
    lockstep("predict", run, data=data, out=tmp_path / "out.h5")
    counts = np.zeros((7, 7), int)
    np.add.at(counts, (read_hdf5(data, "y"), read_hdf5(tmp_path / "out.h5", "class")), 1)
    assert (
        lockstep.json("eval", run, data=data, confusion=True, np=3)["confusion"] == counts.tolist()
    )
    rows = lockstep("eval", run, data=data).stdout.partition("recall\n")[2].splitlines()
    assert [list(map(int, row.split()[1:-1])) for row in rows] == counts.tolist()


@pytest.mark.parametrize(
    "options, advice",
    [
        ({"metrics": "mae"}, "these are classes"),
        ({"metrics": "top7"}, "only 7 classes"),
        ({"metrics": "f1", "loss": "mse"}, "these targets are values"),
        ({"metrics": "r2", "val_data": None}, "these are classes"),
        ({"metrics": "bleu"}, "takes top5"),
        ({"best_by": "accuracy", "loss": "mse"}, "this model has loss"),
        ({"best_by": "r2"}, "these are classes"),
        ({"patience": 2, "val_data": None}, "give --val-data"),
        ({"patience": -1}, "--patience"),
    ],
    ids=str,
)
def test_what_cannot_be_measured_is_refused_before_training(
    lockstep, tmp_path, recipe, options, advice
):
    assert advice in lockstep.refusal("train", out=tmp_path / "run", **recipe | options)
    assert not (tmp_path / "run").exists()
