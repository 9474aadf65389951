"""Attaches offloading to a model, and takes it off again."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._torch import module_calls
from ..params.host_room import HostWeights
from ..plan.placement import Placement
from ..platform import notices
from ..platform.settings import Settings
from ..platform.views import tensors_of
from ..policy.base import Policy
from ..policy.inventory import bytes_on
from ..policy.whole_step import StepBudget
from ..report import out_of_memory, table
from ..report.report import OffloadReport
from ..runtime.engine import Engine
from .driver import Driver
from .module_hooks import Hook

_ON_META = (
    "transformer_engine: some of the model is on the meta device, and has no values to move. Load "
    "it on the CPU, with no device_map, before enable_offload."
)


class OffloadHandle:
    """Offloading that is attached to a model. As a context manager, it removes itself on exit."""

    def __init__(self, model: nn.Module, driver: Driver) -> None:
        self._model = model
        self._driver = driver
        self._is_removed = False

    @property
    def layers(self) -> tuple[nn.Module, ...]:
        """The modules that were taken as layers. The report has their names."""
        return tuple(self._driver.layers)

    def __repr__(self) -> str:
        layers = table.layers_text(self._driver.engine.layer_names)
        return f"<OffloadHandle{' (removed)' * self._is_removed}: {layers}>"

    def report(self) -> OffloadReport:
        """What the latest forward pass and its backward did. This waits for the device."""
        return self._driver.engine.report()

    def remove(self) -> None:
        """Turns offloading off. Graphs that are already built still give right gradients.

        What lives off the device moves there if it fits, and otherwise the model goes back to the
        CPU, with its gradients and optimizer state. If it is interrupted, call it again.
        """
        if self._is_removed:
            return
        self._driver.detach()
        weights = self._driver.engine.weights
        if weights.movable is not None:
            weights.movable.bring_all_home()
        if weights.offloader is not None:
            weights.offloader.end_streaming()
        self._is_removed = True

    def __enter__(self) -> "OffloadHandle":
        return self

    def __exit__(self, *error: Any) -> None:
        self.remove()


def attach(
    model: nn.Module,
    layers: list[nn.Module],
    settings: Settings,
    make_policy: Callable[[], Policy],
    device: torch.device | None,
) -> OffloadHandle:
    hooks = (hook for layer in layers for hook in module_calls.forward_hooks(layer))
    if any(isinstance(hook, Hook) and hook.is_live for hook in hooks):
        raise RuntimeError(
            "Offloading is already on for this model. Call remove() on its handle first."
        )
    # The hooks end each pass themselves, and a layer may be called more than once in it.
    settings = dataclasses.replace(settings, model_layers=None)
    names = {id(module): name for name, module in model.named_modules()}
    engine = Engine(settings, make_policy, [names[id(layer)] for layer in layers])
    driver = Driver(engine, model, layers, may_copy=device is not None)
    try:
        _place(model, layers, driver, device)
        driver.attach()
        return OffloadHandle(model, driver)
    except BaseException as error:
        OffloadHandle(model, driver).remove()
        if isinstance(error, notices.JobTooLargeError):
            raise
        if isinstance(error, torch.OutOfMemoryError):
            out_of_memory.add_note_on_moving(error, engine.policy.limits_the_step)
        elif isinstance(error, Exception) and any(each.is_meta for each in tensors_of(model)):
            notices.add_note(error, _ON_META)
        raise


def _place(
    model: nn.Module, layers: list[nn.Module], driver: Driver, device: torch.device | None
) -> None:
    """Moves the model to the device, but for the weights that are to stream."""
    engine = driver.engine
    weights = [each for layer in layers for each in layer.parameters()]
    if device is not None:
        engine.notice_device(torch.empty(0, device=device))
    elif engine.policy.limits_the_step and weights and all(each.is_cuda for each in weights):
        engine.notice_device(weights[0])
    where, policy = engine.resources.device.where, engine.policy
    placement = Placement()
    if isinstance(policy, StepBudget) and (device is not None or where.type != "cpu"):
        tensors = tensors_of(model)
        coming = bytes_on(torch.device("cpu"), tensors) if device and where.type != "cpu" else 0
        if coming and engine.resources.device.shares_host_memory:
            coming -= min(coming, HostWeights(tensors).nbytes)  # they are in its memory already
        placement = policy.fitting(engine.resources).place_weights(driver.offloader(), coming)
    if engine.settings.offload_weights and device is not None and where.type != "cpu":
        placement = placement._replace(frozen=math.inf)
    if placement != Placement():
        driver.offloader().check_room(placement)
        driver.offloader().place(placement)
    elif device is not None:
        module_calls.convert_tensors(model, lambda each: each.to(device))
    if engine.settings.offload_weights and device is not None:
        _take_ownership(layers)


def _take_ownership(layers: list[nn.Module]) -> None:
    """Weights that were loaded from a file are its memory, which cannot be given back."""
    for parameter in (parameter for layer in layers for parameter in layer.parameters()):
        if type(parameter) is nn.Parameter and not parameter.untyped_storage().resizable():
            parameter.data = parameter.detach().clone()
