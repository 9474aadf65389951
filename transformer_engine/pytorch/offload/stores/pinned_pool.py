"""The pool of pinned memory that offloaded tensors go to first."""

import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from ....common.sizes import MIB
from ..platform.device import Copy, CudaDevice, Lane, Mark, Stream
from .pinned import Block, PinnedMemory
from .ranges import ALIGNMENT, Range, Ranges, aligned

_GROWTH_SHARE = 64  # grow by at least this fraction of the pool, so that blocks stay few
_WORTH_TRIMMING = 0.1  # of the pool
_MOST_KNOWN_PIECES = 4096
_REGRET = 8  # how many times longer it waits to shrink, each time that it has had to grow again


class PinnedPool:
    """A ``Store`` in pinned memory. It owns the pool's blocks, and a stream for each direction.

    It grows to the most that a step needs, and shrinks only when it is told to ``trim``.
    """

    def __init__(
        self, device: CudaDevice, memory: PinnedMemory, reserved: int, offload_stream: Stream | None
    ) -> None:
        if offload_stream is not None and offload_stream.device != device.where:
            raise ValueError(
                f"offload_stream is on {offload_stream.device}, but the tensors are on "
                f"{device.where}. Make the stream on that device."
            )
        self._device, self._memory, self._reserved = device, memory, reserved
        self._offload_stream = device.new_stream() if offload_stream is None else offload_stream
        self._prefetch_stream = device.new_stream()
        self._ranges = Ranges()
        self._blocks: list[tuple[int, Block]] = []  # each with its start in the pool
        self._reads: dict[weakref.ref[PooledBytes], tuple[int, Mark]] = {}  # the latest, numbered
        self._ended: deque[weakref.ref[PooledBytes]] = deque()  # those whose space has come back
        self._known_pieces: dict[tuple[Any, ...], Pieces] = {}  # steps repeat their requests
        self._offloads, self._prefetches = Lane(), Lane()
        self._reaches: deque[int] = deque(maxlen=1)  # how much the latest steps have used
        self._has_shrunk = False  # since it last grew

    @property
    def room(self) -> int:
        """The size that it may grow to."""
        return max(0, self._memory.budget - self._reserved) // ALIGNMENT * ALIGNMENT

    @property
    def size(self) -> int:
        return self._ranges.size

    def put(self, source: Tensor, stream: Stream) -> "PooledBytes | None":
        if not self._make_room(source.nbytes):
            return None
        return PooledBytes(self, source, stream)

    def offload(self, owner: object, source: Tensor, stream: Stream) -> tuple["Pieces", Copy]:
        nbytes = source.nbytes
        pieces = self._pieces(nbytes, *self._ranges.lend(nbytes, owner))
        after = [self._device.fence(stream), *self._take_last_read()]
        pairs = zip(pieces.on_host, pieces.of(source))
        return pieces, self._device.copy(pairs, self._offload_stream, after, self._offloads)

    def prefetch(self, stored: "PooledBytes", target: Tensor, stream: Stream) -> Copy:
        pairs = zip(stored.pieces.of(target), stored.pieces.on_host)
        # The target's memory may have had another use that the stream has not finished.
        after = [self._device.fence(stream)]
        copy = self._device.copy(pairs, self._prefetch_stream, after, self._prefetches)
        self._reads[weakref.ref(stored, self._ended.append)] = copy.number, copy.end
        return copy

    def trim(self) -> None:
        """After a step: unpins the blocks that the latest steps have not used.

        Pinning is slow, so lengths that vary must soon stop it from shrinking.
        """
        self._reaches.append(self._ranges.take_reach())
        reach = max(self._reaches)
        kept = [(start, block) for start, block in self._blocks if start < reach]
        size = kept[-1][0] + kept[-1][1].data.nbytes if kept else 0
        is_sure = len(self._reaches) == self._reaches.maxlen
        if is_sure and size < (1 - _WORTH_TRIMMING) * self.size:
            self._known_pieces.clear()
            self._ranges.shrink_to(size)
            self._blocks, self._has_shrunk = kept, True  # unpinning waits for any copies

    def _take_last_read(self) -> list[Mark]:
        """Fetches share a stream, so waiting for the latest is waiting for all."""
        if not self._ended:
            return []
        reads = [self._reads.pop(self._ended.popleft()) for _ in range(len(self._ended))]
        return [max(reads, key=itemgetter(0))[1]]

    def _make_room(self, nbytes: int) -> bool:
        shortfall = self._ranges.shortfall(nbytes)
        if shortfall == 0:
            return True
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

    def _pieces(self, nbytes: int, *ranges: Range) -> "Pieces":
        key = nbytes, *ranges
        pieces = self._known_pieces.get(key)
        if pieces is None:
            if len(self._known_pieces) >= _MOST_KNOWN_PIECES:
                self._known_pieces.clear()
            on_host = list(self._slices(nbytes, ranges))
            pieces = self._known_pieces[key] = Pieces(on_host, [len(each) for each in on_host])
        return pieces

    def _slices(self, nbytes: int, ranges: Sequence[Range]) -> Iterator[Tensor]:
        for start, end in ranges:
            while start < end and nbytes:
                index = bisect_right(self._blocks, start, key=itemgetter(0)) - 1
                block_start, block = self._blocks[index]
                offset = start - block_start
                length = min(end - start, nbytes, block.data.nbytes - offset)
                yield block.data[offset : offset + length]
                start, nbytes = start + length, nbytes - length


class Pieces(NamedTuple):
    """Where some bytes lie in the pool. No copy may straddle two pinned blocks."""

    on_host: list[Tensor]
    sizes: list[int]

    def of(self, data: Tensor) -> Sequence[Tensor]:
        """The same cuts in a vector on the device."""
        return (data,) if len(self.sizes) == 1 else data.split_with_sizes(self.sizes)


class PooledBytes:
    """``StoredBytes`` in the pool."""

    def __init__(self, store: PinnedPool, source: Tensor, stream: Stream) -> None:
        self._store = store
        self.pieces, self.offloaded = store.offload(self, source, stream)

    def prefetch(self, target: Tensor, stream: Stream) -> Copy:
        return self._store.prefetch(self, target, stream)
