"""What only a fresh process shows: which devices get a context, and how it exits."""

import pytest
import torch

from tests.support import run_python, write_script

pytestmark = pytest.mark.any_architecture


@pytest.mark.parametrize("chooses_its_gpu", [True, False])
def test_a_rank_makes_no_context_on_another_gpu(tmp_path, chooses_its_gpu):
    script = """
        import nullcuda, sys

        if sys.argv[1] == "True":
            torch.cuda.set_device(1)
        for options in (
            {"num_layers": 3, "offload_weights": True},
            {"num_layers": 3, "host_budget": 0},
            {"activation_budget": "30%"},
            {"memory_budget": MIB},
            {"memory_budget": MIB, "host_budget": 0},
        ):
            model = nn.Sequential(*(Block(256, 256) for _ in range(4)))
            optimizer = torch.optim.AdamW(model.parameters())
            # From torch 2.16 on, this part of any step makes a context on the current device.
            optimizer._accelerator_graph_capture_health_check = lambda: None
            on = te.enable_offload(model, device="cuda:1", **options)
            with nullcuda.replays_pass(), on:
                for _ in range(3):
                    model(torch.empty(512, 256, device="cuda:1")).sum().backward()
                    optimizer.step()
                assert on.report().to_dict()["freed_bytes"], options
            del model, optimizer, on
            gc.collect()
            assert nullcuda.has_context(1) and not nullcuda.has_context(0), options
    """
    run_python(write_script(tmp_path, script), chooses_its_gpu, NULLCUDA_DEVICES="2")


def test_an_offload_stream_on_another_device_is_refused(tmp_path):
    script = """
        import pytest

        with pytest.raises(ValueError, match="offload_stream is on cuda:1"):
            runner = Offloaded(stack(), num_layers=2, offload_stream=torch.cuda.Stream(1))
            runner(torch.empty(ROWS, WIDTH, device="cuda"))
    """
    run_python(write_script(tmp_path, script), NULLCUDA_DEVICES="2")


def test_exiting_straight_after_backward_does_not_abort():
    """Autograd's thread lets go of Python objects just after backward returns.

    Here it shares a core with the main thread and yields to it, so that it is nearly always late.
    """
    script = """
import os, sys, torch, transformer_engine.pytorch as te

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
sys.setswitchinterval(10)
for _ in range(4):
    if not os.fork():
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3))).cuda()
        te.enable_offload(model, num_layers=2)
        loss = model(torch.empty(1024, 64, device="cuda")).sum()
        loss.register_hook(lambda _: os.setpriority(os.PRIO_PROCESS, 0, 10))
        loss.backward()
        break
    assert os.wait()[1] == 0
"""
    run_python("-c", script)


def test_nccls_sends_and_receives_are_never_replayed(tmp_path):
    """NCCL leaves them out of its sequence number. A rank that repeated one would hang."""
    script = """
        import nullcuda
        import torch.distributed as dist
        from transformer_engine.pytorch.offload.profiling import profile

        profile._link = lambda *_: profile.Bandwidth(1e5, 1e5)  # so that it replays all that it can

        def passed_on(communicates, x):
            sent, received = x.detach() * 2, x.detach() + 1
            both = [dist.P2POp(dist.isend, sent, 1), dist.P2POp(dist.irecv, received, 1)]
            for request in dist.batch_isend_irecv(both) if communicates else ():
                request.wait()
            return (x * received).sin()

        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=2)
        for communicates in (False, True):
            ring = functools.partial(passed_on, communicates)
            model = stack(lambda: nn.Sequential(Block(), Lambda(ring), Block()), 3)
            handle = te.enable_offload(model, activation_budget=0)
            for _ in range(4):
                with nullcuda.replays_pass(), nullcuda.calls() as seen:
                    model(torch.empty(ROWS, WIDTH, device="cuda")).sum().backward()
                assert seen.kernels.count("ncclSend") == 3 * communicates
                assert seen.kernels.count("ncclRecv") == 3 * communicates
            names = recomputed(handle.report().to_dict())
            assert names and ("1: add" in names) != communicates, names  # the buffer received into
        dist.destroy_process_group()
    """
    run_python(write_script(tmp_path, script))


@pytest.mark.skipif(not hasattr(torch.Tensor, "align_as"), reason="Thunder needs an older torch")
def test_thunder_imports_beside_us():
    run_python("-c", "import thunder; assert thunder.extend.get_executor('transformer_engine')")


def test_a_data_loaders_worker_loads_files_without_its_parents_gpu(tmp_path):
    """The large file is over the host budget, so the parent would move its tensors to the disk."""
    script = """
        class Samples(list):
            def __getitem__(self, index):
                return sum(tensor.numel() for tensor in torch.load(super().__getitem__(index)))

        sizes = [4, 5 * MIB]
        paths = [f"{sys.argv[1]}/{size}.pt" for size in sizes]
        for size, path in zip(sizes, paths):
            torch.save([torch.empty(size), torch.empty(size)], path)
        model = nn.Sequential(*(Block(256, 256) for _ in range(4)))
        with te.enable_offload(model, device="cuda", host_budget=MIB):
            loader = torch.utils.data.DataLoader(
                Samples(paths), None, num_workers=1, multiprocessing_context="fork", timeout=60
            )
            assert list(loader) == [2 * size for size in sizes]
    """
    run_python(write_script(tmp_path, script), tmp_path)
