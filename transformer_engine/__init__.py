"""This package is an independent implementation of Transformer Engine's PyTorch interface."""

from . import common, pytorch
from ._version import __version__

__all__ = ["__version__", "common", "pytorch"]
