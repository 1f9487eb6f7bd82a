"""Tiny .lockstep files, written by docs/pytorch-format.md without PyTorch."""

import json
import math
import struct
import zlib

import numpy as np

ROWS = {"rows": [1, 0]}
GRAIN = 4


class Graph:
    def __init__(self, mode):
        self.json = {"mode": mode, "rows": [1, GRAIN], "nodes": []}

    def add(self, op, args, shape, dtype="float32"):
        nodes = self.json["nodes"]
        nodes.append({"op": op, "args": args, "out": [{"dtype": dtype, "shape": shape}]})
        return {"node": [len(nodes) - 1, 0]}

    def as_float(self, value, shape):
        return self.add(
            "_to_copy.default", [value, "float32", None, None, None, False, None], shape
        )

    def mean(self, value):
        return self.add("mean.default", [value, None], [])

    def joined(self, fields):
        """The fields as floats, flattened and side by side."""
        parts = []
        for name, example in fields.items():
            floats = self.as_float({"field": name}, [ROWS, *example.shape[1:]])
            flat = [ROWS, math.prod(example.shape[1:])]
            parts.append(self.add("view.default", [floats, flat], flat))
        return self.add("cat.default", [parts, 1], [ROWS, width_of(fields)])


def width_of(fields):
    return sum(math.prod(example.shape[1:]) for example in fields.values())


def loss_graph(mode, fields, matches):
    graph = Graph(mode)
    width = width_of(fields)
    values = graph.joined(fields)
    products = graph.add("mul.Tensor", [values, {"tensor": "w"}], [ROWS, width])
    loss = graph.mean(graph.add("sum.dim_IntList", [products, [1], False, None], [ROWS]))
    metrics = [[name, graph.mean(graph.joined({name: fields[name]}))] for name in fields]
    for name, number in matches.items():
        shape = [ROWS, *fields[name].shape[1:]]
        is_equal = graph.add("eq.Scalar", [{"field": name}, number], shape, "bool")
        metrics.append([f"{name}_matches", graph.mean(graph.as_float(is_equal, shape))])
    graph.json |= {"loss": [["loss", loss]], "metrics": metrics}
    if mode == "train":
        mean = graph.add("mean.dim", [values, [0], False, None], [width])
        graph.json["gradients"] = [
            ["w", graph.add("mul.Tensor", [mean, {"seed": "seed"}], [width])]
        ]
    return graph.json


def echo_model(path, inputs, targets=None, matches=None, output_shape=None, predicts=True):
    """A model that shows its data. `inputs` and `targets` hold an example batch of each field.

    The prediction is the inputs side by side. The loss is all fields times `w`, which starts at 0,
    so one step of SGD at a rate of 1 leaves minus the batch's mean in `w`. Each field's mean is a
    metric, and so is NAME_matches, the share of a field's values that equal matches[NAME].
    """
    fields = inputs | (targets or {})
    graphs = [loss_graph(mode, fields, matches or {}) for mode in ("train", "evaluate")]
    if predicts:
        graph = Graph("predict")
        shape = [ROWS, *([width_of(inputs)] if output_shape is None else output_shape)]
        output = graph.add("view.default", [graph.joined(inputs), shape], shape)
        graphs.append(graph.json | {"outputs": [["output", output]]})
    weights = np.zeros(width_of(fields), np.float32).tobytes()
    shape = [width_of(fields)]
    tensor = {"name": "w", "dtype": "float32", "shape": shape, "role": "parameter"}
    description = {
        "format": 1,
        "torch": "none",
        "grain": GRAIN,
        "fields": [
            {"name": name, "dtype": example.dtype.name, "shape": example.shape[1:]}
            for name, example in fields.items()
        ],
        "tensors": [tensor | {"crc32": zlib.crc32(weights)}],
        "graphs": graphs,
    }
    text = json.dumps(description)
    header = {
        "__metadata__": {"lockstep": text, "lockstep_crc32": str(zlib.crc32(text.encode()))},
        "w": {"dtype": "F32", "shape": shape, "data_offsets": [0, len(weights)]},
    }
    encoded = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(encoded)) + encoded + weights)
    return path
