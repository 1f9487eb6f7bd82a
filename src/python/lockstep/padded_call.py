"""One call of an op whose sizes depend on the data, as the rules for padding see it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from .editing import Recorder, by_name, call_by_name, name_of, value_of
from .origins import file_line, line_of

aten = torch.ops.aten

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Unpaddable(Exception):
    """Has the reason, as the end of a sentence."""


@dataclass(frozen=True)
class Symbol:
    """A number that depends on the data. Both nodes compute it, as a tensor without axes."""

    extent: fx.Node  # for masks and indices, which are always the grain's own
    value: fx.Node  # for arithmetic, where it may become a share of the batch's
    bound: int | None


Symbols = dict[sympy.Symbol, Symbol]

# By the name of the class in a SymPy expression. Those with many operands are folded.
_FOLDED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "Mul": torch.mul,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "IntTrueDiv": torch.div,
    "FloatTrueDiv": torch.div,
    "FloorDiv": torch.floor_divide,
    "CleanDiv": torch.floor_divide,
    "Mod": torch.remainder,
    "PythonMod": torch.remainder,
    "Pow": torch.pow,
    "FloatPow": torch.pow,
    "PowByNatural": torch.pow,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Equality": torch.eq,
    "Unequality": torch.ne,
    "LessThan": torch.le,
    "GreaterThan": torch.ge,
    "StrictLessThan": torch.lt,
    "StrictGreaterThan": torch.gt,
}
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": torch.abs,
    "Not": torch.logical_not,
    "ToFloat": Tensor.float,
    "TruncToInt": Tensor.long,
    "FloorToInt": lambda x: x.floor().long(),
    "CeilToInt": lambda x: x.ceil().long(),
    "RoundToInt": lambda x: x.round().long(),
    "OpaqueUnaryFn_sqrt": torch.sqrt,
}


def expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def is_symbolic(number: Any) -> bool:
    return isinstance(number, SYMBOLIC) and bool(expression(number).free_symbols)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Shaped to broadcast along one axis."""
    return vector.reshape([len(vector)] + [1] * (rank - 1 - axis % rank))


class PaddedCall:
    """call["self"] is an argument: a padded tensor, a symbolic number or a plain value."""

    def __init__(
        self, node: fx.Node, recorder: Recorder, new: dict[fx.Node, Any], symbols: Symbols
    ) -> None:
        self.op: Any = node.target
        self.name = name_of(node)
        self.line = line_of(node)
        self.traced = value_of(node)  # the result, with its symbolic shape
        self._recorder, self._symbols = recorder, symbols
        self._shapes: dict[int, Sequence[Any]] = {}

        def argument(source: fx.Node) -> Any:
            traced = value_of(source)
            if isinstance(traced, Tensor):
                tensor = recorder.tensor(new.get(source, source))
                self._shapes[id(tensor)] = traced.shape
                return tensor
            return traced if is_symbolic(traced) else _plain(expression(traced))

        self.arguments = by_name(self.op, *fx.map_arg((node.args, node.kwargs), argument))

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def shape(self, x: Tensor) -> Sequence[Any]:
        """An argument's shape before padding."""
        return self._shapes[id(x)]

    def zeros(self) -> Tensor:
        """An argument of the result's type and shape."""
        tensor = torch.zeros(self.bound(list(self.traced.shape)), dtype=self.traced.dtype)
        self._shapes[id(tensor)] = self.traced.shape
        return tensor

    def padded_axes(self, x: Tensor) -> list[int]:
        return [axis for axis, extent in enumerate(self.shape(x)) if is_symbolic(extent)]

    def is_padded(self, x: Tensor, axis: int) -> bool:
        return x.dim() > 0 and is_symbolic(self.shape(x)[axis])

    def is_new(self, number: Any) -> bool:
        return expression(number).is_Symbol and expression(number) not in self._symbols

    def define(self, number: Any, compute: Callable[[], Tensor], bound: int | None) -> None:
        extent, value = self._recorder.nodes([compute(), compute()])
        if extent is not value:
            extent.meta["is_extent"] = True
        self._symbols[expression(number)] = Symbol(extent, value, bound)

    def count(self, mask: Tensor) -> Tensor:
        """The grain's own, even if the loss divides by the same sum."""
        total = mask.sum()
        self._recorder.nodes(total).meta["is_extent"] = True
        return total

    def bound(self, numbers: Any) -> Any:
        """Replaces each symbolic integer with its largest value."""

        def largest(number: torch.SymInt) -> int:
            bounds = {x: self._symbol(x).bound for x in expression(number).free_symbols}
            if None in bounds.values():
                raise Unpaddable("a size that comes from item() has no bound")
            ranges = {x: ValueRanges(0, bound) for x, bound in bounds.items()}
            return int(bound_sympy(expression(number), ranges).upper)

        return pytree.tree_map_only(torch.SymInt, largest, numbers)

    def _symbol(self, symbol: sympy.Symbol) -> Symbol:
        if symbol not in self._symbols:
            raise Unpaddable("no bound is known for that size")
        return self._symbols[symbol]

    def _computed(self, term: Any, kind: str) -> Tensor:
        if term.is_Symbol:
            return self._recorder.tensor(getattr(self._symbol(term), kind))
        if not term.free_symbols:
            return torch.full((), _plain(term))
        name, operands = type(term).__name__, [self._computed(x, kind) for x in term.args]
        if name in _UNARY:
            return _UNARY[name](*operands)
        if name not in _FOLDED:
            raise Unpaddable(f"{name} of such a number is not supported")
        return functools.reduce(_FOLDED[name], operands)

    def extent(self, number: Any) -> Tensor:
        return self._computed(expression(number), "extent")

    def value(self, number: Any) -> Tensor:
        return self._computed(expression(number), "value")

    def valid(self, x: Tensor, axes: Iterable[int] | None = None) -> Tensor | None:
        """Broadcasts to x, and is False in the padding of these axes. None if there is none."""
        masks = [
            along(torch.arange(x.shape[axis]) < self.extent(self.shape(x)[axis]), axis, x.dim())
            for axis in (range(x.dim()) if axes is None else axes)
            if self.is_padded(x, axis)
        ]
        return functools.reduce(torch.bitwise_and, masks) if masks else None

    def filled(self, x: Tensor, value: float, axes: Iterable[int] | None = None) -> Tensor:
        valid = self.valid(x, axes)
        return x if valid is None else torch.where(valid, x, torch.full((), value, dtype=x.dtype))

    def require(self, condition: Tensor, claim: str) -> None:
        """PyTorch would raise an error, so the run stops."""
        aten._assert_async.msg(condition, f"the check at {file_line(self.line)} that {claim}")

    def again(self, /, **changes: Any) -> Any:
        """The same op on the padded arguments, with the bounds as its sizes."""
        named = self.arguments | changes
        for one in self.op._schema.arguments:
            is_size = "int" in str(one.type) and one.name not in ("dim", "index", "k", "diagonal")
            if not is_size and any(map(is_symbolic, pytree.tree_leaves(named[one.name]))):
                raise Unpaddable(f"its argument {one.name} must be fixed")
        return call_by_name(self.op, self.bound(named))


def _plain(term: Any) -> bool | int | float:
    if term.is_Boolean:
        return bool(term)
    return int(term) if term.is_Integer else float(term)
