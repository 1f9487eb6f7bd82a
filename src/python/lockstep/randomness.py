"""Replaces PyTorch's random numbers with the binary's, in a trace and in an eager step.

A step is traced with `lockstep::draw`, since one trace cannot tell which axis is the samples'.
place_draws() finds that axis and puts `lockstep::uniform` or `lockstep::dropout_mask` there.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from .editing import by_name, insert, name_of, replace, value_of
from .errors import ExportError
from .origins import here
from .own_ops import dropout_mask, placed, uniform
from .random_rules import from_uniform

if TYPE_CHECKING:
    from .graphs import Trace

aten = torch.ops.aten

# During a step, the seed of PyTorch's generator is this plus the number of draws so far.
# checkpoint() saves and restores the generator, so a repeated draw gets its first stream again.
_FIRST_SEED = 0x6C6F636B << 32
_MOST_DRAWS = 2**32


@dataclass(frozen=True)
class SampleAxis:
    """Where the samples are in a draw. {T, N, D} has axis 1, and {N * T, D} has T per_row."""

    rank: int
    axis: int
    per_row: int


Axes = Mapping[int, SampleAxis]  # by stream; a draw without one is alike for the whole batch
_AXES: ContextVar[Axes] = ContextVar("axes")


def _laid_out(make: Callable[[list[int]], Tensor], size: Sequence[int], at: SampleAxis) -> Tensor:
    """Arranges the numbers of `make`, whose first axis is the rows, in a tensor of this size."""
    size = list(size)
    if len(size) != at.rank:  # the model squeezed a single row's axis away
        return make([1, *size]).reshape(size)
    if at.axis == 0 and at.per_row == 1:
        return make(size)
    before, extent, after = size[: at.axis], size[at.axis], size[at.axis + 1 :]
    rows = -(-extent // at.per_row)
    numbers = make([rows, *before, at.per_row, *after]).movedim(0, at.axis)
    numbers = numbers.reshape(*before, rows * at.per_row, *after)
    return numbers if rows * at.per_row == extent else numbers.narrow(at.axis, 0, extent)


def _numbers(size: Sequence[int], stream: int, at: SampleAxis | None) -> Tensor:
    if at is None:
        return uniform(size, stream, False)
    return _laid_out(lambda shape: uniform(shape, stream, True), size, at)


@torch.library.custom_op("lockstep::draw", mutates_args=())
def _draw(size: Sequence[int], stream: int) -> Tensor:
    return _numbers(size, stream, _AXES.get({}).get(stream)).contiguous()


_draw.register_fake(lambda size, stream: torch.empty(size, dtype=torch.float32))


def _next_stream() -> int:
    """The number of a new draw within own_draws(). Draws count from 0 in each step."""
    stream: int = torch.initial_seed() - _FIRST_SEED
    if not 0 <= stream < _MOST_DRAWS:
        raise ExportError(
            f"{here()}this draws after the model has set PyTorch's seed. A run's numbers follow "
            "from --seed, so remove manual_seed(), or keep fixed noise in a buffer"
        )
    torch.default_generator.manual_seed(_FIRST_SEED + stream + 1)
    return stream


class _OwnDraws(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace != "aten" or torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        name, named = func.overloadpacket.__name__, by_name(func, args, kwargs)
        if named.get("dropout_p") == 0:  # fused attention has the tag, whether or not it draws
            return func(*args, **kwargs)
        if named.get("generator") not in (None, torch.default_generator):
            raise ExportError(
                f"{here()}{name} draws from a torch.Generator, whose state a run cannot "
                "keep. Leave out generator=, or keep fixed noise in a buffer"
            )
        try:
            return from_uniform(name, lambda size: _draw(size, _next_stream()), named)
        except NotImplementedError:
            pass
        with self:  # where autograd is off, ops such as dropout arrive whole
            result = func.decompose(*args, **kwargs)
        if result is NotImplemented:
            raise ExportError(
                f"{here()}the random op {func} is not supported. Compute it from "
                "torch.rand() or torch.randn(), or store its draws as a field of the data"
            )
        return result


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """PyTorch's own asks whether x is empty, which a trace cannot tell of x[mask]."""
    if p == 0 or not train:
        return x
    kept = (_draw(x.shape, _next_stream()) >= p).to(x.dtype)
    return x * (kept / (1 - p) if p < 1 else kept)


def _dropout_in_place(x: Tensor, p: float, train: bool) -> Tensor:
    return x if p == 0 or not train else x.copy_(_dropout(x, p, train))


@contextmanager
def own_draws() -> Iterator[None]:
    """Goes around one step, with its backward pass, inside the function that make_fx traces.

    ATen's random ops then become ours, and a draw that checkpoint() repeats keeps its stream.
    """
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(_FIRST_SEED)
    try:
        with torch.library._scoped_library("aten", "IMPL") as library, _OwnDraws():
            library.impl("dropout", _dropout, "AutogradCPU")
            library.impl("dropout_", _dropout_in_place, "AutogradCPU")
            yield
    finally:
        torch.default_generator.set_state(state)


@contextmanager
def drawing(trace: "Trace", seed: int = 0, step: int = 0, position: int = 0) -> Iterator[None]:
    """Goes around one eager step, or a replay of a prepared graph, which then draws as the binary.

    `trace` is a prepared trace of the step's mode, of any size. `position` is the first row's place
    in the global batch. In a replay, a batch_share is its argument: the grain is the whole batch.
    """
    token = _AXES.set(trace.module.meta["sample_axes"])
    try:
        with placed(seed=seed, step=step, position=position), own_draws():
            yield
    finally:
        _AXES.reset(token)


def _sample_axis(sizes: Mapping[int, Sequence[int]]) -> SampleAxis | None:
    """From a draw's size for each number of rows."""
    rank = len(sizes[max(sizes)])
    alike = {rows: size for rows, size in sizes.items() if len(size) == rank}
    for axis in range(rank):
        extents = {size[axis] for size in alike.values()}
        if len(extents) > 1 or (len(alike) == 1 and extents == set(alike)):
            per_row = max(-(-size[axis] // rows) for rows, size in alike.items())
            return SampleAxis(rank, axis, per_row)
    return None


def _scalings(node: fx.Node, p: float) -> Iterator[fx.Node]:
    """The nodes that divide a copy of `node` by 1 - p."""
    for user in list(node.users):
        name, last = name_of(user), user.args[-1]
        if name in ("_to_copy", "copy", "expand"):
            is_source = node is user.args[1 if name == "copy" else 0]
            if is_source and value_of(user).shape == value_of(node).shape:
                yield from _scalings(user, p)
        elif name in ("mul", "div") and isinstance(last, float) and not user.kwargs:
            expected = 1 - p if name == "div" else 1 / (1 - p)
            if math.isclose(last, expected):
                yield user


def _use_dropout_masks(draw: fx.Node, at: SampleAxis) -> None:
    """(draw >= p) / (1 - p) becomes the one op that the back ends fuse."""
    size, stream = draw.args
    for kept in list(draw.users):
        p = kept.args[-1]
        if name_of(kept) == "ge" and isinstance(p, float) and 0 < p < 1:
            mask = insert(kept, _laid_out, lambda s, p=p: dropout_mask(s, stream, p), size, at)
            for scaled in list(_scalings(kept, p)):
                replace(scaled, insert(scaled, Tensor.to, mask, value_of(scaled).dtype))


def place_draws(traces: Sequence["Trace"]) -> Axes:
    """The traces are of one mode, and their sizes are static."""
    op = torch.ops.lockstep.draw.default
    draws = {x.rows: x.module.graph.find_nodes(op="call_function", target=op) for x in traces}
    sizes: dict[int, dict[int, Sequence[int]]] = {}
    for rows, nodes in draws.items():
        for node in nodes:
            sizes.setdefault(node.args[1], {})[rows] = node.args[0]
    if any(len(by_rows) < len(draws) for by_rows in sizes.values()):
        raise ExportError(
            "the model calls random ops more often for some batch sizes than for others, as a loop "
            "over the samples does. Draw for all samples in one call, such as torch.rand(len(x))"
        )
    axes = {stream: at for stream, by_rows in sizes.items() if (at := _sample_axis(by_rows))}
    for nodes in draws.values():
        for node in nodes:
            size, stream = node.args
            if stream in axes:
                _use_dropout_masks(node, axes[stream])
            replace(node, insert(node, _numbers, size, stream, axes.get(stream)))
    return axes
