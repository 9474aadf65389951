"""Megatron-Core's GPT, DDP, optimizer and schedule, unedited, on this package.

    torchrun --nproc-per-node 2 examples/megatron_gpt.py --tensor-parallel 2 --budget 40%

--budget plans through enable_offload. --offload-layers uses Megatron's own cpu_offloading.

Needs a GPU, and: pip install megatron-core
"""

import argparse
import os

import torch
import torch.distributed as dist

import transformer_engine.pytorch as te

te.apex_substitute.install()  # before Megatron, for gradient_accumulation_fusion without Apex

from megatron.core import parallel_state, tensor_parallel  # noqa: E402
from megatron.core.distributed import (  # noqa: E402
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs  # noqa: E402
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

VOCABULARY, SEQUENCE, BATCH, MICROBATCHES = 128, 64, 16, 2


def build(tensor_parallel_size: int = 1, offload_layers: int = 0, fp8: bool = False, **more):
    torch.manual_seed(0)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    options = {
        "num_layers": 3,
        "hidden_size": 128,
        "ffn_hidden_size": 256,
        "num_attention_heads": 4,
        "attention_dropout": 0.0,
        "tensor_model_parallel_size": tensor_parallel_size,
        "sequence_parallel": tensor_parallel_size > 1,
        "gradient_accumulation_fusion": True,
        "cpu_offloading": offload_layers > 0,
        "cpu_offloading_num_layers": offload_layers,
        "fp8": "hybrid" if fp8 else None,
        "finalize_model_grads_func": finalize_model_grads,
    }
    config = TransformerConfig(**options | more)
    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    gpt = GPTModel(config, spec, VOCABULARY, SEQUENCE, position_embedding_type="rope").cuda()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
    return model, get_megatron_optimizer(OptimizerConfig(lr=2e-3, clip_grad=0.0), [model])


def forward_step(batches, model):
    tokens = next(batches)
    positions = torch.arange(SEQUENCE, device="cuda").expand(BATCH, -1)
    losses = model(tokens[:, :-1], positions, None, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.mean(), {"loss": losses.mean().detach()})


def run(model, training: bool) -> float:
    """One batch, of sequences that count upwards."""
    counting = (
        torch.arange(SEQUENCE + 1, device="cuda") + torch.arange(BATCH, device="cuda")[:, None]
    )
    with torch.set_grad_enabled(training):
        results = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(
                (counting + 17 * index) % VOCABULARY for index in range(MICROBATCHES)
            ),
            model=model.train(training),
            num_microbatches=MICROBATCHES,
            seq_length=SEQUENCE,
            micro_batch_size=BATCH,
            forward_only=not training,
        )
    return sum(result["loss"].item() for result in results) / MICROBATCHES


def train(model, optimizer, steps: int):
    """Yields each step's loss, and the loss in evaluation after it."""
    for _ in range(steps):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = run(model, training=True)
        optimizer.step()
        yield loss, run(model, training=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensor-parallel", type=int, default=1)
    parser.add_argument("--fp8", action="store_true")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--budget")
    how.add_argument("--offload-layers", type=int, default=0)
    args = parser.parse_args()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(args.tensor_parallel)

    model, optimizer = build(args.tensor_parallel, args.offload_layers, args.fp8)
    handle = te.enable_offload(model, activation_budget=args.budget) if args.budget else None
    for loss, evaluated in train(model, optimizer, steps=4):
        if dist.get_rank() == 0:
            print(f"loss {loss:.4f}, in evaluation {evaluated:.4f}")
    if handle is not None and dist.get_rank() == 0:
        print(handle.report())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
