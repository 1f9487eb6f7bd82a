"""Tiny PyTorch models, one for each family that ONNX import covers."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CLASSES = 5
VOCABULARY = 11
CONTEXT = 6


def conv_norm(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1, momentum: float = 0.1
) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs, momentum=momentum)]


def mlp(dropout: float = 0) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(12, 8, bias=False),
        nn.BatchNorm1d(8),
        nn.LeakyReLU(0.1),
        nn.Dropout(dropout),
        nn.Linear(8, 7),
        nn.ELU(),
        nn.Linear(7, 6),
        nn.Tanh(),
        nn.Linear(6, CLASSES),
    )


class Residual(nn.Module):
    def __init__(self, body: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


def resnet() -> nn.Module:
    basic = [*conv_norm(4, 4, 3), nn.ReLU(), *conv_norm(4, 4, 3)]
    bottleneck = [*conv_norm(4, 4, 1), nn.ReLU(), *conv_norm(4, 4, 3, stride=2, groups=2)]
    bottleneck += [nn.ReLU(), *conv_norm(4, 8, 1)]
    return nn.Sequential(
        *conv_norm(3, 4, 5, stride=2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        Residual(basic, []),
        nn.ReLU(),
        Residual(bottleneck, conv_norm(4, 8, 1, stride=2)),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, CLASSES),
    )


def mobilenet_v2(dropout: float = 0) -> nn.Module:
    def inverted(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        wide = 2 * inputs
        expand = [*conv_norm(inputs, wide, 1), nn.ReLU6()]
        depthwise = [*conv_norm(wide, wide, 3, stride, groups=wide), nn.ReLU6()]
        return [*expand, *depthwise, *conv_norm(wide, outputs, 1)]

    return nn.Sequential(
        *conv_norm(3, 4, 3, stride=2),
        nn.ReLU6(),
        *inverted(4, 6, 2),
        Residual(inverted(6, 6, 1), []),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(6, CLASSES),
    )


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc1 = nn.Conv2d(channels, 3, 1)
        self.fc2 = nn.Conv2d(3, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * F.hardsigmoid(self.fc2(F.relu(self.fc1(F.adaptive_avg_pool2d(x, 1)))))


def mobilenet_v3() -> nn.Module:
    block = [*conv_norm(4, 8, 1, momentum=0.01), nn.Hardswish()]
    block += [*conv_norm(8, 8, 5, groups=8, momentum=0.01), nn.Hardswish(), SqueezeExcite(8)]
    return nn.Sequential(
        *conv_norm(3, 4, 3, stride=2),
        nn.Hardswish(),
        Residual([*block, *conv_norm(8, 4, 1)], []),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 8),
        nn.Hardswish(),
        nn.Linear(8, CLASSES),
    )


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.top = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU())
        self.middle = nn.Sequential(
            nn.MaxPool2d(2),
            nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", bias=False),
            nn.InstanceNorm2d(4, affine=True),
            nn.PReLU(4),
        )
        self.bottom = nn.Sequential(
            nn.AvgPool2d(2), nn.Conv2d(4, 4, 3, padding=2, dilation=2), nn.GELU()
        )
        self.up = nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1)
        self.mix = nn.Conv2d(6, 3, 1)
        self.head = nn.Conv2d(11, CLASSES, 1)

    def forward(self, x: Tensor) -> Tensor:
        top = self.top(x)
        middle = self.middle(top)
        bottom = self.bottom(middle)
        mixed = self.mix(torch.cat([self.up(bottom), middle], 1))
        smooth = F.interpolate(mixed, size=top.shape[2:], mode="bilinear")
        coarse = F.interpolate(bottom, scale_factor=4, mode="nearest")
        return self.head(torch.cat([smooth, coarse, top], 1))


class ViT(nn.Module):
    def __init__(self, dropout: float = 0) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, 8, 4, stride=4)
        self.class_token = nn.Parameter(torch.zeros(1, 1, 8))
        self.positions = nn.Parameter(torch.zeros(1, 5, 8))
        self.block = nn.TransformerEncoderLayer(
            8, 2, 12, dropout, "gelu", batch_first=True, norm_first=True
        )
        self.norm = nn.LayerNorm(8, eps=1e-6)
        self.head = nn.Linear(8, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], 1) + self.positions
        return self.head(self.norm(self.block(x))[:, 0])


class GptBlock(nn.Module):
    """With `by_hand`, attention, GELU and layer norm are spelt out, as in older code."""

    mask: Tensor

    def __init__(self, width: int, by_hand: bool) -> None:
        super().__init__()
        self.by_hand = by_hand
        self.ln_1 = nn.LayerNorm(width)
        self.c_attn = nn.Linear(width, 3 * width)
        self.c_proj = nn.Linear(width, width)
        self.ln_2 = nn.LayerNorm(width)
        self.up = nn.Linear(width, 12)
        self.down = nn.Linear(12, width)
        if by_hand:
            self.register_buffer("mask", torch.ones(1, 1, CONTEXT, CONTEXT).tril())

    def normalised(self, norm: nn.LayerNorm, x: Tensor) -> Tensor:
        if not self.by_hand:
            return norm(x)
        centred = x - x.mean(-1, keepdim=True)
        deviation = torch.sqrt(centred.pow(2).mean(-1, keepdim=True) + norm.eps)
        return norm.weight * (centred / deviation) + norm.bias

    def attention(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        parts = self.c_attn(x).split(width, dim=2)
        q, k, v = (part.view(batch, length, 2, width // 2).transpose(1, 2) for part in parts)
        if self.by_hand:
            scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
            scores = scores.masked_fill(self.mask[:, :, :length, :length] == 0, -math.inf)
            y = scores.softmax(-1) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.c_proj(y.transpose(1, 2).reshape(batch, length, width))

    def gelu(self, x: Tensor) -> Tensor:
        if not self.by_hand:
            return F.gelu(x, approximate="tanh")
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.normalised(self.ln_1, x))
        return x + self.down(self.gelu(self.up(self.normalised(self.ln_2, x))))


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wte = nn.Embedding(VOCABULARY, 8)
        self.wpe = nn.Embedding(CONTEXT, 8)
        self.h = nn.Sequential(GptBlock(8, by_hand=False), GptBlock(8, by_hand=True))
        self.ln_f = nn.LayerNorm(8, bias=False)
        self.lm_head = nn.Linear(8, VOCABULARY, bias=False)
        self.lm_head.weight = self.wte.weight

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.wte(tokens) + self.wpe(torch.arange(tokens.shape[1]))
        return self.lm_head(self.ln_f(self.h(x)))


class Signal(nn.Module):
    """One-dimensional layers, with a buffer, a frozen layer and a layer that is never used."""

    centre: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centre", torch.tensor([[0.1], [-0.2]]))
        self.frozen = nn.Conv1d(2, 3, 1).requires_grad_(False)
        self.conv = nn.Conv1d(3, 4, 4, padding="same", bias=False)
        self.norm = nn.BatchNorm1d(4)
        self.pool = nn.MaxPool1d(2, ceil_mode=True)
        self.head = nn.Linear(4, 3)
        self.unused = nn.Linear(2, 2)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool(F.mish(self.norm(self.conv(self.frozen(x - self.centre)))))
        return self.head(x.amax(2) + x.mean(2))


class Tagger(nn.Module):
    """What only the default exporter can express, and newer habits of transformers."""

    angles: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, 8, padding_idx=0)
        self.norm = nn.RMSNorm(8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.output = nn.Parameter(torch.zeros(CLASSES, 8))
        self.register_buffer("angles", torch.linspace(0.1, 1, 4), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        turns = torch.arange(CONTEXT)[:, None].to(self.angles.dtype) @ self.angles[None]
        a, b = self.norm(self.words(tokens)).chunk(2, -1)
        x = torch.cat([a * turns.cos() - b * turns.sin(), a * turns.sin() + b * turns.cos()], -1)
        is_padding = (tokens == 0) & (torch.arange(CONTEXT) > 0)
        x = x + self.attention(x, x, x, key_padding_mask=is_padding)[0]
        x = F.normalize(x, dim=-1) * (1 + x.detach().abs())
        return torch.einsum("ntc,kc->nk", x, self.output)


def focal_loss(logits: Tensor, labels: Tensor) -> Tensor:
    loss = F.cross_entropy(logits, labels, reduction="none")
    return (1 - torch.exp(-loss)) ** 2 * loss


@dataclass
class Family:
    build: Callable[[], nn.Module]
    sample: tuple[int, ...]
    target: tuple[int, ...] = ()
    loss: str = "cross-entropy"
    tokens: bool = False


FAMILIES = {
    "mlp": Family(mlp, (3, 4)),
    "resnet": Family(resnet, (3, 16, 16)),
    "mobilenet_v2": Family(mobilenet_v2, (3, 12, 12)),
    "mobilenet_v3": Family(mobilenet_v3, (3, 8, 8)),
    "unet": Family(UNet, (3, 8, 8), (8, 8)),
    "vit": Family(ViT, (3, 8, 8)),
    "gpt": Family(Gpt, (CONTEXT,), (CONTEXT,), tokens=True),
    "signal": Family(Signal, (2, 9), (3,), "mse"),
    "tagger": Family(Tagger, (CONTEXT,), tokens=True),
    "focal": Family(mlp, (3, 4), loss="output"),
}
