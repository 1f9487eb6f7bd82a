"""Real and complex values of a graph. Their operators append nodes of real ATen ops."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

aten = torch.ops.aten


@dataclass(frozen=True)
class Real:
    node: fx.Node

    @property
    def value(self) -> Tensor:
        fake: Tensor = self.node.meta["val"]
        return fake

    def __add__(self, other: "Real | float") -> "Real":
        return self.apply(aten.add.Tensor, other)

    def __sub__(self, other: "Real | float") -> "Real":
        return self.apply(aten.sub.Tensor, other)

    def __mul__(self, other: "Real | float") -> "Real":
        return self.apply(aten.mul.Tensor, other)

    def __truediv__(self, other: "Real | float") -> "Real":
        return self.apply(aten.div.Tensor, other)

    def __neg__(self) -> "Real":
        return self.apply(aten.neg.default)

    def apply(self, op: Any, *args: Any, **kwargs: Any) -> "Real":
        result: Real = append(self.node.graph, op, self, *args, **kwargs)
        return result

    def without_negation(self) -> tuple["Real", int]:
        """With the sign that was taken out. A product's gradient conjugates whole weights."""
        if self.node.target is aten.neg.default:
            return Real(self.node.all_input_nodes[0]), -1
        return self, 1

    def filled(self, number: float) -> "Real":
        return self.apply(aten.full_like.default, number)

    def where(self, a: "Real", b: "Real") -> "Real":
        return self.apply(aten.where.self, a, b)


def append(graph: fx.Graph, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Adds a node at the graph's insertion point. Several results come as a list."""
    nodes: Any = map_aggregate((args, kwargs), lambda x: x.node if isinstance(x, Real) else x)
    fakes: Any = fx.map_arg(nodes, lambda node: node.meta["val"])
    node = graph.call_function(op, nodes[0], dict(nodes[1]))
    # A view is a reshape in the file, so it need not fit the parts' strides.
    compute = aten.reshape.default if op is aten.view.default else op
    node.meta["val"] = value = compute(*fakes[0], **fakes[1])
    if isinstance(value, list | tuple):
        return [append(graph, operator.getitem, node, k) for k in range(len(value))]
    return Real(node)


@contextmanager
def inserting_for(origin: fx.Node, successor: fx.Node) -> Iterator[None]:
    """New nodes go before `successor`, and take the module and source line of `origin`."""
    before = successor.prev
    with successor.graph.inserting_before(successor):
        yield
    added = before.next
    while added is not successor:
        added.meta["custom"] = origin.meta.get("custom", {})
        added = added.next


@dataclass(frozen=True)
class Complex:
    re: Real
    im: Real

    @staticmethod
    def from_pairs(x: Real) -> "Complex":
        return Complex(x.apply(aten.select.int, -1, 0), x.apply(aten.select.int, -1, 1))

    @staticmethod
    def polar(size: Real, angle: Real) -> "Complex":
        return Complex(size * angle.apply(aten.cos.default), size * angle.apply(aten.sin.default))

    def as_pairs(self) -> Real:
        parts = [part.apply(aten.unsqueeze.default, -1) for part in (self.re, self.im)]
        pairs: Real = append(self.re.node.graph, aten.cat.default, parts, -1)
        return pairs

    def each(self, op: Any, *args: Any, **kwargs: Any) -> "Complex":
        return Complex(self.re.apply(op, *args, **kwargs), self.im.apply(op, *args, **kwargs))

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.re + other.re, self.im + other.im)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.re - other.re, self.im - other.im)

    def __neg__(self) -> "Complex":
        return Complex(-self.re, -self.im)

    def __mul__(self, other: "Complex | Real | complex") -> "Complex":
        if isinstance(other, Complex):
            return self.product(aten.mul.Tensor, other)
        if isinstance(other, complex):
            a, b = other.real, other.imag
            return Complex(self.re * a - self.im * b, self.re * b + self.im * a)
        return self.each(aten.mul.Tensor, other)

    def product(self, op: Any, other: "Complex") -> "Complex":
        """For any op that is linear in both arguments."""
        (p, sign_p), (q, sign_q) = self.im.without_negation(), other.im.without_negation()
        re = self.re.apply(op, other.re)
        re = re - p.apply(op, q) if sign_p == sign_q else re + p.apply(op, q)
        a, b = p.apply(op, other.re), self.re.apply(op, q)
        if sign_p != sign_q:
            return Complex(re, a - b if sign_p > 0 else b - a)
        return Complex(re, a + b if sign_p > 0 else -(a + b))

    def plus(self, number: float) -> "Complex":
        return Complex(self.re + number, self.im)

    def times_i(self) -> "Complex":
        return Complex(-self.im, self.re)

    def conj(self) -> "Complex":
        return Complex(self.re, -self.im)

    def abs(self) -> Real:
        return self.re.apply(aten.hypot.default, self.im)

    def angle(self) -> Real:
        return self.im.apply(aten.atan2.default, self.re)

    def reciprocal(self) -> "Complex":
        """Divides by |z| twice, because its square may leave the range of floats."""
        size = self.abs()
        return self.conj().each(aten.div.Tensor, size).each(aten.div.Tensor, size)
