"""Defines upstream's constants."""

from enum import IntEnum

__all__ = ["MXFP8_BLOCK_SCALING_SIZE", "DType"]

MXFP8_BLOCK_SCALING_SIZE = 32


class DType(IntEnum):
    """Lists upstream's numbers for the element types."""

    kByte = 0
    kInt32 = 2
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat4E2M1 = 10
