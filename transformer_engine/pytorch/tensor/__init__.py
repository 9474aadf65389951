"""Provides tensors that hold fewer bits than their dtype says."""

from ...placeholders.quantizers import MXFP8Quantizer, MXFP8Tensor, Quantizer
from .float8_tensor import Float8Tensor, QuantizedTensor

__all__ = ["Float8Tensor", "MXFP8Quantizer", "MXFP8Tensor", "QuantizedTensor", "Quantizer"]
