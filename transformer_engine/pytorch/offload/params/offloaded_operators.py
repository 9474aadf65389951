"""Defines what torch's operators do to an ``OffloadedTensor``.

Views, and tensors of the same shape, need no values. Lists run a slice at a time, and clipping
spares gradients a trip. Any other operator brings its arguments, and runs on the device's copies.
"""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch import dispatch, private, tensor_state
from ..platform.threads import exclusive
from ..platform.views import View, tensors_in
from ..tensors.ledger import Kind
from . import clipping
from .offloaded_base import OffloadedBase, can_be_offloaded
from .persistent import PersistentHandle
from .transfer_queue import TransferQueue

READ_NO_VALUES = {
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
}
ON_LISTS = "_foreach_", "_fused_", "_amp_foreach_"  # they treat each place in their lists alone
_SCALINGS = {"mul_", "div_", "_foreach_mul_", "_foreach_div_"}


@exclusive
def run(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an operator that has an offloaded tensor among its arguments."""
    schema = dispatch.schema_of(operator)
    assert schema is not None
    first = args[0] if args else None
    if schema.name == "_has_compatible_shallow_copy_type" and isinstance(args[1], OffloadedBase):
        args[1].release()  # outside inference mode, TorchSupport hears of it first
    if isinstance(first, OffloadedBase):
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
            return _within_the_host_budget(_run_whole(operator, args, kwargs), first)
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
    return _run_whole(operator, args, kwargs)


@exclusive
def offload_results(
    results: Any, operands: Sequence[OffloadedBase], arguments: Any, is_a_part: bool = False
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
        return type(like)(like.queue.adopt_like(like.handle, storage), View.of(result))

    return private.tree_map_only(Tensor, replace, results)


def _is_summed_in_backward(operand: OffloadedBase) -> bool:
    return operand.handle.kind is Kind.STREAMED_GRADIENT and private.backward_number() >= 0


def _within_the_host_budget(result: Tensor, source: OffloadedBase) -> Tensor:
    """A pinned copy is left alone, since it may yet be under way."""
    if not can_be_offloaded(result, torch.device("cpu")) or result.is_pinned():
        return result
    storage = source.handle.resources.within_the_host_budget(result.untyped_storage())
    return result if storage is result.untyped_storage() else View.of(result).on(storage)


def _is_for_a_part(new: Tensor, old: Tensor) -> bool:
    """Returns whether it is made as a shard of the old one is, and not as an activation."""
    cuts = [size <= whole for size, whole in zip(new.shape, old.shape) if size != whole]
    return new.dim() == old.dim() and cuts == [True] and not torch.is_grad_enabled()


def _on_meta(tensor: OffloadedBase) -> Tensor:
    return tensor.geometry.on(torch.UntypedStorage(tensor.handle.nbytes, device="meta"))


def _view(operator: Any, base: OffloadedBase, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def view(result: Tensor) -> OffloadedBase:
        return type(base)(base.handle, View.of(result), base.on_write)

    return private.tree_map_only(Tensor, view, operator(_on_meta(base), *args, **kwargs))


def _change_geometry(
    operator: Any, name: str, tensor: OffloadedBase, args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor:
    changed = None if name == "set_" else operator(_on_meta(tensor), *args, **kwargs)
    if changed is None or changed.untyped_storage().nbytes() > tensor.handle.nbytes:
        raise RuntimeError(
            f"{name}() cannot give an offloaded tensor more memory. Assign to .data."
        )
    tensor._become(tensor.handle, View.of(changed))
    return tensor


def _offloaded_in(structure: Any) -> list[OffloadedBase]:
    return [leaf for leaf in private.tree_flatten(structure)[0] if isinstance(leaf, OffloadedBase)]


def by_queue(users: Sequence[Any]) -> dict[TransferQueue, list[PersistentHandle]]:
    """Groups the handles of some tensors or guards, which may be on several devices."""
    handles: dict[TransferQueue, list[PersistentHandle]] = {}
    for user in users:
        handles.setdefault(user.queue, []).append(user.handle)
    return handles


def _run_whole(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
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
    operator: Any, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[OffloadedBase]
) -> Any:
    real = {id(tensor): tensor.handle.tensor(tensor.geometry) for tensor in tensors}
    for tensor in _written(operator, args, kwargs):
        tensor.handle.record_known_write()
        if tensor.on_write is not None:
            tensor.on_write()
    args, kwargs = private.tree_map_only(OffloadedBase, lambda t: real[id(t)], (args, kwargs))
    given = {id(real[id(tensor)]): tensor for tensor in tensors}
    schema = dispatch.schema_of(operator)
    assert schema is not None
    result = schema.call(*args, **kwargs)
    return private.tree_map_only(Tensor, lambda t: given.get(id(t), t), result)


def _written(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[OffloadedBase]:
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
        return _run_whole(operator, args, kwargs)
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
            results += _run_whole(operator, part, kwargs) or ()
    return results or None


def _are_like_vectors(tensors: Sequence[Tensor]) -> bool:
    kinds = {(tensor.dim(), tensor.dtype, tensor.device) for tensor in tensors}
    is_known = all(type(each) is Tensor or isinstance(each, OffloadedBase) for each in tensors)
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
        return (_run_in_slices if is_list else _run_whole)(operator, (target, factor), {})
    if isinstance(factor, Tensor):
        factor = factor.clone()
    targets = target if is_list else [target]
    left = [tensor for tensor in targets if not _postpone_scaling(operator, tensor, factor)]
    if is_list:
        return _run_in_slices(operator, (left, factor), {}) if left else None
    return _run_whole(operator, (target, factor), {}) if left else target


def _postpone_scaling(operator: Any, tensor: Tensor, factor: Any) -> bool:
    if not isinstance(tensor, OffloadedBase) or tensor.on_write is not None:
        return False
    return clipping.postpone_scaling(tensor.handle, tensor.geometry, operator, factor)


def _norms(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    call = clipping.NormCall(operator, tuple(args[1:]), kwargs)
    known: list[Any] = [None] * len(args[0])
    for place, tensor in enumerate(args[0]):
        if isinstance(tensor, OffloadedBase) and tensor.handle.kind is Kind.STREAMED_GRADIENT:
            tensor.queue.norm_call = call
            known[place] = tensor.handle.summary_for((call, tensor.geometry))
    left = [tensor for tensor, norm in zip(args[0], known) if norm is None]
    found = iter(_run_in_slices(operator, (left, *args[1:]), kwargs) if left else ())
    return [next(found) if norm is None else norm for norm in known]
