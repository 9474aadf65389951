"""Tiles run later than the model asked, perhaps under another stream. Any race fails the test."""

import pytest
import torch
import torch.nn.functional as F

from tests.offload.tiles import (
    BATCH,
    INNER,
    WORDS,
    Gated,
    Tiny,
    check_tiles,
    cross_entropy,
    most_rows,
    one_step,
    tokens,
)
from tests.support import on_side_stream

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:The AccumulateGrad")]
ALL_ROWS = BATCH[0] * BATCH[1]


def aside(function, x):
    y, join = on_side_stream(function, x)
    join()
    return y


def the_whole_part(self, x):
    return x + aside(lambda x: self.c(self.inner(x)), x)


def beside_another(self, x):
    y, join = on_side_stream(lambda x: F.silu(self.a(self.n(x))), x)
    z = self.b(x)
    join()
    return x + self.c(y * z)


def one_that_was_deferred_before(self, x):
    return x + aside(self.c, self.inner(x))


def one_that_both_streams_build(self, x):
    inner = self.inner(x)
    y, join = on_side_stream(lambda inner: inner.cumsum(1), inner)
    z = inner.flip(1)
    join()
    return x + self.c(y * z)


def one_that_is_built_after_the_wait(self, x):
    inner = self.inner(x)

    def mix(_):
        with torch.cuda.stream(main):
            flipped.append(inner.flip(1))
        return inner.cumsum(1)

    main, flipped = torch.cuda.current_stream(), []
    return x + self.c(aside(mix, x) * flipped[0])


def with_an_input_from_there(self, x):
    return x + self.c(self.inner(x)) * aside(lambda x: x.cumsum(1).sigmoid(), x)


def whose_input_is_written_there(self, x):
    shifted = x.flip(1)
    y = self.c(self.inner(x)) + shifted
    return aside(torch.relu_, shifted) + y


def with_dropout(self, x):
    return x + aside(lambda x: self.c(F.dropout(self.inner(x), 0.5)), x)


@pytest.mark.parametrize(
    "body",
    [
        the_whole_part,
        beside_another,
        one_that_was_deferred_before,
        one_that_both_streams_build,
        one_that_is_built_after_the_wait,
        with_an_input_from_there,
        whose_input_is_written_there,
        with_dropout,
    ],
)
def test_a_layer_may_run_a_part_on_another_stream(body):
    check_tiles(one_step, Tiny(lambda: Gated(body)), steps=3)


def test_that_part_is_still_tiled():
    shapes = check_tiles(one_step, Tiny(lambda: Gated(the_whole_part)))
    assert most_rows(shapes, INNER) < ALL_ROWS


def the_loss(model, ids):
    logits = model(ids)
    return aside(lambda ids: cross_entropy(logits, ids.flip(1)), ids), None


def the_model(model, ids):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        logits = model(ids)
    torch.cuda.current_stream().wait_stream(side)
    return cross_entropy(logits, ids), None


def a_read_of_a_slice(model, ids):
    logits = model(ids)
    return cross_entropy(logits, ids), aside(lambda _: logits.detach()[:, -1].cumsum(0), ids)


@pytest.mark.parametrize("forward", [the_loss, the_model, a_read_of_a_slice])
def test_logits_may_be_used_on_another_stream(forward):
    def program(model):
        ids = tokens()
        loss, read = forward(model, ids)
        loss.backward()
        torch.cuda.synchronize()
        return loss.detach(), read

    assert most_rows(check_tiles(program, steps=3), WORDS) < ALL_ROWS


@torch.no_grad()
def test_another_stream_does_not_reuse_an_input_that_tiles_still_read():
    side = torch.cuda.Stream()

    def program(model):
        logits = model(tokens())
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            scaled = logits * torch.full((WORDS,), 2.0, device="cuda")
        torch.cuda.current_stream().wait_stream(side)
        column = scaled[..., 0].cumsum(1)
        if type(scaled) is torch.Tensor:  # untouched, it is the side stream's own memory
            scaled.record_stream(torch.cuda.current_stream())
        del scaled
        with torch.cuda.stream(side):
            others = [torch.zeros(WORDS, device="cuda") for _ in range(8)]
        torch.cuda.synchronize()
        return column, others

    check_tiles(program)
