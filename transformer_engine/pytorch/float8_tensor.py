"""Keeps the older import path of :class:`Float8Tensor`."""

from .tensor import Float8Tensor

__all__ = ["Float8Tensor"]
