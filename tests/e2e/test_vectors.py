"""The CPU kernels give one result at each width of vector, and on a team of any size."""

import re

import pytest
from runner import BUILD, Lockstep
from test_cuda_models import MODELS, recipe_of


def hash_with(lanes, folder, recipe):
    """Skips the test unless the run really used vectors of this width."""
    lockstep = Lockstep(env={"LOCKSTEP_MAX_LANES": str(lanes)})
    run = folder / str(lanes)
    used = re.search(r"vectors of (\d+) lanes", lockstep("train", out=run, **recipe).stdout)
    if int(used[1]) != lanes:
        pytest.skip(f"this processor or build has no vectors of {lanes} lanes")
    return lockstep.json("inspect", run)["state_hash"]


@pytest.mark.parametrize("lanes", [4, 16])
@pytest.mark.parametrize("model", [name for name in MODELS if name != "resnet50"])
def test_every_width_gives_the_bits_of_8_lanes(tmp_path, model, lanes):
    recipe = recipe_of(model, tmp_path) | {"steps": 2}
    assert hash_with(lanes, tmp_path, recipe) == hash_with(8, tmp_path, recipe)


@pytest.mark.parametrize(
    "recipe",
    [
        {"model": "resnet20", "synthetic_shape": "3x40x40"},
        {"model": "mobilenet_v1", "synthetic_shape": "3x72x72", "width_multiplier": 0.5},
        {"model": "gpt", "layers": 2, "heads": 3, "width": 96, "context": 130, "vocabulary": 300}
        | {"dropout": 0.1, "precision": "bf16"},
    ],
    ids=lambda recipe: recipe["model"],
)
def test_one_grain_has_one_result_on_any_number_of_threads(lockstep, tmp_path, recipe):
    recipe = recipe | {"data": "synthetic", "batch": 3, "grain": 3, "steps": 2}
    hashes = {lockstep.train(tmp_path / f"{n}", threads=n, **recipe) for n in (1, 2, 3, 7)}
    assert len(hashes) == 1


def test_plan_shows_how_threads_share_the_grains(lockstep):
    options = {"samples": 1000, "batch": 64, "grain": 8}
    assert "8 grains at once, on 16 threads each" in lockstep("plan", threads=128, **options).stdout
    plan = lockstep.json("plan", threads=7, micro_batch=16, **options)
    assert (plan["grains_at_once"], plan["idle_workers"]) == (2, 0)


@pytest.mark.parametrize("lanes", ["4", "8"])
def test_the_kernels_match_the_reference_with_narrower_vectors(lanes):
    unit_tests = Lockstep(BUILD / "unit-tests", {"LOCKSTEP_MAX_LANES": lanes})
    assert "No errors detected" in unit_tests("--run_test=cpu_ops,cpu_conv").stderr


def test_an_unknown_width_is_refused(lockstep, tmp_path):
    message = lockstep.refusal(
        "train", model="mlp", data="synthetic", out=tmp_path, env={"LOCKSTEP_MAX_LANES": "avx2"}
    )
    assert "LOCKSTEP_MAX_LANES is 'avx2'; set it to 4, 8 or 16" in message
