"""The file is what docs/checkpoints.md says, and the files of every release stay usable."""

import ctypes
import ctypes.util
import json
import shutil
import struct
import subprocess

import h5py
import numpy as np
import pytest
from faults import tiny
from runner import ROOT, checkpoints, metrics

# Run folders that a release stopped at step 12 of 20. Never write one again: add the next.
STATE_HASH_BY_FORMAT = {
    1: "f8b64475ba7712689ad163b8e3a627f0",
    2: "c3c00ded92ffbd533d2adc238e16c3dd",
}


@pytest.fixture(scope="module")
def run(lockstep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    lockstep.train(folder, **tiny(model="cnn", val_data="synthetic", val_every=10))
    return folder


def xxh3_128(content):
    class Hash(ctypes.Structure):
        _fields_ = [("low", ctypes.c_uint64), ("high", ctypes.c_uint64)]

    function = ctypes.CDLL(ctypes.util.find_library("xxhash")).XXH3_128bits
    function.restype = Hash
    result = function(content, ctypes.c_size_t(len(content)))
    return f"{result.high:016x}{result.low:016x}"


def test_h5py_reads_the_weights_the_recipe_and_the_history(lockstep, run):
    shapes = lockstep.json("inspect", run)["tensors"]
    with h5py.File(checkpoints(run)[-1]) as file:
        assert file.attrs["step"] == 20
        assert file.attrs["format_version"] == 4
        assert {name: list(tensor.shape) for name, tensor in file["model"].items()} == shapes
        assert file["optimizer/fc1.weight.exp_avg"].dtype == np.float32
        assert (run / "recipe.ini").read_text().endswith(file["recipe"][()].decode())
        assert json.loads(file["run"][()])["total_steps"] == 20
        for kind, keys in {
            "train": ["loss", "lr", "gnorm"],
            "val": ["step", "loss", "accuracy", "samples"],
        }.items():
            logged = [[line[key] for key in keys] for line in metrics(run, kind)]
            assert file["history"][kind][:].tolist() == logged


def test_h5dump_reads_the_whole_file(run):
    dump = subprocess.run(["h5dump", checkpoints(run)[-1]], capture_output=True, text=True)
    assert (dump.returncode, dump.stderr) == (0, "")
    assert 'DATASET "conv1.weight"' in dump.stdout
    assert "optimizer = adam" in dump.stdout


def test_both_hashes_can_be_computed_from_the_description(run):
    content = checkpoints(run)[-1].read_bytes()
    assert f"xxh3-128 from byte 512: {xxh3_128(content[512:])}\n".encode() in content[:512]

    with h5py.File(checkpoints(run)[-1]) as file:
        hashed = struct.pack("<q", file.attrs["step"])
        names = [f"{group}/{name}" for group in ("model", "optimizer") for name in file[group]]
        for name in sorted(names):
            for text in (name, "x".join(map(str, file[name].shape)) or "scalar"):
                hashed += struct.pack("<q", len(text)) + text.encode()
            hashed += file[name][()].tobytes()
        assert xxh3_128(hashed) == file.attrs["state_hash"].decode()


@pytest.mark.parametrize(("version", "state_hash"), STATE_HASH_BY_FORMAT.items())
def test_a_run_of_each_format_opens_and_resumes(lockstep, tmp_path, version, state_hash):
    old = shutil.copytree(ROOT / f"tests/fixtures/format-{version}", tmp_path / "old")
    found = lockstep.json("inspect", old)
    assert (found["format_version"], found["step"]) == (version, 12)
    assert found["state_hash"] == state_hash
    assert lockstep.json("inspect", old / "best.h5")["step"] == 10

    options = {"val_data": "synthetic", "val_every": 5, "device": "cpu"}
    lockstep.train(tmp_path / "new", old / "recipe.ini", **options)
    lockstep.train(old, **options)
    # The first 12 steps ran on another machine, so the last bits may differ.
    losses = [line["loss"] for line in metrics(tmp_path / "new")]
    assert [line["loss"] for line in metrics(old)] == pytest.approx(losses, rel=1e-4)


def test_a_released_checkpoint_keeps_its_vocabulary_and_loss_scale(lockstep):
    """A gpt in fp16 that has learned the letters a to j, over and over."""
    old = ROOT / "tests/fixtures/format-2-text.h5"
    found = lockstep.json("inspect", old)
    assert (found["loss_scale"], found["schema"][0]["tokenizer"]) == (128, "characters")
    output = lockstep("predict", old, prompt="cde", temperature=0, max_tokens=9).stdout
    assert "fghijabcd" in output
