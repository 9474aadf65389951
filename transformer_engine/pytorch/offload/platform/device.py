"""Wraps streams, clocks, pinning and memory figures, for the CPU and for CUDA."""

import contextlib
import functools
import os
import time
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ....common import system
from ....common.sizes import MIB
from ..._torch import patches, private, stream_switches
from .other_streams import OtherStreams
from .views import bytes_of, hollow

Mark = Any  # a moment on a device's clock
Stream = Any  # None on the CPU

_LEAST_WORTH_TRIMMING = 4 * MIB


class Usage(NamedTuple):
    """Holds the allocator's figures. On the CPU, only ``used`` and ``peak`` are measured."""

    used: int
    peak: int
    taken: int  # all that was ever allocated
    stranded: int = 0  # free, in blocks that are partly used and so cannot be given back
    flushes: int = 0  # how often it had to empty its cache
    failures: int = 0


class Transfer(Protocol):
    """Stands for a copy under way. It holds no tensor, so reports may keep it."""

    def wait(self, stream: Stream) -> None:
        """Orders the stream's later work after the copy. Raises OSError if the copy failed."""

    def abandon(self, stream: Stream) -> None:
        """Makes it safe to free the device memory, which this stream uses."""

    def span(self) -> tuple[Mark, Mark] | None:
        """Returns when the copy began and ended, or None if it did not succeed."""


class StoredBytes(Protocol):
    """Stands for bytes in a store, whose space is given back when this object dies."""

    def prefetch(self, target: Tensor, stream: Stream) -> Transfer:
        """Starts filling ``target``, a uint8 vector just allocated on ``stream``.

        That stream has waited for the copy that stored the bytes, if there was one.
        """


class OffloadedBytes(StoredBytes, Protocol):
    """Stands for stored bytes that were copied from the device."""

    @property
    def offloaded(self) -> Transfer: ...


class Device:
    """Implements an engine's device for the CPU, where work is done when its call returns."""

    is_accelerator = False
    shares_host_memory = True  # so a copy in the host's memory would free nothing

    def __init__(self, where: torch.device) -> None:
        self.where = where
        self._lean_size = 0  # the size of the process after the last `tidy`

    def stream(self) -> Stream:
        return None

    def mark(self, stream: Stream = None) -> Mark:
        return time.perf_counter()

    def seconds(self, start: Mark, end: Mark) -> float:
        return end - start

    def seconds_if_over(self, start: Mark, end: Mark) -> float | None:
        """Returns the time between two marks if the device has passed both, and never waits."""
        return self.seconds(start, end)

    def on(self, stream: Stream) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which ``stream`` is the current one."""
        return contextlib.nullcontext()

    def on_idle_stream(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context whose stream has no work queued, so the host can read at once."""
        return contextlib.nullcontext()

    def usage(self) -> Usage:
        used = system.resident_bytes()
        return Usage(used, max(used, system.peak_resident_bytes()), used)

    def capacity(self) -> int:
        """Returns the most that this process could have allocated, as things stand."""
        return system.resident_bytes() + system.available_bytes()

    def total_bytes(self) -> int:
        """Returns the size of the device's memory."""
        return system.total_bytes()

    def tidy(self, layer_bytes: int) -> None:
        """Gives freed memory back, but only once it adds up: the pages cost time to get again."""
        size = system.resident_bytes()
        if size > self._lean_size + max(2 * layer_bytes, _LEAST_WORTH_TRIMMING):
            system.return_freed_memory()
            self._lean_size = system.resident_bytes()
        self._lean_size = min(self._lean_size, size)

    def empty_cache(self) -> None:
        """Gives back the allocator's free blocks. This waits for the device."""

    def seconds_per_byte(self, offload_speed: float, prefetch_speed: float) -> float:
        """Returns the time lost per offloaded byte: I/O takes a core, and each pass new pages."""
        return 1 / offload_speed + 1 / prefetch_speed + 2 * system.seconds_per_new_byte()

    def allocate(self, nbytes: int, stream: Stream) -> Tensor:
        """Returns an unfilled vector of ``nbytes`` bytes that belongs to ``stream``."""
        return torch.empty(nbytes, dtype=torch.uint8, device=self.where)

    def record_use(self, tensor: Tensor, stream: Stream) -> None:
        """Keeps the memory, once it is freed, from being reused before the stream is done."""

    def follow(self, stream: Stream) -> None:
        """Makes the current stream wait for all that has been queued on this one."""

    def hand_over(self, tensor: Tensor, filled_on: Stream) -> None:
        """Lets the current stream read a tensor that another may have allocated and filled."""

    def hand_back(self, storage: torch.UntypedStorage, reader: Stream) -> None:
        """Lets another stream read a storage that the current one has allocated and filled."""

    def all_work(self, stream: Stream) -> Stream:
        """Returns a stream that follows this one and the program's. See Note [Other streams]."""
        return stream

    def join(self, stream: Stream) -> None:
        """Makes the stream wait for all that the program has queued on any other."""

    def record_filled(self, stream: Stream) -> None:
        """Has each stream that the program switches to wait for this one's work so far."""

    def lend(self, storage: torch.UntypedStorage) -> None:
        """Lets any stream that the program switches to use memory that it did not allocate."""

    def open(self) -> None:
        """Begins to follow the program's streams."""

    def close(self) -> None:
        """Stops following them."""

    def wait_for(self, mark: Mark) -> None:
        """Makes the host wait until the device has got that far."""

    def synchronize(self) -> None:
        """Makes the host wait for every stream."""

    def random_state(self) -> Tensor:
        return torch.get_rng_state()

    def set_random_state(self, state: Tensor) -> None:
        torch.set_rng_state(state)


class Lane:
    """Numbers one owner's copies on one stream, since a wait for one covers all before it."""

    def __init__(self) -> None:
        self.copies = 0
        self.awaited: dict[int, int] = {}  # by each stream's id, the latest that it has waited for


class Copy(NamedTuple):
    """Implements ``Transfer`` for copies that were queued on a side stream."""

    start: Mark
    end: Mark
    lane: Lane | None
    number: int  # in the lane, from 1

    def is_awaited_by(self, stream: Stream) -> bool:
        return self.lane is not None and self.lane.awaited.get(stream.stream_id, 0) >= self.number

    def wait(self, stream: Stream) -> None:
        """Makes the stream, not the host, wait."""
        self.end.wait(stream)
        if self.lane is not None:
            self.lane.awaited[stream.stream_id] = self.number

    def abandon(self, stream: Stream) -> None:
        self.wait(stream)  # the memory is about to go back to this stream's allocator

    def span(self) -> tuple[Mark, Mark]:
        return self.start, self.end


class CudaDevice(Device):
    """Implements the device for one GPU, where work is queued on streams and timed by events."""

    is_accelerator = True

    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        self._index = where.index
        self._streams: dict[int, Stream] = {}
        self._fences: dict[int, Mark] = {}  # one for each stream
        properties = torch.cuda.get_device_properties(where)
        self.shares_host_memory = bool(getattr(properties, "is_integrated", False))
        self._others = OtherStreams(self)

    def stream(self) -> Stream:
        """Returns the current stream, always as the same object, so that ``is`` compares them."""
        try:
            return self._streams[private.cuda_stream_key(self._index)]
        except KeyError:
            stream = torch.cuda.current_stream(self.where)
            self._streams[private.cuda_stream_key(self._index)] = stream
            return stream

    def new_stream(self) -> Stream:
        return torch.cuda.Stream(self.where)

    def mark(self, stream: Stream = None) -> Mark:
        event = private.cuda_event(True)  # with timing
        event.record(self.stream() if stream is None else stream)
        return event

    def fence(self, stream: Stream) -> Mark:
        """Returns a cheap, untimed mark. Wait for it at once, since the next call moves it."""
        event = self._fences.get(stream.stream_id)
        if event is None:
            event = self._fences[stream.stream_id] = private.cuda_event()
        event.record(stream)
        return event

    def sleep_until_done(self, stream: Stream) -> None:
        """Blocks this thread until the stream is idle. An ordinary wait would keep a core busy."""
        event = private.cuda_event(False, True)  # with no timing, and blocking
        event.record(stream)
        event.synchronize()

    def seconds(self, start: Mark, end: Mark) -> float:
        start.synchronize()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def seconds_if_over(self, start: Mark, end: Mark) -> float | None:
        return start.elapsed_time(end) / 1e3 if end.query() and start.query() else None

    def copy(
        self,
        pairs: Iterable[tuple[Tensor, Tensor]],
        on: Stream,
        after: Iterable[Mark],
        lane: Lane | None = None,
    ) -> Copy:
        """Queues ``target.copy_(source)`` for each pair."""
        index, new_event = self._index, private.cuda_event
        if private.cuda_device() != index:  # which setting a stream would change
            with torch.cuda.device(index):
                return self.copy(pairs, on, after, lane)
        for event in after:
            event.wait(on)
        start, end, present = new_event(True), new_event(True), self.stream()
        start.record(on)
        try:
            private.cuda_set_stream(on.stream_id, index, on.device_type)
            for target, source in pairs:
                target.copy_(source, True)  # without blocking
        finally:
            private.cuda_set_stream(present.stream_id, index, on.device_type)
        end.record(on)
        if lane is None:
            return Copy(start, end, None, 0)
        lane.copies += 1
        return tuple.__new__(Copy, (start, end, lane, lane.copies))

    def on(self, stream: Stream) -> contextlib.AbstractContextManager[Any]:
        is_current = stream is self.stream()
        return contextlib.nullcontext() if is_current else stream_switches.unheard(stream)

    def on_idle_stream(self) -> contextlib.AbstractContextManager[Any]:
        return self.on(self._idle_stream)

    @functools.cached_property
    def _idle_stream(self) -> Stream:
        return self.new_stream()

    def usage(self) -> Usage:
        # The flat dict takes 8 times as long.
        stats = torch.cuda.memory_stats_as_nested_dict(self._index)
        allocated = stats["allocated_bytes"]["all"]
        return Usage(
            allocated["current"],
            allocated["peak"],
            allocated["allocated"],
            stats["inactive_split_bytes"]["all"]["current"],
            stats["num_alloc_retries"],
            stats["num_ooms"],
        )

    def capacity(self) -> int:
        free, total = torch.cuda.mem_get_info(self._index)
        if self.shares_host_memory and torch.version.hip is None:
            free = system.available_bytes()  # NVIDIA's driver counts cached files as used
        stats = torch.cuda.memory_stats_as_nested_dict(self._index)
        allowed = total
        # Not every allocator has a fraction.
        with contextlib.suppress(AttributeError, RuntimeError):
            allowed = int(total * torch.cuda.get_per_process_memory_fraction(self._index))
        return min(allowed, free + stats["reserved_bytes"]["all"]["current"])

    def total_bytes(self) -> int:
        return torch.cuda.mem_get_info(self._index)[1]

    def tidy(self, layer_bytes: int) -> None:
        pass

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def seconds_per_byte(self, offload_speed: float, prefetch_speed: float) -> float:
        return 0.0

    def allocate(self, nbytes: int, stream: Stream) -> Tensor:
        if stream is self.stream():
            return hollow(torch.uint8, self.where).new_empty(nbytes)
        # What is free there may be a result that the current stream has yet to read.
        stream.wait_stream(self.stream())
        with self.on(stream):
            return super().allocate(nbytes, stream)

    def record_use(self, tensor: Tensor, stream: Stream) -> None:
        tensor.record_stream(stream)

    def follow(self, stream: Stream) -> None:
        if (current := self.stream()) is not stream:
            current.wait_stream(stream)

    def hand_over(self, tensor: Tensor, filled_on: Stream) -> None:
        if (current := self.stream()) is not filled_on:
            current.wait_stream(filled_on)
            tensor.record_stream(current)

    def hand_back(self, storage: torch.UntypedStorage, reader: Stream) -> None:
        if (current := self.stream()) is not reader:
            with self.on(reader):
                self.hand_over(bytes_of(storage), current)

    def all_work(self, stream: Stream) -> Stream:
        return self._others.all_work(stream)

    def join(self, stream: Stream) -> None:
        if (others := self._others.all_work(stream)) is not stream:
            self.fence(others).wait(stream)

    def record_filled(self, stream: Stream) -> None:
        self._others.record_filled(stream)

    def lend(self, storage: torch.UntypedStorage) -> None:
        self._others.lend(storage)

    def is_capturing(self) -> bool:
        return is_capturing_a_graph()

    def open(self) -> None:
        stream_switches.watch(self._others)

    def close(self) -> None:
        patches.release(self._others)

    def wait_for(self, mark: Mark) -> None:
        mark.synchronize()

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.where)

    def random_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.where)

    def set_random_state(self, state: Tensor) -> None:
        torch.cuda.set_rng_state(state, self.where)

    @functools.cached_property
    def numa_node(self) -> int | None:
        return system.numa_node(torch.cuda.get_device_properties(self.where))

    def pin(self, storage: torch.UntypedStorage) -> "Pin | None":
        """Pins host memory where it is. Torch's own allocator would round up to a power of two."""
        was_pinned = storage.data_ptr() in _pinned
        _pinned[storage.data_ptr()] = storage
        with torch.cuda.device(self.where):
            status = torch.cuda.cudart().cudaHostRegister(storage.data_ptr(), storage.nbytes(), 0)
            if int(status) == 0:  # the status is truthy even on success
                return Pin(storage, self.where)
            if not was_pinned:
                del _pinned[storage.data_ptr()]
            with contextlib.suppress(RuntimeError):  # the next kernel raises it: let that be ours
                torch.ones(1, device=self.where)
        return None


# Pinned storages by address. If pinning or unpinning is interrupted, one leaks and stays safe.
_pinned: dict[int, torch.UntypedStorage] = {}


class Pin:
    """Keeps host memory alive and pinned for as long as it lives."""

    def __init__(self, storage: torch.UntypedStorage, where: torch.device) -> None:
        self.nbytes = storage.nbytes()
        weakref.finalize(self, _unpin, storage.data_ptr(), where, os.getpid()).atexit = False


def _unpin(address: int, where: torch.device, owner: int) -> None:
    if os.getpid() == owner:  # a forked child cannot use CUDA
        torch.cuda.synchronize(where)
        torch.cuda.cudart().cudaHostUnregister(address)
    del _pinned[address]


def device_for(where: torch.device) -> Device | None:
    """Returns the ``Device`` for ``where``, or None if nothing can be offloaded from it."""
    if where.type == "cuda":
        index = torch.cuda.current_device() if where.index is None else where.index
        return CudaDevice(torch.device("cuda", index))
    return Device(where) if where.type == "cpu" else None


def is_capturing_a_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def may_expand_segments() -> bool:
    """Returns whether the allocator's option ``expandable_segments`` is still to be turned on."""
    names = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"
    options = ",".join(os.environ.get(name, "") for name in names).replace(" ", "")
    return "expandable_segments:True" not in options and "cudaMallocAsync" not in options


def has_gpu() -> bool:
    return torch.cuda.is_available()
