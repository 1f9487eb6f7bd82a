"""Fast paths, their plans, and `selftest RECIPE`, through the CUDA double, which is no GPU."""

import json

import pytest
from runner import BUILD, Lockstep

PROGRAM = BUILD / "lockstep-double"
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="built without the CUDA headers")

COMMON = {"data": "synthetic", "synthetic_samples": 10, "batch": 8, "grain": 3, "steps": 4}
TEXT = COMMON | {"layers": 2, "heads": 2, "width": 32, "vocabulary": 77, "dropout": 0.1}
IMAGES = COMMON | {"data": "synthetic-bytes", "synthetic_shape": "3x12x12"}
DEEP = IMAGES | {"synthetic_shape": "3x40x40", "width_multiplier": 0.125, "grain": 2}
MODELS = {
    "gpt": TEXT | {"model": "gpt", "context": 12},
    "transformer": TEXT | {"model": "transformer", "batch": 96, "grain": 48},
    "mlp": IMAGES | {"model": "mlp", "hidden": "67,24"},
    "cnn": IMAGES | {"model": "cnn", "hidden": 16, "dropout": 0.25},
    "resnet18": DEEP | {"model": "resnet18"},
    "mobilenet_v1": DEEP | {"model": "mobilenet_v1"},
}
GPT = MODELS["gpt"] | {"precision": "bf16"}


@pytest.fixture(scope="module")
def gpu():
    return Lockstep(PROGRAM, {"CUDA_DOUBLE_GPUS": "0,1,2", "OPENBLAS_NUM_THREADS": "1"})


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_every_op_of_a_sound_device_matches_the_cpu(gpu, name, precision):
    report = gpu.json("selftest", precision=precision, **MODELS[name])
    assert report["passed"]
    assert report["repeats"]
    unchecked = {op["op"] for op in report["ops"] if not op["compared"]}
    assert unchecked <= {"cast", "copy", "add_total", "add_moments", "view_grad", "lookup"}


@pytest.mark.parametrize(
    ("name", "planted", "op", "layer"),
    [
        ("gpt", "attention_grad", "attention_grad", "h.1.attn"),
        ("gpt", "80x36x32", "matmul", "lm_head"),  # cuBLAS's sizes, with 77 tokens padded to 80
        ("cnn", "wgrad", "conv_weight_grad", "conv2"),
    ],
)
def test_the_first_wrong_op_is_named_with_its_plan(gpu, name, planted, op, layer):
    env = {"CUDA_DOUBLE_BREAK": f"wrong:{planted}"}
    result = gpu("selftest", precision="bf16", json=True, expect=1, env=env, **MODELS[name])
    report = json.loads(result.stdout)
    bad = report["first_bad"]
    assert bad["op"] == op
    assert bad["layer"] == layer
    assert f"The first is op {bad['index']}, {op} in layer {bad['layer']}" in result.stderr
    assert bad["plans"][0]["plan"] in result.stderr


def test_plain_kernels_are_right_and_part_of_the_fingerprint(gpu, tmp_path):
    report = gpu.json("selftest", kernels="plain", **GPT)
    assert report["passed"]
    assert {plan["plan"] for plan in report["plans"] if "attention" in plan["problem"]} == {"plain"}
    fused = gpu.train(tmp_path / "fused", **GPT)
    assert gpu.train(tmp_path / "no-graphs", kernels="no-graphs", **GPT) == fused
    gpu.train(tmp_path / "changed", stop_at_step=2, **GPT)
    assert gpu.train(tmp_path / "changed", kernels="no-attention", **GPT) != fused
    [departure] = gpu.json("inspect", tmp_path / "changed")["departures"]
    assert "--kernels no-attention" in departure["text"]
    assert "no-attention" in gpu.refusal("train", out=tmp_path / "x", kernels="no-atention", **GPT)


def test_checkpoints_keep_the_same_plans_on_any_layout(gpu, tmp_path):
    hashes = {gpu.train(tmp_path / "one", **GPT)}
    gpu.train(tmp_path / "many", np=3, stop_at_step=1, **GPT)
    hashes.add(gpu.train(tmp_path / "many", np=2, **GPT))
    one, many = (gpu.json("inspect", tmp_path / name) for name in ("one", "many"))
    assert len(hashes) == 1
    assert one["kernel_plans"] == many["kernel_plans"]
    assert many["departures"] == []
    # The grains have 3 and 2 rows, and on three ranks only the last meets the short one.
    for rows in (3, 2):
        assert any(f"attention_grad bfloat16 {rows}x2x12x16" in key for key in one["kernel_plans"])


def test_another_plan_for_the_same_problem_is_a_departure(gpu, tmp_path):
    recipe = MODELS["mlp"] | {"hidden": "64", "precision": "bf16"}
    gpu.train(tmp_path / "run", stop_at_step=2, **recipe)
    env = {"CUDA_DOUBLE_HEURISTIC": "no-epilogues"}
    result = gpu("train", out=tmp_path / "run", env=env, **recipe)
    [departure] = gpu.json("inspect", tmp_path / "run")["departures"]
    assert departure["step"] == 2
    assert "the libraries chose both" in departure["text"]
    assert departure["text"] in result.stdout + result.stderr


def test_a_fallback_is_said_once(gpu, tmp_path):
    recipe = GPT | {"width": 12}
    [sentence] = {plan["fallback"] for plan in gpu.json("selftest", **recipe)["plans"]} - {""}
    result = gpu("train", out=tmp_path / "run", np=2, **recipe)
    assert "attention" in sentence
    assert (result.stdout + result.stderr).count(sentence) == 1
