"""Finds a model's repeated layers."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn

from ..platform.views import ancestors

_LISTS = nn.ModuleList, nn.ModuleDict
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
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
    # A dict of bare modules holds alternatives, such as a head's adapters or its trained copy.
    dicts = [module for module in model.modules() if isinstance(module, nn.ModuleDict)]
    bare = {id(child) for parent in dicts for child in parent.children() if not _is_block(child)}
    stacks = [stack for stack in stacks if not bare.issuperset(map(id, stack))] or stacks
    stacks = [inner for stack in stacks for inner in _stages_in(stack)]
    # Beside the main stacks, short lists of adapters, heads or embeddings are not layers.
    largest = max(map(_size, stacks))
    main = _distinct(layer for stack in stacks if 10 * _size(stack) >= largest for layer in stack)
    return _with_their_like(model, main)


def layers_of(model: nn.Module, layers: Any) -> list[nn.Module]:
    """Returns the ``layers`` that the user has named, once checked, or else finds them."""
    if layers is None:
        return find_layers(model)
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


def _stacks(module: nn.Module) -> list[list[nn.Module]]:
    """Returns the members of the outermost containers that are mostly made of like modules."""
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


def _stages_in(stack: list[nn.Module]) -> list[list[nn.Module]]:
    """Returns the blocks inside ``stack``'s members, if each is a stack and their sizes vary."""
    inner = [[s for s in _stacks(member) if all(map(_is_block, s))] for member in stack]
    sizes = {_size([member]) for member in stack}
    is_staged = len(sizes) >= max(3, len(stack) / 2) and all(
        len(found) == 1 and 2 * _size(found[0]) >= _size([member])
        for member, found in zip(stack, inner)
    )
    return [found[0] for found in inner] if is_staged else [stack]


def _with_their_like(model: nn.Module, layers: list[nn.Module]) -> list[nn.Module]:
    """Adds other blocks of the same kinds. An early stage has few weights, but saves the most."""
    chosen = {id(layer) for layer in layers}
    kinds = {_kind(m) for m in layers if _is_block(m) or isinstance(m, _CONVOLUTIONS)}
    around = {id(module) for module in ancestors(model, layers)}

    def within(module: nn.Module) -> list[nn.Module]:
        if id(module) in chosen or (id(module) not in around and _kind(module) in kinds):
            return [module]
        return [layer for child in module.children() for layer in within(child)]

    found = _distinct(layer for child in model.children() for layer in within(child))
    return found if any(id(layer) not in chosen for layer in found) else layers


def _is_block(module: nn.Module) -> bool:
    return any(_size([child]) for child in module.children())


def _kind(module: nn.Module) -> Any:
    """Returns the class of ``module``, or for a plain container the kinds of its children."""
    is_plain = type(module) in (nn.Sequential, nn.Module)
    return tuple(map(_kind, module.children())) if is_plain else type(module)


def _size(modules: Iterable[nn.Module]) -> int:
    """Counts parameter elements. A lazy parameter has no shape, so counts as a small matrix."""
    parameters = (parameter for module in modules for parameter in module.parameters())
    return sum(_LAZY_SIZE if nn.parameter.is_lazy(p) else p.numel() for p in parameters)


def _distinct(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return list({id(module): module for module in modules}.values())


def outside(model: nn.Module, layers: Sequence[nn.Module]) -> Iterator[nn.Module]:
    """Yields the outermost modules that have weights, and that neither are layers nor hold any."""
    above = ancestors(model, layers)
    seen = {id(each) for each in (*above, *layers)}
    pending = [child for each in above for child in each.children()]
    while pending:
        module = pending.pop()
        if id(module) in seen or next(module.parameters(), None) is None:
            continue
        seen.add(id(module))
        if isinstance(module, (nn.ModuleList, nn.ModuleDict)):
            pending += module.children()
        else:
            yield module
