"""Stock transformers models, and the recipes that people use to make them fit."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import peers
import peft
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import LlamaForCausalLM, Qwen3ForCausalLM, Qwen3MoeForCausalLM

import transformer_engine.pytorch as te

Loss = Callable[[Tensor], Tensor]  # from token ids
MLP_TILE, LOSS_TILE = 8192, 2048  # tokens


def _config(kind: type, layers: int, hidden: int, ffn: int, heads: int, vocabulary: int, **other):
    return kind.config_class(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=ffn,
        num_attention_heads=heads,
        head_dim=128,
        vocab_size=vocabulary,
        max_position_embeddings=2**22,
        use_cache=False,
        **{"num_key_value_heads": 8} | other,
    )


MODELS = {
    "small": functools.partial(_config, LlamaForCausalLM, 4, 1024, 4096, 8, 32000),
    "llama8b": functools.partial(_config, LlamaForCausalLM, 32, 4096, 14336, 32, 128256),
    "qwen4b": functools.partial(
        _config, Qwen3ForCausalLM, 36, 2560, 9728, 32, 151936, tie_word_embeddings=True
    ),
    "qwen32b": functools.partial(_config, Qwen3ForCausalLM, 64, 5120, 25600, 64, 151936),
    "qwen30b-a3b": functools.partial(
        _config, Qwen3MoeForCausalLM, 48, 2048, 6144, 32, 151936, num_key_value_heads=4
    ),  # with the class's own 128 experts of 768, and 8 for each token
}


@dataclass(frozen=True)
class Job:
    model: str
    device_gib: float
    host_gib: int
    lora: bool = False
    dtype: torch.dtype = torch.bfloat16  # of the weights and the optimizer's state
    remainders: bool = False  # FusedAdam with float32 masters in 8 bytes, in place of AdamW

    def build(self, fills: bool = False) -> nn.Module:
        """On the CPU. Its weights take no memory unless they are filled."""
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                MODELS[self.model](), dtype=self.dtype
            )
        model.to_empty(device="cpu").tie_weights()
        if fills:
            _fill(model)
        if self.lora:
            model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        return model.train()


@torch.no_grad()
def _fill(model: nn.Module) -> None:
    """With one run of random numbers, over and over. A GPU multiplies zeros faster."""
    numbers = torch.randn(2**22 + 1) * 0.02
    for tensor in (*model.parameters(), *model.buffers()):
        for piece in tensor.view(-1).split(len(numbers)):
            piece.copy_(numbers[: len(piece)] + (tensor.dim() == 1))


def _own_loss(model: nn.Module) -> Loss:
    return lambda ids: model(input_ids=ids, labels=ids).loss


def _tiled_loss(model: nn.Module) -> Loss:
    """torch's own, which the user has to call in place of the model's."""
    body, head = model.get_decoder(), model.get_output_embeddings()

    def of_a_tile(hidden: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(head(hidden).float(), labels, reduction="sum")

    def loss(ids: Tensor) -> Tensor:
        hidden = body(input_ids=ids).last_hidden_state.flatten(0, 1)
        if not hasattr(F, "linear_cross_entropy"):  # torch 2.11
            tiles = zip(hidden.split(LOSS_TILE), ids.flatten().split(LOSS_TILE))
            sums = (checkpoint(of_a_tile, *tile, use_reentrant=False) for tile in tiles)
            return sum(sums) / len(hidden)
        options = nn.LinearCrossEntropyOptions()
        with torch.autocast("cuda", enabled=False):
            return F.linear_cross_entropy(hidden, head.weight, ids.flatten(), options=options)

    return loss


def _tile_mlps(model: nn.Module) -> None:
    def forward(mlp: nn.Module, x: Tensor) -> Tensor:
        tiles = math.ceil(x.size(1) / MLP_TILE)
        if tiles == 1:
            return type(mlp).forward(mlp, x)
        trained = [parameter for parameter in mlp.parameters() if parameter.requires_grad]
        return peers.axolotl().TiledMLP.apply(type(mlp).forward, mlp, x, tiles, trained)

    for layer in model.get_decoder().layers:
        layer.mlp.forward = functools.partial(forward, layer.mlp)


def by_hand(
    model: nn.Module,
    *,
    checkpoint_every: int | None = None,
    offload_checkpoints: bool = False,
    tiled_loss: bool = False,
    offload: bool = False,
    tiled_mlp: bool = False,
) -> Loss:
    """Checkpoints and the last three are Arctic Long Sequence Training's recipe for one GPU."""
    model.cuda()
    if checkpoint_every:
        enable = getattr(model, "activation_checkpointing_enable", None)
        enable = enable or model.gradient_checkpointing_enable  # its name in transformers 5.17
        enable(every_n_layers=checkpoint_every, offload=offload_checkpoints)
    if tiled_mlp:
        _tile_mlps(model)
    loss = _tiled_loss(model) if tiled_loss else _own_loss(model)
    if offload:
        body = model.get_decoder()
        offloading, running = peers.trl().OffloadActivations(), contextlib.ExitStack()
        body.register_forward_pre_hook(lambda *_: running.enter_context(offloading) and None)
        body.register_forward_hook(lambda *_: running.close(), always_call=True)
    return loss


def product(model: nn.Module, **options) -> Loss:
    te.enable_offload(model, device="cuda", **options)
    return _own_loss(model)


RECIPES: dict[str, Callable[[nn.Module], Loss]] = {
    "plain": by_hand,
    "checkpoint": functools.partial(by_hand, checkpoint_every=1),
    "tiled-loss": functools.partial(by_hand, checkpoint_every=1, tiled_loss=True),
    "offloaded-checkpoints": functools.partial(
        by_hand, checkpoint_every=1, tiled_loss=True, offload_checkpoints=True
    ),
    "alst": functools.partial(
        by_hand, checkpoint_every=1, tiled_loss=True, offload=True, tiled_mlp=True
    ),
    "activation-budget": functools.partial(product, activation_budget="auto"),
    "streamed": functools.partial(product, offload_weights=True),
    "memory-budget": functools.partial(product, memory_budget="auto"),
    "inexact": functools.partial(product, memory_budget="auto", exact=False),
}
