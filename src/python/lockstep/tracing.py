"""Traces one step of a module, with its backward pass, into a functional graph of ATen ops."""

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .decompositions import DECOMPOSITIONS, with_declared_writes

aten = torch.ops.aten

Mode = Literal["train", "evaluate", "predict"]
Batch = Mapping[str, Tensor]
# What a graph's input or output is: its section in the file, and its name there.
Label = tuple[str, str]


@dataclass(frozen=True)
class Trace:
    """A graph for one mode and one number of rows. A pass keeps the order of both lists."""

    module: fx.GraphModule
    inputs: list[Label]  # "tensor", "field" or "seed"
    outputs: list[Label]  # "loss", "metrics", "outputs", "gradients", "writes" or "watched"
    mode: Mode
    rows: int

    def placeholders(self) -> list[fx.Node]:
        return list(self.module.graph.find_nodes(op="placeholder"))

    def results(self) -> list[fx.Node]:
        return list(self.module.graph.output_node().args[0])


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """A tied tensor appears once, under its first name."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def labelled_outputs(output: Any) -> dict[Label, Tensor]:
    if isinstance(output, Tensor):
        return {("loss", "loss"): output}
    found = {("loss", "loss"): output["loss"]}
    for name, value in output.items():
        if isinstance(value, Tensor) and name != "loss":
            found["outputs" if value.dim() else "metrics", name] = value
    return found


class _WithBackward(nn.Module):
    """Runs backward() while the weights are swapped, because checkpoint() reads them again."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch, seed: Tensor | None) -> dict[Label, Tensor]:
        found = labelled_outputs(self.model(**batch))
        if seed is not None:
            loss = found["loss", "loss"]
            loss.backward(seed.to(loss.dtype).reshape(loss.shape))
        return found


def run_step(
    model: nn.Module, state: Batch, batch: Batch, seed: Tensor | None
) -> dict[Label, Tensor]:
    """One step on copies of the state and the batch. `seed` is the gradient of the loss."""
    own = {name: value.detach().clone() for name, value in state.items()}
    for name, parameter in model.named_parameters():
        own[name].requires_grad_(parameter.requires_grad)
        for hook in (parameter._backward_hooks or {}).values():
            own[name].register_hook(hook)
    # A buffer that the model assigns anew comes back in this dictionary.
    swapped = {f"model.{name}": value for name, value in own.items()}
    fields = {name: value.detach().clone() for name, value in batch.items()}
    with torch.enable_grad():
        found = torch.func.functional_call(_WithBackward(model), swapped, (fields, seed))
    for name, value in own.items():
        if value.requires_grad and value.grad is not None:
            found["gradients", name] = value.grad.to_dense()
        found["writes", name] = swapped[f"model.{name}"]
    return {label: value.detach() for label, value in found.items()}


class _DataAsCopy(TorchFunctionMode):
    """Turns `p.data = x`, which the dispatcher never sees, into a copy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.data and func.__name__ == "__set__":
            args[0].data.copy_(args[1].detach())
            return None
        return func(*args, **(kwargs or {}))


def _asking_line() -> str:
    frame: Any = sys._getframe(2)
    plumbing = {"eval_frame.py", "_compile.py", "proxy_tensor.py", Path(__file__).name}
    while Path(frame.f_code.co_filename).name in plumbing:
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


class _Branches(TorchDispatchMode):
    """Records the answers to `if tensor:` in an eager step. A trace repeats and asserts them."""

    def __init__(self) -> None:
        super().__init__()
        self.answers: dict[str, deque[bool]] = defaultdict(deque)
        self.replays = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_question = func in (aten._local_scalar_dense.default, aten.is_nonzero.default)
        if not is_question or args[0].dtype != torch.bool:
            return func(*args, **(kwargs or {}))
        line = _asking_line()
        if not self.replays:
            self.answers[line].append(func(*args))
            return self.answers[line][-1]
        answer = self.answers[line].popleft()
        aten._assert_async.msg(args[0] if answer else ~args[0], f"the branch at {line}")
        return answer


def functional_graph(function: Callable[..., Any], inputs: Sequence[Tensor]) -> fx.GraphModule:
    """The ops of `function`, decomposed and without writes. It is run on shapes alone."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    fakes = [mode.from_tensor(value.detach()) for value in inputs]
    with torch.backends.mkldnn.flags(enabled=False):  # LSTMs then unroll
        joint = make_fx(function, with_declared_writes(), tracing_mode="fake")(*fakes)
        with torch.no_grad():
            pure = torch.func.functionalize(joint)
            module: fx.GraphModule = make_fx(pure, DECOMPOSITIONS, tracing_mode="fake")(*fakes)
    for node in list(module.graph.nodes):
        if node.target in (aten.clone.default, aten.alias.default, aten.detach.default):
            node.replace_all_uses_with(node.args[0])
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def keep_outputs(trace: Trace, wanted: Callable[[Label, fx.Node], bool]) -> Trace:
    pairs = zip(trace.outputs, trace.results(), strict=True)
    kept = {label: node for label, node in pairs if wanted(label, node)}
    trace.module.graph.output_node().args = (list(kept.values()),)
    trace.module.graph.eliminate_dead_code()
    trace.module.recompile()
    return replace(trace, outputs=list(kept))


def trace_step(model: nn.Module, batch: Batch, mode: Mode) -> Trace:
    """The model must already be in training or evaluation mode."""
    state = state_of(model)
    inputs = {("tensor", name): value for name, value in state.items()}
    inputs |= {("field", name): value for name, value in batch.items()}
    if mode == "train":
        inputs["seed", "seed"] = torch.ones(())
    labels: list[Label] = []

    def step(*values: Tensor) -> list[Tensor]:
        given = dict(zip(inputs, values, strict=True))
        with _DataAsCopy(), branches:
            found = run_step(
                model,
                {name: given["tensor", name] for name in state},
                {name: given["field", name] for name in batch},
                given.get(("seed", "seed")),
            )
        labels[:] = found
        return list(found.values())

    branches = _Branches()
    with torch.random.fork_rng(devices=[]):
        with torch.backends.mkldnn.flags(enabled=False):
            step(*inputs.values())
        branches.replays = True
        module = functional_graph(step, list(inputs.values()))
    trace = Trace(module, list(inputs), labels, mode, len(next(iter(batch.values()))))
    unchanged = dict(zip(trace.inputs, trace.placeholders(), strict=True))
    sections = {
        "train": ("loss", "metrics", "gradients", "writes"),
        "evaluate": ("loss", "metrics"),
        "predict": ("outputs",),
    }

    def is_wanted(label: Label, node: fx.Node) -> bool:
        is_same = label[0] == "writes" and node is unchanged["tensor", label[1]]
        return label[0] in sections[mode] and not is_same

    return keep_outputs(trace, is_wanted)
