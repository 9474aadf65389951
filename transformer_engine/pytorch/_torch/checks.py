"""Checks torch's private behaviours on tiny tensors, once, when a feature is first used.

A private name that vanishes fails loudly, but a behaviour that changes could give wrong values in
silence. So each feature refuses to run unless all the behaviours that it relies on still hold.

A feature's first use may come inside autocast, a checkpoint, a transform or a backward. Each is on
only for its own thread, so the checks run on a thread of their own. They draw no random numbers and
touch no GPU. Nor do they import the compiler, which takes seconds and 100 MB, before torch has.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from .compiler import never_compiled
from .support import unsupported

Check = Callable[[], bool]

_one_at_a_time = threading.Lock()


class _Checker(threading.Thread):
    """The thread that runs one feature's checks, as far as the first that fails."""

    def __init__(self, checks: dict[str, Check]) -> None:
        super().__init__(name="te-checks", daemon=True)
        self._checks = checks
        self.failed: str | None = None
        self.cause: Exception | None = None

    def run(self) -> None:
        # Autocast's cache is shared by all threads, and the end of an outermost block empties it.
        torch.autocast_increment_nesting()
        with _one_at_a_time:
            try:
                for self.failed, check in self._checks.items():  # noqa: B020
                    if not check():
                        return
                self.failed = None
            except Exception as error:
                self.cause = error


def _is_checking() -> bool:
    return isinstance(threading.current_thread(), _Checker)


class Feature:
    """Something that the package does, with the behaviours of torch that it relies on."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.checks: dict[str, Check] = {}
        self.is_checked = False

    def require(self) -> None:
        """Raises ``UnsupportedTorchError`` unless each behaviour holds."""
        if not self.is_checked:
            self._check()

    @never_compiled
    def _check(self) -> None:
        if _is_checking():  # a check uses the very code that asks for it
            return
        checker = _Checker(self.checks)
        checker.start()
        checker.join()
        if checker.failed is not None:
            reason = f"it is not true here that {checker.failed}"
            raise unsupported(self.name, reason) from checker.cause
        self.is_checked = True


MODULES = Feature("training with its modules")
ATTENTION = Feature("attention by the flash kernels")
FP8_TRAINING = Feature("FP8 training")
FP8_CHECKPOINTS = Feature("FP8, or attention on several ranks, under activation checkpointing")
FP8_WEIGHTS = Feature("FP8 weights")
FP8_SHARDS = Feature("optimizer steps on sharded FP8 weights")
OFFLOADING = Feature("offloading")
# Apart from the above, since a process that has run a backward may be unable to fork a trainer.
OFFLOADED_BACKWARD = Feature("offloading in backward")
OFFLOADED_CHECKPOINTS = Feature("offloading beside activation checkpointing")
BYPASSED_CHECKPOINTS = Feature(
    "planning in place of checkpoints (turn it off with recompute=False)"
)
OFFLOADED_WEIGHTS = Feature("offloading of weights (memory_budget, offload_weights)")
OFFLOADED_OPTIMIZERS = Feature("offloading of optimizer state (memory_budget)")
OPTIMIZER_STATE = Feature("the making and loading of offloaded optimizer state")
COMPILED_OPTIMIZERS = Feature("offloading the state of an optimizer that compiles its step")
RECOMPUTATION = Feature("recomputation (turn it off with recompute=False)")
TILES = Feature("tiling under memory_budget (turn it off with recompute=False)")


def behaviour(claim: str, *features: Feature) -> Callable[[Check], Check]:
    """Registers a function that returns whether ``claim`` holds, for the features that need it."""

    def register(check: Check) -> Check:
        for feature in features:
            feature.checks[claim] = check
        return check

    return register


def tiny(requires_grad: bool = False) -> Tensor:
    """Returns a matrix of four ones on the CPU, whatever the default dtype and device are."""
    return torch.ones(2, 2, dtype=torch.float32, device="cpu", requires_grad=requires_grad)


@contextlib.contextmanager
def hidden_from(*registries: dict[Any, Any], but: Collection[Any] = ()) -> Iterator[None]:
    """Keeps the program's global hooks, which may count steps or calls, from hearing of a check."""
    hooks = [(each, *item) for each in registries for item in each.items() if item[1] not in but]
    try:
        for registry, key, hook in hooks:
            registry[key] = functools.partial(_unless_checking, hook)
        yield
    finally:
        for registry, key, hook in hooks:
            if key in registry:
                registry[key] = hook


def _unless_checking(hook: Callable[..., Any], *call: Any) -> Any:
    return None if _is_checking() else hook(*call)
