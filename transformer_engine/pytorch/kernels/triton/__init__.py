"""Provides Triton launchers with the signatures of their twins in ``reference``.

Importing this imports Triton.
"""

from .activations import activation, activation_backward, activation_backward_and_replay
from .adam import adam
from .casts import amax, cast, cast_to_fit, cast_transposed, transpose
from .norms import norm
from .rotation import rope
from .rows import gather_rows, row_dots, sum_rows

__all__ = [
    "activation",
    "activation_backward",
    "activation_backward_and_replay",
    "adam",
    "amax",
    "cast",
    "cast_to_fit",
    "cast_transposed",
    "gather_rows",
    "norm",
    "rope",
    "row_dots",
    "sum_rows",
    "transpose",
]
