"""Writes tests/fixtures/captured: exported models of the gallery, with PyTorch's gradients.

They keep PyTorch out of `make test`, and show that files of this format still open.
Run it with src/python and tests/torch on PYTHONPATH.
"""

from pathlib import Path

import gallery
import lockstep
import numpy as np

FOLDER = Path(__file__).resolve().parents[2] / "tests/fixtures/captured"
# Between them: scatters, complex numbers, convolutions, valid targets, and written buffers.
NAMES = ("graph_attention", "denoiser", "detector", "quantiser")
ROWS = 7


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    for name in NAMES:
        model, data = gallery.make(name)
        batch = {field: values[:ROWS] for field, values in data.items()}
        lockstep.export(model, batch, FOLDER / f"{name}.lockstep", grain=3)
        output = model(**batch)
        loss = output["loss"] if isinstance(output, dict) else output
        loss.backward()
        arrays = {field: values.numpy() for field, values in batch.items()}
        gradients = {key: weights.grad.numpy() for key, weights in model.named_parameters()}
        np.savez(FOLDER / f"{name}-data.npz", **arrays)
        np.savez(FOLDER / f"{name}-expected.npz", loss=loss.item(), **gradients)


if __name__ == "__main__":
    main()
