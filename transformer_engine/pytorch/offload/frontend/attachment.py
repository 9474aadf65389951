"""Attaches offloading to a model, and takes it off again."""

import copy
import dataclasses
from typing import Any

import torch
from torch import nn

from ..._torch import module_calls
from ..params.offloader import LayeredModel
from ..platform import notices
from ..platform.settings import Settings
from ..platform.views import tensors_of
from ..policy.base import PolicyMaker
from ..report import table
from ..report.report import OffloadReport
from ..runtime.engine import Engine
from .driver import Driver
from .module_hooks import has_live_hooks

_ON_META = (
    "transformer_engine: some of the model is on the meta device, and has no values to move. Load "
    "it on the CPU, with no device_map, before enable_offload."
)


class OffloadHandle:
    """Offloading that is attached to a model. As a context manager, it removes itself on exit.

    A deep copy of it is a handle that has been removed, and a pickle of it is ``None``.
    """

    def __init__(self, layers: Any, names: Any, driver: Driver | None) -> None:
        self._layers, self._names = tuple(layers), names
        self._driver = driver  # until it is removed
        self._last_report = OffloadReport(_layers=names, _is_exact=True)

    @property
    def layers(self) -> tuple[nn.Module, ...]:
        """The modules that were taken as layers. The report has their names."""
        return self._layers

    def __repr__(self) -> str:
        removed = " (removed)" * (self._driver is None)
        return f"<OffloadHandle{removed}: {table.layers_text(self._names)}>"

    def report(self) -> OffloadReport:
        """Returns what the latest forward pass and its backward did. This waits for the device."""
        return self._last_report if self._driver is None else self._driver.engine.report()

    def remove(self) -> None:
        """Turns offloading off. Graphs that are already built still give right gradients.

        What is offloaded moves to the device if it fits, and otherwise the model goes back to the
        CPU, with its gradients and optimizer state. After the last handle, all pinned memory and
        files are given back. If it is interrupted, call it again.
        """
        if self._driver is not None:
            self._driver.detach()
            engine = self._driver.engine
            where = engine.binding.whereabouts()  # while offloading was on
            engine.binding.release_weights()
            self._last_report = engine.binding.report(engine.layer_names, where)
            engine.close()
            self._driver = None

    def __enter__(self) -> "OffloadHandle":
        return self

    def __exit__(self, *error: Any) -> None:
        self.remove()

    def __deepcopy__(self, memo: Any) -> "OffloadHandle":
        return OffloadHandle(copy.deepcopy(self._layers, memo), self._names, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def attach(
    model: nn.Module,
    layers: list[nn.Module],
    settings: Settings,
    make_policy: PolicyMaker,
    device: torch.device | None,
) -> OffloadHandle:
    if any(map(has_live_hooks, (*layers, *map(module_calls.unwrapped, layers)))):
        raise RuntimeError(
            "Offloading is already on for this model. Call remove() on its handle first."
        )
    # The hooks end each pass themselves, and a layer may be called more than once in it.
    settings = dataclasses.replace(settings, model_layers=None)
    layered = LayeredModel(model, layers, may_copy=device is not None)
    engine = Engine(settings, make_policy, layered)
    driver = Driver(engine, layered)
    try:
        driver.placer.arrive(device)
        driver.attach()
        return OffloadHandle(layers, engine.layer_names, driver)
    except BaseException as error:
        OffloadHandle(layers, (), driver).remove()
        if isinstance(error, notices.JobTooLargeError):
            raise
        if isinstance(error, torch.OutOfMemoryError):
            engine.binding.failures.record_on_moving(error)
        elif isinstance(error, Exception) and any(tensor.is_meta for tensor in tensors_of(model)):
            notices.add_note(error, _ON_META)
        raise
