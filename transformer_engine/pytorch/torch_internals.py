"""Every use of a private or undocumented torch interface, so that an upgrade has one file to check.

tests/test_torch_internals.py pins the behaviour of each.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils import _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_map_only = _pytree.tree_map_only


def never_compiled(function: _Function) -> _Function:
    """As ``torch.compiler.disable``, without importing the compiler or costing time per call."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]  # no tracing into it
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP  # and no compiling it, or what it calls, from the top
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


# Autograd


# How many autograd nodes this thread has made: it changes when the next operator starts.
node_count = torch.autograd._get_sequence_nr


def backward_id() -> int | None:
    """Identifies the backward pass that is running on this thread, if any."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def after_backward(callback: Callable[[], None]) -> None:
    """Calls back when the running backward pass ends, unless it raises."""
    # Autograd's thread lets go of what it is given a moment after backward has returned. If that
    # ran finalizers while the interpreter was exiting, the process would abort.
    once = [callback]
    torch.autograd.Variable._execution_engine.queue_callback(lambda: once.pop()())


def active_pack_hook() -> Callable[[Tensor], Any] | None:
    """The innermost saved-tensor pack hook, which is the only one that runs."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks else None


def inside_checkpoint() -> bool:
    """Whether a non-reentrant checkpoint is collecting the saved tensors."""
    return getattr(active_pack_hook(), "__module__", None) == "torch.utils.checkpoint"


def is_recording(ctx: Any) -> bool:
    """Whether the autograd Function that owns ``ctx`` is becoming part of a graph."""
    return bool(ctx.next_functions)


def take_saved_tensors(ctx: Any) -> tuple[Tensor | None, ...]:
    """Returns the saved tensors, and lets go of them unless the graph is being retained."""
    tensors = ctx.saved_tensors
    ctx.maybe_clear_saved_tensors()
    return tensors


def parameter_cast_into(tensor: Tensor) -> Tensor | None:
    """The trainable Parameter of which ``tensor`` is a copy in another dtype, as autocast makes."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return None
    source = getattr(node.next_functions[0][0], "variable", None)
    return source if isinstance(source, nn.Parameter) else None


# Tensors and storages


def version(tensor: Tensor) -> int:
    """Counts the in-place changes that autograd knows of. Inference tensors keep no count."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def set_version(tensor: Tensor, value: int) -> None:
    """Overwrites the count of in-place changes."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (value,))


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that ``tensor`` is a view of, or itself."""
    base = tensor._base
    return tensor if base is None else base


def tensors_sharing(storage: torch.UntypedStorage) -> int:
    """How many tensors use this storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # one is the storage's Python object


def negated_view(tensor: Tensor) -> Tensor:
    """A view with the lazy negation bit flipped."""
    return torch._neg_view(tensor)


def make_wrapper(cls: type, like: Tensor, dtype: torch.dtype, requires_grad: bool) -> Any:
    """A tensor of class ``cls`` that has the geometry of ``like`` and no memory of its own."""
    return Tensor._make_wrapper_subclass(
        cls,
        like.size(),
        strides=like.stride(),
        storage_offset=like.storage_offset(),
        dtype=dtype,
        device=like.device,
        requires_grad=requires_grad,
    )


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an aten operator changes in place, with lists flattened."""
    written = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return _pytree.tree_leaves(written)


no_torch_function = torch._C.DisableTorchFunctionSubclass
default_torch_function = torch._C._disabled_torch_function_impl


# Modules and process groups


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks that run before and after the module's forward."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_stored_buffers(module: nn.Module) -> bool:
    """Whether the module itself has a buffer that goes into its ``state_dict``."""
    return any(
        buffer is not None and name not in module._non_persistent_buffers_set
        for name, buffer in module._buffers.items()
    )


def is_compiled(module: nn.Module) -> bool:
    """Whether it came from ``torch.compile``, or has had its ``compile()`` called."""
    return hasattr(module, "_orig_mod") or module._compiled_call_impl is not None


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Replaces the values of all parameters, gradients and buffers, as ``to()`` does."""
    module._apply(convert)


def collective_count() -> int:
    """How many collectives this process has issued, over all its groups."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0
    groups: Any = dist.distributed_c10d._world.pg_map
    return sum(group._get_sequence_number_for_group() for group in groups)


# Kernels that have no public form


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raises if a one-element tensor is False, without making the host wait for a GPU."""
    torch._assert_async(condition, message)


def scaled_mm(
    left: Tensor, right: Tensor, scales: tuple[Tensor, Tensor], bias: Tensor | None, out: Any
) -> Tensor:
    """The FP8 GEMM, with a result of dtype ``out``."""
    return torch._scaled_mm(left, right, *scales, bias=bias, out_dtype=out)


def attention_kernels() -> list[Any]:
    """The SDPA backends that are allowed now, in order of priority."""
    return torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True)


def fused_rms_norm(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the result and the reciprocal root mean square. One kernel on CUDA."""
    return torch.ops.aten._fused_rms_norm(x, gain.shape, gain, eps)


def fused_rms_norm_backward(
    dy: Tensor, x: Tensor, rstd: Tensor, gain: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of ``x`` and ``gain``. CUDA only."""
    return torch.ops.aten._fused_rms_norm_backward(dy, x, gain.shape, rstd, gain, wanted)
