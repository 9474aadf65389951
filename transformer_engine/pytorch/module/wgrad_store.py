"""Queues the work that a module's backward leaves for its ``backward_dw``."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any


class WeightGradStore:
    """Holds one call of a function for each backward, oldest first.

    Megatron puts calls of its own here. A copy or a pickle of the store is empty.
    """

    def __init__(self, delay_wgrad_compute: bool = False) -> None:
        self.enabled = delay_wgrad_compute
        self.context: deque[tuple[Sequence[Any], Callable[..., Any]]] = deque()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.enabled,)

    def delay_wgrad_compute(self) -> bool:
        """Returns whether the module's calls delay their weights' gradients."""
        return self.enabled

    def enable_delay_wgrad_compute(self) -> None:
        """Has the module's later calls delay them."""
        self.enabled = True

    def disable_delay_wgrad_compute(self) -> None:
        """Has the module's later calls compute them in backward."""
        self.enabled = False

    def put(self, tensor_list: Sequence[Any], func: Callable[..., Any]) -> None:
        """Queues ``func(*tensor_list)``."""
        self.context.append((tensor_list, func))

    def pop(self) -> tuple[Any, Sequence[Any]]:
        """Makes the oldest call, and returns its result and its arguments."""
        if not self.context:
            raise RuntimeError(
                "No weight gradient is waiting. Call backward_dw() once after each backward "
                "through the module."
            )
        arguments, function = self.context.popleft()
        return function(*arguments), arguments

    def assert_empty(self) -> None:
        """Raises if any backward has not had its ``backward_dw``."""
        if self.context:
            raise AssertionError(f"{len(self.context)} calls of backward_dw() are still due.")
