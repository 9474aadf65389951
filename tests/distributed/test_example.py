import pytest

from tests import ranks
from tests.support import ROOT


@pytest.mark.long
def test_fsdp2_with_tensor_parallelism_on_four_ranks():
    output = ranks.torchrun(4, ROOT / "examples/fsdp2_tensor_parallel.py")
    assert "layernorm_mlp.fc1_out" in output and " 0 B freed" not in output
