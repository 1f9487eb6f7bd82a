"""Grouped queries and dropout reach the attention kernel, and give what the formula gives."""

import json
import subprocess

import numpy as np
import pytest
from files import read_safetensors, write_hdf5
from runner import metrics, tools_python

SAVE = """
import json, sys, onnx.parser
for path, text in json.load(sys.stdin).items():
    header = '<ir_version: 10, opset_import: ["": 23]> net '
    onnx.save(onnx.parser.parse_model(header + text), path)
"""
VALUES = ", ".join(map(str, np.sin(np.arange(64.0) ** 2)))
START = f"""(float[N, 5, 8] x) => (float[N, 5, 8] y) <float[8, 8] weight = {{{VALUES}}}> {{
    h = MatMul(x, weight)  ratio = Constant<value_float = 0.3>()
    by_head = Constant<value_ints = [-1, 5, 2, 4]>()  whole = Constant<value_ints = [-1, 5, 8]>()
"""
HEADS = "r = Reshape(h, by_head)  q = Transpose<perm = [0, 2, 1, 3]>(r)"
MERGE = "t = Transpose<perm = [0, 2, 1, 3]>(o)  y = Reshape(t, whole)"
# Each is a formula, and two ways to fill it in. The second changes no value, but prevents fusion.
FORMULAS = {
    "dropout": (
        f"""{HEADS}  k = Transpose<perm = [0, 1, 3, 2]>(q)  s = MatMul(q, k)  p = Softmax(s)
        d = Dropout(p, ratio)  w = GAP(d)  o = MatMul(w, q)  {MERGE}""",
        "Identity",
        "Relu",
    ),
    "dropout on three axes": (
        f"""{HEADS}  flat = Constant<value_ints = [-1, 5, 4]>()  f = Reshape(q, flat)
        k = Transpose<perm = [0, 2, 1]>(f)  s = MatMul(f, k)  p = Softmax(s)  d = Dropout(p, ratio)
        w = GAP(d)  m = MatMul(w, f)  back = Constant<value_ints = [-1, 2, 5, 4]>()
        o = Reshape(m, back)  {MERGE}""",
        "Identity",
        "Relu",
    ),
    "groups": (
        """k, v = Split<axis = 2, num_outputs = 2>(h)
        y = Attention<q_num_heads = 4, kv_num_heads = 2, softcap = GAP>(h, k, v)""",
        "0.0",
        "100000.0",
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_the_fused_kernel_trains_as_the_formula_does(lockstep, tmp_path, name):
    formula, *fillings = FORMULAS[name]
    texts = {str(tmp_path / f"{x}.onnx"): START + formula.replace("GAP", x) + "}" for x in fillings}
    subprocess.run([tools_python(), "-c", SAVE], input=json.dumps(texts), text=True, check=True)
    x = np.float32(np.cos(np.arange(200.0) ** 2).reshape(5, 5, 8) / 2)
    data = write_hdf5(tmp_path / "data.h5", x=x, y=x)
    results = []
    for model, attentions in zip(texts, (1, 0), strict=True):
        recipe = {"model": model, "data": data, "loss": "mse", "batch": 5, "grain": 3, "threads": 1}
        profile = lockstep.json("bench", **recipe, profile=True, seconds=0.01)["profile"]
        assert any(row["op"] == "attention" for row in profile) == bool(attentions)
        run = tmp_path / str(attentions)
        lockstep.train(run, **recipe, steps=2, lr=1, log_every=1)
        lockstep("export", run, out=run / "weights.safetensors")
        losses = [line["loss"] for line in metrics(run, "train")]
        results.append([*losses, *read_safetensors(run / "weights.safetensors")["weight"].flat])
    np.testing.assert_allclose(results[0], results[1], atol=1e-5)
