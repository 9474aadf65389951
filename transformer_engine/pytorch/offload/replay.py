"""Making a dropped tensor again, and proving first that the bits come out the same."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from .. import torch_internals
from .checksums import checksum, sample
from .depot import Depot
from .device import Mark
from .handle import Handle
from .saved import Saved
from .trace import Activity
from .views import View, is_emptied

Function = Callable[..., Sequence[Tensor]]


class Product(NamedTuple):
    storage: "weakref.ref[torch.UntypedStorage]"
    view: View
    nbytes: int
    version: int


class Computation:
    """A function, with the autocast state and attention kernels that it first ran under."""

    def __init__(self, name: str, function: Function, device_type: str) -> None:
        self.name, self._function, self._device_type = name, function, device_type
        self._autocast = (
            torch.get_autocast_dtype(device_type),
            torch.is_autocast_enabled(device_type),
        )
        self.products: dict[int, Product] = {}  # by their index among the function's results
        self.sample: tuple[int, Tensor] | None = None
        self._attention_kernels = torch_internals.attention_kernels()

    def take_sample(self) -> None:
        """Has every replay compared with a sample of the last product, as it is now."""
        index = max(self.products)
        if (storage := self.products[index].storage()) is not None:
            self.sample = index, sample(storage)

    def run(self, sources: Sequence[Tensor | None]) -> dict[int, torch.UntypedStorage] | None:
        """None if the results are not laid out as they were the first time."""
        autocast = torch.autocast(self._device_type, *self._autocast, cache_enabled=False)
        with torch.no_grad(), autocast, self._with_the_same_attention():
            results = self._function(*sources)
        if any(
            index >= len(results)
            or View.of(results[index]) != product.view
            or results[index].untyped_storage().nbytes() != product.nbytes
            for index, product in self.products.items()
        ):
            return None
        return {index: results[index].untyped_storage() for index in self.products}

    def _with_the_same_attention(self) -> contextlib.AbstractContextManager[object]:
        if torch_internals.attention_kernels() == self._attention_kernels:
            return contextlib.nullcontext()
        return sdpa_kernel(self._attention_kernels, set_priority=True)


class Offer:
    """A computation and its sources. It holds them, so it lives only until its layer ends."""

    def __init__(
        self, computation: Computation, sources: Sequence[Tensor | None], fused_share: float | None
    ) -> None:
        self.computation, self.fused_share = computation, fused_share
        self.name = computation.name
        # Streaming and FSDP may point a Parameter at other memory before the layer is closed.
        self.sources = [s.detach() if isinstance(s, nn.Parameter) else s for s in sources]
        self._versions = self._source_versions()
        self._was_emptied = False
        self._trial: tuple[Mark, Mark] | None = None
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

    def try_out(self, depot: Depot, watched: Sequence[torch.UntypedStorage]) -> None:
        """Times one replay, and takes checksums of its results and the ``watched`` sources."""
        with depot.trace.during(Activity.SETUP):
            start = depot.device.mark()
            storages = self.computation.run(self.sources)
            end = depot.device.mark()
            if storages is not None:
                self._trial = start, end
                originals = [product.storage for product in self.computation.products.values()]
                self._witnessed = [
                    *zip(originals, map(checksum, storages.values())),
                    *((weakref.ref(storage), checksum(storage)) for storage in watched),
                ]

    def proven_seconds(self, depot: Depot) -> float | None:
        """What the trial took, if all it saw is still as it was. This waits for the device.

        That catches what no version counter does: a kernel that is not repeatable, hidden state,
        and writes through ``.data`` or a raw pointer.
        """
        if self._trial is None:
            return None
        for original, expected in self._witnessed:
            storage = original()
            if storage is not None and not torch.equal(checksum(storage), expected):
                return None
        return depot.device.seconds(*self._trial)


class Recipe:
    """A computation whose sources are saved. The handles of its products keep it alive."""

    def __init__(self, depot: Depot, computation: Computation, sources: list[Saved | None]) -> None:
        self._depot, self._computation, self._sources = depot, computation, sources
        self.handles: dict[int, weakref.ref[Handle]] = {}

    def replay(self) -> None:
        for index, storage in self.results().items():
            if index in self.handles and (handle := self.handles[index]()) is not None:
                handle.refill(storage)

    def results(self) -> dict[int, torch.UntypedStorage]:
        with self._explaining_errors():
            sources = [None if source is None else source.load() for source in self._sources]
            if any(map(is_emptied, sources)):
                raise RuntimeError("the storage of one of its inputs has been freed")
            with self._depot.trace.during(Activity.REPLAY):
                storages = self._computation.run(sources)
            if storages is None:
                raise RuntimeError("it gave other shapes than in forward")
        if self._computation.sample is not None:
            index, expected = self._computation.sample
            self._depot.replay_watch.compare(self._computation.name, expected, storages[index])
        return storages

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if type(error) is not RuntimeError or "recompute=False" in str(error):
                raise
            raise RuntimeError(
                f"Could not recompute {self._computation.name}: {error}. If the model runs without "
                "offloading, pass recompute=False."
            ) from error


class Intermediate(NamedTuple):
    """A source that nobody saved, made on the way to a product and freed straight after."""

    recipe: Recipe
    result: int
    view: View

    def load(self) -> Tensor:
        return self.view.on(self.recipe.results()[self.result])
