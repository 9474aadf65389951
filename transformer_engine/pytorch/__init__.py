"""Transformer Engine's modules for PyTorch, with offloading."""

from . import (
    apex_substitute,
    attention,
    cpu_offload,
    distributed,
    float8_tensor,
    fp8,
    module,
    ops,
    quantization,
    tensor,
    utils,
)
from .attention import (
    DotProductAttention,
    InferenceParams,
    MultiheadAttention,
    RotaryPositionEmbedding,
)
from .cpu_offload import enable_offload, get_cpu_offload_context, mark_not_offload
from .distributed import CudaRNGStatesTracker, checkpoint
from .module import GroupedLinear, LayerNorm, LayerNormLinear, LayerNormMLP, Linear, RMSNorm
from .quantization import autocast, fp8_autocast, fp8_model_init
from .tensor import Float8Tensor, QuantizedTensor
from .transformer import TransformerLayer

__all__ = [
    "CudaRNGStatesTracker",
    "DotProductAttention",
    "Float8Tensor",
    "GroupedLinear",
    "InferenceParams",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MultiheadAttention",
    "QuantizedTensor",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerLayer",
    "apex_substitute",
    "attention",
    "autocast",
    "checkpoint",
    "cpu_offload",
    "distributed",
    "enable_offload",
    "float8_tensor",
    "fp8",
    "fp8_autocast",
    "fp8_model_init",
    "get_cpu_offload_context",
    "mark_not_offload",
    "module",
    "ops",
    "quantization",
    "tensor",
    "utils",
]
