"""autoshard and estimates, with stages and micro-batches."""

import pickle
import re

import pytest

import shardwise as sw
from layouts import assert_verifies
from models import assert_match, run
from pipelines import arrays_for, in_two_stages, language_model, unpipelined
from small_models import bytes_named, slow_cluster

BF16 = "bfloat16"


def blocks(widths, tokens=4096, mesh=None):
    g = sw.Graph(mesh)
    x = g.input("x", [tokens, 1024], dtype=BF16)
    for i, width in enumerate(widths):
        up = g.weight(f"block{i}.up.weight", [1024, width], dtype=BF16)
        down = g.weight(f"block{i}.down.weight", [width, 1024], dtype=BF16)
        wide = g.call(
            "gelu", [g.call("matmul", [x, up], name=f"block{i}.up")], name=f"block{i}.act"
        )
        x = g.call("matmul", [wide, down], name=f"block{i}.down")
    g.output(g.call("mean", [x], name="loss"))
    return g


def stage_of_each_block(plan, count):
    return [plan.stages.index(plan.given[f"block{i}.up.weight"].mesh) for i in range(count)]


def cards(count, **figures):
    return sw.Cluster("a100", cards=count, **figures)


@pytest.mark.parametrize("seed", [1, 3, 4, 5, 7, 8, 9, 11])
def test_plans_are_right_within_their_bounds_and_fit(seed):
    counts = {"stages": 1 + seed % 2, "microbatches": [2, 4, 8][seed % 3]}
    counts["chunks"] = 2 if seed % 4 == 3 else 1
    graph = language_model()

    def plan_for(memory):
        return sw.autoshard(graph, slow_cluster(seed, 4, memory), **counts)

    least = bytes_named(lambda: plan_for(1))
    for memory in (least, int(1.2 * least), 1e9):
        plan = plan_for(memory)
        assert (len(plan.stages), plan.microbatches, plan.chunks) == tuple(counts.values())
        assert plan.estimate == sw.estimate(plan, plan.cluster)
        assert plan.estimate.memory_bytes <= memory
        assert plan.lower_bound <= plan.estimate.seconds
        arrays = arrays_for(plan)
        assert_match(run(plan, arrays), unpipelined(graph, arrays))
    assert plan.estimate.seconds < 1.02 * plan.lower_bound
    assert pickle.loads(pickle.dumps(plan)).estimate == plan.estimate
    assert_verifies(plan)


def test_no_stage_spans_a_slow_network():
    graph, cluster = blocks([32768] * 8, 2**14), cards(2, nodes=4, network_bandwidth=4e9)
    plan = sw.autoshard(graph, cluster)
    assert {len({card // 2 for card in mesh.process_ids}) for mesh in plan.stages} == {1}
    assert plan.microbatches >= 8
    assert plan.estimate.seconds < 0.7 * sw.autoshard(graph, cluster, stages=1).estimate.seconds
    report = sw.verify(plan, shrink=True)
    assert report.ok and "micro-batches to 2" in str(report), str(report)
    assert "<h2>Stages</h2>" in plan._repr_html_()


def test_too_little_memory_for_the_batch_gets_micro_batches():
    graph, cluster = blocks([4096] * 2, 2**20), cards(2, memory=3e9)
    with pytest.raises(ValueError, match="no plan fits"):
        sw.autoshard(graph, cluster, microbatches=1)
    plan = sw.autoshard(graph, cluster)
    assert plan.microbatches > 1 and plan.estimate.fits


def test_ample_cards_and_links_get_neither():
    plan = sw.autoshard(blocks([4096] * 8, 2**18), cards(8))
    assert (len(plan.stages), plan.microbatches) == (1, 1)


def test_cuts_even_out_the_work_and_chunks_take_turns():
    graph = blocks([12288, 4096, 4096, 4096])
    plan = sw.autoshard(graph, cards(2), stages=2, chunks=1, microbatches=4)
    assert stage_of_each_block(plan, 4) == [0, 1, 1, 1]
    plan = sw.autoshard(blocks([4096] * 4), cards(2), stages=2, chunks=2, microbatches=4)
    assert stage_of_each_block(plan, 4) == [0, 1, 0, 1]


@pytest.mark.parametrize("chunks", [1, 2])
def test_time_and_memory_follow_one_forward_one_backward(chunks):
    graph = blocks([4096] * 8, 2**16, sw.Mesh([1]))
    cluster = cards(4, link_bandwidth=1e20, link_latency=1e-12, memory_bandwidth=1e20)
    counts = {"stages": 4, "chunks": chunks, "microbatches": 16}
    estimate = sw.autoshard(graph, cluster, recompute=False, **counts).estimate
    work = estimate.compute_seconds
    assert estimate.seconds == pytest.approx(work * (1 + 3 / chunks / 16), rel=0.02)
    assert estimate.seconds == pytest.approx(work + estimate.time["bubble"])
    # A block keeps its input, and what enters and leaves gelu. Each chunk's result is kept too.
    block = 4096 * (1024 + 2 * 4096) * 2
    in_flight = 4 if chunks == 1 else 4 * (1 + 3 / 4 / chunks)
    kept = estimate.memory["activations"] - 2**16 * 1024 * 2
    assert kept == pytest.approx(in_flight * 2 * block, rel=0.12)


def test_whole_gradients_and_split_states_are_zeros_first_stage():
    graph = blocks([8192] * 16, 2**10, sw.Mesh([8])).on(stationary={0: "activations"})
    graph.annotate("x", "S(0)")
    count = 16 * 2 * 1024 * 8192
    plan = sw.autoshard(graph, cards(8, memory=8.2 * count), microbatches=4)
    assert {step.repeats for step in plan.steps if step.kind == "reduce_scatter"} == {1}
    assert plan.comm_bytes == pytest.approx(2 * 2 * count * 7 / 8, rel=0.05)
    # Its own shard beside the gathered weight, and sums in float32.
    assert plan.estimate.memory_bytes == pytest.approx((2 + 4 + 14 / 8) * count, rel=0.06)


def test_stages_that_are_placed_by_hand_bind_it():
    first, second = sw.Mesh([1]), sw.Mesh([3], process_ids=[1, 2, 3])
    graph = language_model().on(first, {"layers.1.*": (second, "R")})
    plan = sw.autoshard(graph, slow_cluster(0, 4), microbatches=2)
    assert plan.stages == (first, second)
    assert plan.given["layers.3.up.weight"].mesh == second
    assert_verifies(plan)
    with pytest.raises(ValueError, match="annotations fix stages at 2 and chunks at 1"):
        sw.autoshard(graph, cards(4), stages=4)
    with pytest.raises(ValueError, match="the 2 stages have 4 devices, but the cluster has 8"):
        sw.estimate(in_two_stages(language_model(), first, second), cards(8))


@pytest.mark.parametrize(
    ("mesh", "counts", "message"),
    [
        (None, {"stages": 3}, "stages is 3, which does not divide the 8 cards"),
        (None, {"stages": 0}, "stages is 0; give 1 to 1024"),
        (None, {"stages": 8, "chunks": 2}, "is 16, but the graph can be cut into only 5 parts"),
        (None, {"stages": 1, "chunks": 2}, "chunks is 2, which needs several stages"),
        (None, {"microbatches": 3}, "microbatches is 3, which does not divide"),
        ([4], {}, "if that mesh is one stage's, give stages=2"),
        ([8], {"stages": 2}, "the 2 stages have 16 devices, but the cluster has 8"),
    ],
)
def test_counts_that_cannot_be_kept_to_are_refused(mesh, counts, message):
    with pytest.raises(ValueError, match=message):
        sw.autoshard(blocks([64] * 2, 64, mesh and sw.Mesh(mesh)), cards(8), **counts)


def test_a_use_on_another_stage_is_not_explained_by_this_stages_mesh():
    g = sw.Graph(sw.Mesh([2]))
    h = g.call("matmul", [g.input("x", [4096, 4096]), g.weight("u", [4096, 4096], "R")], name="h")
    g.annotate(h, "R")
    wide = sw.Mesh([2, 2], process_ids=[2, 3, 4, 5])
    g.output(g.call("matmul", [h, g.weight("v", [4096, 4096], (wide, "S(0),S(0)"))]))
    text = sw.autoshard(g, cards(6)).explain()
    assert re.search(r"h +float32\[4096, 4096\] R  \(annotated\)", text)


@pytest.mark.parametrize(("nodes", "memory"), [(2, 4e9), (4, 2e9)])
def test_chunks_are_given_up_where_transfers_are_dear(nodes, memory):
    graph = blocks([16384] * 8, 4096)
    cluster = cards(1, nodes=nodes, network_bandwidth=2e8, memory=memory)
    fixed = sw.autoshard(graph, cluster, stages=nodes, chunks=1, microbatches=16)
    assert sw.autoshard(graph, cluster).estimate.seconds <= 1.02 * fixed.estimate.seconds


def test_a_refusal_names_what_kept_the_batch_whole():
    graph = blocks([4096] * 2, 2**20)
    graph.output(graph.call("max", ["block1.down"], name="largest", grad=False))
    with pytest.raises(ValueError, match=r"no plan fits.* max 'largest' couples the samples"):
        sw.autoshard(graph, cards(2, memory=3e9))
