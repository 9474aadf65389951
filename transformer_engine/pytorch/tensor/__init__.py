"""Provides tensors that hold fewer bits than their dtype says."""

from ...placeholders.quantizers import MXFP8Quantizer, MXFP8Tensor, Quantizer
from .base import QuantizedTensor
from .float8_tensor import Float8Tensor

__all__ = ["Float8Tensor", "MXFP8Quantizer", "MXFP8Tensor", "QuantizedTensor", "Quantizer"]
