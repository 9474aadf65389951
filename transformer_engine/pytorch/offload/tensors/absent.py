"""Takes the values of one of the program's tensors off the device, until it is next used.

The tensor keeps its identity, its version and its place in autograd's graph. Only its ``.data`` and
its class change, and the first call that needs its values puts both back for good. What goes round
``__torch_function__``, as ``torch.tensor`` and ``vmap`` do, meets the placeholder's dispatch key.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch import checks, data_assignments, private, subclasses, tensor_state
from ..._torch.compiler import never_compiled
from ..._torch.transforms import unobserved
from ..platform.threads import exclusive
from ..platform.views import View, function_name, placeholder_for, tensors_in
from .handle import Handle, OffloadedCopy, Stay
from .resources import DeviceResources

_NEED_NO_VALUES = {
    *("__hash__", "__len__", "device", "dim", "dtype", "grad_fn", "is_cpu", "is_cuda", "ndim"),
    *("numel", "requires_grad", "shape", "size"),
}
_VALUES = "_te_values"


class AbsentTensor(Tensor):
    """The class that an ordinary tensor has while its values are in a store."""

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function_name(function) in _NEED_NO_VALUES:
            with private.no_torch_function():
                return function(*args, **kwargs)
        for tensor in tensors_in((args, kwargs)):
            bring_back(tensor)
        return function(*args, **kwargs)


class Filler:
    """Hears of the uses that go round the class. Each absent tensor keeps one alive."""

    def before_data_assignment(self, tensor: Tensor, source: Tensor) -> None:
        bring_back(source)

    def fill(self, arguments: Any) -> bool:
        found = [tensor for tensor in tensors_in(arguments) if type(tensor) is AbsentTensor]
        for tensor in found:
            bring_back(tensor)
        return bool(found)


class _Values(NamedTuple):
    handle: Handle
    view: View
    base: Tensor | None  # that the tensor is a view of, which is absent too
    filler: Filler


def is_held_once(tensors: list[Tensor], place: int) -> bool:
    """Returns whether one object has it besides that list, and nothing else has any base of it.

    Autograd and the engine would read the placeholder, since they go round the class.
    """
    is_a_view = tensor_state.view_base(tensors[place]) is not tensors[place]
    is_plain = type(tensor_state.view_base(tensors[place])) is Tensor
    return is_plain and _holders(tensors, place) == _usual_holders(is_a_view)


def _holders(tensors: list[Tensor], place: int) -> tuple[int, ...]:
    both = tensors[place], tensor_state.view_base(tensors[place])
    return *map(sys.getrefcount, both), *map(tensor_state.references_to, both)


@functools.cache
def _usual_holders(is_a_view: bool) -> tuple[int, ...]:
    with torch.inference_mode(False):
        owner = [checks.tiny()[1:] if is_a_view else checks.tiny()]
    return _holders(owner.copy(), 0)


def send_away(tensor: Tensor, resources: DeviceResources, filler: Filler) -> Handle:
    """Starts offloading a tensor that ``is_held_once``. The caller evicts the handle."""
    storage, base = tensor.untyped_storage(), tensor_state.view_base(tensor)
    handle = OffloadedCopy(resources, storage, (0, storage.nbytes()), resources.device.stream())
    handle.attach(base.detach())  # so that it waits until the program has no other alias
    del storage
    subclasses.support_filling(filler, tensor.device.type)
    both: Sequence[Tensor] = [tensor] if base is tensor else [base, tensor]
    for each in both:
        vars(each)[_VALUES] = _Values(handle, View.of(each), None if each is base else base, filler)
        placeholder = subclasses.make_placeholder(placeholder_for(View.of(each), each.device))
        each.__class__ = AbsentTensor
        with private.no_torch_function():
            data_assignments.assign_unheard(each, placeholder)
    handle.offload()
    return handle


@exclusive
@unobserved
def bring_back(tensor: Any) -> None:
    """Makes it an ordinary tensor again, if it is absent."""
    if type(tensor) is not AbsentTensor:
        return
    handle, view, base, _ = vars(tensor)[_VALUES]
    bring_back(base)
    with torch.inference_mode(False), private.no_torch_function():
        loaded = handle.tensor(view)
        handle.lend()
        handle.stay(Stay.SHARED)
        data_assignments.assign_unheard(tensor, loaded)
    tensor.__class__ = Tensor  # type: ignore[assignment]
    del vars(tensor)[_VALUES]
