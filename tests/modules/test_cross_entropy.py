"""``parallel_cross_entropy`` on one rank, against torch's."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from tests.offload.tiles import Tiny, check_tiles, tokens
from tests.support import DEVICE, assert_same, live_bytes, randn
from transformer_engine.pytorch import cross_entropy

WORDS = 37


def targets(*shape, words=WORDS, ignored=-100):
    target = torch.randint(words, shape, device=DEVICE)
    return target.masked_fill(torch.rand(shape, device=DEVICE) < 0.25, ignored)


def by_torch(logits, target, label_smoothing=0.0, reduce_loss=False, ignore_idx=-100):
    loss = F.cross_entropy(
        logits.double().flatten(0, 1),
        target.flatten().long(),
        ignore_index=ignore_idx,
        label_smoothing=label_smoothing,
        reduction="mean" if reduce_loss else "none",
    )
    return (loss if reduce_loss else loss.view(logits.shape[:2])).float()


def loss_and_gradient(function, logits, *arguments, **options):
    """Each token's loss has a weight of its own, as it does under a loss mask."""
    logits = logits.clone().requires_grad_()
    loss = function(logits, *arguments, **options)
    weights = torch.linspace(-1, 2, loss.numel(), device=DEVICE).view(loss.shape)
    return loss.detach(), *torch.autograd.grad(loss, logits, weights)


def check(logits, target, overwrite_input=False, **options):
    torch.testing.assert_close(
        loss_and_gradient(
            te.parallel_cross_entropy, logits, target, overwrite_input=overwrite_input, **options
        ),
        loss_and_gradient(by_torch, logits, target, **options),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("smoothing", [0.0, 0.2, 1.0])
@pytest.mark.parametrize("reduce_loss", [False, True])
@pytest.mark.parametrize("overwrite_input", [False, True])
def test_loss_and_gradient(dtype, smoothing, reduce_loss, overwrite_input):
    logits, target = 3 * randn(3, 5, WORDS, dtype=dtype), targets(3, 5)
    check(logits, target, overwrite_input, label_smoothing=smoothing, reduce_loss=reduce_loss)


@pytest.mark.parametrize("tokens_in_a_block", [0, 3, 5, 11])
@pytest.mark.parametrize("transposed", [False, True])
def test_blocks_cover_every_token(monkeypatch, tokens_in_a_block, transposed):
    monkeypatch.setattr(cross_entropy, "_SMALLEST_BLOCK", tokens_in_a_block * WORDS)
    logits = randn(5, 3, WORDS).transpose(0, 1) if transposed else randn(3, 5, WORDS)
    check(logits, targets(3, 5), overwrite_input=True, label_smoothing=0.1)


def test_other_forms_of_target():
    logits = randn(3, 5, WORDS)
    check(logits, targets(3, 5, ignored=4), ignore_idx=4, reduce_loss=True)
    check(logits, targets(15).int())
    check(logits, targets(5, 3).T)


def test_extreme_logits():
    check(1e5 + randn(3, 5, WORDS), targets(3, 5), label_smoothing=0.1)
    check(F.pad(randn(3, 5, WORDS), (0, 9), value=-torch.inf), targets(3, 5))


@pytest.mark.parametrize("shape", [(2, 3), (2, 0), (0, 3)])
def test_with_no_target_that_counts_the_mean_and_the_gradient_are_zero(shape):
    target = torch.full(shape, -100, device=DEVICE)
    logits = randn(*shape, WORDS)
    loss, grad = loss_and_gradient(te.parallel_cross_entropy, logits, target, reduce_loss=True)
    assert loss.item() == 0 and grad.shape == logits.shape and not grad.any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("reduce_loss", [False, True])
def test_the_logits_of_an_ignored_target_may_be_anything(value, reduce_loss):
    logits, target = randn(3, 5, WORDS), targets(3, 5)
    target[0] = -100
    spoiled = logits.masked_fill(target[..., None] == -100, value)
    options = {"label_smoothing": 0.1, "reduce_loss": reduce_loss}
    torch.testing.assert_close(
        loss_and_gradient(te.parallel_cross_entropy, spoiled, target, **options),
        loss_and_gradient(by_torch, logits, target, **options),
    )


def test_argmax_is_the_first_of_the_largest():
    logits, target = randn(3, 5, WORDS).round().clamp(max=1).requires_grad_(), targets(3, 5)
    loss, argmax = te.parallel_cross_entropy(logits, target, return_argmax=True)
    assert_same(argmax, logits.argmax(2))
    expected = by_torch(logits, target)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), logits) for x in (loss, expected)))


def test_autocast_and_compiling_change_nothing():
    logits, target = randn(3, 5, WORDS, dtype=torch.bfloat16), targets(3, 5)
    expected = loss_and_gradient(te.parallel_cross_entropy, logits, target, 0.1)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_same(loss_and_gradient(te.parallel_cross_entropy, logits, target, 0.1), expected)
    compiled = torch.compile(lambda *given: te.parallel_cross_entropy(*given), backend="eager")
    assert_same(loss_and_gradient(compiled, logits, target, 0.1), expected)


def test_by_default_the_logits_survive_any_number_of_backwards():
    logits = randn(3, 5, WORDS, grad=True)
    before = logits.detach().clone()
    loss = te.parallel_cross_entropy(logits, targets(3, 5), reduce_loss=True)
    assert_same(*(torch.autograd.grad(loss, logits, retain_graph=True) for _ in range(2)))
    assert_same(logits.detach(), before)


class TestOverwriting:
    @staticmethod
    def capped_loss(x, target):
        """tanh saves its result, which is the logits."""
        return te.parallel_cross_entropy(x.tanh(), target, overwrite_input=True)

    def test_a_second_backward_raises(self):
        logits = randn(3, 5, WORDS, grad=True)
        loss = te.parallel_cross_entropy(logits, targets(3, 5), overwrite_input=True).sum()
        loss.backward(retain_graph=True)
        with pytest.raises(RuntimeError, match="overwrite_input=False"):
            loss.backward()

    def test_another_reader_of_the_logits_raises(self):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss_and_gradient(self.capped_loss, randn(3, 5, WORDS), targets(3, 5))

    def test_it_is_not_done_where_that_reader_could_not_tell(self):
        x, target = randn(3, 5, WORDS), targets(3, 5)
        torch.testing.assert_close(
            loss_and_gradient(
                lambda x: checkpoint(self.capped_loss, x, target, use_reentrant=False), x
            ),
            loss_and_gradient(lambda x: by_torch(x.tanh(), target), x),
        )


class PeakBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.before, self.most = live_bytes(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.most = max(self.most, live_bytes() - self.before)
        return result


@pytest.mark.parametrize(("overwrite_input", "copies"), [(False, 1), (True, 0)])
def test_memory_is_a_block_and_at_most_the_gradient(overwrite_input, copies):
    target = targets(4, 256, words=8192)
    for _ in range(2):  # libraries allocate on their first use
        logits = randn(4, 256, 8192, dtype=torch.bfloat16, grad=True)
        with PeakBytes() as peak:
            loss = te.parallel_cross_entropy(logits, target, 0.1, overwrite_input=overwrite_input)
            (grad,) = torch.autograd.grad(loss.sum(), logits)
        is_in_place = grad.data_ptr() == logits.data_ptr()
        del loss, grad
    assert is_in_place == overwrite_input
    assert copies <= peak.most / logits.nbytes < copies + 0.2


@pytest.mark.parametrize("overwrite_input", [False, True])
def test_offloading_changes_no_bit(overwrite_input):
    def step(model):
        ids = tokens()
        loss = te.parallel_cross_entropy(
            model(ids), ids, 0.1, True, overwrite_input=overwrite_input
        )
        loss.backward()
        return loss.detach()

    check_tiles(step, Tiny(), steps=2)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("logits", "target", "options", "error", "message"),
    [
        ((6, 4), torch.zeros(6).long(), {}, ValueError, "batch, tokens, vocabulary"),
        ((2, 3, 4), torch.zeros(3, 2).long(), {}, ValueError, r"must be \[2, 3\]"),
        ((2, 3, 4), torch.zeros(2, 3), {}, TypeError, "int64"),
        ((2, 3, 4), torch.zeros(2, 3, device="meta").long(), {}, ValueError, "Move target"),
        ((2, 3, 4), torch.full((2, 3), 4), {}, ValueError, "from 0 to 3.*dist_process_group"),
        ((2, 3, 4), torch.full((2, 3), -1), {}, ValueError, "ignore_idx"),
        ((2, 3, 4), torch.zeros(2, 3).long(), {"label_smoothing": 2}, ValueError, "smoothing"),
    ],
)
def test_mistakes_are_named(logits, target, options, error, message):
    with pytest.raises(error, match=message):
        te.parallel_cross_entropy(randn(*logits), target, **options)


def test_a_second_derivative_is_refused():
    logits = randn(3, 5, WORDS, grad=True)
    loss = te.parallel_cross_entropy(logits, targets(3, 5)).sum()
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(loss, logits, create_graph=True)
