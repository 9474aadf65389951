"""An opaque call, taken apart into its tensors and all the rest. See Note [Opaque calls]."""

import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ..._torch import autocasting, autograd_state, function_calls, private
from ..params.offloaded_param import is_closed, own_class, param_of
from ..params.offloaded_tensor import OffloadedTensor
from ..platform.views import has_plain_storage, is_a_record
from .python_state import PythonState

_Builder = Callable[[Sequence[Tensor]], Any]
_CONSTANTS = (
    *(type(None), int, float, complex, str, bytes, enum.Enum, type),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format),
)
_DEEPEST = 6  # of containers and attributes
_MOST_PARTS = 512
_OURS = __name__.partition(".")[0]


class CannotRepeat(Exception):
    """The call could not be made again, or doing so would change something."""


class Arguments:
    """Holds what a call was given, but for the tensors, which may lie in its objects' attributes.

    It is a copy, so a later change to those objects does not reach it.
    """

    def __init__(self, structure: Any, found: list[Tensor], stand_ins: type = Tensor) -> None:
        """Adds the tensors to ``found``, and takes those of class ``stand_ins`` as they are."""
        self._found, self._stand_ins = found, stand_ins
        self._parts: list[Hashable] = []
        self.build = self._take(structure, 0, is_attribute=False)
        self.signature = tuple(self._parts)  # all that the tensors do not say
        self._found = []

    def _take(self, value: Any, depth: int, is_attribute: bool) -> _Builder:
        kind = own_class(value)
        self._parts.append(value if isinstance(value, _CONSTANTS) else None)
        self._parts.append(Tensor if kind is self._stand_ins else kind)
        if depth > _DEEPEST or len(self._parts) > _MOST_PARTS:
            raise CannotRepeat("its arguments lead to too many objects")
        if isinstance(value, _CONSTANTS) or (is_attribute and callable(value)):
            return lambda _: value
        if isinstance(value, Tensor):
            return self._take_tensor(value, depth)
        if kind in (list, tuple):
            items = [self._take(item, depth + 1, is_attribute) for item in value]
            return lambda tensors: kind(item(tensors) for item in items)
        if kind is dict:
            return self._take_table(value, depth, is_attribute)
        if not is_a_record(value):
            raise CannotRepeat(f"it is given a {kind.__name__}")
        attributes = self._take_table(vars(value), depth)
        return lambda tensors: _with_attributes(object.__new__(kind), attributes(tensors))

    def _take_table(self, table: dict[Any, Any], depth: int, is_attribute: bool = True) -> _Builder:
        self._parts.append(tuple(table))
        items = {key: self._take(item, depth + 1, is_attribute) for key, item in table.items()}
        return lambda tensors: {key: item(tensors) for key, item in items.items()}

    def _take_tensor(self, tensor: Any, depth: int) -> _Builder:
        kind = own_class(tensor)
        if kind is OffloadedTensor:
            return self._place_of(tensor.real_tensor(False))
        if kind is self._stand_ins is not Tensor:
            return self._place_of(tensor)
        if kind.__module__.startswith(_OURS) or hasattr(tensor, "device_mesh"):
            raise CannotRepeat(f"it is given a {kind.__name__}")
        if not has_plain_storage(tensor):
            return self._take_wrapper(tensor, depth)
        own = {key: item for key, item in vars(tensor).items() if not key.startswith("_te_")}
        if is_closed(tensor) and (param := param_of(tensor)) is not None:
            if tensor.requires_grad:
                raise CannotRepeat("it trains a weight of another layer")
            tensor = param.as_offloaded_tensor().real_tensor(False)
        values, attributes = self._place_of(tensor), self._take_table(own, depth)
        if kind in (Tensor, nn.Parameter) and not own:
            return values
        return lambda tensors: _with_attributes(
            _as_instance(values(tensors), kind), attributes(tensors)
        )

    def _take_wrapper(self, tensor: Any, depth: int) -> _Builder:
        if tensor.requires_grad or tensor.is_nested or not hasattr(tensor, "__tensor_flatten__"):
            raise CannotRepeat(f"it is given a {type(tensor).__name__}")
        names, rest = tensor.__tensor_flatten__()
        self._parts.append(repr(rest))
        inner = self._take_table({name: getattr(tensor, name) for name in names}, depth)
        unflatten, shape, stride = type(tensor).__tensor_unflatten__, tensor.shape, tensor.stride()
        return lambda tensors: unflatten(inner(tensors), rest, shape, stride)

    def _place_of(self, tensor: Tensor) -> _Builder:
        """Gives each use a place of its own, since autograd gives each a gradient of its own."""
        place = len(self._found)
        self._found.append(tensor)
        return lambda tensors: tensors[place]


def _as_instance(tensor: Tensor, kind: type[Tensor]) -> Tensor:
    with private.no_torch_function():
        return tensor.as_subclass(kind)


def _with_attributes(value: Any, attributes: dict[str, Any]) -> Any:
    vars(value).update(attributes)
    return value


class OpaqueCall:
    """Makes one call again on other tensors, under the autocast and the globals that it met.

    It holds none of the tensors that it was given. ``function`` may be an autograd Function.
    """

    def __init__(self, function: Any, arguments: Arguments) -> None:
        self.function, self.arguments = function, arguments
        self.name: str = getattr(function, "__name__", None) or str(function)
        self.autocast = autocasting.current()
        self._state = PythonState(function)

    def __call__(self, *tensors: Tensor | None) -> Sequence[Tensor]:
        with self._state.as_it_was():
            returned = self.run(tensors)[1]
        return returned if isinstance(returned, tuple) else (returned,)

    def run(self, tensors: Sequence[Any]) -> tuple[Any, Any]:
        """Returns the arguments that it built, and what the function returned."""
        is_a_class = isinstance(function := self.function, type)
        call = functools.partial(function_calls.apply_unheard, function) if is_a_class else function
        with private.with_torch_function():
            args, kwargs = self.arguments.build(tensors)
            return (args, kwargs), autocasting.call_under(self.autocast, call, *args, **kwargs)


def linearized(
    call: Callable[..., Sequence[Tensor]], rows: Tensor, weights: Sequence[Tensor]
) -> Callable[[Tensor], Tensor]:
    """Makes the call, and returns the function from its result's gradient to that of ``rows``."""
    with torch.enable_grad():
        rows = rows.new_zeros((), requires_grad=True) + rows.detach()  # no leaf holds its memory
        edges = [get_gradient_edge(each) for each in (call(rows, *weights)[0], rows)]
    return lambda gradient: autograd_state.pull_back(edges[0], gradient, edges[1])
