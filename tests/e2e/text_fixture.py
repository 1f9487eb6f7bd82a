"""PyTorch's float64 results for the text models, from scripts/reference/make_text_fixture.py."""

import json

import numpy as np
from files import read_safetensors
from runner import ROOT, metrics

FIXTURE = np.load(ROOT / "tests/fixtures/text.npz")
ABOUT = json.loads(FIXTURE["about"].tobytes())
TOLERANCE = 1e-4


def under(prefix):
    return {key.removeprefix(prefix): FIXTURE[key] for key in FIXTURE if key.startswith(prefix)}


def check_first_step(lockstep, folder, recipe):
    """Holds the loss and each gradient of one batch of all the data to PyTorch's."""
    model = recipe["model"]
    rate = 64  # so that the step is not lost in the weights' rounding
    lockstep.train(folder / "step", **recipe, steps=1, lr=rate, shuffle=False)
    lockstep("export", folder / "step", out=folder / "end.safetensors")
    start = under(f"{model}/weights/")
    end = read_safetensors(folder / "end.safetensors")
    assert {name: end[name].shape for name in end} == {name: start[name].shape for name in start}
    for name, expected in under(f"{model}/gradients/").items():
        gradient = (start[name].astype(np.float64) - end[name]) / rate
        assert np.linalg.norm(gradient - expected) < TOLERANCE * np.linalg.norm(expected), name
    (line,) = metrics(folder / "step", "train")
    np.testing.assert_allclose(line["loss"], ABOUT[model]["loss"], rtol=TOLERANCE)
    return line
