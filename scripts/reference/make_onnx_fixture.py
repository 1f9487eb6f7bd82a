"""Writes tests/fixtures/onnx.tar.xz: ONNX files, and what PyTorch computes for them in float64.

Run it with an interpreter that has torch, onnx and onnxscript.

The members NAME-torchscript.onnx come from an earlier lockstep_onnx.export() that could use the
TorchScript exporter. They cannot be made again, so they are copied from the existing archive. If
you change a family, its member no longer matches NAME.npz.
"""

import copy
import io
import json
import lzma
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import lockstep_onnx
import numpy as np
import onnx
import onnx_families as families
import torch
import torch.nn.functional as F
import torch_models
from onnx_families import FAMILIES, Family
from torch import Tensor, nn

FIXTURE = Path(__file__).resolve().parents[2] / "tests/fixtures/onnx.tar.xz"
SAMPLES = 7
GRAIN = 4


def perturbed(module: nn.Module) -> nn.Module:
    """No weight is 1 and no bias 0. The values are short, so that the archive is small."""
    with torch.no_grad():
        for tensor in module.parameters():
            tensor.copy_(torch.round((tensor + 0.2 * torch.randn_like(tensor)) * 256) / 256)
    return module


def draw_data(family: Family) -> tuple[Tensor, Tensor]:
    shape = (SAMPLES, *family.sample)
    x = (
        torch.randint(families.VOCABULARY, shape)
        if family.tokens
        else torch.randn(shape).half().float()
    )
    if family.loss == "mse":
        return x, torch.randn(SAMPLES, *family.target)
    y = torch.randint(families.CLASSES, (SAMPLES, *family.target))
    if family.target:
        y.view(SAMPLES, -1)[0, :3] = -100
    return x, y


def summed_loss(family: Family, output: Tensor, y: Tensor) -> Tensor:
    if family.loss == "mse":
        return F.mse_loss(output, y.to(output.dtype), reduction="none").mean(1).sum()
    if family.loss == "output":
        return families.focal_loss(output, y).sum()
    scores = output.transpose(1, 2) if output.dim() == 3 else output
    return F.cross_entropy(scores, y, reduction="sum")


def reference(
    family: Family, start: nn.Module, x: Tensor, y: Tensor, dtype: torch.dtype
) -> dict[str, Tensor]:
    """One step's loss and gradients, a grain at a time; and the output in eval mode."""
    module = copy.deepcopy(start).to(dtype)
    x = x if family.tokens else x.to(dtype)
    results = {"output": copy.deepcopy(module).eval()(x).detach()}
    targets = SAMPLES if family.loss == "mse" else int((y >= 0).sum())
    pairs = zip(x.split(GRAIN), y.split(GRAIN), strict=True)
    loss = torch.stack([summed_loss(family, module(a), b) for a, b in pairs]).sum() / targets
    loss.backward()
    results["loss"] = loss.detach()
    for name, parameter in module.named_parameters():
        if parameter.grad is not None:
            results[f"gradient/{name}"] = parameter.grad
    # Statistics that move as lockstep's do when the batch is one grain.
    whole = copy.deepcopy(start).to(dtype)
    whole(x)
    results |= {f"moved/{name}": t for name, t in whole.named_buffers() if "running" in name}
    return results


def write_family(folder: Path, name: str, family: Family) -> None:
    torch.manual_seed(0)
    module = perturbed(family.build())
    x, y = draw_data(family)
    own_loss: dict[str, Any] = (
        {"loss": families.focal_loss, "targets": y} if family.loss == "output" else {}
    )
    lockstep_onnx.export(module, x, folder / f"{name}-dynamo.onnx", **own_loss)
    exact = reference(family, module, x, y, torch.float64)
    rounded = reference(family, module, x, y, torch.float32)
    arrays = {key: value.float() for key, value in exact.items()}
    arrays |= {f"error/{key}": (rounded[key] - value).norm() for key, value in exact.items()}
    arrays |= {f"start/{key}": value for key, value in module.state_dict().items()}
    about = json.dumps({"loss": family.loss, "batch": SAMPLES, "grain": GRAIN})
    plain: dict[str, Any] = {key: value.numpy() for key, value in arrays.items()}
    np.savez(folder / f"{name}.npz", x=x.numpy(), y=y.numpy(), about=about, **plain)

    if name in ("resnet", "vit", "gpt"):
        write_plain_exports(folder, name, module, x)


def plain_export(module: nn.Module, x: Tensor, path: Path, **options: Any) -> None:
    """As someone would who has not read the docs. Only the paths of this machine are taken out."""
    torch.onnx.export(
        copy.deepcopy(module), (x,), path, input_names=["x"], external_data=False, **options
    )
    model = onnx.load(path)
    for node in model.graph.node:
        kept = [note for note in node.metadata_props if note.key == "namespace"]
        node.ClearField("metadata_props")
        node.metadata_props.extend(kept)
    onnx.save(model, path)


def write_plain_exports(folder: Path, name: str, module: nn.Module, x: Tensor) -> None:
    training = {
        "dynamo": False,
        "training": torch.onnx.TrainingMode.TRAINING,
        "do_constant_folding": False,
    }
    dynamic = {"dynamic_shapes": ({0: torch.export.Dim("batch")},), "verbose": False}
    old = 13 if name == "resnet" else 14  # the first with scaled_dot_product_attention
    plain_export(
        module,
        x,
        folder / f"{name}-old.onnx",
        opset_version=old,
        dynamic_axes={"x": {0: "batch"}},
        **training,
    )
    plain_export(
        module, x, folder / f"{name}-new.onnx", opset_version=23, optimize=False, **dynamic
    )
    plain_export(module, x, folder / f"{name}-fixed.onnx", optimize=False, verbose=False)
    module = copy.deepcopy(module).eval()
    plain_export(module, x, folder / f"{name}-inference.onnx", **dynamic)
    plain_export(
        module,
        x,
        folder / f"{name}-inference-old.onnx",
        dynamo=False,
        dynamic_axes={"x": {0: "batch"}},
    )


class Centred(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x - x.mean(0))


class Unsupported(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.atan()).topk(2).values.atan()


def write_others(folder: Path) -> None:
    torch.manual_seed(0)
    images = torch.zeros(2, 3, 8, 8)
    noisy = nn.Sequential(nn.Dropout2d(0.25), nn.Dropout(0.5), families.ViT(0.1))
    others = {
        "cnn": (torch_models.build("cnn", (3, 8, 8), [4], families.CLASSES), images),
        "dropout": (perturbed(noisy), images),
        "centred": (Centred(12, families.CLASSES), torch.zeros(2, 12)),
        "unsupported": (Unsupported(12, families.CLASSES), torch.zeros(2, 12)),
    }
    for name, (module, x) in others.items():
        if name == "cnn":
            for tensor in module.parameters():
                tensor.data = torch.round(tensor.data * 64) / 64
        lockstep_onnx.export(module, x, folder / f"{name}.onnx")


def copy_torchscript_exports(folder: Path) -> None:
    with tarfile.open(FIXTURE) as old:
        for member in old:
            if member.name.endswith("-torchscript.onnx") and (file := old.extractfile(member)):
                (folder / member.name).write_bytes(file.read())


def main() -> None:
    torch.set_num_threads(1)
    archive = io.BytesIO()
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(fileobj=archive, mode="w") as tar:
        for name, family in FAMILIES.items():
            write_family(Path(scratch), name, family)
        write_others(Path(scratch))
        copy_torchscript_exports(Path(scratch))
        for path in sorted(Path(scratch).iterdir()):
            member = tarfile.TarInfo(path.name)
            member.size = path.stat().st_size
            tar.addfile(member, io.BytesIO(path.read_bytes()))
    FIXTURE.write_bytes(lzma.compress(archive.getvalue()))


if __name__ == "__main__":
    main()
