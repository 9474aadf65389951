"""One layer's replays, from the first step that is recorded until their products are dropped."""

import contextlib
from collections.abc import Container, Iterator, Sequence
from typing import Protocol

from torch import Tensor

from ..._torch import tensor_state
from ..plan.records import Action
from ..platform.device import Device, Stream
from ..platform.views import bytes_of
from ..recompute.candidates import Chosen, ReplayChooser, source_name
from ..recompute.checksums import Expected, ReplayWatch, checksum_under
from ..recompute.replay import Blank, HeldSource, Replay
from ..recompute.tape import Read, RecomputeCandidate, Tape, TapeStep
from ..recompute.verification import Verifier
from ..tensors.log import LayerState
from ..tensors.packed import Packed, PackedActivation, PackedInPlace, PackedSource
from .names import Names
from .passes import Pass
from .sorting import TensorClassifier


class Holder(Protocol):
    def __call__(self, read: Read, name: str, need: range, stream: Stream) -> Packed:
        """Saves a source for a replay that runs at those positions."""


class LayerReplays:
    """Owns a layer's tape and its trials, and asks the policy which steps to record and to use.

    The recorder makes it for the first step, gives it offers, and calls ``drop`` when the layer
    ends. The observer gives it operators.
    """

    def __init__(
        self,
        pass_: Pass,
        layer: LayerState,
        names: Names,
        classifier: TensorClassifier,
        watch: ReplayWatch,
    ) -> None:
        self.tape = Tape(pass_.resources.device, watch, classifier.is_weight)
        self._pass = pass_
        self._policy = pass_.policy
        self._layer = layer
        self._names = names
        self._watch = watch
        self._verifier: Verifier | None = None

    # During the layer

    @property
    def are_tried(self) -> bool:
        return self._policy.tries_replays

    def name_operator(self, operator: str, may_repeat: bool) -> tuple[str, str | None]:
        """The title of what is about to run, if that is of use, and its name if it is a step."""
        if not self._policy.wants_operator(operator):
            return "", None
        title = self._names.title_here(operator)
        if may_repeat:
            name = self._names.next_replay(title)
            if self._policy.wants_replay(name):
                self.tape.look_for_emptied_weights(self._pass.log.position)
                return title, name
        return title, None

    def record_read_from_device(self) -> None:
        moment = self._pass.log.position + 1 - self._layer.first_position
        if moment not in self._layer.reads[-1:]:
            self._layer.reads.append(moment)

    def add_candidate(self, candidate: RecomputeCandidate) -> None:
        self.tape.look_for_emptied_weights(self._pass.log.position)
        if self.tape.can_hold(candidate.sources) and (
            step := self.tape.add(candidate, candidate.name)
        ):
            self.try_out(step, candidate.sources)

    def needs_verifying(self, name: str) -> bool:
        return self._policy.tries_replays and name not in self._policy.verified

    def try_out(self, step: TapeStep, sources: Sequence[Tensor | None]) -> None:
        if self.needs_verifying(step.name):
            self._verifier = self._verifier or Verifier(self._pass.resources)
            self._verifier.run(step, sources)

    # When it ends

    def finish(self, small_saves: Container[int]) -> ReplayChooser:
        """If the steps were tried, it describes them in the log."""
        candidates = ReplayChooser(self.tape, self._layer, self._pass.records, small_saves)
        if self.are_tried:
            self._describe(candidates)
        return candidates

    def drop(self, candidates: ReplayChooser, hold: Holder) -> None:
        """Gives the products of the policy's choice a replay, and frees them."""
        wanted = self._policy.replays_to_drop()
        others = [step.name for step in self.tape.steps if step.name not in wanted]
        failed = {
            name for name in (*others, *self._policy.verified) if not self._policy.trusts(name)
        }
        chosen = candidates.choose(wanted, failed)
        replays: dict[int | None, Replay] = {}
        sourced = []
        for each in reversed(chosen):
            names = wanted.get(each.step.name, ())
            sources = [
                self._source(each, index, names, candidates, replays, hold)
                for index in range(len(each.step.reads))
            ]
            handles = {index: handle for index, (_, handle) in each.frees.items()}
            replays[each.place] = Replay(
                self._pass.resources, self._watch, each.step.computation, sources, handles
            )
            sourced.append((each, sources))
        unsaved = [saved.handle() for saved in self._layer.storages if not saved.is_saved]
        for source in [HeldSource(handle) for handle in unsaved if handle is not None]:
            for replay in replays.values():
                replay.record_held(source)
        self.tape.let_go()
        for each, sources in sourced:
            self._guard(each, sources)
        for each in chosen:
            for saved, handle in each.frees.values():
                saved.last = each.need[-1]
                saved.action = Action.RECOMPUTE
                handle.set_replay(replays[each.place])
                handle.evict()

    def _describe(self, candidates: ReplayChooser) -> None:
        layer = self._layer
        if self._verifier is not None:
            self._policy.record_verified(self._verifier.verdicts())
        verified = self._policy.verified
        layer.replays, unsaved = candidates.describe(verified)
        layer.unsaved_sources = list(unsaved.values())
        layer.unheld_sources = {r.name for value, r in unsaved.items() if value.maker is not None}
        layer.failed_replays = {name for name, seconds in verified.items() if seconds is None}
        for value, record in unsaved.items():
            self._names.learn_title(record.name, value.title)
        for saved in layer.storages:
            handle = saved.handle()
            storage = None if handle is None else handle.storage
            if storage is not None and saved.title and (made := self.tape.value_in(storage)):
                saved.title = self._names.learn_title(saved.name, made.title) or saved.title

    def _source(
        self,
        chosen: Chosen,
        index: int,
        names: Sequence[str],
        candidates: ReplayChooser,
        replays: dict[int | None, Replay],
        hold: Holder,
    ) -> Packed | None:
        step, need = chosen.step, chosen.need
        read = step.reads[index]
        if read is None:
            return None
        value = read.value
        if value is None:
            where = self._pass.resources.device.where
            return Blank(read.view, where) if read.tensor is None else PackedInPlace(read.tensor)
        if known := candidates.saved_as(value):
            saved, handle = known
            if handle.is_whole and handle.stream is step.stream:
                saved.record_need(need)
                return PackedSource(handle, read.view, saved.version)
            if read.tensor is None:
                assert handle.storage is not None
                tensor = read.view.on(handle.storage)
                tensor_state.set_version(tensor, saved.version)
                read = read._replace(tensor=tensor)
        elif read.tensor is None:
            return replays[value.maker].unsaved_result(value.result, read.view)
        name = names[index] if index < len(names) else ""
        return hold(read, name or source_name(step, index), need, step.stream)

    def _guard(self, chosen: Chosen, sources: Sequence[Packed | None]) -> None:
        """Notes what the replay will be compared with, beyond what the tape has.

        The user may have joined a side stream already, so the allocator is told of these reads.
        """
        computation = chosen.step.computation
        device = self._pass.resources.device
        # Whoever else still has an activation could write to it with no version counted.
        for index, source in enumerate(sources):
            if type(source) is PackedSource or type(source) is PackedActivation:
                handle = source.handle
                if handle.has_other_holders and index not in computation.checksums:
                    with _after_this_stream(device, handle.stream):
                        tensor = source.load()
                        device.record_use(tensor, handle.stream)
                        values = checksum_under(tensor)
                    computation.checksums[index] = Expected(values, handle.stream)
        # A fault anywhere in a chain shows at its end. A fused backward does not use the replay.
        if chosen.is_last and chosen.step.fused_share is None and computation.sample is None:
            index, (_, handle) = next(iter(chosen.frees.items()))
            assert handle.storage is not None
            if handle.stream is not device.stream():
                device.record_use(bytes_of(handle.storage), handle.stream)
            with _after_this_stream(device, handle.stream):
                computation.take_sample(index, handle.storage, handle.stream)


@contextlib.contextmanager
def _after_this_stream(device: Device, stream: Stream) -> Iterator[None]:
    """Memory that is free on the other stream may be some that the current one has yet to read."""
    current = device.stream()
    with device.on(stream):
        device.follow(current)
        yield
