"""Calls a module on fake tensors, which have a shape and a device but no memory and no values."""

import contextlib
import inspect
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from . import private
from .module_calls import unwrapped


@contextlib.contextmanager
def fake_tensors(like: Any = None) -> Iterator[None]:
    """Makes every new tensor a fake one. A kernel that asks for one's address gets an error.

    Fakes from two calls mix only if the second is given one that is ``like`` the first's.
    """
    mode = private.FakeMode(allow_non_fake_inputs=True) if like is None else like.fake_mode
    mode._allow_unsafe_data_ptr_access = False
    logger, thread = logging.getLogger(private.FakeMode.__module__), threading.get_ident()

    def is_anothers(record: logging.LogRecord) -> bool:  # or an operator's refusal is printed
        return record.thread != thread

    try:
        logger.addFilter(is_anothers)
        with mode, torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        logger.removeFilter(is_anothers)


def is_fake(tensor: Tensor) -> bool:
    return hasattr(tensor, "fake_mode")


def bare_twin(module: nn.Module, fake: Callable[[Tensor], Tensor]) -> nn.Module:
    """Returns a copy of the module that runs no hook, with ``fake`` of each weight and buffer."""
    module = unwrapped(module)  # a wrapper's forward would call the real one
    twin: Any = object.__new__(type(module))
    vars(twin).update(vars(module))
    for table in ("_parameters", "_buffers"):
        tensors = vars(module)[table].items()
        vars(twin)[table] = {name: None if t is None else fake(t) for name, t in tensors}
    children = module._modules.items()
    vars(twin)["_modules"] = {name: m if m is None else bare_twin(m, fake) for name, m in children}
    if hasattr(twin.forward, "get_compiler_config"):  # it runs without the compiler
        forward = inspect.unwrap(twin.forward, stop=inspect.ismethod)
        vars(twin)["forward"] = MethodType(getattr(forward, "__func__", forward), twin)
    vars(twin).update(_compiled_call_impl=None, _call_impl=twin.forward)
    return twin


def with_twins(module: nn.Module, twin: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yields each of a module's parts with its copy in a ``bare_twin``, at each of its places."""
    module = unwrapped(module)
    yield module, twin
    for child, its_twin in zip(module._modules.values(), twin._modules.values()):
        if child is not None and its_twin is not None:
            yield from with_twins(child, its_twin)


def attribute_tables(value: object) -> list[Any]:
    """Returns the mappings in which an object's attributes are kept, if it has any."""
    own = vars(value) if type(value).__dictoffset__ else {}
    names = ("_parameters", "_buffers", "_modules") if isinstance(value, nn.Module) else ()
    return [own, *(own[name] for name in names if name in own)]


def calls_a_real_module(frame: FrameType) -> bool:
    """Returns whether the frame calls a module that is no such twin, and has weights or hooks."""
    if frame.f_code is not nn.Module._call_impl.__code__:
        return False
    module = frame.f_locals["self"]
    hooks = private.global_forward_pre_hooks, private.global_forward_hooks
    return any((*hooks, module._forward_pre_hooks, module._forward_hooks, module._parameters))


def gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """Runs a backward that nothing which wraps ``torch.autograd`` hears of."""
    seeds = tuple(map(torch.empty_like, outputs))
    return private.run_backward(tuple(outputs), seeds, False, False, tuple(inputs), True, False)
