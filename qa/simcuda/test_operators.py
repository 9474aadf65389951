"""Losses, convolutions and libdevice: the CPU's values, one kernel each, and their cost."""

import functools

import pytest
import simcuda
import torch
import torch.nn.functional as F

H100 = simcuda.PROFILES["h100"]

# A function, and the shapes of its arguments. Each has a tensor too large to be always computed.
PAIR = (300, 100), (300, 100)
LOSSES = {
    "mse_loss": (F.mse_loss, *PAIR),
    "mse_loss, summed": (functools.partial(F.mse_loss, reduction="sum"), *PAIR),
    "mse_loss, not reduced": (functools.partial(F.mse_loss, reduction="none"), *PAIR),
    "smooth_l1_loss": (functools.partial(F.smooth_l1_loss, beta=0.5), *PAIR),
}
CONVOLUTIONS = {
    "plain": (functools.partial(F.conv2d, stride=2), (8, 16, 16, 16), (8, 16, 3, 3), (8,)),
    "depthwise": (functools.partial(F.conv1d, groups=16, padding=3), (4, 16, 512), (16, 1, 4)),
    "transposed": (F.conv_transpose2d, (8, 16, 16, 16), (16, 8, 3, 3), (8,)),
    "dilated": (functools.partial(F.conv3d, dilation=2), (4, 16, 8, 8, 8), (8, 16, 3, 3, 3)),
}
CASES = LOSSES | CONVOLUTIONS


@pytest.fixture(autouse=True)
def fresh_device():
    yield
    simcuda.configure(H100, compute=True)
    assert simcuda.take_races() == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_product_is_rounded_once(dtype):
    base, left, right = (torch.randn(64, 64, device="cuda", dtype=dtype) for _ in range(3))
    expected = torch.addmm(base.float(), left.float(), right.float().t()).to(dtype)
    assert torch.equal(torch.addmm(base, left, right.t()), expected)
    assert torch.equal(base.addmm_(left, right.t()), expected)
    with pytest.raises(RuntimeError, match="dtype|type"):
        left @ right.to(torch.float16 if dtype == torch.bfloat16 else torch.bfloat16)


def results(name, device):
    function, *shapes = CASES[name]
    torch.manual_seed(0)
    arguments = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
    y = function(*arguments)
    return [y, *torch.autograd.grad(y, arguments, y.detach())]


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_the_cpus(name):
    torch.testing.assert_close(results(name, "cuda"), results(name, "cpu"), check_device=False)


@pytest.mark.parametrize("name", CASES)
def test_skipping_the_arithmetic_keeps_the_shapes_and_the_kernels(name):
    def outline(compute):
        simcuda.configure(compute=compute)
        with simcuda.trace() as spans:
            shapes = [result.shape for result in results(name, "cuda")]
        return shapes, [(span.name, span.bytes) for span in spans]

    assert outline(compute=False) == outline(compute=True)


@pytest.mark.parametrize("compute", [False, True])
def test_only_values_that_were_computed_can_differ(compute):
    simcuda.configure(compute=compute)
    small, large = (torch.ones(size, device="cuda") for size in (8, 2**16))
    assert not torch.equal(small, small + 1) and not torch.equal(large, small)
    assert torch.equal(large, large + 1) != compute
    assert torch.equal(small.long(), small.long() + 1) != compute


def seconds_of_its_kernel(work):
    with simcuda.trace() as spans:
        work()
    (span,) = spans
    return span.end - span.start - H100.latency_seconds


def test_a_convolution_costs_its_gemm_or_its_bytes():
    simcuda.configure(compute=False)
    empty = functools.partial(torch.empty, device="cuda", dtype=torch.bfloat16)
    x, dense, depthwise = empty(1, 4096, 8192), empty(4096, 4096, 1), empty(4096, 1, 1)
    gemm = seconds_of_its_kernel(lambda: dense[..., 0] @ x[0])
    assert seconds_of_its_kernel(lambda: F.conv1d(x, dense)) == pytest.approx(gemm)
    traffic = (2 * x.nbytes + depthwise.nbytes) / H100.hbm_bytes_per_second
    cost = seconds_of_its_kernel(lambda: F.conv1d(x, depthwise, groups=4096))
    assert cost == pytest.approx(traffic)


@pytest.mark.parametrize("name", ["mse_loss", "depthwise"])
def test_reading_what_another_stream_writes_is_a_race(name):
    function, *shapes = CASES[name]
    arguments = [torch.zeros(shape, device="cuda") for shape in shapes]
    with torch.cuda.stream(torch.cuda.Stream()):
        function(*arguments)
    torch.cuda.synchronize()
    assert simcuda.take_races()


def test_triton_kernels_may_call_libdevice():
    triton = pytest.importorskip("triton")
    global tl, libdevice  # the interpreter looks for them among the kernel's globals
    import triton.language as tl
    from triton.language.extra import libdevice

    @triton.jit
    def kernel(source, target):
        places = tl.arange(0, 8)
        x = tl.load(source + places)
        y = libdevice.tanh(x) + libdevice.pow(libdevice.erf(x), 2.0) + libdevice.round(x)
        tl.store(target + places, tl.where(libdevice.isnan(x), 7.0, y))

    x = torch.tensor([-2.5, -0.4, 0.0, 0.5, 1.0, 1.5, 2.5, torch.nan])
    y = torch.empty(8, device="cuda")
    kernel[(1,)](x.cuda(), y)
    expected = x.tanh() + x.erf() ** 2 + torch.tensor([-3, 0, 0, 1, 1, 2, 3, 0])
    torch.testing.assert_close(y.cpu(), expected.nan_to_num(7.0))


def test_the_devices_properties_give_its_memorys_speed():
    device = torch.cuda.get_device_properties(0)
    peak = 2 * device.memory_clock_rate * 1e3 * device.memory_bus_width / 8
    assert peak == pytest.approx(3.35e12, rel=0.01)


GROUPED = {
    "rows": ((40, 16), (3, 16, 24)),
    "columns": ((3, 16, 24), (24, 40)),
    "the summed dimension": ((16, 40), (40, 24)),
    "batches": ((3, 8, 16), (3, 16, 24)),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("form", GROUPED)
def test_a_grouped_gemm_gives_the_cpus_values(form, dtype):
    operands = [torch.randn(shape, dtype=dtype) for shape in GROUPED[form]]
    ends = None if form == "batches" else torch.tensor([8, 8, 40], dtype=torch.int32)
    found = F.grouped_mm(
        *(each.cuda() for each in operands), offs=ends if ends is None else ends.cuda()
    )
    torch.testing.assert_close(found.cpu(), F.grouped_mm(*operands, offs=ends))


def test_a_grouped_gemm_is_one_kernel_in_bfloat16_and_otherwise_a_loop_that_reads():
    simcuda.configure(compute=False)
    x, weights = (torch.empty(n, 4096, 4096, device="cuda", dtype=torch.bfloat16) for n in (1, 2))
    ends = torch.tensor([1000, 4096], dtype=torch.int32, device="cuda")
    cost = seconds_of_its_kernel(lambda: F.grouped_mm(x[0], weights, offs=ends))
    assert cost == pytest.approx(seconds_of_its_kernel(lambda: x[0] @ weights[0]))
    x, weights = x.view(torch.float16), weights.view(torch.float16)
    with simcuda.trace() as spans:
        F.grouped_mm(x[0], weights, offs=ends)
    assert [span.name for span in spans] == ["copy to host", "aten::mm", "aten::mm"]
    with pytest.raises(RuntimeError, match="multiple of 16 bytes"):
        F.grouped_mm(x[0, :, 1:-7], weights[:, 8:], offs=ends)


def test_indices_that_travel_as_bytes_keep_their_values_when_arithmetic_is_skipped():
    simcuda.configure(compute=False)
    indices = torch.arange(2**16)
    assert indices.view(torch.uint8).cuda().cpu().view(torch.int64).equal(indices)


@pytest.mark.parametrize(("last", "launches"), [(torch.float32, 1), (torch.float16, 3)])
def test_copying_a_list_is_one_kernel_if_it_has_one_dtype(last, launches):
    sources = [torch.full((4,), 1.5, device="cuda", dtype=torch.bfloat16) * n for n in range(3)]
    targets = [torch.empty(4, device="cuda", dtype=t) for t in (torch.float32, torch.float32, last)]
    with simcuda.trace() as spans:
        torch._foreach_copy_(targets, sources)
    assert len(spans) == launches and [each[3].item() for each in targets] == [0, 1.5, 3]
