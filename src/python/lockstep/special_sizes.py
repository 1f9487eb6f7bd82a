"""Finds the numbers of rows that a model's own code may treat specially, as in `len(x) == 7`."""

import dis
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

from torch import nn

from .snapshots import PythonState

_SIZE_READERS = {"len", "shape", "size"}


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for one in code.co_consts:
        if isinstance(one, CodeType):
            yield from _with_inner(one)


def _values(operand: dis.Instruction, state: PythonState) -> list[Any]:
    """A constant's, or those of all attributes and variables of the operand's name."""
    value = operand.argval
    if operand.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return list(value) if isinstance(value, tuple | frozenset) else [value]
    if operand.opname in ("LOAD_ATTR", "LOAD_DEREF", "LOAD_GLOBAL"):
        return [one.value for path, one in state.places.items() if path.split(".")[-1] == value]
    return []


def special_sizes(model: nn.Module) -> set[int]:
    """The integers on the right of a comparison or a %, in functions that also read a size."""
    state = PythonState(model)
    sizes = set()
    for code in (inner for outer in state.codes for inner in _with_inner(outer)):
        if _SIZE_READERS.isdisjoint(code.co_names) or code.co_name == "__init__":
            continue
        for operand, op in pairwise(dis.get_instructions(code)):
            if op.opname in ("COMPARE_OP", "CONTAINS_OP", "BINARY_MODULO") or op.argrepr == "%":
                numbers = {x for x in _values(operand, state) if type(x) is int}
                # For `4 < len(x) < 8`, the last size inside.
                sizes |= {x - 1 for x in numbers} if op.argval == "<" else numbers
    return sizes
