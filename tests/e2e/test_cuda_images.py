"""Images that travel to the CUDA test double as bytes. None of this is a run on a GPU."""

import json

import numpy as np
import pytest
from files import read_hdf5, write_hdf5
from onnx_files import OnnxFiles
from runner import BUILD, Lockstep, metrics

PROGRAM = BUILD / "lockstep-double"
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="built without the CUDA headers")

ENVIRONMENT = {"CUDA_DOUBLE_GPUS": "0", "OPENBLAS_NUM_THREADS": "1"}
RECIPE = {"batch": 6, "grain": 4, "steps": 2, "lr": 0.01, "device": "cuda", "classes": 5}
RECIPE |= {"mean": "0.485,0.456,0.406", "std": "0.229,0.224,0.225", "augment": "flip,pad-crop:2"}
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 3, 8, 8), np.uint8)


@pytest.fixture
def copies(tmp_path):
    """The same images as bytes, and as floats that are divided already."""
    stored = {"bytes": PIXELS, "floats": PIXELS / np.float32(255)}
    return {
        name: write_hdf5(tmp_path / f"{name}.h5", x=x, y=np.arange(6) % 5)
        for name, x in stored.items()
    }


@pytest.mark.parametrize(
    "model",
    [
        {"model": "mlp", "hidden": 8},
        {"model": "cnn", "hidden": 8, "precision": "bf16"},
        {"model": "resnet18", "width_multiplier": 0.125, "vq_codes": 4, "precision": "bf16"},
        {"model": "onnx", "precision": "bf16"},
    ],
    ids=lambda model: model["model"],
)
def test_bytes_train_validate_and_predict_as_their_floats_do(copies, tmp_path, model):
    if model["model"] == "onnx":
        model = model | {"model": OnnxFiles(tmp_path).model("cnn")}
    results, uploads = {}, {}
    for name, data in copies.items():
        run, report, out = (tmp_path / f"{name}-{part}" for part in ("run", "report", "out.h5"))
        gpu = Lockstep(PROGRAM, ENVIRONMENT | {"CUDA_DOUBLE_REPORT": str(report)})
        state_hash = gpu.train(run, data=data, val_data=data, **RECIPE | model)
        gpu("predict", run, data=data, out=out, device="cuda")
        uploads[name] = json.loads(report.read_text())["bytes_to_device"]
        results[name] = (state_hash, metrics(run), read_hdf5(out, "output").tobytes())
    assert results["bytes"] == results["floats"]
    # Prediction sends 3 bytes fewer for each pixel, and a table for each of two shapes of grain.
    assert uploads["floats"] - uploads["bytes"] == 3 * PIXELS.size - 2 * 3 * 256 * 4


def test_an_overflow_behind_the_lookup_is_traced_to_its_op(copies, tmp_path):
    recipe = RECIPE | {"model": "cnn", "hidden": 8, "data": copies["bytes"], "std": "1e-30"}
    gpu = Lockstep(PROGRAM, ENVIRONMENT)
    message = gpu("train", out=tmp_path / "run", expect=3, **recipe).stderr
    assert "It arose in batch_norm of layer bn1, in the forward pass" in message
