"""Whether this machine's kernels give a tile of rows the same bits as the whole.

Where they do not, ``memory_budget`` looks for a length or a setting that does, or reports that it
is not exact. Each cell is the share of a result's elements that differ, for tiles of so many rows.
A sum over the rows is cut by columns instead.
"""

import argparse
import functools
from collections.abc import Callable

import records
import torch
import torch.nn.functional as F
from torch import Tensor

from transformer_engine.pytorch._torch import kernel_settings

TILES = 64, 256, 1024, 4096


def differing(function: Callable[[Tensor], Tensor], rows: Tensor, tile: int) -> float:
    tiled = torch.cat([function(each) for each in rows.split(tile)])
    return (tiled != function(rows)).count_nonzero().item() / tiled.numel()


def unsplit(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Returns the function under the settings that tiles try next, if the usual ones disagree."""
    settings = kernel_settings.steadier(kernel_settings.current(), torch.cuda.is_available())[-1]
    return functools.partial(kernel_settings.run_under, settings, function)


def head_cases(
    tokens: int, hidden: int, classes: int, **kind
) -> dict[str, tuple[Callable, Tensor]]:
    """Returns the long sums with small results, which a GPU splits to fill itself."""
    head, logits = torch.randn(classes, hidden, **kind), torch.randn(tokens, classes, **kind)
    return {
        "the head's input's gradient": (lambda rows: rows @ head, logits),
        "the same, with no split sums": (unsplit(lambda rows: rows @ head), logits),
        "a sum over the classes": (lambda rows: rows.float().sum(-1), logits),
        "logsumexp over the classes": (lambda rows: rows.float().logsumexp(-1), logits),
        "log_softmax over the classes": (lambda rows: rows.float().log_softmax(-1), logits),
    }


def cases(tokens: int, hidden: int, inner: int, **kind) -> dict[str, tuple[Callable, Tensor]]:
    x, dy = torch.randn(tokens, hidden, **kind), torch.randn(tokens, inner, **kind)
    weight, adapter = torch.randn(inner, hidden, **kind), torch.randn(16, hidden, **kind)
    return {
        "GEMM": (lambda rows: rows @ weight.t(), x),
        "an adapter's GEMM": (lambda rows: rows @ adapter.t(), x),
        "its input's gradient": (lambda rows: rows @ weight, dy),
        "its weight's gradient": (lambda columns: columns.t().contiguous().t() @ x, dy.t()),
        "an adapter's input's gradient": (lambda rows: rows @ weight[:, :16].contiguous(), dy),
        "a bias's or a gain's gradient": (lambda columns: columns.t().contiguous().sum(0), dy.t()),
        "a mean of squares": (lambda rows: rows.float().pow(2).mean(-1), x),
        "layer_norm": (lambda rows: F.layer_norm(rows, [hidden]), x),
        "SiLU": (F.silu, dy),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=[16384, 4096, 14336])
    parser.add_argument("--head", type=int, nargs=2, default=[8192, 128256], help="tokens, classes")
    args = parser.parse_args()
    shape, (tokens, classes) = args.shape, args.head
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"{device}; tokens, hidden and inner size {shape}; the head's {args.head}")
    for dtype in (torch.bfloat16, torch.float32):
        print(f"{dtype!s:32}", *(f"{tile:>8}" for tile in TILES))
        kind = {"dtype": dtype, "device": device}
        every_case = cases(*shape, **kind) | head_cases(tokens, shape[1], classes, **kind)
        for name, (function, rows) in every_case.items():
            shares = {f"{tile} rows": differing(function, rows, tile) for tile in TILES}
            records.measured(f"share that differs, {dtype}, {name}", **shares)
            print(f"  {name:30}", *(f"{share:8.2%}" for share in shares.values()), flush=True)


if __name__ == "__main__":
    main()
