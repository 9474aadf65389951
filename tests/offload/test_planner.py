"""The planner against brute force, and against a tensor-by-tensor simulation of its plans."""

import itertools
import math
import random
from dataclasses import replace

import pytest

from transformer_engine.pytorch.offload.plan import cost_model, planner, replay_sets
from transformer_engine.pytorch.offload.plan.goals import Goal
from transformer_engine.pytorch.offload.plan.records import (
    Action,
    ActivationLimit,
    Bandwidth,
    LayerRecord,
    ReplayRecord,
    TensorRecord,
)
from transformer_engine.pytorch.offload.profiling import profile

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
pytestmark = pytest.mark.anywhere
repeatable = hypothesis.settings(max_examples=150, deadline=None, derandomize=True, database=None)


def problems(count=300):
    """Equal layers, a link, and a share. Each layer is a chain of replays."""
    draw = random.Random(0)
    for _ in range(count):
        sizes = [draw.randint(1, 8) for _ in range(draw.randint(2, 4))]
        times = sorted(draw.choice([0, 1, draw.random()]) for _ in sizes)
        tensors = tuple(
            TensorRecord(str(i), n * 1000, at, at, at)
            for i, (n, at) in enumerate(zip(sizes, times))
        )
        replays = tuple(
            ReplayRecord(f"r{i}", (str(i),), (str(i - 1),), draw.uniform(0.01, 1))
            for i in range(1, len(sizes))
        )
        speed = draw.uniform(500, draw.choice([3000, 30000]))
        layers = [LayerRecord(tensors, replays, 1.0, 2.0)] * draw.randint(2, 4)
        yield layers, Bandwidth(speed, speed), draw.random()


def least_seconds(layers, link, cap):
    """Over every subset of the replays of every layer."""
    replays = layers[0].replays
    subsets = [
        subset for n in range(len(replays) + 1) for subset in itertools.combinations(replays, n)
    ]
    choices = [cost_model.choose(layers[0], subset, link) for subset in subsets]
    return min(
        sum(choice.replay_seconds for choice in mix)
        + cost_model.stall_seconds([choice.forward for choice in mix], cap, link.offload)
        + cost_model.stall_seconds([choice.backward for choice in mix], cap, link.prefetch)
        for mix in (
            (*some, choices[0]) for some in itertools.product(choices, repeat=len(layers) - 1)
        )
    )


def simulated_forward(layers, plan, link):
    """The peak and the stall, one tensor at a time."""
    clock = link_free_at = stalled = resident = peak = 0
    leaving = []
    for layer, chosen in zip(layers, plan.layers):
        sent = []
        for tensor in layer.tensors:
            now = clock + stalled + tensor.saved_at * layer.forward_seconds
            while resident + tensor.nbytes > plan.peak_bytes:
                nbytes, done = leaving.pop(0)
                stalled, now, resident = (
                    stalled + max(0, done - now),
                    max(now, done),
                    resident - nbytes,
                )
            resident += tensor.nbytes
            peak = max(peak, resident)
            if chosen.actions[tensor.name] is Action.OFFLOAD:
                link_free_at = max(link_free_at, now) + tensor.nbytes / link.offload
                sent.append((tensor.nbytes, link_free_at))
        resident -= sum(
            t.nbytes for t in layer.tensors if chosen.actions[t.name] is Action.RECOMPUTE
        )
        leaving += sent
        clock += layer.forward_seconds
    return peak, stalled


def assert_nearly_best(misses):
    """Takes each problem's layers and link, and the seconds by which brute force did better.

    Greedy on indivisible items misses by about one item. Nearly always that is a replay. But
    tensors leave whole, so on a slow link it can be a tensor's trip there and back.
    """
    by_a_trip = 0
    for layers, link, seconds in misses:
        replay = max(each.seconds for each in layers[0].replays)
        trip = 2 * max(tensor.nbytes for tensor in layers[0].tensors) / link.offload
        assert seconds <= replay + trip
        by_a_trip += seconds > replay
    assert by_a_trip <= 0.03 * len(misses)


def test_a_budget_is_met_nearly_as_fast_as_brute_force():
    misses = []
    for layers, link, share in problems():
        budget = max(layers[0].saved_bytes, int(share * len(layers) * layers[0].saved_bytes))
        plan = planner.fastest_within(layers, link, ActivationLimit(budget))
        assert simulated_forward(layers, plan, link)[0] <= plan.peak_bytes <= budget
        best = least_seconds(layers, link, budget)
        assert best - 1e-9 <= plan.extra_seconds
        misses.append((layers, link, plan.extra_seconds - best))
    assert_nearly_best(misses)


def test_a_slowdown_is_kept_with_nearly_the_least_memory():
    misses = []
    for layers, link, share in problems():
        plan, allowed = planner.smallest_within(layers, link, share / 2), share * 1.5 * len(layers)
        assert plan.extra_seconds <= allowed + 1e-9
        misses.append((layers, link, allowed - least_seconds(layers, link, plan.peak_bytes - 1000)))
    assert_nearly_best(misses)


LAYER = LayerRecord(
    (TensorRecord("x", 100, 0.1, 0.1, 0.1), TensorRecord("big", 400, 0.9, 0.9, 0.9)),
    (ReplayRecord("big", ("big",), ("x",), 0.05),),
    forward_seconds=1.0,
    backward_seconds=2.0,
)


@pytest.mark.parametrize("budget", [600, 2000, 6000])
def test_the_predicted_stall_is_the_simulated_one(budget):
    layers, link = [replace(LAYER, replays=())] * 16, Bandwidth(200, 1e9)
    plan = planner.fastest_within(layers, link, ActivationLimit(budget))
    assert plan.extra_seconds == pytest.approx(simulated_forward(layers, plan, link)[1], rel=0.1)


def test_slight_tensors_stay_only_in_short_layers_where_the_link_has_time_to_spare():
    sizes = {"large": 960, "slight": 20, "slighter": 2}
    tensors = tuple(TensorRecord(name, nbytes, 0.1, 0.1, 0.1) for name, nbytes in sizes.items())

    def sent(link, between=math.inf, seconds=1e-3):
        layers = [LayerRecord(tensors, (), seconds, 2 * seconds)] * 8
        plan = planner.fastest_within(layers, link, ActivationLimit(3000, between))
        assert simulated_forward(layers, plan, link)[0] <= 3000
        actions = (pair for layer in plan.layers for pair in layer.actions.items())
        return {name for name, action in actions if action is Action.OFFLOAD}

    fast = Bandwidth(1e7, 1e7)
    assert sent(fast) == {"large"}
    assert sent(Bandwidth(6e5, 6e5)) == sent(fast._replace(seconds_per_byte=1e-9)) == set(sizes)
    assert sent(fast, between=3000) == sent(fast, seconds=1.0) == set(sizes)


def test_a_partial_choice_is_spread_over_the_layers():
    plan = planner.smallest_within([LAYER] * 17, Bandwidth(1e-3, 1e-3), 4.1 * 0.05 / 51)
    assert [index for index, layer in enumerate(plan.layers) if layer.replays] == [0, 4, 8, 12]


def test_a_replay_that_would_hold_more_than_it_frees_is_never_chosen():
    def chosen(source_bytes):
        tensors = (*LAYER.tensors, TensorRecord("source", source_bytes, saved=False))
        layer = replace(
            LAYER, tensors=tensors, replays=(ReplayRecord("big", ("big",), ("source",), 0.01),)
        )
        return planner.smallest_within([layer] * 8, Bandwidth(1e-3, 1e-3), 1.0).layers[0].replays

    assert set(chosen(100)) == {"big"} and not chosen(500)


@st.composite
def graphs(draw):
    """Each replay makes one tensor from earlier ones, any of which may be unsaved."""
    kinds = st.sampled_from([(True, True), (False, True), (False, False)])
    tensors, replays = [], []
    for index in range(draw(st.integers(2, 8))):
        saved, can_be_held = draw(kinds)
        if tensors and draw(st.integers(0, 5)):
            sources = draw(st.sets(st.sampled_from([t.name for t in tensors]), max_size=3))
            seconds = draw(st.integers(1, 9))
            replays.append(ReplayRecord(f"r{index}", (str(index),), tuple(sources), seconds))
        nbytes = draw(st.integers(1, 9))
        tensors.append(TensorRecord(str(index), nbytes, saved=saved, can_be_held=can_be_held))
    return LayerRecord(tuple(tensors), tuple(replays), 1.0, 2.0)


@repeatable
@hypothesis.given(graphs(), st.floats(0.05, 30))
def test_the_ladder_has_the_best_set_of_replays_at_any_price(layer, price):
    def cost(replays):
        held = cost_model.choose(layer, replays, Bandwidth(1, 1)).held
        if not all(t.saved or t.can_be_held for t in held):
            return float("inf")
        return sum(replay.seconds for replay in replays) + price * sum(t.nbytes for t in held)

    names = set()
    for upgrade in replay_sets.upgrades(layer):
        if upgrade.seconds_per_byte < price:
            names = names - upgrade.removed | upgrade.added
    subsets = (s for n in range(9) for s in itertools.combinations(layer.replays, n))
    found = cost([replay for replay in layer.replays if replay.name in names])
    assert found == pytest.approx(min(map(cost, subsets)))


@pytest.mark.parametrize("can_leave", [True, False])
def test_the_least_budget_gets_the_replays_that_hold_a_source(can_leave):
    tensors = (*LAYER.tensors, TensorRecord("source", 10, saved=False, can_leave=can_leave))
    replays = (ReplayRecord("x", ("x",), ("source",), 0.001), *LAYER.replays)
    layers = [replace(LAYER, tensors=tensors, replays=replays)] * 8
    plan = planner.fastest_within(layers, Bandwidth(1, 1), ActivationLimit(0))
    assert set(plan.layers[0].replays) == {"x", "big"}
    assert plan.peak_bytes == (500 if can_leave else 570)


@st.composite
def models(draw):
    """Up to three kinds of layer in any order, and a link whose far end may be small."""
    kinds = []
    for layer in draw(st.lists(graphs(), min_size=1, max_size=3)):
        times = sorted(draw(st.floats(0, 1)) for _ in layer.tensors)
        tensors = tuple(
            replace(
                tensor,
                saved_at=at,
                ready_at=at,
                needed_at=at,
                freed_at=at * draw(st.floats(0, 1)),
                can_leave=tensor.saved or draw(st.integers(0, 3)) > 0,
            )
            for tensor, at in zip(layer.tensors, times)
        )
        forward = sum(replay.seconds for replay in layer.replays) + draw(st.floats(0.1, 5))
        kinds.append(
            LayerRecord(tensors, layer.replays, forward, 2 * forward, draw(st.integers(0, 2)))
        )
    link = Bandwidth(
        offload=draw(st.floats(0.05, 5)),
        prefetch=draw(st.floats(0.05, 5)),
        seconds_per_byte=draw(st.sampled_from([0, 0.02])),
        host_bytes=draw(st.sampled_from([math.inf, 0, 10, 40])),
        disk_seconds_per_byte=draw(st.floats(0, 3)),
    )
    return draw(st.lists(st.sampled_from(kinds), min_size=2, max_size=7)), link


def checkpointing_seconds(layers, link, cap):
    """Every layer runs all that it can again, and offloads what is left."""
    choices = [cost_model.choose(layer, replay_sets.checkpointed(layer), link) for layer in layers]
    forward, backward = [choice.forward for choice in choices], cost_model.backward_loads(choices)
    return (
        sum(choice.replay_seconds for choice in choices)
        + cost_model.stall_seconds(forward, cap, link.offload)
        + cost_model.stall_seconds(backward, cap, link.prefetch)
        + cost_model.offload_seconds(cost_model.bytes_to_offload(backward, cap, forward), link)
    )


def caps_for(layers):
    return range(planner.least_bytes(layers), sum(layer.saved_bytes for layer in layers) + 2)


def never_rises(figures):
    return all(later <= earlier + 1e-9 for earlier, later in itertools.pairwise(figures))


@repeatable
@hypothesis.given(models())
def test_time_never_rises_with_room_and_never_passes_checkpointing(model):
    layers, link = model
    caps = caps_for(layers)
    plans = [planner.fastest_within(layers, link, ActivationLimit(cap)) for cap in (0, *caps)]
    assert never_rises([plan.extra_seconds for plan in plans])
    for cap, plan in zip(caps, plans[1:]):
        assert plan.peak_bytes <= cap and plan.extra_seconds < math.inf
        assert plan.extra_seconds <= checkpointing_seconds(layers, link, cap) + 1e-9


@repeatable
@hypothesis.given(models(), st.floats(0, 1))
def test_time_never_rises_with_room_for_the_loss_or_on_the_host(model, share):
    layers, link = model
    cap = planner.least_bytes(layers) + int(share * sum(layer.saved_bytes for layer in layers))

    def seconds(between=math.inf, host_bytes=link.host_bytes):
        room = ActivationLimit(cap, between)
        return planner.fastest_within(
            layers, link._replace(host_bytes=host_bytes), room
        ).extra_seconds

    assert never_rises([seconds(between=nbytes) for nbytes in range(0, cap + 1, 2)])
    assert never_rises([seconds(host_bytes=nbytes) for nbytes in range(0, 60, 5)])


def test_a_replay_in_the_last_layer_does_not_seem_to_speed_up_the_link():
    late = {"saved_at": 1, "ready_at": 1, "needed_at": 1}
    tensors = (
        TensorRecord("input", 2, saved_at=0, ready_at=0, needed_at=0, freed_at=0),
        TensorRecord("source", 1, saved=False, freed_at=1, **late),
        TensorRecord("product", 3, freed_at=0, **late),
    )
    replays = (ReplayRecord("product", ("product",), ("source", "input"), 2),)
    layers, link = [LayerRecord(tensors, replays, 7, 14)] * 4, Bandwidth(1, 0.25)
    plans = [
        planner.fastest_within(layers, link, ActivationLimit(6, between)) for between in (5, 6)
    ]
    assert never_rises([plan.extra_seconds for plan in plans])
    assert not plans[0].layers[-1].replays


def test_a_checkpoint_holds_only_what_it_cannot_make():
    tensors = (
        TensorRecord("input", 1, saved=False),
        TensorRecord("hidden", 1, saved=False),
        *(TensorRecord(name, 1) for name in ("made", "random")),
        TensorRecord("output", 1, saved=False),
    )
    steps = [("hidden", "input"), ("made", "hidden"), ("output", "random")]
    replays = tuple(ReplayRecord(name, (name,), (source,), 1) for name, source in steps)
    layer = LayerRecord(tensors, replays, 1, 2)
    choice = cost_model.choose(layer, replay_sets.checkpointed(layer), Bandwidth(1, 1))
    assert [replay.name for replay in choice.replays] == ["hidden", "made"]
    assert [tensor.name for tensor in choice.held] == ["input", "random"]


@pytest.mark.parametrize(
    ("far_end", "sent", "replayed"),
    [
        ({}, 3000, 0),
        ({"host_bytes": 1000, "disk_seconds_per_byte": 1e-3}, 1000, 5),
        ({"host_bytes": 1000, "disk_seconds_per_byte": 1e-5}, 3000, 0),
        ({"host_bytes": 1000, "disk_seconds_per_byte": 1e-5, "disk_bytes": 800}, 1800, 3),
    ],
    ids=["large host", "slow disk", "fast disk", "small disk"],
)
def test_what_the_host_has_no_room_for_goes_the_cheaper_way(far_end, sent, replayed):
    def scaled(tensor):  # to sizes at which having nowhere to go outweighs a replay
        return replace(tensor, nbytes=tensor.nbytes * unit)

    unit = 10**6
    layers = [replace(LAYER, tensors=tuple(map(scaled, LAYER.tensors)))] * 8
    limits = {k: v / unit if "seconds" in k else v * unit for k, v in far_end.items()}
    plan = planner.fastest_within(
        layers, Bandwidth(1e12, 1e12, **limits), ActivationLimit(1000 * unit)
    )
    assert plan.offloaded_bytes == sent * unit
    assert sum(bool(layer.replays) for layer in plan.layers) == replayed


def test_noise_and_a_slow_first_layer_hardly_move_the_plan():
    def plan(seed):
        noise = random.Random(seed).uniform
        layers = [
            replace(
                LAYER,
                forward_seconds=noise(0.9, 1.1) + 50 * (index == 0),
                backward_seconds=noise(1.8, 2.2),
            )
            for index in range(32)
        ]
        return planner.smallest_within(
            profile._pooled(layers), Bandwidth(100, 100), 0.005
        ).peak_bytes

    peaks = [plan(seed) for seed in range(10)]
    assert max(peaks) - min(peaks) <= LAYER.saved_bytes


def test_rounding_up_to_whole_tensors_spills_none_to_a_slow_disk():
    spilled = []
    for layers, link, share in problems(100):
        limit = ActivationLimit(planner.least_bytes(layers) + int(share * 9000))
        host_bytes = planner.fastest_within(layers, link, limit).offloaded_bytes - 1
        link = link._replace(host_bytes=host_bytes, disk_seconds_per_byte=1e9)
        least = planner.fastest_within(layers, link._replace(host_bytes=0), limit).offloaded_bytes
        if least <= host_bytes:
            spilled.append(Goal().plan(layers, link, limit).offloaded_bytes > host_bytes)
    assert spilled and not any(spilled)
