"""Each way of computing attention gives the same bits under a budget, and can be replayed."""

import pytest
import torch
from torch import nn

from tests.modules.test_attention import cumulative
from tests.offload.tiles import check_tiles
from tests.support import (
    DEVICE,
    Hooked,
    check_offloading,
    gpt_layer,
    loss_of,
    randn,
    recomputed,
    stack,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*writes its scores to memory")
WIDTH, LENGTH = 64, 600
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32


def packed(**more):
    return {"cu_seqlens_q": cumulative([500, 40, 40, 600]), "max_seqlen_q": 600} | more


FORMS = {
    "window": ({"window_size": (50, 0), "attention_dropout": 0.1}, dict),
    "padded": ({}, lambda: {"cu_seqlens_q": cumulative([600, 77])}),
    "packed": ({"attn_input_format": "thd"}, packed),
    "packed with gaps and sinks": (
        {"attn_input_format": "thd", "softmax_type": "learnable"},
        lambda: packed(cu_seqlens_q_padded=cumulative([510, 40, 50, 600])),
    ),
    "alibi": ({}, lambda: {"core_attention_bias_type": "alibi"}),
    "softcap": ({"softcap": 5.0, "attention_dropout": 0.1}, dict),
}


class Layer(nn.Module):
    def __init__(self, options, call):
        super().__init__()
        options = {"attn_input_format": "bshd", "num_gqa_groups": 2} | options
        self.layer = gpt_layer(WIDTH, params_dtype=DTYPE, **options)
        self.call = call

    def forward(self, x):
        is_packed = self.layer.attn_input_format == "thd"
        return self.layer(x.flatten(0, 1) if is_packed else x, **self.call()).view(x.shape)


class WithLargestScores(Layer):
    """Its attention is scaled by its largest scores, so those count in every result."""

    def __init__(self):
        super().__init__({}, dict)
        core = self.layer.self_attention.core_attention
        core.return_max_logit = True
        core.register_forward_hook(lambda _, __, results: results[0] * results[1].mean())


@pytest.mark.long
def test_the_largest_scores_are_the_same_under_a_budget_and_in_tiles(slow_link):
    x = randn(2, LENGTH, WIDTH, dtype=DTYPE)
    check_offloading(stack(WithLargestScores, 2), x, via=Hooked, activation_budget=0, steps=2)
    check_tiles(lambda model: loss_of(model(x)).backward(), stack(WithLargestScores, 2))


@pytest.mark.long
@pytest.mark.parametrize("form", FORMS)
def test_a_budget_replays_it_with_the_same_bits(form, slow_link):
    model, x = stack(lambda: Layer(*FORMS[form]), 2), randn(2, LENGTH, WIDTH, dtype=DTYPE)
    report = check_offloading(model, x, via=Hooked, activation_budget=0, steps=2)
    assert not [warning for warning in report["warnings"] if "least budget" not in warning]
    if form in ("window", "alibi", "softcap"):  # flash attention leaves gaps unwritten
        assert any("core" in name or "proj" in name for name in recomputed(report))


@pytest.mark.long
@pytest.mark.parametrize("form", FORMS)
def test_tiles_around_it_change_no_bit(form):
    x = randn(2, LENGTH, WIDTH, dtype=DTYPE)

    def program(model):
        loss_of(model(x)).backward()

    check_tiles(program, stack(lambda: Layer(*FORMS[form]), 2))
