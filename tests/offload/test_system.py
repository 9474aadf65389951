"""What is read from the operating system, from files that the tests write."""

import ctypes
import mmap
from pathlib import Path

import pytest

from transformer_engine.pytorch.offload import system
from transformer_engine.pytorch.offload.sizes import GIB
from transformer_engine.pytorch.offload.stores.ranges import ALIGNMENT, Ranges

pytestmark = pytest.mark.anywhere


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "_ROOT", tmp_path)
    for name in system._RANKS_ON_HOST:
        monkeypatch.delenv(name, raising=False)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(content))

    write({"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable: {100 * GIB // 1024} kB\n"})
    return write


def test_the_other_ranks_on_the_host_get_their_share(machine, monkeypatch):
    assert system.available_bytes() == 100 * GIB
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert system.available_bytes() == 25 * GIB


def test_a_parent_cgroups_limit_counts_less_what_can_be_reclaimed(machine):
    machine(
        {
            "proc/self/cgroup": "0::/job/task\n",
            "sys/fs/cgroup/job/task/memory.max": "max",
            "sys/fs/cgroup/job/memory.max": 10 * GIB,
            "sys/fs/cgroup/job/memory.current": 7 * GIB,
            "sys/fs/cgroup/job/memory.stat": f"anon 5\ninactive_file {GIB}\n",
        }
    )
    assert system.available_bytes() == 4 * GIB


def test_first_version_cgroups(machine):
    machine(
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/a\n4:memory:/docker/a\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 2 * GIB,
        }
    )
    assert system.available_bytes() == 6 * GIB


def test_the_innermost_mount_decides_what_is_in_memory(machine):
    machine(
        {"proc/self/mounts": "a / ext4 rw\nb /my\\040ram tmpfs rw\nc /my\\040ram/disk xfs rw\n"}
    )
    answers = [system.is_in_memory(Path(path)) for path in ("/var", "/my ram/x", "/my ram/disk/y")]
    assert answers == [False, True, False]


def test_numa_nodes(machine):
    machine(
        {f"sys/bus/pci/devices/{name}/numa_node": node for name, node in (("a", "1\n"), ("b", -1))}
    )
    assert [system.numa_node(name) for name in "abc"] == [1, None, None]


def test_a_preferred_node_shows_in_the_kernels_map():
    with mmap.mmap(-1, 8 * mmap.PAGESIZE) as pages:
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        if not system.prefer_node(address, len(pages), 0):
            pytest.skip("this system does not allow choosing a node")
        assert f"{address:x} prefer:0" in Path("/proc/self/numa_maps").read_text()


def test_ranges_are_split_when_needed_and_join_again():
    space = Ranges()
    space.grow(3 * ALIGNMENT)
    first, second, third = (space.take(1) for _ in range(3))
    space.give_back([*third, *first])
    assert space.shortfall(2 * ALIGNMENT) == 0
    pieces = space.take(2 * ALIGNMENT)
    assert pieces == first + third
    space.give_back([*pieces, *second])
    assert space.shortfall(4 * ALIGNMENT) == ALIGNMENT and space.take(3 * ALIGNMENT) == [
        (0, 3 * ALIGNMENT)
    ]
