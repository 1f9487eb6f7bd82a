"""Small models of many kinds, written as researchers write them. module(**batch) is the loss.

Each function of MODELS gives a module and its samples.
"""

import math

import torch
import torch.nn.functional as F
from torch import distributions, nn

SAMPLES = 14


def mlp(*widths, activation=nn.Tanh):
    layers = []
    for inputs, outputs in zip(widths, widths[1:], strict=False):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


class Tagger(nn.Module):
    """A bidirectional GRU under a conditional random field."""

    def __init__(self, tags=4):
        super().__init__()
        self.words = nn.Embedding(30, 6, padding_idx=0)
        self.gru = nn.GRU(6, 5, batch_first=True, bidirectional=True)
        self.emit = nn.Linear(10, tags)
        self.transitions = nn.Parameter(0.1 * torch.randn(tags, tags))

    def forward(self, words, tags):
        present = words != 0
        scores = self.emit(self.gru(self.words(words))[0])
        alpha = scores[:, 0]
        for t in range(1, words.size(1)):
            step = torch.logsumexp(alpha[:, :, None] + self.transitions, 1) + scores[:, t]
            alpha = torch.where(present[:, t, None], step, alpha)
        gold = (scores.gather(2, tags[..., None]).squeeze(2) * present).sum()
        gold = gold + (self.transitions[tags[:, :-1], tags[:, 1:]] * present[:, 1:]).sum()
        right = ((scores.argmax(2) == tags) & present).sum() / present.sum()
        loss = (alpha.logsumexp(1).sum() - gold) / present.sum()
        return {"loss": loss, "right": right, "scores": scores}


def tagger():
    present = torch.arange(5) < torch.randint(1, 6, (SAMPLES, 1))
    words = torch.randint(1, 30, (SAMPLES, 5)) * present
    return Tagger(), {"words": words, "tags": words % 4}


class GraphAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.score = nn.Linear(3, 8, bias=False), nn.Linear(16, 1)
        self.readout = mlp(16, 8, 1, activation=nn.PReLU)

    def forward(self, nodes, edges, toxic):
        count, size, _ = nodes.shape
        source, target = (
            (edges + size * torch.arange(count)[:, None, None]).movedim(1, 0).flatten(1)
        )
        h = self.project(nodes).flatten(0, 1)
        logit = F.leaky_relu(self.score(torch.cat([h[source], h[target]], 1)), 0.2).squeeze(1)
        peak = h.new_zeros(len(h)).scatter_reduce(0, target, logit, "amax", include_self=False)
        weight = (logit - peak[target].detach()).exp()
        weight = weight / h.new_zeros(len(h)).index_add(0, target, weight)[target]
        spread = target[:, None].expand(-1, 8)
        h = F.elu(torch.zeros_like(h).scatter_add(0, spread, weight[:, None] * h[source]))
        h = h.view(count, size, -1)
        score = self.readout(torch.cat([h.mean(1), h.max(1).values], 1)).squeeze(1)
        return {"loss": F.binary_cross_entropy_with_logits(score, toxic.float()), "score": score}


def graph_attention():
    nodes, edges = torch.randn(SAMPLES, 6, 3), torch.randint(6, (SAMPLES, 2, 13))
    return GraphAttention(), {"nodes": nodes, "edges": edges, "toxic": nodes.sum((1, 2)) > 0}


class Flow(nn.Module):
    """Affine couplings onto a mixture of Gaussians."""

    def __init__(self):
        super().__init__()
        self.couplings = nn.ModuleList(mlp(2, 9, 4, activation=nn.Softsign) for _ in range(2))
        self.mixture = nn.Parameter(torch.randn(3, 9))

    def forward(self, events):
        z, log_determinant = events, 0
        for coupling in self.couplings:
            kept, moved = z.chunk(2, 1)
            log_scale, shift = coupling(kept).chunk(2, 1)
            z = torch.cat([kept, torch.asinh(moved) * log_scale.exp() + shift], 1).flip(1)
            log_determinant += (log_scale - 0.5 * torch.log1p(moved**2)).sum(1)
        logits, means, scales = self.mixture.split([1, 4, 4], 1)
        parts = distributions.Independent(distributions.Normal(means, F.softplus(scales)), 1)
        prior = distributions.MixtureSameFamily(
            distributions.Categorical(logits=logits[:, 0]), parts
        )
        return {"loss": -(prior.log_prob(z) + log_determinant).mean(), "z": z}


def flow():
    return Flow(), {"events": torch.randn(SAMPLES, 4)}


class RadianceField(nn.Module):
    """Volume rendering, with jittered depths in training."""

    def __init__(self):
        super().__init__()
        self.field = mlp(12, 16, 4, activation=nn.ReLU)

    def forward(self, origin, direction, colour):
        depth = torch.linspace(0.5, 2, 7).expand(len(origin), -1)
        if self.training:
            depth = depth + 0.2 * torch.rand_like(depth)
        points = origin[:, None] + depth[..., None] * F.normalize(direction, dim=1)[:, None]
        angles = (points[..., None] * 2.0 ** torch.arange(2)).flatten(2)
        raw = self.field(torch.cat([angles.sin(), angles.cos()], -1))
        gaps = F.pad(depth.diff(), (0, 1), value=0.3)
        opacity = -torch.expm1(-F.softplus(raw[..., 3]) * gaps)
        light = torch.cumprod(F.pad(1 - opacity + 1e-10, (1, 0), value=1.0), 1)[:, :-1]
        seen = ((opacity * light)[..., None] * raw[..., :3].sigmoid()).sum(1)
        return {"loss": F.mse_loss(seen, colour), "seen": seen}


def radiance_field():
    rays = {name: torch.randn(SAMPLES, 3) for name in ("origin", "direction")}
    return RadianceField(), rays | {"colour": torch.rand(SAMPLES, 3)}


class PointCloud(nn.Module):
    """Edge convolutions over nearest neighbours, with a Chamfer loss."""

    def __init__(self):
        super().__init__()
        self.edge = nn.Sequential(nn.Conv2d(6, 8, 1), nn.GroupNorm(2, 8), nn.Mish())
        self.decode = nn.Linear(8, 15)

    def forward(self, points):
        near = torch.cdist(points, points).topk(3, largest=False).indices
        neighbours = points[torch.arange(len(points))[:, None, None], near]
        centres = points[:, :, None].expand_as(neighbours)
        edges = torch.cat([centres, neighbours - centres], -1).permute(0, 3, 1, 2)
        restored = self.decode(self.edge(edges).amax((2, 3))).view(-1, 5, 3)
        distance = torch.cdist(restored, points)
        return distance.min(1).values.mean() + distance.min(2).values.mean()


def point_cloud():
    return PointCloud(), {"points": torch.randn(SAMPLES, 9, 3)}


class Hamiltonian(nn.Module):
    """A midpoint step through the gradient of a learned energy, with a summed loss."""

    def __init__(self):
        super().__init__()
        self.energy = mlp(2, 10, 1, activation=nn.SiLU)
        self.register_buffer("symplectic", torch.tensor([[0.0, -1], [1, 0]]))

    def velocity(self, state):
        state = state if state.requires_grad else state.requires_grad_()
        (slope,) = torch.autograd.grad(self.energy(state).sum(), state, create_graph=True)
        return slope @ self.symplectic

    def forward(self, start, end):
        state = start + 0.5 * self.velocity(start + 0.25 * self.velocity(start))
        angle = torch.atan2(state[:, 1], state[:, 0]) - torch.atan2(end[:, 1], end[:, 0])
        return F.l1_loss(state, end, reduction="sum") + (1 - angle.cos()).sum()


def hamiltonian():
    start = torch.randn(SAMPLES, 2)
    return Hamiltonian(), {"start": start, "end": start.roll(1, 1) * torch.tensor([1, -1])}


class Denoiser(nn.Module):
    """Gated dilated convolutions, with a loss on the spectrogram."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv1d(1, 4, 1), nn.ConvTranspose1d(4, 1, 4, 2, 1)
        self.gates = nn.ModuleList(nn.Conv1d(4, 8, 2, dilation=2**i) for i in range(2))

    def spectrum(self, wave):
        return torch.stft(wave, 12, 6, window=torch.hann_window(12), return_complex=True).abs()

    def forward(self, noisy, clean):
        h = F.avg_pool1d(self.first(noisy[:, None] / 32768), 2)
        for gate in self.gates:
            h = h + F.glu(gate(F.pad(h, (gate.dilation[0], 0))), 1)
        wave = self.last(h)[:, 0]
        return {"loss": F.mse_loss(self.spectrum(wave), self.spectrum(clean)), "wave": wave}


def denoiser():
    clean = torch.sin(torch.arange(36) * torch.rand(SAMPLES, 1))
    noisy = (9000 * (clean + 0.3 * torch.randn(SAMPLES, 36))).to(torch.int16)
    return Denoiser(), {"noisy": noisy, "clean": clean}


class Quantiser(nn.Module):
    """Its codes are moving averages of the data, which the forward pass writes."""

    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(6, 3), nn.Linear(3, 6)
        self.register_buffer("codes", torch.randn(5, 3))
        self.register_buffer("updates", torch.tensor(0))

    def forward(self, x):
        z = self.encode(x)
        chosen = F.one_hot((z[:, None] - self.codes).square().sum(2).argmin(1), 5).float()
        code = chosen @ self.codes.clone()
        if self.training:
            with torch.no_grad():
                self.codes.lerp_(chosen.T @ z, 0.1)
                self.updates += 1
        restored = self.decode(z + (code - z).detach())
        return F.mse_loss(restored, x) + 0.25 * F.mse_loss(z, code)


def quantiser():
    return Quantiser(), {"x": torch.randn(SAMPLES, 6)}


class ShiftedWindows(nn.Module):
    """Super-resolution by attention in shifted windows, with a trained bias for each offset."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(1, 8, 3, padding=1, padding_mode="replicate")
        self.qkv, self.offsets = nn.Linear(8, 24), nn.Parameter(0.1 * torch.randn(7, 2))
        self.grow = nn.Sequential(nn.Conv2d(8, 4, 3, padding=1), nn.PixelShuffle(2))
        self.register_buffer("offset_of", torch.arange(4)[:, None] - torch.arange(4) + 3)

    def forward(self, small, large):
        maps = self.embed(small).roll((-1, -1), (2, 3))
        windows = F.unfold(maps, 2, stride=2).unflatten(1, (8, 4)).permute(0, 3, 2, 1)
        q, k, v = self.qkv(windows.flatten(0, 1)).view(-1, 4, 3, 2, 4).permute(2, 0, 3, 1, 4)
        bias = self.offsets[self.offset_of].permute(2, 0, 1)
        mixed = F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).reshape(windows.shape)
        maps = F.fold(mixed.permute(0, 3, 2, 1).flatten(1, 2), 4, 2, stride=2).roll((1, 1), (2, 3))
        image = self.grow(maps) + F.interpolate(small, scale_factor=2, mode="bicubic")
        return {"loss": ((image - large) ** 2 + 1e-3).sqrt().mean(), "image": image}


def shifted_windows():
    large = torch.rand(SAMPLES, 1, 8, 8)
    return ShiftedWindows(), {"small": F.avg_pool2d(large, 2), "large": large}


class MaskedAutoencoder(nn.Module):
    """It hides random patches, and its encoder has dropout inside its attention."""

    def __init__(self):
        super().__init__()
        self.embed, self.restore = nn.Linear(4, 16), nn.Linear(16, 4)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 24, 0.2, "gelu", batch_first=True)
        self.hidden = nn.Parameter(torch.randn(16))

    def forward(self, patches):
        order = torch.rand(patches.shape[:2]).argsort(1)
        shown = self.embed(patches).gather(1, order[:, :3, None].expand(-1, -1, 16))
        tokens = torch.cat([self.encoder(shown), self.hidden.expand(len(shown), 3, -1)], 1)
        tokens = tokens.gather(1, order.argsort(1)[..., None].expand(-1, -1, 16))
        is_hidden = order.argsort(1) >= 3
        error = (self.restore(tokens + tokens.mean(1, keepdim=True)) - patches).square().mean(2)
        return (error * is_hidden).sum() / is_hidden.sum()


def masked_autoencoder():
    return MaskedAutoencoder(), {"patches": torch.randn(SAMPLES, 6, 4)}


class Survival(nn.Module):
    """Cox's partial likelihood, which compares the samples with each other."""

    def __init__(self):
        super().__init__()
        self.risk = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.SELU(), nn.Linear(7, 1))

    def forward(self, markers, days, died):
        order = days.argsort(descending=True)
        risk = self.risk(markers).squeeze(1)
        ranked = risk[order]
        return {"loss": -((ranked - ranked.logcumsumexp(0)) * died[order]).mean(), "risk": risk}


def survival():
    days, died = torch.randperm(SAMPLES), torch.rand(SAMPLES) < 0.8
    return Survival(), {"markers": torch.randn(SAMPLES, 5), "days": days, "died": died}


class Detector(nn.Module):
    """A focal loss on all cells, and an overlap loss on those that hold an object."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(1, 6, 3, padding=1), nn.Hardswish(), nn.MaxPool2d(3, 2, ceil_mode=True)
        )
        self.head = nn.Conv2d(6, 3, 1)

    def forward(self, sky, found, size):
        score, *sides = self.head(self.body(sky)).unbind(1)
        entropy = F.binary_cross_entropy_with_logits(score, found.float(), reduction="none")
        focal = (entropy * (1 - torch.exp(-entropy)) ** 2).sum() / found.sum().clamp(min=1)
        box, wanted = torch.stack(sides, -1)[found].exp(), size[found]
        shared = torch.minimum(box, wanted).prod(1)
        overlap = shared / (box.prod(1) + wanted.prod(1) - shared)
        return {"loss": focal + (1 - overlap).mean(), "score": score}


def detector():
    found = torch.rand(SAMPLES, 3, 3) < 0.3
    found[:, 0, 0] = True
    found[4] = False
    size = math.e * torch.rand(SAMPLES, 3, 3, 2)
    return Detector(), {"sky": torch.randn(SAMPLES, 1, 6, 6), "found": found, "size": size}


MODELS = {
    make.__name__: make
    for make in (
        tagger,
        graph_attention,
        flow,
        radiance_field,
        point_cloud,
        hamiltonian,
        denoiser,
        quantiser,
        shifted_windows,
        masked_autoencoder,
        survival,
        detector,
    )
}


def make(name):
    torch.manual_seed(0)
    return MODELS[name]()
