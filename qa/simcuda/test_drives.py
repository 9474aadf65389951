"""The drive, the clocks of a pool's threads, and a link that both directions share."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import simcuda
import torch

H100, SIZE = simcuda.PROFILES["h100"], 2**24
SLOW = simcuda.Drive(SIZE, SIZE / 4)  # a second to read, and four to write


@pytest.fixture(autouse=True)
def fresh_device():
    torch.cuda.synchronize()
    yield
    simcuda.configure(H100, compute=True)


@pytest.fixture
def file(tmp_path):
    with (tmp_path / "file").open("w+b") as file:
        yield file.fileno()


@pytest.mark.parametrize("compute", [True, False])
def test_reads_and_writes_take_their_time_and_are_counted(file, compute):
    simcuda.configure(compute=compute)
    start, back = simcuda.now(), bytearray(SIZE)
    with simcuda.disk(SLOW) as traffic, simcuda.trace() as spans:
        assert os.pwrite(file, b"x" * SIZE, 0) == os.preadv(file, [back], 0) == SIZE
    assert (traffic.read, traffic.written, back[-1]) == (SIZE, SIZE, ord("x") * compute)
    assert simcuda.now() - start == pytest.approx(5)
    assert [(span.engine, span.name) for span in spans] == [("disk", "write"), ("disk", "read")]


def test_jobs_share_the_drive_and_hold_up_only_whoever_asks_for_their_result(file):
    start = simcuda.now()
    with simcuda.disk(SLOW), ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(os.pwrite, file, bytes(SIZE), 0) for _ in range(3)]
    assert simcuda.now() == start
    for number, job in enumerate(jobs, 1):
        job.result()
        assert simcuda.now() - start == pytest.approx(4 * number)


def test_a_jobs_wait_for_the_device_leaves_the_hosts_clock_alone():
    torch.cuda._sleep(1.7e9)
    start = simcuda.now()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(torch.cuda.current_stream().record_event().synchronize)
    assert simcuda.now() == start
    job.result()
    assert simcuda.now() - start == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize(("share", "slowdown"), [(1, 1), (0.75, 4 / 3), (0.5, 2)])
def test_a_link_may_slow_while_both_directions_are_busy(share, slowdown):
    def seconds(*pairs):
        torch.cuda.synchronize()
        start = simcuda.now()
        for target, source in pairs:
            with torch.cuda.stream(torch.cuda.Stream()):
                target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        return simcuda.now() - start

    simcuda.configure(replace(H100, duplex_share=share, link_bytes_per_second=1e6))
    up, down = ((torch.zeros(2**18, device="cuda"), torch.zeros(2**18).pin_memory()) for _ in "ab")
    assert seconds(up) == pytest.approx(2**20 / 1e6, rel=0.01)
    assert seconds(up, down[::-1]) == pytest.approx(slowdown * seconds(up), rel=0.01)
