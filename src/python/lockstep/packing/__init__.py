"""Writes any Python dataset as an HDF5 file, with a contiguous array for each field."""

from .writing import example, pack

__all__ = ["example", "pack"]
