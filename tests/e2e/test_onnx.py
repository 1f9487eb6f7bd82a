"""Models from PyTorch: the same numbers as there, one result on any layout, and the way back."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from files import read_hdf5, read_safetensors, write_hdf5, write_safetensors
from layouts import check_one_result
from onnx_files import EXPORTS, FAMILIES, OnnxFiles, accepted
from runner import BUILD, Lockstep, checkpoints, metrics, tools_python

TOLERANCE = 1e-4
# So large a step leaves the gradient in the weights with all its digits.
RATE = 1024
ONE_STEP = {"steps": 1, "optimizer": "sgd", "lr": RATE, "threads": 1}
# By torch.onnx.export() itself: for training in opsets 13 or 14 and 23, and with a fixed batch.
PLAIN_EXPORTS = [f"{name}-{how}" for name in ("resnet", "vit", "gpt") for how in ("old", "new")]
PLAIN_EXPORTS += ["resnet-fixed", "gpt-fixed"]
SHORT_BENCH = {"profile": True, "seconds": 0.01}
DOUBLE = BUILD / "lockstep-double"


@pytest.fixture(scope="module")
def onnx(tmp_path_factory):
    return OnnxFiles(tmp_path_factory.mktemp("onnx"))


def exported(lockstep, run):
    lockstep("export", run, out=run / "weights.safetensors")
    return read_safetensors(run / "weights.safetensors")


def assert_close(got, arrays, key):
    """Where float32 itself is further off, the bar is three times PyTorch's own error."""
    bar = max(TOLERANCE * np.linalg.norm(arrays[key]), 3 * arrays[f"error/{key}"])
    assert np.linalg.norm(got - arrays[key]) <= bar, key


def check_one_step(program, onnx, name, run):
    arrays = onnx.arrays(name)
    program.train(run, **onnx.recipe(name), **ONE_STEP)
    assert_close(metrics(run, "train")[0]["loss"], arrays, "loss")
    end = exported(program, run)
    start = onnx.arrays(name, "start/")
    gradients = onnx.arrays(name, "gradient/")
    assert gradients
    for tensor in gradients:
        # A plain export keeps only one name of a tied tensor.
        trained = end.get(tensor, end.get("lm_head.weight")).astype(np.float64)
        assert_close((start[tensor] - trained) / RATE, arrays, f"gradient/{tensor}")
    return start, end, gradients


@pytest.mark.parametrize("name", EXPORTS)
def test_loss_and_gradients_match_pytorch_and_the_whole_state_comes_back(
    lockstep, onnx, tmp_path, name
):
    start, end, gradients = check_one_step(lockstep, onnx, name, tmp_path)
    assert {key: end[key].shape for key in end} == {key: start[key].shape for key in start}
    for key in start.keys() - gradients.keys():
        if key == "lm_head.weight":
            np.testing.assert_array_equal(end[key], end["wte.weight"])
        elif key.endswith("num_batches_tracked"):
            assert end[key] == 1
        elif "running" not in key:
            np.testing.assert_array_equal(end[key], start[key])


@pytest.mark.parametrize("name", PLAIN_EXPORTS)
def test_plain_exports_match_pytorch_too(lockstep, onnx, tmp_path, name):
    check_one_step(lockstep, onnx, name, tmp_path)


@pytest.mark.skipif(not DOUBLE.exists(), reason="built without the CUDA headers")
@pytest.mark.parametrize("family", [*FAMILIES, "tagger"])
def test_the_cuda_back_end_agrees_through_the_double(onnx, tmp_path, family):
    class OnGpu(Lockstep):
        def train(self, out, **options):
            return super().train(out, device="cuda", **options)

    double = OnGpu(DOUBLE, {"CUDA_DOUBLE_GPUS": "0", "OPENBLAS_NUM_THREADS": "1"})
    check_one_step(double, onnx, f"{family}-dynamo", tmp_path)


@pytest.mark.parametrize("family", [*FAMILIES, "tagger"])
def test_predictions_and_running_statistics_match_pytorch(lockstep, onnx, tmp_path, family):
    recipe = onnx.recipe(f"{family}-dynamo") | {"grain": 7}
    arrays = onnx.arrays(family)
    lockstep.train(tmp_path, **recipe, steps=0)
    lockstep("predict", tmp_path, data=recipe["data"], out=tmp_path / "output.h5")
    assert_close(read_hdf5(tmp_path / "output.h5", "output"), arrays, "output")
    if moved := onnx.arrays(family, "moved/"):
        lockstep.train(tmp_path, **recipe, steps=1)
        end = exported(lockstep, tmp_path)
        for name in moved:
            assert_close(end[name], arrays, f"moved/{name}")


@pytest.mark.parametrize("name", [*(f"{family}-dynamo" for family in FAMILIES), "dropout"])
def test_every_layout_gives_one_result(lockstep, onnx, tmp_path, name):
    recipe = onnx.recipe(name, "vit" if name == "dropout" else None)
    recipe |= {"batch": 5, "grain": 2, "steps": 4, "shuffle": True, "optimizer": "adam"}
    check_one_result(lockstep, tmp_path, recipe | {"log_every": 1, "monitor_every": 2})


@pytest.mark.parametrize(
    ("name", "layers"),
    [("gpt-dynamo", 2), ("gpt-torchscript", 2), ("gpt-old", 2), ("gpt-new", 2), ("vit-old", 1)],
)
def test_spelt_out_formulas_reach_the_fused_kernels(lockstep, onnx, name, layers):
    recipe = onnx.recipe(name)
    ops = [
        row["op"] for row in lockstep.json("bench", **recipe, threads=1, **SHORT_BENCH)["profile"]
    ]
    assert ops.count("attention") == layers
    assert ops.count("layer_norm") == 2 * layers + 1
    assert ops.count("gelu") + ops.count("tanh_gelu") == layers
    assert not {"softmax", "erf", "tanh", "sqrt"} & set(ops)
    if name.startswith("gpt"):
        # No head is transposed, q, k and v stay side by side, and the masks are not read.
        assert not {"copy", "view_grad", "keep_where"} & set(ops)


def test_an_imported_cnn_is_the_built_in_one_bit_for_bit(lockstep, onnx, tmp_path):
    recipe = {
        "data": "synthetic",
        "synthetic_shape": "3x8x8",
        "synthetic_samples": 32,
        "classes": 5,
    }
    recipe |= {"batch": 8, "grain": 4, "momentum": 0.9, "monitor_every": 1}
    lockstep.train(tmp_path / "start", model=onnx.model("cnn"), **recipe, steps=0)
    built_in = {"model": "cnn", "hidden": 4, "init_from": tmp_path / "start"}
    expected = lockstep.train(tmp_path / "built-in", **built_in, **recipe, steps=3)
    assert (
        lockstep.train(tmp_path / "imported", model=onnx.model("cnn"), **recipe, steps=3)
        == expected
    )
    assert metrics(tmp_path / "imported", "activation") == metrics(
        tmp_path / "built-in", "activation"
    )


def test_dropout_acts_in_training_only(lockstep, onnx, tmp_path):
    recipe = onnx.recipe("dropout", "vit") | {"lr": 0, "steps": 2, "log_every": 1}
    evaluations = set()
    losses = set()
    for seed in (1, 2):
        lockstep.train(tmp_path / str(seed), **recipe, seed=seed)
        losses |= {line["loss"] for line in metrics(tmp_path / str(seed), "train")}
        evaluations.add(lockstep.json("eval", tmp_path / str(seed), data=recipe["data"])["loss"])
    assert len(losses) == 4
    assert len(evaluations) == 1


def test_each_module_is_monitored_under_its_name(lockstep, onnx, tmp_path):
    lockstep.train(tmp_path, **onnx.recipe("gpt-dynamo"), steps=1, monitor_every=1)
    parts = ["ln_1", "c_attn", "c_proj", "ln_2", "up", "down"]
    blocks = [f"h.{block}.{part}" for block in (0, 1) for part in parts]
    layers = [line["layer"] for line in metrics(tmp_path, "activation")]
    assert layers == ["wte", "wpe", *blocks, "ln_f", "wte@2"]


def test_a_run_needs_its_file_only_to_start_but_notices_another(lockstep, onnx, tmp_path):
    recipe = onnx.recipe("resnet-dynamo")
    expected = lockstep.train(tmp_path / "whole", **recipe, steps=3)
    run, model = tmp_path / "run", tmp_path / "net.onnx"
    shutil.copy(recipe["model"], model)
    lockstep.train(run, **recipe | {"model": model}, steps=1)
    assert "overwrite" in lockstep.refusal("export", run, out=model)

    weights = onnx.arrays("resnet", "start/")["0.weight"]
    model.write_bytes(model.read_bytes().replace(weights.tobytes(), (2 * weights).tobytes()))
    assert "another model" in lockstep.refusal("train", out=run, steps=2)
    model.unlink()
    lockstep.train(run, steps=2)
    assert lockstep.json("eval", run, data=recipe["data"])["samples"] == 7
    assert lockstep.train(run, **recipe, steps=3) == expected


RUN_ELSEWHERE = """
import json, sys, numpy, onnx, onnx.reference
model = onnx.load(sys.argv[1])
onnx.checker.check_model(model, full_check=True)
# Before opset 14 the evaluator takes any batch norm that has a momentum for one in training.
model.opset_import[0].version = max(model.opset_import[0].version, 14)
evaluator = onnx.reference.ReferenceEvaluator(model)
inputs = {evaluator.input_names[0]: numpy.load(sys.argv[2])["x"]}
print(json.dumps(evaluator.run(None, inputs)[0].tolist()))
"""


@pytest.mark.parametrize("name", ["resnet-old", "gpt-dynamo", "dropout"])
def test_the_exported_onnx_file_predicts_the_same_elsewhere_and_trains_on(
    lockstep, onnx, tmp_path, name
):
    family = "vit" if name == "dropout" else name.split("-")[0]
    recipe = onnx.recipe(name, family)
    run, trained = tmp_path / "run", tmp_path / "trained.onnx"
    lockstep.train(run, **recipe, steps=2, lr=0.1)
    lockstep("export", run, out=trained)
    lockstep("predict", run, data=recipe["data"], out=tmp_path / "output.h5")
    command = [tools_python(), "-c", RUN_ELSEWHERE, trained, onnx.folder / f"{family}.npz"]
    elsewhere = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    np.testing.assert_allclose(elsewhere, read_hdf5(tmp_path / "output.h5", "output"), atol=1e-4)

    lockstep("export", run, out=tmp_path / "weights.safetensors")
    again = lockstep.train(tmp_path / "a", **recipe | {"model": trained}, steps=1)
    start = tmp_path / "weights.safetensors"
    assert lockstep.train(tmp_path / "b", **recipe, init_from=start, steps=1) == again


def test_init_from_cannot_change_a_constant_buffer(lockstep, onnx, tmp_path):
    state = onnx.arrays("signal", "start/")
    other = write_safetensors(tmp_path / "other.safetensors", state | {"centre": -state["centre"]})
    recipe = onnx.recipe("signal-dynamo")
    assert "centre" in lockstep.refusal("train", **recipe, init_from=other, out=tmp_path / "run")


def test_an_imported_gpt_learns_from_a_text_file(lockstep, onnx, tmp_path):
    (tmp_path / "text.txt").write_text("abcdefghij" * 60)
    recipe = {"model": onnx.model("gpt-dynamo"), "data": tmp_path / "text.txt", "context": 6}
    recipe |= {"tokens": "characters", "batch": 8, "optimizer": "adam", "lr": 0.02, "steps": 60}
    lockstep.train(tmp_path / "run", **recipe)
    assert metrics(tmp_path / "run", "train")[-1]["ppl"] < 2

    # With a table of its own, this text's letters would get other rows.
    (tmp_path / "less.txt").write_text("defghij" * 60)
    recipe |= {"data": tmp_path / "less.txt", "init_from": tmp_path / "run", "steps": 1}
    lockstep.train(tmp_path / "tuned", **recipe)
    tables = [read_hdf5(checkpoints(tmp_path / run)[-1], "assets") for run in ("run", "tuned")]
    np.testing.assert_equal(*tables)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("family", ["unet", "gpt", "focal"])
def test_half_precision_stays_near(lockstep, onnx, tmp_path, family, precision):
    lockstep.train(tmp_path, **onnx.recipe(f"{family}-dynamo"), steps=1, precision=precision)
    assert metrics(tmp_path, "train")[0]["loss"] == pytest.approx(onnx.arrays(family)["loss"], 0.02)


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("resnet-inference", "folded batch norm"),
        ("resnet-inference-old", "folded batch norm"),
        ("gpt-inference", "the file lacks"),
        ("gpt-inference-old", "replaced weights"),
        ("vit-unmarked", "whether class_token, positions are parameters"),
    ],
)
def test_a_file_that_may_not_be_its_module_is_refused_until_accepted(
    lockstep, onnx, tmp_path, name, fault
):
    recipe = onnx.recipe(name) | {"steps": 1, "out": tmp_path / "run"}
    assert fault in lockstep.refusal("train", **recipe)
    lockstep("train", **recipe | {"model": accepted(recipe["model"], tmp_path / "net.onnx")})
    if "resnet" not in name:
        assert_close(metrics(tmp_path / "run", "train")[0]["loss"], onnx.arrays(name), "loss")


def test_parameters_that_no_gradient_reaches_are_named(lockstep, onnx, tmp_path):
    stderr = lockstep("train", **onnx.recipe("signal-dynamo"), steps=1, out=tmp_path).stderr
    assert "no gradient reaches unused.bias, unused.weight" in stderr


@pytest.mark.parametrize(
    "name", ["resnet-dynamo", "vit-torchscript", "gpt-dynamo", "tagger-dynamo"]
)
def test_a_sound_file_gets_no_warning(lockstep, onnx, tmp_path, name):
    assert "warning" not in lockstep("train", **onnx.recipe(name), steps=1, out=tmp_path).stderr


@pytest.mark.parametrize(
    ("name", "family", "options", "parts"),
    [
        ("unsupported", "mlp", {}, ["2 ops", "Atan: node_atan, node_atan_1", "TopK: node_topk"]),
        ("vit-fixed", None, {}, ["fixes the batch size at 7", "dynamic first axis"]),
        ("focal-dynamo", None, {"loss": "mse"}, ["takes 2 inputs", "--loss output"]),
        ("mlp-dynamo", None, {"loss": "output"}, ["takes 1 input"]),
        ("mlp-dynamo", None, {"loss": "mse"}, ["gives 5 for each sample"]),
        ("mlp-dynamo", None, {"classes": 7}, ["--classes is 7", "scores 5"]),
        ("mlp-dynamo", None, {"dropout": 0.1}, ["--dropout does not apply"]),
        ("mlp-dynamo", "vit", {}, ["3x8x8", "takes 3x4"]),
        ("unet-dynamo", "vit", {}, ["a label for each position"]),
    ],
)
def test_a_model_that_cannot_run_is_refused(lockstep, onnx, tmp_path, name, family, options, parts):
    message = lockstep.refusal("train", **onnx.recipe(name, family) | options, out=tmp_path)
    assert all(part in message for part in parts), message


def test_tokens_outside_the_table_stop_the_run(lockstep, onnx, tmp_path):
    arrays = onnx.arrays("gpt")
    data = write_hdf5(tmp_path / "large.h5", x=arrays["x"] + 1, y=arrays["y"])
    recipe = onnx.recipe("gpt-dynamo") | {"data": data}
    assert "wte" in lockstep("train", **recipe, out=tmp_path / "run", expect=3).stderr


def test_tokens_may_be_bytes_but_no_token_or_label_a_fraction(lockstep, onnx, tmp_path):
    x, y = (onnx.arrays("gpt")[name] for name in "xy")

    def recipe(name, **arrays):
        data = write_hdf5(tmp_path / f"{name}.h5", **{"x": x, "y": y} | arrays)
        return onnx.recipe("gpt-dynamo") | {"data": data, "out": tmp_path / name, "steps": 1}

    expected = lockstep.train(**recipe("int64"))
    assert lockstep.train(**recipe("bytes", x=x.astype(np.uint8))) == expected
    assert "whole numbers" in lockstep.refusal("train", **recipe("tokens", x=x + 0.5))
    assert "labels that are whole numbers" in lockstep.refusal("train", **recipe("labels", y=y / 2))


def test_a_damaged_file_is_refused(lockstep, onnx, tmp_path):
    whole = onnx.model("mlp-dynamo").read_bytes()
    recipe = onnx.recipe("mlp-dynamo") | {"model": tmp_path / "net.onnx", "out": tmp_path / "run"}
    assert "net.onnx" in lockstep.refusal("train", **recipe)
    for content, part in [(b"", "no ONNX"), (whole[:999], "cut short"), (b"PK\3\4", "torch.save")]:
        recipe["model"].write_bytes(content)
        assert part in lockstep.refusal("train", **recipe)
    recipe["model"].write_bytes(whole.replace(b"samples", b"sample\xff"))
    assert len(lockstep.refusal("train", **recipe).splitlines()) == 1
    with recipe["model"].open("wb") as file:
        file.truncate(1 << 31)
    assert "external weights" in lockstep.refusal("train", **recipe)
