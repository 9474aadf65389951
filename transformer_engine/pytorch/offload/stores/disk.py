"""Stores bytes in a spill file, with background threads doing the I/O."""

import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from ....common.sizes import format_bytes
from ..platform.device import CudaDevice, Device, Mark, Stream
from .disk_space import DiskSpace
from .pinned import Block
from .ranges import Range, Ranges
from .spill_file import SpillFile

WORKERS = 2
_Piece = tuple[Tensor, int]  # bytes, and their place in the file
_Times = tuple[Mark, Mark]  # when a transfer began and ended


class Mover:
    """Moves CPU tensors straight to and from the file."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def move(self, file: SpillFile, pieces: Iterator[_Piece], writes: bool, ready: Mark) -> _Times:
        start = self._device.mark()
        for data, offset in pieces:
            (file.write if writes else file.read)(data, offset)
        return start, self._device.mark()


class StagedMover(Mover):
    """Moves GPU tensors through a staging buffer for each worker."""

    _device: CudaDevice

    def __init__(self, device: CudaDevice, buffers: Sequence[Block]) -> None:
        super().__init__(device)
        self._lanes: queue.SimpleQueue[tuple[Block, Stream]] = queue.SimpleQueue()
        for buffer in buffers:
            self._lanes.put((buffer, device.new_stream()))

    def move(self, file: SpillFile, pieces: Iterator[_Piece], writes: bool, ready: Mark) -> _Times:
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


class DiskStore:
    """Implements ``Store`` with a file, and owns that and the worker threads of one process."""

    def __init__(self, device: Device, disk: DiskSpace, mover: Mover) -> None:
        self._device, self._disk, self._mover = device, disk, mover
        # The file is kept between steps, since overwriting is several times faster than growing.
        self._file = SpillFile(disk.directory)
        self._space = Ranges()
        self._appended: list[_Extent] = []
        self._workers = ThreadPoolExecutor(WORKERS, thread_name_prefix="te-offload")
        self._process = os.getpid()

    @property
    def size(self) -> int:
        return self._space.size

    def put(self, source: Tensor, stream: Stream) -> "DiskBytes":
        extent = self._extent(len(source))
        return DiskBytes(self, extent, self.start(source, extent, stream, writes=True))

    def append(self, nbytes: int) -> _Extent:
        """Reserves ``nbytes`` for good. They are contiguous if no extent is ever given back."""
        extent = self._extent(nbytes)
        self._appended.append(extent)
        return extent

    def _extent(self, nbytes: int) -> _Extent:
        if shortfall := self._space.shortfall(nbytes):
            self._disk.grow(self._file, shortfall)
            self._space.grow(shortfall)
        return _Extent(self._space, nbytes)

    def mapped(self, extent: _Extent, nbytes: int) -> torch.UntypedStorage:
        """Maps an ``extent`` that was appended and written into memory."""
        return self._file.mapped(extent.ranges[0][0], nbytes)

    def start(self, data: Tensor, extent: _Extent, stream: Stream, writes: bool) -> DiskTransfer:
        size, place = format_bytes(len(data)), f"the offload file in {self._disk.directory}"
        what = f"write {size} to {place}" if writes else f"read {size} back from {place}"
        if os.getpid() != self._process:
            raise OSError(f"Could not {what}: it belongs to the process that forked this one.")
        file, mover, ready = self._file, self._mover, self._device.mark(stream)
        transfer = DiskTransfer(
            lambda: mover.move(file, _pieces(data, extent.ranges), writes, ready), what
        )
        self._workers.submit(transfer.run)
        return transfer


def _pieces(data: Tensor, ranges: Sequence[Range]) -> Iterator[_Piece]:
    done = 0
    for start, end in ranges:
        yield data[done : done + end - start], start
        done += end - start


class DiskBytes:
    """Implements ``StoredBytes`` for an extent of the file."""

    def __init__(self, store: DiskStore, extent: _Extent, offloaded: DiskTransfer) -> None:
        self._store, self._extent, self.offloaded = store, extent, offloaded

    def prefetch(self, target: Tensor, stream: Stream) -> DiskTransfer:
        return self._store.start(target, self._extent, stream, writes=False)
