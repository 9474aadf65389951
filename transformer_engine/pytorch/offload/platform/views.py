"""A tensor's geometry apart from its storage, and what kind of storage it has."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ... import torch_internals


class View(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, t: Tensor) -> "View":
        return cls(t.dtype, t.shape, t.stride(), int(t.storage_offset()), t.is_conj(), t.is_neg())

    def on(self, storage: torch.UntypedStorage, missing_bytes: int = 0) -> Tensor:
        """The tensor again, on a storage that may lack the first bytes of the original."""
        offset = self.offset - missing_bytes // self.dtype.itemsize
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, offset, self.shape, self.stride)
        tensor = tensor.conj() if self.is_conj else tensor
        return torch_internals.negated_view(tensor) if self.is_neg else tensor

    def byte_range(self) -> tuple[int, int]:
        """From the first element to the end of the last. The view must not be empty."""
        last = self.offset
        for size, stride in zip(self.shape, self.stride):
            last += (size - 1) * stride
        return self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize


def bytes_of(storage: torch.UntypedStorage, start: int = 0, end: int | None = None) -> Tensor:
    """A uint8 vector over the storage, with a version counter of its own."""
    length = (storage.nbytes() if end is None else end) - start
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(
        storage, start, (length,), (1,)
    )


def witness_of(tensor: Tensor) -> Tensor:
    """A hollow tensor that shares this one's version counter, but not its memory."""
    witness = tensor.detach()
    witness.data = tensor.new_empty(0)
    return witness


def has_plain_storage(tensor: Tensor) -> bool:
    """False for sparse, nested, quantized, fake, batched, lazy and wrapper tensors."""
    kind = type(tensor)
    if kind is not Tensor and (
        kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ or is_lazy(tensor)
    ):
        return False
    return torch_internals.has_storage(tensor) and not (
        tensor.is_nested or tensor.is_quantized or torch_internals.is_lazy_zeros(tensor)
    )


def is_emptied(tensor: Tensor | None) -> bool:
    """Whether its storage was resized to nothing, as FSDP does. Reading it would crash."""
    if tensor is None or not has_plain_storage(tensor):
        return False
    return tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0


def inner_tensors(tensor: Tensor) -> dict[str, Tensor] | None:
    """What a wrapper subclass holds, by attribute name, if it says."""
    if tensor.is_nested or not hasattr(tensor, "__tensor_flatten__"):
        return None
    inner = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {name: value for name, value in inner.items() if isinstance(value, Tensor)}


def tensors_in(structure: Any) -> list[Tensor]:
    """Those in any nesting of tuples, lists and dicts."""
    return [leaf for leaf in torch_internals.tree_flatten(structure)[0] if isinstance(leaf, Tensor)]
