#!/usr/bin/env python3
"""Kills a run with SIGKILL at random moments, restarts it on random layouts, and checks that it
ends with the state, the log and the best checkpoint of an undisturbed run."""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

# Nearly all the time goes into saving, so that is where most kills land.
RECIPE = """
    --data synthetic --synthetic-samples 100 --synthetic-shape 1x8x8 --model cnn --hidden 16
    --dropout 0.1 --batch 24 --grain 4 --optimizer adam --lr 0.003 --lr-decay 0.98
    --val-data synthetic --val-every 7 --checkpoint-every 1 --keep 2 --device cpu
""".split()  # noqa: SIM905

# All ranks stay on this machine, however few cores it has.
MPIRUN = """
    mpirun --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader
    --mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1
""".split()  # noqa: SIM905

PATIENCE_SECONDS = 120


def random_layout(chance: random.Random, program: Path, scratch: str) -> list[str]:
    ranks = chance.randint(1, 4)
    # A killed mpirun cannot remove its files.
    files = ["--mca", "orte_tmpdir_base", scratch, "--mca", "btl_vader_backing_directory", scratch]
    launcher = [*MPIRUN, *files, "-np", str(ranks)] if ranks > 1 else []
    threads = ["--threads", str(chance.randint(1, 3))]
    micro_batch = ["--micro-batch", str(chance.choice([4, 8, 24]))]
    return [*launcher, str(program), "train", *threads, *micro_batch]


def processes_of(job: subprocess.Popen[bytes]) -> list[int]:
    """The live processes in the job's session: mpirun gives each rank a group of its own."""
    pids = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = stat.read_bytes().rpartition(b")")[2].split()
            state, session, threads = fields[0], int(fields[3]), int(fields[17])
            if session == job.pid and (state != b"Z" or threads > 1):
                pids.append(int(stat.parent.name))
    return pids


def newest_step(run: Path) -> int:
    steps = [int(path.stem.removeprefix("step-")) for path in run.glob("checkpoints/step-*.h5")]
    return max(steps, default=0)


def run_and_kill(command: list[str], run: Path, chance: random.Random) -> None:
    """One kill in five counts from the launch, so that it can hit start-up and the resume."""
    early = chance.random() < 0.2
    target = 0 if early else newest_step(run) + chance.randint(1, 8)
    delay = chance.uniform(0, 0.5 if early else 0.02)
    with tempfile.TemporaryFile() as output:
        job = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        try:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while newest_step(run) < target and job.poll() is None and time.monotonic() < deadline:
                time.sleep(0.002)
            time.sleep(delay)
            was_healthy = job.poll() is None and time.monotonic() < deadline
        finally:
            while pids := processes_of(job):
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            job.wait()
        output.seek(0)
        text = output.read().decode(errors="replace")
    if not was_healthy or "set aside" in text:
        sys.exit(f"a job ended, hung or found a damaged checkpoint: {' '.join(command)}\n{text}")


def report_of(command: list[str]) -> Any:
    job = subprocess.run([*command, "--json"], capture_output=True, text=True)
    if job.returncode != 0:
        sys.exit(f"exit {job.returncode}: {' '.join(command)}\n{job.stderr}")
    return json.loads(job.stdout)


def result_of(program: Path, run: Path) -> dict[str, Any]:
    log = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    newest = report_of([str(program), "inspect", str(run)])
    return {
        "state hash": newest["state_hash"],
        "history": newest["history"],
        "log": [{**line, "samples_per_s": None} for line in log],
        "best.h5": report_of([str(program), "inspect", str(run / "best.h5")])["state_hash"],
        # Each job has an event file of its own.
        "files": sorted(
            path.relative_to(run) for path in run.rglob("*") if not path.match("*.tfevents.*")
        ),
    }


def soak(program: Path, folder: Path, scratch: str, kills: int, seed: int) -> None:
    chance = random.Random(seed)
    killed, undisturbed = folder / "killed", folder / "undisturbed"
    # The length is set only at the end, so that no machine is fast enough to outrun a kill.
    endless = [*RECIPE, "--out", str(killed), "--steps", str(10**9)]
    half_written = 0
    for _ in range(kills):
        run_and_kill([*random_layout(chance, program, scratch), *endless], killed, chance)
        half_written += any(killed.rglob("*.partial"))

    steps = newest_step(killed) + 10
    recipe = [*RECIPE, "--steps", str(steps)]
    report_of([*random_layout(chance, program, scratch), *recipe, "--out", str(killed)])
    report_of([str(program), "train", *recipe, "--out", str(undisturbed)])
    found, expected = result_of(program, killed), result_of(program, undisturbed)
    print(f"{kills} kills in {steps} steps; {half_written} left a half-written file")
    if differences := [name for name in expected if found[name] != expected[name]]:
        sys.exit(f"DIFFERENT from the undisturbed run: {', '.join(differences)}")
    print(f"the same as the undisturbed run: {', '.join(expected)} ({found['state hash']})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/lockstep"))
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the layouts and the moments")
    parser.add_argument("--folder", type=Path, help="an empty one to keep the two runs in")
    options = parser.parse_args()
    if options.folder and any(options.folder.glob("*")):
        parser.error(f"{options.folder} is not empty")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        soak(options.program.resolve(), folder, scratch, options.kills, options.seed)


if __name__ == "__main__":
    main()
