"""Checks the user's offloading arguments, at the call that gives them."""

import functools
import numbers
import os
from dataclasses import replace
from typing import Any

import torch

from ....common import system
from ....common.sizes import parse_amount
from ..plan.goals import parse_budget, parse_memory_budget, parse_slowdown
from ..platform.device import has_gpu
from ..platform.settings import Settings
from ..policy.base import PolicyMaker
from ..policy.budget import Budget
from ..policy.layer_count import LayerCount
from ..policy.manual import Manual
from ..stores.files import checked_directory

_HOST_BUDGET_VARIABLE = "NVTE_OFFLOAD_HOST_BUDGET"


def check_switches(**switches: Any) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False: got {value!r}.")


def checked_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number of layers: got {value!r}.")
    if int(value) < 0:
        raise ValueError(f"{name} must be 0 or more: got {value}.")
    return int(value)


def checked_device(value: Any) -> torch.device | None:
    if value is None:
        return None
    try:
        device = torch.device(value)
    except RuntimeError:
        raise ValueError(
            f"device={value!r} names no device of this machine. Give one such as 'cuda', 'cuda:1' "
            "or 'cpu', or leave device out."
        ) from None
    if device.type != "cpu" and not (device.type == "cuda" and has_gpu()):
        raise ValueError(f"device={str(device)!r} is not a GPU of this machine. Leave device out.")
    return device


def make_settings(*, host_budget: Any, **options: Any) -> Settings:
    """Checks the user's ``options``, which are named as the fields of the result."""
    given = Settings(**options)
    activations, weights = given.offload_activations, given.offload_weights
    check_switches(offload_activations=activations, offload_weights=weights)
    if not (activations or weights):
        raise ValueError(
            "offload_activations and offload_weights are both False, so there is nothing to "
            "offload. Turn one on, or leave offloading off."
        )
    if given.model_layers is not None and checked_count("model_layers", given.model_layers) == 0:
        raise ValueError("model_layers must be at least 1. Leave it out if it is not known.")
    stream = given.offload_stream
    if not (stream is None or isinstance(stream, torch.cuda.Stream)):  # torch.Stream ignores events
        raise TypeError(f"offload_stream must be a torch.cuda.Stream: got {stream!r}.")
    directory = None if given.offload_dir is None else checked_directory(given.offload_dir)
    name = "host_budget"
    if host_budget is None:
        name = _HOST_BUDGET_VARIABLE
        host_budget = os.environ.get(name, "").strip() or None
    if host_budget is not None:
        amount = parse_amount(name, host_budget, "the host's free memory")
        host_budget = system.AUTO_HOST_BUDGET if amount is None else amount
    return replace(given, offload_dir=directory, host_budget=host_budget)


def choose_policy(
    settings: Settings,
    *,
    num_layers: Any,
    activation_budget: Any,
    max_slowdown: Any,
    recompute: Any,
    memory_budget: Any = None,
    exact: Any = True,
    manual: bool = False,
) -> PolicyMaker:
    """Returns the maker of the one policy that was asked for. None is an argument left out."""
    check_switches(recompute=recompute, exact=exact)
    goals = {
        "memory_budget": (memory_budget, parse_memory_budget),
        "num_layers": (num_layers, None),
        "activation_budget": (activation_budget, parse_budget),
        "max_slowdown": (max_slowdown, parse_slowdown),
    }
    given = [name for name, (value, _) in goals.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} each decide how much to offload. Give only one.")
    if not exact and memory_budget is None:
        raise ValueError(
            "exact=False applies only to memory_budget: the other ways are always exact. Give "
            "memory_budget, such as 'auto', or leave exact out."
        )
    if manual:
        if given and given != ["num_layers"]:
            raise ValueError(
                f"manual_synchronization leaves nothing for {given[0]} to plan. Give only one."
            )
        if settings.model_layers is None:
            raise ValueError("manual_synchronization needs model_layers, to number the layers.")
        return lambda _: Manual()
    for value, parse in goals.values():
        if value is not None and parse is not None:
            return functools.partial(Budget, parse(value), recompute, exact)
    count = 1 if num_layers is None else checked_count("num_layers", num_layers)
    if settings.model_layers is not None and count > settings.model_layers:
        raise ValueError(
            f"num_layers={count} is more than the model's {settings.model_layers} layers "
            "(model_layers). Lower num_layers."
        )
    return lambda _: LayerCount(count, settings.model_layers)
