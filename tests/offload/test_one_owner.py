"""All the models and contexts of a device share one limit, one host budget and its stores."""

import copy
import gc

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.offload.state import WEIGHT, Deep, all_away, batch, on_host, train
from tests.offload.stock import start_measuring
from tests.offload.test_small_hosts import pinned_now, spilled_bytes
from tests.support import (
    DEVICE,
    MIB,
    Hooked,
    Offloaded,
    assert_same,
    loss_of,
    randn,
    run_python,
    stack,
    write_script,
)


class Pair(nn.ModuleList):
    def forward(self, ids):
        return sum(model(ids) for model in self)


@pytest.mark.cuda
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("room", [50, 160])
@pytest.mark.parametrize("budgets", ["the same", "the first", "the second"])
def test_two_models_under_one_optimizer_keep_to_the_lowest_budget(room, budgets):
    pair = Pair([Deep(depth=24), Deep(depth=12)])
    plain = copy.deepcopy(pair)
    budget = start_measuring() + room * WEIGHT
    given = {"the same": (budget, budget), "the first": (budget, "auto")}.get(budgets)
    for model, own in zip(pair, given or ("auto", budget)):
        te.enable_offload(model, memory_budget=own)
    pair.to(DEVICE)
    if budgets == "the second":  # which holds only once that model is on the device
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(1)
    found = train(pair, torch.optim.AdamW(pair.parameters()), 3, rows=4)
    assert torch.cuda.max_memory_allocated() <= budget
    torch.manual_seed(1)
    assert_same(found, train(plain.to(DEVICE), torch.optim.AdamW(plain.parameters()), 3, rows=4))


@pytest.mark.cuda
@pytest.mark.filterwarnings("error")
def test_a_frozen_teacher_makes_way_for_the_student():
    student, teacher = Deep(depth=12), Deep(depth=32).requires_grad_(False)
    budget = start_measuring() + 50 * WEIGHT
    handles = [
        te.enable_offload(m, device=DEVICE, memory_budget=budget) for m in (teacher, student)
    ]
    train(Pair([teacher, student]), torch.optim.AdamW(student.parameters()), 3, rows=4)
    assert torch.cuda.max_memory_allocated() <= budget
    assert handles[1].report().to_dict()["memory"]["streamed_optimizer_bytes"] > 0


@pytest.mark.filterwarnings("ignore:memory_budget")
@pytest.mark.parametrize("ending", ["removed", "dropped"])
def test_a_models_limit_ends_with_it(ending):
    first, second = Deep(), Deep()
    handle = te.enable_offload(first, device=DEVICE, memory_budget=MIB)
    with torch.autograd.set_multithreading_enabled(False):  # its thread would let go only later
        train(first, torch.optim.AdamW(first.parameters()), 1)
    if ending == "removed":
        handle.remove()
    del first, handle
    with te.enable_offload(second, device=DEVICE) as handle:
        second(batch()).backward()
        assert handle.report().to_dict()["streamed_weight_bytes"] == 0


def test_removing_one_of_two_leaves_the_other_training():
    def program(pair, remove):
        torch.manual_seed(1)
        optimizer = torch.optim.AdamW(pair.parameters())
        train(pair, optimizer, 1)
        remove()
        return train(pair, optimizer)

    pair = Pair([Deep(), Deep()])
    expected = program(copy.deepcopy(pair).to(DEVICE), lambda: None)
    with all_away(pair[0]) as first, all_away(pair[1]):
        assert_same(program(pair, first.remove), expected)
        assert type(pair[0].weight()) is nn.Parameter is not type(pair[1].weight())


@pytest.mark.cuda
@pytest.mark.parametrize("via", [Offloaded, Hooked])
@pytest.mark.parametrize("named_by", ["the environment", "one of them"])
def test_they_share_one_host_budget(via, named_by, monkeypatch):
    gc.collect()
    before, own = pinned_now(), [{}, {}]
    if named_by == "one of them":
        own[1] = {"host_budget": 3 * MIB}
    else:
        monkeypatch.setenv("NVTE_OFFLOAD_HOST_BUDGET", "3MiB")
    first, second = (via(stack(count=6), num_layers=5, **options) for options in own)
    for _ in range(2):
        loss_of(second(first(randn()))).backward()
    reported = [runner.report()["pinned_bytes"] for runner in (first, second)]
    assert 2 * MIB < pinned_now() - before <= 3 * MIB
    assert all(reported) and sum(reported) == pytest.approx(pinned_now() - before, abs=2)


def test_each_spills_to_its_own_directory(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("spill") for _ in range(2)]
    first, second = (
        Offloaded(stack(), num_layers=3, host_budget=0, offload_dir=f) for f in folders
    )
    loss = loss_of(second(first(randn())))
    loss.backward()
    assert all(map(spilled_bytes, folders))


@pytest.mark.parametrize("holds", ["nothing", "a state_dict", "a copy", "a graph"])
def test_the_last_handle_gives_back_the_pinned_memory_and_the_files(holds, tmp_path):
    gc.collect()
    before, model = pinned_now(), Deep()
    with all_away(model, host_budget=2 * MIB, offload_dir=tmp_path) as handle:
        train(model, torch.optim.AdamW(model.parameters()), rows=200)
        make = {"a state_dict": Deep.state_dict, "a copy": copy.deepcopy}.get(holds, id)
        held, loss = make(model), model(batch(200)) if holds == "a graph" else None
        assert spilled_bytes(tmp_path) and (DEVICE == "cpu" or pinned_now() > before)
    if loss is not None:
        with torch.autograd.set_multithreading_enabled(False):  # its thread would let go only later
            loss.backward()
        del loss
    gc.collect()
    assert (pinned_now(), spilled_bytes(tmp_path)) == (before, 0) and held
    assert handle.report().to_dict()["disk_bytes"] > 0


def test_the_last_handle_leaves_torch_as_it_was(tmp_path):
    script = """
        import timeit
        from tests.offload.state import *
        from torch.optim import Optimizer
        optimizers = sys.modules["torch.optim.optimizer"]
        torch.optim.AdamW([torch.ones(1)]).step()

        def looks():
            hooks = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
            lists = optimizers._foreach_supported_types, torch.serialization._package_registry
            check = torch._C._dispatch_dump("aten::_has_compatible_shallow_copy_type")
            functions = Optimizer.load_state_dict, torch.autograd._engine_run_backward
            routine = torch._C._dispatch_dump("aten::linalg_svdvals")
            switches = getattr(torch._C, "_cuda_setStream", None), torch.Stream.__enter__
            others = nn.Parameter.__new__, routine, *switches * (DEVICE == "cuda")
            return [*map(list, (*hooks, *lists)), check, *functions, *others]

        before, models = looks(), [Deep(), Deep()]
        attributes = [sorted(vars(module)) for module in models[0].modules()]
        with all_away(models[0]):
            with all_away(models[1]):
                for model in models:
                    train(model, torch.optim.AdamW(model.parameters()))
                average = copy.deepcopy(models[0])
            assert all(now != then for now, then in zip(looks(), before))
        assert looks() == before and "data_ptr" not in vars(torch.Tensor)
        assert attributes == [sorted(vars(module)) for module in models[0].modules()]
        assert not any(vars(p) for model in (*models, average) for p in model.parameters())
    """
    run_python(write_script(tmp_path, script))


MOVES = {
    "to": lambda model: model.to(DEVICE),
    "cuda": lambda model: model.cuda(),
    "to with a dtype": lambda model: model.double().to(DEVICE, torch.float32),
    "its parent": lambda model: nn.Sequential(model).cuda(),
    "child by child": lambda model: [child.cuda() for child in model.children()],
    "after a step on the CPU": lambda model: (model(batch().cpu()).backward(), model.cuda()),
}


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:memory_budget")
@pytest.mark.parametrize("move", MOVES)
def test_with_no_device_it_follows_a_trainers_move(move):
    def program(model):
        torch.manual_seed(1)
        MOVES[move](model)
        return on_host(train(model, torch.optim.AdamW(model.parameters()), rows=4))

    model = Deep(depth=32)
    plain, budget = copy.deepcopy(model), start_measuring() + 48 * WEIGHT
    te.enable_offload(model, memory_budget=budget)
    found = program(model)
    assert torch.cuda.max_memory_allocated() <= budget
    assert_same(found, program(plain))
