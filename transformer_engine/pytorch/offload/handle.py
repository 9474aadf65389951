"""One saved storage, and its way off the device and back."""

import weakref
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Protocol

import torch
from torch import Tensor

from .depot import Depot
from .device import Stream
from .stores.protocol import Parcel, Transfer
from .trace import Activity
from .views import View, bytes_of, hollow_out


class State(Enum):
    RESIDENT = auto()  # on the device
    SENDING = auto()  # on the device, and being read by a copy
    AWAY = auto()  # only in a store
    FETCHING = auto()  # on the device, but still being filled
    DROPPED = auto()  # nowhere: its recipe makes it again


class Recipe(Protocol):
    def replay(self) -> None:
        """Makes the dropped storages again, and gives each to its handle's ``refill``."""


class Handle:
    """Lives as long as a saved tensor needs it, and so frees everything by dying.

    Its parcel or recipe is kept to the end, so that a retained graph can be evicted again.
    """

    # Defaults on the class keep a handle cheap to make.
    state = State.RESIDENT
    parcel: Parcel | None = None
    recipe: Recipe | None = None
    stays_because: str | None = None
    _transfer: Transfer | None = None
    _missing_bytes = 0  # that the storage lacks in front, if only a range of it was fetched
    _released: Callable[[], torch.UntypedStorage | None] | None = None
    _counted = 0
    views: tuple[View, ...] = ()  # of the aliases that have been hollowed out

    def __init__(
        self, depot: Depot, storage: torch.UntypedStorage, span: tuple[int, int], stream: Stream
    ) -> None:
        self._depot, self._stream = depot, stream
        self.storage: torch.UntypedStorage | None = storage
        self.start, self.end = span
        self.nbytes = span[1] - span[0]
        self._aliases: list[Tensor] = []

    def __del__(self) -> None:
        if self._transfer is not None:
            self._transfer.abandon(self._stream)
        self._depot.gauge.resident -= self._counted

    @property
    def resident_bytes(self) -> int:
        """What it adds to the gauge."""
        return self._counted

    @property
    def is_whole(self) -> bool:
        return self.storage is not None and self.nbytes == self.storage.nbytes()

    @property
    def is_freed(self) -> bool:
        """Whether the memory is really gone, and not held by someone else."""
        return self.storage is None and (self._released is None or self._released() is None)

    def attach(self, alias: Tensor) -> int:
        """Takes an alias to hollow out when the storage goes. Returns its place in ``views``."""
        self._aliases.append(alias)
        if self._released is not None:  # it has gone already, so this must not hold it back
            self._hollow_aliases()
        return len(self.views) + len(self._aliases) - 1

    def widen(self, span: tuple[int, int]) -> None:
        self.start, self.end = span
        self.nbytes = span[1] - span[0]

    def count(self) -> None:
        self._depot.gauge.add(self.nbytes - self._counted)
        self._counted = self.nbytes

    def uncount(self) -> None:
        self._depot.gauge.resident -= self._counted
        self._counted = 0

    def send(self) -> None:
        """Starts a copy to the store, unless there is one or there can be none."""
        if self.storage is None or self.parcel or self.recipe or self.stays_because:
            return
        if self.storage.nbytes() < self.end:
            self.stays_because = "its owner emptied it"
            return
        try:
            source = bytes_of(self.storage, self.start, self.end)
            self.parcel = self._depot.stores.put(source, self._stream)
        except OSError as error:
            self._stay_after(error)
            return
        self._begin(self.parcel.sent, State.SENDING)
        self._watch_for_resizing()

    def evict(self) -> None:
        """Lets go of the device memory, if need be sending it first and waiting for that."""
        self.send()
        self.finish_transfer()
        if self.storage is None or self.stays_because or not (self.parcel or self.recipe):
            return
        self._let_go()
        self.state = State.DROPPED if self.recipe else State.AWAY
        self.uncount()

    def fetch(self) -> None:
        """Starts the way back."""
        if self.state is not State.AWAY or self._reclaim():
            return
        assert self.parcel is not None
        device = self._depot.device
        target = torch.empty(self.nbytes, dtype=torch.uint8, device=device.where)
        self._stream = device.stream()
        transfer = self.parcel.fetch(target, self._stream)
        self.storage, self._missing_bytes = target.untyped_storage(), self.start
        self._begin(transfer, State.FETCHING)
        self.count()

    def tensor(self, view: View) -> Tensor:
        """A view of the storage, which the current stream may read."""
        if self.state is State.DROPPED and not self._reclaim():
            assert self.recipe is not None
            self.recipe.replay()
        self.fetch()
        if self.state is State.FETCHING:
            self.finish_transfer()
        assert self.storage is not None
        if self.storage.nbytes() < self.end - self._missing_bytes:
            raise RuntimeError(
                "A tensor that was saved for backward had its storage freed, and not filled again "
                "before backward needed it."
            )
        tensor = view.on(self.storage, self._missing_bytes)
        self._depot.device.hand_over(tensor, self._stream)
        return tensor

    def refill(self, storage: torch.UntypedStorage) -> None:
        if self.state is State.DROPPED:
            self.storage, self.state = storage, State.RESIDENT
            self._stream = self._depot.device.stream()
            self.count()

    def finish_transfer(self) -> None:
        """Makes the compute stream wait for the copy under way, if any."""
        if self._transfer is None:
            return
        try:
            with self._depot.trace.during(Activity.STALL):
                for stream in {self._stream, self._depot.device.stream()}:
                    self._transfer.wait(stream)
        except OSError as error:
            if self.state is State.FETCHING:
                self.storage, self.state, self._transfer = None, State.AWAY, None
                self.uncount()
                raise
            self._stay_after(error)
        self.state, self._transfer = State.RESIDENT, None

    def _hollow_aliases(self) -> None:
        self.views += tuple(map(View.of, self._aliases))
        while self._aliases:
            hollow_out(self._aliases.pop())

    def _let_go(self) -> None:
        self._hollow_aliases()
        self._released, self.storage = weakref.ref(self.storage), None

    def _begin(self, transfer: Transfer, state: State) -> None:
        self._transfer, self.state = transfer, state
        self._depot.trace.add_transfer(transfer, self.nbytes, outbound=state is State.SENDING)

    def _reclaim(self) -> bool:
        """Takes back a storage that someone else kept alive, in place of making a second one."""
        storage = None if self._released is None else self._released()
        if storage is None or storage.nbytes() < self.end - self._missing_bytes:
            return False
        if getattr(vars(storage).get("resize_"), "was_called", False):
            return False
        self.storage, self.state = storage, State.RESIDENT
        self.count()
        return True

    def _stay_after(self, error: OSError) -> None:
        self.parcel, self.stays_because = None, "the disk failed"
        self._depot.notices.warn(
            "disk",
            f"{error} Tensors that cannot be written stay in memory. Free some space, or set "
            "offload_dir to another disk.",
        )

    def _watch_for_resizing(self) -> None:
        assert self.storage is not None
        watch = vars(self.storage).setdefault("resize_", _ResizeWatch(self.storage))
        watch.handles.add(self)


class _ResizeWatch:
    """Takes the place of ``resize_`` on one storage, so that a copy never reads freed memory.

    FSDP and Megatron empty storages that are saved for backward. The alternative,
    ``record_stream``, would hold every sent storage for as long as the host runs ahead.
    """

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = weakref.ref(storage)
        self.handles: weakref.WeakSet[Handle] = weakref.WeakSet()
        self.was_called = False

    def __call__(self, size: int) -> Any:
        storage = self._storage()
        assert storage is not None
        self.was_called = True
        for handle in list(self.handles):
            handle.evict()
        return type(storage).resize_(storage, size)
