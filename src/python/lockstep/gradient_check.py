"""lockstep.check()"""

import json
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .capturing import Capture
from .checkpoint import open_checkpoint
from .container import as_real
from .examples import Example, in_mode
from .exporting import export, isolated, with_losses
from .loss_state import BatchLoss
from .packing import pack
from .self_check import same_draws
from .snapshots import preserved
from .stepping import Batch, labelled_outputs, plain_kernels, state_of
from .training import PathLike, TrainError, find_program, train
from .wrapping import Loss

Gradients = dict[str, Tensor]

# After one such step, the momentum slot is the gradient itself.
_ONE_STEP = {"optimizer": "sgd", "momentum": 0.9, "steps": 1, "shuffle": False, "log_every": 1}
_SLOT = ".momentum_buffer"
# With any other option, the step could differ from PyTorch's for a good reason.
_OPTIONS = (
    "device",
    "precision",
    "seed",
    "ranks",
    "threads",
    "loader_threads",
    "micro_batch",
    "accumulate",
    "transport",
    "hang_timeout",
    "loss_scale",
    "quantum_bits",
    "monitor_every",
)
# A gradient is rounding noise if it is below _SMALL of the largest, and changes by more than
# _UNSTABLE of itself with the weights' last bit. A sound one changes by about 1e-7.
_SMALL = 1e-3
_UNSTABLE = 1e-4


@dataclass(frozen=True)
class CheckResult:
    """How far the binary's gradients are from PyTorch's. docs/pytorch.md defines the error."""

    error: float
    name: str  # of the parameter with that error, which is the worst
    loss: float
    eager_loss: float
    grain: int
    errors: dict[str, float] = field(repr=False)

    def __str__(self) -> str:
        return (
            f"worst relative gradient error {self.error:.1e}, in {self.name}; "
            f"loss {self.loss:.7g}, and {self.eager_loss:.7g} in PyTorch"
        )


def check(
    model: nn.Module,
    batch: Any,
    *,
    loss: Loss | None = None,
    targets: Any = None,
    batch_loss: BatchLoss | None = None,
    program: PathLike | None = None,
    **options: Any,
) -> CheckResult:
    """Runs one step of the binary on `batch`, and prints its worst gradient error against PyTorch.

    The first arguments are export()'s. `program` and `options` are train()'s, such as `device`,
    `precision`, `seed` and `ranks`. The model is left as it was.
    """
    for name in sorted(options.keys() - set(_OPTIONS)):
        raise TypeError(f"check() has no option {name}; it takes {', '.join(_OPTIONS)}")
    program = find_program(program)
    with tempfile.TemporaryDirectory(prefix="lockstep-check-") as temporary:
        file, data, out = (Path(temporary, name) for name in ("net.lockstep", "data.h5", "run"))
        with isolated():
            module, fields = with_losses(model, batch, loss, targets, batch_loss)
        rows = pack(fields, data)
        export(
            model, batch, file, loss=loss, targets=targets, batch_loss=batch_loss, max_batch=rows
        )
        description = _description_in(file)
        # Unequal grains show whether a mean over valid targets is the whole batch's.
        grain = rows if description.get("couples_samples") else min(rows // 2 + 1, rows - 1) or 1
        options |= _ONE_STEP | {"batch": rows, "grain": grain}
        [step] = [
            line
            for line in train(file, data, out, program=program, quiet=True, **options).metrics
            if line["kind"] == "train"
        ]
        if step.get("skipped"):
            raise TrainError("the step overflowed in fp16; give a lower loss_scale, or use bf16")
        got = _read_gradients(out)

    with isolated():
        draws = _draws_of(module, fields, description, options.get("seed") or 0)
        eager_step = partial(_eager_step, module, fields, draws)
        eager_loss, expected = eager_step(None)
        errors = _errors(got, expected, lambda seed: eager_step(seed)[1])
    name = max(errors, key=errors.__getitem__)
    result = CheckResult(errors[name], name, step["loss"], eager_loss, grain, errors)
    print(result)
    return result


def _description_in(file: Path) -> Any:
    with file.open("rb") as stream:
        header = stream.read(int.from_bytes(stream.read(8), "little"))
    return json.loads(json.loads(header)["__metadata__"]["lockstep"])


def _read_gradients(run: Path) -> Gradients:
    with open_checkpoint(run) as checkpoint:
        slots = checkpoint.group("optimizer")
        return {name.removesuffix(_SLOT): torch.as_tensor(x[()]) for name, x in slots.items()}


def _draws_of(
    model: nn.Module, batch: Batch, description: Any, seed: int
) -> Callable[[], AbstractContextManager[None]]:
    """Makes a context in which PyTorch draws the binary's numbers."""
    ops = {node["op"] for graph in description["graphs"] for node in graph["nodes"]}
    may_draw = ("lockstep.uniform", "lockstep.dropout_mask", "lockstep.attention")
    if not any(op.startswith(may_draw) for op in ops):
        return nullcontext
    # Only traces tell which axis of each draw is the samples'.
    state = {name: value.detach().cpu() for name, value in state_of(model).items()}
    capture = Capture(Example(model, state, batch), description["grain"], training=True)
    rows = len(next(iter(batch.values())))
    return partial(same_draws, capture.small_traces["train"][0], seed, rows)


@contextmanager
def _on_copies(model: nn.Module) -> Iterator[None]:
    """The model keeps its own tensor objects, with their hooks, but on new memory of the CPU."""
    before = [(x, x.data, x.grad) for x in state_of(model).values()]
    try:
        for x, data, _ in before:
            x.grad, x.data = None, data.to("cpu", copy=True)
        with preserved(model):
            yield
    finally:
        for x, data, gradient in before:
            x.grad, x.data = None, data
            x.grad = gradient


def _eager_step(
    model: nn.Module,
    batch: Batch,
    draws: Callable[[], AbstractContextManager[None]],
    jitter_seed: int | None,
) -> tuple[float, Gradients]:
    """A plain backward(), so that a fault of the capture cannot be in the reference too."""
    with _on_copies(model), in_mode(model, training=True), plain_kernels(), torch.enable_grad():
        parameters = dict(model.named_parameters())
        if jitter_seed is not None:
            torch.default_generator.manual_seed(jitter_seed)
            for x in parameters.values():
                if x.is_floating_point() or x.is_complex():
                    x.data *= 1 + 2**-22 * torch.randn(x.shape)
        with draws():
            output = model(**{name: value.clone() for name, value in batch.items()})
            loss = labelled_outputs(output, training=True)["loss", "loss"]
            loss.backward()
        gradients = {name: x.grad for name, x in parameters.items() if x.grad is not None}
    return float(loss.detach()), {name: as_real(x.to_dense()) for name, x in gradients.items()}


def _norm(x: Tensor) -> float:
    return float(x.detach().double().norm())


def _scales(expected: Gradients, jittered: Callable[[int], Gradients]) -> dict[str, float]:
    """What each error is relative to: the gradient's norm, unless that is only rounding noise."""
    norms = {name: _norm(x) for name, x in expected.items()}
    largest = max(norms.values())
    noise = {name for name, norm in norms.items() if norm == 0}
    small = {name for name, norm in norms.items() if 0 < norm < _SMALL * largest}
    # Twice, because the noise in a single number may come out the same.
    for again in map(jittered, (1, 2) if small else ()):
        noise |= {x for x in small if _norm(again[x] - expected[x]) > _UNSTABLE * norms[x]}
    by_layer: dict[str, float] = {}
    for name in norms.keys() - noise:
        layer = name.rpartition(".")[0]
        by_layer[layer] = max(norms[name], by_layer.get(layer, 0))
    return norms | {name: by_layer.get(name.rpartition(".")[0], largest) for name in noise}


def _errors(
    got: Mapping[str, Tensor], expected: Gradients, jittered: Callable[[int], Gradients]
) -> dict[str, float]:
    """A gradient that only one side has is 0 on the other."""
    expected = expected | {x: torch.zeros_like(got[x]) for x in got if x not in expected}
    errors = {}
    for name, scale in _scales(expected, jittered).items():
        difference = _norm(expected[name].double() - got.get(name, 0))
        error = difference / scale if scale else math.inf if difference else 0.0
        errors[name] = math.inf if math.isnan(error) else error
    return errors
