"""The frontier of memory against time for a mixture of experts of Qwen3-30B-A3B's shape.

The layers are Megatron's (0.21), with all 128 experts on one device, or transformers' own.
Simulated: SIMCUDA_COMPUTE=0 python -m simcuda experts.py megatron
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator

import frontier
import methods
import torch
import torch.distributed as dist
import torch.nn.functional as F
import workloads
from torch import Tensor, nn

import transformer_engine.pytorch as te

SHAPE = workloads.Workload(48, 2048, 768, 32, 4, 8192, 1, llama=True)
EXPERTS, TOPK, HEAD = 128, 8, 128
# Megatron's names for what it may offload. Any two of the last three overload the link.
NORMS = ["attn_norm", "mlp_norm"]
OFFLOADED = NORMS, ["moe_act"], ["expert_fc1"], [*NORMS, "qkv_linear", "core_attn", "attn_proj"]


def routings(count: int = 7) -> Iterator[Tensor]:
    """Uneven choices of experts, which differ between layers and between steps.

    They stand in for the routers' own, since the simulator skips the arithmetic here.
    """
    generator = torch.Generator().manual_seed(0)
    popularity = torch.randn(count, 1, EXPERTS, generator=generator) / 4
    scores = popularity + torch.randn(count, SHAPE.sequence, EXPERTS, generator=generator)
    return itertools.cycle(scores.topk(TOPK).indices.cuda().unbind())


def reroute(routers: list[nn.Module], choices: Iterator[Tensor]) -> Callable[[], None]:
    """Replaces the last result of each router. Returns the call that starts a new step."""
    current = {}
    for router in routers:
        router.register_forward_hook(lambda module, _, result: (*result[:-1], current[module]))
    return lambda: current.update(zip(routers, choices))


def megatron_stack(layers: int, **options) -> tuple[nn.Module, methods.Forward]:
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.pipeline_parallel import fine_grained_activation_offload as offload
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        num_layers=layers,
        hidden_size=SHAPE.hidden,
        num_attention_heads=SHAPE.heads,
        num_query_groups=SHAPE.kv_heads,
        kv_channels=HEAD,
        qk_layernorm=True,
        normalization="RMSNorm",
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=F.silu,
        num_moe_experts=EXPERTS,
        moe_router_topk=TOPK,
        moe_ffn_hidden_size=SHAPE.ffn,
        moe_grouped_gemm=True,
        moe_permute_fusion=True,
        moe_token_dispatcher_type="alltoall",
        bias_activation_fusion=True,
        apply_rope_fusion=True,
        attention_dropout=0.0,
        hidden_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        perform_initialization=False,
        **options,
    )
    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(EXPERTS, True, True)
    gpt = GPTModel(config, spec, 128, SHAPE.sequence, position_embedding_type="rope").cuda()
    decoder, angles = gpt.decoder, gpt.rotary_pos_emb(SHAPE.sequence)
    masks = [
        F.one_hot(each.cpu(), EXPERTS).any(1).cuda() for each in itertools.islice(routings(), 7)
    ]
    next_step = reroute([layer.mlp.router for layer in decoder.layers], itertools.cycle(masks))
    offload.PipelineOffloadManager.reset_instance()
    steps = itertools.count()

    def forward(x: Tensor) -> Tensor:
        next_step()
        if config.fine_grained_activation_offloading:  # as its schedule and its model do
            if next(steps):
                offload.FineGrainedActivationOffloadingInterface.reset()
            gpt.preprocess_for_fine_grained_offloading()
        return decoder(x, None, rotary_pos_emb=angles)

    return decoder, forward


def megatron_peers(layers: int) -> Iterator[tuple[str, str, dict]]:
    for count in (layers * n // 8 for n in (1, 3, 6)):
        whole = {"recompute_granularity": "full", "recompute_method": "block"}
        yield "checkpoint", f"{count} layers", whole | {"recompute_num_layers": count}
    for modules, share in itertools.product(OFFLOADED, (0.25, 0.5, 1.0)):
        options = {
            "fine_grained_activation_offloading": True,
            "offload_modules": modules,
            "activation_offload_fraction": share,
            "recompute_granularity": "selective",
            "recompute_modules": ["moe_act", "layernorm"],
        }
        yield "fine-grained offloading", f"{share} of {'+'.join(modules)}", options


def stock_stack(layers: int, checkpointed: int = 0) -> tuple[nn.Module, methods.Forward]:
    import transformers

    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=layers,
        vocab_size=128,
        hidden_size=SHAPE.hidden,
        num_attention_heads=SHAPE.heads,
        num_key_value_heads=SHAPE.kv_heads,
        head_dim=HEAD,
        num_experts=EXPERTS,
        num_experts_per_tok=TOPK,
        moe_intermediate_size=SHAPE.ffn,
        norm_topk_prob=True,
        use_cache=False,
    )
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cuda").train()
    if checkpointed:
        model.gradient_checkpointing_enable()
        for layer in model.layers[checkpointed:]:
            layer.gradient_checkpointing = False
    next_step = reroute([layer.mlp.gate for layer in model.layers], routings())

    def forward(x: Tensor) -> Tensor:
        next_step()
        return model(inputs_embeds=x).last_hidden_state

    return model, forward


def stock_peers(layers: int) -> Iterator[tuple[str, str, dict]]:
    for count in (layers * n // 8 for n in (1, 2, 3, 4, 6, 8)):
        yield "checkpoint", f"{count} layers", {"checkpointed": count}


def start_megatron() -> None:
    te.apex_substitute.install()
    from megatron.core import parallel_state, tensor_parallel

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=["megatron", "stock"])
    parser.add_argument("--run", nargs="+", choices=["peers", "product"], default=["product"])
    parser.add_argument("--layers", type=int, default=SHAPE.layers)
    parser.add_argument("--slowdowns", nargs="+", type=float, default=methods.SLOWDOWNS[:4])
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--explain", action="store_true", help="print each plan's report")
    args = parser.parse_args()
    if frontier.simcuda:  # room for the baseline, however large
        frontier.simcuda.native.put("memory_bytes", 4096 * frontier.GIB)
    x = workloads.random_input(SHAPE)
    build, peers = stock_stack, stock_peers
    if args.source == "megatron":
        start_megatron()
        build, peers = megatron_stack, megatron_peers
        x = x.detach().transpose(0, 1).contiguous().requires_grad_()

    def run(method: str, setting: str, slowdown: float | None = None, **options) -> list:
        model, forward = build(args.layers, **options)
        handle = slowdown and te.enable_offload(model, max_slowdown=slowdown)
        results = frontier.run_all([(method, setting, forward)], [model], x, args.steps)
        print(*results, flush=True)
        if handle and args.explain:
            print(handle.report())
        if handle:
            handle.remove()
        return results

    product = functools.partial(run, "product")
    results = run("no offload", "")
    for method, setting, options in peers(args.layers) if "peers" in args.run else ():
        results += run(method, setting, **options)
    for slowdown in args.slowdowns if "product" in args.run else ():
        results += product(f"max_slowdown={slowdown}", slowdown)
    print(f"{args.source} layers on {torch.cuda.get_device_name()}")
    frontier.report(results, {})


if __name__ == "__main__":
    main()
