"""Layouts, subclasses, aliasing and in-place changes."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import transformer_engine.pytorch as te
from tests.support import (
    DEVICE,
    KIB,
    MIB,
    Lambda,
    Offloaded,
    assert_same,
    check_offloading,
    check_program,
    randn,
    simcuda,
    stack,
)

pytestmark = pytest.mark.filterwarnings("ignore:Offloading is on")


class Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, tensors, received):
        ctx.save_for_backward(*tensors)
        ctx.received = received
        return x + 1

    @staticmethod
    def backward(ctx, grad):
        ctx.received.extend(ctx.saved_tensors)
        return grad, None, None


def round_trip(*makers):
    """Saves the tensors that each maker gives, one node for each. Only the graph holds them."""
    received, (context, _) = [], te.get_cpu_offload_context(True, 1, 1)
    y = randn(1, grad=True)
    with context:
        for make in makers:
            y = Save.apply(y, make(), received)
    y.backward()
    return received, context.report().to_dict()


def square(dtype=torch.float32):
    return randn(512, 512).mul(9).to(dtype)


LAYOUTS = {
    "transposed": (lambda: square().t(), MIB),
    "channels last": (lambda: randn(4, 16, 64, 64).to(memory_format=torch.channels_last), MIB),
    "third of a packed qkv": (lambda: randn(256, 3, 256)[:, 1], 768 * KIB),
    "padded rows": (lambda: square()[:, :500], MIB),
    "expanded": (lambda: randn(1, 65536).expand(8, -1), 256 * KIB),
    "small and expanded": (lambda: randn(1, 256).expand(4096, -1), 0),
    "overlapping": (lambda: randn(65536).unfold(0, 8, 2), 256 * KIB),
    "conj": (lambda: square(torch.complex64).conj(), 2 * MIB),
    "neg": (lambda: torch.complex(square(), square()).conj().imag, 2 * MIB),
    "scalar": (lambda: square().sum(), 0),
    "empty": (lambda: square()[:0], 0),
    "bool": (lambda: square() > 0, 256 * KIB),
    "int64": (lambda: square(torch.int64), 2 * MIB),
    "bfloat16": (lambda: square(torch.bfloat16), 512 * KIB),
    "float8": (lambda: square(torch.float8_e4m3fn), 256 * KIB),
    "range of a huge storage": (lambda: randn(2**21)[131073 : 131073 + 65536], 256 * KIB + 4),
    "thin column of a huge storage": (lambda: randn(2048, 1024)[:, :32], 0),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_tensor_comes_back_as_it_left(name):
    make, moved = LAYOUTS[name]
    expected = make()
    (back,), report = round_trip(lambda: torch.manual_seed(0) and [make()])

    def form(t):
        return t.dtype, t.device, t.shape, t.stride(), t.is_conj(), t.is_neg(), t.data_ptr() % 64

    assert form(back) == form(expected) and report["freed_bytes"] == moved
    assert_same(*(t.float() if t.itemsize == 1 else t for t in (back, expected)))


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:.*nested")
def test_exotic_tensors_pass_through():
    with FakeTensorMode():
        fake = torch.empty(512, 512)
    exotic = [
        square().to_sparse(),
        torch.nested.nested_tensor([square()]),
        square().to("meta"),
        fake,
    ]
    back, report = round_trip(lambda: exotic)
    assert report["offloaded_bytes"] == 0
    assert (
        back[0].is_sparse and back[1].is_nested and back[2].is_meta and type(back[3]) is type(fake)
    )


@pytest.mark.cuda
def test_cpu_tensors_in_a_cuda_model_pass_through():
    on_host = square().cpu()
    back, report = round_trip(lambda: [square(), on_host])
    assert back[1].data_ptr() == on_host.data_ptr() and report["offloaded_bytes"] == MIB


def test_wrapper_subclasses_keep_their_type_and_travel_small():
    values = square()
    held = te.Float8Tensor.to_float8(values, fp8_dtype=torch.float8_e5m2)
    back, report = round_trip(lambda: [held.clone().t(), TwoTensor(values + 1, values + 2), held])
    assert [type(tensor) for tensor in back] == [te.Float8Tensor, TwoTensor, te.Float8Tensor]
    assert_same([back[0].dequantize().t(), back[1].b], [held.dequantize(), values + 2])
    assert report["freed_bytes"] == 256 * KIB + 2 * MIB


@pytest.mark.parametrize("order", [1, -1])
def test_views_of_one_storage_move_once(order):
    def views():
        base = square()
        pending.extend([base[200:], base.t(), base[:100]][::order])
        return []

    pending = []
    back, report = round_trip(views, *[lambda: [pending.pop()]] * 3)
    assert report["freed_bytes"] == MIB == report["offloaded_bytes"]
    assert len({tensor.untyped_storage().data_ptr() for tensor in back}) == 1


def test_a_range_that_has_left_does_not_stand_for_the_whole():
    base, received = square(), []
    runner = Offloaded(
        [
            lambda x: Save.apply(x, [base[:100]], received),
            lambda x: Save.apply(x, [base], received),
        ],
        num_layers=2,
    )
    y, expected = runner(randn(1, grad=True)), base.clone()
    base = None
    y.backward()
    assert_same(received, [expected, expected[:100]])


def test_reused_addresses_are_not_confused():
    back, _ = round_trip(*[lambda n=n: [torch.full((65536,), n, device=DEVICE)] for n in range(50)])
    assert [tensor.unique().item() for tensor in back] == list(range(50))[::-1]


def test_a_refilled_buffer_is_sent_again():
    def program(runner):
        buffer, grads = randn(), []
        for _ in range(3):
            buffer.data.normal_()
            x = randn(grad=True)
            runner(x, [lambda x: x * buffer, torch.sin]).sum().backward()
            grads.append(x.grad)
        return grads

    check_program(program, num_layers=2, model_layers=2)


@pytest.mark.parametrize("when", ["before", "during", "after", "not offloaded"])
@pytest.mark.parametrize("what", ["activation", "small", "weight", "wrapper"])
def test_an_in_place_change_raises(when, what):
    victim = {
        "activation": lambda: randn(grad=True) + 1,
        "small": lambda: randn(1, 1),
        "weight": lambda: nn.Parameter(randn()),
        "wrapper": lambda: TwoTensor(randn(), randn()),
    }[what]()

    def change_if(moment):
        if moment == when or (moment, when) == ("after", "not offloaded"):
            with torch.no_grad():
                victim.mul_(2)

    def first(x):
        y = Save.apply(x, [victim], [])
        change_if("before")
        return y

    count = 0 if when == "not offloaded" else 1
    layers = [first, lambda x: change_if("during") or x.sin(), torch.sin]
    y = Offloaded(layers, num_layers=count, offload_weights=True)(randn(grad=True))
    change_if("after")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    if simcuda and when in ("during", "after"):  # the test's own write may race with the copy
        simcuda.take_races()


@pytest.mark.parametrize("options", [{"num_layers": 3}, {"activation_budget": "40%"}], ids=str)
def test_operators_that_save_before_they_fill(options):
    model = stack(lambda: nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.RReLU()))
    check_offloading(model, randn(), **options)


def test_an_output_changed_in_place_is_not_replayed():
    def layer():
        linear = te.LayerNormLinear(64, 64)
        return nn.Sequential(linear, nn.ReLU(inplace=True), Lambda(torch.sin))

    check_offloading(stack(layer), randn(), activation_budget="30%")


@pytest.mark.parametrize("what", ["product", "source"])
def test_a_write_that_autograd_cannot_see_is_not_replayed(what):
    class Sneaky(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = te.Linear(64, 64).requires_grad_(False)

        def forward(self, x):
            source = x + 1
            product = self.linear(source)
            (product if what == "product" else source).data.mul_(2)
            return product.sin() + source.cos()

    check_offloading(stack(Sneaky), randn(grad=True), activation_budget="30%")
