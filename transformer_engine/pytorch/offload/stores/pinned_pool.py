"""Implements the pool of pinned memory that offloaded tensors go to first."""

import weakref
from bisect import bisect_right
from collections import deque
from operator import itemgetter
from typing import Any

from torch import Tensor

from ....common.sizes import MIB
from ..platform.device import Copy, CudaDevice, Lane, Mark, Stream
from .pinned import Block, PinnedMemory
from .ranges import ALIGNMENT, Range, Ranges, aligned

_GROWTH_SHARE = 128  # grow by at least this fraction of the pool, so that blocks stay few
_WORTH_TRIMMING = 0.1  # of the pool
_MOST_KNOWN_PIECES = 4096
_REGRET = 8  # how many times longer it waits to shrink, each time that it has had to grow again
_Pieces = tuple[list[Tensor], list[int]]  # where some bytes lie in the pool, and how many in each


class PinnedPool:
    """Owns the blocks of pinned memory for saved tensors, and a copy stream for each direction.

    It grows to the most that a step needs, and shrinks only when it is told to ``trim``.
    """

    def __init__(self, device: CudaDevice, memory: PinnedMemory) -> None:
        self.reserved = 0.0  # of the host budget, for the disk's buffers
        self._device, self._memory = device, memory
        self._offload_stream = self._own_stream = device.new_stream()
        self._prefetch_stream = device.new_stream()
        self._ranges = Ranges()
        self._blocks: list[tuple[int, Block]] = []  # each with its start in the pool
        self._reads: dict[weakref.ref[PooledBytes], tuple[int, Mark]] = {}  # the latest, numbered
        self._ended: deque[weakref.ref[PooledBytes]] = deque()  # those whose space has come back
        self._known_pieces: dict[tuple[Any, ...], _Pieces] = {}  # steps repeat their requests
        self._offloads, self._prefetches = Lane(), Lane()
        self._reaches: deque[int] = deque(maxlen=1)  # how much the latest steps have used
        self._has_shrunk = False  # since it last grew
        self._is_too_large = False  # for a budget that has been lowered

    @property
    def room(self) -> int:
        """Returns the size that it may grow to."""
        return int(max(0, self._memory.budget - self.reserved)) // ALIGNMENT * ALIGNMENT

    @property
    def size(self) -> int:
        return self._ranges.size

    def put(self, source: Tensor, stream: Stream, on: Stream | None) -> "PooledBytes | None":
        """Starts offloading ``source`` if it fits. ``on`` is the user's copy stream, if any."""
        if (on := self._own_stream if on is None else on) is not self._offload_stream:
            if on.device != self._device.where:
                raise ValueError(
                    f"offload_stream is on {on.device}, but the tensors are on "
                    f"{self._device.where}. Make the stream on that device."
                )
            on.wait_stream(self._offload_stream)  # space is reused in the order of the copies
            self._offload_stream = on
        nbytes = source.nbytes
        if not self._make_room(nbytes):
            return None
        stored = PooledBytes()
        stored.pool = self
        stored.pieces = on_host, sizes = self._pieces(nbytes, *self._ranges.lend(nbytes, stored))
        after = [self._device.fence(stream), *self._take_last_read()]
        pairs = zip(on_host, (source,) if len(sizes) == 1 else source.split_with_sizes(sizes))
        stored.offloaded = self._device.copy(pairs, self._offload_stream, after, self._offloads)
        return stored

    def prefetch(self, stored: "PooledBytes", target: Tensor, stream: Stream) -> Copy:
        on_host, sizes = stored.pieces
        pairs = zip((target,) if len(sizes) == 1 else target.split_with_sizes(sizes), on_host)
        # The target's memory may have had another use that the stream has not finished.
        after = [self._device.fence(stream)]
        copy = self._device.copy(pairs, self._prefetch_stream, after, self._prefetches)
        self._reads[weakref.ref(stored, self._ended.append)] = copy.number, copy.end
        return copy

    def trim(self) -> None:
        """Unpins the blocks that the latest steps have not used.

        Pinning is slow, so lengths that vary must soon stop it from shrinking.
        """
        self._reaches.append(self._ranges.take_reach())
        if len(self._reaches) == self._reaches.maxlen:
            self._shrink_to(max(self._reaches), _WORTH_TRIMMING)

    def shrink(self) -> None:
        """Unpins all the blocks past those that are in use at this moment."""
        self._ranges.take_reach()
        self._shrink_to(self._ranges.take_reach(), 0)
        self._is_too_large = self.size > self.room

    def _shrink_to(self, reach: int, least_share: float) -> None:
        kept = [(start, block) for start, block in self._blocks if start < reach]
        size = kept[-1][0] + kept[-1][1].data.nbytes if kept else 0
        if size < (1 - least_share) * self.size:
            self._known_pieces.clear()
            self._ranges.shrink_to(size)
            self._blocks, self._has_shrunk = kept, True  # unpinning waits for any copies

    def _take_last_read(self) -> list[Mark]:
        """Returns the end of the last prefetch from freed space, which follows all the others."""
        if not self._ended:
            return []
        reads = [self._reads.pop(self._ended.popleft()) for _ in range(len(self._ended))]
        return [max(reads, key=itemgetter(0))[1]]

    def _make_room(self, nbytes: int) -> bool:
        if self._is_too_large:
            self.shrink()
        shortfall = self._ranges.shortfall(nbytes)
        if shortfall == 0 or self._is_too_large:
            return not self._is_too_large
        can_spare = self._memory.host_can_spare(shortfall)
        allowed = self.room - self.size
        if shortfall > allowed or not can_spare:
            return False
        growth = min(allowed, aligned(max(shortfall, self.size // _GROWTH_SHARE), MIB // 4))
        if self._has_shrunk:
            patience = _REGRET * (self._reaches.maxlen or 1)
            self._reaches, self._has_shrunk = deque(self._reaches, maxlen=patience), False
        # An interrupt may have left blocks past the end.
        in_use = [(start, block) for start, block in self._blocks if start < self.size]
        self._blocks = [*in_use, (self.size, self._memory.allocate(growth))]
        self._ranges.grow(growth)
        return True

    def _pieces(self, nbytes: int, *ranges: Range) -> _Pieces:
        """Cuts ``nbytes`` of ``ranges`` at the ends of blocks, since no copy may straddle two."""
        key = nbytes, *ranges
        if (pieces := self._known_pieces.get(key)) is not None:
            return pieces
        if len(self._known_pieces) >= _MOST_KNOWN_PIECES:
            self._known_pieces.clear()
        on_host = []
        for start, end in ranges:
            while start < end and nbytes:
                index = bisect_right(self._blocks, start, key=itemgetter(0)) - 1
                block_start, block = self._blocks[index]
                offset = start - block_start
                length = min(end - start, nbytes, block.data.nbytes - offset)
                on_host.append(block.data[offset : offset + length])
                start, nbytes = start + length, nbytes - length
        return self._known_pieces.setdefault(key, (on_host, [len(piece) for piece in on_host]))


class PooledBytes:
    """Implements ``StoredBytes`` for the pool, whose ``put`` fills in the fields."""

    pool: PinnedPool
    pieces: _Pieces
    offloaded: Copy

    def prefetch(self, target: Tensor, stream: Stream) -> Copy:
        return self.pool.prefetch(self, target, stream)
