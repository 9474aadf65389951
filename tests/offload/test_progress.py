"""What a person at a terminal sees while a job runs, and that nobody else sees anything."""

import copy
import io
import logging
import re
import sys
import threading
import time
import types

import pytest
import torch
from tqdm import tqdm

import transformer_engine.pytorch as te
from tests.offload.shapes import GIB, LanguageModel
from tests.offload.state import Deep, all_away, batch, train
from tests.screen import last_screen, on_a_terminal, screens
from tests.support import DEVICE, Offloaded, assert_same, randn, stack, write_script
from transformer_engine.pytorch.offload.platform import terminal

pytestmark = pytest.mark.filterwarnings("ignore:Training writes")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def watch(monkeypatch):
    """Puts a stream in the place of standard error. Every wait counts as long, unless told not."""
    for name in ("NVTE_OFFLOAD_PROGRESS", *terminal._RANK_VARIABLES):
        monkeypatch.delenv(name, raising=False)

    def start(kind=Terminal, is_impatient=True):
        if is_impatient:
            monkeypatch.setattr(terminal, "_LONG", 0)
            monkeypatch.setattr(terminal, "_BETWEEN_DRAWS", 0)
        monkeypatch.setattr(sys, "stderr", kind())
        return sys.stderr

    return start


def run(model=None, steps=5, **options):
    model = model or Deep(depth=3)
    with all_away(model, **options):
        torch.manual_seed(1)
        return train(model, torch.optim.AdamW(model.parameters()), steps)


def test_the_first_steps_show_bars_and_only_one_line_stays(watch):
    stream = watch()
    run(steps=12)
    written = stream.getvalue()
    for text in (
        "offloading weights, layer 3/3",
        "step 1, forward, layer 3/3",
        "step 1, microbatch 2, backward, layer 3/3",
        "creating the optimizer's state, tensor",
        "step 2, forward, layer 1/3",
    ):
        assert text in written
    assert "step 3" not in written and ("KiB pinned" in written) == (DEVICE == "cuda")
    (line,) = last_screen(written)
    place = "RAM" if DEVICE == "cuda" else "the disk"
    assert re.search(rf"{place} holds .* of weights, .* of gradients.* of optimizer state", line)
    assert re.search(r"A step takes [\d.]+ m?s \(2 microbatches, [\d,]+ tokens/s\)", line)


@pytest.mark.parametrize("why", ["a pipe", "NVTE_OFFLOAD_PROGRESS=0", "RANK=1", "LOCAL_RANK=3"])
def test_nothing_is_written_where_nobody_wants_it(why, watch, monkeypatch, capsys):
    stream = watch(io.StringIO if why == "a pipe" else Terminal)
    if "=" in why:
        monkeypatch.setenv(*why.split("="))
    run()
    assert stream.getvalue() == "" == capsys.readouterr().out


def test_the_line_goes_to_a_log_that_asks_for_it(caplog):
    with caplog.at_level(logging.INFO, "transformer_engine.offload"):
        run(steps=12)
    assert sum("A step takes" in message for message in caplog.messages) == 1
    assert not any("layer 1/3" in message for message in caplog.messages)


def test_a_notebook_counts_as_a_terminal(watch):
    stream = watch(type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"}))
    with terminal.Wait("alone") as wait:
        wait.advance(1, 2)
    with tqdm(total=1, file=stream), terminal.Wait("beside a bar of text") as wait:
        wait.advance(1, 2)
    assert "alone" in stream.getvalue() and "beside" not in stream.getvalue()


def test_a_wait_shows_only_once_it_has_been_open_for_long(watch, monkeypatch):
    stream, clock = watch(is_impatient=False), [time.monotonic() + 1]
    monkeypatch.setattr(terminal, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    wait = terminal.Wait("waiting")
    for done in (1, 2, 3):
        assert stream.getvalue() == ""
        clock[0] += 100  # in the program's own code
        with wait:
            clock[0] += 0.8
            wait.advance(done, 3)
    assert "waiting, layer 3/3 [00:02]" in stream.getvalue()
    assert last_screen(stream.getvalue()) == []


def test_what_the_program_prints_and_its_errors_begin_on_a_clean_line(watch):
    stream, model = watch(), Deep(depth=3)

    def fail(*_):
        raise ValueError

    with all_away(model):
        loss = model(batch())
        print("after forward", file=stream)
        loss.backward()
        print("after backward", file=stream)
        for add in (model.layers[1].register_forward_hook, model.weight(0).register_hook):
            with add(fail), pytest.raises(ValueError):
                model(batch()).backward()
            print("failed", file=stream)
    assert last_screen(stream.getvalue()) == ["after forward", "after backward", *["failed"] * 2]


def test_a_terminal_that_has_gone_ends_no_run(watch):
    class Gone(Terminal):
        def write(self, text):
            if "Offloading" in text:
                raise BrokenPipeError
            return len(text)

    watch(Gone)
    run()


def test_a_lock_that_an_interrupted_bar_has_left_held_stops_nothing(watch):
    stream = watch()
    with tqdm(total=1, file=stream), tqdm.get_lock():
        worker = threading.Thread(target=run, kwargs={"steps": 1}, daemon=True)
        worker.start()
        worker.join(60)
        assert not worker.is_alive() and "backward, layer 3/3" in stream.getvalue()


def test_a_context_shows_nothing(watch):
    stream = watch()
    Offloaded(stack(), activation_budget="2MiB")(randn()).sum().backward()
    assert stream.getvalue() == ""


def test_a_loop_with_no_optimizer_gets_its_line(watch):
    stream, model = watch(), stack()
    with te.enable_offload(model):
        for _ in range(6):
            model(randn()).sum().backward()
            model.zero_grad()
            torch.ones(1, device=DEVICE).item()
    (line,) = last_screen(stream.getvalue())
    assert "of weights" in line and "disk" not in line and "microbatches" not in line


@pytest.mark.simulated
def test_being_watched_adds_no_wait_for_the_device_and_changes_no_bit(watch, monkeypatch):
    waits, model = [], Deep(depth=3)
    for owner in (torch.cuda, torch.cuda.Event, torch.cuda.Stream):
        wait = owner.synchronize
        monkeypatch.setattr(owner, "synchronize", lambda *a, w=wait: waits.append(w) or w(*a))

    def outcome(kind):
        stream, twin = watch(kind), copy.deepcopy(model)
        with all_away(twin):
            waits.clear()
            torch.manual_seed(1)
            results = train(twin, torch.optim.AdamW(twin.parameters()), 6)
            return results, len(waits), "A step takes" in stream.getvalue()

    unwatched, watched = outcome(io.StringIO), outcome(Terminal)
    assert_same(watched[:2], unwatched[:2])
    assert watched[2] and not unwatched[2]


@pytest.mark.simulated
@pytest.mark.usefixtures("small_device")
def test_the_line_comes_again_only_for_a_plan_that_is_materially_different(watch):
    stream, model = watch(is_impatient=False), LanguageModel(words=1000, depth=8)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def lines_after(*lengths):
        for tokens in lengths:
            model(tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.cuda.synchronize()
        return last_screen(stream.getvalue())

    with te.enable_offload(model, memory_budget=torch.cuda.memory_allocated() + 4 * GIB):
        assert lines_after(1024, 1024, 1024) == []
        (first,) = lines_after(1024, 512, 2048, 1024)
        _, second = lines_after(*[32768] * 6)
        assert len(lines_after(1024, 1024, 30000, 30000, 32768, 32768)) == 2
    assert "RAM" not in first and re.search("RAM holds|recomputes", second)


@pytest.mark.simulated
@pytest.mark.stock
def test_a_trainer_on_a_real_terminal_keeps_its_own_bar_whole(tmp_path):
    pytest.importorskip("peft")
    script = write_script(
        tmp_path,
        f"""
        import peft, transformers
        from transformer_engine.pytorch.offload.platform import terminal
        terminal._LONG = terminal._BETWEEN_DRAWS = 0
        config = transformers.LlamaConfig(
            hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2,
            vocab_size=128,
        )
        model = peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig())
        te.enable_offload(model, memory_budget=MIB)
        ids = torch.randint(128, (32, 256))
        arguments = transformers.TrainingArguments(
            {str(tmp_path)!r}, max_steps=7, per_device_train_batch_size=2, logging_steps=1,
            save_strategy="no", report_to=[],
        )
        data = [dict(input_ids=row, labels=row) for row in ids]
        print("begin")
        transformers.Trainer(model, arguments, train_dataset=data).train()
        """,
    )
    written = on_a_terminal(script, NVTE_OFFLOAD_PROGRESS="", RANK="").partition("begin")[2]
    trainers = re.compile(r" *\d+%\|[^|]*\| \d/7 \[[^]]*\]")
    both = [s for s in screens(written) if s and re.match(r"Offloading: .*backward, layer", s[-1])]
    assert both and all(trainers.fullmatch(screen[-2]) for screen in both)
    *above, bar = last_screen(written)
    assert trainers.fullmatch(bar) and not any("|" in line for line in above)
    assert sum(line.startswith("{'loss'") for line in above) == 7
    assert sum(line.startswith("Offloading: the GPU holds") for line in above) == 1
    (warning,) = [line for line in above if "memory_budget (1.0 MiB) is less" in line]
    assert warning.startswith(f"{script}:{len(script.read_text().splitlines())}: UserWarning")
