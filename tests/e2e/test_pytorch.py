"""Five steps of each optimizer, against PyTorch in float64.

scripts/reference/make_torch_fixture.py makes the fixture.
"""

import json

import numpy as np
import pytest
from files import read_hdf5, read_safetensors, write_hdf5, write_safetensors
from runner import ROOT, metrics

FIXTURE = np.load(ROOT / "tests/fixtures/pytorch.npz")
ABOUT = json.loads(FIXTURE["about"].tobytes())
TOLERANCE = 1e-4


def under(prefix):
    return {key.removeprefix(prefix): FIXTURE[key] for key in FIXTURE if key.startswith(prefix)}


def distance(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("case", ABOUT["cases"])
def test_training_matches_pytorch(lockstep, tmp_path, case):
    options = ABOUT["cases"][case]
    start = under(f"start/{options['model']}/")
    targets = FIXTURE["values" if options.get("loss") == "mse" else "labels"]
    data = write_hdf5(tmp_path / "data.h5", x=FIXTURE["x"].astype(np.float32), y=targets)
    weights = write_safetensors(tmp_path / "start.safetensors", start)
    run = tmp_path / "run"

    lockstep.train(run, data=data, init_from=weights, **options)
    lockstep("export", run, out=tmp_path / "end.safetensors")
    lockstep("predict", run, data=data, out=tmp_path / "output.h5")

    end = read_safetensors(tmp_path / "end.safetensors")
    assert {name: end[name].shape for name in end} == {name: start[name].shape for name in start}
    for name, expected in under(f"{case}/change/").items():
        change = (end[name].astype(np.float64) - start[name]).ravel()
        assert distance(change[:: change.size // ABOUT["kept_values"] | 1], expected) < TOLERANCE, (
            name
        )
    log = [[line["loss"], line["gnorm"]] for line in metrics(run, "train")]
    np.testing.assert_allclose(log, FIXTURE[f"{case}/log"], rtol=TOLERANCE)
    assert (
        distance(read_hdf5(tmp_path / "output.h5", "output"), FIXTURE[f"{case}/output"]) < TOLERANCE
    )
