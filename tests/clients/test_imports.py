"""What clients reach for without a guard, once ``transformer_engine`` can be imported."""

import importlib.util
import operator
import pkgutil

import pytest
import torch

import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from tests.support import DEVICE, run_python

# A module under transformer_engine.pytorch, a colon, and a name in it.
NEEDED = {
    "Megatron": """quantized_tensor:QuantizedTensor tensor.mxfp8_tensor:MXFP8Quantizer
        tensor.mxfp8_tensor:MXFP8Tensor cross_entropy:parallel_cross_entropy
        module.base:initialize_ub module.base:UserBufferQuantizationMode.FP8
        tensor.float8_tensor:Float8Quantizer""",
    "NeMo Automodel": """ops.op:BasicOperation.set_extra_state module.rmsnorm:RMSNorm.forward
        module.grouped_linear:GroupedLinear.forward module.linear:Linear.forward :moe_permute
        :moe_permute_with_probs :moe_unpermute""",
    "BioNeMo": ":quantized_model_init attention.inference:PagedKVCacheManager",
    "Thunder": """constants:MXFP8_BLOCK_SCALING_SIZE ops:BasicLinear tensor:Quantizer
        utils:check_dim_for_fp8_exec fp8:RecipeState fp8:get_fp8_max fp8:_amax_and_scale_update""",
    "upstream's FSDP example": "distributed:prepare_te_modules_for_fsdp",
}


@pytest.mark.anywhere
@pytest.mark.parametrize("client", NEEDED)
def test_a_clients_names_can_be_imported(client):
    for path, name in (entry.split(":") for entry in NEEDED[client].split()):
        module = pkgutil.resolve_name(f"transformer_engine.pytorch.{path}".rstrip("."))
        found = operator.attrgetter(name)(module)
        assert found is getattr(te, name, found), f"{path}.{name} is not te.{name}"


@pytest.mark.anywhere
def test_thunder_imports_and_compiles_beside_us():
    if importlib.util.find_spec("thunder") is None:
        pytest.skip("needs lightning-thunder")
    if torch.__version__ >= "2.14":
        pytest.skip("Thunder 0.2.6 does not import on torch 2.14 or later, even alone")
    run_python(
        "-c",
        """
import torch
# Thunder 0.2.6 lists these methods, which torch 2.13 has dropped. That has nothing to do with us.
for name in "align_as", "align_to", "has_names", "refine_names", "rename":
    if not hasattr(torch.Tensor, name):
        exec(f"def {name}(self): raise NotImplementedError")
        setattr(torch.Tensor, name, globals()[name])
import thunder
assert thunder.extend.get_executor("transformer_engine") is not None
model, x = torch.nn.Linear(16, 16), torch.randn(8, 16)
torch.testing.assert_close(thunder.jit(model)(x), model(x))
""",
    )


@pytest.mark.anywhere
def test_the_extension_has_two_names_and_may_be_imported_first():
    run_python(
        "-c",
        """
import transformer_engine_torch as tex, transformer_engine.pytorch as te
assert tex.DType is te.DType and tex.DType.kFloat8E4M3 == 7
assert sorted(name for name in vars(tex) if name[0] != "_") == tex.__all__
assert tex.__all__ == ["DType", "thd_get_partitioned_indices"]
""",
    )


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_rank_holds_two_chunks_of_each_packed_sequence(ranks):
    lengths = torch.tensor([0, 12, 0, 36, 24, 0])
    bounds = torch.cat([lengths[:1], lengths.cumsum(0)]).to(DEVICE, torch.int32)
    sequences = torch.arange(72, dtype=torch.int32, device=DEVICE).split(lengths.tolist())
    for rank in range(ranks):
        chunks = [x.tensor_split(2 * ranks)[n] for x in sequences for n in (rank, -1 - rank)]
        indices = tex.thd_get_partitioned_indices(bounds, 72, ranks, rank)
        torch.testing.assert_close(indices, torch.cat(chunks))


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("bounds", "total", "rank", "message"),
    [
        ([0, 6, 12], 12, 0, "Pad each sequence"),
        ([0, 4, 8], 12, 0, "total_tokens"),
        ([0, 8, 4, 12], 12, 0, "must rise"),
        ([[0, 4]], 4, 0, r"sequences \+ 1"),
        ([0, 4], 4, 2, "rank"),
    ],
)
def test_a_batch_that_cannot_be_partitioned_is_named(bounds, total, rank, message):
    with pytest.raises(ValueError, match=message):
        tex.thd_get_partitioned_indices(torch.tensor(bounds), total, 2, rank)
