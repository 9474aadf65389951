"""Reads a caller's masks and bounds on the host, with as few waits for the GPU as possible."""

import weakref
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ._torch import autograd_state, compiler, private, tensor_state, transforms
from ._torch.transforms import unobserved

_Result = TypeVar("_Result")
_LONGEST_ASSERTION = 254  # CUDA's operator refuses a longer message, even if the condition holds


def can_read(tensor: Tensor) -> bool:
    """Returns whether the host can read the tensor's values.

    It has none on the meta device, and none to go by while it is traced or transformed.
    """
    return not (
        tensor.is_meta
        or torch.jit.is_tracing()
        or torch.compiler.is_compiling()
        or transforms.is_transformed()
        or compiler.is_tracing()
    )


def require(condition: Tensor, message: str) -> None:
    """Checks a condition without waiting for the device.

    On the CPU it raises ValueError. A GPU checks it by itself, and fails a later call.
    """
    if not (condition.is_cpu and can_read(condition)):
        private.assert_on_device(condition, message[:_LONGEST_ASSERTION])
    elif not condition:
        raise ValueError(message)


@dataclass
class _Answer:
    question: Hashable
    tensors: list[weakref.ref[Tensor]]
    result: Any
    readers: set[int]  # the ids of the modules that have had it


_answers: deque[_Answer] = deque(maxlen=16)


@unobserved
def read(
    reader: nn.Module, question: Hashable, find: Callable[[], _Result], *tensors: Tensor
) -> _Result:
    """Returns ``find()``, which reads the tensors. The layers of one forward share the answer.

    A module that asks again is taken to be in its next forward, and gets a fresh answer. So a
    buffer may be refilled between steps in ways that count no version, as collectives do.
    """
    # Reading the CPU's is free, and nothing would show that an inference tensor has been changed.
    if all(each.is_cpu for each in tensors) or any(each.is_inference() for each in tensors):
        return find()
    question = question, tuple(map(tensor_state.version, tensors))
    is_second_run = autograd_state.backward_id() is not None  # a checkpoint's
    for answer in reversed(list(_answers)):
        is_same = all(known() is each for known, each in zip(answer.tensors, tensors))
        if is_same and answer.question == question:
            if id(reader) in answer.readers and not is_second_run:
                break
            answer.readers.add(id(reader))
            return answer.result
    result = find()
    if not is_second_run:
        _answers.append(_Answer(question, list(map(weakref.ref, tensors)), result, {id(reader)}))
    return result


def are_equal(reader: nn.Module, first: Tensor, second: Tensor) -> bool:
    """Returns whether two tensors are equal, or False if they cannot be read."""
    if first is second or first.shape != second.shape or not can_read(first):
        return first is second
    return read(reader, "equal", lambda: bool((first.cpu() == second.cpu()).all()), first, second)
