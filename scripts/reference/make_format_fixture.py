"""Writes tests/fixtures/format-N-runs.tar.xz with the release that writes checkpoint format N.

Usage: make_format_fixture.py PATH/TO/lockstep

Each case is a folder with its data, a packed copy, a half-finished run on each, an export, and in
expected.json the release's own results. The folder "captured" has a PyTorch model's file and a
half-finished run of it. Never replace an archive: add the next format's.
"""

import json
import shutil
import subprocess
import sys
import tarfile
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

FIXTURES = Path(__file__).parents[2] / "tests/fixtures"
WORK = Path("/tmp/data")  # checkpoints record the paths of their data
ROWS = 24
TRAINING = "--hidden 3 --batch 8 --grain 4 --steps 8 --lr 0.01"

# The data's name, the options that read it, and the further options of training.
CASES = {
    "named": ("data.csv", "", "--optimizer adam --freeze fc1.bias"),
    "offset": (
        "data.csv",
        "--label-column last --label-offset 1 --keep-columns 1",
        "--momentum 0.9",
    ),
    "targets": ("data.csv", "--label-column width,Top_Speed --loss mse", ""),
    "images": ("data.npz", "--divide-by 255", "--mean 0.2 --std 0.5 --augment flip"),
    "byte-targets": ("data.npz", "--loss mse", "--optimizer adam"),
    "averaged": (
        "data.csv",
        "",
        "--optimizer lamb --ema-decay 0.5 --class-weights 1,2,3 --val-data data.csv --val-every 2 "
        "--metrics f1 --best-by f1 --patience 9",
    ),
}


def write_data(case: str, path: Path) -> None:
    random = np.random.default_rng(list(CASES).index(case))
    numbers = random.normal(size=(ROWS, 4)).round(2)
    rows: list[list[Any]] = []
    if case in ("named", "averaged"):
        rows = [["id", "Petal_Length", "stem-width", "label"]]
        rows += [[i + 1, *numbers[i, :2], ["rose", "Iris", "fern"][i % 3]] for i in range(ROWS)]
    elif case == "offset":  # no header, and a first column that counts the rows
        rows = [[i, *numbers[i, :2], i % 3 + 1] for i in range(ROWS)]
    elif case == "targets":
        rows = [["mass", "Top_Speed", "age", "width"], *numbers.tolist()]
    elif case == "images":  # dark, and with the channels last
        np.savez(path, x=random.integers(0, 90, (ROWS, 4, 5, 3), np.uint8), y=np.arange(ROWS) % 3)
    else:
        pixels = random.integers(0, 256, (ROWS, 1, 2, 2), np.uint8)
        np.savez(path, x=pixels, y=255 - pixels)
    if rows:
        path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def run_in(folder: Path, program: Path, command: str) -> Any:
    line = [str(program), *command.split(), "--json"]
    return json.loads(subprocess.check_output(line, cwd=folder))


def take_final_weights(run: Path) -> dict[str, Any]:
    """Removes the run."""
    with h5py.File(run / "checkpoints/step-00000008.h5") as file:
        weights = {name: tensor[()].tolist() for name, tensor in file["model"].items()}
    shutil.rmtree(run)
    return weights


def write_captured(program: Path) -> None:
    folder = WORK / "captured"
    folder.mkdir()
    run = partial(run_in, folder, program)
    shutil.copy(FIXTURES / "captured/quantiser.lockstep", folder / "net.lockstep")
    shutil.copy(FIXTURES / "captured/quantiser-data.npz", folder / "data.npz")
    options = "--model net.lockstep --data data.npz --optimizer adamw --batch 5 --grain 2 --steps 8"
    run(f"train {options} --out run --stop-at-step 4")
    run(f"train {options} --out whole")
    expected = {
        "options": options.split(),
        "state_hash": run("inspect run")["state_hash"],
        "loss": run("eval run --data data.npz")["loss"],
        "final_weights": take_final_weights(folder / "whole"),
    }
    (folder / "expected.json").write_text(json.dumps(expected))


def write_case(program: Path, case: str) -> int:
    """Returns the checkpoint format."""
    folder = WORK / case
    folder.mkdir()
    run = partial(run_in, folder, program)
    data, reading, training = CASES[case]
    write_data(case, folder / data)
    run(f"pack --data {data} {reading} --out packed.h5")
    options = f"{reading} {training} {TRAINING}".split()
    train = f"train {' '.join(options)} --threads 1"
    run(f"{train} --data {data} --out run --stop-at-step 4")
    run(f"{train} --data packed.h5 --out packed-run --stop-at-step 4")
    run(f"{train} --data {data} --out whole")
    run("export run --out export.safetensors")
    run(f"predict run --data {data} --out output.h5")
    with h5py.File(folder / "output.h5") as file:
        output = file["output"][()].tolist()
    (folder / "output.h5").unlink()

    inspected = run("inspect run")
    expected = {
        "data": data,
        "options": options,
        "state_hash": inspected["state_hash"],
        "class_names": inspected["class_names"],
        "loss": run(f"eval run --data {data}")["loss"],
        "output": output,
        "final_weights": take_final_weights(folder / "whole"),
    }
    (folder / "expected.json").write_text(json.dumps(expected))
    return int(inspected["format_version"])


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def main() -> None:
    WORK.mkdir()
    try:
        program = Path(sys.argv[1]).resolve()
        (version,) = {write_case(program, case) for case in CASES}
        write_captured(program)
        with tarfile.open(FIXTURES / f"format-{version}-runs.tar.xz", "x:xz") as archive:
            for case in [*CASES, "captured"]:
                archive.add(WORK / case, case, filter=without_owner)
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
