"""lockstep.export()"""

import io
import logging
import operator
import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .batch_loss import DEFAULT_MAX_BATCH, WithBatchLoss, split
from .batchwise import Combination, analyse, coupling_in_many_rows
from .capturing import Capture, Graphs, refuse_unsupported_ops
from .container import as_real, write_file
from .description import describe_tensors, tensor_entry
from .encoding import Constants, Json, type_of
from .errors import ExportError
from .examples import Example, in_mode
from .graphs import Mode, Trace
from .loss_state import BatchLoss
from .stepping import Batch, state_of
from .wrapping import Loss, wrapped

__all__ = ["export", "tensor_entry", "wrapped"]

TESTED_TORCH = "2.14"
_MAX_GRAIN = 2**20
_DRAWS = ("lockstep.uniform.default", "lockstep.dropout_mask.default")


@contextmanager
def isolated() -> Iterator[None]:
    """Shuts out the caller's settings, and what PyTorch and the model print in each trial step."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


def _state_on_cpu(model: nn.Module) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    trained: dict[int, str] = {}  # by address
    for name, value in state_of(model).items():
        is_plain = type(value.data) is Tensor and value.layout == torch.strided
        if not is_plain or value.is_meta or value.is_quantized:
            raise ExportError(
                f"{name} is sparse, quantised, sharded or on the meta device. Export the model "
                "with plain dense tensors"
            )
        is_trained = value.requires_grad and value.numel() > 0
        if is_trained and (other := trained.setdefault(value.data_ptr(), name)) != name:
            raise ExportError(
                f"{other} and {name} are two parameters in the same memory. To tie them, assign "
                "the one Parameter to both modules"
            )
        state[name] = value.detach().cpu()
    return state


def _check_batch_norms(model: nn.Module) -> list[str]:
    """Returns warnings."""
    norms = {name: one for name, one in model.named_modules() if isinstance(one, _BatchNorm)}
    set_apart = [name for name, norm in norms.items() if model.training and not norm.training]
    with in_mode(model, training=True):
        moving = [name for name, one in norms.items() if one.training and one.track_running_stats]
    for name in moving:
        if norms[name].momentum is None:
            raise ExportError(
                f"the batch norm {name} has momentum=None, a cumulative average that lockstep does "
                "not keep. Give it a momentum, such as 0.1"
            )
    return [
        f"the batch norm {name} is in evaluation mode, but model.train() switches it back, and so "
        "does a run. To keep its statistics fixed, call its eval() in the model's own train()"
        for name in set_apart
        if name in moving
    ][:1]


def _warnings_of(combination: Combination) -> Iterator[str]:
    if combination.couples_samples:
        yield (
            f"the model couples its samples: {combination.couples_samples}. It sees one grain at "
            "a time, as it would see one GPU's share under DDP, so the grain changes the result"
        )
    if combination.inexact_metrics:
        yield (
            f"{', '.join(combination.inexact_metrics)}: neither a mean nor a sum over the samples, "
            "so a run reports the mean of the grains' values"
        )


def _captured(
    example: Example, rows: int, constants: Constants, written: Collection[str] = ()
) -> tuple[Capture, dict[Mode, list[Trace]], tuple[Graphs, Graphs]]:
    """The capture of training, the small traces of all modes, and both captures' graphs."""
    training = Capture(example, rows, training=True)
    evaluation = Capture(example, rows, training=False, written={*training.written(), *written})
    small = training.small_traces | evaluation.small_traces
    refuse_unsupported_ops([trace for traces in small.values() for trace in traces])
    return training, small, (training.finish(constants), evaluation.finish(constants))


def _head_graphs(
    head: Example, max_batch: int, constants: Constants, written: Collection[str]
) -> Graphs:
    training, _, parts = _captured(head, max_batch, constants, written)
    if changed := sorted(training.written()):
        raise ExportError(
            f"batch_loss changes {changed[0]}, which lockstep does not keep. Move that into the "
            "model, or give a batch norm track_running_stats=False"
        )
    graphs = [graph | {"mode": f"batch_{graph['mode']}"} for x in parts for graph in x.encoded]
    if any(node["op"] in _DRAWS for graph in graphs for node in graph["nodes"]):
        raise ExportError(
            "batch_loss draws random numbers. Draw them in the model, and return them"
        )
    return Graphs(graphs, parts[0].traces)


def _entries(fields: Batch) -> list[Json]:
    return [{"name": name} | type_of(as_real(x[0])) for name, x in fields.items()]


def _write(whole: Example, grain: int, max_batch: int, path: Path) -> Combination:
    halves = split(whole) if isinstance(whole.model, WithBatchLoss) else None
    example = halves.tower if halves else whole
    constants = Constants()
    training, small, parts = _captured(example, grain, constants)
    combination = Combination()
    if len(small["train"]) > 1 and len(small["evaluate"]) > 1:
        # Weights that start at 0 would hide the terms of the loss that they multiply.
        state = example.perturbed_state()
        combination = analyse(small["train"] + small["evaluate"], state, example.batch)
        combination.couples_samples = combination.couples_samples or coupling_in_many_rows(
            parts[0].traces, state, example.batch, combination.reduction
        )
    head = Graphs()
    if halves:
        head = _head_graphs(halves.head, max_batch, constants, training.written())
        combination = Combination(couples_samples=combination.couples_samples)
    graphs = [graph for part in (*parts, head) for graph in part.encoded]
    values = {**whole.state, **constants.tensors}
    entries, tensors = describe_tensors(
        whole.model, values, graphs, parts[0].traces + head.traces, training.written()
    )
    description: dict[str, Json] = {
        "torch": torch.__version__,
        "grain": grain,
        "reduction": combination.reduction,
        "summed_metrics": combination.summed_metrics,
        "fields": _entries(whole.batch),
        "tensors": entries,
        "graphs": graphs,
    }
    if halves:
        description["batch_outputs"] = _entries(halves.head.batch)
    if combination.couples_samples:
        description["couples_samples"] = combination.couples_samples
    write_file(path, description, tensors)
    return combination


def with_losses(
    model: nn.Module, batch: Any, loss: Loss | None, targets: Any, batch_loss: BatchLoss | None
) -> tuple[nn.Module, dict[str, Tensor]]:
    """As wrapped(), for a loss of the whole batch too."""
    if batch_loss is not None and (loss is not None or targets is not None):
        raise ExportError("give batch_loss= alone, and let the model return the targets for it")
    module, fields = wrapped(model, batch, loss, targets)
    return module if batch_loss is None else WithBatchLoss(module, batch_loss), fields


def export(
    model: nn.Module,
    batch: Any,
    path: str | os.PathLike[str],
    *,
    loss: Loss | None = None,
    targets: Any = None,
    grain: int | None = None,
    batch_loss: BatchLoss | None = None,
    max_batch: int = DEFAULT_MAX_BATCH,
) -> None:
    """Writes the model's training step, evaluation and prediction to a .lockstep file.

    `model(**batch)` returns the loss, or a dict with "loss". Its further scalars become metrics,
    and "logits", or else its first output with a row for each sample, is the prediction. With
    `loss` and `targets`, `batch` is the model's input: the step is `loss(model(x), y)`, on data
    with the fields x and y. With `batch_loss`, the model returns a dict of outputs with a row for
    each sample, and the loss is `batch_loss(**outputs)` of the whole global batch, which may have
    up to `max_batch` samples.

    The file serves grains of up to `grain` rows, by default as many as the batch has. The model is
    left as it was, except that lazy modules are initialised. Raises ExportError for anything that
    the file could not keep.
    """
    target = Path(path)
    if target.suffix != ".lockstep":
        raise ExportError(f"{target} must end in .lockstep, by which `lockstep train` knows it")
    if not target.parent.is_dir():
        raise ExportError(f"the folder {target.parent} does not exist")
    for name, rows in {"grain": grain, "max_batch": max_batch}.items():
        if rows is not None and not 1 <= operator.index(rows) <= _MAX_GRAIN:
            raise ExportError(f"{name}={rows} must be from 1 to {_MAX_GRAIN}")
    if not torch.__version__.startswith(f"{TESTED_TORCH}."):
        warnings.warn(
            f"PyTorch {torch.__version__} is untested: lockstep.export() is tested with "
            f"{TESTED_TORCH}. Run lockstep.check() on this model",
            stacklevel=2,
        )
    with isolated():
        module, fields = with_losses(model, batch, loss, targets, batch_loss)
        example = Example(module, _state_on_cpu(module), fields)
        messages = _check_batch_norms(module)
        messages += _warnings_of(
            _write(example, int(grain or example.size), int(max_batch), target)
        )
    for message in messages:
        warnings.warn(message, stacklevel=2)
