"""Implements ``num_layers``, which offloads the first so many layers whole."""

from collections import deque
from dataclasses import dataclass

from ..tensors.log import LayerState, PassLog, SavedStorage
from .base import Move, Orders, PassPolicy, Policy, orders


@dataclass(frozen=True)
class LayerCount(Policy):
    """Offloads the first ``num_layers``, and holds as many layers as the rest of the model has."""

    num_layers: int
    model_layers: int | None

    loosening = "lower num_layers"

    def record_out_of_memory(self) -> str:
        if self.model_layers is not None and self.num_layers >= self.model_layers - 1:
            return ""  # it holds only the running layer as it is
        return "Raise num_layers, or give activation_budget='auto' in its place."

    def begin_pass(self, log: PassLog, streamed_bytes: int) -> PassPolicy:
        return _LayerCountPass(log, self)


class _LayerCountPass(PassPolicy):
    """Evicts a layer when it falls out of the window, and prefetches it when it comes back in."""

    def __init__(self, log: PassLog, policy: LayerCount) -> None:
        super().__init__(log)
        self._policy = policy
        self._offloaded = policy.num_layers
        # So many layers are held. Two are the least that lets a copy overlap with compute.
        self._window = 2 if policy.model_layers is None else policy.model_layers - self._offloaded
        self._to_prefetch: deque[tuple[int, SavedStorage]] = deque()  # with the earliest layer

    def begin_layer(self) -> Orders:
        oldest = len(self._log.layers) - 1 - self._window
        if self._window and 0 <= oldest < self._offloaded:
            return _evictions(self._log.layers[oldest : oldest + 1])
        return ()

    def may_offload_early(self) -> bool:
        return len(self._log.layers) <= self._offloaded

    def offload_early(self, final: list[SavedStorage]) -> Orders:
        return orders(Move.OFFLOAD, final)

    def end_layer(self) -> Orders:
        layers = self._log.layers
        if len(layers) <= self._offloaded:
            yield from orders(Move.OFFLOAD, layers[-1].storages)
        if self._window == 0:
            yield from _evictions(layers[-1:])
        elif self._policy.model_layers is None and len(layers) == self._offloaded:
            yield from _evictions(layers[-self._window :])  # no later layer may come

    def end_forward(self) -> Orders:
        return _evictions(self._log.layers[: self._offloaded])  # a short pass still holds some

    def why_nothing_moved(self) -> str | None:
        count = len(self._log.layers)
        if self._offloaded == 0:
            return "num_layers is 0"
        if count <= self._window and count != self._offloaded:
            return (
                f"only {count} layers ran before backward. Enter the context once for each layer, "
                "and give their number as model_layers"
            )
        return None

    def begin_backward(self) -> None:
        ahead = max(0, self._window - 1)
        self._to_prefetch = deque(
            (layer.index + ahead, saved)
            for layer in reversed(self._log.layers[: self._offloaded])
            for saved in sorted(layer.storages, key=lambda saved: -saved.last)
        )

    def before_node(self, layer: LayerState, position: int) -> Orders:
        while self._to_prefetch and self._to_prefetch[0][0] >= layer.index:
            _, saved = self._to_prefetch.popleft()
            if saved.first <= position:  # a backward that starts in the middle skips those above
                yield Move.PREFETCH, saved

    def derive(self, log: PassLog) -> PassPolicy:
        return _LayerCountPass(log, self._policy)


def _evictions(layers: list[LayerState]) -> Orders:
    return orders(Move.EVICT, (saved for layer in layers for saved in layer.storages))
