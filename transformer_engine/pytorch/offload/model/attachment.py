"""Attaches offloading to a model, and takes it off again."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ... import torch_internals
from ..device import has_gpu
from ..engine import Engine
from ..report import OffloadReport, make_report
from ..schedule import Schedule
from ..settings import Settings
from .driver import Driver, Hook
from .streaming import Streamer, move_all_but


class OffloadHandle:
    """Offloading that is attached to a model. As a context manager, it removes itself on exit."""

    def __init__(self, model: nn.Module, driver: Driver) -> None:
        self._model, self._driver = model, driver
        self._hooks = driver.attach(model)

    def report(self) -> OffloadReport:
        """What the latest forward pass and its backward did. This waits for the device."""
        return make_report(self._driver.engine)

    def remove(self) -> None:
        """Turns offloading off. Graphs that are already built still give right gradients.

        Streamed weights move to the device if they fit, and otherwise the model goes back to
        the CPU.
        """
        if not self._hooks:
            return
        while self._hooks:
            self._hooks.pop().remove()
        engine, streamer = self._driver.engine, self._driver.streamer
        self._driver.unwind()
        if engine.weights is not None:
            engine.weights.bring_all_home()
        if streamer is not None:
            streamer.finish()
            memory = engine.depot.device.memory()
            if streamer.nbytes <= memory.capacity - memory.used:
                streamer.settle(math.inf)
            else:
                self._model.to("cpu")

    def __enter__(self) -> "OffloadHandle":
        return self

    def __exit__(self, *error: Any) -> None:
        self.remove()


def attach(
    model: nn.Module,
    layers: list[nn.Module],
    settings: Settings,
    make_schedule: Callable[[], Schedule],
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
    engine = Engine(dataclasses.replace(settings, model_layers=None), make_schedule)
    streamer = None
    if device is not None and device.type != "cpu":
        engine.notice_device(torch.empty(0, device=device))
        if settings.offload_weights:
            streamer = Streamer(model, layers, engine.depot)
            engine.streamed, engine.streamed_bytes = streamer.holders, streamer.nbytes
            engine.before_node = streamer.follow_backward
    if device is not None and streamer is None:
        move_all_but(model, set(), device)
        if settings.offload_weights:
            _take_ownership(layers)
    return OffloadHandle(model, Driver(engine, layers, streamer))


def _take_ownership(layers: list[nn.Module]) -> None:
    """Weights that were loaded from a file are its memory, which cannot be given back."""
    for parameter in (parameter for layer in layers for parameter in layer.parameters()):
        if type(parameter) is nn.Parameter and not parameter.untyped_storage().resizable():
            parameter.data = parameter.detach().clone()
