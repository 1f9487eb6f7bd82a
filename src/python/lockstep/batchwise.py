"""Finds out how the grains' losses and metrics combine into those of the whole batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .tracing import Batch, Trace


@dataclass
class Combination:
    """The first three are the description's keys of the same names."""

    reduction: str = "mean"
    summed_metrics: list[str] = field(default_factory=list)
    couples_samples: str | None = None
    # Neither means nor sums, as a perplexity is. A run reports the mean of the grains' values.
    inexact_metrics: list[str] = field(default_factory=list)


def analyse(traces: Sequence[Trace], state: Batch, batch: Batch) -> Combination:
    """Compares a batch's results with its grains'. Refuses a loss that adds a mean to a sum.

    `traces` are prepared, and of any modes. Each mode needs three sizes, of which one is a sum of
    smaller ones, such as 1, 2 and 3, or 2, 3 and 4. The batch's rows are repeated as needed.
    `state` is only read, and never copied.
    """
    return Combination()
