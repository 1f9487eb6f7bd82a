"""The calls of ATen ops that PyTorch's OpInfo samples make, forward and backward.

They come from the installed package. LOCKSTEP_OPINFO_CACHE names a file that keeps them.
"""

import os
import random
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch
from aten_cases import Case
from lockstep.encoding import op_name
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

CALLS_PER_OP = 24
DTYPES = (torch.float32, torch.int64, torch.bool, torch.complex64)
# Linear algebra and sparse tensors reach the ops that we have only on their way to others.
UNRELATED = ("linalg.", "sparse.", "_refs.", "jiterator", "special.", "signal.", "masked.")


def core_ops():
    names = {name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names()}
    packets = [getattr(torch.ops.aten, name.split(".")[0], None) for name in names]
    ops = {getattr(one, overload) for one in packets if one for overload in one.overloads()}
    return {op_name(op) for op in ops if torch.Tag.core in op.tags}


def is_plain(value):
    """Dense, small, and of a type that a model's graph keeps."""
    if isinstance(value, torch.dtype):
        return value in (*DTYPES, torch.int32, torch.uint8)
    if not torch.is_tensor(value):
        return not isinstance(value, torch.Generator | torch.UntypedStorage)
    return value.layout == torch.strided and value.numel() <= 1 << 14 and is_plain(value.dtype)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = defaultdict(dict)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        case = Case(func, args, kwargs or {})
        is_new = str(case) not in self.calls[op_name(func)]
        if is_new and all(map(is_plain, pytree.tree_leaves((args, kwargs)))):
            copies = pytree.tree_map_only(torch.Tensor, torch.clone, (args, case.kwargs))
            results = func(*args, **case.kwargs)
            if all(map(is_plain, pytree.tree_leaves(results))):
                copies = pytree.tree_map_only(torch.Tensor, torch.detach, copies)
                self.calls[op_name(func)][str(case)] = (self.source, copies)
            return results
        return func(*args, **case.kwargs)


def run_sample(info, sample):
    results = pytree.tree_leaves(info.op(sample.input, *sample.args, **sample.kwargs))
    results = [x for x in results if torch.is_tensor(x) and x.requires_grad]
    if results:
        torch.autograd.backward(results, [torch.randn_like(x) for x in results])


def record():
    from torch.testing._internal.common_methods_invocations import op_db

    recorder = Recorder()
    for info in op_db:
        if info.name.startswith(UNRELATED) and "vector_norm" not in info.name:
            continue
        recorder.source = info.name.split(".")[-1]
        for dtype in (one for one in DTYPES if info.supports_dtype(one, "cpu")):
            trains = dtype in info.supported_backward_dtypes("cpu") and info.supports_autograd
            torch.manual_seed(0)
            samples = list(info.sample_inputs("cpu", dtype, requires_grad=trains))
            most = 40 if dtype == torch.float32 else 4
            for sample in random.Random(0).sample(samples, min(most, len(samples))):
                with suppress(RuntimeError, NotImplementedError), recorder:
                    run_sample(info, sample)
    return {op: chosen(op, list(calls.values())) for op, calls in recorder.calls.items() if calls}


def chosen(op, calls):
    """The op's own samples come first, and then calls that other samples led to."""
    random.Random(0).shuffle(calls)
    calls.sort(key=lambda call: call[0].strip("_") not in op)
    return [arguments for _, arguments in calls[:CALLS_PER_OP]]


def recorded_calls():
    cache = Path(os.environ.get("LOCKSTEP_OPINFO_CACHE", ""))
    if cache.is_file():
        calls = torch.load(cache, weights_only=False)
    else:
        with warnings.catch_warnings(action="ignore"), torch.backends.mkldnn.flags(enabled=False):
            calls = record()
        if cache.name:
            torch.save(calls, cache)
    found = {}
    for name, arguments in calls.items():
        *namespace, packet, overload = name.split(".")
        if not namespace:
            op = getattr(getattr(torch.ops.aten, packet), overload)
            found[name] = [Case(op, *one) for one in arguments]
    return found
