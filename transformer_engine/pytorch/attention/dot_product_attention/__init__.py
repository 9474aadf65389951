"""Provides ``DotProductAttention``, and what clients import from beside it."""

from . import context_parallel
from .dot_product_attention import DotProductAttention

__all__ = ["DotProductAttention", "context_parallel"]
