"""The private state of FSDP2: the shard of each parameter, and the flat view that it gathers from.

Nothing here can give wrong values if torch changes. A view that is missed only keeps its shard on
the device, as any ordinary tensor does.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from . import patches, private
from .tensor_state import local_tensor

# Of the largest group: gathered, gathered ahead, its gradients, and those being summed.
_BUFFERS = 4


class ShardingWatcher(Protocol):
    def before_sharding(self, modules: Sequence[nn.Module]) -> None:
        """Takes the modules of a call of ``fully_shard``, whose weights it has just moved."""


def watch(watcher: ShardingWatcher) -> None:
    """Tells ``watcher`` of each such call, until it dies or is given to ``patches.release``."""
    _sharding.add_user(watcher)


@patches.Patch
def _sharding() -> Iterator[None]:
    cls = private.find("torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState", "FSDP2")
    original = cls.init

    @functools.wraps(original)
    def init(self: Any, modules: Sequence[nn.Module], *args: Any, **kwargs: Any) -> Any:
        users: list[Any] = list(_sharding.users)
        for user in users:
            user.before_sharding(modules)
        return original(self, modules, *args, **kwargs)

    yield from patches.replaced(cls, "init", init)


def _groups(model: nn.Module) -> list[Any]:
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    modules: list[Any] = [each for each in model.modules() if isinstance(each, fsdp.FSDPModule)]
    states = {id(state): state for state in (module._get_fsdp_state() for module in modules)}
    return [group for state in states.values() for group in _groups_of(state)]


def _records(model: nn.Module) -> list[Any]:
    """Returns FSDP's object for each parameter that it keeps on the device, as ordinary values."""
    return [
        record
        for group in _groups(model)
        for record in group.fsdp_params
        if not record.offload_to_cpu
        and not hasattr(local_tensor(record.sharded_param), "fsdp_pre_all_gather")
    ]


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return list(filter(None, [state._fsdp_param_group]))  # older torch has at most one


def shards_in(model: nn.Module) -> list[nn.Parameter]:
    """Returns the sharded parameters whose memory may be swapped."""
    return [record.sharded_param for record in _records(model)]


def buffer_bytes(model: nn.Module) -> int:
    """Returns about the most that FSDP works in during a pass."""
    groups = ([record.sharded_param for record in group.fsdp_params] for group in _groups(model))
    return _BUFFERS * max((sum(each.nbytes for each in group) for group in groups), default=0)


def unreduced_in(model: nn.Module) -> list[nn.Parameter]:
    """Returns the gathered parameters whose whole gradients the next backward leaves in place."""
    records = (r for group in _groups(model) if not group.reduce_grads for r in group.fsdp_params)
    gathered = (getattr(record, "_unsharded_param", None) for record in records)
    return [each for each in gathered if type(each) is nn.Parameter and each.requires_grad]


@contextlib.contextmanager
def as_sharded(model: nn.Module) -> Iterator[None]:
    """Has the modules hold those, even in a forward.

    Afterwards FSDP gathers from whatever local tensor each has been given meanwhile.
    """
    records = _records(model)
    gathered = [
        (module._parameters, name, module._parameters[name], record.sharded_param)
        for record in records
        if record.sharded_state.name != "SHARDED"
        for module, name in _places_of(record._module_info)
    ]
    try:
        for parameters, name, _, shard in gathered:
            parameters[name] = shard
        yield
    finally:
        for parameters, name, whole, _ in gathered:
            parameters[name] = whole
        for record in records:
            _follow(record, local_tensor(record.sharded_param))


def _places_of(info: Any) -> list[tuple[nn.Module, str]]:
    return [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names)]


def _follow(record: Any, local: Tensor) -> None:
    flat = record._sharded_param_data
    if type(flat) is not type(local) and flat.device == local.device:
        record._sharded_param_data = local.as_strided(flat.shape, (1,))  # with any padding
