"""Finds how much memory a layer needs before it has ever run, by running it on fake tensors."""

import copy
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._torch import checkpoint_bypass, dispatch, fake_calls, private
from ..._torch.compiler import never_compiled
from ..params.offloaded_param import OWNER, own_class
from ..params.offloaded_tensor import OffloadedTensor
from ..platform.notices import log
from ..platform.views import has_plain_storage, is_a_record, tensors_in, tensors_of
from .side_effects import CannotUndo, SideEffects

# Unlike their kernels, these take fake tensors of mixed dtypes.
_PRODUCTS = [getattr(torch.ops.aten, name) for name in ("mm", "addmm", "bmm", "convolution")]


class LayerBytes(NamedTuple):
    """The memory of one layer's forward and backward, apart from weights and their gradients."""

    saved: float
    peak: float


class Allocations(dispatch.OperatorMode):
    """Lists the storages that operators make, and after each operator those that are alive."""

    def __init__(self, known: list[Tensor]) -> None:
        self.sizes = [0] * len(known)
        self.timeline: list[list[int]] = []
        self.saved: dict[int, list[int]] = {}  # with the length of the timeline at each save
        self.forward_length = 0  # of the timeline
        self._storages = dict(enumerate(weakref.ref(each.untyped_storage()) for each in known))

    def number_of(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        for number, ref in self._storages.items():
            if ref() is storage:
                return number
        self._storages[len(self.sizes)] = weakref.ref(storage)
        self.sizes.append(storage.nbytes())
        return len(self.sizes) - 1

    @never_compiled
    def __torch_dispatch__(
        self, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = self.call(overload, args, kwargs or {})
        if overload.namespace == "prim":  # a fake tensor's own questions
            return result
        for tensor in tensors_in(result):
            self.number_of(tensor)
        self._storages = {n: ref for n, ref in self._storages.items() if ref() is not None}
        self.timeline.append(list(self._storages))
        return result

    def call(self, overload: Any, args: Any, kwargs: Any) -> Any:
        if overload.name() == "aten::_grouped_mm":  # which takes fakes only in bfloat16
            halves = (matrix.bfloat16() for matrix in args[:2])
            return overload(*halves, *args[2:], **kwargs).to(args[0].dtype)
        return overload(*args, **kwargs)

    def follow(
        self, forward: Callable[[], Any], inputs: Sequence[Tensor], weights: Sequence[Tensor]
    ) -> LayerBytes:
        """Runs ``forward``, and a backward from all that it returns."""

        def pack(tensor: Tensor) -> Tensor:
            self.saved.setdefault(self.number_of(tensor), []).append(len(self.timeline))
            return tensor.detach()

        for hidden in inputs:  # as it will in all layers but perhaps the first
            self.number_of(hidden.requires_grad_())
        with self:  # type: ignore[attr-defined]
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
                outputs = [tensor for tensor in tensors_in(forward()) if tensor.requires_grad]
            self.forward_length = len(self.timeline)
            gradients = fake_calls.gradients(outputs, [*inputs, *weights])[len(inputs) :]
        for gradient in tensors_in(gradients):
            self.sizes[self.number_of(gradient)] = 0
        peak = max(sum(self.sizes[number] for number in alive) for alive in self.timeline)
        return LayerBytes(sum(self.sizes[number] for number in self.saved), peak)


class _BesideARealPass(Allocations):
    """Stops at what would harm the real pass, or would not be what that does."""

    def call(self, overload: Any, args: Any, kwargs: Any) -> Any:
        written = tensors_in(dispatch.written_arguments(overload, args, kwargs))
        if "c10d" in overload.namespace or not all(map(fake_calls.is_fake, written)):
            raise RuntimeError("it communicates, or writes a tensor that is not its own")
        if overload.overloadpacket in _PRODUCTS and len({t.dtype for t in tensors_in(args)}) > 1:
            raise RuntimeError("its weights have another dtype, so a hook must be casting them")
        return super().call(overload, args, kwargs)


def measure(layer: nn.Module, arguments: Any, where: torch.device) -> LayerBytes | None:
    """Returns None if the layer cannot run so, as when it depends on values.

    It runs on a thread of its own, which has none of the caller's hooks, modes and checkpoints.
    """
    dtype = torch.get_autocast_dtype(where.type) if torch.is_autocast_enabled(where.type) else None
    with ThreadPoolExecutor(1, "te-fake-pass") as thread:
        try:
            return thread.submit(_measure, layer, arguments, where, dtype).result()
        except (Exception, CannotUndo) as error:
            reason = str(error).partition("\n")[0]
            log.info("%s cannot run on fake tensors: %s", type(layer).__name__, reason)
            return None


class Fakes:
    """Makes one fake for each tensor, on the tensor's own device unless it is given one."""

    def __init__(self, where: torch.device | None = None) -> None:
        self._where = where
        self._made: dict[int, Tensor] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._made:
            with private.no_torch_function():
                self._made[id(tensor)] = self._of(tensor)
        return self._made[id(tensor)]

    def _of(self, tensor: Any) -> Tensor:
        """Returns a fake with the attributes of a quantised weight, or a wrapper around fakes."""
        if hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "device_mesh"):
            names, rest = tensor.__tensor_flatten__()
            inner = {name: self._of(getattr(tensor, name)) for name in names}
            return type(tensor).__tensor_unflatten__(inner, rest, tensor.shape, tensor.stride())
        if not (has_plain_storage(tensor) or type(tensor) is OffloadedTensor):
            raise RuntimeError(f"it has a {type(tensor).__name__}")
        twin = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._where or tensor.device)
        if own_class(tensor) not in (Tensor, nn.Parameter, OffloadedTensor):
            vars(twin).update({k: self._within(v) for k, v in vars(tensor).items() if k != OWNER})
        return twin.requires_grad_(tensor.requires_grad)

    def _within(self, value: Any) -> Any:
        if is_a_record(value):
            value = copy.copy(value)
            vars(value).update({key: self._within(item) for key, item in vars(value).items()})
        return self._of(value) if isinstance(value, Tensor) else value


def _measure(layer: nn.Module, arguments: Any, where: torch.device, dtype: Any) -> LayerBytes:
    fake = Fakes()
    torch.autocast_increment_nesting()  # or the end of our block would empty the shared cache
    autocast = torch.autocast(where.type, dtype, enabled=dtype is not None, cache_enabled=False)
    with fake_calls.fake_tensors(), checkpoint_bypass.as_inside(layer):
        twin = fake_calls.bare_twin(layer, fake)
        args, kwargs = private.tree_map_only(Tensor, fake, arguments)
        inputs = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()]
        weights = [weight for weight in twin.parameters() if weight.requires_grad]

        def forward() -> Any:
            with autocast:
                return twin.forward(*args, **kwargs)

        allocations = _BesideARealPass(tensors_of(twin))
        with SideEffects():
            return allocations.follow(forward, inputs[:1], weights)
