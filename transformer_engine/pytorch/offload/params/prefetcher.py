"""Prefetches each layer's weights and gradients just ahead of its turn, forward and backward."""

import functools
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch import autograd_state
from ..platform.device import Stream
from ..platform.threads import exclusive
from ..tensors.log import LayerState
from ..tensors.resources import DeviceResources
from . import weights
from .gradients import OffloadedGradients
from .offloaded_param import OffloadedParam, own_class, param_of
from .persistent import PersistentHandle
from .transfer_queue import TransferQueue


class LayerPrefetcher:
    """Owns which layer has its turn. It opens that one's weights, and prefetches the next one's.

    The driver calls ``visit`` and ``leave`` around each layer's forward, and ``finish`` around each
    pass. Backward calls ``follow_backward`` for each node. The offloader fills in the tables.
    A module that is ``outside`` the layers has its weights from its call until the next turn.
    """

    def __init__(
        self, queue: TransferQueue, resources: DeviceResources, gradients: OffloadedGradients
    ) -> None:
        self.guarded: Mapping[int, Sequence[nn.Parameter]] = {}  # by layer
        self.offloaded: Mapping[int, Sequence[nn.Parameter]] = {}  # those of them that leave
        self.outside: Sequence[nn.Parameter] = ()  # that leave too
        self.visited: set[int] = set()  # the layers that have run since this was last emptied
        self._kept: frozenset[int] | None = None  # see keep
        self._present_outside: list[nn.Parameter] = []
        self._queue = queue
        self._resources = resources
        self._gradients = gradients
        self._visiting: int | None = None
        self._opened: list[OffloadedParam] = []
        self._ready_for: set[Stream] = set()  # that may read all the weights of that layer
        self._is_in_backward = False  # or the last one failed, and so never told us of its end
        self._entered_on: dict[int, Stream] = {}  # the stream of each layer's forward
        self._has_stopped_the_cache = False  # autocast's

    @property
    def is_in_a_layer(self) -> bool:
        return self._visiting is not None

    @exclusive
    def open_outside(self, parameters: Iterable[Tensor]) -> None:
        """Brings those of them that are offloaded and in no layer, and makes them ordinary."""
        wanted = {*map(id, parameters), *map(id, self._present_outside)}
        coming = [weight for weight in self.outside if id(weight) in wanted]
        if len(coming) > len(self._present_outside):
            self._present_outside = coming
            self._queue.prefetch((self, "outside"), _handles_of(coming))
            _open(_plain_params(coming))

    @exclusive
    def keep(self, layers: frozenset[int] | None) -> None:
        """Has these layers' weights, and those outside, stay between passes. None ends that.

        They keep their host buffers, so they leave again at no cost.
        """
        if layers is None and self._kept is not None:
            self._queue.forget((self, "kept"))
            self._queue.evict_unused()
        elif layers is not None and layers != self._kept:
            groups = self.outside, *(self.offloaded[index] for index in sorted(layers))
            # The user may write a host buffer that is lent, and the device's copy would be stale.
            handles: Any = {h: None for each in groups for h in _handles_of(each) if not h.is_lent}
            self._queue.prefetch((self, "kept"), handles)
        self._kept = layers

    def offloaded_bytes(self, layer: int, only_resident: bool = False) -> int:
        handles = _handles_of(self.offloaded.get(layer, ()))
        return sum(h.nbytes for h in handles if h.storage is not None or not only_resident)

    def visit(self, layer: int) -> None:
        """Lets the current stream read the layer's weights, and starts prefetching the next's."""
        if layer != self._visiting or self._queue.device.stream() not in self._ready_for:
            self._visit(layer)

    @exclusive
    def _visit(self, layer: int) -> None:
        stream = self._queue.device.stream()
        is_backward = autograd_state.backward_id() is not None
        if is_backward and not self._is_in_backward:
            autograd_state.after_backward(functools.partial(self._end_backward, self._visiting))
            self._is_in_backward = True
        elif not is_backward:
            self._entered_on[layer] = stream
            self.visited.add(layer)
        if layer != self._visiting or not self._ready_for:
            self._move_to(layer, is_backward)
        # A backward may unpack on one stream, and then compute on its own.
        for reader in {stream, self._entered_on.get(layer, stream)} - self._ready_for:
            for handle in _handles_of(self.guarded.get(layer, ())):
                handle.share_with(reader)
            self._ready_for.add(reader)

    def follow_backward(self, layer: LayerState, position: int) -> None:
        """Makes sure that whatever a node reruns, such as a checkpoint, finds its weights."""
        if layer.module is not None and position <= layer.module_ends_at:
            self.visit(layer.module)

    @exclusive
    def _end_backward(self, interrupted: int | None) -> None:
        """If a layer's forward called that backward, the rest of it needs its weights again."""
        self.finish()
        if interrupted is not None:
            self._move_to(interrupted, is_backward=False)

    def _move_to(self, layer: int, is_backward: bool) -> None:
        self.leave()
        if is_backward and self._queue.end_last_turn != self._make_way:
            if self._queue.end_last_turn is not None:
                self._queue.end_last_turn()
            self._queue.end_last_turn = self._make_way
        busy = {*self.offloaded, *(self._gradients.layers if is_backward else ())}
        busy -= self._kept or set()
        ahead = [index for index in busy if (index > layer) != is_backward and index != layer]
        wanted = []
        for index in (layer, (max if is_backward else min)(ahead, default=-1)):
            wanted += _handles_of(
                (self.guarded if index == layer else self.offloaded).get(index, ())
            )
            wanted += self._gradients.handles(index) if is_backward else ()
        self._visiting = layer
        self._queue.scheduled_thread = self._resources.tracing_thread = threading.get_ident()
        self._queue.prefetch(self, wanted, self._gradients.slack)
        parameters = self.guarded.get(layer, ())
        self._opened = _plain_params(parameters)
        _open(self._opened)
        has_casts = any(parameter.requires_grad for parameter in parameters)
        if has_casts and not (is_backward or torch.is_grad_enabled()):
            self._has_stopped_the_cache = torch.is_autocast_cache_enabled()
            torch.set_autocast_cache_enabled(False)

    def _make_way(self) -> None:
        """Gives up what it has prefetched, since backward has gone on to another model."""
        self.leave()
        self._queue.forget(self)

    @exclusive
    def find_casts(self) -> None:
        """Looks for what autocast has cached, once the layer's forward has returned."""
        for param in self._opened if torch.is_grad_enabled() else ():
            if (parameter := param.tensor) is not None:
                param.cast.find(parameter)

    @exclusive
    def leave(self) -> None:
        """Ends the layer's turn."""
        self._ready_for = set()
        if self._has_stopped_the_cache:
            torch.set_autocast_cache_enabled(True)
            self._has_stopped_the_cache = False
        if self._visiting is not None:
            self._queue.scheduled_thread, self._queue.addressed = None, []
        _close(self._opened + _plain_params(self._present_outside))
        self._queue.forget((self, "outside"))
        self._visiting, self._opened, self._present_outside = None, [], []

    @exclusive
    def finish(self) -> None:
        """Offloads all that can go."""
        self.leave()
        self._is_in_backward = False
        self._queue.forget(self)
        self._queue.end_step()


def _plain_params(parameters: Sequence[nn.Parameter]) -> list[OffloadedParam]:
    """A quantised one stays closed, since its graph keeps a view of it where no hook sees."""
    params = [param_of(p) for p in parameters if own_class(p) is nn.Parameter]
    return [param for param in params if param is not None]


def _open(params: Iterable[OffloadedParam]) -> None:
    for param in params:
        param.open()
        param.handle.open_to_its_layer()


def _close(params: Iterable[OffloadedParam]) -> None:
    for param in params:
        param.set_guard(None)
        param.handle.let_go()


def _handles_of(parameters: Sequence[nn.Parameter]) -> list[PersistentHandle]:
    return [handle for parameter in parameters for handle in weights.handles_of(parameter)]
