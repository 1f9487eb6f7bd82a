"""Muon, the average, weighted losses and the metrics, against PyTorch and scikit-learn."""

import copy
import shutil

import lockstep
import lockstep_onnx
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from files import read_hdf5, write_hdf5
from layouts import check_one_result
from runner import BUILD, Lockstep, checkpoints, metrics
from sklearn import metrics as sk
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

ROWS = 37
PROGRAMS = [Lockstep()]
if (BUILD / "lockstep-double").exists():
    gpus = {"CUDA_DOUBLE_GPUS": "0,1,2", "OPENBLAS_NUM_THREADS": "1"}
    PROGRAMS.append(Lockstep(BUILD / "lockstep-double", gpus))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp(*widths):
    """With the built-in's names."""
    model = nn.Sequential()
    for i in range(1, len(widths)):
        model.add_module(f"fc{i}", nn.Linear(widths[i - 1], widths[i]))
        model.add_module(f"relu{i}", nn.ReLU() if i + 1 < len(widths) else nn.Identity())
    return model


def change_error(start, got, expected):
    before, after = start.state_dict(), got.state_dict()
    return max(
        float((after[name] - x).norm() / (x - before[name]).norm())
        for name, x in expected.state_dict().items()
    )


def test_muon_and_the_average_of_a_captured_model(tmp_path, monkeypatch):
    start, x, y = mlp(6, 20, 12, 16, 4), torch.randn(ROWS, 6), torch.randint(4, (ROWS,))
    lockstep.export(start, x[:8], tmp_path / "net.lockstep", loss=F.cross_entropy, targets=y[:8])
    lockstep.pack({"x": x, "y": y}, tmp_path / "data.h5")
    options = {"lr": 0.01, "weight_decay": 0.1}
    recipe = {"optimizer": "muon", "ema_decay": 0.6, "batch": ROWS, "steps": 3, **options}
    lockstep.train(
        tmp_path / "net.lockstep", tmp_path / "data.h5", tmp_path / "run", quiet=True, **recipe
    )

    # PyTorch would orthogonalise in bf16, which moves its step by some percent.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    model = copy.deepcopy(start)
    hidden = [model.fc2.weight, model.fc3.weight]
    others = [x for x in model.parameters() if not any(x is matrix for matrix in hidden)]
    muon = torch.optim.Muon(hidden, adjust_lr_fn="match_rms_adamw", **options)
    adamw = torch.optim.AdamW(others, **options)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.6))
    for _ in range(3):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        muon.step(), adamw.step(), average.update_parameters(model)
    for is_raw, expected in ((True, model), (False, average.module)):
        got = copy.deepcopy(start)
        lockstep.load(got, tmp_path / "run", raw_weights=is_raw)
        assert change_error(start, got, expected) < 1e-3


CLASS_WEIGHTS = torch.tensor([0.2, 3.0, 1.0])


def weighted_cross_entropy(smoothing):
    def loss(logits, y, w):
        options = {"label_smoothing": smoothing, "ignore_index": 9, "reduction": "none"}
        terms = F.cross_entropy(logits, y, CLASS_WEIGHTS, **options).reshape(ROWS, -1)
        weights = (CLASS_WEIGHTS[y % 3] * (y != 9)).reshape(ROWS, -1)
        return (w @ terms).sum() / (w @ weights).sum()

    return loss


def weighted_binary(logits, y, w):
    terms = F.binary_cross_entropy_with_logits(
        logits, y, pos_weight=CLASS_WEIGHTS, reduction="none"
    )
    return w @ terms.mean(1) / w.sum()


LABELS = {"class_weights": "0.2,3,1", "void_label": 9}
LOSSES = {
    "classes": (LABELS, weighted_cross_entropy(0)),
    "smoothed": (LABELS | {"label_smoothing": 0.2}, weighted_cross_entropy(0.2)),
    "mask": (LABELS | {"label_smoothing": 0.2}, weighted_cross_entropy(0.2)),
    "binary": ({"loss": "binary-cross-entropy", "pos_weight": "0.2,3,1"}, weighted_binary),
    "values": ({"loss": "mse"}, lambda out, y, w: w @ (out - y).square().mean(1) / w.sum()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_weighted_loss_is_pytorchs(tmp_path, name):
    options, loss = LOSSES[name]
    start, x, w = mlp(5, 8, 3), torch.randn(ROWS, 5), torch.rand(ROWS)
    y = torch.rand(ROWS, 3) if "loss" in options else torch.tensor([0, 1, 2, 9]).repeat(ROWS)[:ROWS]
    recipe = {"hidden": 8}
    if name == "mask":
        start, x = nn.Conv2d(2, 3, 3, padding=1), torch.randn(ROWS, 2, 4, 5)
        y = y[torch.randint(ROWS, (ROWS, 4, 5))]
        lockstep_onnx.export(start, x[:2], tmp_path / "net.onnx")
        recipe = {"model": tmp_path / "net.onnx"}
    data = write_hdf5(tmp_path / "data.h5", x=x.numpy(), y=y.numpy(), w=w.numpy())
    recipe |= options | {"data": data, "sample_weights": "w", "batch": ROWS, "grain": 5, "lr": 1}
    Lockstep().train(tmp_path / "start", **recipe, steps=0)
    lockstep.load(start, tmp_path / "start")
    expected = copy.deepcopy(start)
    value = loss(expected(x), y, w)
    value.backward()
    torch.optim.SGD(expected.parameters(), lr=1).step()
    for i, program in enumerate(PROGRAMS):
        program.train(tmp_path / str(i), **recipe, steps=1, val_data=data)
        got = copy.deepcopy(start)
        lockstep.load(got, tmp_path / str(i))
        assert change_error(start, got, expected) < 1e-5
        losses = [line["loss"] for line in metrics(tmp_path / str(i)) if "loss" in line]
        assert losses == pytest.approx([value.item(), loss(got(x), y, w).item()], rel=1e-5)
    check_one_result(Lockstep(), tmp_path, recipe | {"batch": 16, "steps": 4, "augment": "mixup"})


def class_metrics(scores, y):
    """The classes are on axis 1. Those from 7 on are void."""
    scores, y = np.moveaxis(scores, 1, -1).reshape(-1, 7)[y.ravel() < 7], y[y < 7]
    probabilities = torch.from_numpy(scores).double().softmax(1).numpy()
    return {
        "top5": sk.top_k_accuracy_score(y, scores, k=5),
        "f1": sk.f1_score(y, scores.argmax(1), average="macro"),
        "iou": sk.jaccard_score(y, scores.argmax(1), average="macro"),
        "auc": sk.roc_auc_score(y, probabilities, multi_class="ovr"),
    }


def binary_metrics(scores, y):
    scores, y = scores.squeeze(), y.squeeze()
    return {
        "f1": sk.f1_score(y, scores > 0, average="macro"),
        "iou": sk.jaccard_score(y, scores > 0, average="macro"),
        "auc": sk.roc_auc_score(y, scores),
    }


def value_metrics(scores, y):
    return {"mae": sk.mean_absolute_error(y, scores), "r2": sk.r2_score(y, scores)}


def task(name):
    """The model, its data, its loss, and the reference. Repeated samples give tied scores."""
    x = torch.randn(ROWS, 5).repeat(2, 1)
    if name == "classes":
        return mlp(5, 8, 7), x, torch.arange(2 * ROWS) % 7, F.cross_entropy, class_metrics
    if name == "one-hot":
        y = F.one_hot(torch.arange(2 * ROWS) % 7).float()
        return mlp(5, 8, 7), x, y, F.cross_entropy, lambda a, b: class_metrics(a, b.argmax(1))
    if name == "mask":
        x, y = torch.randn(ROWS, 2, 3, 4), torch.randint(8, (ROWS, 3, 4))
        return nn.Conv2d(2, 7, 1), x, y, nn.CrossEntropyLoss(ignore_index=7), class_metrics
    if name == "values":
        return (
            mlp(5, 8, 3),
            x,
            100 + x[:, :3] * torch.tensor([1, 5, 0.1]),
            F.mse_loss,
            value_metrics,
        )
    y = (torch.rand(2 * ROWS, 1 if name == "binary" else 3) < 0.3).float()
    return mlp(5, 8, y.shape[1]), x, y, F.binary_cross_entropy_with_logits, binary_metrics


@pytest.mark.parametrize("name", ["classes", "one-hot", "mask", "values", "binary", "labels"])
def test_the_metrics_are_scikit_learns(tmp_path, name):
    model, x, y, loss, reference = task(name)
    data = write_hdf5(tmp_path / "data.h5", x=x.numpy(), y=y.numpy())
    lockstep.export(model, x[:5], tmp_path / "net.lockstep", loss=loss, targets=y[:5])
    own = {"hidden": 8, "loss": "mse" if name == "values" else "binary-cross-entropy"}
    if name in ("classes", "one-hot"):
        own = {"hidden": 8}
    elif name == "mask":
        lockstep_onnx.export(model, x[:2], tmp_path / "net.onnx")
        own = {"model": tmp_path / "net.onnx", "void_label": 7}
    for i, recipe in enumerate([own, {"model": tmp_path / "net.lockstep"}]):
        run, out = tmp_path / str(i), tmp_path / "out.h5"
        Lockstep().train(
            run, **recipe, data=data, batch=16, grain=5, steps=5, optimizer="adam", lr=0.05
        )
        Lockstep()("predict", run, data=data, out=out)
        expected = reference(read_hdf5(out, "output"), y.numpy())
        options = {"data": data, "metrics": ",".join(expected)}
        found = [program.json("eval", run, **options) for program in PROGRAMS]
        assert found[0] == Lockstep().json("eval", run, np=3, **options)
        assert {key: found[0][key] for key in expected} == pytest.approx(expected, rel=1e-6)
        assert {key: found[-1][key] for key in expected} == pytest.approx(expected, rel=1e-3)


class NextToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)

    def forward(self, input_ids, labels):
        logits = self.head(self.table(input_ids))
        return {"logits": logits, "loss": F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])}


def test_labels_that_the_model_shifts_get_no_metric_and_frozen_weights_load(tmp_path):
    model, ids = NextToken(), torch.randint(9, (6, 5))
    model.table.requires_grad_(False)
    batch, run = {"input_ids": ids, "labels": ids}, tmp_path / "run"
    lockstep.export(model, batch, tmp_path / "net.lockstep")
    lockstep.pack(batch, tmp_path / "data.h5")
    recipe = {"model": tmp_path / "net.lockstep", "data": tmp_path / "data.h5", "batch": 6}
    recipe["val_data"] = recipe["data"]
    assert "shifts or cuts labels" in Lockstep().refusal("train", out=run, metrics="top5", **recipe)

    Lockstep().train(run, **recipe)
    for is_best in (False, True):
        fresh = NextToken()
        lockstep.load(fresh, run, best=is_best)
        assert torch.equal(fresh.table.weight, model.table.weight)
    (tmp_path / "a/b").mkdir(parents=True)
    with pytest.raises(ValueError, match="copy frozen-"):
        lockstep.load(fresh, shutil.copy(checkpoints(run)[-1], tmp_path / "a/b"))
