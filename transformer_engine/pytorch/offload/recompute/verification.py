"""The proof that a step gives its forward's bits, and what it costs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch import dispatch
from ..opaque.call import CannotRepeat
from ..opaque.guard import OperatorGuard
from ..platform.device import Mark
from ..platform.views import has_plain_storage
from ..tensors.checksums import checksum
from ..tensors.resources import DeviceResources
from ..tensors.trace import Activity
from .tape import TapeStep, Value

_Bytes = tuple[Value, int, int]  # a value, and a range of it


class SecondRun(NamedTuple):
    """A second run that has taken the place of the first, of which only checksums are left."""

    marks: list[Mark]
    checksums: dict[int, Tensor]  # by the index of the result


class Verifier:
    """Follows the values of one layer's steps, and may run each twice. ``LayerReplays`` owns it.

    It takes a checksum of every value that a step makes or reads, and a last one when the layer
    ends. A step passes if each of its own is the last of that value. That catches what no version
    counter does: a kernel that does not repeat itself, and one that writes through a raw pointer.
    """

    def __init__(self, resources: DeviceResources) -> None:
        self._resources = resources
        # When each trial began, had checked its sources, had run, and had checked its results.
        self._marks: dict[TapeStep, list[Mark]] = {}
        self._checksums: defaultdict[_Bytes, list[tuple[TapeStep, Tensor]]] = defaultdict(list)

    def follow(self, step: TapeStep, sources: Sequence[Tensor | None]) -> None:
        """Takes the checksums of a step that has just run."""
        self._add_sources(step, [None, *sources[1:]] if step.computation.is_in_place else sources)
        for value in step.products.values():
            self._add(step, (value, 0, value.nbytes), value.storage())

    def run(self, step: TapeStep, sources: Sequence[Tensor | None]) -> None:
        """Runs ``step`` again. It fails if there is no memory for that.

        For a step that works in place, ``sources`` begins with a copy of what it overwrote.
        """
        device, marks = self._resources.device, self._marks.setdefault(step, [])
        with self._resources.trace.during(Activity.SETUP), suppress(torch.OutOfMemoryError):
            device.join(step.stream)  # a checksum also reads what the step did not
            marks.append(device.mark())
            self._add_sources(step, sources)
            marks.append(device.mark())
            if (results := _run_again(step, sources)) is not None:
                marks.append(device.mark())
                for index, value in step.products.items():
                    self._add(step, (value, 0, value.nbytes), results[index].untyped_storage())
                marks.append(device.mark())
        device.record_filled(step.stream)

    def run_instead(self, results: list[Any], again: Callable[[], Sequence[Any]]) -> SecondRun:
        """Replaces ``results``, which nobody else has yet, with those of a second run.

        That serves a step as large as a layer, whose two runs would not fit side by side.
        """
        device = self._resources.device
        with self._resources.trace.during(Activity.SETUP):
            checksums = {
                index: checksum(result.untyped_storage())
                for index, result in enumerate(results)
                if isinstance(result, Tensor) and has_plain_storage(result)
            }
            results.clear()
            start = device.mark()
            results += again()
            return SecondRun([start, start, device.mark()], checksums)

    def take(self, step: TapeStep, sources: Sequence[Tensor | None], trial: SecondRun) -> None:
        """Counts the outcome of ``run_instead`` as the trial of ``step``."""
        with self._resources.trace.during(Activity.SETUP):
            for index, value in step.products.items():
                self._checksums[value, 0, value.nbytes].append((step, trial.checksums[index]))
                self._add(step, (value, 0, value.nbytes), value.storage())
            self._marks[step] = [*trial.marks, self._resources.device.mark()]
            self._add_sources(step, sources)

    def _add_sources(self, step: TapeStep, sources: Sequence[Tensor | None]) -> None:
        for read, source in zip(step.reads, sources):
            if source is not None and read is not None and (value := read.value) and source.numel():
                span = read.view.byte_range() if value.maker is None else (0, value.nbytes)
                self._add(step, (value, *span), source.untyped_storage())

    def _add(self, step: TapeStep, key: _Bytes, storage: torch.UntypedStorage | None) -> None:
        assert storage is not None
        self._checksums[key].append((step, checksum(storage, *key[1:])))

    def failures(self) -> set[TapeStep]:
        """Waits for the device, and returns the steps that a replay would not repeat."""
        failed = {step for step, marks in self._marks.items() if len(marks) < 4}
        if self._checksums:
            self._resources.device.synchronize()  # the steps may have been on several streams
        for (value, *span), taken in self._checksums.items():
            storage = None if value.is_overwritten else value.storage()
            is_there = storage is not None and storage.nbytes() == value.nbytes
            last = checksum(storage, *span) if storage is not None and is_there else taken[-1][1]
            failed.update(step for step, found in taken if not torch.equal(found, last))
        return failed

    def verdicts(
        self, failed: set[TapeStep], is_saved: Callable[[Value], object]
    ) -> dict[str, float | None]:
        """Returns the seconds that each step which ran twice adds, or None if it ``failed``."""
        return {
            step.name: None if step in failed else self._seconds(step, is_saved)
            for step in self._marks
        }

    def _seconds(self, step: TapeStep, is_saved: Callable[[Value], object]) -> float:
        device, marks = self._resources.device, self._marks[step]
        sources, run, results = map(device.seconds, marks, marks[1:])
        if step.fused_share is not None:
            return run * step.fused_share
        # A saved result is checked when it is dropped, and when it is made again.
        checks = 2 * results if any(map(is_saved, step.products.values())) else 0
        return run + checks + (0 if device.is_accelerator else 2 * (sources + results))


def _run_again(step: TapeStep, sources: Sequence[Tensor | None]) -> dict[int, Tensor] | None:
    # Forward copies small sources. Over a plain layer's many operators, that adds up.
    for read in step.reads if step.operator else ():
        if read is not None and read.value is None and read.tensor is not None:
            read.tensor.clone()
    if step.is_custom:  # a collective inside it would wait for ranks that may not replay it
        with suppress(CannotRepeat), OperatorGuard():
            return dispatch.as_kernels(step.computation.run, sources)
        return None
    results = dispatch.as_kernels(step.computation.run, sources)
    if results is not None and step.operator == "grouped_mm":
        results[0].clone()  # as long as forward takes to zero what lies past the last group
    return results
