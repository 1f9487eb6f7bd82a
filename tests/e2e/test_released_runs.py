"""Runs and packed files that a release wrote give that release's results, and resume."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from files import read_hdf5, read_safetensors
from runner import ROOT, checkpoints

# The archives are from scripts/reference/make_format_fixture.py.
NAMES = ["named", "offset", "targets", "images", "byte-targets"]
CASES = [(version, name) for version in (2, 3, 4) for name in NAMES] + [(4, "averaged")]


def unpacked(version, name, folder, monkeypatch):
    """Enters the case's folder, and returns what the release found."""
    with tarfile.open(ROOT / f"tests/fixtures/format-{version}-runs.tar.xz") as archive:
        archive.extractall(folder)
    monkeypatch.chdir(folder / name)
    return json.loads(Path("expected.json").read_text()) | {"version": version}


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0]}/{case[1]}")
def case(request, tmp_path, monkeypatch):
    return unpacked(*request.param, tmp_path, monkeypatch)


def check_final_weights(run, case):
    weights = read_hdf5(checkpoints(run)[-1], "model")
    # Formats before 4 are from before numerics versions, and round differently.
    rtol, atol = (1e-4, 1e-6) if case["version"] < 4 else (0, 0)
    for name, expected in case["final_weights"].items():
        np.testing.assert_allclose(weights[name], expected, rtol, atol, err_msg=name)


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
        departures = lockstep.json("inspect", run)["departures"]
        assert [each["step"] for each in departures] == ([step] if case["version"] < 4 else [])
        for departure in departures:
            assert "an earlier release, which rounded differently" in departure["text"]
            assert f"warning: from step {step}: {departure['text']}" in resumed.stderr
        check_final_weights(run, case)


def test_a_released_run_of_a_captured_model_opens_and_resumes(lockstep, tmp_path, monkeypatch):
    case = unpacked(4, "captured", tmp_path, monkeypatch)
    assert lockstep.json("inspect", "run")["state_hash"] == case["state_hash"]
    assert lockstep.json("eval", "run", data="data.npz")["loss"] == case["loss"]
    for run in ("run", "new"):
        lockstep.train(run, *case["options"])
        check_final_weights(run, case)
