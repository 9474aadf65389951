"""Provides host buffers: fixed places for offloaded weights, gradients and optimizer state.

A saved tensor borrows ranges of a pool for one pass. A host buffer is one piece of pinned memory
or of a file, which is written over in each step, and which the host can see as an ordinary tensor.
"""

import contextlib
import mmap
import weakref
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

from ..platform.device import Copy, CudaDevice, Stream, Transfer
from .disk import DiskStore
from .pinned import Block, PinnedMemory
from .pinned_pool import PinnedPool
from .ranges import aligned

_PATIENCE = 16  # passes for which a vacant buffer is kept, as a gradient's is between two steps


class HostBuffer:
    """Owns one place, and orders each copy to or from it after those before."""

    _lent: Callable[[], torch.UntypedStorage | None] | None = None

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes

    @property
    def is_lent(self) -> bool:
        """Returns whether the user still has a tensor from ``lend``, and may read or write it."""
        return self._lent is not None and self._lent() is not None

    def lend(self) -> torch.UntypedStorage:
        """Returns its memory, as the host sees it."""
        self.wait()
        storage = None if self._lent is None else self._lent()
        if storage is None:
            storage = self._memory()
            self._lent = weakref.ref(storage)
        return storage

    def copy(self, data: Tensor, user: Stream, writes: bool) -> Transfer:
        """Starts storing a uint8 vector that ``user`` fills, or filling one that it allocated."""
        raise NotImplementedError

    def wait(self) -> None:
        """Makes the host wait for every copy."""
        raise NotImplementedError

    def _memory(self) -> torch.UntypedStorage:
        raise NotImplementedError


class _PinnedBuffer(HostBuffer):
    def __init__(self, device: CudaDevice, streams: tuple[Stream, Stream], block: Block) -> None:
        super().__init__(block.data.nbytes)
        self._device = device
        self._write_stream, self._read_stream = streams
        self._block = block
        self._latest: Copy | None = None

    def copy(self, data: Tensor, user: Stream, writes: bool) -> Copy:
        pair = (self._block.data, data) if writes else (data, self._block.data)
        on = self._write_stream if writes else self._read_stream
        after = [self._device.fence(user)]
        if self._latest is not None:
            after.append(self._latest.end)
        self._latest = self._device.copy([pair], on, after)
        return self._latest

    def wait(self) -> None:
        if self._latest is not None:
            self._device.wait_for(self._latest.end)

    def _memory(self) -> torch.UntypedStorage:
        return self._block.data.untyped_storage()[: self.nbytes]


class _DiskBuffer(HostBuffer):
    def __init__(self, disk: DiskStore, nbytes: int) -> None:
        super().__init__(nbytes)
        self._disk = disk
        self._extent = disk.reserve(nbytes, for_good=True)
        self._latest: Transfer | None = None

    def copy(self, data: Tensor, user: Stream, writes: bool) -> Transfer:
        self.wait()
        self._latest = self._disk.mover.start(data, self._extent, user, writes)
        return self._latest

    def wait(self) -> None:
        if self._latest is not None:
            with contextlib.suppress(OSError):  # whoever started it hears of that
                self._latest.wait(None)

    def _memory(self) -> torch.UntypedStorage:
        return self._disk.mapped(self._extent, self.nbytes)


class BufferLease:
    """Holds one host buffer, which falls vacant when this dies."""

    def __init__(self, buffer: HostBuffer) -> None:
        self.buffer = buffer

    @property
    def is_in_ram(self) -> bool:
        return type(self.buffer) is _PinnedBuffer


class HostBuffers:
    """Owns a device's host buffers, which are pinned within the host budget, and else on disk.

    Pinning is slow, so a vacant buffer is kept a while for another tensor of its size.
    """

    def __init__(self, pinned: PinnedMemory | None, pool: PinnedPool | None) -> None:
        self._pinned = pinned
        self._pool = pool  # with which they share the host budget
        self._streams: tuple[Stream, Stream] | None = None
        self._let: dict[weakref.ref[BufferLease], HostBuffer] = {}
        self._ended: deque[weakref.ref[BufferLease]] = deque()
        self._vacant: dict[HostBuffer, int] = {}  # each with the pass in which it was left
        self._passes = 0
        self._reserved = 0  # of the host budget, for buffers that are yet to be made

    @property
    def host_bytes(self) -> int:
        """Returns the bytes that its buffers have in pinned memory, or will have."""
        buffers = *self._let.values(), *self._vacant
        return self._reserved + sum(b.nbytes for b in buffers if type(b) is _PinnedBuffer)

    def reserve(self, nbytes: float) -> None:
        """Keeps the pool from taking the host budget that ``nbytes`` of buffers will need."""
        if self._pinned is not None and self._pool is not None:
            missing = max(0, nbytes - (self.host_bytes - self._reserved))
            if missing > self._reserved + self.spare_bytes():
                self._pool.shrink()
            reserved = int(min(missing, self._reserved + self.spare_bytes()))
            self._pinned.claimed += reserved - self._reserved
            self._reserved = reserved

    def take_in_ram(self, nbytes: int) -> BufferLease | None:
        """Leases a pinned buffer, if the host budget has room for one."""
        buffer = self._take_vacant(_PinnedBuffer, nbytes) or self._pin(nbytes)
        return None if buffer is None else self._lease(buffer)

    def take_on_disk(self, nbytes: int, file: Callable[[], DiskStore]) -> BufferLease:
        """Leases a buffer in the ``file``, or raises OSError if that cannot hold it."""
        return self._lease(self._take_vacant(_DiskBuffer, nbytes) or _DiskBuffer(file(), nbytes))

    def _take_vacant(self, kind: type[HostBuffer], nbytes: int) -> HostBuffer | None:
        self._collect()
        for buffer in self._vacant:
            if type(buffer) is kind and buffer.nbytes == nbytes and not buffer.is_lent:
                del self._vacant[buffer]
                return buffer
        return None

    def _lease(self, buffer: HostBuffer) -> BufferLease:
        lease = BufferLease(buffer)
        self._let[weakref.ref(lease, self._ended.append)] = buffer
        return lease

    def record_pass(self) -> None:
        self._passes += 1
        self.trim(_PATIENCE)

    def trim(self, patience: int = 0, with_the_disks: bool = False) -> None:
        """Unpins the buffers that have been vacant for so many passes."""
        self._collect()
        for buffer, since in list(self._vacant.items()):
            if type(buffer) is _PinnedBuffer and self._passes - since >= patience:
                assert self._pinned is not None
                del self._vacant[buffer]
                self._pinned.claimed -= aligned(buffer.nbytes, mmap.PAGESIZE)
            elif with_the_disks:
                del self._vacant[buffer]

    def spare_bytes(self) -> int:
        return 0 if self._pool is None else max(0, self._pool.room - self._pool.size)

    def _collect(self) -> None:
        while self._ended:
            if (buffer := self._let.pop(self._ended.popleft(), None)) is not None:
                self._vacant[buffer] = self._passes

    def _pin(self, nbytes: int) -> HostBuffer | None:
        memory, claimed = self._pinned, aligned(nbytes, mmap.PAGESIZE)
        if memory is None or not memory.host_can_spare(claimed):
            return None
        if claimed > self._reserved + self.spare_bytes():
            return None
        device = memory.device
        self._streams = self._streams or (device.new_stream(), device.new_stream())
        buffer = _PinnedBuffer(device, self._streams, memory.allocate(nbytes, is_shared=True))
        from_reserve = min(claimed, self._reserved)
        memory.claimed += claimed - from_reserve
        self._reserved -= from_reserve
        return buffer
