"""Finds the module and the source line that an op or an error comes from."""

import dis
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from enum import IntEnum
from functools import cache
from itertools import dropwhile
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import TorchDispatchMode

# A node's meta["custom"]: its "module" and its "line", as "path:number". Either may be empty.
Origin = dict[str, str]
Position = tuple[str, int]

_PACKAGE = Path(__file__).parent
_TORCH = Path(torch.__file__).parent
_STEP_FILE = str(_PACKAGE / "stepping.py")
_LINE = "lockstep_line"  # the attribute of an error that blame() sets
_MODULE_CALL = nn.Module._call_impl.__code__


class Author(IntEnum):
    """Who wrote a file. A message names the line of the first author that has one."""

    USER = 0
    LIBRARY = 1
    PYTORCH = 2
    PLUMBING = 3  # dispatch, tracing, the standard library and this package


@cache
def author_of(file: str) -> Author:
    path = Path(file)
    if path.is_relative_to(_TORCH):
        first = path.relative_to(_TORCH).parts[0]
        is_plumbing = first[0] == "_" or first in ("autograd", "fx", "overrides.py", "utils")
        return Author.PLUMBING if is_plumbing or path.name == "module.py" else Author.PYTORCH
    if path.is_relative_to(_PACKAGE) or file.startswith(("<frozen", "<eval_with_key")):
        return Author.PLUMBING
    if {"site-packages", "dist-packages"} & set(path.parts):
        return Author.LIBRARY
    return Author.PLUMBING if path.is_relative_to(sysconfig.get_path("stdlib")) else Author.USER


def _calls_model(frame: FrameType) -> bool:
    return frame.f_code.co_name == "forward" and frame.f_code.co_filename == _STEP_FILE


def _frames_of_step() -> Iterator[FrameType]:
    """From the innermost outwards, as far as the call of the model."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _calls_model(frame):
        yield frame
        frame = frame.f_back


def _positions(lines: Iterable[tuple[FrameType, int]]) -> tuple[Position, ...]:
    found = ((frame.f_code.co_filename, number) for frame, number in lines)
    return tuple(position for position in found if author_of(position[0]) != Author.PLUMBING)


def call_stack() -> tuple[Position, ...]:
    """The running model's lines, innermost first."""
    return _positions((frame, frame.f_lineno) for frame in _frames_of_step())


def _expression_in(frame: FrameType) -> Any:
    # From Python 3.11 on, f_lasti can shift when the interpreter specialises a call.
    positions = getattr(frame.f_code, "co_positions", None)
    return list(positions())[frame.f_lasti // 2] if positions else frame.f_lasti


def call_site() -> tuple[Any, ...]:
    """Unlike call_stack(), this tells apart two expressions on one line."""
    frames = (x for x in _frames_of_step() if author_of(x.f_code.co_filename) != Author.PLUMBING)
    return tuple((frame.f_code, _expression_in(frame)) for frame in frames)


def line_in(stack: Iterable[Position]) -> str:
    best = min(stack, key=lambda position: author_of(position[0]), default=None)
    return f"{best[0]}:{best[1]}" if best else ""


def file_line(line: str) -> str:
    """Without its folder, so that the file is the same wherever it is exported."""
    return Path(line).name or "the model"


def at(line: str) -> str:
    """The start of a refusal."""
    return f"{line}: " if line else ""


def here() -> str:
    return at(line_in(call_stack()))


def line_of_error(error: BaseException) -> str:
    if line := getattr(error, _LINE, ""):
        return line
    lines = dropwhile(lambda one: not _calls_model(one[0]), traceback.walk_tb(error.__traceback__))
    return line_in(reversed(_positions(lines)))


def blame(error: BaseException, line: str) -> None:
    """For an error whose traceback has no line of the model, as in the backward pass."""
    setattr(error, _LINE, line_of_error(error) or line)


def pytorch_callers() -> Iterator[str]:
    """The names of the running functions, outwards, as far as they are PyTorch's or ours."""
    for frame in _frames_of_step():
        path = Path(frame.f_code.co_filename)
        if not path.is_relative_to(_TORCH) and not path.is_relative_to(_PACKAGE):
            return
        yield frame.f_code.co_name


def is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` of the model's own code, or a library's, raised it."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None:
        return False
    code = last.tb_frame.f_code
    is_check = author_of(code.co_filename) != Author.PLUMBING or code.co_name == "_check_with"
    return is_check and dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def line_of(node: fx.Node) -> str:
    return str(node.meta.get("custom", {}).get("line", ""))


def label_new_nodes(origin: Origin) -> None:
    """Gives the origin to the nodes that the running trace has added since the last call."""
    for node in reversed(get_proxy_mode().tracer.graph.nodes):
        if "custom" in node.meta or node.op == "placeholder":
            break
        node.meta["custom"] = origin


class Origins(TorchDispatchMode):
    """Labels a trace's nodes. An op of the backward pass gets the origin of its forward op."""

    def __init__(self, module_names: Mapping[int, str]) -> None:
        super().__init__()
        self._module_names = module_names  # by id()
        self._by_autograd_node: dict[int, Origin] = {}  # by sequence number
        self.last: Origin = {}

    def note_current(self) -> None:
        self.last = self._current()

    def _current(self) -> Origin:
        module = None
        lines = []
        for frame in _frames_of_step():
            if frame.f_code.co_name == "_engine_run_backward":
                # checkpoint() calls modules from within the backward pass.
                node = torch._C._current_autograd_node()
                if module is None and node is not None:
                    return self._by_autograd_node.get(node._sequence_nr(), {})
            elif module is None and frame.f_code is _MODULE_CALL:
                module = self._module_names.get(id(frame.f_locals["self"]))
            lines.append((frame, frame.f_lineno))
        return {"module": module or "", "line": line_in(_positions(lines))}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim":
            return func(*args, **(kwargs or {}))
        origin = self.last = self._current()
        # Autograd has just made this op's backward node, if it needs one.
        self._by_autograd_node.setdefault(torch.autograd._get_sequence_nr() - 1, origin)
        result = func(*args, **(kwargs or {}))
        label_new_nodes(origin)
        return result
