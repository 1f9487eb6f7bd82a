"""The real cuDNN plans, for an H100, every convolution and attention of the shipped recipes.

The problems are those that the back end asks for while it compiles each recipe's graphs, and the
graphs are built by the product's own code. A plan proves support, not bits: nothing is executed.
"""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from runner import BUILD, ROOT, Lockstep

RECIPES = sorted((ROOT / "jobs").glob("*/*.ini"))
# The same attention, with weights that fit on this machine.
SMALLER = {"gpt-7b": ["--layers=1", "--vocabulary=512", "--feed-forward=512"]}
H100 = ROOT / "tests/cudnn_plans/h100.json"
ENV = Lockstep().env

pytestmark = pytest.mark.skipif(
    not (BUILD / "cudnn-plans").exists(), reason="the CUDA back end was not built"
)


def output_lines(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    if "the GPU needs libcudnn" in result.stderr:
        pytest.skip("cuDNN's libraries are absent")
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def real_plans(entries):
    """The entries, each with the real cuDNN's plan."""
    env = {**ENV, "LD_PRELOAD": str(BUILD / "stand-in-driver/libcuda.so.1")}

    def plan(share):
        lines = "".join(json.dumps(entry) + "\n" for entry in share)
        return output_lines([BUILD / "cudnn-plans", H100], input=lines, env=env)

    # cuDNN compiles many of its engines, on one core.
    processes = min(len(os.sched_getaffinity(0)), 8)
    with ThreadPoolExecutor(processes) as pool:
        shares = pool.map(plan, [entries[first::processes] for first in range(processes)])
    planned = [entry for share in shares for entry in share]
    assert len(planned) == len(entries)
    return planned


def check_against_double(entry):
    real, double = entry["real"], entry["double"]
    assert (real is None) == (double is None), entry["text"]
    # The double's size is that of the deterministic backward pass. Nothing else shows that flag.
    if real and entry["text"].startswith("attention"):
        assert real["workspace"] == double["workspace"], entry["text"]


def test_every_shipped_recipe_has_its_plans():
    problems = {}
    for recipe in RECIPES:
        for precision in ([], ["--precision", "bf16"]):
            command = [BUILD / "cudnn-problems", recipe, *precision, *SMALLER.get(recipe.stem, [])]
            for entry in output_lines(command, env=ENV):
                if "fallback" in entry:
                    assert not precision or "attention" not in entry["text"], (recipe, entry)
                else:
                    problems[entry["text"]] = entry
    assert any(text.startswith("attention_grad bfloat16 8x12x1024x64") for text in problems)
    assert any(text.startswith("conv wgrad bfloat16 32x3x224x224 * 64x3x7x7") for text in problems)
    for entry in real_plans(list(problems.values())):
        assert entry["real"], entry["text"]
        check_against_double(entry)


def test_the_double_takes_the_kinds_of_attention_that_cudnn_takes():
    entries = output_lines([BUILD / "cudnn-problems"], env=ENV)
    assert {entry["double"] is None for entry in entries} == {True, False}
    for entry in real_plans(entries):
        check_against_double(entry)
