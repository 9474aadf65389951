"""Checks the user's offloading arguments, at the call that gives them."""

import functools
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ....common import system
from ....common.sizes import Share, parse_amount
from ..plan.goals import parse_budget, parse_memory_budget, parse_slowdown
from ..platform.device import has_gpu, is_stream
from ..platform.settings import Settings
from ..policy.base import Policy
from ..policy.budget import Budget
from ..policy.inventory import Inventory
from ..policy.layer_count import LayerCount
from ..policy.manual import Manual
from ..policy.whole_step import StepBudget
from ..stores.spill_file import checked_directory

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


def _checked_host_budget(value: Any) -> int | Share:
    name = "host_budget"
    if value is None:
        name = _HOST_BUDGET_VARIABLE
        value = os.environ.get(name, "").strip() or "auto"
    amount = parse_amount(name, value, "the host's free memory")
    return system.PINNED_SHARE if amount is None else amount


def make_settings(
    *,
    offload_activations: Any,
    offload_weights: Any,
    model_layers: Any,
    offload_dir: Any,
    host_budget: Any,
    offload_stream: Any = None,
    keeps_pool: Any = False,
) -> Settings:
    check_switches(offload_activations=offload_activations, offload_weights=offload_weights)
    if not (offload_activations or offload_weights):
        raise ValueError(
            "offload_activations and offload_weights are both False, so there is nothing to "
            "offload. Turn one on, or leave offloading off."
        )
    if model_layers is not None and checked_count("model_layers", model_layers) == 0:
        raise ValueError("model_layers must be at least 1. Leave it out if it is not known.")
    if offload_stream is not None and not is_stream(offload_stream):
        raise TypeError(f"offload_stream must be a torch.cuda.Stream: got {offload_stream!r}.")
    if offload_dir is not None:
        offload_dir = checked_directory(offload_dir)
    return Settings(
        offload_activations,
        offload_weights,
        model_layers,
        offload_dir,
        _checked_host_budget(host_budget),
        offload_stream,
        bool(keeps_pool),
    )


def choose_step_policy(
    model: nn.Module, memory_budget: Any, others: Mapping[str, Any], recompute: Any, exact: Any
) -> Callable[[], Policy]:
    """``others`` has the arguments that it is an alternative to."""
    check_switches(recompute=recompute)
    for name in [name for name, value in others.items() if value is not None]:
        raise ValueError(
            f"memory_budget and {name} each decide how much to offload. Give only one."
        )
    goal = parse_memory_budget(memory_budget)
    return functools.partial(StepBudget, goal, recompute, exact, Inventory(model))


def choose_policy(
    settings: Settings,
    *,
    num_layers: Any,
    activation_budget: Any,
    max_slowdown: Any,
    recompute: Any,
    manual: bool = False,
) -> Callable[[], Policy]:
    """None stands for an argument that was left out."""
    check_switches(recompute=recompute)
    goals = {"activation_budget": activation_budget, "max_slowdown": max_slowdown}
    given = [
        name for name, value in {"num_layers": num_layers, **goals}.items() if value is not None
    ]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} each decide how much to offload. Give only one.")
    if manual:
        if given and given != ["num_layers"]:
            raise ValueError(
                f"manual_synchronization leaves nothing for {given[0]} to plan. Give only one."
            )
        if settings.model_layers is None:
            raise ValueError("manual_synchronization needs model_layers, to number the layers.")
        return Manual
    if activation_budget is not None:
        return functools.partial(Budget, parse_budget(activation_budget), recompute)
    if max_slowdown is not None:
        return functools.partial(Budget, parse_slowdown(max_slowdown), recompute)
    count = 1 if num_layers is None else checked_count("num_layers", num_layers)
    if settings.model_layers is not None and count > settings.model_layers:
        raise ValueError(
            f"num_layers={count} is more than the model's {settings.model_layers} layers "
            "(model_layers). Lower num_layers."
        )
    return functools.partial(LayerCount, count, settings.model_layers)
