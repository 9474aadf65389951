"""Networks whose layers come in stages, and saying which modules were taken as layers."""

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.support import Hooked, check_offloading, randn, stack
from transformer_engine.pytorch.offload.frontend.discovery import find_layers

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:activation_budget")


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 1) for _ in range(2))

    def forward(self, x):
        return x + self.second(self.first(x).tanh()).tanh()


class ResNet(nn.Module):
    """Nearly all of its weights are in the last stage, and most of its activations in the first."""

    def __init__(self, depths=(3, 1, 2)):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 1)
        for number, depth in enumerate(depths):
            blocks = (Residual(4 * 4**number) for _ in range(depth))
            self.add_module(f"stage{number}", nn.Sequential(*blocks))

    def forward(self, x):
        stem, first, *later = self.children()
        x = first(stem(x))
        for stage in later:
            x = stage(nn.functional.avg_pool2d(x, 4).repeat(1, 4, 1, 1))
        return x


def unet():
    def level(channels):
        blocks = nn.ModuleList(Residual(channels) for _ in range(2))
        return nn.ModuleDict({"blocks": blocks, "norm": nn.GroupNorm(1, channels)})

    model = nn.Module()
    model.down = nn.ModuleList(level(channels) for channels in (4, 16, 64))
    model.middle = Residual(64)
    model.up = nn.ModuleList(level(channels) for channels in (64, 16, 4))
    return model


def stock(family, **options):
    with torch.device("meta"):
        return transformers.AutoModel.from_config(
            getattr(transformers, f"{family}Config")(**options)
        )


STAGED = {
    "stages as attributes": (ResNet, "Residual"),
    "unet": (unet, "Residual"),
    "resnet": (lambda: stock("ResNet"), "ResNetBottleNeckLayer"),
    "convnext": (lambda: stock("ConvNext"), "ConvNextLayer"),
    "swin": (lambda: stock("Swin"), "SwinLayer"),
    "llama, which has none": (lambda: stock("Llama", num_hidden_layers=3), "LlamaDecoderLayer"),
}


@pytest.mark.anywhere
@pytest.mark.parametrize(("make", "block"), STAGED.values(), ids=STAGED)
def test_the_blocks_of_every_stage_are_found(make, block):
    model = make()
    blocks = [module for module in model.modules() if type(module).__name__ == block]
    assert len(blocks) > 2 and find_layers(model) == blocks


def test_the_stages_that_are_found_free_as_much_as_naming_their_class():
    model, x = ResNet().to(randn(1).device), randn(4, 3, 128, 128)
    found, named = (
        check_offloading(model, x, via=Hooked, activation_budget="35%", layers=layers)
        for layers in (None, Residual)
    )
    assert found["saved_bytes"] == named["saved_bytes"] > found["peak_resident_bytes"] / 0.36


@pytest.mark.anywhere
def test_the_handle_and_the_report_name_the_layers():
    model = ResNet()
    handle = te.enable_offload(model)
    text = "stage0.0-2, stage1.0, stage2.0-1"
    assert handle.layers == (*model.stage0, *model.stage1, *model.stage2)
    assert text in repr(handle) and text in str(handle.report())
    model(randn(1, 3, 16, 16)).sum().backward()
    report = handle.report()
    assert [model.get_submodule(name) for name in report.to_dict()["layers"]] == list(handle.layers)
    assert text in str(report)
    handle.remove()
    assert "removed" in repr(handle)


@pytest.mark.anywhere
def test_a_context_has_no_names_to_give():
    context, sync = te.get_cpu_offload_context(True, activation_budget="auto")
    assert context.report().to_dict()["layers"] == []
    with context:
        y = stack()(randn())
    sync(y).sum().backward()
    assert context.report().to_dict()["layers"] == [] and "\nlayers" not in str(context.report())


@pytest.mark.anywhere
def test_a_heads_adapters_and_copies_are_no_layers_however_large():
    model = nn.Module()
    model.layers = stack(count=2)
    model.head = nn.ModuleDict({name: nn.Linear(64, 9000) for name in ("default", "other")})
    assert find_layers(model) == list(model.layers)
    assert find_layers(model.head) == list(model.head.values())
