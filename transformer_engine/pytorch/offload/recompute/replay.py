"""Making a dropped tensor again."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from ... import torch_internals
from ..platform.device import Device
from ..platform.views import View, is_emptied
from ..tensors.handle import Handle
from ..tensors.packed import Packed
from ..tensors.resources import DeviceResources
from ..tensors.trace import Activity
from . import purity
from .checksums import ReplayWatch, Sample

Function = Callable[..., Sequence[Tensor]]


class Product(NamedTuple):
    """A result of a computation, as it was when forward made it."""

    storage: "weakref.ref[torch.UntypedStorage]"
    view: View
    nbytes: int
    version: int

    @classmethod
    def of(cls, result: Tensor) -> "Product":
        storage = result.untyped_storage()
        version = torch_internals.version(result)
        return cls(weakref.ref(storage), View.of(result), storage.nbytes(), version)


class Computation:
    """A function, with the autocast state and attention kernels that it first ran under.

    It owns the description of its products, which the layer's candidates fill in. It holds none of
    its inputs. A trial or a ``Replay`` runs it.
    """

    def __init__(self, name: str, function: Function, device: Device) -> None:
        self.name = name
        self.products: dict[int, Product] = {}  # by their index among the function's results
        self.sample: tuple[int, Sample] | None = None
        self._function = function
        self._device = device
        kind = device.where.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._attention_kernels = torch_internals.attention_kernels()

    def add_product(self, index: int, product: Product) -> None:
        self.products[index] = product

    def take_sample(self) -> None:
        """Has every replay compared with a sample of the last product, as it is now."""
        index = max(self.products)
        if (storage := self.products[index].storage()) is not None:
            self.sample = index, Sample.of(storage, self._device)

    def run(
        self, sources: Sequence[Tensor | None], on_one_stream: bool = False
    ) -> dict[int, torch.UntypedStorage] | None:
        """None if the results are not laid out as they were the first time."""
        autocast = torch.autocast(*self._autocast, cache_enabled=False)
        streams = purity.on_one_stream(self._device) if on_one_stream else contextlib.nullcontext()
        with torch.no_grad(), autocast, self._with_the_same_attention(), streams:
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


class Replay:
    """A computation whose sources are saved, and which it owns.

    The handles of its products keep it alive, and call ``run`` when backward needs one of them. It
    runs on the stream of whichever node asks.
    """

    def __init__(
        self,
        resources: DeviceResources,
        watch: ReplayWatch,
        computation: Computation,
        sources: list[Packed | None],
        handles: Mapping[int, Handle],
    ) -> None:
        self._resources = resources
        self._watch = watch
        self._computation = computation
        self._sources = sources
        self._handles = {index: weakref.ref(handle) for index, handle in handles.items()}

    def run(self) -> None:
        for index, storage in self.results().items():
            if index in self._handles and (handle := self._handles[index]()) is not None:
                handle.refill(storage)

    def results(self) -> dict[int, torch.UntypedStorage]:
        with self._explaining_errors():
            sources = [None if source is None else source.load() for source in self._sources]
            if any(map(is_emptied, sources)):
                raise RuntimeError("the storage of one of its inputs has been freed")
            self._note_uses(sources)
            with self._resources.trace.during(Activity.REPLAY):
                storages = self._computation.run(sources)
            if storages is None:
                raise RuntimeError("it gave other shapes than in forward")
        if self._computation.sample is not None:
            index, expected = self._computation.sample
            self._watch.compare(self._computation.name, expected, storages[index])
        return storages

    def _note_uses(self, sources: Sequence[Tensor | None]) -> None:
        """Forward may have read them on another stream, and the user knows only of that one."""
        device = self._resources.device
        if device.is_accelerator:
            stream = device.stream()
            for source in sources:
                if source is not None and source.device == device.where:
                    device.note_use(source, stream)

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

    replay: Replay
    result: int
    view: View

    def load(self) -> Tensor:
        return self.view.on(self.replay.results()[self.result])
