"""The CPU kernels at each width of vector that this processor has."""

import re

import pytest
from runner import BUILD, Lockstep, checkpoints
from test_cuda_models import MODELS, distance, gradient_of


def gradient_with(lanes, folder, model):
    """Skips the test unless the run really used vectors of this width."""
    run = folder / str(lanes)
    gradient = gradient_of(Lockstep(env={"LOCKSTEP_MAX_LANES": str(lanes)}), run, **MODELS[model])
    used = re.search(rb", (\d+) lanes", checkpoints(run)[-1].read_bytes())
    assert used, "the checkpoint does not record the width"
    if int(used[1]) != lanes:
        pytest.skip(f"this processor or build has no vectors of {lanes} lanes")
    return gradient


@pytest.mark.parametrize("model", ["mlp", "resnet20"])
def test_8_and_16_lanes_give_the_same_bits(tmp_path, model):
    wide, narrow = (gradient_with(lanes, tmp_path, model) for lanes in (16, 8))
    assert wide.tobytes() == narrow.tobytes()


# On x86, 4 lanes have no fused multiply-add. The bounds are five times the measured distances.
@pytest.mark.parametrize(("model", "bound"), [("mlp", 6e-7), ("resnet20", 2e-5), ("gpt", 8e-7)])
def test_4_and_8_lanes_differ_only_by_rounding(tmp_path, model, bound):
    wide, narrow = (gradient_with(lanes, tmp_path, model) for lanes in (8, 4))
    assert distance(narrow, wide) < bound


@pytest.mark.parametrize("lanes", ["4", "8"])
def test_the_kernels_match_the_reference_with_narrower_vectors(lanes):
    unit_tests = Lockstep(BUILD / "unit-tests", {"LOCKSTEP_MAX_LANES": lanes})
    assert "No errors detected" in unit_tests("--run_test=cpu_ops,cpu_conv").stderr


def test_an_unknown_width_is_refused(lockstep, tmp_path):
    message = lockstep.refusal(
        "train", model="mlp", data="synthetic", out=tmp_path, env={"LOCKSTEP_MAX_LANES": "avx2"}
    )
    assert "LOCKSTEP_MAX_LANES is 'avx2'; set it to 4, 8 or 16" in message
