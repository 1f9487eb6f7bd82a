"""The ops that the binary can run. A name without an overload stands for all its overloads."""

SUPPORTED_OPS: frozenset[str] = frozenset()
