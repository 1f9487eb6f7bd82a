"""lockstep.onnx, under the name that docs/onnx.md and the binary's messages use."""

from lockstep.onnx import accept, export

__all__ = ["accept", "export"]
