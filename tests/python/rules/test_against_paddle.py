"""Calls with Paddle's names and defaults give the values and gradients that Paddle does."""

import re

import numpy as np
import paddle
import pytest

import shardwise as sw
from op_table import FORWARD_OPS
from paddle_peers import NAMES, REFUSED, UNCOMPARED, function_of
from peer_cases import cases
from shardwise._core import facts
from torch_peers import by_shardwise, some_strategies

rng = np.random.default_rng(0)
X, IMAGE = rng.normal(size=(4, 5)), rng.normal(size=(2, 4, 5, 4))
ROWS, TWICE = np.array([3, 0, 3]), np.array([[1, 4, 1]])
CASES = [
    ("full", [], {"shape": [2, 3], "fill_value": 1}),
    ("full", [], {"shape": [2, 3], "fill_value": True}),
    ("arange", [], {"start": 7}),
    ("arange", [], {"start": 1, "end": 2.0, "step": 0.25}),
    ("floor_divide", [np.array([7, -7, 7, -7]), np.array([2, 2, -2, -2])], {}),
    ("remainder", [np.array([7, -7, 7, -7]), np.array([2, 2, -2, -2])], {}),
    ("softplus", [15 * X], {}),
    ("dropout", [X], {"p": 0.25, "training": False, "mode": "downscale_in_infer"}),
    ("pad", [X], {"pad": [1, 0, 0, 2]}),
    ("pad", [X], {"pad": [1, 0, 0, 2], "pad_from_left_axis": False}),
    ("pad", [IMAGE], {"pad": [1, 2], "value": 3}),
    ("pad", [IMAGE], {"pad": [1, 0, 0, 2], "data_format": "NHWC"}),
    ("pad", [IMAGE], {"pad": [1, 0, 3, 2], "data_format": "NHWC", "mode": "reflect"}),
    ("cumsum", [X], {}),
    ("argsort", [X], {"descending": True}),
    ("gather", [X, ROWS[:, None]], {}),
    ("gather", [X, np.array(2)], {"axis": 1}),
    ("take_along_axis", [X, TWICE], {"axis": 1}),
    ("take_along_axis", [X, TWICE], {"axis": 1, "broadcast": False}),
    ("put_along_axis", [X, TWICE, X[:, :3]], {"axis": 1}),
    (
        "put_along_axis",
        [X, TWICE, X[:1, :3]],
        {"axis": 1, "broadcast": False, "reduce": "multiply"},
    ),
    ("scatter", [X, ROWS, X[:3]], {}),
    ("scatter", [X, ROWS, X[:3]], {"overwrite": False}),
    ("one_hot", [ROWS], {"num_classes": 4}),
    ("conv2d", [IMAGE, IMAGE[:, :, :2, :3]], {"padding": "same", "stride": 2, "dilation": 2}),
    (
        "conv2d",
        [IMAGE, IMAGE[:, :2, :2, :3]],
        {"padding": [1, 0, 2, 1], "groups": 2, "data_format": "NHWC"},
    ),
]


@pytest.mark.parametrize(("op", "arrays", "attrs"), [pytest.param(*c, id=c[0]) for c in CASES])
def test_values_match(op, arrays, attrs):
    function = getattr(paddle.nn.functional, op, None) or getattr(paddle, op)
    expected = function(*map(paddle.to_tensor, arrays), **attrs).numpy()
    for plan in some_strategies(op, arrays, attrs, 6):
        np.testing.assert_allclose(
            sw.run(plan, arrays).outputs[0], expected, 1e-12, 1e-14, strict=True
        )


KINKS = np.array([-6, -3, -1, -0.5, 0, 0.5, 1, 3, 6])
AT_KINKS = (
    "celu elu hardshrink hardswish hardtanh leaky_relu relu6 selu softshrink thresholded_relu"
)
CUBE = rng.normal(size=(2, 4, 4))


def settled(op, arrays, attrs):
    """The call, away from where Paddle's answer is an accident or an error."""
    if op in ("remainder", "put_along_axis"):
        # It rounds a quotient before it floors it, and divides by a factor.
        arrays = [a + rng.uniform(0, 1e-3, a.shape) if a.dtype.kind == "f" else a for a in arrays]
    if op == "topk":  # It orders ties anyhow.
        arrays = [arrays[0] + 16 * rng.permutation(arrays[0].shape[-1])]
    if op == "roi_align":  # On a CPU, its gradient widens a box of under a pixel.
        corners = np.sort(arrays[1].reshape(-1, 2, 2), 1).reshape(-1, 4)
        arrays = [arrays[0], corners + np.array([0, 0, 1, 1]), arrays[2]]
    return op, arrays, (attrs | {"pad": [*map(abs, attrs["pad"])]} if op == "pad" else attrs)


WITH_GRADIENTS = [
    *(settled(*case) for case in cases() if case[0] in NAMES and case[0] not in UNCOMPARED),
    *((op, [KINKS], {}) for op in AT_KINKS.split()),
    *(
        (op, [np.array([1, np.nan, 1, 2]), np.array([1, 1, np.nan, 3])], {})
        for op in ["fmax", "fmin"]
    ),
    ("celu", [X], {"alpha": 0.5}),
    ("selu", [X], {"scale": 1.5, "alpha": 2.0}),
    ("hardtanh", [X], {"min": -0.25, "max": 0.5}),
    ("hardsigmoid", [X], {"slope": 0.5, "offset": 0.25}),
    ("thresholded_relu", [X], {"threshold": 0.25, "value": -2.0}),
    ("stanh", [X], {"scale_a": 2.0, "scale_b": 0.5}),
    ("logit", [X], {"eps": 0.125}),
    ("round", [99 * X], {"decimals": -1}),
    ("p_norm", [np.array([[3.0, -3, 1], [0, 0, 0]])], {"porder": np.inf}),
    ("argmin", [X], {"axis": 0, "dtype": "int32"}),
    ("conv2d_transpose", [IMAGE, CUBE.reshape(4, 2, 2, 2)], {"stride": 2, "output_size": [11, 8]}),
    ("conv2d_transpose", [IMAGE, CUBE.reshape(4, 2, 2, 2)], {"stride": 2, "padding": "SAME"}),
    (
        "batch_norm",
        [IMAGE, X[:, 0], X[:, 1] ** 2],
        {"data_format": "NHWC", "training": True, "use_global_stats": True},
    ),
    *((op, [X], {}) for op in ["swish", "share_data", "mean_all"]),
    *((op, [X.round()], {"axis": 1}) for op in ["amax", "amin"]),
    ("elementwise_pow", [X**2, X], {}),
    ("bmm", [CUBE, CUBE], {}),
    ("strided_slice", [X], {"axes": [1], "starts": [4], "ends": [0], "strides": [-2]}),
    ("depthwise_conv2d", [IMAGE, CUBE.reshape(8, 1, 2, 2)], {"groups": 4}),
]


def test_all_but_four_of_the_ops_that_paddle_has_rules_for_are_there():
    assert len(set(NAMES)) + 54 == 188
    assert sorted(set(NAMES) - set(sw.ops())) == REFUSED
    assert {op for op, _, _ in WITH_GRADIENTS} == set(NAMES) - {*REFUSED, *UNCOMPARED}
    for op in REFUSED:
        with pytest.raises(ValueError, match=f"op '{op}' has no rule: "):
            sw.infer_forward(op, [sw.TensorSpec([4], sw.Mesh([2]))])


@pytest.mark.parametrize(
    ("op", "arrays", "attrs"), [pytest.param(*c, id=c[0]) for c in WITH_GRADIENTS]
)
def test_values_and_gradients_match(op, arrays, attrs):
    """Paddle holds an attribute as a float32."""
    tensors = [
        a if a is None else paddle.to_tensor(a, stop_gradient=a.dtype.kind != "f") for a in arrays
    ]
    results = function_of(op)(*tensors, **attrs)
    results = results if isinstance(results, tuple | list) else [results]
    numbers = np.random.default_rng(1)
    seeds = {
        i: np.asarray(numbers.normal(size=x.shape))
        for i, x in enumerate(results)
        if not x.stop_gradient and x.is_floating_point() and f"{op}_grad" in sw.ops()
    }
    if seeds:
        paddle.autograd.backward(
            [results[i] for i in seeds], [*map(paddle.to_tensor, seeds.values())]
        )
    for plan in some_strategies(op, arrays, attrs, 2):
        values, grads = by_shardwise(plan, arrays, seeds)
        pairs = list(zip(values.values(), results, strict=False))
        for name, x in zip(plan.inputs.names, tensors, strict=False):
            if x is not None and x.grad is not None:
                pairs.append((grads[re.sub(r"(\d*)$", r"_grad\1", name, count=1)], x.grad))
        for ours, theirs in pairs:
            np.testing.assert_allclose(ours, theirs.numpy(), 2e-6, 1e-7, strict=True)


@pytest.mark.parametrize("bounds", [(0, 2.1, 0.3), (0, 0.7, 0.1), (1, 1.3, 0.1)])
def test_a_float_range_has_paddles_length(bounds):
    attrs = dict(zip(("start", "end", "step"), bounds, strict=True))
    plan = sw.infer_forward("arange", [], attrs, mesh=sw.Mesh([2]))
    assert list(plan.outputs[0].shape) == paddle.arange(*bounds).shape


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_a_float_range_through_zero_raises_no_false_alarm(dtype):
    attrs = {"start": -0.5, "end": 3, "step": 0.1, "dtype": dtype}
    report = sw.verify(sw.infer_forward("arange", [], attrs, mesh=sw.Mesh([2])))
    assert report.ok, report


def test_the_names_in_the_table_are_the_frameworks():
    import torch

    modules = [paddle, paddle._C_ops, paddle.nn.functional, paddle.incubate.nn.functional]
    modules += [paddle._legacy_C_ops]
    for op in FORWARD_OPS:
        _, _, overloads, names = facts(op)
        for name, _, overload in (each.partition(".") for each in overloads):
            assert overload in getattr(torch.ops.aten, name).overloads(), op
        assert all(any(hasattr(module, name) for module in modules) for name in names), op
