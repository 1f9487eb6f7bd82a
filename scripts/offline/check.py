"""Checks lockstep on this machine, and leaves a few files that explain any failure.

The files go to $OUT (default: ./lockstep-check). $PYTHON names an interpreter that has PyTorch.
The exit code is 1 if a case failed or did not finish.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import check_stages
from check_benchmark import Benchmark
from check_cases import Check, Stage
from check_process import interrupted
from check_report import Report, Verdict

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 520
# Seconds that earlier stages cannot take. The 10 that remain are for killing and clearing up.
SHARES = {
    "machine": 20,
    "ops": 50,
    "grains": 130,
    "layouts": 70,
    "nccl": 40,
    "benchmark": 130,
    "sanitizers": 70,
}
MPI_ON_LOOPBACK = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("give a number above 0")
    return float(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="check", description=__doc__)
    add = parser.add_argument
    add("device", nargs="?", choices=["cuda", "cpu"], default="cuda")
    add("stages", nargs="*", metavar="STAGE", help=f"from {', '.join(SHARES)} (default: all)")
    add("--lockstep", default=str(ROOT / "build/lockstep"), help="the program")
    add("--recipes", type=Path, help="a folder of them (default: jobs/gpu; on a CPU, jobs/bench)")
    add("--seconds", type=positive, default=SECONDS, help="the hard stop (default: %(default)s)")
    add("--hang-timeout", type=positive, default=20, help="in seconds (default: %(default)s)")
    options = parser.parse_intermixed_args()
    if unknown := set(options.stages) - set(SHARES):
        parser.error(f"there is no stage {min(unknown)}; choose from {', '.join(SHARES)}")
    if not shutil.which(options.lockstep):
        parser.error(f"{options.lockstep} is not a program; build it, or give --lockstep")
    folder = options.recipes or ROOT / ("jobs/gpu" if options.device == "cuda" else "jobs/bench")
    options.recipes = sorted(folder.glob("*.ini"))
    if not options.recipes:
        parser.error(f"{folder} has no .ini file")
    for recipe in options.recipes:
        if not {"model", "grain"} <= check_stages.read_recipe(recipe).keys():
            parser.error(f"{recipe} must set model and grain")
    return options


def run_stages(check: Check, chosen: list[str], start: float, seconds: float) -> None:
    makers: dict[str, Callable[[Check], Stage | str]] = {
        "machine": check_stages.machine,
        "ops": check_stages.ops,
        "grains": check_stages.grains,
        "layouts": check_stages.layouts,
        "nccl": check_stages.nccl,
        "sanitizers": check_stages.sanitizers,
    }
    stages = []
    with ExitStack() as cleanup:
        for name in SHARES:
            if name not in chosen:
                check.report.set_verdict(name, Verdict("SKIPPED", "it was not asked for"))
                continue
            kept = sum(SHARES[later] for later in chosen[chosen.index(name) + 1 :])
            check.deadline = start + seconds * (sum(SHARES.values()) - kept) / SECONDS
            if name != "machine" and "benchmark" in chosen and "benchmark" not in makers:
                benchmark = Benchmark(check)
                cleanup.callback(benchmark.stop)
                makers["benchmark"] = benchmark.stage
            stage = makers[name](check)
            if isinstance(stage, str):
                check.report.set_verdict(name, Verdict("SKIPPED", stage))
                continue
            stage.run()
            stage.retry()
            stages.append(stage)
    # Time that is left over goes to the retries that did not fit into their stage.
    for stage in stages:
        stage.retry()


def main() -> int:
    start = time.monotonic()
    options = parse_options()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: interrupted.set())
    os.environ.update(MPI_ON_LOOPBACK)
    report = Report(Path(os.environ.get("OUT") or "lockstep-check").resolve())
    # The other stages depend on what `machine` finds.
    chosen = [name for name in SHARES if name in ["machine", *(options.stages or SHARES)]]
    with tempfile.TemporaryDirectory(prefix="lockstep-check-") as scratch:
        check = Check(
            program=options.lockstep,
            device=options.device,
            recipes=options.recipes,
            python=os.environ.get("PYTHON") or sys.executable,
            hang_timeout=options.hang_timeout,
            scratch=Path(scratch),
            report=report,
        )
        run_stages(check, chosen, start, options.seconds)
    return 0 if report.close(time.monotonic() - start) else 1


if __name__ == "__main__":
    sys.exit(main())
