"""Allocates pinned host memory, and counts it against the host budget."""

import weakref
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from ....common import system
from ....common.sizes import Share, format_bytes
from ..platform import terminal
from ..platform.device import CudaDevice, Pin
from ..platform.notices import Notices, Topic
from .ranges import Allowance


class Block(NamedTuple):
    data: Tensor  # uint8
    pin: Pin | None  # None if it is pageable


def pageable_block(nbytes: int, is_shared: bool = False) -> Block:
    pages = system.shared_pages(nbytes) if is_shared else system.own_pages(nbytes)
    with torch.inference_mode(False):
        return Block(torch.frombuffer(pages, dtype=torch.uint8), None)


class PinnedMemory:
    """Owns the host budget. The pool, the disk's buffers and the host buffers pin through it.

    A budget in bytes is taken at its word. A share is of the memory that is free at first. It then
    shrinks if others take memory, so that half of what it was to leave free always stays so.
    """

    def __init__(self, device: CudaDevice, notices: Notices) -> None:
        self.device, self._notices = device, notices
        self.claimed = 0  # the part of the budget that host buffers have taken
        self._pins: dict[weakref.ref[Pin], int] = {}
        self._ended: deque[weakref.ref[Pin]] = deque()
        self._pinned_bytes = 0
        self._asked_for: int | Share = -1
        self._limit = 0
        self._allowance: Allowance | None = None

    def change_budget(self, budget: int | Share) -> bool:
        """Sets the host budget, and returns whether it differs from the one in force."""
        if (type(budget), budget) == (type(self._asked_for), self._asked_for):
            return False
        self._asked_for, self._limit, self._allowance = budget, int(budget), None
        if isinstance(budget, Share):
            self._take_a_share()
        return True

    def _take_a_share(self) -> None:
        assert isinstance(self._asked_for, Share)
        self._ranks, free = system.ranks_on_host(), system.available_bytes()
        share = system.pinnable_bytes(self._asked_for)
        self._limit = self.pinned_bytes + share
        self._allowance = Allowance(free, (free - share) // 2)
        self._allowance.nbytes += self.pinned_bytes

    @property
    def budget(self) -> int:
        """Returns what is left of the host budget for the pool and the disk's buffers."""
        if self._allowance is None:
            return self._limit - self.claimed
        return min(self._limit, self._allowance.nbytes) - self.claimed

    @property
    def follows_the_host(self) -> bool:
        """Returns whether the budget goes by the memory that is free."""
        return self._allowance is not None

    @property
    def pinned_bytes(self) -> int:
        while self._ended:
            self._pinned_bytes -= self._pins.pop(self._ended.popleft(), 0)
        return self._pinned_bytes

    def host_can_spare(self, nbytes: int) -> bool:
        """Returns whether ``nbytes`` more may be pinned. Checking may change the budget."""
        if self._allowance is None:
            return True
        if system.ranks_on_host() != self._ranks:  # a trainer has since started the others
            self._take_a_share()
        self._allowance.update(system.available_bytes(), self.pinned_bytes)
        return self.pinned_bytes + nbytes <= self._allowance.nbytes

    def record_freed(self, nbytes: int) -> None:
        """Lets pinned copies have the RAM that their weights have just given up."""
        if self._allowance is not None:
            self._limit += nbytes
            self._allowance.nbytes += nbytes

    def allocate(self, nbytes: int, pin: bool = True, is_shared: bool = False) -> Block:
        """Returns whole pages near the GPU, which stay pageable if they cannot be pinned.

        A forked child can read them only if they are shared, which makes them slower to get.
        """
        data = pageable_block(nbytes, is_shared).data
        if self.device.numa_node is not None:
            system.prefer_node(data.data_ptr(), nbytes, self.device.numa_node)
        pinned = self.device.pin(data.untyped_storage()) if pin else None
        if pinned is not None:
            ref, total = weakref.ref(pinned, self._ended.append), self._pinned_bytes + pinned.nbytes
            self._pins[ref], self._pinned_bytes = pinned.nbytes, total
            terminal.record_pinned(self.pinned_bytes, self.claimed)
        elif pin:
            self._notices.warn(
                Topic.PINNING_FAILED,
                f"Could not pin {format_bytes(nbytes)} of host memory, so offloading falls back to "
                f"pageable memory, which is several times slower. {system.pinning_advice()}",
            )
        return Block(data, pinned)
