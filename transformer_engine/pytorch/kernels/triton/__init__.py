"""Launchers with the signatures of their twins in ``reference``. Importing this imports Triton."""

from .activations import activation, activation_backward, activation_backward_and_replay
from .casts import amax, cast, transpose
from .norms import norm
from .rotation import rope

__all__ = [
    "activation",
    "activation_backward",
    "activation_backward_and_replay",
    "amax",
    "cast",
    "norm",
    "rope",
    "transpose",
]
