"""The private interfaces of tensor subclasses: wrappers, guards, and the calls that pass both."""

import functools
import inspect
import operator
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from . import checks, data_assignments, patches, private

_TAG_PRIORITY = 3  # ahead of torch's own taggers, which begin at 10
# Torch leaves this dispatch key to other libraries. It comes before autograd, and unlike the key
# of __torch_dispatch__, it goes along with an assignment to .data.
_PLACEHOLDER_KEY = "DeferredInit"


def make_hollow(
    cls: type,
    shape: torch.Size,
    stride: Sequence[int],
    dtype: torch.dtype,
    where: torch.device,
    offset: Any = None,
    requires_grad: bool = False,
) -> Any:
    """Returns a tensor of that class and geometry, with no memory of its own."""
    return private.make_wrapper(
        cls, shape, stride, offset, dtype=dtype, device=where, requires_grad=requires_grad
    )


class Offloading(Protocol):
    """Answers what torch has to ask of the engine's tensor classes, at calls that offer no hook."""

    def before_data_assignment(self, tensor: Tensor, source: Tensor) -> None:
        """Gives ``source`` memory if it needs some, since ``tensor`` is about to share that."""

    def parameter_on(self, cls: type, data: Any, requires_grad: bool) -> Tensor | None:
        """Returns ``cls(data)`` if ``data`` is offloaded, and otherwise None."""

    def run_on_placeholder(self, overload: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an operator that has reached a placeholder, past any ``__torch_function__``."""


class Filling(Protocol):
    """Gives tensors that have a placeholder their values back, for good."""

    def before_data_assignment(self, tensor: Tensor, source: Tensor) -> None: ...

    def fill(self, arguments: Any) -> bool:
        """Returns whether any of an operator's arguments was its to fill."""


_SAVED_AS = "_te_device"  # on a storage in the host's memory, the device that it stands for
_stand_ins: dict[type, type] = {}  # each of ours, and the class of torch's that it is like


def support_offloading(user: Offloading, device_type: str) -> None:
    """Makes all the changes to torch that offloaded tensors need. See ``patches.release``."""
    changes = _foreach_lists, _parameter_constructor, _device_tags, _placeholder_kernel
    data_assignments.watch(user, device_type)
    for patch in (_storage_data_query, *changes):
        patch.add_user(user)


def support_filling(user: Filling, device_type: str) -> None:
    """Tells ``user`` of each use of a placeholder. See ``patches.release``."""
    data_assignments.watch(user, device_type)
    _placeholder_kernel.add_user(user)


def make_placeholder(tensor: Tensor) -> Tensor:
    """Has every operator on it, or on a tensor that takes it as ``.data``, go to the engine."""
    keys = private.KeySet(private.key_named(_PLACEHOLDER_KEY))
    options = {"dtype": tensor.dtype, "device": tensor.device, "_extra_dispatch_keys": keys}
    keyed = private.make_wrapper(_Wrapper, tensor.shape, tensor.stride(), **options)
    with placeholders_as_they_are():
        lend_storage(keyed, tensor)
        data_assignments.assign_unheard(tensor, keyed)
    private.forbid_data_pointer(tensor)
    return tensor


def is_placeholder(tensor: Tensor) -> bool:
    return private.keys_of(tensor).has(private.key_named(_PLACEHOLDER_KEY))


def placeholders_as_they_are() -> Any:
    return private.exclude_key(private.key_named(_PLACEHOLDER_KEY), True)


@patches.Patch
def _placeholder_kernel() -> Iterator[None]:
    def kernel(overload: Any, *args: Any, **kwargs: Any) -> Any:
        users: list[Any] = list(_placeholder_kernel.users)
        if any(user.fill((args, kwargs)) for user in users if hasattr(user, "fill")):
            return overload(*args, **kwargs)
        user = next(each for each in users if not hasattr(each, "fill"))
        return user.run_on_placeholder(overload, args, kwargs)

    every, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    try:  # torch refuses a second fallback, so an interrupt must not leave one
        every.fallback(kernel, _PLACEHOLDER_KEY)
        aten.impl(private.check_data_assignment, torch.library.fallthrough_kernel, _PLACEHOLDER_KEY)
        yield
    finally:
        every._destroy()
        aten._destroy()


def register_stand_in(cls: type, like: type) -> None:
    """Has optimizers, clipping and checkpointers treat ``cls`` as they do ``like``."""
    _stand_ins[cls] = like
    for allowed in (private.optimizer_types, private.clipping_types):
        if _foreach_lists.users and like in allowed and cls not in allowed:
            allowed.append(cls)


@patches.Patch
def _foreach_lists() -> Iterator[None]:
    for cls, like in list(_stand_ins.items()):
        register_stand_in(cls, like)
    yield
    for allowed in (private.optimizer_types, private.clipping_types):
        allowed[:] = [cls for cls in allowed if cls not in _stand_ins]


@patches.Patch
def _storage_data_query() -> Iterator[None]:
    """Has newer torch ask our classes for their storage, as older torch does after ``data_ptr()``.

    ``dcp.async_save`` would otherwise take them for wrappers, and store uninitialised memory.
    """
    original: Any = vars(torch._C).get("_has_storage_data")

    def has_storage_data(tensor: Tensor) -> bool:
        return type(tensor) in _stand_ins or original(tensor)

    if original is None:
        yield
    else:
        yield from patches.replaced(torch._C, "_has_storage_data", has_storage_data)


@patches.Patch
def _parameter_constructor() -> Iterator[None]:
    original: Any = nn.Parameter.__new__

    @functools.wraps(original)
    def new(cls: type, data: Any = None, requires_grad: bool = True) -> Any:
        users: Any = () if type(data) is Tensor else list(_parameter_constructor.users)
        for user in users:
            if (parameter := user.parameter_on(cls, data, requires_grad)) is not None:
                return parameter
        return original(cls, data, requires_grad)

    yield from patches.replaced(nn.Parameter, "__new__", staticmethod(new))


def save_as_on(where: torch.device, tensor: Tensor) -> None:
    """Has ``torch.save`` record that this CPU tensor is on ``where``, so that it loads there."""
    vars(tensor.untyped_storage())[_SAVED_AS] = str(where)


# Torch sorts these, so a second entry after an interrupt must equal the first.
_TAGGER = _TAG_PRIORITY, lambda storage: getattr(storage, _SAVED_AS, None), lambda *_: None


@patches.Patch
def _device_tags() -> Iterator[None]:
    torch.serialization.register_package(*_TAGGER)
    yield
    private.storage_taggers[:] = [each for each in private.storage_taggers if each != _TAGGER]


@functools.cache
def guarded_class(cls: type, guard: type, thread: int | None) -> Any:
    """Returns a subclass of ``cls`` whose calls ``guard`` intercepts, except on one thread.

    That thread must call ``let_this_thread_through`` first. Torch looks for ``__torch_function__``
    on the object and on its class, and discards any error in that, even Ctrl-C. So both answer from
    a thread-local object, by a getter that runs no Python.
    """
    members: dict[str, Any] = {"__module__": cls.__module__}
    meta: type = type(cls)
    if thread is not None:
        intercept = staticmethod(guard.__torch_function__)  # type: ignore[attr-defined]
        per_thread = type("PerThread", (threading.local,), {"intercept": intercept})()
        lookup = {"__torch_function__": property(operator.attrgetter("_per_thread.intercept"))}
        meta = type(meta.__name__, (meta,), dict(lookup))
        members |= lookup | {"_per_thread": per_thread}
    guarded = meta(cls.__name__, (guard, cls), members)
    register_stand_in(guarded, like=cls)
    return guarded


def let_this_thread_through(guarded: Any) -> None:
    """Has calls on instances of a ``guarded_class`` act as they do on its own class."""
    guarded._per_thread.intercept = guarded.__bases__[1].__torch_function__


def lend_storage(wrapper: Tensor, tensor: Tensor) -> None:
    """Gives a wrapper subclass, which has no memory, that tensor's storage."""
    with private.no_torch_dispatch():
        private.take_storage_of(wrapper, tensor)


# Checks


class _Wrapper(Tensor):
    """A wrapper on which each operator returns a tensor that says which one was called."""

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, overload: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result: Any = checks.tiny()
        result.made_by = overload
        return result


def _wrapper() -> Any:
    like = checks.tiny()
    wrapper = make_hollow(_Wrapper, like.shape, like.stride(), like.dtype, like.device)
    private.forbid_data_pointer(wrapper)
    return wrapper


@checks.behaviour(
    "a wrapper subclass gets each operator, and may return ordinary tensors",
    checks.OFFLOADED_WEIGHTS,
    checks.FP8_WEIGHTS,
)
def _check_wrappers() -> bool:
    result: Any = _wrapper().sin()
    return type(result) is Tensor and vars(result)["made_by"] is torch.ops.aten.sin.default


@checks.behaviour("a wrapper that is lent a storage passes it on", checks.OFFLOADED_WEIGHTS)
def _check_lending() -> bool:
    source, values, other = _wrapper(), checks.tiny(), checks.tiny()
    lend_storage(source, values)
    other.data = source
    return other.data_ptr() == values.data_ptr()


@checks.behaviour(
    "a placeholder's operators are heard, from whichever tensor has it", checks.OFFLOADED_WEIGHTS
)
def _check_placeholders() -> bool:
    class PlaceholderListener:
        def run_on_placeholder(self, overload: Any, *_: Any) -> Tensor:
            return values

    listener, values, other = PlaceholderListener(), checks.tiny(), checks.tiny()
    if _placeholder_kernel.users:  # it is at work already
        return True
    try:
        _placeholder_kernel.add_user(listener)
        other.data = make_placeholder(checks.tiny())
        return other.sin() is values
    finally:
        patches.release(listener)


class _Intercepts:
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, *call: Any) -> Any:
        return "intercepted"


@checks.behaviour(
    "a tensor whose class is swapped has its calls intercepted", checks.OFFLOADED_WEIGHTS
)
def _check_class_swaps() -> bool:
    parameter: Any = nn.Parameter(checks.tiny())
    parameter.sin()
    parameter.__class__ = guarded_class(nn.Parameter, _Intercepts, threading.get_ident())
    with private.no_torch_function():
        is_suspended = isinstance(parameter.sin(), Tensor)
    is_intercepted = checks.tiny() @ parameter == parameter.norm() == "intercepted"
    let_this_thread_through(type(parameter))
    return is_suspended and is_intercepted and type(parameter.norm()) is Tensor


@checks.behaviour(
    "optimizers and clipping choose their kernels by a list of classes", checks.OFFLOADED_OPTIMIZERS
)
def _check_foreach() -> bool:
    """They would choose them only on a GPU, so this reads which list each one's choice goes by."""
    choices = {
        "torch.optim.optimizer:_default_to_fused_or_foreach": private.optimizer_types,
        "torch.utils._foreach_utils:_has_foreach_support": private.clipping_types,
    }
    return all(
        any(each is allowed for each in _globals_of(private.find(path, "optimizers")))
        for path, allowed in choices.items()
    )


def _globals_of(function: Any) -> list[Any]:
    """The values of the globals that a function names, in its comprehensions too."""
    codes = [function.__code__, *filter(inspect.iscode, function.__code__.co_consts)]
    return [function.__globals__.get(name) for code in codes for name in code.co_names]
