"""The cases of scripts/reference/make_vision_fixture.py, and their files."""

import json
import sys

import numpy as np
from files import write_hdf5
from runner import ROOT

sys.path.append(str(ROOT / "scripts/reference"))
import vision_arrays

FIXTURE = np.load(ROOT / "tests/fixtures/vision.npz")
CASES = json.loads(FIXTURE["about"].tobytes())["cases"]


def weights_of(case):
    """Under PyTorch's names and shapes."""
    return {
        name: vision_arrays.weights(name, shape) if shape else np.array(0)
        for name, shape in CASES[case]["tensors"].items()
    }


def write_samples(case, path):
    x, labels = vision_arrays.samples(CASES[case]["seed"], CASES[case]["shape"])
    return write_hdf5(path, x=x, y=labels)
