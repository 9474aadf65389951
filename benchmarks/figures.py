"""Draws the manual's two pictures on the simulated device.

figures.py frontier RESULTS.json ...   (from frontier.py --json, one file for each workload)
figures.py timeline
"""

import argparse
import json
from pathlib import Path

import torch
import workloads
from matplotlib.figure import Figure

import transformer_engine.pytorch as te

DOCS = Path(__file__).resolve().parent.parent / "docs"
OURS = {"product": "our layers", "product, plain layers": "enable_offload, plain layers"}
PEERS = {"upstream TE": "Transformer Engine 2.20.2", "checkpoint": "checkpointing"}
MOST_SLOWDOWN = 26


def best_points(results: list[dict], methods, seconds: float) -> list[tuple[float, float]]:
    """Percent of extra time and of memory, for the settings that nothing faster beats."""
    points, least = [], float("inf")
    for result in sorted(
        (r for r in results if r["method"] in methods), key=lambda r: r["seconds"]
    ):
        memory = 100 * result["memory_gib"] / results[0]["memory_gib"]
        if memory < least:
            points.append((100 * (result["seconds"] / seconds - 1), memory))
            least = memory
    return points


def draw_frontier(paths: list[Path]) -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for axes, path in zip(figure.subplots(1, len(paths), sharey=True, squeeze=False)[0], paths):
        results = json.loads(path.read_text())
        seconds = {result["method"]: result["seconds"] for result in results}
        every_peer = {method for method in seconds if not method.startswith("product")}
        curves = {label: [method] for method, label in (OURS | PEERS).items()}
        for label, methods in (curves | {"best peer, tuned by hand": every_peer}).items():
            unaided = seconds["product, offload off" if label == "our layers" else "no offload"]
            axes.plot(*zip(*best_points(results, methods, unaided)), marker=".", label=label)
        axes.set(
            title=path.stem, xlabel="extra step time, %", xlim=(-1, MOST_SLOWDOWN), ylim=(0, 102)
        )
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set(ylabel="activation memory, % (simulated)")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False
    )
    figure.savefig(DOCS / "frontier.png", dpi=100)


def draw_timeline() -> None:
    shape = workloads.WORKLOADS["llama8b-8k"]
    model = torch.nn.Sequential(*(workloads.product_layer(shape) for _ in range(shape.layers)))
    handle, x = te.enable_offload(model, activation_budget="25%"), workloads.random_input(shape)
    for _ in range(3):
        model(x).backward(x.detach())
    handle.report().plot(DOCS / "timeline.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", choices=["frontier", "timeline"])
    parser.add_argument("results", nargs="*", type=Path)
    args = parser.parse_args()
    draw_frontier(args.results) if args.picture == "frontier" else draw_timeline()


if __name__ == "__main__":
    main()
