"""What `autoshard` chooses for decoders, what binds it, and what it refuses."""

import dataclasses
import pickle

import pytest
from decoder import FREE, LLAMA, SCHEMES, Config, Decoder

import shardwise as sw
from small_models import bytes_named, slow_cluster, small_model

SMALL = Config(1024, 4096, 4, 16, 16, 64, 32000)
MEDIUM = dataclasses.replace(LLAMA, layers=8, vocabulary=8000)
LARGE = Config(8192, 28672, 4, 64, 8, 128, 8000)


def decoder(config, batch, seq, mesh, scheme=FREE):
    return Decoder(config, scheme, mesh and sw.Mesh(mesh), "bfloat16").model(batch, seq)


def matrices(plan):
    return [s for name, s in plan.given.items() if name.startswith("layer") and len(s.shape) == 2]


def test_a_small_model_goes_data_parallel():
    plan = sw.autoshard(decoder(SMALL, 256, 1024, None), sw.Cluster("h100", cards=4))
    assert plan.mesh.shape == (4,) and plan.given["ids"].placements == ("S(0)",)
    assert {spec.placements for spec in matrices(plan)} == {("R",)}
    assert plan.estimate.seconds == pytest.approx(plan.alternatives["data parallel"].seconds, 1e-3)


def test_as_memory_shrinks_it_shards_the_state_and_only_then_recomputes():
    graph = decoder(MEDIUM, 32, 8192, [8])
    clusters = [sw.Cluster("h100", memory=gb * 1e9) for gb in (80, 45, 32, 14)]
    plans = [sw.autoshard(graph, cluster, microbatches=1) for cluster in clusters]
    ample, tight, short, scarce = (plan.estimate for plan in plans)
    assert tight.memory["optimizer"] < ample.memory["optimizer"] / 2
    assert tight.seconds == pytest.approx(ample.seconds, 1e-3)
    assert ample.time["recomputation"] == tight.time["recomputation"] == 0
    assert 0 < short.time["recomputation"] < scarce.time["recomputation"]
    redone = [{s.kernel for s in plan.steps if s.tensor.endswith(".recomputed")} for plan in plans]
    assert ["contract" in kernels for kernels in redone] == [False, False, False, True]
    with pytest.raises(ValueError, match="no plan fits"):
        sw.autoshard(graph, sw.Cluster("h100", memory=30e9), recompute=False, microbatches=1)


def test_few_long_sequences_get_tensor_parallelism_inside_the_node():
    plan = sw.autoshard(decoder(LARGE, 4, 8192, [4, 8]), sw.Cluster("h100", nodes=4, memory=4e9))
    products = [s for s in plan.steps if s.kernel == "contract" and s.tensor.endswith("mlp.up")]
    assert {step.target.placements for step in products} == {("S(0)", "S(2)")}


def test_no_scheme_of_a_decoder_is_faster_and_a_shrunken_copy_verifies():
    cluster = sw.Cluster("h100", memory=20e9)
    plan = sw.autoshard(decoder(MEDIUM, 16, 8192, [2, 4]), cluster)
    assert plan.lower_bound <= plan.estimate.seconds <= 1.01 * plan.lower_bound
    rivals = list(plan.alternatives.values())
    for scheme in SCHEMES.values():
        graph = decoder(MEDIUM, 16, 8192, [2, 4], scheme)
        by_hand = sw.propagate(graph, backward=True, regather=scheme.regather)
        rivals.append(sw.estimate(by_hand, cluster))
    assert plan.estimate.seconds <= 1.001 * min(rival.seconds for rival in rivals if rival.fits)
    assert sw.verify(plan, shrink=True).ok


def test_annotations_and_forced_recomputation_bind_it():
    graph = decoder(SMALL, 64, 1024, [8]).on(layouts={"*.mlp.up.weight": "S(1)"})
    plan = sw.autoshard(graph, sw.Cluster("h100"), recompute=["layer[01].mlp"])
    assert plan.given["layer2.mlp.up.weight"].placements == ("S(1)",)
    again = {step.tensor[:10] for step in plan.steps if step.tensor.endswith(".recomputed")}
    assert again == {"layer0.mlp", "layer1.mlp"}


def blocks(name, batch=4096, count=8):
    graph = sw.Graph()
    x = graph.input("x", [batch, 7, 256])
    for block in map(name.format, range(count)):
        up, down = (
            graph.weight(f"{block}.{n}", s) for n, s in [("a", [256, 2048]), ("b", [2048, 256])]
        )
        wide = graph.call(
            "gelu", [graph.call("matmul", [x, up], name=f"{block}.up")], name=f"{block}.act"
        )
        x = graph.call("matmul", [wide, down], name=f"{block}.down")
    graph.output(
        graph.call("mean", [graph.call("square", [graph.call("reshape", [x], {"shape": [-1]})])])
    )
    return graph


@pytest.mark.parametrize("name", ["gpt2.h.{}", "layer1.{}", "v2.stages.0.blocks.{}"])
def test_other_numbers_in_names_do_not_hide_the_layers(name):
    def least(name):
        return bytes_named(
            lambda: sw.autoshard(blocks(name), sw.Cluster("a100", cards=2, memory=1))
        )

    assert least(name) == least("block{}")


def test_the_alternatives_are_there_when_the_batch_does_not_divide():
    plan = sw.autoshard(blocks("block{}", batch=2050), sw.Cluster("a100", cards=3))
    assert list(plan.alternatives) == ["data parallel", "FSDP", "FSDP + tensor parallel"]
    assert plan.alternatives["data parallel"].seconds < 1.1 * plan.estimate.seconds


def test_on_a_slow_network_it_trades_compute_for_traffic():
    graph = decoder(dataclasses.replace(SMALL, layers=12), 64, 1024, [4, 2])
    cluster = sw.Cluster("a100", nodes=4, cards=2, network_bandwidth=4e8)
    alike = graph.on(layouts={"ids": "R,S(0)", "labels": "R,S(0)", "*.weight": "R,R"})
    rival = sw.estimate(sw.propagate(alike, backward=True), cluster)
    assert sw.autoshard(graph, cluster).estimate.seconds <= 1.001 * rival.seconds


def test_without_an_optimizer_it_plans_the_forward_pass():
    plan = sw.autoshard(decoder(SMALL, 64, 1024, [8]), sw.Cluster("h100"), optimizer=None)
    assert plan.outputs.names == ("loss",)
    assert plan.estimate.memory["gradients"] == plan.estimate.memory["optimizer"] == 0


@pytest.mark.parametrize("seed", range(12))
def test_propagate_costs_the_same_whatever_the_order_of_the_axes(seed):
    def cost(order):
        graph = small_model(seed, [[2, 4, 3][axis] for axis in order], length=4)
        layouts = {
            "x": ["S(0)", "R", "S(1)"],
            "w0": ["R", "S(1)", "R"],
            "w3": ["S(1)", "S(0)", "R"],
        }
        texts = {name: ",".join(each[axis] for axis in order) for name, each in layouts.items()}
        return sw.propagate(graph.on(layouts=texts), backward=True).comm_bytes

    assert cost([0, 1]) == cost([1, 0])
    assert cost([0, 1, 2]) == cost([2, 0, 1]) == cost([1, 0, 2])


@pytest.mark.parametrize("suffix", ["json", "pb"])
def test_clusters_estimates_and_plans_are_stored_whole(tmp_path, suffix):
    plan = sw.autoshard(small_model(3, [4]), slow_cluster(3, 4), recompute="*")
    for value in (plan, plan.estimate, plan.cluster, sw.Cluster("p800")):
        sw.save(value, tmp_path / f"it.{suffix}")
        for copy in (sw.load(tmp_path / f"it.{suffix}"), pickle.loads(pickle.dumps(value))):
            assert copy == value and str(copy) == str(value)


@pytest.mark.parametrize(
    ("figures", "cause"),
    [
        ({"preset": None}, "has no flops"),
        ({"preset": "h1000"}, "h1000.*h100"),
        ({"memory": 0}, "memory is 0"),
        ({"link_bandwidth": -1}, "link_bandwidth is -1"),
        ({"flops": float("nan")}, "flops is nan"),
        ({"flops_efficiency": 70}, "flops_efficiency is 70"),
        ({"nodes": 0}, "nodes is 0"),
        ({"nodes": 2**40}, "past the limit"),
        ({"bandwith": 1e9}, "bandwith"),
    ],
)
def test_a_bad_cluster_is_refused_by_name(figures, cause):
    with pytest.raises(ValueError, match=cause):
        sw.Cluster(**{"preset": "h100"} | figures)


@pytest.mark.parametrize(
    ("mesh", "layouts", "options", "cause"),
    [
        ([4], {}, {}, "mesh 4 has 4 devices, but the cluster has 16"),
        ([2, 2, 2, 2], {}, {}, "limit of 3 axes"),
        (
            [16],
            {"*.mlp.*.weight": "R"},
            {},
            "least memory.*optimizer.*'layer0.mlp.\\w+.weight' as R",
        ),
        ([16], {}, {"recompute": "blocks.*"}, "'blocks.\\*' matches no module"),
        ([16], {}, {"optimizer": "adam"}, "adamw"),
    ],
)
def test_what_cannot_be_planned_is_refused_by_name(mesh, layouts, options, cause):
    graph = decoder(MEDIUM, 16, 1024, mesh).on(layouts=layouts)
    with pytest.raises(ValueError, match=cause):
        sw.autoshard(graph, sw.Cluster("h100", nodes=2, memory=8e9), **options)
