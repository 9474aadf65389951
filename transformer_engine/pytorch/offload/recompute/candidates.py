"""The ways in which one layer's saved tensors could be computed again."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ... import torch_internals
from ..plan.records import ReplayRecord
from ..platform.by_storage import ByStorage
from ..platform.device import Mark
from ..platform.views import View, has_plain_storage, is_emptied
from ..tensors.handle import Handle, State
from ..tensors.log import LayerState, Records, SavedStorage
from ..tensors.packed import Packed
from ..tensors.resources import DeviceResources
from ..tensors.roles import Role
from ..tensors.trace import Activity
from . import purity
from .checksums import ReplayWatch, checksum
from .replay import Computation, Function, Intermediate, Product, Replay

Products = dict[int, tuple[SavedStorage, Handle]]  # by their index among the function's results


class Offer(NamedTuple):
    """A module's word that ``function(*sources)`` gives ``results`` again, bit for bit."""

    name: str
    function: Function | None  # None if it turned out that it cannot be repeated
    sources: Sequence[Tensor | None]
    results: Sequence[Tensor]
    fused_share: float | None = None  # of the cost, if the module's backward can replay it itself
    names_results: bool = True
    is_trusted: bool = True  # False for other people's code


class ReplayCandidate:
    """An offer that may be taken up, and the outcome of its trial.

    It holds the offer's sources, so it lives only until its layer ends.
    """

    def __init__(self, computation: Computation, offer: Offer) -> None:
        self.computation = computation
        self.name = computation.name
        self.fused_share = offer.fused_share
        # Streaming and FSDP may point a Parameter at other memory before the layer is closed.
        self.sources = [s.detach() if isinstance(s, nn.Parameter) else s for s in offer.sources]
        self._is_trusted = offer.is_trusted
        self._versions = self._source_versions()
        self._was_emptied = False
        self._trial: tuple[Mark, Mark, Mark] | None = None  # begun, run, and summed
        self._witnessed: list[tuple[Callable[[], torch.UntypedStorage | None], Tensor]] = []

    def _source_versions(self) -> list[int]:
        with torch_internals.no_torch_function():
            return [
                torch_internals.version(source) for source in self.sources if source is not None
            ]

    @property
    def is_intact(self) -> bool:
        return not self._was_emptied and self._versions == self._source_versions()

    def note_use(self) -> None:
        """A weight that is freed by the time of this use will be missing when it is replayed."""
        self._was_emptied |= any(map(is_emptied, self.sources))

    def try_out(self, resources: DeviceResources, watched: Sequence[torch.UntypedStorage]) -> bool:
        """Times one replay, and takes checksums of its results and the ``watched`` sources."""
        device = resources.device
        with resources.trace.during(Activity.SETUP):
            start = device.mark()
            try:
                storages = self.computation.run(self.sources, on_one_stream=not self._is_trusted)
            except purity.NotRepeatable:
                storages = None
            end = device.mark()
            if storages is None:
                return False
            originals = [product.storage for product in self.computation.products.values()]
            self._witnessed = [
                *zip(originals, map(checksum, storages.values())),
                *((weakref.ref(storage), checksum(storage)) for storage in watched),
            ]
            self._trial = start, end, device.mark()
            return True

    def proven_seconds(self, resources: DeviceResources) -> float | None:
        """What the trial took, if all it saw is still as it was. This waits for the device.

        That catches what no version counter does: a kernel that is not repeatable, hidden state,
        and writes through ``.data`` or a raw pointer.
        """
        if self._trial is None:
            return None
        start, end, summed = self._trial
        resources.device.wait_for(summed)  # the trial may have been on another stream
        for original, expected in self._witnessed:
            storage = original()
            if storage is not None and not torch.equal(checksum(storage), expected):
                return None
        return resources.device.seconds(start, end)


class ReplayCandidates:
    """One layer's candidates, and which of them makes each storage.

    The recorder adds them during the layer's forward. When the layer ends it has them proved and
    described for the planner, or has replays made of those that the policy picked. It waits until
    then because a source may still change in place. This class changes no handle and no record.
    """

    def __init__(
        self,
        resources: DeviceResources,
        layer: LayerState,
        records: Records,
        is_activation: Callable[[Tensor | None], bool],
    ) -> None:
        self._resources = resources
        self._layer = layer
        self._records = records  # the whole pass's
        self._is_activation = is_activation
        self._candidates: list[ReplayCandidate] = []
        self._makers: ByStorage[tuple[ReplayCandidate, int]] = ByStorage()

    # During the layer

    def add(self, name: str, offer: Offer, needs_trial: bool) -> None:
        assert offer.function is not None
        sources = [source for source in offer.sources if source is not None]
        if not all(map(has_plain_storage, sources)):
            return
        computation = Computation(name, offer.function, self._resources.device)
        candidate = ReplayCandidate(computation, offer)
        inputs = {id(source.untyped_storage()) for source in sources}
        for index, result in enumerate(offer.results):
            if not self._is_activation(result):
                continue
            storage = result.untyped_storage()
            if id(storage) not in inputs and self._makers.find(storage) is None:
                self._makers.put(storage, (candidate, index))
                computation.add_product(index, Product.of(result))
        for source in sources:
            self.note_use(source.untyped_storage())
        if not computation.products:
            return
        self._candidates.append(candidate)
        if needs_trial:
            watched = [s.untyped_storage() for s in sources if self._is_activation(s)]
            if not candidate.try_out(self._resources, watched):
                return
        if not offer.is_trusted:
            computation.take_sample()

    def note_use(self, storage: torch.UntypedStorage) -> ReplayCandidate | None:
        """Returns the candidate that makes this storage, if any."""
        made = self._makers.find(storage)
        if made is None:
            return None
        made[0].note_use()
        return made[0]

    # When it ends

    def trials(self, known: Mapping[str, float | None]) -> dict[str, float | None]:
        """The seconds that each candidate not yet ``known`` takes alone, or None if it failed."""
        return {
            candidate.name: candidate.proven_seconds(self._resources)
            for candidate in self._candidates
            if candidate.name not in known
        }

    def describe(
        self, trials: Mapping[str, float | None]
    ) -> tuple[list[ReplayRecord], dict[str, int]]:
        """Records of those that work, and the sizes of their sources that nobody saved."""
        self._keep_only({name for name, seconds in trials.items() if seconds is not None})
        records = []
        unsaved: dict[int, tuple[str, int]] = {}
        for candidate in self._candidates:
            if products := self._products(candidate):
                before = list(self._prerequisites(candidate))
                seconds = sum(trials[each.name] or 0.0 for each in before)
                seconds += (trials[candidate.name] or 0.0) * (candidate.fused_share or 1.0)
                sources = {
                    name for each in (*before, candidate) for name in self._names(each, unsaved)
                }
                made = tuple(saved.name for saved, _ in products.values())
                names = tuple(each.name for each in before)
                records.append(
                    ReplayRecord(candidate.name, made, tuple(sorted(sources)), seconds, names)
                )
        return records, dict(unsaved.values())

    def choose(
        self, names: frozenset[str], prerequisites: frozenset[str]
    ) -> list[tuple[ReplayCandidate, Products]]:
        """Those of these names that still work, with the saved storages that each would free."""
        self._keep_only(names | prerequisites)
        chosen = [(each, self._products(each)) for each in self._candidates if each.name in names]
        return [(candidate, products) for candidate, products in chosen if products]

    def sources_to_hold(self, candidate: ReplayCandidate) -> Iterator[tuple[str, Tensor]]:
        """What its replay reads, with a name for each in case it is not saved yet."""
        for index, source in enumerate(candidate.sources):
            if made := self._maker_of_unsaved(source):
                yield from self.sources_to_hold(made[0])
            elif source is not None:
                yield _source_name(candidate, index), source

    def replay_of(
        self,
        candidate: ReplayCandidate,
        held: Mapping[int, Packed],
        handles: Mapping[int, Handle],
        watch: ReplayWatch,
    ) -> Replay:
        """``held`` has each of ``sources_to_hold``, packed, by its ``id``."""
        sources: list[Packed | None] = []
        for source in candidate.sources:
            if source is None or id(source) in held:
                sources.append(held.get(id(source)))
            else:
                made = self._maker_of_unsaved(source)
                assert made is not None
                inner = self.replay_of(made[0], held, {}, watch)
                sources.append(Intermediate(inner, made[1], View.of(source)))
        return Replay(self._resources, watch, candidate.computation, sources, handles)

    def _keep_only(self, names: frozenset[str] | set[str]) -> None:
        self._candidates = [c for c in self._candidates if c.name in names and c.is_intact]

    def _products(self, candidate: ReplayCandidate) -> Products:
        """The results that were saved whole and unchanged, and that are free to go."""
        found = {}
        for index, product in candidate.computation.products.items():
            storage = product.storage()
            if storage is None or (known := self._records.find(storage)) is None:
                continue
            saved, handle = known
            is_free = handle.state is State.RESIDENT and not (handle.stays_because or handle.stored)
            is_ours = saved.is_saved and saved.saved_first >= self._layer.first_position
            if is_free and is_ours and handle.is_whole and saved.version == product.version:
                found[index] = known
        return found

    def _maker_of_unsaved(self, source: Tensor | None) -> tuple[ReplayCandidate, int] | None:
        if source is None or self._records.find(source.untyped_storage()):
            return None
        made = self._makers.find(source.untyped_storage())
        if made is None or made[0] not in self._candidates:
            return None
        product = made[0].computation.products[made[1]]
        return made if product.version == torch_internals.version(source) else None

    def _prerequisites(self, candidate: ReplayCandidate) -> Iterator[ReplayCandidate]:
        for source in candidate.sources:
            if made := self._maker_of_unsaved(source):
                yield from self._prerequisites(made[0])
                yield made[0]

    def _names(
        self, candidate: ReplayCandidate, unsaved: dict[int, tuple[str, int]]
    ) -> Iterator[str]:
        """What the planner calls its sources, leaving out those that it has no say over."""
        for index, source in enumerate(candidate.sources):
            if source is None or self._maker_of_unsaved(source):
                continue
            storage = source.untyped_storage()
            if known := self._records.find(storage):
                if known[0].role is not Role.WEIGHT and known[0] in self._layer.storages:
                    yield known[0].name
            elif self._is_activation(source):
                named = _source_name(candidate, index), storage.nbytes()
                yield unsaved.setdefault(id(storage), named)[0]


def _source_name(candidate: ReplayCandidate, index: int) -> str:
    return f"{candidate.name}.input_{index}"
