"""ONNX's own node test cases, for every op that docs/onnx.md claims."""

import json
import re
import subprocess
from collections import Counter

import pytest
from runner import BUILD, ROOT, tools_python

# The stated limits, by op, as the refusals word them. No other refusal is accepted.
LIMITS = {
    "Attention": "a cache of keys, and windows|its output 4 is not supported",
    "AveragePool": "one or two spatial axes",
    "ConvTranspose": "one or two spatial axes",
    "MaxPool": "one or two spatial axes|its output 2 is not supported",
    "Mod": "needs a constant",
    "Pow": "needs a constant",
    "Resize": "'tf_crop_and_resize' is not supported",
    "ScatterElements": "its reduction '(mul|mean|min|max)' is not supported",
    "ScatterND": "its reduction '(mul|mean|min|max)' is not supported",
}
# In float32, as in PyTorch, a log probability this near 0 becomes 0. A loss sums up to three.
INEXACT = {"test_logsoftmax_small_log_probability": 2**-24, "test_sce_small_loss": 3 * 2**-23}
# With ONNX 1.24. A run that moves from one outcome to another must be noticed.
COUNTS = {
    "passed": 1550,
    "withstood": 1089,
    "unsupported type": 440,
    "at a limit": 148,
    "inexact": 24,
    "left out": 16,
}
# It has no case of its own, but runs in those of SplitToSequence.
WITHOUT_CASES = {"SequenceAt"}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    script = ROOT / "tests/import/onnx/node_cases.py"
    command = [tools_python(), script, BUILD / "onnx-cases", tmp_path_factory.mktemp("cases")]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def judged(report, op, name, outcome, detail):
    """The outcome, or "failed" if it is a refusal or an error that the docs do not state."""
    if outcome == "inexact":
        bound = max(error if name.startswith(case) else 0 for case, error in INEXACT.items())
        return outcome if detail <= bound else "failed"
    if outcome != "refused":
        return outcome
    if any(
        re.search(f"unsupported type ({x});", detail) for x in report["unsupported_types"][name]
    ):
        return "unsupported type"
    return "at a limit" if op in LIMITS and re.search(LIMITS[op], detail) else "failed"


def test_the_documented_ops_pass_their_cases_or_refuse_them_at_a_stated_limit(report):
    page = (ROOT / "docs/onnx.md").read_text()
    table = page[page.index("## Ops") : page.index("### Limits of single ops")]
    rows = [line.split("|")[2] for line in table.splitlines() if line.startswith("| ")][1:]
    assert sorted(re.findall(r"\w+", " ".join(rows))) == report["ops"]

    results = report["results"]
    outcomes = [judged(report, *result) for result in results]
    assert not [result for result, x in zip(results, outcomes, strict=True) if x == "failed"]
    assert Counter(outcomes) == COUNTS
    passed = {op for op, _, outcome, _ in results if outcome == "passed"}
    assert passed == set(report["ops"]) - WITHOUT_CASES
