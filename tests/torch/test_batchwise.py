"""The prepared graphs of unequal grains must give eager PyTorch's result for the whole batch."""

import math

import pytest
import torch
import torch.nn.functional as F
from lockstep.batchwise import analyse
from lockstep.errors import ExportError
from lockstep.grains import combined, run_grains
from lockstep.own_ops import philox
from lockstep.passes import prepare_all
from lockstep.randomness import drawing, own_draws
from lockstep.tracing import state_of, trace_step
from torch import nn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    """Its loss is function(self, h, y, mask), with h of the shape {N, 3, 4}."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.first, self.second = nn.Linear(2, 4), nn.Linear(4, 4)
        self.norm, self.batch_norm = nn.LayerNorm(4), nn.BatchNorm1d(3)
        self.table = nn.Embedding(4, 4)

    def forward(self, x, y, mask):
        return self.function(self, self.first(x), y, mask)


def samples(mask=((0, 0, 0), (1, 0, 1), (1, 1, 1), (0, 1, 0))):
    """The first row is a grain without a valid target."""
    torch.manual_seed(1)
    return {
        "x": torch.randn(4, 3, 2),
        "y": torch.randint(4, (4, 3)),
        "mask": torch.tensor(mask) > 0,
    }


def prepared(model, sizes):
    batches = [{name: x[-rows:] for name, x in samples().items()} for rows in sizes]
    traces = [trace_step(model, batch, "train") for batch in batches]
    return prepare_all(traces, dict(model.named_parameters()))


def ops_of(trace):
    return [str(node.target) for node in trace.module.graph.nodes]


def assert_gives_whole_batch(function, *batches, sizes=(1, 3)):
    model = Net(function)
    traces = prepared(model, sizes)
    for batch in batches or [samples()]:
        model.zero_grad()
        with drawing(traces[0], seed=7, step=3):
            output = model(**batch)
            output = output if isinstance(output, dict) else {"loss": output}
            output["loss"].backward()
        with drawing(traces[0], seed=7, step=3):
            got = combined(traces, run_grains(traces, state_of(model), batch), "mean")
        expected = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
        got = {name: value for (_, name), value in got.items()}
        torch.testing.assert_close(got, expected | output, rtol=1e-5, atol=1e-6, equal_nan=True)
    return traces


def errors(h, y):
    return F.cross_entropy(h.transpose(1, 2), y, reduction="none")


# ---- Means over valid targets


def test_cross_entropy_with_ignored_targets():
    def loss(net, h, y, mask):
        y = y.masked_fill(~mask, -100)
        weights = torch.tensor([0.5, 1.0, 2.0, 4.0])
        smooth = F.cross_entropy(h.flatten(0, 1), y.flatten(), weights, label_smoothing=0.1)
        return smooth + F.cross_entropy(h.transpose(1, 2), y)

    assert_gives_whole_batch(loss, samples(), samples(mask=[[0] * 3] * 4))


def test_guarded_divisors():
    def loss(net, h, y, mask):
        total, count = (errors(h, y) * mask).sum(), mask.sum()
        right = ((h.argmax(-1) == y) & mask).sum()
        return {
            "loss": total / count.clamp(min=1) + total * (1 / (mask.float().sum(0).sum() + 2)),
            "accuracy": right / (count + 1e-3),
            "chosen": torch.where(count > 0, total / count, 0),
            "others": total / (mask.numel() - count),
            "by_place": ((errors(h, y) * mask).sum(0) / mask.sum(0).clamp(min=1)).mean(),
            "scaled": (errors(h, y) * mask / (mask.float().mean() + 0.1)).mean(),
            "by_sample": ((errors(h, y) * mask).sum(1) / (mask.sum(1) + 1)).mean(),
        }

    one_target = samples(mask=[[0, 1, 0]] + [[0] * 3] * 3)
    assert_gives_whole_batch(loss, samples(), one_target)


def test_sums_that_stay_the_grains_own():
    def loss(net, h, y, mask):
        each = errors(h, y)
        root = ((each * mask).sum() / mask.sum()).sqrt()
        return root + each.sum() / (h > 0).sum() + each.mean() / y[0].sum()

    for trace in prepared(Net(loss), (2, 3)):
        assert "lockstep.batch_share.default" not in ops_of(trace)


def test_a_metric_that_is_not_linear_has_the_grains_own_count():
    def loss(net, h, y, mask):
        mean = (errors(h, y) * mask).sum() / mask.sum()
        return {"loss": mean, "perplexity": mean.exp()}

    model, batch = Net(loss), {name: x[1:] for name, x in samples().items()}
    first, _ = run_grains(prepared(model, (1, 2)), state_of(model), batch)
    own = model(**{name: x[:1] for name, x in batch.items()})
    torch.testing.assert_close(first["metrics", "perplexity"], own["perplexity"])


# ---- Sizes that depend on the data


def test_layers_on_selected_rows():
    def loss(net, h, y, mask):
        # Padding repeats the first entry, which is not selected, and is NaN after the logarithm.
        scale = torch.where(mask, 2.0, -1.0)[mask].log()
        rows = net.second(F.elu(net.norm(h[mask] * scale[:, None]))).relu() + net.table(y[mask])
        return F.cross_entropy(rows, y[mask]) + h.masked_select(mask[..., None]).square().mean()

    assert_gives_whole_batch(loss)


def test_routing_and_writing_by_mask():
    def loss(net, h, y, mask):
        tokens = h.flatten(0, 1)
        (rows,) = torch.where(mask.flatten())
        out = torch.zeros_like(tokens).index_add(0, rows, net.second(tokens[rows]))
        out[rows] = out[rows].tanh()
        out = out.view_as(h).clone()
        out[~mask] = h[~mask].exp()
        out[y == 2] = 0.5
        return out.square().mean() + (errors(h, y) * mask).sum() / rows.numel()

    assert_gives_whole_batch(loss)


def test_ops_along_a_padded_axis():
    def loss(net, h, y, mask):
        some, others = h[mask], h[~mask]
        both = torch.cat([some, others * 2])
        ordered = some[:, 0].sort().values
        parts = [
            (both[:, 1] * torch.arange(both.shape[0])).sum(),
            (some.softmax(0) * some).sum() + some.amax(0).sum() + some.var(0).sum(),
            (ordered.detach().cumsum(0).flip(0) * ordered).sum() + ordered[-1],
            (some.t().reshape(-1) * torch.arange(some.numel())).mean(),
            F.dropout(some[some[:, 0] > -0.2], 0.3, inplace=True).sum(),
        ]
        return torch.stack(parts).sum()

    assert_gives_whole_batch(loss, sizes=(4,))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda net, h, y, mask: h.sum() * y[mask].repeat(2).sum(), "repeat.* depends on the data"),
        (
            lambda net, h, y, mask: h.mean() * torch.poisson(y.float()).mean(),
            r"\.py:\d+: .*poisson",
        ),
        (lambda net, h, y, mask: sum(x.mean() * torch.rand(()) for x in h), "a loop"),
        (lambda net, h, y, mask: torch.manual_seed(3) and F.dropout(h).mean(), "manual_seed"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(ExportError, match=message):
        prepared(Net(function), (1, 2))


def test_ops_with_shortcuts_for_small_selections():
    def loss(net, h, y, mask):
        z = h[mask]
        soft = F.cross_entropy(z, z.detach().cos().softmax(1))
        normal = torch.distributions.Normal(z[:, 0], z[:, 1].exp())
        terms = z.prod(1) + z.logsumexp(1) + F.cosine_similarity(z, z.exp())
        return soft + (terms - normal.log_prob(z[:, 2])).mean()

    assert_gives_whole_batch(
        loss, samples(), samples(mask=[[0, 1, 0], [0] * 3, [0] * 3, [1, 0, 0]])
    )


def test_a_count_that_a_loop_adds_up():
    def loss(net, h, y, mask):
        return (errors(h, y) * mask).sum() / sum(row.sum() for row in mask)

    assert_gives_whole_batch(loss)


def test_a_looped_divisor_that_is_no_count():
    model = Net(lambda net, h, y, mask: h.square().sum() / sum(x.sum().clamp(1) for x in mask))
    found = analyse(prepared(model, (1, 2, 3)), state_of(model), samples(mask=[[1] * 3] * 4))
    assert "divides by a sum" in found.couples_samples


# ---- Random numbers


def test_philox_has_the_published_answer():
    assert philox(0, 0, range(1), 1).tolist() == [[0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]]


def test_draws_follow_the_sample():
    def loss(net, h, y, mask):
        h = F.dropout(h.transpose(0, 1), 0.3).transpose(0, 1)  # {3, N, 4}, and a grain has 3 rows
        h = F.dropout(h.flatten(0, 1), 0.2).view_as(h) + torch.randn(3, 4)
        h = checkpoint(lambda x: F.dropout(net.second(x), 0.5).sin(), h, use_reentrant=False)
        h = F.rrelu(F.alpha_dropout(F.dropout1d(h, 0.2), 0.1, True), training=True)
        hidden = torch.rand(y.shape) < 0.6
        return (errors(h, torch.randint_like(y, 4)) * hidden).sum() / hidden.sum()

    assert_gives_whole_batch(loss)


def test_dropout_is_one_mask():
    (trace,) = prepared(Net(lambda net, h, y, mask: F.dropout(h, 0.1).square().mean()), (2,))
    (mask,) = [x for x in trace.module.graph.nodes if "lockstep" in str(x.target)]
    assert mask.args == ([2, 3, 4], 0, 0.1)
    assert [user.target for user in mask.users] == [torch.ops.aten.mul.Tensor] * 2


N = 20000


@pytest.mark.parametrize(
    ("draw", "mean", "variance"),
    [
        (lambda: torch.rand(N), 1 / 2, 1 / 12),
        (lambda: torch.empty(N).uniform_(-1, 3), 1, 16 / 12),
        (lambda: torch.randn(N), 0, 1),
        (lambda: torch.randn(N, dtype=torch.cfloat).imag, 0, 1 / 2),
        (lambda: torch.normal(torch.ones(N), 2.0), 1, 4),
        (lambda: torch.empty(N).log_normal_(1, 0.5).log(), 1, 1 / 4),
        (lambda: torch.empty(N).exponential_(2), 1 / 2, 1 / 4),
        (lambda: torch.empty(N).geometric_(0.25), 4, 12),
        (lambda: torch.empty(N).cauchy_().atan(), 0, math.pi**2 / 12),
        (lambda: torch.randint(-2, 4, (N,)), 1 / 2, 35 / 12),
        (lambda: torch.empty(N).random_(5), 2, 2),
        (lambda: torch.bernoulli(torch.full((N,), 0.2)), 0.2, 0.16),
        (lambda: torch.empty(N).bernoulli_(0.2), 0.2, 0.16),
        (lambda: torch.randperm(4 * N)[:N] / (4 * N), 1 / 2, 1 / 12),
        (lambda: torch.multinomial(torch.tensor([1.0, 0, 3]), N, True), 1.5, 0.75),
        (lambda: torch.multinomial(torch.tensor([1.0, 0, 3]).expand(N, 3), 2)[:, 0], 1.5, 0.75),
        (
            lambda: F.gumbel_softmax(torch.tensor([1.0, 4]).log().expand(N, 2), hard=True)[:, 0],
            0.2,
            0.16,
        ),
    ],
)
def test_distributions(draw, mean, variance):
    with own_draws():
        numbers = draw().double()
    assert numbers.mean().item() == pytest.approx(mean, abs=4 * math.sqrt(variance / N))
    assert numbers.var().item() == pytest.approx(variance, rel=0.08)


# ---- How grains combine


def analysed(function):
    model = Net(function)
    one_row = {name: x[1:2] for name, x in samples().items()}
    return analyse(prepared(model, (1, 2, 3)), state_of(model), one_row)


def test_a_summed_loss_and_its_metrics():
    def loss(net, h, y, mask):
        mean = h.square().mean()
        return {"loss": h.square().sum(), "mean": mean, "none": (y > 9).sum(), "root": mean.sqrt()}

    found = analysed(loss)
    assert (found.reduction, found.couples_samples) == ("sum", None)
    assert (found.summed_metrics, found.inexact_metrics) == (["none"], ["root"])


def test_coupled_samples():
    found = analysed(lambda net, h, y, mask: net.batch_norm(h).exp().sum())
    assert found.reduction == "sum"
    assert "batch norm" in found.couples_samples

    def contrastive(net, h, y, mask):
        return F.cross_entropy(h[:, 0] @ h[:, 1].T, torch.arange(len(h)))

    found = analysed(contrastive)
    assert found.reduction == "mean"
    assert "pairs each sample" in found.couples_samples


@pytest.mark.parametrize("count", [lambda h, mask: mask.sum().abs(), lambda h, mask: (h < 9).sum()])
def test_a_divisor_that_the_example_hides(count):
    model = Net(lambda net, h, y, mask: h.square().sum() / count(h, mask))
    found = analyse(prepared(model, (1, 2, 3)), state_of(model), samples(mask=[[1] * 3] * 4))
    assert "divides by a sum" in found.couples_samples


def test_a_mean_plus_a_sum_is_refused():
    with pytest.raises(ExportError, match="adds a sum over the batch to a mean"):
        analysed(lambda net, h, y, mask: h.square().mean() + 0.01 * h.abs().sum())
