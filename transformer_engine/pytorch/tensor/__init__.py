"""Tensors that hold fewer bits than their dtype says."""

from .float8_tensor import Float8Tensor, QuantizedTensor

__all__ = ["Float8Tensor", "QuantizedTensor"]
