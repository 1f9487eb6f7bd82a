"""The ONNX fixtures, which scripts/reference/make_onnx_fixture.py writes."""

import json
import shutil
import tarfile

import numpy as np
from files import write_hdf5
from runner import ROOT

FAMILIES = [
    "mlp",
    "resnet",
    "mobilenet_v2",
    "mobilenet_v3",
    "unet",
    "vit",
    "gpt",
    "signal",
    "focal",
]
# By lockstep_onnx.export(), now and when it could still use the TorchScript exporter.
EXPORTS = [f"{name}-{how}" for name in FAMILIES for how in ("dynamo", "torchscript")]
EXPORTS += ["tagger-dynamo"]


def accepted(model, out):
    """As lockstep_onnx.accept(). Protobuf merges an appended field, here 14, into the message."""
    entry = b"\x0a\x11lockstep.accepted\x12\x04true"
    out.write_bytes(model.read_bytes() + bytes([14 << 3 | 2, len(entry)]) + entry)
    return out


class OnnxFiles:
    def __init__(self, folder):
        self.folder = folder
        with tarfile.open(ROOT / "tests/fixtures/onnx.tar.xz") as archive:
            for member in archive:
                (folder / member.name).write_bytes(archive.extractfile(member).read())
        # TorchScript's exporter does not say that the class token is a parameter.
        shutil.copy(self.model("vit-old"), self.model("vit-unmarked"))
        accepted(self.model("vit-unmarked"), self.model("vit-old"))

    def model(self, name):
        return self.folder / f"{name}.onnx"

    def arrays(self, name, prefix=""):
        """PyTorch's results for the family of this model."""
        with np.load(self.folder / f"{name.split('-')[0]}.npz") as file:
            return {key.removeprefix(prefix): file[key] for key in file if key.startswith(prefix)}

    def recipe(self, name, family=None):
        """The model, its seven samples, and a batch of two grains."""
        arrays = self.arrays(family or name)
        data = self.folder / f"{(family or name).split('-')[0]}.h5"
        if not data.exists():
            write_hdf5(data, x=arrays["x"], y=arrays["y"])
        about = json.loads(str(arrays["about"]))
        return {"model": self.model(name), "data": data, "shuffle": False, **about}
