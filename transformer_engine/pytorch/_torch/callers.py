"""Tells which function of torch or transformers is calling, where its operators do not show that.

Each is a private function, which is known by its path. If one is gone while its library is calling,
that raises: to answer "no" would turn an FP8 weight into an ordinary one, in silence.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from . import autograd_state, checks, module_calls, optimizer_calls, private
from .compiler import never_compiled


class Caller(NamedTuple):
    path: str
    library: str  # the start of the names of the modules that lead to it
    purpose: str


def _fsdp(method: str) -> Caller:
    path = f"torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam.{method}"
    return Caller(path, "torch.distributed.fsdp", "FP8 weights under FSDP2")


def _checkpointer(path: str) -> Caller:
    return Caller(path, "torch.distributed.checkpoint", "FP8 weights in distributed checkpoints")


def _transformers(path: str) -> Caller:
    return Caller(path, "transformers", "the loading of its modules by this transformers")


_SHARDER = _fsdp("_init_sharded_param")
_SCATTERER = Caller(
    "torch.distributed.tensor.placement_types:Shard._shard_tensor",
    "torch.distributed.tensor",
    "FP8 weights in DTensors",
)
_REMAKERS = (
    Caller("torch.nn:Module._apply", "torch.nn.modules.module", "the moving of FP8 weights"),
    Caller(f"{__name__}:remade", __name__, "the moving of FP8 weights"),
    _SHARDER,
    _fsdp("reset_sharded_param"),
    _checkpointer(
        "torch.distributed.checkpoint._state_dict_stager:StateDictStager._offload_tensor"
    ),
    _checkpointer("torch.distributed.checkpoint.planner_helpers:_init_state_dict"),
    Caller(
        "torch.distributed._state_dict_utils:_create_cpu_state_dict",
        "torch.distributed._state_dict_utils",
        "FP8 weights in distributed checkpoints",
    ),
)
_FILLER = _transformers(
    "transformers.modeling_utils:PreTrainedModel._move_missing_keys_from_meta_to_device"
)
_LOADERS = (
    Caller("torch.nn:Module._load_from_state_dict", "torch.nn.modules.module", "loading weights"),
    _transformers("transformers.core_model_loading:set_param_for_module"),
    _FILLER,
)
_DDP_SINK = Caller(
    "torch.nn.parallel.distributed:_DDPSink.forward",
    "torch.nn.parallel.distributed",
    "the tiling of a loss under DDP",
)
KNOWN = (*_REMAKERS, *_LOADERS, _SCATTERER, _DDP_SINK)


def is_remaking_weights() -> bool:
    """Tells whether torch is making tensors to stand for a model's weights.

    ``Module.to``, ``to_empty``, FSDP2 and the checkpointer use the same operators for that as
    anyone does for a scratch tensor, so only the caller tells the two apart.
    """
    return _frame_of(_REMAKERS) is not None


def remade(weight: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """``convert(weight)``, as when ``Module.to`` calls it."""
    return convert(weight)


def is_loading_weights() -> bool:
    """Tells whether a parameter is being assigned for its values, and not to tie it to another."""
    return _frame_of(_LOADERS) is not None


def is_filling_gaps() -> bool:
    """Tells whether transformers is assigning uninitialised memory to what a checkpoint lacked."""
    return _frame_of([_FILLER]) is not None


def is_scattering() -> bool:
    """Tells whether ``distribute_tensor`` is cutting a tensor into a list of shards to send."""
    return _frame_of([_SCATTERER]) is not None


def inside_ddp_sink() -> bool:
    """Tells whether DDP is passing a model's outputs through its own Function."""
    return autograd_state.inside_autograd_function() and _frame_of([_DDP_SINK]) is not None


def reshards_to_fewer_ranks() -> bool:
    """Tells whether FSDP2 is sharding a parameter with a number for ``reshard_after_forward``."""
    if (frame := _frame_of([_SHARDER])) is None:
        return False
    parameter = frame.f_locals["self"]
    later = parameter.post_forward_mesh_info
    return later is not None and later.shard_mesh_size != parameter.mesh_info.shard_mesh_size


@never_compiled
def inside_optimizer_step() -> bool:
    """Tells whether this thread is between the hooks around a step."""
    wrapper = Optimizer.profile_hook_step(id).__code__
    return any(frame.f_code is wrapper for frame in _stack())


@never_compiled
def _frame_of(callers: Sequence[Caller]) -> Any:
    frames = _stack()
    modules = {frame.f_globals.get("__name__") or "" for frame in frames}
    for caller in callers:
        if _is_calling(caller.library, modules):
            code = inspect.unwrap(private.find(caller.path, caller.purpose)).__code__
            for frame in frames:
                if frame.f_code is code:
                    return frame
    return None


def _stack() -> list[Any]:
    """The frames above the caller's, which would hold this list in a cycle."""
    frames, frame = [], sys._getframe(1).f_back
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _is_calling(library: str, modules: set[str]) -> bool:
    if not any(name == library or name.startswith(f"{library}.") for name in modules):
        return False
    # Before its version 5, transformers loaded weights through torch's own loader.
    return library != "transformers" or not sys.modules[library].__version__.startswith("4.")


# Checks


@checks.behaviour("a module's moves and loads can be recognised on the stack", checks.FP8_WEIGHTS)
def _check_moves_and_loads() -> bool:
    seen = []

    def ask(argument: Any, *others: Any) -> Any:
        seen.append((is_remaking_weights(), is_loading_weights()))
        return argument

    class Asks(module_calls.ModuleProbe):
        def register_parameter(self, name: str, param: Any) -> None:
            ask(name)

    module = Asks()
    ask(None)
    module_calls.convert_tensors(module, ask)
    module.load_state_dict({"weight": checks.tiny()}, assign=True)
    assigns = not torch.__future__.get_swap_module_params_on_conversion()
    return seen == [(False, False), (True, False), *[(False, True)] * assigns]


@checks.behaviour("an optimizer's step can be recognised on the stack", checks.FP8_SHARDS)
def _check_steps() -> bool:
    seen = [inside_optimizer_step()]
    with optimizer_calls.unheard():
        optimizer_calls.probe(lambda _: seen.append(inside_optimizer_step())).step()
    return seen == [False, True]
