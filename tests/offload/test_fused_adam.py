"""``FusedAdam`` under ``memory_budget``, which steps it in slices and offloads its state."""

import copy
import importlib
import io
import warnings

import pytest
import torch

import transformer_engine.pytorch as te
from tests.offload.state import WIDE, Deep, all_away, batch, check_state, everything, train
from tests.offload.stock import peak_bytes, start_measuring
from tests.support import DEVICE, MIB, Block, assert_same, simcuda
from transformer_engine.pytorch.optimizers import FusedAdam

BF16 = torch.bfloat16
EIGHT_BYTES = {"master_weights": True, "store_param_remainders": True}
EIGHT_BYTES |= {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16}
SCALED = {"master_weights": True, "master_weight_dtype": torch.float16}
SCALED |= {"exp_avg_dtype": torch.uint8, "exp_avg_sq_dtype": torch.float16}
HIDDEN = 4 * WIDE  # so that even a weight's FP8 moment is large enough to move


def narrow():
    return Deep(lambda: Block(WIDE, HIDDEN), depth=3).to(BF16)


class WithItsOwnStep(FusedAdam):
    def step(self):
        super().step()


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "options", "state_bytes"),
    [
        (FusedAdam, {"master_weights": True, "capturable": True}, 12),
        (FusedAdam, EIGHT_BYTES, 6),
        (FusedAdam, SCALED, 5),
        (WithItsOwnStep, EIGHT_BYTES, 6),
    ],
    ids=["capturable", "8 bytes", "scaled", "a subclass"],
)
def test_training_and_resuming_keep_their_bits(kind, options, state_bytes):
    alive = []

    def program(model):
        optimizer = kind([{"params": model.parameters()}, {"params": []}], **options)
        first = train(model, optimizer, microbatches=1)
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        optimizer = kind([{"params": model.parameters()}, {"params": []}], **options)
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
        alive[:] = [optimizer]
        second = train(model, optimizer, steps=1, microbatches=1)
        assert [group["step"] for group in optimizer.param_groups] == [3, 3]
        return first, second

    memory = check_state(program, narrow())["memory"]
    assert memory["streamed_optimizer_bytes"] >= 6 * WIDE * HIDDEN * state_bytes


@pytest.mark.cuda
def test_tritons_kernel_is_given_each_slice(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("NVTE_TRITON", "1")
    if simcuda:  # whose interpreter takes its time for each block
        kernel = importlib.import_module("transformer_engine.pytorch.kernels.triton.adam")
        monkeypatch.setattr(kernel, "_BLOCK", 2**16)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Triton")
        model = Deep(lambda: Block(WIDE, 2 * WIDE), depth=3).to(BF16)
        check_state(lambda m: train(m, FusedAdam(m.parameters(), **EIGHT_BYTES), 2, 1), model)


def test_decoupled_gradients():
    def program(model):
        optimizer = FusedAdam(model.parameters(), use_decoupled_grad=True, **EIGHT_BYTES)
        for _ in range(2):
            model(batch()).backward()
            for param in list(model.parameters())[1:]:
                param.decoupled_grad, param.grad = param.grad.float(), None
            optimizer.step()
        return everything(model, optimizer)

    check_state(program, narrow())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_overflow_in_one_slice_skips_them_all():
    def program(model):
        optimizer = FusedAdam(model.parameters(), capturable=True, eps=1.0)
        scaler = torch.amp.GradScaler(DEVICE)
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(model(batch())).backward()
            model.weight(-1).grad[0, 0] = torch.inf if step == 1 else 0
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.param_groups[0]["step"] == 2
        return everything(model, optimizer)

    check_state(program)


def test_the_state_is_ordinary_again_after_remove():
    model = narrow()
    with all_away(model):
        optimizer = FusedAdam(model.parameters(), **SCALED)
        expected = train(model, optimizer, 1, 1)[1][1]
    state = optimizer.state[model.weight()]
    assert type(state["exp_avg"]._data) is type(state["exp_avg_sq"]) is torch.Tensor
    saved = optimizer.state_dict()["state"]
    assert_same({k: {n: t.cpu() for n, t in v.items()} for k, v in saved.items()}, expected)


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{"master_weights": True}, EIGHT_BYTES], ids=["14", "8"])
@pytest.mark.parametrize("room", [20 * MIB, 48 * MIB])
def test_state_that_is_larger_than_two_moments_stays_within_the_budget(options, room):
    model = Deep(lambda: Block(WIDE, HIDDEN), depth=12).to(BF16)  # of 7 MiB
    saved = None
    for _ in range(2):
        twin = copy.deepcopy(model)
        budget = start_measuring() + room
        with te.enable_offload(twin, device=DEVICE, memory_budget=budget):
            optimizer = FusedAdam(twin.parameters(), **options)
            if saved is not None:
                optimizer.load_state_dict(saved)
            for _ in range(2):
                twin(batch()).backward()
                optimizer.step()
                optimizer.zero_grad()
            torch.save(optimizer.state_dict(), file := io.BytesIO())
            assert peak_bytes() <= budget
            saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
        del twin, optimizer
