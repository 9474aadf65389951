"""A small GPT in bfloat16 under Megatron's own DDP, optimizer and distributed checkpoints."""

import contextlib
import tempfile

import torch
import torch.distributed as dist

import transformer_engine.pytorch as te

te.apex_substitute.install()

from megatron.core import dist_checkpointing, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.distributed import (  # noqa: E402
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel  # noqa: E402
from megatron.core.fusions.fused_bias_geglu import quick_gelu  # noqa: E402, F401
from megatron.core.models.gpt import GPTModel, gpt_layer_specs  # noqa: E402
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402
from megatron.core.transformer.module import Float16Module  # noqa: E402

VOCABULARY, SEQUENCE, BATCH, MICROBATCHES = 128, 16, 4, 2
METADATA = {"distrib_optim_sharding_type": "dp_reshardable", "checkpoint_version": 3.1}
_OTHER_GROUPS = (
    "context_parallel_size",
    "hierarchical_context_parallel_sizes",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
)


class Training:
    """A fresh model and its optimizer.

    ``adam`` goes to Megatron's ``OptimizerConfig``, and ``options`` to its ``TransformerConfig``.
    It replaces Megatron's process groups, so only the latest one can run.
    """

    def __init__(
        self,
        size=1,
        seed=0,
        sharded_optimizer=False,
        ddp=None,
        batch=BATCH,
        sequence=SEQUENCE,
        clip=1.0,
        adam=None,
        **options,
    ):
        parallel_state.destroy_model_parallel()
        spread = {name: options[name] for name in _OTHER_GROUPS if name in options}
        parallel_state.initialize_model_parallel(size, **spread)
        torch.manual_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
        defaults = {
            "num_layers": 2,
            "hidden_size": 64,
            "ffn_hidden_size": 128,
            "num_attention_heads": 4,
            "attention_dropout": 0.0,
            "hidden_dropout": 0.0,
            "bf16": True,
            "params_dtype": torch.bfloat16,
            "tensor_model_parallel_size": size,
            "sequence_parallel": size > 1,
            "gradient_accumulation_fusion": True,
            "finalize_model_grads_func": finalize_model_grads,
        }
        config = TransformerConfig(**defaults | options)
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
            num_experts=config.num_moe_experts, moe_grouped_gemm=config.moe_grouped_gemm
        )
        gpt = GPTModel(config, spec, VOCABULARY, sequence, position_embedding_type="rope")
        self.gpt = gpt
        self.batch, self.sequence = batch, sequence
        ddp_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=sharded_optimizer,
            fp8_param_gather=sharded_optimizer and config.fp8_param,
            **ddp or {},
        )
        wrap = FullyShardedDataParallel if ddp_config.use_megatron_fsdp else DistributedDataParallel
        self.model = wrap(config, ddp_config, Float16Module(config, gpt.cuda()))
        optimizer_config = OptimizerConfig(
            clip_grad=clip,
            bf16=True,
            params_dtype=torch.bfloat16,
            fp8_recipe=config.fp8_recipe,
            use_distributed_optimizer=sharded_optimizer,
            **{"lr": 2e-3} | (adam or {}),
        )
        self.optimizer = get_megatron_optimizer(optimizer_config, [self.model])

    def step(self, number, replica=None):
        """Trains on sequences that count upwards, and differ between steps and replicas."""
        replica = parallel_state.get_data_parallel_rank() if replica is None else replica
        first = 5 * number + 11 * replica
        counting = torch.arange(self.sequence + 1) + torch.arange(self.batch)[:, None] + first
        counting = counting.cuda()
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        results = get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=((counting + 17 * index) % VOCABULARY for index in range(MICROBATCHES)),
            model=self.model,
            num_microbatches=MICROBATCHES,
            seq_length=self.sequence,
            micro_batch_size=self.batch,
            forward_only=False,
        )
        succeeded, *_ = self.optimizer.step()
        assert succeeded
        return sum(result["loss"].item() for result in results) / MICROBATCHES

    def steps(self, numbers):
        """The losses of those steps, and the weights after them."""
        return [self.step(number) for number in numbers], self.weights()

    def weights(self):
        """An FP8 weight is its bytes and its scale, since bfloat16 would hide their last bits."""
        return {
            name: [p._data.clone(), p._scale_inv.clone()]
            if isinstance(p, te.Float8Tensor)
            else p.detach().clone()
            for name, p in self.gpt.named_parameters()
        }

    def save(self, folder):
        dist_checkpointing.save(self._sharded_state(is_loading=False), folder)

    def load(self, folder):
        state = dist_checkpointing.load(self._sharded_state(is_loading=True), folder)
        self.gpt.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def load_model(self, folder):
        state = dist_checkpointing.load({"model": self.gpt.sharded_state_dict()}, folder)
        self.gpt.load_state_dict(state["model"])

    def _sharded_state(self, is_loading):
        replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
        metadata = METADATA | {"dp_cp_group": replicas}
        model = self.gpt.sharded_state_dict(metadata=metadata)
        optimizer = self.optimizer.sharded_state_dict(model, is_loading, metadata=metadata)
        return {"model": model, "optimizer": optimizer}


def _forward(batches, model):
    tokens = next(batches)
    positions = torch.arange(tokens.shape[1] - 1, device="cuda").expand(len(tokens), -1)
    inputs, positions, labels = map(_own_chunks, (tokens[:, :-1], positions, tokens[:, 1:]))
    losses = model(inputs, positions, None, labels=labels)
    return losses, lambda losses: (losses.mean(), {"loss": losses.mean().detach()})


def _own_chunks(batch):
    """This rank's part of ``[batch, sequence]``, under context parallelism."""
    ranks = parallel_state.get_context_parallel_world_size()
    if ranks == 1:
        return batch
    chunks, rank = batch.chunk(2 * ranks, 1), parallel_state.get_context_parallel_rank()
    return torch.cat((chunks[rank], chunks[-1 - rank]), 1)


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        names = [own]
        dist.broadcast_object_list(names)
        yield names[0]
        dist.barrier()
