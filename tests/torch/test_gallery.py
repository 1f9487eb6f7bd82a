"""Whole models, unchanged: PyTorch's gradients, one hash on any layout, and the CUDA double."""

import gallery
import h5py
import lockstep
import numpy as np
import pytest
import torch
from files import read_hdf5
from layouts import check_one_result
from runner import BUILD, Lockstep, checkpoints, metrics

DOUBLE = BUILD / "lockstep-double"
COUPLED = {"survival"}
pytestmark = pytest.mark.filterwarnings("ignore:the model couples")


def gradient_of(program, run, **recipe):
    """At a rate of 0 the weights stay, and the velocity is a sum of the steps' gradients."""
    program.train(run, **recipe | {"steps": 2, "optimizer": "sgd", "lr": 0, "momentum": 0.5})
    velocities = read_hdf5(checkpoints(run)[-1], "optimizer")
    return np.concatenate([velocities[name].ravel() for name in sorted(velocities)])


def check_model(model, data, folder):
    """Returns the recipe of the exported model."""
    batch = {name: values[:5] for name, values in data.items()}
    result = lockstep.check(model, batch)
    assert result.error < 1e-4, result.name
    assert result.loss == pytest.approx(result.eager_loss, rel=1e-5)

    lockstep.export(model, batch, folder / "net.lockstep")
    lockstep.pack(data, folder / "data.h5")
    # The grains have 4, 4 and 3 rows, and an epoch ends in a short batch.
    recipe = {"model": folder / "net.lockstep", "data": folder / "data.h5", "batch": 11, "grain": 4}
    trained = recipe | {"steps": 4, "optimizer": "adamw", "val_data": folder / "data.h5"}
    check_one_result(Lockstep(), folder, trained)
    if DOUBLE.exists():
        double = Lockstep(DOUBLE, {"CUDA_DOUBLE_GPUS": "0", "OPENBLAS_NUM_THREADS": "1"})
        expected = gradient_of(Lockstep(), folder / "cpu", **recipe)
        got = gradient_of(double, folder / "double", device="cuda", **recipe)
        assert np.linalg.norm(got - expected) < 1e-4 * np.linalg.norm(expected)
    return recipe


def check_loaded(model, data, folder):
    """The trained weights give the run's last validation in PyTorch, and its predictions."""
    run = folder / "spread"
    lockstep.load(model, run)
    output = model.eval()(**{name: values.clone() for name, values in data.items()})
    output = output if isinstance(output, dict) else {"loss": output}
    logged = [line for line in metrics(run) if line["kind"] == "val"][-1]
    for name, value in output.items():
        if torch.is_tensor(value) and value.dim() == 0:
            assert logged[name] == pytest.approx(value.item(), rel=1e-4), name
    rows = [value for value in output.values() if torch.is_tensor(value) and value.dim() > 0]
    if rows:
        Lockstep()("predict", run, data=folder / "data.h5", out=folder / "predicted.h5")
        expected = output.get("logits", rows[0]).detach().numpy()
        with h5py.File(folder / "predicted.h5") as file:
            got = file["output"][()].reshape(expected.shape)
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", gallery.MODELS)
def test_a_model_trains_unchanged(tmp_path, name):
    model, data = gallery.make(name)
    check_model(model, data, tmp_path)
    # The autoencoder draws in evaluation too, and a coupled loss depends on the grain.
    if name not in {"masked_autoencoder", *COUPLED}:
        check_loaded(model, data, tmp_path)


def test_the_first_grain_writes_the_buffers(tmp_path):
    model, data = gallery.make("quantiser")
    lockstep.export(model, {"x": data["x"][:4]}, tmp_path / "net.lockstep")
    lockstep.pack(data, tmp_path / "data.h5")
    recipe = {"model": tmp_path / "net.lockstep", "data": tmp_path / "data.h5", "batch": 7}
    Lockstep().train(tmp_path / "run", np=2, steps=2, lr=0, shuffle=False, **recipe)
    trained, _ = gallery.make("quantiser")
    lockstep.load(trained, tmp_path / "run")
    for first in (0, 7):
        model(data["x"][first : first + 4])
    assert trained.updates == 2
    torch.testing.assert_close(trained.codes, model.codes)
