"""Writes the golden hashes, or checks programs against them. The Makefile calls it.

A golden hash is a run's state hash, followed by a digest of its logged metrics.
"""

import argparse
import fnmatch
import hashlib
import json
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from golden_cases import golden_cases
from runner import ROOT, Lockstep, metrics

GOLDEN = ROOT / "tests/fixtures/golden.json"
SELFTEST_HASHES = ROOT / "src/session/golden_hashes.inc"
# Beside selftest's built-in models, these are few enough for an emulator.
QUICK = ["captured/*/bf16", "data/*/fp32", "onnx/signal-dynamo/fp32", "onnx/vit-dynamo/bf16"]
RELAY = "bench/mlp/fp32"


def numerics_version(lockstep):
    return int(re.search(r"numerics (\d+)", lockstep("--version").stdout)[1])


def golden_hash(lockstep, run, options):
    state = lockstep.train(run, device="cpu", **options)
    log = json.dumps(metrics(run), sort_keys=True).encode()
    return f"{state} {hashlib.sha256(log).hexdigest()[:12]}"


def hashes_of(lockstep, cases):
    def run(name):
        with tempfile.TemporaryDirectory() as folder:
            return golden_hash(lockstep, folder, cases[name] | {"threads": 1})

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(cases, pool.map(run, cases), strict=True))


def selftest_hashes(lockstep):
    report = lockstep.json("selftest", only="golden", device="cpu", threads=1, expect=None)
    return {f"selftest/{name}": got for name, got in report["checks"]["golden"]["hashes"].items()}


def write(cases, unreleased):
    lockstep = Lockstep()
    old = json.loads(GOLDEN.read_text())
    hashes = selftest_hashes(lockstep) | hashes_of(lockstep, cases)
    changed = [name for name, got in hashes.items() if old["hashes"].get(name, got) != got]
    version = numerics_version(lockstep)
    if changed and version == old["numerics"] and not unreleased:
        sys.exit(
            f"These hashes changed: {', '.join(changed)}.\nIf that is intended, raise "
            f"numerics_version() in src/core/numerics.cpp. If no release has numerics {version} "
            "yet, or only the cases changed, add UNRELEASED=1 instead."
        )
    GOLDEN.write_text(json.dumps({"numerics": version, "hashes": hashes}, indent=1) + "\n")
    lines = [
        f'{{"{name.removeprefix("selftest/")}", "{got}"}},\n'
        for name, got in hashes.items()
        if name.startswith("selftest/")
    ]
    text = f"// The state hashes of numerics {version}, written by `make golden`.\n{''.join(lines)}"
    if text != SELFTEST_HASHES.read_text():
        SELFTEST_HASHES.write_text(text)
    print(f"{len(changed)} of {len(hashes)} hashes changed")


def relay_faults(program, options, expected):
    """A run goes from this build to `program` and back, a step at a time."""
    lockstep = Lockstep()
    with tempfile.TemporaryDirectory() as run:
        lockstep.train(run, device="cpu", stop_at_step=1, **options)
        program.train(run, device="cpu", stop_at_step=2, **options)
        state = lockstep.train(run, device="cpu", **options)
        faults = [departure["text"] for departure in lockstep.json("inspect", run)["departures"]]
    if state != expected.split()[0]:
        faults.append(f"a run resumed across the builds gave {state}")
    return faults


def check(path, cases, patterns):
    start = time.monotonic()
    program = Lockstep(path.resolve())
    golden = json.loads(GOLDEN.read_text())["hashes"]
    chosen = {name: cases[name] for each in patterns for name in fnmatch.filter(cases, each)}
    hashes = selftest_hashes(program) | hashes_of(program, chosen)
    faults = [
        f"{name} gave {got}, not {golden.get(name)}"
        for name, got in hashes.items()
        if got != golden.get(name)
    ]
    faults += relay_faults(program, cases[RELAY], golden[RELAY])
    verdict = "FAILED" if faults else f"{len(hashes)} hashes and a resumed run agree"
    print(f"{path}: {verdict} ({time.monotonic() - start:.0f} s)", *faults, sep="\n  ", flush=True)
    return not faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("write").add_argument("--unreleased", action="store_true")
    checking = actions.add_parser("check")
    checking.add_argument("programs", nargs="+", type=Path)
    checking.add_argument("--quick", action="store_true", help="only a few cases")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases = golden_cases(Path(folder))
        if arguments.action == "write":
            write(cases, arguments.unreleased)
            return 0
        patterns = QUICK if arguments.quick else ["*"]
        passed = [check(path, cases, patterns) for path in arguments.programs]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
