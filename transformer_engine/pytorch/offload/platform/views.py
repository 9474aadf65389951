"""Separates a tensor's geometry from its storage, and tells what kind of storage it has."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..._torch import data_assignments, private
from ..._torch.transforms import unobserved

ALIGNMENT = 512  # the allocators', so that a range comes back aligned as it was


class View(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, t: Tensor) -> "View":
        fields = t.dtype, t.shape, t.stride(), t.storage_offset(), t.is_conj(), t.is_neg()
        return tuple.__new__(cls, fields)  # the usual way takes as long as all of the above

    @classmethod
    def of_bytes(cls, nbytes: int) -> "View":
        return cls(torch.uint8, torch.Size([nbytes]), (1,), 0, False, False)

    def on(self, storage: torch.UntypedStorage, missing_bytes: int = 0) -> Tensor:
        """Rebuilds the tensor on ``storage``, whose first ``missing_bytes`` have been cut off."""
        offset = self.offset - missing_bytes // self.dtype.itemsize
        tensor = hollow(self.dtype, storage.device).data
        tensor.set_(storage, offset, self.shape, self.stride)
        tensor = tensor.conj() if self.is_conj else tensor
        return private.negated_view(tensor) if self.is_neg else tensor

    @property
    def extent(self) -> int:
        """Returns the length of ``byte_range``."""
        start, end = self.byte_range()
        return end - start

    def byte_range(self) -> tuple[int, int]:
        """Returns where the first element starts and the last ends. The view must not be empty."""
        last = self.offset
        for size, stride in zip(self.shape, self.stride):
            last += (size - 1) * stride
        return self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize

    def aligned_range(self) -> tuple[int, int]:
        """Returns ``byte_range``, from as much earlier as keeps a copy aligned as this is."""
        start, end = self.byte_range()
        return start - start % ALIGNMENT, end


def bytes_of(storage: torch.UntypedStorage, start: int = 0, end: int | None = None) -> Tensor:
    """Returns a uint8 vector over ``storage``, with a version counter of its own."""
    vector = hollow(torch.uint8, storage.device).data
    if start == 0 and (end is None or end == storage.nbytes()):
        return vector.set_(storage)
    return vector.set_(storage, start, ((storage.nbytes() if end is None else end) - start,), (1,))


def copy_of(tensor: Tensor, view: View) -> Tensor:
    """Returns a copy with the same strides and alignment, since those may select a kernel."""
    if tensor.numel() == 0 or (view.offset == 0 and tensor.is_contiguous() and tensor.dim() < 2):
        return tensor.detach().clone()
    start, end = view.aligned_range()
    return view.on(bytes_of(tensor.untyped_storage(), start, end).clone().untyped_storage(), start)


def witness_of(tensor: Tensor) -> Tensor:
    """Returns an empty tensor that shares the version counter of ``tensor``, but not its memory."""
    witness = tensor.detach()
    data_assignments.assign_unheard(witness, hollow(tensor.dtype, tensor.device))
    return witness


@functools.cache
def hollow(dtype: torch.dtype, where: torch.device) -> Tensor:
    """Returns a cached empty tensor, whose ``data`` is a cheap new one with its own version."""
    with torch.inference_mode(False):
        return unobserved(lambda: torch.empty(0, dtype=dtype, device=where))()


def placeholder_for(view: View, where: torch.device) -> Tensor:
    """Returns NaNs in the shape of ``view``, with the memory of one element."""
    all_ones = torch.full((view.dtype.itemsize,), 255, dtype=torch.uint8, device=where)
    return all_ones.view(view.dtype)[0].expand(view.shape)


def function_name(function: Any) -> str:
    """Returns the name of what torch gives ``__torch_function__``. A property goes by its own."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        return getattr(function.__self__, "fget", function.__self__).__name__
    return name


def is_wrapper_type(kind: type[Tensor]) -> bool:
    """Returns whether ``kind`` decides for itself what each operator does."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_plain_storage(tensor: Tensor) -> bool:
    """Returns False for sparse, nested, quantized, fake, batched, lazy and wrapper tensors."""
    kind = type(tensor)
    if kind is not Tensor and (is_wrapper_type(kind) or is_lazy(tensor)):
        return False
    return private.has_storage(tensor) and not (
        tensor.is_nested or tensor.is_quantized or private.is_lazy_zeros(tensor)
    )


def has_other_data(parameter: Tensor, storage: torch.UntypedStorage) -> bool:
    """Returns whether it has left ``storage``, as when a hook casts it for one call."""
    with private.no_torch_function():
        return has_plain_storage(parameter) and parameter.untyped_storage() is not storage


def is_emptied(tensor: Tensor | None) -> bool:
    """Returns whether the storage was resized to nothing, as by FSDP, so a read would crash."""
    if tensor is None or not has_plain_storage(tensor):
        return False
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def inner_tensors(tensor: Tensor) -> dict[str, Tensor] | None:
    """Returns the tensors in a wrapper subclass by attribute name, or None if it does not say."""
    if tensor.is_nested or not hasattr(tensor, "__tensor_flatten__"):
        return None
    inner = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {name: value for name, value in inner.items() if isinstance(value, Tensor)}


def is_a_record(value: Any) -> bool:
    """Returns whether it is a plain object, with all its state in attributes and no call."""
    is_plain = type(value).__new__ is object.__new__ and hasattr(value, "__dict__")
    return is_plain and not callable(value)


def tensors_of(module: nn.Module) -> list[Tensor]:
    """Returns the parameters and buffers, even where Megatron's DDP hides ``buffers()``."""
    return [*module.parameters(), *nn.Module.buffers(module)]


def ancestors(model: nn.Module, layers: Iterable[nn.Module]) -> list[nn.Module]:
    """Returns the modules that contain ``layers``, whose forward may span several of them."""
    chosen = {id(layer) for layer in layers}
    return [
        module
        for module in model.modules()
        if id(module) not in chosen and any(id(inner) in chosen for inner in module.modules())
    ]


def first_hidden_state(structure: Any) -> Tensor | None:
    """Returns the first floating-point tensor in it, which as a rule is the hidden state."""
    with private.no_torch_function():
        tensors = (tensor for tensor in tensors_in(structure) if has_plain_storage(tensor))
        return next((t for t in tensors if t.is_floating_point() and t.dim()), None)


def tensors_in(structure: Any) -> list[Tensor]:
    """Returns the tensors in any nesting of tuples, lists and dicts."""
    return [leaf for leaf in private.tree_flatten(structure)[0] if isinstance(leaf, Tensor)]
