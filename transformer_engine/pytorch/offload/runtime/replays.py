"""Manages one layer's replays, from the first recorded step until their products are dropped."""

from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, UntypedStorage

from ..._torch import tensor_state
from ..plan.records import Action
from ..platform.device import Stream
from ..recompute.candidates import Chosen, ReplayChooser, source_name
from ..recompute.replay import Blank, HeldSource, Replay
from ..recompute.tape import Read, RecomputeCandidate, Tape, TapeStep
from ..recompute.verification import SecondRun, Verifier
from ..tensors.checksums import Expected, checksum
from ..tensors.log import LayerState
from ..tensors.packed import Packed, PackedInPlace, PackedSource
from ..tensors.trace import Activity
from .names import Names
from .passes import Pass

# Saves a source, under a name, for a replay that runs at a range of positions on a stream.
Holder = Callable[[Read, str, range, Stream], Packed]


class LayerReplays:
    """Owns a layer's tape and its verifier, and asks the policy which steps to record and to use.

    The recorder makes it for the first step, gives it recompute candidates, and calls ``drop``
    when the layer ends. The observer gives it operators.
    """

    def __init__(
        self,
        pass_: Pass,
        layer: LayerState,
        names: Names,
        is_weight: Callable[[Tensor, UntypedStorage], bool],
    ) -> None:
        self.tape = Tape(
            pass_.resources.device, names.site.first_node, names.title_of_input, is_weight
        )
        self._pass = pass_
        self.policy = pass_.policy
        self._layer = layer
        self._names = names
        self._verifier = Verifier(pass_.resources)

    # During the layer

    def name_operator(self, operator: str, may_repeat: bool) -> tuple[str, str | None]:
        """Returns the title of ``operator`` if that is of use, and its name if it is a step."""
        if not self.policy.wants_operator(operator):
            return "", None
        title = self._names.title_here(operator)
        if may_repeat and self.policy.wants_replay(name := self._names.next_replay(title)):
            self.tape.look_for_emptied_weights(self._pass.log.position)
            return title, name
        return title, None

    def record_read_from_device(self) -> None:
        moment = self._pass.log.position + 1 - self._layer.first_position
        if moment not in self._layer.reads[-1:]:
            self._layer.reads.append(moment)

    def run_instead(
        self, name: str, results: list[Any], again: Callable[[], Sequence[Any]]
    ) -> SecondRun | None:
        """Has a candidate that is about to be added tried in place, if it needs verifying."""
        return self._verifier.run_instead(results, again) if self.needs_verifying(name) else None

    def add_candidate(self, candidate: RecomputeCandidate, trial: SecondRun | None = None) -> None:
        self.tape.look_for_emptied_weights(self._pass.log.position)
        if self.tape.can_hold(candidate.sources) and (
            step := self.tape.add(candidate, candidate.name)
        ):
            if trial is None:
                self.verify(step, candidate.sources)
            else:
                self._verifier.take(step, candidate.sources, trial)

    def needs_verifying(self, name: str) -> bool:
        return self.policy.tries_replays and name not in self.policy.verified

    def setting_up(self) -> AbstractContextManager[None]:
        """Returns a context whose time is not taken for the layer's."""
        return self._pass.resources.trace.during(Activity.SETUP)

    def verify(self, step: TapeStep, sources: Sequence[Tensor | None]) -> None:
        """The CPU need not wait for an answer, so there every pass looks for unseen writes."""
        if self.needs_verifying(step.name):
            self._verifier.run(step, sources)
        elif not self.tape.device.is_accelerator:
            self._verifier.follow(step, sources)

    # When it ends

    def finish(self, small_saves: Container[int]) -> ReplayChooser:
        """Returns the chooser of replays. If they were verified, it describes them in the log."""
        layer = self._layer
        failed = self._verifier.failures()
        for step in failed:
            step.is_void = True
        chooser = ReplayChooser(self.tape, layer, self._pass.records, small_saves)
        if not self.policy.tries_replays:
            return chooser
        self.policy.record_verified(self._verifier.verdicts(failed, chooser.saved_as))
        verified = self.policy.verified
        layer.replays, unsaved = chooser.describe(verified)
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
        return chooser

    def drop(self, chooser: ReplayChooser, hold: Holder) -> None:
        """Frees the tensors that the policy wants recomputed, and gives each its replay."""
        wanted = self.policy.replays_to_drop()
        others = [step.name for step in self.tape.steps if step.name not in wanted]
        failed = {name for name in (*others, *self.policy.verified) if not self.policy.trusts(name)}
        chosen = chooser.choose(wanted, failed)
        replays: dict[int | None, Replay] = {}
        for choice in reversed(chosen):
            names = wanted.get(choice.step.name, ())
            sources = [
                self._source(choice, index, names, chooser, replays, hold)
                for index in range(len(choice.step.reads))
            ]
            handles = {index: handle for index, (_, handle) in choice.frees.items()}
            replays[choice.place] = Replay(
                self._pass.resources, choice.step.computation, sources, handles
            )
        unsaved = [saved.handle() for saved in self._layer.storages if not saved.is_saved]
        for source in [HeldSource(handle) for handle in unsaved if handle is not None]:
            for replay in replays.values():
                replay.record_held(source)
        self.tape.let_go()
        log = self._pass.log
        if self.policy.is_timed:
            log.trace.tick(Activity.CHECK, self._layer.index, log.position)
        for choice in chosen:
            self._take_checksums(choice)
        if self.policy.is_timed:
            log.trace.tick(Activity.ELSEWHERE)
        for choice in chosen:
            for saved, handle in choice.frees.values():
                saved.last = choice.need[-1]
                saved.action = Action.RECOMPUTE
                handle.set_replay(replays[choice.place])
                handle.evict()

    def _source(
        self,
        chosen: Chosen,
        index: int,
        names: Sequence[str],
        chooser: ReplayChooser,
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
        if known := chooser.saved_as(value):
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

    def _take_checksums(self, chosen: Chosen) -> None:
        """Takes those of the results that are about to be dropped, which their replay must match.

        Those are final, so this covers every write to them, and to all that they come from. What a
        module's backward recomputes by itself was never shown to the program, nor was its source.
        """
        device = self._pass.resources.device
        for index, (_, handle) in chosen.frees.items() if chosen.step.fused_share is None else ():
            assert handle.storage is not None
            device.join(handle.stream)
            with device.on(handle.stream):
                expected = Expected(checksum(handle.storage), handle.stream)
            chosen.step.computation.checksums[index] = expected
