"""Brings each layer its weights and gradients just ahead of its turn, forward and backward."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from ..._torch import autograd_state, private
from ..._torch.transforms import unobserved
from ..platform.device import Stream
from ..tensors.log import LayerState
from . import guard, offloaded_param, weights
from .casts import Casts
from .gradients import OffloadedGradients
from .persistent import PersistentHandle
from .transfer_queue import TransferQueue


class LayerPrefetcher:
    """Owns which layer has its turn. That one and the next want what they need from ``TransferQueue``.

    The driver calls ``visit`` and ``leave`` around each layer's forward, and ``finish`` around each
    pass. Backward calls ``follow_backward`` for each node. The keeper says what streams.
    """

    def __init__(self, queue: TransferQueue, gradients: OffloadedGradients, casts: Casts) -> None:
        self.streamed: Mapping[int, Sequence[nn.Parameter]] = {}  # by layer
        self.trained: Mapping[int, Sequence[nn.Parameter]] = {}  # whose cached casts are hollowed
        self.trained_ids: set[int] = set()
        self._queue = queue
        self._gradients = gradients
        self._casts = casts
        self._device = queue.resources.device
        self._visiting: int | None = None
        self._is_ready = False  # that layer has all its weights
        self._ready_for: set[Stream] = set()
        self._is_in_backward = False  # or the last one failed, and so never told us of its end
        self._entered_on: dict[int, Stream] = {}  # the stream of each layer's forward
        self._has_stopped_the_cache = False  # autocast's

    def hollow_casts_of(self, trained: Mapping[int, Sequence[nn.Parameter]]) -> None:
        self.trained = trained
        self.trained_ids = {id(each) for parameters in trained.values() for each in parameters}

    def visit(self, layer: int) -> None:
        """Lets the current stream read the layer's weights, and starts fetching the next's."""
        is_there = layer == self._visiting and self._is_ready
        if not (is_there and self._device.stream() in self._ready_for):
            self._visit(layer, is_there)

    @unobserved
    def _visit(self, layer: int, is_there: bool) -> None:
        stream = self._device.stream()
        is_backward = autograd_state.backward_id() is not None
        if is_backward and not self._is_in_backward:
            autograd_state.after_backward(functools.partial(self._end_backward, self._visiting))
            self._is_in_backward = True
        elif not is_backward:
            self._entered_on[layer] = stream
        if not is_there:
            self._move_to(layer, is_backward)
        # A backward may unpack on one stream, and then compute on its own.
        for each in {stream, self._entered_on.get(layer, stream)} - self._ready_for:
            for handle in self._weights_of(layer):
                handle.share_with(each)
            self._ready_for.add(each)

    def follow_backward(self, layer: LayerState, position: int) -> None:
        """Whatever a node of this layer reruns, such as a checkpoint, finds its weights."""
        if layer.module is not None and position <= layer.module_ends_at:
            self.visit(layer.module)

    @unobserved
    def _end_backward(self, interrupted: int | None) -> None:
        """If a layer's forward called that backward, the rest of it needs its weights again."""
        self.finish()
        if interrupted is not None:
            self._move_to(interrupted, is_backward=False)

    def _move_to(self, layer: int, is_backward: bool) -> None:
        self.leave()
        busy = {*self.streamed, *(self._gradients.layers if is_backward else ())}
        ahead = [index for index in busy if (index > layer) != is_backward and index != layer]
        following = (max if is_backward else min)(ahead, default=None)
        wanted = []
        for index in (layer, following):
            wanted += self._weights_of(index)
            wanted += self._gradients.handles(index) if is_backward else ()
        self._visiting = layer
        self._queue.prefetch(self, wanted, self._gradients.slack)
        for parameter in self.streamed.get(layer, ()):
            # A quantised one stays hidden, since its graph keeps a view of it where no hook sees.
            handle = offloaded_param.handle_of(parameter)
            if handle is not None and guard.own_class(parameter) is nn.Parameter:
                handle.show()
        for parameter in self.trained.get(layer, ()):
            guard.lift_plain_guard(parameter)
        if layer in self.trained and not (is_backward or torch.is_grad_enabled()):
            self._has_stopped_the_cache = torch.is_autocast_cache_enabled()
            torch.set_autocast_cache_enabled(False)
        self._is_ready = True

    def _weights_of(self, layer: int | None) -> list[PersistentHandle]:
        parameters = self.streamed.get(layer, ())  # type: ignore[arg-type]
        return [
            handle for each in parameters for handle in weights.handles_of(each, self._device.where)
        ]

    def record_casts(self) -> None:
        """The layer's forward has returned, and autocast has cached what it is going to."""
        if self._visiting is not None and torch.is_grad_enabled():
            for parameter in self.trained.get(self._visiting, ()):
                self._casts.look_for(parameter)

    def leave(self) -> None:
        """Ends the layer's turn."""
        layer, self._is_ready, self._ready_for = self._visiting, False, set()
        if self._has_stopped_the_cache:
            torch.set_autocast_cache_enabled(True)
            self._has_stopped_the_cache = False
        for handle in self._weights_of(layer):
            handle.is_exposed = False
            if handle.storage is not None:
                handle.let_go()
        with private.no_torch_function():
            for parameter in self.trained.get(layer, ()):  # type: ignore[arg-type]
                if not guard.is_guarded(parameter) and self._casts.can_hollow(parameter):
                    guard.raise_guard(parameter, functools.partial(_refill, self._casts, parameter))
                    self._casts.hollow(parameter)
        self._visiting = None

    @unobserved
    def finish(self) -> None:
        """Sends home all that can go."""
        self.leave()
        self._is_in_backward = False
        self._queue.forget(self)
        self._queue.end_step()


def _refill(casts: Casts, parameter: nn.Parameter) -> None:
    with private.no_torch_function():
        casts.refill(parameter)
    guard.lower_guard(parameter)
