"""Every op of core ATen, on PyTorch's own OpInfo samples.

LOCKSTEP_OPINFO_CALLS is how many calls of each op are run; the default keeps CI short.
"""

import os
import re
import subprocess

import pytest
import torch
from aten_cases import BUILD, Case, find_failures
from lockstep.encoding import op_name
from lockstep.supported_ops import SUPPORTED_OPS
from opinfo_calls import core_ops, recorded_calls
from runner import ROOT

aten = torch.ops.aten
MOST = int(os.environ.get("LOCKSTEP_OPINFO_CALLS", "6"))
NOT_COMPLEX = {"any"}
PROGRAMS = [name for name in ("aten-cases", "aten-cases-double") if (BUILD / name).exists()]


def listed_in_docs():
    """The ops in the first column of the table of exceptions."""
    text = (ROOT / "docs/pytorch-ops.md").read_text().split("## Exceptions")[1].split("\n## ")[0]
    cells = [line.split("|")[1] for line in text.splitlines() if line.startswith("| `")]
    return {name for cell in cells for name in re.findall(r"`([\w.]+)`", cell)}


def is_documented_refusal(line):
    name = line.split(".")[1]
    if "cannot take complex numbers" in line:
        return name in NOT_COMPLEX
    return name.startswith(("convolution", "avg_pool")) and "integers; cast them to floats" in line


def with_scalar(op, calls):
    """Calls of an op's Scalar overload, from those of its Tensor overload."""
    usable = [call for call in calls if call.args[1].numel() > 0]
    return [Case(op, (c.args[0], c.args[1].flatten()[0].item()), c.kwargs) for c in usable]


def derived_calls(calls):
    """For the ops that eager PyTorch turns into a sibling before they can be recorded."""

    def each(name, op, arguments):
        return [Case(op, arguments(*call.args), {}) for call in calls[name]]

    def pool_of_rows(x, size, stride=(), padding=(0,), *flags):
        return x[..., 0, :], size[-1:], stride[-1:], padding[-1:], *flags[:2]

    def by_tensor(name):
        return [call for call in calls[name] if torch.is_tensor(call.args[1])]

    evaluated = [c.args for c in calls["native_batch_norm.default"] if c.args[3] is not None]
    found = {
        f"{name}.Scalar": with_scalar(getattr(aten, name).Scalar, by_tensor(f"{name}.Tensor"))
        for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "fmod")
    }
    return found | {
        "div.Scalar_mode": with_scalar(aten.div.Scalar_mode, by_tensor("div.Tensor_mode")),
        "_native_batch_norm_legit_no_training.default": [
            Case(aten._native_batch_norm_legit_no_training.default, (*args[:5], *args[6:]), {})
            for args in evaluated
        ],
        "adaptive_avg_pool1d.default": each(
            "_adaptive_avg_pool2d.default",
            aten.adaptive_avg_pool1d.default,
            lambda x, size: (x[..., 0, :], size[-1:]),
        ),
        "avg_pool1d.default": each("avg_pool2d.default", aten.avg_pool1d.default, pool_of_rows),
        "copy.default": each("copy_.default", aten.copy.default, lambda *args: args),
        "upsample_bilinear2d.vec": each(
            "upsample_bilinear2d.default",
            aten.upsample_bilinear2d.vec,
            lambda x, size, align, *_: (x, size, align, None),
        ),
        "upsample_nearest2d.vec": each(
            "upsample_nearest2d.default",
            aten.upsample_nearest2d.vec,
            lambda x, size, *_: (x, size, None),
        ),
        "var.dim": each("var.correction", aten.var.dim, lambda x, dim=None: (x, dim)),
    }


def test_every_core_op_matches_pytorch_or_is_listed_with_its_reason():
    calls = recorded_calls()
    calls |= derived_calls(calls)
    listed = listed_in_docs()
    wanted = {op for op in core_ops() if not listed & {op, op.split(".")[0]}}
    assert {op for op in wanted if not calls.get(op)} == set()
    failures, _ = find_failures([c for op in sorted(wanted) for c in calls[op][:MOST]], PROGRAMS)
    failures = [line for line in failures if not is_documented_refusal(line)]
    assert not failures, "\n".join(failures)


def ops_of_the_binary():
    """By packet where it takes every overload."""
    names = [name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names()]
    packets = {name.split(".")[1] for name in names if name.startswith("aten.")}
    own = {name for name in names if name.startswith("lockstep.")}
    overloads = {
        op_name(getattr(getattr(aten, packet), overload))
        for packet in packets
        for overload in getattr(aten, packet).overloads()
    }

    def taken(ops):
        command = [BUILD / "aten-cases", "--has", *ops]
        return ops - set(subprocess.run(command, capture_output=True, text=True).stdout.split())

    whole = {name.removesuffix(".any") for name in taken({f"{op}.any" for op in packets | own})}
    return whole | {op for op in taken(overloads) if op.split(".")[0] not in whole}


@pytest.mark.filterwarnings("ignore")
def test_the_package_knows_which_ops_the_binary_has():
    assert ops_of_the_binary() == SUPPORTED_OPS
