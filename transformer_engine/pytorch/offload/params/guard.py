"""The classes that a tensor has while an ``OffloadedParam`` guards it. See Note [One rule]."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch import private, saved_hooks, subclasses
from ..._torch.addresses import is_our_call
from ..._torch.compiler import never_compiled
from ..platform.threads import LOCK, exclusive
from ..platform.views import function_name, has_plain_storage, tensors_in
from . import offloaded_param
from .offloaded_operators import ON_LISTS, READ_NO_VALUES, by_queue, offload_results
from .offloaded_param import OWNER, Guarded, OffloadedParam, own_class, param_of
from .offloaded_tensor import OffloadedTensor
from .persistent import PersistentHandle, handle_in

_VALUE_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_METADATA_METHODS = {
    *("dim", "ndimension", "numel", "nelement", "size", "__len__", "element_size", "get_device"),
    *("is_floating_point", "is_complex", "is_conj", "is_neg", "is_inference", "_is_view"),
    *("requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"),
    *("_has_compatible_shallow_copy_type", "_is_zerotensor"),
}
# An OffloadedTensor answers these with no values, and its views do too if no graph is being built.
_NEED_NO_GRAPH = {"detach", "stride", "is_contiguous", "storage_offset", *READ_NO_VALUES}
_VIEWS = {"t", "T", "mT", "transpose", "permute", "view", "reshape", "flatten", "contiguous"}
_ADDRESSES = {"data_ptr", "untyped_storage"}


def put_under_guard(tensor: Tensor, handle: PersistentHandle) -> OffloadedParam:
    """Takes a tensor that has the handle's values."""
    return OffloadedParam(tensor, handle, (_ClosedGuard, _OpenGuard))


def _recording_an_alias(name: str) -> Callable[..., Any]:
    """Returns a method after which the weight may be written unseen, as through ``.data``."""

    def pass_on(self: Any, *args: Any) -> Any:
        param = param_of(self)
        if param is not None and param.open_to is not None and not is_our_call():
            param.handle.record_aliased()
        return getattr(own_class(self), name)(self, *args)

    return never_compiled(pass_on)


class _OpenGuard(Guarded):
    """Intercepts the calls of all threads but the one that it is open to."""

    __slots__ = ()
    detach, data_ptr, __getitem__ = map(_recording_an_alias, ("detach", "data_ptr", "__getitem__"))

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = function_name(function), kwargs or {}
        is_property = name != getattr(function, "__name__", "")
        if name not in _VALUE_PROPERTIES if is_property else name in _METADATA_METHODS:
            with private.no_torch_function():
                return function(*args, **kwargs)
        if function is torch.autograd.grad or function is torch.autograd.backward:
            return _differentiate(function, args, kwargs)
        with LOCK:
            return _call(function, name, args, kwargs)

    # A write through .data counts no version, and a new .data is other memory.
    @property
    @exclusive
    def data(self: Any) -> Tensor:
        if (param := param_of(self)) is None:  # another thread has just released it
            return self.data
        values = param.as_offloaded_tensor(False)
        is_real = param.open_to == threading.get_ident() or param.queue.may_launch_kernels
        return values.real_tensor() if is_real else values

    @data.setter
    def data(self: Any, value: Tensor) -> None:
        if value is not self:
            vars(self)[OWNER].rebind(value)

    @property
    @never_compiled
    def grad(self: Any) -> Tensor | None:
        with private.no_torch_function():
            return Tensor.grad.__get__(self)  # type: ignore[union-attr]

    @grad.setter
    @never_compiled
    def grad(self: Any, value: Tensor | None) -> None:
        with private.no_torch_function():
            Tensor.grad.__set__(self, value)  # type: ignore[union-attr]
        if type(value) is Tensor and (on_gradient := vars(self)[OWNER].on_gradient) is not None:
            on_gradient(self)

    @grad.deleter
    def grad(self: Any) -> None:
        self.grad = None

    def set_(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Registering a parametrization sets a weight to itself, as peft does in each forward."""
        if self.requires_grad and torch.is_grad_enabled():
            return Tensor.set_(self, *args, **kwargs)  # which raises
        if len(args) != 1 or args[0] is not self:
            args, kwargs = private.tree_map_only(Guarded, lambda t: t.data, (args, kwargs))
            self.data = torch.empty(0, dtype=self.dtype, device=self.device).set_(*args, **kwargs)
            torch.autograd.graph.increment_version(self)
        return self

    @exclusive
    def __deepcopy__(self: Any, memo: Any) -> Any:
        param, twin = param_of(self), _unguarded_twin(self)
        with torch.inference_mode(False):
            copy = twin.__deepcopy__(memo)
        memo.pop(id(twin), None)  # it is about to die, and its id to be used again
        if param is not None and not param.handle.is_released:
            put_under_guard(copy, param.queue.adopt_like(param.handle, copy.untyped_storage()))
        return copy

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _unguarded_twin(self, True).__reduce_ex__(protocol)

    def __copy__(self: Any) -> Any:
        return nn.Parameter(self, self.requires_grad)

    def __repr__(self: Any) -> str:
        return repr(_unguarded_twin(self))


class _ClosedGuard(_OpenGuard):
    """Intercepts every call."""

    __slots__ = ()

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        """A subclass's own form of this would put the placeholder in a new tensor."""
        probe = torch.empty((2,) * self.dim(), dtype=self.dtype, device=self.device)
        if probe.to(*args, **kwargs) is probe:
            return self
        with LOCK:
            return _call(own_class(self).to, "to", (self, *args), kwargs)  # type: ignore[attr-defined]


@exclusive
def _unguarded_twin(tensor: Tensor, is_for_saving: bool = False) -> Any:
    if (param := param_of(tensor)) is None:  # another thread has just released it
        return tensor
    source = param.as_offloaded_tensor()
    values = source.for_saving() if is_for_saving else source.real_tensor(False)
    twin = private.make_subclass(own_class(tensor), values, tensor.requires_grad)
    vars(twin).update({name: value for name, value in vars(tensor).items() if name != OWNER})
    return twin


def _call(function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    leaves = private.tree_flatten((args, kwargs))[0]
    params = {id(leaf): param for leaf in leaves if (param := param_of(leaf)) is not None}
    thread = threading.get_ident()
    closed = [param for param in params.values() if param.open_to != thread]
    if not closed:  # just released, or in an unknown container, where its placeholder will act
        with private.no_torch_function():
            return function(*args, **kwargs)
    if name in _ADDRESSES:
        return getattr(closed[0].as_offloaded_tensor(), name)()
    has_graph = torch.is_grad_enabled() and any(
        leaf.requires_grad for leaf in leaves if id(leaf) in params
    )
    if name in _NEED_NO_GRAPH or (not has_graph and (name in _VIEWS or name.startswith(ON_LISTS))):
        args, kwargs = private.tree_map_only(
            Guarded, lambda tensor: params[id(tensor)].as_offloaded_tensor(), (args, kwargs)
        )
        return function(*args, **kwargs)
    if name == "clone" and has_graph and not kwargs:
        return _OffloadedClone.apply(*args)
    # A collective counts no version, and neither does a write through an address.
    is_collective = (getattr(function, "__module__", "") or "").startswith("torch.distributed")
    is_unseen = is_collective or name in ("storage", "__cuda_array_interface__")
    is_bare = saved_hooks.active_hooks() is None and private.hooks_are_allowed()
    call = functools.partial(function, *args, **kwargs)
    if is_bare and torch.is_grad_enabled():  # or its graph would keep the weights on the device
        call = functools.partial(_with_own_hooks, call)
    result = call_with_values(closed, call, may_write=is_unseen)
    for view in filter(has_plain_storage, tensors_in(result)):
        if not param_of(view) and (handle := handle_in(view.untyped_storage())) is not None:
            handle.record_write()  # nor does one through a view's .data
    return offload_results(result, [param.as_offloaded_tensor() for param in closed], leaves)


class _OffloadedClone(torch.autograd.Function):
    """Gives ``weight.clone()`` both its place in the graph and offloaded values."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.detach().clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients


def _with_own_hooks(call: Callable[[], Any]) -> Any:
    with torch.autograd.graph.saved_tensors_hooks(offloaded_param.pack, lambda saved: saved.load()):
        return call()


def call_with_values(
    params: Sequence[OffloadedParam], call: Callable[[], Any], may_write: bool
) -> Any:
    """Opens the guards for one call. ``may_write`` covers writes that count no version."""
    before = [param.open_to for param in params]
    try:
        _open(call, params, may_write)
        return call()
    finally:
        _close(call, params, before)


@exclusive
def _open(who: object, params: Sequence[OffloadedParam], may_write: bool) -> None:
    for queue, handles in by_queue(params).items():
        queue.prefetch_now(who, handles)
    for param in params:
        param.open()
        if may_write:
            param.handle.record_write()


@exclusive
def _close(who: object, params: Sequence[OffloadedParam], before: Sequence[int | None]) -> None:
    for param, open_to in zip(params, before):
        param.set_guard(open_to)
    for queue, handles in by_queue(params).items():
        queue.forget(who)
        queue.end_use(handles)


def _differentiate(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Asking for a weight's gradient needs only its place in the graph."""

    def edges(inputs: Sequence[Any]) -> tuple[Any, ...]:
        with private.no_torch_function():
            find: Any = torch.autograd.graph.get_gradient_edge
            return tuple(find(each) if isinstance(each, Guarded) else each for each in inputs)

    if "inputs" in kwargs:  # of backward
        return function(*args, **kwargs | {"inputs": edges(kwargs["inputs"])})
    outputs, inputs = args
    found = function(outputs, edges(inputs), **kwargs | {"materialize_grads": False})
    if not kwargs.get("materialize_grads"):
        return found
    return tuple(torch.zeros_like(x) if each is None else each for each, x in zip(found, inputs))


class TorchSupport:
    """Answers where torch would take an offloaded tensor's memory without asking its class."""

    def __init__(self, where: torch.device) -> None:
        self._where = where

    def install(self) -> None:
        subclasses.register_stand_in(OffloadedTensor, like=Tensor)
        subclasses.support_offloading(self, self._where.type)

    @exclusive
    def run_on_placeholder(self, overload: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Serves ``torch.tensor``, ``vmap``, TorchScript and the like."""
        if overload.overloadpacket.__name__ in READ_NO_VALUES:
            with subclasses.placeholders_as_they_are(), private.no_torch_function():
                return overload(*args, **kwargs)
        if not all(map(param_of, filter(subclasses.is_placeholder, tensors_in((args, kwargs))))):
            raise RuntimeError("This came from an offloaded weight. Take weight.detach().")
        return _call(overload, "", args, kwargs)

    def before_data_assignment(self, tensor: Tensor, source: Tensor) -> None:
        if type(source) is not Tensor:
            self._bring(source)

    @exclusive
    def _bring(self, source: Tensor) -> None:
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
            put_under_guard(parameter, source.handle)
        return parameter
