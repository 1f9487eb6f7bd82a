"""Keeps `import lockstep_onnx` working with scripts/ on PYTHONPATH. The code is in src/python."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "src/python"))

from lockstep.onnx import accept, export  # noqa: E402

__all__ = ["accept", "export"]
