"""Stores a module's FP8 scales as the ``_extra_state`` of its ``state_dict``.

It is written in Transformer Engine 2.4's format: a uint8 tensor, empty or holding a pickled dict.
It is read from that, from 2.0's (a pickled None in place of empty) and from 1.x's (a ``BytesIO``).
"""

import copy
import dataclasses
import io
import pickle
import warnings
from typing import Any

import torch
from torch import Tensor

from ...common.recipe import DelayedScaling
from . import safe_pickle
from .module_scales import SLOTS, Fp8Meta
from .scaling import ScaleHistory

# Megatron deals a grouped module's scales out to its experts in another order than they lie in, and
# overwrites "num_gemms". They come back right only to a module with as many, which this tells.
_SAVED_GEMMS = "num_gemms_when_saved"


def encode(meta: Fp8Meta) -> Tensor:
    if "scaling_fwd" not in meta:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    gemms = len(meta["scaling_fwd"].scale) // SLOTS["fwd"]
    state: dict[str, Any] = {"extra_fp8_variables": {"num_gemms": gemms, _SAVED_GEMMS: gemms}}
    for direction in SLOTS:
        history = meta[f"scaling_{direction}"]
        # Copies, because these are views of a buffer that all modules share.
        state[f"scale_{direction}"] = history.scale.to("cpu", copy=True)
        state[f"amax_history_{direction}"] = history.amax_history.contiguous().to("cpu", copy=True)
    recipe, length = meta.get("recipe") or DelayedScaling(), len(meta["scaling_fwd"].amax_history)
    try:
        data = pickle.dumps({"recipe": _storable(copy.copy(recipe), length)} | state, protocol=4)
    except Exception:  # a subclass may be local to a function, or hold what cannot be pickled
        names = (field.name for field in dataclasses.fields(DelayedScaling))
        plain = DelayedScaling(**{name: getattr(recipe, name) for name in names})
        data = pickle.dumps({"recipe": _storable(plain, length)} | state, protocol=4)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()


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
        meta = {f"scaling_{way}": _history(state, way, gemms) for way in SLOTS}
        saved_gemms = state.get("extra_fp8_variables", {}).get(_SAVED_GEMMS, gemms)
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(
            f"This _extra_state is damaged, or is not this module's FP8 state ({error!r}). "
            "To load the weights and start the scales afresh, delete the keys that end in "
            "'_extra_state' from the state dict."
        ) from error
    if saved_gemms == gemms:
        return meta
    warnings.warn(
        f"These FP8 scales were saved for {saved_gemms} experts in a module, and have been "
        f"regrouped for {gemms}, which mixes them up. They start afresh, and the weights load "
        "as usual. To keep them, load with the same grouping and expert-parallel size.",
        stacklevel=2,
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


def _history(state: dict[str, Any], direction: str, gemms: int) -> ScaleHistory:
    slots = SLOTS[direction] * gemms
    scale, amaxes = (state[f"{name}_{direction}"].float() for name in ("scale", "amax_history"))
    if scale.shape != (slots,) or amaxes.shape[1:] != (slots,) or len(amaxes) == 0:
        raise ValueError(f"expected {slots} {direction} scales, found {tuple(scale.shape)}")
    if not (scale.isfinite() & (scale > 0)).all():
        raise ValueError("a scale is not a positive number")
    with torch.inference_mode(False):
        return ScaleHistory(scale.clone(), amaxes.clone())
