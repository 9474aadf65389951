"""Keeps upstream's import path of two placeholders."""

from ...placeholders.quantizers import MXFP8Quantizer, MXFP8Tensor

__all__ = ["MXFP8Quantizer", "MXFP8Tensor"]
