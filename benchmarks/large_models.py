"""Models that do not fit the device, and what offloading weights frees."""

import argparse
import gc
import itertools

import frontier
import methods
import torch
import workloads
from frontier import GIB, simcuda

import transformer_engine.pytorch as te

LLAMA_70B = workloads.Workload(80, 8192, 28672, 64, 8, 16384, 1, llama=True)


def timed_steps(model, x, steps: int, after_each=lambda: None) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(steps + 1)]
    events[0].record()
    for event in events[1:]:
        model(x).backward(x.detach())
        after_each()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(events)]


def with_unlimited_memory(measure):
    """What the same work would cost on a device that held everything."""
    limit = simcuda.native.get("memory_bytes")
    simcuda.native.put("memory_bytes", 4096 * GIB)
    result = measure()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    simcuda.native.put("memory_bytes", limit)
    return result


def summarize(seconds: list[float], ideal: float, handle) -> None:
    print("steps:", ", ".join(f"{step:.2f} s" for step in seconds))
    print(f"last step: {seconds[-1] / ideal - 1:+.1%} against {ideal:.2f} s with unlimited memory")
    print(f"peak reserved: {torch.cuda.max_memory_reserved() / GIB:.1f} GiB")
    print("\n".join(str(handle.report()).split("\n\n")[:-1]))


def long_context() -> None:
    """llama8b-64k with its activations offloaded, and AdamW's state made by the first step."""
    shape = workloads.WORKLOADS["llama8b-64k"]
    model = torch.nn.Sequential(*(workloads.product_layer(shape) for _ in range(shape.layers)))
    x = workloads.random_input(shape)

    def train(steps: int) -> list[float]:
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        return timed_steps(model, x, steps, lambda: (optimizer.step(), optimizer.zero_grad()))

    ideal = with_unlimited_memory(lambda: train(2)[-1])
    handle = te.enable_offload(model, activation_budget="auto")
    summarize(train(4), ideal, handle)


def frozen_70b() -> None:
    """80 frozen layers of Llama 70B's shape at 16k tokens. Only the norms are trained."""

    def build(device: str) -> torch.nn.Module:
        model = torch.nn.Sequential(
            *(workloads.product_layer(LLAMA_70B, device="meta") for _ in range(LLAMA_70B.layers))
        )
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.dim() == 1)
        return model.to_empty(device=device)

    x = workloads.random_input(LLAMA_70B)
    ideal = with_unlimited_memory(lambda: timed_steps(build("cuda"), x, 2)[-1])
    model = build("cpu")
    handle = te.enable_offload(model, offload_weights=True, device="cuda")
    summarize(timed_steps(model, x, 5), ideal, handle)


def weights_only() -> None:
    """gpt7b-4k with the weights of 24 layers offloaded, and no activations."""
    shape, count = workloads.WORKLOADS["gpt7b-4k"], 24
    layers = [workloads.product_layer(shape) for _ in range(shape.layers)]
    options = {"num_layers": count, "offload_activations": False, "offload_weights": True}
    candidates = [
        ("off", "", methods.in_turn(layers)),
        ("on", "", methods.with_context(layers, te.get_cpu_offload_context, **options)),
    ]
    off, on = frontier.run_all(candidates, layers, workloads.random_input(shape), steps=2)
    weights = sum(p.nbytes for layer in layers[:count] for p in layer.parameters()) / GIB
    saved = off.memory_gib - on.memory_gib
    print(f"peak falls by {saved:.2f} GiB, {saved / weights:.1%} of those layers' weights")
    print(f"step time {on.seconds / off.seconds - 1:+.1%}; races {on.races}")


def main() -> None:
    cases = {case.__name__: case for case in (long_context, frozen_70b, weights_only)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    args = parser.parse_args()
    if simcuda is None and args.case != "weights_only":
        parser.error("this case compares with unlimited memory, so it needs the simulator")
    cases[args.case]()


if __name__ == "__main__":
    main()
