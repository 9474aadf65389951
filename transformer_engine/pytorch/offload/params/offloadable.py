"""Finds which of a model's parameters may be offloaded, and which belong to another system."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._torch import fsdp_shards, module_calls, private
from ..plan.placement import OffloadableBytes
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import ancestors, has_plain_storage
from .offloaded_param import own_class, param_of
from .offloaded_tensor import can_be_offloaded, fills_its_storage
from .weights import handles_of, large_parts, nbytes_of


class OffloadableParams(NamedTuple):
    """The parameters of which something may be offloaded. The first three have a list per layer."""

    frozen: list[list[nn.Parameter]]
    trained: list[list[nn.Parameter]]
    with_gradients: list[list[nn.Parameter]]
    stepped: list[nn.Parameter]  # in or outside the layers, whose optimizer state may be offloaded

    def sizes(self, outside: Sequence[nn.Parameter]) -> OffloadableBytes:
        frozen, trained, gradients = (
            [sum(map(nbytes_of, layer)) for layer in kind] for kind in self[:3]
        )
        others = self.stepped, outside, [weight for weight in outside if weight.requires_grad]
        stepped, whole, its_gradients = (sum(map(nbytes_of, each)) for each in others)
        return OffloadableBytes(frozen, trained, gradients, 0, stepped, whole, its_gradients)


def find(
    model: nn.Module, layers: Sequence[nn.Module], where: torch.device, may_copy: bool
) -> OffloadableParams:
    """Takes weights whose memory cannot be freed, such as a file's, only if it ``may_copy``."""
    owners = other_owners(model)
    everywhere = _uses(model)
    found = OffloadableParams([], [], [], [])
    with private.no_torch_function():
        for layer in layers:
            here = _uses(layer)
            own = [p for p in layer.parameters() if here[id(p)] == everywhere[id(p)]]
            own = [p for p in own if id(p) not in owners]
            weights = [p for p in own if _can_move(p, where, may_copy)]
            found.frozen.append([p for p in weights if not p.requires_grad])
            found.trained.append([p for p in weights if _is_trained(p)])
            found.with_gradients.append([p for p in own if _is_trained(p)])
        found.stepped.extend(
            p for p in model.parameters() if _is_trained(p) and id(p) not in owners
        )
    return found


def find_outside(
    model: nn.Module, layers: Sequence[nn.Module], where: torch.device, may_copy: bool
) -> list[nn.Parameter]:
    """Returns the weights that could leave, and belong to no layer or module that holds one."""
    whole, above = find(model, [model], where, may_copy), ancestors(model, layers)
    inside = {id(parameter) for layer in layers for parameter in layer.parameters()}
    inside.update(id(parameter) for each in above for parameter in each.parameters(recurse=False))
    return [each for each in whole.frozen[0] + whole.trained[0] if id(each) not in inside]


def but_for_embeddings(weights: Sequence[nn.Parameter], model: nn.Module) -> list[nn.Parameter]:
    """Leaves out each embedding's table beside which there is a head of its shape."""
    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    with private.no_torch_function():
        shapes = {weight.shape for weight in weights if id(weight) not in tables}
        return [each for each in weights if id(each) not in tables or each.shape not in shapes]


def other_owners(model: nn.Module) -> dict[int, str]:
    """Returns the name of the system that manages each parameter that has one, by its id."""
    owners: dict[int, str] = {}
    for module in model.modules():
        if module_calls.is_fully_sharded(module):
            owners |= dict.fromkeys(map(id, module.parameters()), "FSDP")
        elif type(module).__module__.startswith("megatron."):
            trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
            owners |= dict.fromkeys(map(id, trained), "Megatron")
    for parameter in model.parameters():
        if hasattr(parameter, "device_mesh"):
            owners.setdefault(id(parameter), "DTensor")
    for shard in fsdp_shards.shards_in(model):
        owners.pop(id(shard), None)
    return owners


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _is_trained(parameter: Tensor) -> bool:
    """Returns whether its gradient can be offloaded, which a placeholder would make contiguous."""
    if hasattr(parameter, "device_mesh"):  # even a small one's keeps FSDP's buffer of them all
        return parameter.requires_grad
    return (
        parameter.requires_grad
        and own_class(parameter) is nn.Parameter
        and has_plain_storage(parameter)
        and parameter.nbytes >= SMALLEST_MOVED
        and (param_of(parameter) is not None or parameter.is_contiguous())
    )


def _can_move(parameter: Tensor, where: torch.device, may_copy: bool) -> bool:
    if handles_of(parameter):
        return True
    is_arriving = parameter.is_cpu and where.type != "cpu"
    if not (is_arriving or parameter.device == where):
        return False
    if not has_plain_storage(parameter):
        return any(
            is_arriving or can_be_offloaded(part.tensor, where) for part in large_parts(parameter)
        )
    if is_arriving or parameter.nbytes < SMALLEST_MOVED:
        return parameter.nbytes >= SMALLEST_MOVED
    storage = parameter.untyped_storage()
    if not storage.resizable():
        return may_copy and where.type == "cpu"
    return fills_its_storage(parameter) and not (parameter.is_cpu and storage.is_shared())
