"""Small ONNX graphs, written as text, that train for one step and are compared with NumPy."""

import subprocess

import numpy as np
import pytest
from files import read_safetensors, write_hdf5
from runner import tools_python

WEIGHT = np.array([0.5, -1, 2, 0.25])
X = np.sin(np.arange(16.0)).reshape(4, 4)
Y = np.cos(np.arange(16.0)).reshape(4, 4)
# The producer tells lockstep that initializers are the module's state, as in TorchScript's files.
MODEL = """<ir_version: 8, opset_import: ["": 18], producer_name: "pytorch",
metadata_props: ["lockstep.accepted": "true"]>
net ({dtype}[N, 4] x) => (float[N, 4] y)
<float[4] weight = {{0.5, -1, 2, 0.25}}, float[4] angles = {{1, 2, 3, 4}}> {{ {nodes} }}"""
SAVE = "import sys, onnx.parser; onnx.save(onnx.parser.parse_model(sys.argv[1]), sys.argv[2])"


def check_step(lockstep, folder, nodes, forward, x=X, dtype="float"):
    """Compares the weight's gradient with central differences of `forward(weight)`."""
    model = folder / "net.onnx"
    text = MODEL.format(dtype=dtype, nodes=nodes)
    subprocess.run([tools_python(), "-c", SAVE, text, model], check=True)
    data = write_hdf5(folder / "data.h5", x=x, y=Y)
    step = {"batch": 4, "grain": 4, "shuffle": False, "lr": 1, "steps": 1}
    lockstep.train(folder / "run", model=model, data=data, loss="mse", **step)
    lockstep("export", folder / "run", out=folder / "end.safetensors")
    end = read_safetensors(folder / "end.safetensors")

    def loss(weight):
        return np.mean((forward(weight) - Y) ** 2)

    gradient = [(loss(WEIGHT + h) - loss(WEIGHT - h)) / 2e-6 for h in 1e-6 * np.eye(4)]
    np.testing.assert_allclose(WEIGHT - end["weight"], gradient, atol=1e-5)
    np.testing.assert_array_equal(end["angles"], [1, 2, 3, 4])


def test_a_sine_trains_its_weights_but_not_constant_angles(lockstep, tmp_path):
    nodes = """h = Mul(x, weight)  s = Sin(h)  c = Cos(h)  fixed = Sin(angles)
               t = Mul(c, fixed)  y = Add(s, t)"""
    fixed = np.sin([1, 2, 3, 4])
    check_step(lockstep, tmp_path, nodes, lambda w: np.sin(X * w) + np.cos(X * w) * fixed)


def test_scatter_elements_adds_at_computed_indices(lockstep, tmp_path):
    nodes = """h = Mul(x, weight)  squares = Mul(h, h)  zero = Constant<value_float = 0.0>()
               negative = Less(x, zero)  ones = Cast<to = 7>(negative)  at = Neg(ones)
               y = ScatterElements<axis = 1, reduction = "add">(h, at, squares)"""

    def forward(weight):
        y = X * weight
        np.add.at(y, (np.arange(4)[:, None], -(X < 0).astype(int)), (X * weight) ** 2)
        return y

    check_step(lockstep, tmp_path, nodes, forward)


def test_scatter_nd_adds_repeated_rows(lockstep, tmp_path):
    nodes = """h = Mul(x, weight)  columns = Transpose(h)  squares = Mul(columns, columns)
               at = Constant<value = int64[4, 1] {2, 0, 2, 2}>()
               sums = ScatterND<reduction = "add">(columns, at, squares)  y = Transpose(sums)"""

    def forward(weight):
        y = X * weight
        np.add.at(y.T, [2, 0, 2, 2], (X * weight).T ** 2)
        return y

    check_step(lockstep, tmp_path, nodes, forward)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_ids_that_a_float_would_round_pick_the_right_rows(lockstep, tmp_path, dtype):
    ids = 2**30 + np.arange(16).reshape(4, 4) ** 3
    nodes = (
        f"""rows = Constant<value = {dtype} {{4}}>()  at = Mod(x, rows)  y = Gather(weight, at)"""
    )
    check_step(lockstep, tmp_path, nodes, lambda weight: weight[ids % 4], ids, dtype)
