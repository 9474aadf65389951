"""Runs examples/qlora_sft.py, with SFTTrainer at its defaults, on too small a device."""

import pytest
import torch

from tests.clients.test_two_models import leave_only, trl  # noqa: F401
from tests.offload.quantised import import_bitsandbytes
from tests.support import MIB

pytestmark = [pytest.mark.stock, pytest.mark.simulated, pytest.mark.filterwarnings("ignore")]


def test_the_example_gives_the_untouched_losses():
    import_bitsandbytes()
    from examples import qlora_sft

    expected = qlora_sft.train(2, offload=False)
    leave_only(64 * MIB)
    assert qlora_sft.train(2) == expected and expected[0] != expected[1]
    leave_only(64 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        qlora_sft.train(2, offload=False)
