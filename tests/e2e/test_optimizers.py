"""LARS, LAMB, Muon, the weights' average and the schedules, against their papers in float64."""

import numpy as np
import pytest
from files import read_hdf5, read_safetensors, write_hdf5
from layouts import check_one_result
from mlp_reference import assert_same_change, cross_entropy, first_weights, gradients, tensors
from numpy.linalg import norm
from runner import checkpoints, metrics

STEPS = 4
DECAY = 0.05
# fc2 is wide and has several chunks, and fc3 is tall.
RECIPE = {"hidden": "190,90,100", "batch": 24, "grain": 7, "steps": STEPS, "shuffle": False}
DECAYED = {"weight_decay": DECAY, "no_decay": "*.bias"}


@pytest.fixture
def data(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(24, 9)).astype(np.float32), np.arange(24) % 3
    return write_hdf5(tmp_path / "data.h5", x=x, y=y), x, cross_entropy(np.eye(3)[y])


def adam_direction(state, g, t, epsilon):
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * g
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
    return state["m"] / (1 - 0.9**t) / (np.sqrt(state["v"] / (1 - 0.999**t)) + epsilon)


def lars(name, w, g, state, t, lr):
    is_scaled = not name.endswith("bias")
    trust = 0.02 * norm(w) / (norm(g) + DECAY * norm(w)) if is_scaled else 1
    state["v"] = 0.9 * state.get("v", 0) + lr * trust * (g + is_scaled * DECAY * w)
    return w - state["v"]


def lamb(name, w, g, state, t, lr):
    is_scaled = not name.endswith("bias")
    u = adam_direction(state, g, t, 1e-6) + is_scaled * DECAY * w
    return w - lr * (norm(w) / norm(u) if is_scaled else 1) * u


def muon(name, w, g, state, t, lr):
    if name not in ("fc2.weight", "fc3.weight"):
        return w - lr * (adam_direction(state, g, t, 1e-6) + name.endswith("weight") * DECAY * w)
    state["m"] = 0.95 * state.get("m", 0) + 0.05 * g
    x = 0.05 * g + 0.95 * state["m"]
    # The iteration is an odd polynomial of each singular value.
    u, s, vt = np.linalg.svd(x / norm(x), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return w - lr * (0.2 * np.sqrt(max(w.shape)) * (u * s) @ vt + DECAY * w)


@pytest.mark.parametrize(
    "rule, options",
    [
        (lars, {"lr": 0.5, "trust_coefficient": 0.02}),
        (lamb, {"lr": 0.01}),
        (muon, {"lr": 0.003, "epsilon": 1e-6}),
    ],
    ids=["lars", "lamb", "muon"],
)
def test_a_rule_and_the_average_follow_their_definitions(back_end, tmp_path, data, rule, options):
    path, x, loss = data
    recipe = RECIPE | DECAYED | options | {"data": path, "optimizer": rule.__name__}
    recipe |= {"ema_decay": 0.75, "lr_factor": "fc3.*:0.5@2"}
    start = weights = first_weights(back_end, tmp_path / "start", recipe)
    states, average = {name: {} for name in weights}, None
    for t in range(1, STEPS + 1):
        _, slopes = gradients(weights, x, loss)
        rates = {k: options["lr"] * (0.5 if t > 2 and "fc3" in k else 1) for k in weights}
        weights = {k: rule(k, w, slopes[k], states[k], t, rates[k]) for k, w in weights.items()}
        average = {k: 0.75 * (average or weights)[k] + 0.25 * w for k, w in weights.items()}
    check_one_result(back_end, tmp_path, recipe)
    checkpoint = checkpoints(tmp_path / "spread")[-1]
    assert_same_change(start, tensors(checkpoint), weights, 2e-4)
    assert_same_change(start, tensors(checkpoint, "average"), average, 2e-4)


CNN = {"model": "cnn", "hidden": 6, "data": "synthetic", "synthetic_shape": "1x8x8"}
CNN |= {"synthetic_samples": 24, "batch": 8, "grain": 4, "steps": 6, "lr": 0.1}


def test_the_average_changes_no_step_and_serves_all_later_use(back_end, tmp_path):
    run, plain = tmp_path / "run", tmp_path / "plain"
    back_end.train(plain, **CNN, checkpoint_every=1, keep=0)
    back_end.train(run, **CNN, ema_decay=0.5, val_data="synthetic", val_every=2)
    assert metrics(run, "train") == metrics(plain, "train")
    raw, average = (read_hdf5(checkpoints(run)[-1], group) for group in ("model", "average"))
    np.testing.assert_equal(raw, read_hdf5(checkpoints(plain)[-1], "model"))
    assert average.keys() == {name for name in raw if "num_batches" not in name}
    for name, values in average.items():
        first, *later = (read_hdf5(path, "model")[name] for path in checkpoints(plain))
        for step in later:
            first = (first + step) / 2
        np.testing.assert_allclose(values, first, rtol=1e-5, atol=1e-7, err_msg=name)

    validations = {line["step"]: line for line in metrics(run, "val")}
    assert back_end.json("eval", run, data="synthetic") == validations[6]
    best = back_end.json("eval", run / "best.h5", data="synthetic")
    assert best == min(validations.values(), key=lambda line: line["loss"])
    unaveraged = back_end.json("eval", run, data="synthetic", raw_weights=True)
    assert unaveraged == back_end.json("eval", plain, data="synthetic") != validations[6]
    for flag, expected in ((None, raw | average), (True, raw)):
        back_end("export", run, out=tmp_path / "w.safetensors", raw_weights=flag)
        np.testing.assert_equal(read_safetensors(tmp_path / "w.safetensors"), expected)
    back_end.train(tmp_path / "tuned", **CNN | {"steps": 0}, init_from=run)
    tuned = read_hdf5(checkpoints(tmp_path / "tuned")[-1], "model")
    np.testing.assert_equal({name: tuned[name] for name in average}, average)


@pytest.mark.parametrize(
    "recipe, count, others",
    [
        ({"model": "resnet20", "synthetic_shape": "1x8x8"}, 20, "conv1.weight, fc.weight"),
        ({"model": "gpt", "layers": 2, "width": 8, "heads": 2, "context": 4}, 8, "wte.weight"),
    ],
    ids=["resnet20", "gpt"],
)
def test_muon_takes_the_hidden_matrices(lockstep, tmp_path, recipe, count, others):
    recipe |= {"data": "synthetic", "batch": 2, "steps": 1, "optimizer": "muon"}
    [line] = [
        x for x in lockstep("train", out=tmp_path, **recipe).stdout.split("\n") if x[:5] == "muon "
    ]
    assert f"updates {count} matrices" in line and others in line


def test_a_matrix_cannot_pass_from_muon_to_adamw(lockstep, tmp_path, data):
    lockstep.train(tmp_path / "run", **RECIPE, data=data[0], optimizer="muon", stop_at_step=1)
    change = {"muon_parameters": "fc2.weight", "accept_changes": True}
    assert "another model or optimizer" in lockstep.refusal("train", out=tmp_path / "run", **change)


def test_a_replaced_code_is_replaced_in_the_average_too(lockstep, tmp_path):
    codes = {"vq_codes": 16, "vq_replace": 2, "vq_replace_every": 2, "lr": 0, "ema_decay": 0.99}
    lockstep.train(tmp_path, **CNN | codes | {"model": "resnet20", "hidden": None})
    raw, average = (tensors(checkpoints(tmp_path)[-1], group) for group in ("model", "average"))
    np.testing.assert_equal(average["vq.codebook"], raw["vq.codebook"])


def test_muon_in_bf16_stays_near_fp32(back_end, tmp_path, data):
    recipe = RECIPE | {"data": data[0], "optimizer": "muon", "lr": 0.01, "steps": 6}
    losses = []
    for precision in ("fp32", "bf16"):
        back_end.train(tmp_path / precision, **recipe, precision=precision)
        losses.append([line["loss"] for line in metrics(tmp_path / precision, "train")])
    assert losses[0][-1] < 0.9 * losses[0][0]
    assert losses[1] == pytest.approx(losses[0], rel=0.03)


@pytest.mark.parametrize(
    "options, rates",
    [
        ({"lr_schedule": "linear"}, [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ({"lr_schedule": "linear", "min_lr": 0.2}, [0, 0.5, 1, 0.8, 0.6, 0.4]),
        ({"lr_schedule": "wsd", "cooldown": 0.5}, [0, 0.5, 1, 1, 2 / 3, 1 / 3]),
        ({"lr_schedule": "wsd", "cooldown_steps": 2}, [0, 0.5, 1, 1, 1, 0.5]),
        ({"lr_schedule": "wsd", "cooldown": 0}, [0, 0.5, 1, 1, 1, 1]),
        ({"lr_schedule": "wsd", "cooldown_steps": 99}, [0, 0.5, 1, 0.75, 0.5, 0.25]),
    ],
    ids=str,
)
def test_the_rates_of_linear_and_wsd(lockstep, options, rates):
    recipe = {"samples": 99, "batch": 1, "steps": 6, "lr": 1, "warmup_steps": 2} | options
    found = lockstep.json("plan", **recipe, lr_at="0,1,2,3,4,5")["lr_at"]
    assert list(found.values()) == pytest.approx(rates)


def test_a_wsd_run_grows_without_a_departure_until_its_rate_falls(lockstep, tmp_path):
    recipe = CNN | {"lr_schedule": "wsd", "cooldown": 0.4, "warmup_steps": 1}
    expected = lockstep.train(tmp_path / "long", **recipe | {"steps": 20})
    # Of ten steps, the eighth is the first with a lower rate.
    for stop in (7, 8):
        lockstep.train(tmp_path / str(stop), **recipe | {"steps": 10}, stop_at_step=stop)
    assert lockstep.train(tmp_path / "7", steps=20) == expected
    assert lockstep.json("inspect", tmp_path / "7")["departures"] == []
    assert "depend on the length" in lockstep.refusal("train", out=tmp_path / "8", steps=20)
    lockstep.train(tmp_path / "cut", **recipe | {"steps": 20}, stop_at_step=9)
    assert "depend on the length" in lockstep.refusal("train", out=tmp_path / "cut", steps=10)


@pytest.mark.parametrize(
    "options, advice",
    [
        ({"ema_decay": 1}, "--ema-decay"),
        ({"cooldown": 1.5, "lr_schedule": "wsd"}, "--cooldown"),
        ({"trust_coefficient": 0, "optimizer": "lars"}, "--trust-coefficient"),
        ({"optimizer": "lamb", "momentum": 0.9}, "use --beta1"),
        ({"optimizer": "muon"}, "between the first layer and the last"),
        ({"optimizer": "muon", "muon_parameters": "*.bias"}, "no trained matrix of these names"),
        ({"optimizer": "muon", "muon_parameters": "fc9.*"}, "matches no parameter"),
    ],
    ids=str,
)
def test_bad_options_are_refused_before_training(lockstep, tmp_path, options, advice):
    run = tmp_path / "run"
    assert advice in lockstep.refusal("train", out=run, data="synthetic", hidden=4, **options)
    assert not run.exists()
