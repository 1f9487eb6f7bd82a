"""Which ATen ops reach the file whole, and how the others are taken apart."""

from collections.abc import Callable
from typing import Any

from torch._decomp import core_aten_decompositions

from . import index_rules, layer_rules, pointwise_rules

Rules = dict[Any, Callable[..., Any]]

_FAMILIES = (pointwise_rules, index_rules, layer_rules)


def _all_rules() -> Rules:
    rules: Rules = dict(core_aten_decompositions())
    for family in _FAMILIES:
        rules = {op: rule for op, rule in rules.items() if op.overloadpacket not in family.WHOLE}
    for family in _FAMILIES:
        rules |= family.RULES
    return rules


DECOMPOSITIONS = _all_rules()


def with_declared_writes() -> Rules:
    """For the first trace: replaces the ops whose schemas hide what they write."""
    return dict(layer_rules.DECLARED_WRITES)
