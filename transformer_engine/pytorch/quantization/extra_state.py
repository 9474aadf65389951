"""A module's FP8 scales as the ``_extra_state`` of its ``state_dict``.

Written in Transformer Engine 2.4's format: a uint8 tensor, empty or holding a pickled dict.
Read from that, from 2.0's (a pickled None in place of empty) and from 1.x's (a ``BytesIO``).
"""

import copy
import io
import pickle
from typing import Any

import torch
from torch import Tensor

from ...common.recipe import DelayedScaling
from . import safe_pickle
from .scaling import ScaleHistory

FORWARD_SLOTS = 3  # for each GEMM: input, weight, output
BACKWARD_SLOTS = 2  # gradient of the output, and of the input
Fp8Meta = dict[str, Any]  # empty, or "recipe", "scaling_fwd" and "scaling_bwd"

_SLOTS = {"fwd": FORWARD_SLOTS, "bwd": BACKWARD_SLOTS}


def encode(meta: Fp8Meta) -> Tensor:
    if "scaling_fwd" not in meta:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    gemms = len(meta["scaling_fwd"].scale) // FORWARD_SLOTS
    state = {"recipe": _storable(meta), "extra_fp8_variables": {"num_gemms": gemms}}
    for direction in _SLOTS:
        history = meta[f"scaling_{direction}"]
        # Copies, because these are views of a buffer that all modules share.
        state[f"scale_{direction}"] = history.scale.to("cpu", copy=True)
        state[f"amax_history_{direction}"] = history.amax_history.contiguous().to("cpu", copy=True)
    return torch.frombuffer(bytearray(pickle.dumps(state, protocol=4)), dtype=torch.uint8).clone()


def _storable(meta: Fp8Meta) -> DelayedScaling:
    """The recipe without the user's functions, which loading would refuse."""
    length = len(meta["scaling_fwd"].amax_history)
    recipe = copy.copy(meta.get("recipe")) or DelayedScaling(amax_history_len=length)
    recipe.scaling_factor_compute_algo = None
    if callable(recipe.amax_compute_algo):
        recipe.amax_compute_algo = "max"
    return recipe


def decode(payload: Any, gemms: int) -> Fp8Meta:
    """Runs no code from the payload. The recipe in it is dropped: ``fp8_autocast`` names one."""
    try:
        state = _unpickle(payload)
        if state is None or _is_stateless(state):
            return {}
        return {f"scaling_{way}": _history(state, way, gemms) for way in _SLOTS}
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(
            f"This _extra_state is damaged, or is not this module's FP8 state ({error!r}). "
            "To load the weights and start the scales afresh, delete the keys that end in "
            "'_extra_state' from the state dict."
        ) from error


def _unpickle(payload: Any) -> Any:
    if payload is None:
        return None
    if isinstance(payload, io.BytesIO):
        return torch.load(io.BytesIO(payload.getvalue()), map_location="cpu", weights_only=True)
    if not isinstance(payload, Tensor) or (payload.numel() and payload.dtype != torch.uint8):
        raise TypeError("expected a uint8 tensor, a BytesIO or None")
    if payload.numel() == 0:
        return None
    return safe_pickle.loads(bytes(payload.tolist()))


def _is_stateless(state: dict[str, Any]) -> bool:
    return state.keys() <= {"recipe", "extra_fp8_variables"} and bool(state)


def _history(state: dict[str, Any], direction: str, gemms: int) -> ScaleHistory:
    slots = _SLOTS[direction] * gemms
    scale, amaxes = (state[f"{name}_{direction}"].float() for name in ("scale", "amax_history"))
    if scale.shape != (slots,) or amaxes.shape[1:] != (slots,) or len(amaxes) == 0:
        raise ValueError(f"expected {slots} {direction} scales, found {tuple(scale.shape)}")
    if not (scale.isfinite() & (scale > 0)).all():
        raise ValueError("a scale is not a positive number")
    return ScaleHistory(scale.clone(), amaxes.clone())
