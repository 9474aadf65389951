"""A step of ``FusedAdam`` beside torch's fused AdamW, on the weights of Llama 8B's layers."""

import argparse
import functools

import torch
from kernel_speed import microseconds

from transformer_engine.pytorch.optimizers import FusedAdam

BF16 = torch.bfloat16
LAYER = (4096,), (6144, 4096), (4096, 4096), (4096,), (28672, 4096), (4096, 14336)
MASTERS = functools.partial(FusedAdam, master_weights=True)
REMAINDERS = functools.partial(MASTERS, store_param_remainders=True)
OPTIMIZERS = {
    "torch's fused AdamW": (torch.float32, functools.partial(torch.optim.AdamW, fused=True)),
    "FusedAdam": (torch.float32, FusedAdam),
    "FusedAdam, masters": (BF16, MASTERS),
    "FusedAdam, remainders": (BF16, REMAINDERS),
    "FusedAdam, remainders, bfloat16 moments": (
        BF16,
        functools.partial(REMAINDERS, exp_avg_dtype=BF16, exp_avg_sq_dtype=BF16),
    ),
}


def measure(dtype: torch.dtype, make, layers: int) -> tuple[float, float]:
    """Returns a step's milliseconds, and the bytes of a weight with its state."""
    weights = [torch.zeros(shape, dtype=dtype, device="cuda") for shape in LAYER * layers]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = make(weights)
    milliseconds = microseconds(optimizer.step, ()) / 1e3
    state = [tensor for each in optimizer.state.values() for tensor in each.values()]
    return milliseconds, sum(t.nbytes for t in weights + state) / sum(map(torch.numel, weights))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    layers = parser.parse_args().layers
    print("| Optimizer | Weights | Bytes a parameter | Step, ms |\n|---|---|---|---|")
    for name, (dtype, make) in OPTIMIZERS.items():
        milliseconds, nbytes = measure(dtype, make, layers)
        print(f"| {name} | {str(dtype)[6:]} | {nbytes:.0f} | {milliseconds:.2f} |")


if __name__ == "__main__":
    main()
