"""A loss of the whole batch, whose grains see only their own samples."""

import copy

import lockstep
import pytest
import torch
import torch.nn.functional as F
from files import read_hdf5
from layouts import check_one_result
from runner import BUILD, Lockstep, checkpoints, metrics
from torch import nn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Towers(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.image = nn.Sequential(
            nn.Linear(6, 16), nn.GELU(), nn.Dropout(dropout), nn.Linear(16, 5)
        )
        self.words, self.text = nn.Embedding(11, 7), nn.Linear(7, 5)

    def forward(self, image, text):
        a, b = self.image(image), self.text(self.words(text).mean(1))
        return {"a": F.normalize(a), "b": F.normalize(b)}


def clip_loss(a, b, scale):
    logits, places = scale.exp() * a @ b.T, torch.arange(len(a))
    loss = (F.cross_entropy(logits, places) + F.cross_entropy(logits.T, places)) / 2
    return {"loss": loss, "recall": (logits.argmax(1) == places).float().mean()}


class ClipLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.5))

    def forward(self, a, b):
        return clip_loss(a, b, self.scale)


def pairs(count):
    return {"image": torch.randn(count, 6), "text": torch.randint(11, (count, 3))}


def rows_of(data, rows):
    return {name: x[rows] for name, x in data.items()}


def test_256_samples_in_grains_of_8_have_pytorchs_gradient_and_one_hash(tmp_path):
    model, loss, data = Towers(), ClipLoss(), pairs(300)
    lockstep.export(model, rows_of(data, slice(8)), tmp_path / "net.lockstep", batch_loss=loss)
    lockstep.pack(data, tmp_path / "data.h5")
    recipe = {
        "model": tmp_path / "net.lockstep",
        "data": tmp_path / "data.h5",
        "batch": 256,
        "grain": 8,
    }
    expected = loss(**model(**rows_of(data, slice(256))))
    expected["loss"].backward()
    gradients = {name: x.grad for name, x in model.named_parameters()}
    gradients["batch_loss.scale"] = loss.scale.grad

    programs = [Lockstep()]
    if (BUILD / "lockstep-double").exists():
        gpus = {"CUDA_DOUBLE_GPUS": "0,1,2", "OPENBLAS_NUM_THREADS": "1"}
        programs.append(Lockstep(BUILD / "lockstep-double", gpus))
    trained = recipe | {"steps": 4, "optimizer": "adamw", "lr": 0.01, "val_data": recipe["data"]}
    for i, program in enumerate(programs):
        run = tmp_path / f"step-{i}"
        program.train(run, **recipe, steps=1, momentum=0.9, shuffle=False)
        slots = read_hdf5(checkpoints(run)[-1], "optimizer")
        assert len(slots) == len(gradients)
        for name, gradient in gradients.items():
            got = torch.as_tensor(slots[f"{name}.momentum_buffer"])
            assert (got - gradient).norm() < 1e-4 * gradient.norm(), name
        for name, value in expected.items():
            assert metrics(run, "train")[0][name] == pytest.approx(value.item(), rel=1e-5)
        _, log = check_one_result(program, tmp_path / f"layouts-{i}", trained)

    # Validation takes batches of the run's size.
    lockstep.load(copy.deepcopy(model), tmp_path / f"layouts-{i}/spread")
    lockstep.load(model, tmp_path / f"layouts-{i}/spread", batch_loss=loss)
    first, last = (
        loss(**model(**rows_of(data, x)))["loss"].item() for x in (slice(256), slice(256, 300))
    )
    assert log[-1]["loss"] == pytest.approx((256 * first + 44 * last) / 300, rel=1e-5)
    Lockstep()("predict", run, data=recipe["data"], out=tmp_path / "out.h5")
    assert read_hdf5(tmp_path / "out.h5", "output").shape == (300, 5)

    for precision in ("bf16", "fp16"):
        half = trained | {"precision": precision, "loss_scale": 1 if precision == "fp16" else None}
        assert check_one_result(Lockstep(), tmp_path / precision, half)[1][-1][
            "loss"
        ] == pytest.approx(log[-1]["loss"], rel=0.01)
    large = {"data": "synthetic", "synthetic_samples": 5000, "batch": 5000}
    assert "max_batch=5000" in Lockstep().refusal("train", out=tmp_path / "large", **recipe | large)


class OwnTemperature(Towers):
    """As open_clip's model, it returns a scalar beside the embeddings."""

    def __init__(self):
        super().__init__(dropout=0.3)
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, image, text):
        return super().forward(image, text) | {"scale": self.scale}


class Labelled(nn.Linear):
    def forward(self, x, label):
        return {"z": F.normalize(super().forward(x)), "label": label, "unused": x.sum(1)}


def test_check_takes_dropout_and_a_shared_output():
    assert lockstep.check(OwnTemperature(), pairs(9), batch_loss=clip_loss).error < 1e-4


def test_check_takes_labels_and_a_parameter_of_a_closure():
    temperature = nn.Parameter(torch.tensor(0.5))

    def supervised(z, label, unused):
        others = ~torch.eye(len(z), dtype=torch.bool)
        log_p = (z @ z.T / temperature).masked_fill(~others, -1e4).log_softmax(1)
        alike = (label[:, None] == label) & others
        return -(log_p * alike).sum() / alike.sum().clamp(min=1)

    batch = {"x": torch.randn(9, 4), "label": torch.arange(9) % 3}
    result = lockstep.check(Labelled(4, 3), batch, batch_loss=supervised)
    assert result.error < 1e-4 and "batch_loss.temperature" in result.errors


class Reduced(Towers):
    def forward(self, image, text):
        return super().forward(image, text) | {"scale": image.mean()}


class Normed(nn.BatchNorm1d):
    def forward(self, a, b):
        return (super().forward(a) * b).mean()


@pytest.mark.parametrize(
    "model, loss, message",
    [
        (Reduced, clip_loss, "has no row for each sample"),
        (Towers, Normed(5), "track_running_stats=False"),
        (Towers, lambda a, b: (F.dropout(a) * b).mean(), "draws random numbers"),
        (Towers, lambda a, b: (a @ b.T).flatten().mean(), "Give max_batch="),
    ],
)
def test_what_the_two_passes_cannot_keep_is_refused(tmp_path, model, loss, message):
    with pytest.raises(lockstep.ExportError, match=message):
        lockstep.export(model(), pairs(3), tmp_path / "net.lockstep", batch_loss=loss)
