"""Has the inputs that an autograd Function keeps in attributes of ``ctx`` saved like any other.

No saved-tensor hook sees those, so they could never leave. bitsandbytes' 8-bit layers keep their
inputs so. Each is taken out when the forward returns, and is back for as long as its backward runs.
"""

from typing import Any

import torch
from torch import Tensor

from ..._torch import function_calls, private, tensor_state
from ..platform.settings import SMALLEST_MOVED
from ..platform.views import has_plain_storage, tensors_in
from ..tiling.edits import stand_in
from .hooks import current_recorder


class ContextTensors:
    """Watches the Functions that run in any layer whose saved tensors are ours."""

    def around_function(
        self, function: type, args: Any, kwargs: Any, apply: function_calls.Apply
    ) -> Any:
        returned = apply()
        if torch.is_grad_enabled() and current_recorder() is not None:
            with private.no_torch_function():
                inputs = [each for each in tensors_in((args, kwargs)) if _is_an_activation(each)]
                for ctx in {each.grad_fn for each in tensors_in(returned)}:
                    if type(ctx).__name__ == f"{function.__name__}Backward":
                        _save_attributes(ctx, [each.untyped_storage() for each in inputs])
        return returned


def _is_an_activation(tensor: Tensor) -> bool:
    is_plain = has_plain_storage(tensor) and tensor.nbytes >= SMALLEST_MOVED
    return is_plain and not tensor_state.view_base(tensor).is_leaf


def _save_attributes(ctx: Any, storages: list[torch.UntypedStorage]) -> None:
    def is_an_input(item: Any) -> bool:
        is_plain = type(item) is Tensor and has_plain_storage(item) and not vars(item)
        return is_plain and item.untyped_storage() in storages

    for name, value in list(vars(ctx).items()):
        items = value if type(value) is tuple else (value,)
        if places := [place for place, item in enumerate(items) if is_an_input(item)]:
            _SavedAttribute(ctx, name, items, places)


class _SavedAttribute:
    """Stands for one attribute, a tensor or a tuple, outside its node's backward."""

    def __init__(self, ctx: Any, name: str, items: tuple[Any, ...], places: list[int]) -> None:
        self._places = places
        anchor = torch.empty(0, requires_grad=True)
        self._saver: Any = _Save.apply(anchor, [_unversioned(items[n]) for n in self._places])
        self._items = [None if n in self._places else item for n, item in enumerate(items)]
        self._table, self._name, self._is_a_tuple = vars(ctx), name, items is vars(ctx)[name]
        del self._table[name]
        ctx.register_prehook(self._put_back)
        ctx.register_hook(self._take_out)

    def _put_back(self, *gradients: Any) -> None:
        if self._saver is None:
            raise RuntimeError("A second backward needs retain_graph=True in the first.")
        items = self._items.copy()
        for place, tensor in zip(self._places, self._saver.grad_fn.saved_tensors):
            items[place] = tensor
        self._table[self._name] = tuple(items) if self._is_a_tuple else items[0]

    def _take_out(self, *gradients: Any) -> None:
        self._table.pop(self._name, None)
        if not private.keeps_graph():
            self._saver = None


def _unversioned(tensor: Tensor) -> Tensor:
    """Returns an alias whose version stays, since nothing checks that of an attribute."""
    alias = stand_in(tensor, tensor)
    tensor_state.set_version(alias, tensor_state.version(tensor))
    return alias


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()
