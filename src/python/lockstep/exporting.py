"""lockstep.export()"""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .container import as_real, checksum, write_file
from .encoding import Constants, Json, encode, type_of
from .passes import prepare
from .tracing import Batch, Mode, state_of, trace_step

MODES: tuple[Mode, ...] = ("train", "evaluate", "predict")


def tensor_entry(name: str, value: Tensor, role: str) -> Json:
    return {"name": name, "role": role, "crc32": checksum(value)} | type_of(as_real(value))


def export(model: nn.Module, batch: Batch, path: str | os.PathLike[str]) -> None:
    """Writes the model's training step, for grains of up to the batch's size."""
    grain = len(next(iter(batch.values())))
    constants = Constants()
    graphs: list[Json] = []
    for mode in MODES:
        model.train(mode == "train")
        for rows in range(1, grain + 1):
            some = {name: value[:rows] for name, value in batch.items()}
            graphs.append(encode(prepare(trace_step(model, some, mode)), constants))
    trained = {name for graph in graphs for name, _ in graph.get("gradients", [])}
    written = {name for graph in graphs for name, _ in graph.get("writes", [])}
    parameters = dict(model.named_parameters())

    def role_of(name: str) -> str:
        if name in parameters:
            return "parameter" if name in trained else "frozen"
        return "buffer" if name in written else "constant"

    tensors = state_of(model) | constants.tensors
    description: dict[str, Any] = {
        "torch": torch.__version__,
        "grain": grain,
        "fields": [{"name": name} | type_of(value[0]) for name, value in batch.items()],
        "tensors": [tensor_entry(name, value, role_of(name)) for name, value in tensors.items()],
        "graphs": graphs,
    }
    write_file(Path(path), description, tensors)
