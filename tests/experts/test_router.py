"""The router's functions, against choosing one token's experts at a time in float64."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, assert_same, randn
from transformer_engine.pytorch import router

TOKENS, EXPERTS = 9, 12
SCORES = {
    "softmax": lambda x: x.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda x: F.softplus(x).sqrt(),
}


def route(logits, topk=4, function="sigmoid", pre=False, groups=(None, None), scale=None, **more):
    bias = more.pop("bias", None)
    return router.fused_topk_with_score_function(
        logits, topk, pre, *groups, scale, function, bias, **more
    )


def one_token(logits, topk, function, pre, groups, bias):
    scores = logits if function == "softmax" and not pre else SCORES[function](logits)
    merit = (scores if bias is None else scores + bias).tolist()
    allowed = sorted(range(EXPERTS), key=lambda expert: -merit[expert])
    if groups[1] not in (None, -1):
        size = EXPERTS // groups[0]
        members = [[e for e in allowed if e // size == group] for group in range(groups[0])]
        members.sort(key=lambda each: -sum(merit[e] for e in each[: topk // groups[1]]))
        allowed = [e for e in allowed if any(e in each for each in members[: groups[1]])]
    mask = torch.tensor([expert in allowed[:topk] for expert in range(EXPERTS)])
    if function == "softmax":
        return scores * mask if pre else scores.where(mask, -torch.inf).softmax(0)
    return scores * mask / ((scores * mask).sum() if topk > 1 else 1)


def assert_follows(ours, by_hand, x):
    exact = x.detach().cpu().double().requires_grad_()
    found, expected = ours(x), by_hand(exact)
    weights = torch.randn(expected.shape).to(found.dtype)
    found.backward(weights.to(DEVICE))
    expected.backward(weights.double())
    torch.testing.assert_close(found.cpu(), expected.to(found.dtype))
    torch.testing.assert_close(x.grad.cpu(), exact.grad.to(x.dtype))


@pytest.mark.parametrize(("topk", "groups"), [(1, (None, None)), (3, (-1, -1)), (4, (3, 2))])
@pytest.mark.parametrize(
    ("function", "pre", "is_biased"),
    [
        ("softmax", False, False),
        ("softmax", True, False),
        ("sigmoid", False, False),
        ("sigmoid", True, True),
        ("sqrtsoftplus", False, True),
    ],
)
def test_probabilities_and_their_gradients(function, pre, is_biased, topk, groups):
    bias = randn(EXPERTS) if is_biased else None

    def ours(x):
        probs, mask = route(x, topk, function, pre, groups, 2.5, bias=bias)
        assert_same(mask, probs != 0)
        return probs

    def by_hand(x):
        on_host = None if bias is None else bias.cpu()
        return 2.5 * torch.stack([one_token(t, topk, function, pre, groups, on_host) for t in x])

    assert_follows(ours, by_hand, randn(TOKENS, EXPERTS, grad=True))


def test_sixteen_bit_logits_are_scored_in_float32():
    """In bfloat16 all of these sigmoids are 1."""
    logits = torch.tensor([[8.0, 10.0, 7.0, 9.0]], device=DEVICE).bfloat16()
    probs, mask = route(logits, 2)
    assert probs.dtype == torch.bfloat16 and mask.tolist() == [[False, True, False, True]]
    mask, scores = router.fused_compute_score_for_moe_aux_loss(logits, 2, "sigmoid")
    assert scores.dtype == torch.float32 and mask.tolist() == [[False, True, False, True]]


@pytest.mark.parametrize("function", SCORES)
def test_the_balancing_loss(function):
    def ours(x):
        mask, scores = router.fused_compute_score_for_moe_aux_loss(x, 3, function)
        losses = [
            router.fused_moe_aux_loss(scores, mask.sum(0), tokens, EXPERTS, 3, 0.1)
            for tokens in (TOKENS, torch.tensor(TOKENS, device=DEVICE))
        ]
        return torch.stack(losses)

    def by_hand(x):
        shares = x.topk(3).indices.flatten().bincount(minlength=EXPERTS) / (3 * TOKENS)
        scores = F.normalize(SCORES[function](x), p=1)
        return (0.1 * EXPERTS * (shares * scores.mean(0)).sum()).expand(2)

    assert_follows(ours, by_hand, randn(TOKENS, EXPERTS, grad=True))


@pytest.mark.parametrize("function", SCORES)
@pytest.mark.parametrize("tokens", [0, 2])
def test_masked_experts_and_empty_batches_give_no_nan(function, tokens):
    logits = randn(tokens, EXPERTS)
    logits[:, 0], logits[:, 1] = -torch.inf, -1e4
    probs, _ = route(logits.requires_grad_(), 4, function, groups=(3, 2))
    mask, scores = router.fused_compute_score_for_moe_aux_loss(logits, 4, function)
    loss = router.fused_moe_aux_loss(scores, mask.sum(0), tokens, EXPERTS, 4, 1.0)
    (loss + probs.square().sum()).backward()
    assert loss.isfinite() and logits.grad.isfinite().all() and not logits.grad[:, :2].any()


def test_the_map_as_bits_or_as_numbers_and_with_more_dimensions():
    logits = randn(3, 3, EXPERTS)
    probs, mask = route(logits)
    assert_same(probs.flatten(0, 1), route(logits.flatten(0, 1))[0])
    _, packed = route(logits, routing_map_format="bitmap_u8")
    bits = torch.stack([packed[..., e // 8] >> e % 8 & 1 for e in range(EXPERTS)], -1)
    assert packed.shape == (3, 3, 2) and packed.dtype == torch.uint8
    assert_same(bits.bool(), mask)
    bitmap = router.RoutingMapFormat.BITMAP_U8
    assert_same(
        router.fused_compute_score_for_moe_aux_loss(logits, 4, "sigmoid", bitmap)[0], packed
    )
    numbers = torch.empty(3, 3, 4, dtype=torch.int16, device=DEVICE)
    assert route(logits, topk_indices=numbers)[1] is numbers
    assert_same(torch.zeros_like(mask).scatter(2, numbers.long(), True), mask)


def test_quantile_balancing_counts_the_bias_that_would_tie_with_the_best_loser():
    scores = torch.tensor([[0.9, 0.5, 0.2], [0.1, 0.3, 0.95]], device=DEVICE)
    bias, bounds = scores.new_tensor([0.0, 0.05, 0.0]), scores.new_tensor([-0.4, 0.4])
    histogram = torch.ones(3, 4, dtype=torch.int32, device=DEVICE)
    found = route(scores.logit(), 1, bias=bias, qb_histogram=histogram, qb_bin_bounds=bounds)
    assert_same(found, route(scores.logit(), 1, bias=bias))
    # The first token's biases are -0.35, 0.05 and 0.35, and the second's 0.25, 0.05 and -0.6.
    assert (histogram - 1).tolist() == [[1, 0, 0, 1], [0, 0, 2, 0], [1, 0, 0, 1]]


def test_bad_arguments_are_explained():
    x, bias = randn(TOKENS, EXPERTS), randn(EXPERTS)
    counts = torch.zeros(EXPERTS, 4, dtype=torch.int32, device=DEVICE)
    misuses = {
        "floating-point": lambda: route(x.long()),
        "from 1 to the 12": lambda: route(x, 13),
        "score_function must": lambda: route(x, function="tanh"),
        "goes with 'sigmoid'": lambda: route(x, function="softmax", bias=bias),
        "multiple of num_groups": lambda: route(x, groups=(5, 2)),
        "must hold topk": lambda: route(x, groups=(6, 1)),
        "routing_map_format must": lambda: route(x, routing_map_format="bits"),
        r"topk_indices must be \[9, 4\]": lambda: route(x, topk_indices=counts),
        "cannot number": lambda: route(x, topk_indices=x[:, :4]),
        "Quantile balancing takes": lambda: route(x, qb_histogram=counts),
        "together with qb_bin_bounds": lambda: route(x, bias=bias, qb_histogram=counts),
        "must be int32": lambda: route(x, bias=bias, qb_histogram=x, qb_bin_bounds=bias[:2]),
        "tokens_per_expert": lambda: router.fused_moe_aux_loss(x, bias[:3], 9, 12, 1, 1.0),
    }
    for message, misuse in misuses.items():
        with pytest.raises((ValueError, TypeError), match=message):
            misuse()
