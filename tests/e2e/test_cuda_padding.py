"""Models of odd sizes through the CUDA test double, whose back end pads them."""

import numpy as np
import pytest
from files import read_hdf5, write_hdf5
from layouts import result
from runner import BUILD, Lockstep, checkpoints

PROGRAM = BUILD / "lockstep-double"
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="built without the CUDA headers")

SYNTHETIC = {"data": "synthetic", "synthetic_samples": 8, "batch": 4, "grain": 2}
TEXT = SYNTHETIC | {"layers": 1, "heads": 2, "width": 16, "feed_forward": 69, "vocabulary": 67}
MODELS = {
    "mlp": SYNTHETIC | {"model": "mlp", "synthetic_shape": "1x9x9", "hidden": 69, "classes": 67},
    "gpt": TEXT | {"model": "gpt", "context": 6},
    "transformer": TEXT | {"model": "transformer", "batch": 96, "grain": 48},
}
# At a rate of 0 the weights stay, and the velocity is the gradient.
GRADIENT = {"steps": 1, "optimizer": "sgd", "lr": 0, "momentum": 0.5, "label_smoothing": 0.1}


@pytest.fixture(scope="module")
def gpu():
    return Lockstep(PROGRAM, {"CUDA_DOUBLE_GPUS": "0,1", "OPENBLAS_NUM_THREADS": "1"})


@pytest.mark.parametrize("name", MODELS)
def test_each_gradient_has_the_stored_shape_and_the_cpus_value(gpu, tmp_path, name):
    gradients = {}
    for device in ["cpu", "cuda"]:
        recipe = MODELS[name] | GRADIENT | {"precision": "fp16", "loss_scale": 64}
        gpu.train(tmp_path / device, device=device, threads=1, **recipe)
        gradients[device] = read_hdf5(checkpoints(tmp_path / device)[-1], "optimizer")
    for tensor, expected in gradients["cpu"].items():
        got = gradients["cuda"][tensor]
        assert got.shape == expected.shape
        assert np.linalg.norm(got - expected) < 0.02 * np.linalg.norm(expected), tensor


def test_one_result_on_two_ranks_and_across_a_resume(gpu, tmp_path):
    recipe = MODELS["gpt"] | {"precision": "bf16", "steps": 3, "device": "cuda"}
    alone = result(gpu, tmp_path / "alone", recipe, {})
    assert result(gpu, tmp_path / "resumed", recipe, {"np": 2, "stop_at_step": 2}, {}) == alone


def test_an_overflow_in_a_padded_product_is_traced_to_its_row(gpu, tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 1, 9, 9)).astype(np.float32)
    x[3] = 3e38
    data = write_hdf5(tmp_path / "rows.h5", x=x, y=np.arange(4))
    recipe = {"model": "mlp", "hidden": 69, "classes": 67, "data": data, "batch": 4, "grain": 2}
    run = {"out": tmp_path / "run", "device": "cuda", "precision": "bf16", "steps": 1}
    message = gpu("train", expect=3, **recipe | run).stderr
    assert "It arose in matmul (bf16) of layer fc1, in the forward pass" in message
    assert "The data involved" in message
    assert "row 3" in message
