"""Answers PyTorch's own questions about a size that depends on the data."""

from collections.abc import Callable
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from .origins import pytorch_callers

# Within these functions of PyTorch, the size from which on no shortcut is taken.
_LEAST_SIZES = {
    "__torch_dispatch__": 1,
    "__torch_function__": 1,
    "_engine_run_backward": 2,
    "_validate_sample": 2,  # of torch.distributions
}


def _for_sizes_from(least: int, condition: Any) -> Any:
    sizes = [one for one in condition.free_symbols if one.is_integer]
    return condition.xreplace(
        {x: least + sympy.Dummy(integer=True, nonnegative=True) for x in sizes}
    )


class SizeGuards(ShapeEnv):
    """Many ops take a shortcut for an empty tensor, and backward formulas also for a size of 1.

    Their general path is right for those sizes too, so the trace takes it.
    """

    def __init__(self, on_refusal: Callable[[], object]) -> None:
        super().__init__()
        self._on_refusal = on_refusal

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().evaluate_expr(orig_expr, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            least = max((_LEAST_SIZES.get(name, 0) for name in pytorch_callers()), default=0)
            answer = _for_sizes_from(least, orig_expr)
            if answer in (sympy.true, sympy.false):
                return answer
            self._on_refusal()
            raise
