"""``memory_budget``: its arguments, the limit itself, what it says, and its report."""

import dataclasses
import gc
import json
import pickle
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import transformer_engine.pytorch as te
from tests.offload.shapes import GIB, HIDDEN, ON_DEVICE, Layer
from tests.offload.stock import start_measuring
from tests.offload.tiles import Tiny, cross_entropy, one_step, tight, tokens
from tests.support import MIB, recomputed, run_python, simcuda, write_script
from transformer_engine.pytorch.offload.platform.device import Device


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"activation_budget": "1GiB"}, ValueError, "memory_budget and activation_budget"),
        ({"max_slowdown": 0.1}, ValueError, "memory_budget and max_slowdown"),
        ({"num_layers": 0}, ValueError, "memory_budget and num_layers"),
        ({"memory_budget": "lots"}, ValueError, "memory_budget.*'20GiB'"),
        ({"memory_budget": "120%"}, ValueError, "share of the device"),
        ({"memory_budget": 20}, ValueError, "memory_budget=20"),
        ({"memory_budget": -GIB}, ValueError, "memory_budget"),
        ({"memory_budget": True}, TypeError, "memory_budget"),
        ({"exact": "no"}, TypeError, "exact"),
        (
            {"memory_budget": None, "num_layers": 1, "exact": False},
            ValueError,
            "only to memory_budget",
        ),
    ],
)
def test_bad_arguments_leave_the_model_as_it_was(options, kind, message):
    model = Tiny()
    with pytest.raises(kind, match=message):
        te.enable_offload(model, **{"memory_budget": "auto"} | options)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_what_fits_is_left_alone():
    model = Tiny()
    handle = te.enable_offload(model, memory_budget="auto")
    assert type(model(tokens())) is torch.Tensor
    for _ in range(3):
        one_step(model)
    report = handle.report().to_dict()
    assert report["kept_bytes"] == report["saved_bytes"] > 0 and not report["warnings"]
    assert not (report["memory"]["tiles_layers"] or report["memory"]["tiles_loss"])


@pytest.mark.cpu
def test_memory_that_a_layer_frees_does_not_pile_up_in_the_process(tmp_path):
    script = write_script(
        tmp_path,
        """
        from tests.offload.stock import peak_bytes, start_measuring

        def wasteful(x):
            fences = []  # keep the freed blocks apart, so that no later one fits in their place
            for size in range(20_000, 25_000, 250):
                pairs = [(torch.ones(size), torch.empty(size)) for _ in range(200)]
                fences += [fence for _, fence in pairs]
                del pairs
                x = x.sin()
            return x

        model = stack(lambda: Lambda(wasteful), 2)
        before = start_measuring()
        if sys.argv[1] == "on":
            te.enable_offload(model, layers=list(model), memory_budget=before + 200 * MIB)
        model(randn(64, 64, grad=True)).sum().backward()
        print(peak_bytes() - before)
        """,
    )
    assert int(run_python(script, "on")) < 200 * MIB < int(run_python(script, "off"))


@pytest.mark.cpu
def test_freed_memory_can_go_back_between_the_operations_of_a_tile(monkeypatch):
    """Whether glibc reuses a block is chance, so this counts what the worst case would take."""

    def mark(*_):
        with torch.profiler.record_function("chance to trim"):
            pass

    words = 1000
    model, ids = Tiny(words=words), tokens(1, 4 * 64, words=words)
    with tight(model):
        cross_entropy(torch.tanh(model(ids) / 3) * 3, ids).backward()  # with the tiles' trials
        loss = cross_entropy(torch.tanh(model(ids) / 3) * 3, ids)
        monkeypatch.setattr(Device, "tidy", mark)
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            loss.backward()
    made = [0]  # blocks the size of a tile's logits, from each chance to the next
    for event in sorted(profile.kineto_results.events(), key=lambda each: each.start_ns()):
        if event.name() == "chance to trim":
            made.append(0)
        made[-1] += event.nbytes() == 64 * words * 4
    assert sum(made) >= 4 * 8 and max(made) <= 2


def test_removing_it_or_copying_the_model_ends_the_deferring():
    model = Tiny()
    with tight(model):
        assert type(model(tokens())) is not torch.Tensor
        assert type(pickle.loads(pickle.dumps(model))(tokens())) is torch.Tensor
    assert type(model(tokens())) is torch.Tensor


def test_only_its_reports_have_the_memory_by_kind():
    model = Tiny()
    with te.enable_offload(model, activation_budget="auto") as handle:
        one_step(model)
        assert "memory" not in handle.report().to_dict()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.mlp = nn.Linear(HIDDEN, 3 * HIDDEN, **ON_DEVICE), Layer()

    def forward(self, x):
        heads = (each.view(1, -1, 8, 128).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        y = F.scaled_dot_product_attention(*heads, is_causal=True)
        return self.mlp(x + y.transpose(1, 2).reshape(x.shape))


class Large(nn.Module):
    """Too large to compute. A layer has 16 MiB of weights, and saves 20 KiB for each token."""

    def __init__(self, words=32000, depth=8, layer=Layer):
        super().__init__()
        self.layers = nn.ModuleList(layer() for _ in range(depth))
        self.head = nn.Linear(HIDDEN, words, bias=False, **ON_DEVICE)

    def forward(self, count):
        x = torch.empty(count, HIDDEN, **ON_DEVICE, requires_grad=True)
        for layer in self.layers:
            x = layer(x)
        return F.cross_entropy(self.head(x).float(), x.new_zeros(count, dtype=torch.long))


def peak_of_steps(model, counts, microbatches=1):
    """By the allocator's own count, from the first step on."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    for count in counts:
        for _ in range(microbatches):
            model(count).backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated()


def beside_the_rest(gib):
    """A budget that leaves so much for a model that has yet to be made."""
    return torch.cuda.memory_allocated() + int(gib * GIB)


def too_low(model, budget, count, **options):
    """The handle's one warning, but for that of tiles which had no room to be tried."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with te.enable_offload(model, memory_budget=budget, **options):
            peak_of_steps(model, [count] * 3)
    (message,) = [text for each in caught if "no room to try" not in (text := str(each.message))]
    return message


@pytest.mark.simulated
@pytest.mark.usefixtures("small_device")
@pytest.mark.filterwarnings("error")
class TestTheLimit:
    @pytest.mark.parametrize("exact", [True, False])
    @pytest.mark.parametrize(
        ("gib", "counts", "microbatches", "tiles_layers"),
        [
            (6, [32768] * 4, 1, False),
            (1.3, [32768] * 4, 1, True),
            (1.3, [32768] * 3, 2, True),
            (2.4, [32768] * 3, 2, False),
            (2.2, [1024, 1024, 49152, 8192, 4096, 49152], 1, True),
        ],
    )
    def test_it_holds_from_the_first_step(self, gib, counts, microbatches, tiles_layers, exact):
        budget, model = beside_the_rest(gib), Large()
        handle = te.enable_offload(model, memory_budget=budget, exact=exact)
        assert peak_of_steps(model, counts, microbatches) <= budget
        memory = handle.report().to_dict()["memory"]
        assert (memory["tiles_layers"], memory["tiles_loss"]) == (tiles_layers, True)

    def test_a_share_is_of_the_whole_device(self):
        budget, model = torch.cuda.mem_get_info()[1] // 2, Large()
        handle = te.enable_offload(model, memory_budget="50%")
        assert 0.7 * budget < peak_of_steps(model, [32768] * 3) <= budget
        assert handle.report().to_dict()["memory"]["budget_bytes"] == budget

    def test_logits_of_over_2_to_the_32_elements(self):
        model = Large(words=128000, depth=2)
        te.enable_offload(model, memory_budget="auto")
        assert peak_of_steps(model, [40960] * 2) < 40960 * 128000 * 2

    def test_saved_tensors_of_over_2_to_the_31_elements(self):
        room = torch.cuda.memory_reserved() + 48 * GIB
        hardware = dataclasses.replace(simcuda.PROFILES["h100"], memory_bytes=room)
        simcuda.configure(hardware, compute=False)
        model = Large(words=256, depth=6).requires_grad_(False)
        model.head.requires_grad_()
        handle = te.enable_offload(model, memory_budget="auto")
        peak_of_steps(model, [2**21 + 4096] * 2)
        moved = [row for row in handle.report().to_dict()["tensors"] if row["action"] == "offload"]
        assert max(row["bytes"] for row in moved) > 2**32

    def test_attention_is_offloaded_and_not_recomputed(self):
        budget, model = beside_the_rest(5), Large(layer=Attention)
        handle = te.enable_offload(model, memory_budget=budget)
        assert peak_of_steps(model, [65536] * 3) <= budget
        report = handle.report().to_dict()
        assert not any("attention" in name for name in recomputed(report))
        assert any("attention" in row["name"] and row["freed"] for row in report["tensors"])

    @pytest.mark.parametrize("starts_on", ["cpu", "cuda"])
    @pytest.mark.parametrize(("gib", "streams"), [(6, False), (1, True), (0.6, True)])
    def test_frozen_weights_stream_if_that_makes_room(self, starts_on, gib, streams):
        budget, model = beside_the_rest(gib), Large(words=4096, depth=48).to(starts_on)
        model.layers.requires_grad_(False)
        device = "cuda" if starts_on == "cpu" else None
        with te.enable_offload(model, memory_budget=budget, device=device) as handle:
            assert peak_of_steps(model, [8192] * 3) <= budget
            assert bool(handle.report().to_dict()["streamed_weight_bytes"]) == streams
        assert all(each.is_cuda for each in model.parameters())

    @pytest.mark.parametrize("exact", [True, False])
    def test_the_least_budget_that_it_names_is_met_and_is_close(self, exact):
        message = too_low(Large(4096, 3), beside_the_rest(0.3), 32768, exact=exact)
        least = int(re.search(r"least budget that can be met is '(\d+)MiB'", message)[1]) * MIB
        assert ("exact=False" in message) == exact
        gc.collect()
        model = Large(4096, 3)
        te.enable_offload(model, memory_budget=least, exact=exact)
        assert 0.85 * least < peak_of_steps(model, [32768] * 4) <= least

    @pytest.mark.parametrize(
        ("words", "trained", "helps"),
        [(256, "layers", True), (32000, "head", True), (256, "head", False)],
    )
    def test_it_says_truly_whether_exact_false_would_help(self, words, trained, helps):
        def least_and_message(**options):
            gc.collect()
            model = Large(words, depth=2).requires_grad_(False)
            getattr(model, trained).requires_grad_()
            message = too_low(model, 100 * MIB, 16384, **options)
            return int(re.search(r"'(\d+)MiB'", message)[1]), message

        (exact, message), (inexact, _) = least_and_message(), least_and_message(exact=False)
        assert ("would help" in message) == (inexact < 0.95 * exact) == helps

    def test_no_budget_is_passed_in_silence_for_tensors_too_small_to_move(self):
        """Some of these leave the layers room enough, and too little beside the loss."""
        ids, outcomes = tokens(1, 400), set()
        for mib in (56, 68, 80):
            model = Tiny(words=32768, depth=12)
            budget = start_measuring() + mib * MIB
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                with te.enable_offload(model, memory_budget=budget):
                    for _ in range(4):
                        cross_entropy(model(ids), ids).backward()
            is_over = torch.cuda.max_memory_allocated() > budget
            is_said = any("more than memory_budget" in str(each.message) for each in caught)
            assert is_said == is_over, mib
            outcomes.add(is_over)
        assert outcomes == {False, True}

    def test_it_says_when_recompute_false_is_what_stands_in_the_way(self):
        assert "recompute=False" in too_low(Large(), beside_the_rest(1.5), 8192, recompute=False)

    @pytest.mark.parametrize("reads_values", [False, True])
    def test_a_layer_that_needs_more_than_its_shapes_suggest(self, reads_values):
        class Spreading(Layer):
            def forward(self, x):
                if reads_values:
                    self.norm.bias[0].item()
                return x + torch.cat([self.norm(x)] * 48, -1).tanh().chunk(48, -1)[0]

        budget, model = beside_the_rest(2), Large(words=256, layer=Spreading)
        te.enable_offload(model, memory_budget=budget)
        if reads_values:  # so fake tensors cannot run it
            with pytest.warns(UserWarning, match="From now on they run in tiles"):
                assert peak_of_steps(model, [8192]) > budget
        assert peak_of_steps(model, [8192] * 2) <= budget

    def test_the_report_and_its_picture_account_for_the_step(self, tmp_path):
        before, model = torch.cuda.memory_allocated(), Large()
        weights = sum(each.nbytes for each in model.parameters())
        handle = te.enable_offload(model, memory_budget=before + 3 * GIB)
        peak = peak_of_steps(model, [32768] * 3)
        report = pickle.loads(pickle.dumps(handle.report()))
        memory = json.loads(json.dumps(report.to_dict()))["memory"]
        assert memory["weights_bytes"] == memory["gradients_bytes"] == weights
        assert memory["optimizer_bytes"] == pytest.approx(2 * weights, rel=0.01)
        assert memory["other_bytes"] == pytest.approx(before + 64 * MIB, abs=MIB)  # the input
        lasting = sum(memory[f"{kind}_bytes"] for kind in ("weights", "optimizer", "other"))
        passing = max(memory["loss_bytes"], memory["working_bytes"] + memory["gradients_bytes"])
        assert lasting + max(passing, memory["saved_bytes"]) <= peak
        assert peak <= lasting + passing + memory["saved_bytes"]
        kinds = {"weights", "gradients", "optimizer state", "saved", "working", "loss"}
        assert all(re.search(rf"iB {kind}", str(report)) for kind in kinds)
        pytest.importorskip("matplotlib")
        axes = report.plot(tmp_path / "step.png").axes[0]
        bands = {each.get_label(): each.get_data() for each in axes.patches}
        assert all((bands[kind].values > bands[kind].baseline).any() for kind in kinds)

    def test_running_out_of_memory_on_built_logits_says_so(self):
        class Whole(Large):
            def forward(self, count):
                x = torch.empty(count, HIDDEN, **ON_DEVICE, requires_grad=True)
                return self.head(self.layers[1](self.layers[0](x))).mean(0)

        model = Whole(words=128000, depth=2)
        te.enable_offload(model, memory_budget="auto")
        with pytest.raises(torch.OutOfMemoryError, match="all the logits at once"):
            model(65536)
