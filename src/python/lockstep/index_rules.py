"""Reductions, sorting and indexing: the ops that stay whole, and rules for the others."""

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten

WHOLE = {aten.index_add, aten.embedding_dense_backward}

RULES: dict[Any, Callable[..., Any]] = {}
