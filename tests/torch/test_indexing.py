"""Reductions, indexing and sampling, in the sizes and patterns that OpInfo's samples miss."""

import math
import subprocess

import numpy as np
import pytest
import torch
from aten_cases import BUILD, Case, find_failures, write_case
from lockstep.exporting import export
from runner import Lockstep
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def call(function, *args, **kwargs):
    return Case(function, args, kwargs)


def with_gradients(function, *args):
    """Also returns the gradients of all float arguments, for a dy whose elements differ."""

    def both(*values):
        floats = [x.requires_grad_() for x in values if x.is_floating_point()]
        y = function(*values)
        dy = (torch.arange(y.numel()) % 7 - 2).reshape(y.shape).float()
        return y.detach(), *torch.autograd.grad(y, floats, dy)

    return call(both, *args)


def assert_all_match(cases):
    assert find_failures(cases)[0] == []


def result_of(case, folder):
    write_case(case, folder / "case")
    subprocess.run([BUILD / "aten-cases", folder / "case"], check=True)
    return load_file(folder / "case.out")["0"]


def test_sums_follow_a_transposed_tensor():
    x = torch.randn(2, 3, 4, 5)
    assert_all_match(
        [
            call(lambda x: x.permute(2, 0, 3, 1).sum((0, 3)), x),
            call(lambda x: x.permute(0, 2, 3, 1).mean(-1), x),
            call(lambda x: torch.var_mean(x.transpose(1, 3), (0, 1)), x),
            with_gradients(lambda x: x.amax((0, 2)), x),
        ]
    )


def test_long_lines_are_scanned_in_blocks():
    x, whole = torch.randn(2, 3001, 2), torch.randint(-9, 9, (2500,))
    assert_all_match(
        [
            call(torch.cumsum, x, 1),
            call(torch.cumsum, whole, 0),
            call(torch.cummax, x, 1),
            call(torch.cummin, whole, 0),
            call(torch.logcumsumexp, torch.tensor([-math.inf, -200, -199, 0, 300]), 0),
        ]
    )


@pytest.mark.parametrize("largest", [True, False])
def test_topk_of_long_rows_gives_ties_to_the_lowest_index(largest, tmp_path):
    x = torch.randint(-60, 60, (6, 503)).float()
    x[0], x[1, ::3], x[2, -3:], x[3, -3:] = -math.inf, math.nan, 99, -99
    for k in (1, 7):
        got = result_of(call(lambda x, k: x.topk(k, largest=largest)[1], x, k), tmp_path)
        assert torch.equal(got, x.sort(stable=True, descending=largest)[1][:, :k])


def test_advanced_indexing_places_its_axes_as_numpy_does():
    x = torch.randn(3, 4, 5, 8)
    i, j = torch.tensor([[0], [-1], [0]]), torch.tensor([3, -4])
    patterns = [
        lambda x, i, j: x[i, j],
        lambda x, i, j: x[:, i, j],
        lambda x, i, j: x[:, :, i, j],
        lambda x, i, j: x[:, i, :, j],
        lambda x, i, j: x[:, :, i] * j[0],
    ]
    assert_all_match([with_gradients(pattern, x, i, j) for pattern in patterns])


def test_an_index_that_is_broadcast_along_the_columns_moves_rows():
    x, index = torch.randn(2, 9, 4), torch.randint(5, (2, 9, 1))

    def scattered(reduction, includes_self):
        return lambda x, index: torch.ones(2, 6, 4).scatter_reduce(
            1, index.expand_as(x), x, reduction, include_self=includes_self
        )

    assert_all_match(
        [
            with_gradients(lambda x, index: x.gather(1, index.expand_as(x)), x, index),
            with_gradients(scattered("mean", False), x, index),
            with_gradients(scattered("mean", True), x, index),
            with_gradients(scattered("amax", False), x, index),
            with_gradients(lambda x, mask: x.masked_scatter(mask, 2 * x), x, index < 2),
        ]
    )


def test_very_many_indices_add_up():
    rows, index = torch.randn(70_000, 2), torch.randint(50, (70_000,))
    x = torch.randn(300, 300, 2)
    assert_all_match(
        [
            call(lambda rows, index: torch.zeros(50, 2).index_add(0, index, rows), rows, index),
            with_gradients(lambda x, index: x.gather(2, index), x, x.argmax(2, keepdim=True)),
        ]
    )


def test_the_last_duplicate_wins(tmp_path):
    case = call(torch.index_put, torch.zeros(3), (torch.tensor([1, -2, 0, 1]),), torch.arange(4.0))
    assert result_of(case, tmp_path).tolist() == [2, 3, 0]


def test_an_index_out_of_range_never_reads_another_row(tmp_path):
    x = torch.ones(3, 4)
    i, j = torch.tensor([0, 1, 1, 1]), torch.tensor([4, -5, 2**32, 3])
    by_pair = result_of(call(lambda x, i, j: x[i, j], x, i, j), tmp_path)
    assert by_pair.isnan().tolist() == [True, True, True, False]
    gathered = result_of(call(torch.gather, x, 1, torch.tensor([[4], [-1], [0]])), tmp_path)
    assert gathered.isnan().flatten().tolist() == [True, True, False]


class Indexer(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.layer, self.use = nn.Linear(4, 4), use

    def forward(self, x, index):
        return (self.use(self.layer(x), index) * x).mean()


@pytest.mark.parametrize(
    "use",
    [
        lambda h, index: h.scatter_add(1, index, h.detach()),
        lambda h, index: h * functional.one_hot(index[:, 0], 4),
        lambda h, index: h * torch.arange(4)[index],
    ],
    ids=["scatter", "one_hot", "integers"],
)
def test_an_index_out_of_range_that_gives_no_nan_stops_the_run(use, tmp_path):
    x, index = torch.randn(2, 4), torch.tensor([[0, 3], [3, 1]]).repeat(1, 2)
    export(Indexer(use), {"x": x, "index": index}, tmp_path / "net.lockstep")
    np.savez(tmp_path / "good.npz", x=x, index=index)
    np.savez(tmp_path / "bad.npz", x=x, index=index + 1)
    options = {"model": tmp_path / "net.lockstep", "batch": 2, "steps": 1}
    Lockstep().train(tmp_path / "good", data=tmp_path / "good.npz", **options)
    failed = Lockstep()(
        "train", out=tmp_path / "bad", data=tmp_path / "bad.npz", expect=1, **options
    )
    assert "every index of a gather or a scatter is in range" in failed.stderr


def test_embeddings_and_bags_skip_padding():
    weight, indices = torch.randn(6, 3), torch.tensor([1, 2, 1, 0, 0, 5, 0, 4, 1])
    offsets = torch.tensor([0, 3, 3, 5, 9])

    def embedded(weight, indices):
        return functional.embedding(indices, weight, padding_idx=0, scale_grad_by_freq=True)

    def bags(mode):
        return lambda weight, indices, offsets, factors=None: functional.embedding_bag(
            indices,
            weight,
            offsets,
            mode=mode,
            per_sample_weights=factors,
            include_last_offset=True,
            padding_idx=0,
        )

    assert_all_match(
        [
            with_gradients(embedded, weight, indices),
            with_gradients(bags("sum"), weight, indices, offsets, torch.randn(9)),
            with_gradients(bags("mean"), weight, indices, offsets),
            with_gradients(bags("max"), weight, indices, offsets),
        ]
    )


def test_counts_of_a_static_size():
    x = torch.tensor([2, 0, 3, 2])
    assert_all_match(
        [
            call(torch.bincount, x, minlength=5),
            call(torch.repeat_interleave, torch.randn(4, 2), x, 0, output_size=7),
            call(torch.histc, torch.arange(-1, 6, 0.5), 4, 0, 4),
        ]
    )


def test_resizing_and_its_gradient():
    def resized(**options):
        return lambda x: functional.interpolate(x, **options)

    x = torch.randn(2, 3, 9, 7)
    assert_all_match(
        [
            with_gradients(resized(scale_factor=2), torch.randn(2, 3, 2, 3, 4)),
            with_gradients(resized(scale_factor=(1, 3)), x),
            with_gradients(resized(size=(33, 2), mode="bilinear"), x),
            with_gradients(resized(size=5, mode="bilinear", align_corners=True), x[:, :, :1, :1]),
            with_gradients(resized(size=(4, 11), mode="bicubic", antialias=True), x),
            with_gradients(resized(size=(4, 11), mode="lanczos", antialias=True), x),
            with_gradients(lambda x: functional.pad(x, (6, 5, 0, -2), "reflect"), x),
        ]
    )


def test_sampling_far_outside_the_image():
    def sampled(mode, padding):
        return lambda x, grid: functional.grid_sample(x, grid, mode, padding, mode == "bicubic")

    x, grid = torch.randn(2, 3, 5, 4), 2 * torch.randn(2, 3, 6, 2)
    modes = [("bilinear", "reflection"), ("bicubic", "reflection"), ("bicubic", "zeros")]
    assert_all_match([with_gradients(sampled(*mode), x, grid) for mode in modes])
