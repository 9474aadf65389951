"""Keeps the interpreter from exiting while one of autograd's threads still holds Python objects.

A GPU's backward runs on a thread of torch's, which lets go of its callbacks and its context just
after ``backward`` has returned. If the interpreter has begun to exit by then, the process aborts.
"""

import atexit
import contextvars
import time
import weakref
from collections import deque

_PATIENCE = 1.0  # seconds, since a backward that another thread is running may never end
_NAP = 0.001

_lent: deque[weakref.ref[object]] = deque(maxlen=64)
_loan: contextvars.ContextVar["ContextLoan"] = contextvars.ContextVar("backward")


def lend(thing: object) -> None:
    """Takes something that only autograd is to hold. Exiting waits for its death."""
    _lent.append(weakref.ref(thing))


class ContextLoan:
    """Lent through the context that ``backward`` copies, until it is removed like a hook."""

    def __init__(self) -> None:
        lend(self)
        self._tokens = [_loan.set(self)]

    def remove(self) -> None:
        _loan.reset(self._tokens.pop())


@atexit.register
def _wait() -> None:
    deadline = time.monotonic() + _PATIENCE
    while any(ref() is not None for ref in list(_lent)) and time.monotonic() < deadline:
        time.sleep(_NAP)
