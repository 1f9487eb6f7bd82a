"""gpt and transformer in plain PyTorch: the reference, and the peer in benchmarks.

Their state_dicts have the names and shapes that `lockstep export` writes.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class Conv1D(nn.Module):
    """A linear layer whose weight is inputs x outputs, as in GPT-2's files."""

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.02 * torch.randn(inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.T, self.bias)


class Block(nn.Module):
    def __init__(self, heads: int, width: int, bias: bool) -> None:
        super().__init__()
        self.heads = heads
        self.ln_1 = nn.LayerNorm(width, bias=bias)
        self.attn = nn.ModuleDict(
            {"c_attn": Conv1D(width, 3 * width, bias), "c_proj": Conv1D(width, width, bias)}
        )
        self.ln_2 = nn.LayerNorm(width, bias=bias)
        self.mlp = nn.ModuleDict(
            {"c_fc": Conv1D(width, 4 * width, bias), "c_proj": Conv1D(4 * width, width, bias)}
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.attn["c_attn"](self.ln_1(x)).chunk(3, dim=2)
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attn["c_proj"](mixed.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh")
        x = x + self.mlp["c_proj"](hidden)
        return x


class Gpt(nn.Module):
    """Tokens {B, T} to logits {B, T, vocabulary}."""

    def __init__(
        self, vocabulary: int, context: int, layers: int, heads: int, width: int, bias: bool = True
    ) -> None:
        super().__init__()
        self.wte = nn.Embedding(vocabulary, width)
        self.wpe = nn.Embedding(context, width)
        nn.init.normal_(self.wte.weight, std=0.02)
        nn.init.normal_(self.wpe.weight, std=0.02)
        self.h = nn.Sequential(*(Block(heads, width, bias) for _ in range(layers)))
        self.ln_f = nn.LayerNorm(width, bias=bias)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]
        return functional.linear(self.ln_f(self.h(x)), self.wte.weight)


class Translator(nn.Module):
    """PyTorch's own post-norm layers around one table of tokens."""

    def __init__(
        self, vocabulary: int, layers: int, heads: int, width: int, feed_forward: int
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        sizes = (width, heads, feed_forward)
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(*sizes, dropout=0, batch_first=True),
            layers,
            enable_nested_tensor=False,
        )
        self.decoder = nn.TransformerDecoder(
            nn.TransformerDecoderLayer(*sizes, dropout=0, batch_first=True), layers
        )

    def embed(self, tokens: Tensor) -> Tensor:
        table = self.embedding.weight
        width = table.shape[1]
        rates = 10000 ** -torch.linspace(0, 1, width // 2, dtype=table.dtype)
        angles = torch.arange(tokens.shape[1])[:, None] * rates
        return table[tokens] * math.sqrt(width) + torch.cat([angles.sin(), angles.cos()], dim=1)

    def forward(self, source: Tensor, previous: Tensor) -> Tensor:
        """Sentences without padding, {B, S} and {B, T}, to logits {B, T, vocabulary}."""
        length = previous.shape[1]
        future = torch.ones(length, length, dtype=torch.bool).triu(1)
        x = self.decoder(self.embed(previous), self.encoder(self.embed(source)), tgt_mask=future)
        return functional.linear(x, self.embedding.weight)
