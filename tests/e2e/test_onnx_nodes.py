"""ONNX's own node test cases, for every op that docs/onnx.md claims."""

import json
import re
import subprocess
from collections import Counter

import pytest
from runner import BUILD, ROOT, tools_python

# The stated limits, by op, as the refusals word them. No other refusal is accepted.
ANY_OP = "unsupported type"
LIMITS = {
    "Attention": "a cache of keys, and windows|its output 4 is not supported",
    "AveragePool": "one or two spatial axes",
    "ConvTranspose": "one or two spatial axes",
    "MaxPool": "one or two spatial axes|its output 2 is not supported",
    "Mod": "needs a constant",
    "Pow": "needs a constant",
    "Resize": "'tf_crop_and_resize' is not supported",
    "ScatterElements": "its reduction '.*' is not supported",
    "ScatterND": "its reduction '.*' is not supported",
}
# These cases ask for digits that the float32 kernels do not keep, and give a wrong value or 0.
PAST_FLOAT32 = (
    "test_(logsoftmax_small_log_probability|sce_small_loss|log1p_near_negative_one_float64)"
)
# It has no case of its own, but runs in those of SplitToSequence.
WITHOUT_CASES = {"SequenceAt"}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    script = ROOT / "tests/import/onnx/node_cases.py"
    command = [tools_python(), script, BUILD / "onnx-cases", tmp_path_factory.mktemp("cases")]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def test_the_documented_ops_pass_their_cases_or_refuse_them_at_a_stated_limit(report):
    page = (ROOT / "docs/onnx.md").read_text()
    table = page[page.index("## Ops") : page.index("### Limits of single ops")]
    rows = [line.split("|")[2] for line in table.splitlines() if line.startswith("| ")][1:]
    assert sorted(re.findall(r"\w+", " ".join(rows))) == report["ops"]

    results = report["results"]
    print(Counter((outcome, why if outcome == "left out" else "") for *_, outcome, why in results))
    faults = [
        f"{name}: {why}"
        for op, name, outcome, why in results
        if (outcome == "failed" and not (re.match(PAST_FLOAT32, name) and ", not [" in why))
        or (outcome == "refused" and not re.search(f"{ANY_OP}|{LIMITS.get(op, ANY_OP)}", why))
    ]
    assert not faults, "\n".join(faults)
    passed = {op for op, _, outcome, _ in results if outcome == "passed"}
    assert passed == set(report["ops"]) - WITHOUT_CASES
