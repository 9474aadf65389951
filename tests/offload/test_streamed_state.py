"""Weights and gradients that live off the device, under whatever the user does to them."""

import copy
import functools
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import transformer_engine.pytorch as te
from tests.offload import writers
from tests.offload.quantised import import_bitsandbytes
from tests.offload.state import (
    WEIGHT,
    WIDE,
    Deep,
    all_away,
    batch,
    check_state,
    everything,
    on_host,
    train,
)
from tests.offload.stock import start_measuring
from tests.support import (
    DEVICE,
    Block,
    assert_same,
    give_main_grads,
    on_side_stream,
    randn,
    simcuda,
)


def noise():
    return randn(WIDE, WIDE) / 20


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)


def assign(tensor, name, value):
    setattr(tensor, name, value)


def in_place_through_data(tensor):
    tensor.data += noise()


def swap_and_restore(tensor):
    original, tensor.data = tensor.data, noise()
    total = tensor.sum()
    tensor.data = original
    return total


def lend_as_data(tensor):
    other = noise()
    other.data = tensor
    return other.mul_(2)


USES = {
    "sum": lambda t: t.sum(),
    "a row": lambda t: t[3],
    "list": lambda t: t.view(-1)[:4].tolist(),
    "numpy": lambda t: torch.from_numpy(t.detach().cpu().numpy()),
    "text": lambda t: [ord(each) for each in repr(t)],
    "geometry": lambda t: [*t.stride(), t.is_contiguous(), t.nbytes, t.device.type == DEVICE],
    "like": lambda t: [torch.ones_like(t), torch.ones_like(t).stride(), t.new_zeros(2)],
    "cat": lambda t: torch.cat([t, t.t()]),
    "copy_": lambda t: t.copy_(noise()),
    "copy_ from the host": lambda t: t.copy_(noise().cpu()),
    "a row in place": lambda t: t[3].mul_(2),
    "setitem": lambda t: t.__setitem__((slice(2), 5), 1.0),
    "transposed in place": lambda t: t.detach().t()[1].zero_(),
    "out": lambda t: torch.mul(noise(), 2, out=t),
    "init": lambda t: nn.init.normal_(t, std=0.02),
    "foreach": lambda t: torch._foreach_lerp_([t], [noise()], 0.5)[0],
    "data in place": lambda t: t.data.mul_(2),
    "data +=": in_place_through_data,
    "data =": lambda t: assign(t, "data", noise()),
    "another's data": lend_as_data,
    "another's data, detached": lambda t: lend_as_data(t.detach()[1:]),
    "another's data, in inference": torch.inference_mode()(lend_as_data),
    "swap and restore": swap_and_restore,
    "storage": lambda t: t.untyped_storage().copy_(noise().untyped_storage()).nbytes(),
    "deepcopy": copy.deepcopy,
}


@pytest.mark.long
@pytest.mark.parametrize("kind", ["weight", "gradient", "state"])
@pytest.mark.parametrize("use", USES)
def test_reading_and_writing_between_any_two_calls(kind, use):
    def program(model):
        optimizer, weight = sgd(model), model.weight()
        train(model, optimizer, 1)
        for act in (lambda: model(batch()).backward(), optimizer.step) * 2:
            tensor = {"weight": weight, "gradient": weight.grad}.get(kind)
            with torch.no_grad():
                buffer = optimizer.state[weight]["momentum_buffer"]
                yield on_host(USES[use](buffer if tensor is None else tensor))
            del tensor, buffer
            act()
        yield everything(model, optimizer)

    check_state(lambda model: list(program(model)))


@pytest.mark.cuda
def test_a_write_to_the_hosts_copy_is_not_taken_for_one_that_a_layer_made():
    def program(model):
        for _ in range(3):
            model(batch()).backward()
        for weight in weights(model):
            USES["storage"](weight)
        model(batch()).backward()
        return everything(model)

    check_state(program)


@pytest.mark.long
@pytest.mark.parametrize("view", ["detach", "data", "row", "state_dict", "gradient"])
def test_a_view_that_is_held_stays_true_in_both_directions(view):
    def program(model):
        optimizer, weight = sgd(model), model.weight()
        model(batch()).backward()
        held = {
            "detach": weight.detach,
            "data": lambda: weight.data,
            "row": lambda: weight.detach()[2],
            "state_dict": lambda: model.state_dict()["layers.2.mlp.0.weight"],
            "gradient": lambda: weight.grad,
        }[view]()
        for _ in range(2):
            held.mul_(1.5)
            model(batch()).backward()
            optimizer.step()
            yield on_host([held, weight.sum()])
        del held
        yield train(model, optimizer)

    check_state(lambda model: list(program(model)))


def test_a_gradient_may_be_replaced():
    def program(model):
        optimizer = sgd(model)
        for _ in range(2):
            model(batch()).backward()
            model.weight(1).grad, model.weight(2).grad = noise(), None
            model.weight(3).grad = model.weight(3).grad / 2
            model(batch()).backward()
            optimizer.step()
        return everything(model, optimizer)

    check_state(program)


def test_a_change_that_an_offloaded_tensor_cannot_make_raises_and_loses_nothing():
    model = Deep()
    with all_away(model):
        model(batch()).backward()
        gradient = model.weight().grad
        before = on_host(gradient)
        with pytest.raises(RuntimeError, match=r"Assign to \.data"):
            gradient.resize_(2 * WIDE, WIDE)
        with pytest.raises(RuntimeError, match=r"Assign to \.grad"):
            gradient.data = torch.empty(WIDE, WIDE, device="meta")
        assert_same(gradient.cpu(), before)


@pytest.mark.parametrize("write", ["in place", "detached"])
def test_a_weight_that_changes_before_its_backward_still_raises(write):
    model = Deep()
    with all_away(model, recompute=False):
        loss = model(batch())
        with torch.no_grad():
            (model.weight() if write == "in place" else model.weight().detach()).mul_(2)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_penalty_on_the_weights(when):
    def program(model):
        optimizer = sgd(model)
        train(model, optimizer, 1)
        for _ in range(2):
            loss = model(batch()) if when == "after" else 0
            loss = loss + sum((each * each).sum() + each.t().sin().sum() for each in weights(model))
            (loss + (model(batch()) if when == "before" else 0)).backward()
            optimizer.step()
        return everything(model, optimizer)

    check_state(program)


def weights(model):
    return [each for each in model.layers.parameters() if each.dim() == 2]


@pytest.mark.parametrize("how", ["grad", "unused", "inputs", "second derivative"])
def test_gradients_that_are_asked_for_by_name(how):
    def program(model):
        model(batch()).backward()
        loss = model(batch())
        if how == "inputs":
            loss.backward(inputs=weights(model)[2:])
        elif how == "unused":
            loss = model.weight(1).sum()
            return torch.autograd.grad(loss, weights(model), materialize_grads=True)
        else:
            found = torch.autograd.grad(loss, weights(model), create_graph=how != "grad")
            if how == "grad":
                return found
            sum(each.square().sum() for each in found).backward()
        return everything(model)

    check_state(program)


MIXED_CALLS = {
    "with a weight": lambda some, last: torch.cat([*some, last]),
    "with a gradient": lambda some, last: torch.cat([*some, last.grad]),
    "in place": lambda some, last: some[0].add_(last.grad).sum(),
    "on lists": lambda some, last: torch._foreach_add_(some, [w.grad for w in some])[0].sum(),
}


@pytest.mark.long
@pytest.mark.parametrize("were_held", [False, True])
@pytest.mark.parametrize("call", MIXED_CALLS)
def test_fetching_one_argument_does_not_send_the_others_away(call, were_held):
    """A weight that was held stays on the device, with no guard to hear of its next use."""

    def program(model):
        model(batch()).backward()
        *some, last = weights(model)
        with torch.no_grad():
            if were_held:
                held = [each.data for each in some]
                torch.cat(some)
                del held
            result = MIXED_CALLS[call](some, last)
        return result, model(batch()), everything(model)

    check_state(program)


class Restless(Block):
    """It changes its weight while it runs, in a way that counts no version."""

    def forward(self, x):
        self.mlp[0].weight.data.clamp_(-0.05, 0.05).mul_(1.01)
        return super().forward(x)


class WithAKernel(Block):
    """The same after the weight's use, by a kernel that torch cannot see if there is a stand-in."""

    def forward(self, x):
        y = super().forward(x)
        (writers.UNSEEN or writers.SEEN)[0](self.mlp[0].weight)
        return y


class Checkpointed(Block):
    def __init__(self, **options):
        super().__init__(WIDE, WIDE)
        self.options = options

    def forward(self, x):
        return checkpoint(super().forward, x, **self.options)


class OnTheSide(Block):
    def forward(self, x):
        y, join = on_side_stream(super().forward, x)
        join()
        return y


class Borrowing(Deep):
    """A layer and the loss both use a weight of a layer whose turn it is not."""

    def forward(self, ids):
        x = self.embed(ids)
        self.layers[3].extra = lambda y: F.linear(y, self.weight(0))
        for layer in self.layers:
            x = layer(x)
        logits = self.head(x) @ self.weight(1) + F.linear(x, self.weight(4))
        return F.cross_entropy(logits, ids)


class WithAnExtra(Block):
    def forward(self, x):
        return super().forward(x) + getattr(self, "extra", torch.sin)(self.norm(x))


@pytest.mark.long
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("rows", [16, 200], ids=["whole", "in tiles"])
def test_a_weight_may_be_used_outside_its_layer(autocast, rows):
    def program(model):
        for _ in range(3):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                loss = model(batch(rows))
            loss.backward()
        return everything(model)

    check_state(program, Borrowing(lambda: WithAnExtra(WIDE, WIDE)))


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
LAYERS = {
    "plain": lambda: Block(WIDE, WIDE, dropout=0.1),
    "restless": lambda: Restless(WIDE, WIDE),
    "with a kernel": lambda: WithAKernel(WIDE, WIDE),
    "ours": lambda: te.LayerNormMLP(WIDE, WIDE, device="cpu"),
    "checkpointed": lambda: Checkpointed(use_reentrant=False),
    "reentrant": lambda: Checkpointed(use_reentrant=True),
    "selective": lambda: Checkpointed(use_reentrant=False, context_fn=SELECTIVE),
    "on a side stream": lambda: OnTheSide(WIDE, WIDE),
}


@pytest.mark.parametrize("layer", ["plain", "checkpointed", "on a side stream"])
def test_a_second_derivative_through_kinds_of_layer(layer):
    """What a checkpoint hands back of a weight has no link to the Parameter but its memory."""

    def program(model):
        for _ in range(2):
            with torch.autograd.set_multithreading_enabled(False):
                loss = model(batch())
                (slope,) = torch.autograd.grad(loss, model.embed.weight, create_graph=True)
                slope.square().sum().backward()
        return everything(model)

    check_state(program, Deep(LAYERS[layer]))


@pytest.mark.long
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("rows", [16, 200], ids=["whole", "in tiles"])
def test_kinds_of_layer_train_and_evaluate(layer, autocast, rows):
    def program(model):
        optimizer = torch.optim.AdamW(model.parameters())
        for mode in (torch.no_grad, torch.inference_mode):
            for _ in range(2):
                with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                    loss = model(batch(rows))
                loss.backward()
            optimizer.step()
            with mode(), torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                yield on_host([model(batch()), weights(model)[3].t().sum(0)])
                assert torch.is_autocast_cache_enabled()
        yield everything(model, optimizer)

    check_state(lambda model: list(program(model)), Deep(LAYERS[layer]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_each_layer(reentrant):
    class Around(Deep):
        def forward(self, ids):
            x = self.embed(ids)
            for layer in self.layers:
                x = checkpoint(layer, x, use_reentrant=reentrant)
            return self.head(x).square().mean()

    check_state(lambda model: train(model, sgd(model)), Around())


def test_a_compiled_model():
    def program(model):
        torch.compiler.reset()
        return train(torch.compile(model, backend="aot_eager"), sgd(model))

    check_state(program)


def test_a_weight_that_is_held_keeps_its_cast():
    def program(model):
        held = model.weight().data
        with torch.autocast(DEVICE, torch.bfloat16):
            return [model(batch()), F.linear(held, model.weight())]

    check_state(program)


def test_a_step_after_a_failed_backward_is_not_lost():
    """The layer that it failed in still has its weights, and a fused step counts no version."""

    class Unknown(torch.optim.SGD):
        def step(self):
            super().step()

    def fail(_):
        raise KeyError

    def program(model):
        model(batch()).backward()
        hook = model.weight().register_hook(fail)
        with pytest.raises(KeyError):
            model(batch()).backward()
        hook.remove()
        for parameter in model.parameters():
            parameter.grad.fill_(0.01)
        Unknown(model.parameters(), lr=1, fused=True).step()
        return [model(batch()), list(model.parameters())]

    check_state(program)


@pytest.mark.parametrize("backward_inside", [False, True])
def test_two_forwards_in_one_autocast_block_share_each_cast(backward_inside):
    """Their gradients then add up in 16 bits."""

    def program(model):
        for _ in range(2):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(batch()) + model(batch()) + F.linear(noise(), model.weight()).sum()
                if backward_inside:
                    loss.backward()
            if not backward_inside:
                loss.backward()
        return everything(model)

    check_state(program)


@pytest.mark.cuda
@pytest.mark.parametrize("room", [0.8, 1.6], ids=["streamed", "staying"])
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("recompute", [True, False])
def test_autocasts_copies_stay_within_the_budget(room, checkpointed, recompute):
    """They are half the size of the model, and its cache would hold them all."""
    model = Deep(lambda: Block(WIDE, 2 * WIDE), depth=32)
    for layer in model.layers if checkpointed else ():
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    budget = start_measuring() + int(room * 128 * WEIGHT)
    te.enable_offload(model, device=DEVICE, memory_budget=budget, recompute=recompute)
    for forwards in (1, 1, 2):
        with torch.autocast(DEVICE, torch.bfloat16):
            with torch.no_grad():
                model(batch(2))
            loss = sum(model(batch(2)) for _ in range(forwards))
        if forwards == 1:
            loss.backward()
    assert torch.cuda.max_memory_allocated() <= budget


def test_main_grad_is_the_users():
    def program(model):
        flat = give_main_grads(model.layers)
        optimizer = sgd(model)
        for _ in range(2):
            for _ in range(2):
                model(batch()).backward()
            for weight in weights(model):
                weight.grad = weight.main_grad.clone()
            optimizer.step()
            optimizer.zero_grad()
        return [flat, everything(model, optimizer)]

    options = {"fuse_wgrad_accumulation": True, "device": "cpu"}
    check_state(program, Deep(lambda: te.LayerNormMLP(WIDE, WIDE, **options)))


def test_a_weight_that_two_layers_share_stays_and_its_state_leaves():
    model = Deep(depth=6)
    model.layers[4].mlp[0].weight = model.weight(1)
    report = check_state(lambda model: train(model, sgd(model)), model)
    assert report["streamed_weight_bytes"] == 11 * WEIGHT  # with the embedding
    assert report["memory"]["streamed_optimizer_bytes"] == 12 * WEIGHT


def reassign(model):
    model.load_state_dict({k: v / 2 for k, v in model.state_dict().items()}, assign=True)


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False).to(DEVICE)(batch())


CHANGES = {
    "to the device": lambda model: model.to(DEVICE).float(),
    "to float64": lambda model: model.double(),
    "to the host and back": lambda model: model.cpu().to(DEVICE),
    "assign": reassign,
    "assign its own": lambda model: model.load_state_dict(model.state_dict(), assign=True),
    "freeze": lambda model: model.layers[1:3].requires_grad_(False),
    "a new weight": lambda model: assign(model.layers[1].mlp[0], "weight", nn.Parameter(noise())),
    "deepcopy": lambda model: copy.deepcopy(model).to(DEVICE)(batch()),
    "pickle": pickled,
}


@pytest.mark.long
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_model_does_not_end_the_streaming(change):
    def program(model):
        train(model, sgd(model), 1)
        result = CHANGES[change](model)
        gradients = on_host([each.grad for each in model.parameters()])
        model.zero_grad()
        is_loss = isinstance(result, torch.Tensor)
        return [is_loss and result, gradients, train(model, sgd(model))]

    model = Deep(depth=8)
    report = check_state(program, model)
    assert report["streamed_weight_bytes"] >= 12 * WEIGHT


@pytest.mark.cuda
@pytest.mark.parametrize("change", [name for name in CHANGES if name not in ("deepcopy", "pickle")])
def test_no_change_brings_all_the_weights_to_the_device(change):
    model = Deep(depth=32)
    with all_away(model):
        train(model, sgd(model), 1, rows=4)
        before = start_measuring()
        CHANGES[change](model)
        model(batch(4))
        assert torch.cuda.max_memory_allocated() < before + 32 * WEIGHT


@pytest.mark.parametrize(
    "options", [{"memory_budget": 1 << 20}, {"offload_weights": True}], ids=str
)
@pytest.mark.filterwarnings("ignore")
def test_adapters_are_added_swapped_and_merged(options):
    peft = pytest.importorskip("peft")

    def program(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules=r".*mlp\.[03]", init_lora_weights=False)
        adapted = peft.get_peft_model(model, config)
        adapted.add_adapter("other", copy.deepcopy(config))
        for name in ("default", "other"):
            adapted.set_adapter(name)
            yield train(adapted, sgd(adapted), 1, microbatches=1)
        adapted.merge_adapter()
        yield adapted(batch())
        with adapted.disable_adapter():
            yield adapted(batch())
        merged = adapted.merge_and_unload(safe_merge=True)
        yield merged(batch())
        yield dict(merged.state_dict())

    model = Deep().requires_grad_(False)
    expected = on_host(list(program(copy.deepcopy(model).to(DEVICE))))
    with te.enable_offload(model, device=DEVICE, **options) as handle:
        assert_same(on_host(list(program(model))), expected)
        is_streamed = DEVICE == "cuda" or "memory_budget" in options
        assert (handle.report().to_dict()["streamed_weight_bytes"] > 0) == is_streamed


def test_a_model_that_is_dropped_frees_its_host_buffers():
    model = Deep()
    optimizer = sgd(model)
    with pytest.warns(UserWarning, match="memory_budget"):
        te.enable_offload(model, device=DEVICE, memory_budget="1MiB")
        with torch.autograd.set_multithreading_enabled(False):  # its thread would let go only later
            train(model, optimizer)
    refs = [weakref.ref(each) for each in (model, model.weight(), model.weight().grad.handle)]
    del model, optimizer
    gc.collect()
    assert [ref() for ref in refs] == [None] * 3


@pytest.mark.filterwarnings("ignore:memory_budget")
@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_model_that_is_dropped_after_a_failed_backward_is_freed(error):
    def fail(_):
        raise error

    model = Deep()
    te.enable_offload(model, device=DEVICE, memory_budget="1MiB")
    with torch.autograd.set_multithreading_enabled(False):  # its thread would let go only later
        model(batch()).backward()
        model.weight().register_hook(fail)
        with pytest.raises(error):
            model(batch()).backward()
        torch.ones((), requires_grad=True).sin().backward()  # it empties autograd's queue
    weight = weakref.ref(model.weight())
    del model
    gc.collect()
    assert weight() is None


def fp8_layer():
    with te.fp8_model_init():
        return Adapter(te.Linear(2 * WIDE, 2 * WIDE, device="cpu"))


def torchao_layer():
    quantization = pytest.importorskip("torchao.quantization")
    layer = Adapter(nn.Linear(2 * WIDE, 2 * WIDE))
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    return layer


def four_bit_layer():
    bnb = import_bitsandbytes()
    options = {"bias": False, "compute_dtype": torch.float32, "quant_type": "nf4"}
    return Adapter(bnb.nn.Linear4bit(4 * WIDE, 2 * WIDE, **options))


class Adapter(nn.Module):
    """A small trained part around a frozen one."""

    def __init__(self, frozen):
        super().__init__()
        self.frozen = frozen.requires_grad_(False)
        self.gain = nn.Parameter(torch.ones(WIDE))

    def forward(self, x):
        wide = (x * self.gain).repeat(1, self.frozen.in_features // WIDE)
        return x + self.frozen(wide)[:, :WIDE]


QUANTISED = [fp8_layer, torchao_layer, pytest.param(four_bit_layer, marks=pytest.mark.cpu)]


@pytest.mark.parametrize("layer", QUANTISED)
@pytest.mark.filterwarnings("ignore")
def test_quantised_frozen_weights_stream(layer):
    def program(model):
        optimizer = torch.optim.AdamW([each.gain for each in model.layers])
        for _ in range(2):
            with te.fp8_autocast(layer is fp8_layer):
                loss = model.to(DEVICE)(batch())
            if (
                DEVICE == "cuda"
                and type(model.layers[2].frozen.weight.detach()) is not torch.Tensor
            ):
                held.append(torch.cuda.memory_allocated())
            loss.backward()
            optimizer.step()
        file = io.BytesIO()
        torch.save(model.state_dict(), file)
        model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False), False)
        return [loss, model(batch()), [each.gain for each in model.layers]]

    held = []
    report = check_state(program, Deep(layer, depth=8).to("cpu"))
    assert report["streamed_weight_bytes"] == 9 * WEIGHT  # with the embedding
    assert DEVICE == "cpu" or held[-1] < held[0] - 6 * WEIGHT


@pytest.mark.simulated
@pytest.mark.parametrize("rows", [16, 200], ids=["whole", "in tiles"])
def test_a_pass_sends_no_weight_back(rows):
    model = Deep().requires_grad_(False)
    model.layers[0].norm.requires_grad_()
    with all_away(model):
        model(batch(rows)).backward()  # whose plan offloads the embedding too
        for _ in range(3):
            with simcuda.trace() as spans:
                model(batch(rows)).backward()
            assert WEIGHT not in [each.bytes for each in spans if each.engine == "to_host"]


@pytest.mark.parametrize("when", ["between steps", "in its layer"])
def test_a_weight_may_be_set_to_other_memory(when):
    def program(model):
        @torch.no_grad()
        def replace(*_):
            model.weight().set_(noise())

        if when == "in its layer":
            model.layers[2].norm.register_forward_hook(replace)
        for _ in range(3):
            model(batch()).backward()
            if when == "between steps":
                replace()
        return everything(model)

    check_state(program)
