"""Mixtures of experts under each way of offloading, while their routing changes."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import transformer_engine.pytorch as te
from tests.experts.layers import Mixture
from tests.offload import state
from tests.offload.stock import peak_bytes, start_measuring
from tests.support import (
    DEVICE,
    MIB,
    Hooked,
    Offloaded,
    check_offloading,
    check_program,
    give_main_grads,
    live_bytes,
    loss_of,
    randn,
    recomputed,
    stack,
)
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling

RECIPES = {"delayed": DelayedScaling(), "current": Float8CurrentScaling()}
BFLOAT16 = functools.partial(Mixture, 128, 128, dtype=torch.bfloat16)


def in_fp8(recipe):
    def around(runner, x):
        with te.fp8_autocast(fp8_recipe=RECIPES[recipe]):
            return runner(x)

    return around


@pytest.mark.long
@pytest.mark.parametrize("via", [Offloaded, Hooked])
@pytest.mark.parametrize(
    "way",
    [
        {"num_layers": 2},
        {"activation_budget": "40%"},
        {"activation_budget": "40%", "recompute": False},
    ],
    ids=str,
)
def test_each_way_gives_the_same_bits(way, via):
    check_offloading(stack(BFLOAT16), randn(1024, 128, dtype=torch.bfloat16), via=via, **way)


@pytest.mark.parametrize("fuses", [False, True])
def test_the_experts_weights_may_leave(fuses):
    model = stack(lambda: Mixture(192, 192, fuse_wgrad_accumulation=fuses))
    report = check_offloading(
        model,
        randn(64, 192),
        steps=2,
        prepare=give_main_grads if fuses else None,
        num_layers=2,
        offload_weights=True,
    )
    freed = [row["bytes"] for row in report["tensors"] if row["freed"]]
    assert sum(freed) >= 2 * 4 * (model[0].fc1.weight0.nbytes + model[0].fc2.weight0.nbytes)


@pytest.mark.usefixtures("slow_link")
class TestReplays:
    def check(self, make, x, **options):
        return recomputed(check_offloading(stack(make), x, activation_budget="30%", **options))

    def test_the_permutation_the_gemms_and_the_activation(self):
        names = self.check(BFLOAT16, randn(1024, 128, dtype=torch.bfloat16, grad=True))
        assert {"moe_permute.y", "fc1.y", "fc2.x", "fc2.y"} <= names

    @pytest.mark.parametrize("recipe", RECIPES)
    def test_padded_fp8_inputs(self, recipe):
        make = functools.partial(Mixture, 128, 128, pads=True)
        names = self.check(make, randn(1024, 128, grad=True), around=in_fp8(recipe))
        assert {"fc1.x_fp8", "fc1.y", "fc2.x_fp8"} <= names

    def test_a_write_to_one_experts_weight_is_caught(self):
        model = stack(lambda: Mixture(128, 128))  # a weight under 128 KiB would be copied
        runner, x = Hooked(model, activation_budget="30%"), randn(1024, 128, grad=True)
        for _ in range(2):
            loss_of(runner(x)).backward()
        loss = loss_of(runner(x))
        runner.layers[1].fc1.weight2.data[5, 7] += 1
        with pytest.raises(RuntimeError, match=r"Could not recompute fc1\.y"):
            loss.backward()


@pytest.mark.parametrize("is_link_slow", [False, True])
def test_a_budget_holds_while_the_experts_load_swings(is_link_slow, request):
    if is_link_slow:
        request.getfixturevalue("slow_link")
    budget, held = 9 * MIB, []

    def program(runner):
        held.clear()
        for shares in ([0.5] * 8, [0.5] * 8, [1.0] * 8, [0.1, 1.0] * 4, [0.0] * 4 + [1.0] * 4):
            for layer, share in zip(runner.layers, shares):
                layer.share = share
            x, before = randn(grad=True), live_bytes()
            loss = loss_of(runner(x))
            held.append(live_bytes() - before)
            loss.backward()
            if runner.handle:
                assert runner.report()["peak_resident_bytes"] <= budget

    check_program(program, stack(Mixture, 8), via=Hooked, activation_budget=budget)
    assert max(held[2:]) < budget + MIB


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [2, 200], ids=["some experts idle", "in tiles"])
def test_memory_budget_streams_each_experts_weights_gradients_and_state(rows, dtype):
    model = state.Deep(lambda: Mixture(state.WIDE, 384, device="cpu"), depth=4).to(dtype)
    experts = sum(p.nbytes for name, p in model.named_parameters() if ".fc" in name and p.dim() > 1)

    def program(model):
        return state.train(model, torch.optim.AdamW(model.parameters()), rows=rows)

    report = state.check_state(program, model)
    assert report["streamed_weight_bytes"] > 0.9 * experts
    assert report["memory"]["streamed_gradients_bytes"] >= experts


@pytest.mark.cuda
def test_streamed_gradients_do_not_keep_each_other_on_the_device():
    """The grouped kernel makes all of a module's in one buffer."""
    model = state.Deep(lambda: Mixture(state.WIDE, 384, device="cpu"), depth=12).bfloat16()
    total, before = sum(p.nbytes for p in model.parameters()), live_bytes()
    with state.all_away(model):
        model(torch.randint(state.WIDE, (16,), device=DEVICE)).backward()
        assert live_bytes() - before < total / 2


class Refill(torch.autograd.Function):
    """Gathers into a buffer that all layers share, as Megatron's all-gather dispatcher does."""

    @staticmethod
    def forward(ctx, x, buffers, fill):
        if not buffers:
            buffers.append(x.new_empty(x.numel()))
        out = buffers[0][:].view(x.shape)
        fill(out, x)
        return out

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None, None


@pytest.fixture
def one_rank():
    dist.init_process_group(
        "nccl" if DEVICE == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("slow_link", "one_rank")
@pytest.mark.parametrize("is_shared", [False, True])
def test_what_was_exchanged_is_not_exchanged_again_nor_read_from_a_shared_buffer(is_shared):
    buffers, calls = [], []

    def fill(out, x):
        calls.append(torch._C._current_graph_task_id())
        dist.all_to_all_single(out, x)

    class Exchanging(Mixture):
        def dispatch(self, tokens):
            return Refill.apply(tokens, buffers if is_shared else [], fill)

    model = stack(Exchanging)
    check_offloading(
        model, randn(grad=True), prepare=lambda _: buffers.clear(), activation_budget="40%"
    )
    assert calls == [-1] * (2 * 3 * len(model))


class Loaded(nn.Module):
    """Its experts get ``share`` of the tokens' choices. It needs no values."""

    share = 0.25

    def __init__(self):
        super().__init__()
        options = {"bias": False, "dtype": torch.bfloat16, "device": DEVICE}
        self.fc1 = te.GroupedLinear(8, 2048, 1536, **options)
        self.fc2 = te.GroupedLinear(8, 768, 2048, **options)
        self.norm = te.RMSNorm(2048, dtype=torch.bfloat16)

    def forward(self, x):
        splits = [int(len(x) * self.share)] * 8
        rows, row_id_map = te.moe_permute(self.norm(x), x[:, :8] > 0, sum(splits))
        gate, up = self.fc1(rows, splits).chunk(2, -1)
        return x + te.moe_unpermute(self.fc2(F.silu(gate) * up, splits), row_id_map)


@pytest.mark.simulated
@pytest.mark.usefixtures("small_device")
class TestALayerWhoseLoadJumps:
    def overruns(self, room, share):
        model = stack(Loaded, 6)
        budget, found = start_measuring() + room * MIB, []
        te.enable_offload(model, memory_budget=budget)
        optimizer = torch.optim.SGD(model.parameters())
        for model[-1].share in [0.25] * 3 + [share] * 3:
            start_measuring()
            x = torch.empty(16384, 2048, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(peak_bytes() > budget)
        return found

    @pytest.mark.filterwarnings("error:.*memory_budget")
    def test_later_steps_make_room_for_it(self):
        assert not any(self.overruns(3500, share=1.0))

    def test_a_step_that_it_takes_over_the_budget_says_why(self):
        with pytest.warns(UserWarning, match="memory_budget") as caught:
            assert self.overruns(3100, share=1.4)[:4] == [False, False, False, True]
        assert "experts get more tokens" in str(caught[0].message)
