"""Estimates against published times, memory formulas, and sums that can be done by hand."""

import pytest
from published import RECOMPUTED, SEQ, Gpt, compare, read_rows

import shardwise as sw
from small_models import bytes_named

PLAIN = {
    "flops": 1e9,
    "memory": 1e9,
    "memory_bandwidth": 1e9,
    "link_bandwidth": 1e6,
    "network_bandwidth": 1e5,
    "link_latency": 1e-3,
    "network_latency": 1e-2,
    **{f"{kind}_efficiency": 1 for kind in ("flops", "memory", "link", "network")},
}


@pytest.mark.parametrize("pipelined", [False, True])
def test_published_step_times_are_met_within_6_percent_and_15_at_worst(pipelined):
    rows = [row for row in read_rows() if (int(row["pp"]) > 1) == pipelined]
    errors = [abs(ours / theirs - 1) for ours, theirs in map(compare, rows)]
    assert len(errors) == 5 and sum(errors) / 5 <= 0.06 and max(errors) <= 0.15


# Korthikanti et al. 2022, over s * b * h, less the stored dropout masks.
SCORES = 4 * 64 * SEQ / 6144


@pytest.mark.parametrize(
    ("tp", "splits_sequence", "recompute", "formula"),
    [
        (1, False, "none", 8 + 24 + SCORES),
        (8, False, "none", 8 + (24 + SCORES) / 8),
        (8, False, "selective", 8 + 24 / 8),
        (8, False, "all", 2),
        (8, True, "none", (32 + SCORES) / 8),
        (8, True, "selective", 32 / 8),
    ],
)
def test_a_layer_saves_what_the_formulas_say(tp, splits_sequence, recompute, formula):
    def beside_the_state(layers):
        graph = Gpt(sw.Mesh([1, tp]), 64, 6144, splits_sequence).model(layers, 4)

        def plan(memory):
            cluster = sw.Cluster("a100", cards=tp, memory=memory)
            return sw.autoshard(graph, cluster, recompute=RECOMPUTED[recompute], microbatches=1)

        # With memory to spare, it would keep the sequence as gathered.
        memory = plan(bytes_named(lambda: plan(1)) if splits_sequence else 1e15).estimate.memory
        return memory["activations"] + memory["transient"]

    saved = (beside_the_state(4) - beside_the_state(2)) / 2
    assert saved / (SEQ * 4 * 6144) == pytest.approx(formula, 0.1)


def stack(layout, layers=32, dtype="bfloat16"):
    graph = sw.Graph(sw.Mesh([16]), stationary={0: "activations"})
    x = graph.input("x", [16, 1024], "S(0)", dtype=dtype)
    for i in range(layers):
        x = graph.call("matmul", [x, graph.weight(f"w{i}", [1024, 1024], layout, dtype=dtype)])
    graph.output(x)
    return graph


@pytest.mark.parametrize(
    ("layout", "regather", "formula"),
    [("R", False, 16), ("S(0)", False, 2 + 14 / 16), ("S(0)", True, 16 / 16)],
)
def test_a_parameter_takes_the_bytes_of_its_zero_stage(layout, regather, formula):
    plan = sw.propagate(stack(layout, 64), backward=True, regather=regather)
    found = sw.estimate(plan, sw.Cluster("h100", nodes=2))
    assert found.memory_bytes == sum(found.memory.values())
    assert found.memory_bytes / plan.parameters == pytest.approx(formula, 0.1)


@pytest.mark.parametrize(
    ("optimizer", "dtype", "state"),
    [
        ("adamw", "bfloat16", 12),
        ("adamw", "float32", 8),
        ("sgd", "float32", 0),
        (None, "float32", 0),
    ],
)
def test_optimizer_state(optimizer, dtype, state):
    plan = sw.propagate(stack("R", 2, dtype), backward=True)
    found = sw.estimate(plan, sw.Cluster("h100", nodes=2), optimizer=optimizer)
    assert found.memory["optimizer"] == state * plan.parameters


def test_a_constant_that_is_kept_is_no_weight():
    graph = sw.Graph(sw.Mesh([1]))
    table = graph.call("full", [], {"shape": [1000, 10], "fill_value": 2.0})
    graph.output(graph.call("multiply", [table, graph.weight("w", [10])]))
    found = sw.estimate(sw.propagate(graph, backward=True), sw.Cluster("a100", cards=1))
    assert found.memory["weights"] == 40


def seconds(plan, **shape):
    return sw.estimate(plan, sw.Cluster(**shape, **PLAIN)).seconds


def test_a_kernel_takes_the_longer_of_its_work_and_its_bytes_and_a_view_nothing():
    x = sw.TensorSpec([100, 100], sw.Mesh([1]), dtype="float16")
    assert seconds(sw.infer_forward("matmul", [x, x]), cards=1) == pytest.approx(2e6 / 1e9)
    assert seconds(sw.infer_forward("add", [x, x]), cards=1) == pytest.approx(6e4 / 1e9)
    assert seconds(sw.infer_forward("reshape", [x], {"shape": [-1]}), cards=1) == 0


def test_causal_attention_takes_half():
    qkv = [sw.TensorSpec([1, 4096, 1, 64], sw.Mesh([1]), dtype="float16")] * 3
    whole, half = (
        seconds(sw.infer_forward("attention", qkv, {"causal": causal}), cards=1)
        for causal in (False, True)
    )
    assert half == pytest.approx(whole / 2, 0.01)


@pytest.mark.parametrize(
    ("source", "expected"),
    [("R,S(0)", 2e-3 + 3000 / 1e6), ("S(0),R", 1e-2 + 2000 / 1e5)],
)
def test_a_collective_takes_the_links_that_it_crosses(source, expected):
    spec = sw.TensorSpec.from_placements([1000], sw.Mesh([2, 4]), source)
    plan = sw.reshard(spec, sw.TensorSpec([1000], spec.mesh))
    assert seconds(plan, nodes=2, cards=4) == pytest.approx(expected)


def test_the_weights_traffic_hides_as_far_as_there_is_compute():
    plan = sw.propagate(stack("S(0)", 2), backward=True)
    slow, fast = (sw.estimate(plan, sw.Cluster("h100", nodes=2, flops=f)) for f in (1e9, 1e15))
    assert slow.comm_seconds == 0 and slow.seconds == slow.compute_seconds
    assert fast.seconds == pytest.approx(fast.time["weight_traffic"])
    assert fast.comm_seconds == pytest.approx(fast.seconds - fast.compute_seconds)
