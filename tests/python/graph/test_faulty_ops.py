"""`verify` of ops whose kernel, declaration or derivative is wrong only for some values."""

import numpy as np
import pytest

import shardwise as sw

MESH = sw.Mesh([2])
UNARY = "x[..] -> out[..]"
SLOPE = "x[..] out_grad[..] -> x_grad[..] {out_grad}"


def relu(x):
    return np.maximum(x, 0)


def softplus(x):
    return np.logaddexp(x, 0)


def clip(x):
    return np.clip(x, -6, 6)


def graph_of(op, dtype="float32", placement="S(0)", **options):
    g = sw.Graph(MESH)
    g.output(g.annotate(g.call(op, [g.weight("x", [8], placement, dtype=dtype)]), placement))
    return sw.propagate(g, **options)


@pytest.mark.parametrize(
    ("name", "kernel", "reference"),
    [
        ("capped_at_6", lambda x: np.clip(x, 0, 6), relu),
        ("capped_at_1e30", lambda x: np.clip(x, 0, 1e30), relu),
        ("wrong_past_20", lambda x: np.where(x > 20, x / 2, softplus(x)), softplus),
        ("overflowing", lambda x: np.log1p(np.exp(x)), softplus),
        ("losing_nan", lambda x: np.fmax(x, 0), relu),
        ("wrong_at_zero", lambda x: np.where(x < 0, -1, 1), np.sign),
    ],
)
def test_a_wrong_kernel_fails_in_a_sweep_a_plan_and_a_graph(name, kernel, reference):
    sw.register_op(name, UNARY, kernel, reference)
    for dtype in ["float32", "bfloat16"]:
        assert sw.verify(name, dtype=dtype).failed
        assert sw.verify(sw.infer_forward(name, sw.TensorSpec([8], MESH, [0], dtype))).failed
        assert sw.verify(graph_of(name, dtype)).failed


def test_a_declaration_that_is_false_past_a_threshold_fails():
    sw.register_op("clip6", UNARY + " {x}", clip, clip)
    assert sw.verify("clip6").failed
    assert sw.verify(graph_of("clip6", placement="P")).failed


def test_a_bias_on_every_rank_shows_beside_a_long_half_type_sum():
    def biased(x, y, b):
        return x @ y + b

    sw.register_op("biased", "x[m k] y[k n] b[n] -> out[m n] sum k {x y}", biased, biased)
    shapes = [([8, 4096], [None, 0]), ([4096, 8], [0, None]), ([8], [None])]
    inputs = [sw.TensorSpec(shape, MESH, mapping, "bfloat16") for shape, mapping in shapes]
    assert sw.verify(sw.infer_forward("biased", inputs)).failed


@pytest.mark.parametrize(
    ("name", "kernel", "reference"),
    [
        ("naive_slope", lambda x: 1 - np.tanh(x) ** 2, lambda x: np.cosh(x) ** -2),
        ("naive_expm1", lambda x: np.exp(x) - 1, np.expm1),
        ("naive_reference", softplus, lambda x: np.log(1 + np.exp(x))),
        ("rounding", lambda x: np.round(x / 0.1), lambda x: np.round(x / 0.1)),
    ],
)
def test_a_formula_that_only_cancels_passes(name, kernel, reference):
    sw.register_op(name, UNARY, kernel, reference)
    for dtype in ["float64", "float32", "float16", "bfloat16"]:
        report = sw.verify(name, dtype=dtype)
        assert report.ok, str(report)


@pytest.mark.parametrize(
    ("name", "function", "slope", "right"),
    [
        ("cubed", lambda x: x**3, lambda x: 3 * x * x, True),
        ("kinked", clip, lambda x: abs(x) < 6, True),
        ("rough", lambda x: np.tanh(x.astype("float32")), lambda x: np.cosh(x) ** -2, True),
        ("cubed_wrongly", lambda x: x**3, lambda x: 2 * x, False),
        ("off_by_a_little", np.sin, lambda x: 1.001 * np.cos(x), False),
        ("never_clipped", clip, np.ones_like, False),
    ],
)
def test_a_gradient_op_must_be_the_derivative(name, function, slope, right):
    def gradient(x, out_grad):
        return slope(x) * out_grad

    sw.register_op(name, UNARY, function, function, gradient=f"slope_of_{name}")
    sw.register_op(f"slope_of_{name}", SLOPE, gradient, gradient)
    plan = sw.infer_grad(sw.infer_forward(name, sw.TensorSpec([8], MESH, [0])))
    for subject in [f"slope_of_{name}", plan, graph_of(name, backward=True)]:
        report = sw.verify(subject)
        assert report.ok == right, str(report)
        assert (f"not the derivative of {name}" in str(report)) != right


def test_a_derivative_is_tested_with_the_plans_own_attributes():
    def power(x, n):
        return x**n

    def slope(x, out_grad, n):
        return 2 * x * out_grad

    sw.register_op("power", UNARY, power, power, attrs={"n": 2})
    sw.register_op("power_grad", SLOPE, slope, slope, attrs={"n": 2})
    x = sw.TensorSpec([8], MESH, [0])
    assert sw.verify(sw.infer_grad(sw.infer_forward("power", x))).ok
    assert sw.verify(sw.infer_grad(sw.infer_forward("power", x, {"n": 3}))).failed


def test_a_graph_delays_no_reduction_past_an_op_that_may_divide():
    sw.register_op("quotient", "x[..] y[..] -> out[..] {x}", np.divide, np.divide)
    g = sw.Graph(MESH)
    g.output(g.call("sum", [g.call("quotient", [g.input("x", [64], "P"), g.input("y", [1], "R")])]))
    assert sw.run(sw.propagate(g), [np.ones(64), np.zeros(1)]).outputs[0] == np.inf


def register(name, notation, function, **options):
    sw.register_op(name, notation, function, function, **options)


@pytest.mark.parametrize(
    ("name", "value", "slope"),
    [
        ("capped", lambda x: np.clip(x, 0, 6), lambda x: x > 0),
        ("clip127", lambda x: np.clip(x, -127, 127), np.ones_like),
        ("huber", lambda x: np.where(abs(x) < 0.01, 50 * x * x, abs(x) - 0.005), np.sign),
        ("narrow_tanh", lambda x: np.tanh(x.astype("f")), lambda x: 1.1 / np.cosh(x) ** 2),
    ],
)
def test_a_slope_that_is_wrong_in_one_range_is_caught(name, value, slope):
    register(name, "x[m n] -> out[m n]", value)
    notation = "x[m n] out_grad[m n] -> x_grad[m n] {out_grad}"
    register(f"{name}_grad", notation, lambda x, out_grad: out_grad * slope(x))
    assert "not the derivative" in str(sw.verify(f"{name}_grad", mesh=[2]))


def test_a_gradient_that_cannot_be_wired_up_is_not_ok():
    register("third", UNARY, lambda x: x**3)
    register("third_grad", "x[..] dy[..] -> x_grad[..] {dy}", lambda x, dy: 2 * x * dy)
    assert "not tested as a derivative" in sw.verify("third_grad", mesh=[2]).gaps[0]


def test_a_gradient_that_lacks_an_attribute_is_caught_in_a_graph():
    register("raised", UNARY, lambda x, p: x**p, attrs={"p": 2})
    register("raised_grad", SLOPE, lambda x, out_grad: 2 * x * out_grad)
    for power in (2, 3):
        g = sw.Graph(MESH)
        g.output(g.call("raised", [g.weight("x", [8], "S(0)")], {"p": power}))
        assert sw.verify(sw.propagate(g, backward=True)).ok == (power == 2)


def test_an_epsilon_that_counts_on_every_rank_is_caught():
    register("guarded_squares", "x[.. h] -> out[..] sum h", lambda x: (x * x).sum(-1) + 1e-5)
    x = sw.TensorSpec([8, 4096], MESH, [None, 0])
    assert sw.verify(sw.infer_forward("guarded_squares", [x])).failed
