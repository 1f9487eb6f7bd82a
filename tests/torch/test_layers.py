"""Layers together with their backward ops, which then share the forward op's nodes."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from aten_cases import Case, find_failures
from lockstep.layer_rules import tracing_context
from torch._subclasses import FakeTensor
from torch.utils.checkpoint import checkpoint

attend = F.scaled_dot_product_attention


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(math.prod(shape)))


def probe(y):
    return (y * torch.arange(y.numel()).cos().view(y.shape)).sum()


def with_gradients(function):
    def run(*inputs):
        with torch.enable_grad():
            inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
            y = function(*inputs)
            return y.detach(), *torch.autograd.grad(
                probe(y), [x for x in inputs if x.requires_grad]
            )

    return run


def check(*cases):
    """Each case is a function and its inputs. Returns the ops that were run."""
    cases = [Case(with_gradients(case[0]), case[1:], {}) for case in cases]
    failures, ops = find_failures(cases, ("aten-cases", "aten-cases-double"))
    assert not failures, "\n".join(failures)
    return ops


def with_slope_penalty(function):
    def penalised(x, *others):
        y = function(x, *others)
        (slope,) = torch.autograd.grad(probe(y.tanh()), x, create_graph=True)
        return slope * slope

    return penalised


def test_convolutions_of_volumes():
    x, bias = randn(2, 4, 5, 4, 3), randn(6)
    transposed = F.conv_transpose3d
    check(
        (partial(F.conv3d, padding=1), x, randn(6, 4, 3, 3, 3), bias),
        (partial(F.conv3d, padding=(3, 3, 0), dilation=2, groups=2), x, randn(6, 2, 3, 2, 1)),
        (partial(F.conv3d, padding=1, stride=2, groups=2), x, randn(6, 2, 3, 3, 3), bias),
        (partial(F.conv3d, padding=2, stride=2), x, randn(6, 4, 1, 2, 1)),
        (partial(transposed, stride=2), x, randn(4, 6, 2, 2, 2), bias),
        (partial(transposed, dilation=2, output_padding=1, groups=2), x, randn(4, 3, 2, 2, 2)),
    )


def test_second_derivatives():
    maps = randn(2, 4, 6, 6)
    check(
        (with_slope_penalty(partial(F.conv2d, stride=2, padding=1)), maps, randn(3, 4, 3, 3)),
        (with_slope_penalty(lambda x: F.avg_pool2d(F.max_pool2d(x, 3, 1), 2)), maps),
        (with_slope_penalty(lambda x, y: F.cross_entropy(x, y)), randn(3, 5), torch.arange(3)),
    )


def test_pools_give_a_tie_to_the_first_place():
    ties = randn(2, 3, 5, 6, 7).round()
    check(
        (lambda x: F.max_pool3d(x, 3, 2, 1, ceil_mode=True), ties),
        (lambda x: F.max_pool2d(x, 2, ceil_mode=True), ties[0]),
        (lambda x: F.max_pool2d(x, 3, 1, 1, dilation=2), ties[0]),
        (lambda x: F.max_pool1d(x, 2), ties[0, 0]),
        (lambda x: F.adaptive_max_pool3d(x, (1, 3, 7)), ties),
        (lambda x: F.adaptive_max_pool2d(x, 4), ties[0]),
        (lambda x: F.max_unpool1d(*F.max_pool1d(x, 2, return_indices=True), 2), ties[0, 0]),
    )


def test_norms_between_other_layers():
    def block(norm):
        return lambda x, w, *own: F.max_pool2d(norm(F.conv2d(x, w), *own).relu(), 2)

    def batch_norm(x, weight, bias):
        return F.batch_norm(x, None, None, weight, bias, training=True)

    def instance_norm(x, weight, bias):
        return F.instance_norm(x, weight=weight, bias=bias)

    def group_norm(x, weight, bias):
        return F.group_norm(x, 2, weight, bias)

    own = randn(2, 4).unbind()
    maps = randn(3, 2, 6, 6), randn(4, 2, 3, 3), *own
    volumes = randn(2, 2, 3, 4, 3), randn(4, 2, 2, 2, 2), *own
    norms = batch_norm, instance_norm, group_norm
    check(
        *[(block(norm), *maps) for norm in norms],
        *[(lambda x, w, *own, f=norm: f(F.conv3d(x, w), *own), *volumes) for norm in norms],
        (
            lambda x, w, v: F.conv3d(x, w) * torch.cat([F.conv3d(x, v)] * 2, 1).tanh(),
            *volumes[:2],
            randn(2, 2, 2, 2, 2),
        ),
    )


def test_cross_entropy():
    labels = torch.tensor([[0, 4, -100], [2, 2, 1]])
    weight = torch.arange(1.0, 6)

    def loss(**options):
        return lambda x, y: F.cross_entropy(x, y, weight, reduction="sum", **options)

    check(
        (partial(F.cross_entropy, reduction="none"), randn(6, 5), labels.flatten()),
        (loss(), randn(2, 5, 3), labels),
        (loss(label_smoothing=0.2), randn(2, 5, 3, 1), labels[..., None]),
        (lambda x, y: F.nll_loss(x.log_softmax(0), y, reduction="sum"), randn(3, 5), labels[0]),
    )


def test_a_label_out_of_range_gives_nan():
    def poisoned(loss):
        def run(x, labels):
            # PyTorch refuses such labels, so the eager run gives what the binary must.
            if not isinstance(x, FakeTensor):
                return torch.tensor([math.nan, math.nan, math.nan, 0])
            return loss(x, labels, reduction="none")

        return Case(run, (randn(4, 5), torch.tensor([5, -1, 2**32, -100])), {})

    failures, _ = find_failures([poisoned(F.cross_entropy), poisoned(F.nll_loss)])
    assert not failures


def test_attention_is_whole_and_gives_pytorchs_result():
    def packed(x):
        q, k, v = x.unflatten(2, (-1, 4)).transpose(1, 2).split([4, 2, 2], 1)
        return attend(q, k, v, is_causal=True, enable_gqa=True)

    def unbound(x):
        return attend(*x.unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4).unbind())

    q, kv = randn(2, 2, 3, 4), randn(2, 2, 2, 5, 4).unbind()
    mask = randn(2, 1, 3, 5) > 0
    mask[1, 0, 1] = False
    cases = [
        (packed, randn(2, 5, 32)),
        (unbound, randn(2, 5, 24)),
        (attend, q, *kv, mask),
        (partial(attend, is_causal=True, scale=0.3), q, *kv),
    ]
    assert {"lockstep.attention.default", "lockstep.attention_backward.default"} <= check(*cases)
    cases += [(attend, q, *kv, randn(3, 5)), (with_slope_penalty(attend), q, *kv)]
    for function, *inputs in cases:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            expected = with_gradients(function)(*inputs)
        with tracing_context():
            torch.testing.assert_close(with_gradients(function)(*inputs), expected)


def test_checkpoint_repeats_the_dropout_of_attention():
    def twice(wrap):
        once = partial(wrap, lambda x: attend(x, x, x, dropout_p=0.5))
        with tracing_context():
            return with_gradients(lambda x: once(once(x)))(randn(2, 2, 5, 4))

    plain = twice(lambda function, x: function(x))
    torch.testing.assert_close(twice(partial(checkpoint, use_reentrant=False)), plain)
