"""Checks the layering that docs/design.md describes, from the #include lines."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# From the bottom up. A module includes only its own headers and those of earlier modules.
MODULES = (
    "core",
    "comm",
    "formats",
    "config",
    "report",
    "data",
    "graph",
    "compiler",
    "optim",
    "backend",
    "nn",
    "import",
    "models",
    "runtime",
    "monitor",
    "checkpoint",
    "generate",
    "train",
    "session",
    "cli",
)
BACK_ENDS = ("backend/cpu/", "backend/cuda/")


def objection(path: str, header: str, is_public: bool) -> str:
    """Why `path` may not include `header`, or "". Both start with their module's name."""
    own, other = path.split("/")[0], header.split("/")[0]
    if other not in MODULES:
        return f"{other} is not in MODULES"
    if MODULES.index(other) > MODULES.index(own):
        return f"{own} lies below {other}"
    if other != own and not is_public:
        return f"the header is private to {other}; move it to include/lockstep/"
    for back_end in BACK_ENDS:
        if header.startswith(back_end) and not path.startswith((back_end, "session/")):
            return "only session names a concrete back end"
    return ""


def violations(root: Path) -> Iterator[str]:
    for folder in (root / "include/lockstep", root / "src"):
        for file in sorted(folder.rglob("*")):
            if file.suffix not in (".cpp", ".hpp", ".cu", ".cuh"):
                continue
            path, shown = str(file.relative_to(folder)), file.relative_to(root)
            if path.split("/")[0] not in MODULES:
                yield f"{shown}: add its folder to MODULES in scripts/build/check_layers.py"
                continue
            for prefix, header in re.findall(r'#include "(lockstep/)?(.+?/.+?)"', file.read_text()):
                if why := objection(path, header, is_public=bool(prefix)):
                    yield f"{shown} includes {prefix}{header}, but {why}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(sys.argv[1]) if sys.argv[1:] else ROOT)) or None)
