"""``FusedSGD`` against torch's SGD."""

import copy

import pytest
import torch

from tests.optimizers.test_fused_adam import run, weights
from tests.support import assert_same
from transformer_engine.pytorch.optimizers import FusedSGD


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": 0.9, "dampening": 0.2}, {"momentum": 0.5, "nesterov": True}],
    ids=str,
)
def test_it_takes_torchs_steps_and_loads_its_state(dtype, options):
    options = options | {"lr": 0.1, "weight_decay": 0.01}
    ours, torchs = FusedSGD(weights(dtype), **options), torch.optim.SGD(weights(dtype), **options)
    assert_same(run(ours, range(3)), params := run(torchs, range(3)))
    loaded = FusedSGD(copy.deepcopy(params), lr=1.0)
    loaded.load_state_dict(copy.deepcopy(torchs.state_dict()))
    assert_same(run(loaded, [3]), run(torchs, [3]))


def test_the_decay_may_bypass_the_momentum():
    param = torch.nn.Parameter(torch.tensor(2.0))
    optimizer = FusedSGD([param], 0.5, 0.5, weight_decay=0.25, wd_after_momentum=True)
    for expected in (2 - 0.5 * (1 + 0.5), 1.25 - 0.5 * (1.5 + 0.3125)):
        param.grad = torch.tensor(1.0)
        optimizer.step()
        assert param.item() == expected


def test_set_grad_none_is_the_default_of_zero_grad():
    optimizer = FusedSGD(weights(), 0.1, set_grad_none=False)
    params = run(optimizer, [0])
    optimizer.zero_grad()
    assert not params[0].grad.any()
    with pytest.raises(ValueError, match="set_grad_none"):
        optimizer.zero_grad(set_to_none=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "needs lr"), ({"lr": -1}, "lr must"), ({"lr": 1, "nesterov": True}, "momentum")],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        FusedSGD(weights(), **options)
