"""Train a PyTorch model with lockstep: export() it, pack() its data, and load() the result."""

from .exporting import export

__all__ = ["export"]
