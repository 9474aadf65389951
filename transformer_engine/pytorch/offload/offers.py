"""The replays that one layer's modules offer, and how they turn into dropped tensors."""

import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import torch_internals
from .by_storage import ByStorage
from .handle import Handle, State
from .log import Entry
from .records import Action, ReplayRecord
from .replay import Computation, Function, Intermediate, Offer, Product, Recipe
from .roles import Role
from .saved import Saved
from .sizes import SMALLEST_MOVED
from .views import View, has_plain_storage

if TYPE_CHECKING:
    from .capture import Capturer

Products = dict[int, tuple[Entry, Handle]]


class Offers:
    """Nothing is dropped before the layer ends: only then is it known that no source changed."""

    def __init__(self, capturer: "Capturer") -> None:
        self._capturer, self._pass = capturer, capturer.current
        self._offers: list[Offer] = []
        self.has_any = False
        self._makers: ByStorage[tuple[Offer, int]] = ByStorage()

    def add(
        self,
        name: str,
        function: Function,
        sources: Sequence[Tensor | None],
        results: Sequence[Tensor],
        fused_share: float | None,
    ) -> Offer | None:
        tensors = [source for source in sources if source is not None]
        if not all(map(has_plain_storage, tensors)):
            return None
        computation = Computation(name, function, self._pass.depot.device.where.type)
        offer = Offer(computation, sources, fused_share)
        inputs = {id(tensor.untyped_storage()) for tensor in tensors}
        for index, result in enumerate(results):
            if not self._capturer.is_activation(result):
                continue
            storage = result.untyped_storage()
            if id(storage) not in inputs and self._makers.find(storage) is None:
                self._makers.put(storage, (offer, index))
                version = torch_internals.version(result)
                product = Product(weakref.ref(storage), View.of(result), storage.nbytes(), version)
                computation.products[index] = product
        for tensor in tensors:
            self.note_use(tensor.untyped_storage())
        if computation.products:
            self._offers.append(offer)
            self.has_any = True
        return offer if computation.products else None

    def try_out(self, offer: Offer) -> None:
        activations = (source for source in offer.sources if self._capturer.is_activation(source))
        offer.try_out(self._pass.depot, [s.untyped_storage() for s in activations if s is not None])

    def note_use(self, storage: torch.UntypedStorage) -> Offer | None:
        """Returns the offer that makes this storage, if any."""
        made = self._makers.find(storage)
        if made is not None:
            made[0].note_use()
        return None if made is None else made[0]

    def describe(self, proven: dict[str, float | None]) -> None:
        """Logs the replays that work, given and filling in the seconds that each takes alone."""
        for offer in self._offers:
            if offer.name not in proven:
                proven[offer.name] = offer.proven_seconds(self._pass.depot)
        self._keep_only({name for name, seconds in proven.items() if seconds is not None})
        unsaved: dict[int, str] = {}
        for offer in self._offers:
            if products := self._products(offer):
                steps = list(self._steps(offer))
                seconds = sum(proven[step.name] or 0.0 for step in steps)
                seconds += (proven[offer.name] or 0.0) * (offer.fused_share or 1.0)
                sources = {name for step in (*steps, offer) for name in self._names(step, unsaved)}
                made = tuple(entry.name for entry, _ in products.values())
                names = tuple(step.name for step in steps)
                record = ReplayRecord(offer.name, made, tuple(sorted(sources)), seconds, names)
                self._capturer.log.replays.append(record)

    def drop(self, names: frozenset[str], steps: frozenset[str]) -> None:
        """Gives the products of these replays a recipe, and frees them."""
        self._keep_only(names | steps)
        chosen = [(offer, self._products(offer)) for offer in self._offers if offer.name in names]
        # In reverse, so that a source has heard from all its readers before it tells its own.
        for offer, products in reversed(chosen):
            if not products:
                continue
            entries = [entry for entry, _ in products.values()]
            first, last = min(e.first for e in entries), max(e.last for e in entries)
            recipe = self._recipe(offer, first, last)
            for index, (entry, handle) in products.items():
                entry.last, entry.action = last, Action.RECOMPUTE
                recipe.handles[index] = weakref.ref(handle)
                handle.recipe = recipe
        for _, products in chosen:
            for _, handle in products.values():
                handle.evict()

    def _keep_only(self, names: frozenset[str] | set[str]) -> None:
        self._offers = [offer for offer in self._offers if offer.name in names and offer.is_intact]

    def _products(self, offer: Offer) -> Products:
        """The results that were saved whole and unchanged, and that are free to go."""
        found = {}
        for index, product in offer.computation.products.items():
            storage = product.storage()
            known = None if storage is None else self._pass.handle_of(storage)
            if known is None:
                continue
            entry, handle = known
            is_free = handle.state is State.RESIDENT and not (handle.stays_because or handle.parcel)
            is_ours = entry.is_saved and entry.saved_first >= self._capturer.log.first_position
            if is_free and is_ours and handle.is_whole and entry.version == product.version:
                found[index] = known
        return found

    def _maker_of_unsaved(self, source: Tensor | None) -> tuple[Offer, int] | None:
        if source is None or self._pass.handle_of(source.untyped_storage()):
            return None
        made = self._makers.find(source.untyped_storage())
        if made is None or made[0] not in self._offers:
            return None
        product = made[0].computation.products[made[1]]
        return made if product.version == torch_internals.version(source) else None

    def _steps(self, offer: Offer) -> Iterator[Offer]:
        for source in offer.sources:
            if made := self._maker_of_unsaved(source):
                yield from self._steps(made[0])
                yield made[0]

    def _names(self, offer: Offer, unsaved: dict[int, str]) -> Iterator[str]:
        """What the planner calls this offer's sources, leaving out those it has no say over."""
        log = self._capturer.log
        for index, source in enumerate(offer.sources):
            if source is None or self._maker_of_unsaved(source):
                continue
            storage = source.untyped_storage()
            if known := self._pass.handle_of(storage):
                if known[0].role is not Role.WEIGHT and known[0] in log.entries:
                    yield known[0].name
            elif self._capturer.is_activation(source) and storage.nbytes() >= SMALLEST_MOVED:
                name = unsaved.setdefault(id(storage), _source_name(offer, index))
                log.unsaved_sources[name] = storage.nbytes()
                yield name

    def _recipe(self, offer: Offer, first: int, last: int) -> Recipe:
        sources: list[Saved | None] = []
        for index, source in enumerate(offer.sources):
            if source is None:
                sources.append(None)
            elif made := self._maker_of_unsaved(source):
                inner = self._recipe(made[0], first, last)
                sources.append(Intermediate(inner, made[1], View.of(source)))
            else:
                name = _source_name(offer, index)
                sources.append(self._capturer.capture_source(source, name, first, last))
        return Recipe(self._pass.depot, offer.computation, sources)


def _source_name(offer: Offer, index: int) -> str:
    return f"{offer.name}.input_{index}"
