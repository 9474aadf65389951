"""Defines the contexts that turn FP8 on, and the state that they set for this thread."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...common.recipe import DelayedScaling, Recipe
from .._torch import autograd_state, checkpoint_calls, checks
from ..common_types import ProcessGroup
from .update_rules import rules_of
from .updates import ForwardUpdates

_DEFAULT_RECIPE = DelayedScaling()


@dataclass(frozen=True)
class Fp8State:
    """Holds what the innermost ``fp8_autocast`` asked for."""

    enabled: bool = False
    calibrating: bool = False
    recipe: Recipe = field(default_factory=lambda: _DEFAULT_RECIPE)
    group: ProcessGroup | None = None
    records_amax: bool = False
    # The forward scales to update when the outermost context ends. None outside any.
    due: ForwardUpdates | None = None
    depth: int = 0  # how many contexts are open
    backward: int | None = None  # the one that it was opened in


class _ActiveContexts(threading.local):
    state = Fp8State()
    fp8_parameters = False
    keeps_initial_values = False


active = _ActiveContexts()
has_been_on = False  # on any thread. Until then, modules need not look for checkpoints.


@contextlib.contextmanager
def using(state: Fp8State) -> Iterator[None]:
    """Sets the state, and updates no scale afterwards."""
    outer, active.state = active.state, state
    try:
        yield
    finally:
        active.state = outer


def _checked(recipe: Recipe | None) -> Recipe:
    if recipe is None:
        return _DEFAULT_RECIPE
    if isinstance(recipe, Recipe) and hasattr(recipe, "fp8_format"):
        recipe._check_supported()
    if not (isinstance(recipe, Recipe) and recipe.float8_per_tensor_scaling()):
        raise TypeError(
            f"The recipe must be a DelayedScaling or a Float8CurrentScaling: got {recipe!r}."
        )
    return recipe


@contextlib.contextmanager
def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: ProcessGroup | None = None,
) -> Iterator[None]:
    """Runs the GEMMs of the modules called inside, and of their backward passes, in FP8.

    Delayed scales are updated when the outermost context ends. One that is entered with
    gradients off leaves them alone, so evaluation does not change training.

    Args:
        enabled: Whether to use FP8.
        calibrating: Whether to learn delayed scales even with FP8 or gradients off.
        fp8_recipe: How to scale. The default is ``DelayedScaling()``.
        fp8_group: The ranks that agree on their amaxes. The default is all of them.
    """
    global has_been_on
    if enabled or calibrating:
        checks.FP8_TRAINING.require()
        has_been_on = True
    recipe = _checked(fp8_recipe) if enabled or calibrating else _DEFAULT_RECIPE
    outer = active.state
    due = outer.due or ForwardUpdates()
    records_amax = calibrating or (enabled and checkpoint_calls.may_be_differentiated())
    backward = autograd_state.backward_id()  # a checkpoint's second run updates nothing
    if records_amax and backward is None and isinstance(recipe, DelayedScaling):
        forward_rule, gradient_rule = rules_of(recipe, fp8_group)
        due.expect(forward_rule, gradient_rule if enabled else None)
    place = due, outer.depth + 1, backward
    try:
        with using(Fp8State(enabled, calibrating, recipe, fp8_group, records_amax, *place)):
            yield
    except BaseException:
        if outer.due is None:
            due.abandon()
        raise
    if outer.due is None:
        due.run()


def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: ProcessGroup | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Does what :func:`fp8_autocast` does, under its newer names."""
    return fp8_autocast(enabled, calibrating, recipe, amax_reduction_group)


@contextlib.contextmanager
def fp8_model_init(
    enabled: bool = True,
    recipe: Recipe | None = None,
    preserve_high_precision_init_val: bool = False,
) -> Iterator[None]:
    """Makes modules built inside hold their weights only in FP8, as :class:`Float8Tensor`.

    Args:
        enabled: Whether to do so.
        recipe: Checked only: under both recipes a weight is E4M3, scaled to its own amax. So
            ``use_power_2_scales`` is refused.
        preserve_high_precision_init_val: Whether each weight keeps its unrounded initial value
            on the CPU, behind ``get_high_precision_init_val()`` and
            ``clear_high_precision_init_val()``.
    """
    if enabled and getattr(_checked(recipe), "use_power_2_scales", False):
        raise NotImplementedError(
            "FP8 weights are scaled to their own amax, and not by a power of two. Give this "
            "context a recipe without use_power_2_scales, or keep the weights in high precision."
        )
    outer = active.fp8_parameters, active.keeps_initial_values
    active.fp8_parameters, active.keeps_initial_values = enabled, preserve_high_precision_init_val
    try:
        yield
    finally:
        active.fp8_parameters, active.keeps_initial_values = outer


def check_fp8_support() -> tuple[bool, str]:
    """Always returns ``(True, "")``, because a device without FP8 hardware gets an emulation."""
    return True, ""


def _lacking(recipe: str) -> tuple[bool, str]:
    return False, f"{recipe} is not supported. Use DelayedScaling or Float8CurrentScaling."


def check_mxfp8_support() -> tuple[bool, str]:
    """Returns ``(False, reason)``."""
    return _lacking("MXFP8")


def check_fp8_block_scaling_support() -> tuple[bool, str]:
    """Returns ``(False, reason)``."""
    return _lacking("FP8 block scaling")


def check_nvfp4_support() -> tuple[bool, str]:
    """Returns ``(False, reason)``."""
    return _lacking("NVFP4")


class _WithDepth(type):
    @property
    def AUTOCAST_DEPTH(cls) -> int:
        """Returns how many contexts are open."""
        return active.state.depth

    FP8_AUTOCAST_DEPTH = AUTOCAST_DEPTH


class FP8GlobalStateManager(metaclass=_WithDepth):
    """Answers questions about the FP8 contexts that are open on this thread."""

    is_fp8_available = staticmethod(check_fp8_support)
    is_mxfp8_available = staticmethod(check_mxfp8_support)
    is_fp8_block_scaling_available = staticmethod(check_fp8_block_scaling_support)
    is_nvfp4_available = staticmethod(check_nvfp4_support)

    @staticmethod
    def is_fp8_enabled() -> bool:
        """Returns whether GEMMs run in FP8."""
        return active.state.enabled

    @staticmethod
    def is_fp8_calibration() -> bool:
        """Returns whether scales are being calibrated."""
        return active.state.calibrating

    @staticmethod
    def with_fp8_parameters() -> bool:
        """Returns whether new modules get FP8 weights."""
        return active.fp8_parameters

    @staticmethod
    def with_high_precision_init_val() -> bool:
        """Returns whether new FP8 weights keep their unrounded initial values."""
        return active.keeps_initial_values

    @staticmethod
    def get_fp8_recipe() -> Recipe:
        """Returns the recipe in force, or the default one."""
        return active.state.recipe

    @staticmethod
    def get_fp8_group() -> ProcessGroup | None:
        """Returns the ranks that agree on their amaxes."""
        return active.state.group

    @staticmethod
    def reset() -> None:
        """Forgets the open contexts. Modules keep their scales."""
        vars(active).clear()
