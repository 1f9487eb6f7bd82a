"""The example of docs/onnx.md as it stands there, and the exporter, with real PyTorch."""

import os
import re

import lockstep_onnx
import pytest
import torch
from runner import BUILD, MPI_ENV, ROOT, Lockstep
from safetensors.torch import load_file
from torch import nn

SMOOTHED = nn.CrossEntropyLoss(reduction="none", label_smoothing=0.1)


def test_the_example_in_the_docs(tmp_path, monkeypatch):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/onnx.md").read_text(), re.S)[1]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(BUILD), prepend=os.pathsep)
    for name, value in (MPI_ENV | {"OMPI_MCA_rmaps_base_oversubscribe": "1"}).items():
        monkeypatch.setenv(name, value)
    names = {}
    torch.manual_seed(0)
    exec(example, names)

    with torch.no_grad():
        loss = nn.functional.cross_entropy(names["model"].eval()(names["x"]), names["y"])
    assert float(loss) == pytest.approx(
        Lockstep().json("eval", "run", data="data.npz")["loss"], 1e-4
    )
    assert loss < 0.4  # it starts near ln 2


def test_a_shared_norm_and_a_norm_in_eval_mode_survive(tmp_path):
    shared = nn.BatchNorm1d(4)
    model = nn.Sequential(nn.Linear(3, 4), shared, nn.Tanh(), shared, nn.BatchNorm1d(4).eval())
    lockstep_onnx.export(model, torch.ones(1, 3), tmp_path / "net.onnx")
    assert shared.training and shared.num_batches_tracked == 0

    lockstep = Lockstep()
    lockstep.train(tmp_path / "run", model=tmp_path / "net.onnx", data="synthetic", steps=2)
    lockstep("export", tmp_path / "run", out=tmp_path / "end.safetensors")
    model.load_state_dict(load_file(tmp_path / "end.safetensors"))
    assert shared.running_mean.any()
    assert model[4].bias.any() and not model[4].running_mean.any()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.BatchNorm1d(3, momentum=None), {}, "needs a momentum"),
        (nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)), {}, "the forward pass changes"),
        (nn.Linear(3, 3).half(), {}, "export in float32"),
        (nn.Linear(3, 3), {"loss": nn.MSELoss(), "targets": torch.ones(1, 3)}, "reduction"),
        (nn.Linear(3, 3), {"loss": nn.MSELoss()}, "together"),
        (nn.Linear(3, 3), {"loss": SMOOTHED, "targets": torch.tensor([1])}, "label_smoothing"),
        (nn.Linear(3, 3), {"loss": nn.Bilinear(3, 3, 1), "targets": torch.ones(1, 3)}, "constant"),
    ],
)
def test_what_would_train_wrongly_is_refused(tmp_path, model, options, message):
    with pytest.raises(ValueError, match=message):
        lockstep_onnx.export(model, torch.ones(1, 3), tmp_path / "net.onnx", **options)


def test_an_export_for_inference_trains_once_it_is_accepted(tmp_path):
    model, path = nn.Sequential(nn.Conv1d(2, 10, 3), nn.BatchNorm1d(10)), tmp_path / "net.onnx"
    torch.onnx.export(model.eval(), (torch.ones(1, 2, 3),), path, dynamo=False)
    options = {"model": path, "data": "synthetic", "out": tmp_path / "run", "steps": 1}
    assert "folded batch norm" in Lockstep().refusal("train", **options)
    lockstep_onnx.accept(path)
    Lockstep()("train", **options)


def test_a_bare_squeeze_keeps_the_batch_of_a_last_grain_of_one(tmp_path):
    class Squeezed(nn.Linear):
        def forward(self, x):
            return super().forward(x.mean(2, keepdim=True).squeeze())

    lockstep_onnx.export(Squeezed(3, 10), torch.ones(1, 3, 2), tmp_path / "net.onnx")
    data = {"data": "synthetic", "synthetic_samples": 5, "batch": 5, "grain": 4}
    Lockstep().train(tmp_path / "run", model=tmp_path / "net.onnx", **data)


def test_a_fixed_batch_whose_samples_are_picked_by_number_is_refused(tmp_path):
    class Picking(nn.Linear):
        def forward(self, x):
            return super().forward(x[torch.arange(x.size(0)), x[:, :, 0].argmax(1)])

    torch.onnx.export(Picking(3, 10), (torch.ones(1, 2, 3),), tmp_path / "net.onnx", dynamo=False)
    options = {"model": tmp_path / "net.onnx", "data": "synthetic", "out": tmp_path / "run"}
    assert "picks samples" in Lockstep().refusal("train", **options)
