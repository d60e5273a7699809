"""Every strategy of every op gives the unsharded result."""

import itertools
import random

import pytest

import shardwise as sw
from effort import THOROUGH
from op_table import ALIKE, COSTLY, DTYPES, OPS, takes, usual_dtype

# With the core ops, which test_strategies.py has.
ON_THREE_AXES = {"add", "sum", "max", "reshape", "concat", "softmax", "embedding", "cumsum", "pad"}


def assert_verifies(op, mesh, dtype):
    report = sw.verify(op, mesh=mesh, dtype=dtype)
    assert report.ok, str(report)
    assert report.cases > 0


def meshes_for(op):
    if op in COSTLY:
        return [[3], *[[2, 2]] * (THOROUGH or not op.endswith("_grad"))]
    if THOROUGH or op.removesuffix("_grad") in ON_THREE_AXES:
        return [[2], [3], [1, 2], [2, 3], [2, 2, 2]]
    return [[3]] if op in ALIKE else [[3], [2, 2]]


@pytest.mark.parametrize("op", OPS)
def test_on_meshes_of_up_to_three_axes(op):
    assert_verifies(op, [sw.Mesh(shape) for shape in meshes_for(op)], usual_dtype(op))


@pytest.mark.parametrize("op", OPS)
def test_other_dtypes(op):
    others = [dtype for dtype in DTYPES if dtype not in (usual_dtype(op), "bfloat16")]
    random.Random(op).shuffle(others)
    taken = (dtype for dtype in ["bfloat16", *others] if takes(op, dtype))
    dtypes = list(itertools.islice(taken, None if THOROUGH else 1 if op in COSTLY else 2))
    assert dtypes
    for dtype in dtypes:
        # A second axis brings in nothing that depends on the dtype, but for a half type's rounding.
        twice = dtype == "bfloat16" and THOROUGH
        assert_verifies(op, [sw.Mesh([3]), *[sw.Mesh([2, 2])] * twice], dtype)


@pytest.mark.parametrize(
    ("equation", "shapes", "mesh"),
    [
        ("ij,jk,kl->li", [(3, 4), (4, 5), (5, 2)], [2, 2] if THOROUGH else [3]),
        ("ij,kj", [(3, 4), (5, 4)], [2, 2, 2] if THOROUGH else [2, 2]),
    ],
)
def test_products(equation, shapes, mesh):
    inputs = [sw.TensorSpec(shape, sw.Mesh(mesh)) for shape in shapes]
    attrs = {"equation": equation}
    gradient = sw.infer_grad(sw.infer_forward("einsum", inputs, attrs))
    for op, operands in [("einsum", inputs), ("einsum_grad", gradient.given)]:
        for plan in sw.strategies(op, operands, attrs):
            assert sw.verify(plan).ok, plan.strategy


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("op", ["prod", "max"])
def test_a_long_reduction_and_its_gradient_verify(op, dtype):
    plan = sw.infer_forward(op, sw.TensorSpec([7, 45056], sw.Mesh([2]), [0, None], dtype))
    assert sw.verify(plan).ok
    assert sw.verify(sw.infer_grad(plan)).ok


def test_results_below_the_normal_range_are_no_fault():
    def report(scale):
        x = sw.TensorSpec([6, 12], sw.Mesh([2]), [0, None], "float16")
        return sw.verify(sw.infer_forward("scale", x, {"scale": scale}))

    assert report(1e-6).ok
    vanished = report(1e-12)
    assert (vanished.ok, vanished.failed, vanished.skipped) == (False, 0, 1)
