"""Runs a model's forward and backward on fake tensors, with only one layer of each kind."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._torch import checkpoint_bypass, fake_calls, module_calls, private
from ..platform.views import tensors_in, tensors_of
from ..profiling.fake_pass import Fakes
from ..profiling.layer_memory import shapes_in
from .gpus import Gpu
from .layers import TracedLayer, traced_layer
from .operations import Operations, seconds_of
from .stand_ins import CPU, as_on_a_gpu

Inputs = Callable[[int, int], Any]  # from the sequences in a batch and the tokens in each


class TracedPass(NamedTuple):
    """One forward and backward of the untouched model."""

    layers: Sequence[TracedLayer]  # one for each call
    input_bytes: int  # of the first layer
    tokens: int  # likewise
    shared_bytes: int  # of the layers' other arguments, such as masks
    # What is outside the layers, which is mostly the head and the loss:
    outside_peak: float
    outside_forward: float  # in seconds
    outside_backward: float


class FakeModel:
    """Owns a twin of the model, so that no attribute, hook or weight of the user's is touched."""

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[nn.Module],
        inputs: Inputs,
        autocast: torch.dtype | None,
        gpu: Gpu,
    ) -> None:
        self._inputs, self._autocast, self._gpu = inputs, autocast, gpu
        self._kinds: dict[object, tuple[TracedLayer, Any]] = {}  # each with what it returns
        self._calls: list[tuple[TracedLayer, Tensor]] = []  # each with its hidden state
        self._outputs: dict[nn.Module, Any] = {}  # of each layer's latest call
        self._shared: dict[int, torch.UntypedStorage] = {}
        self._is_stubbed = False  # every layer is, and none is traced
        with torch.inference_mode(False), fake_calls.fake_tensors():
            self._twin = fake_calls.bare_twin(model, Fakes(CPU))
            self._anchor = torch.empty(0, device=CPU, requires_grad=True)
        chosen, inside = set(map(module_calls.unwrapped, layers)), set[int]()
        for module, twin in fake_calls.with_twins(model, self._twin):
            twin.training = True
            if module in chosen:
                inside.update(map(id, tensors_of(twin)))
                vars(twin)["_call_impl"] = functools.partial(self._call_layer, twin, _kind(module))
        self._outside = [each for each in tensors_of(self._twin) if id(each) not in inside]

    def trace(self, batch: int, tokens: int) -> TracedPass:
        """Traces each kind of layer as it comes to it, and then all else with those left out."""
        self._kinds, self._calls, self._shared, self._is_stubbed = {}, [], {}, False
        with as_on_a_gpu(self._autocast, self._anchor):
            self._loss(self._inputs(batch, tokens))
        if not self._calls:
            raise ValueError("The model ran none of its layers. Name them with layers=[...].")
        self._is_stubbed = True
        outside = Operations(self._outside, self._gpu)
        weights = [self._anchor, *(each for each in self._outside if each.requires_grad)]
        with as_on_a_gpu(self._autocast, self._anchor):  # afresh, so it skips the same layers
            forward = functools.partial(self._loss, self._inputs(batch, tokens))
            peak = outside.follow(forward, [], weights).peak
        first = self._calls[0][1]
        return TracedPass(
            layers=[layer for layer, _ in self._calls],
            input_bytes=first.nbytes,
            tokens=first.numel() // first.size(-1),
            shared_bytes=sum(storage.nbytes() for storage in self._shared.values()),
            outside_peak=peak,
            outside_forward=seconds_of(outside.forward),
            outside_backward=seconds_of(outside.backward),
        )

    def _loss(self, inputs: Any) -> list[Tensor]:
        if isinstance(inputs, Mapping):
            output = self._twin(**inputs)
        else:
            output = self._twin(*(inputs if isinstance(inputs, tuple | list) else [inputs]))
        if isinstance(output, Mapping) and "loss" in output:
            return [output["loss"]]
        return [each for each in tensors_in(output) if each.requires_grad][:1]

    def _call_layer(self, layer: nn.Module, kind: object, *args: Any, **kwargs: Any) -> Any:
        given = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        hidden = next((each for each in given if each.is_floating_point() and each.dim()), None)
        if hidden is None:
            raise ValueError("A layer takes no floating-point tensor. Name others with layers=.")
        if not self._is_stubbed:
            shapes = ((each.shape, each.dtype) for each in tensors_in((args, kwargs)))
            key = kind, *shapes
            if key not in self._kinds:
                self._kinds[key] = self._trace_layer(layer, hidden, args, kwargs)
            traced, self._outputs[layer] = self._kinds[key]
            self._calls.append((traced, hidden))
        stand_in = functools.partial(_Like.apply, self._anchor, hidden)
        return private.tree_map_only(Tensor, stand_in, self._outputs[layer])

    def _trace_layer(
        self, layer: nn.Module, given: Tensor, args: Any, kwargs: Any
    ) -> tuple[TracedLayer, Any]:
        hidden = given.detach()
        args = [hidden if each is given else each for each in args]
        kwargs = {name: hidden if each is given else each for name, each in kwargs.items()}
        shared = [each for each in tensors_in((args, kwargs)) if each is not hidden]  # as masks are
        self._shared |= {id(each.untyped_storage()): each.untyped_storage() for each in shared}
        operations, outputs = Operations([*tensors_of(layer), *shared], self._gpu), []

        def forward() -> Any:
            outputs.append(layer.forward(*args, **kwargs))
            return outputs[0]

        weights = [weight for weight in layer.parameters() if weight.requires_grad]
        # A reentrant checkpoint around the layer has turned gradients off.
        with torch.enable_grad(), checkpoint_bypass.as_if_offloaded():
            peak = operations.follow(forward, [hidden], weights).peak
        output = private.tree_map_only(Tensor, Tensor.detach, outputs[0])
        return traced_layer(operations, hidden, peak), output


def _kind(layer: nn.Module) -> object:
    """Layers of one shape may differ by a switch, such as whether they share their keys."""
    values = (value for module in layer.modules() for value in vars(module).values())
    return type(layer), *shapes_in(layer), *(each for each in values if type(each) in (bool, str))


class _Like(torch.autograd.Function):
    """Stands for a layer: it makes a result of the same shape, and saves and costs nothing.

    The ``anchor`` needs a gradient, as the layer's weights would.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, hidden: Tensor, result: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = hidden.shape, hidden.dtype
        return torch.empty_like(result) if result.is_floating_point() else result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return torch.empty(0), torch.empty(ctx.shape, dtype=ctx.dtype), None
