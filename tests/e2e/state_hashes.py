"""Records what a build computes, to show that a refactoring changes no bit.

    LOCKSTEP_BUILD=old/build python3 tests/e2e/state_hashes.py record hashes.json
    python3 tests/e2e/state_hashes.py check hashes.json [--only 'gpt*/cpu/*']

Each built-in model and ONNX fixture trains for a few steps, in each precision, on the CPU and
through the CUDA double. The record holds the state hash and a digest of the logged metrics. The
double's depend on this machine's BLAS, so record and check on one machine. golden.py holds the CPU
to fixed hashes.
"""

import argparse
import fnmatch
import hashlib
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from onnx_files import EXPORTS, OnnxFiles
from runner import BUILD, Lockstep, metrics
from test_cuda_models import MODELS, recipe_of
from test_onnx import PLAIN_EXPORTS

COMMON = {"steps": 3, "optimizer": "adamw", "lr": 0.001, "weight_decay": 0.01, "clip_norm": 0.5}
COMMON |= {"threads": 1, "log_every": 1, "monitor_every": 2}
# An mlp wide enough for several buckets, and each of the other update rules.
VARIANTS = {
    "wide": {"hidden": "1024,640", "batch": 6, "grain": 2, "np": 2},
    "sgd": {"optimizer": "sgd", "momentum": 0.9},
    "rmsprop": {"optimizer": "rmsprop", "momentum": 0.9},
    "frozen": {"freeze": "fc1.*"},
}


def recipes(folder):
    onnx = OnnxFiles(folder)
    found = {name: recipe_of(name, folder) | COMMON for name in MODELS}
    found |= {f"mlp-{name}": found["mlp"] | options for name, options in VARIANTS.items()}
    for name in [*EXPORTS, *PLAIN_EXPORTS, "dropout"]:
        found[f"onnx-{name}"] = onnx.recipe(name, "vit" if name == "dropout" else None) | COMMON
    return found


def compute(pattern, folder):
    programs = {
        "cpu": Lockstep(),
        "cuda": Lockstep(
            BUILD / "lockstep-double", {"CUDA_DOUBLE_GPUS": "0,1", "OPENBLAS_NUM_THREADS": "1"}
        ),
    }
    by_name = recipes(folder)

    def run(key):
        name, device, precision = key.split("/")
        out = folder / "runs" / key
        try:
            state = programs[device].train(out, device=device, precision=precision, **by_name[name])
        except AssertionError as error:
            return f"failed: {str(error).splitlines()[-1]}"
        log = json.dumps(metrics(out), sort_keys=True).encode()
        return f"{state} {hashlib.sha256(log).hexdigest()[:12]}"

    keys = [
        f"{name}/{device}/{precision}"
        for name in by_name
        for device in programs
        for precision in ("fp32", "bf16", "fp16")
    ]
    keys = fnmatch.filter(keys, pattern)
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(keys, pool.map(run, keys), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--only", default="*", help="a glob over MODEL/DEVICE/PRECISION")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = compute(arguments.only, Path(folder))
    if arguments.action == "record":
        arguments.file.write_text(json.dumps(results, indent=1) + "\n")
        wrong = {key: got for key, got in results.items() if got.startswith("failed")}
    else:
        recorded = json.loads(arguments.file.read_text())
        wrong = {key: got for key, got in results.items() if got != recorded[key]}
    for key, got in wrong.items():
        print(f"{key}: {got}")
    print(f"{len(results) - len(wrong)} of {len(results)} runs are in order")
    return 1 if wrong or not results else 0


if __name__ == "__main__":
    sys.exit(main())
