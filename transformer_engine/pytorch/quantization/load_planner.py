"""Lets ``torch.distributed.checkpoint`` load a module's ``_extra_state``.

It loads in place, into tensors that must have the stored sizes. But the size of this one depends
on what it holds, and a fresh model's is empty. So its default planner is taught to resize those
tensors, and to hand each to its module once it is filled, as a parameter's values reach theirs.
"""

import functools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

_owners = WeakTensorKeyDictionary()


def loadable(payload: Tensor, owner: nn.Module) -> Tensor:
    """Registers the ``_extra_state`` that a module is about to give out, and returns it."""
    if dist.is_available():
        _extend_planner()
        _owners[payload] = weakref.ref(owner)
    return payload


@functools.cache
def _extend_planner() -> None:
    from torch.distributed.checkpoint import DefaultLoadPlanner  # it takes a while

    planner: Any = DefaultLoadPlanner
    create_local_plan, commit_tensor = planner.create_local_plan, planner.commit_tensor

    @functools.wraps(create_local_plan)
    def resize_and_plan(self: Any) -> Any:
        stored = self.metadata.state_dict_metadata if self.metadata else {}
        for key, value in self.state_dict.items():
            size = getattr(stored.get(key), "size", None)
            if _is_payload(key, value) and size is not None and size != value.shape:
                value.resize_(size)
                if not value.numel():  # nothing will be read
                    _hand_over(value)
        return create_local_plan(self)

    @functools.wraps(commit_tensor)
    def commit_and_hand_over(self: Any, read_item: Any, tensor: Tensor) -> None:
        commit_tensor(self, read_item, tensor)
        key = read_item.dest_index.fqn
        if _is_payload(key, value := self.state_dict.get(key)):
            _hand_over(value)

    planner.create_local_plan, planner.commit_tensor = resize_and_plan, commit_and_hand_over


def _is_payload(key: Any, value: Any) -> bool:
    is_bytes = type(value) is Tensor and value.dtype is torch.uint8 and value.dim() == 1
    return is_bytes and (value in _owners or str(key).endswith("_extra_state"))


def _hand_over(payload: Tensor) -> None:
    if payload in _owners and (owner := _owners[payload]()) is not None:
        owner.set_extra_state(payload)
