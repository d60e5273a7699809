"""Ops that read gradients: clipping, loss scaling and the optimizer, planned with the step."""

import numpy as np
import pytest
import torch

import shardwise as sw

SHAPES = {"up": [6, 10], "down": [10, 5]}
STATE = ["moment1", "moment2", "beta1_pow", "beta2_pow"]


def step(mesh=None, layouts=None, **options):
    """An MLP whose gradients are clipped by their global norm, for AdamW."""
    g = sw.Graph()
    weights = [g.weight(name, shape, dtype="float64") for name, shape in SHAPES.items()]
    hidden = g.call("tanh", [g.call("matmul", [g.input("x", [8, 6], dtype="float64"), "up"])])
    g.output(g.call("mean", [g.call("square", [g.call("matmul", [hidden, "down"])])], name="loss"))
    squares = [g.call("squared_l2_norm", [w.grad]) for w in weights]
    norm = g.call("sqrt", [g.call("add_n", squares)], name="norm")
    factor = g.call("divide", [0.5, g.call("maximum", [norm, 0.5])])
    for w in weights:
        first, second, *powers = (
            g.buffer(f"{w.name}.{name}", w.shape if "moment" in name else [], dtype="float64")
            for name in STATE
        )
        clipped = g.call("multiply", [f"{w.name}.grad", factor])
        inputs = [w, clipped, 0.1, first, second, None, *powers]
        g.output(*filter(None, g.call("adamw", inputs, name=f"{w.name}.new")))
    return g.on(mesh, layouts, **options)


def assert_trains_as_pytorch_does(plan):
    rng = np.random.default_rng(0)
    given = {"x": rng.normal(size=(8, 6)), "loss.grad": 1.0}
    for name, shape in SHAPES.items():
        given[name] = rng.normal(size=shape)
        start = [np.zeros(shape), np.zeros(shape), 0.9, 0.999]
        given |= {f"{name}.{key}": x for key, x in zip(STATE, start, strict=True)}
    up, down = weights = [torch.tensor(given[name], requires_grad=True) for name in SHAPES]
    optimizer = torch.optim.AdamW(weights, 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        ((torch.tensor(given["x"]) @ up).tanh() @ down).square().mean().backward()
        assert torch.nn.utils.clip_grad_norm_(weights, 0.5) > 0.5
        optimizer.step()
        made = sw.run(plan, given).outputs
        for name, weight in zip(SHAPES, weights, strict=True):
            given |= {f"{name}.{key}": made[f"{name}.new.{key}_out"] for key in STATE}
            given[name] = made[f"{name}.new"]
            np.testing.assert_allclose(given[name], weight.detach(), 1e-5)
    report = sw.verify(plan)
    assert report.ok, report


MESH = sw.Mesh({"dp": 2, "tp": 3})
SPLIT = {"x": "S(0),R", "up": "R,S(1)", "down": "R,S(0)"}


@pytest.mark.parametrize("options", [{}, {"regather": True}, {"microbatches": 2}])
def test_a_step_with_its_update_gives_pytorchs_weights(options):
    assert_trains_as_pytorch_does(sw.propagate(step(MESH, SPLIT, backward=True, **options)))


def test_clipping_moves_one_number():
    plan = sw.propagate(step(MESH, SPLIT), backward=True)
    over_tp = [s for s in plan.steps if s.comm_bytes and s.axes == (1,) and s.target.shape == (1,)]
    assert [step.kind for step in over_tp] == ["all_reduce"]


def test_sharded_state_scatters_the_gradient_and_gathers_the_weight():
    layouts = {"x": "S(0)", "up": "R", "down": "R", "*.moment?": "S(0)", "*.moment?_out": "S(0)"}
    layouts |= {"up.grad": "S(0)", "down.grad": "S(0)", "up.new": "R", "down.new": "R"}
    plan = sw.propagate(step(sw.Mesh([2]), layouts), backward=True)
    kinds = [step.kind for step in plan.steps if step.comm_bytes > 8]
    assert sorted(kinds) == ["all_gather"] * 2 + ["reduce_scatter"] * 2
    assert_trains_as_pytorch_does(plan)


def test_each_stage_updates_its_own_weights():
    first, second = sw.Mesh([2]), sw.Mesh([2], process_ids=[2, 3])
    layouts = {"x": "S(0)", "up": "R", "down": (second, "R")}
    plan = sw.propagate(step(first, layouts), backward=True, microbatches=2)
    assert plan.given["down.moment1"].mesh == plan.outputs["down.new"].mesh == second
    assert all(s.comm_bytes <= 8 for s in plan.steps if s.kind == "transfer" and s.repeats == 1)
    assert_trains_as_pytorch_does(plan)


@pytest.mark.parametrize("options", [{}, {"stages": 2, "microbatches": 2}])
def test_the_planner_takes_it(options):
    plan = sw.autoshard(step(), sw.Cluster("a100", cards=4), optimizer="sgd", **options)
    assert_trains_as_pytorch_does(plan)


def layers(count, size):
    g = sw.Graph()
    h = g.input("x", [size, size])
    weights = [g.weight(f"w{i}", [size, size]) for i in range(count)]
    for w in weights:
        h = g.call("tanh", [g.call("matmul", [h, w])])
    g.output(g.call("mean", [h], name="loss"))
    return g, [g.call("sgd", [w, 0.1, w.grad])[0] for w in weights]


def test_an_update_that_is_no_output_is_left_out():
    g, _ = layers(2, 6)
    plan = sw.autoshard(g, sw.Cluster("a100", cards=4), stages=2, microbatches=2)
    assert plan.outputs.names == ("loss", "w0.grad", "w1.grad")
    assert sw.verify(plan).ok


def test_the_constants_of_updates_are_no_layer_to_cut_at():
    g, updated = layers(4, 4096)
    g.output(*updated)
    plan = sw.autoshard(g, sw.Cluster("a100", cards=4), stages=4, optimizer="sgd")
    assert tuple(plan.given[f"w{i}"].mesh for i in range(4)) == tuple(plan.stages)


def test_it_is_saved_and_shrunk(tmp_path):
    graph = step(MESH, SPLIT, backward=True)
    for value in (graph, sw.propagate(graph)):
        sw.save(value, tmp_path / "step.json")
        assert sw.load(tmp_path / "step.json") == value
    assert sw.verify(value, shrink=True).ok


def test_what_has_no_gradient_to_read_is_refused():
    with pytest.raises(ValueError, match="reads a gradient, so the plan needs a backward pass"):
        sw.propagate(step(MESH, SPLIT))
    g = step(MESH, SPLIT, backward=True)
    before = g.on(MESH)
    with pytest.raises(ValueError, match=r"cannot read 'x\.grad', which is not the gradient of a"):
        g.call("add", ["x.grad", 1])
    with pytest.raises(ValueError, match="is one by itself"):
        g.output("up.grad")
    assert sw.propagate(g) == sw.propagate(before, backward=True)
    g.output(g.call("relu", [g.weight("idle", [2]).grad]))
    with pytest.raises(ValueError, match="no output of the forward pass depends on that tensor"):
        sw.propagate(g)


def test_running_statistics_and_shapes_take_no_gradient():
    g = sw.Graph(sw.Mesh([2]))
    x = g.input("x", [64, 3], "S(0)", grad=True)
    made = g.call("batch_norm", [x, g.buffer("m", [3]), g.buffer("v", [3])], {"training": True})
    ones = g.call("full_like", [x], {"fill_value": 1})
    g.output(g.call("add", [made[0], g.call("expand_as", [ones, x])], name="y"), *made[1:3])
    plan = sw.propagate(g, backward=True)
    assert plan.given.names == ("x", "m", "v", "y.grad")
    assert {step.target.shape for step in plan.steps if step.comm_bytes} == {(3,)}
    assert sw.verify(plan).ok
