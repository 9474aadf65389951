"""When storages are sent, released and fetched, for the schedules that count layers."""

from collections import deque
from typing import TYPE_CHECKING

from .log import Entry, LayerLog
from .passes import Pass, evict, handles

if TYPE_CHECKING:
    from .offers import Offers


class Schedule:
    """The events of a pass, in order. This one reacts to none, so everything stays."""

    backward_ends_pass = True
    is_settled = True

    def begin_pass(self, current: Pass, others: list[Pass]) -> None:
        pass

    def begin_layer(self, current: Pass) -> None:
        pass

    def admit(self, current: Pass, nbytes: int, entry: Entry | None) -> None:
        """These bytes, of this entry or of a small tensor, are about to pass ``current.cap``."""

    def may_send_early(self, current: Pass) -> bool:
        """Whether this layer might send anything before it ends."""
        return False

    def to_send(self, current: Pass, entries: list[Entry], early: bool) -> list[Entry]:
        """Asked when the layer ends, and once before that for those that are ready earlier."""
        return []

    def wants_offer(self, current: Pass, name: str) -> bool:
        return False

    def wants_trial(self, current: Pass, name: str) -> bool:
        return False

    def choose_replays(self, current: Pass, offers: "Offers") -> None:
        pass

    def end_layer(self, current: Pass) -> None:
        pass

    def end_forward(self, current: Pass) -> None:
        """No more layers will come. Only a model's hooks can tell."""

    def note_backward(self, current: Pass) -> None:
        """The pass has not been dropped: its first backward begins."""

    def begin_backward(self, current: Pass) -> None:
        """Called only if there may be something to fetch."""

    def begin_node(self, current: Pass) -> None:
        """Backward has reached ``current.position``, in ``current.layer``."""

    def end_backward(self, current: Pass) -> None:
        pass

    def why_nothing_moved(self, current: Pass) -> str | None:
        """A reason that lies with the schedule, if there is one."""
        return None


def release(layer: LayerLog) -> None:
    for entry in layer.entries:
        evict(entry)


def reload(layer: LayerLog) -> None:
    for handle in handles(sorted(layer.entries, key=lambda entry: -entry.last)):
        handle.fetch()


class LayerCount(Schedule):
    """Offloads the first ``num_layers``, and holds as many layers as the rest of the model has."""

    def __init__(self, num_layers: int, model_layers: int | None) -> None:
        self._offloaded = num_layers
        self._knows_depth = model_layers is not None
        # With the depth unknown, two layers are the least that lets a copy overlap with compute.
        self._window = 2 if model_layers is None else model_layers - num_layers

    def may_send_early(self, current: Pass) -> bool:
        return len(current.layers) <= self._offloaded

    def to_send(self, current: Pass, entries: list[Entry], early: bool) -> list[Entry]:
        return entries if self.may_send_early(current) else []

    def begin_layer(self, current: Pass) -> None:
        oldest = len(current.layers) - 1 - self._window
        if self._window and 0 <= oldest < self._offloaded:
            release(current.layers[oldest])

    def end_layer(self, current: Pass) -> None:
        if self._window == 0:
            release(current.layers[-1])
        elif not self._knows_depth and len(current.layers) == self._offloaded:
            for layer in current.layers[-self._window :]:  # no later layer may come
                release(layer)

    def end_forward(self, current: Pass) -> None:
        for layer in current.layers[: self._offloaded]:  # a short pass has not released them all
            release(layer)

    def begin_backward(self, current: Pass) -> None:
        ahead = max(0, self._window - 1)
        current.to_fetch = deque(
            (layer.index + ahead, entry)
            for layer in reversed(current.layers[: self._offloaded])
            for entry in sorted(layer.entries, key=lambda entry: -entry.last)
        )

    def begin_node(self, current: Pass) -> None:
        while current.to_fetch and current.to_fetch[0][0] >= current.layer:
            _, entry = current.to_fetch.popleft()
            # A backward that starts in the middle has no use for the layers above it.
            if entry.first <= current.position and (handle := entry.handle()) is not None:
                handle.fetch()

    def why_nothing_moved(self, current: Pass) -> str | None:
        if self._offloaded == 0:
            return "num_layers is 0"
        if len(current.layers) <= self._window and len(current.layers) != self._offloaded:
            return (
                f"only {len(current.layers)} layers ran before backward. Enter the context once "
                "for each layer, and give their number as model_layers"
            )
        return None


class Manual(Schedule):
    """Moves a layer's tensors only when the user says so."""

    backward_ends_pass = False  # a pipeline numbers the layers of all its microbatches in one run

    def __init__(self) -> None:
        self._layers: dict[int, LayerLog] = {}
        self._started: set[int] = set()

    def end_layer(self, current: Pass) -> None:
        layer = current.layers[-1]
        self._layers[layer.index] = layer
        self._started.discard(layer.index)

    def start_offload(self, index: int) -> None:
        for handle in handles(self._finished(index).entries):
            handle.send()
        self._started.add(index)

    def release(self, index: int) -> None:
        layer = self._finished(index)
        if index not in self._started:
            raise RuntimeError(f"Call start_offload_layer({index}) before releasing its memory.")
        release(layer)

    def start_reload(self, index: int) -> None:
        reload(self._finished(index))

    def _finished(self, index: int) -> LayerLog:
        if index not in self._layers:
            raise ValueError(
                f"Layer {index!r} has not finished a forward pass with gradients. Those that have "
                f"are {sorted(self._layers)}."
            )
        return self._layers[index]
