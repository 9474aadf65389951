"""Stores bytes in a spill file, with background threads doing the I/O."""

import os
import queue
import resource
import shutil
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from ....common import system
from ....common.sizes import GIB, format_bytes
from ..platform.device import CudaDevice, Device, Mark, Stream
from .pinned import Block
from .ranges import Allowance, Ranges
from .spill_file import SpillFile

WORKERS = 2
_RESERVED_SHARE = 0.1  # of the space that was free at first
_LEAST_RESERVE = GIB  # or half of that space, if that is less
_MOST_RESERVE = 16 * GIB
_Piece = tuple[Tensor, int]  # bytes, and their place in the file
_Times = tuple[Mark, Mark]  # when a transfer began and ended


class DiskSpace:
    """Limits the size of one device's spill files, since a full disk would stop other programs."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._sizes: weakref.WeakKeyDictionary[SpillFile, int] = weakref.WeakKeyDictionary()
        free = self._free_bytes()
        least = min(_LEAST_RESERVE, free // 2)
        reserve = min(max(least, int(_RESERVED_SHARE * free)), _MOST_RESERVE)
        self._allowance = Allowance(free, reserve)

    def room(self, ranks: int = 1) -> int:
        """Returns how much the files may hold together, if ``ranks`` share the free space."""
        limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
        taken = sum(self._sizes.values())
        allowed = taken + max(0, self._allowed_bytes() - taken) // ranks
        return allowed if limit == resource.RLIM_INFINITY else min(allowed, limit)

    def grow(self, file: SpillFile, nbytes: int) -> None:
        """Lets ``file`` grow by ``nbytes``, or raises OSError."""
        taken = sum(self._sizes.values())
        if taken + nbytes > self._allowed_bytes():
            raise OSError(
                f"The disk of {self.directory} has no room for more than the {format_bytes(taken)} "
                f"that is offloaded there, beside {format_bytes(self._allowance.reserve)} that is "
                "left for other programs."
            )
        self._sizes[file] = self._sizes.get(file, 0) + nbytes

    def _allowed_bytes(self) -> int:
        written = sum(file.written_bytes() for file in self._sizes)
        self._allowance.update(self._free_bytes(), written)
        return max(0, self._allowance.nbytes)

    def _free_bytes(self) -> int:
        try:
            free = shutil.disk_usage(self.directory).free
        except OSError:  # it has been removed
            return 0
        return min(free, system.available_bytes()) if system.is_in_memory(self.directory) else free


class Mover:
    """Copies to and from a file: directly from the CPU, and through staging buffers from a GPU."""

    def __init__(self, device: Device, buffers: Sequence[Block] = ()) -> None:
        self._device = device
        self._lanes: queue.SimpleQueue[tuple[Block, Stream]] = queue.SimpleQueue()
        for buffer in buffers:  # one for each worker
            assert isinstance(device, CudaDevice)
            self._lanes.put((buffer, device.new_stream()))

    def move(self, file: SpillFile, pieces: Iterator[_Piece], writes: bool, ready: Mark) -> _Times:
        if not isinstance(self._device, CudaDevice):
            start = self._device.mark()
            for data, offset in pieces:
                (file.write if writes else file.read)(data, offset)
            return start, self._device.mark()
        # A new thread starts on GPU 0, where nearly any call makes a context of hundreds of MB.
        torch.accelerator.set_device_index(self._device.where)
        buffer, stream = lane = self._lanes.get()
        try:
            stream.wait_event(ready)
            start = self._device.mark(stream)
            for data, offset in pieces:
                for part in data.split(len(buffer.data)):
                    staged = buffer.data[: len(part)]
                    if writes:
                        self._device.copy([(staged, part)], stream, []).end.synchronize()
                        file.write(staged, offset)
                    else:
                        file.read(staged, offset)
                        self._device.copy([(part, staged)], stream, []).end.synchronize()
                    offset += len(part)
            return start, self._device.mark(stream)
        finally:
            self._lanes.put(lane)


class DiskTransfer:
    """Implements ``Transfer`` for a job that a worker thread does by calling ``run``."""

    def __init__(self, job: Callable[[], _Times], what: str) -> None:
        self._jobs = [job]
        self._what = what
        self._process = os.getpid()
        self._outcome: _Times | str | Exception = "it never ran"
        # A future's lock is handled in Python, so Ctrl-C could leave it held. This one is bare.
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        """Runs the job, and drops it and its tensor before anyone hears that it is done."""
        try:
            self._outcome = self._jobs.pop()()
        except OSError as error:  # as text, because its traceback would hold the tensor
            self._outcome = error.strerror or str(error)
        except Exception as error:
            self._outcome = error
        finally:
            self._running.release()

    def _finished(self) -> _Times | str:
        if os.getpid() != self._process:  # the threads did not come along
            return "it belongs to the process that forked this one"
        with self._running:
            if isinstance(self._outcome, Exception):
                raise self._outcome
            return self._outcome

    def wait(self, stream: Stream) -> None:
        """Blocks the host, since a device cannot wait for a thread. That orders every stream."""
        if isinstance(outcome := self._finished(), str):
            raise OSError(f"Could not {self._what}: {outcome}.")

    def abandon(self, stream: Stream) -> None:
        """Does nothing, since the job holds the memory and the file range until it is done."""

    def span(self) -> _Times | None:
        outcome = self._finished()
        return None if isinstance(outcome, str) else outcome


class _Extent:
    """Holds ranges of the file, which are given back once no stored bytes or job refer to it."""

    def __init__(self, space: Ranges, nbytes: int) -> None:
        self.ranges = space.lend(nbytes, self)

    def pieces(self, data: Tensor) -> Iterator[_Piece]:
        for start, end in self.ranges:
            yield data[: end - start], start
            data = data[end - start :]


class DiskStore:
    """Implements ``Store`` with a file, and owns that and the worker threads of one process."""

    def __init__(self, device: Device, disk: DiskSpace, mover: Mover) -> None:
        self._device, self._disk, self._mover = device, disk, mover
        # The file is kept between steps, since overwriting is several times faster than growing.
        self._file = SpillFile(disk.directory)
        self.space = Ranges()
        self._permanent: list[_Extent] = []
        self._workers = ThreadPoolExecutor(WORKERS, thread_name_prefix="te-offload")
        self._process = os.getpid()

    def put(self, source: Tensor, stream: Stream) -> "DiskBytes":
        extent = self.reserve(len(source))
        return DiskBytes(self, extent, self.start(source, extent, stream, writes=True))

    def reserve(self, nbytes: int, for_good: bool = False) -> _Extent:
        """Returns an extent of ``nbytes``, which is contiguous if all were taken ``for_good``."""
        if shortfall := self.space.shortfall(nbytes):
            self._disk.grow(self._file, shortfall)
            self.space.grow(shortfall)
        extent = _Extent(self.space, nbytes)
        if for_good:
            self._permanent.append(extent)
        return extent

    def mapped(self, extent: _Extent, nbytes: int) -> torch.UntypedStorage:
        """Maps an ``extent`` that was reserved for good, and written, into memory."""
        return self._file.mapped(extent.ranges[0][0], nbytes)

    def start(self, data: Tensor, extent: _Extent, stream: Stream, writes: bool) -> DiskTransfer:
        size, place = format_bytes(len(data)), f"the offload file in {self._disk.directory}"
        what = f"write {size} to {place}" if writes else f"read {size} back from {place}"
        if os.getpid() != self._process:
            raise OSError(f"Could not {what}: it belongs to the process that forked this one.")
        file, mover, ready = self._file, self._mover, self._device.mark(stream)
        transfer = DiskTransfer(lambda: mover.move(file, extent.pieces(data), writes, ready), what)
        self._workers.submit(transfer.run)
        return transfer


class DiskBytes:
    """Implements ``StoredBytes`` for an extent of the file."""

    def __init__(self, store: DiskStore, extent: _Extent, offloaded: DiskTransfer) -> None:
        self._store, self._extent, self.offloaded = store, extent, offloaded

    def prefetch(self, target: Tensor, stream: Stream) -> DiskTransfer:
        return self._store.start(target, self._extent, stream, writes=False)
