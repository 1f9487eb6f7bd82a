"""Statistics of layers and parameters, and alerts.

scripts/reference/make_monitor_fixture.py makes the fixture.
"""

import json

import numpy as np
import pytest
from faults import tiny
from files import write_hdf5, write_safetensors
from layouts import check_one_result, result
from runner import ROOT, metrics

HOOKS = json.loads((ROOT / "tests/fixtures/monitor.json").read_text())
SMALL_CNN = tiny(model="cnn", synthetic_shape="1x8x8", optimizer="sgd", momentum=0.9, threads=None)
# One huge update of a layer, which its batch norm hides from the loss.
JOLTED = SMALL_CNN | {"steps": 60, "lr_factor": "conv2.*:30000@12,conv2.*:1@13"}


def steps_of(run, kind):
    return sorted({line["step"] for line in metrics(run, kind)})


@pytest.mark.parametrize(("model", "hidden"), [("mlp", "12,9"), ("cnn", "8")])
@pytest.mark.parametrize("maps", ["centre", "whole"])
def test_statistics_match_pytorchs_forward_hooks(lockstep, tmp_path, model, hidden, maps):
    arrays = np.load(ROOT / "tests/fixtures/pytorch.npz")
    prefix = f"start/{model}/"
    start = {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}
    options = {
        "model": model,
        "hidden": hidden,
        "shuffle": False,
        "data": write_hdf5(tmp_path / "x.h5", x=arrays["x"].astype("f4"), y=arrays["labels"]),
        "init_from": write_safetensors(tmp_path / "start.safetensors", start),
        "monitor_every": 1,
        "monitor_whole_maps": maps == "whole",
        "monitor_above": "*@0.05:0",
    }
    run = tmp_path / "run"
    lockstep.train(run, **options, **HOOKS["recipe"])

    for step, expected in enumerate(HOOKS["models"][model], start=1):
        layers = [line for line in metrics(run, "activation") if line["step"] == step]
        assert [line["layer"] for line in layers] == list(expected[maps])
        for line in layers:
            # A batch norm's mean over a whole map is 0, so that has no relative error.
            close = pytest.approx(expected[maps][line["layer"]], rel=1e-4, abs=1e-7)
            assert [line["mean"], line["spread"]] == close, line
        parameters = [line for line in metrics(run, "parameter") if line["step"] == step]
        assert [line["name"] for line in parameters] == list(expected["parameters"])
        for line in parameters:
            figures = dict(expected["parameters"][line["name"]])
            assert line["above"] == figures.pop("above"), line
            assert {key: line[key] for key in figures} == pytest.approx(figures, 1e-4, 1e-8), line


@pytest.mark.parametrize("whole_maps", [False, True])
def test_statistics_and_alerts_are_the_same_on_every_layout(lockstep, tmp_path, whole_maps):
    # The restart, at step 30, falls into the alert.
    recipe = JOLTED | {"monitor_every": 7, "monitor_whole_maps": whole_maps}
    del recipe["threads"]
    _, log = check_one_result(lockstep, tmp_path, recipe)
    events = [(line["kind"], line["step"]) for line in log if "text" in line]
    assert events == [("alert", 14), ("settled", 34)]


def test_monitoring_changes_no_bit_whether_off_on_or_alerting(lockstep, tmp_path):
    outcomes = set()
    for every in (0, 1, 50):
        run = tmp_path / str(every)
        state_hash, _ = result(lockstep, run, JOLTED, {"monitor_every": every})
        outcomes.add((state_hash, str(metrics(run, "train"))))
    assert len(outcomes) == 1
    assert {line["kind"] for line in metrics(tmp_path / "0")} == {"train"}
    assert steps_of(tmp_path / "1", "activation") == list(range(1, 61))
    assert metrics(tmp_path / "50", "alert")


def test_with_no_option_the_monitor_warns_and_writes_its_lines_to_the_log(lockstep, tmp_path):
    recipe = JOLTED | {"lr_factor": "fc1.*:30000@12,fc1.*:1@13", "steps": 100, "clip_norm": 1}
    assert "warning: alert at step 14" in lockstep("train", out=tmp_path, **recipe).stderr
    assert metrics(tmp_path, "alert")[0]["step"] == 14
    assert steps_of(tmp_path, "activation")[-1] == steps_of(tmp_path, "parameter")[-1] == 100


def test_an_alert_names_the_first_layer_and_samples_each_step_until_it_settles(lockstep, tmp_path):
    recipe = JOLTED | {"lr_factor": "fc1.*:30000@12,fc1.*:1@13", "steps": 200, "clip_norm": 1}
    output = lockstep("train", out=tmp_path, monitor_every=100, **recipe)
    first, named = metrics(tmp_path, "alert")[:2]
    assert (first["step"], first["signal"], first["layer"]) == (14, "loss", None)
    assert (named["step"], named["layer"]) == (15, "fc1")
    assert "alert at step 15: the first layer affected is fc1" in output.stderr
    [settled] = steps_of(tmp_path, "settled")
    assert steps_of(tmp_path, "activation") == sorted({*range(15, settled + 1), 100, 200})
    assert settled < 190


@pytest.mark.parametrize(
    "changes",
    [
        {"lr": 30},
        {"lr": 1e4, "model": "cnn"},
        {"lr": 1e30},  # the second loss is NaN already
        {"lr": 1e30, "warmup_steps": 10},
        {"lr": 5, "loss": "mse"},
        {"lr": 5, "loss": "mse", "warmup_steps": 300},
        {"lr": 5, "loss": "mse", "batch": 2},
    ],
    ids=str,
)
def test_a_far_too_high_rate_alerts_before_it_reaches_nan(lockstep, tmp_path, changes):
    recipe = tiny(optimizer="sgd", momentum=0.9, weight_decay=0.5, lr_decay=1, steps=1000) | changes
    stderr = lockstep("train", out=tmp_path, expect=3, monitor_every=100, **recipe).stderr
    assert stderr.index("warning: alert at step") < stderr.index("training diverged")
    assert steps_of(tmp_path, "alert")[0] <= steps_of(tmp_path, "train")[-1]


@pytest.mark.parametrize(
    "changes",
    [
        {"warmup_steps": 50, "lr_schedule": "cosine"},
        {"synthetic_samples": 129, "batch": 64, "grain": 16, "lr_decay": 1},  # the last batch is 1
        {"lr_decay": 0.1, "epochs_per_decay": 5},
        {"batch": 1, "grain": 1},
        {"batch": 2, "loss": "mse"},
        {"model": "cnn", "batch": 4, "steps": 150},
        {"precision": "fp16", "loss_scale": 2**24, "loss_scale_window": 5},
        {"gradient_factor": "*:0.0001,*:1@100"},
    ],
    ids=str,
)
@pytest.mark.parametrize("every", [1, 100])
def test_a_healthy_run_raises_no_alert(lockstep, tmp_path, changes, every):
    lockstep.train(tmp_path, monitor_every=every, **tiny(steps=300, lr_decay=0.99) | changes)
    assert metrics(tmp_path, "alert") == []
    steps = steps_of(tmp_path, "train")
    assert steps_of(tmp_path, "activation") == steps[every - 1 :: every]


def test_a_batch_norm_with_only_its_bias_trained_has_a_line(lockstep, tmp_path):
    options = {"model": "cnn", "synthetic_shape": "1x8x8", "steps": 1, "monitor_every": 1}
    lockstep.train(tmp_path, **tiny(freeze="bn1.weight", **options))
    assert "bn1" in [line["layer"] for line in metrics(tmp_path, "activation")]


def test_frozen_layers_and_parameters_are_left_out(lockstep, tmp_path):
    output = lockstep("train", out=tmp_path, **tiny(freeze="fc1.*", monitor_every=20))
    assert "(136 frozen), fp32" in output.stdout
    assert [line["layer"] for line in metrics(tmp_path, "activation")] == ["fc2"]
    assert [line["name"] for line in metrics(tmp_path, "parameter")] == ["fc2.weight", "fc2.bias"]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("fc1.weight", "takes GLOB@X"),
        ("@1", "takes GLOB@X"),
        ("fc1.weight@", "takes GLOB@X"),
        ("fc1.weight@high", "high"),
        ("fc9.*@1", "'fc9.*' matches no trained parameter; the model has fc1.weight"),
    ],
)
def test_bad_thresholds_are_refused(lockstep, tmp_path, value, message):
    assert message in lockstep.refusal("train", out=tmp_path, **tiny(monitor_above=value))
    assert not list(tmp_path.iterdir())
