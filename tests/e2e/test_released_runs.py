"""Runs and packed files that a release wrote give that release's results, and resume."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from files import read_hdf5, read_safetensors
from runner import ROOT, checkpoints

# The archives are from scripts/reference/make_format_fixture.py.
CASES = ["named", "offset", "targets", "images", "byte-targets"]


@pytest.fixture(params=[f"{version}/{name}" for version in (2, 3) for name in CASES])
def case(request, tmp_path, monkeypatch):
    version, name = request.param.split("/")
    with tarfile.open(ROOT / f"tests/fixtures/format-{version}-runs.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path / name)
    return json.loads((tmp_path / name / "expected.json").read_text())


def predictions(lockstep, run, data):
    lockstep("predict", run, data=data, out=f"{run}.h5")
    return read_hdf5(f"{run}.h5", "output")


def test_a_released_run_gives_the_releases_results(lockstep, case):
    found = lockstep.json("inspect", "run")
    assert found["state_hash"] == case["state_hash"]
    assert found["schema"][-1]["classes"] == case["class_names"]
    assert lockstep.json("diff", "run", "packed-run")["identical"]
    for data in (case["data"], "packed.h5"):
        assert lockstep.json("eval", "run", data=data)["loss"] == pytest.approx(case["loss"], 1e-5)
    output = predictions(lockstep, "run", case["data"])
    np.testing.assert_allclose(output, case["output"], rtol=1e-5, atol=1e-6)

    lockstep("export", "run", out="new.safetensors")

    exports = [read_safetensors(Path(f"{name}.safetensors")) for name in ("new", "export")]
    np.testing.assert_equal(*exports)
    lockstep.train("tuned", *case["options"], data=case["data"], init_from="run", steps=0)
    np.testing.assert_array_equal(predictions(lockstep, "tuned", case["data"]), output)


def test_a_released_run_resumes_with_its_own_command(lockstep, case):
    for run, data in {"run": case["data"], "packed-run": "packed.h5"}.items():
        step = lockstep.json("inspect", run)["step"]
        resumed = lockstep("train", *case["options"], out=run, data=data)
        [departure] = lockstep.json("inspect", run)["departures"]
        assert departure["step"] == step
        assert "an earlier release, which rounded differently" in departure["text"]
        assert f"warning: from step {step}: {departure['text']}" in resumed.stderr
        weights = read_hdf5(checkpoints(run)[-1], "model")
        # Another release may round the gradients' sum differently.
        for name, expected in case["final_weights"].items():
            np.testing.assert_allclose(weights[name], expected, rtol=1e-4, atol=1e-6, err_msg=name)
