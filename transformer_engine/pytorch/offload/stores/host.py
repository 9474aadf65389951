"""The pool of pinned memory that offloaded tensors go to first."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence

from torch import Tensor

from ..device import Copy, CudaDevice, Mark, Stream
from ..sizes import MIB
from .pinned import Block, PinnedMemory
from .ranges import ALIGNMENT, Range, Ranges, aligned

_GROWTH_SHARE = 64  # grow by at least this fraction of the pool, so that blocks stay few


class HostStore:
    """Grows to the most that a step needs, and keeps that: pinning is too slow to repeat."""

    def __init__(
        self, device: CudaDevice, memory: PinnedMemory, reserved: int, send_stream: Stream | None
    ) -> None:
        self._device, self._memory, self._reserved = device, memory, reserved
        self._send_stream = device.new_stream() if send_stream is None else send_stream
        self._fetch_stream = device.new_stream()
        self._ranges = Ranges()
        self._blocks: list[Block] = []
        self._starts: list[int] = []
        self._last_reads: deque[tuple[int, Mark]] = deque()  # of space that was given back
        self._fetches = 0

    @property
    def size(self) -> int:
        return self._ranges.size

    def put(self, source: Tensor, stream: Stream) -> "HostParcel | None":
        if not self._make_room(len(source)):
            return None
        ranges = self._ranges.take(len(source))
        after = [self._device.mark(stream), *self._take_last_read()]
        sent = self._device.copy(self._pieces(ranges, source), self._send_stream, after)
        return HostParcel(self, ranges, sent)

    def fetch(self, parcel: "HostParcel", target: Tensor, stream: Stream) -> Copy:
        pairs = ((piece, host) for host, piece in self._pieces(parcel.ranges, target))
        # The target's memory may have had another use that the stream has not finished.
        after = [parcel.sent.end, self._device.mark(stream)]
        copy = self._device.copy(pairs, self._fetch_stream, after)
        self._fetches += 1
        parcel.last_read = self._fetches, copy.end
        return copy

    def forget(self, parcel: "HostParcel") -> None:
        if parcel.last_read is not None:
            self._last_reads.append(parcel.last_read)
        self._ranges.give_back(parcel.ranges)

    def _take_last_read(self) -> list[Mark]:
        """Fetches share a stream, so waiting for the latest is waiting for all."""
        reads = [self._last_reads.popleft() for _ in range(len(self._last_reads))]
        return [max(reads, key=lambda read: read[0])[1]] if reads else []

    def _make_room(self, nbytes: int) -> bool:
        shortfall = self._ranges.shortfall(nbytes)
        if shortfall == 0:
            return True
        allowed = (self._memory.budget - self._reserved - self.size) // ALIGNMENT * ALIGNMENT
        if shortfall > allowed:
            return False
        growth = min(allowed, aligned(max(shortfall, self.size // _GROWTH_SHARE), MIB // 4))
        self._blocks.append(self._memory.allocate(growth))
        self._starts.append(self.size)
        self._ranges.grow(growth)
        return True

    def _pieces(self, ranges: Sequence[Range], data: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs host memory with slices of ``data``. No copy may straddle two pinned blocks."""
        done = 0
        for start, end in ranges:
            while start < end and done < len(data):
                index = bisect_right(self._starts, start) - 1
                offset = start - self._starts[index]
                host = self._blocks[index].data[
                    offset : offset + min(end - start, len(data) - done)
                ]
                yield host, data[done : done + len(host)]
                start, done = start + len(host), done + len(host)


class HostParcel:
    def __init__(self, store: HostStore, ranges: list[Range], sent: Copy) -> None:
        self._store, self.ranges, self.sent = store, ranges, sent
        self.last_read: tuple[int, Mark] | None = None

    def fetch(self, target: Tensor, stream: Stream) -> Copy:
        return self._store.fetch(self, target, stream)

    def __del__(self) -> None:
        self._store.forget(self)
