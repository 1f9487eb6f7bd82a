"""Modules and losses that ONNX holds badly: they train as in PyTorch, or are refused."""

import copy
import random
from pathlib import Path

import lockstep_onnx
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runner import Lockstep, metrics
from safetensors.torch import load_file
from torch import nn

lockstep = Lockstep()
X = torch.linspace(-2, 2, 32).sin().view(8, 4)
RANDOM = np.random.default_rng(0)
LABELS = torch.tensor([0, 1] * 4)


class Custom(nn.Module):
    """`function(self, x)`, with a linear layer `fc` and these buffers and layers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.fc = nn.Linear(4, 2)
        for name, part in parts.items():
            if isinstance(part, nn.Module):
                self.add_module(name, part)
            else:
                self.register_buffer(name, part.clone(), persistent=name != "passing")

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def recipe(model, x, y, loss=None):
    """One step of rate 1 on all the samples."""
    own = {"loss": loss, "targets": y} if loss else {}
    lockstep_onnx.export(model, x, "net.onnx", **own)
    np.savez("data.npz", x=x, y=y)
    files = {"model": "net.onnx", "data": "data.npz", "out": "run"}
    step = {"batch": len(x), "grain": len(x), "lr": 1, "steps": 1, "threads": 1}
    return files | step | {"loss": "output" if loss else None}


def check_step(model, x, y, loss, reference=None, **options):
    """Against float64, where a sigmoid of 18 is still below 1."""
    lockstep("train", **recipe(model, x, y, loss) | options)
    lockstep("export", "run", out="end.safetensors")
    end = load_file("end.safetensors")
    x, y = (t.double() if t.is_floating_point() else t for t in (x, y))
    expected = (reference or loss)(model.double()(x), y).mean()
    expected.backward()
    assert metrics("run", "train")[0]["loss"] == pytest.approx(expected.item(), 1e-4)
    for name, start in model.named_parameters():
        torch.testing.assert_close(start - end[name], start.grad, rtol=1e-4, atol=2e-5)


def bce(p, t):
    return F.binary_cross_entropy(p, t, reduction="none")


def cross_entropy(output, labels):
    return F.cross_entropy(output, labels, reduction="none")


def one_logit(output, labels):
    return F.binary_cross_entropy_with_logits(output[:, 0], labels.float(), reduction="none")


@pytest.mark.parametrize(
    ("loss", "biases"),
    [
        (nn.BCEWithLogitsLoss(reduction="none"), (18, -95)),
        (lambda o, t: bce(o.sigmoid(), t), (19, -20)),
        (lambda o, t: bce(o.sigmoid()[:, 1], t[:, 1]), (-3, 19)),
        (lambda o, t: -t * F.logsigmoid(o), (18, -120)),
        (lambda o, t: -t * o.softmax(1).log(), (60, -60)),
        (lambda o, t: -t[:, 0] * o.t().softmax(0)[1].log(), (60, -60)),
    ],
)
def test_logarithms_of_confident_probabilities_stay_finite(loss, biases):
    model = nn.Linear(4, 2)
    model.bias.data = torch.tensor(biases).float()
    check_step(model, X, F.one_hot(LABELS).float(), loss)


def test_a_query_whose_keys_are_all_masked_has_the_right_gradient():
    def attend(self, x):
        keep = (x[:, :, 0] > -0.5).to(x.dtype)
        mask = (1 - keep[:, :, None] * keep[:, None, :]) * -1e9
        scores = self.q(x) @ self.k(x).transpose(1, 2) * 0.5
        # The mask swallows the scores in float32, so the reference must add them there too.
        scores = (scores.float() + mask.float()).to(x.dtype)
        return self.fc((scores.softmax(-1) @ self.v(x)).mean(1))

    model = Custom(attend, **{name: nn.Linear(4, 4) for name in "qkv"})
    check_step(model, torch.randn(8, 19, 4), LABELS, cross_entropy)
    assert "attention_grad" in lockstep("bench", "run/recipe.ini", seconds=0.01).stdout


@pytest.mark.parametrize(
    ("function", "precision"),
    [
        (lambda self, x: 4 * F.normalize(self.fc(x)), "fp16"),
        (lambda self, x: (h := self.fc(x)) * h.pow(2).mean(1, keepdim=True).rsqrt(), "fp16"),
        (lambda self, x: torch.cat([self.fc(x), x + 1e6], 1)[:, 2:] - 1e6, "bf16"),
    ],
    ids=["length", "root mean square", "concatenation"],
)
def test_half_precision_keeps_squares_and_joined_fp32_values_wide(function, precision):
    model, x = Custom(function), X * 3000
    lockstep("train", precision=precision, **recipe(model, x, LABELS, cross_entropy))
    expected = cross_entropy(model(x), LABELS).mean().item()
    assert metrics("run", "train")[0]["loss"] == pytest.approx(expected, 0.01)


@pytest.mark.parametrize("padding", [0, -1])
def test_the_padding_row_of_a_functional_embedding_is_not_trained(padding):
    def embed(self, x):
        return self.fc(F.embedding(x, self.table.weight, padding).mean(1))

    model = Custom(embed, table=nn.Embedding(3, 4))
    ids = torch.randint(3, (8, 5))
    check_step(model, ids, LABELS, cross_entropy)


def test_a_long_running_sum_of_constants_is_folded():
    def with_positions(self, x):
        return self.fc((x * torch.ones_like(x).cumsum(1) / 5000)[:, -4:])

    check_step(Custom(with_positions), torch.randn(32, 5000), LABELS.repeat(4), cross_entropy)


def moves_data(self, x):
    self.centre.data.add_(x.mean(0))
    return self.fc(x - self.centre)


def moves_a_passing_buffer(self, x):
    self.passing.add_(x.mean(0))
    return self.fc(x - self.passing)


def normalises(self, x):
    return self.fc(F.batch_norm(x, self.centre, self.spread, training=True))


# These two change no value until training has made the weights large.
def clamps_data(self, x):
    self.fc.weight.data.clamp_(-9, 9)
    return self.fc(x)


def replaces_data(self, x):
    self.fc.weight.data = self.fc.weight.data.renorm(2, 0, 9)
    return self.fc(x)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (moves_data, "centre"),
        (moves_a_passing_buffer, "passing"),
        (normalises, "centre"),
        (clamps_data, "fc.weight"),
        (replaces_data, "fc.weight"),
    ],
)
def test_a_forward_pass_that_changes_state_is_refused_and_leaves_the_module(function, name):
    model = Custom(function, centre=torch.zeros(4), spread=torch.ones(4), passing=torch.zeros(4))
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=f"the forward pass changes {name},"):
        lockstep_onnx.export(model, X, "net.onnx")
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert not model.passing.any()


def test_reading_data_is_no_change():
    model = Custom(lambda self, x: self.fc(x - self.centre.data), centre=torch.ones(4))
    check_step(model, X, LABELS, cross_entropy)


class OwnNorm(nn.BatchNorm1d):
    def forward(self, x):
        if self.training:
            return super().forward(x)
        return (x - self.running_mean) / self.running_var.sqrt() * self.weight + self.bias


def test_a_norm_that_reads_its_statistics_itself_is_refused_unless_in_eval_mode():
    model = nn.Sequential(OwnNorm(4), nn.Linear(4, 2))
    message = lockstep.refusal("train", **recipe(model, X, LABELS))
    assert "reads the running statistic 0.running_mean" in message
    model[0].eval()
    check_step(model, X, LABELS, cross_entropy)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_an_integer_input_gets_bytes_unscaled(dtype):
    model = Custom(lambda self, x: self.fc(x.to(self.fc.weight.dtype) / 255))
    check_step(model, torch.randint(256, (8, 4), dtype=dtype), LABELS, cross_entropy)


def scatters(self, x):
    h = self.fc(x)
    return h.cos().scatter_add(1, (x[:, :2] > 0).long(), h.sin())


def adds_at_indices(self, x):
    h = self.fc(x)
    return h.index_add(1, torch.tensor([1, 1, 0, 1]), x * h[:, :1])


@pytest.mark.parametrize("function", [scatters, adds_at_indices])
def test_sines_and_indexed_sums_have_the_right_gradient(function):
    check_step(Custom(function), X, LABELS, cross_entropy)


@pytest.mark.parametrize("ignored", [-100, 2])
def test_an_own_loss_leaves_ignored_positions_out_of_its_mean(ignored):
    model, x, y = nn.Conv1d(2, 4, 1), torch.randn(8, 2, 5), torch.randint(4, (8, 5))
    y[:3, 1:] = ignored
    each = nn.CrossEntropyLoss(ignore_index=ignored, reduction="none")
    check_step(model, x, y, each, reference=nn.CrossEntropyLoss(ignore_index=ignored), grain=3)


def test_class_weights_are_refused_with_another_spelling():
    weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 3]), reduction="none")
    options = recipe(nn.Linear(4, 2), X, LABELS, weighted)
    assert "weight[targets]" in lockstep.refusal("train", **options)


def scales_without_gradient(self, x):
    with torch.no_grad():
        size = self.fc.weight.norm() + self.fc(x).abs().sum(1, keepdim=True)
    return self.fc(x) / size


def scales_in_inference_mode(self, x):
    with torch.inference_mode():
        size = self.fc(x).exp()
    return self.fc(x) * size.clone()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x, limit):
        context.save_for_backward(x)
        context.limit = limit
        return x * x

    @staticmethod
    def backward(context, gradient):
        return (2 * gradient * context.saved_tensors[0]).clamp(-context.limit, context.limit), None


@pytest.mark.parametrize(
    "function",
    [
        scales_without_gradient,
        scales_in_inference_mode,
        lambda self, x: Square.apply(self.fc(x), torch.inf),
        lambda self, x: self.fc(x.view(len(x), 2, 2).flip(1).flatten(1)),
    ],
    ids=["no_grad", "inference_mode", "true backward", "len"],
)
def test_what_a_plain_export_would_change_is_kept(function):
    check_step(Custom(function), X, LABELS, cross_entropy, grain=5)


def test_an_eval_that_merges_weights_leaves_the_export_as_it_is():
    class Merging(nn.Linear):
        def train(self, mode=True):
            if mode != self.training:
                self.weight.data.mul_(0.5 if mode else 2)
            return super().train(mode)

        def forward(self, x):
            return super().forward(2 * x if self.training else x)

    check_step(Merging(4, 2), X, LABELS, cross_entropy)


def test_a_forward_hook_is_kept():
    model = nn.Linear(4, 2)
    model.register_forward_hook(lambda layer, inputs, output: output.sin())
    check_step(model, X, LABELS, cross_entropy)


def hooks_a_tensor(self, x):
    h = self.fc(x)
    h.register_hook(lambda gradient: gradient.clamp(-9, 9))
    return h


def rounds_behind_autograd(self, x):
    h = self.fc(x)
    with torch.no_grad():
        h.mul_(3)
    return h


def warms_up(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return self.fc(x if self.calls < 1000 else -x)


def remembers(self, x):
    self.last = x + getattr(self, "last", 0)
    return self.fc(self.last)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (hooks_a_tensor, "has a hook"),
        (lambda self, x: self.fc(x).detach_() + self.fc(x), "detach_"),
        (lambda self, x: Square.apply(self.fc(x), 50), "changes the gradient of fc"),
        (rounds_behind_autograd, "changes the gradient of fc"),
        (lambda self, x: self.fc(x if random.random() > 1e-9 else -x), "Python's random"),
        (lambda self, x: self.fc(x + np.random.normal()), "NumPy's random"),
        (lambda self, x: self.fc(x + RANDOM.normal()), "two forward passes"),
        (lambda self, x: self.fc(x + torch.randn_like(x)), "draws random numbers"),
        (warms_up, "changes calls"),
        (remembers, "two forward passes"),
        (lambda self, x: self.fc(x) * (1 if self.training else 2), "self.training"),
        (lambda self, x: self.fc(F.feature_alpha_dropout(x, 0.1, self.training)), "AlphaDropout"),
        (lambda self, x: self.fc(F.dropout(x)), "in eval mode too"),
        (lambda self, x: self.fc(x * float(x.shape[0])), "fixes the batch size"),
        (lambda self, x: self.fc(x if x.shape[0] < 100 else -x), "branches on it"),
        (lambda self, x: self.fc(x if len(x) > 1 else -x), "batch size of 1"),
    ],
)
def test_what_one_forward_pass_cannot_hold_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        lockstep_onnx.export(Custom(function), X, "net.onnx")
    assert not Path("net.onnx").exists()


def test_a_layer_that_starts_at_zero_hides_no_branch_and_is_exported_as_it_is():
    head = nn.Linear(4, 2, bias=False)
    nn.init.zeros_(head.weight)
    model = Custom(lambda self, x: self.fc(x) + self.head(x) * self.training, head=head)
    with pytest.raises(ValueError, match="in eval mode"):
        lockstep_onnx.export(model, X, "net.onnx")
    check_step(head, X, LABELS, cross_entropy)


@pytest.mark.parametrize(
    "register",
    [
        lambda model: model.bias.register_hook,
        lambda model: model.bias.register_post_accumulate_grad_hook,
        lambda model: model.register_full_backward_hook,
        lambda model: model.register_full_backward_pre_hook,
    ],
)
def test_a_hook_on_a_gradient_is_refused(register):
    model = nn.Linear(4, 2)
    register(model)(lambda *_: None)
    with pytest.raises(ValueError, match="has a hook"):
        lockstep_onnx.export(model, X, "net.onnx")


def test_a_module_that_reorders_samples_needs_a_chosen_grain():
    model = Custom(lambda self, x: self.fc(x - x.flip(0)))
    options = recipe(model, X.repeat(5, 1), LABELS.repeat(5)) | {"grain": None}
    assert "--grain 40" in lockstep.refusal("train", **options)


def test_several_inputs_are_named_by_a_dict():
    class Gated(nn.Linear):
        def forward(self, x, gate):
            return super().forward(x) * gate

    model, inputs = Gated(4, 2), {"x": X, "gate": torch.rand(8, 2)}
    lockstep_onnx.export(model, inputs, "net.onnx", loss=cross_entropy, targets=LABELS)
    np.savez("data.npz", **inputs, y=LABELS)
    lockstep("train", model="net.onnx", data="data.npz", loss="output", batch=8, out="run")
    expected = F.cross_entropy(model(**inputs), LABELS).item()
    assert metrics("run", "train")[0]["loss"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("width", "loss", "header"),
    [
        (1, one_logit, "row,output_0"),
        (2, cross_entropy, 'row,class,"logit_cat","logit_dog"'),
        (3, one_logit, "row,output_0,output_1,output_2"),
    ],
)
def test_only_a_score_for_each_class_gets_names_and_an_accuracy(width, loss, header):
    options = recipe(nn.Linear(4, width), X, LABELS, loss) | {"data": "pets.csv"}
    Path("pets.csv").write_text("a,b,c,d,label\n" + "1,2,3,4,cat\n4,3,2,1,dog\n" * 4)
    assert ("no accuracy" in lockstep("train", **options).stderr) == (width == 3)
    lockstep("predict", "run", data="pets.csv", out="out.csv")
    assert Path("out.csv").read_text().splitlines()[0] == header
    assert ("accuracy" in lockstep("eval", "run", data="pets.csv").stdout) == (width == 2)


def test_classes_that_the_labels_lack_can_be_stated():
    options = recipe(nn.Linear(4, 3), X, LABELS, cross_entropy)
    lockstep("train", **options, classes=3)
    assert "accuracy" in lockstep("eval", "run", data="data.npz").stdout


def test_counts_need_float_targets_in_the_export_only():
    def poisson(output, counts):
        return output[:, 0].exp() - counts * output[:, 0]

    counts = torch.arange(8)
    options = recipe(nn.Linear(4, 1), X, counts, poisson)
    assert "export with float targets" in lockstep("train", **options).stderr

    options = recipe(nn.Linear(4, 1), X, counts.float(), poisson) | {"out": "floats"}
    np.savez("data.npz", x=X, y=counts)
    np.savez("more.npz", x=X, y=counts + 3)
    assert "warning" not in lockstep("train", **options).stderr
    lockstep("eval", "floats", data="more.npz")


def test_probabilities_as_targets_are_refused_with_another_spelling():
    options = recipe(nn.Linear(4, 2), X, torch.rand(8, 2), cross_entropy)
    assert "log_softmax" in lockstep.refusal("train", **options)


def stretched(x):
    return F.interpolate(x[:, None, None], scale_factor=(1, 2), mode="bilinear")[:, 0, 0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (stretched, "at most 16,"),
        (lambda x: x.cumsum(1), "the limit is 4,096"),
    ],
)
def test_an_axis_that_is_too_long_is_refused_with_the_limit(function, message):
    model = Custom(lambda self, x: self.fc(function(x)[:, :4]))
    options = recipe(model, torch.randn(8, 5000), LABELS)
    assert message in lockstep.refusal("train", **options)


def test_a_buffer_that_could_not_be_exported_is_refused_before_training():
    model = Custom(lambda self, x: self.fc(x), version=torch.zeros(1, dtype=torch.int16))
    message = lockstep.refusal("train", **recipe(model, X, LABELS))
    assert "'version'" in message and "int64" in message
