"""What is read from the operating system, from files that the tests write."""

import ctypes
import mmap
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from transformer_engine.common import system
from transformer_engine.common.sizes import GIB
from transformer_engine.pytorch.offload.stores.ranges import ALIGNMENT, Ranges

pytestmark = pytest.mark.anywhere


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "_ROOT", tmp_path)
    for name in (*system._TASKS_ON_HOST, "LOCAL_WORLD_SIZE", "WORLD_SIZE", "LOCAL_RANK"):
        monkeypatch.delenv(name, raising=False)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(content))

    write({"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable: {100 * GIB // 1024} kB\n"})
    return write


@pytest.mark.parametrize(
    ("variables", "visible", "installed", "ranks"),
    [
        ("", 8, 8, 1),
        ("LOCAL_WORLD_SIZE=4 WORLD_SIZE=64", 8, 8, 4),  # torchrun
        ("WORLD_SIZE=8 LOCAL_RANK=7", 0, 0, 8),  # Lightning, on CPUs
        ("WORLD_SIZE=2 LOCAL_RANK=0", 8, 8, 2),
        ("WORLD_SIZE=64 LOCAL_RANK=0", 8, 8, 8),  # on eight hosts
        ("WORLD_SIZE=64", 1, 4, 4),  # Ray, which shows each rank one GPU
        ("WORLD_SIZE=4", 1, 0, 4),  # and where the driver's list cannot be read
        ("WORLD_SIZE=64 SLURM_NTASKS_PER_NODE=1", 8, 8, 8),  # a task that starts the others
        ("WORLD_SIZE=64 SLURM_NTASKS_PER_NODE=1", 1, 1, 1),
        ("SLURM_STEP_TASKS_PER_NODE=4(x2),3", 1, 4, 4),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=2", 0, 0, 2),
        ("MPI_LOCALNRANKS=5", 0, 0, 5),
        ("LOCAL_RANK=3", 0, 0, 4),
        ("LOCAL_WORLD_SIZE=0 LOCAL_RANK=-1 WORLD_SIZE=many", 0, 0, 1),
    ],
)
def test_the_ranks_on_the_host_share_its_memory_under_any_launcher(
    variables, visible, installed, ranks, machine, monkeypatch
):
    machine({f"proc/driver/nvidia/gpus/{index}/information": "" for index in range(installed)})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert system.available_bytes() == 100 * GIB // ranks
    assert system.available_bytes() == 100 * GIB // ranks


def test_ranks_that_only_the_process_group_knows_of(machine):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    try:
        assert system.available_bytes() == 25 * GIB
    finally:
        torch.distributed.destroy_process_group()


def test_a_parent_cgroups_limit_counts_less_what_can_be_reclaimed(machine):
    machine(
        {
            "proc/self/cgroup": "0::/job/task\n",
            "sys/fs/cgroup/job/task/memory.max": "max",
            "sys/fs/cgroup/job/memory.max": 10 * GIB,
            "sys/fs/cgroup/job/memory.current": 7 * GIB,
            "sys/fs/cgroup/job/memory.stat": f"inactive_file {GIB}\nactive_file {2 * GIB}\n",
        }
    )
    assert system.available_bytes() == 6 * GIB
    machine({"sys/fs/cgroup/job/memory.high": 9 * GIB})
    assert system.available_bytes() == 5 * GIB


def test_first_version_cgroups(machine):
    machine(
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/a\n4:memory:/docker/a\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 8 * GIB,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB,
            "sys/fs/cgroup/memory/memory.stat": f"active_file 9\ntotal_active_file {GIB}\n",
        }
    )
    assert system.available_bytes() == 6 * GIB


def test_the_innermost_mount_decides_what_is_in_memory(machine):
    machine(
        {"proc/self/mounts": "a / ext4 rw\nb /my\\040ram tmpfs rw\nc /my\\040ram/disk xfs rw\n"}
    )
    answers = [system.is_in_memory(Path(path)) for path in ("/var", "/my ram/x", "/my ram/disk/y")]
    assert answers == [False, True, False]


@pytest.mark.parametrize(
    ("mounts", "free", "expected"),
    [
        ({}, {}, "tmp"),
        ({"tmp": "none {} tmpfs"}, {}, "/var/tmp"),
        ({"tmp": "/dev/zram1 {} ext4"}, {}, "/var/tmp"),
        ({"tmp": "none {} tmpfs", "/var/tmp": "none {} tmpfs"}, {}, "cache"),
        ({"/": "none {} tmpfs"}, {}, "tmp"),
        ({}, {"tmp": GIB}, "/var/tmp"),
        ({}, {"tmp": 9 * GIB}, "tmp"),
    ],
)
def test_the_default_directory_is_on_a_disk_with_room(
    mounts, free, expected, machine, monkeypatch, tmp_path
):
    machine({"tmp/file": "", "cache/file": ""})
    machine({"proc/self/mounts": "\n".join(v.format(tmp_path / k) for k, v in mounts.items())})
    sizes = {tmp_path / name: nbytes for name, nbytes in free.items()}
    monkeypatch.setattr(shutil, "disk_usage", lambda at: SimpleNamespace(free=sizes.get(at, 2**40)))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert system.spill_directory() == tmp_path / expected


def test_the_advice_on_pinning_knows_of_wsl(machine):
    assert "WSL" not in system.pinning_advice()
    machine({"proc/sys/kernel/osrelease": "6.6.87.2-microsoft-standard-WSL2"})
    assert "WSL" in system.pinning_advice()


def first_byte_in_a_child(pages):
    pages[0] = 7
    if not (child := os.fork()):
        os._exit(pages[0])
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_shared_pages_and_not_our_own():
    assert first_byte_in_a_child(system.shared_pages(mmap.PAGESIZE)) == 7
    assert first_byte_in_a_child(system.own_pages(mmap.PAGESIZE)) == 0


def test_pages_that_a_fork_cannot_wipe_are_shared(monkeypatch):
    monkeypatch.setattr(system, "_MADV_WIPEONFORK", -1)
    monkeypatch.setattr(system, "shared_pages", lambda nbytes: f"{nbytes} shared")
    assert system.own_pages(4096) == "4096 shared"


def test_numa_nodes(machine):
    machine(
        {f"sys/bus/pci/devices/0000:{bus}:00.0/numa_node": n for bus, n in (("0a", 1), ("0b", -1))}
    )
    gpus = [
        SimpleNamespace(pci_domain_id=0, pci_bus_id=bus, pci_device_id=0) for bus in (10, 11, 12)
    ]
    assert [system.numa_node(gpu) for gpu in (*gpus, object())] == [1, None, None, None]


def test_a_preferred_node_shows_in_the_kernels_map():
    with mmap.mmap(-1, 8 * mmap.PAGESIZE) as pages:
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        if not system.prefer_node(address, len(pages), 0):
            pytest.skip("this system does not allow choosing a node")
        assert f"{address:x} prefer:0" in Path("/proc/self/numa_maps").read_text()


def test_ranges_come_back_when_their_owners_die_and_join_again():
    class Owner:
        def __init__(self, nbytes):
            assert space.shortfall(nbytes) == 0
            self.ranges = space.lend(nbytes, self)

    space = Ranges()
    space.grow(3 * ALIGNMENT)
    first, second, third = (Owner(1) for _ in range(3))
    expected = first.ranges + third.ranges
    assert space.shortfall(1) == ALIGNMENT
    del third, first
    assert Owner(2 * ALIGNMENT).ranges == expected
    del second
    assert space.shortfall(4 * ALIGNMENT) == ALIGNMENT
    assert Owner(3 * ALIGNMENT).ranges == [(0, 3 * ALIGNMENT)]


@pytest.mark.parametrize(("total", "free", "budget"), [(32, 28, 24), (64, 60, 53.6), (32, 6, 3)])
def test_the_default_host_budget_leaves_a_reserve(total, free, budget, monkeypatch):
    monkeypatch.setattr(system, "total_bytes", lambda: total * GIB)
    monkeypatch.setattr(system, "available_bytes", lambda: free * GIB)
    assert system.pinnable_bytes() == pytest.approx(budget * GIB)
