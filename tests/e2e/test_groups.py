"""Options that treat some parameters differently: --freeze and the two kinds of factor."""

import numpy as np
import pytest
from files import read_hdf5
from runner import checkpoints, metrics

SMALL = {"model": "cnn", "data": "synthetic", "synthetic_shape": "1x6x6", "batch": 8, "lr": 0.1}


def states(lockstep, run, steps, **options):
    """The model before the first step and after each."""
    recipe = SMALL | {"steps": steps, "checkpoint_every": 1, "keep": 0} | options
    lockstep.train(run, stop_at_step=0, **recipe)
    lockstep.train(run, **recipe)
    return [read_hdf5(path, "model") for path in checkpoints(run)]


def moved(before, after):
    return {
        name for name in before if "tracked" not in name and (before[name] != after[name]).any()
    }


def test_frozen_tensors_keep_their_bits_and_have_no_optimizer_state(lockstep, tmp_path):
    options = {"freeze": "conv1.*,bn1.*,fc2.bias", "momentum": 0.9, "weight_decay": 0.1}
    first, *_, last = states(lockstep, tmp_path, 3, **options)
    still = {
        name for name in first if name.startswith(("conv1", "bn1", "fc2.bias")) or "tracked" in name
    }
    assert moved(first, last) == set(first) - still
    slots = read_hdf5(checkpoints(tmp_path)[-1], "optimizer")
    assert not any(name.startswith(tuple(still)) for name in slots)


def test_a_run_can_thaw_a_layer(lockstep, tmp_path):
    recipe = SMALL | {"steps": 4, "momentum": 0.9, "keep": 0}
    lockstep.train(tmp_path, freeze="conv*", stop_at_step=2, **recipe)
    assert "freeze" in lockstep.refusal("train", out=tmp_path, **recipe)
    lockstep.train(tmp_path, accept_changes=True, **recipe)
    assert "conv1.weight" in moved(*(read_hdf5(path, "model") for path in checkpoints(tmp_path)))


def test_a_thawed_layers_first_adam_update_has_the_size_of_its_rate(lockstep, tmp_path):
    recipe = SMALL | {"steps": 31, "optimizer": "adam", "lr": 1e-3, "lr_factor": "fc1.*:0.5"}
    recipe |= {"keep": 0, "threads": 1}
    lockstep.train(tmp_path, freeze="fc1.*", stop_at_step=30, **recipe)
    lockstep.train(tmp_path, accept_changes=True, **recipe)
    before, after = (read_hdf5(path, "model")["fc1.weight"] for path in checkpoints(tmp_path))
    assert np.abs(after - before).max() == pytest.approx(5e-4, rel=1e-3)


@pytest.mark.parametrize("option", ["gradient_factor", "lr_factor"])
def test_a_factor_holds_for_its_group_from_its_step(lockstep, tmp_path, option):
    plain = states(lockstep, tmp_path / "plain", 2)
    scaled = states(lockstep, tmp_path / "scaled", 3, **{option: "fc1.*:0@2, fc1.*:0.25@1"})
    np.testing.assert_equal(scaled[1], plain[1])
    for name, factor in [
        ("fc1.weight", 0.25),
        ("fc1.bias", 0.25),
        ("fc2.weight", 1),
        ("bn2.bias", 1),
    ]:
        wanted = factor * (plain[2][name] - plain[1][name])
        np.testing.assert_allclose(scaled[2][name] - scaled[1][name], wanted, atol=1e-7)
    assert moved(plain[1], plain[2]) - moved(scaled[2], scaled[3]) == {"fc1.weight", "fc1.bias"}


def test_only_the_gradient_factor_shows_in_the_norm(lockstep, tmp_path):
    norms = []
    for option in ("no_decay", "lr_factor", "gradient_factor"):
        lockstep.train(
            tmp_path / option,
            steps=1,
            **SMALL,
            **{option: "*" if option == "no_decay" else "*:0.5"},
        )
        norms.append(metrics(tmp_path / option, "train")[0]["gnorm"])
    assert norms == pytest.approx([norms[0], norms[0], norms[0] / 2])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"freeze": "*"}, "--freeze takes them all"),
        ({"freeze": "layer1.*"}, "matches no parameter; the model has conv1.weight"),
        ({"lr_factor": "head.*:2"}, "matches no parameter"),
        ({"gradient_factor": "fc1.*"}, "GLOB:FACTOR@STEP"),
        ({"gradient_factor": "fc1.*:-1"}, "--gradient-factor"),
        ({"gradient_factor": ",".join(f"*:1@{step}" for step in range(9))}, "the most is 8"),
        ({"heads": 4}, "cnn has no option --heads"),
    ],
    ids=str,
)
def test_a_bad_group_is_refused(lockstep, tmp_path, options, words):
    assert words in lockstep.refusal("train", out=tmp_path, **SMALL, **options)
