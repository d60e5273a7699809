"""What propagation chooses, and what it refuses."""

import itertools
import random

import numpy as np
import pytest

import shardwise as sw

TP = sw.Mesh({"tp": 4})


def collectives(plan):
    return [(step.kind, step.tensor) for step in plan.steps if step.comm_bytes]


def mlp(w1="S(1)", w2="S(0)", out="R"):
    g = sw.Graph(TP)
    x = g.input("x", [8, 32], "R", grad=True)
    h = g.call("matmul", [x, g.weight("w1", [32, 64], w1)], name="h")
    a = g.call("gelu", [h], name="a")
    y = g.call("matmul", [a, g.weight("w2", [64, 32], w2)], name="y")
    g.output(g.annotate(y, out) if out else y)
    return g


def test_column_then_row_needs_one_all_reduce_each_way():
    plan = sw.propagate(mlp(), backward=True)
    assert collectives(plan) == [("all_reduce", "y"), ("all_reduce", "x.grad")]
    assert plan.given.names == ("x", "w1", "w2", "y.grad")
    assert plan.outputs.names == ("y", "x.grad", "w1.grad", "w2.grad")
    assert [plan.outputs[f"{n}.grad"] for n in ("x", "w1", "w2")] == list(plan.given[:3])
    assert sw.verify(plan).ok


def test_layouts_flow_back_to_inputs_without_one():
    g = mlp(w1=None, w2=None, out="P(sum)")
    g.annotate("a", "S(1)")
    plan = sw.propagate(g)
    assert plan.given["w1"].placements == ("S(1)",)
    assert plan.given["w2"].placements == ("S(0)",)
    assert plan.comm_bytes == 0


def test_an_output_without_a_layout_is_never_left_partial():
    assert sw.propagate(mlp(out=None)).outputs["y"].partial == ()


def test_a_reduction_is_delayed_until_the_terms_are_added():
    g = sw.Graph(TP)
    x = g.input("x", [8, 64], "S(1)")
    terms = [g.call("matmul", [x, g.weight(f"w{i}", [64, 16], "S(0)")]) for i in range(3)]
    total = g.call("add", [g.call("add", terms[:2]), terms[2]], name="total")
    g.output(g.annotate(total, "R"))
    assert collectives(sw.propagate(g)) == [("all_reduce", "total")]


def test_a_reshard_is_shared_by_its_readers():
    g = sw.Graph(TP)
    x = g.input("x", [8, 64], "S(0)")
    for i in range(3):
        g.output(g.annotate(g.call("matmul", [x, g.weight(f"w{i}", [64, 64], "S(1)")]), "S(1)"))
    assert collectives(sw.propagate(g)) == [("all_gather", "x")]


@pytest.mark.parametrize(("regather", "gathers"), [(False, 1), (True, 2)])
def test_regather_gathers_a_weight_again_for_the_backward_pass(regather, gathers):
    g = sw.Graph(TP)
    x = g.input("x", [1024, 16], "S(0)", grad=True)
    g.output(g.annotate(g.call("matmul", [x, g.weight("w", [16, 16], "S(0)")]), "S(0)"))
    plan = sw.propagate(g, backward=True, regather=regather)
    assert collectives(plan) == [("all_gather", "w")] * gathers + [("reduce_scatter", "w.grad")]


def test_a_gradient_can_have_its_own_annotation():
    g = mlp()
    g.annotate("x.grad", "S(0)")
    g.annotate("y.grad", "S(1)")
    plan = sw.propagate(g, backward=True)
    assert plan.outputs["x.grad"].placements == ("S(0)",)
    assert plan.given["y.grad"].placements == ("S(1)",)
    assert sw.verify(plan).ok


def test_a_cost_model_keeps_traffic_off_the_slow_axis():
    g = sw.Graph(sw.Mesh({"slow": 2, "fast": 4}))
    g.output(g.reshard(g.input("x", [64, 64], "P,P"), "R,R"))
    plan = sw.propagate(g, cost=sw.CostModel([0, 0], [1e9, 1e11]))
    assert sum(s.comm_bytes for s in plan.steps if 0 in s.axes) == 64 * 64 * 4 // 4


def test_the_explanation_totals_axes_and_names_annotations():
    text = sw.propagate(mlp(), backward=True).explain()
    assert "y is annotated as R; caused by the annotations of w2 and y" in text
    assert "caused by the annotations of w1 and x" in text
    assert "over tp: 3,072 bytes in 2 collectives" in text
    assert "bytes of memory" in text


def test_strict_mode_allows_what_is_annotated():
    assert sw.propagate(mlp(), backward=True, strict=True) == sw.propagate(mlp(), backward=True)


def test_strict_mode_refuses_other_reshards_until_they_are_asked_for():
    def graph(ask):
        g = sw.Graph(TP)
        x, w = g.input("x", [64, 8], "S(0)"), g.weight("w", [8, 8], "S(0)")
        g.output(g.annotate(g.call("matmul", [x, g.reshard(w, "R") if ask else w]), "S(0)"))
        return g

    with pytest.raises(ValueError, match=r"strict mode: tensor 'w' needs all_gather over tp"):
        sw.propagate(graph(ask=False), strict=True)
    plan = sw.propagate(graph(ask=True), strict=True, backward=True)
    assert [kind for kind, _ in collectives(plan)] == ["all_gather", "reduce_scatter"]


def test_on_one_axis_a_chain_costs_the_least_that_exhaustive_search_finds():
    rng = random.Random(0)
    placements = ["R", "S(0)", "S(1)", "P"]
    for _ in range(40):
        specs = [
            sw.TensorSpec.from_placements([8, 16], TP, rng.choice(placements)) for _ in range(5)
        ]
        ops = [rng.choice(["add", "multiply", "maximum"]) for _ in range(3)]
        g = sw.Graph(TP)
        x = g.input("x", specs[0])
        for i, op in enumerate(ops):
            x = g.call(op, [x, g.input(f"y{i}", specs[i + 1])])
        g.output(g.annotate(x, specs[4]))

        def cost(plans, specs=specs):
            ends = [specs[0], *(p.outputs[0] for p in plans)]
            starts = [*(p.inputs[0] for p in plans), specs[4]]
            pairs = [*zip(ends, starts, strict=True)]
            pairs += zip(specs[1:4], (p.inputs[1] for p in plans), strict=True)
            return sum(sw.reshard(*pair).comm_bytes for pair in pairs)

        every = itertools.product(*(sw.strategies(op, specs[:2]) for op in ops))
        assert sw.propagate(g).comm_bytes == min(map(cost, every))


def test_a_tangled_graph_still_gets_a_right_plan():
    rng = random.Random(1)
    g = sw.Graph(sw.Mesh([2]))
    tensors = [g.weight(f"w{i}", [4, 4], f"S({i % 2})") for i in range(20)]
    total = tensors[0]
    for a, b in rng.sample(list(itertools.combinations(tensors, 2)), 150):
        total = g.call("add", [total, g.call("multiply", [a, b])])
    g.output(total)
    assert sw.verify(sw.propagate(g, backward=True)).ok


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda g: g.annotate("w1", "S(0)"), r"'w1' has clashing annotations, S\(1\) and S\(0\)"),
        (lambda g: g.call("relu", ["hh"]), r"unknown tensor 'hh'; did you mean 'h'"),
        (lambda g: g.output("nothing_like_it"), r"outputs: unknown tensor 'nothing_like_it'"),
        (lambda g: g.output("y"), r"'y' is an output twice"),
        (lambda g: g.input("x", [2]), r"two tensors are named 'x'"),
        (lambda g: g.input("z.grad", [2]), r"kept for a gradient"),
        (lambda g: g.input("z", [2], "S(1)"), r"annotation of 'z': S\(1\) names no dim"),
        (lambda g: g.input("z", [-2]), r"input 'z': dim 0 .* is negative"),
        (lambda g: g.weight("z", [2], dtype="int32"), r"'z' is int32, which has no gradient"),
        (lambda g: g.call("matmul", ["x", "w2"], name="z"), r"node 'z': matmul: x has k=32"),
        (lambda g: g.reshard("h", "S(5)", name="z"), r"annotation of 'z'"),
        (
            lambda g: g.annotate("h", sw.TensorSpec([8, 64], sw.Mesh([2]))),
            r"annotation of 'h': mesh 2 shares process 0 with mesh tp=4",
        ),
    ],
)
def test_bad_input_names_the_tensor_and_leaves_the_graph_as_it_was(act, message):
    g = mlp()
    with pytest.raises(ValueError, match=message):
        act(g)
    assert g == mlp()


def test_a_graph_needs_an_output():
    with pytest.raises(ValueError, match="no outputs"):
        sw.propagate(sw.Graph(TP))


def test_a_failed_check_names_the_first_op_that_went_wrong():
    sw.register_op("falsely_linear", "x[m n] -> out[m n]  {x}", np.square, np.square)
    g = sw.Graph(TP)
    x = g.call("scale", [g.input("x", [4, 4], "P")], {"scale": 2.0}, name="before")
    x = g.call("falsely_linear", [x], name="culprit")
    g.output(g.annotate(g.call("scale", [x], {"scale": 2.0}, name="after"), "P"))
    [failure] = sw.verify(sw.propagate(g)).failures
    assert failure.step.startswith("falsely_linear 'culprit', step 2")
    assert failure.expected != failure.actual
    assert '"falsely_linear"' in failure.request


@pytest.mark.parametrize(
    ("op", "partial"), [("add", "P(avg)"), ("maximum", "P(max)"), ("minimum", "P(min)")]
)
def test_other_reductions_than_sums_are_delayed_too(op, partial):
    g = sw.Graph(TP)
    x = g.input("x", [8, 8], partial)
    g.output(g.annotate(g.call(op, [g.call("transpose", [x], {"perm": [1, 0]}), x]), partial))
    plan = sw.propagate(g, strict=True)
    assert plan.comm_bytes == 0
    assert sw.verify(plan).ok


def test_a_maximum_of_maxima_reduces_one_number():
    g = sw.Graph(TP)
    g.output(g.call("max", [g.call("max", [g.input("x", [64, 64, 8], "S(2)")], {"axis": [2]})]))
    assert sw.propagate(g).comm_bytes == 12


def test_a_node_that_no_output_depends_on_costs_nothing():
    g = sw.Graph(TP)
    x = g.input("x", [8, 8], "P")
    g.call("relu", [x])
    g.output(x)
    assert sw.propagate(g).steps == []


def test_strict_mode_allows_the_reverse_of_a_reshard_node():
    g = sw.Graph(TP)
    x = g.reshard(g.call("tanh", [g.input("x", [8, 32], "S(0)", grad=True)]), "R")
    h = g.call("matmul", [x, g.weight("w1", [32, 64], "S(1)")])
    y = g.reshard(g.call("matmul", [h, g.weight("w2", [64, 32], "S(0)")]), "S(0)")
    g.output(g.annotate(g.call("tanh", [y]), "S(0)"))
    plan = sw.propagate(g, strict=True, backward=True)
    assert [kind for kind, _ in collectives(plan)] == ["all_gather", "reduce_scatter"] * 2
    assert sw.verify(plan).ok


@pytest.mark.parametrize(
    "through",
    [
        lambda g, w: g.reshard(w, "R"),
        lambda g, w: g.annotate(g.call("scale", [w], {"scale": 2}), "S(0)"),
    ],
)
def test_regather_reaches_a_weight_behind_a_node(through):
    g = sw.Graph(TP)
    x = g.input("x", [1024, 16], "S(0)", grad=True)
    w = through(g, g.weight("w", [16, 16], "S(0)"))
    g.output(g.annotate(g.call("matmul", [x, w]), "S(0)"))
    plan = sw.propagate(g, backward=True, regather=True)
    assert [kind for kind, _ in collectives(plan)] == ["all_gather"] * 2 + ["reduce_scatter"]
    assert sw.verify(plan).ok


@pytest.mark.parametrize(
    ("op", "shape", "bias", "dtype"),
    [
        ("sigmoid", [4, 2], 8, "float64"),
        ("silu", [4, 16], -8, "float64"),
        ("rms_norm", [4, 1], 0, "float32"),
        ("layer_norm", [4, 3], 8, "float32"),
    ],
)
def test_values_that_cancel_raise_no_false_alarm(op, shape, bias, dtype):
    g = sw.Graph(TP)
    x = g.call("scale", [g.weight("w", shape, "S(1)", dtype=dtype)], {"bias": bias})
    g.output(g.call(op, [x]))
    for seed in range(20):
        report = sw.verify(sw.propagate(g, backward=True), seed=seed)
        assert report.ok, str(report)


def test_computed_indices_stay_in_range_for_verify():
    g = sw.Graph(TP)
    ids = g.call("cast", [g.input("ids", [8], dtype="int32")], {"dtype": "int64"})
    ids = g.call("add", [ids, g.input("offset", [], dtype="int64")])
    g.output(g.call("embedding", [ids, g.weight("table", [9, 4], "S(0)")]))
    assert sw.verify(sw.propagate(g)).ok


def test_outputs_are_added_all_or_none_and_a_split_gives_every_piece():
    g = mlp()
    with pytest.raises(ValueError, match="unknown tensor"):
        g.output("h", "nothing")
    assert g == mlp()
    g.output(g.call("split", ["h"], {"num_or_sections": 2}, name="s"))
    assert sw.propagate(g).outputs.names == ("y", "s", "s.out1")


def test_a_tensor_of_another_graph_is_refused():
    with pytest.raises(ValueError, match="'x' belongs to another graph"):
        mlp().call("relu", [sw.Graph(TP).input("x", [3])])


def test_a_gradient_that_nothing_gives_is_named():
    g = sw.Graph(TP)
    x = g.weight("x", [4, 8])
    g.output(g.call("rms_norm", {"x": x, "residual": x}, name="norm")["residual_out"])
    with pytest.raises(ValueError, match="needs the gradient of 'norm', but no output depends"):
        sw.propagate(g, backward=True)


def test_verify_follows_no_index_before_a_kernel_has_checked_it():
    def plan(*names):
        g = sw.Graph(TP)
        inputs = [g.constant("index", np.array([[2**40]])), g.input("out_grad", [4, 3], "S(1)")]
        grads = g.call("scatter_nd_add_grad", inputs, {"updates_shape": [1, 3]})
        g.output(*(grads[name] for name in names))
        return sw.propagate(g)

    assert sw.verify(plan("x_grad")).ok
    with pytest.raises(ValueError, match=f"index holds {2**40}"):
        sw.verify(plan("x_grad", "updates_grad"))
