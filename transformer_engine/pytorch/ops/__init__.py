"""Keeps upstream's import path of the operation fuser's placeholders."""

from ...placeholders.fuser import BasicLinear, BasicOperation, FusibleOperation, Sequential
from . import op

__all__ = ["BasicLinear", "BasicOperation", "FusibleOperation", "Sequential", "op"]
