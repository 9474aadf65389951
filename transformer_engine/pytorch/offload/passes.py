"""One forward pass and its backward. Its saved tensors keep it alive, and nothing else does."""

import math
import weakref
from collections import deque

import torch

from .by_storage import ByStorage
from .depot import Depot
from .handle import Handle
from .log import Entry, LayerLog, PassLog
from .trace import Trace
from .weights import WeightHandle


class Pass:
    def __init__(self, depot: Depot) -> None:
        self.depot = depot
        self.log = PassLog(Trace(depot.device, depot.gauge))
        self.is_timed = False
        self.cap: float = math.inf  # on the resident bytes of all passes, while this one runs
        self.is_all_here = False  # nothing was away when backward began, so it needs no schedule
        self.position = -1  # forward counts it up; backward sets it to the running node's
        self.layer = -1  # that backward is in
        self.backward_id: int | None = None
        self.entries: ByStorage[Entry] = ByStorage()
        self.marked_to_stay: ByStorage[bool] = ByStorage()
        self.weights: list[tuple[int, WeightHandle]] = []  # with their layers, in order
        self.weight_entries: weakref.WeakKeyDictionary[WeightHandle, Entry]
        self.weight_entries = weakref.WeakKeyDictionary()
        self.to_fetch: deque[tuple[int, Entry]] = deque()  # each from a position or layer down
        self.schedule_state: object = None

    @property
    def layers(self) -> list[LayerLog]:
        return self.log.layers

    def handle_of(self, storage: torch.UntypedStorage) -> tuple[Entry, Handle] | None:
        entry = self.entries.find(storage)
        handle = None if entry is None else entry.handle()
        return None if entry is None or handle is None else (entry, handle)

    def bring_weights_home(self, down_to_layer: int) -> None:
        while self.weights and self.weights[-1][0] >= down_to_layer:
            self.weights[-1][1].come_home()
            self.weights.pop()


def handles(entries: list[Entry]) -> list[Handle]:
    """Those that are still alive."""
    return [handle for entry in entries if (handle := entry.handle()) is not None]


def evict(entry: Entry) -> None:
    handle = entry.handle()
    if handle is not None and entry.note is None:
        handle.evict()
