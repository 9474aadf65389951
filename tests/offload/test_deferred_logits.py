"""Under ``memory_budget`` logits are deferred, and every use of them gives the usual bits."""

import copy
import gc
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import transformer_engine.pytorch as te
from tests.offload.tiles import (
    BATCH,
    WORDS,
    Tiny,
    check_tiles,
    cross_entropy,
    most_rows,
    one_step,
    tight,
    tokens,
)
from tests.support import DEVICE, WIDTH, assert_same, live_bytes

ALL_ROWS = BATCH[0] * BATCH[1]


def with_loss(loss_of, autocast=False):
    def program(model):
        ids = tokens()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = loss_of(model(ids), ids)
        loss.backward()
        return loss.detach()

    return program


def ignoring(labels):
    return labels.masked_fill(labels % 3 == 0, -100)


def class_weights():
    return torch.linspace(0.5, 2, WORDS, device=DEVICE)


def picked(logits, ids):
    return logits.gather(-1, ids[..., None]).squeeze(-1)


def in_place(logits, ids):
    logits = logits * 1
    logits /= 0.7
    return cross_entropy(logits.tanh_(), ids)


def each_sequence(logits, ids):
    return sum(F.cross_entropy(row, labels) for row, labels in zip(logits, ids))


def label_smoother(logits, ids):
    """As transformers' Trainer smooths labels."""
    scores = -F.log_softmax(logits[..., :-1, :].contiguous(), dim=-1)
    spread = scores.sum(dim=-1, keepdim=True, dtype=torch.float32)
    chosen = scores.gather(dim=-1, index=ids[:, 1:, None])
    return chosen.masked_fill_(ids[:, 1:, None] < 50, 0).mean() + spread.mean() / WORDS


def with_metrics(logits, ids):
    """As TRL's trainers report accuracy and entropy."""
    with torch.no_grad():
        right = (logits.argmax(-1) == ids).float().mean()
        entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()
    return cross_entropy(logits, ids) + right + entropy


TILED = {
    "plain": cross_entropy,
    "in float32": lambda y, ids: cross_entropy(y.float(), ids),
    "ignore_index": lambda y, ids: cross_entropy(y, ignoring(ids)),
    "a real class ignored": lambda y, ids: cross_entropy(y, ids, ignore_index=int(ids[0, 0])),
    "num_items_in_batch": lambda y, ids: cross_entropy(y, ignoring(ids), reduction="sum") / 777,
    "unreduced": lambda y, ids: cross_entropy(y, ids, reduction="none").square().mean(),
    "smoothing": lambda y, ids: cross_entropy(y.float(), ignoring(ids), label_smoothing=0.1),
    "summed smoothing": lambda y, ids: cross_entropy(y, ids, label_smoothing=0.2, reduction="sum"),
    "class weights": lambda y, ids: cross_entropy(y.float(), ignoring(ids), weight=class_weights()),
    "summed weights": lambda y, ids: cross_entropy(
        y.float(), ids, weight=class_weights(), reduction="sum"
    ),
    "the module": lambda y, ids: nn.CrossEntropyLoss()(y.view(-1, WORDS), ids.view(-1)),
    "nll_loss": lambda y, ids: F.nll_loss(y.log_softmax(-1).flatten(0, 1), ids.flatten()),
    "a soft cap": lambda y, ids: cross_entropy(torch.tanh(y / 3.0) * 3.0, ids),
    "in place": in_place,
    "shifted": lambda y, ids: cross_entropy(y[:, :-1].contiguous(), ids[:, 1:]),
    "shifted and reshaped": lambda y, ids: cross_entropy(y[..., 70:-1, :], ids[:, 71:]),
    "fewer words": lambda y, ids: cross_entropy(y[..., :300], ids % 300),
    "chosen by a mask": lambda y, ids: F.cross_entropy(y[ids > 99], ids[ids > 99]),
    "each sequence": each_sequence,
    "log_softmax and gather": lambda y, ids: -picked(y.log_softmax(-1), ids).mean(),
    "logsumexp and gather": lambda y, ids: (y.logsumexp(-1) - picked(y, ids)).mean(),
    "a sum of each row": lambda y, ids: y.sum(-1).sin().sum(),
    "with a z-loss": lambda y, ids: cross_entropy(y, ids) + y.logsumexp(-1).square().mean(),
    "Trainer's smoothing": label_smoother,
    "with metrics": with_metrics,
}


@pytest.mark.long
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("use", TILED)
def test_these_losses_never_build_the_logits(use, autocast):
    assert most_rows(check_tiles(with_loss(TILED[use], autocast)), 300) == 0


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 2 * x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0].cos()


def assigned_to(logits, ids):
    logits[:, :, 0] = -9.0
    return cross_entropy(logits, ids)


def written_through_a_view(logits, ids):
    logits[:, 5:].mul_(0.5)
    return cross_entropy(logits, ids)


def written_under_a_view(logits, ids):
    view = logits[:, 1:]
    logits.mul_(0.5)
    return cross_entropy(view, ids[:, 1:])


def written_through_data(logits, ids):
    logits[0].data.zero_()
    return cross_entropy(logits, ids)


def written_with_no_gradient(logits, ids):
    with torch.no_grad():
        logits.clamp_(-0.5, 0.5)
    return cross_entropy(logits, ids)


def scripted(logits, ids):
    """Its operators are called from C++."""
    unit = torch.jit.CompilationUnit("def f(y):\n    return y.sin()[:, 1:].mean()\n")
    return unit.f(logits) + cross_entropy(logits, ids)


BUILT = {
    "TorchScript": scripted,
    "a mean of all": lambda y, ids: y.square().mean(),
    "a sum of all": lambda y, ids: y.sum() / 7,
    "a sum of each word": lambda y, ids: y.sum((0, 1)).sin().sum(),
    "a sum of each sequence": lambda y, ids: y.sum((1, 2)).sin().sum(),
    "along the sequence": lambda y, ids: cross_entropy(y.cumsum(1), ids),
    "classes second": lambda y, ids: F.cross_entropy(y.transpose(1, 2), ids),
    "soft labels": lambda y, ids: F.cross_entropy(y.flatten(0, 1), y.flatten(0, 1).softmax(-1)),
    "older arguments": lambda y, ids: F.nll_loss(y[0], ids[0], reduce=True) + y.mean(),
    "out of order": lambda y, ids: cross_entropy(y[[1, 0]], ids),
    "joined": lambda y, ids: torch.cat([y, y * 2]).square().mean(),
    "noise": lambda y, ids: cross_entropy(F.gumbel_softmax(y), ids) + y.mean(),
    "a Function": lambda y, ids: cross_entropy(Doubled.apply(y), ids),
    "a Function and a loss": lambda y, ids: Doubled.apply(y).mean() + cross_entropy(y, ids),
    "a checkpoint": lambda y, ids: checkpoint(cross_entropy, y, ids, use_reentrant=False),
    "a reentrant one": lambda y, ids: checkpoint(cross_entropy, y, ids, use_reentrant=True),
    "assigned to": assigned_to,
    "written through a view": written_through_a_view,
    "written under a view": written_under_a_view,
    "written through data": written_through_data,
    "written with no gradient": written_with_no_gradient,
    "tiled, then built": lambda y, ids: cross_entropy(y, ids) + y.square().mean(),
    "built, then used": lambda y, ids: y.square().mean() + cross_entropy(y, ids),
}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize("use", BUILT)
def test_any_other_use_builds_them(use):
    assert most_rows(check_tiles(with_loss(BUILT[use])), WORDS) == ALL_ROWS


def tied():
    model = Tiny(head=nn.Linear(WIDTH, WORDS, bias=False))
    model.head.weight = model.embed.weight
    return model


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WORDS).requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 16, bias=False), nn.Linear(16, WORDS, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(F.dropout(x, 0.1))) * 2


class WithNoHead(Tiny):
    def forward(self, tokens):
        return self.layers[1](self.layers[0](self.embed(tokens))) @ self.embed.weight.T


def sequential():
    model = Tiny()
    return nn.Sequential(model.embed, *model.layers, model.norm, model.head)


HEADS = {
    "a product with the embeddings": WithNoHead,
    "last in a Sequential": sequential,
    "tied": tied,
    "frozen": lambda: Tiny(head=nn.Linear(WIDTH, WORDS).requires_grad_(False)),
    "with an adapter": lambda: Tiny(head=Adapted()),
    "our Linear": lambda: Tiny(head=te.Linear(WIDTH, WORDS, device=DEVICE)),
    "our LayerNormLinear": lambda: Tiny(head=te.LayerNormLinear(WIDTH, WORDS, device=DEVICE)),
    "in bfloat16": lambda: Tiny().bfloat16(),
}


@pytest.mark.long
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("head", HEADS)
def test_heads(head, autocast):
    def loss_of(logits, ids):
        kinds.append(type(logits))
        return cross_entropy(logits, ids)

    kinds = []
    shapes = check_tiles(with_loss(loss_of, autocast), HEADS[head](), steps=2)
    assert most_rows(shapes, WORDS) == 0 and kinds[-1] is not torch.Tensor


def test_float16_with_a_scaled_loss():
    def program(model):
        ids, scaler = tokens(), torch.amp.GradScaler(DEVICE)
        with torch.autocast(DEVICE, torch.float16):
            loss = cross_entropy(model(ids), ids, label_smoothing=0.1)
        scaler.scale(loss).backward()
        return loss.detach()

    assert most_rows(check_tiles(program), WORDS) == 0


def test_accelerates_cast_of_the_outputs():
    operations = pytest.importorskip("accelerate.utils.operations")

    def program(model):
        ids = tokens()
        forward = torch.autocast(DEVICE, torch.bfloat16)(lambda: {"logits": model(ids)})
        logits = operations.convert_outputs_to_fp32(forward)()["logits"]
        cross_entropy(logits, ids).backward()
        return str(logits.dtype) == "torch.float32"

    assert most_rows(check_tiles(program), WORDS) == 0


def reloaded(tensor):
    torch.save(tensor.detach(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READS = {
    "tolist": lambda y: torch.tensor(y.tolist()),
    "numpy": lambda y: torch.from_numpy(y.detach().cpu().numpy()),
    "repr": lambda y: torch.tensor(list(repr(y.detach()).encode())),
    "deepcopy": lambda y: copy.deepcopy(y.detach()),
    "pickle": lambda y: pickle.loads(pickle.dumps(y.detach())),
    "torch.save": reloaded,
    "data": lambda y: y.data.sum(0),
    "zeros_like": lambda y: torch.zeros_like(y) + y.new_ones(1) + y.sum(),
}


@pytest.mark.parametrize("read", READS)
def test_they_can_be_read_after_backward(read):
    def program(model):
        ids = tokens()
        logits = model(ids)
        cross_entropy(logits, ids).backward()
        return READS[read](logits).detach()

    check_tiles(program)


def test_a_slice_is_built_alone():
    def program(model):
        logits = model(tokens())
        assert (logits.shape, logits.dtype) == ((*BATCH, WORDS), torch.float32)
        return logits[:, -1].tolist(), logits[0, 10:20].tolist(), logits[1, 3, 7].item()

    assert most_rows(check_tiles(program), WORDS) == 10


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_defers_them_too(mode):
    def program(model):
        with mode():
            ids = tokens()
            return cross_entropy(model(ids), ids)

    assert most_rows(check_tiles(program), WORDS) == 0


def large_head():
    """A small weight would simply be copied."""
    return Tiny(words=2 * WORDS)


def fused_step(model):
    torch.optim.AdamW(model.parameters(), fused=True).step()


CHANGES = {
    "a step": lambda model: torch.optim.SGD(model.parameters(), lr=0.1).step(),
    "a fused step": fused_step,
    "through data": lambda model: model.head.weight.data.mul_(2),
    "by hand": lambda model: torch.no_grad()(model.head.weight.sub_)(model.head.weight.grad),
    "the bias alone": lambda model: model.head.bias.data.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_they_keep_their_values_when_the_head_is_updated(change):
    def program(model):
        ids = tokens()
        logits = model(ids)
        last, copied = logits[:, -1], logits.detach().clone()
        cross_entropy(logits, ids).backward()
        CHANGES[change](model)
        return logits.argmax(-1), last.tolist(), copied.amax(-1)

    assert most_rows(check_tiles(program, large_head(), steps=2), WORDS) < ALL_ROWS


def test_those_of_an_evaluation_outlast_later_steps():
    def program(model):
        with torch.no_grad():
            logits = model(tokens())
        for _ in range(2):
            one_step(model)
            fused_step(model)
        return logits.tolist()

    check_tiles(program, large_head())


def test_they_outlast_an_update_inside_backward():
    def program(model):
        model.head.weight.register_post_accumulate_grad_hook(
            lambda p: p.data.sub_(p.grad) is None or None
        )
        ids = tokens()
        logits = model(ids)
        cross_entropy(logits, ids).backward()
        return logits.tolist()

    check_tiles(program, large_head())


@pytest.mark.parametrize("rows", [slice(None), slice(-1, None)])
def test_a_clone_is_a_copy(rows):
    @torch.no_grad()
    def program(model):
        clone = model(tokens())[:, rows].clone()
        model.head.weight.mul_(2)
        return clone.tolist()

    check_tiles(program, large_head())


def test_a_slice_that_is_kept_does_not_keep_the_hidden_state():
    model, ids, kept, sizes = large_head(), tokens(), [], []
    with tight(model):
        for _ in range(6):
            logits = model(ids)
            kept.append(logits[:, -1].detach().clone())
            cross_entropy(logits, ids).backward()
            del logits
            gc.collect()
            sizes.append(live_bytes())
    assert sizes[-1] - sizes[-3] < ALL_ROWS * WIDTH * 4


def test_a_write_to_the_head_that_no_backward_led_to_raises():
    model = large_head()
    with tight(model), torch.no_grad():
        logits = model(tokens())
        model.head.weight.data.mul_(2)
        with pytest.raises(RuntimeError, match="has been written since"):
            logits.tolist()


def test_autocasts_copy_of_the_head_outlasts_a_step():
    def program(model):
        ids = tokens()
        with torch.autocast(DEVICE, torch.bfloat16):
            logits = model(ids)
        cross_entropy(logits, ids).backward()
        fused_step(model)
        return logits.tolist()

    check_tiles(program)


def a_column(logits):
    logits.view(-1, WORDS)[:, 3] += 4


def a_transposed_part(logits):
    logits[0].t().mul_(0.5)


def a_part_that_was_read_before(logits):
    part = logits[:, 3:9].transpose(0, 1)
    before = part.sum()
    part.unsqueeze(0).add_(1)
    return before


def the_whole_under_a_part(logits):
    part = logits[1, :4].t()
    before = part.detach().sum()
    logits.mul_(2)
    return before + part.sin().sum()


def a_whole_view_that_has_other_uses(logits):
    flat = logits.view(-1, WORDS)
    other = (flat * 2).logsumexp(-1).sum()
    flat.t()[3].add_(1)
    return other


def a_part_through_its_address(logits):
    part = logits.detach()[0, 2]
    before = part.sum()
    torch.from_dlpack(part).zero_()
    return before


@pytest.mark.parametrize(
    "edit",
    [
        a_column,
        a_transposed_part,
        a_part_that_was_read_before,
        the_whole_under_a_part,
        a_whole_view_that_has_other_uses,
        a_part_through_its_address,
    ],
)
def test_a_view_can_be_edited(edit):
    def loss_of(logits, ids):
        other = edit(logits)
        return cross_entropy(logits, ids) + (0 if other is None else other / 1e3)

    check_tiles(with_loss(loss_of))


def test_a_tensor_that_was_subtracted_may_be_updated():
    def loss_of(logits, ids):
        centre, noise = torch.zeros(WORDS, device=DEVICE), torch.rand(*BATCH, WORDS, device=DEVICE)
        target = (logits.detach() - centre + noise).softmax(-1)
        shifted = logits - centre
        centre.add_(torch.rand_like(centre))
        noise.zero_()
        loss = -(target * shifted.log_softmax(-1)).sum(-1).mean()
        centre.add_(1)
        return loss

    assert most_rows(check_tiles(with_loss(loss_of)), WORDS) == 0


def test_their_own_gradient_can_be_hooked_retained_and_asked_for():
    def program(model):
        ids, seen = tokens(), []
        logits = model(ids)
        logits.retain_grad()
        logits.register_hook(lambda gradient: seen.append(gradient.clone()) or gradient * 2)
        cross_entropy(logits * 0.5, ids).backward()
        again = model(ids)
        return seen, logits.grad, torch.autograd.grad(cross_entropy(again, ids), again)

    check_tiles(program)


def test_backward_can_begin_at_them():
    check_tiles(lambda model: model(tokens()).backward(torch.randn(*BATCH, WORDS, device=DEVICE)))


def test_a_retained_graph_and_the_gradient_of_one_weight():
    def program(model):
        ids = tokens()
        loss = cross_entropy(model(ids), ids)
        first = torch.autograd.grad(loss, model.head.bias, retain_graph=True)
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return first

    check_tiles(program)


def test_two_passes_in_one_loss():
    def program(model):
        ids = tokens()
        first, second = model(ids).log_softmax(-1), model(ids.flip(1)).log_softmax(-1)
        loss = picked(first, ids).mean() + (first - second).square().sum(-1).mean()
        loss.backward()
        return loss.detach()

    check_tiles(program)


def test_a_second_derivative():
    def program(model):
        ids = tokens()
        loss = cross_entropy(model(ids), ids)
        slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        sum(each.square().sum() for each in slopes).backward()
        return [each.detach() for each in slopes]

    check_tiles(program, compare=torch.testing.assert_close)


def test_forward_mode_runs_as_if_nothing_were_deferred():
    def program(model):
        with forward_ad.dual_level():
            logits = model(tokens())
            dual = forward_ad.make_dual(torch.ones((), device=DEVICE), logits.new_ones(()))
            slope = forward_ad.unpack_dual((logits * dual).logsumexp(-1)).tangent
        return slope.detach(), one_step(model)

    check_tiles(program)


def test_a_label_out_of_range_is_still_an_error():
    model, ids = Tiny(), tokens()
    with tight(model), pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        cross_entropy(model(ids), ids + 1000)


def test_labels_that_are_all_ignored():
    model, ids = Tiny(), tokens()
    with tight(model):
        loss = cross_entropy(model(ids), torch.full_like(ids, -100))
        loss.backward()
    assert loss.isnan()
    assert_same(model.head.weight.grad, torch.zeros_like(model.head.weight))
