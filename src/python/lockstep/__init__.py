"""Train a PyTorch model with lockstep: export() it, pack() its data, and load() the result.

docs/pytorch.md is the manual.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# A module is imported at its first use, so pack() and train() need no PyTorch, and lockstep_onnx
# needs no h5py.
_MODULES = {
    "CheckResult": ".gradient_check",
    "ExportError": ".errors",
    "TrainError": ".training",
    "TrainResult": ".training",
    "check": ".gradient_check",
    "example": ".packing",
    "export": ".exporting",
    "load": ".loading",
    "pack": ".packing",
    "train": ".training",
}

if TYPE_CHECKING:
    from .errors import ExportError as ExportError
    from .exporting import export as export
    from .gradient_check import CheckResult as CheckResult
    from .gradient_check import check as check
    from .loading import load as load
    from .packing import example as example
    from .packing import pack as pack
    from .training import TrainError as TrainError
    from .training import TrainResult as TrainResult
    from .training import train as train
else:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'lockstep' has no attribute '{name}'")
        return getattr(import_module(_MODULES[name], __name__), name)

    def __dir__() -> list[str]:
        return __all__
