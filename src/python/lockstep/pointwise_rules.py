"""Element-wise ops, views and constants: those that stay whole, and rules for the others."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

aten = torch.ops.aten

WHOLE = {aten.gelu_backward, aten.silu, aten.silu_backward, aten.threshold_backward}

RULES: dict[Any, Callable[..., Any]] = get_decompositions([aten.dot, aten.mv, aten.vdot])
