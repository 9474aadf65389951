"""An offloaded weight, gradient or state tensor behaves as the device tensor that it stands for."""

import copy
import functools
import io
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.utils import parametrizations

import transformer_engine.pytorch as te
from tests.offload.state import (
    WEIGHT,
    WIDE,
    Deep,
    all_away,
    batch,
    check_state,
    everything,
    on_host,
    reading,
    train,
)
from tests.offload.stock import start_measuring
from tests.offload.test_streamed_state import LAYERS, noise, sgd, weights
from tests.support import DEVICE, MIB, Block, assert_same, loss_of, run_python, simcuda
from transformer_engine.pytorch.offload.platform.threads import LOCK

NAME = "layers.2.mlp.0.weight"
adamw = lambda model: torch.optim.AdamW(model.parameters())  # noqa: E731


def stored(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return io.BytesIO(file.getvalue())


# Where it is, and what shares its memory

SNAPSHOTS = {
    "cpu": lambda model: {k: v.cpu() for k, v in model.state_dict().items()},
    "to": lambda model: {k: v.detach().to("cpu") for k, v in model.named_parameters()},
    "clone": lambda model: {k: v.clone() for k, v in model.state_dict().items()},
    "data": lambda model: {k: v.data.clone() for k, v in model.named_parameters()},
    "deepcopy": lambda model: copy.deepcopy(model.state_dict()),
    "the model's deepcopy": lambda model: copy.deepcopy(model).state_dict(),
    "no copy": lambda model: model.state_dict(),
    "saved": lambda model: torch.load(stored(model.state_dict())),
    "pickled": lambda model: torch.load(stored(model), weights_only=False).state_dict(),
}


@pytest.mark.parametrize("snapshot", SNAPSHOTS)
def test_the_best_weights_are_kept_as_they_are_without_offloading(snapshot):
    def program(model):
        train(model, optimizer := sgd(model), 1)
        best = SNAPSHOTS[snapshot](model)
        train(model, optimizer, 1)
        devices = [value.device.type == "cpu" for value in best.values()]
        kept = on_host(dict(best))
        model.load_state_dict(best, strict=False)
        return [devices, kept, model(batch())]

    check_state(program)


def in_inference_mode(call):
    with torch.inference_mode():
        return call().clone()


USES = {
    "tensor": torch.tensor,
    "as_tensor": lambda w: torch.as_tensor(w, dtype=torch.float64),
    "as_subclass": lambda w: w.as_subclass(torch.Tensor),
    "Variable": torch.autograd.Variable,
    "new_tensor": lambda w: batch().new_tensor(w),
    "vmap": torch.vmap(torch.sum),
    "func.grad": torch.func.grad(lambda w: w.square().sum()),
    "copy": lambda w: [copy.copy(w), copy.copy(w.detach())],
    "format": lambda w: float(f"{w.data[0, 0]:.3f}"),
    "repr": lambda w: "requires_grad=True" in repr(w.data.clone().requires_grad_()),
    "a clone's graph": lambda w: torch.autograd.grad(w.clone().square().sum(), w),
    "a copy for inference": lambda w: in_inference_mode(lambda: copy.deepcopy(w)),
    "a slice's data": lambda w: w[:8].data.zero_().sum(),
    "a view's data": lambda w: w.view(-1).data.mul_(0.5).sum(),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("use", USES)
def test_no_way_to_read_or_write_a_weight_meets_the_placeholder(use):
    def program(model):
        train(model, sgd(model), 1)
        found = USES[use](model.get_parameter(NAME))
        is_there = not isinstance(found, torch.Tensor) or found.device.type == DEVICE
        found = on_host(found)
        return [found, is_there, model(batch()), model(batch())]

    check_state(program)


def test_a_weight_may_be_printed_in_its_layer_and_transposed_in_place():
    def program(model):
        layer, seen = model.layers[2].mlp[0], []
        layer.register_forward_hook(lambda *_: seen.append(hash(repr(layer.weight))))
        train(model, sgd(model), 1)
        model.zero_grad()
        with torch.no_grad():
            layer.weight.t_()
        return [seen, model(batch()), model(batch()), layer.weight]

    check_state(program)


@pytest.mark.cuda
def test_a_model_whose_weights_left_without_their_gradients_can_be_let_go():
    model = Deep()
    with all_away(model):
        loss_of(model(batch())).backward()
        expected = [p.grad.cpu() for p in model.parameters()]
        for parameter in model.parameters():
            parameter.data = parameter.data.cpu()
    assert_same([p.grad.cpu() for p in model.parameters()], expected)


def test_a_deep_copy_trains_by_itself_and_outlasts_the_handle():
    def program(model):
        train(model, sgd(model), 1)
        twins.append(copy.deepcopy(model))
        return train(twins[-1], adamw(twins[-1]))

    twins = []
    check_state(program, Deep(LAYERS["ours"]))
    assert {type(p) for p in twins[1].parameters()} == {nn.Parameter}
    assert_same(*(list(twin.parameters()) for twin in twins))


def test_a_state_dict_and_the_weights_see_each_others_writes():
    def program(model):
        entries = model.state_dict()
        norms = [p.data.norm() for p in model.parameters()]
        entries[NAME].mul_(0.5)
        loss = model(batch())
        for weight in weights(model):
            weight.data.clamp_(-0.01, 0.01)
        return [norms, loss, dict(entries)]

    check_state(program)


TIES = {
    "data": lambda first, second: setattr(second, "data", first.data),
    "parameter": lambda first, second: setattr(second, "data", first),
    "transposed": lambda first, second: setattr(second, "data", first.data.t()),
    "set_": torch.no_grad()(lambda first, second: second.set_(first)),
}


@pytest.mark.parametrize("tie", TIES)
def test_weights_that_are_tied_later_stay_tied(tie):
    def program(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        train(model, optimizer, 1)
        TIES[tie](model.weight(1), model.weight(3))
        twin = copy.deepcopy(model.state_dict())
        twin["layers.1.mlp.0.weight"].add_(1)
        return [train(model, optimizer, clip=0), dict(twin)]

    check_state(program)


@pytest.mark.parametrize("source", ["weight", "data", "entry", "gradient"])
def test_a_parameter_made_of_one_shares_its_memory(source):
    def program(model):
        model(batch()).backward()
        old = model.weight()
        data = {"data": old.data, "entry": model.state_dict()[NAME], "gradient": old.grad}
        model.layers[2].mlp[0].weight = new = nn.Parameter(data.get(source, old))
        assert type(new).__name__ == "Parameter" and new.is_leaf
        return [train(model, sgd(model)), old, old.grad]

    check_state(program)


@pytest.mark.parametrize("change", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_a_parametrization_may_be_added_in_the_middle_of_training(change):
    def program(model):
        train(model, sgd(model), 1)
        for layer in model.layers[1:4]:
            change(layer.mlp[0])
        return [train(model, sgd(model)), copy.deepcopy(model)(batch())]

    check_state(program)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.t_(),
        lambda t: t.unsqueeze_(0),
        lambda t: setattr(t, "data", t.double()),
        lambda t: setattr(t, "data", t[:2]),
    ],
)
def test_state_may_change_its_shape_and_dtype(change):
    def program(model):
        train(model, optimizer := sgd(model), 1)
        change(state := optimizer.state[model.weight()]["momentum_buffer"])
        model(batch()).backward()
        return [state.add_(1), list(state.stride())]

    check_state(program)


# Optimizers


def test_a_hook_before_a_load_sees_the_state_as_it_was_saved():
    def program(model):
        optimizer, seen = sgd(model), []
        saved = optimizer.state_dict()
        saved["state"] = {
            n: {"master": p.double() / 3} for n, p in enumerate(on_host(list(model.parameters())))
        }
        optimizer.register_load_state_dict_pre_hook(lambda _, state: seen.append(state["state"]))
        optimizer.load_state_dict(saved)
        model(batch()).backward()
        return [seen, optimizer.state_dict()["state"]]

    check_state(program)


@pytest.mark.parametrize("base", [torch.optim.AdamW, torch.optim.SGD])
def test_a_step_that_copies_its_parents_names_runs_once(base):
    base([torch.ones(1)])  # which makes torch wrap its step

    class Halving(base):
        @functools.wraps(base.step)
        def step(self):
            torch._foreach_mul_([p.grad for p in self.param_groups[0]["params"]], 0.5)
            return super().step()

    check_state(lambda model: train(model, Halving(model.parameters(), lr=0.1)))


# Other threads, and writers


@pytest.mark.parametrize(
    "options", [{"memory_budget": MIB}, {"num_layers": 3, "offload_weights": True}], ids=str
)
@pytest.mark.filterwarnings("ignore")
def test_a_thread_that_reads_changes_nothing_and_sees_no_placeholder(options):
    def program(model):
        torch.manual_seed(1)
        with reading(model, optimizer := adamw(model)) as seen:
            results = train(model, optimizer, steps=6, microbatches=1)
        assert seen and all(value == value for value in seen)
        return results

    model = Deep()
    expected = program(copy.deepcopy(model).to(DEVICE))
    with te.enable_offload(model, device=DEVICE, **options):
        assert_same(program(model), expected)


READS = {
    "norm": torch.norm,
    "cat": lambda w: torch.cat([w, w]),
    "foreach": lambda w: torch._foreach_norm([w])[0],
    "by keyword": lambda w: torch.sum(input=w),
    "tensor": torch.tensor,
    "data": lambda w: w.data,
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "repr": lambda w: torch.tensor(hash(repr(w))),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.filterwarnings("ignore")
def test_a_weight_may_become_ordinary_while_a_reader_waits_for_it(read):
    model = Deep().to(DEVICE)
    expected = on_host(READS[read](weight := model.weight(0)))
    with te.enable_offload(model, num_layers=3, offload_weights=True), ThreadPoolExecutor() as pool:
        loss = model(batch())
        assert type(weight) is not nn.Parameter
        with LOCK:
            found = pool.submit(READS[read], weight)
            assert wait([found], timeout=0.1).not_done
            weight.sum()
            assert type(weight) is nn.Parameter
        assert_same(on_host(found.result()), expected)
        loss.backward()


def test_a_layer_may_use_its_weight_while_another_thread_is_reading_it():
    is_reading = threading.Event()

    class Slow(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args, kwargs=None):
            is_reading.set()
            time.sleep(0.1)
            return args[0].sum()

    def program(model):
        sums, slow = [], torch.ones(1).as_subclass(Slow)

        def start_reading(linear, _):
            is_reading.clear()
            sums.append(pool.submit(torch.no_grad()(torch.add), linear.weight, slow))
            assert is_reading.wait(60)

        model.layers[2].mlp[0].register_forward_pre_hook(start_reading)
        with ThreadPoolExecutor() as pool:
            for _ in range(2):
                model(batch()).backward()
        return [[each.result() for each in sums], everything(model)]

    check_state(program)


def test_weights_may_come_in_a_subclass_of_list():
    class Several(list):
        pass

    check_state(lambda model: [model(batch()), torch.cat(Several(weights(model))), model(batch())])


def with_safetensors(state, path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file(state, path / "state")
    return lambda: safetensors.load_file(path / "state")


def with_async_save(state, path):
    future = dcp.async_save(state, checkpoint_id=path / "state", no_dist=True)
    loaded = {name: torch.empty(value.shape) for name, value in state.items()}
    return lambda: (
        future.result(),
        dcp.load(loaded, checkpoint_id=path / "state", no_dist=True),
        loaded,
    )[2]


def with_a_thread(state, path):
    clones = {name: value.detach().clone() for name, value in state.items()}
    (thread := threading.Thread(target=torch.save, args=(clones, path / "state"))).start()
    return lambda: thread.join() or torch.load(path / "state", map_location="cpu")


WRITERS = with_safetensors, with_async_save, with_a_thread


def all_state(model, optimizer):
    state = {name: value for name, value in model.state_dict().items() if "layers" in name}
    state["gradient"] = model.weight().grad
    moments = optimizer.state_dict()["state"]
    return state | {f"{n}.{key}": value for n in moments for key, value in moments[n].items()}


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.filterwarnings("ignore")
def test_a_writer_stores_the_values_of_its_own_step(write, tmp_path_factory):
    def program(model):
        train(model, optimizer := adamw(model), 1)
        load = write(all_state(model, optimizer), tmp_path_factory.mktemp("state"))
        return [train(model, optimizer, 1), load()]

    check_state(program)


@pytest.mark.filterwarnings("ignore")
def test_async_save_takes_parameters_and_views(tmp_path_factory):
    def program(model):
        state = dict(model.named_parameters(), view=model.weight().detach()[3:9].t())
        load = with_async_save(state, tmp_path_factory.mktemp("state"))
        return [train(model, adamw(model), 1), load()]

    check_state(program)


def test_a_pickled_model_loads_and_runs_without_this_package(tmp_path):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDE, WIDE), nn.Tanh()) for _ in range(6)))
    model.append(nn.LayerNorm(WIDE))
    with all_away(model) as model.handle:
        (y := model(x := noise())).sum().backward()
        torch.save([model, x, y], tmp_path / "model.pt")
        assert "removed" in repr(copy.deepcopy(model).handle)
    assert b"transformer_engine" not in (tmp_path / "model.pt").read_bytes()
    script = "import sys, torch; m, x, y = torch.load(sys.argv[1], weights_only=False)\n"
    (tmp_path / "load.py").write_text(script + "assert torch.equal(m(x), y) and m.handle is None")
    run_python(tmp_path / "load.py", tmp_path / "model.pt")


@pytest.mark.simulated
def test_a_checkpoint_that_the_device_could_not_hold_loads_on_the_host():
    model = Deep(depth=32)
    with all_away(model):
        torch.cuda.empty_cache()
        simcuda.native.put("memory_bytes", torch.cuda.memory_reserved() + 4 * MIB)
        assert torch.load(stored(model.state_dict()))[NAME].is_cpu


# What is made from them keeps to the budget


def assign_gradients(model, optimizer, _):
    for make in (
        lambda p: p.grad * 0.5,
        torch.ones_like,
        lambda p: torch.ones(p.shape, device=DEVICE),
    ):
        for weight in weights(model):
            weight.grad = make(weight)


def average_by_hand(model, optimizer, _):
    average = {name: value.detach().clone() for name, value in model.state_dict().items()}
    train(model, optimizer, 1, rows=4)
    return {name: 0.9 * average[name] + 0.1 * value for name, value in model.state_dict().items()}


def average_with_torch(model, optimizer, _):
    update = torch.optim.swa_utils.get_ema_multi_avg_fn()
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=update)
    for _ in range(2):
        train(model, optimizer, 1, rows=4)
        average.update_parameters(model)
    with torch.no_grad():
        return average(batch(4)), average


def forwards_that_share_a_backward(model, optimizer, _, autocast=False):
    for count in (2, 3):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = sum(model(batch(2)) for _ in range(count))
        loss.backward()


def lists(model, optimizer, _):
    return torch._foreach_sqrt([optimizer.state[p]["exp_avg_sq"] for p in weights(model)])


def resume(model, optimizer, _):
    optimizer.zero_grad()
    optimizer.state.clear()
    state, moments = get_state_dict(model, optimizer)
    set_state_dict(model, optimizer, model_state_dict=state, optim_state_dict=moments)


def save_model(model, optimizer, path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_model(model, path / "model")
    safetensors.load_model(model, path / "model")


def writing(write):
    return functools.wraps(write)(
        lambda model, optimizer, path: write(all_state(model, optimizer), path)()
    )


MAKERS = [
    *(assign_gradients, average_by_hand, average_with_torch, forwards_that_share_a_backward),
    *(lists, resume, save_model, *map(writing, WRITERS)),
]


@pytest.mark.cuda
@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("room", [48, 110], ids=["less than the weights", "more"])
@pytest.mark.parametrize("make", MAKERS)
def test_what_is_as_large_keeps_to_the_budget(make, room, tmp_path):
    model = Deep(depth=32)
    budget = start_measuring() + room * WEIGHT
    te.enable_offload(model, device=DEVICE, memory_budget=budget)
    train(model, optimizer := adamw(model), rows=4)
    kept = make(model, optimizer, tmp_path)
    train(model, optimizer, 1, rows=4)
    assert torch.cuda.max_memory_allocated() <= budget, kept is None


@pytest.mark.cuda
def test_resuming_before_the_first_step_keeps_to_the_budget():
    model = Deep(depth=32)
    budget = start_measuring() + 80 * WEIGHT
    te.enable_offload(model, device=DEVICE, memory_budget=budget)
    resume(model, adamw(model), None)
    assert torch.cuda.max_memory_allocated() <= budget


@pytest.mark.parametrize("layer", ["plain", "ours", "checkpointed", "on a side stream"])
def test_forwards_that_share_a_backward_keep_their_bits(layer):
    def program(model):
        for autocast in (False, True):
            forwards_that_share_a_backward(model, None, None, autocast)
        return everything(model)

    check_state(program, Deep(LAYERS[layer]))


@pytest.mark.cuda
def test_under_autocast_they_keep_to_the_budget_too():
    model = Deep(lambda: Block(WIDE, 2 * WIDE), depth=32)
    budget = start_measuring() + 90 * WEIGHT
    te.enable_offload(model, device=DEVICE, memory_budget=budget)
    forwards_that_share_a_backward(model, None, None, autocast=True)
    assert torch.cuda.max_memory_allocated() <= budget
