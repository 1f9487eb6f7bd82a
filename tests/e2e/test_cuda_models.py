"""Each built-in model through the CUDA test double, beside the CPU. None of this is a GPU."""

import numpy as np
import pytest
from files import read_hdf5, write_hdf5
from layouts import result
from runner import BUILD, Lockstep, checkpoints, metrics

PROGRAM = BUILD / "lockstep-double"
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="built without the CUDA headers")

SYNTHETIC = {"data": "synthetic", "synthetic_samples": 24, "batch": 8, "grain": 4}
IMAGES = SYNTHETIC | {"synthetic_shape": "3x12x12"}
# Batch norm over very few values is badly conditioned, so these keep more than one pixel.
DEEP = SYNTHETIC | {"synthetic_shape": "3x40x40", "width_multiplier": 0.125, "batch": 4}
TEXT = SYNTHETIC | {"layers": 2, "heads": 2, "width": 16, "vocabulary": 61, "dropout": 0.1}
MODELS = {
    "mlp": IMAGES | {"model": "mlp", "hidden": "24,16", "dropout": 0.25},
    "cnn": IMAGES | {"model": "cnn", "hidden": 16},
    "resnet20": IMAGES | {"model": "resnet20"},
    "resnet18": DEEP | {"model": "resnet18"},
    "resnet50": DEEP | {"model": "resnet50"},
    "mobilenet_v1": DEEP | {"model": "mobilenet_v1"},
    "quantised": IMAGES | {"model": "resnet20", "vq_codes": 12, "vq_splits": 4},
    "gpt": TEXT | {"model": "gpt", "context": 12},
    "transformer": TEXT | {"model": "transformer", "batch": 96, "grain": 48},
    "bruno": {"model": "bruno", "hidden": "8,8", "dense_couplings": 2, "sequence_length": 4}
    | {"conv_filters": 3, "conv_blocks": 1, "batch": 4, "grain": 2},
}
# At a rate of 0 the weights stay, and the velocity is a sum of the steps' gradients.
GRADIENTS = {"steps": 2, "optimizer": "sgd", "lr": 0, "momentum": 0.5, "monitor_every": 1}


@pytest.fixture(scope="module")
def gpu():
    return Lockstep(PROGRAM, {"CUDA_DOUBLE_GPUS": "0,1,2", "OPENBLAS_NUM_THREADS": "1"})


def recipe_of(name, folder):
    if name != "bruno":
        return MODELS[name]
    draw = np.random.default_rng(0)
    images = {"x": draw.integers(0, 256, (40, 1, 4, 4), np.uint8), "y": np.arange(40) % 2}
    return MODELS[name] | {"data": write_hdf5(folder / "images.h5", **images)}


def gradient_of(gpu, run, **recipe):
    gpu.train(run, threads=1, **recipe | GRADIENTS)
    velocities = read_hdf5(checkpoints(run)[-1], "optimizer")
    return np.concatenate([velocities[name].ravel() for name in sorted(velocities)])


def distance(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def figures(value):
    """All the numbers in a part of the log, in order."""
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [number for part in parts for number in figures(part)]
    return [value] if isinstance(value, int | float) else []


@pytest.mark.parametrize("name", MODELS)
def test_the_gradient_and_the_monitored_figures_agree_with_the_cpu(gpu, tmp_path, name):
    recipe = recipe_of(name, tmp_path)
    expected = gradient_of(gpu, tmp_path / "cpu", device="cpu", **recipe)
    got = gradient_of(gpu, tmp_path / "gpu", device="cuda", **recipe)
    assert distance(got, expected) < 1e-4
    logged = figures(metrics(tmp_path / "gpu"))
    # ResNet-50 differs most: by 3e-6 in figures near 0, and by 5e-5 of the larger ones.
    assert logged == pytest.approx(figures(metrics(tmp_path / "cpu")), rel=2e-4, abs=2e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["mlp", "resnet20", "gpt", "transformer"])
def test_half_precision_is_as_near_to_fp32_as_the_cpus_rounding(gpu, tmp_path, name, precision):
    recipe = MODELS[name]
    exact = gradient_of(gpu, tmp_path / "fp32", device="cpu", **recipe)
    rounded = gradient_of(gpu, tmp_path / "cpu", device="cpu", precision=precision, **recipe)
    half = gradient_of(gpu, tmp_path / "gpu", device="cuda", precision=precision, **recipe)
    assert 0.5 < distance(half, exact) / distance(rounded, exact) < 2


def test_fp16_skips_the_same_steps_on_every_layout(gpu, tmp_path):
    overflowing = {"precision": "fp16", "loss_scale": 2**17, "loss_scale_window": 2, "steps": 14}
    recipe = MODELS["cnn"] | overflowing | {"grain": 2, "optimizer": "adam", "device": "cuda"}
    runs = [[{"micro_batch": 2}], [{"np": 2}], [{"np": 3, "stop_at_step": 9}, {}]]
    first, *others = (
        result(gpu, tmp_path / str(number), recipe, *jobs) for number, jobs in enumerate(runs)
    )
    assert others == [first] * 2
    skipped = [line["step"] for line in first[1] if line.get("skipped")]
    assert skipped[0] == 1
    assert skipped[-1] > 9
    assert len(skipped) < 10


def test_replaced_codes_reach_the_gpu(gpu, tmp_path):
    recipe = MODELS["quantised"] | {"vq_replace": 3, "vq_replace_every": 1, "steps": 2, "lr": 0}
    codes = {}
    for device in ["cpu", "cuda"]:
        gpu.train(tmp_path / device, device=device, **recipe)
        weights = read_hdf5(checkpoints(tmp_path / device)[-1], "model")
        [codes[device]] = [weights[name] for name in weights if "code" in name]
    np.testing.assert_allclose(codes["cuda"], codes["cpu"], atol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_overflow_is_traced_to_its_op_and_row(gpu, tmp_path, precision):
    x = np.random.default_rng(0).normal(size=(8, 1, 6, 6)).astype(np.float32)
    x[5] = 3e38
    data = write_hdf5(tmp_path / "images.h5", x=x, y=np.arange(8) % 2)
    recipe = {"model": "cnn", "data": data, "batch": 8, "grain": 2, "precision": precision}
    message = gpu("train", out=tmp_path / "run", device="cuda", steps=1, expect=3, **recipe).stderr
    # The convolution's results are still finite, but their variance is not.
    assert "It arose in batch_norm" in message
    assert "of layer bn1, in the forward pass" in message
    assert "row 5 holds a value of size 3e+38" in message
