"""Undoes what a trial run of the user's Python did to the program's own objects, or stops it.

A layer may count its calls, fill a cache, or append a loss to a global list. It must seem to have
run only once, and no fake tensor may stay behind. Only attributes, the built-in containers and
``functools``' caches can be put back. Code that can reach any other state does not get to run.
"""

import contextlib
import contextvars
import dis
import enum
import functools
import gc
import inspect
import logging
import os
import re
import sys
import threading
import types
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch import fake_calls
from ..opaque.python_state import ABSENT, CONTAINERS, items_of, refill, restore

_TRUSTED = {"torch", "numpy", "sympy", "typing_extensions", *sys.stdlib_module_names}
_OURS = __name__.rpartition(".")[0], fake_calls.__name__.rpartition(".")[0]
_VALUES = type(None), int, float, complex, str, bytes, range, slice, frozenset, enum.Enum, Tensor
_TOOLS = types.FunctionType, types.GenericAlias, re.Pattern, logging.Logger, contextlib.nullcontext
_PER_THREAD = contextvars.ContextVar, contextvars.Token, threading.local  # and ours is thrown away
_STATELESS = *_VALUES, *_TOOLS, *_PER_THREAD, type(os.environ)
_LASTING = {"print", "open", "exec", "manual_seed"}
_MOST_REACHED = 20_000  # objects, from one call
_LOOP = ".0"  # the iterator that a comprehension is given
_PLAIN_SIZE = type("Plain", (), {}).__basicsize__  # a larger instance has slots, or state in C


class CannotUndo(BaseException):
    """Stops the run before it does something lasting. No ``except Exception`` catches it."""


class _Access(NamedTuple):
    """What one function's bytecode can read and write."""

    names: frozenset[str]
    stored_names: frozenset[str]  # of attributes and globals
    may_store_anything: bool  # as it may by a subscript, by += or by setattr


@functools.cache
def _access_of(code: types.CodeType) -> _Access:
    steps = list(dis.get_instructions(code))
    stores = [step for step in steps if step.opname.startswith(("STORE_", "DELETE_"))]
    sets_a_nonlocal = any(step.argval in code.co_freevars for step in stores)
    if sets_a_nonlocal or code.co_name == "<module>" or not _LASTING.isdisjoint(code.co_names):
        raise CannotUndo(f"{code.co_name} imports, prints, seeds or sets a nonlocal variable")
    names = {*code.co_names, *(text for text in code.co_consts if isinstance(text, str))}
    stored = {step.argval for step in stores if step.opname.endswith(("ATTR", "GLOBAL"))}
    in_place = any("INPLACE" in step.opname or step.argrepr.endswith("=") for step in steps)
    by_key = any(step.opname.endswith(("SUBSCR", "SLICE")) for step in stores)
    return _Access(frozenset(names), frozenset(stored), in_place or by_key or "setattr" in names)


class SideEffects(contextlib.ExitStack):
    """Snapshots what each function of this thread could write, just before that function runs.

    What it only reads is not put back, since other threads may be writing that meanwhile.
    """

    def __enter__(self) -> Any:
        if gc.isenabled():  # the finalizers of other objects must neither be stopped nor undone
            self.callback(gc.enable)
            gc.disable()
        sys.setprofile(self._on_event)

    def __exit__(self, *error: Any) -> Any:
        sys.setprofile(None)
        return super().__exit__(*error)

    def _on_event(self, frame: Any, event: str, argument: Any) -> None:
        if event == "call" and fake_calls.calls_a_real_module(frame):
            raise CannotUndo("it calls a module from outside the layer")
        if _is_trusted(name := frame.f_globals.get("__name__")):
            return
        if event == "call":
            own = [value for key, value in frame.f_locals.items() if key != _LOOP]
            self._follow([sys.modules.get(name), *own], frame.f_code)
        elif event == "return" and not _is_trusted(frame.f_back.f_globals.get("__name__")):
            self._follow([argument], frame.f_back.f_code)
        elif event == "c_call" and isinstance(owner := argument.__self__, CONTAINERS):
            if argument.__name__ in ("get", "keys", "values", "items"):
                return
            self.callback(refill, owner, items_of(owner))

    def _follow(self, pending: list[Any], code: types.CodeType) -> None:
        """Goes through containers' items, and the attributes whose names the function uses."""
        access, seen = _access_of(code), {}
        while pending:
            if id(value := pending.pop()) not in seen and not issubclass(type(value), _STATELESS):
                seen[id(value)] = value
                pending += self._snapshot(value, access)
            if len(seen) + len(pending) > _MOST_REACHED:
                raise CannotUndo("it can reach too many objects")

    def _snapshot(self, value: Any, access: _Access) -> list[Any]:
        """Prepares to put one object back, and returns those that it leads to."""
        reached = [getattr(value, "__self__", None)] if inspect.isroutine(value) else []
        if isinstance(value, (tuple, *CONTAINERS)):
            reached = list(dict.values(value) if isinstance(value, dict) else value)
            if access.may_store_anything and not isinstance(value, tuple):
                self.callback(refill, value, items_of(value))
        elif isinstance(value, functools.partial):
            reached = [value.func, value.args, value.keywords]
        elif hasattr(type(value), "cache_info"):
            self.callback(_clear_if_grown, value, value.cache_info().misses)
        elif not (reached or inspect.isdatadescriptor(value) or _has_only_attributes(value)):
            raise CannotUndo(f"it uses a {type(value).__name__}, whose state cannot be put back")
        for table in fake_calls.attribute_tables(value):
            reached += [table[name] for name in access.names if name in table]
            for name in access.stored_names:
                self.callback(restore, value, table, name, table.get(name, ABSENT))
            if "setattr" in access.names and isinstance(table, dict):
                self.callback(refill, table, items_of(table))
        kinds = (value if isinstance(value, type) else type(value)).__mro__
        return reached + [kind for kind in kinds if not _is_trusted(kind.__module__)]


def _is_trusted(module: Any) -> bool:
    """Returns whether its code keeps none of the user's state.

    That includes whichever package supplies torch's streams, which C++ that cannot raise calls.
    """
    package, runtime = (str(m).partition(".")[0] for m in (module, torch.cuda.Stream.__module__))
    is_generated = package.startswith("namedtuple_")  # by the standard library, as torch 2.11 runs
    return (
        package in _TRUSTED or package == runtime or is_generated or str(module).startswith(_OURS)
    )


def _has_only_attributes(value: Any) -> bool:
    """Returns whether all its state is in ``vars``, or else is torch's. A generator's is not."""
    kind = type(value)
    is_torchs = any(base.__module__.partition(".")[0] == "torch" for base in kind.__mro__)
    if is_torchs or issubclass(kind, (type, types.ModuleType, types.SimpleNamespace)):
        return True
    if not kind.__dictoffset__:
        return kind.__basicsize__ == object.__basicsize__  # a sentinel
    return kind.__basicsize__ <= _PLAIN_SIZE and not _is_trusted(kind.__module__)


def _clear_if_grown(cached: Any, misses: int) -> None:
    if cached.cache_info().misses != misses:
        cached.cache_clear()
