"""Keeps the newer import path of :class:`QuantizedTensor`."""

from ..placeholders.quantizers import Quantizer
from .tensor import QuantizedTensor

__all__ = ["QuantizedTensor", "Quantizer"]
