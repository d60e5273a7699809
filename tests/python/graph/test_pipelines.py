"""Stages that are placed by hand, and micro-batches."""

import json
import pickle
import random

import numpy as np
import pytest

import shardwise as sw
from layouts import assert_verifies
from models import assert_match, run
from pipelines import arrays_for, in_two_stages, language_model, unpipelined
from random_graphs import RandomGraph
from shardwise._documents import content, from_document, to_document

FIRST, SECOND = sw.Mesh([2]), sw.Mesh([2], process_ids=[2, 3])


def assert_whole(graph, plan):
    arrays = arrays_for(plan)
    assert_match(run(plan, arrays), unpipelined(graph, arrays))
    assert_verifies(plan)


def steps(plan, kind):
    return [(step.tensor, step.repeats) for step in plan.steps if step.kind == kind]


@pytest.mark.parametrize("microbatches", [1, 2, 4, 8])
@pytest.mark.parametrize("second", [SECOND, sw.Mesh([3], process_ids=[7, 5, 9])], ids=["2", "3"])
def test_two_stages_give_the_unpipelined_loss_and_gradients(second, microbatches):
    graph = language_model()
    plan = in_two_stages(graph, FIRST, second, microbatches=microbatches)
    assert (plan.stages, plan.chunks, plan.microbatches) == ((FIRST, second), 1, microbatches)
    assert plan.given["ids"] == sw.TensorSpec([8, 5], FIRST, [0, None], "int64")
    assert plan.outputs["layers.3.up.weight.grad"] == plan.given["layers.3.up.weight"]
    assert_whole(graph, plan)


def test_activations_cross_for_each_micro_batch_and_a_tied_weight_once():
    plan = in_two_stages(language_model(), FIRST, SECOND, microbatches=4)
    assert steps(plan, "transfer") == [
        ("layers.1.sum", 4),
        ("turns", 1),
        ("embed.weight", 1),
        ("layers.1.sum.backward", 4),
        ("embed.weight.backward", 1),
    ]
    assert ("layers.0.up.weight.grad", 1) in steps(plan, "all_reduce")
    assert plan.comm_bytes == sum(step.comm_bytes * step.repeats for step in plan.steps)


def test_stages_may_take_turns_and_differ_in_their_axes():
    graph, wide = language_model(), sw.Mesh([2, 2], process_ids=[4, 5, 6, 7])
    layouts = {"*.weight": "R", "layers.[13].*": (wide, "S(0),S(1)")}
    plan = sw.propagate(graph.on(FIRST, layouts), backward=True, microbatches=2, regather=True)
    assert (plan.stages, plan.chunks) == ((FIRST, wide), 2)
    assert_whole(graph, plan)


@pytest.mark.parametrize("way", ["annotate", "reshard"])
def test_a_tensor_on_another_mesh_takes_its_readers_there(way):
    g = sw.Graph(FIRST)
    h = g.call("matmul", [g.input("x", [4, 6], "S(0)"), g.weight("a", [6, 6], "R")], name="h")
    h = getattr(g, way)(h, sw.DistAttr(SECOND, [None, 0]))
    g.output(g.call("mean", [g.call("matmul", [h, g.weight("b", [6, 2])])], name="loss"))
    plan = sw.propagate(g, backward=True)
    meshes = [plan.layouts[name].mesh for name in ("a", "a.grad", h.name, "b", "loss")]
    assert meshes == [FIRST, FIRST, SECOND, SECOND, SECOND]
    assert_verifies(plan)


def test_meshes_that_share_a_process_are_refused():
    g = sw.Graph(FIRST)
    with pytest.raises(ValueError, match=r"'w'.* shares process 1 with mesh 2"):
        g.weight("w", [4], (sw.Mesh([2], process_ids=[1, 2]), "R"))
    assert "w" not in g
    g.weight("w", [4], (SECOND, "R"))
    with pytest.raises(ValueError, match="'w' has annotations on mesh"):
        g.annotate("w.grad", "R")


def test_graphs_and_plans_are_saved_whole(tmp_path):
    graph = language_model().on(FIRST, {"layers.3.*": (SECOND, "S(1)")}, microbatches=4)
    plan = sw.propagate(graph, backward=True)
    for value in (graph, plan):
        assert pickle.loads(pickle.dumps(value)) == value
        sw.save(value, tmp_path / "file.json")
        assert sw.load(tmp_path / "file.json") == value
    assert sw.load(tmp_path / "file.json").explain(full=True) == plan.explain(full=True)
    assert_whole(language_model(), sw.load(tmp_path / "file.json"))
    assert sw.propagate(graph, backward=True, strategies=plan.strategies) == plan
    with pytest.raises(ValueError, match="the plan has stages or micro-batches"):
        sw.dump(plan)


def test_the_explanation_shows_the_stages():
    text = in_two_stages(language_model(), FIRST, SECOND, microbatches=4).explain()
    assert text.startswith("graph on 2 stages of mesh 2, with 4 micro-batches")
    assert "0, on processes 0 to 1: embed, layers.{0..1}\n" in text
    assert "embed.weight: transfer, R -> R, once" in text


def test_outputs_and_gradients_of_the_batch_come_whole():
    g = sw.Graph(FIRST)
    x = g.input("x", [8, 3, 4], "S(0)", grad=True)
    # The samples end up inside the flattened dim.
    rows = g.call("reshape", [g.call("transpose", [x], {"perm": [1, 0, 2]})], {"shape": [24, 4]})
    rows = g.call("dropout", [g.call("matmul", [rows, g.weight("w", [4, 4])])])
    y = g.call("reshape", [rows], {"shape": [3, 8, 4]})
    places = g.call("arange", [], {"end": 8, "dtype": "float32"})
    g.output(g.call("add", [y, g.call("reshape", [places], {"shape": [8, 1]})], name="y"))
    plan = sw.propagate(g, backward=True, microbatches=2)
    rng = np.random.default_rng(0)
    arrays = {n: rng.normal(size=s.shape).astype("f") for n, s in plan.given.items()}
    result = sw.run(plan, arrays)
    assert_match(dict(result.outputs.items()), unpipelined(g.on(layouts={"x": "R"}), arrays))
    np.testing.assert_array_equal(result.shards["x.grad"][1], result.outputs["x.grad"][4:])
    assert_verifies(plan)


def test_half_terms_add_up_in_float32():
    g = sw.Graph(sw.Mesh([1]))
    x = g.input("x", [1024, 1], dtype="bfloat16")
    g.output(g.call("matmul", [x, g.weight("w", [1, 1], dtype="bfloat16")], name="y"))
    plan = sw.propagate(g, backward=True, microbatches=1024)
    ones = {n: np.ones(s.shape, s.dtype) for n, s in plan.given.items()}
    assert sw.run(plan, ones).outputs["w.grad"] == 1024


def coupled(how):
    g = sw.Graph(FIRST)
    h = g.call("matmul", [g.input("x", [8, 4]), g.weight("w", [4, 4])], name="h")
    g.output(g.call("mean", [how(g, h)], name="loss"))
    return g


def through_full_experts(g, h):
    gate = g.call("moe_gate_dispatch", [h, h], {"k": 1, "capacity": 2}, name="gate")
    return g.call("add", [g.call("sum", [gate[name]]) for name in ("y", "combine_weights")])


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (
            lambda g, h: g.call("subtract", [h, g.call("mean", [h], {"axis": [0]}, name="centre")]),
            "mean 'centre' couples the samples of a batch: 'subtract_2' needs its sum",
        ),
        (
            lambda g, h: g.call("square", [g.call("sum", [h], {"axis": [0]}, name="load")]),
            "sum 'load' couples the samples",
        ),
        (lambda g, h: g.call("softmax", [h], {"axis": 0}, name="s"), "softmax 's' couples"),
        (lambda g, h: g.call("cumsum", [h], {"axis": 0}, name="s"), "cumsum 's' couples"),
        (lambda g, h: g.call("roll", [h], {"shifts": [1], "axis": [0]}), "roll .* couples"),
        (lambda g, h: g.call("add", [h, g.weight("b", [8, 4])]), "tells them apart by 'b'"),
        (through_full_experts, "moe_gate_dispatch 'gate' couples"),
    ],
)
def test_an_op_that_couples_samples_is_named(how, message):
    with pytest.raises(ValueError, match=f"microbatches is 2, but .*{message}"):
        sw.propagate(coupled(how), backward=True, microbatches=2)
    assert sw.autoshard(coupled(how), sw.Cluster("a100", cards=2)).microbatches == 1


@pytest.mark.parametrize(
    ("count", "message"),
    [
        (3, "3, which does not divide the 8 of dim 0 of input 'ids'"),
        (0, "0; give 1 to 65536"),
        (2**16 + 1, "65537; give 1 to 65536"),
        (2**40, ".* overflows"),
    ],
)
def test_a_bad_count_is_refused(count, message):
    with pytest.raises(ValueError, match=f"microbatches is {message}"):
        sw.propagate(language_model(FIRST), microbatches=count)


def fields_of(plan):
    return json.loads(json.dumps(content(to_document(plan))))


def test_a_loss_that_is_averaged_by_micro_batch_is_caught():
    def loss(x, labels):
        counts = labels >= 0
        return (x[..., 0] * counts).sum() / max(counts.sum(), 1)

    notation = "x[b s v] labels[b s]:int64 -> out[] sum b s whole v"
    sw.register_op("mean_by_part", notation, loss, loss)
    graph = language_model(sw.Mesh([1]), loss="mean_by_part")
    assert_verifies(sw.propagate(graph))
    report = sw.verify(sw.propagate(graph, microbatches=4))
    assert "mean_by_part 'loss'" in report.failures[0].step

    # Nor does a plan load in which a micro-batch divides by its own count.
    fields = fields_of(sw.propagate(language_model(sw.Mesh([1])), microbatches=4))
    total = next(step for step in fields["steps"] if step["kind"] == "accumulate")
    for step in fields["steps"]:
        step["reads"] = [total["reads"][0] if s == total["writes"] else s for s in step["reads"]]
    with pytest.raises(ValueError, match="does not take the micro-batches' parts and terms"):
        from_document(to_document(fields))


def test_a_tied_gradient_that_is_not_summed_across_stages_is_caught():
    one, other = sw.Mesh([1]), sw.Mesh([1], process_ids=[1])
    graph = language_model().on(one, {"layers.3.*": (other, "R")})
    fields = fields_of(sw.propagate(graph, backward=True, microbatches=2))
    terms = next(s for s in fields["sites"] if s["name"] == "embed.weight.grad.1")["input_slots"]
    place = fields["output_names"].index("embed.weight.grad")
    for term, reader in zip(terms, ["embed", "head"], strict=True):
        fields["output_slots"][place] = term
        fields["outputs"][place] = fields["slots"][term]["spec"]
        message = sw.verify(from_document(to_document(fields))).failures[0].message
        assert f"the gradient of 'embed.weight' lacks the share of '{reader}'" in message


def test_random_graphs_match_pytorch_in_stages_and_in_micro_batches():
    cut = 0
    for seed in range(300):
        graph = RandomGraph(seed)
        given, expected = graph.by_torch()
        mesh, rng = graph.graph.mesh, random.Random(seed)
        other = sw.Mesh(mesh.shape[::-1], process_ids=range(mesh.size, 2 * mesh.size))
        moved = rng.sample([t.name for t in graph.pool + graph.inputs], 2)
        layouts = {name: (other, ["R"] * len(mesh.shape)) for name in moved}
        layouts |= {f"{name}.grad": layout for name, layout in layouts.items()}
        plans = [sw.propagate(graph.graph.on(layouts=layouts), **graph.options)]
        try:
            plans.append(sw.propagate(graph.graph, microbatches=2, **graph.options))
            cut += 1
        except ValueError as error:
            assert "micro" in str(error)
        for plan in plans:
            actual = sw.run(plan, given).outputs
            for name, want in expected.items():
                np.testing.assert_allclose(actual[name], want, 1e-9, 1e-9, err_msg=str(graph))
            assert pickle.loads(pickle.dumps(plan)) == plan
    assert cut > 10


def test_the_bytes_of_a_dispatch_are_counted_for_each_micro_batch():
    g = sw.Graph(sw.Mesh([4]))
    rows = [g.input("x", [64, 16], "S(0)"), g.input("ids", [64, 2], "S(0)", dtype="int64")]
    rows.append(g.input("shares", [64, 2], "S(0)"))
    weights = [g.weight("up", [8, 8, 16], "S(0)"), g.weight("down", [8, 16, 4], "S(0)")]
    g.output(g.call("experts", rows + weights, name="e"))
    assert_verifies(sw.propagate(g, microbatches=2, strategies={"e": "t@e"}))


def test_only_the_inputs_that_are_read_count_as_batches():
    g = sw.Graph(FIRST)
    x, shift = g.input("x", [8, 4]), g.input("shift", [4])
    g.input("unread", [3])
    g.output(g.call("relu", [x]))
    assert_verifies(sw.propagate(g, microbatches=4))
    g.output(g.call("add", [x, shift]))
    with pytest.raises(ValueError, match="'x' and 'shift' differ in dim 0; one that is no batch"):
        sw.propagate(g, microbatches=4)
