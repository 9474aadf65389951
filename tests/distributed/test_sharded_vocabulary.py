"""``parallel_cross_entropy`` on two ranks equals torch's on the whole vocabulary."""

import itertools

import torch
import torch.distributed as dist

import transformer_engine.pytorch as te
from tests import ranks
from tests.modules.test_cross_entropy import by_torch, loss_and_gradient, targets
from tests.support import assert_same, randn

WORDS = 24


def shard(whole):
    return whole.chunk(2, dim=2)[dist.get_rank()].contiguous()


def check(whole, target, overwrite_input=False, **options):
    loss, grad = loss_and_gradient(by_torch, whole, target, **options)
    options |= {"dist_process_group": dist.group.WORLD, "overwrite_input": overwrite_input}
    actual = loss_and_gradient(te.parallel_cross_entropy, shard(whole), target, **options)
    torch.testing.assert_close(actual, (loss, shard(grad)))


def every_option():
    choices = (torch.float32, torch.bfloat16), (0.0, 0.2), (False, True), (False, True)
    for dtype, smoothing, reduces, overwrites in itertools.product(*choices):
        whole, target = 3 * randn(4, 9, WORDS, dtype=dtype), targets(4, 9, words=WORDS)
        check(whole, target, overwrites, label_smoothing=smoothing, reduce_loss=reduces)


def shards_far_apart():
    whole = randn(4, 9, WORDS)
    whole[..., WORDS // 2 :] += 300
    check(whole, targets(4, 9, words=WORDS, ignored=13), label_smoothing=0.1, ignore_idx=13)
    whole[..., WORDS // 2 :] = -torch.inf
    check(whole, targets(4, 9, words=WORDS // 2))


def no_target_counts():
    for tokens in (9, 0):
        logits = shard(randn(4, tokens, WORDS))
        target = torch.full((4, tokens), -100, device=logits.device)
        found = loss_and_gradient(
            te.parallel_cross_entropy, logits, target, 0.1, True, dist.group.WORLD
        )
        assert_same(found, (logits.new_zeros(()), torch.zeros_like(logits)))


def argmax():
    whole = randn(8, 9, WORDS).round()  # with ties, inside a shard and across them
    _, found = te.parallel_cross_entropy(
        shard(whole), targets(8, 9, words=WORDS), 0.0, False, dist.group.WORLD, return_argmax=True
    )
    assert_same(found, whole.argmax(2))
    assert (found >= WORDS // 2).any()


def no_group_means_a_whole_vocabulary():
    logits, target = randn(4, 9, WORDS) * (1 + dist.get_rank()), targets(4, 9, words=WORDS)
    torch.testing.assert_close(te.parallel_cross_entropy(logits, target), by_torch(logits, target))


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        every_option,
        shards_far_apart,
        no_target_counts,
        argmax,
        no_group_means_a_whole_vocabulary,
    )
}
test_scenario = ranks.scenario_test(__name__, SCENARIOS)


if __name__ == "__main__":
    ranks.serve(SCENARIOS)
