"""Runs calls of single ATen ops as the exporter and the binary would, and compares with PyTorch.

As a program it checks PyTorch's own OpInfo samples: aten_cases.py [--double] [--most N] OP...,
where OP is a pattern such as 'add.*'. Use find_failures() for calls of your own.
"""

import argparse
import fnmatch
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from lockstep.container import as_real, write_file
from lockstep.encoding import Constants, encode, type_of
from lockstep.exporting import tensor_entry
from lockstep.passes import prepare
from lockstep.tracing import Trace, functional_graph
from safetensors.torch import load_file
from torch.utils import _pytree as pytree

BUILD = Path(os.environ.get("LOCKSTEP_BUILD", "build")).resolve()


@dataclass
class Case:
    function: object  # an op, or any function of tensors
    args: tuple
    kwargs: dict

    def __str__(self):
        def short(x):
            return f"{x.dtype}{list(x.shape)}".removeprefix("torch.") if torch.is_tensor(x) else x

        return f"{self.function}{pytree.tree_map(short, (self.args, self.kwargs))}"

    def __call__(self, *tensors):
        leaves, spec = pytree.tree_flatten((self.args, self.kwargs))
        given = iter(tensors)
        leaves = [next(given).clone() if torch.is_tensor(x) else x for x in leaves]
        args, kwargs = pytree.tree_unflatten(leaves, spec)
        return [x for x in pytree.tree_leaves(self.function(*args, **kwargs)) if torch.is_tensor(x)]

    def tensors(self):
        return [x for x in pytree.tree_leaves((self.args, self.kwargs)) if torch.is_tensor(x)]


def write_case(case, path):
    """Returns the ops in the file."""
    inputs = {str(i): x for i, x in enumerate(case.tensors())}
    module = functional_graph(case.__call__, list(inputs.values()))
    outputs = [("outputs", str(k)) for k in range(len(module.graph.output_node().args[0]))]
    trace = Trace(module, [("field", name) for name in inputs], outputs, "predict", 1)
    constants = Constants()
    graph = encode(prepare(trace), constants)
    description = {
        "torch": torch.__version__,
        "grain": 1,
        "fields": [{"name": name} | type_of(as_real(x)) for name, x in inputs.items()],
        "tensors": [tensor_entry(name, x, "constant") for name, x in constants.tensors.items()],
        "graphs": [graph],
    }
    given = {f"input/{name}": x for name, x in inputs.items()}
    write_file(path, description, constants.tensors | given)
    return {node["op"] for node in graph["nodes"]}


def difference(got, expected, terms=0):
    """Integers must be equal. Floats may be off by 1e-5 of themselves and the largest term."""
    expected = as_real(expected)
    if got.shape != expected.shape:
        # A size that depends on the data is padded to its bound.
        if got.dim() != expected.dim() or any(map(int.__lt__, got.shape, expected.shape)):
            return f"shape {list(got.shape)}, not {list(expected.shape)}"
        got = got[tuple(slice(extent) for extent in expected.shape)]
    if expected.is_floating_point():
        expected = expected.float()
        size = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
        is_right = torch.isclose(
            got.float(), expected, 1e-5, 1e-5 * max(size, terms), equal_nan=True
        )
    else:
        is_right = got.long() == expected.long()
    if is_right.all():
        return ""
    return f"{got[~is_right][:3].tolist()}, not {expected[~is_right][:3].tolist()}"


def find_failures(cases, programs=("aten-cases",)):
    """A line for each case that is refused or differs. Also returns the ops that were run."""
    failures, ops, written = [], set(), {}
    with tempfile.TemporaryDirectory() as folder:
        for number, case in enumerate(cases):
            path = Path(folder, str(number))
            try:
                ops |= write_case(case, path)
                written[path] = case
            except Exception as error:
                failures.append(f"{case}: not exported: {type(error).__name__} {error}"[:400])
        for program in programs:
            subprocess.run([BUILD / program, *written], check=False)
            for path, case in written.items():
                if fault := fault_of(case, path):
                    failures.append(f"{case}: {program}: {fault}")
    return failures, ops


def fault_of(case, path):
    error, out = path.with_suffix(".error"), path.with_suffix(".out")
    if not out.exists():
        return error.read_text() if error.exists() else "the program had ended"
    got = load_file(out)
    expected = case(*case.tensors())
    # In a norm of one or two elements the gradient's terms cancel, and leave only their rounding.
    is_norm = "norm_backward" in str(case.function) and case.args[0].numel() > 0
    terms = case.args[0].abs().max().item() if is_norm else 0
    faults = [difference(got[str(k)], value, terms) for k, value in enumerate(expected)]
    if str(case.function) == "aten.topk.default" and faults[1] and case.args[0].dim() > 0:
        # PyTorch leaves the order of ties open, so any distinct places of the values are right.
        axis, places = (*case.args, -1)[2], got["1"].long()
        if (places.sort(axis).values.diff(dim=axis) > 0).all():
            faults[1] = difference(case.args[0].gather(axis, places), expected[0])
    out.unlink()
    return "; ".join(f"result {k} has {fault}" for k, fault in enumerate(faults) if fault)


def main():
    from opinfo_calls import recorded_calls

    parser = argparse.ArgumentParser()
    parser.add_argument("--double", action="store_true")
    parser.add_argument("--most", type=int, default=1000)
    parser.add_argument("patterns", nargs="+")
    options = parser.parse_args()
    for op, cases in sorted(recorded_calls().items()):
        if any(fnmatch.fnmatch(op, pattern) for pattern in options.patterns):
            cases = cases[: options.most]
            failures, _ = find_failures(cases, ["aten-cases" + "-double" * options.double])
            print(f"{op}: {len(cases) - len(failures)} of {len(cases)}", *failures[:3], sep="\n  ")


if __name__ == "__main__":
    main()
