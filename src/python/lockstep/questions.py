"""Answers the model while it is traced, when it reads a tensor's value into Python.

A trace runs on shapes alone. So at `if tensor:`, item() or numpy(), the graph so far is run on the
real example. branches.py then decides what becomes of each such question.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .origins import Position, call_site, call_stack
from .snapshots import WriteLog

aten = torch.ops.aten

# In the graph, question i is an assertion with this text and i as its message.
MARKER = "question "


@dataclass(frozen=True)
class Question:
    stack: tuple[Position, ...]
    site: tuple[Any, ...]
    answer: bool | None  # None unless it asks for one truth value


# Gives a trace another answer than the true one.
Alteration = Callable[[Question, Tensor], Tensor]


@contextmanager
def _untraced() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


class Questions:
    def __init__(self, inputs: Sequence[Tensor], alter: Alteration | None) -> None:
        self.asked: list[Question] = []
        self.is_open = False
        self._inputs = iter(inputs)
        self._alter = alter
        self._values: dict[fx.Node, Any] = {}
        self._log = WriteLog()

    @contextmanager
    def answered(self) -> Iterator[None]:
        """Goes around the step, inside the trace."""
        self.is_open = True
        try:
            with _ScalarReads(self), _PythonReads(self):
                yield
        finally:
            self.is_open = False
            self._values.clear()
            with _untraced():
                self._log.undo()

    def _run_new_nodes(self, tracer: Any) -> None:
        pending = []
        for node in reversed(tracer.graph.nodes):
            if node in self._values:
                break
            pending.append(node)
        for node in reversed(pending):
            if node.op == "placeholder":
                self._values[node] = next(self._inputs).data.contiguous()
            elif node.op == "get_attr":
                self._values[node] = getattr(tracer.root, node.target)
            elif node.target is aten._assert_async.msg:
                self._values[node] = None
            else:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
                self._values[node] = node.target(*args, **kwargs)

    def read(self, value: Tensor, convert: Callable[[Tensor], Any]) -> Any:
        """`convert` gets the real value."""
        if not isinstance(value, FakeTensor):
            with _untraced():
                return convert(value)
        tracer = get_proxy_mode().tracer
        aten._assert_async.msg(value, f"{MARKER}{len(self.asked)}")
        marker = next(iter(reversed(tracer.graph.nodes)))
        stack, site = call_stack(), call_site()
        with _untraced():
            with self._log:
                self._run_new_nodes(tracer)
            real = self._values[marker.args[0]].clone()
            is_truth = real.dtype == torch.bool and real.numel() == 1
            self.asked.append(Question(stack, site, bool(real) if is_truth else None))
            return convert(self._alter(self.asked[-1], real) if self._alter else real)


class _ScalarReads(TorchDispatchMode):
    """Sees those within PyTorch's own functions too."""

    def __init__(self, questions: Questions) -> None:
        super().__init__()
        self._questions = questions

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten._local_scalar_dense.default:
            value = args[0]
        elif func is aten.is_nonzero.default:
            value = args[0] != 0
        elif func is aten.equal.default and args[0].shape == args[1].shape:
            value = (args[0] == args[1]).all()
        elif func is aten.equal.default:
            return False
        elif func is aten.allclose.default:
            value = torch.isclose(*args, **kwargs).all()
        else:
            return func(*args, **kwargs)
        return self._questions.read(value, Tensor.item)


def _comparable_type(base: type) -> type:
    """A number whose comparisons are its tensor's, so `assert x.item() < 5` can be kept."""

    def method(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def compared(self: Any, other: Any) -> Any:
            if self.questions.is_open and isinstance(other, int | float):
                return bool(compare(self.tensor, getattr(other, "tensor", other)))
            return compare(base(self), other)

        return compared

    names = ("lt", "le", "gt", "ge", "eq", "ne")
    methods = {f"__{name}__": method(getattr(operator, name)) for name in names}
    methods["__reduce__"] = lambda self: (base, (base(self),))  # type: ignore[assignment, misc]
    return type(base.__name__, (base,), methods | {"__hash__": base.__hash__})


_NUMBER_TYPES = {base: _comparable_type(base) for base in (int, float)}


_ARITHMETIC = {"add", "div", "mul", "rdiv", "rsub", "sub"}


def _with_tensor_for_item(x: Any, number: Any) -> tuple[Any, Any]:
    """`loss / mask.sum().item()` is traced as if it had no item()."""
    is_item = type(number) in _NUMBER_TYPES.values() and number.questions.is_open
    if is_item and isinstance(x, Tensor) and x.is_floating_point():
        return x, number.tensor.reshape(()).to(x.dtype)
    return x, number


class _PythonReads(TorchFunctionMode):
    """The reads that never reach the dispatcher."""

    def __init__(self, questions: Questions) -> None:
        super().__init__()
        self._questions = questions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__format__):
            return self._questions.read(args[0], lambda real: func(real, *args[1:], **kwargs))
        if func is Tensor.__bool__ and args[0].dtype != torch.bool:
            return func(args[0] != 0)
        if getattr(func, "__name__", "").strip("_") in _ARITHMETIC and len(args) == 2:
            args = _with_tensor_for_item(*args)
        result = func(*args, **kwargs)
        if func is Tensor.item and type(result) in _NUMBER_TYPES:
            result = _NUMBER_TYPES[type(result)](result)
            result.questions, result.tensor = self._questions, args[0].detach().clone()
        return result
