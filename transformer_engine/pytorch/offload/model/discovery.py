"""Finds a model's repeated layers."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.Sequential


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


def callable_children(layer: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in layer.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from callable_children(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _stacks(module: nn.Module) -> list[list[nn.Module]]:
    """The outermost containers that are mostly made of like modules."""
    children = [child for child in module.children() if _size([child])]
    if isinstance(module, _CONTAINERS) and children:
        sizes: Counter[type] = Counter()
        for child in children:
            sizes[type(child)] += _size([child])
        if not isinstance(module, nn.Sequential):  # hybrids mix several kinds of layer
            if not any(isinstance(child, nn.ModuleList | nn.ModuleDict) for child in children):
                return [children]
        else:
            for kind, size in sizes.most_common():
                alike = [child for child in children if type(child) is kind]
                if len(alike) > 1 and 4 * size >= sizes.total():
                    return [alike]
    return [stack for child in children for stack in _stacks(child)]


def _size(modules: Iterable[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def _distinct(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return list({id(module): module for module in modules}.values())
