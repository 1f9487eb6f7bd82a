"""Trains the recipes of jobs/bench with lockstep and with PyTorch, and prints tables in Markdown.

Run it with a Python that has PyTorch, on an otherwise idle machine. Each side first tries its
configurations; then the best of each are run in turns, so that a drift of the machine hits both.
PyTorch runs both eagerly and, in its best eager configuration, compiled.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench_common import (
    CORES,
    ROOT,
    Result,
    count,
    lockstep_command,
    median_of,
    option_parser,
    print_table,
    run_json,
    speed_ratio,
)

RECIPES = ["mlp", "cnn", "resnet20", "mobilenet_v1", "gpt", "resnet50", "gpt2", "unet3d"]
WITHOUT_FEATURE_MAPS = {"mlp", "gpt"}
# Keeps glibc from handing PyTorch's large tensors back to the kernel after every op.
FAST_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(1 << 25), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


@dataclass
class Layout:
    ranks: int
    threads: int

    def __str__(self) -> str:
        return f"{self.ranks} ranks" if self.ranks > 1 else f"{self.threads} threads"


class Peer:
    """A running torch_peer.py. It sleeps between timings, so that it has to start only once."""

    def __init__(
        self, device: str, recipe: dict[str, str], layout: Layout, channels_last: bool, mode: str
    ):
        self.layout, self.channels_last = layout, channels_last
        self.name = f"{layout}{', DDP' * (layout.ranks > 1)}{', channels_last' * channels_last}"
        command = [
            sys.executable,
            str(ROOT / "scripts/reference/torch_peer.py"),
            json.dumps(recipe),
        ]
        command += ["--device", device, "--ranks", str(layout.ranks)]
        command += ["--threads", str(layout.threads), *["--channels-last"] * channels_last]
        command += ["--compile"] * (mode == "compiled")
        launched = time.perf_counter()
        self.process = subprocess.Popen(
            command,
            env=os.environ | FAST_MALLOC,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.version = self.read_line()["version"]
        self.launch_seconds = time.perf_counter() - launched
        self.read_line()  # its warm-up must not disturb another's timing

    def read_line(self) -> Result:
        assert self.process.stdout
        return dict(json.loads(self.process.stdout.readline() or sys.exit("PyTorch failed")))

    def run(self, seconds: float) -> Result:
        print(seconds, file=self.process.stdin, flush=True)
        return self.read_line()

    def stop(self) -> None:
        self.process.communicate()


@dataclass
class Comparison:
    name: str
    grain: str
    our_layout: Layout
    their_layout: str  # when eager
    their_version: str
    ours: list[Result]
    theirs: dict[str, list[Result]]  # by mode: eager or compiled
    our_launch: float
    their_launch: float  # these two are the least of any configuration
    their_peak_bytes: int


def try_in_turns(
    label: str, runs: Mapping[str, Callable[[], Result]], trials: int
) -> dict[str, Result]:
    """Each configuration's fastest trial: other load on the machine only ever slows one."""
    rounds = [{name: run() for name, run in runs.items()} for _ in range(trials)]
    best = {name: max((results[name] for results in rounds), key=speed_of) for name in runs}
    for name, result in best.items():
        print(f"{rate_text(speed_of(result)):>10} samples/s  {label}, {name}", file=sys.stderr)
    return best


def rate_text(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def speed_of(result: Result) -> float:
    return float(result["samples_per_s"])


def layouts(device: str, batch: int) -> list[Layout]:
    """All the cores in one process, and one process for each core."""
    many_ranks = device == "cpu" and CORES > 1 and batch % CORES == 0
    return [Layout(1, CORES), Layout(CORES, 1)] if many_ranks else [Layout(1, CORES)]


def time_launch(options: argparse.Namespace, path: Path) -> tuple[float, dict[str, str]]:
    """Seconds until a real run begins its first step, and the recipe as that run resolved it."""
    with tempfile.TemporaryDirectory() as folder:
        command = lockstep_command(options, "train", path)
        command += ["--device", options.device, "--out", folder, "--stop-at-step", "1"]
        launched = time.time()
        run_json(command)
        log = Path(folder, "metrics.jsonl")
        lines = [json.loads(line) for line in log.read_text().splitlines()]
        [step] = [line for line in lines if line["kind"] == "train"]
        recipe = run_json([options.lockstep, "inspect", "--json", folder])["recipe"]
        step_seconds = int(recipe["batch"]) / step["samples_per_s"]
        return log.stat().st_mtime - launched - step_seconds, recipe


def time_lockstep(options: argparse.Namespace, path: Path, layout: Layout) -> Result:
    command = [*lockstep_command(options, "bench", path), "--seconds", str(options.seconds)]
    command += ["--device", options.device, "--threads", str(layout.threads), "--profile", "false"]
    return run_json(command, layout.ranks)


def compare(options: argparse.Namespace, path: Path) -> Comparison:
    our_launch, recipe = time_launch(options, path)
    candidates = layouts(options.device, int(recipe["batch"]))
    our_trials = try_in_turns(
        f"{path.stem}: lockstep",
        {str(layout): partial(time_lockstep, options, path, layout) for layout in candidates},
        options.trials,
    )
    our_layout = max(candidates, key=lambda layout: speed_of(our_trials[str(layout)]))

    orders = [False] if recipe["model"] in WITHOUT_FEATURE_MAPS else [False, True]
    peers = [
        Peer(options.device, recipe, layout, order, "eager")
        for layout in candidates
        for order in orders
    ]
    runs = {peer.name: partial(peer.run, options.seconds) for peer in peers}
    their_trials = try_in_turns(f"{path.stem}: PyTorch", runs, options.trials)
    eager = max(peers, key=lambda peer: speed_of(their_trials[peer.name]))
    for peer in peers:
        if peer is not eager:
            peer.stop()
    best = {"eager": eager}
    if options.compile:
        best["compiled"] = Peer(
            options.device, recipe, eager.layout, eager.channels_last, "compiled"
        )

    ours = []
    theirs: dict[str, list[Result]] = {mode: [] for mode in best}
    for _ in range(options.rounds):
        ours.append(time_lockstep(options, path, our_layout))
        for mode, peer in best.items():
            theirs[mode].append(peer.run(options.seconds))
    for peer in best.values():
        peer.stop()
    return Comparison(
        name=path.stem,
        grain=recipe["grain"],
        our_layout=our_layout,
        their_layout=best["eager"].name,
        their_version=best["eager"].version,
        ours=ours,
        theirs=theirs,
        our_launch=our_launch,
        their_launch=min(peer.launch_seconds for peer in peers),
        their_peak_bytes=min(result["peak_memory_bytes"] for result in their_trials.values()),
    )


def speed_row(case: Comparison, peak_gflops: float) -> dict[str, str]:
    gflops = median_of(case.ours, "gflop_per_s")
    on_cpu = case.ours[0]["device"] == "cpu"
    row = {
        "Recipe": case.name,
        "lockstep, samples/s": rate_text(median_of(case.ours, "samples_per_s")),
    }
    for mode, theirs in case.theirs.items():
        row[f"PyTorch {mode}, samples/s"] = rate_text(median_of(theirs, "samples_per_s"))
        row[f"Ratio to {mode}"] = speed_ratio(case.ours, theirs)
    return row | {
        "GFLOP/s": f"{gflops:,.0f}",
        "Of the FMA peak": f"{gflops / peak_gflops:.0%}" if peak_gflops else "",
        "Integer sum": f"{median_of(case.ours, 'integer_sum_share'):.1%}" if on_cpu else "",
    }


def cost_row(case: Comparison) -> dict[str, str]:
    our_peak = median_of(case.ours, "peak_memory_bytes")
    return {
        "Recipe": case.name,
        "lockstep's best": f"{case.our_layout}, grain {case.grain}",
        "PyTorch's best": case.their_layout,
        "Peak MiB": f"{our_peak / 2**20:,.0f} against {case.their_peak_bytes / 2**20:,.0f}",
        "Launch to first step, s": f"{case.our_launch:.2f} against {case.their_launch:.2f}",
    }


def main() -> None:
    parser = option_parser(__doc__, RECIPES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--trials", type=count, default=3, help="of each configuration")
    parser.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, default=True, help="add torch.compile"
    )
    options = parser.parse_args()

    cases = [compare(options, path) for path in options.recipes]
    peaks = [result.get("fma_peak_gflop_per_s", 0) for case in cases for result in case.ours]
    peak = statistics.median(peaks)
    print(f"Medians of {options.rounds} rounds on {CORES} cores", end="")
    print(f" with an FMA peak of {peak:,.0f} GFLOP/s" if peak else "", end="")
    print(f", beside PyTorch {cases[0].their_version}:")
    print_table([speed_row(case, peak) for case in cases])
    print_table([cost_row(case) for case in cases])


if __name__ == "__main__":
    main()
