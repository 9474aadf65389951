"""Keeps upstream's import path of two placeholders."""

from ...placeholders.fuser import BasicOperation, FusibleOperation

__all__ = ["BasicOperation", "FusibleOperation"]
