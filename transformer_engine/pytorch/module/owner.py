"""Registers, converts and loads a module's parameters, and brings them off the meta device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import callers
from ..common_types import DeviceLike
from ..tensor import Float8Tensor
from ..tensor.float8_tensor import attributes_of
from ..tensor.shards import is_sharded, local_part
from .parameters import ParameterSpec, real_device, resolve_device

Placement = tuple[torch.dtype | None, DeviceLike]


class ParameterOwner(nn.Module):
    """This module can initialise each of its parameters again, wherever that is by then."""

    def __init__(self) -> None:
        super().__init__()
        self._specs: dict[str, ParameterSpec] = {}

    @property
    def param_init_meta(self) -> dict[str, ParameterSpec]:
        """Returns how each parameter is initialised, by its name."""
        return self._specs

    @property
    def primary_weights_in_fp8(self) -> bool:
        """Returns whether the module has weights that were built under ``fp8_model_init``."""
        return any(spec.fp8 for spec in self._specs.values())

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Initialises the parameters again. Those on the meta device move to a real one."""
        if defer_init:
            return
        if any(parameter.is_meta for parameter in self.parameters(recurse=False)):
            self._apply(_off_the_meta_device, recurse=False)
        for name, spec in self._specs.items():
            parameter = getattr(self, name)
            spec.initialise(parameter)
            _add_missing(parameter, spec.tags)

    def _add_parameter(
        self, name: str, shape: Sequence[int], spec: ParameterSpec, where: Placement
    ) -> None:
        # accelerate's init_empty_weights moves a parameter to the meta device as it is registered,
        # and fails on one that has attributes. So all else comes afterwards.
        self._specs[name] = spec
        dtype, device = where[0] or torch.get_default_dtype(), resolve_device(where[1])
        empty = nn.Parameter(torch.empty(tuple(shape), dtype=dtype, device=device))
        self.register_parameter(name, empty)
        parameter = getattr(self, name)
        if spec.fp8:
            parameter = self._parameters[name] = _blank_fp8_parameter(parameter)
        _add_missing(parameter, spec.tags)
        if not parameter.is_meta:
            spec.initialise(parameter)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Registers a parameter.

        If a loader assigns values to one on the meta device, it stays FP8, and keeps its tags.
        """
        old = self._parameters.get(name)
        super().register_parameter(name, param)
        if old is None or param is None or not old.is_meta or param.is_meta:
            return
        if callers.is_loading_weights():
            if isinstance(local_part(old), Float8Tensor):
                self._parameters[name] = _in_fp8(param)
            _add_missing(getattr(self, name), attributes_of(old))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Converts the parameters for ``to``, ``to_empty`` and their kin.

        Every parameter keeps its attributes.
        """
        before = dict(self._parameters)
        # Torch swaps a wrapper for the converted one. That loses its hooks, and fails if a graph
        # or DDP refers to it. So torch is not shown those.
        fp8 = {name: each for name, each in before.items() if isinstance(each, Float8Tensor)}
        try:
            self._parameters.update(dict.fromkeys(fp8))
            super()._apply(fn, recurse)
        finally:
            self._parameters.update(fp8)
        for name, old in before.items():
            if name in fp8:
                self._parameters[name] = _converted(fp8[name], fn)
            if old is not None and self._parameters[name] is not old:
                _add_missing(self._parameters[name], attributes_of(old))
        return self


def _add_missing(parameter: Any, attributes: Any) -> None:
    for name, value in attributes.items():
        vars(parameter).setdefault(name, value)


def _blank_fp8_parameter(like: Tensor) -> nn.Parameter:
    data = torch.empty_like(like, dtype=torch.uint8).zero_()
    scale_inv = data.new_ones((), dtype=torch.float32)
    return nn.Parameter(Float8Tensor(data=data, fp8_scale_inv=scale_inv, dtype=like.dtype))


def _in_fp8(parameter: Any) -> Any:
    if isinstance(local_part(parameter), Float8Tensor):
        return parameter
    rounded = Float8Tensor(local_part(parameter), requires_grad=False).detach()
    if is_sharded(parameter):
        layout = parameter.device_mesh, parameter.placements
        geometry = {"shape": parameter.shape, "stride": parameter.stride()}
        rounded = type(parameter).from_local(rounded, *layout, **geometry)
    result = nn.Parameter(rounded, parameter.requires_grad)
    _add_missing(result, attributes_of(parameter))
    return result


def _off_the_meta_device(tensor: Any) -> Tensor:
    if not tensor.is_meta:
        return tensor
    device = tensor.device_mesh.device_type if is_sharded(tensor) else real_device()
    return torch.empty_like(tensor, device=device)


@torch.no_grad()
def _converted(weight: Any, convert: Callable[[Tensor], Tensor]) -> nn.Parameter:
    """Returns an FP8 weight after ``convert``.

    As for any Parameter, it stays the same object unless it leaves or enters the meta device.
    """
    values, gradient = callers.remade(weight, convert), weight.grad
    if values.is_meta != weight.is_meta:
        weight = nn.Parameter(values, weight.requires_grad)
    elif values is not weight:
        weight.grad = None
        weight.data = values
    if gradient is not None:
        weight.grad = convert(gradient)
    return weight
