"""The promise: one state hash and one log on every layout and across any restart.

Whatever can touch the result belongs in `draw_recipe`.
"""

import random

import pytest
from layouts import result

# Seven grains a step, the last one short; six steps an epoch, the last one short too.
CNN = {
    "model": "cnn",
    "dropout": 0.25,
    "data": "synthetic",
    "val_data": "synthetic",
    "val_every": 50,
    "synthetic_samples": 137,
    "synthetic_shape": "1x12x12",
    "batch": 26,
    "grain": 4,
    "steps": 200,
    "lr": 0.02,
    "momentum": 0.9,
    "lr_decay": 0.9,
    "warmup_epochs": 1,
}


@pytest.fixture(scope="module")
def one_worker(lockstep, tmp_path_factory):
    return result(lockstep, tmp_path_factory.mktemp("one-worker"), CNN, {"threads": 1})


@pytest.mark.parametrize(
    "jobs",
    [
        [{"threads": 2}],
        [{"threads": 1, "micro_batch": 4}],
        [{"threads": 3, "accumulate": 2}],
        [{"threads": 3, "micro_batch": 4}],
        [{"np": 2, "threads": 1}],
        [{"np": 2, "threads": 2, "micro_batch": 12}],
        [{"np": 3, "threads": 1, "micro_batch": 8}],
        [{"np": 5, "threads": 1}],
        [{"np": 3, "threads": 1, "stop_at_step": 93}, {"np": 2, "threads": 1}],
    ],
    ids=str,
)
def test_200_steps_of_cnn_give_one_result(lockstep, tmp_path, one_worker, jobs):
    assert result(lockstep, tmp_path, CNN, *jobs) == one_worker


def test_that_result_is_a_model_that_learned(one_worker):
    losses = [line["loss"] for line in one_worker[1] if line["kind"] == "train"]
    assert len(losses) == 200
    assert max(losses[-5:]) < losses[0] / 2


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"grain": 2}, {"dropout": 0.3}, {"shuffle": False}], ids=str
)
def test_the_recipe_does_change_the_result(lockstep, tmp_path, one_worker, change):
    _, log = result(lockstep, tmp_path, CNN | change, {"stop_at_step": 1})
    assert log[0]["loss"] != one_worker[1][0]["loss"]


def test_accumulation_changes_nothing_with_a_grain_of_one(lockstep, tmp_path):
    recipe = CNN | {"grain": 1, "batch": None}
    results = [
        result(
            lockstep, tmp_path / str(size), recipe, {"micro_batch": size, "accumulate": 8 // size}
        )
        for size in (8, 4, 2, 1)
    ]
    assert results[1:] == results[:1] * 3


OPTIMIZERS = ["sgd", "adam", "adamw", "rmsprop", "rmsprop-tf", "lars", "lamb", "muon"]
SCHEDULES = ["exponential", "piecewise", "cosine", "inverse-sqrt", "linear", "wsd"]
LOSSES = [
    ({"loss": "mse"}, "mae,r2"),
    ({"label_smoothing": 0.1}, "top5,f1,auc,iou"),
    ({"classes": 3}, None),
    ({"classes": 3, "class_weights": "1,0.2,3", "label_smoothing": 0.1}, "auc"),
    ({"classes": 4, "class_weights": "0,1,2,3"}, None),
]
AUGMENTATIONS = [
    None,
    "pad-crop:2,flip",
    "resized-crop:0.5",
    "mixup:1",
    "vflip,cutmix,erase",
    "rot90,jitter:0.4:0.1",
    "randaugment,mixup,cutmix",
]


def draw_recipe(draw, seed):
    """The lists above take turns, so that the seeds cover them all."""
    optimizer, schedule = OPTIMIZERS[seed % len(OPTIMIZERS)], SCHEDULES[seed % len(SCHEDULES)]
    loss, metrics = LOSSES[seed % len(LOSSES)]
    augment = AUGMENTATIONS[seed % len(AUGMENTATIONS)]
    batch = draw.randint(2, 24)
    return {
        "model": draw.choice(["mlp", "cnn"]),
        "hidden": draw.choice(["7", "33,5"]),
        "dropout": draw.choice([0, 0.4]),
        **loss,
        "metrics": metrics,
        "data": "synthetic",
        "val_data": "synthetic",
        "synthetic_samples": batch + draw.randint(0, 40),
        "synthetic_shape": "3x8x8"
        if "rot90" in (augment or "")
        else draw.choice(["1x8x8", "3x6x9"]),
        "augment": augment,
        "shuffle": draw.random() < 0.8,
        "drop_last": draw.random() < 0.3,
        "seed": draw.randrange(2**40),
        "batch": batch,
        "grain": draw.randint(1, min(batch, 7)),
        "steps": 12,
        "optimizer": optimizer,
        "momentum": 0 if optimizer in ("adam", "adamw", "lamb") else draw.choice([0, 0.9]),
        "muon_parameters": "*.weight" if optimizer == "muon" else None,
        "ema_decay": draw.choice([None, 0.8]),
        "weight_decay": draw.choice([0, 0.01]),
        "no_decay": draw.choice([None, "*.bias"]),
        "clip_norm": draw.choice([0, 0.5]),
        "quantum_bits": draw.choice([8, 40, 60]),  # at 8, every magnitude shows in the result
        "lr": 0.003,
        "lr_schedule": schedule,
        "lr_decay": 0.7,
        "lr_change_steps": "4,9" if schedule == "piecewise" else None,
        "warmup_steps": 3,
        **draw.choice([{}, {"precision": "bf16"}, {"precision": "fp16", "loss_scale": 2**17}]),
        "freeze": draw.choice([None, "*1.*"]),
        "gradient_factor": draw.choice([None, "fc2.*:0,fc2.*:2@5"]),
        "lr_factor": draw.choice([None, "*.bias:0.5@7"]),
    }


def draw_layout(draw, grain):
    return {
        "np": draw.randint(1, 4),
        "threads": draw.randint(1, 3),
        "micro_batch": draw.choice([None, grain, 3 * grain]),
        "loader_threads": draw.randint(1, 3),
        "checkpoint_every": draw.choice([None, 1, 5]),
        "shard": draw.choice(["off", "on", "full"]),
        "recompute": draw.choice(["off", "on"]),
        "collectives": draw.choice(["ring", "mpi"]),
        "spot_check_every": draw.choice([0, 1, 5]),
    }


@pytest.mark.parametrize("seed", range(16))
def test_random_recipes_on_random_layouts_with_a_restart(lockstep, tmp_path, seed):
    draw = random.Random(seed)
    recipe = draw_recipe(draw, seed)
    first = draw_layout(draw, recipe["grain"]) | {"stop_at_step": draw.randint(0, 11)}
    second = draw_layout(draw, recipe["grain"])
    expected = result(lockstep, tmp_path / "plain", recipe, {"threads": 1})
    assert result(lockstep, tmp_path / "drawn", recipe, first, second) == expected
