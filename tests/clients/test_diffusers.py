"""Runs examples/diffusers_lora.py on a device that is too small for it."""

import dataclasses

import pytest
import torch

from tests.offload.stock import start_measuring
from tests.support import simcuda


@pytest.fixture
def example():
    pytest.importorskip("diffusers")
    from examples import diffusers_lora

    return diffusers_lora


@pytest.mark.simulated
def test_it_gives_the_untouched_losses_in_less_memory_than_its_weights(example):
    expected = example.train(offload=False)
    weights = sum(p.nbytes for model in example.load_models() for p in model.parameters())
    start_measuring()
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + weights
    simcuda.configure(dataclasses.replace(simcuda.PROFILES["h100"], memory_bytes=room))
    assert example.train() == expected
    start_measuring()
    with pytest.raises(torch.OutOfMemoryError):
        example.train(offload=False)


@pytest.mark.cpu
def test_it_gives_the_untouched_losses_on_the_cpu(example):
    assert example.train(2) == example.train(2, offload=False)
