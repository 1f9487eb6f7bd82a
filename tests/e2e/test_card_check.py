"""Rehearses the one command for a card through the test double. None of this is a run on a GPU."""

import json
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from runner import BUILD, ROOT, Lockstep, finish

PROGRAM = BUILD / "lockstep-double"
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="built without the CUDA headers")

RECIPE = """
model = cnn
hidden = 16
data = synthetic
synthetic-shape = 8x8x8
classes = 8
batch = 8
grain = 4
precision = bf16
"""


class Rehearsal:
    """`scripts` are stand-ins for programs, by name. They come first on the PATH."""

    def __init__(self, folder, *words, program=PROGRAM, scripts=None, **env):
        self.out, self.scratch, tools = folder / "out", folder / "tmp", folder / "bin"
        self.scratch.mkdir()
        tools.mkdir()
        (folder / "cnn.ini").write_text(RECIPE)
        for name, script in (scripts or {}).items():
            (tools / name).write_text(f"#!/bin/bash\n{script}\n")
            (tools / name).chmod(0o755)
        env |= {"OUT": str(self.out), "TMPDIR": str(self.scratch), "OPENBLAS_NUM_THREADS": "1"}
        env.setdefault("PYTHON", "false")  # has no PyTorch
        python = Lockstep(sys.executable, env)
        python.env["PATH"] = f"{tools}:{python.env['PATH']}"
        self.process = python.start(
            ROOT / "scripts/offline/check.py", "cuda", *words, lockstep=program, recipes=folder
        )

    def read(self, name):
        return (self.out / name).read_text()

    def verdicts(self, expect):
        """Waits for the end, checks what is left behind, and returns each case's verdict."""
        finish(self.process, expect)
        assert self.processes() == []
        assert not list(self.scratch.glob("lockstep-check-*"))
        sizes = [file.stat().st_size for file in self.out.iterdir()]
        assert len(sizes) <= 8 and max(sizes) < 16 << 20
        heading, cases, _ = self.read("verdicts.txt").split("\n\n")
        assert "it ran on no GPU" in heading
        return dict(case.split(": ", 1) for case in re.split(r"\n(?! )", cases))

    def processes(self):
        """Those that inherited this rehearsal's environment."""
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if f"OUT={self.out}".encode() in path.read_bytes().split(b"\0"):
                    found.append(path.parent.name)
        return found


def test_a_sound_card_passes_and_each_skip_is_named(tmp_path):
    stages = ["ops", "grains", "layouts", "nccl", "benchmark"]
    rehearsal = Rehearsal(tmp_path, *stages, "--seconds", 250)
    verdicts = rehearsal.verdicts(expect=0)
    assert {case.split("/")[0] for case in verdicts} == {"machine", *stages, "sanitizers"}
    skipped = {case for case, verdict in verdicts.items() if not verdict.startswith("passed")}
    assert skipped == {"nccl/several cards", "benchmark/PyTorch", "sanitizers"}
    assert all(verdicts[case].startswith("SKIPPED: ") for case in skipped)
    assert "Test Double, sm_90" in rehearsal.read("machine.txt")
    assert "conv" in rehearsal.read("plans.txt")
    compared = [op for op in json.loads(rehearsal.read("ops.jsonl"))["ops"] if op["compared"]]
    assert len(compared) > 10 and all(op["hash"] for op in compared)
    assert re.search(r"\d  matmul fc1", rehearsal.read("timings.txt"))
    assert rehearsal.read("failures.jsonl") == ""


def test_a_wrong_result_is_traced_to_its_op_its_plan_and_a_switch(tmp_path):
    words = ["grains", "benchmark", "--seconds", 60]
    rehearsal = Rehearsal(tmp_path, *words, CUDA_DOUBLE_BREAK="wrong:cuDNN")
    verdicts = rehearsal.verdicts(expect=1)
    verdict = verdicts["grains/cnn"]
    assert re.match(r"FAILED: op \d+, conv\w* of conv1, differs from the CPU", verdict)
    assert re.search(r"^ +cured by --kernels .*no-convolutions", verdict, re.MULTILINE)
    failure = json.loads(rehearsal.read("failures.jsonl").splitlines()[0])
    plan = failure["first_bad"]["plans"][0]
    assert f"plan: {plan['problem']} | {plan['plan']}" in verdict
    assert failure["first_bad"]["worst"] and "model = cnn" in failure["recipe"]
    assert "benchmark/cnn" in verdicts


def test_a_hang_is_killed_and_its_last_op_is_logged(tmp_path):
    words = ["grains", "sanitizers", "--hang-timeout", 1]
    scripts = {"compute-sanitizer": "true"}
    rehearsal = Rehearsal(tmp_path, *words, scripts=scripts, CUDA_DOUBLE_BREAK="hang:cuDNN")
    verdicts = rehearsal.verdicts(expect=1)
    verdict = verdicts["grains/cnn"]
    assert verdict.startswith("FAILED: hung, and killed")
    last_op = re.search(r"last op: (.*conv1.*)", verdict)[1]
    assert re.search(r"^ +cured by --kernels .*no-convolutions", verdict, re.MULTILINE)
    log = rehearsal.read("log.txt").partition("=== grains/cnn: killed (hung)")[2]
    assert log.partition("\n\n")[0].endswith(last_op)
    assert verdicts["sanitizers/memcheck"] == "passed"


def unless(word, script):
    """A lockstep that runs `script` in place of each command line that has the word."""
    return {"fake": f'[[ " $* " == *" {word} "* ]] || exec "{PROGRAM}" "$@"\n{script}'}


def test_nccl_runs_on_all_cards_and_may_decline_to_share_one(tmp_path):
    script = f"""
        [[ -n $NCCL_HOSTID ]] || exit 0
        CUDA_DOUBLE_GPUS=0 NCCL_HOSTID=same exec "{PROGRAM}" "$@"
    """
    scripts = unless("promise", script)
    rehearsal = Rehearsal(tmp_path, "nccl", program="fake", scripts=scripts, CUDA_DOUBLE_GPUS="0,1")
    verdicts = rehearsal.verdicts(expect=0)
    assert verdicts["nccl/cnn, 2 cards"] == "passed"
    for mode in ["blocking", "non-blocking"]:
        assert verdicts[f"nccl/{mode}, 2 ranks on one card"].startswith(
            "INCONCLUSIVE: NCCL declines"
        )


def test_a_layout_with_other_bits_fails_and_its_tensors_are_listed(tmp_path):
    # As if 8 grains in flight spoiled the bits, but only inside CUDA graphs.
    script = f"""
        [[ $* == *--precision* || $* =~ no-graphs|plain ]] || set -- "$@" --lr 0.5
        exec "{PROGRAM}" "$@"
    """
    scripts = unless("--micro-batch 8", script)
    rehearsal = Rehearsal(tmp_path, "layouts", program="fake", scripts=scripts)
    verdicts = rehearsal.verdicts(expect=1)
    assert [case for case in verdicts if "FAILED" in verdicts[case]] == ["layouts/cnn, 8 in flight"]
    assert re.search(r"\n +cured by --kernels .*no-graphs", verdicts["layouts/cnn, 8 in flight"])
    failure = json.loads(rehearsal.read("failures.jsonl").splitlines()[0])
    assert "fc1.weight" in str(failure["diff"]["tensors"])


# It never falls silent, and has a child in another process group, as mpirun has.
ENDLESS = "set -m; sleep 100 & while true; do echo 'trace: endless' >&2; sleep 0.1; done"


def test_a_stage_that_never_ends_leaves_later_ones_their_share(tmp_path):
    scripts = unless("--trace", ENDLESS) | {"compute-sanitizer": "true"}
    started = time.monotonic()
    words = ["grains", "sanitizers", "--seconds", 5]
    verdicts = Rehearsal(tmp_path, *words, program="fake", scripts=scripts).verdicts(expect=1)
    assert time.monotonic() - started < 7
    assert re.match(r"UNFINISHED: out of time.*\n +last op: endless", verdicts["grains/cnn"])
    assert verdicts["sanitizers/synccheck"] == "passed"


def test_results_are_written_as_they_come_and_a_signal_ends_all_cases(tmp_path):
    rehearsal = Rehearsal(tmp_path, "grains", program="fake", scripts=unless("--trace", ENDLESS))
    next(line for line in rehearsal.process.stdout if line.startswith("ops: SKIPPED"))
    while "grains/cnn starts" not in rehearsal.read("log.txt") and rehearsal.process.poll() is None:
        time.sleep(0.05)
    so_far = rehearsal.read("verdicts.txt")
    rehearsal.process.send_signal(signal.SIGTERM)
    assert rehearsal.verdicts(expect=1)["grains/cnn"].startswith("UNFINISHED")
    assert "machine/device: passed" in so_far and "The check has not finished." in so_far


def test_a_sanitizers_finding_is_quoted_and_retried(tmp_path):
    sanitizer = """
        echo '========= COMPUTE-SANITIZER'
        [[ $* == *memcheck* && $* != *no-norms* && $* != *plain* ]] || exit 0
        echo '========= Invalid __global__ read of size 4 bytes'
        echo '=========     at lockstep::cuda::layer_norm_rows+0x70'
        exit 1
    """
    verdicts = Rehearsal(tmp_path, "sanitizers", scripts={"compute-sanitizer": sanitizer}).verdicts(
        1
    )
    assert (
        "read of size 4 bytes at lockstep::cuda::layer_norm_rows" in verdicts["sanitizers/memcheck"]
    )
    assert "no-norms" in verdicts["sanitizers/memcheck"]
    assert verdicts["sanitizers/racecheck"] == "passed"


def test_the_benchmark_gives_both_ratios_and_outlives_a_peer_that_fails(tmp_path):
    python = """
        [[ $1 == *torch_peer.py ]] || exit 0
        echo '{"version": "0"}'
        echo '{"warm": true}'
        read -r seconds
        [[ $* != *--compile* ]] || echo '{"samples_per_s": 4}'
        [[ $* == *--compile* ]] || echo "${EAGER}"
        echo 'out of memory' >&2
    """
    for name, eager in [("both", '{"samples_per_s": 2}'), ("one", "")]:
        (tmp_path / name).mkdir()
        words = [tmp_path / name, "benchmark", "--seconds", 10]
        verdicts = Rehearsal(*words, scripts={"peer": python}, PYTHON="peer", EAGER=eager).verdicts(
            0
        )
        text = verdicts["benchmark/cnn"].replace(",", "")
        ours = float(re.search(r"lockstep (\S+) samples/s", text)[1])
        ratios = {mode: float(ratio) for ratio, mode in re.findall(r"(\S+) times (\w+)", text)}
        expected = {"compiled": ours / 4} | ({"eager": ours / 2} if eager else {})
        assert ratios == pytest.approx(expected, abs=0.05)
    assert verdicts["benchmark/cnn, eager PyTorch"] == "INCONCLUSIVE: out of memory"


@pytest.mark.parametrize("words", [["gpu"], ["cuda", "selftest"], ["--seconds", "0"]])
def test_bad_usage_is_refused_before_anything_is_written(tmp_path, words):
    command = [sys.executable, ROOT / "scripts/offline/check.py", "--lockstep", PROGRAM, *words]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2 and "check: error:" in result.stderr
    assert list(tmp_path.iterdir()) == []
