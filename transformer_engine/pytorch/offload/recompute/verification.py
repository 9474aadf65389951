"""The proof that a step gives its forward's bits, and what it costs."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ..._torch import dispatch
from ..platform.device import Mark
from ..platform.settings import SMALLEST_MOVED
from ..tensors.resources import DeviceResources
from ..tensors.trace import Activity
from .checksums import checksum
from .tape import TapeStep, Value


class Verifier:
    """Runs each of one layer's steps a second time, straight away. ``LayerReplays`` owns it.

    It takes a checksum of every value that a step makes or reads, and a last one when the layer
    ends. A step passes if each of its own is the last of that value. That catches what no version
    counter does: a kernel that does not repeat itself, and one that writes through a raw pointer.
    """

    def __init__(self, resources: DeviceResources) -> None:
        self._resources = resources
        # When each step began, had run, and had been checked, or None if it did not get so far.
        self._marks: dict[TapeStep, tuple[Mark, Mark, Mark] | None] = {}
        self._checksums: defaultdict[Value, list[tuple[TapeStep, Tensor]]] = defaultdict(list)

    def run(self, step: TapeStep, sources: Sequence[Tensor | None]) -> None:
        """Runs ``step`` again. It fails if there is no memory for that.

        For a step that works in place, ``sources`` begins with a copy of what it overwrote.
        """
        self._marks[step] = None
        with self._resources.trace.during(Activity.SETUP), suppress(torch.OutOfMemoryError):
            self._run(step, sources)

    def _run(self, step: TapeStep, sources: Sequence[Tensor | None]) -> None:
        device = self._resources.device
        for read, source in zip(step.reads, sources):
            if source is None or read is None or read.value is None or read.is_weight:
                continue
            if read.value.nbytes >= SMALLEST_MOVED:
                self._checksums[read.value].append((step, checksum(source.untyped_storage())))
        start = device.mark()
        # Forward copies small sources. Over a plain layer's many operators, that adds up.
        for read in step.reads if step.operator else ():
            if read is not None and read.value is None and read.tensor is not None:
                read.tensor.clone()
        results = dispatch.as_kernels(step.computation.run, sources)
        if results is not None and step.operator == "grouped_mm":
            results[0].clone()  # as long as forward takes to zero what lies past the last group
        end = device.mark()
        if results is None:
            return
        step.computation.evidence(sources, results)
        checked = device.mark()
        for index, value in step.products.items():
            self._checksums[value].append((step, checksum(results[index].untyped_storage())))
        self._marks[step] = start, end, checked

    def verdicts(self) -> dict[str, float | None]:
        """Waits for the device, and returns the seconds each step adds, or None if it failed."""
        device = self._resources.device
        failed: set[TapeStep] = set()
        if self._checksums:
            device.synchronize()  # the steps may have been on several streams
        for value, taken in self._checksums.items():
            storage = None if value.is_overwritten else value.storage()
            is_there = storage is not None and storage.nbytes() == value.nbytes
            last = checksum(storage) if storage is not None and is_there else taken[-1][1]
            failed.update(step for step, found in taken if not torch.equal(found, last))
        return {step.name: None if step in failed else self._seconds(step) for step in self._marks}

    def _seconds(self, step: TapeStep) -> float | None:
        if (marks := self._marks[step]) is None:
            return None
        start, end, checked = marks
        seconds = self._resources.device.seconds
        # The evidence is gathered in forward too.
        return seconds(start, end) * (step.fused_share or 1.0) + 2 * seconds(end, checked)
