"""pack(), load() and check() with real PyTorch."""

import copy
import shutil

import datasets
import h5py
import lockstep
import lockstep_onnx
import numpy as np
import pandas as pd
import peft
import pytest
import torch
import torch.nn.functional as F
from lockstep import gradient_check
from runner import BUILD, ROOT, Lockstep, checkpoints
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

BIG = 2**62 + 1
X = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))
Y = torch.tensor([0, 1, 1, 0, 1, 0])
QUICK = {"program": BUILD / "lockstep", "threads": 1, "device": "cpu"}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def packed(dataset, **options):
    return lockstep.example("out.h5", rows=lockstep.pack(dataset, "out.h5", **options))


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_tensors_and_torch_datasets_are_packed():
    class Stream(IterableDataset):
        def __iter__(self):
            return ({"x": x, "y": y} for x, y in zip(X, Y, strict=True))

    pairs = TensorDataset(X, Y)
    for dataset in (pairs, Stream(), DataLoader(pairs, batch_size=None), {"x": X, "y": Y}):
        assert_equal(packed(dataset), {"x": X, "y": Y})
    narrow = X.bfloat16().requires_grad_()
    assert_equal(packed({"x": narrow})["x"], narrow.detach().float())
    assert_equal(packed({"x": X}, dtypes={"x": torch.float64})["x"], X.double())
    with pytest.raises(ValueError, match="batches, not samples"):
        packed(DataLoader(pairs, batch_size=2))


def test_hugging_face_datasets_and_parquet_keep_their_types():
    frame = pd.DataFrame(
        {
            "id": [BIG, 1],
            "exact": [0.1, 0.2],
            "byte": np.array([1, 255], "u1"),
            "tokens": [np.array([1, 2], "i4"), np.array([3], "i4")],
            "text": ["a", "bc"],
        }
    )
    expected = {name: torch.tensor(frame[name].to_numpy()) for name in ("id", "exact", "byte")}
    expected["tokens"] = torch.tensor([[1, 2], [3, 0]], dtype=torch.int32)
    frame.to_parquet("rows.parquet")
    table = datasets.Dataset.from_pandas(frame)
    arrow_frame = pd.read_parquet("rows.parquet", dtype_backend="pyarrow")
    for dataset in (table, table.to_iterable_dataset(), arrow_frame):
        assert_equal(packed(dataset, drop=["text"]), expected)
    got = packed(table, transform=lambda row: {"exact": row["exact"], "byte": row["byte"] + 1})
    assert_equal(got, {"exact": expected["exact"], "byte": torch.tensor([2, 256])})
    with pytest.raises(ValueError, match="'text' of sample 0 holds text"):
        packed(table)
    with pytest.raises(ValueError, match=r"as dataset\['train'\]"):
        packed(datasets.DatasetDict(train=table))


class Assorted(nn.Module):
    """Has every kind of tensor, each with random values."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.tied.weight = self.first.weight
        self.norm = nn.BatchNorm1d(4)
        self.unused = nn.ParameterDict({"a/b%": torch.randn(2, dtype=torch.complex64)})
        self.register_buffer("order", torch.randperm(4))
        self.register_buffer("is_used", torch.rand(4) < 0.7)
        self.register_buffer("features", torch.randn(4, dtype=torch.float64))
        self.register_buffer("shift", torch.randn(4), persistent=False)

    def forward(self, x, y):
        x = x * self.is_used * self.features.float() + self.shift + self.order
        return F.cross_entropy(self.head(self.tied(self.norm(self.first(x)).tanh())), y)


def all_tensors(model):
    return copy.deepcopy(model.state_dict() | dict(model.named_buffers()))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run of two steps, the module that was exported, and that module's tensors after the run."""
    folder = tmp_path_factory.mktemp("trained")
    torch.manual_seed(1)
    model, data = Assorted(), folder / "data.h5"
    lockstep.pack({"x": X[:4], "y": Y[:4]}, data)
    lockstep.export(model, lockstep.example(data), folder / "net.lockstep")
    options = {"batch": 4, "steps": 2, "lr": 0.1, "checkpoint_every": 1, "val_data": data}
    lockstep.train(folder / "net.lockstep", data, folder / "run", **options, **QUICK)
    reference = copy.deepcopy(model).train()
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        reference(X[:4], Y[:4]).backward()
        optimizer.step()
    return folder / "run", model, all_tensors(reference)


def test_a_new_model_gets_every_tensor_of_the_run(trained):
    run, exported, expected = trained
    model = Assorted()
    assert lockstep.load(model, run) == 2
    torch.testing.assert_close(all_tensors(model), expected, rtol=1e-5, atol=1e-6)
    assert model.tied.weight is model.first.weight

    same = copy.deepcopy(exported)
    assert lockstep.load(same, checkpoints(run)[0]) == 1
    assert_equal(same.features, exported.features)
    with h5py.File(run / "best.h5") as file:
        assert lockstep.load(same, run, best=True) == file.attrs["step"]


def test_wrappers_and_other_types_are_loaded(trained):
    run, _, expected = trained
    model = Assorted()
    head = model.head.half()
    model.head = torch.compile(head, backend="eager")
    lockstep.load(nn.DataParallel(torch.compile(model, backend="eager")), run)
    torch.testing.assert_close(head.weight, expected["head.weight"].half())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m, "head", nn.Linear(4, 3)), r"head.weight has the shape \(3, 4\)"),
        (lambda m: delattr(m, "head"), "head.bias is not in the model"),
        (lambda m: setattr(m, "more", nn.Linear(1, 1)), "more.weight is not in the checkpoint"),
        (lambda m: m.register_buffer("more", torch.ones(1)), "more is not in the checkpoint"),
        (lambda m: setattr(m.tied, "bias", m.first.bias), "are tied, but differ"),
        (lambda m: setattr(m, "features", m.features.long()), "torch.int64, which cannot hold"),
    ],
)
def test_a_mismatch_is_refused_before_anything_changes(trained, change, message):
    model = Assorted()
    change(model)
    before = all_tensors(model)
    with pytest.raises(ValueError, match=message):
        lockstep.load(model, trained[0])
    assert_equal(all_tensors(model), before)


def test_a_damaged_checkpoint_is_refused(trained):
    older, newest = checkpoints(shutil.copytree(trained[0], "run"))
    content = newest.read_bytes()
    for damaged, message in [
        (content[:-1] + bytes([content[-1] ^ 1]), "is damaged"),
        (content[:1000], "truncated"),
        (b"", "not a lockstep checkpoint"),
        (older.read_bytes(), "against its name"),
    ]:
        newest.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{message}.*name it: {older}"):
            lockstep.load(Assorted(), "run")
    shutil.rmtree("run/checkpoints")
    with pytest.raises(FileNotFoundError, match="give best=True"):
        lockstep.load(Assorted(), "run")


def assert_loads_as_exported(model, run):
    Lockstep()("export", run, out="weights.safetensors")
    lockstep.load(model, run)
    assert_equal(dict(model.state_dict()), load_file("weights.safetensors"))


def test_a_built_in_models_run_is_loaded(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/reference")
    import torch_models

    lockstep.train("cnn", "synthetic", "run", hidden=4, synthetic_shape="1x4x4", steps=1, **QUICK)
    assert_loads_as_exported(torch_models.build("cnn", (1, 4, 4), hidden=[4], outputs=10), "run")


def test_an_onnx_run_is_loaded_with_its_constants():
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.same_weight = self.weight
            self.register_buffer("scale", torch.rand(4))

        def forward(self, x):
            return super().forward(x * self.scale)

    lockstep_onnx.export(Scaled(), X, "net.onnx")
    lockstep.pack((X, Y), "data.h5")
    lockstep.train("net.onnx", "data.h5", "run", batch=6, steps=1, **QUICK)
    assert_loads_as_exported(Scaled(), "run")


def test_check_splits_the_batch_and_feeds_pytorch_the_same_draws(capsys):
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 2)).eval()
    result = lockstep.check(model, X[:3], loss=F.cross_entropy, targets=Y[:3], seed=7, **QUICK)
    assert result.error < 1e-5 and result.grain == 2 and len(result.errors) == 4
    assert result.loss == pytest.approx(result.eager_loss, 1e-5)
    assert result.name in capsys.readouterr().out
    assert not model.training and model[0].weight.grad is None


def test_check_keeps_coupled_samples_together_and_accepts_a_zero_gradient():
    model = Assorted()
    before = all_tensors(model)
    result = lockstep.check(model, {"x": X[:4], "y": Y[:4]}, **QUICK)
    assert result.error < 1e-4 and result.grain == 4 and "first.bias" in result.errors
    assert_equal(all_tensors(model), before)


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_check_with_two_selections_whose_count_is_a_divisor(dtype, bound):
    class Selective(nn.Linear):
        def forward(self, x, valid):
            return (super().forward(x)[valid] * x[valid]).sum() / valid.sum()

    torch.manual_seed(0)
    batch = {"x": X[:3].to(dtype), "valid": torch.tensor([True, False, True])}
    assert lockstep.check(Selective(4, 4, dtype=dtype), batch, **QUICK).error < bound


def test_check_finds_a_wrong_gradient_however_small(monkeypatch):
    class Faint(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, 1e-9 * self.bias).square().mean()

    read = gradient_check._read_gradients
    doubled = lambda run: {k: x * (2 if k == "bias" else 1) for k, x in read(run).items()}  # noqa: E731
    monkeypatch.setattr(gradient_check, "_read_gradients", doubled)
    result = lockstep.check(Faint(4, 2), {"x": X[:2]}, **QUICK)
    assert result.name == "bias" and result.error == pytest.approx(1, 1e-4)
    with pytest.raises(TypeError, match="clip_norm"):
        lockstep.check(Faint(4, 2), {"x": X[:2]}, clip_norm=1)


def test_a_peft_run_loads_into_a_model_with_the_same_adapters():
    def tuned():
        config = peft.LoraConfig(r=2, target_modules=["0"], modules_to_save=["2"])
        base = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
        return peft.get_peft_model(base, config)

    lockstep.export(tuned(), X[:2], "net.lockstep", loss=F.cross_entropy, targets=Y[:2])
    lockstep.pack((X, Y), "data.h5")
    lockstep.train("net.lockstep", "data.h5", "run", batch=6, steps=2, lr=0.5, **QUICK)
    model = tuned()
    lockstep.load(model, "run")
    loss = Lockstep().json("eval", "run", data="data.h5")["loss"]
    assert F.cross_entropy(model(X), Y).item() == pytest.approx(loss, 1e-5)
    with pytest.raises(ValueError, match="lora_A.default.weight is not in the model"):
        lockstep.load(model.merge_and_unload(), "run")
