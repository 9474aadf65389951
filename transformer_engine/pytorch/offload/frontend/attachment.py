"""Attaches offloading to a model, and takes it off again."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ... import torch_internals
from ..platform.device import has_gpu
from ..platform.settings import Settings
from ..policy.base import Policy
from ..policy.whole_step import StepBudget
from ..report import table
from ..report.report import OffloadReport
from ..runtime.engine import Engine
from ..weights.streaming import Streamer, move_all_but, streamable
from .driver import Driver
from .module_hooks import Hook

_SHARE_FOR_WEIGHTS = 0.9  # of the room: the first batch has to get as far as the first layer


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

        Streamed weights move to the device if they fit, and otherwise the model goes back to
        the CPU. If it is interrupted, call it again.
        """
        if self._is_removed:
            return
        self._driver.detach()
        weights = self._driver.engine.weights
        if weights.movable is not None:
            weights.movable.bring_all_home()
        if weights.streamer is not None and not self._settle(weights.streamer):
            self._model.to("cpu")
        self._is_removed = True

    def _settle(self, streamer: Streamer) -> bool:
        """Returns whether there was room for all the streamed weights."""
        device = self._driver.engine.resources.device
        if streamer.nbytes > device.capacity() - device.usage().used:
            return False
        try:
            streamer.settle(math.inf)
        except torch.OutOfMemoryError:
            return False
        return True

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
    hooks = (hook for layer in layers for hook in torch_internals.forward_hooks(layer))
    if any(isinstance(hook, Hook) and hook.is_live for hook in hooks):
        raise RuntimeError(
            "Offloading is already on for this model. Call remove() on its handle first."
        )
    if device is not None and device.type != "cpu" and not (device.type == "cuda" and has_gpu()):
        raise ValueError(f"device={str(device)!r} is not a GPU of this machine. Leave device out.")
    # The hooks end each pass themselves, and a layer may be called more than once in it.
    settings = dataclasses.replace(settings, model_layers=None)
    names = {id(module): name for name, module in model.named_modules()}
    engine = Engine(settings, make_policy, [names[id(layer)] for layer in layers])
    if device is not None:
        engine.notice_device(torch.empty(0, device=device))
        if (settings.offload_weights or engine.policy.limits_the_step) and device.type != "cpu":
            _move_and_stream(model, layers, engine)
        else:
            move_all_but(model, set(), device)
            if settings.offload_weights:
                _take_ownership(layers)
    elif engine.policy.limits_the_step:
        weights = [each for layer in layers for each in layer.parameters()]
        if weights and all(each.is_cuda for each in weights):
            engine.notice_device(weights[0])
            _stream_what_is_over_budget(model, layers, engine)
    driver = Driver(engine, model, layers)
    try:
        driver.attach()
        return OffloadHandle(model, driver)
    except BaseException:
        driver.detach()
        raise


def _move_and_stream(model: nn.Module, layers: list[nn.Module], engine: Engine) -> None:
    """Under ``memory_budget``, the frozen weights that fit stay until a batch needs their room."""
    where = engine.resources.device.where
    frozen = streamable(model, layers)
    move_all_but(model, {id(parameter) for each in frozen for parameter in each}, where)
    if engine.settings.offload_weights:
        engine.stream_weights(frozen, math.inf)
    elif not _stream_what_is_over_budget(model, layers, engine):
        move_all_but(model, set(), where)


def _stream_what_is_over_budget(model: nn.Module, layers: list[nn.Module], engine: Engine) -> bool:
    """Returns whether any is."""
    device, policy = engine.resources.device, engine.policy
    assert isinstance(policy, StepBudget)
    frozen = streamable(model, layers, device.where)
    sizes = [(each.nbytes, each.is_cpu) for parameters in frozen for each in parameters]
    others = device.usage().used - sum(nbytes for nbytes, is_cpu in sizes if not is_cpu)
    room = _SHARE_FOR_WEIGHTS * (policy.usable_bytes(engine.resources) - others)
    lacking = sum(nbytes for nbytes, _ in sizes) - max(0, room)
    if lacking > 0:
        engine.stream_weights(frozen, lacking)
    return lacking > 0


def _take_ownership(layers: list[nn.Module]) -> None:
    """Weights that were loaded from a file are its memory, which cannot be given back."""
    for parameter in (parameter for layer in layers for parameter in layer.parameters()):
        if type(parameter) is nn.Parameter and not parameter.untyped_storage().resizable():
            parameter.data = parameter.detach().clone()
