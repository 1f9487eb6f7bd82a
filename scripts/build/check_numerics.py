"""Finds library calls whose results differ between machines, in code that can touch a result."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# The reference is an independent check, and is compared with a tolerance.
EXEMPT = ("src/backend/reference/", "src/core/elementary.cpp", "include/lockstep/core/elementary")
TRANSCENDENTAL = (
    r"(?:exp(?:2|10|m1)?|log(?:2|10|1p)?|pow|a?(?:sin|cos|tan)h?|sincos|atan2|erfc?|cbrt|hypot"
    r"|[lt]gamma|polar)[fl]?"
)
RULES = {
    rf"\b(?:std::|__builtin_){TRANSCENDENTAL}\b|(?<![\w.>])(?<!\w::){TRANSCENDENTAL}(?=\()": (
        "rounds differently in each C library; use lockstep/core/elementary.hpp"
    ),
    r"\bstd::fm(?:in|ax)[fl]?\b": "may return either of two zeros; use std::min or std::max",
    r"\bstd::(?:ranges::)?(?:shuffle|sample|\w+_distribution)\b": (
        "differs between C++ libraries; use lockstep/core/random.hpp"
    ),
    r"\blong double\b": "has another width on each architecture",
}
COMMENT_OR_STRING = re.compile(r"""//.*|'(?:\\.|[^'\\])'|"(?:\\.|[^"\\])*\"""")


def violations(root: Path) -> Iterator[str]:
    # CUDA kernels (.cu and .cuh) use CUDA's functions, which the GPU's fingerprint covers.
    for file in sorted([*root.glob("include/**/*.hpp"), *root.glob("src/**/*.[ch]pp")]):
        path = str(file.relative_to(root))
        if path.startswith(EXEMPT):
            continue
        for number, line in enumerate(file.read_text().splitlines(), 1):
            for pattern, reason in RULES.items():
                if found := re.search(pattern, COMMENT_OR_STRING.sub("", line)):
                    yield f"{path}:{number}: {found[0]} {reason}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(sys.argv[1]) if sys.argv[1:] else ROOT)) or None)
