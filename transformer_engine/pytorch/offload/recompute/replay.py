"""Recomputes a dropped tensor in backward."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import dispatch
from ..._torch.transforms import unobserved
from ..platform.device import Stream
from ..platform.views import View, is_emptied
from ..tensors.checksums import checksum, too_late
from ..tensors.handle import Handle
from ..tensors.packed import Packed, PackedActivation, PackedSource
from ..tensors.resources import DeviceResources
from ..tensors.trace import Activity
from .tape import Computation


class Replay:
    """One step with its sources, which it owns.

    The handles of its products keep it alive, and call ``run`` when backward needs one of them. So
    does each later replay that reads one of its results. It runs on the stream of whichever node
    asks. A result that nobody saved stays with it until its last reader has run.
    """

    def __init__(
        self,
        resources: DeviceResources,
        computation: Computation,
        sources: list[Packed | None],
        handles: Mapping[int, Handle],
    ) -> None:
        self._resources = resources
        self._computation = computation
        self._sources = sources
        self._handles = [(index, handle.charge) for index, handle in handles.items()]
        self._readers: dict[int, int] = {}  # the number of readers of each unsaved result
        # Each such result, with the stream that computed it and the readers that have yet to run.
        self._waiting: dict[int, tuple[Tensor, Stream, int]] = {}
        self._held: list[HeldSource] = []

    def record_held(self, held: "HeldSource") -> None:
        """Counts this replay as a reader of ``held``, if that is one of its sources."""
        if any(getattr(source, "handle", None) is held.handle for source in self._sources):
            held.readers += 1
            self._held.append(held)

    def unsaved_result(self, index: int, view: View) -> "Intermediate":
        self._readers[index] = self._readers.get(index, 0) + 1
        return Intermediate(self, index, view)

    @unobserved
    def run(self) -> None:
        """Runs the replays that its sources need, and then this one."""
        with self._resources.trace.during(Activity.REPLAY):
            dispatch.as_kernels(self._run_chain)
        self._resources.checks.submit()

    def _run_chain(self) -> None:
        """Runs the chain of replays from a stack, since it may be too long for recursion."""
        stream = self._resources.device.stream()
        pending = [self]
        while pending:
            if (needed := pending[-1]._first_needed()) is not None:
                pending.append(needed)
            else:
                pending.pop()._run_alone(stream)

    def _first_needed(self) -> "Replay | None":
        for source in self._sources:
            if type(source) is Intermediate:
                if source.result not in source.replay._waiting:
                    return source.replay
            elif type(source) is PackedSource or type(source) is PackedActivation:
                replay = source.handle.replay_needed()
                if isinstance(replay, Replay):
                    return replay
        return None

    def _run_alone(self, stream: Stream) -> None:
        computation = self._computation
        try:
            sources = self._load_sources(stream)
            results = computation.run(sources)
            if results is None:
                raise RuntimeError("it gave another layout than in forward")
        except RuntimeError as error:
            if type(error) is not RuntimeError:  # such as running out of memory
                raise
            raise RuntimeError(
                f"Could not recompute {computation.name}: {str(error).rstrip('.')}. If the model "
                "runs without offloading, pass recompute=False."
            ) from error
        for index, expected in computation.checksums.items():
            found = checksum(results[index].untyped_storage())
            self._resources.checks.compare(too_late(computation.name), expected, found)
        for held in self._held:
            held.record_read()
        for index, readers in self._readers.items():
            self._waiting[index] = results[index], stream, readers
        for index, reference in self._handles:
            if (handle := reference()) is not None:
                handle.refill(computation.layouts[index][0], results[index])

    def _load_sources(self, stream: Stream) -> list[Tensor | None]:
        sources = [None if source is None else source.load() for source in self._sources]
        device = self._resources.device
        for source, tensor in zip(self._sources, sources):
            if type(source) is Intermediate:
                source.record_read()
            elif tensor is not None:
                if is_emptied(tensor):
                    raise RuntimeError("the storage of one of its inputs has been freed")
                if tensor.is_cuda:  # the user knows only of the stream that forward read it on
                    device.record_use(tensor, stream)
        first = self._sources[0] if self._computation.is_in_place else None
        if type(first) is Intermediate and (shared := first.replay._waiting.get(first.result)):
            sources[0] = first.view.on(shared[0].untyped_storage().clone())
        return sources


class HeldSource:
    """A source that nobody saved, which is evicted after its last reader.

    That lets a layer be recomputed from its input in no more memory than the layer alone takes.
    """

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.readers = 0
        self._reads = 0

    def record_read(self) -> None:
        self._reads += 1
        if self._reads % self.readers == 0 and self.handle.stored is not None:
            self.handle.evict()


class Intermediate(NamedTuple):
    """A source that nobody saved, which another replay makes on the way."""

    replay: Replay
    result: int
    view: View

    def load(self) -> Tensor:
        replay = self.replay
        tensor, stream, _ = replay._waiting[self.result]
        replay._resources.device.hand_over(tensor, stream)
        if self.view == replay._computation.layouts[self.result][0]:
            return tensor
        return self.view.on(tensor.untyped_storage())

    def record_read(self) -> None:
        """Frees the result after its last reader."""
        tensor, stream, readers = self.replay._waiting.pop(self.result, (None, None, 0))
        if tensor is not None and readers > 1:
            self.replay._waiting[self.result] = tensor, stream, readers - 1


class Blank(NamedTuple):
    """A source that its step fills without reading."""

    view: View
    device: torch.device

    def load(self) -> Tensor:
        view = self.view
        return torch.empty_strided(view.shape, view.stride, dtype=view.dtype, device=self.device)
