"""Asks for a plan whenever a model's state may have to move: on arrival, and before each pass."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch import autograd_state, module_calls, private, saved_hooks
from ..._torch.transforms import unobserved
from ..params.offloader import LayeredModel
from ..platform.terminal import Wait
from ..platform.views import first_hidden_state, tensors_in, tensors_of
from ..policy.fitting import FirstInput
from ..profiling.layer_memory import shapes_in
from ..runtime.engine import Engine

_STEPS_TO_SETTLE = 4  # by when one has run with the final plan, whose peak says what is spare
_LOADING, _MOVING = "loading the model", "moving the model"


class Placer:
    """Follows one model onto its device, however it gets there, and has each pass planned."""

    def __init__(self, engine: Engine, model: LayeredModel) -> None:
        self._engine = engine
        self._model = model
        self._spare: float | None = None  # for frozen weights, if only offload_weights moves them
        self._converting = Wait(_MOVING)  # which a trainer's to() opens once for each layer

    def arrive(self, device: torch.device | None) -> None:
        """Moves the model to ``device``, but for what is offloaded. It may be on a GPU already."""
        engine, (module, layers, _) = self._engine, self._model
        weights = [weight for layer in layers for weight in layer.parameters()]
        if device is not None:
            self._plan_for(device)
            if not engine.offloader or not engine.offloader.is_active:
                _move_whole(module, device)
        elif engine.policy.has_memory_budget and weights and all(w.is_cuda for w in weights):
            self._plan_for(weights[0].device)
        elif engine.policy.has_memory_budget:
            engine.manager.arrivals.expect(engine.binding, self._follow)
        for weight in weights if engine.settings.offload_weights and device is not None else ():
            if type(weight) is nn.Parameter and not weight.untyped_storage().resizable():
                weight.data = weight.detach().clone()  # a file's memory cannot be given back

    def _follow(self, sharded: Sequence[nn.Module]) -> None:
        """Arrives once FSDP has moved the modules that it is sharding, or else all the layers."""
        own = set(self._model.module.modules())
        moved = [each for each in sharded if each in own] if sharded else self._model.layers
        weights = [weight for module in moved for weight in module.parameters()]
        if weights and all(weight.is_cuda for weight in weights):
            self._plan_for(weights[0].device)

    def _plan_for(self, device: torch.device) -> None:
        engine = self._engine
        engine.notice_device(torch.empty(0, device=device))
        assert engine.offloader is not None
        with Wait(_LOADING):
            if engine.fitting is not None and engine.policy.has_memory_budget:
                engine.manager.planner.plan_arrival(engine.fitting, device.type != "cpu")
            elif engine.settings.offload_weights and device.type != "cpu":
                self._spare = 0
                engine.manager.planner.stream_frozen_weights(engine.offloader, 0, is_first=True)

    def convert(
        self, index: int, convert: Callable[[Tensor], Tensor], run: Callable[[], None]
    ) -> None:
        """Takes a layer's ``to()``. A trainer's move to a GPU acts as ``device`` would have."""
        engine = self._engine
        if engine.policy.has_memory_budget and not engine.resources.device.is_accelerator:
            target = convert(torch.empty(0, device="cpu")).device
            is_loaded = all(weight.is_cpu for weight in self._model.layers[index].parameters())
            if target.type == "cuda" and is_loaded:
                self._plan_for(target)
        assert engine.offloader is not None
        if index == 0:
            self._converting = Wait(_MOVING)
        with self._converting as wait:
            wait.advance(index + 1, len(self._model.layers))
            engine.offloader.convert(index, convert, run)

    def convert_outside(
        self, module: nn.Module, convert: Callable[[Tensor], Tensor], run: Callable[[], None]
    ) -> None:
        assert self._engine.offloader is not None
        self._engine.offloader.convert_module(module, convert, run)

    @unobserved
    def before_forward(self) -> None:
        """Takes in what the user has changed since the last pass."""
        engine, offloader = self._engine, self._engine.offloader
        assert offloader is not None
        if offloader.is_active:
            offloader.refresh()
        engine.manager.planner.before_forward(offloader)
        if self._spare is not None:
            if self._spare == 0 and engine.finished_steps == _STEPS_TO_SETTLE:
                self._spare = engine.manager.planner.never_needed_bytes(offloader)
            engine.manager.planner.stream_frozen_weights(offloader, self._spare)

    def before_first_layer(self, layer: nn.Module, arguments: Any, vocabulary: int) -> None:
        """Plans the step, now that the size of the batch is known."""
        engine = self._engine
        for tensor in (*tensors_in(arguments), *layer.parameters()):
            engine.notice_device(tensor)
        if (fitting := engine.fitting) is None:
            return
        hidden, fitting.input = first_hidden_state(arguments), FirstInput(1)
        if hidden is not None and hidden.numel():
            width = hidden.size(-1)
            tokens, is_single = hidden.numel() // width, hidden.dim() == 3 and 1 in hidden.shape[:2]
            fitting.input = FirstInput(hidden.nbytes, width, tokens, vocabulary, is_single)
        trains = torch.is_grad_enabled() or autograd_state.inside_autograd_function()
        with private.no_torch_function():  # a frozen model builds no graph unless it is given one
            tensors = itertools.chain(tensors_in(arguments), self._model.module.parameters())
            trains = trains and any(tensor.requires_grad for tensor in tensors)
        fitting.inventory.record_pass(trains, private.is_any_autocast_on())
        least_saved = functools.partial(self._least_saved, hidden) if trains else None
        with Wait("making room for this batch"):
            engine.manager.planner.plan_pass(fitting, arguments, least_saved)

    def _least_saved(self, hidden: Tensor | None) -> int:
        """Returns what no plan can drop: a 16-bit input for each trained layer like the first.

        A checkpoint may cover several layers, so inside one nothing is sure.
        """
        if hidden is None or not torch.is_grad_enabled() or saved_hooks.inside_checkpoint():
            return 0
        layers = [shapes_in(layer) for layer in self._model.layers]
        first = [shape for shape, _ in layers[0]]
        alike = [layer for layer in layers if [shape for shape, _ in layer] == first]
        count = sum(any(is_trained for _, is_trained in layer) for layer in alike)
        with private.no_torch_function():
            return count * hidden.numel() * min(2, hidden.itemsize)


def _move_whole(module: nn.Module, device: torch.device) -> None:
    total = len(tensors_of(module))

    def move(tensor: Tensor) -> Tensor:
        wait.advance(min(wait.done + 1, total), total)
        return tensor.to(device)

    with Wait(_LOADING, "tensor") as wait:
        module_calls.convert_tensors(module, move)
