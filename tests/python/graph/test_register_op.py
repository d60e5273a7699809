"""Ops of the user's own."""

import json
import math

import numpy as np
import pytest

import shardwise as sw

MESH = sw.Mesh([2, 3])
ERF = np.vectorize(math.erf, otypes=[float])


def total(*terms):
    return sum(term for term in terms if term is not None)


def activate(pre, activation):
    if activation == "gelu":
        return pre * (1 + ERF(pre / math.sqrt(2))) / 2
    return np.maximum(pre, 0) if activation == "relu" else pre


def linear_reference(x, y, bias, activation):
    return activate(total(x @ y, bias), activation), total(x @ y, bias)


def inv_rms(squares, epsilon, factors):
    return 1 / np.sqrt(squares / factors["h"].global_size + epsilon)


def scale_rows(x, inv_var, weight, norm_bias):
    return total(x * inv_var[..., None] * (1 if weight is None else weight), norm_bias)


def norm_reference(x, weight, norm_bias, residual, bias, epsilon):
    x = total(x, bias, residual)
    inv_var = 1 / np.sqrt((x * x).mean(-1) + epsilon)
    return scale_rows(x, inv_var, weight, norm_bias), inv_var, x


@pytest.fixture(scope="module", autouse=True)
def _redeclared():
    sw.register_op(
        "my_linear",
        """
        x[.. m k] y[k n] bias[n]? -> pre[.. m n]   sum k   {x y}{bias}
        pre -> out[.. m n]                         if activation
        """,
        [lambda x, y, bias: total(x @ y, bias), activate],
        linear_reference,
        attrs={"activation": ["none", "relu", "gelu"]},
        outputs=["out", "pre?"],
    )
    sw.register_op(
        "my_norm",
        """
        x[.. h] bias[h]? residual[.. h]? -> sum[.. h]   {x}{bias}{residual}   if bias or residual
        sum -> squares[..]:accumulator                  sum h
        squares -> inv_var[..]:accumulator
        sum inv_var weight[h]? norm_bias[h]? -> out[.. h]   {weight!}{norm_bias}
        """,
        {
            "sum": total,
            "squares": lambda x: (x * x).sum(-1),
            "inv_var": inv_rms,
            "out": scale_rows,
        },
        norm_reference,
        attrs={"epsilon": 1e-6},
        inputs=["x", "weight", "norm_bias", "residual", "bias"],
        outputs=["out", "inv_var", "sum?"],
    )


@pytest.mark.parametrize(
    ("ours", "built_in", "shapes", "attrs"),
    [
        ("my_linear", "fused_gemm_epilogue", [[6, 12], [12, 18], [18]], {}),
        ("my_linear", "fused_gemm_epilogue", [[2, 6, 12], [12, 18]], {"activation": "relu"}),
        ("my_linear", "fused_gemm_epilogue", [[6, 12], [12, 18], [18]], {"activation": "gelu"}),
        ("my_norm", "rms_norm", [[6, 12]], {}),
        ("my_norm", "rms_norm", [[6, 12], None, [12]], {}),
        ("my_norm", "rms_norm", [[2, 6, 12], [12]], {}),
        ("my_norm", "rms_norm", [[6, 12], [12], [12], [6, 12], [12]], {}),
        ("my_norm", "rms_norm", [[6, 12], [12], None, None, [12]], {}),
    ],
)
def test_a_redeclared_op_has_the_built_in_strategies(ours, built_in, shapes, attrs):
    specs = [shape and sw.TensorSpec(shape, MESH, dtype="bfloat16") for shape in shapes]

    def listed(op):
        return {(p.inputs, p.outputs, p.comm_bytes) for p in sw.strategies(op, specs, attrs)}

    assert listed(ours) == listed(built_in)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("op", ["my_linear", "my_norm"])
def test_a_true_declaration_verifies(op, dtype):
    report = sw.verify(op, mesh=[[3], [1, 2]], dtype=dtype)
    assert report.ok, str(report)


@pytest.mark.parametrize(
    ("name", "notation", "function"),
    [
        ("false_term", "x[m n] -> out[m n]  {x}", np.abs),
        ("false_sum", "x[m n] -> out[m]  sum n", lambda x: x.max(-1, initial=-np.inf)),
        ("false_split", "x[m n] -> out[m n]", lambda x: x.cumsum(-1)),
        (
            "false_bias",
            "x[m k] y[k n] b[n] -> out[m n]  sum k  {x y}",
            lambda x, y, b: x @ y + b,
        ),
    ],
)
def test_verify_catches_a_false_declaration(name, notation, function):
    sw.register_op(name, notation, function, function)
    report = sw.verify(name, mesh=[2])
    assert 0 < report.failed < report.cases


def test_a_whole_factor_is_never_split():
    sw.register_op("running_sum", "x[m n!] -> out[m n]  {x}", *[lambda x: x.cumsum(-1)] * 2)
    x = sw.TensorSpec([4, 4], sw.Mesh([2]))
    assert [p.strategy for p in sw.strategies("running_sum", [x])] == ["m", "R", "P(x)"]
    assert sw.verify("running_sum", mesh=[2, 2]).ok


def test_a_stage_is_told_its_offset_and_indices_stay_in_range():
    def look_up(table, ids, factors):
        start, size, _ = factors["v"]
        return (ids[..., None] == np.arange(start, start + size)) @ table

    notation = "table[v h] ids[..]:index(v) -> out[.. h]  sum v  {table}"
    sw.register_op("look_up", notation, look_up, lambda table, ids: table[ids])
    assert sw.verify("look_up", mesh=[3]).ok


def test_a_compound_dim_takes_a_size_from_an_attribute():
    def pool(x, group):
        return x.reshape(len(x), x.shape[1] // group, group).sum(-1)

    sw.register_op("pool", "x[m (n group!)] -> out[m n]  {x}", pool, pool, attrs={"group": 2})
    x = sw.TensorSpec([4, 12], sw.Mesh([2]), [None, 0])
    plan = sw.infer_forward("pool", [x], {"group": 3})
    assert (plan.outputs[0].shape, plan.comm_bytes) == ((4, 4), 0)
    assert sw.verify("pool", mesh=[2, 2]).ok


def test_a_gradient_op_serves_infer_grad_and_graphs():
    sw.register_op("cube", "x[..] -> out[..]", *[lambda x: x**3] * 2, gradient="cube_slope")
    notation = "x[..] out_grad[..] -> x_grad[like x]  {out_grad}"
    sw.register_op("cube_slope", notation, *[lambda x, grad: 3 * x * x * grad] * 2)
    x = sw.TensorSpec([6, 6], MESH, [1, 0])
    assert sw.infer_grad(sw.infer_forward("cube", [x])).outputs["x_grad"] == x
    g = sw.Graph(MESH)
    g.output(g.call("cube", [g.weight("x", x)]))
    values = np.arange(36, dtype="float32").reshape(6, 6)
    result = sw.run(sw.propagate(g, backward=True), [values, np.ones_like(values)])
    np.testing.assert_array_equal(result.outputs["x.grad"], 3 * values**2)


@pytest.mark.parametrize(
    ("notation", "keywords", "message"),
    [
        ("x[m n] -> out[m]", {}, r"line 1, column 17: out lacks n; say how it is reduced"),
        ("\nx[m n] -> out[m n] sum n", {}, r"line 2.*out has n, so it cannot reduce it"),
        ("x[m n] -> out[m] avg n", {}, r"average of uneven shards is wrong"),
        ("x[m n] -> out[m] sum k", {}, r"no tensor has the factor k"),
        ("x[m m] -> out[m]", {}, r"x has m twice"),
        ("x[m -> out[m]", {}, r"expected a factor, but found '-> out"),
        ("x[m] -> out[m] {y}", {}, r"no tensor is named y"),
        ("x[m] -> out[m] {x", {}, r"found the end of the line"),
        ("x[m] -> x[m]", {}, r"x exists already"),
        ("x[m]:flaot32 -> out[m]", {}, r"did you mean 'float32'"),
        ("x[m] -> out[m] if flag", {}, r"unknown optional input or attribute 'flag'"),
        ("# nothing", {}, r"has no stage"),
        ("x[m] -> a[m]; a -> b[m]", {}, r"needs one for each of a, b"),
        ("x[m] -> out[m]", {"outputs": ["outt"]}, r"did you mean 'out'"),
        ("x[m] -> out[m]", {"inputs": ["y"]}, r"inputs must list each of x once"),
    ],
)
def test_a_bad_declaration_is_refused_and_registers_nothing(notation, keywords, message):
    with pytest.raises(ValueError, match=message):
        sw.register_op("refused", notation, np.abs, np.abs, **keywords)
    assert "refused" not in sw.ops()


def test_a_taken_name_is_refused():
    with pytest.raises(ValueError, match="'matmul' exists already"):
        sw.register_op("matmul", "x[m] -> out[m]", np.abs, np.abs)


@pytest.mark.parametrize(
    ("name", "stage", "message"),
    [
        ("raises", lambda x: 1 / 0, r"step 1 .*raised: ZeroDivisionError"),
        ("misshapen", lambda x: x[:1], r"gives the shape \[1\], but the notation gives"),
    ],
)
def test_a_faulty_stage_function_is_named(name, stage, message):
    sw.register_op(name, "x[m] -> out[m]", stage, np.abs)
    with pytest.raises(ValueError, match=message):
        sw.verify(sw.infer_forward(name, [sw.TensorSpec([4], MESH)]))


def test_a_misspelt_input_of_a_gradient_op_is_refused():
    sw.register_op("weigh", "x[..] weight[..]? -> out[..]", total, total)
    sw.register_op("weigh_grad", "out_grad[..] w[..]? -> x_grad[..]", total, total)
    x = sw.TensorSpec([2], MESH)
    with pytest.raises(ValueError, match="weigh_grad: its input w is no input, output or"):
        sw.infer_grad(sw.infer_forward("weigh", [x, x]))


def test_a_sweep_varies_float_attributes():
    def shift(x, by):
        return x + by

    sw.register_op("false_shift", "x[m] -> out[m]  {x}", shift, shift, attrs={"by": 0.0})
    assert sw.verify("false_shift", mesh=[2]).failed


def test_a_false_declaration_fails_when_shrunk_and_its_request_repeats_the_failure():
    sw.register_op("false_linear", "x[m n] -> out[m n] {x}", np.square, np.square)
    x = sw.TensorSpec.from_placements([2**25, 2**25], MESH, "S(0),P")
    report = sw.verify(sw.infer_forward("false_linear", x), shrink=True)
    assert report.failed == 1
    assert not sw.verify(sw.infer(json.loads(report.failures[0].request))).ok


def test_an_input_that_is_also_a_result_is_not_left_partial():
    notation = "x[m k] b[m] -> s[m] sum k {x}{b}; b -> out[m] if flag"
    sw.register_op("passes_on", notation, [abs] * 2, abs, attrs={"flag": False})
    mesh = sw.Mesh([2])
    inputs = [sw.TensorSpec([4, 4], mesh, [None, 0]), sw.TensorSpec([4], mesh)]
    assert sw.infer_forward("passes_on", inputs).strategy == "m"
