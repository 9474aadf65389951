"""Which of a finished layer's steps can be replayed, and what each would free and need."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from ....common.sizes import KIB
from ..._torch import tensor_state
from ..plan.records import ReplayRecord, TensorRecord
from ..platform.settings import SMALLEST_MOVED
from ..tensors.handle import Handle, State
from ..tensors.log import LayerState, Records, SavedStorage
from .tape import Read, Step, Tape, Value

_NEGLIGIBLE = 4 * KIB  # a scale or a count, which the planner need not hear of
Saved = tuple[SavedStorage, Handle]


class Chosen(NamedTuple):
    """A step that is to be replayed."""

    place: int  # on the tape
    step: Step
    frees: dict[int, Saved]  # by their place among its results
    need: range  # the positions at which backward may run it
    is_last: bool  # no other chosen step reads its results


class ReplayChooser:
    """Sets a layer's tape against what the layer saved. It changes no handle and no record.

    ``LayerReplays`` makes it when the layer ends, since until then a source may change in place.
    It has the steps described for the planner, and asks which of the policy's choice still work.
    """

    def __init__(
        self, tape: Tape, layer: LayerState, records: Records, small_saves: Container[int]
    ) -> None:
        self._small_saves = small_saves  # the ids of the storages that are saved without a record
        self._steps = tape.steps
        self._layer = layer
        self._records = records  # the whole pass's
        self._saved: dict[Value, Saved | None] = {}

    def saved_as(self, value: Value) -> Saved | None:
        """The record and the handle, if it is an activation that this layer saved."""
        if value in self._saved:
            return self._saved[value]
        storage = None if value.is_overwritten else value.storage()
        known = None if storage is None else self._records.find(storage)
        if known is not None:
            saved, handle = known
            is_ours = saved.is_saved and saved.saved_first >= self._layer.first_position
            if not (is_ours and handle.aliases and saved.version == value.version):
                known = None
        self._saved[value] = known
        return known

    # For the planner

    def describe(
        self, verified: Mapping[str, float | None]
    ) -> tuple[list[ReplayRecord], dict[Value, TensorRecord]]:
        """Records of the steps that passed their trials, and of their sources that nobody saved."""
        places = self._usable(lambda step: verified.get(step.name) is not None, _is_unchanged)
        unsaved: dict[Value, TensorRecord] = {}
        sources = {place: self._source_names(self._steps[place], unsaved) for place in places}
        records = []
        from_weights: set[int | None] = set()
        for place in places:
            step = self._steps[place]
            kinds = [
                read.is_weight or read.value.maker in from_weights
                for read in step.reads
                if read and read.value
            ]
            if kinds and all(kinds):
                from_weights.add(place)
            products = [saved.name for saved, _ in self._frees(step).values()]
            products += [
                unsaved[value].name for value in step.products.values() if value in unsaved
            ]
            seconds = verified[step.name] or 0.0
            flags = step.operator, place in from_weights
            records.append(
                ReplayRecord(step.name, tuple(products), sources[place], seconds, *flags)
            )
        return records, unsaved

    def _source_names(self, step: Step, unsaved: dict[Value, TensorRecord]) -> tuple[str, ...]:
        names = []
        for index, read in enumerate(step.reads):
            value = None if read is None or read.is_weight else read.value
            if read is None or value is None or value.nbytes < _NEGLIGIBLE:
                names.append("")
            elif known := self.saved_as(value):
                names.append(known[0].name)
            elif self._is_held_anyway(value):
                names.append("")
            else:
                if value not in unsaved:
                    unsaved[value] = TensorRecord(
                        source_name(step, index),
                        value.nbytes,
                        saved=False,
                        can_be_held=_is_unchanged(read),
                        can_leave=value.nbytes >= SMALLEST_MOVED,
                    )
                names.append(unsaved[value].name)
        return tuple(names)

    def _is_held_anyway(self, value: Value) -> bool:
        """Whether it is small and saved, or an earlier layer has it."""
        storage = value.storage()
        if value.nbytes < SMALLEST_MOVED:
            return id(storage) in self._small_saves
        known = None if storage is None or value.is_local else self._records.find(storage)
        return known is not None and known[1].replay is None

    # For backward

    def choose(self, names: Mapping[str, object], failed: set[str]) -> list[Chosen]:
        """Those of these steps that free something, with the others that they need, last first."""
        failed = set(failed)
        while True:
            places = self._usable(lambda step: step.name not in failed, _is_held_unchanged)
            chosen = self._with_needs(places, names)
            late = {
                each.step.name
                for each in chosen
                if each.step.expires_at is not None and each.need[-1] > each.step.expires_at
            }
            if not late:
                return chosen
            failed.update(late)

    def _with_needs(self, places: Sequence[int], names: Mapping[str, object]) -> list[Chosen]:
        chosen = []
        read_at: dict[Value, tuple[int, int]] = {}  # by the chosen steps so far
        for place in reversed(places):
            step = self._steps[place]
            frees = self._frees(step) if step.name in names else {}
            spans = [(saved.first, saved.last) for saved, _ in frees.values()]
            is_last = True
            for index, value in step.products.items():
                if value in read_at and (index in frees or not self.saved_as(value)):
                    spans.append(read_at[value])
                    is_last = False
            if not spans:
                continue
            first, last = spans[0] if len(spans) == 1 else _covering(spans)
            chosen.append(Chosen(place, step, frees, range(first, last + 1), is_last))
            for read in step.reads:
                if read is not None and read.value is not None and read.tensor is None:
                    earlier = read_at.get(read.value)
                    read_at[read.value] = (
                        (first, last) if earlier is None else _covering([earlier, (first, last)])
                    )
        return chosen

    # Shared

    def _usable(
        self, is_trusted: Callable[[Step], bool], can_be_held: Callable[[Read], bool]
    ) -> list[int]:
        """The places of the steps whose every source can be had."""
        usable: dict[int | None, int] = {}
        for place, step in enumerate(self._steps):
            if step.is_void or not is_trusted(step):
                continue
            for read in step.reads:
                if read is None or read.value is None or self.saved_as(read.value):
                    continue
                if not ((read.tensor is None and read.value.maker in usable) or can_be_held(read)):
                    break
            else:
                usable[place] = place
        return list(usable.values())

    def _frees(self, step: Step) -> dict[int, Saved]:
        """The results that were saved whole, and that are free to go."""
        found = {}
        for index, value in step.products.items():
            if known := self.saved_as(value):
                handle = known[1]
                is_free = not (handle.stays_because or handle.stored)
                if is_free and handle.state is State.RESIDENT and handle.is_whole:
                    found[index] = known
        return found


def source_name(step: Step, index: int) -> str:
    return f"{step.name}.input_{index}"


def _covering(spans: Sequence[tuple[int, int]]) -> tuple[int, int]:
    firsts, lasts = zip(*spans)
    return min(firsts), max(lasts)


def _is_unchanged(read: Read) -> bool:
    """Whether a later pass, which held this source, would find it as the step did."""
    assert read.value is not None
    return not read.value.is_overwritten if read.tensor is None else _is_held_unchanged(read)


def _is_held_unchanged(read: Read) -> bool:
    tensor, value = read.tensor, read.value
    return (
        tensor is not None
        and value is not None
        and not value.is_overwritten
        and tensor_state.version(tensor) == value.version
        and tensor.untyped_storage() is value.storage()
    )
