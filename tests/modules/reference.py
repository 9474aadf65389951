"""The modules' formulas in plain PyTorch, written without the package's own code."""

import math

import torch
import torch.nn.functional as F

from tests.support import DEVICE

FUNCTIONS = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "srelu": lambda x: F.relu(x) ** 2,
    "silu": F.silu,
}
GATED = {"geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}


def randomized(module):
    """Zero biases and unit gains would hide mistakes."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return module


def norm(x, gamma, beta, centered=False, eps=1e-5):
    if beta is not None:
        x = x - x.mean(-1, keepdim=True)
    y = x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (gamma + centered)
    return y if beta is None else y + beta


def input_norm(module, x):
    return norm(x, module.layer_norm_weight, module.layer_norm_bias, module.zero_centered_gamma)


def linear(module, x, prefix=""):
    bias = getattr(module, f"{prefix}bias")
    return F.linear(x, getattr(module, f"{prefix}weight"), bias if bias.numel() else None)


def mlp(module, x):
    hidden = linear(module, input_norm(module, x), "fc1_")
    if module.activation in GATED:
        gate, up = hidden.chunk(2, -1)
        return linear(module, FUNCTIONS[GATED[module.activation]](gate) * up, "fc2_")
    return linear(module, FUNCTIONS[module.activation](hidden), "fc2_")


def band(queries, keys, left=math.inf, right=0, diagonal=0):
    """True where a query may not look."""
    rows = [[not -left <= k - q - diagonal <= right for k in range(keys)] for q in range(queries)]
    return torch.tensor(rows, device=DEVICE)


def attention(q, k, v, excluded=None, bias=0, scale=None):
    """On [batch, length, heads, size]."""
    k, v = (x.repeat_interleave(q.size(2) // x.size(2), 2) for x in (k, v))
    scale = q.size(-1) ** -0.5 if scale is None else scale
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale + bias
    if excluded is None:
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).flatten(2)
    weights = scores.masked_fill(excluded, -1e30).softmax(-1).masked_fill(excluded, 0)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2)


def rotated(x, freqs, interleaved=False):
    """As multiplication by complex numbers, on [batch, length, heads, size]."""
    width = freqs.size(-1)
    first = slice(0, width, 2) if interleaved else slice(0, width // 2)
    second = slice(1, width, 2) if interleaved else slice(width // 2, width)
    angles = freqs[: x.size(1), 0, :, first]
    out = x.clone()
    out[..., first] = x[..., first] * angles.cos() - x[..., second] * angles.sin()
    out[..., second] = x[..., first] * angles.sin() + x[..., second] * angles.cos()
    return out


def assert_matches(actual, expected, inputs, tolerance=2e-4):
    """In the outputs, and in the gradient of every input that has one."""
    actual, expected = (each if isinstance(each, tuple) else (each,) for each in (actual, expected))
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    seeds = [torch.randn_like(output) for output in expected]
    for got, wanted in zip(
        [
            *actual,
            *torch.autograd.grad(actual, inputs, [s.to(a.dtype) for s, a in zip(seeds, actual)]),
        ],
        [*expected, *torch.autograd.grad(expected, inputs, seeds)],
        strict=True,
    ):
        limit = tolerance * max(1.0, wanted.abs().max().item())
        torch.testing.assert_close(got.float(), wanted.float(), rtol=0, atol=limit)
