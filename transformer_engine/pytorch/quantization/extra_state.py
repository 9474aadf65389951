"""Stores a module's FP8 scales as the ``_extra_state`` of its ``state_dict``.

It is written in Transformer Engine 2.4's format: a uint8 tensor, empty or holding a pickled dict.
It is read from that, from 2.0's (a pickled None in place of empty) and from 1.x's (a ``BytesIO``).
"""

import copy
import dataclasses
import io
import pickle
from typing import Any

import torch
from torch import Tensor

from ...common.recipe import DelayedScaling
from .._torch import user_frames
from . import safe_pickle
from .module_scales import SLOTS, Fp8Meta
from .scaling import ScaleHistory

# A module's scales lie GEMM by GEMM. Megatron deals a grouped module's out to its experts as if
# they lay slot by slot, joins them in that order, and overwrites "num_gemms". This key survives,
# and tells how many GEMMs' scales lay together when they were dealt out.
_SAVED_GEMMS = "num_gemms_when_saved"


def encode(meta: Fp8Meta, by_slot: bool = False) -> Tensor:
    """Returns the payload. With ``by_slot`` it is what Megatron would join from single GEMMs'."""
    if "scaling_fwd" not in meta:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    gemms = len(meta["scaling_fwd"].scale) // SLOTS["fwd"]
    counts = {"num_gemms": gemms, _SAVED_GEMMS: 1 if by_slot else gemms}
    state: dict[str, Any] = {"extra_fp8_variables": counts}
    for direction in SLOTS:
        for name in ("scale", "amax_history"):
            # A copy, because this is a view of a buffer that all modules share.
            values = getattr(meta[f"scaling_{direction}"], name).contiguous().to("cpu", copy=True)
            state[f"{name}_{direction}"] = _swapped(values, gemms, -1, 1) if by_slot else values
    recipe, length = meta.get("recipe") or DelayedScaling(), len(meta["scaling_fwd"].amax_history)
    try:
        data = pickle.dumps({"recipe": _storable(copy.copy(recipe), length)} | state, protocol=4)
    except Exception:  # a subclass may be local to a function, or hold what cannot be pickled
        names = (field.name for field in dataclasses.fields(DelayedScaling))
        plain = DelayedScaling(**{name: getattr(recipe, name) for name in names})
        data = pickle.dumps({"recipe": _storable(plain, length)} | state, protocol=4)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()


def _swapped(values: Tensor, *shape: int) -> Tensor:
    """Takes the last dimension as three, and swaps the first two of those."""
    return values.unflatten(-1, shape).transpose(-3, -2).flatten(-3).contiguous()


def _storable(recipe: DelayedScaling, length: int) -> DelayedScaling:
    """Takes the user's functions out of a copy of the recipe, since a reader may not have them."""
    recipe.amax_history_len, recipe.scaling_factor_compute_algo = length, None
    if callable(recipe.amax_compute_algo):
        recipe.amax_compute_algo = "max"
    return recipe


def decode(payload: Any, gemms: int) -> Fp8Meta:
    """Returns the scales in a payload, and runs no code from it.

    The recipe in it is dropped, because ``fp8_autocast`` names one.
    """
    try:
        state = _unpickle(payload)
        if state is None or _is_stateless(state):
            return {}
        saved_gemms = state.get("extra_fp8_variables", {}).get(_SAVED_GEMMS, gemms)
        is_whole = gemms % saved_gemms == 0
        together = saved_gemms if is_whole else gemms
        meta = {f"scaling_{way}": _history(state, way, gemms, together) for way in SLOTS}
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(
            f"This _extra_state is damaged, or is not this module's FP8 state ({error!r}). "
            "To load the weights and start the scales afresh, delete the keys that end in "
            "'_extra_state' from the state dict."
        ) from error
    if is_whole:
        return meta
    user_frames.warn(
        f"An earlier release saved these FP8 scales for {saved_gemms} experts in a module, in an "
        f"order that leaves a module of {gemms} without some of its own. They start afresh, and "
        "the weights load as usual. To keep them, load with the saved grouping and save again."
    )
    return {}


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


def _history(state: dict[str, Any], direction: str, gemms: int, together: int) -> ScaleHistory:
    slots = SLOTS[direction] * gemms
    scale, amaxes = (state[f"{name}_{direction}"].float() for name in ("scale", "amax_history"))
    if scale.shape != (slots,) or amaxes.shape[1:] != (slots,) or len(amaxes) == 0:
        raise ValueError(f"expected {slots} {direction} scales, found {tuple(scale.shape)}")
    if not (scale.isfinite() & (scale > 0)).all():
        raise ValueError("a scale is not a positive number")
    with torch.inference_mode(False):
        shape = SLOTS[direction], -1, together
        return ScaleHistory(_swapped(scale, *shape).clone(), _swapped(amaxes, *shape).clone())
