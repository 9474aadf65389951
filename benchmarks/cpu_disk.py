"""Streams a frozen checkpoint from a real disk, with the CPU as the device.

It writes a Llama of 2 GiB with random weights in ``--directory``, and loads that in a new process.
"""

import argparse
import mmap
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import page_cache
import torch
import transformers
from cpu_memory import kernel_figure

import transformer_engine.pytorch as te
from transformer_engine.pytorch.offload.platform.device import Device
from transformer_engine.pytorch.offload.platform.notices import Notices
from transformer_engine.pytorch.offload.stores.disk_meter import DiskMeter
from transformer_engine.pytorch.offload.stores.files import UnbufferedFile
from transformer_engine.pytorch.offload.stores.mover import FileExtent
from transformer_engine.pytorch.offload.stores.tiers import Stores

MIB = 2**20
THREADS, BLOCK = 4, 16 * MIB  # of the plain reads
ROUNDS = 5
IDS = [[1, 2, 3, 4, 5, 6, 7, 8]]


def write_checkpoint(folder: str, layers: int) -> Any:
    """Returns the untouched model's logits."""
    config = transformers.LlamaConfig(
        hidden_size=1024, intermediate_size=4096, num_attention_heads=8, num_hidden_layers=layers
    )
    config.vocab_size = 4096
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    with torch.no_grad():
        return model(torch.tensor(IDS)).logits.numpy()


def read_plainly(path: Path) -> None:
    """Reads it unbuffered on several threads, each into one buffer, and does nothing with it."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read(first: int) -> None:
        buffer = mmap.mmap(-1, BLOCK)
        for offset in range(first * BLOCK, path.stat().st_size, THREADS * BLOCK):
            os.preadv(descriptor, [buffer], offset)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(read, range(THREADS)))
    os.close(descriptor)


def read_by_the_store(path: Path) -> None:
    """Reads it into tensors of a weight's size, a few of them ahead."""
    device, size = Device(torch.device("cpu")), path.stat().st_size
    mover = Stores(device, 0, Notices(), DiskMeter(device)).mover
    file = UnbufferedFile(path.open("rb", buffering=0), str(path))
    targets, transfers = [torch.empty(BLOCK, dtype=torch.uint8) for _ in range(THREADS)], []
    for number, offset in enumerate(range(8, size - BLOCK, BLOCK)):
        if number >= THREADS:
            transfers[number - THREADS].wait(None)
        extent = FileExtent(file, [(offset, offset + BLOCK)])
        transfers.append(mover.start(targets[number % THREADS], extent, None, writes=False))
    for transfer in transfers:
        transfer.wait(None)


def io_mib(name: str) -> float:
    lines = Path("/proc/self/io").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) / MIB


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@torch.no_grad()
def stream(folder: str, room_mib: int, expected: Any) -> None:
    path, load = Path(folder, "model.safetensors"), transformers.LlamaForCausalLM.from_pretrained
    page_cache.drop([path])
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, written = kernel_figure("VmRSS"), io_mib("write_bytes")
    model = load(folder).requires_grad_(False)
    te.enable_offload(model, device="cpu", memory_budget=f"{before + room_mib:.0f}MiB")
    ids = torch.tensor(IDS)
    is_equal = all((model(ids).logits.numpy() == expected).all() for _ in range(3))
    size, written = path.stat().st_size, io_mib("write_bytes") - written
    print(
        f"a checkpoint of {size / MIB:.0f} MiB: the process grew by "
        f"{kernel_figure('VmHWM') - before:.0f} MiB, wrote {written:.0f} MiB, and "
        f"left {page_cache.cached_mib([path, *page_cache.spill_files()]):.0f} MiB in the page "
        f"cache; equal logits: {is_equal}"
    )
    read = io_mib("read_bytes")
    model(ids)
    read = (io_mib("read_bytes") - read) * MIB
    works = {
        "plain reads": (size, lambda: read_plainly(path)),
        "the store": (size // BLOCK * BLOCK, lambda: read_by_the_store(path)),
        f"a forward of {ids.numel()} tokens": (read, lambda: model(ids)),
    }
    rounds = [[nbytes / seconds_of(work) for nbytes, work in works.values()] for _ in range(ROUNDS)]
    speeds = [statistics.median(each) for each in zip(*rounds)]
    for name, speed in zip(works, speeds):
        print(f"{name}: {speed / 1e9:.2f} GB/s ({speed / speeds[0]:.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", help="on the disk to measure")
    parser.add_argument("--layers", type=int, default=32, help="of 64 MiB each")
    parser.add_argument("--room-mib", type=int, default=480, help="above the imports")
    args = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        with ProcessPoolExecutor(1, spawn) as child:
            expected = child.submit(write_checkpoint, folder, args.layers).result()
        with ProcessPoolExecutor(1, spawn) as child:
            child.submit(stream, folder, args.room_mib, expected).result()


if __name__ == "__main__":
    main()
