"""The benchmark stage: lockstep beside eager and compiled PyTorch, and the time of each op."""

import json
import math
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from check_cases import CORES, Attempt, Case, Check, Stage, error_message, judge
from check_process import Ending, Json, Process
from check_report import Verdict
from check_stages import read_recipe

REFERENCE = Path(__file__).resolve().parents[1] / "reference"
FIND_TORCH = "import importlib.util as util, sys; sys.exit(not util.find_spec('torch'))"
WARM_LINES = 2  # torch_peer.py prints its version, and another line once it is warm
# Shares of the time that is left when the stage starts.
WAITING_SHARE = 0.25
TIMING_SHARE = 0.025
MOST_TIMING_SECONDS = 4


class Peer:
    """A torch_peer.py, which warms up at once and then sleeps until it is timed."""

    def __init__(self, check: Check, recipe: Path, mode: str):
        self.check = check
        self.label = f"benchmark/{recipe.stem}, {mode} PyTorch"
        settings = read_recipe(recipe)
        command = [check.python, str(REFERENCE / "torch_peer.py"), json.dumps(settings)]
        command += ["--device", check.device]
        command += ["--threads", str(CORES if check.device == "cpu" else 1)]
        command += ["--channels-last"] * (settings["model"] not in ("gpt", "mlp"))
        command += ["--compile"] * (mode == "compiled")
        # Three compilers run at once, and must leave cores to the other stages.
        env = {"TORCHINDUCTOR_COMPILE_THREADS": str(max(CORES // 4, 1))}
        self.process: Process | None = Process(command, env, check.scratch)

    def wait_for_line(self, number: int, deadline: float) -> Json | None:
        """A peer that does not print the line in time is stopped, and gets its verdict."""
        process = self.process
        if not process:
            return None
        ending = process.wait(deadline, math.inf, lambda: len(process.results()) >= number)
        if not ending:
            return process.results()[number - 1]
        message = self.stop(ending)
        detail = message if ending == "exited" else "it was not ready in time"
        self.check.report.set_verdict(self.label, Verdict("INCONCLUSIVE", detail))
        return None

    def samples_per_second(self, seconds: float) -> float | None:
        if not self.process:
            return None
        self.process.send_line(str(seconds))
        line = self.wait_for_line(WARM_LINES + 1, self.check.deadline)
        self.stop()
        return float(line["samples_per_s"]) if line else None

    def stop(self, ending: Ending = "no longer needed") -> str:
        """Returns its last message."""
        if not self.process:
            return ""
        run = self.process.finish(ending)
        self.process = None
        self.check.report.log(self.label, run)
        return error_message(run)


def profile_lines(profile: list[Json]) -> list[str]:
    by_op: dict[str, float] = defaultdict(float)
    for row in profile:
        by_op[row["op"]] += row["seconds"]
    lines = ["ms of one grain, by kind of op:"]
    lines += [f"{1e3 * by_op[op]:10.3f}  {op}" for op in sorted(by_op, key=lambda op: -by_op[op])]
    lines += ["ms of each op:"]
    return lines + [f"{1e3 * row['seconds']:10.3f}  {row['op']} {row['layer']}" for row in profile]


class Benchmark:
    """Create it early: PyTorch compiles while the untimed stages run."""

    def __init__(self, check: Check):
        self.check = check
        self.seconds = 0.0
        self.peers: dict[Path, dict[str, Peer]] = {}
        try:
            self.has_torch = check.run("benchmark", [check.python, "-c", FIND_TORCH]).succeeded
        except OSError:
            self.has_torch = False
        modes = ["eager", "compiled"] if check.device == "cuda" else ["eager"]
        for recipe in check.recipes:
            self.peers[recipe] = {
                mode: Peer(check, recipe, mode) for mode in modes if self.has_torch
            }

    def all_peers(self) -> list[Peer]:
        return [peer for peers in self.peers.values() for peer in peers.values()]

    def stop(self) -> None:
        for peer in self.all_peers():
            peer.stop()

    def compare(self, attempt: Attempt, recipe: Path) -> Verdict:
        run = attempt.lockstep("bench", recipe, "--seconds", f"{self.seconds:.2f}")
        verdict = judge(run)
        if attempt.kernels != "fused":  # retries share the device, so their times mean nothing
            return verdict
        ours = run.result.get("samples_per_s")
        speeds = [f"lockstep {ours:,.1f} samples/s"] if ours else []
        for mode, peer in self.peers[recipe].items():
            if theirs := peer.samples_per_second(self.seconds):
                ratio = f"{ours / theirs:.2f} times " if ours else ""
                speeds.append(f"{ratio}{mode} PyTorch ({theirs:,.1f} samples/s)")
        totals = {key: value for key, value in run.result.items() if key != "profile"}
        lines = [f"=== {attempt.label}", *speeds, json.dumps(totals)]
        lines += profile_lines(run.result.get("profile", []))
        self.check.report.append("timings.txt", "\n".join(lines))
        verdict.detail = "\n".join(filter(None, [verdict.detail, ", ".join(speeds)]))
        return verdict

    def ceilings(self, attempt: Attempt) -> Verdict:
        command = [self.check.python, str(REFERENCE / "torch_ceilings.py"), self.check.device]
        run = self.check.run(attempt.label, command)
        self.check.report.append("timings.txt", f"=== {attempt.label}\n{run.stdout}")
        if not run.succeeded:
            return Verdict("INCONCLUSIVE", judge(run).detail)
        return Verdict("passed", run.stdout.strip())

    def stage(self, check: Check) -> Stage:
        """Returns once every peer sleeps or is stopped, so that nothing disturbs a timing."""
        now = time.monotonic()
        self.seconds = min(max(TIMING_SHARE * (check.deadline - now), 0.01), MOST_TIMING_SECONDS)
        for peer in self.all_peers():
            peer.wait_for_line(WARM_LINES, now + WAITING_SHARE * (check.deadline - now))
        cases: dict[str, Case] = {
            f"benchmark/{recipe.stem}": partial(self.compare, recipe=recipe)
            for recipe in check.recipes
        }
        if not self.has_torch:
            skipped = Verdict("SKIPPED", f"{check.python} has no PyTorch")
            cases["benchmark/PyTorch"] = lambda _: skipped
        elif check.device == "cuda":
            cases["benchmark/ceilings"] = self.ceilings
        return Stage(check, cases, 1, 2)
