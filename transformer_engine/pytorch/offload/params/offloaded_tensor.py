"""A tensor that says it is on the device, while its values live in a home.

It stands in for a gradient, for optimizer state, and for a view of a streamed weight. It sees every
operator, even those that autograd and DDP call from C++, and brings the values for each.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch import dispatch, private, subclasses
from ..._torch.compiler import never_compiled
from ..._torch.transforms import unobserved
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import View, has_plain_storage
from ..tensors.ledger import Kind
from . import clipping
from .persistent import PersistentHandle
from .transfer_queue import TransferQueue

_ON_LISTS = ("_foreach_", "_fused_", "_amp_foreach_")  # they treat each place in their lists alone
_READ_NO_VALUES = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
}
_SCALINGS = {"mul_", "div_", "_foreach_mul_", "_foreach_div_"}


class OffloadedTensor(Tensor):
    """One view of a lasting handle, which it keeps alive. A view of it is another stand-in."""

    handle: PersistentHandle
    geometry: View
    queue: TransferQueue
    on_write: Callable[[], None] | None  # counts a version for the tensor that it is a view of

    def __new__(
        cls,
        queue: TransferQueue,
        handle: PersistentHandle,
        geometry: View,
        on_write: Callable[[], None] | None = None,
    ) -> "OffloadedTensor":
        where = queue.resources.device.where
        with torch.inference_mode(False):
            self = subclasses.make_hollow(
                cls, geometry.shape, geometry.stride, geometry.dtype, where, geometry.offset
            )
        private.forbid_data_pointer(self)
        self.queue, self.handle, self.geometry, self.on_write = (
            queue,
            handle,
            geometry,
            on_write,
        )
        return self

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _dispatch(operator, args, kwargs or {})

    @unobserved
    def real_tensor(self) -> Tensor:
        """An ordinary tensor on the device. The values stay there for as long as it lives."""
        self.queue.touch([self.handle])
        tensor = self.handle.tensor(self.geometry)
        self.handle.record_write()
        return tensor

    @unobserved
    def on_host(self) -> Tensor:
        """An ordinary tensor on its home, or on the device if it cannot leave."""
        self.queue.record_present(self.handle)
        tensor = self.handle.on_host(self.geometry)
        return self.real_tensor() if tensor is None else tensor

    @unobserved
    def settled(self) -> Tensor:
        """An ordinary tensor on the device, where the values now stay for good."""
        self.handle.settle()
        return self.handle.tensor(self.geometry)

    def take_memory(self) -> None:
        """For C++ code that copies a tensor's storage. The values stay for as long as it lives."""
        subclasses.lend_storage(self, self.real_tensor())

    def _exposed(self) -> Tensor:
        tensor = self.real_tensor()
        self.handle.is_exposed = True
        return tensor

    # These need memory, and never reach the dispatcher.

    @property
    def data(self) -> Tensor:
        return self.real_tensor()

    @data.setter
    def data(self, value: Tensor) -> None:
        if value is self:
            return
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(
                "A gradient or optimizer state that is kept off the device cannot take another "
                "shape, dtype or device through .data. Assign to .grad or to the state's key, or "
                "convert the whole model, or call remove() on its handle first."
            )
        if not self._shows_the_same_as(value):
            with torch.no_grad():
                copy = torch.empty_like(self).copy_(value)
            self.handle = PersistentHandle(
                self.queue.resources, copy.untyped_storage(), self.handle.kind
            )
            self.geometry = View.of(copy)
            self.queue.add(self.handle)

    def _shows_the_same_as(self, other: Tensor) -> bool:
        is_same_memory = has_plain_storage(other) and other.untyped_storage() is self.handle.storage
        return is_same_memory and View.of(other) == self.geometry

    def data_ptr(self) -> int:
        return self._exposed().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._exposed().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self.real_tensor().numpy(force=force)

    def tolist(self) -> Any:
        return self.real_tensor().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.real_tensor().__dlpack__(**options)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.real_tensor())

    # A copy or a pickle of all the state would not fit on the device.

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.on_host().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.handle.kind is Kind.STREAMED_WEIGHT:  # it has to match the tensor that wraps it
            return subclasses.rebuilt_on(self.device, self.on_host())
        return self.on_host().__reduce_ex__(protocol)


def can_leave(tensor: Any, where: torch.device) -> bool:
    """Whether it is a large, ordinary tensor on this device, with a storage to itself."""
    return (
        type(tensor) is Tensor
        and not tensor.requires_grad
        and tensor.device == where
        and has_plain_storage(tensor)
        and fills_its_storage(tensor)
    )


def fills_its_storage(tensor: Tensor) -> bool:
    is_plain = not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.untyped_storage().nbytes() == tensor.nbytes >= SMALLEST_MOVED


def offloaded_tensor_for(tensor: Tensor, kind: Kind, queue: TransferQueue) -> OffloadedTensor:
    """The tensor's values go home at the first sweep after it has died."""
    handle = PersistentHandle(queue.resources, tensor.untyped_storage(), kind)
    queue.add(handle)
    return OffloadedTensor(queue, handle, View.of(tensor))


# Operators


@unobserved
def _dispatch(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    schema = dispatch.schema_of(operator)
    assert schema is not None
    first = args[0] if args else None
    if torch.Tag.inplace_view in operator.tags and isinstance(first, OffloadedTensor):
        raise RuntimeError(
            f"{schema.name}() cannot change the shape or the memory of a tensor that is kept off "
            "the device. Use the form of it that returns a new tensor."
        )
    if schema.name == "_has_compatible_shallow_copy_type" and isinstance(args[1], OffloadedTensor):
        args[1].take_memory()  # see assignments.py, which hears of it outside inference mode
    if schema.is_view and isinstance(first, OffloadedTensor):
        result = dispatch.decomposed(operator, first.device.type, args, kwargs)
        return _view(operator, first, args[1:], kwargs) if result is NotImplemented else result
    if schema.name in _READ_NO_VALUES and isinstance(first, OffloadedTensor):
        where = kwargs.get("device") or first.device
        return operator(_on_meta(first), *args[1:], **kwargs | {"device": where})
    if schema.name in _SCALINGS and not kwargs:
        return _scale(operator, schema.name, *args)
    if schema.name == "_foreach_norm" and "out" not in kwargs:
        return _norms(operator, args, kwargs)
    if schema.name.startswith(_ON_LISTS) and isinstance(first, list):
        return _run_in_slices(operator, args, kwargs)
    return _run(operator, args, kwargs)


def _on_meta(tensor: OffloadedTensor) -> Tensor:
    return tensor.geometry.on(torch.UntypedStorage(tensor.handle.nbytes, device="meta"))


def _view(operator: Any, base: OffloadedTensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    results = operator(_on_meta(base), *args, **kwargs)
    return private.tree_map_only(
        Tensor,
        lambda each: OffloadedTensor(base.queue, base.handle, View.of(each), base.on_write),
        results,
    )


def _offloaded_in(structure: Any) -> list[OffloadedTensor]:
    return [each for each in private.tree_flatten(structure)[0] if type(each) is OffloadedTensor]


def _run(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = _offloaded_in((args, kwargs))
    handles: dict[TransferQueue, list[PersistentHandle]] = {}
    for tensor in tensors:
        handles.setdefault(tensor.queue, []).append(tensor.handle)
    for queue, own in handles.items():
        queue.touch(own, in_operator=True)
    result = _run_on_the_device(operator, args, kwargs, tensors)
    for queue, own in handles.items():
        queue.end_touch(own)
    return result


def _run_on_the_device(
    operator: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[OffloadedTensor]
) -> Any:
    real = {id(each): each.handle.tensor(each.geometry) for each in tensors}
    for tensor in _written(operator, args, kwargs):
        tensor.handle.record_write()
        if tensor.on_write is not None:
            tensor.on_write()
    args, kwargs = private.tree_map_only(OffloadedTensor, lambda t: real[id(t)], (args, kwargs))
    given = {id(real[id(each)]): each for each in tensors}
    result = operator(*args, **kwargs)
    return private.tree_map_only(Tensor, lambda each: given.get(id(each), each), result)


def _written(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[OffloadedTensor]:
    # Collectives do not say what they write, and set_ gives another tensor the memory.
    if "c10d" in operator.namespace or operator.name().startswith("aten::set_"):
        return _offloaded_in((args, kwargs))
    written = _offloaded_in(dispatch.written_arguments(operator, args, kwargs))
    if (
        "_fused_" in operator.name()
        and isinstance(args[0], list)
        and kwargs.get("grad_scale") is None
    ):
        gradients = set(map(id, args[1]))  # which a fused optimizer writes only to unscale them
        return [each for each in written if id(each) not in gradients]
    return written


def _run_in_slices(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = _offloaded_in((args, kwargs))
    lists = [each for each in args if isinstance(each, list) and each]
    # One form takes a number for each place in a tensor, which is not to be sliced like a list.
    has_numbers = any(isinstance(each, Tensor) and each.numel() > 1 for each in args)
    if has_numbers or "out" in kwargs or all(each.handle.storage is not None for each in tensors):
        return _run(operator, args, kwargs)
    items = []
    for place, members in enumerate(zip(*lists)):
        handles = [each.handle for each in members if type(each) is OffloadedTensor]
        items.append((place, handles, sum(each.nbytes for each in handles)))
    results: list[Tensor] = []
    with contextlib.closing(tensors[0].queue.in_slices(items, in_operator=True)) as slices:
        for places in slices:
            span = slice(places[0], places[-1] + 1)
            part = [each[span] if isinstance(each, list) else each for each in args]
            results += _run(operator, part, kwargs) or ()
    return results or None


def _scale(operator: Any, name: str, target: Any, factor: Any) -> Any:
    is_list = name.startswith("_foreach_")
    is_one_number = not isinstance(factor, list) and (
        not isinstance(factor, Tensor) or (type(factor) is Tensor and factor.dim() == 0)
    )
    if not is_one_number:
        return (_run_in_slices if is_list else _run)(operator, (target, factor), {})
    if isinstance(factor, Tensor):
        factor = factor.clone()
    targets = target if is_list else [target]
    left = [each for each in targets if not _postpone_scaling(operator, each, factor)]
    if is_list:
        return _run_in_slices(operator, (left, factor), {}) if left else None
    return _run(operator, (target, factor), {}) if left else target


def _postpone_scaling(operator: Any, tensor: Tensor, factor: Any) -> bool:
    if type(tensor) is not OffloadedTensor or tensor.on_write is not None:
        return False
    device = tensor.queue.resources.device
    return clipping.postpone_scaling(tensor.handle, tensor.geometry, device, operator, factor)


def _norms(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    call = clipping.NormCall(operator, tuple(args[1:]), kwargs)
    known: list[Any] = [None] * len(args[0])
    for place, each in enumerate(args[0]):
        if type(each) is OffloadedTensor and each.handle.kind is Kind.STREAMED_GRADIENT:
            each.queue.norm_call = call
            known[place] = clipping.known_norm(each.handle, each.geometry, call)
    left = [each for each, norm in zip(args[0], known) if norm is None]
    found = iter(_run_in_slices(operator, (left, *args[1:]), kwargs) if left else ())
    return [next(found) if norm is None else norm for norm in known]
