"""Runs ONNX's own node test cases for every supported op, and prints the outcomes as JSON.

usage: node_cases.py ONNX-CASES FOLDER. It needs the onnx package.

Each case runs twice: "computed", with its data as inputs of the graph, and "folded", with all
inputs as constants. A third run, "damaged", has one number or input of the node changed; it may
give anything or be refused, but must not fail.

A result is [op, run, outcome, detail]. An "inexact" run's detail is its largest absolute error.
"""

import contextlib
import importlib
import json
import os
import random
import struct
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import node as node_cases

# How many inputs are data. The others say what the op does, and must be constants.
DATA_INPUTS = {
    **dict.fromkeys(["ConstantOfShape", "Range", "ReduceProd"], 0),
    **dict.fromkeys(["Reshape", "Squeeze", "Unsqueeze", "Expand", "Tile", "Slice", "Split"], 1),
    **dict.fromkeys(["Pad", "Resize", "Trilu", "Dropout", "CumSum", "OneHot"], 1),
    **dict.fromkeys(["SplitToSequence", "ScatterND", "ScatterElements"], 1),
}
DTYPES = {"float32": "F32", "float64": "F64", "int32": "I32", "int64": "I64", "uint8": "U8"}
DTYPES |= {"bool": "BOOL"}


def data_inputs(node):
    if any(x.name == "reduction" and x.s == b"add" for x in node.attribute):
        return sys.maxsize
    return DATA_INPUTS.get(node.op_type, 1 if node.op_type.startswith("Reduce") else sys.maxsize)


def large_integer_cases():
    """ONNX's own integers are small. Floats would round these, which are odd and past 2^24."""
    a = np.array([2**24 + 1, -(2**31) - 3, 2**40 + 5, -(2**40) - 7])
    b = np.array([3, 7, -1001, -11])
    near = a + np.array([-1, 1, 0, 1])
    cases = [
        ("Add", [a, b], a + b, {}),
        ("Sub", [a, near], a - near, {}),
        ("Mul", [a, b], a * b, {}),
        ("Div", [a, b], (a - np.fmod(a, b)) // b, {}),
        ("Mod", [a, b], a % b, {}),
        ("Mod", [a, b], np.fmod(a, b), {"fmod": 1}),
        ("Min", [a, near], np.minimum(a, near), {}),
        ("Max", [a, near], np.maximum(a, near), {}),
        ("Clip", [a, a[1], a[0]], a.clip(a[1], a[0]), {}),
        ("Abs", [a], abs(a), {}),
        ("Equal", [a, near], a == near, {}),
        ("Less", [a, near], a < near, {}),
        ("Where", [b > 0, a, near], np.where(b > 0, a, near), {}),
        ("Gather", [a, np.array([-1, 0, 0])], a[[-1, 0, 0]], {}),
        ("ReduceSum", [a], a.sum(keepdims=True), {}),
        ("Cast", [a], a.astype(np.int32), {"to": onnx.TensorProto.INT32}),
    ]
    for i, (op, inputs, output, attributes) in enumerate(cases):
        names = list("abc"[: len(inputs)])
        graph = onnx.GraphProto(
            node=[onnx.helper.make_node(op, names, ["y"], **attributes)],
            input=[{"name": name} for name in names],
            output=[{"name": "y"}],
        )
        name = f"test_large_integers_{i}_{op}"
        model = onnx.helper.make_model(graph)
        yield SimpleNamespace(name=name, model=model, data_sets=[(inputs, [output])])


def cases_of(ops):
    """Making all of ONNX's cases takes long, so only the files of these ops are imported."""
    wanted = {op.lower() for op in ops} | {"rangeop"}
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
        warnings.simplefilter("ignore")
        for path in sorted(Path(node_cases.__file__).parent.glob("*.py")):
            if path.stem.replace("_", "") in wanted:
                importlib.import_module(f"{node_cases.__name__}.{path.stem}")
    for case in node_cases._NodeTestCases:
        nodes = case.model.graph.node
        if len(nodes) == 1 and nodes[0].op_type in ops and "_expanded" not in case.name:
            yield case


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def write_tensors(path, arrays):
    header, data = {}, b""
    for name, array in arrays.items():
        stored = array.astype(np.float32) if array.dtype == np.float64 else array
        span = [len(data), len(data) + stored.nbytes]
        dtype = DTYPES[stored.dtype.name]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
        data += stored.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def read_tensors(path):
    content = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", content)[0]
    header = json.loads(content[8:start])
    header.pop("__metadata__", None)
    return {
        name: np.frombuffer(
            content[start:][slice(*entry["data_offsets"])],
            {code: dtype for dtype, code in DTYPES.items()}[entry["dtype"]],
        ).reshape(entry["shape"])
        for name, entry in header.items()
    }


def unpack_sequence(model, expected):
    """A graph cannot give a sequence, so SequenceAt takes it apart."""
    graph = model.graph
    sequence = graph.output.pop().name
    for i in range(len(expected)):
        graph.initializer.append(numpy_helper.from_array(np.array(i), f"place{i}"))
        graph.node.append(
            onnx.helper.make_node("SequenceAt", [sequence, f"place{i}"], [f"part{i}"])
        )
        graph.output.add(name=f"part{i}")


def damage(graph, seed):
    draw = random.Random(seed)
    node = graph.node[0]
    number = draw.choice([-(2**63), -(2**31), -5, -1, 0, 1, 2, 3, 7, 2**31, 2**62])
    lists = [x.ints for x in node.attribute if x.ints]
    scalars = [x for x in node.attribute if x.type == x.INT]
    tensors = [x for x in graph.initializer if x.data_type == x.INT64 and x.raw_data]
    target = draw.choice([*lists, *scalars, *tensors, None])
    if target is None:
        node.input[:] = draw.choices([*node.input, ""], k=draw.randrange(len(node.input) + 2))
    elif isinstance(target, onnx.AttributeProto):
        target.i = number
    elif isinstance(target, onnx.TensorProto):
        values = np.frombuffer(target.raw_data, "<i8").copy()
        values[draw.randrange(values.size)] = number
        target.raw_data = values.tobytes()
    else:
        target[draw.randrange(len(target))] = number


def write_case(case, stem, way):
    """Returns the expected outputs by name, or why the case is left out."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph, opset = model.graph, model.opset_import[0]
    node = graph.node[0]
    inputs, outputs = ([as_array(x) for x in values] for values in case.data_sets[0])
    if onnx.defs.get_schema(node.op_type, max(opset.version, 13)).since_version > opset.version:
        return "an opset before 13"
    opset.version = max(opset.version, 13)
    if not all(isinstance(x, np.ndarray | np.generic) for x in inputs):
        return "inputs that are no tensors"
    if node.op_type == "Dropout" and len(inputs) == 3 and inputs[1] > 0 and inputs[2]:
        return "NumPy's random numbers"
    if node.op_type == "SplitToSequence":
        outputs = outputs[0]
        unpack_sequence(model, outputs)

    if case.name == "test_log1p_near_negative_one_float64":
        # Rounding to float32 moves these inputs too far, some to -1, so they get their own results.
        with np.errstate(divide="ignore"):
            outputs = [np.log1p(inputs[0].astype(np.float32))]

    computed = {}
    data = [] if way == "folded" else node.input[: data_inputs(node)]
    for declared, given in zip(graph.input, inputs, strict=True):
        array = np.asarray(given)
        if declared.name in data and array.size > 0 and array.dtype.name in DTYPES:
            computed[declared.name] = array
        else:
            graph.initializer.append(numpy_helper.from_array(array, declared.name))
    if way == "damaged":
        damage(graph, stem.name + os.environ.get("DAMAGE_SEED", ""))
    stem.with_suffix(".onnx").write_bytes(model.SerializeToString())
    write_tensors(stem.with_suffix(".in"), computed)
    return {output.name: np.asarray(x) for output, x in zip(graph.output, outputs, strict=True)}


def outcome(case, stem, expected):
    if stem.name.endswith("damaged") and not stem.with_suffix(".failed").exists():
        return "withstood", ""
    if isinstance(expected, str):
        return "left out", expected
    for ending in ("refused", "failed"):
        if stem.with_suffix(f".{ending}").exists():
            return ending, stem.with_suffix(f".{ending}").read_text()
    got = read_tensors(stem.with_suffix(".out"))
    for name, wanted in expected.items():
        if got[name].shape != wanted.shape:
            return "failed", f"{name} is {got[name].shape}, not {wanted.shape}"
        # Constants come back as float64, and float64 is computed as float32.
        if got[name].dtype not in (
            np.float64,
            np.float32 if wanted.dtype.kind == "f" else wanted.dtype,
        ):
            return "failed", f"{name} is {got[name].dtype}, not {wanted.dtype}"
        rtol, atol = (case.rtol, case.atol) if wanted.dtype.kind == "f" else (0, 0)
        close = np.isclose(got[name], wanted.astype(np.float64), rtol, atol, equal_nan=True)
        if not close.all():
            return "inexact", float(np.abs(got[name] - wanted.astype(np.float64))[~close].max())
    return "passed", ""


def unsupported_types(case):
    """Those of the case's inputs and outputs, as patterns: lockstep gives a new type's number."""
    graph = case.model.graph
    codes = {x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)}
    names = {code: onnx.TensorProto.DataType.Name(code).lower() for code in codes}
    supported = {"undefined", "float", "double", "int32", "int64", "uint8", "bool"}
    return [f"{name}|number {code}" for code, name in names.items() if name not in supported]


def main(program, folder):
    ops = subprocess.run([program], check=True, capture_output=True, text=True).stdout.split()
    written = []
    for case in [*cases_of(ops), *large_integer_cases()]:
        for way in ("computed", "folded", "damaged"):
            stem = Path(folder) / f"{case.name.replace('.', '_')}-{way}"
            written.append((case, stem, write_case(case, stem, way)))
    subprocess.run([program, folder], check=True)
    results = [
        [case.model.graph.node[0].op_type, stem.name, *outcome(case, stem, expected)]
        for case, stem, expected in written
    ]
    types = {stem.name: unsupported_types(case) for case, stem, _ in written}
    print(json.dumps({"ops": ops, "results": results, "unsupported_types": types}))


if __name__ == "__main__":
    main(*sys.argv[1:])
