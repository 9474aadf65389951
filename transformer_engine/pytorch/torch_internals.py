"""Private and undocumented torch interfaces, so that an upgrade has only a few files to check.

The others are ``dispatch_internals``, ``attention_internals``, ``callers``, and those whose names
end in ``_calls``. tests/test_torch_internals.py and tests/fp8/test_checkpoints.py pin them.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._functorch import pyfunctorch
from torch.utils import _python_dispatch, _pytree

from . import autograd_threads

_Function = TypeVar("_Function", bound=Callable[..., Any])

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_map_only = _pytree.tree_map_only

# MKL picks its kernels for cos, exp, sqrt and their kin at the first call of any. If several
# threads make that call, one may get an inaccurate kernel, and no replay would equal its result.
# So one thread makes it here.
torch.ones(1, dtype=torch.float32, device="cpu").exp()


def never_compiled(function: _Function) -> _Function:
    """As ``torch.compiler.disable``, without importing the compiler or costing time per call."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]  # no tracing into it
    _skip_frames(function, and_callees=True)  # and no compiling it from the top
    return function


def compiled_only_inline(function: _Function) -> _Function:
    """The compiler may trace through it, but does not compile it anew for each of its callers."""
    _skip_frames(function, and_callees=False)
    return function


def _skip_frames(function: Callable[..., Any], and_callees: bool) -> None:
    frames = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    strategy = frames._FrameExecStrategy(
        actions.SKIP, actions.SKIP if and_callees else actions.DEFAULT
    )
    frames.set_code_exec_strategy(function.__code__, strategy)


def unobserved(function: _Function) -> _Function:
    """Runs it outside any dispatch mode and any transform such as ``vmap``, and never compiled.

    A selective checkpoint would count its operators among the model's.
    """

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        if not (dispatch_mode_count() or is_transformed()):
            return function(*args)
        with _python_dispatch._disable_current_modes(), outside_transforms():
            return function(*args)

    return never_compiled(run)  # type: ignore[return-value]


# Transforms


dispatch_mode_count = torch._C._len_torch_dispatch_stack
_has_transforms = torch._C._are_functorch_transforms_active
_is_key_included = torch._C._dispatch_tls_is_dispatch_key_included
_BATCHED_GRADIENTS: Any = torch._C._parse_dispatch_key("VmapMode")


def is_transformed() -> bool:
    """Whether a transform of ``torch.func`` is running, or a backward with ``is_grads_batched``."""
    return _has_transforms() or _is_key_included(_BATCHED_GRADIENTS)


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Suspends them. They forbid random numbers, and may wrap new tensors."""
    was_batched = torch._C._dispatch_tls_is_dispatch_key_included(_BATCHED_GRADIENTS)
    torch._C._dispatch_tls_set_dispatch_key_included(_BATCHED_GRADIENTS, False)
    try:
        with pyfunctorch.temporarily_clear_interpreter_stack():
            yield
    finally:
        torch._C._dispatch_tls_set_dispatch_key_included(_BATCHED_GRADIENTS, was_batched)


def has_dual_tensors() -> bool:
    """Whether forward-mode differentiation is on."""
    return torch.autograd.forward_ad._current_level >= 0


def runs_functions_plainly() -> bool:
    """Whether an autograd Function needs no more than its forward and its backward."""
    return not (is_transformed() or has_dual_tensors() or torch._C._is_tracing())


# Autograd


# How many autograd nodes this thread has made: it changes when the next operator starts.
node_count = torch.autograd._get_sequence_nr


backward_number = torch._C._current_graph_task_id  # as below, but quicker, and with -1 for None


def backward_id() -> int | None:
    """Identifies the backward pass that is running on this thread, if any."""
    task = backward_number()
    return None if task == -1 else task


def backward_builds_graph() -> bool:
    """Whether the running backward has ``create_graph=True``, as far as one of its nodes can tell.

    A Function written in Python may have turned gradients on by itself, to recompute something.
    """
    return torch.is_grad_enabled() and (
        torch._C._autograd._get_current_graph_task_keep_graph()
        or not isinstance(torch._C._current_autograd_node(), torch._C._FunctionBase)
    )


def after_backward(callback: Callable[[], None]) -> None:
    """Calls back when the running backward pass ends, unless it raises."""
    once = [callback]  # so that what it holds is freed before backward returns

    def call() -> None:
        once.pop()()

    autograd_threads.lend(call)
    torch.autograd.Variable._execution_engine.queue_callback(call)


def gradients(
    outputs: Sequence[Any], given: Sequence[Tensor], inputs: Sequence[Any], graph: bool = False
) -> Any:
    """As ``autograd.grad`` with ``allow_unused``, whose checks would import a hundred modules."""
    return torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(given), graph, graph, tuple(inputs), True, accumulate_grad=False
    )


def inside_autograd_function() -> bool:
    """Whether the forward of one is running, which unlike ``no_grad`` turns both modes off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@never_compiled
def inside_ddp_sink() -> bool:
    """Whether DDP is passing a model's outputs through its own Function."""
    frame: Any = sys._getframe(1) if inside_autograd_function() else None
    while frame is not None and frame.f_globals.get("__name__", "").startswith(__package__):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "torch.nn.parallel.distributed"


without_autocast = torch._C._DisableAutocast
is_any_autocast_on = torch._C._is_any_autocast_enabled  # it knows of the CPU's and CUDA's at least


def is_recording(ctx: Any) -> bool:
    """Whether the autograd Function that owns ``ctx`` is becoming part of a graph."""
    return bool(ctx.next_functions)


def take_saved_tensors(ctx: Any) -> tuple[Tensor | None, ...]:
    """Returns the saved tensors, and lets go of them unless the graph is being retained."""
    tensors = ctx.saved_tensors
    ctx.maybe_clear_saved_tensors()
    return tensors


_CAST = torch._C._functions.ToCopyBackward0  # type: ignore[attr-defined]


def parameter_cast_into(tensor: Tensor) -> Tensor | None:
    """The trainable Parameter of which ``tensor`` is a copy in another dtype, as autocast makes."""
    node: Any = tensor.grad_fn
    if type(node) is not _CAST:
        return None
    source = getattr(node.next_functions[0][0], "variable", None)
    return source if isinstance(source, nn.Parameter) else None


def is_stepped_in_backward(parameter: Tensor) -> bool:
    """Whether something is called as soon as its gradient is complete, as such an optimizer is."""
    hooks = (parameter._post_accumulate_grad_hooks or {}).values()
    has_foreign_hook = any(not type(each).__module__.startswith(__package__) for each in hooks)
    return has_foreign_hook or hasattr(parameter, "_in_backward_optimizers")


# Saved-tensor hooks


push_hooks = torch._C._autograd._push_saved_tensors_default_hooks
_top_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def hooks_are_allowed() -> bool:
    """They are not inside ``torch.func.grad`` and its relatives."""
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def remove_hooks(pack: Callable[[Tensor], Any]) -> None:
    """Takes these hooks off this thread's stack, wherever they are in it, and if they are."""
    above = []
    while hooks := active_hooks():
        torch._C._autograd._pop_saved_tensors_default_hooks()
        if hooks[0] is pack:
            break
        above.append(hooks)
    for hooks in reversed(above):
        push_hooks(*hooks)


def active_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The innermost pair."""
    return _top_hooks(True)


def active_pack_hook() -> Callable[[Tensor], Any] | None:
    """The innermost saved-tensor pack hook, which is the only one that runs."""
    hooks = _top_hooks(True)
    return hooks[0] if hooks else None


def is_checkpoint_hook(hook: Any) -> bool:
    """Whether this pack or unpack hook is a non-reentrant checkpoint's."""
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"


def inside_checkpoint() -> bool:
    """Whether a non-reentrant checkpoint is collecting the saved tensors."""
    return is_checkpoint_hook(active_pack_hook())


def node_number(node: Any) -> int:
    """What ``node_count`` was just before the node was made. A leaf's is larger than any other."""
    return node._sequence_nr()


def unpack_hooks_of(node: Any) -> list[Any]:
    """The hook of each tensor that the node has saved through hooks, and still holds."""
    saved: list[Any] = []
    for name in _saved_attributes(node.__class__):
        with contextlib.suppress(RuntimeError):  # a backward has freed them
            value = getattr(node, name)
            saved += value if isinstance(value, tuple) else [value]
    return [each.unpack_hook for each in saved if each is not None and each.unpack_hook is not None]


@functools.cache
def _saved_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


class CheckpointContents(NamedTuple):
    is_selective: bool
    input_hooks: list[Any]  # the unpack hooks of its positional inputs
    keyword_inputs: list[Any]  # which it holds without saving them


def checkpoint_contents(unpack_hook: Any) -> CheckpointContents:
    """What the checkpoint with this hook holds."""
    frame = _closed_over(unpack_hook, "frame")
    context = _closed_over(frame.recompute_fn, "recompute_context")
    if hasattr(frame, "saved_args"):
        hooks = [getattr(each, "unpack_hook", None) for each in frame.saved_args]
        keywords = _closed_over(frame.recompute_fn, "kwargs")
    else:  # torch 2.11
        hooks = unpack_hooks_of(frame.input_saver.grad_fn)
        keywords = _closed_over(frame.input_saver.grad_fn.get_args, "args")[1]
    return CheckpointContents(
        isinstance(context, torch.utils.checkpoint._CachedTorchDispatchMode),
        [hook for hook in hooks if hook is not None],
        list(keywords.values()),
    )


def _closed_over(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


# Tensors and storages


has_storage = torch._C._has_storage  # sparse and batched tensors have none
is_lazy_zeros = Tensor._is_zerotensor  # autograd makes these, and their storage has no memory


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


def references_to(tensor: Any) -> int:
    """How many holders it has besides its Python object."""
    return tensor._use_count() - 1


def local_tensor(sharded: Any) -> Tensor:
    """A DTensor's shard: the object itself, where ``to_local`` may give a view."""
    return sharded._local_tensor


no_torch_function = torch._C.DisableTorchFunctionSubclass


# Streams, and kernels that have no public form


class CudaShortcuts:
    """What ``torch.cuda`` calls, without its Python. Only a build with CUDA has these."""

    def __init__(self) -> None:
        core: Any = torch._C
        self.current_device: Callable[[], int] = core._cuda_getDevice
        self.current_stream_key: Callable[[int], int] = core._cuda_getCurrentRawStream  # by device
        # Takes a stream's stream_id, device_index and device_type.
        self.set_stream: Callable[[int, int, int], None] = core._cuda_setStream
        self.event: Callable[..., Any] = core._CudaEventBase  # takes enable_timing


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raises if a one-element tensor is False, without making the host wait for a GPU."""
    torch._assert_async(condition, message)


def scaled_mm(
    left: Tensor,
    right: Tensor,
    scales: tuple[Tensor, Tensor],
    bias: Tensor | None,
    out: torch.dtype,
    fast_sums: bool = False,
) -> Tensor:
    """The FP8 GEMM, with a result of dtype ``out``."""
    return torch._scaled_mm(left, right, *scales, bias, None, out, fast_sums)


@functools.cache
def is_one_grouped_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether ``grouped_mm`` is. Otherwise it reads its offsets on the host, and loops."""
    is_built = device.type == "cuda" and torch.version.hip is None and sys.platform != "win32"
    return (
        is_built
        and dtype is torch.bfloat16
        and torch.cuda.get_device_capability(device)[0] in (9, 10)
    )


def fused_rms_norm(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the result and the reciprocal root mean square. One kernel on CUDA."""
    return torch._fused_rms_norm(x, gain.shape, gain, eps)


_rms_norm_backward = torch.ops.aten._fused_rms_norm_backward.default._op


def fused_rms_norm_backward(
    dy: Tensor, x: Tensor, rstd: Tensor, gain: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of ``x`` and ``gain``. CUDA only."""
    return _rms_norm_backward(dy, x, gain.shape, rstd, gain, wanted)
