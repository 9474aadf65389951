"""Says what a saved tensor is, and so what the engine may do with it."""

from enum import Enum


class Role(Enum):
    MAY_OFFLOAD = "activation"  # keep or move; the role of anything undeclared
    RECOMPUTABLE = "recomputable"  # the same, or drop and replay
    WEIGHT = "weight"  # move only with offload_weights
    MUST_STAY = "must stay"  # only report
