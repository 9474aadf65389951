"""What torch counts about a tensor and its storage: versions, views and holders."""

import weakref
from typing import Any

import torch
from torch import Tensor

from . import checks, private

# MKL picks its kernels for cos, exp, sqrt and their kin at the first call of any. If several
# threads make that call, one may get an inaccurate kernel, and no replay would equal its result.
# So one thread makes it here.
checks.tiny().exp()


def version(tensor: Tensor) -> int:
    """Counts the in-place changes that autograd knows of. Inference tensors keep no count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def set_version(tensor: Tensor, value: int) -> None:
    """Overwrites the count of in-place changes."""
    private.set_versions((tensor,), (value,))


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that ``tensor`` is a view of, or itself."""
    base = tensor._base
    return tensor if base is None else base


def tensors_sharing(storage: torch.UntypedStorage) -> int:
    """Returns how many tensors use this storage."""
    return private.storage_use_count(storage._cdata) - 1  # one is the storage's Python object


def references_to(tensor: Any) -> int:
    """Returns how many holders it has besides its Python object."""
    return tensor._use_count() - 1


def local_tensor(sharded: Any) -> Tensor:
    """A DTensor's shard: the object itself, where ``to_local`` may give a view."""
    return sharded._local_tensor


# Checks


@checks.behaviour("views share a version, which can be read and set", checks.OFFLOADING)
def _check_versions() -> bool:
    x = checks.tiny()
    view = private.negated_view(x)
    set_version(view, 7)
    x.add_(1)
    return version(view) == 8 and view_base(view) is x and not private.is_lazy_zeros(x)


@checks.behaviour("a storage has one Python object, which lives as long", checks.OFFLOADING)
def _check_storage_objects() -> bool:
    x = checks.tiny()
    storage = weakref.ref(x.untyped_storage())
    is_kept = storage() is x.untyped_storage()
    del x
    return is_kept and storage() is None


@checks.behaviour("a storage counts the tensors that use it", checks.OFFLOADING)
def _check_storage_counts() -> bool:
    tensors = [checks.tiny()]
    storage = tensors[0].untyped_storage()
    tensors.append(tensors[0].detach())
    counts = [tensors_sharing(storage)]
    while tensors:
        tensors.pop()
        counts.append(tensors_sharing(storage))
    return counts == [2, 1, 0]


@checks.behaviour("a tensor counts its holders in C++", checks.OFFLOADED_WEIGHTS)
def _check_tensor_counts() -> bool:
    x, holder = checks.tiny(), checks.tiny()
    alone = references_to(x)
    holder.grad = x
    return (alone, references_to(x)) == (0, 1)
