"""What each part runs. Parts, and the commands in each, come most telling first."""

from dataclasses import dataclass, field

PART_SECONDS = 450


@dataclass(frozen=True)
class Benchmark:
    """A script in benchmarks/, with its arguments."""

    line: str
    small: str = ""  # arguments to add in a rehearsal, where the last of each wins
    seconds: int = 120  # its own limit, so that one that hangs leaves time for the rest
    variables: dict[str, str] = field(default_factory=dict)
    is_simulated: bool = False  # simulated.jsonl has its figures


@dataclass(frozen=True)
class Tests:
    """Arguments for pytest."""

    line: str
    seconds: int = PART_SECONDS


Command = Benchmark | Tests

ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
COPY_QUEUES = ONE_QUEUE | {"CUDA_DEVICE_MAX_COPY_CONNECTIONS": "8"}
OVERLAP = "step_times.py llama8b-8k --run off layer-count half-by-link"
SAME_BITS = [
    f"tests/offload/test_{name}.py"
    for name in (
        *("default_kernels", "context", "replays", "tiles", "deferred_logits", "streams"),
        *("tiles_on_streams", "side_streams", "weights", "streamed_state", "optimizers"),
        *("tile_trials", "families", "unversioned_writes", "fused_adam"),
    )
]


def whole_step(job: str, tokens: int, recipe: str, microbatches: int = 1) -> Benchmark:
    """With a host budget that a machine of 128 GiB can give."""
    work = f"--tokens {tokens} --microbatches {microbatches} --host-gib 80"
    line = f"whole_step.py once {job} {work} --run {recipe}"
    return Benchmark(line, "--small", seconds=150, is_simulated=True)


PARTS: dict[str, list[Command]] = {
    "speed": [
        Benchmark("hardware.py", "--mib 64", seconds=60, is_simulated=True),
        Benchmark("step_times.py llama8b-8k", "--layers 3", seconds=180, is_simulated=True),
        Benchmark(OVERLAP, "--layers 3", variables=ONE_QUEUE),
        Benchmark(OVERLAP, "--layers 3", variables=COPY_QUEUES),
        Benchmark("step_times.py gpt1b-2k", "--layers 3", is_simulated=True),
        Benchmark("host_time.py"),
    ],
    "bits": [
        Benchmark("tile_bits.py", "--shape 512 64 128 --head 512 1024"),
        Tests(" ".join(SAME_BITS)),
    ],
    "kernels": [
        Benchmark("kernel_speed.py"),
        Benchmark("optimizer_step.py", "--layers 1"),
        Benchmark("attention_memory.py", "--tokens 1024"),
        Tests("tests/kernels tests/optimizers tests/fp8 tests/modules"),
    ],
    "steps": [
        whole_step("lora-8b-24", 16384, "memory-budget"),
        whole_step("lora-8b-24", 16384, "offloaded-checkpoints"),
        whole_step("full-4b-24", 8192, "memory-budget", microbatches=4),
        whole_step("lora-8b-78", 16384, "memory-budget"),
        whole_step("lora-8b-78", 16384, "checkpoint"),
        whole_step("lora-8b-24", 16384, "alst"),
    ],
    "frontier": [
        Benchmark("frontier.py llama8b-8k --layers 8 --run plain product", "--layers 3", 150),
        Benchmark("frontier.py llama8b-8k --layers 8 --run peers", "--layers 3", 300),
    ],
    "engine": [
        Tests(
            "tests/offload tests/test_cli.py tests/test_private_interfaces.py "
            + " ".join(f"--ignore={path}" for path in SAME_BITS)
        )
    ],
}
