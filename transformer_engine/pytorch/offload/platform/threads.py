"""Provides the lock that lets any thread use an offloaded tensor while another trains."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ..._torch.transforms import unobserved

_Function = TypeVar("_Function", bound=Callable[..., Any])

# One serves all devices, since an operator's arguments may be on several. Nobody may hold it while
# calling backward, whose threads need it too.
LOCK = threading.RLock()


def exclusive(function: _Function) -> _Function:
    """Runs the engine's own work under ``LOCK``, where no dispatch mode or compiler sees it."""

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        with LOCK:
            return function(*args)

    return unobserved(run)  # type: ignore[return-value]
