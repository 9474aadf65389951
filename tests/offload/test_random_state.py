"""Random training programs whose state lives off the device. An untouched copy repeats them."""

import contextlib
import copy
import gc
import io

import pytest
import torch
from torch import nn

import transformer_engine.pytorch as te
from tests.offload.state import WEIGHT, Deep, batch, everything, on_host, reading
from tests.offload.test_offloaded_tensors import SNAPSHOTS
from tests.offload.test_one_owner import Pair
from tests.offload.test_optimizers import CLIPS, OPTIMIZERS
from tests.offload.test_random_programs import run_machine
from tests.offload.test_streamed_state import LAYERS, USES, weights
from tests.support import DEVICE, MIB, assert_same, live_bytes, simcuda

stateful = pytest.importorskip("hypothesis.stateful")
st = pytest.importorskip("hypothesis.strategies")
DEPTH = 12 if DEVICE == "cuda" else 5
ROOMS = 36, 60, 90  # in weights. A model has 2 in each layer, and AdamW makes that 8.
STEPPERS = "AdamW", "AdamW, fused", "SGD, foreach", "Adafactor", "RMSprop", "the user's own"
ROWS = st.sampled_from([2, 8])


class Run:
    def __init__(self, model, optimizer):
        self.model, self.kind = model, optimizer
        self.optimizer = OPTIMIZERS[optimizer](model)
        self.checkpoint = self.copy = None


class States(stateful.RuleBasedStateMachine):
    run = None
    has_new_copy = False  # made since the latest pass, so that no plan has counted it

    @stateful.initialize(
        layer=st.sampled_from(["plain", "ours", "checkpointed", "restless", "with a kernel"]),
        optimizer=st.sampled_from(STEPPERS),
        room=st.sampled_from(ROOMS),
        host_budget=st.sampled_from([None, None, 2 * MIB]),
        models=st.sampled_from([1, 2]),
    )
    def build(self, layer, optimizer, room, host_budget, models):
        gc.collect()
        self.untouched = Pair(Deep(LAYERS[layer], DEPTH) for _ in range(models))
        self.actions = []
        self.budget = live_bytes() + models * room * WEIGHT if DEVICE == "cuda" else MIB
        model = copy.deepcopy(self.untouched)
        for each in model:
            te.enable_offload(
                each, device=DEVICE, memory_budget=self.budget, host_budget=host_budget
            )
        self.run = Run(model, optimizer)
        self.backward(2, 1)

    def do(self, action):
        torch.manual_seed(len(self.actions))
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        self.actions.append((action, on_host(action(self.run))))
        # Copies of what is never offloaded, such as the embedding, are ordinary memory.
        copies = self.run.copy.values() if self.has_new_copy else ()
        unplanned = sum(t.nbytes for t in copies if type(t) is torch.Tensor and t.is_cuda)
        assert DEVICE == "cpu" or torch.cuda.max_memory_allocated() <= self.budget + unplanned
        assert not (simcuda and simcuda.take_races())

    @stateful.rule(rows=ROWS, count=st.integers(1, 2))
    def backward(self, rows, count):
        self.has_new_copy = False
        self.do(lambda run: [run.model(batch(rows)).backward() or 0 for _ in range(count)])

    @stateful.rule(kind=st.sampled_from(sorted(set(CLIPS) - {"only to log"})))
    def clip(self, kind):
        self.do(lambda run: CLIPS[kind](run.model.parameters()))

    @stateful.rule(then=st.sampled_from(["nothing", "zero", "none"]), clips=st.booleans())
    def step(self, then, clips):
        def action(run):
            norm = clips and nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
            run.optimizer.step()
            if then != "nothing":
                run.optimizer.zero_grad(set_to_none=then == "none")
            return norm

        self.do(action)
        if then == "none":
            self.backward(2, 1)

    @stateful.rule(use=st.sampled_from(sorted(USES)), place=st.integers(0, 9), grad=st.booleans())
    def touch(self, use, place, grad):
        def action(run):
            weight = weights(run.model[-1])[place]
            with torch.no_grad():
                return USES[use](weight.grad if grad else weight)

        self.do(action)

    @stateful.rule(mode=st.sampled_from([torch.no_grad, torch.inference_mode]), rows=ROWS)
    def move_and_evaluate(self, mode, rows):
        self.do(lambda run: mode()(run.model.to(DEVICE))(batch(rows)))

    @stateful.rule()
    def step_while_a_thread_reads(self):
        def action(run):
            is_offloaded = run is self.run
            with (
                reading(run.model, run.optimizer)
                if is_offloaded
                else contextlib.nullcontext([]) as seen
            ):
                run.model(batch(2)).backward()
                run.optimizer.step()
            return all(value == value for value in seen)

        self.do(action)

    @stateful.rule(
        kind=st.sampled_from(["cpu", "clone", "data", "deepcopy", "the model's deepcopy"])
    )
    def copy_the_weights(self, kind):
        self.has_new_copy = True
        self.do(
            lambda run: (
                setattr(run, "copy", None) or setattr(run, "copy", SNAPSHOTS[kind](run.model)) or 0
            )
        )

    @stateful.precondition(lambda self: self.run.copy)
    @stateful.rule(loads=st.booleans())
    def average_with_the_copy(self, loads):
        def action(run):
            weights = run.model.state_dict()
            for name, value in run.copy.items():
                if value.is_floating_point():
                    value.lerp_(weights[name].to(value.device), 0.25)
            if loads:
                run.model.load_state_dict(run.copy, strict=False)
            return dict(run.copy)

        self.do(action)

    @stateful.rule()
    def save(self):
        def action(run):
            run.checkpoint = io.BytesIO()
            torch.save([run.model.state_dict(), run.optimizer.state_dict()], run.checkpoint)
            return 0

        self.do(action)

    @stateful.precondition(lambda self: self.run.checkpoint)
    @stateful.rule(is_new=st.booleans())
    def resume(self, is_new):
        def action(run):
            model, state = torch.load(io.BytesIO(run.checkpoint.getvalue()), map_location="cpu")
            run.model.load_state_dict(model)
            if is_new:
                run.optimizer = OPTIMIZERS[run.kind](run.model)
            run.optimizer.load_state_dict(state)
            return 0

        self.do(action)

    def teardown(self):
        if self.run is None:
            return
        self.step("nothing", clips=True)
        self.do(lambda run: everything(run.model, run.optimizer))
        kind, self.run = self.run.kind, None
        run = Run(self.untouched.to(DEVICE), kind)
        for seed, (action, result) in enumerate(self.actions):
            torch.manual_seed(seed)
            assert_same(result, on_host(action(run)))
        self.untouched = self.actions = None


@pytest.mark.long
def test_random_steps_clips_and_checkpoints():
    run_machine(States, examples=12, steps=12)
