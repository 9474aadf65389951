"""Torch's private names, each of which is looked up when it is first used, and then kept here.

Write ``private.has_storage(tensor)`` at the place of use. Importing a name from this module would
look it up while the package is imported.
"""

import pkgutil
from typing import Any

from .support import unsupported

# By what they serve. The colon parts a module from the attributes below it.
PATHS: dict[str, dict[str, str]] = {
    "nested inputs and outputs": {
        "tree_flatten": "torch.utils._pytree:tree_flatten",
        "tree_leaves": "torch.utils._pytree:tree_leaves",
        "tree_map_only": "torch.utils._pytree:tree_map_only",
        "tree_unflatten": "torch.utils._pytree:tree_unflatten",
    },
    "training": {
        "autograd_engine": "torch.autograd:Variable._execution_engine",
        "backward_number": "torch._C:_current_graph_task_id",  # -1 outside a backward
        "CastNode": "torch._C:_functions.ToCopyBackward0",
        "current_node": "torch._C:_current_autograd_node",
        "is_forward_grad_on": "torch._C:_is_fwd_grad_enabled",
        "keeps_graph": "torch._C:_autograd._get_current_graph_task_keep_graph",
        "node_count": "torch.autograd:_get_sequence_nr",  # of the nodes that this thread has made
        "run_backward": "torch.autograd.graph:_engine_run_backward",
    },
    "autocast": {
        "is_any_autocast_on": "torch._C:_is_any_autocast_enabled",
        "without_autocast": "torch._C:_DisableAutocast",
    },
    "transforms and tracing": {
        "clear_transforms": "torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack",
        "FAKE_MODE": "torch._C:_TorchDispatchModeKey.FAKE",
        "frame_evaluation": "torch._C:_dynamo.eval_frame",
        "has_transforms": "torch._C:_are_functorch_transforms_active",
        "is_jit_tracing": "torch._C:_is_tracing",
        "mode_for": "torch._C:_get_dispatch_mode",
    },
    "offloading": {
        "hooks_are_allowed": "torch._C:_autograd._saved_tensors_hooks_is_enabled",
        "pop_hooks": "torch._C:_autograd._pop_saved_tensors_default_hooks",
        "push_hooks": "torch._C:_autograd._push_saved_tensors_default_hooks",
        "top_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
        "SelectiveMode": "torch.utils.checkpoint:_CachedTorchDispatchMode",
        "has_storage": "torch._C:_has_storage",  # sparse and batched tensors have none
        "is_lazy_zeros": "torch:Tensor._is_zerotensor",  # whose storage has no memory
        "negated_view": "torch:_neg_view",
        "set_versions": "torch._C:_autograd._unsafe_set_version_counter",
        "storage_use_count": "torch._C:_storage_Use_Count",
        "module_call": "torch.nn:Module._wrapped_call_impl.__code__",
        "global_forward_hooks": "torch.nn.modules.module:_global_forward_hooks",
        "global_forward_pre_hooks": "torch.nn.modules.module:_global_forward_pre_hooks",
        "global_step_hooks": "torch.optim.optimizer:_global_optimizer_post_hooks",
        "global_step_pre_hooks": "torch.optim.optimizer:_global_optimizer_pre_hooks",
    },
    "the interception of operators": {
        "AUTOGRAD_KEY": "torch._C:DispatchKey.AutogradFunctionality",
        "COMPOSITE_KEY": "torch._C:DispatchKey.CompositeImplicitAutograd",
        "VIEWS_KEY": "torch._C:DispatchKey.ADInplaceOrView",
        "exclude_key": "torch._C:_SetExcludeDispatchKeyGuard",
        "has_kernel": "torch._C:_dispatch_has_kernel_for_dispatch_key",
        "include_key": "torch._C:_dispatch_tls_set_dispatch_key_included",
        "is_key_included": "torch._C:_dispatch_tls_is_dispatch_key_included",
        "key_named": "torch._C:_parse_dispatch_key",
        "DispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
        "dispatch_mode_at": "torch._C:_get_dispatch_stack_at",
        "dispatch_mode_count": "torch._C:_len_torch_dispatch_stack",
        "no_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
        "pop_mode": "torch._C:_pop_torch_dispatch_stack",
        "push_mode": "torch._C:_push_on_torch_dispatch_stack",
        "Overload": "torch._ops:OpOverload",
        "no_torch_dispatch": "torch._C:_DisableTorchDispatch",
        "no_torch_function": "torch._C:DisableTorchFunctionSubclass",
        "no_torch_function_at_all": "torch._C:DisableTorchFunction",
        "with_torch_function": "torch._C:_EnableTorchFunction",
    },
    "offloaded and FP8 weights": {
        "check_data_assignment": "torch:ops.aten._has_compatible_shallow_copy_type.default",
        "clipping_types": "torch.utils._foreach_utils:_foreach_supported_types",
        "optimizer_types": "torch.optim.optimizer:_foreach_supported_types",
        # Compiled code that then asks for a wrapper's memory gets an error, and no null pointer.
        "forbid_data_pointer": "torch._C:_set_throw_on_mutable_data_ptr",
        "KeySet": "torch._C:DispatchKeySet",
        "keys_of": "torch._C:_dispatch_keys",
        "make_subclass": "torch:Tensor._make_subclass",
        "make_wrapper": "torch:Tensor._make_wrapper_subclass",
        "storage_taggers": "torch.serialization:_package_registry",
        "take_storage_of": "torch:_functionalize_unsafe_set",
        "tensor_data": "torch._C:TensorBase.data",  # the descriptor behind Tensor.data
    },
    "the pass over fake tensors": {
        "FakeMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    },
    "the trials of tiles": {"CUBLASLT": "torch._C:_BlasBackend.Cublaslt"},
    "FP8 products": {"scaled_mm": "torch:_scaled_mm"},
    "checks of values on the device": {"assert_on_device": "torch:_assert_async"},
    "the fused optimizers": {
        "copy_each": "torch:_foreach_copy_",
        "fused_adam": "torch:_fused_adam_",
        "fused_adamw": "torch:_fused_adamw_",
        "multiply_each": "torch:_foreach_mul_",
        "norm_of_each": "torch:_foreach_norm",
        "check_for_inf": "torch.amp:GradScaler._check_inf_per_device",
        "scale_on_device": "torch.amp:GradScaler._get_scale_async",
    },
    "RMSNorm": {
        "rms_norm": "torch:_fused_rms_norm",
        "rms_norm_backward": "torch:ops.aten._fused_rms_norm_backward.default._op",
    },
    "attention": {
        "choose_attention": "torch:_fused_sdp_choice",
        "cpu_attention": "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu.default",
        "cpu_attention_backward": (
            "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default"
        ),
        "flash_attention": "torch:ops.aten._flash_attention_forward.default",
        "flash_attention_backward": "torch:ops.aten._flash_attention_backward.default",
    },
    # What torch.cuda calls, without its Python. Only a build with CUDA has these.
    "offloading from a GPU": {
        "cuda_device": "torch._C:_cuda_getDevice",
        "cuda_event": "torch._C:_CudaEventBase",  # takes enable_timing
        "cuda_set_stream": "torch._C:_cuda_setStream",  # takes stream_id, device_index, device_type
        "cuda_stream_key": "torch._C:_cuda_getCurrentRawStream",  # takes a device's index
    },
}


def __getattr__(name: str) -> Any:
    for purpose, paths in PATHS.items():
        if name in paths:
            return globals().setdefault(name, find(paths[name], purpose))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def find(path: str, purpose: str) -> Any:
    """Returns what is at ``path`` now, or raises an error that names ``purpose``."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise unsupported(purpose, f"there is no {path.replace(':', '.')}") from error
