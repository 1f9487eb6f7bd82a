"""Runs cases side by side, judges how each ended, and retries failures with fast paths off."""

import itertools
import os
import re
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from check_process import Process, Run, is_past
from check_report import Report, Verdict, shortened

CORES = len(os.sched_getaffinity(0))
MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none"]
REFUSAL_EXIT_CODE = 2
# Silence is judged later than --hang-timeout, since lockstep's own message names the stalled call.
SILENCE_IN_HANG_TIMEOUTS = 3

# Each value of --kernels that turns one path off, with the ops and plans that make it a suspect.
SWITCHES = {
    "no-attention": "attention",
    "no-convolutions": "conv",
    "no-epilogues": "matmul",
    "no-norms": "norm|pool",
    "no-classifier": "entropy",
    "no-padding": "matmul|entropy|conv",
    "no-graphs": "graph|capture|repeat",
}


@dataclass
class Check:
    """What all the stages share."""

    program: str
    device: str
    recipes: list[Path]
    python: str
    hang_timeout: float
    scratch: Path
    report: Report
    gpus: int = 1
    deadline: float = 0  # of the current stage, by time.monotonic()

    def run(
        self,
        label: str,
        command: list[str],
        env: dict[str, str] | None = None,
        silence_in_hang_timeouts: float = SILENCE_IN_HANG_TIMEOUTS,
    ) -> Run:
        process = Process(command, env or {}, self.scratch)
        ending = process.wait(self.deadline, silence_in_hang_timeouts * self.hang_timeout)
        assert ending
        run = process.finish(ending)
        self.report.log(label, run)
        return run


@dataclass
class Attempt:
    """One try of a case, with one value of --kernels."""

    check: Check
    case: str
    kernels: str = "fused"

    @property
    def label(self) -> str:
        return self.case if self.kernels == "fused" else f"{self.case} [{self.kernels}]"

    def command(self, *words: object) -> list[str]:
        check = self.check
        options = ["--json", "--device", check.device, "--kernels", self.kernels]
        return [check.program, *map(str, words), *options, f"--hang-timeout={check.hang_timeout}"]

    def run(self, command: list[str], env: dict[str, str] | None = None) -> Run:
        return self.check.run(self.label, command, env)

    def lockstep(self, *words: object, ranks: int = 1, env: dict[str, str] | None = None) -> Run:
        launcher = [*MPIRUN, "-np", str(ranks)] if ranks > 1 else []
        return self.run([*launcher, *self.command(*words)], env)


Case = Callable[[Attempt], Verdict]


def error_message(run: Run) -> str:
    """lockstep's first message, or else the last line outside mpirun's boxes."""
    text = re.sub(r"^-{70,}\n.*?^-{70,}$", "", run.stderr, flags=re.MULTILINE | re.DOTALL)
    lines = text.strip().splitlines() or [""]
    errors = (line for line in lines if re.match("lockstep: (?!warning)", line))
    return shortened(next(errors, lines[-1]), 1000)


def last_op(run: Run) -> str:
    """By the lines of `selftest --trace`."""
    return str((re.findall(r"^trace: (.*)$", run.stderr, re.MULTILINE) or [""])[-1])


def judge(run: Run) -> Verdict:
    """By how the process ended."""
    if run.succeeded:
        return Verdict("passed")
    op = last_op(run)
    where = f"\nlast op: {op}" if op else ""
    if run.ending == "out of time":
        return Verdict("UNFINISHED", f"out of time, and killed after {run.seconds:.0f} s{where}")
    if run.ending == "hung":
        return Verdict("FAILED", f"hung, and killed after {run.seconds:.0f} s{where}", op)
    message = error_message(run)
    clue = None if run.exit_code == REFUSAL_EXIT_CODE else f"{op} {message}"
    return Verdict("FAILED", f"exit {run.exit_code}: {message}{where}", clue)


def attempt_case(case: Case, attempt: Attempt) -> Verdict:
    if is_past(attempt.check.deadline):
        return Verdict("UNFINISHED", "no time was left to start it")
    attempt.check.report.append("log.txt", f"--- {time.strftime('%T')} {attempt.label} starts")
    try:
        return case(attempt)
    except Exception as error:  # a missing program or unforeseen output must not end the check
        attempt.check.report.append("log.txt", traceback.format_exc())
        return Verdict("FAILED", repr(error))


def side_by_side(tasks: list[Callable[[], None]], width: int) -> None:
    with ThreadPoolExecutor(min(width, CORES)) as pool:
        for future in [pool.submit(task) for task in tasks]:
            future.result()


@dataclass
class Stage:
    """`width` cases run at once, and `retry_width` retries; memory sets both."""

    check: Check
    cases: dict[str, Case]
    width: int
    retry_width: int

    def run(self) -> None:
        def task(name: str) -> Callable[[], None]:
            return lambda: self.check.report.set_verdict(
                name, attempt_case(self.cases[name], Attempt(self.check, name))
            )

        side_by_side([task(name) for name in self.cases], self.width)

    def switches_to_try(self, verdict: Verdict) -> list[str]:
        """The suspects and the cures of other cases first, then all paths off, then the rest."""
        if verdict.clue is None or self.check.device != "cuda":
            return []
        suspects = [name for name, ops in SWITCHES.items() if re.search(ops, verdict.clue, re.I)]
        cures = [cure for other in self.check.report.verdicts.values() for cure in other.cures()]
        order = dict.fromkeys([*suspects[:1], *cures, "plain", *suspects, *SWITCHES])
        return [kernels for kernels in order if kernels not in verdict.retries]

    def retry(self) -> None:
        """Until one switch cures each failure. Another call takes up what the deadline cut off."""
        report = self.check.report

        def task(name: str, kernels: str) -> Callable[[], None]:
            def try_once() -> None:
                verdict = report.verdicts[name]
                with report.lock:
                    if any(cure in SWITCHES for cure in verdict.cures()):
                        return
                status = attempt_case(self.cases[name], Attempt(self.check, name, kernels)).status
                if status in ("passed", "FAILED"):
                    with report.lock:
                        verdict.retries[kernels] = status == "passed"
                        report.set_verdict(name, verdict)

            return try_once

        queues = [
            [task(name, kernels) for kernels in self.switches_to_try(report.verdicts[name])]
            for name in self.cases
        ]
        # Every failure gets its likeliest switch before any gets its second.
        in_turns = itertools.chain.from_iterable(itertools.zip_longest(*queues))
        side_by_side([retry for retry in in_turns if retry], self.retry_width)
