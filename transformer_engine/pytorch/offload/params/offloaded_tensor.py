"""A tensor that says that it is on the device, while its values may be in a host buffer.

It stands for a gradient, for optimizer state, for a view of an offloaded weight, or for something
made from those. It sees every operator, even those that autograd and DDP call from C++, and brings
the values for each. See Note [One rule].
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch import dispatch, private, subclasses, tensor_state
from ..._torch.compiler import never_compiled
from ..platform.settings import SMALLEST_MOVED
from ..platform.threads import exclusive
from ..platform.views import View, bytes_of, has_plain_storage, tensors_in
from ..tensors.ledger import Kind
from ..tensors.resources import DeviceResources
from . import clipping
from .persistent import PersistentHandle
from .transfer_queue import TransferQueue

READ_NO_VALUES = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
}
ON_LISTS = "_foreach_", "_fused_", "_amp_foreach_"  # they treat each place in their lists alone
_SCALINGS = {"mul_", "div_", "_foreach_mul_", "_foreach_div_"}


class _Fields(Tensor):
    """Keeps these out of ``__dict__`` and ``__slots__``, both of which checkpointers copy."""

    __slots__ = ("_addressed", "geometry", "handle", "on_write", "queue")


class OffloadedTensor(_Fields):
    """One view of a persistent handle, which it keeps alive. Its views are such tensors too."""

    __slots__ = ()
    handle: PersistentHandle
    geometry: View
    queue: TransferQueue
    on_write: Callable[[], None] | None  # counts a version for the Parameter that it is a view of

    def __new__(cls, handle: PersistentHandle, geometry: View, on_write: Any = None) -> Any:
        self = _hollow(geometry, handle.queue.device.where)
        self.queue, self.handle, self.geometry = handle.queue, handle, geometry
        self.on_write = on_write
        handle.users.add(self)
        return self

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _dispatch(operator, args, kwargs or {})

    @exclusive
    def real_tensor(self, may_write: bool = True) -> Tensor:
        """Returns an ordinary tensor. The values stay on the device for as long as it lives."""
        tensor = self.queue.tensor(self.handle, self.geometry)
        if may_write:
            self.handle.record_write()
        return tensor

    @exclusive
    def on_host(self) -> Tensor:
        """Returns an ordinary tensor on its host buffer, or on the device if it has to stay."""
        self.queue.record_present(self.handle)
        tensor = None if self.queue.is_wanted(self.handle) else self.handle.on_host(self.geometry)
        return self.real_tensor() if tensor is None else tensor

    @exclusive
    def released(self) -> Tensor:
        """Returns an ordinary tensor on the device, where the values now stay for good."""
        self.handle.release()
        return self.handle.tensor(self.geometry)

    # As a StorageUser

    def hold_on(self, storage: torch.UntypedStorage) -> float:
        return 0

    def hide(self) -> None:
        pass

    def release(self) -> None:
        """Takes real memory, for C++ code that copies a tensor's storage without asking."""
        subclasses.lend_storage(self, self.real_tensor())

    # These need memory, and never reach the dispatcher.

    @property
    def data(self) -> Tensor:
        if self.queue.may_launch_kernels or self.handle.is_released:
            return self.real_tensor()
        return self._alias(self.handle)

    @data.setter
    @exclusive
    def data(self, value: Tensor) -> None:
        if value.device != self.device:
            raise RuntimeError(
                "An offloaded gradient or optimizer state cannot move to another device through "
                ".data. Assign to .grad or to the state's key, or move the whole model."
            )
        values = value.data
        values = values.real_tensor() if type(values) is OffloadedTensor else values
        values = values if has_plain_storage(values) else torch.empty_like(self).copy_(values)
        handle = self.queue.adopt_like(self.handle, values.untyped_storage())
        if handle.nbytes < SMALLEST_MOVED:
            handle.keep_on_device(True)
        self._become(handle, View.of(values))

    def _become(self, handle: PersistentHandle, geometry: View) -> None:
        with private.no_torch_dispatch():
            private.tensor_data.__set__(self, _hollow(geometry, self.device))
        self.handle.users.remove(self)
        self.handle, self.geometry = handle, geometry
        handle.users.add(self)

    @exclusive
    def _alias(self, handle: PersistentHandle) -> "OffloadedTensor":
        return OffloadedTensor(handle, self.geometry)

    @exclusive
    def _addressable(self) -> Tensor:
        """Returns a tensor whose address stays true until the running layer or step ends.

        safetensors and transformers take every address of a ``state_dict``, to find tied tensors.
        So once those fill half of the free memory, and if no kernel needs it, the address is the
        host buffer's. The other half is for what comes before the next pass, such as sharding.
        """
        queue, handle = self.queue, self.handle
        has_room = handle.storage is not None or queue.has_room_to_address(handle.nbytes)
        is_real = queue.may_launch_kernels or (has_room and not handle.is_lent)
        tensor = self.real_tensor() if is_real else self.on_host()
        queue.addressed.append(tensor)
        if not (queue.may_launch_kernels or threading.current_thread() is threading.main_thread()):
            self._addressed = tensor  # a writer in the background outlasts the step
        return tensor

    def data_ptr(self) -> int:
        return self._addressable().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._addressable().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self.real_tensor().numpy(force=force)

    def tolist(self) -> Any:
        return self.real_tensor(False).tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.real_tensor().__dlpack__(**options)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._like_this(self.real_tensor(False)))

    def __format__(self, spec: str) -> str:
        return format(self._like_this(self.real_tensor(False)), spec)

    def as_subclass(self, cls: Any) -> Any:
        return self.real_tensor().requires_grad_(self.requires_grad).as_subclass(cls)

    def __copy__(self) -> Tensor:
        return self._like_this(self._alias(self.handle))

    def _like_this(self, other: Tensor) -> Tensor:
        vars(other).update(vars(self))
        return other.requires_grad_(self.requires_grad)

    @exclusive
    def __deepcopy__(self, memo: Any) -> Tensor:
        """Copies the whole storage once, as torch does, so that the copies of ties are tied."""
        real = self.real_tensor(False)
        if self.handle.is_released:
            return real.__deepcopy__(memo)
        if self.handle not in memo:
            storage = bytes_of(real.untyped_storage()).clone().untyped_storage()
            copy = memo[self.handle] = self.queue.adopt_like(self.handle, storage)
            copy.is_in_a_wrapper = self.handle.is_in_a_wrapper
        return self._like_this(self._alias(memo[self.handle]))

    @exclusive
    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._like_this(self.for_saving()).__reduce_ex__(protocol)

    def for_saving(self) -> Tensor:
        """Returns a tensor that loads on the device, unless what is offloaded could never fit."""
        tensor, queue = self.on_host(), self.queue
        if tensor.device != self.device:
            fits = self.handle.is_in_a_wrapper or queue.would_fit(queue.handles())
            subclasses.save_as_on(self.device if fits else tensor.device, tensor)
        return tensor


def _hollow(geometry: View, where: torch.device) -> Any:
    dtype, shape, stride, offset, *_ = geometry
    with torch.inference_mode(False):
        tensor = subclasses.make_hollow(OffloadedTensor, shape, stride, dtype, where, offset)
    private.forbid_data_pointer(tensor)
    return tensor


def can_be_offloaded(tensor: Any, where: torch.device) -> bool:
    """Returns whether it is a large, ordinary tensor on this device, with a storage to itself."""
    is_plain = type(tensor) is Tensor and not tensor.requires_grad and tensor.device == where
    return is_plain and has_plain_storage(tensor) and fills_its_storage(tensor)


def fills_its_storage(tensor: Tensor) -> bool:
    is_plain = not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.untyped_storage().nbytes() == tensor.nbytes >= SMALLEST_MOVED


def offloaded(
    tensor: Tensor, kind: Kind, queue: TransferQueue, resources: DeviceResources
) -> OffloadedTensor:
    """Returns a tensor to use in this one's place. Its values can be evicted once this has died."""
    if type(tensor) is OffloadedTensor:
        return tensor
    handle = queue.adopt(resources, tensor.untyped_storage(), kind)
    return OffloadedTensor(handle, View.of(tensor))


@exclusive
def offload_results(
    results: Any, operands: Sequence[OffloadedTensor], arguments: Any, is_a_part: bool = False
) -> Any:
    """Replaces each new tensor that has an operand's shape with an offloaded one.

    A layer's kernels and an optimizer's slice need their results at once, so those stay as they
    are. Only the sum of two gradients does not, since backward may keep it for long. A result that
    ``is_a_part`` of the first operand, as a shard is, counts as having its shape.
    """
    thread = threading.get_ident()
    by_shape = {
        operand.shape: operand
        for operand in operands
        if not operand.handle.is_released
        and (operand.queue.scheduled_thread != thread or _is_summed_in_backward(operand))
    }
    given = tensors_in(arguments) if by_shape else ()
    if not by_shape or (torch.is_grad_enabled() and any(each.requires_grad for each in given)):
        return results

    def replace(result: Tensor) -> Tensor:
        if type(result) is not Tensor:
            return result
        like = by_shape.get(operands[0].shape if is_a_part else result.shape)
        if like is None or not can_be_offloaded(result, like.device):
            return result
        storage = result.untyped_storage()
        if any(result is each for each in given) or tensor_state.tensors_sharing(storage) > 1:
            return result
        return OffloadedTensor(like.queue.adopt_like(like.handle, storage), View.of(result))

    return private.tree_map_only(Tensor, replace, results)


def _is_summed_in_backward(operand: OffloadedTensor) -> bool:
    return operand.handle.kind is Kind.STREAMED_GRADIENT and private.backward_number() >= 0


# Operators


@exclusive
def _dispatch(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    schema = dispatch.schema_of(operator)
    assert schema is not None
    first = args[0] if args else None
    if schema.name == "_has_compatible_shallow_copy_type" and type(args[1]) is OffloadedTensor:
        args[1].release()  # outside inference mode, TorchSupport hears of it first
    if type(first) is OffloadedTensor:
        if torch.Tag.inplace_view in operator.tags:
            return _change_geometry(operator, schema.name, first, args[1:], kwargs)
        if schema.is_view:
            result = dispatch.decomposed(operator, first.device.type, args, kwargs)
            return _view(operator, first, args[1:], kwargs) if result is NotImplemented else result
        if schema.name in READ_NO_VALUES:
            where = kwargs.get("device") or first.device
            result = operator(_on_meta(first), *args[1:], **kwargs | {"device": where})
            return offload_results(result, [first], (), _is_for_a_part(result, first))
        if schema.name == "_to_copy" and not first.is_cpu:
            return _within_the_host_budget(_run(operator, args, kwargs), first)
    if schema.name in _SCALINGS and not kwargs:
        return _scale(operator, schema.name, *args)
    if schema.name == "_foreach_norm" and "out" not in kwargs:
        return _norms(operator, args, kwargs)
    if (
        schema.name == "cat"
        and not kwargs
        and args[1:] in ((), (0,))
        and _are_like_vectors(args[0])
    ):
        return _joined(args[0])
    if schema.name.startswith(ON_LISTS) and isinstance(first, list):
        return _run_in_slices(operator, args, kwargs)
    return _run(operator, args, kwargs)


def _within_the_host_budget(result: Tensor, source: OffloadedTensor) -> Tensor:
    """A pinned copy is left alone, since it may yet be under way."""
    if not can_be_offloaded(result, torch.device("cpu")) or result.is_pinned():
        return result
    storage = source.handle.resources.within_the_host_budget(result.untyped_storage())
    return result if storage is result.untyped_storage() else View.of(result).on(storage)


def _is_for_a_part(new: Tensor, old: Tensor) -> bool:
    """Returns whether it is made as a shard of the old one is, and not as an activation."""
    cuts = [size <= whole for size, whole in zip(new.shape, old.shape) if size != whole]
    return new.dim() == old.dim() and cuts == [True] and not torch.is_grad_enabled()


def _on_meta(tensor: OffloadedTensor) -> Tensor:
    return tensor.geometry.on(torch.UntypedStorage(tensor.handle.nbytes, device="meta"))


def _view(operator: Any, base: OffloadedTensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def view(result: Tensor) -> OffloadedTensor:
        return OffloadedTensor(base.handle, View.of(result), base.on_write)

    return private.tree_map_only(Tensor, view, operator(_on_meta(base), *args, **kwargs))


def _change_geometry(
    operator: Any, name: str, tensor: OffloadedTensor, args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor:
    changed = None if name == "set_" else operator(_on_meta(tensor), *args, **kwargs)
    if changed is None or changed.untyped_storage().nbytes() > tensor.handle.nbytes:
        raise RuntimeError(
            f"{name}() cannot give an offloaded tensor more memory. Assign to .data."
        )
    tensor._become(tensor.handle, View.of(changed))
    return tensor


def _offloaded_in(structure: Any) -> list[OffloadedTensor]:
    return [leaf for leaf in private.tree_flatten(structure)[0] if type(leaf) is OffloadedTensor]


def by_queue(users: Sequence[Any]) -> dict[TransferQueue, list[PersistentHandle]]:
    """Groups the handles of some tensors or guards, which may be on several devices."""
    handles: dict[TransferQueue, list[PersistentHandle]] = {}
    for user in users:
        handles.setdefault(user.queue, []).append(user.handle)
    return handles


def _run(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = _offloaded_in((args, kwargs))
    queues, call = by_queue(tensors), object()
    try:
        for queue, handles in queues.items():
            queue.prefetch_now(call, handles)
        result = _run_on_the_device(operator, args, kwargs, tensors)
    finally:
        for queue in queues:
            queue.forget(call)
    for queue, handles in queues.items():
        queue.end_use(handles)
    return offload_results(result, tensors, (args, kwargs))


def _run_on_the_device(
    operator: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[OffloadedTensor]
) -> Any:
    real = {id(tensor): tensor.handle.tensor(tensor.geometry) for tensor in tensors}
    for tensor in _written(operator, args, kwargs):
        tensor.handle.record_known_write()
        if tensor.on_write is not None:
            tensor.on_write()
    args, kwargs = private.tree_map_only(OffloadedTensor, lambda t: real[id(t)], (args, kwargs))
    given = {id(real[id(tensor)]): tensor for tensor in tensors}
    schema = dispatch.schema_of(operator)
    assert schema is not None
    result = schema.call(*args, **kwargs)
    return private.tree_map_only(Tensor, lambda t: given.get(id(t), t), result)


def _written(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[OffloadedTensor]:
    # Collectives do not say what they write, and set_ gives another tensor the memory.
    if "c10d" in operator.namespace or operator.name().startswith("aten::set_"):
        return _offloaded_in((args, kwargs))
    written = _offloaded_in(dispatch.written_arguments(operator, args, kwargs))
    is_fused_step = "_fused_" in operator.name() and isinstance(args[0], list)
    if is_fused_step and kwargs.get("grad_scale") is None:
        gradients = set(map(id, args[1]))  # which it writes only to unscale them
        return [tensor for tensor in written if id(tensor) not in gradients]
    return written


def _run_in_slices(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = _offloaded_in((args, kwargs))
    is_prefetched = all(tensor.queue.is_wanted(tensor.handle) for tensor in tensors)
    # One form takes a number for each place in a tensor, which is not to be sliced like a list.
    has_numbers = any(isinstance(each, Tensor) and each.numel() > 1 for each in args)
    if has_numbers or "out" in kwargs or is_prefetched:
        return _run(operator, args, kwargs)
    queue, items = tensors[0].queue, []
    for place, members in enumerate(
        zip(*(each for each in args if isinstance(each, list) and each))
    ):
        handles = [tensor.handle for tensor in _offloaded_in(members) if tensor.queue is queue]
        items.append((place, handles, sum(handle.nbytes for handle in handles)))
    results: list[Tensor] = []
    with contextlib.closing(queue.in_slices(items)) as slices:
        for places in slices:
            span = slice(places[0], places[-1] + 1)
            part = [each[span] if isinstance(each, list) else each for each in args]
            results += _run(operator, part, kwargs) or ()
    return results or None


def _are_like_vectors(tensors: Sequence[Tensor]) -> bool:
    kinds = {(tensor.dim(), tensor.dtype, tensor.device) for tensor in tensors}
    is_known = all(type(tensor) in (Tensor, OffloadedTensor) for tensor in tensors)
    return is_known and len(tensors) > 2 and len(kinds) == tensors[0].dim() == 1


def _joined(vectors: Sequence[Tensor]) -> Tensor:
    """Concatenates without having them all on the device, as when DDP broadcasts the weights."""
    sizes = [len(vector) for vector in vectors]
    result = torch.empty(sum(sizes), dtype=vectors[0].dtype, device=vectors[0].device)
    private.copy_each(result.split(sizes), vectors)
    return result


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
    left = [tensor for tensor in targets if not _postpone_scaling(operator, tensor, factor)]
    if is_list:
        return _run_in_slices(operator, (left, factor), {}) if left else None
    return _run(operator, (target, factor), {}) if left else target


def _postpone_scaling(operator: Any, tensor: Tensor, factor: Any) -> bool:
    if type(tensor) is not OffloadedTensor or tensor.on_write is not None:
        return False
    return clipping.postpone_scaling(tensor.handle, tensor.geometry, operator, factor)


def _norms(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    call = clipping.NormCall(operator, tuple(args[1:]), kwargs)
    known: list[Any] = [None] * len(args[0])
    for place, tensor in enumerate(args[0]):
        if type(tensor) is OffloadedTensor and tensor.handle.kind is Kind.STREAMED_GRADIENT:
            tensor.queue.norm_call = call
            known[place] = tensor.handle.summary_for((call, tensor.geometry))
    left = [tensor for tensor, norm in zip(args[0], known) if norm is None]
    found = iter(_run_in_slices(operator, (left, *args[1:]), kwargs) if left else ())
    return [next(found) if norm is None else norm for norm in known]
