"""Provides activation checkpointing and the random state of model-parallel ranks."""

from ...placeholders.ignored import prepare_te_modules_for_fsdp
from .recompute import activation_recompute_forward, checkpoint
from .rng import CudaRNGStatesTracker
from .rng import set_rng_state as _set_cuda_rng_state

__all__ = [
    "CudaRNGStatesTracker",
    "_set_cuda_rng_state",
    "activation_recompute_forward",
    "checkpoint",
    "prepare_te_modules_for_fsdp",
]
