"""Moves saved activations and weights off the device. The only bridge to the offload engine."""

import functools
from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from .offload.estimate.answer import OffloadEstimate
from .offload.estimate.entry import check_estimate as check_estimate
from .offload.estimate.entry import estimate_offload
from .offload.frontend import arguments, attachment, discovery, former_names
from .offload.frontend.attachment import OffloadHandle
from .offload.frontend.context import ManualOffloadController, OffloadContext
from .offload.platform.views import has_plain_storage, inner_tensors
from .offload.recompute.tape import RecomputeCandidate as RecomputeCandidate
from .offload.report.report import OffloadReport
from .offload.runtime import hooks
from .offload.runtime.engine import Engine
from .offload.runtime.hooks import current_recorder as current_recorder
from .offload.runtime.hooks import described_by_its_module as described_by_its_module
from .offload.runtime.parking import Parking as Parking
from .offload.runtime.recorder import LayerRecorder as LayerRecorder
from .offload.tensors.log import Role as Role
from .offload.tensors.packed import is_left_to_backward as is_left_to_backward
from .offload.tiling.lazy import is_recorded as is_recorded
from .offload.tiling.lazy import materialized as materialized
from .offload.tiling.tracing import by_rows as by_rows

__all__ = [
    "ManualOffloadController",
    "OffloadContext",
    "OffloadEstimate",
    "OffloadHandle",
    "OffloadReport",
    "enable_offload",
    "estimate_offload",
    "get_cpu_offload_context",
    "is_cpu_offload_enabled",
    "mark_activation_offload",
    "mark_not_offload",
    "start_offload",
]

former_names.register()

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Default(int):
    """Upstream's default, in a form that tells it from the same number given on purpose."""


_ONE_LAYER = _Default(1)


def _accepting_older_calls(function: _Function) -> _Function:
    """Handles what depends on how the arguments were passed, which a signature cannot show."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        goals = [
            name for name in ("activation_budget", "max_slowdown") if kwargs.get(name) is not None
        ]
        if goals and not args and "enabled" not in kwargs:
            raise ValueError(f"{goals[0]} does nothing while offloading is off. Pass enabled=True.")
        if len(args) < 3 or not isinstance(args[2], bool):
            return function(*args, **kwargs)
        if len(args) > 4:
            raise TypeError(
                "A bool in third place means the form (enabled, num_layers, offload_activations, "
                "offload_weights), which has no more. Put model_layers third, or use keywords."
            )
        flags = dict(zip(("offload_activations", "offload_weights"), args[2:]))
        default = {} if "offload_weights" in (*flags, *kwargs) else {"offload_weights": True}
        return function(*args[:2], **flags, **default, **kwargs)

    return cast(_Function, call)


@_accepting_older_calls
def get_cpu_offload_context(
    enabled: bool = False,
    num_layers: int | None = _ONE_LAYER,
    model_layers: int | None = None,
    offload_activations: bool = True,
    offload_weights: bool = False,
    double_buffering: bool = False,
    manual_synchronization: bool = False,
    retain_pinned_cpu_buffers: bool = False,
    offload_stream: "torch.cuda.Stream | None" = None,
    *,
    activation_budget: int | float | str | None = None,
    max_slowdown: float | str | None = None,
    recompute: bool = True,
    host_budget: int | float | str | None = None,
    offload_dir: str | PathLike[str] | None = None,
) -> Any:
    """Returns ``(context, sync)``, to use around each layer::

        for layer in layers:
            with context:
                x = layer(x)
            x = sync(x)

    Give at most one of ``num_layers``, ``activation_budget`` and ``max_slowdown``.

    Args:
        enabled: Whether to offload. If not, the other arguments are not looked at.
        num_layers: Offload the first so many layers, whole.
        model_layers: How many layers a forward pass has. It makes the choice of layers exact.
            A bool here, by position, selects the form ``(enabled, num_layers,
            offload_activations, offload_weights=True)`` of Transformer Engine 1.3.
        offload_activations: Whether activations may leave.
        offload_weights: Whether weights may leave between their forward and their backward.
        double_buffering: A speed hint. Backward always fetches ahead.
        manual_synchronization: Move nothing unless told to, through a
            :class:`ManualOffloadController` that is returned as a third item.
        retain_pinned_cpu_buffers: Whether the pinned pool keeps what a budget's plans no longer
            use. Without a budget it always does.
        offload_stream: The stream for copies to the host.
        activation_budget: The most saved bytes that may be on the device: a count of bytes, a
            string such as ``"12GiB"`` or ``"40%"``, a share from 0.0 to 1.0, or ``"auto"``.
        max_slowdown: Use the least memory within this share of extra time, such as 0.03.
        recompute: Whether a plan may drop tensors and compute them again.
        host_budget: The most memory to pin: a size, a share of the host's free memory such as
            ``"80%"``, or ``"auto"`` for all of that but a reserve of 4 GiB or more. Only what saves
            time is taken. The rest is recomputed, or goes to ``offload_dir``.
            The default is ``NVTE_OFFLOAD_HOST_BUDGET``, or else ``"auto"``. All the contexts and
            models of a device share one, which is the lowest that any of them has named.
        offload_dir: Where the temporary file goes. The default is the system's temporary directory
            if that is on a disk, and otherwise ``/var/tmp`` or the user's cache folder.
    """
    if isinstance(enabled, str):
        raise TypeError(f"enabled must be True or False: got {enabled!r}.")
    offloader = None
    if enabled:
        arguments.check_switches(manual_synchronization=manual_synchronization)
        settings = arguments.make_settings(
            offload_activations=offload_activations,
            offload_weights=offload_weights,
            model_layers=model_layers,
            offload_dir=offload_dir,
            host_budget=host_budget,
            offload_stream=offload_stream,
            keeps_pool=retain_pinned_cpu_buffers,
        )
        policy = arguments.choose_policy(
            settings,
            num_layers=None if num_layers is _ONE_LAYER else num_layers,
            activation_budget=activation_budget,
            max_slowdown=max_slowdown,
            recompute=recompute,
            manual=manual_synchronization,
        )
        offloader = Engine(settings, policy)
    context = OffloadContext(offloader)
    if manual_synchronization:
        return context, context._sync, ManualOffloadController(offloader)
    return context, context._sync


def enable_offload(
    model: nn.Module,
    *,
    layers: Iterable[nn.Module] | type[nn.Module] | None = None,
    activation_budget: int | float | str | None = None,
    max_slowdown: float | str | None = None,
    num_layers: int | None = None,
    offload_activations: bool = True,
    offload_weights: bool = False,
    device: torch.device | str | int | None = None,
    recompute: bool = True,
    host_budget: int | float | str | None = None,
    offload_dir: str | PathLike[str] | None = None,
    memory_budget: int | float | str | None = None,
    exact: bool = True,
) -> OffloadHandle:
    """Turns offloading on for a whole model, with no change to its forward or its ``state_dict``.

    Give at most one of ``memory_budget``, ``activation_budget``, ``max_slowdown`` and
    ``num_layers``. With none, ``memory_budget`` is ``"auto"``, or with ``offload_weights``,
    ``activation_budget`` is. The arguments that are not listed are
    :func:`get_cpu_offload_context`'s.

    Args:
        model: Any module.
        layers: Its repeated layers, or their class, if they are not found or you want others.
        device: Moves the model there. With ``memory_budget`` the model may be larger than the
            device, and a later ``.to()`` or ``.cuda()`` does as well as this. With another budget
            and ``offload_weights``, its layers' frozen weights may be larger.
        memory_budget: The most that the process may have allocated on the device at any moment of
            a step: a count of bytes, a string such as ``"20GiB"``, a share of the device such as
            ``"80%"``, or ``"auto"``. Where that takes it, optimizer state, gradients and weights
            are offloaded, and the loss and the parts of layers that treat each token alone run
            in tiles. If several models share a device, the lowest of their budgets holds.
        exact: Whether ``memory_budget`` keeps every sum whole. If not, it may add up the weights'
            gradients over tiles of tokens, in float32, which takes less memory and time.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module: got {type(model).__name__}. Put a list of layers in "
            "a torch.nn.ModuleList."
        )
    found = discovery.layers_of(model, layers)
    settings = arguments.make_settings(
        offload_activations=offload_activations,
        offload_weights=offload_weights,
        model_layers=len(found),
        offload_dir=offload_dir,
        host_budget=host_budget,
    )
    if memory_budget is activation_budget is max_slowdown is num_layers is None:
        memory_budget, activation_budget = (None, "auto") if offload_weights else ("auto", None)
    policy = arguments.choose_policy(
        settings,
        memory_budget=memory_budget,
        activation_budget=activation_budget,
        max_slowdown=max_slowdown,
        num_layers=num_layers,
        recompute=recompute,
        exact=exact,
    )
    return attachment.attach(model, found, settings, policy, arguments.checked_device(device))


def is_cpu_offload_enabled() -> bool:
    """Whether this thread is inside an enabled context, or an offloaded model's forward."""
    return hooks.is_active()


def mark_not_offload(*tensors: Tensor | None) -> None:
    """Keeps the tensors' storages on the device for this pass, whichever view of them is saved."""
    for tensor in _plain_parts(tensors):
        if recorder := hooks.open_recorder(tensor):
            recorder.mark_to_stay(tensor)


def mark_activation_offload(*tensors: Tensor | None) -> None:
    """Says that the tensors may be offloaded, as every saved activation may already."""


def start_offload(*tensors: Tensor | None, offload_base_tensor: bool = False) -> None:
    """Is a speed hint. A saved tensor's copy starts as soon as your code has let go of it."""


def _plain_parts(tensors: Iterable[Tensor | None]) -> Iterator[Tensor]:
    for tensor in tensors:
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"Expected tensors or None: got {type(tensor).__name__}.")
        if has_plain_storage(tensor):
            yield tensor
        else:
            yield from _plain_parts((inner_tensors(tensor) or {}).values())
