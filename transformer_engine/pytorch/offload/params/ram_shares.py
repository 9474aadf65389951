"""Divides RAM among weights and optimizer state. The rest of each is on the disk."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from ..tensors.ledger import Kind
from .persistent import PersistentHandle

_GOLDEN = (math.sqrt(5) - 1) / 2  # the multiples of which are spread evenly, however many


class RamShares:
    """Owns the most RAM that each kind may have, by the names of ``plan.placement.ByKind``.

    A new tensor gets RAM while its kind has some left. ``rearrange`` moves those that exist.
    """

    def __init__(self, handles: Callable[[], list[PersistentHandle]]) -> None:
        self.limits: Mapping[str, float] = {}  # in bytes: a kind that is left out is unlimited
        self._handles = handles

    def admits(self, handle: PersistentHandle) -> bool:
        if (limit := self.limits.get(share := _share_of(handle), math.inf)) == math.inf:
            return True
        alike = (each for each in self._handles() if each.is_in_ram and _share_of(each) == share)
        return handle.nbytes + sum(each.nbytes for each in alike) <= limit

    def rearrange(self) -> Iterator[PersistentHandle]:
        """Moves tensors between RAM and the disk, by way of the device, as ``limits`` say.

        The caller has to evict each handle that this yields.
        """
        handles = [each for each in self._handles() if each.is_in_ram or each.is_on_disk]
        if not handles or not (stores := handles[0].resources.stores).uses_ram:
            return
        if not self.limits and all(each.is_in_ram for each in handles):
            return
        left, coming = dict(self.limits), []
        for handle in _by_claim(handles):
            room = left.get(share := _share_of(handle), math.inf)
            if handle.nbytes <= room:
                left[share] = room - handle.nbytes
                coming += [handle] * bool(share and handle.is_on_disk and not handle.is_lent)
            elif handle.is_in_ram and not handle.is_lent:
                handle.change_buffer(None)
                yield handle
                stores.host_buffers.trim()
        for handle in coming:
            if (lease := stores.host_buffers.take_in_ram(handle.nbytes)) is None:
                return
            handle.change_buffer(lease)
            yield handle


def _share_of(handle: PersistentHandle) -> str:
    return handle.share_of_ram or "state" * (handle.kind is Kind.STREAMED_STATE)


def _by_claim(handles: Sequence[PersistentHandle]) -> list[PersistentHandle]:
    """Returns them with the best claim to RAM first. Nothing moves unless that gains something.

    A weight that its checkpoint holds needs no write. Each layer gets a like share of its weights,
    so that prefetching one layer ahead keeps the disk evenly busy.
    """
    seen: Counter[int] = Counter()

    def claim(handle: PersistentHandle) -> tuple[bool, float]:
        if handle.share_of_ram is None:
            return not handle.is_in_ram, 0
        seen[handle.nbytes] += 1
        return handle.origin is not None, seen[handle.nbytes] * _GOLDEN % 1

    return sorted(handles, key=claim)
