"""Answers for offloaded tensors where torch would take their memory without asking them."""

from typing import Any

import torch
from torch import Tensor

from ..._torch import private, subclasses
from ..platform.threads import exclusive
from . import guard
from .offloaded_param import param_of
from .offloaded_tensor import OffloadedTensor


class TorchSupport:
    """One device's use of the patches to torch, which begins with its first offloaded tensor."""

    def __init__(self, where: torch.device) -> None:
        self._where = where

    def install(self) -> None:
        subclasses.allow_in_foreach(OffloadedTensor, like=Tensor)
        subclasses.support_offloading(self, self._where.type)

    run_on_placeholder = staticmethod(guard.run_on_placeholder)

    @exclusive
    def before_data_assignment(self, source: Tensor) -> None:
        """Brings the values, which then stay, as they do for anyone who holds them."""
        if type(source) is OffloadedTensor and hasattr(source, "handle"):
            source.release()
        elif (param := param_of(source)) is not None:
            param.queue.addressed.append(param.as_offloaded_tensor().real_tensor())
            param.show()

    @exclusive
    def parameter_on(self, cls: type, data: Any, requires_grad: bool) -> Tensor | None:
        source = data if (param := param_of(data)) is None else param.as_offloaded_tensor()
        if type(source) is not OffloadedTensor:
            return None
        parameter = private.make_subclass(cls, source.real_tensor(False), requires_grad)
        if not source.handle.is_released:
            guard.put_under_guard(parameter, source.handle, source.queue)
        return parameter
