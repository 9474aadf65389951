"""Finds which of a finished layer's steps can be replayed, and what each would free and need."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from ....common.sizes import KIB
from ..._torch import tensor_state
from ..plan.records import ReplayRecord, TensorRecord
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import has_other_data
from ..tensors.handle import Handle, State
from ..tensors.log import LayerState, Records, SavedStorage
from .tape import Read, Tape, TapeStep, Value

_NEGLIGIBLE = 4 * KIB  # a scale or a count, which the planner need not hear of
Saved = tuple[SavedStorage, Handle]


class Chosen(NamedTuple):
    """A step that is to be replayed."""

    place: int  # its index on the tape
    step: TapeStep
    frees: dict[int, Saved]  # the saved results that it lets go, by their index
    need: range  # the positions at which backward may run it


class ReplayChooser:
    """Compares a layer's tape with what the layer saved. It changes no handle and no record.

    ``LayerReplays`` makes it when the layer ends, since until then a source may change in place.
    It has the steps described for the planner, and asks which of the policy's choice still work.
    """

    def __init__(
        self, tape: Tape, layer: LayerState, records: Records, small_saves: Container[int]
    ) -> None:
        self._small_saves = small_saves  # the ids of the storages that are saved without a record
        self._steps = tape.steps
        self._layer = layer
        self._records = records  # those of the whole pass
        self._saved: dict[Value, Saved | None] = {}

    def saved_as(self, value: Value) -> Saved | None:
        """Returns the record and handle of ``value``, if this layer saved it for good."""
        if value in self._saved:
            return self._saved[value]
        if (known := None if value.is_overwritten else self._find(value)) is not None:
            saved, handle = known
            is_ours = saved.is_saved and saved.saved_first >= self._layer.first_position
            if not (is_ours and handle.saves and saved.version == value.version) or (
                value.is_local and handle.is_reachable
            ):
                known = None
        self._saved[value] = known
        return known

    def _find(self, value: Value) -> Saved | None:
        storage = value.storage()
        return None if storage is None else self._records.find(storage)

    def describe(
        self, verified: Mapping[str, float | None]
    ) -> tuple[list[ReplayRecord], dict[Value, TensorRecord]]:
        """Returns the planner's records of the verified steps, and of their unsaved sources."""
        places = self._usable(lambda step: verified.get(step.name) is not None, may_hold_more=True)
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
            products += [unsaved[made].name for made in step.products.values() if made in unsaved]
            seconds = verified[step.name] or 0.0
            flags = step.operator, place in from_weights
            record = ReplayRecord(step.name, tuple(products), sources[place], seconds, *flags)
            records.append(record)
        return records, unsaved

    def _source_names(self, step: TapeStep, unsaved: dict[Value, TensorRecord]) -> tuple[str, ...]:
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
        """Returns whether ``value`` is small and saved, or an earlier layer has it."""
        if value.nbytes < SMALLEST_MOVED:
            return id(value.storage()) in self._small_saves
        known = None if value.is_local else self._find(value)
        return known is not None and known[1].replay is None

    def choose(self, names: Mapping[str, object], failed: set[str]) -> list[Chosen]:
        """Returns the named steps that free something, and those that they need, last first."""
        failed = set(failed)
        while True:
            places = self._usable(lambda step: step.name not in failed, may_hold_more=False)
            chosen = self._with_needs(places, names)
            late = {
                step.name
                for _, step, _, need in chosen
                if step.expires_at is not None and need[-1] > step.expires_at
            }
            if not late:
                return chosen
            failed.update(late)

    def _with_needs(self, places: Sequence[int], names: Mapping[str, object]) -> list[Chosen]:
        chosen = []
        read_at: dict[Value, list[int]] = {}  # the positions at which later chosen steps read each
        for place in reversed(places):
            step = self._steps[place]
            frees = self._frees(step) if step.name in names else {}
            positions = [end for saved, _ in frees.values() for end in (saved.first, saved.last)]
            for index, value in step.products.items():
                if value in read_at and (index in frees or not self.saved_as(value)):
                    positions += read_at[value]
            if not positions:
                continue
            first, last = min(positions), max(positions)
            chosen.append(Chosen(place, step, frees, range(first, last + 1)))
            for read in step.reads:
                if read is not None and read.value is not None and read.tensor is None:
                    read_at.setdefault(read.value, []).extend((first, last))
        return chosen

    def _usable(self, is_trusted: Callable[[TapeStep], bool], may_hold_more: bool) -> list[int]:
        """Returns the places of the steps whose every source is saved, held or replayed.

        With ``may_hold_more``, a source also counts if a later pass could hold it.
        """
        usable: dict[int, TapeStep] = {}
        for place, step in enumerate(self._steps):
            if step.is_void or not is_trusted(step):
                continue
            for read in step.reads:
                if read is None or read.value is None or self.saved_as(read.value):
                    continue
                if read.tensor is None and read.value.maker in usable:
                    continue
                if not ((may_hold_more or read.tensor is not None) and _is_unchanged(read)):
                    break
            else:
                usable[place] = step
        return list(usable)

    def _frees(self, step: TapeStep) -> dict[int, Saved]:
        """Returns the results of ``step`` that were saved whole and may be dropped."""
        found = {}
        for index, value in step.products.items():
            if known := self.saved_as(value):
                handle = known[1]
                is_free = not (handle.stays_because or handle.stored)
                if is_free and handle.state is State.RESIDENT and handle.is_whole:
                    found[index] = known
        return found


def source_name(step: TapeStep, index: int) -> str:
    return f"{step.name}.input_{index}"


def _is_unchanged(read: Read) -> bool:
    """Returns whether the source is still as the step found it."""
    _, value, tensor, _ = read
    assert value is not None
    if tensor is None or value.is_overwritten:
        return not value.is_overwritten
    if read.is_weight and has_other_data(tensor_state.view_base(tensor), tensor.untyped_storage()):
        return False  # a replay would keep it on the device
    is_same_version = tensor_state.version(tensor) == value.version
    return is_same_version and tensor.untyped_storage() is value.storage()
