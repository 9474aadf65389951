"""Which of a model's parameters may leave the device, and which belong to another system."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._torch import module_calls, private
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import has_plain_storage, inner_tensors
from . import guard, offloaded_param
from .offloaded_tensor import OffloadedTensor, can_leave, fills_its_storage


class OffloadableParams(NamedTuple):
    """The first three have a list for each layer."""

    frozen: list[list[nn.Parameter]]  # that may stream
    trained: list[list[nn.Parameter]]
    with_gradients: list[list[nn.Parameter]]  # whose gradients may
    stepped: list[nn.Parameter]  # in or outside the layers, whose optimizer state may


def find(
    model: nn.Module, layers: Sequence[nn.Module], where: torch.device, may_copy: bool
) -> OffloadableParams:
    """With ``may_copy``, a weight in memory that cannot be freed, as a file's, may be moved out."""
    owners = other_owners(model)
    everywhere = _uses(model)
    found = OffloadableParams([], [], [], [])
    with private.no_torch_function():
        for layer in layers:
            here = _uses(layer)
            own = [
                p
                for p in layer.parameters()
                if here[id(p)] == everywhere[id(p)] and id(p) not in owners
            ]
            weights = [each for each in own if _can_stream(each, where, may_copy)]
            trained = [each for each in own if _is_trained(each)]
            found.frozen.append([each for each in weights if not each.requires_grad])
            found.trained.append([each for each in weights if _is_trained(each)])
            found.with_gradients.append(trained)
        found.stepped.extend(
            p for p in model.parameters() if _is_trained(p) and id(p) not in owners
        )
    return found


def other_owners(model: nn.Module) -> dict[int, str]:
    """The name of the system that manages each parameter, for those that have one, by their ids."""
    owners: dict[int, str] = {}
    for module in model.modules():
        if module_calls.is_fully_sharded(module):
            owners |= dict.fromkeys(map(id, module.parameters()), "FSDP")
        elif type(module).__module__.startswith("megatron."):
            trained = [each for each in module.parameters() if each.requires_grad]
            owners |= dict.fromkeys(map(id, trained), "Megatron")
    for parameter in model.parameters():
        if hasattr(parameter, "device_mesh"):
            owners.setdefault(id(parameter), "DTensor")
    return owners


def nbytes_of(parameter: Tensor) -> int:
    """That would leave the device with it."""
    with private.no_torch_function():
        parts = _large_parts(parameter)
        return sum(each.nbytes for each in parts.values()) if parts else parameter.nbytes


def parts_of(parameter: Tensor, where: torch.device) -> dict[str, Tensor]:
    """The tensors inside a quantised weight that are away or could be, by attribute name."""
    parts = _large_parts(parameter).items()
    return {
        name: each
        for name, each in parts
        if type(each) is OffloadedTensor or can_leave(each, where)
    }


def _large_parts(parameter: Tensor) -> dict[str, Tensor]:
    parts = (inner_tensors(parameter) or {}).items()
    return {name: each for name, each in parts if each.nbytes >= SMALLEST_MOVED}


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))


def _is_trained(parameter: Tensor) -> bool:
    """And large, and contiguous: a gradient that arrives at a placeholder is made so."""
    return (
        parameter.requires_grad
        and guard.own_class(parameter) is nn.Parameter
        and has_plain_storage(parameter)
        and parameter.nbytes >= SMALLEST_MOVED
        and (guard.is_guarded(parameter) or parameter.is_contiguous())
    )


def _can_stream(parameter: Tensor, where: torch.device, may_copy: bool) -> bool:
    if offloaded_param.handle_of(parameter) is not None:
        return True
    is_coming = parameter.is_cpu and where.type != "cpu"
    if not (is_coming or parameter.device == where):
        return False
    if not has_plain_storage(parameter):
        return bool(_large_parts(parameter) if is_coming else parts_of(parameter, where))
    if is_coming or parameter.nbytes < SMALLEST_MOVED:
        return parameter.nbytes >= SMALLEST_MOVED
    if guard.is_guarded(parameter):  # it is away for one pass, and so has memory of its own
        return True
    storage = parameter.untyped_storage()
    if not storage.resizable():
        return may_copy and where.type == "cpu"
    return fills_its_storage(parameter) and not (parameter.is_cpu and storage.is_shared())
