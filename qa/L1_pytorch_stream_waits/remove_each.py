"""Shows that the tests can fail: removes each wait of the engine in turn, in a copy of the tree."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TESTS = "tests/offload/test_streams.py", "tests/offload/test_weights.py::TestStreaming"
# file, what to remove, and what to leave in its place
WAITS = [
    ("device.py", "stream.wait_event(self.end)", "pass"),
    ("device.py", "on.wait_event(event)", "pass"),
    ("device.py", "tensor.record_stream(current)", "pass"),
    ("device.py", "torch.cuda.synchronize(where)", "pass"),
    ("handle.py", "self._transfer.abandon(self._stream)", "pass"),
    ("handle.py", "{self._stream, self._depot.device.stream()}", "{self._stream}"),
    ("handle.py", "{self._stream, self._depot.device.stream()}", "{self._depot.device.stream()}"),
    ("handle.py", "            handle.evict()", "            pass"),
    ("weights.py", "self.finish_transfer()", "self.state, self._transfer = State.RESIDENT, None"),
    ("stores/host.py", "[self._device.mark(stream), *self._take", "[*self._take"),
    ("stores/host.py", ", *self._take_last_read()]", "]"),
    ("stores/host.py", "[parcel.sent.end, ", "["),
    ("stores/host.py", "parcel.sent.end, self._device.mark(stream)]", "parcel.sent.end]"),
    ("stores/disk.py", "stream.wait_event(ready)", "pass"),
    (
        "stores/disk.py",
        "[(staged, part)], stream, []).end.synchronize()",
        "[(staged, part)], stream, [])",
    ),
    (
        "stores/disk.py",
        "[(part, staged)], stream, []).end.synchronize()",
        "[(part, staged)], stream, [])",
    ),
    ("model/streaming.py", "after=[self._device.mark()]", "after=[]"),
    ("model/streaming.py", "self._fetched[layer].wait(self._device.stream())", "pass"),
    ("model/streaming.py", "pop(layer).abandon(self._device.stream())", "pop(layer)"),
    ("model/streaming.py", "self._last_copy.end.synchronize()", "pass"),
]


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


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder)
        for name in ("transformer_engine", "tests"):
            shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", tree)
        assert first_failure(tree) is None, "the tests fail with nothing removed"
        caught = 0
        for name, wait, without in WAITS:
            path = tree / "transformer_engine/pytorch/offload" / name
            source = path.read_text()
            assert source.count(wait) == 1, f"{name} no longer has {wait!r} just once"
            path.write_text(source.replace(wait, without))
            failure = first_failure(tree)
            path.write_text(source)
            caught += failure is not None
            print(f"{name}: {wait.strip()} -> {failure or 'NOT CAUGHT'}", flush=True)
    print(f"{caught} of {len(WAITS)} caught")
    return caught != len(WAITS)


if __name__ == "__main__":
    sys.exit(main())
