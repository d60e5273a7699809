"""`run` at sizes where the host reads shards in place and runs ranks side by side."""

import ml_dtypes  # noqa: F401 (it teaches NumPy "bfloat16")
import numpy as np
import pytest

import shardwise as sw

MESH = sw.Mesh([2, 3])
LAYOUTS = ["S(0),S(0)", "S(0),S(1)", "S(1),R", "R,S(0)", "S(1),S(1)"]


def integers(*shape, dtype="float32"):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def plan_for(op, arrays, layout, **attrs):
    """The first array lies as `layout` says, and the others are replicated."""
    specs = [a if a is None else sw.TensorSpec(a.shape, MESH, dtype=a.dtype) for a in arrays]
    specs[0] = sw.TensorSpec.from_placements(arrays[0].shape, MESH, layout, arrays[0].dtype)
    return sw.infer_forward(op, specs, attrs)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_outputs_and_shards_match_numpy_and_the_inputs_stay_as_they_were(layout):
    x, y, bias = arrays = [integers(701, 530), integers(530, 415), integers(415)]
    copies = [array.copy() for array in arrays]
    for op, given, attrs, expected in [
        ("fused_gemm_epilogue", arrays, {"activation": "relu"}, np.maximum(x @ y + bias, 0)),
        ("multiply", [x, y[:, 0]], {}, x * y[:, 0]),
        ("transpose", [x], {"perm": [1, 0]}, x.T),
    ]:
        plan = plan_for(op, given, layout, **attrs)
        result = sw.run(plan, given)
        np.testing.assert_array_equal(result.outputs[0], expected)
        shards = result.shards[0]
        for rank, shard in enumerate(shards):
            np.testing.assert_array_equal(shard, expected[plan.outputs[0].local_slices(rank)])
            assert not any(np.shares_memory(shard, other) for other in [*shards[:rank], *given])
    for array, copy in zip(arrays, copies, strict=True):
        np.testing.assert_array_equal(array, copy)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_wide_norms_match_the_reference(layout, dtype):
    arrays = [integers(150, 2112, dtype=dtype), integers(2112, dtype=dtype)]
    plan = plan_for("rms_norm", arrays, layout)
    assert sw.verify(plan).ok
    assert sw.verify(sw.infer_grad(plan)).ok


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_adding_zeros_to_a_norm_changes_no_bit(dtype):
    # Without the optional operand the kernels take their shortcut, and with it they do not.
    rng = np.random.default_rng(0)
    x, grad = rng.standard_normal((2, 9, 1056)).astype(dtype)
    weight, inv_var = x[0] * grad[0], rng.random(9, np.float32)
    for op, arrays, zeros in [
        ("rms_norm", [x, weight], np.zeros_like(weight)),
        ("rms_norm_grad", [x, weight, inv_var, grad], np.zeros_like(x)),
    ]:
        short, general = (
            sw.run(plan_for(op, given, "R,R"), given).outputs[0]
            for given in (arrays, [*arrays, zeros])
        )
        assert (short == general).all()
