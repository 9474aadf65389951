"""Shows that the tests can fail: removes each wait of the engine in turn, in a copy of the tree.

Arguments, if any, pick the waits whose file or text contains one of them.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TESTS = (  # the quickest first
    "tests/offload/test_unjoined_streams.py",
    "tests/offload/test_interrupts.py::test_an_interrupt_just_after_a_copy_has_begun",
    "tests/offload/test_streams.py",
    "tests/offload/test_weights.py::TestStreaming",
    "tests/offload/test_state_on_streams.py",
    "tests/offload/test_tiles_on_streams.py",
    "tests/offload/test_side_streams.py",
)
# For each file: what to remove, and what to leave in its place if that is more than `pass`.
WAITS = {
    "platform/device.py": [
        "self.end.wait(stream)",
        (">= self.number", ">= 0"),
        "event.wait(on)",
        "stream.wait_stream(self.stream())",
        "current.wait_stream(filled_on)",
        "tensor.record_stream(current)",
        "torch.cuda.synchronize(where)",
    ],
    "platform/other_streams.py": [
        "self._device.fence(other).wait(self._gathering)",
        "self._device.fence(filler).wait(stream)",
        "bytes_of(storage).record_stream(stream)",
    ],
    "tensors/handle.py": [
        "self._cover_abandonment(stored.offloaded)",
        "self._cover_abandonment(transfer)",
        "self._wait_for(self._transfer)",
        "self._resources.device.record_use(source, self.stream)",
        "device.record_use(bytes_of(self.storage), self.stream)",
        "device.join(self.stream)",
        ("self._resources.device.all_work(self.stream)", "self.stream"),
        "self._resources.device.lend(self.storage)",
        "self._resources.device.hand_over(tensor, self.stream)",
        "self._resources.device.synchronize()  # a copy may be under way",
        "self._resources.device.synchronize()  # or the copy could land",
        "self._resources.device.hand_back(storage, self.stream)",
    ],
    "runtime/capture.py": [
        ("if not saved.was_saved_whole:", "if False:"),
        "self._resources.device.record_use(tensor, self._stream)",
    ],
    "runtime/replays.py": [
        ("with device.on(handle.stream):", "if True:"),
        "device.join(handle.stream)",
    ],
    "recompute/verification.py": ["self._resources.device.synchronize()"],
    "tensors/checksums.py": [
        "self._device.hand_over(expected.values, expected.stream)",
        "self._device.wait_for(mark)",
    ],
    "recompute/replay.py": [
        "device.record_use(tensor, stream)",
        "replay._resources.device.hand_over(tensor, stream)",
    ],
    "stores/pinned_pool.py": [
        ("[self._device.fence(stream), *self._take", "[*self._take"),
        (", *self._take_last_read()]", "]"),
        ("after = [self._device.fence(stream)]", "after = []"),
        "on.wait_stream(self._offload_stream)",
    ],
    "stores/mover.py": [
        ("stream, [ready])", "stream, [])"),
        "self._device.sleep_until_done(stream)",
    ],
    "tiling/scope.py": [
        ("with device.on(self._stream):", "if True:"),
        "device.follow(caller)",
    ],
    "tiling/materializing.py": ["self.scope.hand_over(self._values)"],
    "tiling/sources.py": ["device.record_use(tensor, device.stream())"],
    "params/offloaded_param.py": ["handle.share_with(handle.resources.device.stream())"],
    "params/gradients.py": ["module_calls.run_hook_first(parameter, self._hook)"],
    "runtime/step_planner.py": ["self._queue.device.synchronize()"],
    "params/saved_weights.py": [
        "self._device.record_use(owner, self._device.stream())",
        "self._device.follow(filled_on)",
    ],
    "params/persistent.py": [
        "device.hand_over(bytes_of(self.storage), self.stream)",
        "device.follow(stream)",
        "self.finish_transfer()  # that copy is still reading it",
        "self._lease.buffer.wait()",
        "self.offloaded.wait(stream)",
        "self._resources.device.hand_over(summary, stream)",
    ],
    "params/clipping.py": ["device.hand_over(factor, made_on)"],
    "params/prefetcher.py": [("{stream, self._entered_on.get(layer, stream)}", "{stream}")],
    "stores/host_buffers.py": [
        ("after = [self._device.fence(user)]", "after = []"),
        "after.append(self._latest.end)",
        "self._device.wait_for(self._latest.end)",
    ],
}


def first_failure(tree: Path) -> str | None:
    done = subprocess.run(
        [sys.executable, "-B", "-m", "pytest", "-p", "simcuda", "-x", "-q", "--tb=no", *TESTS],
        cwd=tree,
        env=os.environ | {"PYTHONPATH": str(ROOT / "qa/simcuda")},
        capture_output=True,
        text=True,
    )
    if done.returncode == 0:
        return None
    return re.search(r"^(?:FAILED|ERROR) \S+::(\w+)", done.stdout, re.M)[1]


def removals(filters: list[str]) -> list[tuple[str, str, str]]:
    found = [
        (name, *((wait, "pass  #") if isinstance(wait, str) else wait))
        for name, waits in WAITS.items()
        for wait in waits
    ]
    return [each for each in found if not filters or any(f in each[0] + each[1] for f in filters)]


def main() -> int:
    chosen = removals(sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        for name in ("transformer_engine", "tests"):
            shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", tree)
        assert first_failure(tree) is None, "the tests fail with nothing removed"
        caught = 0
        for name, wait, without in chosen:
            path = tree / "transformer_engine/pytorch/offload" / name
            source = path.read_text()
            assert source.count(wait) == 1, f"{name} no longer has {wait!r} just once"
            path.write_text(source.replace(wait, without))
            failure = first_failure(tree)
            path.write_text(source)
            caught += failure is not None
            print(f"{name}: {wait.strip()} -> {failure or 'NOT CAUGHT'}", flush=True)
    print(f"{caught} of {len(chosen)} caught")
    return caught != len(chosen)


if __name__ == "__main__":
    sys.exit(main())
