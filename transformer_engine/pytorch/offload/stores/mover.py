"""Copies between the device and files, with several requests in flight on background threads."""

import ctypes
import functools
import itertools
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from ....common import system
from ....common.sizes import format_bytes
from ..platform.device import CudaDevice, Device, Mark, Stream
from .disk_meter import DiskMeter
from .files import UnbufferedFile
from .pinned import Block
from .ranges import ALIGNMENT, Range, aligned

WORKERS = 8  # so that the drive has several requests while the others wait for the link


class FileExtent:
    """The ranges of a file that hold one tensor, which stay its own for as long as this lives."""

    def __init__(self, file: UnbufferedFile, ranges: Sequence[Range] = ()) -> None:
        self.file, self.ranges = file, ranges


class _Piece(NamedTuple):
    """The part of a tensor that one request moves."""

    start: int  # in the tensor
    nbytes: int
    offset: int  # in the file


_Record = Callable[[Stream, Mark, Mark], None]  # takes when a piece began and ended on a stream


class DiskTransfer:
    """Implements ``Transfer`` for a list of moves, each of which a worker does in ``run_one``."""

    def __init__(
        self, device: Device, moves: Sequence[Callable[[_Record], None]], what: str
    ) -> None:
        self.failure: str | Exception | None = None  # after which the other moves are skipped
        self._device, self._what = device, what
        self._moves = deque(moves)
        self._left = itertools.count(len(moves) - 1, -1)
        self._start: Mark = None
        self._ends: dict[Stream, Mark] = {}  # the latest last
        self._recording = threading.Lock()  # for those two, which are read once all moves are done
        self._process = os.getpid()
        # A future's lock is handled in Python, so Ctrl-C could leave it held. This one is bare.
        self._running = threading.Lock()
        self._running.acquire()

    def run_one(self) -> None:
        """Does a move if any is left, and drops its tensor before anyone hears that it is done."""
        try:
            move = self._moves.popleft()
        except IndexError:
            return
        try:
            if self.failure is None:
                move(self._record)
        except OSError as error:  # as text, because its traceback would hold the tensor
            self.failure = error.strerror or str(error)
        except Exception as error:
            self.failure = error
        finally:
            del move
            if next(self._left) == 0:
                self._running.release()

    def _record(self, stream: Stream, start: Mark, end: Mark) -> None:
        """Notes a move's times. Its worker still has the stream, so no later move's are lost."""
        with self._recording:
            self._start = self._start or start
            self._ends.pop(stream, None)
            self._ends[stream] = end

    def _finish(self) -> str | None:
        """Waits for the moves, and returns why they failed, if they did."""
        if os.getpid() != self._process:  # the threads did not come along
            return "it belongs to the process that forked this one"
        with self._running:
            if isinstance(self.failure, Exception):
                raise self.failure
            return self.failure

    def wait(self, stream: Stream) -> None:
        """Blocks the host, since a device cannot wait for a thread. That orders every stream."""
        if (failure := self._finish()) is not None:
            raise OSError(f"Could not {self._what}: {failure}.")
        for end in self._ends.values():
            self._device.wait_for(end)

    def abandon(self, stream: Stream) -> None:
        """Does nothing, since the moves hold the memory and the extent until they are done."""

    def span(self) -> tuple[Mark, Mark] | None:
        return None if self._finish() else (self._start, [*self._ends.values()][-1])


class Mover:
    """Owns the worker threads of one process, and a staging buffer for each.

    The buffers have the alignment that unbuffered I/O needs, and beside a GPU they are pinned.
    """

    def __init__(self, device: Device, buffers: Sequence[Block], meter: DiskMeter) -> None:
        self._device, self._meter = device, meter
        self._piece_bytes = len(buffers[0].data)
        self._staging: queue.SimpleQueue[tuple[Block, Stream]] = queue.SimpleQueue()
        for buffer in buffers:
            stream = device.new_stream() if isinstance(device, CudaDevice) else None
            self._staging.put((buffer, stream))
        self._workers = ThreadPoolExecutor(len(buffers), thread_name_prefix="te-offload")
        self._process = os.getpid()

    def start(self, data: Tensor, extent: FileExtent, stream: Stream, writes: bool) -> DiskTransfer:
        """Starts writing a uint8 vector that ``stream`` fills, or filling one that it allocated."""
        size, title = format_bytes(len(data)), extent.file.title
        what = f"write {size} to {title}" if writes else f"read {size} back from {title}"
        if os.getpid() != self._process:
            raise OSError(f"Could not {what}: it belongs to the process that forked this one.")
        if not (writes or self._device.is_accelerator):  # getting its pages takes most of the time
            system.prefer_huge_pages(data.data_ptr(), len(data))
        move = functools.partial(self._move, data, extent, writes, self._device.mark(stream))
        moves = [functools.partial(move, piece) for piece in self._pieces(extent, len(data))]
        transfer = DiskTransfer(self._device, moves, what)
        count = len(moves)
        del move, moves
        try:
            for _ in range(count):
                self._workers.submit(transfer.run_one)
        except BaseException:  # nobody will know of it, so it must not land after a later one
            transfer.failure = "it was interrupted"
            for _ in range(count):
                transfer.run_one()
            transfer.span()
            raise
        self._meter.record(len(data), writes)
        return transfer

    def _pieces(self, extent: FileExtent, nbytes: int) -> Iterator[_Piece]:
        done = 0
        for offset, end in extent.ranges:
            while offset < end and done < nbytes:
                size = min(self._piece_bytes - offset % ALIGNMENT, end - offset, nbytes - done)
                yield _Piece(done, size, offset)
                done, offset = done + size, offset + size

    def _move(
        self,
        data: Tensor,
        extent: FileExtent,
        writes: bool,
        ready: Mark,
        piece: _Piece,
        record: _Record,
    ) -> None:
        if self._device.is_accelerator:
            # A new thread starts on GPU 0, where nearly any call makes a context of hundreds of MB.
            torch.accelerator.set_device_index(self._device.where)
        buffer, stream = staging = self._staging.get()
        try:
            skew = piece.offset % ALIGNMENT  # a checkpoint's tensors begin anywhere
            used = skew + piece.nbytes
            pages = _memory_of(buffer.data)[: aligned(used)]
            part, staged = data.narrow(0, piece.start, piece.nbytes), buffer.data[skew:used]
            start = self._device.mark(stream)
            if writes:
                self._copy(staged, part, stream, ready)
                extent.file.write(pages, piece.offset)
            else:
                extent.file.read(pages, piece.offset - skew, used)
                self._copy(part, staged, stream, ready)
            record(stream, start, self._device.mark(stream))
        finally:
            self._staging.put(staging)

    def _copy(self, target: Tensor, source: Tensor, stream: Stream, ready: Mark) -> None:
        if isinstance(self._device, CudaDevice):
            self._device.copy([(target, source)], stream, [ready])
            self._device.sleep_until_done(stream)
        else:  # torch's own copy would start a team of threads for each worker
            ctypes.memmove(target.data_ptr(), source.data_ptr(), len(source))


def _memory_of(data: Tensor) -> memoryview:
    """Returns the bytes of ``data`` without ``numpy()``, which needs NumPy and bars resizing."""
    return memoryview((ctypes.c_char * len(data)).from_address(data.data_ptr()))
