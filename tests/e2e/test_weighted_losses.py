"""Where sample weights come from, and mixed samples. tests/torch has the weighted formulas."""

import numpy as np
import pytest
from files import write_hdf5
from mlp_reference import assert_same_change, cross_entropy, first_weights, gradients, tensors
from runner import checkpoints, metrics

RNG = np.random.default_rng(1)
X = RNG.integers(-40, 40, size=(11, 4)).astype(np.float32) / 16
Y = np.array([0, 1, 2, 0, 0, 1, 0, 2, 0, 0, 1])
W = RNG.integers(0, 9, size=11) / 4
ONE_STEP = {"hidden": 5, "batch": 11, "grain": 3, "steps": 1, "lr": 1, "shuffle": False}


def write_table(path, weights, name="weight"):
    rows = [
        ",".join(map(str, [*x[:2], w, *x[2:], y])) for x, y, w in zip(X, Y, weights, strict=True)
    ]
    path.write_text("\n".join([f"a,b,{name},c,d,label", *rows]) + "\n")
    return path


def test_every_source_of_weights_gives_the_weighted_mean(lockstep, tmp_path):
    recipe = ONE_STEP | {"sample_weights": "weight"}
    np.savez(tmp_path / "data.npz", x=X, y=Y, weight=W[:, None])
    sources = [write_hdf5(tmp_path / "data.h5", x=X, y=Y, weight=W), tmp_path / "data.npz"]
    sources += [write_table(tmp_path / "data.csv", W), tmp_path / "packed.h5"]
    lockstep("pack", data=sources[2], sample_weights="weight", out=sources[3])
    hashes = {lockstep.train(tmp_path / str(i), data=x, **recipe) for i, x in enumerate(sources)}
    assert len(hashes) == 1

    start = first_weights(lockstep, tmp_path / "start", recipe | {"data": sources[0]})
    loss, slopes = gradients(start, X, cross_entropy(np.eye(3)[Y] * W[:, None]))
    assert metrics(tmp_path / "0", "train")[0]["loss"] == pytest.approx(loss, rel=1e-6)
    expected = {name: start[name] - slopes[name] for name in start}
    assert_same_change(start, tensors(checkpoints(tmp_path / "0")[-1]), expected)
    message = lockstep.refusal("train", out=tmp_path / "unweighted", data=sources[3], **ONE_STEP)
    assert "train with --sample-weights sample_weights" in message


def test_later_data_has_its_own_weights_or_none(lockstep, tmp_path):
    arrays = {"x_train": X, "y_train": Y, "w_train": W, "x_test": X, "y_test": Y, "w_test": W[::-1]}
    data, run = write_hdf5(tmp_path / "data.h5", **arrays), tmp_path / "run"
    lockstep.train(run, data=f"{data}:x_train", sample_weights="w_train", **ONE_STEP)
    weights = tensors(checkpoints(run)[-1])
    bare = write_hdf5(tmp_path / "bare.h5", x=X, y=Y)
    for path, own in ((f"{data}:x_test", W[::-1]), (bare, np.ones(11))):
        loss, _ = gradients(weights, X, cross_entropy(np.eye(3)[Y] * own[:, None]))
        found = lockstep.json("eval", run, data=path)
        assert (found["loss"], found["samples"]) == (pytest.approx(loss, rel=1e-6), 11)


def test_other_weights_are_other_data(lockstep, tmp_path):
    recipe = ONE_STEP | {"sample_weights": "w", "steps": 3, "out": tmp_path / "run"}
    lockstep("train", data=write_hdf5(tmp_path / "a.h5", x=X, y=Y, w=W), stop_at_step=1, **recipe)
    other = write_hdf5(tmp_path / "b.h5", x=X, y=Y, w=W + 1)
    assert "--accept-changes" in lockstep.refusal("train", data=other, **recipe)


def test_balanced_class_weights_are_stored_as_numbers(lockstep, tmp_path):
    recipe = ONE_STEP | {"data": write_hdf5(tmp_path / "data.h5", x=X, y=Y), "steps": 2}
    numbers = ",".join(map(str, 11 / (3 * np.bincount(Y))))
    expected = lockstep.train(tmp_path / "numbers", class_weights=numbers, **recipe)
    lockstep.train(tmp_path / "run", class_weights="balanced", stop_at_step=1, **recipe)
    assert lockstep.train(tmp_path / "run", class_weights="balanced", **recipe) == expected


@pytest.mark.parametrize(
    "weights, options, advice",
    [
        ([*W[:4], -1, *W[5:]], {}, "line 6: its weight is -1"),
        ([*W[:4], "", *W[5:]], {}, "line 6: its weight is missing"),
        (0 * W, {}, "are 0"),
        (W, {"sample_weights": "wait"}, "is not one column"),
        (W, {"sample_weights": "label"}, "the column of the targets"),
        (W, {"class_weights": "1,2"}, "scores 3 classes"),
        (W, {"class_weights": "1,-2,1"}, "--class-weights"),
        (W, {"class_weights": "1,2,1", "loss": "mse"}, "needs --loss cross-entropy"),
        (W, {"pos_weight": 2}, "needs --loss binary-cross-entropy"),
        (W, {"data": "synthetic"}, "has no such array or column"),
        (W, {"data": "synthetic", "model": "gpt", "hidden": None}, "computes its own"),
    ],
)
def test_bad_weights_are_refused(lockstep, tmp_path, weights, options, advice):
    recipe = ONE_STEP | {
        "data": write_table(tmp_path / "t.csv", weights),
        "sample_weights": "weight",
    }
    assert advice in lockstep.refusal("train", out=tmp_path / "run", **recipe | options)


def test_mixup_is_that_of_the_whole_batch_for_one_share(back_end, tmp_path):
    data = write_hdf5(tmp_path / "data.h5", x=X, y=Y, w=W)
    recipe = ONE_STEP | {"data": data, "augment": "mixup:4", "sample_weights": "w"}
    start = first_weights(back_end, tmp_path / "start", recipe)
    back_end.train(tmp_path / "run", np=2, **recipe)
    got = tensors(checkpoints(tmp_path / "run")[-1])

    def stepped(share):
        x, targets = (
            share * a + (1 - share) * np.roll(a, 1, 0) for a in (X, np.eye(3)[Y] * W[:, None])
        )
        slopes = gradients(start, x, cross_entropy(targets))[1]
        return {name: start[name] - slopes[name] for name in start}

    share = 0.5
    for reach in 0.5 * 0.04 ** np.arange(5):
        near = share + np.linspace(-reach, reach, 101)
        share = min(near, key=lambda x: np.abs(stepped(x)["fc2.weight"] - got["fc2.weight"]).sum())
    assert 0.05 < share < 0.95
    assert_same_change(start, got, stepped(share))
