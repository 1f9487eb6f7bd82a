"""Exports a PyTorch module to ONNX. docs/onnx.md is the manual."""

from .exporting import accept, export

__all__ = ["accept", "export"]
