"""Moves lasting storages to the device ahead of their use, and home again after it.

Note [In an operator]
A stand-in fetches its values from inside an operator, whose other arguments have passed their
guards by then. If a weight among them left now, the operator's write to it would be lost. So with
``in_operator``, weights that are shown stay until a later sweep.
"""

import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TypeVar

from ....common.sizes import MIB
from ..tensors.handle import State
from ..tensors.ledger import Kind
from ..tensors.resources import DeviceResources
from .clipping import NormCall
from .persistent import PersistentHandle

_Item = TypeVar("_Item")

_RECENT = 4  # a weight, its gradient and two moments
_COPIES_FOR_A_TOUCH = 6  # of a tensor: the operands that are to come, and the caller's temporaries
_LARGEST_SLICE = 256 * MIB  # larger ones would only delay the first
_SLICES_IN_THE_ROOM = 8
_COPIES_FOR_A_STEP = 2  # of a slice: itself, and the temporaries of what is done to it


class TransferQueue:
    """Owns the list of lasting handles, and knows which of them are on the device, and why.

    A handle is there because something *wants* it, such as the running layer, or because it has
    just been touched. ``evict_unused`` sends the others home. It keeps no handle alive.
    """

    def __init__(self, resources: DeviceResources, free_bytes: Callable[[], float]) -> None:
        self.resources = resources
        self.norm_call: NormCall | None = None  # the latest that was made on gradients
        self._free_bytes = free_bytes
        self._all: list[weakref.ref[PersistentHandle]] = []
        self._present: dict[int, weakref.ref[PersistentHandle]] = {}  # the latest to be used last
        self._wanted: dict[object, Sequence[PersistentHandle]] = {}  # by who wants them

    def handles(self) -> list[PersistentHandle]:
        """Those that live off the device."""
        alive = [each for ref in self._all if (each := ref()) is not None and not each.is_settled]
        self._all = [weakref.ref(each) for each in alive]
        return alive

    def homed_bytes(self, *kinds: Kind) -> int:
        """Of these kinds, that are at home or only visiting, and not held on the device."""
        homed = [each for each in self.handles() if each.storage is None or self._is_wanted(each)]
        return sum(each.nbytes for each in homed if each.kind in kinds)

    def away_bytes(self) -> int:
        """That are not on the device at this moment."""
        return sum(each.nbytes for each in self.handles() if each.storage is None)

    def free_bytes(self) -> float:
        return self._free_bytes()

    def add(self, handle: PersistentHandle) -> None:
        self._all.append(weakref.ref(handle))
        self.record_present(handle)

    # Coming

    def prefetch(
        self,
        who: object,
        handles: Sequence[PersistentHandle],
        slack: float = 0,
        in_operator: bool = False,
    ) -> None:
        """Starts fetching these, in place of what it wanted before. See ``evict_unused`` for the rest."""
        self._wanted[who] = handles
        self.evict_unused(slack, in_operator=in_operator)
        self._fetch(handles)

    def forget(self, who: object) -> None:
        self._wanted.pop(who, None)

    def release(self, handle: PersistentHandle) -> None:
        """Nobody wants it any longer."""
        for who, handles in self._wanted.items():
            self._wanted[who] = [each for each in handles if each is not handle]

    def touch(self, handles: Sequence[PersistentHandle], in_operator: bool = False) -> None:
        """They are about to be used by code that did not say so ahead."""
        if all(each.storage is not None for each in handles):
            self._fetch(handles)
            return
        try:
            self._wanted[self] = handles
            self.evict_unused(recent=_RECENT - 1, in_operator=in_operator)
            self._fetch(handles)
        finally:
            self.forget(self)

    def end_touch(self, handles: Sequence[PersistentHandle]) -> None:
        for handle in handles:
            may_leave = not (self._is_wanted(handle) or handle.is_shown) and handle.let_go()
            if may_leave and handle.is_lent:
                handle.evict()

    def _fetch(self, handles: Sequence[PersistentHandle]) -> None:
        for handle in handles:
            self.record_present(handle)
            handle.prefetch()

    def record_present(self, handle: PersistentHandle) -> None:
        self._present.pop(id(handle), None)
        self._present[id(handle)] = weakref.ref(handle)

    def _is_wanted(self, handle: PersistentHandle) -> bool:
        return any(handle in handles for handles in self._wanted.values())

    # Going

    def evict_unused(self, slack: float = 0, recent: int = 0, in_operator: bool = False) -> None:
        """Sends home all that nobody wants, but for so many of the latest to be used, if they fit.

        The device waits for a copy before it reuses the memory. So ``slack`` bytes that are on
        their way stay until a later sweep, by when they have arrived. See too
        Note [In an operator].
        """
        idle = []
        for key, ref in list(self._present.items()):
            handle = ref()
            if handle is None or handle.storage is None or handle.is_settled:
                del self._present[key]
            elif not (self._is_wanted(handle) or (in_operator and handle.is_shown)):
                idle.append(handle)
        if recent and idle:
            fits = self.free_bytes() >= _COPIES_FOR_A_TOUCH * max(each.nbytes for each in idle)
            recent = recent if fits else 0
        leaving = [each for each in idle[: max(0, len(idle) - recent)] if each.let_go()]
        for handle in leaving:
            handle.offload()
        under_way = sum(each.nbytes for each in leaving if each.state is State.OFFLOADING)
        for handle in leaving:
            if handle.state is not State.OFFLOADING:
                handle.evict()
            elif under_way > slack:
                under_way -= handle.nbytes
                handle.evict()
        if leaving:
            self.resources.device.tidy(max(each.nbytes for each in leaving))

    def end_step(self) -> None:
        """A pass or a step is over: no address is in use, and a full disk may have room again."""
        for ref in self._present.values():
            if (handle := ref()) is not None:
                handle.is_exposed = False
                handle.stay(None)
        self.evict_unused()
        for ref in self._present.values():
            if (handle := ref()) is not None and handle.storage is not None:
                handle.record_write()  # whoever holds it may now do anything

    # A list at a time

    def in_slices(
        self,
        items: Iterable[tuple[_Item, Sequence[PersistentHandle], int]],
        to_come: float = 0,
        in_operator: bool = False,
    ) -> Generator[list[_Item], None, None]:
        """Takes items with the handles and the bytes that each needs, and yields a few at a time.

        While one slice is in use, earlier ones leave and later ones come, as far as they fit. So
        that the link need not rest, that is as far as the largest slice. The caller must close it.
        The work will leave ``to_come`` bytes more on the device.
        """
        self.evict_unused(in_operator=in_operator)
        room = self.free_bytes() - to_come
        slices = list(_sliced(items, min(_LARGEST_SLICE, room / _SLICES_IN_THE_ROOM)))
        largest = max((nbytes for _, _, nbytes in slices), default=0)
        who = object()
        try:
            for place, (members, handles, nbytes) in enumerate(slices):
                spare, ahead = room - _COPIES_FOR_A_STEP * nbytes, 0
                for _, coming, coming_bytes in slices[place + 1 :]:
                    if ahead >= largest or ahead + coming_bytes > spare:
                        break
                    handles, ahead = [*handles, *coming], ahead + coming_bytes
                self.prefetch(who, handles, min(largest, spare - ahead), in_operator)
                yield members
        finally:
            self.forget(who)
        self.evict_unused(in_operator=in_operator)


def _sliced(
    items: Iterable[tuple[_Item, Sequence[PersistentHandle], int]], most_bytes: float
) -> Iterator[tuple[list[_Item], list[PersistentHandle], int]]:
    members: list[_Item] = []
    handles: list[PersistentHandle] = []
    total = 0
    for item, needed, nbytes in items:
        if members and total + nbytes > most_bytes:
            yield members, handles, total
            members, handles, total = [], [], 0
        members.append(item)
        handles += needed
        total += nbytes
    if members:
        yield members, handles, total
