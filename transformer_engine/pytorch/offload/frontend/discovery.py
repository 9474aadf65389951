"""Finds a model's repeated layers."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import nn

_LISTS = nn.ModuleList, nn.ModuleDict
_LAZY_SIZE = 256 * 256


def find_layers(model: nn.Module) -> list[nn.Module]:
    # A bare list of models, such as the stages of an interleaved pipeline, is looked into.
    inner = [_stacks(child) for child in model] if isinstance(model, nn.ModuleList) else []
    stacks = [s for found in inner for s in found] if inner and all(inner) else _stacks(model)
    if not stacks:
        raise ValueError(
            f"Found no repeated layers in {type(model).__name__}: it has no ModuleList, ModuleDict "
            "or Sequential of like modules. Name them with layers=[...]."
        )
    # Beside the main stacks, short lists of adapters, heads or embeddings are not layers.
    largest = max(map(_size, stacks))
    return _distinct(layer for stack in stacks if 10 * _size(stack) >= largest for layer in stack)


def checked_layers(model: nn.Module, layers: Any) -> list[nn.Module]:
    if isinstance(layers, type) and issubclass(layers, nn.Module):
        found = [module for module in model.modules() if isinstance(module, layers)]
    elif isinstance(layers, Iterable) and not isinstance(layers, str):
        found = list(layers.values() if isinstance(layers, nn.ModuleDict) else layers)
    else:
        raise TypeError(f"layers must be a list of modules, or their class: got {layers!r}.")
    members = {id(module) for module in model.modules()}
    if not found or any(id(layer) not in members for layer in found):
        raise ValueError("layers must name one or more modules that are part of the model.")
    chosen = {id(layer) for layer in found}
    if any(id(inner) in chosen for layer in found for inner in list(layer.modules())[1:]):
        raise ValueError("One of the layers contains another. Name only the outer ones.")
    return _distinct(found)


def ancestors(model: nn.Module, layers: list[nn.Module]) -> list[nn.Module]:
    """The modules whose forward may span several layers."""
    chosen = {id(layer) for layer in layers}
    return [
        module
        for module in model.modules()
        if id(module) not in chosen and any(id(inner) in chosen for inner in module.modules())
    ]


def _stacks(module: nn.Module) -> list[list[nn.Module]]:
    """The outermost containers that are mostly made of like modules."""
    children = [child for child in module.children() if _size([child])]
    if isinstance(module, nn.Sequential):  # it may hold the embedding and the head as well
        kinds = Counter(map(type, children))
        repeated = [child for child in children if kinds[type(child)] > 1]
        if repeated and 4 * _size(repeated) >= _size(children):
            return [repeated]
    elif (
        isinstance(module, _LISTS) and children and not any(isinstance(c, _LISTS) for c in children)
    ):
        return [children]
    return [stack for child in children for stack in _stacks(child)]


def _size(modules: Iterable[nn.Module]) -> int:
    """Their elements. A lazy parameter has no shape yet, and counts as a small matrix."""
    parameters = (parameter for module in modules for parameter in module.parameters())
    return sum(_LAZY_SIZE if nn.parameter.is_lazy(each) else each.numel() for each in parameters)


def _distinct(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return list({id(module): module for module in modules}.values())
