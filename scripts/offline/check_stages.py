"""The stages that test for right results. Each returns its cases, or the reason to skip it."""

import os
import platform
import re
import shutil
import tempfile
import threading
from collections import defaultdict
from functools import partial
from pathlib import Path

from check_cases import MPIRUN, Attempt, Case, Check, Stage, error_message, judge, last_op
from check_process import Json, Run
from check_report import Verdict, shortened

NEEDS_GPU = "it needs a GPU"
SHOWN_FAULTS = 5
LAYOUT_STEPS = 5  # the first three measure magnitudes, so two more are needed to see usual steps
NCCL_ENV = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "INFO"}
MACHINE_COMMANDS = [["nvidia-smi", "-q"], ["nvidia-smi", "topo", "-m"], ["lscpu"], ["free", "-g"]]


def read_recipe(path: Path) -> dict[str, str]:
    return dict(re.findall(r"^([\w-]+) *= *(.*?) *$", path.read_text(), re.MULTILINE))


def identify(attempt: Attempt) -> Verdict:
    """Opens the device, and finds out how many there are and whether they are real."""
    check = attempt.check
    run = attempt.lockstep("selftest", "--only", "collectives", "--transport", "mpi")
    check.report.append("machine.txt", f"{platform.platform()}\n{run.stderr}")
    if several := re.search(r"this node has (\d+) GPUs", run.stderr):
        check.gpus = int(several[1])
    if fingerprint := re.search(r"^machine +(.*)$", run.stderr, re.MULTILINE):
        heading = fingerprint[1]
        if "Test Double" in heading:
            heading += "\nA REHEARSAL through the test double: it ran on no GPU."
        check.report.set_heading(heading)
    verdict = judge(run)
    return Verdict(verdict.status, verdict.detail)


def describe(attempt: Attempt) -> Verdict:
    report = attempt.check.report
    for name, value in sorted(os.environ.items()):
        if name.startswith(("CUDA_", "CUBLAS", "CUDNN_", "NCCL_", "NVIDIA_", "LD_LIBRARY_PATH")):
            report.append("machine.txt", f"{name}={value}")
    for command in MACHINE_COMMANDS:
        if shutil.which(command[0]):
            run = attempt.check.run(attempt.label, command)
            report.append("machine.txt", f"$ {run.command}\n{run.stdout}{run.stderr}")
    return Verdict("passed")


def machine(check: Check) -> Stage:
    return Stage(check, {"machine/device": identify, "machine/description": describe}, 2, 1)


def judge_selftest(attempt: Attempt, run: Run) -> Verdict:
    checks = run.result.get("checks", {})
    faults = [fault for outcome in checks.values() for fault in outcome["faults"]]
    if not faults:
        return judge(run)
    record = {"case": attempt.label, "command": run.command, "faults": faults}
    attempt.check.report.append_json("failures.jsonl", record)
    shown = [shortened(fault, 400) for fault in faults[:SHOWN_FAULTS]]
    heading = f"{len(faults)} wrong, all listed in failures.jsonl"
    return Verdict("FAILED", "\n".join([heading, *shown]), " ".join(faults))


def selftest(
    attempt: Attempt, only: str, *words: str, ranks: int = 1, env: dict[str, str] | None = None
) -> Verdict:
    run = attempt.lockstep("selftest", "--only", only, "--trace", *words, ranks=ranks, env=env)
    return judge_selftest(attempt, run)


def ops(check: Check) -> Stage:
    cases: dict[str, Case] = {"ops/fp32": partial(selftest, only="ops")}
    if check.device == "cuda":
        cases["ops/bf16 and fp16"] = partial(selftest, only="half")
    return Stage(check, cases, 2, 8)


def plan_text(plan: Json) -> str:
    return " | ".join(plan[key] for key in ("problem", "plan", "fallback") if plan[key])


def grain(attempt: Attempt, recipe: Path) -> Verdict:
    report = attempt.check.report
    # The CPU can take a minute over the largest products, and prints nothing meanwhile.
    command = attempt.command("selftest", recipe, "--trace")
    run = attempt.check.run(attempt.label, command, silence_in_hang_timeouts=5)
    result = run.result
    if not result:
        return judge(run)
    plans = map(plan_text, result["plans"])
    report.append("plans.txt", "\n".join([f"=== {attempt.label}", *plans]))
    report.append_json("ops.jsonl", {"case": attempt.label, "ops": result["ops"]})
    if result["passed"]:
        verdict = judge(run)
        compared = sum(op["compared"] for op in result["ops"])
        verdict.detail = verdict.detail or f"{compared} ops match the CPU and repeat"
        return verdict
    facts = {key: result[key] for key in ("machine", "recipe", "first_bad", "repeats")}
    report.append_json("failures.jsonl", {"case": attempt.label, "command": run.command, **facts})
    bad = result["first_bad"]
    if not bad:
        return Verdict("FAILED", "the bits do not repeat beside busy streams", "repeat")
    lines = [f"op {bad['index']}, {bad['op']} of {bad['layer']}, differs from the CPU"]
    error = "NaN or Inf" if bad["error"] is None else bad["error"]
    lines.append(f"error {error}, limit {bad['limit']}")
    lines += [f"plan: {plan_text(plan)}" for plan in bad["plans"]]
    return Verdict("FAILED", "\n".join(lines), bad["op"])


def grains(check: Check) -> Stage | str:
    if check.device != "cuda":
        return NEEDS_GPU
    cases: dict[str, Case] = {f"grains/{r.stem}": partial(grain, recipe=r) for r in check.recipes}
    return Stage(check, cases, 3, 3)


class Training:
    """A few steps of a recipe, whose state must be the same on every layout.

    A batch has 8 grains, each a quarter of the recipe's, so that several runs fit on one card.
    """

    def __init__(self, recipe: Path, *words: str):
        self.grain = max(int(read_recipe(recipe)["grain"]) // 4, 1)
        self.words = [recipe, "--grain", self.grain, "--batch", 8 * self.grain, *words]
        self.references: dict[str, tuple[Run, str]] = {}  # by --kernels, with the run's folder
        self.locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def train(self, attempt: Attempt, out: str, *words: object, ranks: int = 1) -> Run:
        common = ["--steps", LAYOUT_STEPS, "--log-every", 1, "--out", out]
        env = NCCL_ENV if ranks > 1 else {}
        return attempt.lockstep("train", *self.words, *common, *words, ranks=ranks, env=env)

    def reference(self, attempt: Attempt) -> tuple[Run, str]:
        with self.locks[attempt.kernels]:
            known = self.references.get(attempt.kernels)
            if not known or known[0].ending == "out of time":
                out = tempfile.mkdtemp(dir=attempt.check.scratch)
                known = self.train(attempt, out, "--micro-batch", self.grain), out
                self.references[attempt.kernels] = known
            return known

    def compare(self, attempt: Attempt, run: Run, out: str) -> Verdict:
        if not run.succeeded:
            return judge(run)
        reference, reference_out = self.reference(attempt)
        if not reference.succeeded:
            return Verdict("INCONCLUSIVE", "the run with 1 grain in flight gave no state")
        if run.result["state_hash"] == reference.result["state_hash"]:
            return Verdict("passed")
        diff = attempt.run([attempt.check.program, "diff", "--json", reference_out, out]).result
        record = {"case": attempt.label, "command": run.command, "diff": diff}
        attempt.check.report.append_json("failures.jsonl", record)
        detail = "other bits than with 1 grain in flight; see failures.jsonl"
        return Verdict("FAILED", detail, "repeat")

    def one_in_flight(self, attempt: Attempt) -> Verdict:
        run, _ = self.reference(attempt)
        return Verdict("passed", run.result["state_hash"]) if run.succeeded else judge(run)

    def eight_in_flight(self, attempt: Attempt) -> Verdict:
        with tempfile.TemporaryDirectory(dir=attempt.check.scratch) as out:
            run = self.train(attempt, out, "--micro-batch", 8 * self.grain)
            return self.compare(attempt, run, out)

    def without_graphs(self, attempt: Attempt) -> Verdict:
        is_off = attempt.kernels in ("plain", "no-graphs")
        kernels = attempt.kernels if is_off else f"{attempt.kernels},no-graphs"
        ungraphed = Attempt(attempt.check, attempt.case, kernels.removeprefix("fused,"))
        with tempfile.TemporaryDirectory(dir=attempt.check.scratch) as out:
            return self.compare(attempt, self.train(ungraphed, out), out)

    def on_ranks(self, attempt: Attempt, ranks: int, transport: str) -> Verdict:
        with tempfile.TemporaryDirectory(dir=attempt.check.scratch) as out:
            run = self.train(attempt, out, "--transport", transport, ranks=ranks)
            return self.compare(attempt, run, out)

    def resumed(self, attempt: Attempt) -> Verdict:
        with tempfile.TemporaryDirectory(dir=attempt.check.scratch) as out:
            first = self.train(attempt, out, "--stop-at-step", 2)
            return self.compare(
                attempt, self.train(attempt, out) if first.succeeded else first, out
            )


def layouts(check: Check) -> Stage:
    trainings = {recipe.stem: Training(recipe) for recipe in check.recipes}
    # The references start first, since the other cases end by waiting for them.
    cases: dict[str, Case] = {
        f"layouts/{name}, 1 in flight": training.one_in_flight
        for name, training in trainings.items()
    }
    for name, training in trainings.items():
        cases[f"layouts/{name}, resumed"] = training.resumed
        cases[f"layouts/{name}, 8 in flight"] = training.eight_in_flight
        cases[f"layouts/{name}, 2 ranks"] = partial(training.on_ranks, ranks=2, transport="mpi")
        if check.device == "cuda":
            cases[f"layouts/{name}, graphs off"] = training.without_graphs
    cases["layouts/selftest, 2 ranks"] = lambda attempt: selftest(
        attempt, "collectives,promise", "--transport", "mpi", ranks=2
    )
    if check.device == "cuda":
        # The libraries have other kernels for these precisions.
        recipe = check.recipes[-1]
        for precision in ("tf32", "fp32"):
            training = Training(recipe, "--precision", precision)
            cases[f"layouts/{recipe.stem} in {precision}, 1 in flight"] = training.one_in_flight
            cases[f"layouts/{recipe.stem} in {precision}, 8 in flight"] = training.eight_in_flight
    return Stage(check, cases, 6, 3)


def share_one_card(attempt: Attempt, env: dict[str, str]) -> Verdict:
    """NCCL refuses two ranks on one GPU of one host, so each rank claims a host of its own."""
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    env = env | {"CUDA_VISIBLE_DEVICES": first_card, "LOCKSTEP_NCCL_SHARES_GPU": "1"}
    command = attempt.command("selftest", "--only", "promise", "--trace")
    first, second = (["-np", "1", "-x", f"NCCL_HOSTID=host-{rank}", *command] for rank in (0, 1))
    run = attempt.run([*MPIRUN, *first, ":", *second], env | {"NCCL_NET": "Socket"})
    message = error_message(run)
    if run.ending == "exited" and "ncclCommInitRank" in message and "waited" not in message:
        return Verdict("INCONCLUSIVE", f"NCCL declines to share a card: {message}")
    return judge_selftest(attempt, run)


def nccl(check: Check) -> Stage | str:
    if check.device != "cuda":
        return NEEDS_GPU
    cases: dict[str, Case] = {}
    for mode, blocking in [("non-blocking", {}), ("blocking", {"NCCL_COMM_BLOCKING": "1"})]:
        env = NCCL_ENV | blocking
        cases[f"nccl/{mode}, 1 rank"] = partial(selftest, only="promise", env=env)
        cases[f"nccl/{mode}, 2 ranks on one card"] = partial(share_one_card, env=env)
        if check.gpus > 1:
            all_cards = partial(selftest, only="promise", ranks=check.gpus, env=env)
            cases[f"nccl/{mode}, {check.gpus} cards"] = all_cards
    if check.gpus > 1:
        recipe = check.recipes[-1]
        cases[f"nccl/{recipe.stem}, {check.gpus} cards"] = partial(
            Training(recipe).on_ranks, ranks=check.gpus, transport="nccl"
        )
    else:
        cases["nccl/several cards"] = lambda _: Verdict("SKIPPED", "there is only one")
    return Stage(check, cases, 4, 2)


def sanitize(attempt: Attempt, sanitizer: str, tool: str) -> Verdict:
    # Only lockstep's kernels: cuBLAS sets off false alarms, and the libraries probe with calls
    # that may fail.
    command = [sanitizer, "--tool", tool, "--kernel-name", "kns=lockstep"]
    command += ["--report-api-errors", "no", "--target-processes", "all", "--error-exitcode", "1"]
    run = attempt.run([*command, *attempt.command("selftest", "--only", "ops,half", "--trace")])
    # A finding is the only text of the sanitizer that has indented lines.
    finding = re.search(r"^=+ (\S.*)\n=+ {2,}(\S.*)", run.stdout, re.MULTILINE)
    if finding:
        text = shortened(f"{finding[1]} {finding[2]}", 1000)
        return Verdict("FAILED", text, text)
    if run.ending == "out of time":
        return Verdict("INCONCLUSIVE", f"no finding before the time ran out, at {last_op(run)}")
    return judge_selftest(attempt, run)


def sanitizers(check: Check) -> Stage | str:
    if check.device != "cuda":
        return NEEDS_GPU
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        f"{toolkit}/bin/compute-sanitizer"
    )
    if not sanitizer:
        return f"compute-sanitizer is neither on the PATH nor in {toolkit}/bin"
    cases: dict[str, Case] = {
        f"sanitizers/{tool}": partial(sanitize, sanitizer=sanitizer, tool=tool)
        for tool in ("memcheck", "racecheck", "synccheck")
    }
    return Stage(check, cases, 3, 4)
