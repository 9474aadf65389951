"""A disk that is slow, full, cut short or shared."""

import copy
import ctypes
import errno
import fcntl
import itertools
import mmap
import os
import signal
import subprocess
import threading
import warnings
from pathlib import Path

import pytest
import torch

import transformer_engine.pytorch as te
from tests.offload.state import Deep, check_state, train
from tests.support import (
    DEVICE,
    Offloaded,
    check_offloading,
    check_program,
    environment,
    loss_of,
    python_command,
    randn,
    run_python,
    stack,
    write_script,
)
from transformer_engine.cli.main import main
from transformer_engine.common import system
from transformer_engine.pytorch.offload.stores import files

TO_DISK = {"num_layers": 3, "host_budget": 0}


def one_step(runner):
    loss_of(runner(randn())).backward()


def open_spill_file(directory):
    links = [Path("/proc/self/fd", name) for name in os.listdir("/proc/self/fd")]
    return next(
        link for link in links if link.exists() and os.readlink(link).startswith(str(directory))
    )


def test_short_reads_and_writes(monkeypatch):
    pwrite, preadv = os.pwrite, os.preadv
    monkeypatch.setattr(os, "pwrite", lambda fd, data, at: pwrite(fd, data[:30001], at))
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, at: preadv(fd, [buffers[0][:20001]], at))
    check_offloading(stack(), randn(), **TO_DISK)


def test_writes_that_are_held_back_keep_their_source_and_range(monkeypatch):
    go, pwrite = threading.Event(), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *arguments: go.wait(30) and pwrite(*arguments))

    def program(runner):
        go.clear()
        runner(randn(), runner.layers[:1])  # dropped while its writes wait
        pending = loss_of(runner(randn(), runner.layers[:2]))
        pending.backward()  # needs none of them
        threading.Timer(0.1, go.set).start()
        one_step(runner)

    check_program(program, num_layers=2, host_budget=0)


@pytest.mark.parametrize("failure", ["ENOSPC", "no progress", "no file"])
@pytest.mark.parametrize(
    "options",
    [TO_DISK, {"activation_budget": "40%", "host_budget": 0, "recompute": False}],
    ids=str,
)
def test_a_full_disk_keeps_tensors_in_memory_with_one_warning(
    failure, options, monkeypatch, tmp_path
):
    def full(*arguments):
        if failure == "no progress":
            return 0
        raise OSError(errno.ENOSPC, "No space left on device", str(tmp_path))

    model, x = stack(), randn()
    expected = torch.autograd.grad(loss_of(model(x)), list(model.parameters()))
    runner = Offloaded(model, offload_dir=tmp_path, **options)
    monkeypatch.setattr(
        *((files.SpillFile, "__init__") if failure == "no file" else (os, "pwrite")), full
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            grads = torch.autograd.grad(loss_of(runner(x)), list(model.parameters()))
            assert all(map(torch.equal, grads, expected))
    about_the_disk = [
        str(warning.message) for warning in caught if "stay in memory" in str(warning.message)
    ]
    assert len(about_the_disk) == 1 and str(tmp_path) in about_the_disk[0]
    assert runner.report()["freed_bytes"] == 0


def test_a_file_size_limit_below_one_layer(tmp_path):
    script = write_script(
        tmp_path,
        """
        import pytest, resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
        with pytest.warns(UserWarning, match="KiB to the offload file in .*File too large"):
            check_program(lambda run: loss_of(run(randn())).backward(), num_layers=3, host_budget=0)
        """,
    )
    run_python(script)


@pytest.mark.parametrize("written_past", [False, True])
def test_a_truncated_file_gives_an_error_and_never_zeros(written_past, tmp_path):
    runner = Offloaded(stack(), offload_dir=tmp_path, **TO_DISK)
    loss = loss_of(runner(randn()))
    os.truncate(open_spill_file(tmp_path), 1000)
    if written_past:
        with pytest.warns(UserWarning, match="truncated"):
            runner(randn())
    with pytest.raises(OSError, match=f"KiB back from the offload file in {tmp_path}"):
        loss.backward()


def test_a_read_past_the_end_is_an_error(tmp_path):
    with pytest.raises(OSError, match="ended early"):
        files.SpillFile(tmp_path).read(memoryview(system.own_pages(4096)), 0, 8)


def test_processes_share_a_directory_and_leave_no_file_even_when_killed(tmp_path):
    (directory := tmp_path / "with spaces").mkdir()
    script = write_script(
        tmp_path,
        """
        y = Offloaded(stack(), num_layers=3, host_budget=0, offload_dir=sys.argv[1])(randn())
        print("mid-step", flush=True)
        sys.stdin.read()
        """,
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment()}
    with subprocess.Popen([*python_command(), script, directory], **pipes) as other:
        assert other.stdout.readline() == b"mid-step\n"
        check_offloading(stack(), randn(), offload_dir=str(directory), **TO_DISK)
        other.send_signal(signal.SIGKILL)
    assert list(directory.iterdir()) == []


def test_a_directory_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    runner = Offloaded(stack(), offload_dir="~", **TO_DISK)
    one_step(runner)
    assert open_spill_file(tmp_path)


@pytest.mark.anywhere
def test_a_directory_that_cannot_be_written_is_refused_up_front():
    with pytest.raises(OSError, match="offload_dir='/proc'"):
        te.get_cpu_offload_context(True, offload_dir="/proc")


@pytest.mark.skipif(not system.is_in_memory(Path("/dev/shm")), reason="needs a tmpfs")
def test_a_tmpfs_gets_one_warning():
    with pytest.warns(UserWarning, match="still takes up memory") as caught:
        one_step(Offloaded(stack(), offload_dir="/dev/shm", **TO_DISK))
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("host_budget", [None, 0])
def test_data_loader_workers_may_be_forked_mid_step(host_budget):
    def program(runner):
        loss = loss_of(runner(randn()))
        loader = torch.utils.data.DataLoader(
            range(4), num_workers=1, multiprocessing_context="fork", timeout=60
        )
        assert sum(loader).item() == 6
        loss.backward()

    check_program(program, num_layers=3, host_budget=host_budget)


@pytest.mark.cpu
def test_a_forked_child_neither_hangs_nor_touches_its_parents_file(monkeypatch):
    def program(runner):
        loss, other = (loss_of(runner(randn())) for _ in range(2))
        with monkeypatch.context() as child:
            child.setattr(os, "getpid", lambda: -1)
            if runner.report()["disk_bytes"]:
                with pytest.raises(OSError, match="forked"):
                    torch.autograd.grad(other, runner.layers[0].norm.weight)
            del other
            one_step(runner)
        loss.backward()

    check_program(program, **TO_DISK)


# Past the page cache


def refuse_the_flag(monkeypatch):
    def refuse(file, command, flags=0):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(files.fcntl, "fcntl", refuse)


def refuse_each_call(monkeypatch):
    def refusing(call):
        def refuse(file, *arguments):
            if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT:
                raise OSError(errno.EINVAL, "Invalid argument")
            return call(file, *arguments)

        return refuse

    for name in ("pwrite", "preadv"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))


FILE_SYSTEMS = [lambda _: None, refuse_the_flag, refuse_each_call]


@pytest.mark.parametrize("file_system", FILE_SYSTEMS)
def test_nothing_is_left_in_the_page_cache(file_system, monkeypatch, tmp_path):
    if system.is_in_memory(tmp_path):
        pytest.skip("a tmpfs is all cache")
    file_system(monkeypatch)
    check_offloading(stack(), randn(), offload_dir=tmp_path, **TO_DISK)
    runner = Offloaded(stack(), offload_dir=tmp_path, **TO_DISK)
    one_step(runner)
    with open_spill_file(tmp_path).open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        pages, flags = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), bytes(size // 4096)
    start = ctypes.byref(ctypes.c_char.from_buffer(pages))
    assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(size), flags) == 0
    assert size > 2**20 and sum(flags) < len(flags) / 4


@pytest.mark.parametrize("file_system", FILE_SYSTEMS[1:])
def test_a_write_that_fails_only_when_it_is_synced_is_not_missed(file_system, monkeypatch):
    pwrite = os.pwrite

    def lose(file):
        pwrite(file, bytes(os.fstat(file).st_size), 0)
        raise OSError(errno.ENOSPC, "No space left on device")

    file_system(monkeypatch)
    monkeypatch.setattr(os, "fdatasync", lose)
    model, x = stack(), randn()
    expected = torch.autograd.grad(loss_of(model(x)), list(model.parameters()))
    with pytest.warns(UserWarning, match="stay in memory"):
        found = torch.autograd.grad(
            loss_of(Offloaded(model, **TO_DISK)(x)), list(model.parameters())
        )
    assert all(map(torch.equal, found, expected))


def test_several_requests_are_in_flight_at_once(monkeypatch):
    together, preadv = threading.Barrier(4, timeout=30), os.preadv
    waits = iter(range(4))

    def read(*arguments):
        if next(waits, None) is not None:
            together.wait()
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", read)
    check_offloading(stack(), randn(), **TO_DISK)
    assert next(waits, None) is None


# Failures in the middle of training


def tear_a_write(monkeypatch, after):
    """One write lands only in part, and the call for its rest fails. The drive then recovers."""
    calls, pwrite, torn = itertools.count(), os.pwrite, {}

    def write(file, data, offset):
        if torn.pop((file, offset), False):
            raise OSError(errno.EIO, "Input/output error")
        if len(data) > 4096 and next(calls) == after:
            torn[file, offset + 4096] = True
            data = data[:4096]
        return pwrite(file, data, offset)

    monkeypatch.setattr(os, "pwrite", write)


def lose_a_cached_write(monkeypatch, after):
    """Direct writes are refused from then on. A cached one is lost, which only a sync tells."""
    calls, cached, lost = itertools.count(), itertools.count(), set()
    pwrite, fdatasync = os.pwrite, os.fdatasync

    def write(file, data, offset):
        if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_DIRECT:
            if next(calls) >= after:
                raise OSError(errno.EINVAL, "Invalid argument")
        elif next(cached) == 16:  # by when each worker has heard of the refusal
            lost.add(file)
            return len(data)
        return pwrite(file, data, offset)

    def sync(file):
        if file in lost:
            lost.remove(file)
            raise OSError(errno.EIO, "Input/output error")
        fdatasync(file)

    monkeypatch.setattr(os, "pwrite", write)
    monkeypatch.setattr(os, "fdatasync", sync)


@pytest.mark.parametrize("after", [0, 20])
@pytest.mark.parametrize("failure", [tear_a_write, lose_a_cached_write])
def test_a_write_that_fails_over_the_last_steps_values_loses_nothing(failure, after, monkeypatch):
    def program(model):
        optimizer = torch.optim.AdamW(model.parameters())
        train(model, optimizer, steps=1)
        with monkeypatch.context() as patch:
            failure(patch, after)
            return train(model, optimizer)

    with pytest.warns(UserWarning, match="Input/output error"):
        check_state(program, Deep(depth=3), host_budget=0)


# The doctor


@pytest.mark.anywhere
def test_the_doctor_writes_as_the_engine_does_and_tells_of_a_full_disk(
    monkeypatch, tmp_path, capsys
):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files.SpillFile, "write", full)
    assert main(["doctor", "--offload-dir", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"cannot write 128.0 MiB to {tmp_path}" in line


# Nothing to write


@pytest.mark.parametrize("host_budget", [None, 0])
def test_a_copy_of_state_that_was_emptied_needs_no_place(host_budget):
    def program(model):
        optimizer = torch.optim.AdamW(model.parameters())
        train(model, optimizer, steps=1)
        moment = optimizer.state.pop(model.weight())["exp_avg"]
        moment.data = torch.empty(0, device=DEVICE)
        empty = copy.deepcopy(moment)
        return train(model, optimizer, steps=1), empty

    check_state(program, Deep(depth=3), host_budget=host_budget)
