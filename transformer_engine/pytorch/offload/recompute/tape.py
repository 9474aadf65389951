"""The steps of one layer's forward that could be run again, and the values between them.

Note [Values]
A *value* is what one storage holds from one write to the next, whichever views show it. A *step*
reads values and makes new ones. It is one of torch's operators, or a module's recompute candidate.
A value that no step made is where a chain of replays starts: it has to be kept or offloaded.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._torch import autograd_state, dispatch, kernel_settings, tensor_state
from ..platform.device import Device, Stream
from ..platform.reach import OwnAlias, is_reachable
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import View, copy_of, has_plain_storage
from ..tensors.checksums import Expected
from .operators import Operator

Function = Callable[..., Sequence[Tensor]]


class RecomputeCandidate(NamedTuple):
    """A module's promise that ``function(*sources)`` gives ``results`` again, bit for bit."""

    name: str
    function: Function
    sources: Sequence[Tensor | None]
    results: Sequence[Tensor]
    fused_share: float | None = None  # the share of the cost left, if its backward replays it
    private: Collection[int] = ()  # the sources that the module made, and showed to nobody


class Value:
    """What one storage holds between two writes. It holds no memory. Only the tape writes it."""

    # Defaults on the class keep a value cheap to make.
    maker: int | None = None  # the place on the tape of the step that made it
    result = 0  # its index among that step's results
    title = ""  # the module and the operator that made it
    is_local = False  # its storage was made in this layer
    is_activation = False  # it is local, or has a place in autograd's graph
    alias: OwnAlias | None = None  # if a step holds it
    is_written = False  # it was written into a storage that was there already
    is_updated = False  # an operator that works in place made it
    is_overwritten = False
    is_unfilled = False

    def __init__(self, storage: torch.UntypedStorage, version: int) -> None:
        self.storage = weakref.ref(storage)
        self.nbytes = storage.nbytes()
        self.version = version

    @property
    def is_kept_by_the_program(self) -> bool:
        """Returns whether the layer made it, and the program can reach it beside a step."""
        return self.is_local and self.alias is not None and is_reachable(self.alias)


class Read(NamedTuple):
    """One tensor that a step reads."""

    view: View
    value: Value | None  # None if the step has a copy, or does not care what is in it
    tensor: Tensor | None  # the copy, or the tensor itself if no step could make it again
    is_weight: bool = False


class Computation:
    """The part of a step that a replay keeps. It holds none of the step's tensors."""

    is_in_place = False  # it writes its first source

    def __init__(self, name: str, function: Function) -> None:
        self.name = name
        self._function = function
        self._settings = kernel_settings.current()
        self.layouts: dict[int, tuple[View, int]] = {}  # the large results, with storages' sizes
        self.checksums: dict[int, Expected] = {}  # of the results that were dropped

    def run(self, sources: Sequence[Tensor | None]) -> dict[int, Tensor] | None:
        """Returns the large results, or None if their layout differs from the first time."""
        results = kernel_settings.run_under(self._settings, self._function, *sources)
        found = {}
        for index, (view, nbytes) in self.layouts.items():
            result = found[index] = results[index]
            if result.untyped_storage().nbytes() != nbytes or result.stride() != view.stride:
                return None
        return found


class TapeStep:
    """An operator or a candidate that ran. It may hold its inputs, so it ends with its layer."""

    fused_share: float | None = None
    operator = ""  # its name, if the observer recorded it
    is_custom = False
    expires_at: int | None = None  # the position after which one of its weights had no memory
    is_void = False  # one of its results was used after that, or it reads state that moves on

    def __init__(self, computation: Computation, stream: Stream) -> None:
        self.computation = computation
        self.name = computation.name
        self.stream = stream
        self.reads: list[Read | None] = []
        self.products: dict[int, Value] = {}  # its large results, by their index


class Tape:
    """Owns one layer's steps, in order, and the latest value of each storage that they have met.

    The recorder adds candidates, and the observer adds operators. Of an operator that is not a
    step, the observer still tells it what was made and what was written.
    """

    def __init__(
        self,
        device: Device,
        first_node: int,
        title_of_input: Callable[[], str],
        is_weight: Callable[[Tensor, torch.UntypedStorage], bool],
    ) -> None:
        self.device = device
        self.steps: list[TapeStep] = []
        self._first_node = first_node  # the number of the first autograd node that the layer makes
        self._title_of_input = title_of_input
        self._aliases: list[OwnAlias] = []
        self._is_weight = is_weight
        self._values: dict[int, Value] = {}  # by the id of the storage
        self._weights: list[tuple[torch.UntypedStorage, TapeStep]] = []  # each with its reader
        self._falsely_written: set[torch.UntypedStorage] = set()

    def value_in(self, storage: torch.UntypedStorage) -> Value | None:
        value = self._values.get(id(storage))
        return value if value is not None and value.storage() is storage else None

    def record_made(self, results: Sequence[Any], title: str) -> None:
        for result in results:
            if isinstance(result, Tensor) and has_plain_storage(result):
                storage = result.untyped_storage()
                if self.value_in(storage) is None:
                    self._new_value(result, storage, title)

    def record_unfilled(self, result: Tensor, title: str) -> None:
        if has_plain_storage(result) and self.value_in(result.untyped_storage()) is None:
            self._new_value(result, result.untyped_storage(), title).is_unfilled = True

    def is_unfilled(self, tensor: Tensor) -> bool:
        value = self.value_in(tensor.untyped_storage()) if has_plain_storage(tensor) else None
        return (
            value is not None
            and value.is_unfilled
            and value.version == tensor_state.version(tensor)
        )

    def record_written(self, tensor: Tensor, title: str, is_in_place: bool = True) -> Value | None:
        """Returns the tensor's new value. It runs below autograd, which is yet to count it."""
        if not has_plain_storage(tensor):
            return None
        storage = tensor.untyped_storage()
        value = self._replace(storage, tensor_state.version(tensor) + 1)
        value.title = title
        value.is_written = True
        value.is_updated = is_in_place
        return value

    def record_false_write(self, tensor: Tensor) -> None:
        """Records a tensor whose version moves in every forward, so only its values tell."""
        if has_plain_storage(tensor):
            self._falsely_written.add(tensor.untyped_storage())

    def record_saved(self, storage: torch.UntypedStorage) -> TapeStep | None:
        """Records that autograd saved ``storage``, and returns the step that made it, if any."""
        return self._record_use(self.value_in(storage))

    def look_for_emptied_weights(self, position: int) -> None:
        """Expires steps whose weights were freed. FSDP refills them only for their backward."""
        for storage, step in self._weights:
            if not storage.nbytes() and step.expires_at is None:
                step.expires_at = position

    def has_maker(self, tensor: Tensor) -> bool:
        value = self.value_in(tensor.untyped_storage()) if has_plain_storage(tensor) else None
        return value is not None and value.maker is not None

    def can_hold(self, tensors: Sequence[Tensor | None]) -> bool:
        """Returns whether each tensor is plain, and on our device or small and on the host."""
        where = self.device.where
        for tensor in tensors:
            if tensor is not None and not (
                has_plain_storage(tensor)
                and (tensor.device == where or (tensor.is_cpu and tensor.nbytes < SMALLEST_MOVED))
            ):
                return False
        return True

    def add(
        self, candidate: RecomputeCandidate, title: str, operator: Operator | None = None
    ) -> TapeStep | None:
        """Adds a step that has just run, unless it made nothing that is worth making again."""
        is_in_place = operator is not None and operator.is_in_place
        read = [source.untyped_storage() for source in candidate.sources if source is not None]
        made = {}
        for index, result in enumerate(candidate.results):
            if not (isinstance(result, Tensor) and has_plain_storage(result)):
                continue
            storage = result.untyped_storage()
            if storage.nbytes() >= SMALLEST_MOVED and result.device == self.device.where:
                value = self.value_in(storage)
                if is_in_place or (storage not in read and (value is None or value.maker is None)):
                    made[index] = result
        if not made:
            return None
        computation = Computation(candidate.name, candidate.function)
        step = TapeStep(computation, self.device.stream())
        step.fused_share = candidate.fused_share
        step.operator = "" if operator is None else operator.name
        step.is_custom = operator is not None and operator.is_custom
        computation.is_in_place = is_in_place
        step.reads = [
            None if source is None else self._read(step, candidate, index, source)
            for index, source in enumerate(candidate.sources)
        ]
        if is_in_place and step.reads[0] is None:  # it fills its result without reading it
            step.reads[0] = Read(View.of(made[0]), None, None)
        for index, result in made.items():
            storage = result.untyped_storage()
            value = self.record_written(result, title) if is_in_place else self.value_in(storage)
            if value is None:
                value = self._new_value(result, storage, title)
            elif value.maker is not None:  # two results share a storage
                continue
            if step.is_custom:  # and not the `empty` that its kernel filled
                value.title = title
            value.maker, value.result = len(self.steps), index
            value.is_local = value.is_activation = True
            step.products[index] = value
            computation.layouts[index] = View.of(result), value.nbytes
        self.steps.append(step)
        return step

    def let_go(self) -> None:
        """Gives up the tensors that the steps hold."""
        for step in self.steps:
            step.reads.clear()
        for value in self._values.values():
            value.alias = None
        self._aliases.clear()
        self._falsely_written.clear()

    def _read(
        self, step: TapeStep, candidate: RecomputeCandidate, index: int, tensor: Tensor
    ) -> Read:
        """Returns the record of one source.

        A weight, a buffer or an input may be written after its layer, so a small one is copied.
        """
        storage = tensor.untyped_storage()
        view = View.of(tensor)
        version = tensor_state.version(tensor)
        value = self.value_in(storage)
        if value is None or value.version != version:
            value = self._replace(storage, version)
        is_weight = self._is_weight(tensor, storage)
        if self._record_use(value) is not None and not is_weight:
            return Read(view, value, None)
        base = tensor_state.view_base(tensor)
        if not is_weight and value.is_written and base is not tensor and base.grad_fn is None:
            # It may be part of a scratch buffer that the next layer fills again, as Megatron's is.
            step.is_void |= value.nbytes >= SMALLEST_MOVED
        if (node := base.grad_fn) is not None and not is_weight:
            value.is_activation = True
            value.is_local |= autograd_state.node_number(node) >= self._first_node
        if not (value.is_local or value.title) and base.requires_grad:
            value.title = self._title_of_input()
        is_exposed = not (value.is_local or node or index in candidate.private)
        if is_exposed or tensor.device != self.device.where:
            if tensor.numel() == 0 or view.extent < SMALLEST_MOVED or not value.nbytes:
                return Read(view, None, copy_of(tensor, view))
            # A forward that updates it will do so again, perhaps before this one's backward.
            step.is_void |= value.is_updated
        if is_exposed and storage in self._falsely_written:
            tensor = view.on(storage)
            tensor_state.set_version(tensor, version)
        elif isinstance(tensor, nn.Parameter) or not is_weight:  # `.data` may be assigned
            tensor = dispatch.alias_of(tensor)
        if is_weight:
            self._weights.append((storage, step))
        else:
            value.alias = OwnAlias(tensor)
            self._aliases.append(value.alias)
        return Read(view, value, tensor, is_weight)

    def _record_use(self, value: Value | None) -> TapeStep | None:
        if value is None or value.maker is None:
            return None
        maker = self.steps[value.maker]
        if maker.expires_at is not None:
            maker.is_void = True
        return maker

    def _new_value(self, result: Tensor, storage: torch.UntypedStorage, title: str) -> Value:
        value = self._values[id(storage)] = Value(storage, tensor_state.version(result))
        value.title = title
        value.is_local = value.is_activation = True
        return value

    def _replace(self, storage: torch.UntypedStorage, version: int) -> Value:
        earlier = self.value_in(storage)
        value = self._values[id(storage)] = Value(storage, version)
        if earlier is not None:
            earlier.is_overwritten = True
            value.is_local, value.is_activation = earlier.is_local, earlier.is_activation
            value.is_written = earlier.is_written  # a collective counts no version
        return value
