"""Keeps the older import path of :mod:`transformer_engine.pytorch.quantization`."""

from .quantization import *  # noqa: F403
from .quantization import __all__ as __all__
