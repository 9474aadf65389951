"""FSDP2 over tensor- and sequence-parallel TransformerLayers, within an activation budget.

torchrun --nproc-per-node 4 examples/fsdp2_tensor_parallel.py
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import transformer_engine.pytorch as te

TENSOR_PARALLEL, SEQUENCE, BATCH, HIDDEN = 2, 128, 8, 128

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("nccl" if device == "cuda" else "gloo")
shape = dist.get_world_size() // TENSOR_PARALLEL, TENSOR_PARALLEL
mesh = init_device_mesh(device, shape, mesh_dim_names=("data", "tensor"))
tp_group = mesh["tensor"].get_group()

# Ranks that hold the same slice of the heads must start from the same values.
torch.manual_seed(tp_group.rank())
parallel = {"tp_group": tp_group, "set_parallel_mode": True, "sequence_parallel": True}
model = torch.nn.Sequential(
    *(te.TransformerLayer(HIDDEN, 4 * HIDDEN, 4, attention_dropout=0, **parallel) for _ in range(6))
)
# Norms and row biases see only this rank's part of the sequence. FSDP2 drops their tags.
partial = [name for name, p in model.named_parameters() if getattr(p, "sequence_parallel", False)]
for module in (*model, model):
    fully_shard(module, mesh=mesh["data"])

handle = te.enable_offload(model, activation_budget="40%")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
torch.manual_seed(100 + dist.get_rank())
batch = torch.randn(SEQUENCE // TENSOR_PARALLEL, BATCH, HIDDEN, device=device)

losses = []
for _ in range(4):
    loss = model(batch).square().mean()
    loss.backward()
    for name in partial:
        dist.all_reduce(model.get_parameter(name).grad.to_local(), group=tp_group)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

if dist.get_rank() == 0:
    print("losses:", *(f"{loss:.4f}" for loss in losses))
    print(handle.report())
assert losses[-1] < losses[0]
dist.destroy_process_group()
