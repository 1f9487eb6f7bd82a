"""lockstep::fft, the one real op that all of PyTorch's Fourier transforms become."""

import torch
from torch import Tensor


@torch.library.custom_op("lockstep::fft", mutates_args=())
def fft(
    re: Tensor, im: Tensor | None, axis: int, length: int, count: int, inverse: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The first `count` terms, times `scale`, of the transform of re + i im along `axis`, which is
    padded with zeros to `length`. An `im` of None is zero. `inverse` only flips the exponent."""
    x = re if im is None else torch.complex(re, im)
    if inverse:
        y = torch.fft.ifft(x, length, axis, norm="forward")
    else:
        y = torch.fft.fft(x, length, axis)
    y = y.narrow(axis, 0, count)
    return (y.real * scale).contiguous(), (y.imag * scale).contiguous()


@fft.register_fake
def _(
    re: Tensor, im: Tensor | None, axis: int, length: int, count: int, inverse: bool, scale: float
) -> tuple[Tensor, Tensor]:
    shape = list(re.shape)
    shape[axis] = count
    return re.new_empty(shape), re.new_empty(shape)


FFT = torch.ops.lockstep.fft.default
