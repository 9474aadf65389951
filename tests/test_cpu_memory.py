"""The counter behind every assertion about memory on the CPU."""

import gc

import pytest
import torch

from tests.cpu_memory import heap_bytes
from tests.support import MIB, live_bytes

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def no_garbage():
    gc.collect()


def test_it_follows_a_storage_to_the_byte():
    before = live_bytes()
    x = torch.empty(1001, dtype=torch.uint8)
    assert live_bytes() - before == 1001 and x.data_ptr() % 64 == 0
    for size in (MIB, 0, 7):
        x.untyped_storage().resize_(size)
        assert live_bytes() - before == size
    del x
    assert live_bytes() == before


def test_it_sees_what_only_autograd_holds():
    x = torch.ones(1000, requires_grad=True)
    before = live_bytes()
    loss = x.exp().sum()
    assert live_bytes() - before == x.nbytes + loss.nbytes


def test_only_the_heap_counts_the_memory_of_python():
    tensors, heap = live_bytes(), heap_bytes()
    block = bytearray(8 * MIB)
    assert live_bytes() == tensors and heap_bytes() - heap > len(block) / 2
