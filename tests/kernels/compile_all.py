"""Compiles the kernels ahead of time for a compute capability, just as the launchers call them."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction

from transformer_engine.pytorch.compute.activation import ACTIVATIONS
from transformer_engine.pytorch.kernels import Norm, Quantize
from transformer_engine.pytorch.kernels import triton as launchers
from transformer_engine.pytorch.kernels.types import AdamSettings

CAPABILITY = int(sys.argv[1])
TYPES = {
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.uint8: "*u8",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.float8_e5m2: "*fp8e5",
    int: "i32",
    float: "fp32",
}


def compile_in_place_of_running(kernel, *args, grid, warmup, **keywords):
    values = dict(zip(kernel.arg_names, args, strict=True))
    constants = {name: value for name, value in values.items() if value is None or name.isupper()}
    signature = {
        name: "constexpr"
        if name in constants
        else TYPES[getattr(values[name], "dtype", type(values[name]))]
        for name in kernel.arg_names
    }
    source = ASTSource(kernel, signature, constants)
    binary = triton.compile(source, target=GPUTarget("cuda", CAPABILITY, 32), options=keywords)
    assert binary.asm["cubin"]
    print(kernel.__name__)


JITFunction.run = compile_in_place_of_running
for module in (launchers.activations, launchers.casts, launchers.norms):
    module.rounds_by_ptx = lambda device: CAPABILITY == 89
x = torch.zeros(64, 256, dtype=torch.bfloat16)
launchers.amax(x)
launchers.transpose(x.to(torch.float8_e4m3fn))
for backward in (False, True):
    launchers.rope(x.view(4, 2, 16, 128), torch.zeros(4, 1, 1, 128), backward, backward)
places = torch.zeros(64, 6, dtype=torch.int32)
for weights in (None, torch.zeros(64)):
    launchers.gather_rows(x, places[:, 0], weights)
    launchers.sum_rows(x, places, weights)
launchers.sum_rows(x, places[:, :1], None)
launchers.row_dots(x, places[:, 0], x)
for name in ("gelu", "qgeglu", "relu", "sreglu", "swiglu"):
    y = launchers.activation(x, ACTIVATIONS[name], None)
    launchers.activation_backward_and_replay(y, x, ACTIVATIONS[name], None, name != "relu", None)
for dtypes in ("b f f f f", "b b b b i", "h h f f"):
    kinds = {"b": torch.bfloat16, "f": torch.float32, "h": torch.float16, "i": torch.int16}
    lists = [[x.to(kinds[letter])] for letter in dtypes.split()]
    launchers.adam(x, lists, AdamSettings(0.1, 0.9, 0.99, 1e-8, 0.1, "h" not in dtypes, 1))
if CAPABILITY >= 89:
    e4m3 = Quantize(torch.float8_e4m3fn, torch.ones(()), torch.zeros(()))
    e5m2 = e4m3._replace(dtype=torch.float8_e5m2)
    launchers.cast(x, e4m3._replace(amax=None), False)
    launchers.cast(x, e5m2, True)
    launchers.cast_transposed(x, e4m3)
    launchers.cast_to_fit(x, e4m3.amax, e4m3.dtype, True, True)
    launchers.activation(x, ACTIVATIONS["swiglu"], e4m3)
    launchers.activation_backward_and_replay(y, x, ACTIVATIONS["swiglu"], e5m2, True, e4m3)
    launchers.activation_backward(x, x, ACTIVATIONS["gelu"], e5m2, False)
    launchers.norm(x, x[0], x[0], Norm(False, 1e-5, True), e4m3)
    launchers.norm(x.view(4, 4096), x.view(4, 4096)[0], None, Norm(True, 1e-5, False), e4m3)
