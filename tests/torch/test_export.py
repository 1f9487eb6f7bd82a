"""What lockstep.export() writes, and what it refuses. The files are read and run in PyTorch."""

import copy
import inspect
import json
import math
import random
import time

import lockstep
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lockstep import capturing
from lockstep.errors import ExportError
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn


class Net(nn.Module):
    """A linear layer, with `step(self, h, y)` from its output to the loss."""

    def __init__(self, step, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(3, 2, bias=False)
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, y):
        return self.step(self, self.layer(x), y)


def batch_of(rows):
    generator = torch.Generator().manual_seed(rows)
    return {name: torch.rand(rows, n, generator=generator) for name, n in (("x", 3), ("y", 2))}


class File:
    def __init__(self, path):
        self.description = json.loads(safe_open(path, "pt").metadata()["lockstep"])
        self.tensors = load_file(path)
        self.entries = {entry["name"]: entry for entry in self.description["tensors"]}

    def graphs(self, mode):
        return [graph for graph in self.description["graphs"] if graph["mode"] == mode]

    def run(self, mode, batch):
        """Raises RuntimeError with the message of an assertion that fails."""
        rows = len(next(iter(batch.values())))
        (graph,) = (one for one in self.graphs(mode) if one["rows"][0] <= rows <= one["rows"][1])
        results = []
        read = {
            "node": lambda at: results[at[0]][at[1]],
            "field": batch.__getitem__,
            "tensor": self.tensors.__getitem__,
            "seed": lambda _: torch.ones(()),
            "rows": lambda terms: terms[0] * rows + terms[1],
        }

        def value(item):
            if isinstance(item, dict):
                ((kind, content),) = item.items()
                return read[kind](content)
            return list(map(value, item)) if isinstance(item, list) else item

        for node in graph["nodes"]:
            *space, name, overload = node["op"].split(".")
            op = getattr(getattr(getattr(torch.ops, "".join(space) or "aten"), name), overload)
            named = dict(
                zip((x.name for x in op._schema.arguments), value(node["args"]), strict=True)
            )
            named |= {k: getattr(torch, x) for k, x in named.items() if k.endswith("dtype") and x}
            result = op(**named) if name != "view" else named["self"].reshape(named["size"])
            results.append(result if isinstance(result, tuple | list) else [result])
        sections = ("loss", "metrics", "gradients", "writes", "watched", "outputs")
        return {key: {name: value(x) for name, x in graph.get(key, [])} for key in sections}


@pytest.fixture
def export(tmp_path):
    def exported(model, batch=None, **options):
        path = tmp_path / "net.lockstep"
        lockstep.export(model, batch_of(2) if batch is None else batch, path, **options)
        return File(path)

    return exported


def assert_step_is_right(file, model, batch):
    model.zero_grad()
    loss = model(**batch)
    loss.backward()
    got = file.run("train", batch)
    torch.testing.assert_close(got["loss"]["loss"], loss.detach())
    expected = {name: value.grad for name, value in model.named_parameters()}
    torch.testing.assert_close(got["gradients"], expected)


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    (offset,) = (i for i, line in enumerate(lines) if "# here" in line)
    return f"test_export.py:{first + offset}"


def test_one_graph_serves_sizes_that_were_not_traced(export):
    model = Net(lambda self, h, y: F.mse_loss(h, y) + h.sum() * (0.3 / len(h)))
    file = export(model, grain=50)
    assert file.description["grain"] == 50
    assert len(file.graphs("train")) <= 2
    for rows in (1, 7, 49):
        assert_step_is_right(file, model, batch_of(rows))


@pytest.mark.filterwarnings("ignore:the model couples")
def test_sizes_that_follow_no_formula_are_each_traced(export):
    model = Net(lambda self, h, y: (h * torch.tensor(len(h) ** 0.5)).mean())
    file = export(model, grain=5)
    for rows in (4, 5):
        assert_step_is_right(file, model, batch_of(rows))


@pytest.mark.filterwarnings("ignore:the model couples")
def test_a_size_that_the_code_names_is_traced(export):
    model = Net(lambda self, h, y: h.mean() if len(h) != self.special else h.sum(), special=4)
    assert_step_is_right(export(model, grain=6), model, batch_of(4))


def test_coupling_that_three_rows_hide(export):
    model = Net(lambda self, h, y: h.sum(1).topk(min(len(h), 4)).values.mean())
    with pytest.warns(UserWarning, match="couples its samples: on 5 rows"):
        export(model, batch_of(5))


def test_a_sum_behind_weights_of_zero_is_seen(export):
    def step(self, h, y):
        return h.mean() + (h * self.gate).square().sum() * 100

    with pytest.raises(ExportError, match="adds a sum over the batch to a mean"):
        export(Net(step, gate=nn.Parameter(torch.zeros(2))))


def test_layers_and_frozen_parts_stay_in_evaluation_mode(export):
    teacher = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(2, affine=False)).eval()
    norm = nn.BatchNorm1d(2, affine=False).eval()
    model = Net(
        lambda self, h, y: (self.norm(h) * self.teacher(y)).mean(), norm=norm, teacher=teacher
    )
    assert_step_is_right(export(model), model, batch_of(2))


def test_a_model_that_takes_a_dict_and_returns_a_tuple(export):
    class Model(nn.Linear):
        def forward(self, batch):
            h = super().forward(batch["x"])
            return h, F.mse_loss(h, batch["lambda"]), {"mean": h.mean()}

    model, batch = Model(3, 2), {"x": batch_of(2)["x"], "lambda": batch_of(2)["y"]}
    file, (h, loss, metrics) = export(model, batch), model(batch)
    got = file.run("evaluate", batch)
    torch.testing.assert_close((got["loss"]["loss"], got["metrics"]), (loss, metrics))
    torch.testing.assert_close(file.run("predict", batch)["outputs"], {"output_0": h})


def test_activations_of_a_selection_and_a_weight_norm(export):
    def step(self, h, y):
        z = self.normed(h)[y[:, 0] > 0]
        return (F.silu(z) + F.mish(z)).sum()

    model = Net(step, normed=nn.utils.parametrizations.weight_norm(nn.Linear(2, 3)))
    assert_step_is_right(export(model), model, batch_of(2))


def test_a_plain_classifier_needs_no_wrapper_and_is_left_as_it_was(export, capfd):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Linear(4, 3))
    model[3].bias.requires_grad_(False)
    model[0].weight.grad = torch.ones(4, 3)
    model.eval()
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    x, y = batch_of(3)["x"], torch.tensor([0, 2, -100])
    with torch.no_grad(), pytest.warns(UserWarning, match="couples its samples") as caught:
        file = export(torch.compile(model), x.numpy(), loss=F.cross_entropy, targets=y.numpy())
    assert len([one for one in caught if one.category is UserWarning]) == 1
    assert capfd.readouterr() == ("", "")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(module.training for module in model.modules())
    assert model[0].weight.grad.equal(torch.ones(4, 3)) and model[0].bias.grad is None
    assert torch.get_rng_state().equal(generator)

    assert [field["name"] for field in file.description["fields"]] == ["x", "y"]
    roles = {name: entry["role"] for name, entry in file.entries.items()}
    assert roles == dict.fromkeys(before, "parameter") | {
        "1.running_mean": "buffer",
        "1.running_var": "buffer",
        "1.num_batches_tracked": "counter",
        "3.bias": "frozen",
    }
    assert [name[0] for name in roles] == [*"00111133", "1"]
    one_row = file.run("train", {"x": x[:1], "y": y[:1]})
    expected = F.cross_entropy(model[3](model[1].bias.relu()[None]), y[:1])
    torch.testing.assert_close(one_row["loss"]["loss"], expected, rtol=0, atol=1e-4)
    assert list(one_row["watched"]) == ["0", "3"] and not one_row["writes"]
    modules = {node["op"]: node["module"] for node in file.graphs("train")[-1]["nodes"]}
    assert modules["native_batch_norm_backward.default"] == "1"
    scores = model(x)
    torch.testing.assert_close(file.run("predict", {"x": x})["outputs"], {"prediction": scores})
    labels = torch.stack([scores[0].argmax(), scores[1].argmin(), y[2]])
    assert file.run("evaluate", {"x": x, "y": labels})["metrics"] == {"accuracy": 0.5}


def test_tensors_of_every_kind(export):
    def step(self, h, y):
        if self.training:
            self.calls += 1
            h = h.to("cuda")
            self.layer.weight.data.clamp_(-0.1, 0.1)
        h = h * self.scale + self.shift + self.listed[0].sum()
        return self.lazy(h).mean() + self.twin.weight.mean()

    model = Net(step, scale=torch.tensor([2.0, 3.0]), twin=nn.Linear(3, 2), lazy=nn.LazyLinear(1))
    model.twin.weight = model.layer.weight
    model.listed = [model.layer.weight]
    model.register_buffer("calls", torch.tensor(4))
    model.register_buffer("shift", torch.ones(2), persistent=False)
    weight = model.layer.weight.detach().clone()
    file = export(model)
    assert model.layer.weight.equal(weight) and model.calls == 4 and model.layer.weight.grad is None
    assert {name: entry["role"] for name, entry in file.entries.items()} == {
        **dict.fromkeys(["layer.weight", "lazy.weight", "lazy.bias"], "parameter"),
        **dict.fromkeys(["constant/0", "constant/shift"], "constant"),
        "calls": "buffer",
        "twin.bias": "frozen",
    }
    assert file.entries["layer.weight"]["aliases"] == ["twin.weight"]
    got = file.run("train", batch_of(2))
    expected = {"calls": torch.tensor(5), "layer.weight": weight.clamp(-0.1, 0.1)}
    torch.testing.assert_close(got["writes"], expected)
    slope = (
        1 / 6
        + model.lazy.weight.sum()
        + model.lazy.weight.T * model.scale[:, None] * batch_of(2)["x"].mean(0)
    )
    torch.testing.assert_close(got["gradients"]["layer.weight"], slope)
    file.tensors["calls"].fill_(2**24 - 1)
    with pytest.raises(RuntimeError, match="calls stays below 2"):
        file.run("train", batch_of(2))


def test_checks_become_assertions_and_a_prediction_needs_no_target(export):
    def step(self, h, y):
        assert y.max().item() < 5  # here
        errors = (h - y).square().sum(1)
        score = h[:, :1].squeeze()
        loss = F.binary_cross_entropy_with_logits(score, y[:, 0])
        return {"loss": loss, "errors": errors, "weight": self.layer.weight, "logits": score}

    model, batch = Net(step), batch_of(1)
    file = export(model)
    with pytest.raises(RuntimeError, match=marked_line(step)):
        file.run("train", batch | {"y": batch["y"] + 5})
    got = file.run("predict", {"x": batch["x"]})["outputs"]
    torch.testing.assert_close(got, {"logits": model.layer(batch["x"])[:, 0]})


@pytest.mark.filterwarnings("ignore:the model couples")
def test_values_that_are_only_logged_or_stored(export, capfd):
    def step(self, h, y):
        loss = h.mean() / y.max().item()
        self.last_output = h.detach()
        if self.training:
            self.history.append(math.exp(loss.item()))
            if loss > 100:
                print("large")
        return loss

    model = Net(step, history=[])
    file = export(model, grain=1)
    assert model.history == [] and not hasattr(model, "last_output")
    assert capfd.readouterr() == ("", "")
    weights = model.layer.weight.detach().mean(0, True)
    x = 200 * weights / weights.square().sum()  # the loss is 200
    assert_step_is_right(file, model, {"x": x, "y": torch.ones(1, 2)})


NOISE = np.random.default_rng(0)
STEPS = 0


def rare_python_draw(self, h, y):
    if random.random() < 1e-9:  # here
        h = 2 * h
    return h.mean()


def numpy_draw(self, h, y):
    return h.mean() * NOISE.random()  # here


def own_generator(self, h, y):
    return (h * torch.rand(h.shape, generator=torch.Generator())).mean()  # here


def clock(self, h, y):
    return h.mean() * (time.perf_counter_ns() % 1009)  # here


def counter(self, h, y):
    self.count += 1  # here
    return h.mean() * (2 if self.count > 1000 else 1)


def global_counter(self, h, y):
    global STEPS
    STEPS += 1  # here
    return h.mean()


def carried_tensor(self, h, y):
    self.centre = 0.99999 * self.centre + 1e-5 * h.detach().mean()  # here
    return (h - self.centre).square().mean()


def unregistered_write(self, h, y):
    self.centre.add_(h.detach().mean())  # here
    return h.mean()


def branch(self, h, y):
    if h.max() > 100:  # here
        h = h.clamp(max=100)
    return h.mean()


def branch_on_two(self, h, y):
    if h.max() > 100 and y.max() > 100:  # here
        h = h.clamp(max=100)
    return h.mean()


def branch_on_number(self, h, y):
    if math.isnan(y.sum().item()):  # here
        h = 0 * h
    return h.mean()


def item(self, h, y):
    return h.mean() / math.sqrt(y.max().item())  # here


def through_numpy(self, h, y):
    return (h * torch.from_numpy(np.sin(y.numpy()))).mean()  # here


def length_of_selection(self, h, y):
    return h.mean() if len(h[y > 0]) else h.sum()  # here


def empty_selection(self, h, y):
    return h.mean() if h[y > 0].shape[0] > 0 else h.sum()  # here


def packed(self, h, y):
    return nn.utils.rnn.pack_padded_sequence(h, [1] * len(h), True).data.mean()  # here


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (rare_python_draw, "draws from Python's random"),
        (numpy_draw, "draws from NOISE"),
        (own_generator, "torch.Generator"),
        (clock, "differs from step to step"),
        (counter, "each step changes model.count"),
        (global_counter, "each step changes STEPS"),
        (carried_tensor, "leaves a value in model.centre"),
        (unregistered_write, "changes model.centre"),
        (branch, "branches"),
        (branch_on_two, "branches"),
        (branch_on_number, "into Python"),
        (item, "into Python"),
        (through_numpy, "into Python"),
        (length_of_selection, "size that depends on the data"),
        (empty_selection, "size that depends on the data"),
        (packed, "packed sequence"),
    ],
)
def test_refusals_name_the_line(export, tmp_path, step, words):
    model = Net(step, count=0, centre=torch.zeros(()))
    draws = random.getstate(), NOISE.bit_generator.state
    with pytest.raises(ExportError, match=f"{marked_line(step)}: .*{words}"):
        export(model)
    assert (model.count, model.centre, STEPS) == (0, 0, 0)
    assert draws == (random.getstate(), NOISE.bit_generator.state)
    assert not list(tmp_path.iterdir())


def test_a_graph_that_differs_from_eager_pytorch_is_refused(export):
    def step(self, h, y):
        is_traced = type(h) is not torch.Tensor
        return (h.detach() + (h - h.detach()) * (1.01 if is_traced else 1)).mean()

    with pytest.raises(ExportError, match="the gradient of layer.weight .* differs"):
        export(Net(step))


def test_all_unsupported_ops_are_named_at_once(export, monkeypatch):
    def step(self, h, y):
        return (h.sin() if self.training else h.tanh()).mean()  # here

    monkeypatch.setattr(capturing, "SUPPORTED_OPS", frozenset({"mm", "mean.default"}))
    with pytest.raises(ExportError) as caught:
        export(Net(step))
    for op in ("sin", "cos", "tanh"):
        assert f"{marked_line(step)}: {op}.default" in str(caught.value)
    assert "mm." not in str(caught.value) and "mean." not in str(caught.value)


def test_wrong_arguments(export, tmp_path, monkeypatch):
    model = Net(lambda self, h, y: h)
    with pytest.raises(ExportError, match="must end in .lockstep"):
        lockstep.export(model, batch_of(2), tmp_path / "net.pt")
    with pytest.raises(ExportError, match=r"returns a tensor of shape \[2, 2\].*loss=f"):
        export(model)
    with pytest.raises(ExportError, match="rows are {'x': 2, 'y': 3}"):
        export(model, batch_of(2) | {"y": torch.ones(3)})
    with pytest.raises(ExportError, match="both loss= and targets="):
        export(model, loss=F.mse_loss)
    with pytest.raises(ExportError, match="do not fit the arguments .* 'index'"):
        export(model, batch_of(2) | {"index": torch.arange(2)})
    with pytest.raises(ExportError, match="returns a tuple"):
        export(Net(lambda self, h, y: (h.mean(), h.std())))
    with pytest.raises(ExportError, match="grain=0"):
        export(model, grain=0)
    with pytest.raises(ExportError, match="norm has momentum=None"):
        export(Net(None, norm=nn.BatchNorm1d(2, momentum=None)))
    with pytest.raises(ExportError, match="fails on a batch of 2"):
        export(Net(lambda self, h, y: h.view(4, 2).mean()), batch_of(4))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        export(model, batch_of(3) | {"x": torch.ones(3, 4)})
    monkeypatch.setattr(torch, "__version__", "2.15.0")
    with pytest.warns(UserWarning, match="2.15.0 is untested"), pytest.raises(ExportError):
        export(model)
