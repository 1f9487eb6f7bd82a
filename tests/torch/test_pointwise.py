"""Element-wise ops, views, complex numbers and the FFT, where OpInfo's samples do not reach."""

import math

import pytest
import torch
import torch.nn.functional as F
from aten_cases import Case, find_failures
from lockstep.complex_numbers import as_real_graph
from lockstep.fft import FFT
from lockstep.tracing import Trace, functional_graph

EDGES = torch.tensor([0.0, 1, -1, 0.5, -2.5, 2, 3, -3, 7.25, math.inf, -math.inf, math.nan])
HUGE = 2**53 + 1


def randn(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randn(*shape, dtype=dtype, generator=generator)


def crandn(*shape):
    return randn(*shape, dtype=torch.complex64)


def check(*cases, programs=("aten-cases",)):
    """Each case is a function and its arguments."""
    failures, _ = find_failures([Case(case[0], case[1:], {}) for case in cases], programs)
    assert not failures, "\n".join(failures)


def with_gradients(function):
    def run(*inputs):
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in inputs]
            y = function(*leaves)
            pairs = torch.view_as_real(y.resolve_conj()) if y.is_complex() else y
            weights = torch.arange(pairs.numel()).cos().view(pairs.shape)
            return y.detach(), *torch.autograd.grad((pairs * weights).sum(), leaves)

    return run


def test_functions_of_nan_and_infinity():
    names = (
        "abs sign reciprocal floor ceil round trunc isnan isinf sqrt rsqrt exp exp2 expm1 log "
        "log1p log2 log10 sin cos tan asin acos atan sinh cosh asinh acosh atanh erf erfc erfinv "
        "lgamma digamma logit nan_to_num signbit relu sigmoid tanh logical_not angle"
    )
    check((lambda x: [getattr(torch, name)(x) for name in names.split()], EDGES))


def test_pairs_of_nan_and_infinity():
    names = "eq ne lt le gt ge maximum minimum fmax fmin fmod remainder floor_divide pow copysign"

    def pairs(a, b):
        numbers = [op(a, k) for op in (torch.le, torch.ge, torch.pow) for k in (0, 0.5, -1, 3)]
        return [getattr(torch, name)(a, b) for name in names.split()], numbers, a.clamp(b, b + 1)

    check((pairs, EDGES[:, None], EDGES))


def test_special_functions_are_accurate_in_their_tails():
    def logarithms(x):
        tails = [
            torch.erfc(x),
            torch.special.erfcx(-x),
            torch.sinh(x / 1e6),
            torch.polygamma(1, 4.3 - x.round()),
        ]
        return [y.log() for y in tails], torch.erfinv(1 - torch.exp(-1.5 * x))

    powers = torch.exp2(torch.arange(-120.0, 120))
    check(
        (logarithms, torch.linspace(0.01, 8.9, 50)),
        (with_gradients(torch.lgamma), torch.linspace(-5.3, 30.1, 40)),
        (lambda x: (x.log2().floor().long(), x.asinh(), x.hypot(x).log()), powers),
    )


def test_integers_are_exact():
    def arithmetic(a, b):
        quotients = [a.div(b, rounding_mode=mode) for mode in ("floor", "trunc")]
        bits = [a & b, a | b, a ^ b, ~a, a << b, a >> b]
        return quotients, bits, a % b, a.fmod(b), a * HUGE, a + HUGE, a == HUGE, a.clamp(max=HUGE)

    def constants(a):
        k = torch.arange(5)
        return k * HUGE % 1000, (k + 2**40) * (2**20 + 1) & 255, k**31, torch.full_like(a, -HUGE)

    a = torch.tensor([0, 7, -7, HUGE, HUGE - 1, -HUGE, 2**63 - 1])
    b = torch.tensor([1, 2, -2, 3, -5, 62, 63, 70])
    check((arithmetic, a[:, None], b), (constants, a), programs=("aten-cases", "aten-cases-double"))


def test_narrow_casts_round_or_wrap():
    def casts(x, k):
        halves = [x.to(dtype).float() * 4096 % 16 for dtype in (torch.float16, torch.bfloat16)]
        copied = torch.empty_like(k, dtype=torch.int8).copy_(k)
        return halves, k.to(torch.int16), k.byte(), k.byte() == 44, copied

    k = torch.tensor([300, -129, 127, 40000, -40000])
    check((casts, randn(20), k), programs=("aten-cases", "aten-cases-double"))


def test_activations_and_their_gradients():
    functions = [F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.gelu, F.silu, F.mish, F.hardswish]
    functions += [F.softplus, F.logsigmoid, torch.tanh, torch.sigmoid, F.hardsigmoid]
    functions += [
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: F.softplus(x, 2, 1),
        lambda x: F.celu(x.clone(), 0.5, inplace=True),
        lambda x: F.threshold(x, 0.5, 2),
        lambda x: F.glu(x).repeat(1, 2),
        lambda x: x.masked_fill(~(x > 0), 0),
    ]
    check((with_gradients(lambda x: torch.stack([f(x.T.T) for f in functions])), 3 * randn(5, 4)))


def test_operands_that_view_their_values():
    def mixed(a, b):
        p, q = a.permute(2, 0, 1), b.view(2, 3, 4).permute(2, 0, 1)
        return (
            p * q,
            p.exp() + b[:3],
            p - b[:4].view(4, 1, 1),
            a.view(4, 6) * b[:6],
            p + b.view_as(p),
        )

    check((mixed, randn(2, 3, 4), randn(24)))


def test_joins_in_the_layout_of_their_parts():
    def joins(maps, volume):
        sequences = [maps.exp().squeeze(2), maps.sin().squeeze(2)]
        volumes = [volume.movedim(-1, 1), volume.cos().movedim(-1, 1)]
        joined = [torch.cat(parts, axis) for parts in (sequences, volumes) for axis in (0, 1, 2)]
        return joined, joined[1][:, 1:4] * sequences[0]

    check((joins, randn(2, 3, 1, 4), randn(2, 1, 3, 4, 5)))


def test_sums_of_slices_gradients():
    def reads(x):
        steps = [x[:, t] * t for t in (0, 1, 2, 4, 1)]
        return sum(steps).sum() + x[:, 1:3].sin().sum() + x[1].exp().sum() + x[:, ::2].sum()

    check((with_gradients(reads), randn(2, 6, 3)))


def test_as_strided_addresses_the_storage():
    def views(x):
        return (
            x.T.as_strided((3, 3), (1, 2), 1),
            x[1:].as_strided((2, 2, 3), (0, 1, 4)),
            x[:, 1:3].as_strided((2, 2), (8, 1), 5),
            torch.as_strided_scatter(x.T, x[:2, :2] * 2, (2, 2), (1, 5), 3),
        )

    check((views, randn(4, 4)), (with_gradients(lambda x: x.as_strided((3, 3), (1, 1))), randn(6)))
    failures, _ = find_failures([Case(lambda x: x[2:].as_strided((2,), (1,), 0), (randn(4),), {})])
    assert "outside the tensor" in failures[0]


def test_complex_arithmetic_and_its_gradients():
    def formula(a, b, x):
        z = (a * b.conj() - 2j) / (b + x) + torch.polar(x.abs(), a.angle()) + a.sqrt() * b.log()
        z = (
            z
            + a.conj() * b.conj()
            + a.exp() ** 2
            + a**b
            + torch.complex(b.imag, a.abs()) * torch.tensor([1j, 2, 3 - 1j])
        )
        z = torch.where(x > 0, z, a.sin()) + torch.einsum("ij,kj,kl->il", a, b.conj(), a)
        return F.pad(torch.cat([z.flip(0), z[torch.tensor([1, 1])]]), [1, 0]).sum(0)

    check((with_gradients(formula), crandn(2, 3), crandn(3, 2).T, randn(2, 3)))
    failures, _ = find_failures([Case(F.silu, (crandn(2),), {})])
    assert "cannot take complex numbers" in failures[0]
    assert "aten.silu" in failures[0]


# One table, a prime's table, Cooley-Tukey once and twice, and Bluestein alone and as a factor.
@pytest.mark.parametrize("n", [1, 12, 251, 1000, 2**15, 1031, 2 * 1031])
def test_fft_of_any_length(n):
    def transforms(x, z):
        return torch.fft.rfft(x), torch.fft.ifft(z, norm="ortho"), torch.fft.irfft(z, n)

    check((transforms, randn(2, n), crandn(2, n)))


def spectral_convolution(x, weights):
    spectrum = torch.fft.rfft2(x)
    kept = torch.zeros_like(spectrum)
    for rows in (slice(2), slice(-2, None)):
        kept[:, :, rows, :2] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, rows, :2], weights)
    return torch.fft.irfft2(kept, s=x.shape[2:])


def test_spectral_convolution_transforms_only_its_modes():
    function = with_gradients(spectral_convolution)
    inputs = [randn(2, 3, 7, 10), crandn(3, 3, 2, 2)]
    check((function, *inputs), programs=("aten-cases", "aten-cases-double"))
    trace = as_real_graph(Trace(functional_graph(function, inputs), [], [], "train", 2))
    transforms = trace.module.graph.find_nodes(op="call_function", target=FFT)
    widths = [(x.args[0].meta["val"].shape[3], x.meta["val"][0].shape[3]) for x in transforms]
    assert sorted(widths) == [(2, 2)] * 4 + [(2, 10)] * 2 + [(10, 2)] * 2


def test_transforms_of_padded_and_sliced_values():
    def bands(x):
        z = torch.fft.fft2(F.pad(x, [0, 3]), s=(6, 9))
        moved = F.pad(z[1:3, 2:5] * z[:2, 1:7:2].abs(), [2, 4, 0, 3])
        written = torch.zeros_like(z)
        written[2:4, 1:4] = z[:2, :3]
        return torch.fft.ifft2(written)[:5] - torch.fft.irfft(moved, 9)

    check((with_gradients(bands), randn(4, 4)))


def test_tables_have_pytorchs_bits():
    def tables(x):
        steps = [torch.linspace(0, 999, n).long() for n in (28, 38, 112)]
        return steps, x * torch.fft.fftfreq(5) * torch.hamming_window(5), torch.linspace(0, 1j, 3)

    check((tables, randn(5)))
