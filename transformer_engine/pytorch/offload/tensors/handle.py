"""Owns one saved storage, and moves it off the device and back.

Note [Streams]
A storage's *compute stream* is the one that saved it. That stream alone waits for its copies and
replays, and prefetched memory is allocated on it. Any other stream that reads the storage first
waits for the compute stream. The allocator is told of each stream that uses the memory, which costs
nothing for the stream that allocated it.

Note [Interrupts]
Ctrl-C can raise in any call, and so can running out of memory. So the engine changes fields that
must agree in one statement, does the step that could lose values last, and can repeat any method
that was cut short. It avoids finalizers written in Python, because they would swallow the Ctrl-C.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..._torch import tensor_state
from ..platform import reach
from ..platform.device import OffloadedBytes, StoredBytes, Stream, Transfer
from ..platform.notices import Topic
from ..platform.views import View, bytes_of
from ..stores.mover import DiskTransfer
from .ledger import Kind
from .resources import DeviceResources


class State(Enum):
    RESIDENT = auto()  # on the device
    OFFLOADING = auto()  # on the device, and being read by a copy
    OFFLOADED = auto()  # only in a store
    PREFETCHING = auto()  # on the device, but still being filled
    DROPPED = auto()  # nowhere: its replay makes it again


# Looking up an enum's member is slow, and every saved tensor passes through these.
RESIDENT, OFFLOADING, OFFLOADED, PREFETCHING, DROPPED = State


class Stay(Enum):
    """Says why a storage cannot leave the device. The values are the report's notes."""

    MARKED = "marked with mark_not_offload"
    ACTIVATIONS_ARE_OFF = "offload_activations=False"
    EMPTIED = "its owner emptied it"
    DISK_FAILED = "the disk failed"
    USED_AGAIN = "a later layer uses it too"
    SHARED = "another system owns or shares its memory"
    FOREIGN_MEMORY = "its memory belongs to NumPy, a file or another process"
    CACHED_CAST = "autocast caches it, and its Parameter stays"


class Replayable(Protocol):
    def run(self) -> None:
        """Makes the dropped storages again, and gives each to its handle's ``refill``."""


class Evicted(NamedTuple):
    """Describes a saved view of a storage that has left. Nobody can change it any more."""

    view: View
    version: int


class Handle:
    """Owns a range of one storage, which all its saved views share, and is in one ``State``.

    It owns the device memory, the copy in a store or the replay, and its charge in the ledger.
    Only its own methods write its fields. The runtime calls ``offload``, ``evict`` and
    ``prefetch``. A packed tensor calls ``tensor``, which does whatever is still missing.

    It lives as long as a saved tensor needs it, and frees everything by dying. The stored copy or
    replay is kept to the end, so that a retained graph can be evicted again.

    While the program can reach the storage, it does not move: see Note [Reach]. It is *postponed*,
    and one that was to be evicted no longer counts in the ledger, since it is the program's memory.
    """

    # Defaults on the class keep a handle cheap to make.
    kind = Kind.ACTIVATION
    state = RESIDENT
    stored: StoredBytes | None = None
    replay: Replayable | None = None
    stays_because: Stay | None = None
    cast: weakref.ref[Tensor] | None = None  # the copy of a Parameter that it is, under autocast
    _alias_count = 0  # how many of its saves are tensors
    _transfer: Transfer | None = None
    _missing_bytes = 0  # what the storage lacks in front, if only a range of it was prefetched
    _last_view: tuple[View, Tensor] | None = None  # kept because it is often asked for again
    _released: Callable[[], torch.UntypedStorage | None] | None = None

    def __init__(
        self,
        resources: DeviceResources,
        storage: torch.UntypedStorage,
        span: tuple[int, int],
        stream: Stream,
    ) -> None:
        self._resources = resources
        self.stream = stream  # its compute stream
        self.storage: torch.UntypedStorage | None = storage
        self.start, self.end = span
        self.nbytes = self.end - self.start
        self.saves: list[Tensor | Evicted] = []  # each an alias, until the storage leaves
        self.charge = resources.ledger.open(self, self.kind)  # also a weak reference to the handle
        reach.add_holder(self)

    @property
    def resident_bytes(self) -> int:
        """Returns the bytes that it adds to the ledger."""
        return self.charge.nbytes

    @property
    def is_whole(self) -> bool:
        """Returns whether it covers all of the original storage, and that is on the device."""
        return self.storage is not None and self.start == 0 and self.end == self.storage.nbytes()

    @property
    def is_freed(self) -> bool:
        """Returns whether the memory is really gone, and not held by someone else."""
        return self.storage is None and (self._released is None or self._released() is None)

    @property
    def is_spilled(self) -> bool:
        """Returns whether its latest values have been written to the disk."""
        return type(getattr(self.stored, "offloaded", None)) is DiskTransfer

    @property
    def tensor_count(self) -> int:
        """Counts autocast's cache as ours too, since the program cannot look into that."""
        cast = None if self.cast is None else self.cast()
        is_cached = cast is not None and tensor_state.references_to(cast) > 0
        return self._alias_count + (self._last_view is not None) + is_cached

    @property
    def is_reachable(self) -> bool:
        return reach.is_reachable(self)

    @property
    def is_postponed(self) -> bool:
        return self.charge in self._resources.postponed

    def version_of(self, slot: int) -> int:
        save = self.saves[slot]
        return save.version if type(save) is Evicted else tensor_state.version(save)  # type: ignore[arg-type]

    def stands_for(self, storage: torch.UntypedStorage) -> bool:
        """Returns whether ``storage`` is its own, or the one that it let go of."""
        return self.storage is storage or (
            self._released is not None and self._released() is storage
        )

    # While it is being saved

    def attach(self, alias: Tensor) -> int:
        """Takes an alias to keep until the storage goes. Returns its place in ``saves``."""
        self.saves.append(alias)
        self._alias_count += 1
        if self._released is not None:  # it has gone already, so this must not hold it back
            self._give_up_aliases()
        return len(self.saves) - 1

    def widen(self, span: tuple[int, int]) -> None:
        self.start, self.end, self.nbytes = *span, span[1] - span[0]

    def count(self) -> None:
        self._resources.ledger.amend(self.charge, self.nbytes)

    def stay(self, reason: Stay | None) -> None:
        self.stays_because = reason

    def set_replay(self, replay: Replayable | None) -> None:
        """Sets the replay, with which eviction needs no copy. The storage must be resident."""
        self.replay = replay

    # Leaving

    def offload(self) -> None:
        """Starts a copy to a store, unless there is one or there can be none."""
        if self.storage is None or self.stored or self.replay or self.stays_because:
            return
        if self.storage.nbytes() < self.end:
            self.stays_because = Stay.EMPTIED
            return
        if self.saves and self.is_reachable:
            self._resources.postponed.setdefault(self.charge, False)
            return
        source = bytes_of(self.storage, self.start, self.end)
        self._resources.device.record_use(source, self.stream)
        try:
            stored = self._start_offload(source)
            self._cover_abandonment(stored.offloaded)
            self.stored, self._transfer, self.state = stored, stored.offloaded, OFFLOADING
        except OSError as error:
            self._stay_after(error)
        except BaseException:
            self._resources.device.synchronize()  # a copy may be under way that nobody knows of
            raise

    def evict(self) -> None:
        """Frees the device memory, first offloading it and waiting for that if need be."""
        if self.stored is None:
            self.offload()
        has_waited = self.state is OFFLOADING  # for the program's streams too, as its copy has
        self.finish_transfer()
        if self.storage is None or self.stays_because:
            return
        if not (self.stored or self.replay):
            self._resources.postponed[self.charge] = True
            self._uncount()
            return
        device = self._resources.device
        if not has_waited:
            device.join(self.stream)
        if self.replay and device.is_accelerator:
            device.record_use(bytes_of(self.storage), self.stream)
        self._give_up_aliases()
        state = DROPPED if self.replay else OFFLOADED
        self._last_view = None
        self._released, self.storage, self.state = weakref.ref(self.storage), None, state
        self._uncount()

    # Coming back

    def prefetch(self) -> None:
        """Starts the copy back to the device, if the storage is offloaded."""
        self._resources.postponed.pop(self.charge, None)
        if self.state is not OFFLOADED or self._reclaim():
            return
        assert self.stored is not None
        target = self._resources.device.allocate(self.nbytes, self.stream)
        self._missing_bytes = self.start
        try:
            transfer = self._start_prefetch(self.stored, target)
            self._cover_abandonment(transfer)
            storage = target.untyped_storage()
            self.storage, self._transfer, self.state = storage, transfer, PREFETCHING
        except BaseException:
            self._resources.device.synchronize()  # or the copy could land in reused memory
            raise
        self.count()

    def refill(self, view: View, result: Tensor) -> None:
        """Takes the storage of a tensor that a replay has just made on the current stream."""
        if self.state is DROPPED:
            storage = result.untyped_storage()
            self._resources.device.hand_back(storage, self.stream)
            self._resources.device.record_filled(self.stream)
            self.storage, self._last_view, self.state = storage, (view, result), RESIDENT
            self.count()

    def replay_needed(self) -> Replayable | None:
        """Returns its replay, if that has to run before the storage can be read."""
        return self.replay if self.state is DROPPED and not self._reclaim() else None

    def tensor(self, view: View) -> Tensor:
        """Returns ``view`` of the storage, on the device and ready for the current stream."""
        if self.state is not RESIDENT:
            if self.state is not PREFETCHING:
                if (replay := self.replay_needed()) is not None:
                    replay.run()
                self.prefetch()
            if self.state is PREFETCHING:
                self.finish_transfer()
        assert self.storage is not None
        self.check_size()
        if self._last_view is not None and self._last_view[0] == view:
            tensor = self._last_view[1]
        else:
            tensor = view.on(self.storage, self._missing_bytes)
            if self.saves:  # to a weight, it would look like a foreign owner
                self._last_view = view, tensor
        self._resources.device.hand_over(tensor, self.stream)
        return tensor

    def check_size(self) -> None:
        if self.storage is not None and self.storage.nbytes() < self.end - self._missing_bytes:
            raise RuntimeError(
                "A tensor that was saved for backward had its storage freed, and not filled again "
                "before backward needed it."
            )

    def lend(self) -> None:
        """Forgets its copy or its replay, since the program has its storage and may write it."""
        self.finish_transfer()
        if self.storage is not None:
            self._resources.device.record_filled(self.stream)  # or a copy may still be reading it
            self._resources.device.lend(self.storage)
            self.stored = self.replay = None

    def finish_transfer(self) -> None:
        """Makes the compute stream wait for the copy under way, if any."""
        if self._transfer is None:
            return
        try:
            self._wait_for(self._transfer)
        except OSError as error:
            if self.state is PREFETCHING:
                self.storage, self._transfer, self.state = None, None, OFFLOADED
                self._uncount()
                raise
            self._stay_after(error)
        if self.state is PREFETCHING:
            self._resources.device.record_filled(self.stream)
        self._transfer, self.state = None, RESIDENT
        _under_way.pop(id(self), None)

    # Parts of the above

    def _start_offload(self, source: Tensor) -> OffloadedBytes:
        return self._resources.offload(source, self._resources.device.all_work(self.stream))

    def _start_prefetch(self, stored: StoredBytes, target: Tensor) -> Transfer:
        return self._resources.prefetch(stored, target, self.stream)

    def _wait_for(self, transfer: Transfer) -> None:
        self._resources.trace.wait(transfer, self.stream)

    def _uncount(self) -> None:
        self._resources.ledger.amend(self.charge, 0)

    def _give_up_aliases(self) -> None:
        saves: list[Tensor | Evicted] = [
            Evicted(View.of(save), tensor_state.version(save)) if isinstance(save, Tensor) else save
            for save in self.saves
        ]
        self.saves, self._alias_count = saves, 0

    def _cover_abandonment(self, transfer: Transfer) -> None:
        """Keeps the memory from being reused during ``transfer`` if the graph is dropped."""
        if self._resources.device.is_accelerator:
            abandon = functools.partial(_abandon, id(self), transfer, self.stream)
            _under_way[id(self)] = weakref.ref(self, abandon)

    def _reclaim(self) -> bool:
        """Takes back a storage that someone else kept alive, in place of making a second one."""
        storage = None if self._released is None else self._released()
        if storage is None or storage.nbytes() < self.end - self._missing_bytes:
            return False
        self.storage, self.state = storage, RESIDENT
        self.count()
        return True

    def _stay_after(self, error: OSError) -> None:
        self.stored, self.stays_because = None, Stay.DISK_FAILED
        self._resources.notices.warn(
            Topic.DISK_FAILED,
            f"{error} Tensors that cannot be written stay in memory. Free some space, or set "
            "offload_dir to another disk.",
        )


class OffloadedCopy(Handle):
    """Holds the values that a storage had when it was evicted, while the storage itself goes on."""

    def _reclaim(self) -> bool:
        return False


# The handles that have a copy under way, by id. It is several times cheaper than weakref.finalize.
_under_way: dict[int, weakref.ref[Handle]] = {}


def _abandon(key: int, transfer: Transfer, stream: Stream, _: object) -> None:
    if not sys.is_finalizing():
        del _under_way[key]
        transfer.abandon(stream)
