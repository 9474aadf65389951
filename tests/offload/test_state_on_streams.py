"""Streamed state, used from other streams and from the host. On the simulator a race fails."""

import contextlib

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.offload.state import Deep, all_away, batch, check_state, everything, on_host, train
from tests.offload.test_streamed_state import weights
from tests.support import DEVICE, MIB, Offloaded, assert_same, loss_of, randn, stack

pytestmark = pytest.mark.cuda


@contextlib.contextmanager
def aside():
    """Another stream that follows this one, and that nothing waits for until the caller does."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield side


def test_a_gradient_that_another_stream_writes_leaves_only_afterwards():
    def program(model):
        model(batch()).backward()
        gradient = model.weight().grad
        gradient.sum()  # so that this stream fetches it
        with aside() as side:
            gradient.add_(1)
        with torch.no_grad():
            model(batch())  # offloads it
        torch.cuda.current_stream().wait_stream(side)
        return everything(model)

    check_state(program)


def test_each_phase_of_a_step_on_a_stream_of_its_own():
    def program(model):
        optimizer, main = torch.optim.AdamW(model.parameters()), torch.cuda.current_stream()
        phases = (
            lambda: model(batch()).backward(),
            lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
            optimizer.step,
        )
        for phase in phases * 3:
            with aside() as side:
                phase()
            main.wait_stream(side)
        torch.cuda.synchronize()
        return everything(model, optimizer)

    check_state(program)


def test_a_gradient_is_added_to_while_it_is_still_being_offloaded():
    def program(model):
        first = model.weight(0)
        model(batch()).backward()
        first.register_hook(lambda _: model.layers[0].mlp[3].weight.grad.add_(1).sum() * 0 + _)
        model(batch()).backward()
        return everything(model)

    check_state(program)


@pytest.mark.parametrize("is_held", [False, True])
def test_the_host_reads_a_state_dict_straight_after_a_step(is_held):
    def program(model):
        optimizer, held = (
            torch.optim.SGD(model.parameters(), lr=0.1),
            is_held and model.state_dict(),
        )
        for _ in range(2):
            model(batch()).backward()
            optimizer.step()
            yield on_host((held or model.state_dict())["layers.4.mlp.3.weight"])
        yield train(model, optimizer)

    check_state(lambda model: list(program(model)))


def test_a_storage_on_the_host_that_is_held_shows_each_step_at_once():
    with all_away(model := Deep()):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(batch()).backward()
        ballast = torch.empty(MIB, dtype=torch.uint8, device=DEVICE)  # or the weight would fit
        held = torch.empty(0, device="cpu").set_(model.weight().detach().untyped_storage())
        del ballast
        before = held.clone()
        optimizer.step()
        assert_same(held.clone(), model.weight().detach().cpu().flatten())
        assert not torch.equal(held, before)


@pytest.mark.parametrize("read", [torch.sum, lambda each: torch._foreach_norm([each], 2.0)[0]])
def test_a_gradient_leaves_after_its_reader_has_waited_for_its_writer(read):
    def program(model):
        for _ in range(2):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            model(batch()).backward()
        gradient = model.weight().grad.add_(1)
        with aside() as side:
            pass
        with torch.no_grad():
            model(batch())  # offloads it
        with torch.cuda.stream(side):
            return read(gradient).cpu()

    check_state(program)


def test_the_factor_of_a_postponed_scaling_outlives_its_use_on_another_stream():
    def program(model):
        model(batch()).backward()
        gradient = model.weight().grad.mul_(torch.full((), 3.0, device="cuda"))
        with aside() as side:
            gradient.add_(1)
        scribbles = [torch.ones((), device="cuda") for _ in range(8)]
        torch.cuda.current_stream().wait_stream(side)
        return [gradient, scribbles]

    check_state(program)


@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_gradients_hook_may_read_it_on_another_stream(is_earlier):
    def hook(parameter):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            sums.append(parameter.grad.sum())

    model, side, sums = Deep().to(DEVICE), torch.cuda.Stream(), []
    hooks = (weight.register_post_accumulate_grad_hook(hook) for weight in weights(model))
    list(hooks if is_earlier else ())
    with all_away(model):
        list(hooks)
        model(batch()).backward()
        torch.cuda.synchronize()
        assert_same(sums[::-1], [weight.grad.sum() for weight in weights(model)])


def test_contexts_that_take_turns_on_their_own_streams_share_the_pool():
    model, x = stack(), randn()
    expected = torch.autograd.grad(loss_of(model(x)), list(model.parameters()))
    runners = [Offloaded(model, num_layers=3, offload_stream=torch.cuda.Stream()) for _ in range(2)]
    for runner, other in (runners, runners[::-1]):
        other(x)  # its graph is dropped while it is still being copied
        assert_same(torch.autograd.grad(loss_of(runner(x)), list(model.parameters())), expected)


@pytest.mark.filterwarnings("ignore")
def test_a_stream_may_still_be_reading_a_weight_when_it_is_first_offloaded():
    model = Deep().cuda()
    with aside() as side:
        total = model.weight().detach().sum()
    with te.enable_offload(model, memory_budget=MIB):
        model(batch()).backward()
        torch.cuda.current_stream().wait_stream(side)
        assert_same(total, model.weight().sum())
