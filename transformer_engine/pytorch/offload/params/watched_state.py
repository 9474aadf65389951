"""Sees each tensor that an optimizer puts in its state, during a step that is not done in slices.

So new state can leave as it is made, and is never all on the device.
"""

import contextlib
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim.optimizer import Optimizer

Take = Callable[[Any, Any], Any]  # from a new value and the one that it replaces, what to store


class _Watched(UserDict[Any, Any]):
    """One parameter's state. The optimizer's own dict has the values."""

    def __init__(self, state: dict[Any, Any], take: Take) -> None:
        self.data = state
        self._take = take

    def __setitem__(self, key: Any, value: Any) -> None:
        self.data[key] = self._take(value, self.data.get(key))

    def __reduce__(self) -> tuple[Any, ...]:
        """A step that failed leaves it in place, and a checkpoint must still be ordinary."""
        return OrderedDict, (), None, None, iter(self.data.items())


class _WatchedFactory:
    def __init__(self, take: Take) -> None:
        self._take = take

    def __call__(self) -> _Watched:
        return _Watched({}, self._take)

    def __reduce__(self) -> tuple[Any, ...]:
        return type, ({},)  # which is dict


def own_dict(state: Any) -> Any:
    """Returns the dict behind one parameter's state, whose changes are not seen."""
    return state.data if type(state) is _Watched else state


@contextlib.contextmanager
def catching_up(state: Any) -> Iterator[None]:
    """Sees afterwards what has been put in that dict meanwhile."""
    before = dict(state) if type(state) is _Watched else None
    yield
    for key, value in list(state.items()) if before is not None else ():
        state.data[key] = state._take(value, before.get(key))  # type: ignore[union-attr]


def watch(optimizer: Optimizer, take: Take) -> None:
    states: Any = optimizer.state
    if isinstance(states, defaultdict) and states.default_factory is dict:
        states.default_factory = _WatchedFactory(take)
        states.update({k: _Watched(v, take) for k, v in states.items() if type(v) is dict})


def unwatch(optimizer: Optimizer) -> None:
    """Gives the optimizer its own dicts back, if it was watched."""
    states: Any = optimizer.state
    if isinstance(getattr(states, "default_factory", None), _WatchedFactory):
        states.update({k: v.data for k, v in states.items() if type(v) is _Watched})
        states.default_factory = dict
