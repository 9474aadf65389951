"""Starts and ends the offloading of one weight, whatever its kind.

An ordinary Parameter is put under a guard. A quantised one has *parts*, such as its scales: the
tensors that it wraps, or that lie in its attributes. The large ones are replaced with offloaded
tensors.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._torch import private
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import View, has_plain_storage, inner_tensors, is_a_record
from ..stores.checkpoints import CheckpointFile, InCheckpoint
from ..tensors.ledger import Kind
from ..tensors.resources import DeviceResources
from . import guard
from .offloaded_param import handle_of, own_class, param_of
from .offloaded_tensor import OffloadedTensor, can_be_offloaded, fills_its_storage, offloaded
from .origin import Origin
from .persistent import PersistentHandle
from .transfer_queue import TransferQueue

_DEEPEST = 3  # of attributes, as in weight.quant_state.state2.absmax


class Part(NamedTuple):
    """A tensor, and the attribute that holds it."""

    owner: Any
    name: str
    tensor: Tensor


def held_by(owner: Any, depth: int = _DEEPEST) -> Iterator[Part]:
    """Yields the tensors in its attributes and theirs. It leaves out modules and Parameters."""
    for name, value in list(vars(owner).items()):
        if type(value) in (Tensor, OffloadedTensor):
            yield Part(owner, name, value)
        elif depth > 1 and is_a_record(value) and not name.startswith("_"):
            yield from held_by(value, depth - 1)


def _is_packed(weight: Tensor) -> bool:
    """Returns whether it is frozen, and of a class that gives its bytes a meaning of its own."""
    is_special = own_class(weight) not in (Tensor, nn.Parameter)
    return is_special and not weight.requires_grad and has_plain_storage(weight)


def large_parts(weight: Tensor) -> list[Part]:
    """Returns the parts of a quantised weight that are worth moving."""
    with private.no_torch_function():
        if _is_packed(weight):
            parts = [part for part in held_by(weight) if not _shows(part.tensor, weight)]
        else:
            parts = [Part(weight, *item) for item in (inner_tensors(weight) or {}).items()]
        return [part for part in parts if part.tensor.nbytes >= SMALLEST_MOVED]


def _shows(tensor: Tensor, weight: Tensor) -> bool:
    """Returns whether the tensor is another name for the weight's own bytes."""
    if (handle := handle_of(weight)) is not None and type(tensor) is OffloadedTensor:
        return tensor.handle is handle
    storage = weight.untyped_storage() if handle is None else handle.storage
    return has_plain_storage(tensor) and tensor.untyped_storage() is storage


def nbytes_of(weight: Tensor) -> int:
    """Returns the bytes that offloading it would free."""
    with private.no_torch_function():
        in_parts = sum(part.tensor.nbytes for part in large_parts(weight))
        return in_parts + (weight.nbytes if _is_packed(weight) or not in_parts else 0)


def handles_of(weight: Tensor) -> list[PersistentHandle]:
    tensors = [weight]
    if own_class(weight) is not nn.Parameter:
        tensors += [part.tensor for part in large_parts(weight)]
    return [handle for handle in map(handle_of, tensors) if handle is not None]


def checkpoint_places(
    weights: Iterable[Tensor], resources: DeviceResources
) -> list[tuple[Tensor, CheckpointFile, int]]:
    """Returns those that are mapped from a file and unchanged, each with its file and offset."""
    with private.no_torch_function():
        plain = [each for each in weights if type(each) is nn.Parameter and each.is_cpu]
        plain = [each for each in plain if has_plain_storage(each) and each.grad is None]
        plain = [w for w in plain if w.is_contiguous() and not w.untyped_storage().resizable()]
        places = resources.stores.checkpoints.find(plain) if plain else []
    return [(weight, *place) for weight, place in zip(plain, places) if place is not None]


def start_in_place(
    weights: Iterable[Tensor], queue: TransferQueue, resources: DeviceResources
) -> None:
    """Takes over those that a checkpoint holds, as offloaded there, without reading them."""
    for weight, file, offset in checkpoint_places(weights, resources):
        stored = InCheckpoint(resources.stores.mover, file, offset)
        origin = Origin(stored, weight.nbytes, resources.device)
        queue.watch(file)
        handle = PersistentHandle.in_checkpoint(resources, origin, weight.nbytes)
        queue.add(handle)
        guard.put_under_guard(weight, handle).give_up_own_memory()


def start(weight: Tensor, queue: TransferQueue, resources: DeviceResources, stays: bool) -> None:
    """Takes over a weight that is on the device, or that it has taken over before."""
    where = queue.device.where
    for handle in handles_of(weight):
        if handle.kind is Kind.WEIGHT:  # a pass's plan has it
            handle.release()
    if param_of(weight) is None and weight.device == where and has_plain_storage(weight):
        if not weight.untyped_storage().resizable():  # a file's memory cannot be given back
            weight.data = weight.detach().clone()
        if fills_its_storage(weight):
            handle = queue.adopt(resources, weight.untyped_storage(), Kind.STREAMED_WEIGHT)
            guard.put_under_guard(weight, handle)
    for owner, name, part in large_parts(weight):
        if can_be_offloaded(part, where):
            setattr(owner, name, offloaded(part, Kind.STREAMED_WEIGHT, queue, resources))
            getattr(owner, name).handle.is_in_a_wrapper = True
    for handle in handles_of(weight):
        handle.share_of_ram = "trained" if weight.requires_grad else "frozen"
        handle.keep_on_device(stays)
        queue.record_present(handle)


def offload_aliases(layer: nn.Module) -> None:
    """Has other names for a packed weight's bytes follow it, since they would keep it resident."""
    with private.no_torch_function():
        for module in layer.modules():
            for weight in filter(_is_packed, filter(param_of, module.parameters(recurse=False))):
                for owner, name, tensor in (*held_by(weight), *held_by(module)):
                    if type(tensor) is Tensor and _shows(tensor, weight):
                        (handle, *_) = handles_of(weight)
                        setattr(owner, name, OffloadedTensor(handle, View.of(tensor)))


def end(weight: Tensor) -> None:
    """Makes it an ordinary tensor on the device, if it was offloaded."""
    if (param := param_of(weight)) is not None:
        param.handle.release()
    for owner, name, part in large_parts(weight):
        if type(part) is OffloadedTensor:
            setattr(owner, name, part.released())


def end_on_the_host(weight: Tensor) -> None:
    """Has an ordinary Parameter take over its host buffer, which spares the host a second copy."""
    if (param := param_of(weight)) is not None and own_class(weight) is nn.Parameter:
        param.rebind(param.as_offloaded_tensor().on_host(), False)
