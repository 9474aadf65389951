"""Keeps upstream's import path of :class:`RMSNorm`."""

from .norms import RMSNorm

__all__ = ["RMSNorm"]
