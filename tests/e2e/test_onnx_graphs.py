"""What a graph shows about its scores and inputs, and the graph that export writes."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from files import read_hdf5, write_hdf5
from layouts import check_one_result
from onnx_files import accepted
from runner import ROOT, metrics, tools_python

W = np.sin(np.arange(9.0)).reshape(3, 3)
X = np.float32(np.arange(18).reshape(6, 3) ** 2 % 13 / 4 - 1.5)
CUBES = np.float32(np.arange(54).reshape(6, 3, 3) ** 3 % 17 / 4 - 2)
LABELS = np.arange(18).reshape(6, 3) ** 2 % 11 % 3
VALUES = "{" + ", ".join(map(str, W.flat)) + "}"
MATRIX = f"<float[3, 3] weight = {VALUES}>"
FILTERS = f"<float[3, 3, 1] weight = {VALUES}>"
ROWS = f"(float[N, 3] x) => (float[N, 3] y) {MATRIX}"
POSITIONS = "(float[N, 3, 3] x) => (float[N, 3, 3] y)"
GRAPHS = {
    "softmax": ROWS + "{h = MatMul(x, weight)  p = Softmax(h)  t = Transpose(p)  y = Transpose(t)}",
    "sigmoid": ROWS + "{h = MatMul(x, weight)  p = Sigmoid(h)  y = Flatten(p)}",
    "clipped": ROWS
    + "{h = MatMul(x, weight)  p = Sigmoid(h)  m = Constant<value_float = 0.1>()  y = Clip(p, m)}",
    "conv": POSITIONS + FILTERS + "{h = Conv(x, weight)  y = Tanh(h)}",
    "turned": POSITIONS + MATRIX + "{h = MatMul(x, weight)  y = Transpose<perm = [0, 2, 1]>(h)}",
    "across": f"(float[N, 3, 3] x) => (float[N, 3, 3] y) {FILTERS}"
    + "{h = Conv(x, weight)  y = Softmax<axis = 2>(h)}",
    "plain": POSITIONS + MATRIX + "{y = Mul(x, weight)}",
    "two outputs": f"(float[N, 3] x) => (float[N, 3] y, float[N, 3] h) {MATRIX}"
    + "{h = Relu(x)  y = MatMul(x, weight)}",
    "centred": ROWS
    + "{a = Constant<value_ints = [0]>()  m = ReduceMean(x, a)  h = Sub(x, m)"
    + " y = MatMul(h, weight)}",
    "three inputs": f"(float[N, 3] x, int64[N] site, bool[N, 3] seen) => (float[N, 3] y) {MATRIX}"
    + "{s = Cast<to = 1>(seen)  m = Mul(x, s)  h = MatMul(m, weight)  e = Gather(weight, site)"
    + " y = Add(h, e)}",
    "large targets": f"(float[N, 3] x, int64[N, 3] t) => (float[N, 3] loss, float[N, 3] y) {MATRIX}"
    + "{y = MatMul(x, weight)  m = Constant<value_int = 7>()  r = Mod(t, m)  f = Cast<to = 1>(r)"
    + " loss = Mul(y, f)}",
    "integers": "(int64[N, 5] x) => (float[N, 18] y) <float[1] weight = {1}>"
    + """{one = Constant<value_int = 1>()  axes = Constant<value_ints = [1]>()
          top = ReduceMax(x, axes)  low = ReduceMin(x, axes)  at = ArgMax<axis = 1>(x)
          sums = CumSum(x, one)  later = CumSum<reverse = 1, exclusive = 1>(x, one)
          m = Constant<value = int64[5, 1] {3, -5, 7, 1, 2}>()  dot = MatMul(x, m)
          four = Constant<value_int = 4>()  bins = Mod(x, four)
          begin = Constant<value_ints = [0]>()  end = Constant<value_ints = [4]>()
          start = Slice(x, begin, end, axes)  minus = Neg(x)
          added = ScatterElements<axis = 1, reduction = "add">(start, bins, minus)
          all = Concat<axis = 1>(top, low, at, sums, later, dot, added)
          prime = Constant<value_int = 997>()  rest = Mod(all, prime)
          f = Cast<to = 1>(rest)  y = Mul(f, weight)}""",
    "image": f"(float[N, 3, 2, 2] x) => (float[N, 12] y) <float[3, 3, 1, 1] weight = {VALUES}>"
    + "{h = Conv(x, weight)  y = Flatten(h)}",
    "table": "(float[N, 6] x) => (float[N, 6] y) <float[6] weight = {1, 2, 3, 4, 5, 6}>"
    + "{y = Mul(x, weight)}",
}
SAVE = """
import json, sys, onnx.parser
for path, text in json.load(sys.stdin).items():
    header = '<ir_version: 8, opset_import: ["": 18]> net '
    onnx.save(onnx.parser.parse_model(header + text), path)
"""
RUN = """
import json, sys, numpy, onnx, onnx.reference
model = onnx.load(sys.argv[1])
onnx.checker.check_model(model, full_check=True)
inputs = dict(numpy.load(sys.argv[2]))
for declared in model.graph.input:
    given, wanted = inputs[declared.name], declared.type.tensor_type
    assert onnx.helper.np_dtype_to_tensor_dtype(given.dtype) == wanted.elem_type
    assert all(d.dim_value in (0, n) for d, n in zip(wanted.shape.dim, given.shape, strict=True))
print(json.dumps(onnx.reference.ReferenceEvaluator(model).run(None, inputs)[0].tolist()))
"""


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    texts = {str(folder / f"{name}.onnx"): text for name, text in GRAPHS.items()}
    subprocess.run([tools_python(), "-c", SAVE], input=json.dumps(texts), text=True, check=True)
    return folder


@pytest.fixture
def recipe(graphs, tmp_path):
    def of(name, **arrays):
        data = write_hdf5(tmp_path / "data.h5", **arrays) if arrays else None
        files = {"model": graphs / f"{name}.onnx", "data": data, "out": tmp_path / "run"}
        return files | {"batch": 6, "steps": 1, "threads": 1}

    return of


def first_loss(lockstep, options):
    lockstep("train", **options)
    return metrics(options["out"], "train")[0]["loss"]


def predicted(lockstep, options):
    out = options["out"].with_suffix(".h5")
    lockstep("predict", options["out"], data=options["data"], out=out)
    return read_hdf5(out, "output")


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def cross_entropy(logits, labels, axis):
    chosen = np.take_along_axis(softmax(logits, axis), np.expand_dims(labels, axis), axis)
    return pytest.approx(-np.log(chosen).mean(), 1e-5)


def test_a_final_softmax_is_applied_once_and_predicted(lockstep, recipe):
    options = recipe("softmax", x=X, y=LABELS[:, 0]) | {"lr": 0}
    assert first_loss(lockstep, options) == cross_entropy(X @ W, LABELS[:, 0], 1)
    np.testing.assert_allclose(predicted(lockstep, options), softmax(X @ W, 1), atol=1e-6)


def test_a_final_sigmoid_is_applied_once_or_refused(lockstep, recipe):
    assert "binary-cross-entropy" in lockstep.refusal(
        "train", **recipe("sigmoid", x=X, y=LABELS[:, 0])
    )
    y, p = (LABELS > 0).astype(np.float32), 1 / (1 + np.exp(-X @ W))
    binary = {"loss": "binary-cross-entropy"}
    assert "its logits" in lockstep.refusal("train", **recipe("clipped", x=X, y=y), **binary)
    expected = -np.log(np.where(y, p, 1 - p)).mean()
    assert first_loss(lockstep, recipe("sigmoid", x=X, y=y) | binary) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "logits", "axis"),
    [
        ("conv", np.tanh(W @ CUBES), 1),
        ("turned", (CUBES @ W).transpose(0, 2, 1), 1),
        ("across", W @ CUBES, 2),
    ],
)
def test_the_last_layer_shows_the_class_axis(lockstep, recipe, name, logits, axis):
    loss = first_loss(lockstep, recipe(name, x=CUBES, y=LABELS))
    assert loss == cross_entropy(logits, LABELS, axis)


def test_a_class_axis_that_the_graph_does_not_show_must_be_stated(lockstep, recipe):
    options = recipe("plain", x=CUBES, y=LABELS)
    assert "--class-axis 1 or --class-axis 2" in lockstep.refusal("train", **options)
    assert "--class-axis is 3" in lockstep.refusal("train", **options, class_axis=3)
    assert first_loss(lockstep, options | {"class_axis": 1}) == cross_entropy(CUBES * W, LABELS, 1)


def test_a_run_of_format_2_keeps_the_class_axis_that_it_began_with(lockstep, recipe):
    """The fixture is one step of rate 0 with the graph "conv" on this data."""
    options = recipe("conv", x=CUBES, y=LABELS)
    (options["out"] / "checkpoints").mkdir(parents=True)
    first = options["out"] / "checkpoints/step-00000001.h5"
    shutil.copy(ROOT / "tests/fixtures/format-2-onnx.h5", first)
    check_exported(lockstep, options, {"x": CUBES})
    lockstep("train", **options | {"lr": 0, "steps": 2})
    loss = metrics(options["out"], "train")[-1]["loss"]
    assert loss == cross_entropy(np.tanh(W @ CUBES), LABELS, 2)


def test_a_second_output_is_refused_until_the_file_is_accepted(lockstep, recipe, tmp_path):
    options = recipe("two outputs", x=X, y=LABELS[:, 0])
    assert "the first of 2 outputs" in lockstep.refusal("train", **options)
    options["model"] = accepted(options["model"], tmp_path / "accepted.onnx")
    assert first_loss(lockstep, options) == cross_entropy(X @ W, LABELS[:, 0], 1)


def test_samples_are_mixed_only_within_a_grain_that_was_chosen(lockstep, recipe):
    x, y = np.tile(X, (8, 1)), np.arange(48) % 3
    x[32:] += 1
    options = recipe("centred", x=x, y=y) | {"batch": 48}
    assert "give --grain 48" in lockstep.refusal("train", **options)
    assert first_loss(lockstep, options | {"grain": 48}) == cross_entropy((x - x.mean(0)) @ W, y, 1)


def test_further_inputs_are_fed_by_name_on_every_layout(lockstep, recipe, tmp_path):
    site, seen, y = LABELS[:, 1], LABELS > 0, LABELS[:, 0]
    assert "site" in lockstep.refusal("train", **recipe("three inputs", x=X, seen=seen, y=y))
    options = recipe("three inputs", seen=seen, x=X, y=y, site=site)
    assert first_loss(lockstep, options) == cross_entropy(X * seen @ W + W[site], y, 1)
    inputs = {"x": X, "site": site, "seen": seen}
    check_exported(lockstep, options, inputs)

    files = {name: options[name] for name in ("model", "data")}
    check_one_result(lockstep, tmp_path, files | {"batch": 5, "grain": 2, "steps": 4})


def test_integer_targets_reach_an_own_loss_exactly(lockstep, recipe):
    y = 2**30 + LABELS
    options = recipe("large targets", x=X, y=y) | {"loss": "output"}
    assert first_loss(lockstep, options) == pytest.approx((X @ W * (y % 7)).mean(), 1e-5)


def test_integer_ops_are_exact_past_float32(lockstep, recipe):
    x = 2**30 + np.random.default_rng(1).integers(30, size=(6, 5))
    options = recipe("integers", x=x, y=np.zeros((6, 18))) | {"loss": "mse", "steps": 0}
    lockstep("train", **options)
    added = x[:, :4].copy()
    np.add.at(added, (np.arange(6)[:, None], x % 4), -x)
    later = x.sum(1, keepdims=True) - x.cumsum(1)
    parts = [x.max(1), x.min(1), x.argmax(1), x.cumsum(1), later, x @ [3, -5, 7, 1, 2], added]
    np.testing.assert_array_equal(predicted(lockstep, options), np.column_stack(parts) % 997)


def check_exported(lockstep, options, inputs):
    """Returns what export printed, and the predictions."""
    folder = options["out"].parent
    printed = lockstep("export", options["out"], out=folder / "trained.onnx").stdout
    np.savez(folder / "inputs.npz", **inputs)
    command = [tools_python(), "-c", RUN, folder / "trained.onnx", folder / "inputs.npz"]
    elsewhere = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    expected = predicted(lockstep, options)
    np.testing.assert_allclose(elsewhere, expected, atol=1e-5)
    return printed, expected


def test_the_exported_graph_takes_images_as_stored_and_trains_on(lockstep, recipe, tmp_path):
    x = np.random.default_rng(2).integers(256, size=(6, 5, 6, 3), dtype=np.uint8)
    options = recipe("image", x=x, y=np.arange(6)) | {"crop_size": "2x2", "data_layout": "nhwc"}
    scaling = {"mean": "0.1,0.5,0.9", "std": 0.25, "divide_by": 200}
    lockstep("train", **options, **scaling)
    printed, expected = check_exported(lockstep, options, {"x": x})
    assert "uint8 N x any x any x 3 with the axes nhwc" in printed

    model = shutil.move(tmp_path / "trained.onnx", tmp_path / "start.onnx")
    again = options | {"model": model, "out": tmp_path / "again", "lr": 0}
    assert "--mean and --std" in lockstep.refusal("train", **again, **scaling)
    assert "--divide-by 200" in lockstep.refusal("train", **again)
    lockstep("train", **again, divide_by=200)
    np.testing.assert_allclose(check_exported(lockstep, again, {"x": x})[1], expected, atol=1e-5)


def test_the_exported_graph_encodes_a_tables_categories_and_gaps(lockstep, recipe, tmp_path):
    rows = ["1.5,oak,2,0", ",elm,3,1", "2.5,ash,1,2", "4,elm,2,0", "0.5,oak,4,1", "3,ash,1,2"]
    (tmp_path / "trees.csv").write_text("\n".join(["height,kind,age,label", *rows]))
    options = recipe("table") | {"data": tmp_path / "trees.csv", "mean": 1}
    lockstep("train", **options)
    x = [[1.5, 2, 2], [np.nan, 1, 3], [2.5, 0, 1], [4, 1, 2], [0.5, 2, 4], [3, 0, 1]]
    printed, _ = check_exported(lockstep, options, {"x": np.float32(x)})
    assert 'height (NaN if missing), kind (0 for "ash", 1 for "elm", 2 for "oak"), age' in printed
