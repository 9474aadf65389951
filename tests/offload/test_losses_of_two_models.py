"""Losses that compare two models' logits run in tiles, and the report tells of any lost bit."""

import contextlib
import copy
import functools
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import transformer_engine.pytorch as te
from tests.offload.stock import local_gradients, peak_bytes, start_measuring
from tests.offload.test_deferred_logits import Adapted, Doubled, picked
from tests.offload.tiles import BATCH, WORDS, Tiny, cross_entropy, most_rows, tight, tokens
from tests.support import DEVICE, MIB, Block, _side_stream, assert_same, gradients, on_side_stream
from transformer_engine.pytorch.offload.tiling import totals

pytestmark = pytest.mark.filterwarnings("ignore:reduction", "ignore:Results may differ")
ALL_ROWS = BATCH[0] * BATCH[1]


def kl(student, teacher, reduction="batchmean"):
    guess, target = F.log_softmax(student / 2, -1), F.softmax(teacher / 2, -1)
    return F.kl_div(guess, target, reduction=reduction) * 0.7


def terms(student, teacher):
    p = teacher.softmax(-1)
    return p * (p.log() - student.log_softmax(-1))


def soft_labels(student, teacher, **options):
    return F.cross_entropy(student.flatten(0, 1), teacher.softmax(-1).flatten(0, 1), **options)


def jensen_shannon(student, teacher, mix):
    p, q = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    middle = mix(p + math.log(0.3), q + torch.tensor(0.7, device=DEVICE).log())
    apart = functools.partial(F.kl_div, middle, reduction="none", log_target=True)
    return 0.3 * apart(p) + 0.7 * apart(q)


def stacked(p, q):
    return torch.logsumexp(torch.stack([p, q]), dim=0)


def top_k(student, teacher, ids):
    values, words = teacher.topk(8)
    return -(values.softmax(-1) * student.log_softmax(-1).gather(-1, words)).sum(-1).mean()


def preference(student, teacher, ids):
    """As DPO is written by hand, with a loop over the sequences."""

    def scores(logits):
        rows = zip(logits[:, :-1], ids[:, 1:])
        return torch.stack([picked(row.log_softmax(-1), labels) for row, labels in rows]).sum(1)

    chosen, rejected = scores(student) - scores(teacher)
    return -F.logsigmoid(0.1 * (chosen - rejected))


def in_place(student, teacher, ids):
    difference = student[:, 1:].log_softmax(-1).neg()
    difference *= teacher[:, :-1].softmax(-1)
    return difference.sum(-1).mean()


def selected(logits, ids):
    """As DistilBERT was trained."""
    return torch.masked_select(logits, (ids > 99)[..., None].expand_as(logits))


BY_ROWS = {
    "kl_div": lambda s, t, ids: kl(s, t, "none").sum(-1).mean(),
    "by hand": lambda s, t, ids: terms(s, t).sum(-1).mean(),
    "reversed": lambda s, t, ids: terms(t, s).sum(-1).mean(),
    "soft labels": lambda s, t, ids: soft_labels(s, t, reduction="none").mean(),
    "mse_loss": lambda s, t, ids: F.mse_loss(s, t, reduction="none").mean(-1).mean(),
    "with hard labels": lambda s, t, ids: cross_entropy(s, ids) + terms(s, t).sum(-1).mean(),
    "shifted and masked": lambda s, t, ids: (
        terms(s[:, :-1][ids[:, 1:] > 99], t[:, :-1][ids[:, 1:] > 99]).sum(-1).mean()
    ),
    "a longer prompt": lambda s, t, ids: terms(s[:, 5:105], t[:, 50:]).sum(-1).mean(),
    "a longer prompt, masked": lambda s, t, ids: (
        terms(s[:, :100][ids[:, 50:] > 99], (t[:, 50:] * ids[:, 50:, None])[ids[:, 50:] > 99] / 400)
        .sum(-1)
        .mean()
    ),
    "in place": in_place,
    "each sequence": lambda s, t, ids: sum(terms(*pair).sum(-1).mean() for pair in zip(s, t)),
    "logaddexp": lambda s, t, ids: jensen_shannon(s, t, torch.logaddexp).sum(-1).mean(),
    "a stack": lambda s, t, ids: jensen_shannon(s, t, stacked).sum(-1).mean(),
    "a stack's last dimension": lambda s, t, ids: cross_entropy(
        torch.stack([s, t, s * t], -1).mean(-1), ids
    ),
    "masked_select": lambda s, t, ids: (
        terms(selected(s, ids).view(-1, WORDS), selected(t, ids).reshape(-1, WORDS)).sum(-1).mean()
    ),
    "top-k": top_k,
    "a count": lambda s, t, ids: cross_entropy(s, ids) + (s > t).sum(),
    "preference": preference,
}
TOTALS = {
    "batchmean": lambda s, t, ids: kl(s, t),
    "sum": lambda s, t, ids: kl(s, t, "sum"),
    "mean": lambda s, t, ids: kl(s, t, "mean"),
    "log_target": lambda s, t, ids: nn.KLDivLoss(reduction="sum", log_target=True)(
        t.log_softmax(-1), s.log_softmax(-1)
    ),
    "soft labels": lambda s, t, ids: soft_labels(s, t) * 0.7,
    "smooth and weighted": lambda s, t, ids: soft_labels(
        s, t, label_smoothing=0.1, weight=torch.rand(WORDS, device=DEVICE), reduction="sum"
    ),
    "mse_loss": lambda s, t, ids: F.mse_loss(s, t) * 0.7,
    "mse_loss, backwards": lambda s, t, ids: F.mse_loss(t, s, reduction="sum") * 0.7,
    "l1_loss": lambda s, t, ids: F.l1_loss(s, t) * 0.7,
    "binary": lambda s, t, ids: F.binary_cross_entropy_with_logits(s, t.sigmoid(), reduction="sum"),
    "huber_loss": lambda s, t, ids: F.huber_loss(s, t, reduction="sum", delta=0.5) * 0.7,
    "by hand": lambda s, t, ids: torch.sum(terms(s, t) * (ids > 99)[..., None]) / 7,
    "a difference": lambda s, t, ids: (s - t).sum() * 0.7,
    "a mean difference": lambda s, t, ids: (s - t).mean(dtype=torch.float64) * 0.7,
    "a slice": lambda s, t, ids: terms(s, t)[:, 1:].sum(),
    "each sequence": lambda s, t, ids: terms(s, t).mean((1, -1), keepdim=True)[1].sum() * 0.7,
    "Jensen-Shannon": lambda s, t, ids: jensen_shannon(s, t, stacked)[ids > 99].sum() / 7,
}


def step(loss_of, student, teacher, mode=torch.no_grad, autocast=False):
    ids = tokens()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        with mode():
            targets = teacher(ids)
        loss = loss_of(student(ids), targets, ids)
    loss.backward()
    return loss.detach()


def check_pair(
    program, has_room=False, models=None, offloaded=(0, 1), compare=assert_same, steps=1
):
    """Compares steps with the untouched run's. Returns the most rows of logits ever built."""
    models, outcomes = models or (Tiny(), Tiny()), []
    for is_tiled in (False, True):
        twins = copy.deepcopy(models)
        torch.manual_seed(1)
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(totals, "_SLIGHT", has_room * 32 * MIB))
            built = [stack.enter_context(tight(twins[i])) for i in offloaded if is_tiled]
            outcomes.append([[program(*twins), [*map(gradients, twins)]] for _ in range(steps)])
    for (loss, found), (expected_loss, expected) in zip(*reversed(outcomes)):
        assert_same(found, expected)
        compare(loss, expected_loss)
    assert built[0], "nothing was lazy"
    return most_rows(built[0], 300)


@pytest.mark.parametrize("loss", BY_ROWS)
def test_losses_of_each_token_keep_their_bits(loss):
    assert check_pair(functools.partial(step, BY_ROWS[loss])) == 0


@pytest.mark.parametrize("loss", TOTALS)
def test_totals_keep_the_gradients_bits_with_no_room(loss):
    program = functools.partial(step, TOTALS[loss])
    assert check_pair(program, compare=torch.testing.assert_close) == 0


@pytest.mark.long
@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
@pytest.mark.parametrize("loss", TOTALS)
def test_totals_keep_their_own_bits_if_the_terms_fit(loss, precision):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    program = functools.partial(step, TOTALS[loss], autocast=precision == "autocast")
    check_pair(program, True, (Tiny().to(dtype), Tiny().to(dtype)))


@pytest.mark.long
@pytest.mark.parametrize("loss", BY_ROWS)
def test_losses_of_each_token_under_autocast(loss):
    assert check_pair(functools.partial(step, BY_ROWS[loss], autocast=True)) == 0


@pytest.mark.parametrize("loss", ["kl_div", "a stack", "a longer prompt"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_teacher_in_inference_mode(loss, autocast):
    assert (
        check_pair(
            functools.partial(step, BY_ROWS[loss], mode=torch.inference_mode, autocast=autocast)
        )
        == 0
    )


@pytest.mark.parametrize("loss", ["by hand", "a stack", "with hard labels", "mse_loss"])
def test_both_models_may_learn(loss):
    assert check_pair(functools.partial(step, BY_ROWS[loss], mode=torch.enable_grad)) == 0


@pytest.mark.parametrize("loss", ["kl_div", "soft labels", "mse_loss", "a stack"])
@pytest.mark.parametrize("offloaded", [0, 1])
def test_either_model_may_be_untouched(loss, offloaded):
    assert check_pair(functools.partial(step, BY_ROWS[loss]), offloaded=[offloaded]) == 0


@pytest.mark.parametrize("loss", ["batchmean", "soft labels", "mse_loss"])
def test_a_total_needs_no_room_beside_an_untouched_teachers_logits(loss):
    program = functools.partial(step, TOTALS[loss])
    assert check_pair(program, offloaded=[0], compare=torch.testing.assert_close) == 0


def test_the_teacher_may_be_the_student_without_its_adapter():
    def program(model):
        ids = tokens()
        logits, head = model(ids), model.head
        with torch.no_grad(), mock.patch.object(head, "forward", head.base.forward):
            targets = model(ids)
        loss = terms(logits, targets).sum(-1).mean()
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return loss.detach()

    assert check_pair(program, models=[Tiny(head=Adapted())], offloaded=[0], steps=2) == 0


def test_the_teacher_may_run_after_the_students_own_loss():
    def program(student, teacher):
        ids = tokens()
        logits = student(ids)
        loss = cross_entropy(logits, ids)
        loss = loss + terms(logits, torch.no_grad()(teacher)(ids)).sum(-1).mean()
        loss.backward()
        return loss.detach()

    assert check_pair(program) == 0


def test_two_passes_of_one_model_both_get_gradients():
    def program(model):
        ids = tokens()
        first, second = model(ids), model(ids.flip(1))
        loss = (terms(first, second) + terms(second, first)).sum(-1).mean()
        loss.backward()
        return loss.detach()

    assert check_pair(program, models=[Tiny()], offloaded=[0]) == 0


@pytest.mark.parametrize("loss", ["mse_loss", "Jensen-Shannon"])
def test_a_total_has_a_retained_graph_and_a_second_derivative(loss):
    def program(student, teacher):
        ids = tokens()
        total = TOTALS[loss](student(ids), torch.no_grad()(teacher)(ids), ids)
        total.backward(retain_graph=True)
        (slope,) = torch.autograd.grad(total, student.head.weight, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), student.norm.weight)

    with pytest.warns(UserWarning, match="last bits"):
        check_pair(program, compare=torch.testing.assert_close)


@pytest.mark.parametrize("has_room", [False, True])
def test_the_loss_may_be_in_the_students_forward(has_room):
    class Student(Tiny):
        def forward(self, ids, targets):
            return TOTALS["Jensen-Shannon"](super().forward(ids), targets, ids)

    def program(student, teacher):
        ids = tokens()
        loss = student(ids, torch.no_grad()(teacher)(ids))
        loss.backward()
        return loss.detach()

    compare = assert_same if has_room else torch.testing.assert_close
    assert bool(check_pair(program, has_room, (Student(), Tiny()), compare=compare)) == has_room


def test_a_moving_average_may_follow_each_step():
    def program(student, teacher):
        loss = step(BY_ROWS["by hand"], student, teacher)
        torch.optim.SGD(student.parameters(), lr=0.1).step()
        for mean, weight in zip(teacher.parameters(), student.parameters()):
            mean.data.lerp_(weight.data, 0.1)
        return loss

    assert check_pair(program, models=(Tiny(words=2 * WORDS), Tiny(words=2 * WORDS)), steps=2) == 0


def test_the_teacher_may_run_on_another_stream():
    def program(student, teacher):
        def on_the_side(ids):
            logits, _ = on_side_stream(teacher, ids)
            if DEVICE == "cuda":
                torch.cuda.current_stream().wait_stream(_side_stream())
            return logits

        return step(BY_ROWS["by hand"], student, on_the_side)

    assert check_pair(program) == 0


def with_room(loss_of, room, **options):
    """Returns a step's loss and gradients, the report's ``exact``, and the warnings about bits."""
    torch.manual_seed(1)
    models, ids = (Tiny(words=4096), Tiny(words=4096)), tokens(1, 1024)
    with contextlib.ExitStack() as stack, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        budget = start_measuring() + (room or 0)
        for model in reversed(models) if room else ():
            on = stack.enter_context(te.enable_offload(model, memory_budget=budget, **options))
        loss = loss_of(models[0](ids), torch.no_grad()(models[1])(ids))
        loss.backward()
        assert (peak_bytes() <= budget) == bool(room)
        is_exact = not room or on.report().to_dict()["exact"]
    told = [str(each.message) for each in caught if "last bits" in str(each.message)]
    return [loss.item(), local_gradients(models[0])], is_exact, told


@pytest.mark.simulated
@pytest.mark.parametrize("loss", [kl, F.smooth_l1_loss])
def test_the_report_says_whether_a_total_has_kept_its_bits(loss):
    """The logits take 16 MiB."""
    expected = with_room(loss, None)[0]
    results, is_exact, told = with_room(loss, 96 * MIB)
    assert is_exact and not told
    assert_same(results, expected)
    results, is_exact, told = with_room(loss, 20 * MIB)
    assert not is_exact and len(told) == 1 and "a sum over all the elements" in told[0]
    torch.testing.assert_close(results, expected)
    results, is_exact, told = with_room(loss, 96 * MIB, exact=False)
    assert not (is_exact or told)
    torch.testing.assert_close(results, expected)


def edited(stack):
    stack[0, :, 3] = 0
    return stack.sum(0)


@pytest.mark.parametrize(
    "use",
    [lambda x: x[1] * x[0], lambda x: x.sum(1), edited, lambda x: Doubled.apply(x).sum(0) + x[0]],
)
def test_any_other_use_of_a_stack_builds_it(use):
    def loss_of(student, teacher, ids):
        stack = torch.stack([student, teacher])
        return stack.mean(0).logsumexp(-1).mean() + use(stack).logsumexp(-1).mean()

    assert check_pair(functools.partial(step, loss_of)) >= ALL_ROWS


def edited_after_a_view(flat):
    rows = flat.view(-1, WORDS)
    flat[::3] = 0
    return rows


@pytest.mark.parametrize("use", [torch.sin, Doubled.apply, edited_after_a_view])
def test_any_other_use_of_a_selection_builds_it(use):
    def loss_of(student, teacher, ids):
        by_element = student.masked_select(teacher > 0).mean()
        return use(selected(student, ids)).view(-1, WORDS).logsumexp(-1).mean() + by_element

    assert check_pair(functools.partial(step, loss_of)) > 0


@pytest.mark.simulated
def test_adapters_with_labels_are_not_taken_for_their_own_teacher(small_device):
    class Labelled(Tiny):
        def forward(self, ids, labels):
            return cross_entropy(super().forward(ids), labels)

    model = Labelled(lambda: Block(inner=4096), words=65536).requires_grad_(False)
    model.layers[0].norm.requires_grad_()
    ids = torch.zeros(1, 2500, dtype=torch.long).cuda()
    with te.enable_offload(model) as handle:
        for _ in range(2):
            with torch.no_grad():
                model(ids, labels=ids)
            model(ids, labels=ids).backward()
            assert not handle.report().to_dict()["memory"]["tiles_loss"]
            torch.optim.SGD(model.parameters()).step()
